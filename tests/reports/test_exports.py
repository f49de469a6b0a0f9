"""The OpenLineage, Croissant and BibTeX exports."""

import json
import sys

import attrs
import pyarrow.parquet as pq
import pytest
from openlineage.client import event_v2, facet_v2
from openlineage.client.serde import Serde
from pybtex.database import parse_string

from avgaze.config.declaration_loader import (
    BUILT_IN_DIRECTORY,
    find_declaration_files,
    load_declaration,
)
from avgaze.core.run_id import RunId
from avgaze.core.workspace import Workspace
from avgaze.filesystem.hashing import hash_file
from avgaze.lineage.builder import load_graph
from avgaze.lineage.graph import LineageGraph, LineageNode
from avgaze.reports.exports.citations import collect_citations
from avgaze.reports.exports.croissant import build_croissant
from tests.support.workspaces import (
    USER_DECLARATION,
    create_workspace,
    invoke_command,
    run_command,
)


def to_official_object(kind, values):
    """Validate `values` with the classes that OpenLineage generates from its schemas."""
    parts = {"run": event_v2.Run, "job": event_v2.Job}
    lists = {"inputs": event_v2.InputDataset, "outputs": event_v2.OutputDataset}
    fields = {key: to_official_object(parts[key], values[key]) for key in parts.keys() & values}
    fields |= {
        key: [to_official_object(lists[key], v) for v in values[key]]
        for key in lists.keys() & values
    }
    accepted = {field.name: field.alias for field in attrs.fields(kind) if field.init}
    return kind(**{accepted[k]: v for k, v in (values | fields).items() if k in accepted})


