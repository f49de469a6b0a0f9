"""Selection and configuration of the device and the precision at which a model runs."""

import math
import signal
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import tee
from typing import Any

import cv2
import torch

from avgaze.config.experiment import TrainingSettings
from avgaze.core.errors import AvgazeError
from avgaze.core.progress import log_status
from avgaze.runtime.allocator import configure_allocator
from avgaze.runtime.process_group import SINGLE_PROCESS, RankInfo
from avgaze.runtime.resources import get_cpu_count
from avgaze.runtime.signals import exit_with_parent
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.device_loader import load_device_batches, move_batch
from avgaze.training.data.frame_cache import get_limit_bytes
from avgaze.training.data.inputs import AudioSelector, Batch, Clip, FeatureReader
from avgaze.training.data.loader import disable_opencv_threads

# On a CPU, OpenCV mirrors a clip faster than PyTorch does. MPS lacks float64, for the gaze.
_ASSEMBLING_DEVICE_TYPES = ("cuda",)
_MAX_LOADER_WORKER_COUNT = 12
_WORKER_SHUTDOWN_TIMEOUT_S = 10


@dataclass(frozen=True)
class DeviceContext:
    """The device, the autocast dtype and the rank of this process."""

    device: torch.device
    dtype: torch.dtype
    rank_info: RankInfo = SINGLE_PROCESS

    @classmethod
    def from_settings(
        cls, settings: TrainingSettings, rank_info: RankInfo = SINGLE_PROCESS
    ) -> "DeviceContext":
        """Select the device and dtype for `settings`, and configure this process for them."""
        device_type = select_device_type(settings)
        device = torch.device(device_type)
        if device_type == "cuda" and rank_info.world_size > 1:
            device = torch.device(device_type, rank_info.rank)
            torch.cuda.set_device(device)
        if device_type == "mps":
            log_status(
                "Running on Apple's MPS backend, which is untested. "
                "To use the CPU instead, set `training.device: cpu`."
            )
        torch.set_num_threads(settings.cpu_threads or rank_info.cpu_count)
        # Softmax maps contain denormal numbers, on which a CPU is many times slower.
        torch.set_flush_denormal(True)
        configure_allocator()
        cv2.setNumThreads(0)  # Frames are too small to gain from threads.
        torch.backends.cudnn.deterministic = True
        # TF32 has the precision of float16, which the float32 layers exist to avoid.
        torch.backends.cudnn.allow_tf32 = False
        requested_dtype = (
            None if settings.precision == "auto" else getattr(torch, settings.precision)
        )
        return cls(device, requested_dtype or _select_fastest_dtype(device_type), rank_info)

    @classmethod
    @contextmanager
    def configure_temporarily(cls, settings: TrainingSettings) -> Iterator["DeviceContext"]:
        """Yield `from_settings(settings)`, then restore the thread counts and numeric modes.

        Use it in functions that a user's own program calls.
        """
        torch_threads, opencv_threads = torch.get_num_threads(), cv2.getNumThreads()
        allows_tf32 = torch.backends.cudnn.allow_tf32
        try:
            yield cls.from_settings(settings)
        finally:
            torch.set_num_threads(torch_threads)
            cv2.setNumThreads(opencv_threads)
            torch.set_flush_denormal(False)
            torch.backends.cudnn.allow_tf32 = allows_tf32

    @property
    def inference_batch_size(self) -> int:
        """The batch size for evaluation and prediction."""
        return {"cpu": 8, "mps": 16, "cuda": 64}[self.device.type]

    def enable_autocast(self) -> torch.autocast:
        """Return an autocast context for `dtype`, which is disabled for float32."""
        is_mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if is_mixed else None, enabled=is_mixed)

    def set_seed(self, seed: int) -> None:
        """Seed the random number generators of the CPU and of this device."""
        # Seeding every device takes as long as a training step of a small network.
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    @property
    def loader_worker_count(self) -> int:
        """The number of loader workers: 0 on a CPU, where the model needs every core."""
        if self.device.type == "cpu":
            return 0
        return min(self.rank_info.cpu_count, _MAX_LOADER_WORKER_COUNT)

    def load_batches(
        self,
        clip_dataset: ClipDataset,
        batches: Iterable[Sequence[Clip]],
        feature_reader: FeatureReader | None,
        *,
        select_audio: AudioSelector | None = None,
        sequential: bool = False,
        extra_warmup_count: int = 0,
    ) -> Generator[Batch, None, None]:
        """Yield the tensors of each sequence of clips in `batches`, in order and on the device.

        A batch has the keys of `ClipDataset`'s items and of `feature_reader`'s, with a first axis
        for the clips. Its tensors are contiguous, and later batches do not overwrite them.
        `select_audio` adds other audio, and must return the same prefixes throughout a batch.

        On CUDA, workers read ahead, the batch is assembled on the current stream without making
        the host wait, and frames stay on the device for later batches. Each call starts its own
        workers, so pass all batches to one call. Closing the generator stops the workers.

        `sequential` declares a single pass over consecutive clips. No frames then stay on the
        device. `feature_reader` is always called in this process and in order. Frames become
        resident `extra_warmup_count` batches later, if the model may not reach its peak memory
        use until then.
        """
        # Starting a worker takes as long as reading several batches.
        max_worker_count = len(batches) // 4 if isinstance(batches, Sized) else math.inf
        batches, clip_batches = tee(batches)
        options: dict[str, Any] = {
            "select_audio": select_audio,
            "worker_init_fn": _initialize_worker,
        }
        if self.device.type in _ASSEMBLING_DEVICE_TYPES:
            options["num_workers"] = min(self.loader_worker_count, max_worker_count)
            options["pin_memory"] = self.device.type == "cuda"
            if not sequential:
                options["get_resident_bytes"] = self._get_resident_bytes
                options["extra_warmup_count"] = extra_warmup_count
            loaded = load_device_batches(clip_dataset, batches, self.device, **options)
        else:
            worker_count = 0 if sequential else self.loader_worker_count
            loader = clip_dataset.create_loader(batches, worker_count, **options)
            loaded = self._move_batches(loader)
        with closing(loaded):
            for batch, clips in zip(loaded, clip_batches, strict=True):
                yield batch | feature_reader(clips) if feature_reader else batch

    def _move_batches(self, loader: Iterable[Batch]) -> Generator[Batch, None, None]:
        # In a generator expression, a traceback would keep the iterator and its workers alive.
        yield from map(self.move_batch, loader)

    def _get_resident_bytes(self) -> int:
        """Return the device memory for frames: half of what is free at the model's peak use."""
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        released_bytes = torch.cuda.max_memory_reserved(self.device)
        released_bytes -= torch.cuda.memory_reserved(self.device)
        return min(get_limit_bytes(), max(free_bytes - released_bytes, 0) // 2)

    def move_batch(self, batch: Batch) -> Batch:
        """Return `batch` with its tensors on the device."""
        return move_batch(batch, self.device)

    def to_manifest_entry(self) -> dict[str, object]:
        """Return the `compute` entry of a manifest."""
        threads = {"threads": torch.get_num_threads()} if self.device.type == "cpu" else {}
        precision = str(self.dtype).removeprefix("torch.")
        devices = {"devices": self.rank_info.world_size} if self.rank_info.world_size > 1 else {}
        return {"device": self.device.type, **devices, "precision": precision, **threads}


def select_device_type(settings: TrainingSettings) -> str:
    """Return "cuda", "mps" or "cpu": the requested type, or the first available for `auto`."""
    device_types = ("cuda", "mps", "cpu") if settings.device == "auto" else (settings.device,)
    if device_type := next(filter(count_devices, device_types), None):
        return device_type
    actual = f"0 {settings.device} devices that PyTorch can use"
    raise AvgazeError("training.device", f"a {settings.device} device", actual, "set it to `auto`")


def count_devices(device_type: str) -> int:
    """Return the number of usable devices of `device_type`. Each CPU core counts as one."""
    if device_type == "cuda":
        return torch.cuda.device_count() if torch.cuda.is_available() else 0
    return int(torch.backends.mps.is_available()) if device_type == "mps" else get_cpu_count()


def _initialize_worker(worker_id: int) -> None:
    """Make a loader worker outlive SIGINT and SIGTERM.

    A terminal and Slurm signal every process, but the trainer needs its workers until it has saved
    a checkpoint.
    """
    disable_opencv_threads(worker_id)
    exit_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_WORKER_SHUTDOWN_TIMEOUT_S))


def _select_fastest_dtype(device_type: str) -> torch.dtype:
    if device_type == "cuda":
        has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_native_bfloat16 else torch.float16
    capabilities = torch.cpu.get_capabilities()
    has_fast_bfloat16 = device_type == "cpu" and (
        capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    )
    return torch.bfloat16 if has_fast_bfloat16 else torch.float32
