"""The layout of the report's lineage diagram."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from avgaze.lineage.graph import LineageGraph, LineageNode

BOX_WIDTH, BOX_HEIGHT = 148, 42
_ROW_HEIGHT, _COLUMN_GAP, _MIDDLE_GAP, _TOP_MARGIN = 52, 30, 96, 30
_COLUMN_BY_KIND = {"source": 0, "shards": 1, "weights": 1, "flow": 2, "run": 3, "evaluation": 4}
_HEADINGS = ("Source files", "Shards and weights", "Optical flow", "Runs", "Scores", "Tables")
_FIRST_RIGHT_COLUMN = 3


@dataclass(eq=False)
class DiagramBox:
    """One result, or all source files of a dataset, or all folds of an experiment."""

    id: str
    kind: str
    title: str
    nodes: list[LineageNode] = field(default_factory=list)
    parents: list[DiagramBox] = field(default_factory=list)
    ancestors: list[DiagramBox] = field(default_factory=list)  # The nearest first.
    simulated: bool = False
    x: float = 0
    y: float = 0

    @property
    def column(self) -> int:
        """The index of the box's column in `_HEADINGS`."""
        return _COLUMN_BY_KIND.get(self.kind, len(_HEADINGS) - 1)

    @property
    def is_current(self) -> bool:
        """Whether all its nodes are the versions on disk."""
        return all(node.state == "current" for node in self.nodes)


def format_scores_id(experiment: str) -> str:
    """Return the HTML ID of the panel with the scores of `experiment`."""
    return f"scores-of-{experiment}"


class LineageDiagram:
    """The boxes of a lineage graph, positioned in one column for each kind."""

    def __init__(self, graph: LineageGraph) -> None:
        self.boxes = _build_boxes(graph)
        self.headings: dict[str, float] = {}
        self.width = self._assign_x_positions()
        self.height = self._assign_y_positions()

    def _assign_x_positions(self) -> float:
        x = 1
        for column in sorted({box.column for box in self.boxes}):
            is_first_on_right = column >= _FIRST_RIGHT_COLUMN and not any(
                heading in self.headings for heading in _HEADINGS[_FIRST_RIGHT_COLUMN:]
            )
            if is_first_on_right:
                x += _MIDDLE_GAP - _COLUMN_GAP
            self.headings[_HEADINGS[column]] = x
            x += BOX_WIDTH + _COLUMN_GAP
        for box in self.boxes:
            box.x = self.headings[_HEADINGS[box.column]]
        return x - _COLUMN_GAP + 1

    def _assign_y_positions(self) -> float:
        """Set each box's `y` and return the height.

        Each flow box has its own row, so that an edge that skips its column crosses no box.
        """
        data_rows: list[list[DiagramBox]] = []
        experiments: dict[str, list[DiagramBox]] = {}
        for box in self.boxes:
            if box.column == 1:
                data_rows.append([box, *box.parents])
                data_rows += [
                    [child]
                    for child in self.boxes
                    if child.kind == "flow" and child.parents[:1] == [box]
                ]
            elif box.kind == "flow" and not box.parents:
                data_rows.append([box])
            elif box.kind in ("run", "evaluation"):
                experiments.setdefault(box.title, []).append(box)
        tables = [[box] for box in self.boxes if box.kind not in _COLUMN_BY_KIND]
        sides = (data_rows, list(experiments.values()), tables)
        row_count = max(map(len, sides))
        for rows in sides:
            for row_index, row in enumerate(rows):
                for box in row:
                    box.y = _TOP_MARGIN + _ROW_HEIGHT * (row_index + (row_count - len(rows)) / 2)
        return _TOP_MARGIN + _ROW_HEIGHT * row_count

    def iter_edges(self) -> Iterator[tuple[DiagramBox, DiagramBox, str]]:
        """Yield (parent, child, SVG path) for each edge, except those implied by a longer path."""
        right = min((box.x for box in self.boxes if box.column >= _FIRST_RIGHT_COLUMN), default=0)
        for box in self.boxes:
            for parent in box.parents:
                if any(parent in other.ancestors for other in box.parents):
                    continue
                crosses = parent.column < _FIRST_RIGHT_COLUMN <= box.column
                end, gap = (right, _MIDDLE_GAP) if crosses else (box.x, _COLUMN_GAP)
                y0, y1, middle = parent.y + BOX_HEIGHT / 2, box.y + BOX_HEIGHT / 2, end - gap / 2
                bend = f"C{middle:g} {y0:g} {middle:g} {y1:g} {end:g} {y1:g}"
                yield parent, box, f"M{parent.x + BOX_WIDTH:g} {y0:g}H{end - gap:g}{bend}H{box.x:g}"


def _build_boxes(graph: LineageGraph) -> list[DiagramBox]:
    boxes: dict[str, DiagramBox] = {}
    box_by_node_id: dict[str, DiagramBox] = {}
    for node in graph.nodes.values():
        # The run of a baseline without parameters is empty, so it gets no box.
        if node.kind == "source" or (node.kind == "run" and _is_parameter_free_run(graph, node)):
            continue
        title = node.label.partition(", ")[0]  # A run's label continues with its fold and seed.
        id_by_kind = {"run": f"runs-of-{title}", "evaluation": format_scores_id(title)}
        box_id = id_by_kind.get(node.kind, node.id)
        parents = [
            box_by_node_id[parent.id]
            for parent in graph.get_parents(node)
            if parent.id in box_by_node_id
        ]
        simulated = node.facts.get("simulated") or any(parent.simulated for parent in parents)
        if _COLUMN_BY_KIND.get(node.kind) == 1 and (
            files := graph.select_ancestors(node).list_nodes("source")
        ):
            sources = DiagramBox(
                f"sources-of-{node.id}", "source", title, files, simulated=simulated
            )
            boxes[sources.id] = sources
            parents.append(sources)
        box = box_by_node_id[node.id] = boxes.setdefault(
            box_id, DiagramBox(box_id, node.kind, title)
        )
        box.nodes.append(node)
        box.parents = list(dict.fromkeys([*box.parents, *parents]))
        box.simulated |= simulated
    sorted_boxes = sorted(boxes.values(), key=lambda box: box.column)
    for box in sorted_boxes:
        ancestors = dict.fromkeys(
            ancestor for parent in box.parents for ancestor in (parent, *parent.ancestors)
        )
        box.ancestors = sorted(ancestors, key=lambda ancestor: -ancestor.column)
    return sorted_boxes


def _is_parameter_free_run(graph: LineageGraph, run: LineageNode) -> bool:
    return not graph.get_parents(run) and bool(graph.get_children(run))
