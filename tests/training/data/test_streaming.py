"""`stream_batches`, against `load_batches` on the same shards."""

import os
import re
import shutil
import sys
import textwrap
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from avgaze.config.optical_flow import FlowSettings
from avgaze.core.errors import AvgazeError
from avgaze.training.batches import Inputs, load_batches, stream_batches
from avgaze.training.data.sampling import VideoClips
from avgaze.training.data.stream_plan import partition_for_rank, partition_for_worker
from tests.support.file_server import FileServer
from tests.support.media import run_ffmpeg_command, write_test_video
from tests.support.workspaces import (
    USER_DECLARATION,
    create_workspace,
    run_command,
    run_ingest,
    run_optical_flow,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:This (DataLoader will create|process .* is multi-threaded)"
)

INPUTS = Inputs(size=(32, 16), n_frames=16, sound=True, flow=True)
# `long` has two shards, of which the second starts at frame 2048.
FRAMES_WITH_GAZE = {
    "long": [*range(3), 31, 32, 700, *range(2030, 2070), 2099],
    "mute": range(70),
    "short": range(5),
    "uneven": range(0, 100, 3),
}
ALL_CLIPS = sorted((video, n) for video, frames in FRAMES_WITH_GAZE.items() for n in frames)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    workspace = create_workspace(tmp_path_factory.mktemp("lab"), "", lab=USER_DECLARATION)
    source = workspace.get_raw_directory("lab")
    write_test_video(source / "mute.mp4", 70, scene="mute")
    write_test_video(source / "short.mp4", 5, scene="short", beeps_s=[0.04])
    uneven = {"frame_time": "N/25+gt(N,40)/2", "beeps_s": [1.2, 3], "audio_span_s": (0, 5)}
    write_test_video(source / "uneven.mp4", 100, scene="uneven", **uneven)
    noise = ("-f", "lavfi", "-i", "anoisesrc=d=70:seed=0")
    run_ffmpeg_command(
        "-f", "lavfi", "-i", "testsrc2=64x32:rate=30:duration=70", *noise, source / "long.mp4"
    )
    rows = [f"{v},{o},{n},{n % 50 + o},{1 + 9 * o}" for v, n in ALL_CLIPS for o in range(1 + n % 3)]
    (source / "gaze.csv").write_text("\n".join(["video,observer,frame,x,y", *rows]))
    stored = run_ingest(workspace, "lab", split={"test": [], "val": []})
    assert len(stored.videos["long"].shards) == 2
    run_optical_flow(workspace, stored, FlowSettings(width=48, height=48))
    return workspace.root


@pytest.fixture
def data_server(root, monkeypatch):
    monkeypatch.setattr("avgaze.preprocessing.shards.http_storage.RETRY_DELAYS_S", (0, 0))
    with FileServer(root / "data") as server:
        yield server


def list_clips(batches):
    return [
        clip
        for batch in batches
        for clip in zip(batch["video"], batch["frame"].tolist(), strict=True)
    ]


def assert_equal_batches(actual, expected):
    for actual_batch, expected_batch in zip(actual, expected, strict=True):
        for key in ("dataset", "video"):
            assert actual_batch.pop(key) == expected_batch.pop(key)
        torch.testing.assert_close(actual_batch, expected_batch, rtol=0, atol=0, equal_nan=True)


def assert_stream_equals_load(root, inputs=INPUTS, **options):
    shared = {"batch_size": 7, "shuffle": False}
    assert_equal_batches(
        stream_batches("lab", inputs, **shared, **options),
        load_batches("lab", inputs, **shared, workspace=root),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"n_frames": 1, "sound_s": 1.6, "map_size": (20, 10)},
        {"n_frames": 75},
        {"n_frames": 0},
        {"n_frames": 3, "sound_s": 0.25},
        {"n_frames": 2, "sound": False, "flow": False},
    ],
    ids=str,
)
def test_unshuffled_stream_equals_load_batches_across_samples_and_shards(root, changes):
    assert_stream_equals_load(root, replace(INPUTS, **changes), workspace=root)


