"""Parser for the EyeLink ASC files that `edf2asc` writes."""

import re
import shlex
from pathlib import Path
from typing import NoReturn

import polars as pl

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.eyes import is_redundant_fixation, mark_eye_events, merge_eyes
from avgaze.preprocessing.gaze.recording import (
    CoordinateSpace,
    GazeRecording,
    make_drop_reason_column,
)
from avgaze.preprocessing.gaze.tabular.columns import read_columns
from avgaze.preprocessing.gaze.tabular.delimited import read_lines
from avgaze.preprocessing.gaze.tabular.table import build_table_from_lines
from avgaze.preprocessing.gaze.trackers.tracker_file import TrackerFile

EYELINK_MESSAGE_PATTERNS = {
    "trial": r"^TRIALID\b\s*(?P<trial>.*)",
    "video": r"^!V TRIAL_VAR (?:video|movie|clip|film)_?(?:name|file|filename)?\s+(?P<video>.+)",
    "end": r"^blank_screen$",
    "frame": (
        r"^!V VFRAME\s+(?P<frame>\d+)\s+(?P<left>-?[\d.]+)\s+(?P<top>-?[\d.]+)\s+(?P<video>.+?)"
        r"(?:\s+resize\s+(?P<width>[\d.]+)\s+(?P<height>[\d.]+))?$"
    ),
}
_TEXT = pl.col("text")
_WORDS = _TEXT.str.extract_all(r"\S+")
_TIMESTAMP = r"[0-9]{1,20}(?:\.[0-9]+)?"
_KEYWORD_LINE = (
    r"^(\*\* |(MSG|START|END|INPUT|BUTTON|V?PRESCALER)\s+\d|[SE](FIX|SACC|BLINK)\s+[LR]\s"
    r"|(SAMPLES|EVENTS|PUPIL)\s+[A-Z]{4,}\b)"
)
_BLOCK_MARGIN_MS = 100
_MISSING_DATA = 32768  # EyeLink writes a lost position as a dot, -32768 or 1e8.


def is_asc(file: TrackerFile) -> bool:
    """Return whether `file` is an EyeLink ASC file."""
    pattern = r"(?m)^(\*\* CONVERTED FROM|(MSG|START)\s+\d+(\.\d+)?\s)"
    return bool(re.search(pattern, file.prefix_text))


def is_edf(file: TrackerFile) -> bool:
    """Return whether `file` is a binary EyeLink EDF file."""
    return file.prefix.startswith(b"SR_RESEARCH")


def reject_edf(file: TrackerFile) -> NoReturn:
    """Raise an error with the command that converts the EDF `file` to ASC."""
    command = f"edf2asc -sg {shlex.quote(str(file.path.resolve()))}"
    fix = f"run `{command}`, from the EyeLink Developers Kit, and add the .asc file"
    raise AvgazeError(
        file.path, "an EyeLink text file (.asc)", "an EyeLink binary file (.edf)", fix
    )


def read_asc(file: TrackerFile) -> GazeRecording:
    """Read the samples of an ASC file, or its fixations if it has no samples."""
    path = file.path
    samples, keyword_lines = _split_lines(read_lines(path))
    kind = "SAMPLES" if samples.height else "EVENTS"
    blocks = keyword_lines.filter(_TEXT.str.contains(rf"^{kind}\s"))
    non_gaze_blocks = blocks.filter(~_TEXT.str.contains(rf"^{kind}\s+GAZE\b"))
    if non_gaze_blocks.height:
        line, text = non_gaze_blocks.row(0)
        raise AvgazeError(
            f"{path}, line {line}",
            f"{kind.lower()} in GAZE units, which are positions on the screen",
            f"{kind.lower()} in {' '.join(text.split()[1:2])} units",
            "convert the .edf file again, with `edf2asc -sg -eg`",
        )
    rows = (
        _read_samples(path, samples, blocks, keyword_lines)
        if samples.height
        else _read_fixations(path, keyword_lines)
    )
    rows = _apply_prescaler(path, rows, keyword_lines)
    messages = _read_messages(keyword_lines)
    start_times = keyword_lines.select(_extract_time("START")).drop_nulls().to_series()
    corner, screen = _read_screen_geometry(path, messages)
    return GazeRecording(
        path=path,
        format=f"EyeLink ASC {'samples' if samples.height else 'fixations'}",
        rows=rows.with_columns(pl.col("x") - corner[0], pl.col("y") - corner[1]).select(
            pl.col("^(line|time|end|x|y|drop_reason)$")
        ),
        space=CoordinateSpace(on_screen=True, units="pixels", screen=screen),
        time_unit="ms",
        messages=messages,
        message_patterns=EYELINK_MESSAGE_PATTERNS,
        start_times=tuple(start_times),
    )


