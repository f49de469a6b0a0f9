"""The report stage, which writes a self-contained HTML page and the metadata exports."""

import base64
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from avgaze.artifacts.stage_context import enter_stage
from avgaze.config.declaration_loader import load_declaration
from avgaze.config.params import Params
from avgaze.core.errors import AvgazeError
from avgaze.core.workspace import Workspace, is_url
from avgaze.filesystem.atomic import write_group_atomically, write_json, write_text
from avgaze.lineage.builder import GraphBuilder
from avgaze.lineage.graph import LineageGraph
from avgaze.lineage.manifest_index import ManifestIndex, ManifestRef
from avgaze.lineage.settings_diff import (
    describe_declaration_changes,
    describe_settings_changes,
    select_configured_results,
)
from avgaze.reports.exports.citations import collect_citations, render_bibtex
from avgaze.reports.exports.croissant import build_croissant
from avgaze.reports.exports.openlineage import render_openlineage
from avgaze.reports.page.cards import DatasetCard, build_dataset_card
from avgaze.reports.page.curves import iter_training_views
from avgaze.reports.page.diagram import BOX_HEIGHT, BOX_WIDTH, LineageDiagram, format_scores_id
from avgaze.reports.page.frames import iter_frame_views
from avgaze.reports.page.scores import (
    MIN_VERDICT_VIDEO_COUNT,
    is_significant,
    iter_audio_ablation_views,
    iter_table_views,
    list_displayed_metrics,
)
from avgaze.reports.tables.results import ExperimentResults
from avgaze.reports.tables.score_table import AUDIO_CONDITION_LABELS, METRIC_NAMES

_TEMPLATE_DIRECTORY = Path(__file__).parent / "page" / "templates"


def write_report(workspace: Workspace, params: Params) -> list[str]:
    """Write the report, and return a warning for each result that is missing or outdated."""
    with enter_stage(workspace, "report"):
        builder = GraphBuilder(workspace, show_real_names=False)
        graph = select_configured_results(builder.build_graph(), params)
        results, warnings = _load_experiment_results(workspace, params)
        cards = _build_cards(workspace, params, builder.records, graph, warnings)
        tables = list(iter_table_views(params, results))
        citations = collect_citations(
            graph, (source for table in tables for source in table.published_sources)
        )
        diagram = LineageDiagram(graph)
        warnings += _describe_outdated_results(workspace, params, builder.records, graph)
        warnings += _describe_replaced_inputs(diagram, results)
        warnings += [
            f"{node.stage} has no valid provenance record, so it has no OpenLineage events."
            for node in graph.nodes.values()
            if node.stage and node.state == "current" and not node.provenance
        ]
        bibtex = render_bibtex(citations)
        page = _render_page(
            params=params,
            results=results,
            warnings=warnings,
            tables=tables,
            metrics=list_displayed_metrics(params),
            audio_ablations=list(iter_audio_ablation_views(results)),
            trainings=list(iter_training_views(workspace, results, warnings)),
            frames=list(
                iter_frame_views(
                    workspace, results, [card.name for card in cards if card.shareable]
                )
            ),
            cards=cards,
            diagram=diagram,
            provenances=[node.provenance for node in graph.nodes.values() if node.provenance],
            citations=citations,
            bibtex=bibtex,
        )
        with write_group_atomically(workspace.get_report_path("index.html")) as temporary_directory:
            write_text(temporary_directory / "citations.bib", bibtex)
            write_text(temporary_directory / "openlineage.jsonl", render_openlineage(graph))
            (croissant_directory := temporary_directory / "croissant").mkdir()
            for card in cards:
                description = build_croissant(graph, card.shards, card.declaration)
                write_json(croissant_directory / f"{card.name}.json", description)
            write_text(temporary_directory / "index.html", page)
    return warnings


def _load_experiment_results(
    workspace: Workspace, params: Params
) -> tuple[dict[str, ExperimentResults], list[str]]:
    results, warnings = {}, []
    for name, experiment in params.experiments.items():
        try:
            results[name] = ExperimentResults(workspace, name, experiment)
        except AvgazeError as error:
            warnings.append(f"The experiment {name} has no current scores: {error.fix}.")
    return results, warnings


