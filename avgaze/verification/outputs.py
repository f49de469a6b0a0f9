"""The check that stage outputs match their manifests and `dvc.lock`.

Each problem is reported once, on the file that caused it. The digests in an edited manifest are not
trusted, so a mismatch with them is no problem of the output.
"""

import glob
from pathlib import PurePosixPath

from avgaze.artifacts.dvc_files import compute_directory_md5
from avgaze.artifacts.manifest import EVALUATION_NAME, MANIFEST_NAME, has_valid_checksum
from avgaze.core.workspace import Workspace
from avgaze.lineage.builder import CHECKPOINT_NAME
from avgaze.lineage.graph import NodeKind
from avgaze.lineage.manifest_index import (
    MANIFEST_PATTERNS,
    LoadedManifest,
    ManifestIndex,
)
from avgaze.lineage.relative_paths import (
    PROVENANCE_PREFIX,
    format_provenance_path,
    format_receipt_path,
    is_result_path,
)
from avgaze.pipeline.push_policy import REPORT_STAGE
from avgaze.verification.dvc_lock import DvcLock, LockedStage, list_files_recursively
from avgaze.verification.hash_pool import HashPool, compute_file_digest
from avgaze.verification.result import VerificationResult

_EDITED_MESSAGE = "it was modified after its stage wrote it"
_REPRO_FIX = "run `dvc repro` to create it again"
_UNLOCKED_MESSAGE = (
    "it is not the version in dvc.lock; its stage was run outside DVC, or the lock changed"
)
_UNLOCKED_FIX = "run `dvc repro`, or `dvc checkout --force` to go back to the version in dvc.lock"
_RESTRICTED_MESSAGE = "not on this machine, because its terms forbid redistribution"


