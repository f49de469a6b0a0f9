"""The steps of `avgaze add` that link, declare and ingest a user's files, without Prefect."""

from avgaze.config.params import load_params
from avgaze.core.executor import run_sequentially
from avgaze.preprocessing.discovery.user_files import find_user_files
from avgaze.preprocessing.fetch.stage import run_fetch_stage
from avgaze.preprocessing.ingest.stage import run_ingest_stage
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.preprocessing.sources.source import Source
from avgaze.workspace_ops.dataset_links import LinkPlan
from avgaze.workspace_ops.declaration_file import DeclarationFile

PARAMS = """\
datasets: {lab: {split: {test: [b], val: []}}}
experiments: {centre: {model: {name: centre}, train: [lab], test: [lab]}}
"""


def write_gaze(path, *observers, videos="ab", x=9):
    """Write two frames for each video. With no `observers`, the table has no such column."""
    rows = [
        f"{video},{frame},{x + index},9{f',{observer}' if observer else ''}\n"
        for index, observer in enumerate(observers or [None])
        for video in videos
        for frame in range(2)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"video,frame,x,y{',observer' if observers else ''}\n{''.join(rows)}")
    return path


def link_dataset(workspace, videos=None, gaze=None, **declaration_fields):
    declaration = DeclarationFile(workspace, "lab")
    links = LinkPlan(declaration, find_user_files(workspace.root, videos, gaze), is_in_use=True)
    links.create_links()
    declaration.update_keys(
        declaration_fields,
        {"first_frame": 0},
        has_linked_videos=bool(videos),
        gaze_pattern=links.gaze_pattern,
    )


def ingest_linked_dataset(workspace):
    source = Source.from_workspace(workspace, "lab", None)
    settings = load_params(workspace).datasets["lab"]
    run_fetch_stage(source, None, run_sequentially)
    run_ingest_stage(
        source, settings, run_sequentially, workers=1, fetch=list, fetch_executor=run_sequentially
    )
    return StoredDataset(workspace.get_shard_directory("lab"))