@pytest.mark.slow
def test_two_ranks_with_two_workers_yield_each_clip_once(root, tmp_path):
    """A script without a main guard, whose ranks would hang on unequal numbers of batches."""
    script = f"""
        import datetime, os
        import torch, torch.distributed as dist
        from avgaze.training.batches import Inputs, stream_batches

        child = os.fork()
        rank, timeout = int(child == 0), datetime.timedelta(seconds=120)
        store = dist.FileStore("store", 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
        options = dict(workspace={str(root)!r}, batch_size=4, num_workers=2, shuffle_buffer=20)
        batches = []
        for batch in stream_batches("lab", {INPUTS!r}, **options):
            dist.all_reduce(torch.ones(1))
            batches.append(batch)
        torch.save(batches, f"rank-{{rank}}.pt")
        dist.destroy_process_group()
        if child:
            os.waitpid(child, 0)
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    run_command(tmp_path, sys.executable, "train.py", GLOO_SOCKET_IFNAME=loopback)
    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2))
    assert len(first) == len(second)
    assert sorted(list_clips(first + second)) == ALL_CLIPS

    dataset = load_batches("lab", INPUTS, workspace=root).dataset
    indices = {(clip.video, clip.frame): index for index, clip in enumerate(dataset.clips)}
    sampler = [[indices[clip] for clip in list_clips([batch])] for batch in first + second]
    assert_equal_batches(
        first + second, load_batches("lab", INPUTS, workspace=root, batch_sampler=sampler)
    )


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=6),
    st.integers(1, 5),
    st.integers(1, 5),
    st.integers(2, 9),
    st.booleans(),
)
def test_partitions_cover_each_clip_once_with_equal_batch_counts(
    lengths, world_size, worker_count, batch_size, drop_last
):
    videos = [VideoClips("d", f"v{n}", np.arange(length)) for n, length in enumerate(lengths)]
    ranks = [
        partition_for_rank(videos, rank, world_size, batch_size, drop_last=drop_last)
        for rank in range(world_size)
    ]
    parts = [partition_for_worker(r, w, worker_count) for r in ranks for w in range(worker_count)]
    clips = [clip for part in parts for video in part.videos for clip in video]
    for part in parts:
        assert sum(part.batch_sizes) == sum(map(len, part.videos))
        assert all(size in range(1, batch_size + 1) for size in part.batch_sizes)
    if sum(lengths) >= world_size:
        assert len({len(rank.batch_sizes) for rank in ranks}) == 1
    if drop_last:
        assert (
            len(set(clips)) == len(clips) == sum(lengths) - sum(lengths) % (world_size * batch_size)
        )
    else:
        assert clips == [clip for video in videos for clip in video]


@pytest.mark.slow
def test_shuffled_stream_decodes_each_frame_once(root, monkeypatch):
    loader = stream_batches("lab", replace(INPUTS, flow=False), workspace=root, shuffle_buffer=30)
    monkeypatch.setattr(cv2, "imdecode", decode := Mock(wraps=cv2.imdecode))
    assert sorted(list_clips(loader)) == ALL_CLIPS
    lengths = {"long": 2100, "mute": 70, "short": 5, "uneven": 100}
    needed = {(v, n) for v, f in ALL_CLIPS for n in range(f - 8, f + 8) if 0 <= n < lengths[v]}
    assert decode.call_count == len(needed)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["no workers", "workers", "persistent workers"],
)
def test_order_changes_each_epoch_and_follows_the_torch_seed(root, options):
    def list_epochs(seed):
        torch.manual_seed(seed)
        inputs = Inputs(size=(8, 8), n_frames=1)
        loader = stream_batches("lab", inputs, workspace=root, batch_size=8, **options)
        return [list_clips(loader) for _ in range(3)]

    epochs = list_epochs(0)
    assert [sorted(epoch) for epoch in epochs] == [ALL_CLIPS] * 3
    assert len({*map(tuple, epochs)}) == 3
    assert epochs == list_epochs(0) != list_epochs(1)


@pytest.mark.slow
def test_generator_fixes_the_order(root):
    def list_epoch(seed):
        options = {"batch_size": 50, "generator": torch.Generator().manual_seed(seed)}
        inputs = Inputs(size=(8, 8), n_frames=0)
        return list_clips(stream_batches("lab", inputs, workspace=root, **options))

    assert list_epoch(0) == list_epoch(0) != list_epoch(1)


@pytest.mark.slow
def test_small_buffer_still_mixes_videos_in_a_batch(root):
    torch.manual_seed(0)
    loader = stream_batches("lab", INPUTS, workspace=root, batch_size=16, shuffle_buffer=1)
    assert len(set(next(iter(loader))["video"])) > 2


@pytest.mark.slow
def test_mirroring_flips_frames_and_points_together(root):
    torch.manual_seed(0)
    options = {"workspace": root, "batch_size": None, "shuffle": False}
    streamed = stream_batches("lab", replace(INPUTS, mirror=True), **options)
    mirrored_count = 0
    for item, unmirrored in zip(streamed, load_batches("lab", INPUTS, **options), strict=True):
        is_mirrored = not torch.equal(item["points"], unmirrored["points"])
        assert torch.equal(item["frames"], unmirrored["frames"].flip([2] if is_mirrored else []))
        mirrored_count += is_mirrored
    assert mirrored_count == pytest.approx(len(ALL_CLIPS) / 2, abs=25)


@pytest.mark.slow
def test_drop_last_counts_the_dropped_clips(root):
    loader = stream_batches("lab", INPUTS, workspace=root, batch_size=50, drop_last=True)
    assert [len(batch["frame"]) for batch in loader] == [50] * len(loader) == [50] * 3
    assert loader.dataset.dropped_clip_count == len(ALL_CLIPS) - 150


@pytest.mark.slow
def test_spawned_workers_yield_each_clip_once(root):
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "batch_size": 50}
    assert sorted(list_clips(stream_batches("lab", INPUTS, workspace=root, **options))) == ALL_CLIPS


@pytest.mark.slow
def test_directory_source_needs_no_workspace(root, tmp_path, monkeypatch):
    for name in ("shards", "flow"):
        shutil.copytree(root / "data" / name, tmp_path / "copy" / name)
    monkeypatch.chdir(tmp_path)
    assert_stream_equals_load(root, source="copy")


@pytest.mark.slow
def test_url_source_requests_each_shard_once(root, data_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_stream_equals_load(root, source=data_server.url + "/")
    shard_requests = Counter(name for name in data_server.requests if name.endswith(".tar"))
    assert list(shard_requests.values()) == [1] * 10
    loader = stream_batches("lab", INPUTS, source=data_server.url, num_workers=2, batch_size=9)
    assert sorted(list_clips(loader)) == ALL_CLIPS


@pytest.mark.slow
def test_url_source_resumes_after_errors_and_dropped_connections(root, data_server):
    data_server.faults["long-0000.tar"] = [503, ("cut", 70_000), ("cut", 5), "no range"]
    assert_stream_equals_load(root, source=data_server.url)
    assert data_server.faults["long-0000.tar"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failures", "message"),
    [
        ([404], "HTTP 404"),
        ([503] * 3, "HTTP 503"),
        (["page"], "modified or truncated|invalid checksum"),
        ([("quiet cut", 20_000)], "modified or truncated|invalid checksum"),
    ],
)
@pytest.mark.parametrize("file", ["mute-0000.tar", "manifest.json"])
def test_url_error_names_the_file_without_credentials(data_server, file, failures, message):
    data_server.faults[file] = [
        ("quiet cut", 99) if "json" in file and isinstance(f, tuple) else f for f in failures
    ]
    url = data_server.url.replace("://", "://user:secret@")
    with pytest.raises(AvgazeError) as raised:
        list(stream_batches("lab", INPUTS, source=url))
    assert raised.value.subject.endswith(f"/shards/lab/{file}")
    assert re.search(message, raised.value.actual)
    assert "secret" not in str(raised.value)


@pytest.mark.slow
@pytest.mark.parametrize("worker_count", [0, 1])
@pytest.mark.parametrize(
    "corruption", ["empty", "cut at a header", "cut in a frame", "flipped bit"]
)
def test_corrupt_shard_raises_instead_of_ending_early(root, tmp_path, corruption, worker_count):
    shard = shutil.copytree(root / "data" / "shards", tmp_path / "shards") / "lab" / "mute-0000.tar"
    content = bytearray(shard.read_bytes())
    header = content.index(b"lab/mute_0000032.json")
    if corruption == "flipped bit":
        content[header + 600] ^= 1
    shard.write_bytes(content)
    sizes = {"empty": 0, "cut at a header": header, "cut in a frame": header + 2100}
    os.truncate(shard, sizes.get(corruption, len(content)))
    options = {"source": tmp_path, "batch_size": 64, "num_workers": worker_count}
    with pytest.raises(AvgazeError) as raised:
        list(stream_batches("lab", replace(INPUTS, flow=False), **options))
    assert raised.value.subject == str(shard)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 4])
def test_load_batches_raises_same_error_with_and_without_workers(root, tmp_path, batch_size):
    shutil.copytree(root / "data" / "shards", tmp_path / "data" / "shards")
    (tmp_path / "params.yaml").touch()
    os.truncate(tmp_path / "data" / "shards" / "lab" / "mute-0000.tar", 0)
    options = {"workspace": tmp_path, "batch_size": batch_size, "shuffle": False}
    errors = []
    for worker_count in (0, 1):
        with pytest.raises(AvgazeError) as raised:
            list(
                load_batches(
                    "lab", replace(INPUTS, flow=False), num_workers=worker_count, **options
                )
            )
        errors.append((raised.type, vars(raised.value)))
    assert errors[0] == errors[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "pipe:ls"}, "a directory that contains shards/"),
        ({"batch_size": 0}, "batch_size"),
        ({"rank": 2, "world_size": 2}, "from 0 to 1"),
        ({"role": "validation"}, "train, val, test"),
    ],
)
def test_invalid_argument_is_named(root, options, message):
    with pytest.raises(AvgazeError, match=message):
        stream_batches("lab", INPUTS, workspace=root, **options)
