"""The papers' presets from download to tables, on synthetic datasets in the published layouts.

They are scaled down by settings alone. `make test-presets` runs all their experiments and folds
through `dvc repro`.
"""

import json

import numpy as np
import polars as pl
import pytest
from ruamel.yaml import YAML

from avgaze.config.params import load_params
from avgaze.core.run_id import RunId
from avgaze.core.workspace import Workspace
from avgaze.preprocessing.sources.fold_lists import read_fold_lists
from avgaze.preprocessing.sources.source import Source
from avgaze.training.data.sampling import VideoClips, split_into_segments
from avgaze.workspace_ops.initialization import init_workspace
from avgaze.workspace_ops.presets import PRESETS
from tests.support import replicas
from tests.support.pipelines import commit_stages, list_upstream_stages, run_dvc
from tests.support.replicas import (
    STAVIS_DIRECTORIES,
    make_fold_lists,
    make_stavis_files,
    write_archive,
    write_stavis,
)
from tests.support.workspaces import (
    create_workspace,
    evaluate_experiment,
    invoke_command,
    read_tensor_bytes,
    run_command,
    run_ingest,
    train_experiment,
)

VIDEOS = ["a", "b", "c", "d"]
DIEM = ["ami_ib4010_left_720x576", "one_show_1280x712", "tv_ketch2_672x544", "stewart_lee_1280x712"]
UCF = {"Lifting-001": "testing", "Lifting-003": "training"}
SMALL_MODELS = {
    "fast": {"encoder": "tiny", "encoder_weights": "random", "frame_width": 56, "frame_height": 56},
    "audio_visual": {"frame_size": 32, "width": 1 / 16, "audio_width": 1 / 16, "blocks": [1, 1, 1]}
    | {"visual_weights": "random", "audio_weights": "random"},
    "two_stream": {"frame_width": 32, "frame_height": 24, "width": 1 / 32, "weights": "random"},
}


def scale_down(workspace):
    yaml = YAML()
    params = yaml.load(workspace.params_path)
    for experiment in params["experiments"].values():
        experiment["model"].update(SMALL_MODELS.get(experiment["model"]["name"], {}))
        experiment.get("training", {}).update(epochs=2, batch_size=4, learning_rate=0.001)
    if "ucf_sports" in params["datasets"]:
        params["optical_flow"].update(width=64, height=48)
        params["datasets"]["diem_original"]["videos"] = DIEM
        params["datasets"]["ucf_sports"]["videos"] = list(UCF)
    yaml.dump(params, workspace.params_path)
    return workspace


def create_preset_workspace(directory, preset):
    init_workspace(directory / "study", "demo")
    workspace = Workspace(directory / "study")
    invoke_command(workspace, f"use {preset}")
    invoke_command(scale_down(workspace), "sync")
    return workspace


@pytest.fixture
def paper_av(tmp_path, server):
    lists = {
        n: text
        for dataset in STAVIS_DIRECTORIES
        for n, text in make_fold_lists(dataset, VIDEOS).items()
    }
    for dataset in STAVIS_DIRECTORIES:
        write_stavis(
            server.directory / "stavis", dataset, make_stavis_files(dataset, VIDEOS), lists
        )
    return create_preset_workspace(tmp_path, "paper-av")


