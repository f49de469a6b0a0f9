"""The optimization loop. A resumed run gives the same weights as an uninterrupted one."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from avgaze.config.experiment import TrainingSettings
from avgaze.core.errors import AvgazeError
from avgaze.core.progress import ProgressCallback, log_status, track_progress
from avgaze.runtime.signals import ShutdownHandler
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.inputs import Batch, FeatureReader
from avgaze.training.data.sampling import VideoClips
from avgaze.training.engine.batch_schedule import BatchSchedule
from avgaze.training.engine.checkpoints import read_checkpoint, write_checkpoint
from avgaze.training.engine.compilation import LossModule, compile_loss, use_deterministic_kernels
from avgaze.training.engine.device import DeviceContext
from avgaze.training.engine.distributed import SingleProcessStrategy
from avgaze.training.models.base import SaliencyNetwork
from avgaze.training.models.losses import compute_correlation

CHECKPOINT_INTERVAL_S = 60
_MAX_SIGNAL_DELAY_S = 1  # A signal interrupts a step if the previous one took longer.
_MAX_CHECKPOINT_TIME_FRACTION = 0.02  # An epoch on a GPU can be as short as writing a checkpoint.
_WARMUP_FRACTION = 0.05


class DivergedError(AvgazeError):
    """The loss, the weights or the gradients became NaN or infinite."""


@dataclass
class TrainerState:
    """The progress of training. Checkpoints store these fields under their names."""

    step: int = 0
    epoch_loss_sum: float = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0
    is_compiled: bool = False


class TrainingSummary(TypedDict):
    """The fields of a run's manifest that describe its optimization."""

    kept_epoch: int
    batch_size: int
    steps: int
    clips_an_epoch: int
    clips_dropped_an_epoch: int
    compute: dict[str, Any]


