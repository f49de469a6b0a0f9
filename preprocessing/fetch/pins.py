"""Pins: the SHA-256 that each downloaded or manually placed file had on its first use."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from avgaze.core.errors import AvgazeError
from avgaze.core.progress import log_status
from avgaze.filesystem.atomic import format_json, read_json, write_atomically
from avgaze.filesystem.hashing import hash_file
from avgaze.preprocessing.sources.archives import (
    check_archive,
    describe_type_mismatch,
    is_archive,
    make_corrupt_file_error,
)
from avgaze.runtime.sandbox import ParserError, run_in_sandbox
from avgaze.runtime.sandboxed_parsers import validate_matlab_file


class PinStore:
    """The pins in the JSON file `path`.

    With `repin`, an intact file is accepted and pinned again even if its digest has changed. Errors
    suggest `repin_command` as the way to do that.
    """

    def __init__(
        self, path: Path, scratch_directory: Path, *, repin_command: str, repin: bool = False
    ) -> None:
        self.path, self.scratch_directory, self.repin = path, scratch_directory, repin
        self._repin_fix = f"accept the change with `{repin_command}`"
        self.verified_digests: dict[str, str] = {}
        self._read_pins()

    def _read_pins(self) -> dict[str, Any]:
        """Read the pins without caching, because tasks on other nodes add to the file."""
        try:
            stored = read_json(self.path) if self.path.exists() else {}
            return {file: {"sha256": pin["sha256"], **pin} for file, pin in stored.items()}
        except (ValueError, AttributeError, KeyError, TypeError) as error:
            fix = "restore the file from git, or delete it to pin the dataset's files again"
            expected = "a JSON object with a `sha256` for each file"
            raise AvgazeError(self.path, expected, f"a corrupt file ({error})", fix) from None

    def verify_file(
        self,
        file: str,
        path: Path,
        *,
        display_path: Path,
        is_expected: Callable[[str], object],
        md5: str | None = None,
    ) -> str:
        """Check the file at `path` against the pin named `file`, and return its SHA-256.

        A file without a pin is pinned if it is intact, matches the published `md5`, and, for an
        archive, has an entry that `is_expected` accepts. Errors name `display_path`.
        """
        digest, pin = hash_file(path), self._read_pins().get(file)
        if not pin or digest != pin["sha256"]:
            with path.open("rb") as stream:
                if mismatch := describe_type_mismatch(file, stream.read(512)):
                    raise AvgazeError(
                        display_path, "the dataset's file", mismatch, "delete or replace the file"
                    )
            contents_digest = None
            if is_archive(file):
                contents_digest = check_archive(
                    path, str(display_path), self.scratch_directory, is_expected
                )
            elif file.endswith(".mat"):
                _check_matlab_file(path, display_path)
            if not (pin and contents_digest and contents_digest == pin.get("contents")):
                if not self.repin:
                    self._reject_digest_mismatch(path, display_path, digest, pin, md5)
                elif pin:
                    log_status(f"{file}: pin changed from {pin['sha256']} to {digest}")
                new_pin = {"sha256": digest, "bytes": path.stat().st_size}
                self.save_pins(
                    {file: new_pin | ({"contents": contents_digest} if contents_digest else {})}
                )
        self.verified_digests[file] = digest
        return digest

    def _reject_digest_mismatch(
        self,
        path: Path,
        display_path: Path,
        digest: str,
        pin: dict[str, str] | None,
        md5: str | None,
    ) -> None:
        fix = f"replace it with the original file, or {self._repin_fix}"
        if pin:
            expected = f"SHA-256 {pin['sha256']}, as pinned in {self.path}"
            raise AvgazeError(display_path, expected, f"SHA-256 {digest}", fix)
        if md5:
            with path.open("rb") as stream:
                actual_md5 = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False))
            if actual_md5.hexdigest() != md5:
                expected = f"MD5 {md5}, as published"
                raise AvgazeError(display_path, expected, f"MD5 {actual_md5.hexdigest()}", fix)

    def save_pins(self, pins: dict[str, dict[str, object]] | None = None) -> None:
        """Merge `pins` into the pin file, and create the file if it does not exist."""
        with write_atomically(self.path) as temporary_path:  # Its lock also covers the read.
            merged = dict(sorted((self._read_pins() | (pins or {})).items()))
            temporary_path.write_text(format_json(merged), encoding="utf-8")


def _check_matlab_file(path: Path, display_path: Path) -> None:
    try:
        run_in_sandbox(display_path, path.stat().st_size, validate_matlab_file, path)
    except ParserError as error:
        raise make_corrupt_file_error(display_path, error) from None
