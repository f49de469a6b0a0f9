"""A directed acyclic graph in which an edge leads from an input to a result made from it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from posixpath import dirname
from typing import Any, Literal

from avgaze.artifacts.schemas import ProvenanceRecord

NodeKind = Literal["source", "shards", "flow", "weights", "run", "evaluation", "table", "scores"]
# "embedded": known only from a checkpoint. "absent": replaced, or not on this machine.
NodeState = Literal["current", "embedded", "absent"]


@dataclass(frozen=True, kw_only=True)
class LineageNode:
    """A source file or one version of a stage's result. The fields are keys of the JSON output."""

    id: str  # Matches [a-z0-9_]+, and is identical on every rerun.
    kind: NodeKind
    label: str
    digest: str | None  # SHA-256 of the source file, starting weights file or manifest.
    path: str | None = None  # The path of that file, relative to the workspace.
    stage: str | None = None
    state: NodeState = "current"
    facts: dict[str, Any] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # Each output's SHA-256, by path.
    provenance: ProvenanceRecord | None = None


@dataclass(frozen=True)
class LineageGraph:
    """Nodes by ID, and the edges between them. Methods return new graphs."""

    nodes: dict[str, LineageNode]  # Parents before children.
    edges: list[tuple[str, str]]  # (parent ID, child ID) pairs.

    @cached_property
    def _neighbors(self) -> dict[tuple[str, str], list[LineageNode]]:
        neighbors = defaultdict(list)
        for parent, child in self.edges:
            neighbors["children", parent].append(self.nodes[child])
            neighbors["parents", child].append(self.nodes[parent])
        return neighbors

    def get_parents(self, node: LineageNode) -> list[LineageNode]:
        """Return the nodes that `node` was made from."""
        return list(self._neighbors["parents", node.id])

    def get_children(self, node: LineageNode) -> list[LineageNode]:
        """Return the nodes that were made from `node`."""
        return list(self._neighbors["children", node.id])

    def list_nodes(self, kind: NodeKind) -> list[LineageNode]:
        """Return the nodes of `kind`."""
        return [node for node in self.nodes.values() if node.kind == kind]

    def find_node(self, path: str) -> LineageNode | None:
        """Return the current node whose manifest, output file or directory is `path`.

        A run's directory resolves to its evaluation, if it has one.
        """
        matches = [
            node
            for node in self.nodes.values()
            if node.state == "current"
            and node.path
            and (
                path == node.path
                or path in node.files
                or (path == dirname(node.path) and node.kind not in ("source", "table"))
            )
        ]
        return matches[-1] if matches else None

    def select_ancestors(self, *nodes: LineageNode) -> LineageGraph:
        """Return the subgraph of `nodes` and their ancestors."""
        return self.select_nodes(_find_reachable_ids(nodes, self.get_parents))

    def select_descendants(self, *nodes: LineageNode) -> LineageGraph:
        """Return the subgraph of `nodes` and their descendants."""
        return self.select_nodes(_find_reachable_ids(nodes, self.get_children))

    def select_nodes(self, ids: Collection[str]) -> LineageGraph:
        """Return the subgraph of the nodes with `ids`."""
        return LineageGraph(
            {key: node for key, node in self.nodes.items() if key in ids},
            [edge for edge in self.edges if edge[0] in ids and edge[1] in ids],
        )

    def replace_nodes(self, *nodes: LineageNode) -> LineageGraph:
        """Return a graph in which each of `nodes` replaces the node with the same ID."""
        return LineageGraph(self.nodes | {node.id: node for node in nodes}, self.edges)


def _find_reachable_ids(
    start: Iterable[LineageNode], get_neighbors: Callable[[LineageNode], list[LineageNode]]
) -> set[str]:
    visited, pending = set(), list(start)
    while pending:
        if (node := pending.pop()).id not in visited:
            visited.add(node.id)
            pending += get_neighbors(node)
    return visited
