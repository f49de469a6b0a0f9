"""Combination of two eyes into one observer. `merge_eyes` does the averaging for all formats."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from avgaze.config.gaze_declaration import TimeUnit
from avgaze.preprocessing.gaze.recording import MS_PER_UNIT, make_drop_reason_column

_MAX_SACCADE_MS = 100
_DROP_REASON = pl.col("drop_reason")


def _is_within_intervals(times: pl.Series, starts: pl.Series, ends: pl.Series) -> pl.Expr:
    """Test whether each of `times` lies in any closed interval. The intervals may overlap."""
    is_complete = starts.is_not_null() & ends.is_not_null()
    started_count = starts.filter(is_complete).sort().search_sorted(times, "right")
    return pl.lit(started_count > ends.filter(is_complete).sort().search_sorted(times, "left"))


def mark_eye_events(samples: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
    """Set `drop_reason` in one eye's `samples` from its `events` (`kind`, `start`, `end`).

    A saccade that encloses a blink is an artifact of the eyelid, so its positions become null.
    """
    events = events.drop_nulls(["start", "end"])
    blinks, saccades = (events.filter(kind=kind) for kind in ("blink", "saccade"))
    blink_starts = blinks["start"].sort()
    artifacts = saccades.filter(
        blink_starts.search_sorted(saccades["end"], "left")
        > blink_starts.search_sorted(saccades["start"], "left")
    )

    def is_during_event(intervals: pl.DataFrame) -> pl.Expr:
        return _is_within_intervals(samples["time"], intervals["start"], intervals["end"])

    return samples.with_columns(
        make_drop_reason_column(
            {"blink": is_during_event(blinks), "saccade": is_during_event(saccades)}
        ),
        pl.when(~is_during_event(artifacts)).then(pl.col("x", "y")),
    )


def merge_eyes(eyes: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Average `x` and `y` over the tracked eyes. The tables must have corresponding rows.

    A sample is marked as a saccade if any tracked eye is in one. All other columns come from the
    first eye.
    """
    if len(eyes) == 1:
        return eyes[0]
    has_position = pl.all_horizontal(pl.col("x", "y").is_not_null())
    is_tracked = has_position & (_DROP_REASON.is_null() | (_DROP_REASON == "saccade"))
    tracked = [
        eye.select(pl.when(is_tracked).then(pl.col("x", "y", "drop_reason"))) for eye in eyes
    ]
    rows = eyes[0].with_columns(
        pl.mean_horizontal(pl.lit(eye[axis]) for eye in tracked).alias(axis) for axis in "xy"
    )
    return rows.with_columns(
        drop_reason=pl.when(has_position)
        .then(pl.coalesce(eye["drop_reason"] for eye in tracked))
        .otherwise(pl.coalesce(eye["drop_reason"] for eye in eyes))
    )


def align_eyes(eyes: Sequence[pl.DataFrame]) -> list[pl.DataFrame]:
    """Give each eye's table one row for every sampling time of any eye, for `merge_eyes`."""
    if all(eye["time"].equals(eyes[0]["time"]) for eye in eyes[1:]):
        return list(eyes)
    eyes = [eye.drop_nulls("time").sort("time") for eye in eyes]
    steps = pl.concat(eye["time"].diff() for eye in eyes).to_frame()
    tolerance = (steps.filter(pl.col("time") > 0).median().item() or 0) / 2

    def join_nearest(left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
        return left.join_asof(right, on="time", strategy="nearest", tolerance=tolerance)

    timeline = eyes[0].drop("x", "y", "drop_reason")
    for eye in eyes[1:]:
        joined = join_nearest(eye, timeline.select("time", is_matched=True))
        unmatched = joined.filter(pl.col("is_matched").is_null()).select(timeline.columns)
        timeline = pl.concat([timeline, unmatched]).sort("time")
    return [join_nearest(timeline, eye.select("time", "x", "y", "drop_reason")) for eye in eyes]


def is_redundant_fixation(fixations: pl.DataFrame, time_unit: TimeUnit = "ms") -> pl.Expr:
    """Match the fixations that duplicate those of the eye with the most fixation time.

    The fixations of two eyes start and end at different times, so they cannot be averaged. A
    fixation of the other eye is kept if the primary eye is lost for more than half of it, or for
    longer than a saccade lasts.
    """
    duration = pl.col("end") - pl.col("time")
    valid_fixations = fixations.drop_nulls(["eye", "x", "y"]).filter(duration >= 0)
    total_durations = valid_fixations.group_by("eye").agg(duration=duration.sum())
    if total_durations.height < 2:
        return pl.lit(False)
    primary_eye = total_durations.sort("duration", pl.col("eye").cast(pl.String))["eye"][-1]
    intervals = valid_fixations.filter(eye=primary_eye).sort("time").select("time", "end")
    edges = np.maximum.accumulate(intervals.to_numpy().ravel())
    is_fixation = np.arange(len(edges)) % 2
    covered_until = np.cumsum(np.diff(edges, prepend=edges[0]) * is_fixation)
    start, end = (np.interp(fixations[name], edges, covered_until) for name in ("time", "end"))
    uncovered = duration - pl.Series(end - start)
    max_uncovered = (duration / 2).clip(upper_bound=_MAX_SACCADE_MS / MS_PER_UNIT[time_unit])
    return pl.col("eye").ne(primary_eye) & (uncovered <= max_uncovered)
