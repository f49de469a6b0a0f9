"""Receipts, which record the SHA-256 of every source file that the fetch stage saw."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from avgaze.artifacts.manifest import read_manifest, write_manifest
from avgaze.artifacts.schemas import ReceiptManifest
from avgaze.config.declaration import Declaration
from avgaze.core.errors import AvgazeError
from avgaze.filesystem.change_detection import FileChangeGuard
from avgaze.filesystem.hashing import hash_file, hash_json
from avgaze.preprocessing.sources.inventory import SourceInventory
from avgaze.preprocessing.sources.layout import SourceFile, read_files


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """The output of the fetch stage for one dataset."""

    dataset: str
    request: dict[str, object]  # The settings of the fetch. If they change, the receipt is stale.
    videos: dict[str, str]  # The name of the input that holds each video's frames.
    files: dict[str, str]  # SHA-256 by input name, which is relative to the source directory.

    def write(self, path: Path) -> None:
        """Write the receipt to `path`."""
        manifest: ReceiptManifest = {
            "kind": "receipt",
            "dataset": self.dataset,
            "request": self.request,
            "videos": self.videos,
            "files": self.files,
        }
        write_manifest(path, **manifest)

    @classmethod
    def read(cls, path: Path) -> "Receipt":
        """Read the receipt at `path`."""
        manifest = read_manifest(
            path, ReceiptManifest, producer_command=f"avgaze fetch {path.stem}"
        )
        return cls(
            dataset=manifest["dataset"],
            request=manifest["request"],
            videos=manifest["videos"],
            files=manifest["files"],
        )

    def verify_digest(self, name: str, digest: str, directory: str | Path) -> None:
        """Raise AvgazeError unless `digest` is the recorded digest of the input `name`."""
        if digest != self.files[name]:
            raise AvgazeError(
                Path(directory, name),
                f"SHA-256 {self.files[name]}, as recorded when the file was fetched",
                f"SHA-256 {digest}",
                f"restore the file, or accept the change with `avgaze fetch {self.dataset}`",
            )


@dataclass(frozen=True)
class FetchedSource:
    """A source's inventory, and the receipt with the digests of its files."""

    inventory: SourceInventory
    receipt: Receipt
    # The digests were computed or verified after the inventory's change guards were created.
    is_freshly_hashed: bool = False

    def verify_loose_files(self, video: str) -> FileChangeGuard:
        """Verify the loose files of `video` ("" for the shared ones) against the receipt.

        Return a guard. Code that reads the files inside it has read the bytes that were verified.
        """
        inputs = self.inventory.get_loose_inputs(video)
        change_guard = FileChangeGuard(file.path for files in inputs.values() for file in files)
        with change_guard:
            for name, files in inputs.items():
                if inventory_guard := self.inventory.change_guards.get(name):
                    inventory_guard.check_unchanged()
                if not (inventory_guard and self.is_freshly_hashed):
                    digest = hash_inventory_input(self.inventory, name)
                    self.receipt.verify_digest(name, digest, files[0].origin)
        return change_guard


def hash_input(files: Sequence[SourceFile]) -> str:
    """Return the SHA-256 of an input: one file, or the names and digests of a group of files."""
    if not files[0].label:
        return hash_file(Path(files[0].path))
    digests = {
        file.name.rpartition("/")[2]: hashlib.sha256(content).hexdigest()
        for file, content in read_files(files)
    }
    return hash_json(digests)


def hash_inventory_input(inventory: SourceInventory, name: str) -> str:
    """Return the SHA-256 of the loose input `name`.

    A file with a change guard is hashed once, and raises AvgazeError if it changes.
    """
    if not (change_guard := inventory.change_guards.get(name)):
        return hash_input(inventory.inputs[name])
    with change_guard:
        if name not in inventory.digests:
            inventory.digests[name] = hash_input(inventory.inputs[name])
    return inventory.digests[name]


def build_fetch_request(
    declaration: Declaration, requested_videos: Sequence[str] | None
) -> dict[str, object]:
    """Return the settings that determine which files a fetch covers."""
    fields = {"source", "variant", "simulation", "n_videos", "video_names"}
    return {
        **declaration.model_dump(include=fields),
        "patterns": declaration.patterns,
        "chosen": sorted(set(requested_videos)) if requested_videos else None,
    }
