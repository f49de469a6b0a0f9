"""Training and evaluation on several devices, with one CPU process in place of each GPU."""

import json
import multiprocessing
import os
import signal
import sys
from types import SimpleNamespace

import polars as pl
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from avgaze.config.params import load_params
from avgaze.core.errors import AvgazeError
from avgaze.core.run_id import RunId
from avgaze.runtime import process_group
from avgaze.runtime.process_group import RankInfo
from tests.support.models import format_fast_experiment
from tests.support.workspaces import (
    add_experiments,
    evaluate_experiment,
    read_until,
    replace_text,
    run_ingest,
    start_process,
    train_experiment,
)

# Without batch normalization or dropout, the weights must not depend on the number of devices.
MODEL = """\
import os

import torch
from avgaze.training.batches import Inputs


class Net(torch.nn.Module):
    inputs = Inputs(size=(32, 24), n_frames=1)

    def __init__(self):
        super().__init__()
        self.always, self.seldom, self.never = (torch.nn.Conv2d(3, 1, 3, bias=False) for _ in "abc")

    def forward(self, batch):
        images, chosen = batch["frames"][:, 0].movedim(3, 1) / 255, batch["frame"] % 5 == 0
        logits = self.always(images)
        if chosen.any():
            logits = logits + chosen.view(-1, 1, 1, 1) * self.seldom(images)
        return logits
"""
# The command with forked workers, which need not import PyTorch again.
FORKING_COMMAND = """\
import multiprocessing, torch._dynamo
from avgaze.cli.app import main
context = multiprocessing.get_context("fork")
multiprocessing.get_context = lambda _method: context
main()
"""
CUSTOM_EXPERIMENT = (
    "{name}: {{model: {{name: own, network: 'net.py:Net'}}, train: [tiny], test: [tiny], training: "
    "{{epochs: 2, clips_per_segment: 10, batch_size: 5, learning_rate: 0.01, device: cpu, "
    "precision: float32, cpu_threads: 1, devices: {devices}}}}}"
)


