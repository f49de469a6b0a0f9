"""Each reader as the commands call it, with assertions on the data that it accepts."""

import json
from collections.abc import Callable
from dataclasses import asdict
from fractions import Fraction
from functools import cache, partial
from pathlib import Path
from random import Random
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from avgaze.config.base import validate_settings
from avgaze.config.declaration import Declaration
from avgaze.config.declaration_loader import load_declaration
from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.config.params import load_params
from avgaze.config.yaml_files import read_yaml
from avgaze.core.workspace import PACKAGE_DIRECTORY, Workspace
from avgaze.preprocessing.discovery.summary import format_study_summary, make_missing_gaze_error
from avgaze.preprocessing.gaze.alignment import align_gaze
from avgaze.preprocessing.gaze.registry import PER_VIDEO_READERS, SINGLE_FILE_READERS
from avgaze.preprocessing.gaze.schema import VideoExpectations
from avgaze.preprocessing.gaze.studies.assembly import compute_sigma
from avgaze.preprocessing.gaze.studies.interpretation import interpret_presentations
from avgaze.preprocessing.gaze.studies.study import read_study
from avgaze.preprocessing.media.decoder import decode_audio_file, decode_video
from avgaze.preprocessing.media.probe import VideoHeader
from avgaze.preprocessing.media.timeline import Timeline
from avgaze.preprocessing.sources.archives import check_archive
from avgaze.preprocessing.sources.extraction import extract_archive
from avgaze.preprocessing.sources.fold_lists import read_fold_lists, recover_exact_rate
from avgaze.preprocessing.sources.layout import SourceLayout, read_files
from avgaze.preprocessing.sources.path_patterns import find_matching_files
from tests.support.fuzzing import samples
from tests.support.fuzzing.packing import Files
from tests.support.fuzzing.samples import FRAME_COUNT, HEIGHT, WIDTH

_TIMELINE = Timeline(0, 40_000 * np.arange(FRAME_COUNT + 1))
_HEADER = VideoHeader(
    video_stream=0,
    audio_stream=None,
    audio_start_s=None,
    width=WIDTH,
    height=HEIGHT,
    fps=Fraction(25),
    n_frames=FRAME_COUNT,
    duration_s=1,
    packet_times_us=_TIMELINE.bounds_us[:-1],
    is_avi=False,
    may_be_interlaced=False,
)


class FuzzTarget(NamedTuple):
    make_sample: Callable[[Random], Files]
    # Returns the number of gaze lines that were kept or counted as dropped, if that is known.
    read: Callable[[Path], int | None]


@cache
def _load_built_in_declaration(dataset: str) -> Declaration:
    return load_declaration(Workspace(PACKAGE_DIRECTORY), dataset)


def _check_alignment(
    rows: pl.DataFrame, gaze_declaration: GazeDeclaration, expectations: VideoExpectations
) -> int:
    json.dumps(asdict(expectations), allow_nan=False)
    width, height = (1, 1) if expectations.is_normalized else (WIDTH, HEIGHT)
    points, counts, *_ = align_gaze(
        rows,
        gaze_declaration.clock,
        _TIMELINE,
        width=width,
        height=height,
        correction=gaze_declaration.correct,
    )
    outcome_counts = (
        count for outcome, count in counts.items() if outcome == "kept" or "dropped" in outcome
    )
    assert sum(outcome_counts) == counts["read"] == rows.height, "uncounted rows"
    for column, stop in {"x": 1, "y": 1, "frame": FRAME_COUNT}.items():
        values = points[column].to_numpy()
        assert ((values >= 0) & (values < stop)).all(), f"{column} out of range"
    assert not points.drop_nulls().select("frame", "observer").is_duplicated().any(), "duplicates"
    return rows.height


