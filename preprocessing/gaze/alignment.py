"""Assignment of gaze rows to the frames that were on screen, with counts of the dropped rows."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from avgaze.config.gaze_declaration import GazeClock, GazeCorrection
from avgaze.core.input_limits import MAX_GAZE_POINTS
from avgaze.preprocessing.media.timeline import Timeline

POINT_SCHEMA = pl.Schema(
    {"frame": pl.Int32, "observer": pl.String, "x": pl.Float64, "y": pl.Float64}
)
_NO_CORRECTION = GazeCorrection()
_MAX_BATCH_ROWS = 100_000  # Alignment needs about 150 bytes of memory per row.

Array = NDArray[Any]


class AlignedGaze(NamedTuple):
    """The gaze points of one video, and the counts of input rows by outcome."""

    points: pl.DataFrame  # Has the columns of `POINT_SCHEMA`.
    counts: Counter[str]  # The keys are "read", "kept" and "dropped_<reason>".
    by_observer: dict[str, dict[str, int]]
    by_presentation: dict[
        int, Counter[str]
    ]  # Empty unless the rows have the column `presentation`.


class _DropReasons:
    """The first reason to drop each row, as an index into `names`. Index 0 means kept."""

    def __init__(self, row_count: int) -> None:
        self.codes, self.names = np.zeros(row_count, np.uint8), ["kept"]

    def drop_rows(self, reason: str, mask: Array) -> None:
        if (name := f"dropped_{reason}") not in self.names:
            self.names.append(name)
        self.codes[mask & (self.codes == 0)] = self.names.index(name)

    def to_counter(self, counts: Array) -> Counter[str]:
        counts_by_name = dict(zip(self.names, counts.tolist(), strict=True))
        return +Counter({"read": int(counts.sum()), **counts_by_name})

    def count_by_group(self, groups: Array) -> Array:
        """Return the row counts as (group, outcome). `groups` has an index for each row."""
        shape = (groups.max(initial=0) + 1, len(self.names))
        cells = np.bincount(groups * shape[1] + self.codes, minlength=shape[0] * shape[1])
        return cells.reshape(shape)


def align_gaze(
    rows: pl.DataFrame,
    clock: GazeClock,
    timeline: Timeline,
    *,
    width: int,
    height: int,
    correction: GazeCorrection = _NO_CORRECTION,
    subject: str = "the gaze",
) -> AlignedGaze:
    """Convert gaze `rows` to at most one normalized point per frame and known observer.

    If an observer has several rows on one frame, the row that covers most of the frame's display
    interval is kept. Ties, such as between raw samples, go to the row that starts nearest the
    middle of the interval. Rows that have a frame number but no time are compared by distance to
    their mean position.

    Positions are divided by `width` and `height`. `subject` names the gaze in errors.
    """
    batches = [
        _align_batch(batch, clock, timeline, (width, height), correction, subject)
        for batch in _iter_observer_batches(rows)
    ]
    by_presentation: dict[int, Counter[str]] = defaultdict(Counter)
    for batch in batches:
        for index, counts in batch.by_presentation.items():
            by_presentation[index] += counts
    return AlignedGaze(
        pl.concat(batch.points for batch in batches).sort("frame", maintain_order=True),
        sum((batch.counts for batch in batches), Counter()),
        {name: counts for batch in batches for name, counts in batch.by_observer.items()},
        by_presentation,
    )


def _iter_observer_batches(rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Split `rows` into batches of whole observers, in order of name, to limit memory use.

    Fixations are not split: there are few of them, and MAX_GAZE_POINTS applies to their total.
    """
    has_durations = "duration_ms" in rows.columns and (rows["duration_ms"] > 0).any()
    if rows.height <= _MAX_BATCH_ROWS or has_durations or "last_frame" in rows.columns:
        yield rows
        return
    by_observer = rows.select("observer").with_row_index().group_by("observer").agg("index")
    groups = by_observer.sort(pl.col("observer").cast(pl.String), nulls_last=True)
    batch = (pl.col("index").list.len().cum_sum() // _MAX_BATCH_ROWS).alias("batch")
    for _, observers in groups.group_by(batch, maintain_order=True):
        yield rows[observers["index"].explode()]


def _align_batch(
    rows: pl.DataFrame,
    clock: GazeClock,
    timeline: Timeline,
    size: tuple[int, int],
    correction: GazeCorrection,
    subject: str,
) -> AlignedGaze:
    drop_reasons = _DropReasons(rows.height)
    if "drop_reason" in rows.columns:
        for reason in sorted(rows["drop_reason"].drop_nulls().unique()):
            drop_reasons.drop_rows(reason, rows["drop_reason"].eq_missing(reason).to_numpy())
    with np.errstate(over="ignore"):  # A position that overflows is dropped as missing.
        x = _apply_correction(_to_float_array(rows["x"]) / size[0], correction, 0)
        y = _apply_correction(_to_float_array(rows["y"]) / size[1], correction, 1)
    drop_reasons.drop_rows("no_position", ~(np.isfinite(x) & np.isfinite(y)))
    time_columns = ("frame", "frame") if clock == "frame" else ("time_ms", "duration_ms")
    begins, extents = (_to_float_array(rows[name]) for name in time_columns)
    if clock == "frame" and "last_frame" in rows.columns:
        extents = _to_float_array(rows["last_frame"].fill_null(rows["frame"]))
    is_timed = np.isfinite(begins) & np.isfinite(extents)
    drop_reasons.drop_rows("no_time", ~is_timed)
    drop_reasons.drop_rows("off_picture", (x < 0) | (x >= 1) | (y < 0) | (y >= 1))
    drop_reasons.drop_rows("negative_duration", extents < (begins if clock == "frame" else 0))

    begins, extents = np.where(is_timed, begins, 0), np.where(is_timed, extents, 0)
    frame_count, bounds = timeline.n_frames, timeline.bounds_us
    if clock == "frame":
        shift = round(correction.shift_ms / 1000 * frame_count / timeline.duration_s)
        first, last = begins.astype(np.int64) + shift, extents.astype(np.int64) + shift
    else:
        zero_us = timeline.first_frame_us if clock == "container" else 0
        start = _to_microseconds(begins + correction.shift_ms) - zero_us
        end = start + _to_microseconds(extents).clip(1)
        first = np.searchsorted(bounds, start, "right") - 1
        last = np.searchsorted(bounds, end, "left") - 1 if extents.any() else first
    drop_reasons.drop_rows("before_first_frame", last < 0)
    drop_reasons.drop_rows("after_last_frame", first >= frame_count)
    row = np.flatnonzero(drop_reasons.codes == 0)
    first, last = first[row], last[row]
    clipped_count = int(((first < 0) | (last >= frame_count)).sum())
    row, frame = _expand_frame_ranges(subject, row, first.clip(0), last.clip(None, frame_count - 1))

    names, observer = _rank_observers(rows["observer"])
    is_unknown = observer[row] == len(names)
    # A slot identifies a (frame, observer) pair. Sparse slots are renumbered to save memory.
    slot = frame * (len(names) + 1) + observer[row]
    if frame_count * (len(names) + 1) > 4 * len(slot):
        slot = np.unique(slot, return_inverse=True)[1]

    def iter_costs() -> Iterator[Array]:
        """Yield the tie-breaking costs of the remaining rows lazily, by decreasing priority."""
        if clock == "frame":
            slot_sizes = np.bincount(slot)[slot]
            deviations = (
                axis[row] - np.bincount(slot, axis[row])[slot] / slot_sizes for axis in (x, y)
            )
            yield np.hypot(*deviations).round(9)
        else:
            if extents.any():
                overlap_start = np.maximum(start[row], bounds[frame])
                yield overlap_start - np.minimum(end[row], bounds[frame + 1])
            yield np.abs(2 * start[row] - bounds[frame] - bounds[frame + 1])
        yield x[row]
        yield y[row]
        yield row

    def has_conflicts() -> bool:
        return bool(np.bincount(slot[~is_unknown]).max(initial=0) > 1)

    costs = iter_costs()
    while has_conflicts():  # The last cost is unique to each row, so this terminates.
        cost = next(costs)
        min_cost = np.full(slot.max(initial=0) + 1, np.inf)
        np.minimum.at(min_cost, slot, cost.astype(np.float64))
        is_best = (cost == min_cost[slot]) | is_unknown
        row, frame = row[is_best], frame[is_best]
        slot, is_unknown = slot[is_best], is_unknown[is_best]
    is_superseded = np.ones(rows.height, bool)
    is_superseded[row] = False
    drop_reasons.drop_rows("for_another_on_the_same_frame", is_superseded)

    points = pl.DataFrame({"slot": slot, "frame": frame, "observer": observer[row]})
    sort_columns = ["slot", "x", "y"] if is_unknown.any() else ["slot"]
    points = points.with_columns(x=x[row], y=y[row]).sort(sort_columns)
    observer_names = pl.Series([*names, None], dtype=pl.String).gather(points["observer"])
    observer_table, by_presentation = drop_reasons.count_by_group(observer), {}
    if "presentation" in rows.columns:
        presentation_table = drop_reasons.count_by_group(
            rows["presentation"].cast(pl.Int64).to_numpy()
        )
        by_presentation = dict(enumerate(map(drop_reasons.to_counter, presentation_table)))
    points = points.with_columns(observer=observer_names).select(POINT_SCHEMA.names())
    total_counts = drop_reasons.to_counter(observer_table.sum(axis=0))
    total_counts += Counter(kept_but_cut_at_an_end=clipped_count)
    by_observer = {
        name: dict(drop_reasons.to_counter(counts))
        for name, counts in zip(names, observer_table, strict=False)
    }
    return AlignedGaze(points.cast(POINT_SCHEMA), total_counts, by_observer, by_presentation)


def _to_float_array(column: pl.Series) -> Array:
    return column.cast(pl.Float64).to_numpy()


def _to_microseconds(milliseconds: Array) -> Array:
    return np.asarray(np.rint(milliseconds.clip(-1e14, 1e14) * 1000), np.int64)


def _apply_correction(fractions: Array, correction: GazeCorrection, axis: int) -> Array:
    scale = correction.scale[axis] * (-1 if (correction.flip_x, correction.flip_y)[axis] else 1)
    if (scale, correction.offset[axis]) == (1, 0):
        return fractions  # The arithmetic below would introduce rounding errors.
    return np.asarray((fractions - 0.5) * scale + 0.5 + correction.offset[axis])


def _expand_frame_ranges(
    subject: str, row: Array, first: Array, last: Array
) -> tuple[Array, Array]:
    """Repeat each `row` index for the frames `first` to `last`, and return rows and frames."""
    lengths = last - first + 1
    if (lengths == 1).all():
        return row, first
    MAX_GAZE_POINTS.check_value(subject, lengths.sum())
    offsets = np.cumsum(lengths) - lengths
    return row.repeat(lengths), (first - offsets).repeat(lengths) + np.arange(lengths.sum())


def _rank_observers(observers: pl.Series) -> tuple[list[str], Array]:
    """Return the sorted observer names, and each row's index into them (their count for null)."""
    names = sorted(observers.drop_nulls().unique())
    indices = observers.cast(pl.Enum(names)).to_physical().cast(pl.Int64)
    return names, indices.fill_null(len(names)).to_numpy()