def _build_cards(
    workspace: Workspace,
    params: Params,
    records: ManifestIndex,
    graph: LineageGraph,
    warnings: list[str],
) -> list[DatasetCard]:
    shards_nodes = {
        node.label: node for node in graph.list_nodes("shards") if node.state == "current"
    }
    cards = []
    for name, settings in params.datasets.items():
        if name not in shards_nodes:
            warnings.append(f"The dataset {name} has no shards: run `avgaze ingest {name}`.")
            continue
        declaration = load_declaration(workspace, name, settings.variant)
        card = None
        if records[ManifestRef("shards", name)].is_intact:
            with suppress(AvgazeError, OSError):
                card = build_dataset_card(workspace, shards_nodes[name], declaration)
        if not card:
            warnings.append(f"The shards of {name} are corrupt: run `avgaze verify`.")
            continue
        cards.append(card)
        if not card.checks:
            warnings.append(
                f"The dataset {name} has not been checked: run `dvc repro quality-{name}`."
            )
    return cards


def _describe_outdated_results(
    workspace: Workspace, params: Params, records: ManifestIndex, graph: LineageGraph
) -> Iterator[str]:
    """Yield a warning for each outdated dataset, flow or table.

    `_load_experiment_results` warns about outdated runs and evaluations.
    """
    current_paths = {node.path for node in graph.nodes.values() if node.state == "current"}
    for ref, record in records.items():
        if ref.path not in current_paths or ref.kind in ("run", "evaluation"):
            continue
        reasons = [
            *describe_settings_changes(params, record),
            *describe_declaration_changes(workspace, params, record),
        ]
        if reasons:
            yield f"The result of {ref.stage} is outdated, because {reasons[0]}: run `dvc repro`."


def _describe_replaced_inputs(
    diagram: LineageDiagram, results: Mapping[str, ExperimentResults]
) -> Iterator[str]:
    for box in diagram.boxes:
        is_shown = box.kind == "evaluation" and box.title in results
        if is_shown and not all(ancestor.is_current for ancestor in box.ancestors):
            yield (
                f"The scores of {box.title} come from data that has been replaced or is not on "
                "this machine: run `dvc repro`."
            )


def _render_page(**views: Any) -> str:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "base64": _encode_base64,
        "format_value": _format_value,
        "scores_id": format_scores_id,
    }
    environment.tests |= {
        "url": lambda value: isinstance(value, str) and is_url(value),
        "significant": is_significant,
    }
    environment.globals |= {
        "METRIC_NAMES": METRIC_NAMES,
        "AUDIO_CONDITION_LABELS": AUDIO_CONDITION_LABELS,
        "BOX_WIDTH": BOX_WIDTH,
        "BOX_HEIGHT": BOX_HEIGHT,
        "MIN_VERDICT_VIDEO_COUNT": MIN_VERDICT_VIDEO_COUNT,
    }
    style, script = (
        (_TEMPLATE_DIRECTORY / name).read_text(encoding="utf-8") for name in ("page.css", "page.js")
    )
    return environment.get_template("page.html").render(
        **views,
        style=Markup(style),
        script=Markup(script),
        script_digest=_encode_base64(hashlib.sha256(script.encode()).digest()),
    )


def _encode_base64(content: bytes | str) -> str:
    return base64.b64encode(content.encode() if isinstance(content, str) else content).decode()


def _format_value(value: object, *, is_nested: bool = False) -> str:
    """Return the JSON `value` as one line of text."""
    if isinstance(value, dict):
        pairs = (
            f"{key}: {_format_value(item, is_nested=True)}"
            for key, item in value.items()
            if item is not None
        )
        text = "; ".join(pairs) or "none"
        return f"({text})" if is_nested else text
    if isinstance(value, list | tuple):
        return ", ".join(_format_value(item, is_nested=True) for item in value) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
