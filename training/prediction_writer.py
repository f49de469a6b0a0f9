"""The output directory of `predict`: numbered maps, frame times, an overlay and a manifest."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from avgaze.artifacts.manifest import write_manifest
from avgaze.artifacts.schemas import PredictionRecord
from avgaze.core.errors import AvgazeError, format_list
from avgaze.core.input_limits import MAX_VIDEO_FRAMES
from avgaze.filesystem.atomic import create_scratch_directory, read_json, write_text
from avgaze.filesystem.change_detection import FileChangeGuard
from avgaze.filesystem.csv_files import format_csv
from avgaze.filesystem.locks import acquire_lock
from avgaze.guards.output_paths import check_outputs
from avgaze.preprocessing.media.timeline import MICROSECONDS, Timeline
from avgaze.training.evaluation.visualization import draw_overlay
from avgaze.training.scoring.map_files import encode_map
from avgaze.training.scoring.prediction_files import PREDICTION_MANIFEST_NAME, is_map

OVERLAY_FILE_NAME, _TIMES_FILE_NAME = "overlay.mp4", "frames.csv"
_FIXED_FILE_NAMES = (OVERLAY_FILE_NAME, _TIMES_FILE_NAME, PREDICTION_MANIFEST_NAME)


def _format_map_name(frame: int) -> str:
    return f"{frame:06d}.png"


class PredictionWriter:
    """Writes into `staging_directory`. Only `commit_files` replaces an earlier prediction."""

    def __init__(
        self,
        output_directory: Path,
        staging_directory: Path,
        bits: int,
        video_guard: FileChangeGuard,
    ) -> None:
        self.output_directory = output_directory
        self.staging_directory = staging_directory
        self._bits = bits
        self._map_count = 0
        self._video_guard = video_guard
        # Two lookup tables reproduce `draw_overlay`, ten times faster.
        ramp, black = np.arange(256, dtype=np.float32)[:, None], np.zeros((256, 1, 3), np.uint8)
        self._heatmap_table = draw_overlay(black, ramp)
        self._transparency_table = draw_overlay(~black, ramp) - self._heatmap_table

    def add_map(self, saliency: NDArray[np.float32], frame: NDArray[np.uint8]) -> NDArray[Any]:
        """Write `saliency` as the next map, at the size of `frame`, and return their overlay."""
        resized = cv2.resize(saliency, frame.shape[1::-1], interpolation=cv2.INTER_CUBIC)
        np.maximum(resized, 0, out=resized)
        peak = float(resized.max()) or 1
        levels = stored_levels = cv2.convertScaleAbs(resized, alpha=255 / peak)
        if self._bits == 16:
            stored_levels = np.rint(resized / peak * 65_535).astype(np.uint16)
        (self.staging_directory / _format_map_name(self._map_count)).write_bytes(
            encode_map(stored_levels, saliency)
        )
        self._map_count += 1
        background = cv2.multiply(
            frame, cv2.applyColorMap(levels, self._transparency_table), scale=1 / 255
        )
        return cv2.add(background, cv2.applyColorMap(levels, self._heatmap_table))

    def commit_files(self, timeline: Timeline, record: PredictionRecord) -> list[Path]:
        """Move the staged files to the output directory, and return the paths of the maps.

        `record` holds the fields of prediction.json.
        """
        self._video_guard.check_unchanged()
        names = map(_format_map_name, range(self._map_count))
        times_s = timeline.bounds_us / MICROSECONDS
        rows = ({"frame": n, "time_s": times_s[n].item(), "map": m} for n, m in enumerate(names))
        write_text(
            self.staging_directory / _TIMES_FILE_NAME, format_csv(["frame", "time_s", "map"], rows)
        )
        write_manifest(
            self.staging_directory / PREDICTION_MANIFEST_NAME,
            "prediction",
            frames=self._map_count,
            **record,
        )
        for name in _list_prediction_files(self.output_directory):
            (self.output_directory / name).unlink(missing_ok=True)
        # Move the manifest first, so that it lists any file that an interruption leaves behind.
        for name in _list_prediction_files(self.staging_directory)[::-1]:
            (self.staging_directory / name).replace(self.output_directory / name)
        return [self.output_directory / _format_map_name(frame) for frame in range(self._map_count)]


def _list_prediction_files(directory: Path) -> list[str]:
    """Return the names of the files that the prediction.json in `directory` accounts for."""
    if not (directory / PREDICTION_MANIFEST_NAME).exists():
        return []
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        if (record := read_json(directory / PREDICTION_MANIFEST_NAME))["kind"] == "prediction":
            MAX_VIDEO_FRAMES.check_value(directory / PREDICTION_MANIFEST_NAME, record["frames"])
            return [*map(_format_map_name, range(record["frames"])), *_FIXED_FILE_NAMES]
    actual, fix = "a file that it did not write", "choose another output directory"
    raise AvgazeError(
        directory / PREDICTION_MANIFEST_NAME, "a manifest written by `avgaze predict`", actual, fix
    )


def _check_output_directory(directory: Path, video: Path, other_inputs: Sequence[Path]) -> None:
    """Raise if writing to `directory` would replace anything but an earlier prediction."""
    # An image that is given as the video could be one of the earlier prediction's maps.
    names = [*_FIXED_FILE_NAMES, video.name] if is_map(video) else _FIXED_FILE_NAMES
    check_outputs(
        directory,
        names,
        command="predict",
        is_earlier_output=lambda _: True,  # Decided below, together with the maps.
        inputs=[video, *other_inputs],
    )
    existing_names = {
        path.name for path in directory.glob("*") if is_map(path) or path.name in _FIXED_FILE_NAMES
    }
    if foreign_names := sorted(existing_names - set(_list_prediction_files(directory))):
        expected = "a directory without numbered maps, or one that `avgaze predict` wrote"
        actual = format_list(foreign_names, 3)
        raise AvgazeError(directory, expected, actual, "choose another output directory")


@contextmanager
def open_prediction_writer(
    output_directory: Path, bits: int, video: Path, *, other_inputs: Sequence[Path] = ()
) -> Iterator[PredictionWriter]:
    """Check and lock `output_directory`, and yield a writer for the maps of `video`.

    The outputs must not overlap `video` or `other_inputs`.
    """
    if bits not in (8, 16):
        raise AvgazeError("bits", "8 or 16", str(bits), "set `bits` to 8 or 16")
    _check_output_directory(output_directory, video, other_inputs)
    is_new = not output_directory.exists()
    lock_path, video_guard = output_directory / ".predicting.lock", FileChangeGuard([video])
    try:
        with (
            acquire_lock(lock_path, str(output_directory), delete_on_release=True),
            create_scratch_directory(output_directory / ".predicting") as staging_directory,
            video_guard,
        ):
            yield PredictionWriter(output_directory, staging_directory, bits, video_guard)
    finally:
        if is_new:
            with suppress(OSError):  # It is empty only after a failure.
                output_directory.rmdir()
