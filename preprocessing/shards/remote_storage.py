"""Reading a shard directory directly from S3 when it is not on the local disk."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import override

import platformdirs
from configobj import ConfigObj, ConfigObjError

from avgaze.artifacts.dvc_files import (
    get_object_path,
    make_corrupt_dvc_file_error,
    read_directory_listing,
    read_stages,
)
from avgaze.artifacts.manifest import MANIFEST_NAME, has_valid_checksum
from avgaze.core.errors import AvgazeError, make_unknown_name_error
from avgaze.core.progress import log_status
from avgaze.preprocessing.shards.local_storage import EXPECTED_FILE, MODIFIED_FILE, ShardStorage
from avgaze.preprocessing.shards.s3_client import S3Bucket

STORE_VARIABLE = "AVGAZE_STORE"


def open_storage(directory: Path, producer_command: str) -> ShardStorage:
    """Return local storage if `directory` exists, and otherwise S3 storage if it is configured.

    `directory` is a workspace's `data/shards/NAME` or `data/flow/NAME`.
    """
    if not directory.exists():
        store, root = os.environ.get(STORE_VARIABLE, ""), directory.absolute().parents[2]
        if store.startswith("s3://"):
            return open_s3_copy(store, STORE_VARIABLE, directory, producer_command)
        output_path = directory.absolute().relative_to(root).as_posix()
        if (options := _read_s3_remote_options(root, store)) and (
            md5 := _find_locked_md5(root / "dvc.lock", output_path)
        ):
            fix = f"run `dvc push` on the machine that has the data, or `{producer_command}` here"
            return _DvcRemoteStorage(
                directory, producer_command, S3Bucket(options["url"], options, fix), md5
            )
    return ShardStorage(directory, producer_command)


def open_s3_copy(url: str, setting: str, directory: Path, producer_command: str) -> ShardStorage:
    """Open `directory` in the copy of `data/` at `url`, which the user gave in `setting`."""
    fix = f"copy the workspace's data/shards/ and data/flow/ into {url}, or correct {setting}"
    return _S3CopyStorage(directory, producer_command, S3Bucket(url, {}, fix))


class _S3CopyStorage(ShardStorage):
    """A shard directory in a plain S3 copy of `data/`."""

    def __init__(self, directory: Path, producer_command: str, bucket: S3Bucket) -> None:
        super().__init__(directory, producer_command)
        self._bucket = bucket
        log_status(
            f"{'/'.join(directory.parts[-3:])} is not on this machine; reading it from {bucket.url}"
        )

    def _get_object_key(self, name: str) -> str:
        return "/".join([*self.directory.parts[-2:], name])

    @override
    @contextmanager
    def open_local_copy(self, name: str) -> Iterator[Path]:
        with tempfile.NamedTemporaryFile() as file:
            path = Path(file.name)
            self._bucket.download_object(self._get_object_key(name), path, self.directory / name)
            if name == MANIFEST_NAME and not self._is_valid_manifest(path.read_bytes()):
                raise self.make_corrupt_file_error(name, "a manifest with an invalid checksum")
            yield path

    def _is_valid_manifest(self, content: bytes) -> bool:
        return has_valid_checksum(content)

    @override
    def read_range(self, name: str, offset: int, size: int) -> bytes:
        return self._bucket.read_range(
            self._get_object_key(name), offset, size, self.directory / name
        )

    @override
    def make_corrupt_file_error(self, name: str, actual: str = MODIFIED_FILE) -> AvgazeError:
        location = (
            f"{self.directory / name}, read from {self._bucket.url}/{self._get_object_key(name)}"
        )
        fix = f"delete that object, and {self._bucket.missing_object_fix}"
        return AvgazeError(location, EXPECTED_FILE, actual, fix)


class _DvcRemoteStorage(_S3CopyStorage):
    """A shard directory in a DVC remote, where each object is named by its MD5.

    The empty file name refers to DVC's listing of the directory.
    """

    def __init__(self, directory: Path, producer_command: str, bucket: S3Bucket, md5: str) -> None:
        super().__init__(directory, producer_command, bucket)
        self._md5s = {"": md5}
        with self.open_local_copy("") as path:
            if not (file_md5s := read_directory_listing(path, md5)):
                raise self.make_corrupt_file_error("", "a corrupt DVC directory listing")
        self._md5s |= file_md5s

    @override
    def _get_object_key(self, name: str) -> str:
        return get_object_path(self._md5s.get(name, self._md5s[""]))

    @override
    def _is_valid_manifest(self, content: bytes) -> bool:
        return hashlib.md5(content, usedforsecurity=False).hexdigest() == self._md5s.get(
            MANIFEST_NAME
        )


def _read_s3_remote_options(root: Path, name: str) -> dict[str, str]:
    """Return the options of the DVC remote `name`, or of the default remote if that is in S3."""
    user_directory = os.environ.get("DVC_GLOBAL_CONFIG_DIR") or platformdirs.user_config_dir("dvc")
    config = ConfigObj(interpolation=False)
    for file in (
        Path(user_directory, "config"),
        root / ".dvc" / "config",
        root / ".dvc" / "config.local",
    ):
        try:
            config.merge(ConfigObj(str(file), interpolation=False))
        except (ConfigObjError, UnicodeDecodeError) as error:
            # The exception's message quotes the line, which may contain a secret.
            expected, actual = "a valid DVC config file", f"invalid syntax ({type(error).__name__})"
            raise AvgazeError(file, expected, actual, "correct the file") from None
    remotes = {
        section.removeprefix("remote ").strip('"').lower(): dict(options)
        for section, options in config.items()
        if section.startswith("remote ") and options.get("url", "").startswith("s3://")
    }
    if name and name.lower() not in remotes:
        raise make_unknown_name_error(
            f"{STORE_VARIABLE} (a remote's name or an s3:// URL)", "S3 remote", name, remotes
        )
    options = remotes.get((name or config.get("core", {}).get("remote", "")).lower(), {})
    paths = options.keys() & {"credentialpath", "configpath"}  # Relative to .dvc/.
    return options | {key: str(root / ".dvc" / Path(options[key]).expanduser()) for key in paths}


def _find_locked_md5(lock_path: Path, output_path: str) -> str | None:
    try:
        outputs = (
            entry for stage in read_stages(lock_path).values() for entry in stage.get("outs", ())
        )
        return next((entry["md5"] for entry in outputs if entry["path"] == output_path), None)
    except (AttributeError, KeyError, TypeError):
        raise make_corrupt_dvc_file_error(lock_path) from None
