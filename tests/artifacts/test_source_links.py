"""Links to a user's files: under unusual names, and after a directory is moved."""

import shutil
from pathlib import Path

import pytest

from avgaze.artifacts.dvc_files import read_stages
from avgaze.config.declaration_loader import load_declaration
from avgaze.core.errors import AvgazeError
from avgaze.core.workspace import Workspace
from avgaze.pipeline.sync import sync_pipeline
from avgaze.verification.dvc_lock import DvcLock
from avgaze.verification.verify import verify_workspace
from tests.support.linked_datasets import PARAMS, ingest_linked_dataset, link_dataset, write_gaze
from tests.support.media import write_test_video
from tests.support.workspaces import create_workspace, run_command

READER = "import polars\n\ndef read(path):\n    return polars.read_csv(path.read_bytes())\n"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    for video in "ab":
        write_test_video(directory / "videos" / f"{video}.mp4", 3, scene=video)
    write_gaze(directory / "et" / "P1.csv")
    return directory


@pytest.fixture
def project(sources, tmp_path):
    return shutil.copytree(sources, tmp_path / "project")


def has_intact_links(root):
    """Return whether the links resolve without a repair by avgaze, as DVC sees them."""
    directory = Workspace(root).get_raw_directory("lab")
    return (directory / "videos" / "a.mp4").exists() and (directory / "gaze" / "P1.csv").exists()


@pytest.mark.parametrize("name", ["${a.b[} \\${x} {frame}", "[1] *? {a,b}", "a: #b '\"&!%d"])
def test_ingest_reads_names_with_special_characters(project, name):
    workspace, video = create_workspace(project / "study", PARAMS), f"clip {name}"
    videos = (project / "videos").rename(project / f"videos {name}")
    (videos / "a.mp4").rename(videos / f"{video}.mp4")
    quoted = '"' + video.replace('"', '""') + '"'
    table = write_gaze(project / f"et {name}" / f"P {name}.csv", videos=[quoted, "b"])
    link_dataset(workspace, videos, table)
    assert set(ingest_linked_dataset(workspace).read_observers(video)) == {f"P {name}"}
    assert verify_workspace(workspace).faults == []


@pytest.mark.slow
def test_dvc_watches_paths_that_look_like_interpolation(project):
    gaze, reader, weights = "P ${x}.csv", "read ${x.y[}.py", "${weights}.pth"
    params = PARAMS + f"weights: {{soundnet: '{weights}'}}\n"
    params = params.replace("{name: centre}", "{name: audio_visual, audio_weights: soundnet}")
    text = f"source: lab\nvideos: videos\ngaze: {{file: '{gaze}', reader: '{reader}:read'}}\n"
    workspace = create_workspace(project / "study", params, lab=text)
    shutil.copytree(project / "videos", workspace.get_raw_directory("lab") / "videos")
    write_gaze(workspace.get_raw_directory("lab") / gaze)
    for path in (reader, weights, "data/weights/soundnet", "provenance/weights-soundnet.json"):
        (workspace.root / path).parent.mkdir(exist_ok=True, parents=True)
        (workspace.root / path).write_text(READER)
    run_command(workspace.root, "dvc", "init", "--no-scm")
    ingest_linked_dataset(workspace)
    sync_pipeline(workspace)
    workspace.settings_check_path.write_text("dvc.yaml matched params.yaml\n")
    run_command(
        workspace.root, "dvc", "commit", "--force", "fetch-lab", "ingest-lab", "weights-soundnet"
    )
    stages = read_stages(workspace.root / "dvc.lock").values()
    locked = {dependency["path"] for stage in stages for dependency in stage["deps"]}
    assert {f"data/raw/lab/{gaze}", reader, weights} < locked
    assert all(stage.matches_definition for stage in DvcLock(workspace).stages.values())


