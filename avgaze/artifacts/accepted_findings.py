"""Accepted alignment findings, which are shown with every score that depends on their dataset."""

from collections.abc import Iterable, Mapping
from typing import Literal

from avgaze.artifacts.manifest import list_alignment_findings
from avgaze.artifacts.schemas import AlignmentFindingRecord, AnyShardsManifest, FindingRecord


def make_finding_records(
    dataset: str,
    used_for: Literal["training", "scoring"],
    findings: Iterable[AlignmentFindingRecord],
) -> list[FindingRecord]:
    """Return the records that link the `findings` of `dataset` to a score."""
    return [
        FindingRecord(
            dataset=dataset,
            used_for=used_for,
            code=finding["code"],
            videos=finding["videos"],
            message=finding["message"],
        )
        for finding in findings
    ]


def list_training_findings(manifests: Mapping[str, AnyShardsManifest]) -> list[FindingRecord]:
    """Return the findings in `manifests`, the result of `read_training_manifests`."""
    return [
        record
        for dataset, manifest in manifests.items()
        for record in make_finding_records(dataset, "training", list_alignment_findings(manifest))
    ]


def format_findings(records: Iterable[FindingRecord]) -> list[str]:
    """Return one note for each distinct finding."""
    uses_by_finding: dict[tuple[str, str, str], set[str]] = {}
    for record in records:
        key = record["dataset"], record["code"], record["message"].rstrip(".")
        uses_by_finding.setdefault(key, set()).add(record["used_for"])
    return [
        f"{dataset}, used for {' and '.join(sorted(used_for, reverse=True))}, failed the alignment "
        f"audit, and its declaration accepts the finding {code}: {message}"
        for (dataset, code, message), used_for in uses_by_finding.items()
    ]
