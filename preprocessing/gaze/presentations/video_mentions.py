"""Assignment of mentions to trials. A mention is a message that names a video.

Experiment scripts send the name before a trial's start message, inside the trial, or after its
video has ended.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.presentations.messages import END_WORDS, PREPARATION_WORDS
from avgaze.preprocessing.gaze.recording import format_option


class VideoMention(NamedTuple):
    """A message that names a video."""

    time: float
    text: str
    video: str
    is_explicit: bool  # It matches the declared video pattern or the file format's.

    @property
    def prefix(self) -> str:
        """The text before the video's name, which may also occur inside an earlier word."""
        match = re.match(rf"(.*)(?<![^\W_]){re.escape(self.video)}(?![^\W_])", self.text)
        return match[1] if match else self.text.partition(self.video)[0]

    @property
    def template(self) -> str:
        """The message's prefix without the numbers and directories that vary between trials."""
        return re.sub(r"\d+|\S*[/\\]", "", self.prefix).strip().casefold()


class TrialMentions(NamedTuple):
    """The mentions logged during one trial, with the trial's reference times."""

    mentions: list[VideoMention]
    last_onset: float | None
    midpoint: float  # The middle of playback. A later mention may refer to the next trial.
    result_time: float  # The time of TRIAL_RESULT, which ends an EyeLink trial, or infinity.


def assign_mentions(
    path: Path,
    leading_mentions: Sequence[VideoMention],
    trials: Sequence[TrialMentions],
    *,
    has_pattern: bool,
) -> list[list[VideoMention]]:
    """Return the mentions that refer to each of `trials`.

    `leading_mentions` precede the first trial. `has_pattern` is true if the user declared the video
    pattern, in which case an ambiguous mention refers to the trial that it was logged in.
    """
    by_template: dict[str, list[tuple[int, VideoMention]]] = defaultdict(list)
    for index, mentions in enumerate([leading_mentions, *(trial.mentions for trial in trials)], -1):
        for mention in mentions:
            by_template[mention.template].append((index, mention))
    mentions_by_trial: list[list[VideoMention]] = [[] for _ in range(len(trials) + 1)]
    for indexed_mentions in by_template.values():
        late_mentions = _find_late_mentions(indexed_mentions, trials)
        is_for_next_trial = bool(late_mentions) and _is_for_next_trial(
            path, indexed_mentions, late_mentions, trials, has_pattern
        )
        for index, mention in indexed_mentions:
            if index >= 0:
                offset = 1 if is_for_next_trial and (index, mention) in late_mentions else 0
                mentions_by_trial[index + offset].append(mention)
        # Several leading names are a playlist, unless the later trials are named in advance too.
        template_leading_mentions = [mention for index, mention in indexed_mentions if index < 0]
        is_recurring = (
            len(template_leading_mentions) < len(indexed_mentions)
            and len({mention.video for mention in template_leading_mentions}) == 1
        )
        if is_for_next_trial or is_recurring:
            is_first_trial_named = any(
                index == 0 and (0, mention) not in late_mentions
                for index, mention in indexed_mentions
            )
            if not is_first_trial_named and (is_for_next_trial or not late_mentions):
                mentions_by_trial[0] += template_leading_mentions[-1:]
    if (
        len(trials) == 1
        and not mentions_by_trial[0]
        and len({mention.video for mention in leading_mentions}) == 1
    ):
        mentions_by_trial[0] = list(leading_mentions)
    return [
        sorted(mentions, key=lambda mention: mention.time) for mentions in mentions_by_trial[:-1]
    ]


def _find_late_mentions(
    indexed_mentions: Sequence[tuple[int, VideoMention]], trials: Sequence[TrialMentions]
) -> set[tuple[int, VideoMention]]:
    """Return the mentions after their trial's midpoint that do not repeat an earlier one in it."""
    cutoff_times = [trial.midpoint for trial in trials]
    # A script that names a video before the first trial, and none in the last, is one trial ahead.
    if indexed_mentions[0][0] < 0 and indexed_mentions[-1][0] < len(trials) - 1:
        cutoff_times = [
            trial.midpoint if trial.last_onset is None else trial.last_onset for trial in trials
        ]
    in_trials = [(index, mention) for index, mention in indexed_mentions if index >= 0]
    early_mentions = {
        (index, mention.video)
        for index, mention in in_trials
        if mention.time <= cutoff_times[index]
    }
    return {
        (index, mention)
        for index, mention in in_trials
        if (index, mention.video) not in early_mentions
    }


def _is_for_next_trial(
    path: Path,
    indexed_mentions: Sequence[tuple[int, VideoMention]],
    late_mentions: set[tuple[int, VideoMention]],
    trials: Sequence[TrialMentions],
    has_pattern: bool,
) -> bool:
    """Return whether `late_mentions`, which share one template, name the next trial's video."""
    index, mention = min(late_mentions)
    is_sent_ahead = len(late_mentions) < len(indexed_mentions)
    is_sent_after_last = any(i == len(trials) - 1 for i, _ in late_mentions)
    words = re.findall(r"[^\W\d_]+", mention.template)
    is_variable = "trial_var" in mention.template
    if is_variable and all(i >= 0 for i, _ in indexed_mentions):
        return False  # Data Viewer assigns a variable to the trial in which it is sent.
    if is_sent_ahead != is_sent_after_last:
        return is_sent_ahead
    if is_variable or any(re.fullmatch(END_WORDS, word) for word in words):
        return False
    if any(re.fullmatch(PREPARATION_WORDS, word) for word in words):
        return True
    # Prefer the assignment that puts more mentions in trials that presented a video.
    current_count, next_count = (
        sum(
            i + step < len(trials) and trials[i + step].last_onset is not None
            for i, _ in late_mentions
        )
        for step in (0, 1)
    )
    if current_count != next_count and not is_sent_after_last:
        return next_count > current_count
    if len({mention.video for _, mention in indexed_mentions}) == 1 and is_sent_after_last:
        return False
    if all(mention.time > trials[i].result_time for i, mention in late_mentions):
        return True
    if has_pattern:
        return False
    pattern = repr(mention.prefix + "{video}")
    raise AvgazeError(
        path,
        "messages that name each video inside its trial",
        f"{mention.text[:60]!r} between the file's trials number {index + 1} and {index + 2}",
        f"if it names the next trial's video, pass {format_option('messages.trial', pattern)}; "
        f"if it names the previous trial's video, pass {format_option('messages.video', pattern)}",
    )
