"""The `add` command, which adds a user's dataset."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from avgaze.cli.options import WorkersOption, split_names
from avgaze.core.errors import AvgazeError

commands = typer.Typer()


def _define_option(metavar: str, help_text: str) -> Any:
    return typer.Option(metavar=metavar, help=help_text, show_default=False)


def _parse_numbers(text: str | None) -> list[float] | str | None:
    """Parse `1920x1080` or `0,0,640,480`. Return other text for the declaration to validate."""
    if not text or not re.fullmatch(r"-?\d+(\.\d+)?(\s*[xX\u00d7, ]\s*-?\d+(\.\d+)?)+", text):
        return text
    return [float(n) if "." in n else int(n) for n in re.findall(r"-?[\d.]+", text)]


def _parse_pairs(option: str, texts: Sequence[str]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            expected = "two names separated by =, such as a=b"
            raise AvgazeError(option, expected, repr(text), f"correct the value of {option}")
    split = str.partition if option == "--columns" else str.rpartition
    return {left.strip(): right.strip() for left, _, right in (split(text, "=") for text in texts)}


@commands.command()
def add(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="The dataset's name: letters, digits, - and _.")
    ],
    videos: Annotated[Path | None, _define_option("DIR", "The directory of videos.")] = None,
    gaze: Annotated[
        Path | None,
        _define_option(
            "PATH",
            "The gaze: a file, a directory, or a quoted pattern such as "
            "'et/{observer}_{video}.csv'.",
        ),
    ] = None,
    test_only: Annotated[
        bool, typer.Option("--test-only", help="Only score existing runs on the dataset.")
    ] = False,
    experiment: Annotated[
        str | None,
        _define_option("E", "Copy this experiment's settings, or with --test-only score its runs."),
    ] = None,
    test: Annotated[list[str] | None, _define_option("A,B", "The videos of the test set.")] = None,
    val: Annotated[
        list[str] | None, _define_option("A,B", "The videos of the validation set.")
    ] = None,
    without: Annotated[list[str] | None, _define_option("A,B", "Videos to exclude.")] = None,
    reader: Annotated[
        str | None, _define_option("FILE.py:FUNCTION", "A custom function that reads the gaze.")
    ] = None,
    columns: Annotated[
        list[str] | None,
        _define_option(
            "ROLE=NAME",
            "A column's role: video, observer, trial, frame, last_frame, time, end, duration, x, "
            "y, x2, y2, eye, event, valid or invalid. NAME may be an index from 1, or empty for "
            "no column.",
        ),
    ] = None,
    names: Annotated[
        list[str] | None,
        _define_option("NAME=VIDEO", "Map a name in the gaze files to a video."),
    ] = None,
    clock: Annotated[
        str | None, _define_option("C", "What gaze times refer to: frame, picture or container.")
    ] = None,
    first_frame: Annotated[
        int | None, _define_option("N", "The number of the first frame in the gaze files.")
    ] = None,
    time_unit: Annotated[
        str | None, _define_option("U", "The unit of gaze times: s, ms, us or ns.")
    ] = None,
    onset: Annotated[
        str | None, _define_option("WHEN", "When the video starts: time-zero or first-sample.")
    ] = None,
    trial_message: Annotated[
        str | None, _define_option("TEXT", "The tracker message that starts a trial.")
    ] = None,
    video_message: Annotated[
        str | None, _define_option("TEXT", "The tracker message that names the trial's {video}.")
    ] = None,
    onset_message: Annotated[
        str | None, _define_option("TEXT", "The tracker message that marks the video's start.")
    ] = None,
    end_message: Annotated[
        str | None, _define_option("TEXT", "The tracker message that marks the video's end.")
    ] = None,
    frame_message: Annotated[
        str | None, _define_option("TEXT", "The tracker message that marks each {frame}.")
    ] = None,
    units: Annotated[
        str | None,
        _define_option("U", "The unit of x and y: pixels, fractions, percent, degrees, mm or cm."),
    ] = None,
    origin: Annotated[
        str | None, _define_option("O", "The origin of x and y: top-left, bottom-left or centre.")
    ] = None,
    screen: Annotated[str | None, _define_option("WxH", "The screen size in pixels.")] = None,
    placement: Annotated[
        str | None,
        _define_option(
            "P",
            "The video's position on the screen: centre, fit, stretch or LEFT,TOP,WIDTH,HEIGHT.",
        ),
    ] = None,
    screen_cm: Annotated[str | None, _define_option("WxH", "The screen size in cm.")] = None,
    distance_cm: Annotated[
        float | None, _define_option("D", "The distance from the eyes to the screen in cm.")
    ] = None,
    sigma_degrees: Annotated[
        float | None,
        _define_option("S", "The density maps' Gaussian sigma in degrees of visual angle."),
    ] = None,
    accept_damage: Annotated[
        list[str] | None,
        _define_option("A,B", "Corrupt videos to ingest as far as they can be decoded."),
    ] = None,
    accept_findings: Annotated[
        list[str] | None,
        _define_option("A,B", "Codes of the alignment audit's findings to accept."),
    ] = None,
    accept_unusable_files: Annotated[
        list[str] | None,
        _define_option("ID,ID", "Gaze files to exclude, by the IDs in the error."),
    ] = None,
    workers: WorkersOption = None,
) -> None:
    """Declare, ingest, check and register your own recordings.

    If a setting cannot be inferred from the files, the command stops and names the option to pass.
    After you add files or edit the declaration, run it again with only the name.
    """
    messages = {
        "trial": trial_message,
        "video": video_message,
        "onset": onset_message,
        "end": end_message,
        "frame": frame_message,
    }
    roles = [part for text in columns or () for part in re.split(r",\s*(?=\w+=)", text)]
    settings: dict[str, Any] = {
        "reader": reader,
        "columns": _parse_pairs("--columns", roles),
        "names": _parse_pairs("--names", names or ()),
        "clock": clock,
        "first_frame": first_frame,
        "time_unit": time_unit,
        "onset": onset,
        "messages": {kind: text for kind, text in messages.items() if text},
        "units": units,
        "origin": origin,
        "screen": _parse_numbers(screen),
        "placement": _parse_numbers(placement),
        "screen_cm": _parse_numbers(screen_cm),
        "distance_cm": distance_cm,
        "sigma_degrees": sigma_degrees,
        "accept_damage": split_names(accept_damage),
        "accept_findings": split_names(accept_findings),
        "accept_unusable_files": split_names(accept_unusable_files),
    }
    from avgaze.flows.add import add

    add(
        name,
        videos=videos,
        gaze=gaze,
        workspace=None,
        test_only=test_only,
        experiment=experiment,
        test=split_names(test),
        val=split_names(val),
        without=split_names(without),
        workers=workers,
        **settings,
    )
