"""The check that the local source files are the ones that the shards were made from."""

import glob
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypedDict

from avgaze.artifacts.anonymization import get_public_names
from avgaze.artifacts.manifest import read_json_if_valid
from avgaze.artifacts.schemas import AnyShardsManifest
from avgaze.artifacts.source_links import format_link_command, list_links
from avgaze.core.errors import AvgazeError
from avgaze.core.workspace import Workspace
from avgaze.lineage.builder import GraphBuilder
from avgaze.lineage.manifest_index import ManifestRef
from avgaze.lineage.relative_paths import format_receipt_path, format_source_path
from avgaze.lineage.source_files import get_linked_path
from avgaze.preprocessing.sources.inventory import SourceInventory, group_by_video
from avgaze.preprocessing.sources.layout import SourceFile, estimate_total_bytes
from avgaze.preprocessing.sources.receipts import hash_input
from avgaze.preprocessing.sources.source import Source, get_shared_directory
from avgaze.verification.hash_pool import HashPool
from avgaze.verification.result import VerificationResult


class _PinnedDigest(TypedDict):
    sha256: str


@dataclass(frozen=True, kw_only=True)
class _SourceInput:
    source: str
    public_name: str  # Contains no observer's name.
    real_name: str
    expected_digest: str
    actual_digest: Future[str] | None
    is_shared: bool = False  # Whether it is below AVGAZE_SOURCES.
    is_user_file: bool = False


