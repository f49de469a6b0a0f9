"""Synchronization of the processes that train one network together."""

import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from typing import override

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from avgaze.runtime.process_group import RankInfo

# The parent detects a dead process immediately, so this only has to outlast uneven workloads.
_COLLECTIVE_TIMEOUT = timedelta(hours=2)


class SingleProcessStrategy:
    """The collective operations for a single process, where they do nothing."""

    def wrap_loss(self, loss_module: nn.Module) -> nn.Module:
        """Return `loss_module`, with its gradients averaged over the processes."""
        return loss_module

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of `tensor` over the processes."""
        return tensor

    def broadcast_buffers(self, network: nn.Module) -> None:
        """Overwrite the buffers of `network` with those of rank 0."""

    def wait_at_barrier(self) -> None:
        """Block until every process has called this method."""


class DdpStrategy(SingleProcessStrategy):
    """Data-parallel training, with one process per device on one machine.

    The processes find each other through the file `store_path` and connect over the loopback
    interface, so no port is opened to the network.
    """

    def __init__(self, rank_info: RankInfo, device: torch.device, store_path: Path) -> None:
        warnings.filterwarnings("ignore", "Grad strides do not match")  # Harmless for 1x1 kernels.
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        os.environ["LOCAL_RANK"] = str(rank_info.rank)  # For custom models, as under torchrun.
        self._device_ids = [device.index] if device.type == "cuda" else None
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=dist.FileStore(str(store_path), rank_info.world_size),  # type: ignore[attr-defined]
            rank=rank_info.rank,
            world_size=rank_info.world_size,
            timeout=_COLLECTIVE_TIMEOUT,
        )

    @override
    def wrap_loss(self, loss_module: nn.Module) -> nn.Module:
        # A batch may leave some parameters unused. This option also keeps the order of
        # the gradient sums the same at every step, which exact resuming needs.
        return DistributedDataParallel(loss_module, self._device_ids, find_unused_parameters=True)

    @override
    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        total = tensor.clone()
        dist.all_reduce(total)
        return total

    @override
    def broadcast_buffers(self, network: nn.Module) -> None:
        for buffer in network.buffers():
            dist.broadcast(buffer, 0)

    @override
    def wait_at_barrier(self) -> None:
        dist.barrier(device_ids=self._device_ids)
