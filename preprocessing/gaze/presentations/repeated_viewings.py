"""Detection of an observer's repeated viewings of a video, and of duplicates of one viewing."""

import filecmp
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import polars as pl

from avgaze.preprocessing.gaze.presentations.segmentation import Presentation
from avgaze.preprocessing.gaze.recording import FloatPair, make_drop_reason_column

# With this many distinct positions, two observers' gaze is never identical by chance.
_MIN_DISTINCTIVE_POSITIONS = 10
_MAX_SEGMENT_OVERLAP_FRACTION = 0.25  # Relative to the shorter segment.
_OBSERVER = pl.col("observer").cast(pl.String)


class _Viewing(NamedTuple):
    presentation: Presentation
    observer: str
    is_distinctive: bool


def label_viewings(
    tables: Sequence[pl.DataFrame], presentations: Sequence[Presentation]
) -> Iterator[pl.DataFrame]:
    """Yield `tables`, one for each of a video's `presentations`, with a unique name per viewing.

    An observer's second viewing is named `NAME (2)`. The rows of a duplicate of a viewing get the
    drop reason `duplicate`.
    """
    if len(tables) == 1:
        yield from tables
        return
    summaries = list(map(_summarize_viewings, tables))
    duplicates = _find_duplicates(summaries, presentations)
    spans: dict[str, list[list[FloatPair]]] = defaultdict(list)  # By observer, for each viewing.
    for table, summary, duplicate_observers in zip(tables, summaries, duplicates, strict=True):
        observer_labels = {}
        for observer, start, stop in summary.select("observer", "start", "stop").rows():
            if observer in duplicate_observers:
                continue
            if index := _add_span(spans[observer], start, stop):
                observer_labels[observer] = f"{observer} ({index + 1})"
        if duplicate_observers:
            reason = make_drop_reason_column({"duplicate": _OBSERVER.is_in(duplicate_observers)})
            table = table.with_columns(pl.coalesce(reason, "drop_reason"))
        if observer_labels:
            table = table.with_columns(_OBSERVER.replace(observer_labels).cast(pl.Categorical))
        yield table


def _summarize_viewings(table: pl.DataFrame) -> pl.DataFrame:
    if "frame" in table.columns:
        start = pl.col("frame")
        stop = pl.max_horizontal(pl.col("^(last_)?frame$")) + 1
    else:
        start = pl.col("time_ms")
        stop = start + pl.col("duration_ms").fill_null(0).clip(1e-3)
    # Rounded, because a duplicate in another format may have different floating-point error.
    content_hash = pl.struct(pl.col("x", "y").round(3), start.cast(pl.Float64).round(3)).hash()
    return (
        table.group_by("observer")
        .agg(
            start=start.min(),
            stop=stop.max(),
            content=(content_hash // 2**32).sum(),
            is_distinctive=pl.col("x").head(1000).n_unique() >= _MIN_DISTINCTIVE_POSITIONS,
        )
        .drop_nulls(["observer", "start"])
    )


def _find_duplicates(
    summaries: Sequence[pl.DataFrame], presentations: Sequence[Presentation]
) -> list[list[str]]:
    """Return, for each presentation, the observers whose viewing duplicates another file's."""
    originals: dict[Hashable, list[_Viewing]] = defaultdict(list)
    duplicates: list[list[str]] = [[] for _ in presentations]
    # The shortest file name is the original: a second download gets a suffix such as ` (1)`.
    for index in sorted(
        range(len(presentations)), key=lambda index: len(presentations[index].file)
    ):
        for row in summaries[index].iter_rows(named=True):
            viewing = _Viewing(presentations[index], row["observer"], row["is_distinctive"])
            candidates = originals[row["start"], row["content"]]
            if any(_is_duplicate(viewing, original) for original in candidates):
                duplicates[index].append(viewing.observer)
            else:
                candidates.append(viewing)
    return duplicates


def _is_duplicate(viewing: _Viewing, original: _Viewing) -> bool:
    """Return whether two viewings with identical rows are the same recording."""
    if viewing.presentation.file == original.presentation.file:
        return False
    if viewing.observer == original.observer:
        return True
    first, second = viewing.presentation.recording, original.presentation.recording
    if "observer" in first.rows.columns and "observer" in second.rows.columns:
        return False  # The files themselves name two different observers.
    return viewing.is_distinctive or filecmp.cmp(first.path, second.path, shallow=False)


def _add_span(viewings: list[list[FloatPair]], start: float, stop: float) -> int:
    """Add a span to the first viewing that it does not overlap, and return that viewing's index."""
    for index, spans in enumerate(viewings):
        if not any(_is_overlapping((start, stop), span) for span in spans):
            spans.append((start, stop))
            return index
    viewings.append([(start, stop)])
    return len(viewings) - 1


def _is_overlapping(first: FloatPair, second: FloatPair) -> bool:
    """Return whether two spans overlap too much to be consecutive segments of one viewing.

    Consecutive segments may share a frame or a fixation.
    """
    overlap = min(first[1], second[1]) - max(first[0], second[0])
    return overlap > _MAX_SEGMENT_OVERLAP_FRACTION * min(first[1] - first[0], second[1] - second[0])
