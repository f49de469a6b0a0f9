"""End-to-end tests of `avgaze add`, including the commands in the tutorial."""

import json
import re
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

import polars as pl
import pytest

from avgaze.config.dataset import DatasetSettings
from avgaze.config.declaration import SimulationSettings
from avgaze.config.params import load_params
from avgaze.core.errors import AvgazeError
from avgaze.core.run_id import RunId
from avgaze.core.workspace import Workspace
from avgaze.filesystem.hashing import hash_directory
from avgaze.preprocessing.fetch import simulation as simulate
from avgaze.preprocessing.gaze.releases import video_database
from avgaze.preprocessing.gaze.trackers import reader as tracker_reader
from avgaze.preprocessing.sources.source import Source
from tests.support.labs import write_files
from tests.support.media import write_test_video
from tests.support.workspaces import create_workspace, replace_text, run_command, run_ingest

pytestmark = pytest.mark.slow

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"
SCENES = SimulationSettings(videos=7, frames=16, observers=3, seed=5)
NAMES = ["007", "clip 1.5x", "Café", "=d", "e", "f", "g"]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Return a directory of simulated videos with unusual names, and their gaze table."""
    directory, tables = tmp_path_factory.mktemp("scenes"), []
    for scene, name in zip(simulate.list_video_names(SCENES), NAMES, strict=True):
        simulate.write_video(SCENES, scene, directory / f"{name}.mp4")
        tables.append(simulate.simulate_gaze(SCENES, scene).with_columns(video=pl.lit(name)))
    return directory, pl.concat(tables)


def write_lab(scenes, directory, names):
    """Write the videos `names` and one gaze table for them into `directory`, and return it."""
    video_directory, gaze = scenes
    (directory / "videos").mkdir(parents=True, exist_ok=True)
    for name in names:
        shutil.copy(video_directory / f"{name}.mp4", directory / "videos")
    gaze.filter(pl.col("video").is_in(names)).write_csv(directory / "gaze.csv")
    return directory


@pytest.fixture
def lab(scenes, tmp_path):
    """Return a directory with three videos and one gaze table."""
    return write_lab(scenes, tmp_path / "lab", ["007", "Café", "e"])


def run_add(name, **options):
    from avgaze.flows.add import add  # Prefect reads its settings when it is imported.

    return add(name, **options)


def add_lab(workspace, lab, name="lab", gaze="gaze.csv", **options):
    return run_add(
        name, videos=lab / "videos", gaze=lab / gaze, workspace=workspace.root, **options
    )


def read_workspace_state(workspace):
    """Return the contents of all files and links, except the task cache."""
    paths = (path for path in workspace.root.rglob("*") if ".avgaze" not in path.parts)
    return {
        path: path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        for path in paths
    }


def test_add_needs_no_options_for_plain_table_and_reuses_results_for_new_video(
    workspace, scenes, tmp_path, capsys
):
    lab = write_lab(scenes, tmp_path / "lab", NAMES[:-1])
    before = hash_directory(lab)
    result = add_lab(workspace, lab)
    assert hash_directory(lab) == before
    assert re.search(r"clip 1\.5x \(\d+x\d+\): 3 observers", capsys.readouterr().out)
    assert result.experiments == ["lab", "lab-centre"]
    assert "train-lab-fold-1" in (workspace.root / "dvc.yaml").read_text()
    splits = pl.read_parquet(result.shards / "splits.parquet")
    assert set(splits["video"]) == set(NAMES) - {"g"}
    assert splits.group_by("fold", "role").len().height == 9

    shutil.copy(scenes[0] / "g.mp4", lab / "videos")
    scenes[1].sort("video", descending=True, maintain_order=True).write_csv(lab / "gaze.csv")
    replace_text(workspace.params_path, "train: [lab]", "train: [lab]  # User comment.")
    run_add("lab", workspace=workspace.root)
    assert "reused the cached results of 6 videos" in capsys.readouterr().err
    assert (
        pl.read_parquet(result.shards / "splits.parquet")
        .filter(pl.col("video") != "g")
        .equals(splits)
    )
    assert "# User comment." in workspace.params_path.read_text()


def convert_to_one_based_frames(lab):
    """Return options for a study whose `first_frame` and `sigma_degrees` must be inferred."""
    gaze = pl.read_csv(lab / "gaze.csv", schema_overrides={"video": pl.String})
    for (observer,), rows in gaze.with_columns(pl.col("frame") + 1).group_by("observer"):
        write_files(lab, {f"gaze/{observer}.csv": rows.write_csv()})
    screen = (simulate.WIDTH, simulate.HEIGHT)
    return {"screen": screen, "screen_cm": (40, 30), "distance_cm": 60}


def convert_to_mixed_clocks(lab):
    """Return options for a study whose `clock` must be inferred, as only one file has frames."""
    gaze = pl.read_csv(lab / "gaze.csv", schema_overrides={"video": pl.String})
    gaze = gaze.with_columns(time_ms=pl.col("frame") * 40 + 20)
    for index, rows in enumerate(gaze.partition_by("observer")):
        write_files(lab, {f"gaze/{index}.csv": (rows.drop("frame") if index else rows).write_csv()})
    return {}


@pytest.mark.parametrize(
    ("convert_gaze", "inferred_lines"),
    [
        (convert_to_one_based_frames, ["first_frame: 1", "sigma_degrees: 1"]),
        (convert_to_mixed_clocks, ["clock: picture"]),
    ],
)
def test_add_parses_each_gaze_file_once_and_stores_same_bytes_as_ingest(
    workspace, lab, monkeypatch, convert_gaze, inferred_lines
):
    options, parse_counts, scanned_sources = convert_gaze(lab), Counter(), []
    read_gaze_file, scan_files = tracker_reader.read_gaze_file, Source.scan_files

    def count_parse(path, *arguments):
        parse_counts[path.name] += 1
        return read_gaze_file(path, *arguments)

    def count_scan(source):
        scanned_sources.append(source.dataset)
        scan_files(source)

    monkeypatch.setattr(tracker_reader, "read_gaze_file", count_parse)
    monkeypatch.setattr(Source, "scan_files", count_scan)
    result = add_lab(workspace, lab, gaze="gaze", **options)
    assert parse_counts == {path.name: 1 for path in (lab / "gaze").iterdir()}
    assert scanned_sources == ["lab"]
    assert all(line in result.declaration.read_text() for line in inferred_lines)

    expected_digest = hash_directory(result.shards)
    shutil.rmtree(result.shards)
    shutil.rmtree(workspace.state_directory / "work")
    run_ingest(workspace, "lab", load_params(workspace).datasets["lab"])
    assert hash_directory(result.shards) == expected_digest


def test_add_writes_identical_shards_for_other_csv_dialects(workspace, lab):
    def compute_output_digests():
        shutil.rmtree(workspace.state_directory / "work", ignore_errors=True)
        directory = add_lab(workspace, lab).shards
        return json.loads((directory / "manifest.json").read_text())["outputs"]

    expected_digests, text = compute_output_digests(), (lab / "gaze.csv").read_text()
    head, body = text.split("\n", 1)
    body = re.sub(r"(\d)\.(\d+[;\n])", r"\1,\2", body.replace(",", ";"))
    saved = f"\ufeffStudy 2\n\n{head.upper().replace(',', ';')}\n\n{body};;;;\n"
    for content in (saved.replace("\n", "\r\n"), text.replace(",", "\t")):
        write_files(lab, {"gaze.csv": content})
        assert compute_output_digests() == expected_digests


def test_add_leaves_workspace_unchanged_on_error(workspace, lab):
    def assert_rejected(message, **options):
        before = read_workspace_state(workspace)
        with pytest.raises(AvgazeError, match=message):
            add_lab(workspace, lab, **options)
        assert read_workspace_state(workspace) == before

    assert_rejected("no such file", gaze="gaze.txt")
    assert_rejected("built in", name="hevc")
    assert_rejected("letters, digits", name="../lab")
    assert_rejected("centre, fit, stretch", placement="middle")
    assert_rejected("did you mean 'Café'", test=["Cafe"])
    assert_rejected("for --test-only, an experiment", test_only=True)
    write_test_video(lab / "videos" / "h.mp4")
    assert_rejected(rf"{re.escape(str(lab))}/gaze\.csv\n.*gaze for h\n(.|\n)*--without")

    add_lab(workspace, lab, without=["h"])
    video_bytes = bytearray((lab / "videos" / "e.mp4").read_bytes())
    video_bytes[2000:6000] = bytes(4000)
    (lab / "videos" / "e.mp4").write_bytes(video_bytes)
    assert_rejected(r"lab/videos/e\.mp4(.|\n)*accept_damage", origin="bottom_left")
    shutil.copy(lab / "gaze.csv", lab / "other.csv")
    assert_rejected("experiments on other files", gaze="other.csv")


def test_add_fails_if_declaration_is_edited_while_gaze_is_read(workspace, lab, monkeypatch):
    declaration_path = workspace.declaration_directory / "lab.yaml"
    read_gaze_file = tracker_reader.read_gaze_file

    def edit_and_read(*arguments):
        time.sleep(0.05)  # Longer than the resolution of file timestamps.
        declaration_path.write_text(declaration_path.read_text() + "sigma: 0.1\n")
        return read_gaze_file(*arguments)

    monkeypatch.setattr(tracker_reader, "read_gaze_file", edit_and_read)
    with pytest.raises(AvgazeError) as error:
        add_lab(workspace, lab)
    assert error.value.subject == str(declaration_path)
    assert "sigma: 0.1" in declaration_path.read_text()


def test_add_rejects_directory_that_contains_workspace(lab):
    workspace = create_workspace(lab / "videos" / "study", "")
    with pytest.raises(AvgazeError, match="does not contain the workspace"):
        add_lab(workspace, lab)


def test_add_registers_no_experiment_until_misalignment_is_corrected(
    workspace, real_data, tmp_path
):
    source = real_data / "hevc"
    # With only two of these videos, the audit is inconclusive.
    videos = ["BasketballPass", "BQSquare", "RaceHorsesD", "BlowingBubbles"]
    rows = video_database.read_gaze_file(source / "video_database.mat").rows
    rows.filter(pl.col("video").is_in(videos)).with_columns(y=240 - pl.col("y")).write_csv(
        tmp_path / "gaze.csv"
    )
    (tmp_path / "videos").mkdir()
    for video in videos:
        (tmp_path / "videos" / f"{video}.avi").symlink_to(source / "videos" / f"{video}.avi")
    with pytest.raises(AvgazeError, match=r"accept_findings: \[flip_y\]"):
        add_lab(workspace, tmp_path)
    assert workspace.get_shard_directory("lab").exists()
    assert not load_params(workspace).experiments
    assert run_add("lab", workspace=workspace.root, origin="bottom_left").experiments


def test_add_reads_lund2013_with_documented_reader(workspace, real_data):
    (code,) = re.findall(r"```python\n(# read_lund\.py.*?)```", TUTORIAL.read_text(), re.DOTALL)
    write_files(workspace.root, {"read_lund.py": code})
    result = run_add(
        "lund",
        workspace=workspace.root,
        videos=real_data / "lund2013/Stimuli/videos",
        gaze=real_data / "lund2013/annotated_data/**/{observer}_video_{video}_labelled_RA.mat",
        reader=f"{workspace.root}/read_lund.py:read",
        screen=(1024, 768),
        placement="centre",
        screen_cm=(38, 30),
        distance_cm=67,
    )
    points = pl.read_parquet(result.shards / "fixations.parquet")
    assert set(points["observer"]) == {"TL30", "TL32", "TL44", "UL23", "UL27", "UL31"}
    # The athlete enters at the left edge at 3.5 s, and leaves at the right at 5 s.
    path = [points.filter(frame=frame)["x"].median() for frame in (95, 105, 115, 122)]
    assert path == sorted(path) and path[0] < 0.4 and path[-1] > 0.85
    # A degree at 67 cm is 1.169 cm, and 720 of the screen's 1024 pixels are 26.72 cm.
    sigma = json.loads((result.shards / "manifest.json").read_text())["sigma"]
    assert (sigma, result.experiments) == (pytest.approx(0.0438, abs=1e-4), [])


def format_asc(gaze, size):
    """Return one observer's ASC file: a 1280x1024 screen, one trial per video, 250 Hz."""
    lines = ["** CONVERTED FROM s.edf", "MSG\t0 DISPLAY_COORDS 0 0 1279 1023"]
    width, height = size
    for trial, ((video,), rows) in enumerate(gaze.group_by("video", maintain_order=True), 1):
        start = 10_000 * trial
        lines += [f"MSG\t{start - 900} TRIALID {trial}", "SAMPLES\tGAZE\tRIGHT\tRATE\t250.00"]
        lines += [f"{start - 500}\t640.0\t512.0\t900.0\t...", f"MSG\t{start + 7} 7 SYNCTIME"]
        for frame, x, y in rows.drop_nulls().select("frame", "x", "y").rows():
            position = f"{x + 640 - width / 2:.3f}\t{y + 512 - height / 2:.3f}"
            lines += [
                f"{start + 40 * frame + ms}\t{position}\t900.0\t..." for ms in range(0, 40, 4)
            ]
        lines.append(f"MSG\t{start + 3000} !V TRIAL_VAR video_file {video}.mp4")
    return "\n".join(lines)


