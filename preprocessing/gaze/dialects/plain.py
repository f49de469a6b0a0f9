"""The dialect of plain tables, and of exports that add a few rules to it.

A plain table is one that a lab has written itself, so many column names are accepted.
"""

from dataclasses import replace

import polars as pl

from avgaze.preprocessing.gaze.dialects.dialect import VIDEO_COLUMN_PATTERNS, Dialect
from avgaze.preprocessing.gaze.recording import CoordinateSpace
from avgaze.preprocessing.gaze.tabular.column_names import (
    EYE_PATTERNS,
    NON_PIXEL_UNIT_PATTERN,
    PIXEL_UNIT_PATTERN,
    TIME_UNIT_PATTERN,
)

_GAZE_WORD = "(?:gaze|fix|fixation|eye|pos|position|point|por|coord|coordinate|et|screen|2d)"
_PAIR_WORD = "(?:gaze(?:_?(?:pos|position|point|xy|coords?|coordinates))?|xy|pos|position)"
_CLOCK_FORMAT = "_(?:hh?_)?mm?_ss?(?:_(?:f+|s+|ms|0+))?"
_OPTIONAL_TIME_UNIT = f"(?:{TIME_UNIT_PATTERN}|{_CLOCK_FORMAT})?"
_FIXATION = "(?:fix_?|fixation_?)?"
_QUALIFIER = "(?:video|media|movie|stimulus|trial|sample|gaze|rel|relative|elapsed)"

c = pl.col


def _join_words(*words: str) -> str:
    """Return a pattern for `words` in order, with optional words such as `gaze` around them."""
    optional_words = f"(?:_?{_GAZE_WORD}){{0,3}}"
    return optional_words + "".join(f"_?{word}{optional_words}" for word in words)


def _list_axis_patterns(axis: str) -> list[str]:
    """Return the patterns for `axis`, preferring pixels, and then binocular positions."""
    pixels = f"(?:_?(?:in_?)?{PIXEL_UNIT_PATTERN})?"
    patterns = [axis, f"{axis}(_?({PIXEL_UNIT_PATTERN}|pos|position|coord|coordinate))?"]
    patterns += [f"(gaze|fix|fixation)_?{axis}{pixels}"]
    # Normalization drops the percent sign, so `x (% of width)` becomes `x_of_width`.
    other_units = f"(?:_?(?:in_?)?{NON_PIXEL_UNIT_PATTERN}|_of_(?:width|height|screen)){{1,2}}"
    for unit in (pixels, other_units):
        patterns += [_join_words(axis) + unit]
        for eye in ("(?:avg|average|mean)", *EYE_PATTERNS.values()):
            patterns += [
                f"(?:{_join_words(eye, axis)}|{_join_words(axis, eye)}){unit}"
                f"|{_join_words(axis)}{unit}_?{eye}"
            ]
    return [*patterns, _join_words(NON_PIXEL_UNIT_PATTERN, axis)]


def _list_bound_patterns(bound: str) -> list[str]:
    """Return the patterns for a fixation's start or end, preferring names that denote a time.

    If a table also has `startT` or `start_ms`, its column `start` is a sample number.
    """
    return [
        f"{_FIXATION}(?:{bound})(?:_?(?:time|t){_OPTIONAL_TIME_UNIT}|{TIME_UNIT_PATTERN})"
        f"|(?:time|t)_?(?:{bound}){_OPTIONAL_TIME_UNIT}",
        f"{_FIXATION}(?:{bound})(?:{_CLOCK_FORMAT})?",
    ]


_COLUMNS = {
    "video": VIDEO_COLUMN_PATTERNS,
    "observer": [
        "observer",
        "(observer|subject|subj|participant|viewer)(_?(id|name|nr))?",
        "(observer|subject|subj|participant|viewer)_?(code|label|no|num|number)"
        "|(sub|pp|person|respondent|user)(_?(id|name|nr))?|p_?id",
    ],
    "trial": "trial(_?(id|index|nr|number))?",
    "frame": [
        "frame",
        "(video_?)?frame_?(id|idx|index|nr|no|num|number)?",
        "(first|start|onset)_?frame|frame_?start",
    ],
    "last_frame": "(last|end|offset)_?frame|frame_?end",
    "time": [
        "time_ms",
        f"(time|time_?stamp|t){_OPTIONAL_TIME_UNIT}",
        *_list_bound_patterns("onset|start|begin"),
        f"{_QUALIFIER}_?time(_?stamp)?{_OPTIONAL_TIME_UNIT}|elapsed{_OPTIONAL_TIME_UNIT}",
    ],
    "end": _list_bound_patterns("end|offset|stop"),
    "duration": ["duration_ms", f"{_FIXATION}dur(ation)?{_OPTIONAL_TIME_UNIT}"],
    "x": _list_axis_patterns("x"),
    "y": _list_axis_patterns("y"),
}

PLAIN_DIALECT = Dialect(
    name="table",
    columns=_COLUMNS,
    required_roles=("x", "y"),
    # Pupil Player also exports tables of pupils and of surfaces.
    excluded_column_pattern="on_surf|on_srf|norm_pos_x",
    onset="time_zero",
    video_variable_patterns=VIDEO_COLUMN_PATTERNS,
    is_plain=True,
    detects_markers=True,
)
_PAIR_PATTERNS = [
    _PAIR_WORD,
    *(f"{eye}_?(eye_?)?{_PAIR_WORD}|{_PAIR_WORD}_?{eye}" for eye in EYE_PATTERNS.values()),
]
PLAIN_DIALECT_VARIANTS = (
    replace(
        PLAIN_DIALECT,
        name="iMotions",
        columns={
            "video": "sourcestimuliname",
            "observer": ["respondent(_?name)?", *_COLUMNS["observer"]],
            "message": "slideevent",
            "time": f"timestamp{_OPTIONAL_TIME_UNIT}",
            "x": _COLUMNS["x"],
            "y": _COLUMNS["y"],
        },
        required_roles=("video", "time", "x", "y"),
        time_unit="ms",
        # iMotions writes -1 for an eye that it did not detect.
        lost_conditions={eye: (c(f"x{eye}") == -1) & (c(f"y{eye}") == -1) for eye in ("", "2")},
        message_patterns={"onset": "^StartMedia", "end": "^EndMedia"},
    ),
    replace(
        PLAIN_DIALECT,
        name="PsychoPy ioHub",
        columns={
            **{role: _COLUMNS[role] for role in ("video", "observer", "trial")},
            "time": "time",
            "logged_time": "logged_time",
            "status": "status",
            "x": ["gaze_x", "left_gaze_x"],
            "y": ["gaze_y", "left_gaze_y"],
        },
        required_roles=("time", "logged_time", "status", "x", "y"),
        space=CoordinateSpace(on_screen=True, origin="centre"),
        time_unit="s",
        # With two eyes, 20 is a missing left eye, 2 a missing right eye, and 22 both.
        adjust_rows=lambda rows: rows.with_columns(is_binocular="x2" in rows.columns),
        lost_conditions={
            "": (c("status") != 0) & ~(c("is_binocular") & (c("status") == 2)),
            "2": ~c("status").is_in([0.0, 20.0]),
        },
    ),
    PLAIN_DIALECT,
    *(
        replace(
            PLAIN_DIALECT,
            columns={**_COLUMNS, "x": _PAIR_PATTERNS, "y": _PAIR_PATTERNS},
            required_roles=(clock, "x", "y"),
        )
        for clock in ("time", "frame")
    ),
)