@dataclass(kw_only=True)
class Trainer:
    """Trains `network` with Adam, and resumes from `checkpoint_path` if that file exists."""

    label: str
    network: SaliencyNetwork
    clip_dataset: ClipDataset
    settings: TrainingSettings
    device_context: DeviceContext
    checkpoint_path: Path
    strategy: SingleProcessStrategy = field(default_factory=SingleProcessStrategy)

    def __post_init__(self) -> None:
        backbone = set(self.network.iter_backbone_parameters())
        self.trainable_parameters = [p for p in self.network.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in self.trainable_parameters if (p in backbone) == in_backbone]}
            for in_backbone in (False, True)
        ]
        self.optimizer = torch.optim.Adam(groups, fused=True)
        uses_float16 = self.device_context.dtype == torch.float16
        self.scaler = torch.amp.GradScaler(self.device_context.device.type, enabled=uses_float16)
        self.state = TrainerState()
        self.best_weights: dict[str, Tensor] = {}
        self._loss_module: nn.Module | None = None  # Compilation needs the first batch.
        self._step_duration_s = math.inf
        self._saved_at, self._save_duration_s = time.monotonic(), 0.0
        self._shutdown_handler = ShutdownHandler(self._save_checkpoint)
        self._pending_losses: list[Tensor] = []  # Not yet added to `state.epoch_loss_sum`.
        self._buffers_before_step: dict[str, Tensor] = {}  # Empty between steps.
        # Only these tensors are checked for divergence: a mask may contain infinities by design.
        self._finite_names = [n for n, t in self.network.state_dict().items() if _is_finite([t])]

    def fit_network(
        self, training_videos: Sequence[VideoClips], validation_videos: Sequence[VideoClips]
    ) -> TrainingSummary:
        """Train and validate for all epochs, and return a summary for the manifest.

        Afterwards, `network` has the weights of the epoch that `training.keep` selects.
        """
        self.schedule = schedule = BatchSchedule(
            training_videos,
            validation_videos,
            self.network.inputs,
            self.settings,
            self.device_context.rank_info,
        )
        with ExitStack() as stack:
            enter = stack.enter_context
            feature_reader = enter(self._store_features([*training_videos, *validation_videos]))
            self._load_checkpoint()
            self.strategy.wait_at_barrier()  # Until every rank has stored its videos' features.
            state = self.state
            enter(use_deterministic_kernels(self.device_context.device))
            if self.device_context.device.type == "cpu":
                # Signal handlers run only between Python calls, and a backward pass on a CPU can
                # take minutes. These hooks return to Python during it.
                for parameter in self.trainable_parameters:
                    enter(parameter.register_hook(lambda _gradient: None))
            enter(self._shutdown_handler)
            advance = enter(track_progress(self.label, schedule.step_count, completed=state.step))
            batches = self.device_context.load_batches(
                self.clip_dataset,
                schedule.iter_batches(len(state.history), state.step),
                feature_reader,
                # A resumed run can start with validation, which needs less memory than a step.
                extra_warmup_count=sum(map(len, schedule.validation_batches.values())),
            )
            enter(closing(batches))
            while len(state.history) < self.settings.epochs:
                self._run_epoch(batches, advance)
        keeps_best = self.settings.keep == "best"
        if keeps_best:
            self.network.load_state_dict(self.best_weights)
        compiled_entry = {"compiled": True} if state.is_compiled else {}
        return {
            "kept_epoch": state.best_epoch if keeps_best else self.settings.epochs,
            "batch_size": schedule.batch_size,
            "steps": schedule.step_count,
            "clips_an_epoch": schedule.batch_size * schedule.steps_per_epoch,
            "clips_dropped_an_epoch": schedule.dropped_clip_count,
            "compute": self.device_context.to_manifest_entry() | compiled_entry,
        }

    def _store_features(
        self, videos: Sequence[VideoClips]
    ) -> AbstractContextManager[FeatureReader | None]:
        """Store the features of this rank's part of `videos` beside the checkpoint."""
        local_indices = self.device_context.rank_info.select_indices(videos, len)
        return self.network.store_features(
            self.clip_dataset,
            self.device_context.dtype,
            [(videos[index].dataset, videos[index].video) for index in local_indices],
            self.checkpoint_path.with_suffix(""),
            self.label,
        )

    def _run_epoch(self, batches: Iterator[Batch], advance: ProgressCallback) -> None:
        state, schedule = self.state, self.schedule
        is_cpu = self.device_context.device.type == "cpu"
        epoch = len(state.history) + 1
        self.network.train()
        for batch in islice(batches, epoch * schedule.steps_per_epoch - state.step):
            self._run_step(batch, state.step, schedule.step_count)
            advance(1)
            with self._shutdown_handler.defer_signals():
                if time.monotonic() - self._saved_at > CHECKPOINT_INTERVAL_S:
                    self._save_checkpoint()
                elif is_cpu:  # On a GPU, reading a loss would wait for all queued steps.
                    self._accumulate_losses()
        validation_metrics = (
            self._validate_epoch(batches) if schedule.validation_video_count else {}
        )
        with self._shutdown_handler.defer_signals():
            self._accumulate_losses()
            train_loss = state.epoch_loss_sum / schedule.steps_per_epoch
            metrics = {"train_loss": train_loss} | validation_metrics
            self._check_not_diverged(
                all(map(math.isfinite, metrics.values())), "a finite validation loss and CC"
            )
            best_cc = state.history[state.best_epoch - 1]["val_cc"] if state.best_epoch else None
            if self.settings.keep == "best" and (best_cc is None or metrics["val_cc"] > best_cc):
                state.best_epoch = epoch
                self.best_weights = {n: t.clone() for n, t in self.network.state_dict().items()}
            state.history.append({"epoch": epoch} | metrics)
            state.epoch_loss_sum = 0
            save_budget_s = _MAX_CHECKPOINT_TIME_FRACTION * (time.monotonic() - self._saved_at)
            if is_cpu or epoch == self.settings.epochs or self._save_duration_s <= save_budget_s:
                self._save_checkpoint()
        summary = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        log_status(f"{self.label}: epoch {epoch}/{self.settings.epochs}, {summary}")

    def _run_step(self, batch: Batch, step: int, step_count: int) -> None:
        learning_rate = self.settings.learning_rate
        if self.settings.schedule == "cosine":
            warmup_factor = min(1, (step + 1) / (_WARMUP_FRACTION * step_count))
            learning_rate *= warmup_factor * (1 + math.cos(math.pi * step / step_count)) / 2
        head_group, backbone_group = self.optimizer.param_groups
        head_group["lr"] = learning_rate
        backbone_group["lr"] = learning_rate * self.settings.backbone_rate_factor

        started_at = time.monotonic()
        if self._step_duration_s > _MAX_SIGNAL_DELAY_S:
            # A checkpoint in the middle of this step needs the statistics from before it.
            self._buffers_before_step = {n: b.clone() for n, b in self.network.named_buffers()}
            loss = self._compute_gradients(batch, step)
            with self._shutdown_handler.defer_signals():
                self._update_weights(loss)
        else:
            with self._shutdown_handler.defer_signals():
                self._update_weights(self._compute_gradients(batch, step))
        self._step_duration_s = time.monotonic() - started_at

    def _compute_gradients(self, batch: Batch, step: int) -> Tensor:
        """Set the gradients for `batch`, and return the loss averaged over the ranks."""
        if self._loss_module is None:
            self._loss_module = self.strategy.wrap_loss(self._create_loss_module(batch))
        self._seed_step(step)
        self.optimizer.zero_grad()  # First, because a CUDA graph reuses the gradients' memory.
        loss = self._loss_module(batch)
        # Weight all clips equally, even if the ranks have different numbers of them.
        if (world_size := self.device_context.rank_info.world_size) > 1:
            loss = loss * (len(batch["frame"]) * world_size / self.schedule.batch_size)
        self.network.backward(self.scaler.scale(loss))
        # The division also copies the loss out of a CUDA graph's memory.
        return self.strategy.all_reduce_sum(loss.detach()) / world_size

    def _create_loss_module(self, batch: Batch) -> nn.Module:
        """Compile the loss, unless the run began uncompiled: compilation changes the rounding."""
        module, state = LossModule(self.network, self.device_context), self.state
        if state.step and not state.is_compiled:
            return module
        compiled = compile_loss(module, batch, self.label)
        if state.is_compiled and compiled is module:
            log_status(
                f"{self.label}: the first {state.step} steps were compiled and the rest are not, "
                "so the weights will differ from those of an uninterrupted run"
            )
        state.is_compiled = compiled is not module
        return compiled

    def _update_weights(self, loss: Tensor) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.state.step += 1
        self._pending_losses.append(loss)
        self._buffers_before_step = {}

    def _seed_step(self, step: int) -> None:
        """Seed the generator from `step`, so that a resumed run gets the same dropout masks."""
        self.device_context.set_seed(
            hash((self.settings.seed, step)) ^ self.device_context.rank_info.rank
        )

    def _accumulate_losses(self) -> None:
        if not self._pending_losses:
            return
        losses = torch.stack(self._pending_losses).tolist()
        for step, loss in enumerate(losses, self.state.step - len(losses) + 1):
            self._check_not_diverged(math.isfinite(loss), "a finite loss", f"{loss} at step {step}")
            self.state.epoch_loss_sum += loss
        self._pending_losses.clear()

    def _check_not_diverged(self, condition: bool, expected: str, actual: str = "") -> None:
        if not condition:
            actual = actual or f"NaN or infinity after step {self.state.step}"
            raise DivergedError(self.label, expected, actual, "lower training.learning_rate")

    @torch.no_grad()
    def _validate_epoch(self, batches: Iterator[Batch]) -> dict[str, float]:
        """Return the validation loss and CC at the model's map size, averaged over videos."""
        self.network.eval()
        self.strategy.broadcast_buffers(self.network)
        self._seed_step(self.state.step)
        means = torch.zeros(
            self.schedule.validation_video_count, 2, device=self.device_context.device
        )
        for index, planned_batches in self.schedule.validation_batches.items():
            for batch in islice(batches, len(planned_batches)):
                with self.device_context.enable_autocast():
                    loss, maps = self.network.compute_loss(batch)
                cc = compute_correlation(maps, batch["density"]).sum()
                means[index] += torch.stack([loss * len(maps), cc])
            means[index] /= sum(map(len, planned_batches))
        loss_mean, cc_mean = self.strategy.all_reduce_sum(means).mean(dim=0).tolist()
        return {"val_loss": loss_mean, "val_cc": cc_mean}

    def _save_checkpoint(self) -> None:
        """Save the state after the last finished step. Only rank 0 writes, as all ranks agree."""
        self._accumulate_losses()
        started_at = time.monotonic()
        if self.device_context.rank_info.is_rank_zero:
            write_checkpoint(self.checkpoint_path, self._build_checkpoint())
        self._saved_at = time.monotonic()
        self._save_duration_s = self._saved_at - started_at

    def _build_checkpoint(self) -> dict[str, Any]:
        weights = {
            n: self._buffers_before_step.get(n, t) for n, t in self.network.state_dict().items()
        }
        moments = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        checked = [*map(weights.__getitem__, self._finite_names), *moments]
        self._check_not_diverged(_is_finite(checked), "finite weights and gradients")
        return {
            "network": weights,
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "best_weights": self.best_weights,
            "record": asdict(self.state),
        }

    def _load_checkpoint(self) -> None:
        if not self.checkpoint_path.exists():
            return
        if not (checkpoint := read_checkpoint(self.checkpoint_path)):
            log_status(f"{self.label}: the checkpoint is corrupt; restarting from step 0")
            return
        self.network.load_state_dict(checkpoint["network"])
        self.optimizer.load_state_dict(checkpoint["optimizer"])
        if checkpoint["scaler"]:  # Empty if the checkpoint was not trained in float16.
            self.scaler.load_state_dict(checkpoint["scaler"])
        self.best_weights = checkpoint["best_weights"]
        self.state = TrainerState(**checkpoint["record"])
        log_status(f"{self.label}: resuming after step {self.state.step}")


def _is_finite(tensors: Sequence[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)
