"""The manifests in a workspace, and the parent manifests that each one references."""

import glob
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, cast

from avgaze.artifacts.manifest import (
    EVALUATION_NAME,
    MANIFEST_NAME,
    has_valid_checksum,
    parse_json_object,
    require_supported_version,
)
from avgaze.artifacts.schemas import (
    AnyShardsManifest,
    EvaluationManifest,
    FlowManifest,
    ManifestValidationError,
    RunManifest,
    RunRecord,
    ScoreManifest,
    ShardsManifest,
    TableManifest,
    WeightsManifest,
    validate_document,
)
from avgaze.artifacts.stage_context import format_stage_name
from avgaze.core.run_id import RunId
from avgaze.core.workspace import Workspace
from avgaze.lineage.graph import NodeKind
from avgaze.lineage.relative_paths import RELATIVE_WORKSPACE

ResultManifest = (
    AnyShardsManifest
    | FlowManifest
    | WeightsManifest
    | RunRecord
    | EvaluationManifest
    | TableManifest
    | ScoreManifest
)

_SCHEMAS: dict[NodeKind, type[ResultManifest]] = {
    "shards": ShardsManifest,
    "flow": FlowManifest,
    "weights": WeightsManifest,
    "run": RunManifest,
    "evaluation": EvaluationManifest,
    "table": TableManifest,
    "scores": ScoreManifest,
}
_STAGE_VERBS = {
    "shards": "ingest",
    "flow": "optical-flow",
    "run": "train",
    "evaluation": "evaluate",
}
_DIRECTORY_GETTERS = {
    "shards": RELATIVE_WORKSPACE.get_shard_directory,
    "flow": RELATIVE_WORKSPACE.get_flow_directory,
    "weights": RELATIVE_WORKSPACE.get_weights_directory,
}


@dataclass(frozen=True)
class ManifestRef:
    """Identifies a manifest in a workspace.

    `subject` is a run, or the name of a dataset, weights or table. For the output of
    `avgaze score`, which can be anywhere, it is the file name.
    """

    kind: NodeKind
    subject: str | RunId

    @classmethod
    def from_path(cls, kind: NodeKind, path: str) -> ManifestRef | None:
        """Return the reference whose `path` is `path`, or None if no stage writes that file."""
        file = PurePosixPath(path)
        subject: str | RunId | None = file.stem if kind == "table" else file.parent.name
        if kind in ("run", "evaluation"):
            subject = RunId.from_directory(file.parent)
        return ref if subject and (ref := cls(kind, subject)).path == path else None

    @cached_property
    def path(self) -> str:
        """The manifest's path relative to the workspace."""
        if isinstance(self.subject, RunId):
            name = EVALUATION_NAME if self.kind == "evaluation" else MANIFEST_NAME
            return (RELATIVE_WORKSPACE.get_run_directory(self.subject) / name).as_posix()
        if self.kind == "table":
            return RELATIVE_WORKSPACE.get_table_path(self.subject, ".json").as_posix()
        if self.kind == "scores":
            return self.subject
        return (_DIRECTORY_GETTERS[self.kind](self.subject) / MANIFEST_NAME).as_posix()

    @property
    def directory(self) -> str:
        """The directory that contains the manifest."""
        return self.path.rpartition("/")[0]

    @property
    def name(self) -> str:
        """The name of the dataset, weights, experiment or table, as params.yaml spells it."""
        return self.subject.experiment if isinstance(self.subject, RunId) else self.subject

    @property
    def label(self) -> str:
        """The label of the manifest's node, such as `fast, fold-1, seed 2`."""
        if not isinstance(run := self.subject, RunId):
            return PurePosixPath(run).stem if self.kind == "scores" else run
        label = f"{run.experiment}, fold-{run.fold}"
        return label if run.seed is None else f"{label}, seed {run.seed}"

    @property
    def stage(self) -> str:
        """The name of the stage that writes the manifest."""
        return format_stage_name(_STAGE_VERBS.get(self.kind, self.kind), self.subject)


