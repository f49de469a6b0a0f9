"""Images of test frames with the gaze density and the prediction drawn over them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

_TILE_WIDTH, _TILE_HEIGHT = 224, 150
_MARGIN, _LINE_HEIGHT = 4, 22
_ROW_LABEL_WIDTH = 92
_TEXT_COLOR, _BACKGROUND_COLOR = (40, 40, 40), (255, 255, 255)

ImageArray = NDArray[Any]


@dataclass(frozen=True)
class ExampleFrame:
    """A test frame with its ground-truth and predicted maps."""

    caption: str
    frame: ImageArray  # BGR, at the video's aspect ratio.
    truth: ImageArray
    prediction: ImageArray


def draw_examples(title: Sequence[str | None], examples: list[ExampleFrame]) -> bytes:
    """Return a PNG with one column per example, below the non-empty lines of `title`."""
    column_width, row_height = _TILE_WIDTH + _MARGIN, _TILE_HEIGHT + _MARGIN
    lines = list(filter(None, title))
    top = (len(lines) + 1) * _LINE_HEIGHT + _MARGIN
    shape = (top + 3 * row_height, _ROW_LABEL_WIDTH + max(len(examples), 3) * column_width, 3)
    canvas = np.full(shape, _BACKGROUND_COLOR, np.uint8)

    def draw_text(text: str, x: int, y: int) -> None:
        cv2.putText(
            canvas, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, 0.45, _TEXT_COLOR, 1, cv2.LINE_AA
        )

    for number, line in enumerate(lines, 1):
        draw_text(line, _MARGIN, number * _LINE_HEIGHT - 6)
    for row, label in enumerate(("frame", "gaze", "prediction")):
        draw_text(label, _MARGIN, top + row * row_height + _TILE_HEIGHT // 2)
    for column, example in enumerate(examples):
        left = _ROW_LABEL_WIDTH + column * column_width
        draw_text(example.caption[-32:], left, top - 8)
        scale = min(_TILE_WIDTH / example.frame.shape[1], _TILE_HEIGHT / example.frame.shape[0])
        frame = cv2.resize(example.frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        tiles = (frame, draw_overlay(frame, example.truth), draw_overlay(frame, example.prediction))
        for row, tile in enumerate(tiles):
            canvas[top + row * row_height :, left:][: tile.shape[0], : tile.shape[1]] = tile
    return cv2.imencode(".png", canvas, [cv2.IMWRITE_PNG_COMPRESSION, 5])[1].tobytes()


def draw_overlay(frame: ImageArray, saliency: ImageArray) -> ImageArray:
    """Return `frame` blended with a heatmap of `saliency`."""
    intensity = cv2.resize(saliency / max(saliency.max(), 1e-30), frame.shape[1::-1]).clip(0, 1)
    heatmap = cv2.applyColorMap((255 * intensity).astype(np.uint8), cv2.COLORMAP_INFERNO)
    opacity = 0.5 + 0.4 * intensity[..., None]
    return np.asarray((1 - opacity) * frame + opacity * heatmap, np.uint8)