def shorten_training(workspace):
    """Reduce the experiments in params.yaml to one step of training on small frames."""
    text = workspace.params_path.read_text()
    values = {"epochs": 1, "clips_per_segment": 2, "frame_width": 56, "frame_height": 56}
    for key, value in values.items():
        text, match_count = re.subn(rf"\b{key}: \d+", f"{key}: {value}", text)
        assert match_count, key
    workspace.params_path.write_text(text)


def test_tutorial_commands_produce_scores_from_tracker_export(scenes, tmp_path):
    names = NAMES[:3]
    write_lab(scenes, tmp_path / "lab", names)
    write_lab(scenes, tmp_path / "pilot", ["g"])
    gaze = scenes[1].filter(pl.col("video").is_in(names))
    for (observer,), rows in gaze.group_by("observer"):
        write_files(
            tmp_path,
            {f"lab/eyelink/{observer}.asc": format_asc(rows, (simulate.WIDTH, simulate.HEIGHT))},
        )
    tutorial = TUTORIAL.read_text()
    add_commands, *later_commands = re.findall(r"```sh\n(.*?)```", tutorial, re.DOTALL)
    (script,) = re.findall(r"```python\n(# add_pilot\.py.*?)```", tutorial, re.DOTALL)
    run_command(tmp_path, "bash", "-e", "-c", add_commands)
    workspace = Workspace(tmp_path / "study")
    write_files(workspace.root, {"add_pilot.py": script})
    shorten_training(workspace)
    output = run_command(workspace.root, "bash", "-e", "-c", "".join(later_commands))

    points = pl.read_parquet(workspace.get_shard_directory("lab") / "fixations.parquet")
    joined = points.join(gaze, on=["video", "observer", "frame"], suffix="_true")
    assert joined.height == points.height > 0.9 * gaze.height
    assert (joined["x"] * simulate.WIDTH - joined["x_true"]).abs().max() < 0.001
    (fold,) = load_params(workspace).experiments["lab"].folds
    assert "cc" in json.loads(
        (workspace.get_run_directory(RunId("lab", fold)) / "metrics.json").read_text()
    )
    assert "| Centre" in output

    assert output.count(f"Running stage 'train-lab-fold-{fold}'") == 1
    assert output.count(f"Running stage 'evaluate-lab-fold-{fold}'") == 1
    assert "stage 'train-pilot" not in output
    scores = pl.read_parquet(
        workspace.get_run_directory(RunId("pilot-lab", fold)) / "scores.parquet"
    )
    assert scores.select("dataset", "video").unique().rows() == [("pilot", "g")]
    assert "pilot-centre" not in run_add("pilot", workspace=workspace.root).experiments
    assert "up to date" in run_command(workspace.root, "dvc", "status", "table-lab", "--with-deps")


