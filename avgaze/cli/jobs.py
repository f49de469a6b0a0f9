"""The `jobs` commands, for training on a cluster."""

from typing import Annotated

import typer

from avgaze.cli.options import (
    ExperimentArgument,
    FoldOption,
    SeedOption,
    find_workspace,
    split_names,
)
from avgaze.core.run_id import RunId

_jobs = typer.Typer(no_args_is_help=True)
commands = typer.Typer()
commands.add_typer(_jobs, name="jobs", help="Train and score in parallel, as in a job array.")

ExperimentsArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[EXPERIMENT]...", help="Default: all experiments.")
]


@_jobs.command()
def prepare(experiments: ExperimentsArgument = None) -> None:
    """Prepare the data and the weights, and print the command of each pending job."""
    from avgaze.stages import job_array as jobs

    for command in jobs.prepare_jobs(find_workspace(needs_dvc_lock=True), split_names(experiments)):
        print(command)


@_jobs.command()
def run(experiment: ExperimentArgument, fold: FoldOption = 1, seed: SeedOption = None) -> None:
    """Train and score one run, resuming if it was stopped."""
    from avgaze.stages import job_array as jobs

    jobs.run_job(find_workspace(), RunId(experiment, fold, seed))


@_jobs.command()
def record(experiments: ExperimentsArgument = None) -> None:
    """Add finished jobs to dvc.lock if they match the current settings, code and data."""
    from avgaze.stages import job_array as jobs

    jobs.record_jobs(find_workspace(needs_dvc_lock=True), split_names(experiments))