def _extract_time(keyword: str) -> pl.Expr:
    """Return an expression for the timestamp that follows `keyword` at the start of a line."""
    return _TEXT.str.extract(rf"^{keyword}\s*({_TIMESTAMP})").cast(pl.Float64)


def _split_lines(lines: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the sample lines and the keyword lines, joining messages that span several lines."""
    is_exact_sample = _TEXT.str.contains(rf"^{_TIMESTAMP}(\t *-?[0-9]*\.[0-9]*){{3}}")
    lines = lines.with_columns(is_sample=is_exact_sample.fill_null(False))
    # Only the remaining lines, usually few, need the context of the lines around them.
    remaining_lines = lines.filter(~pl.col("is_sample")).with_columns(
        index=(~lines["is_sample"]).arg_true(), is_keyword=_TEXT.str.contains(_KEYWORD_LINE)
    )
    is_keyword, is_message = pl.col("is_keyword"), _TEXT.str.starts_with("MSG")
    start, end = (pl.when(is_keyword).then(_extract_time(name)) for name in ("START", "END"))
    is_in_block = _extract_time("").is_between(
        pl.coalesce(start.forward_fill(), start.min(), 0) - _BLOCK_MARGIN_MS,
        end.backward_fill().fill_null(float("inf")) + _BLOCK_MARGIN_MS,
    )
    field_pattern = (
        r"\t" if remaining_lines.height < lines.height else r"(\t|( +[-\d.e+]+){2}(\s|$))"
    )
    is_sample = _TEXT.str.contains(rf"^{_TIMESTAMP}{field_pattern}") & is_in_block
    follows_sample = (pl.col("index").diff() != 1).fill_null(True)
    in_message = (
        pl.when(is_keyword).then(is_message).when(is_sample | follows_sample).then(False)
    ).forward_fill()
    remaining_lines = remaining_lines.with_columns(in_message=in_message)
    remaining_lines = remaining_lines.with_columns(
        is_sample=~pl.col("in_message") & _TEXT.str.contains(r"^\d")
    )
    keyword_lines = remaining_lines.filter(
        is_keyword | pl.col("in_message"), _TEXT.str.contains(r"\S")
    )
    keyword_lines = keyword_lines.group_by(record=is_keyword.cum_sum(), maintain_order=True).agg(
        pl.first("line"), _TEXT.str.strip_chars().str.join("\n")
    )
    is_sample_line = (
        lines["is_sample"].clone().scatter(remaining_lines.filter("is_sample")["index"], True)
    )
    return lines.filter(is_sample_line).select("line", "text"), keyword_lines.select("line", "text")


def _apply_prescaler(path: Path, rows: pl.DataFrame, lines: pl.DataFrame) -> pl.DataFrame:
    """Divide positions by PRESCALER, which is 10 in files that store positions as integers."""
    factors = _parse_fields(path, lines.filter(_TEXT.str.starts_with("PRESCALER")), "", "factor")
    if not (factors["factor"] > 1).any():
        return rows
    rows = rows.join_asof(factors, on="line")
    return rows.with_columns(pl.col("x", "y") / pl.col("factor").fill_null(1).clip(1))


def _parse_fields(path: Path, lines: pl.DataFrame, *header: str) -> pl.DataFrame:
    """Parse the whitespace-separated fields that `header` names. An empty name skips a field."""
    indices = {name: index for index, name in enumerate(header) if name}
    texts = {"eye": indices.pop("eye")} if "eye" in indices else {}
    return read_columns(
        build_table_from_lines(path, header, lines, _WORDS), texts=texts, numbers=indices
    )


def _mask_lost_positions(rows: pl.DataFrame) -> pl.DataFrame:
    magnitude = pl.max_horizontal(pl.col("x", "y").abs())
    is_valid = magnitude.is_between(0, _MISSING_DATA, closed="none")
    return rows.with_columns(pl.when(is_valid).then(pl.col("x", "y")))


def _read_samples(
    path: Path, lines: pl.DataFrame, blocks: pl.DataFrame, keyword_lines: pl.DataFrame
) -> pl.DataFrame:
    """Read the sample `lines` and average the eyes. `blocks` holds the SAMPLES lines."""
    eye_names = _TEXT.str.extract_all(r"\b(LEFT|RIGHT)\b").list.eval(pl.element().str.head(1))
    blocks = blocks.select("line", eyes=eye_names.list.join("").cast(pl.Categorical))
    lines = lines.join_asof(blocks, on="line")
    if (undeclared_samples := lines.filter(pl.col("eyes").is_null())).height:
        fix = "convert the .edf file again, without -s or -nst"
        expected = "a SAMPLES line before the samples, which names the eyes and the units"
        raise AvgazeError(
            f"{path}, line {undeclared_samples['line'][0]}",
            expected,
            "a sample with no SAMPLES line above it",
            fix,
        )
    events = pl.concat(
        _parse_fields(
            path, keyword_lines.filter(_TEXT.str.starts_with(keyword)), "", "eye", "start", "end"
        ).with_columns(kind=pl.lit(kind))
        for keyword, kind in (("EBLINK", "blink"), ("ESACC", "saccade"))
    )
    parts = []
    for eyes in lines["eyes"].unique():
        header = ["time", "x", "y", *(["", "x2", "y2"] if len(eyes) > 1 else [])]
        rows = _parse_fields(path, lines.filter(eyes=eyes), *header)
        by_eye = []
        for eye, suffix in zip(eyes or "?", ("", "2"), strict=False):
            samples = _mask_lost_positions(
                rows.select("line", "time", x=f"x{suffix}", y=f"y{suffix}")
            )
            by_eye.append(mark_eye_events(samples, events.filter(eye=eye) if eyes else events))
        parts.append(merge_eyes(by_eye))
    return pl.concat(parts).sort("line") if len(parts) > 1 else parts[0]


def _read_fixations(path: Path, lines: pl.DataFrame) -> pl.DataFrame:
    fixations = lines.filter(_TEXT.str.starts_with("EFIX"))
    rows = _mask_lost_positions(
        _parse_fields(path, fixations, "", "eye", "time", "end", "", "x", "y")
    )
    return rows.with_columns(make_drop_reason_column({"other_eye": is_redundant_fixation(rows)}))


def _read_messages(lines: pl.DataFrame) -> pl.DataFrame:
    parts = _TEXT.str.extract_groups(rf"(?s)^MSG\s+(?P<time>{_TIMESTAMP})\s+(?P<text>.+)")
    messages = lines.select(parts.struct.unnest()).drop_nulls("time")
    return subtract_message_offsets(messages.cast({"time": pl.Float64}))


def subtract_message_offsets(messages: pl.DataFrame) -> pl.DataFrame:
    """Correct each message's time by the offset in ms that may precede its text.

    The offset states how long after the event the message was sent.
    """
    offset_pattern = r"^(-?[0-9]{1,20})[ \t]+"
    return messages.select(
        pl.col("time") - _TEXT.str.extract(offset_pattern).cast(pl.Float64).fill_null(0),
        _TEXT.str.replace(offset_pattern, ""),
    )


def _read_screen_geometry(
    path: Path, messages: pl.DataFrame
) -> tuple[tuple[float, float], tuple[float, float] | None]:
    """Return the coordinates of the screen's top left corner, and its size if it is stated."""
    for name in ("GAZE_COORDS", "DISPLAY_COORDS"):
        message_texts = messages.filter(_TEXT.str.starts_with(name))["text"].str.extract("(.*)")
        rectangles = {
            tuple(map(float, re.findall(r"-?\d+(?:\.\d+)?", text))) for text in message_texts
        }
        if len(rectangles) > 1:
            fix = "split the file where the screen changes"
            raise AvgazeError(
                path,
                f"the same screen in all {name} messages",
                " and ".join(sorted(set(message_texts))),
                fix,
            )
        if rectangles and len(rectangle := rectangles.pop()) == 4:
            left, top, right, bottom = rectangle
            if not all(1 <= span < 1e6 for span in (right - left, bottom - top)):
                expected = f"a screen's left, top, right and bottom after {name}"
                raise AvgazeError(
                    path, expected, repr(message_texts[0]), "correct or remove the message"
                )
            # `right` and `bottom` should be the last pixel, but many scripts send the size.
            width, height = (round(span + span % 2) for span in (right - left, bottom - top))
            return (left, top), (width, height)
    return (0, 0), None