@pytest.mark.parametrize("killed_function", ["DeclarationFile.update_keys", "edit_settings"])
def test_add_completes_on_rerun_after_kill(workspace, lab, tmp_path, killed_function):
    """The kill comes between the links and the declaration, or after the shards are written."""
    program = f"""
import os, avgaze.flows.add as flow
flow.{killed_function} = lambda *_, **__: os.kill(os.getpid(), 9)
flow.add("lab", videos={str(lab / "videos")!r}, gaze={str(lab / "gaze.csv")!r})
"""
    run_command(workspace.root, sys.executable, "-c", program, expect_success=False)
    assert (workspace.get_raw_directory("lab") / "videos").is_symlink()
    assert workspace.params_path.read_text() == ""

    uninterrupted = create_workspace(tmp_path / "uninterrupted", "")
    actual, expected = add_lab(workspace, lab), add_lab(uninterrupted, lab)
    assert hash_directory(actual.shards) == hash_directory(expected.shards)
    for name in ("flows/datasets/lab.yaml", "params.yaml", "dvc.yaml"):
        assert (workspace.root / name).read_text() == (uninterrupted.root / name).read_text()
    assert list(workspace.state_directory.glob("undo/*")) == []


def test_add_names_missing_directory_whose_path_is_not_utf8(workspace):
    with pytest.raises(AvgazeError, match=r"caf\\udce9"):
        run_add("lab", videos="caf\udce9", gaze="gaze.csv", workspace=workspace.root)


