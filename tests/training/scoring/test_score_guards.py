"""What `score`, `evaluate` and tables exclude, reject and disclose."""

import json
import shutil

import numpy as np
import pytest

from avgaze.artifacts.manifest import write_manifest
from avgaze.config.params import load_params
from avgaze.core.errors import AvgazeError
from avgaze.core.run_id import RunId
from avgaze.core.workspace import Workspace
from avgaze.filesystem.csv_files import read_csv
from avgaze.reports.report import write_report
from avgaze.reports.tables.stage import write_table
from avgaze.training.batches import Inputs, load_batches, stream_batches
from avgaze.training.predict import predict
from avgaze.training.score import score_predictions
from avgaze.training.scoring.metrics import METRICS
from tests.support.media import HEIGHT, WIDTH, run_ffmpeg_command, write_test_video
from tests.support.workspaces import (
    create_workspace,
    evaluate_experiment,
    run_ingest,
    train_experiment,
)

pytestmark = pytest.mark.slow

FRAME_COUNT = 8
PARAMS = """\
datasets:
  first: {split: {test: [c, d], val: [b]}}
  second: {split: {test: [reencoded, identical, fresh], val: []}}
tables:
  main: {rows: {Centre: centre, Elsewhere: elsewhere, Half: observers}, compare_with: centre}
experiments:
  centre: {model: {name: centre}, train: [first], test: [first]}
  elsewhere: {runs_of: centre, test_whole: [second]}
  observers: {model: {name: observers}, test: [second]}
"""
SCENES = {"first": ["a", "b", "c", "d"], "second": ["fresh", "other"]}
FINDING = {"code": "flip_y", "videos": ["a"], "message": "gaze is upside down", "fix": "flip it"}
GAZE = (0.8, 0.25)  # As fractions of the frame.


@pytest.fixture(scope="module")
def study_once(tmp_path_factory):
    """`second` has two duplicates of `a`, on which `centre` trains. maps/ has that run's maps."""
    declarations = {n: f"source: {n}\nvideos: '*.mp4'\ngaze: {{file: gaze.csv}}" for n in SCENES}
    workspace = create_workspace(tmp_path_factory.mktemp("guards"), PARAMS, **declarations)
    for dataset, videos in SCENES.items():
        for video in videos:
            write_test_video(
                workspace.get_raw_directory(dataset) / f"{video}.mp4", FRAME_COUNT, scene=video
            )
    original = workspace.get_raw_directory("first") / "a.mp4"
    shutil.copy(original, workspace.get_raw_directory("second") / "identical.mp4")
    run_ffmpeg_command(
        "-i", original, "-crf", 20, workspace.get_raw_directory("second") / "reencoded.mp4"
    )
    x, y = GAZE[0] * WIDTH, GAZE[1] * HEIGHT
    for dataset, settings in load_params(workspace).datasets.items():
        rows = [
            f"{path.stem},{observer},{frame},{x + frame},{y + observer}"
            for path in sorted(workspace.get_raw_directory(dataset).glob("*.mp4"))
            for observer in range(2)
            for frame in range(FRAME_COUNT)
        ]
        table = "\n".join(["video,observer,frame,x,y", *rows])
        (workspace.get_raw_directory(dataset) / "gaze.csv").write_text(table)
        run_ingest(workspace, dataset, settings)
    run_directory = train_experiment(workspace, "centre")
    for dataset, videos in {"first": "abc", "second": ("reencoded", "identical", "fresh")}.items():
        for video in videos:
            output_directory = workspace.root / "maps" / dataset / video
            predict(
                workspace.get_raw_directory(dataset) / f"{video}.mp4",
                run_directory,
                output_directory,
            )
    return workspace


@pytest.fixture
def study(study_once, tmp_path):
    return Workspace(shutil.copytree(study_once.root, tmp_path / "study", symlinks=True))


def score_maps(workspace, dataset="first", directory=None):
    directory = directory or workspace.root / "maps" / dataset
    output_path = workspace.root / "s.json"
    options = {"fold": None, "protocol": "standard", "workers": 1}
    score_predictions(workspace.get_shard_directory(dataset), directory, output_path, **options)
    return json.loads(output_path.read_text())