def _read_recordings(directory: Path) -> int | None:
    keys = read_yaml(directory / "keys") if (directory / "keys").is_file() else {}
    keys = {"files": "gaze"} | keys if isinstance(keys, dict) else keys
    gaze_declaration = validate_settings(GazeDeclaration, keys, directory / "keys")
    if not (files := {name: directory / name for name in find_matching_files(directory, "gaze")}):
        return None
    study = read_study(files, gaze_declaration, {"a", "b"}, directory)
    if not study.presentations:
        raise make_missing_gaze_error(study, ["a"], "gaze")
    headers = dict.fromkeys(study.presentations, _HEADER)

    def get_video_size(_video: str) -> tuple[int, int]:
        return WIDTH, HEIGHT

    result = interpret_presentations(
        study.presentations, gaze_declaration, headers, get_video_size, is_new_declaration=True
    )
    gaze_declaration, rows = result.declaration, result.rows
    for video, presentations in result.presentations.items():
        json.dumps(
            compute_sigma(video, presentations, 1, gaze_declaration, get_video_size),
            allow_nan=False,
        )
    list(format_study_summary(study, result, headers, get_video_size))
    row_count = sum(
        _check_alignment(video_rows, gaze_declaration, VideoExpectations())
        for video_rows in rows.values()
    )
    row_count += study.unassigned_row_count + sum(study.unknown_row_counts.values())
    return (
        None
        if any(part in name for name in study.skipped_files for part in ("gaze", "p_", "q_"))
        else row_count
    )


def _read_per_video_files(dataset: str, directory: Path) -> int | None:
    declaration = _load_built_in_declaration(dataset).model_copy(update={"folds": None})
    if dataset == "avad":
        gaze = declaration.gaze.model_copy(update={"file": "{video}/fixMap_{frame}.{mat,png}"})
        declaration = declaration.model_copy(update={"gaze": gaze})
    layout, gaze_declaration = SourceLayout(declaration), declaration.gaze
    notes = layout.find_files(directory, "gaze_notes") if gaze_declaration.notes else []
    members, row_count = layout.find_files(directory, "gaze"), 0
    for video in sorted({member.video for member in members}):
        files = {"gaze": [m for m in members if m.video == video], "gaze_notes": notes}
        gaze = PER_VIDEO_READERS[gaze_declaration.reader](video, files, gaze_declaration)
        row_count += _check_alignment(gaze.rows, gaze_declaration, gaze.expectations)
    file_count = sum(path.is_file() for path in directory.rglob("*"))
    return row_count if len(members) + len(notes) == file_count else None


def _read_matlab_release(dataset: str, directory: Path) -> None:
    gaze_declaration = _load_built_in_declaration(dataset).gaze
    gaze = SINGLE_FILE_READERS[gaze_declaration.reader](directory / "gaze.mat", gaze_declaration)
    for (video,), rows in gaze.rows.partition_by("video", as_dict=True).items():
        assert video is None or isinstance(video, str), "non-text video name"
        _check_alignment(rows, gaze_declaration, gaze.expectations.get(video, VideoExpectations()))


def _read_fold_list_files(directory: Path) -> None:
    layout = SourceLayout(_load_built_in_declaration("avad"))
    if files := layout.find_files(directory, "fold_lists"):
        folds, listed = read_fold_lists(files, 2, layout.resolve_video_name)
        assert all(set(roles["train"]).isdisjoint(roles["test"]) for roles in folds.values())
        assert all(0 < n < 2**31 and recover_exact_rate(fps) > 0 for n, fps in listed.values()), (
            "range"
        )


def _read_archives(directory: Path) -> None:
    layout, scratch = SourceLayout(_load_built_in_declaration("avad")), directory / ".scratch"
    scratch.mkdir()
    for path in filter(Path.is_file, directory.glob("a.*")):
        parts = ("frames", "sound")
        extracted = extract_archive(
            path, layout, parts=parts, is_requested=bool, scratch_directory=scratch
        )
        for member, content in read_files(extracted.files):
            assert member.size in (-1, len(content)), "truncated member"
            assert Path(member.path).is_relative_to(scratch), "member outside the scratch directory"
        check_archive(path, path.name, scratch, partial(layout.match_path, parts=parts))


