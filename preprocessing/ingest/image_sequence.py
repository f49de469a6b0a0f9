"""Selecting and loading the files of a video that is stored as one image file per frame."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import pairwise

import cv2
import numpy as np

from avgaze.config.dataset import FrameSettings
from avgaze.config.declaration import Declaration
from avgaze.config.gaze_declaration import GazeClock
from avgaze.core.errors import AvgazeError, format_list
from avgaze.core.input_limits import check_video_length
from avgaze.preprocessing.media.decoder import compute_stored_size
from avgaze.preprocessing.media.frames import FrameSequence
from avgaze.preprocessing.media.images import (
    REFETCH_FIX,
    decode_image,
    encode_jpeg,
    read_image_header,
)
from avgaze.preprocessing.media.timeline import MICROSECONDS, Timeline
from avgaze.preprocessing.sources.fold_lists import FoldListEntry, recover_exact_rate
from avgaze.preprocessing.sources.layout import FilesByPart, SourceFile, read_files

# A video's counts of frame, map and gaze files may differ by the larger of these two tolerances.
_TOLERANCE_FRAMES = 10
_TOLERANCE_FRACTION = 0.05
_MISSING_FILES_FIX = "fetch or extract the source again; some of its files are missing"


@dataclass(frozen=True, kw_only=True)
class FrameFiles:
    """The image files that make up one video."""

    frames: Sequence[SourceFile]
    maps: Sequence[SourceFile | None] = ()  # One per frame, if the source has density maps.
    fps: Fraction
    counts: dict[str, int] = field(default_factory=dict)


def load_image_sequence(files: FrameFiles, settings: FrameSettings) -> FrameSequence:
    """Load `files` as JPEG frames. Maps, and JPEGs that need no scaling, are not re-encoded."""
    height, width = decode_image(*next(read_files(files.frames[:1]))).shape[:2]
    size = width, height
    stored_size = compute_stored_size(*size, settings.max_height)

    def convert_to_jpeg(file: SourceFile, content: bytes) -> bytes:
        header = read_image_header(file, content)
        if header.size != size:
            expected = f"{width}x{height} pixels, the size of the first frame"
            raise AvgazeError(str(file), expected, "{}x{}".format(*header.size), REFETCH_FIX)
        if header.extension == "jpg" and stored_size == size:
            return content
        scaled = cv2.resize(decode_image(file, content), stored_size, interpolation=cv2.INTER_AREA)
        return encode_jpeg(scaled, settings.jpeg_quality).tobytes()

    def iter_maps() -> Iterator[tuple[str, bytes] | None]:
        existing_maps = (
            (read_image_header(file, content).extension, content)
            for file, content in read_files(filter(None, files.maps))
        )
        return (next(existing_maps) if file else None for file in files.maps)

    times_us = [round(index * MICROSECONDS / files.fps) for index in range(len(files.frames) + 1)]
    return FrameSequence(
        size=size,
        stored_size=stored_size,
        fps=float(files.fps),
        timeline=Timeline(0, np.array(times_us, np.int64)),
        audio=None,
        jpegs=(convert_to_jpeg(file, content) for file, content in read_files(files.frames)),
        maps=iter_maps() if files.maps else None,
        counts={"decoded": len(files.frames), **files.counts},
    )


def select_frame_files(
    files: FilesByPart,
    fps: float,
    fold_list_entry: FoldListEntry | None,
    declaration: Declaration,
    clock: GazeClock,
) -> FrameFiles:
    """Return the frame and map files, truncated to the smallest of the listed and actual counts."""
    frames = sorted(files["frames"], key=lambda file: int(file.label))
    check_video_length(str(frames[0]), len(frames), len(frames) / fps)
    if clock != "frame":  # Gaze does not refer to frame numbers, so only their order matters.
        _require_consecutive_numbers(frames)
        return FrameFiles(frames=frames, fps=recover_exact_rate(fps))

    counts = {"frame_files": len(frames)}
    if declaration.maps:
        counts["map_files"] = len(files["maps"])
    if "{frame}" in declaration.gaze.pattern:
        counts["gaze_files"] = len(files["gaze"])
    frame_count, max_count = min(counts.values()), max(counts.values())
    if fold_list_entry:
        frame_count = min(frame_count, fold_list_entry.frame_count)
        max_count = min(max_count, fold_list_entry.frame_count)
    directory = str(frames[0]).rpartition("/")[0]
    if max_count - frame_count > max(_TOLERANCE_FRAMES, _TOLERANCE_FRACTION * max_count):
        expected = "about the same number of files of each type"
        actual = format_list(f"{count:,} {key.replace('_', ' ')}" for key, count in counts.items())
        raise AvgazeError(directory, expected, actual, _MISSING_FILES_FIX)

    numbered_frames = _index_by_frame_number(frames, frame_count)
    missing_numbers = [number for number, file in enumerate(numbered_frames, 1) if not file]
    is_zero_based = int(frames[0].label) == 0
    if missing_numbers or is_zero_based:
        expected = "frames numbered from 1, with no gap"
        actual = (
            "a frame numbered 0" if is_zero_based else f"no frame {format_list(missing_numbers)}"
        )
        raise AvgazeError(directory, expected, actual, _MISSING_FILES_FIX)
    counts["dropped_surplus"] = len(frames) - frame_count
    maps = []
    if declaration.maps:
        maps = _index_by_frame_number(files["maps"], frame_count)
        counts["without_map"] = maps.count(None)
    if fold_list_entry:
        counts = {"listed": fold_list_entry.frame_count, **counts}
    return FrameFiles(
        frames=list(filter(None, numbered_frames)),
        maps=maps,
        fps=recover_exact_rate(fps),
        counts=counts,
    )


def _require_consecutive_numbers(frames: Sequence[SourceFile]) -> None:
    for previous, current in pairwise(frames):
        # Some releases write a fixed prefix before an unpadded count: 7099, then 70100.
        has_same_width = len(previous.label) == len(current.label)
        if has_same_width and int(current.label) > int(previous.label) + 1:
            actual = f"the next file is {current.name}"
            raise AvgazeError(
                str(previous), "frame numbers with no gap", actual, _MISSING_FILES_FIX
            )


def _index_by_frame_number(
    files: Sequence[SourceFile], frame_count: int
) -> list[SourceFile | None]:
    by_number = {int(file.label): file for file in files}
    return [by_number.get(number) for number in range(1, frame_count + 1)]