def update_manifest(path, *removed_keys, **fields):
    manifest = json.loads(path.read_text()) | fields
    write_manifest(path, **{k: v for k, v in manifest.items() if k not in removed_keys})


def add_finding(workspace, dataset, *, accepted):
    path = workspace.get_shard_directory(dataset) / "manifest.json"
    findings = [FINDING | {"settings": {}, "accepted": accepted}]
    alignment = json.loads(path.read_text())["alignment"] | {"findings": findings}
    update_manifest(path, alignment=alignment)


def make_map(width, height, center=GAZE):
    y, x = np.mgrid[:height, :width] + 0.5
    return np.exp(-((x / width - center[0]) ** 2 + (y / height - center[1]) ** 2) / 0.02)


def write_arrays(directory, **maps_by_video):
    for video, values in maps_by_video.items():
        (directory / video).mkdir(parents=True)
        for frame in range(FRAME_COUNT):
            np.save(directory / video / f"{frame}.npy", values)
    return directory


def write_all_tables(workspace):
    for experiment in ("centre", "observers"):
        train_experiment(workspace, experiment)
    params = load_params(workspace)
    for experiment in params.experiments:
        evaluate_experiment(workspace, experiment)
    write_table(workspace, "main", params.tables["main"], params.experiments)
    write_report(workspace, params)
    paths = [
        workspace.get_table_path("main", suffix) for suffix in (".md", ".tex", ".json", ".csv")
    ]
    return {
        path.suffix: path.read_text() for path in (*paths, workspace.get_report_path("index.html"))
    }


def test_score_excludes_the_runs_training_and_validation_videos(study, capsys):
    scores = score_maps(study)
    assert list(scores["videos"]) == ["c"]
    assert scores["frames"]["left_out_seen_in_training"] == 2 * FRAME_COUNT
    output = capsys.readouterr().err
    assert "1 of 4 videos" in output
    assert "validated on the same video content: first/a, first/b" in output
    shutil.rmtree(study.root / "maps" / "first" / "c")
    with pytest.raises(AvgazeError, match="trained or validated on first/a, first/b"):
        score_maps(study)


def test_score_excludes_the_same_duplicates_as_evaluate(study):
    scores, evaluation = score_maps(study, "second"), evaluate_experiment(study, "elsewhere")
    assert scores["seen_in_training"] == evaluation["seen_in_training"]
    assert list(scores["videos"]) == ["fresh"]
    rows = {
        row["video"]: row
        for row in read_csv(study.get_run_directory(RunId("elsewhere", 1)) / "videos.csv")
    }
    assert scores["videos"]["fresh"] == pytest.approx({m: float(rows["fresh"][m]) for m in METRICS})


def test_score_excludes_identical_files_without_the_training_shards(study):
    shutil.rmtree(study.get_shard_directory("first"))
    shutil.rmtree(study.root / "runs")
    scores = score_maps(study, "second")
    assert [record["video"] for record in scores["seen_in_training"]] == ["identical"]
    assert "only identical files" in scores["warnings"][0]


def test_score_finds_the_run_of_a_record_without_training_data(study):
    for path in study.root.glob("maps/first/*/prediction.json"):
        update_manifest(path, "training_data")
    assert list(score_maps(study)["videos"]) == ["c"]
    shutil.rmtree(study.root / "runs")
    with pytest.raises(AvgazeError, match="does not test a, b"):
        score_maps(study)
    for video in "ab":
        shutil.rmtree(study.root / "maps" / "first" / video)
    assert "is not here" in score_maps(study)["warnings"][0]


def test_score_ignores_another_programs_prediction_json(study, tmp_path):
    directory = write_arrays(tmp_path / "maps", a=make_map(32, 18))
    (directory / "a" / "prediction.json").write_text('["my model"]')
    assert list(score_maps(study, directory=directory)["videos"]) == ["a"]


@pytest.mark.parametrize(
    "maps",
    [
        {"c": make_map(WIDTH, HEIGHT, (0.5, 0.5)).T},  # Only the shape shows it.
        {"c": make_map(WIDTH, HEIGHT), "d": make_map(WIDTH, HEIGHT).T},
        {"c": make_map(90, 30).T},  # A model's own aspect ratio.
        {"c": make_map(56, 56).T},  # Only the gaze shows it.
    ],
)
def test_score_rejects_transposed_maps(study, tmp_path, maps):
    with pytest.raises(AvgazeError, match=f"transposed maps.* for {max(maps)} "):
        score_maps(study, directory=write_arrays(tmp_path / "maps", **maps))


