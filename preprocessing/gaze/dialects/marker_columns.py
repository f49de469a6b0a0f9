"""Detection of validity, confidence and event columns from their names and values."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from avgaze.core.errors import LINE_BREAK, AvgazeError, format_list
from avgaze.preprocessing.gaze.dialects.dialect import MIN_CONFIDENCE
from avgaze.preprocessing.gaze.dialects.viewing_columns import (
    VIEWING_WORDS,
    UnclassifiedColumn,
    has_variation_within_viewing,
)
from avgaze.preprocessing.gaze.recording import format_option
from avgaze.preprocessing.gaze.tabular.column_names import (
    Eye,
    get_eye,
    has_word,
    normalize_column_name,
    split_words,
)

_NO_POSITION = "no_position"
# Patterns for the lowercase letters of a cell, keyed by the drop reason. "" keeps the row.
_LABEL_PATTERNS = {
    "": "(fix|fixa|fixation|fixating|efix|pursuit|smoothpursuit|purs|sp|gaze|sample|undefined"
    "|unclassified|unknown|other|none|valid|ok|okay|good|tracked|tracking|found|detected|open|high)s?",
    "saccade": "(saccad(e|ic|ing)|sacc?|esacc|isac|[hl]?pso|i[hl]ps|glissade"
    "|postsaccadicoscillation)s?",
    "blink": "(blink|blinking|eblink|eyeblink|closed|eyesclosed)s?",
    _NO_POSITION: "lost|loss|(track|tracking|data|signal)(loss|lost)|eyes?notfound|invalid|missing"
    "|gap|no(t?)(valid|ok|tracked|tracking|found|detected|data|gaze|eyes?|signal)|untracked|bad"
    "|noise|art[ie]fact|error|fail|failed|low",
}
# These labels mark a row only if the column name refers to the state of the data.
_WEAK_LABELS = (
    "open|closed|eyesclosed|high|low|good|bad|ok|okay|error|fail|failed|noise|gap|loss"
    "|none|other|unknown"
)
_REASON_BY_LETTER = {"f": "", "p": "", "u": "", "s": "saccade", "b": "blink"}
_BOOLEANS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}
_MISSING_VALUES = {"", ".", "-", "na", "n/a", "nan", "null"}

# The remaining patterns match words in a column name.
_FLAG_WORDS = {  # Each maps to a drop reason and the truth value that triggers it.
    "(is)?(invalid|lost|loss|trackloss|missing|bad|art[ie]fact|excluded?|rejected|dropout)": (
        _NO_POSITION,
        1,
    ),
    "(is|in)?(blink|blinks|blinking|closed)": ("blink", 1),
    "(is|in)?(saccade|saccades|sacc)": ("saccade", 1),
    "(is|gaze|left|right)?(valid|ok|good|tracked|tracking|found|detected|usable|success|keep"
    "|included?|present|open|worn|pass|passed|accepted|reliable)": (_NO_POSITION, 0),
}
# Any of these words makes a name refer to gaze. `face_present`, for example, has none.
_GAZE_WORDS = (
    "(is|in|gaze|left|right)?(valid|invalid|validity|blink|saccade|sacc|art[ie]fact|trackloss)"
    "|gaze|eyes?|events?|movement|excluded?|rejected"
)
_NEUTRAL_WORDS = "no|not|non|was|row|frame|pos|position|xy?|fix|fixation|em|ivt|idt"
_VALIDITY_WORDS = "(gaze|left|right)?(validity|val)(left|right)?"
_BLINK_ID = "blink_?(id|index)"
_STATUS_WORDS = "status|state|flags?|quality|qc|error|err"
_CONFIDENCE_WORDS = "confidence|conf|quality|certainty|reliability"
_EVENT_WORDS = "events?|label|labels|class|classification|movement|category|type"
_GENERIC_WORDS = (
    "is|in|has|gaze|eyes?|et|sample|data|signal|track|tracker|tracking|point|code|score|level"
)
_OTHER_SUBJECT_WORDS = (
    "pupil|origin|cue|target|prev|previous|next|before|after|around|aoi|roi|count|n|num"
    "|dur|duration|time|rate|head|mouse|cursor|key|button|response|answer|rating|calibration"
    "|audio|sound|video|stimulus|amplitude|velocity|direction|latency"
)
_IDENTIFIER_WORDS = f"id|idx|index|{VIEWING_WORDS}"
_MIN_TOBII_LOST_CODE, _MAX_TOBII_CODE = 2, 4
_MAX_CODE_COUNT = 10
_MAX_RATING = 10


@dataclass(frozen=True)
class MarkerColumn:
    """A column that marks rows as blinks, saccades or invalid samples."""

    column: UnclassifiedColumn
    role: str  # `event`, `valid` or `confidence`.
    drop_conditions: Mapping[str, pl.Expr]  # Keyed by the drop reason.

    @property
    def eye(self) -> Eye | None:
        """The eye that the column refers to, or None if it applies to both."""
        return get_eye(self.column.name)


def _get_subject(name: str) -> str:
    """Return `name` without its eye and without generic words such as `gaze` or `sample`."""
    ignored = f"{_GENERIC_WORDS}|percent|left|right|l|r"
    return "_".join(word for word in split_words(name) if not re.fullmatch(ignored, word))


def _is_about_gaze(name: str) -> bool:
    """Return whether `name` has a gaze-specific word, or no word about another subject."""
    if has_word(name, _IDENTIFIER_WORDS):
        return False
    known_words = "|".join(
        [_EVENT_WORDS, _STATUS_WORDS, _VALIDITY_WORDS, _NEUTRAL_WORDS, *_FLAG_WORDS]
    )
    words = filter(None, _get_subject(name).split("_"))
    return has_word(name, _GAZE_WORDS) or all(re.fullmatch(known_words, word) for word in words)


def is_confidence_name(name: str) -> bool:
    """Return whether `name` denotes a tracker's confidence or quality value."""
    return bool(re.fullmatch(f"(left|right)?({_CONFIDENCE_WORDS})", _get_subject(name)))


