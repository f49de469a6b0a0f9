"""The public data loaders, for use in a researcher's own PyTorch code."""

import random
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, cast

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, DataLoader, Dataset, default_collate, get_worker_info

from avgaze.core.errors import AvgazeError, make_unknown_name_error
from avgaze.core.workspace import Workspace, is_url
from avgaze.preprocessing.shards.local_storage import ShardStorage
from avgaze.preprocessing.shards.reader import StorageFactory
from avgaze.preprocessing.shards.remote_storage import open_s3_copy, open_storage
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.inputs import Clip, Inputs
from avgaze.training.data.leakage import select_videos_by_role
from avgaze.training.data.loader import LoaderWorkerError, create_data_loader, forward_worker_error
from avgaze.training.data.sampling import VideoClips, sample_mirroring
from avgaze.training.data.stream_plan import partition_for_rank

__all__ = ["GazeClips", "Inputs", "load_batches", "stream_batches"]

_ROLES = ("train", "val", "test")


class GazeClips(Dataset[dict[str, Any]]):
    """A map-style dataset with one clip for each frame that has gaze.

    It covers the videos of one `fold` and `role` ("train", "val" or "test") of `datasets`, ordered
    by video and frame. `inputs` selects the tensors of each item. `workspace` is the workspace
    directory or a directory inside it.
    """

    def __init__(
        self,
        datasets: str | Sequence[str],
        inputs: Inputs,
        *,
        fold: int = 1,
        role: str = "train",
        workspace: str | Path = ".",
    ) -> None:
        self._dataset, videos = _select_clips(
            datasets, inputs, fold, role, _find_workspace(workspace)
        )
        self.clips: ConcatDataset[Clip] = ConcatDataset(cast(Any, videos))
        self._uses_mirroring = inputs.mirror and role == "train"

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> dict[str, Any]:
        try:
            return self._read_clip(index)
        except AvgazeError as error:
            if get_worker_info() is None:
                raise
            raise LoaderWorkerError(str(error)) from None

    def _read_clip(self, index: int) -> dict[str, Any]:
        clip = sample_mirroring(self.clips[index]) if self._uses_mirroring else self.clips[index]
        return self._dataset[clip] | self._dataset.get_labels(clip)

    @staticmethod
    def collate(items: list[dict[str, Any]]) -> dict[str, Any]:
        """Stack `items` into a batch, padding `points` with NaN to the largest point count."""
        points = pad_sequence([item["points"] for item in items], True, torch.nan)
        batch: dict[str, Any] = default_collate([item | {"points": 0} for item in items])
        return batch | {"points": points}


class _LoaderGazeClips(GazeClips):
    """`GazeClips` for `create_data_loader`, which raises the errors that its workers return."""

    def __getitem__(self, index: int) -> Any:
        """Return the clip at `index`, or in a worker its error, which the loader raises."""
        try:
            return self._read_clip(index)
        except AvgazeError as error:
            return forward_worker_error(error)


def load_batches(
    datasets: str | Sequence[str],
    inputs: Inputs,
    *,
    fold: int = 1,
    role: str = "train",
    workspace: str | Path = ".",
    **options: Any,
) -> DataLoader[dict[str, Any]]:
    """Return a `DataLoader` over `GazeClips`, which reads each clip by random access.

    `options` are passed to `DataLoader`. By default, only the role "train" is shuffled.
    """
    clips = _LoaderGazeClips(datasets, inputs, fold=fold, role=role, workspace=workspace)
    should_shuffle = role == "train" and options.keys().isdisjoint({"sampler", "batch_sampler"})
    options.setdefault("shuffle", should_shuffle)
    if options.get("batch_size", 1) is not None:
        options.setdefault("collate_fn", clips.collate)
    return create_data_loader(clips, **options)


