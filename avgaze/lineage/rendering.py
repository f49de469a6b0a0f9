"""Output formats of a lineage graph: a text tree, JSON and Mermaid."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from avgaze.artifacts.schemas import GitState, ProvenanceRecord
from avgaze.lineage.graph import LineageGraph, LineageNode

_MAX_MERMAID_EDGES = 500  # Mermaid's default limit.
# The text tree shows these attributes elsewhere, or they are useful only to programs.
_HIDDEN_KEYS = {"dataset", "experiment", "simulated", "source", "unpacked_from", "git_blobs"}
# A forward tree shows these attributes only on its root.
_VERBOSE_KEYS = {"upstream", "downloads", "citation", "sigma", "settings", "tools", "fold"}
_VERBOSE_KEYS |= {"model", "training", "kept_epoch", "starting_weights", "code", "rows"}
_VERBOSE_KEYS |= {"sigma_by_video"}


def render_json(graph: LineageGraph, root: LineageNode | None = None) -> str:
    """Return `graph` as a JSON document with the keys `root`, `nodes` and `edges`."""
    document = {
        **({"root": root.id} if root else {}),
        "nodes": [asdict(node) for node in graph.nodes.values()],
        "edges": [{"from": parent, "to": child} for parent, child in graph.edges],
    }
    return json.dumps(document, indent=2) + "\n"


def render_mermaid(graph: LineageGraph) -> str:
    """Return `graph` as a Mermaid flowchart, merging source files if it has too many edges."""
    labels = {key: format_title(node) for key, node in graph.nodes.items()}
    edges = graph.edges
    if len(edges) > _MAX_MERMAID_EDGES:
        edges = [edge for edge in edges if graph.nodes[edge[0]].kind != "source"]
        labels = {key: text for key, text in labels.items() if graph.nodes[key].kind != "source"}
        for shards in graph.list_nodes("shards"):
            labels[f"{shards.id}_sources"] = f"{len(graph.get_parents(shards))} source files"
            edges.append((f"{shards.id}_sources", shards.id))
    lines = [f'{key}["{_escape_mermaid(label)}"]' for key, label in labels.items()]
    lines += [f"{parent} --> {child}" for parent, child in edges]
    return "flowchart LR\n" + "".join(f"  {line}\n" for line in lines)


def _escape_mermaid(text: str) -> str:
    """Escape `text` with entity codes, because labels can contain HTML, Markdown and math."""
    return re.sub(
        r"[^\w ,./-]|(?<![^\W_])_|_(?![^\W_])",
        lambda match: f"#{ord(match[0])};",
        escape_unprintable(text),
    )


def escape_unprintable(text: str) -> str:
    """Escape line breaks and terminal control characters in `text`."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )


def format_title(node: LineageNode) -> str:
    """Return the kind and label of `node`, marked if its data is simulated."""
    title = f"{node.kind} {node.label}"
    return f"{title} (simulated)" if node.facts.get("simulated") else title


def render_tree(graph: LineageGraph, root: LineageNode, *, forward: bool = False) -> str:
    """Return the ancestors of `root` as a text tree, or its descendants if `forward` is set.

    A node that occurs more than once is expanded only the first time.
    """
    visited_ids: set[str] = set()

    def iter_lines(node: LineageNode, branch: str, indent: str) -> Iterator[str]:
        if node.id in visited_ids:
            version = "" if node.state == "current" else ", earlier version"
            yield f"{branch}{format_title(node)}{version} (above)"
            return
        visited_ids.add(node.id)
        neighbors = graph.get_children(node) if forward else graph.get_parents(node)
        is_file = node.kind == "source" and node.digest is not None
        yield f"{branch}{format_title(node)}" + (f"  sha256 {node.digest}" if is_file else "")
        for line in _iter_detail_lines(
            node, is_root=node is root, is_brief=forward and node is not root
        ):
            yield f"{indent}{'│' if neighbors else ' '}  {line}"
        for neighbor in neighbors:
            is_last = neighbor is neighbors[-1]
            yield from iter_lines(
                neighbor,
                indent + ("└─ " if is_last else "├─ "),
                indent + ("   " if is_last else "│  "),
            )

    return "".join(f"{escape_unprintable(line)}\n" for line in iter_lines(root, "", ""))


def _iter_detail_lines(node: LineageNode, *, is_root: bool, is_brief: bool) -> Iterator[str]:
    attributes = {key: value for key, value in node.facts.items() if key not in _HIDDEN_KEYS}
    if attributes.pop("shareable", True) is False:
        attributes["shared"] = "no; `dvc push` excludes it"
    if is_brief:
        attributes = {key: value for key, value in attributes.items() if key not in _VERBOSE_KEYS}
    if "rows" in attributes:
        attributes["rows"] = [{f"{label}:": row} for label, row in attributes["rows"].items()]
    if node.kind == "source" and not is_root:
        attributes.pop("terms", None)
    elif node.path and node.digest and node.kind != "source":
        yield f"{node.path}  sha256 {node.digest}"
    for path, digest in node.files.items():
        if path.endswith(".safetensors") and "file" not in attributes:
            yield f"{path}  sha256 {digest}"
    for key, value in attributes.items():
        yield from _iter_attribute_lines(key, value)
    if node.provenance and not is_brief:
        yield _format_provenance(node.provenance)


def _iter_attribute_lines(key: str, value: Any) -> Iterator[str]:
    """Yield one line, or a heading and a line for each item if `value` has structured items."""
    is_by_dataset = key in ("scores", "train", "val") and isinstance(value, dict) and len(value) > 1
    if is_by_dataset and isinstance(next(iter(value.values())), dict | list):
        value = [{name: item} for name, item in value.items()]
    heading = f"{key.replace('_', ' ')}:"
    if isinstance(value, list) and isinstance(value[0], dict):
        yield heading
        yield from (f"  {_format_inline(item)}" for item in value)
    else:
        yield f"{heading} {_format_inline(value)}"


def _format_provenance(provenance: ProvenanceRecord) -> str:
    parts = [
        f"created: {provenance['started_at']} on {provenance['machine']}",
        f"avgaze {provenance['avgaze']}{_format_revision(provenance['code'])}",
        f"Python {provenance['python']}",
    ]
    if provenance["workspace"]:
        parts.append(f"workspace{_format_revision(provenance['workspace'])}")
    return ", ".join(parts)


def _format_revision(state: GitState | None) -> str:
    if not state:
        return ""
    changes = " with uncommitted changes" if state["uncommitted_changes"] else ""
    return f" at {state['revision'] or 'no commit'}{changes}"


def _format_inline(value: Any, *, is_nested: bool = False) -> str:
    if isinstance(value, dict):
        if list(value) == [""]:  # A table row without column headings.
            return str(value[""])
        text = ", ".join(
            f"{key} {_format_inline(item, is_nested=True)}"
            for key, item in value.items()
            if item not in (None, [], {}) and key != "git_blobs"
        )
        return f"({text})" if is_nested else text
    if isinstance(value, list):
        text = ", ".join(_format_inline(item, is_nested=True) for item in value)
        return f"[{text}]" if is_nested else text
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
