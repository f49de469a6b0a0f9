"""The output of `avgaze datasets`."""

import textwrap

from avgaze.artifacts.manifest import MANIFEST_NAME, read_manifest
from avgaze.artifacts.schemas import ShardsManifest
from avgaze.config.declaration import Declaration
from avgaze.config.declaration_loader import find_declaration_files, load_declaration
from avgaze.core.workspace import Workspace
from avgaze.reports.catalog.dataset_pages import summarize_folds


def describe_datasets(workspace: Workspace) -> str:
    """Return a text summary of each declared dataset and its state in `workspace`."""
    entries = []
    for name in sorted(find_declaration_files(workspace)):
        declaration = load_declaration(workspace, name)
        state, size = _get_state_and_size(workspace, name, declaration)
        title = f"{name}{' (simulated)' if declaration.simulation else ''}  {declaration.title}"
        attributes = {
            "state": state,
            "size": size,
            "source": declaration.upstream,
            "terms": declaration.terms,
            "cite": declaration.citation,
            "folds": declaration.folds and summarize_folds(declaration.folds),
            "tested": declaration.evidence,
            "quirks": declaration.quirks
            and f"{len(declaration.quirks)}; see `avgaze datasets {name}`",
        }
        lines = [
            _format_labeled_text(label, str(value)) for label, value in attributes.items() if value
        ]
        entries.append("\n".join([title.strip(), *lines]))
    return "\n\n".join(entries)


def _format_labeled_text(label: str, text: str) -> str:
    lines = textwrap.wrap(text, 90, break_long_words=False, break_on_hyphens=False)
    return f"  {label:<8}" + f"\n{'':10}".join(lines)


def _get_state_and_size(
    workspace: Workspace, name: str, declaration: Declaration
) -> tuple[str, str]:
    shard_directory = workspace.get_shard_directory(name)
    if not (shard_directory / MANIFEST_NAME).exists():
        video_count = (
            declaration.simulation.videos if declaration.simulation else declaration.n_videos
        )
        state = "fetched" if workspace.get_receipt_path(name).exists() else "not fetched"
        count_text = f"{video_count} videos" if video_count else "unknown until ingested"
        return state, declaration.size or count_text
    totals = read_manifest(
        shard_directory / MANIFEST_NAME, ShardsManifest, producer_command=f"avgaze ingest {name}"
    )["totals"]
    megabytes = sum(file.stat().st_size for file in shard_directory.iterdir()) / 1e6
    state = "ingested" + (
        ", with optical flow"
        if (workspace.get_flow_directory(name) / MANIFEST_NAME).exists()
        else ""
    )
    return state, f"{totals['videos']} videos, {totals['frames']:,} frames, {megabytes:,.0f} MB"