@pytest.mark.parametrize(
    ("workspace_path", "prefix", "gaze"),
    [("study", None, "et/P1.csv"), ("study", "..", "et/*.csv"), ("work/study", "../..", "et")],
)
def test_links_survive_moving_the_project(project, monkeypatch, workspace_path, prefix, gaze):
    workspace = create_workspace(project / workspace_path, PARAMS)
    monkeypatch.chdir(workspace.root)
    base = Path(prefix or project)
    link_dataset(workspace, base / "videos", base / gaze)
    (project.parent / "archive").mkdir()
    assert has_intact_links(project.rename(project.parent / "archive" / "old") / workspace_path)


@pytest.mark.parametrize("is_in_home", [False, True])
def test_links_to_distant_sources_survive_moving_the_workspace(project, monkeypatch, is_in_home):
    if is_in_home:
        monkeypatch.setenv("HOME", str(project))
    root = project / "study" if is_in_home else project.parent / "work" / "study"
    link_dataset(create_workspace(root, PARAMS), project / "videos", project / "et")
    assert has_intact_links(root.rename(project.parent / "moved"))


def test_pattern_matches_braces_without_alternatives_literally(project):
    write_gaze(project / "et" / "${x} P2.csv")
    workspace = create_workspace(project / "study", PARAMS)
    link_dataset(workspace, project / "videos", project / "et" / "${x} {observer}.csv")
    assert set(ingest_linked_dataset(workspace).read_observers("a")) == {"P2"}


@pytest.mark.parametrize("repair", [link_dataset, sync_pipeline])
def test_links_are_repaired_after_the_workspace_alone_has_moved(project, repair):
    link_dataset(
        create_workspace(project / "study", PARAMS), project / "videos", project / "et" / "P1.csv"
    )
    root = (project / "study").rename(project.parent / "moved")
    assert not has_intact_links(root)
    repair(Workspace(root))
    assert has_intact_links(root)


@pytest.mark.parametrize("moved", ["videos", "et"])
def test_broken_link_error_names_the_command_that_repairs_it(project, moved):
    workspace = create_workspace(project / "study", PARAMS)
    link_dataset(workspace, project / "videos", project / "et" / "P1.csv")
    expected = ingest_linked_dataset(workspace).digest
    paths = {name: project / name for name in ("videos", "et")}
    paths[moved] = paths[moved].rename(project / "elsewhere")
    command = "`avgaze add lab --videos DIR --gaze PATH`"
    with pytest.raises(AvgazeError) as caught:
        ingest_linked_dataset(workspace)
    assert caught.value.actual.endswith("does not exist")
    assert command in caught.value.fix
    assert command in verify_workspace(workspace).to_text()
    link_dataset(workspace, paths["videos"], paths["et"] / "P1.csv")
    assert ingest_linked_dataset(workspace).digest == expected


def test_ingest_suggests_linking_without_the_local_record(project):
    workspace = create_workspace(project / "study", PARAMS)
    link_dataset(workspace, project / "videos", project / "et" / "*.csv")
    shutil.rmtree(workspace.get_raw_directory("lab"))
    with pytest.raises(AvgazeError, match="avgaze add lab --videos DIR --gaze PATH"):
        ingest_linked_dataset(workspace)


def test_add_replaces_excluded_videos_and_keeps_accepted_files_on_rerun(project):
    workspace = create_workspace(project / "study", PARAMS)
    first_id, second_id = (f"sha256:{digit * 16}" for digit in "01")
    paths = project / "videos", project / "et"
    link_dataset(workspace, *paths, without=["007", "b"], accept_unusable_files=[first_id])
    link_dataset(workspace, without=["c", "b"], accept_unusable_files=[second_id])
    declaration = load_declaration(workspace, "lab")
    assert declaration.without == ("c", "b")
    assert declaration.accept_unusable_files == (first_id, second_id)


def test_error_for_a_deleted_excluded_video_names_the_declaration(project):
    workspace = create_workspace(project / "study", PARAMS)
    link_dataset(workspace, project / "videos", project / "et", without=["a"])
    (project / "videos" / "a.mp4").unlink()
    with pytest.raises(AvgazeError, match="remove it from `without` in the declaration"):
        ingest_linked_dataset(workspace)
