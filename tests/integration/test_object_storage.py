"""Reading shards from an S3 server on loopback, in a Git clone that has no local data."""

import json
import pickle
import shutil

import cv2
import numpy as np
import pytest
import torch
from dvc.config import Config

from avgaze.core.errors import AvgazeError
from avgaze.core.run_id import RunId
from avgaze.core.workspace import Workspace
from avgaze.filesystem.hashing import hash_directory
from avgaze.preprocessing.shards import s3_client as bucket
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.preprocessing.shards.remote_storage import open_storage
from avgaze.training.batches import Inputs, load_batches, stream_batches
from avgaze.training.data.clip_dataset import Clip, ClipDataset
from avgaze.training.score import score_predictions
from tests.support.s3_server import (
    BUCKET,
    KEY,
    SECRET,
    FaultInjectingProxy,
    find_free_ports,
    start_s3_server,
)
from tests.support.studies import copy_study
from tests.support.workspaces import (
    evaluate_experiment,
    replace_text,
    run_command,
    train_experiment,
)

INPUTS = Inputs(size=(32, 24), n_frames=16, sound=True, flow=True)
CLIP = Clip("tiny", "scene001", 30)
ignore_fork_warnings = pytest.mark.filterwarnings(
    "ignore:This (DataLoader will create|process .* is multi-threaded)"
)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        with start_s3_server(tmp_path_factory.mktemp("s3")) as client:
            patch.setenv("AWS_ENDPOINT_URL", client.meta.endpoint_url)
            yield client


@pytest.fixture(scope="module")
def origin(s3, tmp_path_factory, ingested_once):
    workspace = copy_study(tmp_path_factory, ingested_once, tmp_path_factory.mktemp("lab") / "mine")
    config = Config(str(workspace.root / ".dvc"))  # Much faster than four `dvc remote` commands.
    with config.edit("repo") as settings:
        settings["core"]["remote"] = "lab"
        settings["remote"]["lab"] = {
            "url": f"s3://{BUCKET}/study",
            "endpointurl": s3.meta.endpoint_url,
        }
    with config.edit("local") as settings:
        settings["remote"]["lab"] = {"access_key_id": KEY, "secret_access_key": SECRET}
    run_command(workspace.root, "git", "commit", "--all", "-m", "Add a remote")
    run_command(workspace.root, "dvc", "push")
    return workspace


@pytest.fixture
def node(origin, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket, "BACKOFF_DELAYS_S", (0, 0))
    run_command(tmp_path, "git", "clone", origin.root, "node")
    shutil.copy(origin.root / ".dvc" / "config.local", tmp_path / "node" / ".dvc")
    return Workspace(tmp_path / "node")


@pytest.fixture
def proxy(s3, node):
    with FaultInjectingProxy(s3.meta.endpoint_url) as proxy:
        replace_text(node.root / ".dvc" / "config", s3.meta.endpoint_url, proxy.url)
        yield proxy


@pytest.fixture
def copy_prefix(s3, origin, node, tmp_path, monkeypatch):
    """The S3 prefix of a plain copy of data/, which AVGAZE_STORE points to."""
    for file in (
        *origin.get_shard_directory("tiny").iterdir(),
        *origin.get_flow_directory("tiny").iterdir(),
    ):
        key = f"{tmp_path.name}/{file.relative_to(origin.root / 'data')}"
        s3.put_object(Bucket=BUCKET, Key=key, Body=file.read_bytes())
    shutil.rmtree(node.root / ".dvc")
    monkeypatch.setenv("AVGAZE_STORE", f"s3://{BUCKET}/{tmp_path.name}/")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    return tmp_path.name


def get_read_error(workspace):
    with pytest.raises(AvgazeError) as raised:
        ClipDataset(workspace, ["tiny"], INPUTS)[CLIP]
    return raised.value


