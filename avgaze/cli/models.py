"""Commands that train, evaluate and apply models."""

from pathlib import Path
from typing import Annotated

import typer

from avgaze.cli.options import (
    DatasetArgument,
    ExperimentArgument,
    FoldOption,
    RepinOption,
    SeedOption,
    WorkersOption,
    find_workspace,
    get_shard_directory,
    open_workspace,
)
from avgaze.core.run_id import RunId
from avgaze.runtime.resources import get_cpu_count

commands = typer.Typer()


@commands.command()
def weights(
    name: Annotated[str, typer.Argument(metavar="NAME", help="kinetics, soundnet or deepnet.")],
    repin: RepinOption = False,
) -> None:
    """Prepare a paper's starting weights, from their URL or the location in params.yaml."""
    workspace, params = open_workspace()
    from avgaze.stages.weights import prepare_weights

    prepare_weights(workspace, params, name, repin=repin)


@commands.command()
def train(experiment: ExperimentArgument, fold: FoldOption = 1, seed: SeedOption = None) -> None:
    """Train one fold of an experiment, resuming if it was stopped."""
    from avgaze.stages.experiment import run_train_stage

    run_train_stage(*open_workspace(), RunId(experiment, fold, seed))


@commands.command()
def evaluate(experiment: ExperimentArgument, fold: FoldOption = 1, seed: SeedOption = None) -> None:
    """Score a trained fold on its test videos."""
    from avgaze.stages.experiment import run_evaluate_stage

    run_evaluate_stage(*open_workspace(), RunId(experiment, fold, seed))


@commands.command()
def predict(
    video: Annotated[Path, typer.Argument(metavar="VIDEO", help="Any file that FFmpeg reads.")],
    run: Annotated[
        Path, typer.Option(metavar="DIR", help="A trained run, such as runs/fast/fold-1.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The directory for the maps and overlay.mp4.")
    ],
    max_height: Annotated[
        int, typer.Option(min=16, metavar="PX", help="Scale taller outputs down to this height.")
    ] = 720,
    bits: Annotated[int, typer.Option(metavar="N", help="The bit depth of the maps: 8 or 16.")] = 8,
    device: Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda or mps.")] = "auto",
) -> None:
    """Write a saliency map for each frame of a video, and a video with the maps overlaid."""
    from avgaze.training.predict import predict

    predict(video, run=run, out=out, max_height=max_height, bits=bits, device=device.lower())


@commands.command()
def score(
    dataset: DatasetArgument,
    predictions: Annotated[
        Path,
        typer.Option(
            metavar="DIR", help="The maps, as DIR/<video>/<numbered PNG, JPEG, TIFF or .npy>."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The JSON file for the scores.")],
    fold: Annotated[
        int | None,
        typer.Option(
            metavar="K", help="Score this fold's test videos. Default: the videos in DIR."
        ),
    ] = None,
    protocol: Annotated[str, typer.Option(metavar="P", help="standard or stavis.")] = "standard",
    first: Annotated[
        int | None,
        typer.Option(
            min=0, max=1, help="The first frame's number, if the file names are ambiguous."
        ),
    ] = None,
    workers: WorkersOption = None,
) -> None:
    """Score any model's saliency maps on an ingested dataset."""
    from avgaze.guards.shard_integrity import guard_shards
    from avgaze.training.score import score_predictions

    workspace, protocol = find_workspace(), protocol.lower()
    shard_directory, workers = get_shard_directory(workspace, dataset), workers or get_cpu_count()
    with guard_shards(workspace, [dataset]):
        score_predictions(
            shard_directory,
            predictions,
            out,
            fold=fold,
            protocol=protocol,
            workers=workers,
            first=first,
        )
