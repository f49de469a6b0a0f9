"""Segmentation of a recording into presentations, by its columns and its messages."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import polars as pl

from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.presentations.messages import MessageMatch, MessageMatcher
from avgaze.preprocessing.gaze.presentations.video_matching import VideoNameMatcher
from avgaze.preprocessing.gaze.presentations.video_mentions import (
    TrialMentions,
    VideoMention,
    assign_mentions,
)
from avgaze.preprocessing.gaze.recording import (
    MS_PER_UNIT,
    RECTANGLE_COLUMNS,
    GazeRecording,
    format_option,
)

_TIME = pl.col("time")
_MAX_FRAMES_DROPPED_AT_ONSET = 10

# The video's left, top, width and height on the screen. A file may omit the size.
LoggedRectangle = tuple[float, float, float | None, float | None]


@dataclass(frozen=True, kw_only=True)
class Presentation:
    """The rows of a recording that belong to one playback of one video."""

    recording: GazeRecording
    file: str
    rows: pl.DataFrame
    label: str | None = None  # The video's name as the file spells it.
    trial: str = ""
    onset: float | None = None  # The start of playback, in the unit of the column `time`.
    timing_source: str = ""  # Describes where `onset` or the frame numbers come from.
    first_frame: int | None = None  # The number that the file gives to the video's first frame.
    logged_rectangle: LoggedRectangle | None = None

    def __str__(self) -> str:
        parts = (self.file, self.recording.sheet, self.trial and f"trial {self.trial}")
        return " ".join(filter(None, parts))


@dataclass(frozen=True)
class _Trial:
    presentation: Presentation
    messages: pl.DataFrame
    start: float = -math.inf  # The time of its trial message.
    mentions: Sequence[VideoMention] = ()


class RecordingSegmenter:
    """Splits one recording into trials, and each trial into presentations."""

    def __init__(
        self,
        file: str,
        recording: GazeRecording,
        declaration: GazeDeclaration,
        video_matcher: VideoNameMatcher,
    ) -> None:
        self.file = file
        self.recording = recording
        self.declaration = declaration
        self.video_matcher = video_matcher
        self.message_matcher = MessageMatcher(recording, declaration, video_matcher)
        self.has_timing_pattern = bool(declaration.messages.onset or declaration.messages.frame)

    def iter_presentations(self) -> Iterator[Presentation]:
        """Yield the presentations, delimited by frame messages, onset messages or whole trials."""
        if self.recording.onset_error and not (self.declaration.onset or self.has_timing_pattern):
            raise self.recording.onset_error
        for trial in self._find_trials():
            if trial.presentation.rows.height:
                yield from (
                    self._split_by_frame_messages(trial)
                    or self._split_by_onset_messages(trial)
                    or self._make_single_presentation(trial)
                )

    def _split_by_columns(self) -> Iterator[tuple[Presentation, pl.DataFrame]]:
        """Yield the rows of each observer, trial and video, with the messages that belong to them.

        With a column `video`, a segment's messages are those since the previous segment ended.
        """
        recording, rows = self.recording, self.recording.rows
        messages = self.message_matcher.messages
        keys = [key for key in ("observer", "trial", "video") if key in rows.columns]
        if (
            recording.is_plain_table
            and "trial" not in keys
            and self.declaration.onset != "first_sample"
        ):
            keys = [key for key in keys if key != "observer"]  # Fewer segments are faster.
        parts = _partition_rows(rows, keys, merge_runs=recording.is_plain_table) if keys else [rows]
        last_times: dict[object, float] = {}
        for part in (part for part in parts if part.height):
            first_row = part.row(0, named=True)
            if "video" in first_row and first_row["video"] is None:
                continue
            shared_keys = {key: first_row[key] for key in keys if key in messages.columns}
            part_messages = messages.filter(
                True, *(pl.col(key).eq_missing(value) for key, value in shared_keys.items())
            )
            if part_messages.height and "video" in first_row:
                previous_time = last_times.get(tuple(shared_keys.values()), -math.inf)
                last_time = last_times[tuple(shared_keys.values())] = (
                    part.select(_TIME.max()).item() or previous_time
                )
                part_messages = part_messages.filter(
                    _TIME.is_between(previous_time, last_time, closed="right")
                )
            presentation = Presentation(
                recording=recording,
                file=self.file,
                rows=part.drop("video", "trial", strict=False),
                label=first_row.get("video"),
                trial=first_row.get("trial") or "",
                logged_rectangle=self._parse_rectangle(first_row),
            )
            yield presentation, part_messages

    def _find_trials(self) -> Iterator[_Trial]:
        if not self.message_matcher.messages.height:
            yield from (_Trial(*segment) for segment in self._split_by_columns())
            return
        for _, segments in groupby(self._split_by_columns(), lambda pair: _get_observer(pair[0])):
            trials: list[_Trial] = []
            leading_mentions: list[VideoMention] = []
            for segment, messages in segments:
                starts = self.message_matcher.find_matches("trial", messages)
                if starts and not trials:
                    leading_messages = messages.filter(
                        pl.col("message_index") < starts[0].message_index
                    )
                    leading_mentions = self._find_leading_mentions(leading_messages)
                trials += self._split_by_trial_messages(segment, messages, starts)
            if len(trials) == 1:  # No second trial reveals what the leading messages refer to.
                leading_mentions = [
                    mention
                    for mention in leading_mentions
                    if self.video_matcher.find_name_matches(mention.video)
                ]
            mentions_by_trial = assign_mentions(
                self.recording.path,
                leading_mentions,
                [self._locate_mentions(trial) for trial in trials],
                has_pattern=bool(self.declaration.messages.video),
            )
            for trial, mentions in zip(trials, mentions_by_trial, strict=True):
                yield replace(trial, mentions=mentions)

    def _split_by_trial_messages(
        self, segment: Presentation, messages: pl.DataFrame, starts: list[MessageMatch]
    ) -> Iterator[_Trial]:
        if not starts:
            yield _Trial(segment, messages)
        names = self.message_matcher.get_trial_names(starts)
        for name, (start, next_match) in zip(names, _pair_with_next(starts), strict=True):
            rows = self._slice_rows(segment.rows, start.time, next_match.time)
            label = start.groups.get("video") or segment.label
            is_in_trial = pl.col("message_index").is_between(
                start.message_index, next_match.message_index, closed="left"
            )
            presentation = replace(segment, rows=rows, trial=name, label=label)
            yield _Trial(presentation, messages.filter(is_in_trial), start.time)

    def _find_mentions(self, messages: pl.DataFrame) -> list[VideoMention]:
        """Return the messages that name a video, by the video pattern or by a file name."""
        find_matches = self.message_matcher.find_matches
        video_matches = {match.message_index: match for match in find_matches("video", messages)}
        frame_indices = {match.message_index for match in find_matches("frame", messages)}
        trial_matches = {match.message_index: match for match in find_matches("trial", messages)}
        mentions = []
        for index, time, text in messages.select("message_index", "time", "text").iter_rows():
            if index in video_matches:
                mentions.append(
                    VideoMention(time, text, video_matches[index].groups["video"], True)
                )
            elif index not in frame_indices and not self.declaration.messages.video:
                video = self.video_matcher.find_file_name(text)
                if not video and index in trial_matches:
                    video = self.video_matcher.find_unique_name(trial_matches[index].variable_text)
                if video:
                    mentions.append(VideoMention(time, text, video, False))
        return mentions

    def _find_leading_mentions(self, messages: pl.DataFrame) -> list[VideoMention]:
        """Return the mentions before the first trial, unless a video was played before it."""
        if self._find_last_onset(messages) is not None:
            return []
        return self._find_mentions(messages)

    def _find_last_onset(self, messages: pl.DataFrame) -> float | None:
        frame_matches = self.message_matcher.find_matches("frame", messages)
        matches = frame_matches or self.message_matcher.find_matches("onset", messages)
        return matches[-1].time if matches else None

    def _locate_mentions(self, trial: _Trial) -> TrialMentions:
        """Return the mentions in `trial`, with the times needed to assign them to a trial."""
        rows, messages = trial.presentation.rows, trial.messages
        mentions = [] if trial.presentation.label else self._find_mentions(messages)
        onset = self._find_last_onset(messages)
        if not mentions:
            return TrialMentions([], onset, math.inf, math.inf)
        end = pl.max("end" if "end" in rows.columns else "time")
        first_time, last_time = rows.select(a=_TIME.min(), b=end).row(0)
        start = max(time for time in (onset, first_time, trial.start) if time is not None)
        result_times = messages.filter(pl.col("text").str.starts_with("TRIAL_RESULT"))["time"]
        end_times = [
            match.time
            for match in self.message_matcher.find_matches("end", messages)
            if match.time > start
        ]
        stop = min([max(start, start if last_time is None else last_time), *end_times])
        midpoint = (start + stop) / 2
        return TrialMentions(mentions, onset, midpoint, min(result_times, default=math.inf))

    def _get_video_labels(self, trial: _Trial, presentation_count: int) -> list[str | None]:
        """Return the video label that `trial` gives for each of its presentations."""
        if trial.presentation.label:
            return [trial.presentation.label] * presentation_count
        mentions = [mention for mention in trial.mentions if mention.is_explicit] or trial.mentions
        videos = [mention.video for mention in mentions]
        if not videos and (word := self.video_matcher.find_unique_name(trial.presentation.trial)):
            videos = [word]
        distinct_videos = [video for video, _ in groupby(videos)]
        # `videos` has the right length if a video is presented twice in a row.
        for labels in (distinct_videos, videos):
            if len(labels) == presentation_count:
                return list(labels)
        return [None] * presentation_count

    def _split_by_frame_messages(self, trial: _Trial) -> list[Presentation]:
        """Return one presentation for each run of non-decreasing frame messages of one video."""
        runs: list[list[MessageMatch]] = []
        for match in self.message_matcher.find_matches("frame", trial.messages):
            if len(match.groups["frame"]) > 12:
                expected = "a frame number of at most 12 digits"
                raise self._make_invalid_value_error(expected, match.text)
            previous = runs[-1][-1].groups if runs else None
            if (
                previous
                and previous.get("video") == match.groups.get("video")
                and int(previous["frame"]) <= int(match.groups["frame"])
            ):
                runs[-1].append(match)
            else:
                runs.append([match])
        if not runs:
            return []
        first_frame = self._infer_first_frame(min(int(run[0].groups["frame"]) for run in runs))
        presentations = []
        for run, label in zip(runs, self._get_video_labels(trial, len(runs)), strict=True):
            times = np.array([match.time for match in run])
            frames = pl.Series([int(match.groups["frame"]) for match in run])
            stop = float(times[-1] + (np.median(np.diff(times)) if len(run) > 1 else 0))
            rows = self._slice_rows(trial.presentation.rows, run[0].time, stop)
            rows = rows.drop("frame", "last_frame", strict=False)
            time_columns = {"frame": "time"}
            if "end" in rows.columns:
                time_columns["last_frame"] = "end"
            for frame_column, time_column in time_columns.items():
                indices = np.searchsorted(times, rows[time_column].to_numpy(), "right") - 1
                rows = rows.with_columns(frames.gather(indices.clip(0)).alias(frame_column))
            rectangle = self._parse_rectangle(run[0].groups) or trial.presentation.logged_rectangle
            presentation = replace(
                trial.presentation,
                rows=rows,
                label=run[0].groups.get("video") or label,
                onset=times[0] if frames[0] == first_frame else None,
                timing_source="frame messages",
                first_frame=first_frame,
                logged_rectangle=rectangle,
            )
            presentations.append(presentation)
        return presentations

    def _parse_rectangle(self, fields: dict[str, Any]) -> LoggedRectangle | None:
        values = [fields.get(name) for name in RECTANGLE_COLUMNS]
        if None in values[:2]:
            return None
        with suppress(ValueError):
            left, top, width, height = (float(value or 0) for value in values)
            if max(abs(left), abs(top)) < 1e6 and all(
                length == 0 or 1 <= length < 1e6 for length in (width, height)
            ):
                return left, top, width or None, height or None
        raise self._make_invalid_value_error(
            "the video's left, top, width and height on the screen, in pixels", values
        )

    def _make_invalid_value_error(self, expected: str, actual: object) -> AvgazeError:
        return AvgazeError(self.recording.path, expected, repr(actual), "correct the file")

    @cached_property
    def _lowest_frame(self) -> int:
        """The lowest frame number in the whole recording.

        A single trial cannot determine the frame base, because it may lack its first message.
        """
        matches = (
            match
            for matches in self.message_matcher.get_candidates("frame")
            for match in matches.values()
        )
        return min(int(match.groups["frame"][:12]) for match in matches)

    def _infer_first_frame(self, lowest_trial_frame: int) -> int:
        """Return the number of the video's first frame: the declared one, or else 0 or 1."""
        if self.declaration.first_frame is not None:
            return self.declaration.first_frame
        is_ambiguous = self._lowest_frame > 1 or lowest_trial_frame > _MAX_FRAMES_DROPPED_AT_ONSET
        if is_ambiguous and self.declaration.messages.frame:
            raise AvgazeError(
                self.recording.path,
                "a frame message for frame 0 or 1 in each trial",
                f"a trial whose lowest frame number is {lowest_trial_frame}",
                "if these are the video's frame numbers, pass "
                f"{format_option('first_frame', '0 or 1')}; "
                "if the count continues from one video to the next, use --onset-message instead",
            )
        return min(self._lowest_frame, 1)

    def _split_by_onset_messages(self, trial: _Trial) -> list[Presentation]:
        """Return one presentation for each onset message, up to the next onset or end message."""
        if self.declaration.onset:
            return []
        rows, video_matcher = trial.presentation.rows, self.video_matcher
        onsets = self.message_matcher.find_matches("onset", trial.messages)
        if onsets and "video" in self.recording.rows.columns:
            # The next video's onset message can arrive just before the column `video` changes.
            latest_onset = rows.select(_TIME.quantile(0.9)).item()
            onsets = [match for match in onsets if match.time < latest_onset]
        if not onsets:
            return []
        ends = self.message_matcher.find_matches("end", trial.messages)
        presentations = []
        labels = self._get_video_labels(trial, len(onsets))
        for (onset, next_match), label in zip(_pair_with_next(onsets), labels, strict=True):
            video = onset.groups.get("video")
            end_times = (
                end.time for end in ends if not video or end.groups.get("video", video) == video
            )
            stop = min([next_match.time, *(end for end in end_times if end > onset.time)])
            text = onset.text
            mentioned_video = video_matcher.find_file_name(text) or video_matcher.find_unique_name(
                text
            )
            presentation = replace(
                trial.presentation,
                rows=self._slice_rows(rows, onset.time, stop),
                label=trial.presentation.label or video or mentioned_video or label,
                onset=onset.time,
                timing_source=f"the message {onset.text[:40]!r}",
            )
            presentations.append(presentation)
        return presentations

    def _make_single_presentation(self, trial: _Trial) -> list[Presentation]:
        """Return the whole `trial` as one presentation.

        With a declared onset or frame pattern, a trial without a match presented no video, so the
        result is empty.
        """
        if self.has_timing_pattern:
            return []
        rows, label = trial.presentation.rows, self._get_video_labels(trial, 1)[0]
        presentation = replace(
            trial.presentation, label=label, first_frame=self.recording.first_frame
        )
        onset = self.declaration.onset or self.recording.onset
        if not onset or "time" not in rows.columns:
            return [presentation]
        start = self._find_first_sample(trial) if onset == "first_sample" else 0
        end_times = [
            match.time for match in self.message_matcher.find_matches("end", trial.messages)
        ]
        if start is not None and end_times and end_times[-1] > start:
            stop = min(end for end in end_times if end > start)
            presentation = replace(presentation, rows=self._slice_rows(rows, start, stop))
        return [replace(presentation, onset=start or 0, timing_source=onset.replace("_", " "))]

    def _find_first_sample(self, trial: _Trial) -> float | None:
        """Return the time at which sampling began in `trial`.

        A file of fixations has no samples, and its first fixation can start earlier or later.
        """
        first: float | None = trial.presentation.rows.select(_TIME.min()).item()
        if first is None or not self.recording.has_fixations:
            return first
        if self.recording.onset == "time_zero" and not self.recording.is_plain_table:
            return 0  # The export's clock starts with each trial's recording.
        start = max((time for time in self.recording.start_times if time <= first), default=first)
        return max(start, trial.start)

    def _slice_rows(self, rows: pl.DataFrame, start: float, stop: float) -> pl.DataFrame:
        """Return the rows from `start` to `stop`, with overlapping fixations clipped at `stop`."""
        if "end" not in rows.columns and "duration_ms" in rows.columns:
            unit = self.recording.time_unit or self.declaration.time_unit or "ms"
            end = _TIME + pl.col("duration_ms") / MS_PER_UNIT[unit]
            rows = rows.with_columns(end=end).drop("duration_ms")
        if "end" not in rows.columns:
            return rows.filter(_TIME.is_between(start, stop, closed="left"))
        rows = rows.filter((pl.col("end") > start) | (start <= _TIME), stop > _TIME)
        return rows.with_columns(pl.col("end").clip(upper_bound=stop))


def _get_observer(presentation: Presentation) -> object:
    return presentation.rows["observer"][0] if "observer" in presentation.rows.columns else None


def _partition_rows(
    rows: pl.DataFrame, keys: Sequence[str], *, merge_runs: bool
) -> list[pl.DataFrame]:
    """Split `rows` into runs of equal `keys`, as zero-copy slices.

    With `merge_runs`, runs with the same keys are combined, which copies them.
    """
    runs = rows.select(pl.struct(keys).rle().struct.unnest())
    if merge_runs and runs["value"].is_duplicated().any():
        return rows.partition_by(keys)
    return [rows[start:stop] for start, stop in pairwise([0, *runs["len"].cum_sum()])]


def _pair_with_next(starts: Sequence[MessageMatch]) -> Iterable[tuple[MessageMatch, MessageMatch]]:
    """Pair each match with the next one, and the last with a sentinel at infinity."""
    return pairwise([*starts, MessageMatch(math.inf, "", {}, sys.maxsize)])