class OutputCheck:
    """Compares the files of every result with their recorded digests."""

    def __init__(
        self,
        workspace: Workspace,
        records: ManifestIndex,
        lock: DvcLock,
        hash_pool: HashPool,
        result: VerificationResult,
    ) -> None:
        self.root, self.records, self.lock = workspace.root, records, lock
        self.workspace, self.hash_pool, self.result = workspace, hash_pool, result
        self._md5s_by_output = {out: lock.get_output_md5s(out) for out in lock.outs}
        self._locked_md5s = {
            path: md5
            for files in self._md5s_by_output.values()
            for path, md5 in (files or {}).items()
        }
        self._verified_outputs: set[str] = set()  # Outputs that match their manifest's digest.
        self._untrusted_manifests: set[str] = set()  # Manifests that are edited or corrupt.

    def check_manifests(self) -> None:
        """Report the manifests, receipts and provenance records that were modified."""
        for record in self.records.values():
            self._check_manifest(record)
        for pattern in (format_receipt_path("*"), format_provenance_path("*")):
            for path in sorted(glob.glob(pattern, root_dir=self.root)):
                if not has_valid_checksum((self.root / path).read_bytes()):
                    self.result.add_problem("edited", path, _EDITED_MESSAGE, self._get_fix(path))

    def check_files(self) -> None:
        """Report changed, missing and stray files. Call `check_manifests` first."""
        for record in self.records.values():
            self._check_output_files(record)
        by_stage = {ref.stage: record for ref, record in self.records.items()}
        for name, stage in self.lock.stages.items():
            if name == REPORT_STAGE and self._is_from_rerun(format_provenance_path(name)):
                self.result.add_note("not locked", name, "was run again outside DVC")
            else:
                self._check_against_lock(stage, by_stage.get(name))
        self._check_unlisted_files()
        self._check_parents_exist()

    def _get_fix(self, path: str) -> str:
        """Return how to restore `path`. An in-place edit also changes its cached hard link."""
        if not (md5 := self._locked_md5s.get(path)):
            return "restore it from a backup, or run its stage again"
        cache_path, file = self.lock.get_cache_path(md5), self.root / path
        if cache_path.exists() and file.exists() and cache_path.samefile(file):
            linked_files = f"{path} and its hard link {cache_path.relative_to(self.root)}"
            return f"delete {linked_files}, then `dvc pull` or `dvc repro`"
        return "run `dvc checkout --force`, `dvc pull` or `dvc repro`"

    def _check_manifest(self, record: LoadedManifest) -> None:
        path = record.ref.path
        if not record.is_intact:
            self._untrusted_manifests.add(path)
            message = _EDITED_MESSAGE if record.manifest else "it is corrupt"
            if record.invalid_key:
                message += f": the key `{record.invalid_key}` is missing or has an invalid value"
            self.result.add_problem("edited", path, message, self._get_fix(path))
        elif self._locked_md5s.get(path) not in (
            None,
            compute_file_digest(self.root / path, "md5"),
        ):
            self.result.add_problem("unlocked", path, _UNLOCKED_MESSAGE, _UNLOCKED_FIX)

    def _check_output_files(self, record: LoadedManifest) -> None:
        for path, expected_digest in record.outputs.items():
            future = self.hash_pool.submit_sha256(self.root / path)
            if (digest := future and future.result()) == expected_digest:
                self._verified_outputs.add(path)
            elif record.ref.path in self._untrusted_manifests:
                continue
            elif digest is None:
                self._report_missing(path, "its manifest")
            else:
                message = f"SHA-256 {digest}, but its manifest records {expected_digest}"
                self.result.add_problem("changed", path, message, self._get_fix(path))

    def _report_missing(self, path: str, recorded_by: str) -> None:
        if self.lock.is_restricted_and_absent(path):
            self.result.add_note("not here", path, _RESTRICTED_MESSAGE)
        elif not self.result.has_problem_at(path):
            fix = "run `dvc checkout`, `dvc pull` or `dvc repro`" if self.lock.outs else _REPRO_FIX
            self.result.add_problem(
                "missing", path, f"no such file, although {recorded_by} records it", fix
            )

    def _check_against_lock(self, stage: LockedStage, record: LoadedManifest | None) -> None:
        is_reported = record is not None and self.result.has_problem_at(record.ref.path)
        if record and is_reported and record.ref.path not in self._untrusted_manifests:
            return
        results = list(filter(is_result_path, stage.outs))
        if not any((self.root / out).exists() for out in results):
            shareable_outs = [out for out in results if not self.lock.is_restricted_and_absent(out)]
            manifests = [
                out
                for out in shareable_outs
                if any(map(PurePosixPath(out).match, MANIFEST_PATTERNS.values()))
            ]
            return self._report_missing((manifests or shareable_outs or results)[0], "dvc.lock")
        for out in stage.outs:
            if is_reported and out not in results:
                continue
            if not (self.root / out).exists():
                self._report_missing(out, "dvc.lock")
            elif (files := self._md5s_by_output[out]) is None:
                self._check_directory_digest(out)
            else:
                self._check_locked_files(files)
                if not record:
                    for name in list_files_recursively(self.root / out):
                        if f"{out}/{name}" not in files:
                            self._report_stray(f"{out}/{name}")

    def _check_locked_files(self, files: dict[str, str]) -> None:
        # Skip the slow MD5 for a file that is in DVC's cache and matches a locked manifest.
        pending = [
            path
            for path, md5 in files.items()
            if not (path in self._verified_outputs and self.lock.get_cache_path(md5).exists())
            and not self.result.has_problem_at(path)
        ]
        md5s = self.hash_pool.compute_md5s([self.root / path for path in pending])
        for path, md5 in zip(pending, md5s, strict=True):
            if md5 == files[path]:
                continue
            if not (self.root / path).exists():
                self._report_missing(path, "dvc.lock")
            elif path.startswith(PROVENANCE_PREFIX) and self._is_from_rerun(path):
                self.result.add_note(
                    "not locked", PurePosixPath(path).stem, "was run again outside DVC"
                )
            elif (
                path in self._verified_outputs
                or (path.endswith(".json") and self._is_from_rerun(path))
                or self._is_check_of_unlocked_shards(path)
            ):
                self.result.add_problem("unlocked", path, _UNLOCKED_MESSAGE, _UNLOCKED_FIX)
            else:
                message = f"MD5 {md5}, but dvc.lock records {files[path]}"
                self.result.add_problem("changed", path, message, self._get_fix(path))

    def _is_from_rerun(self, path: str) -> bool:
        """Return whether `path` has a valid seal but differs from the version in `dvc.lock`."""
        file = self.root / path
        is_intact = file.is_file() and has_valid_checksum(file.read_bytes())
        return is_intact and compute_file_digest(file, "md5") != self._locked_md5s.get(path)

    def _is_check_of_unlocked_shards(self, path: str) -> bool:
        """Return whether `path` is the quality check of shards that were reported as unlocked.

        `avgaze add` rewrites that file, which has no seal, together with the shards.
        """
        dataset = PurePosixPath(path).stem
        return self.root / path == self.workspace.get_quality_path(dataset) and any(
            (self.root / problem.path).is_relative_to(self.workspace.get_shard_directory(dataset))
            for problem in self.result.faults
            if problem.code == "unlocked"
        )

    def _check_directory_digest(self, out: str) -> None:
        listed = {path for record in self.records.values() for path in record.outputs}
        names = list_files_recursively(self.root / out)
        if any(f"{out}/{name}" in listed for name in names):  # Stray files are reported separately.
            names = [name for name in names if f"{out}/{name}" in listed or name == MANIFEST_NAME]
        if not self.result.has_problem_at(out):
            digests = self.hash_pool.compute_md5s([self.root / out / name for name in names])
            if compute_directory_md5(dict(zip(names, digests, strict=True))) != self.lock.outs[out]:
                self.result.add_problem("unlocked", out, _UNLOCKED_MESSAGE, _UNLOCKED_FIX)

    def _report_stray(self, path: str) -> None:
        if not self.result.has_problem_at(path) and not path.endswith("/.gitignore"):
            self.result.add_problem(
                "stray", path, "no manifest lists it", "move it away, or delete it"
            )

    def _check_unlisted_files(self) -> None:
        listed_paths = {*self._locked_md5s, *(ref.path for ref in self.records)}
        listed_paths |= {path for record in self.records.values() for path in record.outputs}
        for kind, pattern in MANIFEST_PATTERNS.items():
            if kind == "evaluation":  # It shares its directory with the run.
                continue
            directory_pattern = f"{PurePosixPath(pattern).parent}/"
            for directory in sorted(glob.glob(directory_pattern, root_dir=self.root)):
                self._check_result_directory(kind, directory, listed_paths)

    def _check_result_directory(
        self, kind: NodeKind, directory: str, listed_paths: set[str]
    ) -> None:
        """Report a missing manifest or else stray files in `directory`, which ends in a slash."""
        names = list_files_recursively(self.root / directory)
        if missing_names := _list_required_manifests(kind, names) - set(names):
            for path in sorted(directory + name for name in missing_names):
                if not self.result.has_problem_at(path):
                    message = "no such file, although its directory contains results"
                    fix = "restore it, run its stage again, or delete the directory"
                    self.result.add_problem("missing", path, message, fix)
            return
        paths = [directory + name for name in names]
        is_untrusted = any(path.startswith(directory) for path in self._untrusted_manifests)
        if is_untrusted and self._locked_md5s.keys().isdisjoint(paths):
            return  # Nothing trustworthy lists this directory's files.
        for path in paths:
            if path not in listed_paths:
                self._report_stray(path)

    def _check_parents_exist(self) -> None:
        for record in self.records.values():
            if not record.is_intact:
                continue
            for parent in record.parents:
                if parent in self.records:
                    continue
                is_dataset = parent.kind in ("shards", "flow")
                is_directory_missing = is_dataset and not (self.root / parent.directory).exists()
                path = parent.directory if is_directory_missing else parent.path
                self._report_missing(path, "a result made from it")


def _list_required_manifests(kind: NodeKind, names: list[str]) -> set[str]:
    """Return the manifests that a directory of `kind` must have, given its file `names`."""
    if kind == "run":
        manifest_by_file = {CHECKPOINT_NAME: MANIFEST_NAME, "metrics.json": EVALUATION_NAME}
        return {manifest for file, manifest in manifest_by_file.items() if file in names}
    return {MANIFEST_NAME} if names and kind != "table" else set()
