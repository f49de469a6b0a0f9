"""The differences between the settings that a manifest stores and the current settings."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel

from avgaze.artifacts.schemas import format_json_value
from avgaze.core.redaction import redact_credentials

# These nested settings are compared key by key. Any other dictionary is a single value.
_SECTIONS = ("frames", "split", "gaze")


class SettingChange(NamedTuple):
    """A setting, by its dotted `key`, whose `stored` and `current` JSON values differ."""

    key: str
    stored: object
    current: object

    def format_message(self, section: str) -> str:
        """Return a sentence about this change of a key below `section` in params.yaml."""
        stored, current = format_json_value(self.stored), format_json_value(self.current)
        return f"{section}.{self.key} in params.yaml has changed from {stored} to {current}"


def to_stored_form(settings: BaseModel) -> dict[str, Any]:
    """Return `settings` as a manifest would store them."""
    stored: dict[str, Any] = redact_credentials(json.loads(json.dumps(settings.model_dump())))
    return stored


def find_setting_changes(
    stored: Mapping[str, Any], current: Mapping[str, Any], prefix: str = ""
) -> Iterator[SettingChange]:
    """Yield each key of `stored` whose `current` value differs, after `prefix`.

    A setting that only one side has is ignored, because a later version added or removed it.
    """
    for key, stored_value in stored.items():
        current_value = current.get(key, stored_value)
        if key in _SECTIONS and isinstance(stored_value, dict) and isinstance(current_value, dict):
            yield from find_setting_changes(stored_value, current_value, f"{prefix}{key}.")
        elif current_value != stored_value:
            yield SettingChange(f"{prefix}{key}", stored_value, current_value)
