"""Reading of checkpoints from before PyTorch 1.6, such as the papers', without running code.

`torch.load` rejects this format under `weights_only=True`. A file is five pickles (a magic number,
a version, system information, the object and its storages' keys), then each storage's element count
and bytes.
"""

import os
import pickle
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch

from avgaze.training.weights.unpickler import RestrictedUnpickler

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}


@dataclass
class _Storage:
    dtype: torch.dtype
    values: torch.Tensor | None = None  # Read after the pickles.


class _TensorView:
    """A placeholder for a tensor until its storage has been read."""

    def __init__(self, *state: Any) -> None:
        self.state = state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state  # Before PyTorch 0.3, tensors were pickled with a state.

    def to_tensor(self) -> torch.Tensor:
        (storage, view_offset), offset, shape, strides = self.state[:4]
        values: torch.Tensor = storage.values
        return values.as_strided(shape, strides, view_offset + offset)


class _TensorUnpickler(RestrictedUnpickler):
    """Unpickles only tensors, and collects their storages in `storages`."""

    def __init__(self, file: IO[bytes], storages: dict[str, _Storage]) -> None:
        super().__init__(file)
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda"):
            if name.endswith("Storage") and (dtype := _DTYPES.get(name.removesuffix("Storage"))):
                return dtype
            if name.endswith("Tensor") and name.removesuffix("Tensor") in _DTYPES:
                return _TensorView
        match module, name:
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return _TensorView
            case ("torch._utils", "_rebuild_parameter") | ("torch.nn.parameter", "Parameter"):
                return lambda tensor, *_: tensor
            case "torch", "Size":
                return tuple
            case "collections", "OrderedDict":
                return OrderedDict
        return super().find_class(module, name)

    def persistent_load(self, identifier: Any) -> tuple[_Storage, int]:
        if identifier[0] != "storage":
            raise pickle.UnpicklingError(f"it holds a {identifier[0]}")
        _, dtype, key, _device, _count, view = identifier
        return self._storages.setdefault(key, _Storage(dtype)), view[1] if view else 0


def read_pre_zip_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Return the tensors of the saved dictionary, or of its `state_dict` entry if it has one."""
    storages: dict[str, _Storage] = {}
    with path.open("rb") as file:
        pickles = (_TensorUnpickler(file, storages).load() for _ in range(5))
        if next(pickles) != _MAGIC_NUMBER:
            raise pickle.UnpicklingError("it lacks PyTorch's magic number")
        _version, _system, saved, keys = pickles
        for key in keys:
            storage = storages[key]
            remaining = os.fstat(file.fileno()).st_size - file.tell() - 8
            size = int.from_bytes(file.read(8), "little") * storage.dtype.itemsize
            if size > remaining:
                raise pickle.UnpicklingError(f"it is truncated in a tensor of {size:,} bytes")
            content = torch.empty(size, dtype=torch.uint8)
            file.readinto(content.numpy().data)
            storage.values = content.view(storage.dtype)
    entries = saved.get("state_dict", saved).items()
    return {key: view.to_tensor() for key, view in entries if isinstance(view, _TensorView)}
