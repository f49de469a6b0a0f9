"""Training that is interrupted, diverges, or meets a full disk or a corrupt checkpoint."""

import multiprocessing
import os
import resource
import signal
from contextlib import contextmanager

import polars as pl
import pytest
import torch

from avgaze.core.errors import AvgazeError
from avgaze.core.run_id import RunId
from avgaze.training.engine.checkpoints import read_checkpoint
from avgaze.training.engine.device import DeviceContext
from avgaze.training.engine.trainer import Trainer
from avgaze.training.model_factory import RESULT_FILE_NAMES
from tests.support.models import format_fast_experiment, lower_scoring_resolution
from tests.support.workspaces import (
    add_experiments,
    evaluate_experiment,
    read_until,
    replace_text,
    start_process,
    train_experiment,
)


def train_and_read_weights(workspace, name):
    return (train_experiment(workspace, name) / "model.safetensors").read_bytes()


def list_checkpoints(workspace):
    return list(workspace.state_directory.rglob("*.pt"))


def raise_sigint(*_):
    signal.raise_signal(signal.SIGINT)


@contextmanager
def call_at_step(step_number, callback):
    """Call `callback` with the trainer at the start of step `step_number`, counted from 1."""
    original_step = Trainer._run_step

    def run_step(self, batch, step_index, step_count):
        if step_index + 1 == step_number:
            callback(self)
        original_step(self, batch, step_index, step_count)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "_run_step", run_step)
        yield


def interrupt_in_backward(trainer):
    trainer.trainable_parameters[0].register_hook(raise_sigint)


def interrupt_in_update(trainer):
    trainer.optimizer.register_step_post_hook(raise_sigint)


def interrupt_in_validation(trainer):
    trainer.strategy.broadcast_buffers = raise_sigint


@pytest.mark.parametrize(
    ("name", "are_steps_slow"), [("heard", True), ("heard", False), ("moved", True)]
)
def test_trainer_keeps_finished_steps_on_sigint(
    ingested, capsys, monkeypatch, name, are_steps_slow
):
    max_delay_s = 0 if are_steps_slow else 3600
    monkeypatch.setattr("avgaze.training.engine.trainer._MAX_SIGNAL_DELAY_S", max_delay_s)
    replace_text(ingested.params_path, "frame_size: 32", "frame_size: 32, feature_dropout: 0.2")
    expected_weights = train_and_read_weights(ingested, name)
    interruptions = [
        (2, interrupt_in_backward, 1),
        (2, interrupt_in_update, 2),
        (3, interrupt_in_validation, 3),
    ]
    if not are_steps_slow:  # A fast step is finished first.
        interruptions[:2] = [(2, interrupt_in_backward, 2)]
    for number, callback, expected_step in interruptions:
        with call_at_step(number, callback), pytest.raises(KeyboardInterrupt):
            train_experiment(ingested, name)
        assert read_checkpoint(*list_checkpoints(ingested))["record"]["step"] == expected_step
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert train_and_read_weights(ingested, name) == expected_weights
    assert "resuming after step 3" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_loader_workers_survive_signals_and_propagate_errors(ingested, monkeypatch):
    def send_signals_to_worker(_trainer):
        (worker,) = multiprocessing.active_children()
        os.kill(worker.pid, signal.SIGINT)
        os.kill(worker.pid, signal.SIGTERM)

    expected_weights = train_and_read_weights(ingested, "heard")
    monkeypatch.setattr(DeviceContext, "loader_worker_count", 1)
    with call_at_step(2, send_signals_to_worker):
        assert train_and_read_weights(ingested, "heard") == expected_weights
    assert not multiprocessing.active_children()

    for shard in ingested.get_shard_directory("tiny").glob("*.tar"):
        shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(AvgazeError) as raised:
        train_experiment(ingested, "heard")
    assert raised.value.subject.endswith(".tar")
    assert not multiprocessing.active_children()


def test_train_resumes_and_leaves_no_run_after_sigkill(ingested, capsys):
    replace_text(ingested.params_path, "epochs: 2", "epochs: 10, cpu_threads: 1")
    with start_process(ingested, "avgaze", "train", "heard") as process:
        read_until(process, "epoch 1/10")
        process.kill()
    assert not (ingested.get_run_directory(RunId("heard", 1)) / "manifest.json").exists()
    history = pl.read_csv(train_experiment(ingested, "heard") / "history.csv")
    assert "epoch 1/10" not in capsys.readouterr().err
    assert history["epoch"].to_list() == [*range(1, 11)]


@pytest.mark.parametrize("corruption", ["flipped", "cut", "empty"])
def test_trainer_restarts_on_corrupt_checkpoint(ingested, capsys, corruption):
    expected_weights = train_and_read_weights(ingested, "moved")
    with call_at_step(5, raise_sigint), pytest.raises(KeyboardInterrupt):
        train_experiment(ingested, "moved")
    (file,) = list_checkpoints(ingested)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content[: {"flipped": None, "cut": 1000, "empty": 0}[corruption]])
    assert train_and_read_weights(ingested, "moved") == expected_weights
    assert "corrupt; restarting from step 0" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["moved", "fast"])
def test_train_raises_user_error_on_full_disk(ingested, name):
    add_experiments(ingested, format_fast_experiment(epochs=1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(AvgazeError, match="enough disk space"):
            train_experiment(ingested, name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(ingested.state_directory.rglob("*.partial"))
    assert (train_experiment(ingested, name) / "manifest.json").exists()


def test_train_writes_no_model_on_divergence(ingested):
    replace_text(ingested.params_path, "learning_rate: 0.001", "learning_rate: 1e30")
    with pytest.raises(AvgazeError, match="a finite loss"):
        train_experiment(ingested, "moved")
    assert not ingested.get_run_directory(RunId("moved", 1)).exists()


@pytest.mark.parametrize("gradient", [torch.nan, 1e30])
def test_train_removes_scores_and_keeps_valid_checkpoint_if_last_step_diverges(
    ingested, monkeypatch, gradient
):
    lower_scoring_resolution(monkeypatch)
    replace_text(ingested.params_path, "0.001,", "0.001, keep: last, train_on_val: true,")
    expected_weights = train_and_read_weights(ingested, "moved")
    evaluate_experiment(ingested, "moved")

    def inject_gradient(trainer):
        trainer.trainable_parameters[0].register_hook(
            lambda original: torch.full_like(original, gradient)
        )

    with (
        call_at_step(8, inject_gradient),
        pytest.raises(AvgazeError, match=r"(?s)finite weights.*step 8"),
    ):
        train_experiment(ingested, "moved")
    assert not any(
        (ingested.get_run_directory(RunId("moved", 1)) / file).exists()
        for file in RESULT_FILE_NAMES
    )
    assert train_and_read_weights(ingested, "moved") == expected_weights
