"""Tables of scores, their intervals, and the published rows."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from avgaze.config.params import load_params
from avgaze.config.yaml_files import read_yaml
from avgaze.core.errors import AvgazeError
from avgaze.core.run_id import RunId
from avgaze.core.workspace import Workspace
from avgaze.pipeline import sync as pipeline
from avgaze.reports.tables.published import PUBLISHED_FILE, read_published_rows
from avgaze.reports.tables.results import ExperimentResults
from avgaze.reports.tables.stage import write_table
from avgaze.training.scoring.intervals import estimate_mean
from tests.support.replicas import make_fold_lists, make_stavis_files, write_stavis
from tests.support.workspaces import (
    create_workspace,
    evaluate_experiment,
    invoke_command,
    replace_text,
    run_ingest,
    train_experiment,
)

PARAMS = """\
datasets: {avad: {split: {val_share: 0}}}
tables:
  main: {rows: {"=A|b_$ <i>": net, Spectral: sr}, metrics: [cc, nss], compare_with: sr}
experiments:
  sr: {model: {name: sr}, test: [avad], folds: [1, 2, 3], protocol: stavis}
  net:
    model: {name: two_stream, variant: ssnet, frame_width: 32, frame_height: 24, width: 0.03125}
    train: [avad]
    test: [avad]
    folds: [1, 2, 3]
    seeds: [4, 5]
    protocol: stavis
    training: {epochs: 1, learning_rate: 0.001, keep: last}