@pytest.mark.parametrize("values", [make_map(56, 56), make_map(20, 70), make_map(9, 9, (0.5, 0.9))])
def test_score_accepts_upright_maps_of_another_aspect_ratio(study, tmp_path, values):
    assert score_maps(study, directory=write_arrays(tmp_path / "maps", c=values))["warnings"] == []


def test_score_warns_of_maps_that_were_transposed_and_then_resized(study, tmp_path):
    directory = write_arrays(tmp_path / "maps", c=make_map(WIDTH, HEIGHT, GAZE[::-1]))
    assert "may be transposed" in score_maps(study, directory=directory)["warnings"][0]


def test_score_warns_of_8_bit_zeros_under_gaze(study, tmp_path):
    levels = np.uint8(255 * make_map(WIDTH, HEIGHT, (0.1, 0.1)))
    directory = write_arrays(tmp_path / "maps", c=levels)
    assert "8-bit maps are 0" in score_maps(study, directory=directory)["warnings"][0]


def test_score_rejects_only_constant_maps_and_counts_some(study, tmp_path, capsys):
    directory = write_arrays(tmp_path / "maps", c=np.zeros((9, 16)), d=np.full((9, 16), 0.3))
    with pytest.raises(AvgazeError, match="all 16 maps are constant"):
        score_maps(study, directory=directory)
    np.save(directory / "d" / "5.npy", make_map(16, 9))
    score_maps(study, directory=directory)
    assert "15 of 16 maps are constant (8 of c, 7 of d)" in capsys.readouterr().err


def test_unaccepted_finding_stops_score_and_evaluate(study):
    add_finding(study, "second", accepted=False)
    with pytest.raises(AvgazeError, match="gaze is upside down"):
        score_maps(study, "second")
    with pytest.raises(AvgazeError, match="gaze is upside down"):
        evaluate_experiment(study, "elsewhere")


@pytest.mark.parametrize("create_loader", [load_batches, stream_batches])
def test_public_loaders_reject_a_finding_until_it_is_accepted(study, create_loader):
    inputs = Inputs(size=(8, 8), n_frames=1)
    add_finding(study, "first", accepted=False)
    with pytest.raises(AvgazeError, match="gaze is upside down"):
        create_loader("first", inputs, workspace=study.root)
    add_finding(study, "first", accepted=True)
    assert next(iter(create_loader("first", inputs, workspace=study.root)))["video"] == ["a"]


def test_reports_show_findings_video_counts_and_caveat_in_every_format(study, capsys):
    add_finding(study, "first", accepted=True)
    texts = write_all_tables(study)
    texts["terminal"] = capsys.readouterr().err
    for name, text in texts.items():
        assert "first, used for training, failed the alignment audit" in text, name
        assert "first, used for training and scoring, failed" in text, name
        assert "gaze is upside down" in text, name
        assert "ground truth has only half" in text, name
    for suffix in (".md", ".tex", ".json", ".html"):
        assert "elsewhere tested on fold 1: 2 of 4 videos of second" in texts[suffix]
    assert "| Elsewhere ‡ |" in texts[".md"]
    assert "| Half † |" in texts[".md"]
    assert texts[".tex"].isascii()
    rows = [
        row for row in read_csv(study.get_table_path("main", ".csv")) if row["row"] == "Elsewhere"
    ]
    assert {(row["videos"], row["total_videos"]) for row in rows} == {("2", "4")}

    directory = study.root / "new_maps"
    predict(
        study.get_raw_directory("second") / "fresh.mp4",
        study.get_run_directory(RunId("centre", 1)),
        directory / "fresh",
    )
    (record,) = score_maps(study, "second", directory)["accepted_findings"]
    assert (record["dataset"], record["used_for"]) == ("first", "training")
    score_maps(study, "first")
    output = capsys.readouterr().err
    assert "first, used for training, failed" in output
    assert "first, used for scoring, failed" in output
