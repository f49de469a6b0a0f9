"""Matching of the tracker messages that mark a trial, or a video's name, onset, end or frame."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import polars as pl

from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.core.errors import AvgazeError, format_list
from avgaze.preprocessing.gaze.presentations.video_matching import VideoNameMatcher
from avgaze.preprocessing.gaze.recording import GazeRecording, format_option
from avgaze.preprocessing.media.video_formats import is_video_file
from avgaze.preprocessing.sources.path_patterns import translate_pattern

# Messages that explicitly refer to a video. Others, such as SYNCTIME, may mark a fixation cross.
_VIDEO_WORDS = "(?:video|movie|clip|film)"
_GENERIC_EXPRESSIONS = {
    kind: (
        rf"^({_VIDEO_WORDS}[ _]?(\d+_|stimulus)?({after})|({before})[ _]?{_VIDEO_WORDS})"
        r"(?!_?[^\W\d_])"
    )
    for kind, after, before in (
        ("onset", "onset|start|started|on", "start|play"),
        ("end", "offset|end|ended|stop|stopped|off", "stop|end"),
    )
}
_PLACEHOLDERS = {
    "*": "(.*)",
    "{video}": "(?P<video>.+?)",
    "{frame}": r"(?P<frame>\d+)",
    " ": r"\s+",
}
END_WORDS = r"off|offset|end(ed|s)?|stop(ped|s)?|done|finish(ed)?|completed?|over|hid(e|den)|result"
PREPARATION_WORDS = r"(pre)?load(ed|ing)?|prepar(e|ed|ing)|request(ed)?|queued?|next|ready"
# A message that continues with one of these words marks a different event than its pattern does.
_OTHER_EVENT = re.compile(rf"(?i){END_WORDS}|{PREPARATION_WORDS}|paused?|abort(ed)?|failed|error")
_WORD = re.compile(r"[^\W\d_]+")
_FILE_NAME = re.compile(r"\S+\.\w{2,4}\b")
_NUMBER = re.compile(r"(?<![^\W_])\d+(?![^\W_])")
_TRIAL_NUMBER = re.compile(r"(?i)trial[\W_]*(?:(?:id|nr|no|num|number|index)[\W_]*)?(\d+)")


class MessageMatch(NamedTuple):
    """A message that matches a pattern, with the text that the pattern captured."""

    time: float
    text: str
    groups: dict[str, Any]
    message_index: int = 0  # Several messages can have the same time.
    variable_text: str = ""  # What the pattern's `*` matched, and what follows the pattern.
    qualifier: str = ""  # The word after the pattern, unless it is a video's name.
    is_longer_word: bool = False  # No space precedes `qualifier`, as in `stimulus_off`.


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    body = translate_pattern(" ".join(pattern.split()), _PLACEHOLDERS)
    end = r"[ \t]*(?m:$)" if pattern.rstrip().endswith("{video}") else r"(?![^\W_])"
    return re.compile(f"^{body}{end}", re.IGNORECASE)


class MessageMatcher:
    """Finds the messages of each kind (trial, video, onset, end or frame) in one recording.

    The attribute `messages` holds the recording's messages sorted by time, with a column
    `message_index`.
    """

    def __init__(
        self,
        recording: GazeRecording,
        declaration: GazeDeclaration,
        video_matcher: VideoNameMatcher,
    ) -> None:
        self.recording, self.video_matcher = recording, video_matcher
        self.patterns: dict[str, str] = declaration.messages.model_dump(exclude_none=True)
        messages = recording.messages.drop_nulls(["time", "text"]).sort("time", maintain_order=True)
        self.messages = messages.with_row_index("message_index")
        self._matches_by_kind: dict[str, list[dict[int, MessageMatch]]] = {}

    def find_matches(self, kind: str, messages: pl.DataFrame) -> list[MessageMatch]:
        """Return the matches of `kind` among `messages`, which are rows of `self.messages`.

        A declared pattern is the only one tried. Without one, generic messages such as VIDEO_ONSET
        are tried first, and then the file format's own expression.
        """
        if not messages.height:
            return []
        for by_index in self.get_candidates(kind):
            matches = [by_index[index] for index in messages["message_index"] if index in by_index]
            if matches and kind == "onset":
                matches = self._select_onsets(matches)
            if matches:
                return matches
        return []

    def get_candidates(self, kind: str) -> list[dict[int, MessageMatch]]:
        """Return the whole recording's matches by `message_index`, for each expression in turn."""
        if kind in self._matches_by_kind:
            return self._matches_by_kind[kind]
        if kind in self.patterns:
            expressions = [_compile_pattern(self.patterns[kind])]
        else:
            sources = [_GENERIC_EXPRESSIONS.get(kind), self.recording.message_patterns.get(kind)]
            if self.recording.has_specified_onsets and sources[1]:
                del sources[0]
            expressions = [re.compile(source, re.I | re.M) for source in sources if source]
        self._matches_by_kind[kind] = [
            self._match_all(kind, expression) for expression in expressions
        ]
        return self._matches_by_kind[kind]

    def _match_all(self, kind: str, expression: re.Pattern[str]) -> dict[int, MessageMatch]:
        matches = []
        is_open_ended = kind in self.patterns or expression.pattern == _GENERIC_EXPRESSIONS["onset"]
        for index, time, text in self.messages.select("message_index", "time", "text").iter_rows():
            if regex_match := expression.match(text):
                match = MessageMatch(time, text, regex_match.groupdict(), index)
                matches.append(
                    self._parse_remainder(match, regex_match) if is_open_ended else match
                )
        if kind != "end":
            matches = _drop_other_events(matches)
        if not all(match.is_longer_word for match in matches):
            matches = [match for match in matches if not match.is_longer_word]
        return {match.message_index: match for match in matches}

    def _parse_remainder(self, match: MessageMatch, regex_match: re.Match[str]) -> MessageMatch:
        """Return `match` with its fields set from the text that follows the pattern."""
        remainder = match.text[regex_match.end() :].partition("\n")[0]
        named_groups = regex_match.re.groupindex.values()
        wildcards = [
            text or ""
            for group_number, text in enumerate(regex_match.groups(), 1)
            if group_number not in named_groups
        ]
        match = match._replace(variable_text=" ".join([*wildcards, remainder]))
        if match.groups.get("frame") or not (word := re.match(r"([\W_]*)([^\W\d_]+)", remainder)):
            return match
        argument = remainder[word.start(2) :]
        if is_video_file(argument.split()[0].rstrip("\"',;)")) or any(
            name.start() == 0 for name in self.video_matcher.find_name_matches(argument)
        ):
            return match
        is_longer_word = bool(re.fullmatch(r"[_.-]+", word[1]))
        return match._replace(qualifier=word[2].casefold(), is_longer_word=is_longer_word)

    def _select_onsets(self, matches: list[MessageMatch]) -> list[MessageMatch]:
        """Return the onsets among one trial's `matches`, preferring those without a qualifier."""
        matches = [match for match in matches if not match.qualifier] or matches
        pattern = self.patterns.get("onset")
        if pattern is None:
            # With both `play_movie` and `VIDEO_ONSET`, the user must declare which is the onset.
            generic_matches = (
                re.match(_GENERIC_EXPRESSIONS["onset"], match.text, re.I) for match in matches
            )
            wordings = {
                re.sub(r"\d", "", regex_match[0].lower())
                for regex_match in generic_matches
                if regex_match
            }
            is_generic = "video" not in matches[0].groups
            return [] if is_generic and len(wordings) > 1 else matches
        if len({match.qualifier for match in matches}) > 1:
            raise AvgazeError(
                self.recording.path,
                f"only one kind of message in a trial that matches the onset pattern {pattern!r}",
                format_list(dict.fromkeys(repr(match.text[:40]) for match in matches), 6),
                f"give more of the message's text in {format_option('messages.onset', 'TEXT')}, "
                f"or pass '{pattern}*' if each of them starts a video",
            )
        return matches

    def get_trial_names(self, starts: Sequence[MessageMatch]) -> list[str]:
        """Return each trial's number from its start message, or else its 1-based position."""
        if "trial" in self.patterns:
            names = _extract_trial_names(starts)
        else:
            names = [start.groups.get("trial", "").strip() for start in starts]
        names = [
            name or start.groups.get("video") or str(position)
            for position, (name, start) in enumerate(zip(names, starts, strict=True), 1)
        ]
        # `--names 'trial 1=VIDEO'` also refers to a trial that the file calls 001.
        unpadded = {name: name.lstrip("0") or "0" for name in names}
        declared_names = self.video_matcher.declared_names
        return [
            unpadded[name]
            if f"trial {name}" not in declared_names and f"trial {unpadded[name]}" in declared_names
            else name
            for name in names
        ]