def is_lost_position(suffix: str = "") -> pl.Expr:
    """Match a null position, or a sentinel that trackers write for a lost sample.

    `suffix` selects the eye: "" for `x` and `y`, or "2" for `x2` and `y2`.
    """
    x, y = pl.col(f"x{suffix}"), pl.col(f"y{suffix}")
    is_sentinel = (x == y) & (x.is_in([0.0, -1.0]) | (x <= -999) | (x >= 9999))
    return is_sentinel.fill_null(True) | x.is_null() | y.is_null()


def find_markers(
    path: Path,
    rows: pl.DataFrame,
    columns: Sequence[UnclassifiedColumn],
    overridden_roles: Collection[str],
) -> Iterator[MarkerColumn]:
    """Yield the markers among `columns`. `overridden_roles` are those set in `gaze.columns`."""
    for column in columns:
        is_experimental_factor = has_word(column.name, VIEWING_WORDS) and not has_word(
            column.name, _GAZE_WORDS
        )
        if (
            is_experimental_factor or has_word(column.name, _OTHER_SUBJECT_WORDS)
        ) and not column.role:
            continue
        marker = _MarkerClassifier(path, rows, column, columns, overridden_roles).classify_column()
        if marker and (
            column.role or marker.role not in overridden_roles or _is_event_flag(marker)
        ):
            yield marker


def _is_event_flag(marker: MarkerColumn) -> bool:
    """Return whether `marker` flags blinks or saccades, which a `valid` override keeps in use."""
    return marker.role == "valid" and _NO_POSITION not in marker.drop_conditions


