"""Resolution of the `PATH` argument of `avgaze lineage` to a node of the graph."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from avgaze.core.errors import AvgazeError, format_list, make_unknown_name_error
from avgaze.core.workspace import Workspace
from avgaze.filesystem.hashing import hash_file
from avgaze.lineage.builder import GraphBuilder
from avgaze.lineage.graph import LineageGraph, LineageNode
from avgaze.lineage.manifest_index import ManifestRef, parse_manifest_record
from avgaze.lineage.node_attributes import drop_empty_values, make_node_id
from avgaze.lineage.output_files import read_csv_columns
from avgaze.lineage.relative_paths import format_source_path
from avgaze.lineage.source_files import format_change_warning, list_source_paths

_EXPECTED_TARGET = "a table, score, checkpoint, shard or source file that a manifest records"
# A larger file whose path is recorded is not hashed, which keeps the command fast.
_MAX_HASHED_BYTES = 2**29
_CELL_COLUMNS = ("kind", "experiment", "head", "dataset", "metric", "mean", "videos")


@dataclass(frozen=True)
class LineageTarget:
    """The node that a query starts from, with the graph that contains it."""

    builder: GraphBuilder
    graph: LineageGraph  # The graph of the whole workspace.
    node: LineageNode
    file: str | None = None  # The requested output file of `node`, if any.


def resolve_target(argument: Path, *, show_real_names: bool = False) -> LineageTarget:
    """Return the target for `argument`, found by its path in a workspace or by its content.

    An argument of the form `sha256:<digits>` is a digest prefix.
    """
    path = Path(os.path.normpath(argument.absolute()))
    workspace = Workspace.find_nearest(path) or Workspace.find_nearest(Path.cwd())
    builder = GraphBuilder(workspace, show_real_names=show_real_names)
    graph = builder.build_graph()
    if digest_match := re.fullmatch(r"(?:sha256:)?([0-9a-f]{8,64})(\.\w+)?", str(argument)):
        digest = digest_match[1] if not path.exists() else None
        if digest and (target := _find_by_digest(builder, graph, digest)):
            return target
    path_target = _find_by_path(builder, graph, path)
    if not path.is_file() or (path_target and path.stat().st_size > _MAX_HASHED_BYTES):
        if path_target:
            return path_target
        if path.is_dir():
            entry_names = [entry.name for entry in sorted(path.iterdir()) if entry.name[0] != "."]
            raise AvgazeError(
                argument,
                _EXPECTED_TARGET,
                f"a directory that contains {format_list(entry_names)}",
                "pass one of those entries",
            )
        fix = "correct the path, or create the file with `dvc repro` or `dvc pull`"
        raise AvgazeError(argument, _EXPECTED_TARGET, "no such file", fix)

    digest = hash_file(path)
    if path_target and digest in (
        path_target.node.digest,
        path_target.node.files.get(path_target.file or ""),
    ):
        return path_target
    target = _find_by_digest(builder, graph, digest) or _find_by_content(builder, path, digest)
    if path_target:
        # A source file resolves to its own node, even if it now equals a different file.
        is_source = path_target.node.kind == "source"
        return _add_warning(
            path_target if is_source else target or path_target, format_change_warning(digest)
        )
    if target:
        return target
    fix = "run this command, or `avgaze verify`, in the workspace that created or used the file"
    actual = (
        "a checkpoint without embedded lineage"
        if path.suffix == ".safetensors"
        else f"a file with SHA-256 {digest}, which no manifest records"
    )
    raise AvgazeError(argument, _EXPECTED_TARGET, actual, fix)


def _add_warning(target: LineageTarget, warning: str) -> LineageTarget:
    node = replace(target.node, facts={"warning": warning} | target.node.facts)
    return replace(target, graph=target.graph.replace_nodes(node), node=node)


def _find_by_path(builder: GraphBuilder, graph: LineageGraph, path: Path) -> LineageTarget | None:
    if not (workspace := builder.workspace):
        return None
    name = Path(os.path.relpath(path, workspace.root)).as_posix()
    sources = {node.facts["source"] for node in graph.list_nodes("source")}
    candidate_sources = set() if graph.find_node(name) else sources.intersection(path.parts)
    for source in candidate_sources:
        from avgaze.preprocessing.sources.source import get_shared_directory

        shared_directory = get_shared_directory(workspace, source)
        if shared_directory and path.is_relative_to(
            directory := os.path.normpath(shared_directory)
        ):
            name = Path(format_source_path(source), path.relative_to(directory)).as_posix()
    if node := graph.find_node(name):
        return LineageTarget(builder, graph, node, name if name in node.files else None)
    is_above_sources = workspace.get_raw_directory("").is_relative_to(path)
    return None if is_above_sources else _find_among_sources(builder, graph, workspace.root / name)


def _find_among_sources(
    builder: GraphBuilder, graph: LineageGraph, path: Path
) -> LineageTarget | None:
    """Find source files by their path in `data/raw/`, or else by their real path.

    A directory resolves to one node that merges all its files.
    """
    paths = list_source_paths(builder, graph)
    matches = {key: file for key, file in paths.items() if file.is_relative_to(path)}
    if not matches:
        path = Path(os.path.realpath(path))
        paths = {key: Path(os.path.realpath(file)) for key, file in paths.items()}
        matches = {key: file for key, file in paths.items() if file.is_relative_to(path)}
    source_nodes = [graph.nodes[key] for key in matches]
    if not source_nodes or list(matches.values()) == [path]:
        return LineageTarget(builder, graph, source_nodes[0]) if source_nodes else None
    noun = "files" if len(source_nodes) > 1 else "file"
    label = f"{len(source_nodes)} {noun} of {source_nodes[0].facts['source']}"
    digests = {node.digest for node in source_nodes}
    # One file has several nodes if several datasets use it.
    is_one_file = set(matches.values()) == {path} and len(digests) == 1
    return _merge_nodes(
        builder, graph, source_nodes, label, digest=digests.pop() if is_one_file else None
    )


def _find_by_digest(
    builder: GraphBuilder, graph: LineageGraph, digest_prefix: str
) -> LineageTarget | None:
    matches = [
        LineageTarget(builder, graph, node, file)
        for node in graph.nodes.values()
        for file, digest in [(None, node.digest), *node.files.items()]
        if digest and digest.startswith(digest_prefix)
    ]
    nodes = list({match.node.id: match.node for match in matches}.values())
    if len(nodes) < 2:
        return next(iter(matches), None)
    paths = [match.file or match.node.path or match.node.label for match in matches]
    return _merge_nodes(builder, graph, nodes, f"{len(paths)} files with this digest", paths=paths)


def _merge_nodes(
    builder: GraphBuilder,
    graph: LineageGraph,
    nodes: list[LineageNode],
    label: str,
    digest: str | None = None,
    **attributes: object,
) -> LineageTarget:
    """Return a target that represents all `nodes`.

    It has their children as its children, and those that are not source files as its parents.
    """
    last_node = nodes[-1]
    merged = LineageNode(
        id=make_node_id(last_node.kind, label),
        kind=last_node.kind,
        label=label,
        digest=digest,
        facts=attributes,
    )
    edges = {(node.id, merged.id): None for node in nodes if node.kind != "source"}
    ancestors = graph.select_ancestors(*(graph.nodes[parent] for parent, _ in edges)).nodes
    children = (child.id for node in nodes for child in graph.get_children(node))
    edges |= {(merged.id, child): None for child in children if child not in ancestors}
    return LineageTarget(
        builder,
        LineageGraph(ancestors | {merged.id: merged} | graph.nodes, [*edges, *graph.edges]),
        merged,
    )


def _find_by_content(builder: GraphBuilder, path: Path, digest: str) -> LineageTarget | None:
    """Resolve a checkpoint or an output of `avgaze score`, which can be outside a workspace."""
    if path.suffix == ".json":
        record = parse_manifest_record(ManifestRef("scores", path.name), path.read_bytes())
        if not record.manifest:
            return None
    elif path.suffix == ".safetensors" and (
        embedded_record := builder.load_checkpoint_record(path)
    ):
        record = replace(embedded_record, digest=digest)
    else:
        return None
    graph = builder.build_graph(record)
    node = replace(
        graph.nodes[make_node_id(record.ref.kind, record.ref.path, digest)], path=path.name
    )
    return LineageTarget(builder, graph.replace_nodes(node), node)


def select_row_lineage(target: LineageTarget, row: str) -> LineageGraph:
    """Return the lineage of the table `target`, restricted to the evaluations of `row`."""
    table, graph = target.node, target.graph
    if table.kind != "table":
        raise AvgazeError("--row", "a table as PATH", f"{table.kind} {table.label}", "remove --row")
    rows = table.facts.get("rows", {})
    by_experiment = {
        experiment: {label: {head: experiment}}
        for label, heads in rows.items()
        for head, experiment in heads.items()
    }
    selected_rows = {row: rows[row]} if row in rows else by_experiment.get(row)
    if not selected_rows:
        raise make_unknown_name_error(f"--row of table {table.label}", "row", row, rows)
    experiments = {name for heads in selected_rows.values() for name in heads.values()}
    evaluations = [
        node
        for node in graph.get_parents(table)
        if (ref := ManifestRef.from_path("evaluation", node.path or "")) and ref.name in experiments
    ]
    cells = _read_cells(target, experiments)
    attributes = table.facts | drop_empty_values({"rows": selected_rows, "cells": cells})
    graph = graph.replace_nodes(replace(table, facts=attributes))
    return graph.select_nodes({table.id, *graph.select_ancestors(*evaluations).nodes})


def _read_cells(target: LineageTarget, experiments: set[str]) -> list[dict[str, object]]:
    """Return the scores of `experiments` in the table's CSV file, or [] if that is corrupt."""
    if not (workspace := target.builder.workspace):
        return []
    rows = read_csv_columns(workspace.get_table_path(target.node.label, ".csv"), _CELL_COLUMNS)
    try:
        return [
            drop_empty_values({"head": row["head"], "dataset": row["dataset"]})
            | {row["metric"]: float(row["mean"]), "videos": int(row["videos"])}
            for row in rows
            if row["kind"] == "score" and row["experiment"] in experiments
        ]
    except ValueError:
        return []
