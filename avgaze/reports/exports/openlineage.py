"""The lineage as OpenLineage run events: a start and a completion for each stage that has run."""

import json
import uuid
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from avgaze.lineage.graph import LineageGraph, LineageNode

_NAMESPACE = "avgaze"
_SPEC = "https://openlineage.io/spec"
_CORE_SCHEMA = f"{_SPEC}/2-0-2/OpenLineage.json#/$defs"
_STANDARD_FACETS = {
    "version": ("1-0-1", "DatasetVersionDatasetFacet"),
    "dataSource": ("1-0-1", "DatasourceDatasetFacet"),
    "tags": ("1-0-0", "TagsDatasetFacet"),
}

OpenLineageObject = dict[str, Any]


def render_openlineage(graph: LineageGraph) -> str:
    """Return one JSON event on each line, the format of OpenLineage's file transport."""
    events = (event for node in graph.nodes.values() for event in _iter_events(graph, node))
    return "".join(json.dumps(event, ensure_ascii=False) + "\n" for event in events)


def _iter_events(graph: LineageGraph, node: LineageNode) -> Iterator[OpenLineageObject]:
    if node.kind == "source" or not (node.stage and (provenance := node.provenance)):
        return
    producer = f"pkg:generic/avgaze@{provenance['avgaze']}"

    def make_facet(name: str, schema: str, fields: OpenLineageObject) -> OpenLineageObject:
        if name in _STANDARD_FACETS:
            version, kind = _STANDARD_FACETS[name]
            url = f"{_SPEC}/facets/{version}/{kind}.json#/$defs/{kind}"
        else:
            url = f"{_CORE_SCHEMA}/{schema}"
        return {"_producer": producer, "_schemaURL": url, **fields}

    def describe_dataset(item: LineageNode) -> OpenLineageObject:
        simulated = {"key": "simulated", "value": "true"}
        facets: dict[str, Any] = {
            "version": item.digest and {"datasetVersion": f"sha256:{item.digest}"},
            "dataSource": item.facts.get("url") and {"uri": item.facts["url"]},
            "tags": item.facts.get("simulated") and {"tags": [simulated]},
            "avgaze_facts": {"kind": item.kind, "facts": item.facts},
        }
        return {
            "namespace": _NAMESPACE,
            "name": item.path or item.label,
            "facets": {
                name: make_facet(name, "DatasetFacet", fields)
                for name, fields in facets.items()
                if fields
            },
        }

    code = {key: provenance.get(key) for key in ("code", "workspace", "python")}
    identity = f"{_NAMESPACE}/{node.stage}/{node.digest}/{provenance['started_at']}"
    common_fields = {
        "producer": producer,
        "schemaURL": f"{_CORE_SCHEMA}/RunEvent",
        "run": {
            "runId": str(uuid.uuid5(uuid.NAMESPACE_URL, identity)),
            "facets": {"avgaze_revisions": make_facet("avgaze_revisions", "RunFacet", code)},
        },
        "job": {"namespace": _NAMESPACE, "name": node.stage},
    }
    started_at = datetime.fromisoformat(provenance["started_at"])
    yield {"eventType": "START", "eventTime": started_at.isoformat(), **common_fields}
    yield {
        "eventType": "COMPLETE",
        "eventTime": (started_at + timedelta(seconds=provenance["duration_s"])).isoformat(),
        **common_fields,
        "inputs": list(map(describe_dataset, graph.get_parents(node))),
        "outputs": [describe_dataset(node)],
    }