def stream_batches(
    datasets: str | Sequence[str],
    inputs: Inputs,
    *,
    fold: int = 1,
    role: str = "train",
    workspace: str | Path = ".",
    source: str | Path | None = None,
    batch_size: int | None = 1,
    drop_last: bool = False,
    shuffle: bool | None = None,
    shuffle_buffer: int = 1000,
    rank: int | None = None,
    world_size: int | None = None,
    **options: Any,
) -> DataLoader[dict[str, Any]]:
    """Return a loader of the same clips as `load_batches` that reads each shard sequentially.

    `source` is the directory or the http(s):// or s3:// URL of a copy of a workspace's `data/`.
    `shuffle_buffer` is the number of clips from which each worker draws at random. `rank` and
    `world_size` default to those of `torch.distributed`. `options` are passed to `DataLoader`.
    """
    from webdataset.utils import pytorch_worker_info

    from avgaze.training.data.streaming import ClipStream

    default_rank, default_world_size, *_ = pytorch_worker_info()
    world_size = default_world_size if world_size is None else world_size
    rank = (default_rank if world_size > 1 else 0) if rank is None else rank
    _check_stream_arguments(batch_size, shuffle_buffer, rank, world_size)
    root, factory = _open_source(source) if source else (_find_workspace(workspace), open_storage)
    clip_dataset, videos = _select_clips(
        datasets, inputs, fold, role, root, storage_factory=factory, use_frame_cache=False
    )
    if shuffle := role == "train" if shuffle is None else shuffle:
        # A constant seed: each rank gets a mix of the datasets, and ranks need not communicate.
        random.Random(0).shuffle(videos)
    collate = options.pop("collate_fn", None) or GazeClips.collate
    stream = ClipStream(
        clip_dataset,
        partition_for_rank(videos, rank, world_size, batch_size or 1, drop_last=drop_last),
        shuffle_buffer=shuffle_buffer if shuffle else 0,
        mirror=inputs.mirror and role == "train",
        collate=collate if batch_size else itemgetter(0),
        generator=options.get("generator"),
    )
    return create_data_loader(stream, batch_size=None, collate_fn=_return_unchanged, **options)


def _return_unchanged[T](batch: T) -> T:
    return batch


def _check_stream_arguments(
    batch_size: int | None, shuffle_buffer: int, rank: int, world_size: int
) -> None:
    sizes = {"batch_size": batch_size, "shuffle_buffer": shuffle_buffer, "world_size": world_size}
    for name, size in sizes.items():
        if size is not None and size < 1:
            raise AvgazeError(name, "an integer of at least 1", repr(size), f"increase `{name}`")
    if not 0 <= rank < world_size:
        raise AvgazeError(
            "rank",
            f"an integer from 0 to {world_size - 1}",
            repr(rank),
            "correct `rank` or `world_size`",
        )


def _find_workspace(directory: str | Path) -> Workspace:
    start = Path(directory).resolve()
    if not (start.is_dir() and (workspace := Workspace.find_nearest(start))):
        expected = "a workspace (a directory that contains params.yaml) or a directory inside one"
        actual = "no params.yaml in it or above it" if start.is_dir() else "no such directory"
        raise AvgazeError(start, expected, actual, "pass the workspace directory as `workspace`")
    return workspace


def _open_source(source: str | Path) -> tuple[Workspace, StorageFactory]:
    """Return a workspace and a storage factory that read from `source`.

    The workspace is a placeholder: only its relative paths below `data/` are used.
    """
    location, workspace = str(source), Workspace(Path())
    if is_url(location):
        from avgaze.preprocessing.shards.http_storage import HttpStorage

        return workspace, partial(HttpStorage, location)
    if location.startswith("s3://"):
        return workspace, partial(open_s3_copy, location, "`source`")
    directory = Path(source).expanduser().absolute()
    if not (directory / "shards").is_dir():
        expected = "a directory that contains shards/, or an http(s):// or s3:// URL"
        raise AvgazeError("source", expected, repr(location), "pass a copy of a workspace's data/")
    return workspace, lambda path, command: ShardStorage(
        directory.joinpath(*path.parts[1:]), command
    )


def _select_clips(
    datasets: str | Sequence[str],
    inputs: Inputs,
    fold: int,
    role: str,
    workspace: Workspace,
    **dataset_options: Any,
) -> tuple[ClipDataset, list[VideoClips]]:
    if role not in _ROLES:
        raise make_unknown_name_error("role", "role", role, _ROLES)
    names = [datasets] if isinstance(datasets, str) else datasets
    clip_dataset = ClipDataset(workspace, names, inputs, **dataset_options)
    return clip_dataset, select_videos_by_role(clip_dataset, fold, {role: True}, "loader")[0][role]
