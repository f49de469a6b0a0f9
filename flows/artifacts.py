"""Publication of a flow's results on the terminal and as artifacts in Prefect's UI."""

import hashlib
import re
from collections.abc import Sequence

from avgaze.core.progress import log_status
from avgaze.flows.ephemeral_server import is_inside_run, is_using_temporary_server


def publish_summary(stage: str, dataset: str, lines: Sequence[str]) -> None:
    """Print the summary `lines` of a stage, and attach them to the current flow run."""
    log_status("\n".join(lines))
    create_text_artifact(stage, dataset, "\n".join(lines))


def create_text_artifact(stage: str, dataset: str, text: str) -> None:
    """Attach `text` to the current flow run, under the key `avgaze-<stage>-<dataset>`."""
    # The temporary server has no UI, and does not serve artifacts.
    if is_using_temporary_server() or not is_inside_run():
        return
    from prefect.artifacts import create_markdown_artifact

    # An indented code block, so that no file name is interpreted as Markdown or HTML.
    markdown = "\n".join(f"    {line}" for line in text.splitlines())
    key = f"avgaze-{stage}-{_to_key(dataset)}"
    create_markdown_artifact(markdown, key=key, description=f"`avgaze {stage} {dataset}`")


def _to_key(name: str) -> str:
    """Convert `name` to an artifact key of `a-z`, digits and `-`, with a hash if that is lossy."""
    key = re.sub("[^a-z0-9-]", "-", name.lower())
    return key if key == name else f"{key}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