_RUN_PATTERN = RELATIVE_WORKSPACE.get_run_directory(RunId("*")).with_name("fold-*").as_posix()
# Parents come before their children.
MANIFEST_PATTERNS: dict[NodeKind, str] = {
    "shards": ManifestRef("shards", "*").path,
    "flow": ManifestRef("flow", "*").path,
    "weights": ManifestRef("weights", "*").path,
    "run": f"{_RUN_PATTERN}/{MANIFEST_NAME}",
    "evaluation": f"{_RUN_PATTERN}/{EVALUATION_NAME}",
    "table": ManifestRef("table", "*").path,
}


@dataclass(frozen=True)
class LoadedManifest:
    """A validated manifest with its location and SHA-256."""

    ref: ManifestRef
    digest: str | None
    manifest: ResultManifest | None  # None if the file is corrupt or absent.
    is_intact: bool = True  # False if the file is corrupt or its seal is invalid.
    invalid_key: str | None = None  # The top-level key that violates the schema, if any.

    @cached_property
    def outputs(self) -> dict[str, str]:
        """The SHA-256 of each output file, by path relative to the workspace."""
        outputs = cast(Mapping[str, Any], self.manifest or {}).get("outputs", {})
        prefix = f"{self.ref.directory}/" if self.ref.directory else ""
        return {prefix + name: digest for name, digest in outputs.items()}

    @cached_property
    def parents(self) -> dict[ManifestRef, str]:
        """The input manifests with their recorded digests. A flow manifest references none."""
        return {ref: digest for ref, digest in _list_parents(self.manifest) if ref}


ManifestIndex = dict[ManifestRef, LoadedManifest]


def _list_parents(manifest: ResultManifest | None) -> list[tuple[ManifestRef | None, str]]:
    """Return (reference, digest) pairs. The reference is None where a stored path is invalid."""
    if manifest is None:
        return []
    if manifest["kind"] == "table":
        inputs = manifest["inputs"].items()
        return [(ManifestRef.from_path("evaluation", path), digest) for path, digest in inputs]
    if manifest["kind"] == "score":
        return [(ManifestRef("shards", manifest["dataset"]), manifest["inputs"]["shards"])]
    parents: list[tuple[ManifestRef | None, str]] = []
    if manifest["kind"] == "evaluation":
        run_ref = ManifestRef.from_path("run", f"{manifest['run']}/{MANIFEST_NAME}")
        parents.append((run_ref, manifest["inputs"]["run"]))
    if manifest["kind"] == "evaluation" or manifest["kind"] == "run":
        shards, flow = manifest["inputs"]["shards"], manifest["inputs"]["flow"]
        parents += [(ManifestRef("shards", name), digest) for name, digest in shards.items()]
        parents += [(ManifestRef("flow", name), digest) for name, digest in flow.items()]
    return parents


def load_manifests(workspace: Workspace) -> ManifestIndex:
    """Return every manifest in `workspace`, parents before children."""
    return {
        ref: parse_manifest_record(ref, (workspace.root / path).read_bytes())
        for kind, pattern in MANIFEST_PATTERNS.items()
        for path in sorted(glob.glob(pattern, root_dir=workspace.root))
        if (ref := ManifestRef.from_path(kind, path))
    }


def parse_manifest_record(ref: ManifestRef, content: bytes) -> LoadedManifest:
    """Parse and validate the manifest file `content`, without raising if it is corrupt."""
    digest, is_sealed = hashlib.sha256(content).hexdigest(), has_valid_checksum(content)
    if (document := parse_json_object(content)) is None:
        return LoadedManifest(ref, digest, None, is_intact=False)
    if is_sealed:
        require_supported_version(document, ref.path)
    try:
        manifest = validate_document(document, _SCHEMAS[ref.kind], ref.path, "run `avgaze verify`")
    except ManifestValidationError as error:
        # A nested key can be a file name that identifies an observer.
        top_level_key = error.key.partition(".")[0]
        return LoadedManifest(ref, digest, None, is_intact=False, invalid_key=top_level_key)
    record = LoadedManifest(ref, digest, manifest, is_sealed)
    if not all(map(_is_inside_workspace, record.outputs)):
        return LoadedManifest(ref, digest, None, is_intact=False, invalid_key="outputs")
    if not all(
        parent and _is_inside_workspace(parent.path) for parent, _ in _list_parents(manifest)
    ):
        return LoadedManifest(ref, digest, None, is_intact=False, invalid_key="inputs")
    return record


def _is_inside_workspace(path: str) -> bool:
    return not path.startswith("/") and ".." not in path.split("/")