@pytest.mark.slow
def test_openlineage_events_pass_the_official_classes_and_form_a_chain(reported_workspace):
    lines = reported_workspace.get_report_path("openlineage.jsonl").read_text().splitlines()
    events = list(map(json.loads, lines))
    standard = {
        "version": facet_v2.dataset_version_dataset.DatasetVersionDatasetFacet,
        "dataSource": facet_v2.datasource_dataset.DatasourceDatasetFacet,
        "tags": facet_v2.tags_dataset.TagsDatasetFacet,
    }
    for event in events:
        official = to_official_object(event_v2.RunEvent, event)
        assert event_v2.RunState(event["eventType"])
        assert Serde.to_dict(official).keys() >= event.keys()
        assert official.schemaURL == event["schemaURL"]
        for dataset in event.get("inputs", []) + event.get("outputs", []):
            for name in standard.keys() & dataset["facets"]:
                facet = dataset["facets"][name]
                assert Serde.to_dict(to_official_object(standard[name], facet)) == facet
    assert [event["eventType"] for event in events] == ["START", "COMPLETE"] * (len(events) // 2)
    assert len({event["run"]["runId"] for event in events}) == len(events) // 2
    completed_events = {event["job"]["name"]: event for event in events[1::2]}
    (trained_run,) = completed_events["train-heard-fold-1"]["outputs"]
    assert trained_run in completed_events["evaluate-elsewhere-fold-1"]["inputs"]
    assert (
        completed_events["evaluate-heard-fold-1"]["outputs"][0]
        in completed_events["table-main"]["inputs"]
    )
    digest = hash_file(reported_workspace.get_run_directory(RunId("heard", 1)) / "manifest.json")
    assert trained_run["facets"]["version"]["datasetVersion"] == f"sha256:{digest}"
    assert trained_run["facets"]["tags"]["tags"] == [{"key": "simulated", "value": "true"}]


@pytest.mark.slow
def test_mlcroissant_validates_each_description_and_loads_its_records(reported_workspace, tmp_path):
    script = """\
import json, sys, mlcroissant
found = {}
for name in sys.argv[1:]:
    dataset = mlcroissant.Dataset(f"reports/croissant/{name}.json")
    assert not dataset.metadata.ctx.issues.errors
    found[name] = {r: len(list(dataset.records(r))) for r in ("videos", "fixations", "splits")}
print(json.dumps([found, len(list(dataset.records("frames")))]))
"""
    names = ["tiny", "avad", "ucf_sports", "lab"]
    output = run_command(
        reported_workspace.root, sys.executable, "-c", script, *names, CROISSANT_CACHE=str(tmp_path)
    )
    row_counts, frame_count = json.loads(output.splitlines()[-1])
    assert frame_count == 6 + 40
    for name in names:
        assert row_counts[name] == {
            table: pq.read_metadata(
                reported_workspace.get_shard_directory(name) / f"{table}.parquet"
            ).num_rows
            for table in ("videos", "fixations", "splits")
        }
    assert (
        "Simulated"
        in json.loads(reported_workspace.get_report_path("croissant/tiny.json").read_text())[
            "description"
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "declared", "expected"),
    [
        (
            "avad",
            None,
            [("Person", f"{name}.") for name in ("Min, X", "Zhai, G", "Gu, K", "Yang, X")],
        ),
        ("tiny", None, [("Organization", "avgaze")]),
        (
            "lab",
            "citation: Tsiami, Koutras, Maragos. STAViS. CVPR 2020.",
            [("Organization", "not stated")],
        ),
        ("lab", "creator: Ada Quill", [("Person", "Ada Quill")]),
        (
            "lab",
            "creator: [Bo, organization: Eye Lab]",
            [("Person", "Bo"), ("Organization", "Eye Lab")],
        ),
    ],
)
def test_croissant_names_only_known_creators(
    reported_workspace, tmp_path, dataset, declared, expected
):
    workspace = (
        create_workspace(tmp_path, "", lab=f"{USER_DECLARATION}{declared}\n")
        if declared
        else reported_workspace
    )
    graph, declaration = load_graph(reported_workspace), load_declaration(workspace, dataset)
    description = build_croissant(graph, graph.find_node(f"data/shards/{dataset}"), declaration)
    assert description["creator"] == [
        {"@type": f"sc:{kind}", "name": name} for kind, name in expected
    ]


@pytest.mark.slow
def test_cite_lists_required_works_and_escapes_user_text(reported_workspace):
    def get_cited_entries(path):
        return parse_string(invoke_command(reported_workspace, f"cite {path}"), "bibtex").entries

    everything = parse_string(
        reported_workspace.get_report_path("citations.bib").read_text(), "bibtex"
    ).entries
    assert set(get_cited_entries("runs/heard/fold-1/model.safetensors")) == {"ning2022audiovisual"}
    for source in (
        "data/raw/ucf_sports",
        next(reported_workspace.get_raw_directory("ucf_sports").rglob("*.txt")),
    ):
        assert set(get_cited_entries(source)) == {"mathe2012dynamic", "mathe2015actions"}
    benchmark = get_cited_entries("reports/tables/benchmark.tex")
    assert {"min2016fixation", "tsiami2020stavis", "bylinskii2018metrics"} < set(benchmark)
    assert "ning2022audiovisual" in benchmark  # For its published rows.
    assert "hou2007saliency" in set(everything) - set(benchmark)
    assert {"mathe2012dynamic", "mathe2015actions"} < set(everything)
    (custom_entry,) = (entry for key, entry in everything.items() if key.startswith("ourlab"))
    assert custom_entry.fields["note"] == (
        r"Our lab \textbraceright{}, 100\% \textbackslash{}input\textbraceleft{}secret"
        r"\textbraceright{} @book\textbraceleft{}x, \$5 \& more\_"
    )


@pytest.mark.parametrize(
    "name", sorted(find_declaration_files(Workspace(BUILT_IN_DIRECTORY)).keys() - {"demo"})
)
def test_collect_citations_has_full_entries_for_builtin_datasets(name):
    attributes = {"citation": load_declaration(Workspace(BUILT_IN_DIRECTORY), name).citation}
    citations = collect_citations(
        LineageGraph(
            {"n": LineageNode(id="n", kind="shards", label=name, digest=None, facts=attributes)}, []
        )
    )
    assert citations
    assert all({"author", "title", "year"} <= citation.fields.keys() for citation in citations)
