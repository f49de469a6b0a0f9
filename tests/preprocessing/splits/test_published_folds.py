"""The published folds, as declared and as read from the real split lists."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from avgaze.config.dataset import SplitSettings
from avgaze.config.declaration_loader import load_declaration
from avgaze.config.params import load_params
from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.sources.fold_lists import read_fold_lists, recover_exact_rate
from avgaze.preprocessing.sources.source import Source
from avgaze.preprocessing.splits.assignment import (
    assign_published_roles,
    expand_declared_folds,
    find_fold_anomalies,
)

COUNTS = {  # Videos, training and test videos of each fold, listed frames.
    "avad": (45, [30, 30, 30], [15, 15, 15], 9589),
    "coutrot1": (60, [40, 40, 40], [20, 20, 20], 25_192),
    "coutrot2": (15, [10, 10, 10], [5, 5, 5], 16_983),
    "diem": (81, [64, 64, 64], [17, 17, 17], 236_459),
    "etmd": (12, [8, 8, 8], [4, 4, 4], 61_668),
    "summe": (25, [17, 17, 16], [8, 7, 8], 109_788),
}


def load_folds(workspace, dataset):
    return expand_declared_folds(load_declaration(workspace, dataset).folds)


@pytest.mark.parametrize("dataset", COUNTS)
def test_fold_lists_match_published_counts(workspace, real_data, monkeypatch, dataset):
    monkeypatch.setenv("AVGAZE_SOURCES", str(real_data))
    source = Source.from_workspace(workspace, dataset, None)
    files = [member for member in source.loose_files if member.part == "fold_lists"]
    folds, listed = read_fold_lists(files, 3, str)
    sizes = [[len(fold[role]) for fold in folds.values()] for role in ("train", "test")]
    assert (len(listed), *sizes, sum(v.frame_count for v in listed.values())) == COUNTS[dataset]
    assert len(files) == (2 if dataset == "diem" else 6)
    assert folds == load_folds(workspace, dataset)
    rates = {f"{float(recover_exact_rate(video.fps)):.5g}" for video in listed.values()}
    assert rates <= {"15", "23.976", "24", "25", "28.667", "29.97", "30"}


@pytest.mark.parametrize("dataset", ["coutrot1", "coutrot2", "etmd", "summe"])
def test_original_dataset_has_folds_of_stavis_release(workspace, dataset):
    assert load_folds(workspace, f"{dataset}_original") == load_folds(workspace, dataset)


def test_diem_folds_match_classic_split(workspace, real_data):
    names = (real_data / "split_lists" / "diem" / "DIEMlist.txt").read_text().split()
    lines = (6, 8, 10, 11, 12, 14, 15, 16, 34, 42, 44, 48, 53, 54, 55, 59, 70, 74, 83, 84)
    test = {names[line - 1] for line in lines}
    split = {"train": sorted(set(names) - test), "test": sorted(test)}
    assert load_folds(workspace, "diem_original") == {1: split, 2: split, 3: split}


def test_ucf_sports_folds_match_published_split(workspace, real_data):
    def read_names(role):
        file = real_data / "split_lists" / "ucf_sports" / f"{role}_ucfsports_register.json"
        return sorted(json.loads(file.read_text())["vid_name_dict"].values())

    assert load_folds(workspace, "ucf_sports") == {
        1: {role: read_names(role) for role in ("train", "test")}
    }


def test_find_fold_anomalies_reports_published_irregularities(workspace):
    assert {name: find_fold_anomalies(load_folds(workspace, name)) for name in COUNTS} == {
        "avad": [
            "tested more than once: V26_Piano2, V39_Guitar4, V3_Speech3",
            "never tested: V28_Dog1, V33_Harp, V42_Violin2",
        ],
        "coutrot1": [],
        "coutrot2": [],
        "diem": ["all 3 folds are the same split"],
        "etmd": [],
        "summe": [
            "never tested: Scuba, St_Maarten_Landing",
            "in neither list of fold 2: St_Maarten_Landing",
            "in neither list of fold 3: Scuba",
        ],
    }


@given(st.integers(0, 999), st.floats(0, 0.9), st.integers(2, 30))
def test_assign_published_roles_takes_val_only_from_train(seed, val_share, train_count):
    videos = [f"v{n:02d}" for n in range(train_count + 4)]
    folds = {
        1: {"train": videos[4:], "test": videos[:4]},
        2: {"train": videos[:-4], "test": videos[-2:]},
    }
    split, look_alikes = (
        SplitSettings(seed=seed, val_share=val_share),
        [["v03", "v04"], ["v06", "v07"]],
    )
    rows = assign_published_roles(videos, folds, split, look_alikes)
    for fold, listed in folds.items():
        roles = {video: role for video, k, role in rows if k == fold}
        assert [video for video, role in roles.items() if role == "test"] == listed["test"]
        assert [video for video, role in roles.items() if role != "test"] == listed["train"]
        assert "train" in roles.values()
        assert ("val" in roles.values()) == (val_share > 0)
    assert len({role for v, k, role in rows if k == 1 and v in ("v06", "v07")}) <= 1
    assert set(assign_published_roles(videos[::2], folds, split, look_alikes)) < set(rows)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ("datasets: {avad: {split: {folds: 5}}}", "the number of published folds of avad"),
        ("datasets: {ucf_sports: {variant: dhf}}", "did you mean 'dhf1k'"),
        (
            "datasets: {ucf_sports: {}}\nexperiments:\n  e: {model: {name: centre}, folds: [2], "
            "train: [ucf_sports], test: [ucf_sports]}",
            "folds up to 1",
        ),
    ],
)
def test_load_params_rejects_settings_that_contradict_release(workspace, params, message):
    workspace.params_path.write_text(params)
    with pytest.raises(AvgazeError, match=message):
        load_params(workspace)
