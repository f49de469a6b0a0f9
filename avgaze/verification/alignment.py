"""The check for results that use a dataset with an unaccepted alignment finding."""

from avgaze.artifacts.manifest import list_alignment_findings
from avgaze.lineage.graph import LineageGraph
from avgaze.lineage.manifest_index import ManifestIndex
from avgaze.verification.result import VerificationResult


def check_alignment(
    records: ManifestIndex, graph: LineageGraph, result: VerificationResult
) -> None:
    """Report each unaccepted finding: as a problem if a run or evaluation used the shards."""
    for ref, record in records.items():
        manifest = record.manifest
        if not (manifest and manifest["kind"] == "shards" and record.is_intact):
            continue
        findings = [item for item in list_alignment_findings(manifest) if not item["accepted"]]
        if not (findings and (shards := graph.find_node(ref.path))):
            continue
        descendants = graph.select_descendants(shards).nodes.values()
        is_used = any(node.kind in ("run", "evaluation") for node in descendants)
        for finding in findings:
            code = finding["code"]
            message = f"the alignment audit found {code}: {finding['message']}"
            if is_used:
                fix = f"{finding['fix']}; or declare `accept_findings: [{code}]`"
                result.add_problem("misaligned", ref.path, message, f"{fix}. Then run `dvc repro`")
            else:
                result.add_note("misaligned", ref.path, message)
