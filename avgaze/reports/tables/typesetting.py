"""Rendering of text grids as Markdown and LaTeX, with all user-supplied text escaped."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_LATEX_ESCAPES = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
    **{"↑": r"$\uparrow$", "↓": r"$\downarrow$", "χ": r"$\chi$", "²": "$^2$", "†": r"\dag{}"},
    "‡": r"\ddag{}",
}


@dataclass(frozen=True)
class TextGrid:
    """A table that repeats `columns` under each of `heads`."""

    caption: str
    heads: Sequence[str]
    columns: Sequence[str]
    rows: Sequence[tuple[str, Sequence[str]]]
    max_column_count: int
    rule_before: int | None = None  # The index of the row that follows a horizontal rule.

    def iter_blocks(self) -> Iterator[tuple[Sequence[str], list[tuple[int, str, Sequence[str]]]]]:
        """Yield as many heads at a time as fit `max_column_count`, with their nonempty rows."""
        width = len(self.columns)
        step = max(1, self.max_column_count // width)
        for first in range(0, len(self.heads), step):
            span = slice(first * width, (first + step) * width)
            rows = [(index, label, cells[span]) for index, (label, cells) in enumerate(self.rows)]
            if nonempty_rows := [row for row in rows if any(row[2])]:
                yield self.heads[first : first + step], nonempty_rows


def render_markdown(title: str, grids: Sequence[TextGrid], notes: Sequence[str]) -> str:
    """Return `grids` as Markdown tables, with `notes` after the first."""

    def format_row(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(_escape_markdown, cells))} |"

    parts = [f"# {_escape_markdown(title)}"]
    for grid_index, grid in enumerate(grids):
        if grid_index > 0:
            parts.append(f"## {_escape_markdown(grid.caption)}")
        for heads, rows in grid.iter_blocks():
            first, *rest = grid.columns
            names = [name for head in heads for name in (f"{head}: {first}", *rest)]
            corner, names = (heads[0], [first, *rest]) if len(heads) == 1 else ("", names)
            lines = [format_row([corner, *names]), "|---|" + "--:|" * len(names)]
            parts.append(
                "\n".join(lines + [format_row([label, *cells]) for _, label, cells in rows])
            )
        if grid_index == 0:
            parts.append("\n".join(f"- {_escape_markdown(note)}" for note in notes))
    return "\n\n".join(parts) + "\n"


def render_latex(title: str, grids: Sequence[TextGrid], notes: Sequence[str]) -> str:
    """Return `grids` as LaTeX tables, with `notes` after the first."""

    def format_row(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for grid_index, grid in enumerate(grids):
        caption = escape_latex(f"{title}: {grid.caption}" if grid_index else title)
        # A float cannot break across pages, so each block is a separate float.
        for block_index, (heads, rows) in enumerate(grid.iter_blocks()):
            width = len(grid.columns)
            lines += [r"\begin{table*}", r"\centering\footnotesize\setlength{\tabcolsep}{3pt}"]
            if block_index > 0:
                lines.append(r"\addtocounter{table}{-1}")
            lines.append(rf"\caption{{{caption}{' (continued)' if block_index else ''}}}")
            lines.append(r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%")
            lines += [rf"\begin{{tabular}}{{l{'r' * width * len(heads)}}}", r"\toprule"]
            lines.append(
                format_row(
                    ["", *(rf"\multicolumn{{{width}}}{{c}}{{{escape_latex(h)}}}" for h in heads)]
                )
            )
            starts = range(2, 2 + width * len(heads), width)
            lines.append("".join(rf"\cmidrule(lr){{{n}-{n + width - 1}}}" for n in starts))
            lines.append(format_row(["", *map(escape_latex, list(grid.columns) * len(heads))]))
            for position, (row_index, label, cells) in enumerate(rows):
                is_first_published_row = (
                    grid.rule_before is not None
                    and rows[position - 1][0] < grid.rule_before <= row_index
                )
                if position == 0 or is_first_published_row:
                    lines.append(r"\midrule")
                lines.append(
                    format_row(
                        [escape_latex(label), *(escape_latex(c).replace("-", "$-$") for c in cells)]
                    )
                )
            lines += [r"\bottomrule", r"\end{tabular}}"]
            if not grid_index and not block_index:
                lines.append(rf"\par\smallskip\raggedright {' '.join(map(escape_latex, notes))}")
            lines += [r"\end{table*}", ""]
    return "\n".join(lines)


def _escape_markdown(text: str) -> str:
    """Escape `text`, except underscores inside words, which Markdown does not interpret."""
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def escape_latex(text: str) -> str:
    """Escape `text` for LaTeX, and collapse its whitespace."""
    return "".join(_LATEX_ESCAPES.get(character, character) for character in " ".join(text.split()))
