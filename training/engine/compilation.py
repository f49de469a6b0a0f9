"""The loss of a training step as a module, and its compilation for CUDA."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor, nn

from avgaze.core.progress import log_status
from avgaze.training.data.inputs import Batch
from avgaze.training.engine.device import DeviceContext
from avgaze.training.models.base import SaliencyNetwork

# Above this batch size, kernels outlast their launches and a graph's memory pool gains nothing.
_MAX_CUDA_GRAPH_BATCH_SIZE = 32
_TRIAL_STEP_COUNT = 3  # A CUDA graph is warmed up, recorded and then replayed.


class LossModule(nn.Module):
    """Exposes the loss of `network` as `forward`, the only method that DDP synchronizes."""

    def __init__(self, network: SaliencyNetwork, device_context: DeviceContext) -> None:
        super().__init__()
        self.network, self.device_context = network, device_context

    def forward(self, batch: Batch) -> Tensor:
        """Return the mean loss of `batch`."""
        # Autocast around a compiled module would also apply to its float32 backward operations.
        with self.device_context.enable_autocast():
            return self.network.compute_loss(batch)[0]


def select_compile_options(module: LossModule, batch_size: int) -> dict[str, Any] | None:
    """Return the arguments of `torch.compile` for `module`, or None to leave it uncompiled."""
    if (
        module.device_context.device.type != "cuda"
        or not module.network.is_compilable
        or os.environ.get("TORCH_COMPILE_DISABLE") == "1"
    ):
        return None
    uses_cuda_graphs = batch_size <= _MAX_CUDA_GRAPH_BATCH_SIZE
    # Without `deterministic`, timings select the kernels, and with them the order of their sums.
    return {"options": {"deterministic": True, "triton.cudagraphs": uses_cuda_graphs}}


def compile_loss(module: LossModule, batch: Batch, label: str) -> nn.Module:
    """Return `module` compiled for the shapes of `batch`, or itself if that fails or is disabled.

    Compilation is lazy, so trial steps run here, before DDP could be left waiting for a failed
    backward pass. They leave the buffers unchanged and the gradients unset.
    """
    options = select_compile_options(module, len(batch["frame"]))
    if options is None:
        return module
    log_status(f"{label}: compiling the training step")
    torch.compiler.reset()  # All networks share one `forward`, whose recompilations are limited.
    saved_buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        with warnings.catch_warnings(action="ignore"):  # They advise PyTorch's developers.
            compiled = torch.compile(module, fullgraph=True, dynamic=False, **options)
            assert isinstance(compiled, nn.Module)
            for _ in range(_TRIAL_STEP_COUNT):
                module.zero_grad()
                compiled(batch).backward()
    except Exception as error:
        summary = str(error).strip().partition("\n")[0]
        cause = f"{type(error).__name__}: {summary}"
        log_status(f"{label}: compilation failed, so training continues uncompiled ({cause})")
        return module
    finally:
        module.zero_grad()
        for buffer, saved_buffer in saved_buffers:
            buffer.copy_(saved_buffer)
    return compiled


@contextmanager
def use_deterministic_kernels(device: torch.device) -> Iterator[None]:
    """On CUDA, avoid kernels whose sums have no fixed order, and warn of those that remain."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    # Filling each new tensor with NaN would cost a kernel launch.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