def _drop_other_events(matches: list[MessageMatch]) -> list[MessageMatch]:
    """Drop matches such as `stimulus off`, and `stimulus a.mp4 off` if `stimulus a.mp4` exists."""
    matches = [match for match in matches if not _OTHER_EVENT.fullmatch(match.qualifier)]
    stems = {}
    for match in matches:
        stem, _, last_word = match.text.rpartition(" ")
        if _OTHER_EVENT.fullmatch(last_word) and match.variable_text.endswith(f" {last_word}"):
            stems[match.message_index] = f"{stem} "
    if not stems:
        return matches
    other_stems = {f"{match.text} " for match in matches if match.message_index not in stems}
    other_stems |= {re.sub(r"\S+ $", "", text) for text in other_stems}
    return [match for match in matches if stems.get(match.message_index) not in other_stems]


def _extract_trial_names(starts: Sequence[MessageMatch]) -> list[str]:
    """Return each trial message's number, or empty strings if the messages have no numbers."""
    texts = [_FILE_NAME.sub("", start.variable_text) for start in starts]
    numbers = [_NUMBER.findall(text) for text in texts]
    labeled_numbers = [
        [number for number in _TRIAL_NUMBER.findall(start.text) if number in text][-1:]
        for start, text in zip(starts, texts, strict=True)
    ]
    names = [
        " ".join(labeled or unlabeled)
        for labeled, unlabeled in zip(labeled_numbers, numbers, strict=True)
    ]
    if len(set(names)) == 1 < len(names):
        names = list(map(" ".join, numbers))
    if not any(names) or len(set(names)) == 1 < len(names):
        return [""] * len(starts)
    # Among numbered trials, an unnumbered one must not take another's number.
    words = (" ".join(_WORD.findall(text)) or "unnumbered" for text in texts)
    return [name or word for name, word in zip(names, words, strict=True)]
