"""Errors that the command line prints as a short message, without a traceback."""

import difflib
import errno
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from avgaze.core.redaction import redact_credentials

NO_SPACE_REASONS = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "your disk quota is exceeded",
    errno.EFBIG: "the file size limit is exceeded",
}
LINE_BREAK = "\n" + " " * 12  # Continues a field of an error message on an indented line.
# A message that quotes a corrupt file can be very long, so the middle of such a line is elided.
_LONG_LINE_PATTERN = re.compile(r"(?m)^(.{1000}).{20,}(.{200})$")


class AvgazeError(Exception):
    """An error that the user can fix, such as an invalid setting or input file.

    `subject` is the path or setting at fault, `expected` and `actual` describe its value, and `fix`
    says what to do. Credentials in URLs are removed from all four.
    """

    def __init__(self, subject: str | Path, expected: str, actual: str, fix: str) -> None:
        super().__init__(*redact_credentials([str(subject), expected, actual, fix]))
        self.subject, self.expected, self.actual, self.fix = map(str, self.args)

    def __str__(self) -> str:
        subject, expected, actual, fix = (
            _LONG_LINE_PATTERN.sub(r"\1 ... \2", part)
            for part in (self.subject, self.expected, self.actual, self.fix)
        )
        message = f"{subject}\n  expected: {expected}\n  found:    {actual}\n  to fix:   {fix}"
        # A path that is not UTF-8 contains surrogates, which Prefect could not send as JSON.
        return message.encode(errors="backslashreplace").decode()


class CorruptFileError(AvgazeError):
    """A file fails the integrity checks of its format, for example because it is truncated."""


class InterruptedToolError(AvgazeError):
    """A subprocess was terminated by an external signal, so a retry may succeed."""


@contextmanager
def remap_error_paths(replacements: Mapping[str, str]) -> Iterator[None]:
    """Replace the subject of an `AvgazeError` raised in the block, using `replacements`.

    This lets an error about a temporary file name the original file.
    """
    try:
        yield
    except AvgazeError as error:
        error.subject = replacements.get(error.subject, error.subject)
        raise


def format_list(names: Iterable[object], max_count: int = 12) -> str:
    """Join up to `max_count` of `names` with commas, and append the count of those omitted."""
    items = [str(name) for name in names]
    suffix = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix if items else "none"


def make_unknown_name_error(
    subject: str | Path, kind: str, name: str, valid_names: Iterable[str], alternative_fix: str = ""
) -> AvgazeError:
    """Return the error for a `name` that is not in `valid_names`, suggesting the closest match.

    `kind` is the singular noun for what is named, such as "dataset".
    """
    choices = list(valid_names)
    if choices:
        expected = f"one of the {kind}s {format_list(choices, 24)}"
        fix = f"use one of those {kind}s"
    else:
        expected, fix = f"an existing {kind}, but there are no {kind}s", f"define that {kind} first"
    if close_matches := difflib.get_close_matches(name, choices, n=1):
        fix = f"did you mean {close_matches[0]!r}?"
    if alternative_fix:
        fix += f"{LINE_BREAK}or {alternative_fix}"
    return AvgazeError(subject, expected, repr(name), fix)
