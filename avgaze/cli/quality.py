"""The `check` and `preview` commands."""

import json
from pathlib import Path
from typing import Annotated

import typer

from avgaze.cli.options import DatasetArgument, WorkersOption, find_workspace, get_shard_directory
from avgaze.config.quality import Limits
from avgaze.runtime.resources import get_cpu_count

commands = typer.Typer()


@commands.command()
def check(
    dataset: DatasetArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the JSON.")] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail on a finding that is not accepted.")
    ] = False,
    max_loss: Annotated[
        float, typer.Option(min=0, max=1, help="Warn above this fraction of lost gaze.")
    ] = Limits.max_loss,
    max_empty: Annotated[
        float, typer.Option(min=0, max=1, help="Warn above this fraction of frames without gaze.")
    ] = Limits.max_empty,
    min_agreement: Annotated[
        float, typer.Option(help="Warn if the observers' agreement (NSS) is lower.")
    ] = Limits.min_agreement,
    workers: WorkersOption = None,
) -> None:
    """Check for lost gaze, missing audio, and gaze that is shifted, offset, flipped or scaled."""
    workspace = find_workspace()
    shard_directory = get_shard_directory(workspace, dataset)
    if out:
        from avgaze.guards.output_paths import check_output_file

        check_output_file(
            out,
            command="check",
            has_expected_keys=lambda document: {"shards_sha256", "findings"} <= document.keys(),
            inputs=[shard_directory],
            reserved_output=workspace.get_quality_path(dataset),
        )
    import cv2

    from avgaze.filesystem.atomic import write_json
    from avgaze.guards.shard_integrity import guard_shards
    from avgaze.preprocessing.quality import check_dataset

    cv2.setNumThreads(0)  # The workers already use every core.
    limits = Limits(max_loss=max_loss, max_empty=max_empty, min_agreement=min_agreement)
    with guard_shards(workspace, [dataset]):
        result = check_dataset(shard_directory, workers=workers or get_cpu_count(), limits=limits)
    if out:
        write_json(out, result.as_json())
    if as_json:
        print(json.dumps(result.as_json(), indent=2, ensure_ascii=False))
    else:
        print(result.format_text(tables=not out))
    if strict and any(not finding.accepted for finding in result.findings):
        raise typer.Exit(1)


@commands.command()
def preview(
    dataset: DatasetArgument,
    video: Annotated[
        str, typer.Argument(metavar="VIDEO", help="A name that `avgaze check` lists.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: data/previews/DATASET.")
    ] = None,
) -> None:
    """Write a video with audio and each observer's gaze, and a contact sheet."""
    workspace = find_workspace()
    shard_directory = get_shard_directory(workspace, dataset)
    from avgaze.artifacts.stage_context import acquire_stage_read_locks, format_stage_name
    from avgaze.preprocessing.quality.preview import write_preview
    from avgaze.preprocessing.shards.reader import StoredDataset

    default_directory = workspace.get_preview_directory(dataset)
    with acquire_stage_read_locks(workspace, format_stage_name("ingest", dataset)):
        video_path, contact_sheet_path = write_preview(
            StoredDataset(shard_directory), video, out or default_directory, default_directory
        )
    print(f"Wrote {video_path}\nand {contact_sheet_path}")
