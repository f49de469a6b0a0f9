"""The works to cite for a result, and their BibTeX entries."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from avgaze.config.declaration import Declaration
from avgaze.config.yaml_files import read_yaml
from avgaze.core.workspace import Workspace
from avgaze.filesystem.hashing import hash_json
from avgaze.lineage.graph import LineageGraph
from avgaze.lineage.output_files import read_csv_columns
from avgaze.reports.tables.typesetting import escape_latex

_REFERENCES_FILE = Path(__file__).with_name("references.yaml")
_NO_CITATION = Declaration.model_fields["citation"].default
_ENTRY_TYPES = {"journal": "article", "booktitle": "inproceedings"}


@dataclass
class Citation:
    """A BibTeX entry, with the `reasons` for citing it."""

    key: str
    fields: dict[str, str]
    reasons: list[str] = field(default_factory=list)

    def to_bibtex(self) -> str:
        """Return the entry, preceded by a comment that lists the reasons."""
        entry_type = next(
            (_ENTRY_TYPES[name] for name in _ENTRY_TYPES if name in self.fields), "misc"
        )
        values = {name: _escape_bibtex(value) for name, value in self.fields.items()}
        # Double braces preserve the title's capitalization.
        values |= {"title": f"{{{values['title']}}}"} if "title" in values else {}
        lines = "".join(f"  {name} = {{{value}}},\n" for name, value in values.items())
        reasons = re.sub(r"[@\s]+", " ", "; ".join(self.reasons))  # @ starts an entry anywhere.
        return f"% For: {reasons}\n@{entry_type}{{{self.key},\n{lines}}}\n"


def _escape_bibtex(text: str) -> str:
    """Escape `text` for BibTeX, which counts a brace even after a backslash."""
    return (
        escape_latex(text).replace(r"\{", r"\textbraceleft{}").replace(r"\}", r"\textbraceright{}")
    )


def render_bibtex(citations: Iterable[Citation]) -> str:
    """Return the contents of a `.bib` file with `citations`."""
    return "\n".join(citation.to_bibtex() for citation in citations)


def collect_citations(graph: LineageGraph, published_sources: Iterable[str] = ()) -> list[Citation]:
    """Return the citations for the datasets and methods in `graph` and for `published_sources`."""
    citations: dict[str, Citation] = {}

    def add_citations(keys: Iterable[str], reason: str, text: str = "") -> None:
        """Cite the works with `keys`. A `text` that matches no known work is cited verbatim."""
        works = {key: _get_bibtex_fields(key) for key in keys}
        if text:
            key = f"{re.sub('[^a-z0-9]', '', text.lower())[:12]}-{hash_json(text)[:6]}"
            works[key] = {"key": key, "note": text}
        for key, fields in works.items():
            reasons = citations.setdefault(key, Citation(key, fields)).reasons
            if reason not in reasons:
                reasons.append(reason)

    for node in graph.list_nodes("shards"):
        text = unmatched_text = " ".join(node.facts.get("citation", _NO_CITATION).split())
        keys = [key for key, work in _load_references().items() if work.get("quoted", "\n") in text]
        for key in keys:
            unmatched_text = unmatched_text.replace(_load_references()[key]["quoted"], "")
        is_covered = text == _NO_CITATION or not unmatched_text.strip()
        add_citations(keys, f"dataset {node.label}", "" if is_covered else text)
    for reason in _iter_methods(graph):
        add_citations(
            (key for key, work in _load_references().items() if reason in work.get("for", ())),
            reason,
        )
    for source in published_sources:
        keys = [
            key
            for key, work in _load_references().items()
            if f"published scores {source}".startswith(tuple(work.get("for", ())))
        ]
        add_citations(keys, "published scores", "" if keys else source)
    return list(citations.values())


def list_first_authors(citation: str) -> list[str]:
    """Return the authors of the first work in `citation` that references.yaml lists."""
    text = " ".join(citation.split())
    works = [work for work in _load_references().values() if work.get("quoted", "\n") in text]
    first_work = min(works, key=lambda work: text.index(work["quoted"]), default=None)
    return first_work["author"].split(" and ") if first_work else []


def iter_published_sources(workspace: Workspace, graph: LineageGraph) -> Iterator[str]:
    """Yield the source of each published row in the tables of `graph`."""
    for table in graph.list_nodes("table"):
        for name in (name for name in table.files if name.endswith(".csv")):
            rows = read_csv_columns(workspace.root / name, ["source"])
            yield from (row["source"] for row in rows if row["source"])


def _iter_methods(graph: LineageGraph) -> Iterator[str]:
    """Yield the methods used in `graph`, spelled as under `for` in references.yaml."""
    for node in graph.nodes.values():
        attributes = node.facts
        if "model" in attributes:
            yield f"model {attributes['model']['name']}"
        if "protocol" in attributes:
            yield f"protocol {attributes['protocol']}"
        if node.kind == "flow" and "settings" in attributes:
            yield f"optical flow {attributes['settings']['method']}"
        if node.kind == "weights":
            yield f"weights {attributes.get('name', '').split('-')[0].lower()}"


@cache
def _load_references() -> dict[str, dict[str, Any]]:
    references: dict[str, dict[str, Any]] = read_yaml(_REFERENCES_FILE)
    return references


def _get_bibtex_fields(key: str) -> dict[str, str]:
    return {
        name: text
        for name, text in _load_references()[key].items()
        if name not in ("for", "quoted")
    }