class SourceCheck:
    """Compares source files with their recorded digests.

    Construction starts the hashing. A manifest that already has a problem in `result` is not
    trusted, and the dataset's receipt is used instead.
    """

    def __init__(
        self,
        workspace: Workspace,
        builder: GraphBuilder,
        hash_pool: HashPool,
        result: VerificationResult,
    ) -> None:
        self.workspace, self.hash_pool, self.result = workspace, hash_pool, result
        self._inputs: list[_SourceInput] = []
        receipts = glob.glob("*.json", root_dir=workspace.get_receipt_path("*").parent)
        datasets = {Path(name).stem for name in receipts}
        datasets |= {ref.name for ref in builder.records if ref.kind == "shards"}
        for dataset in sorted(datasets):
            if manifest := self._find_trusted_manifest(builder, dataset):
                self._submit_inputs(manifest)
        for pins_path in sorted(workspace.get_weight_pins_path("*").parent.glob("*.json")):
            pins = read_json_if_valid(pins_path, dict[str, _PinnedDigest]) or {}
            for name, pin in pins.items():
                self._inputs.append(self._submit_input("weights", name, name, pin["sha256"]))

    def _find_trusted_manifest(
        self, builder: GraphBuilder, dataset: str
    ) -> AnyShardsManifest | None:
        record = builder.records.get(ManifestRef("shards", dataset))
        if record and not self.result.has_problem_at(record.ref.path):
            manifest = record.manifest
            return manifest if manifest and manifest["kind"] == "shards" else None
        if self.result.has_problem_at(format_receipt_path(dataset)):
            return None
        return builder.build_manifest_from_receipt(dataset)

    def _submit_inputs(self, manifest: AnyShardsManifest) -> None:
        declaration, public_names = manifest["declaration"], get_public_names(manifest)
        is_user_file = not (declaration["upstream"] or declaration["simulation"])
        groups = (
            self._list_file_groups(manifest) if any("{" in name for name in public_names) else {}
        )
        for name, digest in manifest["inputs"].items():
            self._inputs.append(
                self._submit_input(
                    declaration["source"],
                    name,
                    public_names[name],
                    digest,
                    members=groups.get(name),
                    may_be_shared=bool(declaration["upstream"]),
                    is_user_file=is_user_file,
                )
            )

    def _list_file_groups(self, manifest: AnyShardsManifest) -> dict[str, list[SourceFile]]:
        """Return the files of each input that is a group, such as one video's frame images."""
        try:
            variant = manifest["declaration"]["variant"]
            source = Source.from_workspace(self.workspace, manifest["dataset"], variant)
            loose_files = group_by_video(source.layout, source.loose_files)
        except AvgazeError:
            self.result.add_note(
                "not checked", manifest["dataset"], "its unpacked source files cannot be listed"
            )
            return {}
        videos = list(manifest["video_files"])
        return SourceInventory(
            source=source,
            videos=videos,
            known_videos=set(),
            folds={},
            fold_list_entries={},
            shared_files={},
            loose_files=loose_files,
            change_guards={},
        ).inputs

    def _submit_input(
        self,
        source: str,
        name: str,
        public_name: str,
        expected_digest: str,
        *,
        members: list[SourceFile] | None = None,
        may_be_shared: bool = True,
        is_user_file: bool = False,
    ) -> _SourceInput:
        """Start hashing the input `name`, searching the same directories as ingest."""
        shared_directory = get_shared_directory(self.workspace, source) if may_be_shared else None
        directories = filter(None, [shared_directory, self.workspace.get_raw_directory(source)])
        directory = next(
            (directory for directory in directories if (directory / name).is_file()), None
        )
        actual_digest = self.hash_pool.submit_sha256(directory / name) if directory else None
        if members and not directory:
            directory, compute_digest = Path(members[0].origin), partial(hash_input, members)
            actual_digest = self.hash_pool.submit_task(
                directory / name, compute_digest, estimate_total_bytes(members), len(members)
            )
        return _SourceInput(
            source=source,
            public_name=public_name,
            real_name=name,
            expected_digest=expected_digest,
            actual_digest=actual_digest,
            is_shared=bool(directory) and directory == shared_directory,
            is_user_file=is_user_file,
        )

    def _format_real_path(self, file: _SourceInput) -> str:
        path, root = (
            self.workspace.get_raw_directory(file.source) / file.real_name,
            self.workspace.root,
        )
        linked_path = get_linked_path(path, root) if file.is_user_file else None
        return f"{path.relative_to(root)}{f' -> {linked_path}' if linked_path else ''}"

    def _has_broken_link(self, file: _SourceInput) -> bool:
        top_level_path = (
            self.workspace.get_raw_directory(file.source) / Path(file.real_name).parts[0]
        )
        return not all(link.exists() for link in list_links(top_level_path))

    def compare_digests(self) -> None:
        """Report the source files that are changed or missing."""
        inputs = list(dict.fromkeys(self._inputs))
        present_sources = {file.source for file in inputs if file.actual_digest}
        for file in inputs:
            if file.actual_digest and file.actual_digest.result() == file.expected_digest:
                continue
            path = format_source_path(file.source, file.public_name)
            self.result.real_paths[path] = self._format_real_path(file)
            if file.actual_digest:
                fix = "restore the file"
                if file.is_user_file:
                    fix += ", or run `dvc repro` to use the changed file"
                location = " under AVGAZE_SOURCES" if file.is_shared else ""
                message = (
                    f"SHA-256 {file.actual_digest.result()}{location}, "
                    f"but the fetched file had {file.expected_digest}"
                )
                self.result.add_problem("changed", path, message, fix)
                continue
            relink_fix = f"link the files again with `{format_link_command(file.source)}`"
            is_unlinked = file.is_user_file and self._has_broken_link(file)
            if file.is_user_file and file.source in present_sources:
                fix = (
                    relink_fix
                    if is_unlinked
                    else "restore the file, or run `dvc repro` to continue without it"
                )
                message = "no such file, although the dataset's other source files exist"
                self.result.add_problem("missing", path, message, fix)
            else:
                path = path if file.source in present_sources else format_source_path(file.source)
                reason = "not on this machine, so not checked"
                self.result.add_note(
                    "not here", path, f"{reason}; {relink_fix}" if is_unlinked else reason
                )
