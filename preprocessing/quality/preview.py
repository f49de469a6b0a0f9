"""Previews of a stored video: an MP4 with audio and gaze overlay, and a contact sheet."""

import colorsys
import struct
import wave
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from avgaze.core.errors import make_unknown_name_error
from avgaze.core.progress import track_progress
from avgaze.filesystem.atomic import write_group_atomically
from avgaze.guards.output_paths import check_outputs
from avgaze.preprocessing.media.encoder import open_video_writer
from avgaze.preprocessing.media.images import append_png_chunk
from avgaze.preprocessing.media.timeline import SAMPLE_RATE, Timeline
from avgaze.preprocessing.shards.playback import iter_audio_chunks, read_timeline
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.preprocessing.shards.writer import sanitize_name

_SHORT_SIDE_PX, _MAX_SIDE_PX = 480, 1920
_SHEET_FRAMES, _SHEET_WIDTH_PX = 12, 1600
_HUE_STEP = 0.381966  # The golden angle in turns, which keeps any number of hues distinct.
_WHITE, _BLACK = (255, 255, 255), (0, 0, 0)
_SUBPIXEL_BITS = 4
# Distinguishes an earlier preview from a source video with the same file name.
_MARKER, _MARKER_SEARCH_BYTES = b"Software\0avgaze preview", 64

BgrImage = NDArray[np.uint8]


class _GazeRenderer:
    def __init__(self, dataset: StoredDataset, video: str) -> None:
        self._dataset, self._video = dataset, video
        self._frames = dataset.read_point_frames(video)
        self._observers = dataset.read_observers(video)
        names = sorted(set(self._observers) - {None})
        self._colors = {
            name: [255 * level for level in colorsys.hsv_to_rgb(index * _HUE_STEP % 1, 0.85, 1)]
            for index, name in enumerate(names)
        }

    def render_frame(self, frame: int, size: tuple[int, int]) -> BgrImage:
        dataset, video = self._dataset, self._video
        image = dataset.read_frame(video, frame, size)
        observers = self._observers[slice(*np.searchsorted(self._frames, [frame, frame + 1]))]
        # OpenCV puts pixel centers at integer coordinates.
        centers = np.rint((dataset.read_points(video, frame) * size - 0.5) * 2**_SUBPIXEL_BITS)
        radius = round(max(5, min(size) / 50) * 2**_SUBPIXEL_BITS)
        line_width = 1 + (min(size) >= _SHORT_SIDE_PX)
        for center, observer in zip(centers.astype(int).tolist(), observers, strict=True):
            for color, thickness in (
                (_BLACK, line_width + 1),
                (self._colors.get(observer, _WHITE), line_width),
            ):
                cv2.circle(image, center, radius, color, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)
        caption = f"frame {frame}  {dataset.index[video]['time_s'][frame]:.2f} s"
        if dataset.manifest["simulated"]:
            caption += "  simulated"
        font = cv2.FONT_HERSHEY_SIMPLEX
        (width, height), _ = cv2.getTextSize(caption, font, 0.45, 1)
        image[-height - 10 :, : width + 10] //= 3
        cv2.putText(image, caption, (5, size[1] - 6), font, 0.45, _WHITE, 1, cv2.LINE_AA)
        return image


def write_preview(
    dataset: StoredDataset, video: str, directory: Path, default_directory: Path | None = None
) -> tuple[Path, Path]:
    """Write the MP4 and the contact sheet of `video` to `directory`, and return their paths.

    `default_directory` is reserved for previews, so any file in it may be overwritten.
    """
    if video not in dataset.videos:
        raise make_unknown_name_error(dataset.directory, "video", video, dataset.videos)
    video_path, sheet_path = (
        directory / f"{sanitize_name(video)}.{suffix}" for suffix in ("mp4", "png")
    )
    check_outputs(
        directory,
        [video_path.name, sheet_path.name],
        command="preview",
        is_earlier_output=_has_marker,
        inputs=[dataset.directory],
        reserved_output=default_directory,
    )
    with write_group_atomically(video_path) as temporary_directory:
        _render_preview(
            dataset,
            video,
            temporary_directory / video_path.name,
            temporary_directory / sheet_path.name,
        )
        _add_markers(temporary_directory / video_path.name, temporary_directory / sheet_path.name)
    return video_path, sheet_path


def _add_markers(video_path: Path, sheet_path: Path) -> None:
    """End the MP4 with a `free` box and the PNG with a `tEXt` chunk, which viewers skip."""
    with video_path.open("ab") as file:
        file.write(struct.pack(">I4s", 8 + len(_MARKER), b"free") + _MARKER)
    sheet_path.write_bytes(append_png_chunk(sheet_path.read_bytes(), b"tEXt", _MARKER))


def _has_marker(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _MARKER_SEARCH_BYTES))
        return _MARKER in file.read()


def _render_preview(dataset: StoredDataset, video: str, video_path: Path, sheet_path: Path) -> None:
    audio_path = video_path.with_suffix(".wav")
    stored_video, renderer = dataset.videos[video], _GazeRenderer(dataset, video)
    shape = np.array([stored_video.width, stored_video.height])
    scale = min(_SHORT_SIDE_PX / shape.min(), _MAX_SIDE_PX / shape.max())
    size = _round_to_even_size(shape * scale)
    # The stored audio starts at the first frame.
    timeline = Timeline(0, read_timeline(dataset, video).bounds_us)
    with (
        open_video_writer(video_path, size) as writer,
        track_progress(f"preview {video}", stored_video.n_frames) as advance,
    ):
        for frame in range(stored_video.n_frames):
            writer.add_frame(renderer.render_frame(frame, size))
            advance(1)
        with wave.open(str(audio_path), "wb") as wav:
            wav.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
            for chunk in iter_audio_chunks(dataset, video):
                wav.writeframes(chunk.tobytes())
        writer.write_file(timeline, audio_path if stored_video.has_audio else None)
    audio_path.unlink()

    times_us = (np.arange(_SHEET_FRAMES) + 0.5) * timeline.bounds_us[-1] / _SHEET_FRAMES
    sheet_frames = np.unique(np.searchsorted(timeline.bounds_us, times_us, "right") - 1).tolist()
    column_count = min(len(sheet_frames), 4 if stored_video.width >= stored_video.height else 6)
    tile_size = _round_to_even_size(
        np.array(size) * min(1, _SHEET_WIDTH_PX / column_count / size[0])
    )
    tiles = _build_image_grid(
        (renderer.render_frame(frame, tile_size) for frame in sheet_frames), column_count
    )
    sheet_path.write_bytes(cv2.imencode(".png", tiles)[1].data)


def _round_to_even_size(size: NDArray[np.floating]) -> tuple[int, int]:
    width, height = (2 * max(1, round(side / 2)) for side in size)
    return width, height


def _build_image_grid(images: Iterable[BgrImage], column_count: int) -> BgrImage:
    tiles = [np.pad(image, ((2, 2), (2, 2), (0, 0))) for image in images]
    tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % column_count)
    return np.vstack(
        [
            np.hstack(tiles[start : start + column_count])
            for start in range(0, len(tiles), column_count)
        ]
    )