class _MarkerClassifier:
    """Decides whether one column is a marker, and which of its values drop a row."""

    def __init__(
        self,
        path: Path,
        rows: pl.DataFrame,
        column: UnclassifiedColumn,
        columns: Sequence[UnclassifiedColumn],
        overridden_roles: Collection[str],
    ) -> None:
        self.path, self.rows, self.column, self.overridden_roles = (
            path,
            rows,
            column,
            overridden_roles,
        )
        self.cells, self.subject = pl.col(column.key), _get_subject(column.name)
        self.sibling_columns = [
            other for other in columns if _get_subject(other.name) == self.subject
        ]

    def classify_column(self) -> MarkerColumn | None:
        if self.rows[self.column.key].dtype.is_float():
            return self._classify_confidence()
        if not (values := self._list_values(self.column)):
            return None
        if numbers := _parse_numbers(values):
            return self._classify_numbers(numbers)
        return self._classify_labels(values)

    def _list_values(self, column: UnclassifiedColumn) -> list[str]:
        values = self.rows[column.key].unique().drop_nulls().cast(pl.String)
        return sorted(value for value in values if value.lower() not in _MISSING_VALUES)

    def _has_variation_within_viewing(self) -> bool:
        """Return False for a trial variable, such as cue validity, which marks no samples."""
        return has_variation_within_viewing(self.rows, self.column.key)

    def _can_be_constant(self) -> bool:
        """Return whether the name alone shows that the column is not a trial variable."""
        words = f"{_GAZE_WORDS}|track(ed|ing|er)|lost|usable|keep|included?|worn"
        return bool(get_eye(self.column.name)) or has_word(self.column.name, words)

    def _classify_confidence(self) -> MarkerColumn | None:
        maximum = self.rows.select(self.cells.max()).item()
        if maximum is None or "valid" in self.overridden_roles:
            return None
        if not ((maximum <= 1 and self._can_be_constant()) or self._has_variation_within_viewing()):
            return None
        if maximum <= 1 or _MAX_RATING < maximum <= 100:
            threshold = MIN_CONFIDENCE * (1 if maximum <= 1 else 100)
            return MarkerColumn(self.column, "confidence", {_NO_POSITION: self.cells < threshold})
        expected, actual = "a confidence from 0 to 1, or from 0 to 100", f"values up to {maximum:g}"
        fix = f"rescale it, or pass {format_option('columns', 'valid=')} to keep all rows"
        raise AvgazeError(f"{self.path}, column {self.column.name}", expected, actual, fix)

    def _classify_labels(self, values: Sequence[str]) -> MarkerColumn | None:
        name, role = self.column.name, self.column.role
        has_marker_word = has_word(
            name, "|".join([_EVENT_WORDS, _STATUS_WORDS, _VALIDITY_WORDS, *_FLAG_WORDS])
        )
        has_marker_name = bool(role) or (has_marker_word and _is_about_gaze(name))
        words = {value: re.sub(r"[\W\d_]", "", value.lower()) for value in values}
        reasons = {
            value: reason
            for value, word in words.items()
            for reason, labels in _LABEL_PATTERNS.items()
            if re.fullmatch(f"({labels})(left|right|[lrb])?", word)
        }
        letters = set(words.values())
        if (
            "f" in letters
            and letters <= _REASON_BY_LETTER.keys()
            and (has_marker_name or "s" in letters)
        ):
            reasons = {value: _REASON_BY_LETTER[word] for value, word in words.items()}
        is_validity = role in ("valid", "invalid") or re.fullmatch(_VALIDITY_WORDS, self.subject)
        if (
            is_validity
            and len(reasons) < len(values)
            and (role or "valid" not in self.overridden_roles)
        ):
            option = format_option("columns", "valid=")
            fix = f"replace the values by 1 and 0, or pass {option} to keep all rows"
            subject = f"{self.path}, column {name}"
            raise AvgazeError(subject, "values such as valid and invalid", format_list(values), fix)
        is_weak = all(re.fullmatch(_WEAK_LABELS, words[value]) for value in reasons)
        if not has_marker_name and (is_weak or 2 * len(reasons) < len(values)):
            return None
        is_event = bool(role) or (
            has_marker_name and bool(re.search("event|movement", self.subject))
        )
        is_flag = self.subject == "valid"
        marks_all_rows = has_marker_name and not is_weak and all(reasons.values())
        if not reasons or not (
            is_event or is_flag or marks_all_rows or self._has_variation_within_viewing()
        ):
            return None
        by_reason = {
            reason: self.cells.is_in([value for value in reasons if reasons[value] == reason])
            for reason in ("blink", "saccade", _NO_POSITION)
            if reason in reasons.values()
        }
        if not (by_reason or has_marker_name):
            return None
        is_event |= any(word.startswith(("fix", "sac", "blink")) for word in words.values())
        return MarkerColumn(self.column, "event" if is_event else "valid", by_reason)

    def _make_marker(
        self, numbers: Mapping[str, float], dropped_codes: Collection[float], reason: str
    ) -> MarkerColumn:
        values = [value for value in numbers if numbers[value] in dropped_codes]
        return MarkerColumn(self.column, "valid", {reason: self.cells.is_in(values)})

    def _classify_numbers(self, numbers: Mapping[str, float]) -> MarkerColumn | None:
        codes, name, role = set(numbers.values()), self.column.name, self.column.role
        if role in ("valid", "invalid"):
            return self._make_marker(numbers, {0} if role == "valid" else codes - {0}, _NO_POSITION)
        if re.fullmatch(_BLINK_ID, normalize_column_name(name)):
            return self._make_marker(numbers, [code for code in codes if code > 0], "blink")
        if not (role or _is_about_gaze(name)):
            return None
        is_validity = bool(re.fullmatch(_VALIDITY_WORDS, self.subject))
        if codes <= {0, 1} and not role:
            for words, (reason, dropped_value) in _FLAG_WORDS.items():
                if has_word(name, words):
                    if not (self._can_be_constant() or self._has_variation_within_viewing()):
                        return None
                    is_negated = has_word(name, "no|not|non")
                    return self._make_marker(
                        numbers, {1 - dropped_value if is_negated else dropped_value}, reason
                    )
            if not self.subject and has_word(name, "has"):  # As in `has_gaze`.
                return self._make_marker(numbers, {0}, _NO_POSITION)
            if is_validity and set(map(str.lower, numbers)) <= _BOOLEANS.keys():
                return self._make_marker(numbers, {0}, _NO_POSITION)
            if re.fullmatch("(is|in)?(fix|fixation|fixating)", self.subject) and len(codes) > 1:
                return self._make_marker(numbers, {0}, "saccade")
        if not all(code.is_integer() for code in codes):
            return None
        if role == "event" or re.fullmatch(f"({_EVENT_WORDS})(_type)?", self.subject):
            self._reject_event_codes(codes)
            return None
        is_flag = any(
            re.fullmatch(words, self.subject) for words in _FLAG_WORDS if "valid" in words
        )
        if "valid" in self.overridden_roles:
            return None
        if (
            is_validity
            or is_flag
            or re.fullmatch(f"({_STATUS_WORDS})(_({_STATUS_WORDS}))?", self.subject)
        ):
            return self._classify_codes(numbers, is_validity=is_validity)
        return None

    def _reject_event_codes(self, codes: Collection[float]) -> None:
        is_complete = self.rows[self.column.key].null_count() < self.rows.height / 2
        is_coded = (
            is_complete and max(codes) < _MAX_CODE_COUNT and "event" not in self.overridden_roles
        )
        if (is_coded or self.column.role) and self._has_variation_within_viewing():
            raise AvgazeError(
                f"{self.path}, column {self.column.name}",
                "event labels such as fixation, saccade and blink",
                f"the codes {format_list(f'{code:g}' for code in sorted(codes))}",
                f"replace the codes by labels, or pass {format_option('columns', 'event=')} "
                "to keep all rows",
            )

    def _classify_codes(
        self, numbers: Mapping[str, float], *, is_validity: bool
    ) -> MarkerColumn | None:
        """Infer from the data which status codes are invalid, because trackers differ on 0."""
        codes = set(numbers.values())
        sibling_codes = {
            code
            for column in self.sibling_columns
            for code in _parse_numbers(self._list_values(column)).values()
        }
        is_tobii = _MIN_TOBII_LOST_CODE <= max(sibling_codes) <= _MAX_TOBII_CODE
        if is_validity and is_tobii and min(sibling_codes) in (0, _MAX_TOBII_CODE):
            return self._make_marker(
                numbers, range(_MIN_TOBII_LOST_CODE, _MAX_TOBII_CODE + 1), _NO_POSITION
            )
        if len(sibling_codes) == 1 or (
            len(self.sibling_columns) == 1 and not self._has_variation_within_viewing()
        ):
            return None
        counts = pl.concat(map(self._count_lost_rows, self.sibling_columns)).group_by("code").sum()
        lost_fractions = dict(counts.select("code", pl.col("lost") / pl.col("rows")).rows())
        invalid_codes = {code for code, fraction in lost_fractions.items() if fraction >= 0.5}
        if len(lost_fractions.keys() - invalid_codes) == 1:
            return self._make_marker(numbers, invalid_codes, _NO_POSITION)
        row_counts = dict(counts.select("code", "rows").rows())
        if is_validity and sibling_codes == {0, 1} and row_counts[1] > row_counts[0]:
            return self._make_marker(numbers, {0}, _NO_POSITION)
        name = self.column.name.strip()
        fixes = [
            f"if 0 marks a lost sample, pass {format_option('columns', repr(f'valid={name}'))}",
            f"if 0 marks a valid sample, pass --columns {f'invalid={name}'!r}",
            "to keep all rows, pass --columns valid=",
        ]
        raise AvgazeError(
            f"{self.path}, column {name}",
            "codes that show which samples are valid",
            f"the codes {format_list(f'{code:g}' for code in sorted(codes))}, each with positions",
            f";{LINE_BREAK}".join(fixes),
        )

    def _count_lost_rows(self, column: UnclassifiedColumn) -> pl.DataFrame:
        suffix = "2" if "x2" in self.rows.columns and get_eye(column.name) == "right" else ""
        counts = self.rows.group_by(pl.col(column.key).alias("code")).agg(
            lost=is_lost_position(suffix).sum(), rows=pl.len()
        )
        numbers = _parse_numbers(self._list_values(column))
        code = pl.col("code").cast(pl.String)
        return counts.with_columns(
            code.replace_strict(numbers, default=None, return_dtype=pl.Float64)
        ).drop_nulls()


