"""Construction of the lineage graph from a workspace's manifests or from a single checkpoint."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from avgaze.artifacts.anonymization import anonymize_manifest
from avgaze.artifacts.checkpoint_metadata import read_embedded_lineage
from avgaze.artifacts.manifest import read_json_if_valid
from avgaze.artifacts.schemas import (
    AnyShardsManifest,
    FlowManifest,
    PartialShardsManifest,
    ProvenanceManifest,
    ProvenanceRecord,
    ReceiptManifest,
    WeightsOrigin,
)
from avgaze.core.errors import AvgazeError
from avgaze.core.redaction import redact_credentials
from avgaze.core.run_id import RunId
from avgaze.core.workspace import Workspace
from avgaze.lineage.graph import LineageGraph, LineageNode, NodeState
from avgaze.lineage.manifest_index import (
    LoadedManifest,
    ManifestRef,
    ResultManifest,
    load_manifests,
)
from avgaze.lineage.node_attributes import (
    get_node_attributes,
    iter_source_nodes,
    make_node_id,
    make_weights_node,
)
from avgaze.lineage.output_files import read_frame_digests

CHECKPOINT_NAME = "model.safetensors"
_ABSENT_NOTE = "not on this machine"
_REPLACED_NOTE = "replaced by a newer version"
_ENVELOPE_KEYS = ("format_version", "kind", "seal")


def load_graph(workspace: Workspace, *, show_real_names: bool = False) -> LineageGraph:
    """Return the lineage graph of `workspace`.

    Unless `show_real_names` is set, a source file whose name may identify an observer is labeled
    with its digest.
    """
    return GraphBuilder(workspace, show_real_names=show_real_names).build_graph()


class GraphBuilder:
    """Builds a graph in which each result links to the exact version of each input that it read."""

    def __init__(self, workspace: Workspace | None, *, show_real_names: bool) -> None:
        self.workspace, self.show_real_names = workspace, show_real_names
        self.records = load_manifests(workspace) if workspace else {}
        # By node ID, for the nodes that have a valid manifest. Anonymized if the graph is.
        self.manifests: dict[str, ResultManifest] = {}
        self._nodes: dict[str, LineageNode] = {}
        self._edges: dict[tuple[str, str], None] = {}
        self._embedded_manifests: dict[str, PartialShardsManifest | FlowManifest] = {}  # By digest.
        self._shards_digests_by_flow: dict[str | None, list[str | None]] = {}

    def build_graph(self, *external_records: LoadedManifest) -> LineageGraph:
        """Return the graph of the workspace, followed by `external_records` from outside it."""
        records = [*self.records.values(), *external_records]
        for record in records:
            self._index_parents(record)
        for record in records:
            self._add_node(record, "current")
        return LineageGraph(self._nodes, list(self._edges))

    def get_shards_manifest(self, node: LineageNode) -> AnyShardsManifest | None:
        """Return the manifest of `node`, or None unless it is a shards node with a manifest."""
        manifest = self.manifests.get(node.id)
        return manifest if manifest and manifest["kind"] == "shards" else None

    def load_checkpoint_record(self, checkpoint: Path) -> LoadedManifest | None:
        """Return the run embedded in `checkpoint`, if any, and index its embedded parents."""
        if not (lineage := read_embedded_lineage(checkpoint)):
            return None
        self._embedded_manifests |= lineage["parents"]
        run = lineage["run"]
        run["code"]["git_blobs"] = lineage["git_blobs"]
        return LoadedManifest(ManifestRef("run", RunId(run["experiment"], run["fold"])), None, run)

    def build_manifest_from_receipt(self, dataset: str) -> PartialShardsManifest | None:
        """Return a partial manifest for shards that `dvc push` excludes, from their receipt."""
        if not self.workspace:
            return None
        receipt = read_json_if_valid(self.workspace.get_receipt_path(dataset), ReceiptManifest)
        if not receipt:
            return None
        from avgaze.config.declaration_loader import load_declaration

        variant = receipt["request"].get("variant")
        try:
            declaration = load_declaration(self.workspace, dataset, variant and str(variant))
        except AvgazeError:
            return None
        return {
            "kind": "shards",
            "dataset": dataset,
            "simulated": declaration.simulation is not None,
            "declaration": declaration.model_dump(mode="json"),
            "inputs": receipt["files"],
            "video_files": receipt["videos"],
            "videos": {video: {} for video in receipt["videos"]},
        }

    def _is_present(self, ref: ManifestRef, digest: str | None) -> bool:
        return ref in self.records and digest in (None, self.records[ref].digest)

    def _index_parents(self, record: LoadedManifest) -> None:
        parents = record.parents
        for ref, digest in parents.items():
            if ref.kind == "flow":  # Training and evaluation reject flow of different frames.
                shards_digest = parents.get(ManifestRef("shards", ref.name))
                self._shards_digests_by_flow.setdefault(digest, []).append(shards_digest)
        has_absent_parent = not all(self._is_present(*parent) for parent in parents.items())
        if self.workspace and record.ref.kind == "run" and has_absent_parent:
            checkpoint = self.workspace.root / record.ref.directory / CHECKPOINT_NAME
            with suppress(OSError, AvgazeError):
                self.load_checkpoint_record(checkpoint)

    def _add_node(self, record: LoadedManifest, state: NodeState, note: str = "") -> LineageNode:
        ref = record.ref
        node_id = make_node_id(ref.kind, ref.path, record.digest)
        if node_id in self._nodes:
            return self._nodes[node_id]
        attributes, parents = {}, []
        if record.manifest:
            manifest: ResultManifest = redact_credentials(record.manifest)
            attributes = get_node_attributes(ref, manifest)
            if manifest["kind"] == "shards" and not self.show_real_names:
                manifest = anonymize_manifest(manifest)
            self.manifests[node_id] = manifest
            parents = self._add_parents(replace(record, manifest=manifest))
            if not record.is_intact:
                note = "its manifest was edited, so these attributes may be wrong"
        elif state == "current":
            note = "its manifest is corrupt"
        is_local = self.records.get(ref) is record
        node = LineageNode(
            id=node_id,
            kind=ref.kind,
            label=ref.label,
            digest=record.digest,
            path=ref.path,
            stage=None if ref.kind == "scores" else ref.stage,
            state=state,
            facts=({"note": note} if note else {}) | attributes,
            files=record.outputs,
            provenance=self._read_provenance(ref) if is_local and state == "current" else None,
        )
        self._nodes[node_id] = node
        self._edges |= {(parent.id, node_id): None for parent in parents}
        return node

    def _add_parents(self, record: LoadedManifest) -> list[LineageNode]:
        if not (manifest := record.manifest):
            return []
        if manifest["kind"] == "shards":
            return [self._nodes.setdefault(node.id, node) for node in iter_source_nodes(manifest)]
        if manifest["kind"] == "flow":
            return [self._add_shards_of_flow(record.ref.name, record.digest, manifest)]
        parents = [self._add_parent_version(*parent) for parent in record.parents.items()]
        if manifest["kind"] == "run":
            origins = manifest.get("starting_weights", {}).values()
            parents += [self._add_weights(item) for item in origins if item["name"] != "random"]
        return parents

    def _add_parent_version(self, ref: ManifestRef, digest: str | None) -> LineageNode:
        if self._is_present(ref, digest):
            return self._add_node(self.records[ref], "current")
        note = _REPLACED_NOTE if ref in self.records else _ABSENT_NOTE
        if embedded_manifest := self._embedded_manifests.get(digest or ""):
            embedded_note = "shown as the checkpoint records it"
            note = f"{note}; {embedded_note}" if self.workspace else embedded_note
            return self._add_node(LoadedManifest(ref, digest, embedded_manifest), "embedded", note)
        manifest = None
        if ref.kind == "shards" and ref not in self.records:
            manifest = self.build_manifest_from_receipt(ref.name)
        if manifest:
            note += "; its source files are taken from its receipt"
        return self._add_node(LoadedManifest(ref, digest, manifest), "absent", note)

    def _add_shards_of_flow(
        self, dataset: str, flow_digest: str | None, flow: FlowManifest
    ) -> LineageNode:
        """Add the shards that `flow` was computed from, which it identifies by frame digests."""
        ref = ManifestRef("shards", dataset)
        shards_digests = self._shards_digests_by_flow.get(flow_digest, [])
        if self.workspace and (current := self.records.get(ref)):
            is_read_together = current.digest in shards_digests
            if is_read_together or flow["inputs"] == read_frame_digests(self.workspace, dataset):
                return self._add_node(current, "current")
            if not shards_digests:
                return self._add_node(LoadedManifest(ref, None, None), "absent", _REPLACED_NOTE)
        return self._add_parent_version(ref, next(iter(shards_digests), None))

    def _add_weights(self, origin: WeightsOrigin) -> LineageNode:
        for record in self.records.values():
            manifest = record.manifest
            if manifest and manifest["kind"] == "weights" and manifest["origin"] == origin:
                return self._add_node(record, "current")
        node = make_weights_node(origin)
        return self._nodes.setdefault(node.id, node)

    def _read_provenance(self, ref: ManifestRef) -> ProvenanceRecord | None:
        """Return the provenance record of `ref`'s stage, or None if it is absent or corrupt."""
        if not self.workspace:
            return None
        path = self.workspace.get_provenance_path(ref.stage)
        if not (manifest := read_json_if_valid(path, ProvenanceManifest)):
            return None
        record = {key: value for key, value in manifest.items() if key not in _ENVELOPE_KEYS}
        return cast(ProvenanceRecord, record)
