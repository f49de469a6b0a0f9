"""Saved maps of any model: `<directory>/<video>/<any prefix><frame number>.<suffix>`."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

from avgaze.core.errors import AvgazeError, format_list
from avgaze.core.input_limits import MAX_SMALL_FILE_BYTES
from avgaze.training.scoring.map_files import MAP_SUFFIXES, decode_map, to_float32
from avgaze.training.scoring.protocols import SaliencyMap, VideoScorer

PREDICTION_MANIFEST_NAME = "prediction.json"  # `avgaze predict` writes it beside its maps.
_NUMBER = re.compile("[0-9]+")


def list_video_directories(directory: Path) -> dict[str, Path]:
    """Return the subdirectories of `directory` by name, except hidden ones and __MACOSX."""
    if not directory.is_dir():
        actual = "a file" if directory.exists() else "no such directory"
        raise AvgazeError(directory, "a directory of predictions", actual, "correct --predictions")
    paths = (path for path in sorted(directory.iterdir()) if path.name not in ("__MACOSX",))
    return {path.name: path for path in paths if path.is_dir() and not path.name.startswith(".")}


def is_map(path: Path) -> bool:
    """Return whether `path` is not hidden, and has a map's suffix and a number in its name."""
    has_map_suffix = path.suffix.lower() in MAP_SUFFIXES and not path.name.startswith(".")
    return has_map_suffix and bool(_NUMBER.search(path.stem))


def list_numbered_maps(directory: Path) -> dict[int, Path]:
    """Return the map files in `directory`, keyed by the last number in each name."""
    maps: dict[int, Path] = {}
    for path in filter(is_map, sorted(directory.iterdir())):
        if (duplicate := maps.setdefault(int(_NUMBER.findall(path.stem)[-1]), path)) != path:
            fix = "keep one map per frame, with the frame number as the last number in its name"
            raise AvgazeError(
                directory, "one map per frame number", f"{duplicate.name} and {path.name}", fix
            )
    return maps


def match_frames(
    directory: Path,
    maps: Mapping[str, dict[int, Path]],
    scorers: Sequence[VideoScorer],
    first_number: int | None,
) -> tuple[int, dict[str, list[Path]]]:
    """Return the number of the first frame's map, and each video's files for its scored frames.

    If `first_number` is None, it is inferred to be 0 or 1 from the numbers in `maps`.
    """
    errors = {number: _find_numbering_error(directory, maps, scorers, number) for number in (0, 1)}
    lowest = min((min(numbers) for numbers in maps.values() if numbers), default=0)
    valid_starts = [number for number, error in errors.items() if not error]
    if first_number is None and lowest > 1 and len(valid_starts) == 2:
        expected = "map numbers that show whether the first frame is 0 or 1"
        actual = f"numbers that start at {lowest}, which fit both"
        raise AvgazeError(directory, expected, actual, "pass --first 0 or --first 1")
    if first_number is None and lowest <= 1:
        first_number = lowest
    elif first_number is None:
        first_number = next(iter(valid_starts), int(lowest > scorers[0].skipped_start_frame_count))
    if error := errors[first_number]:
        raise error
    return first_number, {
        s.video: [maps[s.video][first_number + frame] for frame in s.frames] for s in scorers
    }


def _find_numbering_error(
    directory: Path,
    maps: Mapping[str, dict[int, Path]],
    scorers: Sequence[VideoScorer],
    first_number: int,
) -> AvgazeError | None:
    missing, surplus = [], []
    for scorer in scorers:
        numbers, frame_count = maps[scorer.video].keys(), scorer.stored.n_frames
        expected_numbers = range(
            first_number + scorer.skipped_start_frame_count, first_number + frame_count
        )
        if absent := [number for number in expected_numbers if number not in numbers]:
            missing.append(f"{scorer.video} ({format_list(_format_ranges(absent), 4)})")
        # A source video can have frames beyond its listed length, which a model may predict.
        counts = scorer.dataset.manifest["videos"][scorer.video]["frames"]
        if max(numbers, default=0) >= first_number + frame_count + counts.get("dropped_surplus", 0):
            surplus.append(f"{scorer.video} (up to {max(numbers)}, for {frame_count} frames)")
    expected = f"a map for each frame, numbered from {first_number}"
    if missing:
        return AvgazeError(
            directory, expected, f"missing maps for {format_list(missing)}", "predict those frames"
        )
    fix = "predict on the frames that avgaze stores; another frame rate would shift the gaze"
    return (
        AvgazeError(directory, expected, f"too many maps for {format_list(surplus)}", fix)
        if surplus
        else None
    )


def _format_ranges(numbers: list[int]) -> list[str]:
    runs = (list(run) for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return [f"{run[0][1]} to {run[-1][1]}" if len(run) > 1 else str(run[0][1]) for run in runs]


def read_map_bytes(path: Path) -> bytes:
    """Return the content of `path`, after checking it against the size limit."""
    MAX_SMALL_FILE_BYTES.check_value(path, path.stat().st_size)
    return path.read_bytes()


def read_map(path: Path, *, use_model_output: bool = True) -> tuple[bytes, SaliencyMap]:
    """Return the file's bytes, and its map at full precision."""
    content = read_map_bytes(path)
    return content, to_float32(decode_map(path, content, use_model_output=use_model_output))
