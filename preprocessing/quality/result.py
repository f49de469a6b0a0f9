"""The result of checking a dataset, and its JSON and text formats."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass
from shlex import quote
from typing import Any

from avgaze.preprocessing.quality.alignment.findings import Finding
from avgaze.preprocessing.quality.checks import CheckResult, MetricsByName
from avgaze.preprocessing.quality.statistics import QualityMetrics

_OUTCOME_LABELS = {"not_checked": "could not be checked", "failed": "FAILED"}
_HEADINGS = {
    "frames": "frames",
    "observers": "observers",
    "missing_share": "missing",
    "off_picture_share": "off frame",
    "empty_frame_share": "empty frames",
    "frame_share": "frames with gaze",
    "agreement_nss": "agreement",
    "sound": "audio",
    "remarks": "",
}


@dataclass(frozen=True, kw_only=True)
class DatasetCheck:
    """The checks, alignment findings and statistics of one dataset."""

    dataset: str
    simulated: bool
    shards_sha256: str  # Of the shards' manifest.
    checks: tuple[CheckResult, ...]
    findings: tuple[Finding, ...]  # Misalignments detected with confidence.
    suspicions: tuple[Finding, ...]
    videos: dict[str, QualityMetrics]
    observers: dict[str, QualityMetrics]  # The only field with observers' identifiers.

    def list_unaccepted_findings(self, accept_findings: Collection[str]) -> list[Finding]:
        """Return the findings whose code is not in `accept_findings`."""
        return [finding for finding in self.findings if finding.code not in accept_findings]

    def as_json(self) -> dict[str, Any]:
        """Return all fields as JSON-compatible dictionaries and lists."""

        def convert_tuples_to_lists(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {
                key: list(value) if isinstance(value, tuple) else value for key, value in fields
            }

        return asdict(self, dict_factory=convert_tuples_to_lists)

    def format_text(self, *, tables: bool = True) -> str:
        """Return a text report. The optional `tables` contain observer identifiers."""
        blocks = []
        if tables:
            blocks = [
                _format_table("video", self.videos),
                _format_table("observer", self.observers),
            ]
        title = f"{self.dataset} (simulated)" if self.simulated else self.dataset
        outcomes = [
            [check.code, _OUTCOME_LABELS.get(check.outcome, check.outcome), check.message]
            for check in self.checks
        ]
        blocks.append([title, *(f"  {line}" for line in _align_columns(outcomes))])
        blocks += [self._format_finding(finding, "finding") for finding in self.findings]
        blocks += [self._format_finding(finding, "suspicion") for finding in self.suspicions]
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def _format_finding(self, finding: Finding, kind: str) -> list[str]:
        label = f"accepted {kind}" if finding.accepted else kind
        lines = [
            f"{label} {finding.code}: {finding.message}",
            f"  to view: avgaze preview {self.dataset} {quote(finding.videos[0])}",
            f"  to fix:  {finding.fix}",
        ]
        if kind == "finding" and not finding.accepted:
            lines.append(f"  if the gaze is correct: set `accept_findings: [{finding.code}]`")
        return lines


def _format_table(subject: str, rows: MetricsByName) -> list[str]:
    if not rows:
        return []
    columns = [column for column in _HEADINGS if column in next(iter(rows.values()))]
    cells = [
        [name, *(_format_cell(row, column) for column in columns)] for name, row in rows.items()
    ]
    return list(_align_columns([[subject, *map(_HEADINGS.__getitem__, columns)], *cells]))


def _format_cell(row: Mapping[str, Any], column: str) -> str:
    value = row[column]
    if isinstance(value, float):
        return f"{value:.1%}" if column.endswith("_share") else f"{value:.1f}"
    return ", ".join(value) if isinstance(value, list) else "-" if value is None else str(value)


def _align_columns(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
