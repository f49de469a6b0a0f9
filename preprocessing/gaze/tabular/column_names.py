"""Parsing of column names into words, the eye that they refer to, and units."""

import re
from typing import Literal

from avgaze.config.gaze_declaration import PositionUnit, TimeUnit

Eye = Literal["left", "right"]

_TIME_UNIT_PATTERNS: dict[TimeUnit, str] = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|millis|millisecs?|milliseconds?",
    "us": "[uμ]s|[uμ]secs?|micros|microsecs?|microseconds?",
    "ns": "ns|nsecs?|nanos|nanosecs?|nanoseconds?",
}
_POSITION_UNIT_PATTERNS: dict[PositionUnit, str] = {
    "percent": "percent|percentage|perc|pct|prct|prc|pc",
    "degrees": "degs?|degrees?|dva|va|visual_?angle|angle",
    "fractions": "norm|normed|normali[sz]ed|mcsnorm|rel|relative|frac|fractions?|prop|proportion",
    "mm": "mm|dacsmm|millimet(?:er|re)s?",
    "cm": "cm|centimet(?:er|re)s?",
}
TIME_UNIT_PATTERN = f"_?(?:in_?)?(?:{'|'.join(_TIME_UNIT_PATTERNS.values())})"
PIXEL_UNIT_PATTERN = "(?:px|pix|pixels?)"
NON_PIXEL_UNIT_PATTERN = f"(?:{'|'.join(_POSITION_UNIT_PATTERNS.values())})"
EYE_PATTERNS: dict[Eye, str] = {"left": "(?:left|l)", "right": "(?:right|r)"}


def normalize_column_name(name: object) -> str:
    """Return `name` in lowercase snake case, so that `Time [ms]` becomes `time_ms`."""
    return "_".join(re.findall(r"[^\W_]+", str(name or "").casefold()))


def split_words(name: str) -> list[str]:
    """Return the lowercase words of a name in snake case, camel case or prose."""
    expanded_name = name.replace("%", " percent ").replace("°", " deg ").replace("º", " deg ")
    return normalize_column_name(
        re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", expanded_name)
    ).split("_")


def has_word(name: str, pattern: str) -> bool:
    """Return whether any word of `name` matches the regular expression `pattern` in full."""
    return any(re.fullmatch(pattern, word) for word in split_words(name))


def get_eye(name: str) -> Eye | None:
    """Return the eye that the column `name` refers to, or None if it names no eye."""
    for eye, pattern in EYE_PATTERNS.items():
        if eye in normalize_column_name(name) or has_word(name, f"[xy]?{pattern}[xy]?"):
            return eye
    return None


def remove_eye_word(name: str) -> str:
    """Return `name` without its eye, so that the names of a left and a right column are equal."""
    words = (re.sub("left|right", "", word) for word in split_words(name))
    return "".join(re.sub(r"^([xy]?)[lr]([xy]?)$", r"\1\2", word) for word in words)


def parse_time_unit(word: str) -> TimeUnit | None:
    """Return the time unit that `word` spells, or None if it is not a time unit."""
    return next(
        (unit for unit, pattern in _TIME_UNIT_PATTERNS.items() if re.fullmatch(pattern, word)), None
    )


def get_time_unit(name: str) -> TimeUnit | None:
    """Return the time unit at the end of `name`, as in `time_ms`, `Time (s)` or `TIMEMS`."""
    stem = "(?:time|stamp|start|end|onset|offset|dur|duration)"
    for unit, pattern in _TIME_UNIT_PATTERNS.items():
        # A plural such as `timestamps` is not a unit.
        if re.search(f"_(?:{pattern})$|{stem}(?!s$)(?:{pattern})$", normalize_column_name(name)):
            return unit
    return None if normalize_column_name(name) == "s" else parse_time_unit(split_words(name)[-1])


def get_position_unit(name: str) -> PositionUnit | None:
    """Return the position unit in `name`, or None if it states pixels or no unit."""
    if has_word(name, f"[xy]?{PIXEL_UNIT_PATTERN}[xy]?"):
        return None
    if has_word(name, "azimuth|elevation|yaw|pitch"):
        return "degrees"
    stem = "(?:gaze|fix|pos|left|right|[xy])*"
    for unit, pattern in _POSITION_UNIT_PATTERNS.items():
        if has_word(name, f"{stem}(?:{pattern}){stem}"):
            return unit
    return "fractions" if re.search(r"[\[(]0\s*(-|\.\.|,|to)\s*1[\])]", name) else None