"""


@pytest.fixture(scope="module")
def scored_workspace(tmp_path_factory):
    """Folds 1 and 3 both test `a`."""
    workspace = create_workspace(tmp_path_factory.mktemp("tables"), PARAMS)
    files, lists = make_stavis_files("avad", "abc", 12), make_fold_lists("avad", "abc", 12)
    lists |= {name.replace("_1_", "_3_"): text for name, text in lists.items() if "_1_" in name}
    files["video_frames"]["AVAD/b/img_00010.jpg"] = files["video_frames"]["AVAD/b/img_00004.jpg"]
    write_stavis(workspace.get_raw_directory("stavis"), "avad", files, lists)
    params = load_params(workspace)
    run_ingest(workspace, "avad", params.datasets["avad"])
    for name, experiment in params.experiments.items():
        for _, fold, seed in experiment.list_runs(name):
            train_experiment(workspace, name, fold, seed)
            evaluate_experiment(workspace, name, fold, seed)
    invoke_command(workspace, "table main")
    return workspace


@pytest.mark.slow
def test_table_pools_folds_and_seeds_and_pairs_differences(scored_workspace):
    def read_cc_by_fold(name, seed=None):
        runs = (scored_workspace.get_run_directory(RunId(name, fold, seed)) for fold in (1, 2, 3))
        return np.array([pl.read_parquet(run / "scores.parquet")["cc"].mean() for run in runs])

    rows = pl.read_csv(scored_workspace.get_table_path("main", ".csv")).filter(
        metric="cc", experiment="net"
    )
    seeds = np.array([read_cc_by_fold("net", 4), read_cc_by_fold("net", 5)])
    (score,), (change,) = (rows.filter(kind=kind).to_dicts() for kind in ("score", "less sr"))
    assert (score["mean"], score["videos"]) == (pytest.approx(seeds.mean()), 2)
    assert score["seed_deviation"] == pytest.approx(seeds.mean(axis=1).std(ddof=1)) != 0
    a, b, a_again = seeds.mean(axis=0) - read_cc_by_fold("sr")
    assert change["mean"] == pytest.approx((a + b + a_again) / 3)
    expected = estimate_mean([("a", a), ("b", b), ("a", a_again)], (-2, 2))
    assert [change["low"], change["high"]] == pytest.approx([expected.low, expected.high])


@pytest.mark.slow
def test_table_escapes_labels_and_marks_caveats(scored_workspace):
    markdown, latex, table = (
        scored_workspace.get_table_path("main", s).read_text() for s in (".md", ".tex", ".csv")
    )
    assert r"| =A\|b\_\$ \<i\> † |" in markdown
    assert r"=A\textbar{}b\_\$ \textless{}i\textgreater{} \dag{} &" in latex
    assert "score,'=A|b_$ <i>," in table
    assert all("not the paper's starting weights" in text for text in (markdown, latex, table))
    assert latex.isascii()


@pytest.mark.slow
def test_published_rows_require_the_same_dataset_and_protocol(scored_workspace):
    markdown = scored_workspace.get_table_path("main", ".md").read_text()
    assert "| STAViS, published (a) | 0.6086 | 3.18 |" in markdown
    assert "different videos or splits of avad than the published" in markdown
    assert (
        read_published_rows(None, ["avad"], "standard")
        == read_published_rows(None, ["hevc"], "stavis")
        == []
    )
    assert {row["set"] for row in read_published_rows(None, ["diem_original"], "standard")} == {
        "bak-2"
    }


def test_published_rows_match_the_papers():
    papers = Path(__file__).parents[3] / "shared" / "papers"
    if not papers.is_dir():
        pytest.skip("the papers are not in ../shared/papers")
    text = "".join(paper.read_text() for paper in papers.iterdir())
    rows = pl.read_csv(PUBLISHED_FILE, infer_schema=False).fill_null("-")
    counts = {"ning-1": 6, "ning-2": 9, "later-models": 11, "bak-1": 6, "bak-2": 14, "bak-3": 8}
    assert dict(rows.group_by("set").agg(pl.col("model").n_unique()).rows()) == counts
    for sets, columns in {
        ("ning-1", "ning-2"): ["cc", "nss", "auc_judd", "sauc", "sim"],
        ("bak-2", "bak-3"): ["auc_judd", "sauc", "cc", "nss", "chi2", "ncc"],
    }.items():
        figures = rows.filter(pl.col("set").is_in(sets)).select(columns).rows()
        assert [row for row in figures if "\t".join(row) not in text] == []


@pytest.mark.slow
def test_table_stage_depends_on_every_seed(scored_workspace):
    pipeline.sync_pipeline(scored_workspace)
    stages = read_yaml(scored_workspace.root / "dvc.yaml")["stages"]
    assert stages["train-net-fold-2-seed-5"]["cmd"] == "avgaze train net --fold 2 --seed 5"
    assert "runs/net/fold-2-seed-5/videos.csv" in stages["table-main"]["deps"]
    with pytest.raises(AvgazeError) as caught:
        invoke_command(scored_workspace, "train net")
    assert caught.value.expected == "one of the seeds 4, 5"


@pytest.mark.parametrize(
    ("change", "comparable"),
    [({}, True), ({"folds": (1,)}, False), ({"test": (), "test_whole": ("avad",)}, False)],
)
@pytest.mark.slow
def test_is_tested_on_requires_all_published_folds(scored_workspace, change, comparable):
    results = ExperimentResults(
        scored_workspace,
        "sr",
        load_params(scored_workspace).experiments["sr"].model_copy(update=change),
    )
    assert not results.is_tested_on("avad", "1 2 3")  # The replica's fold lists differ.
    for evaluation in results.evaluations.values():
        evaluation["whole_and_as_published"] = ["avad"]
    assert results.is_tested_on("avad", "1 2 3") == comparable


@pytest.mark.slow
def test_evaluate_and_table_reject_a_run_with_changed_settings(scored_workspace, tmp_path):
    workspace = Workspace(shutil.copytree(scored_workspace.root, tmp_path / "copy", symlinks=True))
    replace_text(workspace.params_path, "name: sr", "name: pqft")
    for command in ("evaluate sr --fold 1", "table main"):
        with pytest.raises(AvgazeError) as caught:
            invoke_command(workspace, command)
        assert caught.value.expected.endswith('model.name = "pqft"')
        assert caught.value.actual.endswith('model.name = "sr"')


@pytest.mark.slow
def test_table_rejects_scores_of_a_different_protocol(scored_workspace):
    params = load_params(scored_workspace)
    other = {
        name: experiment.model_copy(update={"protocol": "standard"})
        for name, experiment in params.experiments.items()
    }
    with pytest.raises(AvgazeError) as caught:
        write_table(scored_workspace, "main", params.tables["main"], other)
    assert caught.value.actual.endswith('protocol = "stavis"')
    assert caught.value.fix == "run `avgaze evaluate net --fold 1 --seed 4`"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Spectral: sr", "Spectral: sr, Other: nett", "did you mean 'net'"),
        (", protocol: stavis}", "}", "rows of one protocol"),
        ("Spectral: sr", "Spectral: {a: sr}", "all rows as"),
        ("[cc, nss]", "[cc, auc]", "auc_judd"),
        (
            "test: [avad], folds",
            "test: [avad], test_whole: [avad], folds",
            "not under `train` or `test`",
        ),
        ("    train: [avad]\n", "", "datasets under `train`"),
        ("{name: sr}", "{name: observers}", "needs gaze points"),
        ("avad", "hevc", "ship density maps"),
    ],
)
def test_load_params_rejects_inconsistent_table_settings(tmp_path, old, new, message):
    workspace = create_workspace(tmp_path, PARAMS.replace(old, new))
    with pytest.raises(AvgazeError, match=message):
        load_params(workspace)
