"""The result of `avgaze verify`, as text and as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Literal

from avgaze.core.errors import format_list
from avgaze.lineage.rendering import escape_unprintable

ProblemCode = Literal[
    "changed", "missing", "stray", "edited", "unlocked", "stale", "leak", "misaligned"
]
NoteCode = Literal[
    "not here", "not run", "not locked", "not checked", "outdated", "tools", "overlap", "misaligned"
]


@dataclass(frozen=True)
class VerificationFinding:
    """A problem or a note. The fields are keys of the JSON output."""

    code: ProblemCode | NoteCode
    path: str  # Relative to the workspace. For some notes, a stage or a tool.
    message: str
    fix: str = ""
    affects: tuple[str, ...] = ()  # The manifests of all results made from `path`.


@dataclass
class VerificationResult:
    """The problems (`faults`) and notes of one verification. The fields are JSON keys."""

    faults: list[VerificationFinding] = field(default_factory=list)
    notes: list[VerificationFinding] = field(default_factory=list)
    n_files: int = 0
    n_bytes: int = 0
    # By a finding's path. They may contain participants' names, so the JSON omits them.
    real_paths: dict[str, str] = field(default_factory=dict)

    def add_problem(self, code: ProblemCode, path: str, message: str, fix: str) -> None:
        """Record a problem, which makes `avgaze verify` fail."""
        self.faults.append(VerificationFinding(code, path, message, fix))

    def add_note(self, code: NoteCode, path: str, message: str) -> None:
        """Record a note, which is no failure, unless an equal one exists."""
        if (finding := VerificationFinding(code, path, message)) not in self.notes:
            self.notes.append(finding)

    def has_problem_at(self, path: str) -> bool:
        """Return whether `path`, a directory above it or a file below it has a problem.

        Leaks are ignored, because they do not concern a file's content.
        """
        return any(
            f"{problem.path}/".startswith(f"{path}/") or path.startswith(f"{problem.path}/")
            for problem in self.faults
            if problem.code != "leak"
        )

    def to_json(self) -> str:
        """Return the result as a JSON document without participants' names."""
        public = {key: value for key, value in asdict(self).items() if key != "real_paths"}
        return json.dumps({"ok": not self.faults, **public}, indent=2)

    def to_text(self) -> str:
        """Return the notes, the problems and a summary line."""
        count = "1 problem" if len(self.faults) == 1 else f"{len(self.faults) or 'no'} problems"
        summary = f"Hashed {self.n_files:,} files, {self.n_bytes / 1e6:,.1f} MB: {count}."
        return "\n".join(
            map(
                escape_unprintable, [*self._iter_note_lines(), *self._iter_problem_lines(), summary]
            )
        )

    def _iter_note_lines(self) -> Iterator[str]:
        for first, group in _group_findings(self.notes):
            yield f"note: {format_list((note.path for note in group), 6)}: {first.message}"

    def _iter_problem_lines(self) -> Iterator[str]:
        for first, group in _group_findings(self.faults):
            for problem in group:
                yield f"{problem.code.upper()} {self.real_paths.get(problem.path, problem.path)}"
            yield f"  found:   {first.message}"
            group_paths = {problem.path for problem in group}
            affected = dict.fromkeys(
                path for problem in group for path in problem.affects if path not in group_paths
            )
            yield from (
                f"  {'' if index else 'affects:':9}{path}" for index, path in enumerate(affected)
            )
            yield f"  to fix:  {first.fix}"


def _group_findings(
    findings: list[VerificationFinding],
) -> Iterator[tuple[VerificationFinding, list[VerificationFinding]]]:
    groups: dict[tuple[str, ...], list[VerificationFinding]] = {}
    for finding in findings:
        groups.setdefault((finding.code, finding.message, finding.fix), []).append(finding)
    return ((group[0], group) for group in groups.values())
