"""The local state of a graph's source files: their real paths, and whether they have changed."""

import os
from dataclasses import replace
from pathlib import Path

from avgaze.artifacts.anonymization import get_public_names
from avgaze.filesystem.hashing import hash_file
from avgaze.lineage.builder import GraphBuilder
from avgaze.lineage.graph import LineageGraph, LineageNode

# The total for one query, which keeps `avgaze lineage` fast. `avgaze verify` has no limit.
_MAX_HASHED_BYTES = 2**27


def format_change_warning(digest: str) -> str:
    """Return the warning for a file whose current `digest` differs from the recorded one."""
    return f"this file has changed: its SHA-256 is now {digest}. Run `avgaze verify`"


def get_linked_path(path: Path, workspace_root: Path) -> Path | None:
    """Return the real path of `path` in `workspace_root`, or None if no link redirects it."""
    real_path = Path(os.path.realpath(path))
    is_linked = real_path != workspace_root.resolve() / path.relative_to(workspace_root)
    return real_path if is_linked else None


def list_source_paths(builder: GraphBuilder, graph: LineageGraph) -> dict[str, Path]:
    """Return the unmasked path in `data/raw/` of each current source file, by node ID."""
    if not (workspace := builder.workspace):
        return {}
    paths: dict[tuple[str | None, str, str | None], Path] = {}
    for record in builder.records.values():
        if (manifest := record.manifest) and manifest["kind"] == "shards":
            source = manifest["declaration"]["source"]
            labels = {} if builder.show_real_names else get_public_names(manifest)
            directory = workspace.get_raw_directory(source)
            for name, digest in manifest["inputs"].items():
                paths[source, labels.get(name, name), digest] = directory / name
    keys = {
        node.id: (node.facts.get("source"), node.label, node.digest)
        for node in graph.list_nodes("source")
    }
    return {node_id: paths[key] for node_id, key in keys.items() if key in paths}


def annotate_sources(builder: GraphBuilder, graph: LineageGraph) -> LineageGraph:
    """Return `graph` with a warning on each changed source file.

    If `builder.show_real_names` is set, also add the target of each link.
    """
    if not (workspace := builder.workspace):
        return graph
    paths = {key: path for key, path in list_source_paths(builder, graph).items() if path.is_file()}
    statuses = {key: path.stat() for key, path in paths.items()}
    remaining_bytes = _MAX_HASHED_BYTES
    nodes: list[LineageNode] = []
    # The most recently modified files are the most likely to have changed.
    for key in sorted(paths, key=lambda key: -statuses[key].st_ctime_ns):
        node, attributes = graph.nodes[key], {}
        if statuses[key].st_size <= remaining_bytes and os.access(paths[key], os.R_OK):
            remaining_bytes -= statuses[key].st_size
            if (digest := hash_file(paths[key])) != node.digest:
                attributes["warning"] = format_change_warning(digest)
        if builder.show_real_names and (linked_path := get_linked_path(paths[key], workspace.root)):
            attributes["linked_to"] = str(linked_path)
        nodes.append(replace(node, facts=attributes | node.facts))
    return graph.replace_nodes(*nodes)