def _read_settings(directory: Path) -> None:
    if not (workspace := Workspace(directory)).params_path.is_file():
        return
    params = load_params(workspace)
    json.dumps(params.model_dump(mode="json"), allow_nan=False)
    for dataset in params.datasets.keys() & {"own"}:
        layout = SourceLayout(declaration := load_declaration(workspace, dataset))
        json.dumps([declaration.model_dump(mode="json"), declaration.source_paths], allow_nan=False)
        layout.match_path("a/b/c_1.jpg", layout.patterns)
        for part in layout.patterns:
            layout.find_files(directory, part)


def _read_predictions(directory: Path) -> None:
    from avgaze.training.prediction_writer import open_prediction_writer
    from avgaze.training.scoring import prediction_files as predictions

    maps = {
        name: predictions.list_numbered_maps(f)
        for name, f in predictions.list_video_directories(directory).items()
    }
    manifest = {"videos": {video: {"frames": {}} for video in maps}}
    scorer: Any = partial(
        SimpleNamespace,
        frames=range(3),
        skipped_start_frame_count=0,
        stored=SimpleNamespace(n_frames=3),
        dataset=SimpleNamespace(manifest=manifest),
    )
    if scorers := [scorer(video=video) for video in maps]:
        for paths in predictions.match_frames(directory, maps, scorers, None)[1].values():
            for _, image in map(predictions.read_map, paths):
                assert image.ndim == 2 and np.isfinite(image).all(), "not a finite 2-D map"
    with open_prediction_writer(directory, 8, Path("a.mp4")):
        pass


def _read_checkpoints(directory: Path) -> None:
    from avgaze.training.weights.conversion import convert_checkpoint

    for name in ("soundnet", "deepnet"):
        if (directory / name).is_file():
            weights, _ = convert_checkpoint(name, directory / name, name)
            assert all(np.isfinite(w.detach().numpy()).all() for w in weights.values()), "NaN"


def _read_videos(directory: Path) -> None:
    for path in filter(Path.is_file, directory.glob("a.*")):
        if path.suffix == ".wav":
            decode_audio_file(path, _TIMELINE)
            continue
        video = decode_video(path, lambda _: None, max_height=32, threads=1)
        assert 0 < video.fps < np.inf and video.header.width > 0, "no rate or size"
        assert 0 < video.timeline.duration_s < 10**6, "a length out of range"


FUZZ_TARGETS = {
    **{
        name: FuzzTarget(getattr(samples, f"make_{name}"), _read_recordings)
        for name in ("tables", "trackers", "spreadsheets", "eyelink", "smi", "luebeck", "bids")
    },
    "diem": FuzzTarget(samples.make_diem, partial(_read_per_video_files, "diem_original")),
    "ucf_sports": FuzzTarget(samples.make_ucf_sports, partial(_read_per_video_files, "ucf_sports")),
    "fixation_maps": FuzzTarget(samples.make_fixation_maps, partial(_read_per_video_files, "avad")),
    "coutrot": FuzzTarget(samples.make_coutrot, partial(_read_matlab_release, "coutrot1_original")),
    "summe_etmd": FuzzTarget(
        samples.make_summe_etmd, partial(_read_matlab_release, "summe_original")
    ),
    "video_database": FuzzTarget(
        samples.make_video_database, partial(_read_matlab_release, "hevc")
    ),
    "fold_lists": FuzzTarget(samples.make_fold_lists, _read_fold_list_files),
    "archives": FuzzTarget(samples.make_archives, _read_archives),
    "settings": FuzzTarget(samples.make_settings, _read_settings),
    "predictions": FuzzTarget(samples.make_predictions, _read_predictions),
    "checkpoints": FuzzTarget(samples.make_checkpoints, _read_checkpoints),
    "videos": FuzzTarget(samples.make_videos, _read_videos),
}