def _parse_numbers(values: Sequence[str]) -> dict[str, float]:
    """Map `values` to numbers, with true as 1 and false as 0. Return {} if any is neither."""
    try:
        return {
            value: float(_BOOLEANS.get(value.lower(), value.replace(",", "."))) for value in values
        }
    except ValueError:
        return {}


def combine_markers(
    markers: Sequence[MarkerColumn], eye_suffixes: Mapping[Eye, str]
) -> tuple[dict[str, pl.Expr], dict[str, pl.Expr]]:
    """Combine `markers` into `Dialect.lost_conditions` and `Dialect.drop_conditions`.

    `eye_suffixes` maps each eye that has its own position columns to their suffix.
    """

    def match_any(reasons: Collection[str], eyes: Collection[Eye | None]) -> pl.Expr:
        conditions = (
            condition.fill_null(False)
            for marker in markers
            for reason, condition in marker.drop_conditions.items()
            if reason in reasons and marker.eye in eyes
        )
        return pl.any_horizontal(False, *conditions)

    eyes = [*eye_suffixes] or sorted({marker.eye for marker in markers if marker.eye})
    by_eye = {eye: match_any(("blink", _NO_POSITION), [eye]) for eye in eyes}
    lost_conditions = {suffix: by_eye[eye] for eye, suffix in eye_suffixes.items()}
    if eyes and not eye_suffixes:  # A binocular position is lost only if both eyes are.
        lost_conditions = {"": pl.all_horizontal(by_eye.values())}
    drop_conditions = {
        "blink": match_any(["blink"], [None])
        | (match_any(["blink"], eyes) & pl.col("x").is_null()),
        "saccade": match_any(["saccade"], [None, *eyes]),
        _NO_POSITION: match_any([_NO_POSITION], [None]),
    }
    return lost_conditions, drop_conditions
