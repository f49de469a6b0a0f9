"""The check that each result was made from the current inputs, settings and code."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from avgaze.artifacts.manifest import read_json_if_valid
from avgaze.artifacts.schemas import AnyShardsManifest, ReceiptManifest
from avgaze.config.params import Params
from avgaze.config.yaml_files import read_yaml
from avgaze.core.errors import format_list
from avgaze.core.workspace import Workspace
from avgaze.lineage.manifest_index import LoadedManifest, ManifestIndex, ManifestRef
from avgaze.lineage.output_files import read_frame_digests
from avgaze.lineage.relative_paths import (
    format_provenance_path,
    format_receipt_path,
    format_source_path,
    is_result_path,
)
from avgaze.lineage.settings_diff import (
    describe_declaration_changes,
    describe_settings_changes,
    list_expected_manifests,
)
from avgaze.pipeline.push_policy import REPORT_STAGE
from avgaze.verification.dependencies import DependencyCheck
from avgaze.verification.dvc_lock import DvcLock, LockedStage
from avgaze.verification.result import VerificationResult


class StalenessCheck:
    """Reports stale results. It runs last, to skip the consequences of reported problems."""

    def __init__(
        self,
        workspace: Workspace,
        params: Params,
        records: ManifestIndex,
        lock: DvcLock,
        result: VerificationResult,
    ) -> None:
        self.workspace, self.params, self.records = workspace, params, records
        self.lock, self.result = lock, result
        # A snapshot, so that one stale result does not hide another.
        self._has_problem_at = VerificationResult(faults=list(result.faults)).has_problem_at
        self._raw_params = read_yaml(workspace.params_path)
        self._dependencies = DependencyCheck(workspace, lock)
        self._manifest_paths = {ref.stage: ref.path for ref in records}

    def check_stages(self) -> None:
        """Report the stages that are stale, not yet run, or not in `dvc.lock`."""
        expected_stages = {ref.stage for ref in list_expected_manifests(self.params)}
        expected_stages |= {ref.stage for ref in self.records if ref.kind == "flow"}
        for stage, (path, reason) in self._find_stale_stages().items():
            if stage == REPORT_STAGE:
                self.result.add_note("outdated", path, "outdated; `dvc repro` writes it again")
            elif stage in expected_stages or stage in self.lock.stages:
                self.result.add_problem("stale", path, reason, "run `dvc repro`")
            else:
                fix = "delete it; params.yaml no longer defines it"
                self.result.add_problem("stale", path, reason, fix)
        unlocked_stages = [
            *self.lock.unlocked_outs,
            *sorted(expected_stages - set(self.lock.stages)),
        ]
        for stage in dict.fromkeys(unlocked_stages):
            outs = self.lock.unlocked_outs.get(stage, [format_provenance_path(stage)])
            has_output = any((self.workspace.root / out).exists() for out in outs)
            if has_output or stage in self._manifest_paths:
                message = "was run outside DVC, so its code is not checked"
                self.result.add_note("not locked", stage, message)
            else:
                self.result.add_note("not run", stage, "not yet run")

    def _find_stale_stages(self) -> dict[str, tuple[str, str]]:
        """Return the path of each stale stage's result and the first reason, by stage name."""
        stale: dict[str, tuple[str, str]] = {}
        for ref, record in self.records.items():
            if self._has_problem_at(ref.path):
                continue
            if reason := next(self._iter_manifest_reasons(record), None):
                stale[ref.stage] = ref.path, reason
        for name, stage in self.lock.stages.items():
            path = self._manifest_paths.get(name) or next(filter(is_result_path, stage.outs))
            is_reported = name in stale or self._has_problem_at(path)
            if is_reported or self.lock.is_restricted_and_absent(path):
                continue
            if reason := next(self._iter_lock_reasons(stage), None):
                stale[name] = path, reason
        return stale

    def _iter_manifest_reasons(self, record: LoadedManifest) -> Iterator[str]:
        """Yield the reasons why `record` is stale that need only manifests, not `dvc.lock`."""
        if not (manifest := record.manifest):
            return
        name = record.ref.name
        for parent, digest in record.parents.items():
            is_replaced = parent in self.records and self.records[parent].digest != digest
            if is_replaced and not self._has_problem_at(parent.path):
                yield f"it was made from a different version of {parent.path}"
        if manifest["kind"] == "shards":
            yield from self._iter_source_reasons(name, manifest)
        elif manifest["kind"] == "flow":
            shard_directory = ManifestRef("shards", name).directory
            if not self._has_problem_at(shard_directory):
                frame_digests = read_frame_digests(self.workspace, name)
                if frame_digests and frame_digests != manifest["inputs"]:
                    yield f"its input frames differ from those in {shard_directory}"
        yield from describe_settings_changes(self.params, record)
        if not (stage := self.lock.stages.get(record.ref.stage)):
            yield from describe_declaration_changes(self.workspace, self.params, record)
        elif manifest["kind"] == "weights" and name in self.params.weights:
            key = f"weights.{name}"  # dvc.lock omits a setting that had its default value.
            if key not in stage.params:
                yield f"{key} in params.yaml has changed"

    def _iter_source_reasons(self, dataset: str, manifest: AnyShardsManifest) -> Iterator[str]:
        receipt_path = format_receipt_path(dataset)
        source_path = format_source_path(manifest["declaration"]["source"])
        if self._has_problem_at(receipt_path) or self._has_problem_at(source_path):
            return
        receipt = read_json_if_valid(self.workspace.root / receipt_path, ReceiptManifest)
        if receipt and receipt["files"] != manifest["inputs"]:
            yield f"its source files differ from those that {receipt_path} lists"

    def _iter_lock_reasons(self, stage: LockedStage) -> Iterator[str]:
        for key, locked_value in stage.params.items():
            if _normalize_value(self._get_raw_param(key)) != _normalize_value(locked_value):
                yield f"{key} in params.yaml has changed"
        changed_deps = {
            dep: md5
            for dep, md5 in stage.deps.items()
            if not self._has_problem_at(dep)
            and self._dependencies.is_changed(dep, md5, stage.file_counts.get(dep, 0))
        }
        is_code = self._dependencies.is_code
        if inputs := [dep for dep, md5 in changed_deps.items() if not is_code(dep, md5)]:
            yield f"these inputs have changed: {format_list(inputs, 3)}"
        if changed_deps:
            yield "its code has changed"
        if not stage.matches_definition:
            yield "its stage in dvc.yaml has changed"

    def _get_raw_param(self, dotted_key: str) -> Any:
        value = self._raw_params
        for key in dotted_key.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value


def _normalize_value(value: Any) -> Any:
    """Return a form in which a value from params.yaml and its copy in `dvc.lock` are equal."""
    if isinstance(value, dict):
        return {_normalize_value(key): _normalize_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_normalize_value, value))
    if value is None or isinstance(value, bool):
        return {None: "", True: "true", False: "false"}[value]
    with suppress(ValueError):
        return repr(float(value))
    return "" if value == "null" else value