@pytest.fixture(scope="module", autouse=True)
def forkserver_in_slurm_job():
    """Start workers from a forkserver, so that PyTorch is imported once. Commands still spawn."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["avgaze.training.train", "avgaze.training.evaluate", "torch._dynamo"]
    )
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"NTASKS": "8", "PROCID": "3", "LOCALID": "3", "JOB_NAME": "j"}.items():
            patch.setenv(f"SLURM_{name}", value)
        patch.setattr(
            process_group, "multiprocessing", SimpleNamespace(get_context=lambda _: context)
        )
        yield


@pytest.fixture
def custom_workspace(ingested):
    (ingested.root / "net.py").write_text(MODEL)
    add_experiments(
        ingested,
        CUSTOM_EXPERIMENT.format(name="one", devices=1),
        CUSTOM_EXPERIMENT.format(name="two", devices=2),
    )
    return ingested


@given(st.lists(st.integers(0, 99)), st.integers(1, 5))
def test_select_indices_assigns_each_item_once_and_balances_cost(costs, world_size):
    assignments = [
        RankInfo(rank, world_size).select_indices(costs, int) for rank in range(world_size)
    ]
    assert sorted(index for indices in assignments for index in indices) == [*range(len(costs))]
    loads = [sum(costs[index] for index in indices) for indices in assignments]
    assert max(loads) - min(loads) <= max(costs, default=0)


@pytest.mark.slow
def test_two_devices_train_and_score_like_one_on_uneven_videos(custom_workspace, monkeypatch):
    gaze = pl.read_csv(custom_workspace.get_raw_directory("tiny") / "gaze.csv", infer_schema=False)
    is_dropped = pl.col("video").is_in(["scene002", "scene004"]) & (
        pl.col("frame").str.len_chars() > 1
    )
    gaze.filter(~is_dropped).write_csv(custom_workspace.get_raw_directory("tiny") / "gaze.csv")
    run_ingest(custom_workspace, "tiny", load_params(custom_workspace).datasets["tiny"])

    runs = train_experiment(custom_workspace, "one"), train_experiment(custom_workspace, "two")
    torch.testing.assert_close(*(load_file(run / "model.safetensors") for run in runs))
    first, second = (pl.read_csv(run / "history.csv").to_numpy() for run in runs)
    assert second == pytest.approx(first, abs=1e-5)
    manifests = [json.loads((run / "manifest.json").read_text()) for run in runs]
    assert [manifest["compute"].get("devices") for manifest in manifests] == [None, 2]

    def evaluate_on_devices(device_count):
        monkeypatch.setattr("avgaze.training.evaluate.count_devices", lambda _kind: device_count)
        return evaluate_experiment(custom_workspace, "two")

    # The manifest includes the digest of each result file.
    assert evaluate_on_devices(1) == evaluate_on_devices(2)
    frames = [("scene004", n) for n in range(10)] + [("scene005", n) for n in range(40)]
    assert pl.read_parquet(runs[1] / "scores.parquet").select("video", "frame").rows() == frames


@pytest.mark.slow
def test_train_reports_error_from_one_rank(custom_workspace):
    failing_code = (
        "        assert os.environ['LOCAL_RANK'] == '0', 'only here'\n        return logits"
    )
    replace_text(custom_workspace.root / "net.py", "        return logits", failing_code)
    with pytest.raises(AvgazeError, match=r"(?s)net.py, line 19.*only here"):
        train_experiment(custom_workspace, "two")
    assert not custom_workspace.get_run_directory(RunId("two", 1)).exists()


@pytest.mark.slow
def test_train_on_two_devices_resumes_exactly_after_signals(ingested):
    replace_text(ingested.params_path, "epochs: 2", "epochs: 9, devices: 2, cpu_threads: 1")
    replace_text(ingested.params_path, "frame_size: 32", "frame_size: 32, feature_dropout: 0.2")
    command = ("avgaze", "train", "heard")
    file = ingested.get_run_directory(RunId("heard", 1)) / "model.safetensors"
    with start_process(ingested, *command) as process:
        assert "Warning" not in read_until(process, "epoch 1/9")
        children = psutil.Process(process.pid).children()
        sockets = [socket for child in children for socket in child.net_connections()]
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
        max(children, key=lambda child: (child.create_time(), child.pid)).kill()
    assert process.stderr_text.count("error:") == 1
    assert "a worker ended by signal 9" in process.stderr_text

    command = (sys.executable, "-c", FORKING_COMMAND, "train", "heard")
    with start_process(ingested, *command) as process:
        read_until(process, ": epoch")
        os.killpg(process.pid, signal.SIGTERM)  # As Slurm does.
    assert (process.returncode, file.exists()) == (-signal.SIGTERM, False)
    with start_process(ingested, *command) as process:
        read_until(process, "resuming after step")
        process.kill()
    assert "epoch 9/9" not in process.stderr_text

    resumed = (train_experiment(ingested, "heard") / file.name).read_bytes()
    assert (train_experiment(ingested, "heard") / file.name).read_bytes() == resumed


@pytest.mark.slow
def test_fast_trains_on_two_devices_with_partitioned_features(ingested):
    add_experiments(
        ingested, format_fast_experiment(epochs=1, clips_per_segment=16, devices=2, device="cpu")
    )
    assert pl.read_csv(train_experiment(ingested, "fast") / "history.csv")["val_cc"][0] > 0
    assert not list((ingested.state_directory / "checkpoints").rglob("*.frames"))


@pytest.mark.slow
def test_train_rejects_unsatisfiable_device_count(ingested, monkeypatch):
    replace_text(ingested.params_path, "device: cpu", "device: cuda, devices: 4")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(AvgazeError) as raised:
        train_experiment(ingested, "heard")
    assert (raised.value.expected, raised.value.actual) == ("4 cuda devices", "2")
    replace_text(ingested.params_path, "devices: 4", "devices: 5")
    with pytest.raises(AvgazeError, match="`batch_size` of at least `devices`"):
        load_params(ingested)