@pytest.fixture
def paper_two_stream(tmp_path, server):
    workspace, nested, ucf_files = create_preset_workspace(tmp_path, "paper-two-stream"), {}, {}
    for name in DIEM:
        size = [int(side) // 8 for side in name.rpartition("_")[2].split("x")]
        files = replicas.make_diem_files(name, size=tuple(side + side % 2 for side in size))
        nested[f"DIEM/{name}.7z"] = write_archive(tmp_path / f"{name}.7z", files).read_bytes()
    write_archive(server.directory / "diem" / "diem.tar.gz", nested)
    for name, role in UCF.items():
        ucf_files |= replicas.make_dhf1k_files(role, *name.split("-"))
    write_archive(workspace.get_raw_directory("ucf_sports") / "UCF.zip", ucf_files)
    return workspace


def read_evaluation(workspace, experiment, fold):
    return json.loads(
        (workspace.get_run_directory(RunId(experiment, fold)) / "evaluation.json").read_text()
    )


def test_paper_av_runs_from_download_to_scores_on_six_datasets(paper_av, server):
    stages = list_upstream_stages(paper_av, "evaluate-full-fold-2")
    assert len(stages) == 1 + 2 * 6 + 2
    assert run_dvc(paper_av, "repro", "fetch-etmd") == ["check-settings", "fetch-etmd"]
    commit_stages(paper_av, [name for name in stages if name != "fetch-etmd"])
    result = read_evaluation(paper_av, "full", 2)
    assert (result["protocol"], result["videos"], result["frames"]["scored"]) == (
        "stavis",
        6,
        6 * 12,
    )
    assert result["datasets"].keys() == STAVIS_DIRECTORIES.keys()
    manifest = json.loads(
        (paper_av.get_run_directory(RunId("full", 2)) / "manifest.json").read_text()
    )
    assert (manifest["videos"]["train"]["avad"], manifest["videos"]["val"]) == (["a", "c", "d"], {})
    assert len(server.requests) == len(set(server.requests)) == 19
    assert run_dvc(paper_av, "repro", "evaluate-full-fold-2") == []
    assert "pins/avad.json" in run_command(paper_av.root, "git", "status", "--porcelain", "-uall")

    # After a new pin, DVC must not restore the old receipt.
    annotations = make_stavis_files("etmd", [*VIDEOS, "unlisted"])["annotations"]
    write_archive(
        paper_av.get_raw_directory("stavis") / "annotations" / "ETMD_av.tar.gz", annotations
    )
    invoke_command(paper_av, "fetch etmd --repin")
    assert run_dvc(paper_av, "repro", "ingest-etmd") == ["fetch-etmd", "ingest-etmd"]


def test_paper_two_stream_scores_all_of_ucf_sports_without_training_on_it(paper_two_stream):
    stages = list_upstream_stages(paper_two_stream, "evaluate-stsconvnet-star-fold-1")
    commit_stages(paper_two_stream, stages)
    run_directory = paper_two_stream.get_run_directory(RunId("stsconvnet-star", 1))
    scored = pl.read_csv(run_directory / "videos.csv")["video"].to_list()
    assert scored == [*DIEM[:2], *UCF]
    manifest = json.loads((run_directory / "manifest.json").read_text())
    assert manifest["videos"] == {"train": {"diem_original": sorted(DIEM[2:])}, "val": {}}
    assert manifest["flow"]["method"] == "deepflow"


def test_paper_av_trains_and_scores_on_the_shipped_maps_and_not_the_points(tmp_path):
    def train_and_evaluate(name, *, map_spot, fixated_frame):
        text = PRESETS["paper-av"].read_text().replace(", ".join(STAVIS_DIRECTORIES), "avad")
        workspace, files = (
            scale_down(create_workspace(tmp_path / name, text)),
            make_stavis_files("avad", VIDEOS),
        )
        for file in files["annotations"]:
            if "eyeMap" in file:
                files["annotations"][file] = replicas.encode_density_map(0, target=map_spot)
            elif "fixMap" in file:
                files["annotations"][file] = replicas.encode_fixation_map(fixated_frame)
        write_stavis(
            workspace.get_raw_directory("stavis"), "avad", files, make_fold_lists("avad", VIDEOS)
        )
        run_ingest(workspace, "avad", load_params(workspace).datasets["avad"])
        weights = read_tensor_bytes(train_experiment(workspace, "full"))
        return weights, evaluate_experiment(workspace, "full")["datasets"]["avad"]

    weights, scores = train_and_evaluate("first", map_spot=(0.2, 0.7), fixated_frame=0)
    same_weights, other_points = train_and_evaluate(
        "points", map_spot=(0.2, 0.7), fixated_frame=300
    )
    other_weights, other_maps = train_and_evaluate("maps", map_spot=(0.4, 0.2), fixated_frame=0)
    assert same_weights == weights != other_weights
    assert other_points["cc"] == scores["cc"] != other_maps["cc"]
    assert other_points["nss"] != scores["nss"]


def test_paper_av_epoch_has_about_4900_clips(workspace, real_data, monkeypatch):
    monkeypatch.setenv("AVGAZE_SOURCES", str(real_data))
    videos = []
    for dataset in STAVIS_DIRECTORIES:
        files = [
            m
            for m in Source.from_workspace(workspace, dataset, None).loose_files
            if m.part == "fold_lists"
        ]
        folds, listed = read_fold_lists(files, 3, str)
        videos += [
            VideoClips(dataset, v, np.arange(listed[v].frame_count)) for v in folds[1]["train"]
        ]
    assert len(split_into_segments(videos)) == pytest.approx(4900, abs=100)


def test_presets_match_published_settings(tmp_path):
    params = load_params(create_workspace(tmp_path, PRESETS["paper-av"].read_text()))
    papers = [experiment for name, experiment in params.experiments.items() if name != "fast"]
    assert len({experiment.model.variant for experiment in papers}) == 6
    for experiment in papers:
        training = experiment.training
        assert (training.learning_rate, training.batch_size, training.epochs) == (1e-4, 128, 50)
        assert (experiment.folds, experiment.model.visual_weights) == ((1, 2, 3), "kinetics")
    params = load_params(create_workspace(tmp_path, PRESETS["paper-two-stream"].read_text()))
    assert [len(table.experiments) for table in params.tables.values()] == [12, 9, 4]


def count_table_rows(workspace, name):
    assert all(workspace.get_table_path(name, suffix).stat().st_size for suffix in (".md", ".tex"))
    rows = pl.read_csv(workspace.get_table_path(name, ".csv"), infer_schema=False)
    return dict(rows.group_by("kind").len().rows())


@pytest.mark.presets
def test_paper_av_produces_all_tables(paper_av):
    assert len(run_dvc(paper_av, "repro")) == 1 + 3 * 6 + 2 * 21 + 2 + 1
    cells, audio_perturbations = 6 * 5, ("muted", "shifted", "other_video")
    assert count_table_rows(paper_av, "ablations") == {
        "score": 6 * cells,
        "published": 6 * cells,
        "less full": 5 * cells,
    } | {f"{sound} less true sound": 5 * cells for sound in audio_perturbations}
    assert count_table_rows(paper_av, "comparison")["published"] > 9 * cells


@pytest.mark.presets
def test_paper_two_stream_produces_all_tables(paper_two_stream):
    assert len(run_dvc(paper_two_stream, "repro")) == 1 + 4 * 2 + 2 * 19 + 3 + 1
    counts = [
        count_table_rows(paper_two_stream, name) for name in ("fusion-layers", "diem", "ucf-sports")
    ]
    assert [count["published"] for count in counts] == [12, 14 * 6 - 4, 8 * 6]
    # DIEM's replica has one fixated pixel a frame, on which AUC-Borji is undefined.
    assert [count["score"] for count in counts] == [12, 9 * 6, 4 * 7]
