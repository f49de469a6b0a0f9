import shutil

import cv2
import numpy as np
import pytest

from avgaze.artifacts import code_dependencies
from avgaze.artifacts.task_cache import TaskCache
from avgaze.config.optical_flow import FlowSettings
from avgaze.core.errors import AvgazeError
from avgaze.core.executor import run_sequentially
from avgaze.core.workspace import PACKAGE_DIRECTORY, Workspace
from avgaze.filesystem.hashing import hash_directory
from avgaze.preprocessing.optical_flow import chunks
from avgaze.preprocessing.optical_flow.shards import compute_video_flow
from avgaze.preprocessing.optical_flow.stage import run_optical_flow_stage
from avgaze.preprocessing.shards.reader import StoredDataset, StoredFlow
from tests.support.media import H264, run_ffmpeg_command, write_test_video
from tests.support.workspaces import (
    USER_DECLARATION,
    create_workspace,
    run_ingest,
)

SIZE = (128, 96)


@pytest.fixture(scope="module")
def panning_template(tmp_path_factory):
    """A texture that moves 3 pixels right and 2 up on each frame."""
    workspace = create_workspace(tmp_path_factory.mktemp("panning"), "", lab=USER_DECLARATION)
    source = workspace.get_raw_directory("lab")
    source.mkdir(parents=True)
    noise = np.random.default_rng(0).integers(0, 255, (24, 32), np.uint8)
    texture = cv2.resize(noise, SIZE, interpolation=cv2.INTER_CUBIC)
    frames = np.array([np.roll(texture, (-2 * n, 3 * n), axis=(0, 1)) for n in range(3)])
    raw = ("-f", "rawvideo", "-pix_fmt", "gray", "-s", "128x96", "-i", "pipe:0")
    run_ffmpeg_command(*raw, *H264, "-crf", 5, source / "pan.mp4", stdin=frames.tobytes())
    (source / "gaze.csv").write_text("video,observer,frame,x,y\npan,1,0,5,5")
    run_ingest(workspace, "lab")
    return workspace


@pytest.fixture
def panning_workspace(panning_template, tmp_path):
    return Workspace(shutil.copytree(panning_template.root, tmp_path / "workspace"))


def compute_flow(workspace, **overrides):
    settings = FlowSettings(width=128, height=96, **overrides)
    run_optical_flow_stage(workspace, "lab", settings, run_sequentially)
    dataset = StoredDataset(workspace.get_shard_directory("lab"))
    return StoredFlow(workspace.get_flow_directory("lab"), dataset)


@pytest.mark.parametrize("method", ["dis", "deepflow"])
def test_flow_has_documented_direction_units_and_zero_first_frame(panning_workspace, method):
    flow = compute_flow(panning_workspace, method=method, bound_px=10)
    assert not flow.read_field("pan", 0, SIZE).any()
    inner_px = 10 * flow.read_field("pan", 2, SIZE)[16:-16, 16:-16]
    np.testing.assert_allclose(inner_px.mean(axis=(0, 1)), (3, -2), atol=0.1)
    assert flow.manifest["totals"] == {"fields": 3, "clipped_values": 0, "clipped_share": 0}


def test_flow_manifest_counts_clipped_values(panning_workspace):
    flow = compute_flow(panning_workspace, bound_px=2.5)
    assert np.median(flow.read_field("pan", 1, SIZE)[..., 0]) == 1
    # Only u is clipped, in two of the three fields.
    assert flow.manifest["totals"]["clipped_share"] == pytest.approx(1 / 3, abs=0.03)


@pytest.mark.parametrize("method", ["dis", "deepflow"])
def test_flow_bytes_do_not_depend_on_chunk_size(panning_workspace, monkeypatch, method):
    def hash_flow():
        shutil.rmtree(panning_workspace.state_directory)
        return hash_directory(compute_flow(panning_workspace, method=method, bound_px=2).directory)

    expected = hash_flow()
    monkeypatch.setattr(chunks, "_FRAMES_PER_CHUNK", 1)
    assert hash_flow() == expected


def test_flow_resumes_inside_a_video(panning_workspace, monkeypatch):
    monkeypatch.setattr(chunks, "_FRAMES_PER_CHUNK", 2)
    task_names, written_chunks = [], []

    def write_chunk(dataset, video, frames, *arguments):
        written_chunks.append(frames)
        if len(written_chunks) == 2:
            raise KeyboardInterrupt
        return chunks.write_chunk(dataset, video, frames, *arguments)

    def record_tasks(label, task, sizes):
        task_names.append(list(sizes))
        return run_sequentially(label, task, sizes)

    monkeypatch.setattr("avgaze.preprocessing.optical_flow.shards.write_chunk", write_chunk)
    arguments = panning_workspace, "lab", FlowSettings(width=128, height=96), record_tasks
    with pytest.raises(KeyboardInterrupt):
        run_optical_flow_stage(*arguments)
    for _ in range(2):
        run_optical_flow_stage(*arguments)
    assert written_chunks == [range(2), range(2, 3), range(2, 3)]
    assert task_names[1:] == [["pan 0-1", "pan 2-2"], ["pan"], [], ["pan"]]
    cache_directory = panning_workspace.get_task_cache_directory("optical-flow-lab")
    assert len(list(cache_directory.iterdir())) == 1


def test_stored_flow_rejects_flow_of_changed_frames(panning_workspace):
    compute_flow(panning_workspace)
    write_test_video(panning_workspace.get_raw_directory("lab") / "pan.mp4", 3)
    with pytest.raises(AvgazeError, match="avgaze optical-flow lab"):
        StoredFlow(
            panning_workspace.get_flow_directory("lab"), run_ingest(panning_workspace, "lab")
        )


@pytest.mark.parametrize(
    ("edited_file", "is_reused"),
    [
        ("preprocessing/media/flow_estimator.py", False),
        ("preprocessing/optical_flow/chunks.py", False),
        ("preprocessing/optical_flow/shards.py", False),
        ("preprocessing/shards/reader.py", False),
        ("preprocessing/shards/writer.py", False),
        ("training/train.py", True),
    ],
)
def test_flow_cache_key_covers_code_that_affects_output(
    panning_template, tmp_path, monkeypatch, edited_file, is_reused
):
    dataset = StoredDataset(panning_template.get_shard_directory("lab"))
    settings, cache = FlowSettings(width=128, height=96, method="dis"), TaskCache(tmp_path)
    compute_video_flow(dataset, "pan", settings, cache)

    edited_path, hash_file = PACKAGE_DIRECTORY / edited_file, code_dependencies.hash_file
    assert edited_path.is_file()
    monkeypatch.setattr(
        code_dependencies,
        "hash_file",
        lambda path: "edited" if path == edited_path else hash_file(path),
    )
    code_dependencies.compute_code_digest.cache_clear()
    try:
        assert compute_video_flow(dataset, "pan", settings, cache).is_reused == is_reused
    finally:
        code_dependencies.compute_code_digest.cache_clear()
