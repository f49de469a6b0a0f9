"""A dataset's documentation page in Markdown, generated from its declaration.

`python -m avgaze.reports.catalog.dataset_pages docs/datasets` writes all built-in pages.
"""

import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from avgaze.config.declaration import Declaration, PublishedFolds
from avgaze.config.declaration_loader import (
    BUILT_IN_DIRECTORY,
    find_declaration_files,
    load_declaration,
)
from avgaze.core.workspace import Workspace
from avgaze.filesystem.atomic import write_text
from avgaze.preprocessing.splits.assignment import expand_declared_folds, find_fold_anomalies

_NOTICE = "<!-- Written by `make docs` from the declarations in avgaze/config/datasets/. -->"


def summarize_folds(published: PublishedFolds) -> str:
    """Return the train and test sizes of the `published` folds, with any anomalies."""
    folds = expand_declared_folds(published)
    sizes = ", ".join(f"{len(fold['train'])}/{len(fold['test'])}" for fold in folds.values())
    return "; ".join([f"{sizes} (train/test)", *find_fold_anomalies(folds)])


def render_dataset_page(workspace: Workspace, name: str) -> str:
    """Return the Markdown page of the dataset `name`."""
    declaration = load_declaration(workspace, name)
    attributes = {
        "Size": declaration.size,
        "Audio": declaration.sound_note,
        "Source": declaration.upstream and f"`{declaration.source}`, from {declaration.upstream}",
        "Terms": declaration.terms,
        "Cite": declaration.citation,
    }
    variants = [load_declaration(workspace, name, variant) for variant in declaration.variants]
    sections = {
        "How the reader was tested": [_wrap_text(declaration.evidence)]
        if declaration.evidence
        else [],
        "Files": list(_render_files_section(variants or [declaration])),
        "Variants": list(_render_variants_section(name, variants)),
        "Folds": list(_render_folds_section(declaration.folds)),
        "Quirks": [_render_bullets(declaration.quirks)] if declaration.quirks else [],
    }
    blocks = [f"# `{name}`", declaration.title and _wrap_text(f"{declaration.title}.")]
    blocks.append(
        _render_bullets(f"**{label}:** {value}" for label, value in attributes.items() if value)
    )
    for heading, content in sections.items():
        blocks += [f"## {heading}", *content] if content else []
    return "\n\n".join(filter(None, blocks)) + "\n"


def render_builtin_pages() -> dict[str, str]:
    """Return the pages of the built-in datasets and their index, by file name."""
    workspace = Workspace(BUILT_IN_DIRECTORY)  # A workspace without custom declarations.
    pages, rows = {}, []
    for name in sorted(find_declaration_files(workspace)):
        declaration = load_declaration(workspace, name)
        pages[f"{name}.md"] = render_dataset_page(workspace, name)
        manual_downloads = [
            f"`{download.file}`" for download in declaration.downloads if not download.urls
        ]
        row = [
            declaration.title,
            declaration.size,
            declaration.sound_note,
            ", ".join(manual_downloads),
        ]
        rows.append([f"[`{name}`]({name}.md)", *row])
    table = _render_table(["Dataset", "Description", "Size", "Audio", "Manual downloads"], rows)
    pages["README.md"] = f"# Built-in datasets\n\n{table}\n"
    return {file: f"{_NOTICE}\n\n{page}" for file, page in pages.items()}


def _render_files_section(variants: list[Declaration]) -> Iterator[str]:
    rows = []
    for download in dict.fromkeys(d for variant in variants for d in variant.downloads):
        variant_names = [variant.variant for variant in variants if download in variant.downloads]
        variant_suffix = (
            f" (variant `{variant_names[0]}`)" if len(variant_names) < len(variants) else ""
        )
        locations = [
            *download.urls,
            *([f"manual download, {download.by_hand}"] if download.by_hand else []),
        ]
        rows.append([f"`{download.file}`{variant_suffix}", "; or ".join(locations)])
    if rows:
        yield _render_table([f"In `data/raw/{variants[0].source}/`", "From"], rows)
        yield "avgaze reads these files, from archives or unpacked, under any top-level directory:"
        patterns = (pattern for variant in variants for pattern in variant.patterns.values())
        yield _render_bullets(f"`{pattern}`" for pattern in dict.fromkeys(patterns))


def _render_variants_section(name: str, variants: list[Declaration]) -> Iterator[str]:
    if variants:
        names = ", ".join(f"`{variant.variant}`" for variant in variants)
        yield _wrap_text(
            f"{names}. Set `datasets.{name}.variant` in `params.yaml` to choose one. The default "
            "is the first variant whose files exist."
        )


def _render_folds_section(published: PublishedFolds | None) -> Iterator[str]:
    if not published:
        yield "No folds are published, so avgaze assigns them at random with a fixed seed."
        return
    yield _wrap_text(f"As published: {summarize_folds(published)}.")
    tests = {fold: members["test"] for fold, members in expand_declared_folds(published).items()}
    is_same_test_set = all(videos == tests[1] for videos in tests.values())
    labels = {"Test": tests[1]} if is_same_test_set else {f"Test {k}": v for k, v in tests.items()}
    yield _render_bullets(
        f"**{label}:** "
        + ", ".join(f"`{video}`" for video in sorted(videos, key=_get_natural_sort_key))
        for label, videos in labels.items()
    )


def _get_natural_sort_key(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name.casefold())


def _wrap_text(text: str, first_indent: str = "", subsequent_indent: str = "") -> str:
    wrapper = textwrap.TextWrapper(
        100, first_indent, subsequent_indent, break_long_words=False, break_on_hyphens=False
    )
    return wrapper.fill(text)


def _render_bullets(items: Iterable[str]) -> str:
    return "\n".join(_wrap_text(item, "- ", "  ") for item in items)


def _render_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    for file, page in render_builtin_pages().items():
        write_text(Path(sys.argv[1], file), page)