def assert_same_batches(node, origin, create_loader=load_batches, **options):
    shared = {"role": "val", "batch_size": 7}
    actual = list(create_loader("tiny", INPUTS, workspace=node.root, **shared, **options))
    expected = list(load_batches("tiny", INPUTS, workspace=origin.root, **shared))
    for batch in (*actual, *expected):
        del batch["dataset"], batch["video"]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_clone_trains_and_evaluates_to_identical_bytes(node, origin):
    printed = run_command(node.root, "avgaze", "train", "moved")
    assert f"data/shards/tiny is not on this machine; reading it from s3://{BUCKET}/" in printed
    evaluate_experiment(node, "moved")
    train_experiment(node, "centre")
    assert hash_directory(node.get_run_directory(RunId("moved", 1))) == hash_directory(
        origin.get_run_directory(RunId("moved", 1))
    )
    assert (
        hash_directory(node.get_run_directory(RunId("centre", 1))).items()
        < hash_directory(origin.get_run_directory(RunId("centre", 1))).items()
    )
    assert not (node.root / "data").exists()
    for file in node.root.rglob("*"):
        if file.is_file() and file.name != "config.local":
            assert SECRET.encode() not in file.read_bytes(), file

    def get_lineage_nodes(workspace):
        command = ("avgaze", "lineage", "runs/moved/fold-1/metrics.json", "--format", "json")
        nodes = json.loads(run_command(workspace.root, *command))["nodes"]
        return {(node["kind"], node["label"], node["digest"]) for node in nodes}

    assert get_lineage_nodes(node) == get_lineage_nodes(origin)


def test_clone_scores_predictions_to_identical_bytes(node, origin, tmp_path, monkeypatch):
    (tmp_path / "maps" / "scene004").mkdir(parents=True)
    for n, levels in enumerate(np.random.default_rng(0).integers(0, 256, (40, 6, 8), np.uint8)):
        cv2.imwrite(str(tmp_path / "maps" / "scene004" / f"{n}.png"), levels)
    node_scores, origin_scores = node.root / "scores.json", tmp_path / "scores.json"
    run_command(
        node.root, "avgaze", "score", "tiny", "--predictions", "../maps", "--out", node_scores
    )
    run_command(
        origin.root,
        "avgaze",
        "score",
        "tiny",
        "--predictions",
        tmp_path / "maps",
        "--out",
        origin_scores,
    )
    assert node_scores.read_bytes() == origin_scores.read_bytes()
    monkeypatch.setattr("avgaze.training.score._MIN_FRAMES_PER_PROCESS", 1)
    score_predictions(
        node.get_shard_directory("tiny"),
        tmp_path / "maps",
        node_scores,
        fold=None,
        protocol="standard",
        workers=2,
    )
    assert node_scores.read_bytes() == origin_scores.read_bytes()


def test_local_shards_are_used_after_dvc_pull(node, origin):
    run_command(node.root, "dvc", "pull", "data/shards/tiny", "data/flow/tiny")
    assert hash_directory(node.get_shard_directory("tiny")) == hash_directory(
        origin.get_shard_directory("tiny")
    )
    replace_text(node.root / ".dvc" / "config.local", SECRET, "wrong")
    assert_same_batches(node, origin)


@ignore_fork_warnings
def test_forked_and_spawned_workers_read_identical_batches(node, origin):
    assert_same_batches(node, origin, num_workers=2)
    clips = ClipDataset(node, ["tiny"], INPUTS)
    expected = clips[CLIP]
    torch.testing.assert_close(pickle.loads(pickle.dumps(clips))[CLIP], expected, rtol=0, atol=0)


def test_load_batches_reads_plain_s3_copy(node, origin, copy_prefix):
    assert_same_batches(node, origin)


def test_stream_batches_reads_dvc_remote(node, origin):
    assert_same_batches(node, origin, stream_batches)


def test_stream_batches_reads_s3_url(node, origin, copy_prefix, monkeypatch):
    monkeypatch.delenv("AVGAZE_STORE")
    monkeypatch.setattr("avgaze.preprocessing.shards.local_storage._CHUNK_BYTES", 100_000)
    assert_same_batches(node, origin, stream_batches, source=f"s3://{BUCKET}/{copy_prefix}")


def test_store_variable_selects_non_default_remote(node, origin, monkeypatch):
    replace_text(node.root / ".dvc" / "config", "remote = lab", "")
    assert "run `avgaze ingest tiny`" in get_read_error(node).fix
    monkeypatch.setenv("AVGAZE_STORE", "lap")
    assert "did you mean 'lab'" in get_read_error(node).fix
    monkeypatch.setenv("AVGAZE_STORE", "lab")
    assert (
        ClipDataset(node, ["tiny"], INPUTS).get_manifest_digests()
        == ClipDataset(origin, ["tiny"], INPUTS).get_manifest_digests()
    )


def test_remote_profile_is_read_from_credentials_file(node, origin):
    (node.root / "keys").write_text(
        f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    )
    (node.root / ".dvc" / "config.local").unlink()
    for option in (("credentialpath", "keys"), ("profile", "lab")):
        run_command(node.root, "dvc", "remote", "modify", "lab", *option)
    assert_same_batches(node, origin)