def test_add_requires_first_frame_after_kill_during_parsing(workspace, lab):
    gaze = pl.read_csv(lab / "gaze.csv", schema_overrides={"video": pl.String})
    gaze.filter(pl.col("frame") > 0).write_csv(lab / "gaze.csv")  # Neither frame 0 nor frame N.
    program = f"""
import os, avgaze.flows.add as flow
flow.infer_declaration = lambda *_: os.kill(os.getpid(), 9)
flow.add("lab", videos={str(lab / "videos")!r}, gaze={str(lab / "gaze.csv")!r})
"""
    run_command(workspace.root, sys.executable, "-c", program, expect_success=False)
    with pytest.raises(AvgazeError, match="neither frame 0 nor frame N"):
        run_ingest(workspace, "lab", DatasetSettings())
    with pytest.raises(AvgazeError, match="neither frame 0 nor frame N"):
        run_add("lab", workspace=workspace.root)
    run_add("lab", workspace=workspace.root, first_frame=1)
    assert [path.name for path in workspace.declaration_directory.iterdir()] == ["lab.yaml"]


@pytest.mark.parametrize(
    "user_path", ["flows/datasets/lab.yaml", "flows/datasets/lab.py", "data/raw/lab/videos"]
)
def test_add_rollback_keeps_files_created_by_user(workspace, lab, monkeypatch, user_path):
    moved = lab / ("videos" if user_path.endswith("videos") else "gaze.csv")

    def move_in_and_fail(*_, **__):
        time.sleep(0.05)  # Longer than the resolution of file timestamps.
        (workspace.root / user_path).unlink(missing_ok=True)
        moved.rename(workspace.root / user_path)
        raise KeyboardInterrupt

    monkeypatch.setattr("avgaze.flows.add.ingest_inventory", move_in_and_fail)
    with pytest.raises(KeyboardInterrupt):
        add_lab(workspace, lab)
    assert (workspace.root / user_path).exists()
