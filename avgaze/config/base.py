"""The base class of settings, and validation with errors that name the setting."""

from pathlib import Path
from textwrap import shorten
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    StringConstraints,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from avgaze.config.yaml_files import read_yaml
from avgaze.core.errors import AvgazeError, format_list, make_unknown_name_error

# Names become directories, DVC stage names and parameter paths, where a dot is a separator.
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]*$"
Identifier = Annotated[str, StringConstraints(pattern=NAME_PATTERN, max_length=80)]
CaseInsensitive = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_EXPECTED_BY_ERROR_TYPE = {
    "tuple_type": "a list in brackets, such as [a] or [a, b]",
    "dict_type": "a mapping with one `name: settings` entry per line",
    "model_type": "a mapping of settings, each as `key: value`",
    "model_attributes_type": "a mapping with a `name` key, such as {name: centre}",
    "string_pattern_mismatch": "a name of letters, digits, - and _",
}


class InvalidSettingError(ValueError):
    """Carries an `AvgazeError` out of a validator, from which pydantic collects only `ValueError`.

    The subject of `error` is relative to the section being validated.
    """

    def __init__(self, error: AvgazeError) -> None:
        super().__init__(error)
        self.error = error


class Settings(BaseModel):
    """Base class of immutable settings that reject unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if values is None:  # An empty YAML section.
            return {}
        if not isinstance(values, dict):
            return values
        for key in values:
            if key not in cls.model_fields:
                raise InvalidSettingError(
                    make_unknown_name_error("", "setting", str(key), cls.model_fields)
                )
        return values


def load_settings[S: Settings](settings_class: type[S], path: Path) -> S:
    """Read the YAML file at `path` and validate it as `settings_class`."""
    return validate_settings(settings_class, read_yaml(path), path)


def validate_settings[S: Settings](settings_class: type[S], values: Any, path: Path) -> S:
    """Validate `values` as `settings_class`. An error names `path` and the invalid setting."""
    try:
        return settings_class.model_validate(values)
    except ValidationError as error:
        raise _make_settings_error(path, values, error.errors()[0]) from None


def _make_settings_error(path: Path, values: Any, details: ErrorDetails) -> AvgazeError:
    keys = []
    for key in details["loc"]:
        # pydantic's path also names the branch of a union, which is not in the file.
        if isinstance(values, dict) and values.get("name") == key:
            continue
        keys.append(str(key))
        values = values.get(key) if isinstance(values, dict) else None
    subject = f"{path}: {'.'.join(keys)}" if keys else str(path)
    context = details.get("ctx", {})
    if isinstance(cause := context.get("error"), InvalidSettingError):
        cause.error.subject = ".".join(filter(None, [subject, cause.error.subject]))
        return cause.error
    if details["type"] == "union_tag_invalid":
        names = context["expected_tags"].replace("'", "").split(", ")
        return make_unknown_name_error(f"{subject}.name", "model", context["tag"], names)
    if details["type"] in ("missing", "union_tag_not_found"):
        subject += "" if details["type"] == "missing" else ".name"
        return AvgazeError(
            subject, "a value for this required setting", "it is missing", "add this setting"
        )
    expected = str(cause or details["msg"]).removeprefix("Input should be ")
    return AvgazeError(
        subject,
        _EXPECTED_BY_ERROR_TYPE.get(details["type"], expected),
        _format_input(details["input"]),
        "correct this setting",
    )


def _format_input(value: object) -> str:
    if not isinstance(value, dict) or not value:
        return repr(value)
    return format_list(f"{key}: {shorten(str(item), 60)}" for key, item in value.items())