def test_adjacent_clips_share_requests(node, origin, proxy, monkeypatch):
    monkeypatch.setattr(bucket, "_BLOCK_BYTES", 2**14)  # Scaled to the small test frames.
    clips, local = ClipDataset(node, ["tiny"], INPUTS), ClipDataset(origin, ["tiny"], INPUTS)
    clips.list_video_clips(1, "train")
    proxy.response_sizes.clear()
    torch.testing.assert_close(clips[CLIP], local[CLIP], rtol=0, atol=0)
    assert len(proxy.response_sizes) <= 3
    for frame in range(40):
        clip = CLIP._replace(frame=frame)
        torch.testing.assert_close(clips[clip], local[clip], rtol=0, atol=0)
    shards = (origin.root / "data").glob("*/tiny/scene001-0000.tar")
    assert sum(proxy.response_sizes) <= 1.1 * sum(shard.stat().st_size for shard in shards)


@pytest.mark.parametrize("faults", [[503, "cut"], [429, 500]])
def test_transient_errors_are_retried(node, origin, proxy, faults):
    proxy.faults += faults
    clips = ClipDataset(node, ["tiny"], INPUTS)
    clips.list_video_clips(1, "train")
    proxy.faults += faults
    torch.testing.assert_close(
        clips[CLIP], ClipDataset(origin, ["tiny"], INPUTS)[CLIP], rtol=0, atol=0
    )
    assert not proxy.faults


def test_error_names_unreachable_endpoint(node, s3):
    dead_endpoint = f"http://127.0.0.1:{find_free_ports(1)[0]}"
    replace_text(node.root / ".dvc" / "config", s3.meta.endpoint_url, dead_endpoint)
    error = get_read_error(node)
    assert error.expected == f"a response from {dead_endpoint}"
    assert error.actual.startswith("EndpointConnectionError")


@pytest.mark.parametrize(
    ("credential", "code"), [(KEY, "InvalidAccessKeyId"), (SECRET, "Signature")]
)
def test_error_reports_wrong_credentials_without_leaking_them(node, credential, code):
    replace_text(node.root / ".dvc" / "config.local", credential, "mistyped")
    message = str(get_read_error(node))
    assert f"403, {code}" in message and "dvc remote modify --local" in message
    assert not any(secret in message for secret in (KEY, SECRET, "mistyped"))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("_key", "", "PartialCredentials"),
        ("access_key", "other", "NoCredentials"),
        ("secret_access_key =", "", "invalid syntax"),
    ],
)
def test_error_reports_unreadable_credentials_without_leaking_them(node, old, new, expected):
    config = node.root / ".dvc" / "config.local"
    text = config.read_text()
    config.write_text(text.replace(old, new, 1 if old == "_key" else -1))
    assert expected in (message := str(get_read_error(node))) and SECRET not in message


def test_credentials_in_url_are_rejected_without_leaking_them(node, monkeypatch, capsys):
    monkeypatch.setenv("AVGAZE_STORE", f"s3://{KEY}:{SECRET}/more@{BUCKET}/study")
    output = str(get_read_error(node)) + capsys.readouterr().err
    assert "credentials in the URL" in output and KEY not in output and SECRET not in output


def test_error_names_dataset_that_was_not_pushed(node):
    with pytest.raises(AvgazeError, match=r"(?s)shards/ucf_sports, read from s3://.*`dvc push`"):
        StoredDataset(node.get_shard_directory("ucf_sports"), open_storage)


@pytest.mark.parametrize("name", ["manifest.json", "index.parquet", "scene001-0000.tar"])
def test_error_names_truncated_object(node, origin, s3, copy_prefix, name):
    key, content = (
        f"{copy_prefix}/shards/tiny/{name}",
        (origin.get_shard_directory("tiny") / name).read_bytes(),
    )
    s3.put_object(Bucket=BUCKET, Key=key, Body=content[:1000])
    error = get_read_error(node)
    assert error.subject.endswith(f"read from s3://{BUCKET}/{key}")
    assert error.expected == "the file that the manifest records"


@ignore_fork_warnings
def test_worker_error_propagates_unchanged(node, s3, copy_prefix):
    s3.delete_object(Bucket=BUCKET, Key=f"{copy_prefix}/shards/tiny/scene001-0000.tar")
    with pytest.raises(AvgazeError) as raised:
        list(ClipDataset(node, ["tiny"], INPUTS).create_loader([[CLIP]], worker_count=1))
    unpickled = pickle.loads(pickle.dumps(raised.value))  # As in multi-device training.
    assert str(raised.value) == str(unpickled) == str(get_read_error(node))
    assert "404, NoSuchKey" in str(raised.value)
