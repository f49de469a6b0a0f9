"""Conversion of published checkpoints to avgaze's key names, without running their code."""

import pickle
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from avgaze.config.model import RESNET50_BLOCKS, PublishedWeights, TwoStreamSettings
from avgaze.core.errors import AvgazeError
from avgaze.training.models.audio_visual.resnet3d import ResNet3d
from avgaze.training.models.audio_visual.soundnet import SoundNet
from avgaze.training.models.two_stream import TwoStreamNetwork
from avgaze.training.models.weights import LAYOUT_FIX, check_shapes, get_loadable_tensors
from avgaze.training.weights.legacy_checkpoints import read_pre_zip_tensors
from avgaze.training.weights.unpickler import RestrictedUnpickler

StateDict = dict[str, Tensor]
# The RGB mean and standard deviation (0 to 255) used in training, by the number of classes.
_KINETICS_NORMALIZATION = {
    400: ((114.7748, 107.7354, 99.4750), (1.0, 1.0, 1.0)),
    700: (255 * np.array([0.4345, 0.4051, 0.3775]), 255 * np.array([0.2768, 0.2713, 0.2737])),
}
_NORM_PARTS = {"weight": "gamma", "bias": "beta", "running_mean": "mean", "running_var": "var"}


def convert_checkpoint(
    name: PublishedWeights, path: Path, display_name: str
) -> tuple[StateDict, dict[str, Any]]:
    """Return the validated tensors of the checkpoint `name` at `path`, and metadata about it.

    `display_name` identifies the file in errors.
    """
    readers: dict[str, Callable[[Path], tuple[StateDict, dict[str, Any]]]] = {
        "kinetics": _read_kinetics,
        "soundnet": _read_soundnet,
        "deepnet": _read_deepnet,
    }
    try:
        weights, metadata = readers[name](path)
    except pickle.UnpicklingError as error:
        actual = f"a file that is corrupt or would run code ({str(error).strip()[:80]})"
        raise AvgazeError(
            display_name, "a checkpoint of tensors and plain values", actual, LAYOUT_FIX
        ) from None
    except KeyError as error:
        raise AvgazeError(
            display_name, f"the key {error}", "a checkpoint without that key", LAYOUT_FIX
        ) from None
    except Exception as error:  # PyTorch, NumPy and pickle raise many types on a corrupt file.
        actual = f"a file that failed to load ({type(error).__name__}: {str(error)[:200]})"
        raise AvgazeError(display_name, f"the {name} checkpoint", actual, LAYOUT_FIX) from None
    shapes = get_tensor_shapes(name)
    check_shapes(shapes, weights, display_name)
    for key in shapes:
        tensor = weights[key]
        is_dense_float = tensor.layout == torch.strided and tensor.is_floating_point()
        if not (is_dense_float and tensor.float().isfinite().all()):
            expected = f"a dense tensor of finite floats in {key}"
            actual = "NaN or infinity" if is_dense_float else f"{tensor.dtype}, {tensor.layout}"
            raise AvgazeError(display_name, expected, actual, LAYOUT_FIX)
    return {key: weights[key].float().clone() for key in shapes}, {"is_the_papers": True} | metadata


def get_tensor_shapes(name: PublishedWeights) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor that the published weights `name` must provide."""
    with torch.device("meta"):
        if name == "deepnet":
            network: nn.Module = nn.ModuleDict(
                dict(TwoStreamNetwork(TwoStreamSettings(variant="ssnet")).list_deepnet_layers())
            )
        else:
            network = ResNet3d(1, RESNET50_BLOCKS) if name == "kinetics" else SoundNet()
    return {key: tensor.shape for key, tensor in get_loadable_tensors(network).items()}


def _read_torch_tensors(path: Path) -> StateDict:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    tensors = _read_zip_tensors(path) if is_zip else read_pre_zip_tensors(path)
    return {re.sub(r"^(module\.)+", "", key): tensor for key, tensor in tensors.items()}


def _read_zip_tensors(path: Path) -> StateDict:
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns about unknown pickle protocols.
        saved = torch.load(path, "cpu", weights_only=True)
    return {key: t for key, t in saved.get("state_dict", saved).items() if isinstance(t, Tensor)}


def _read_kinetics(path: Path) -> tuple[StateDict, dict[str, Any]]:
    weights = _read_torch_tensors(path)
    if (class_count := len(weights["fc.weight"])) not in _KINETICS_NORMALIZATION:
        raise ValueError(f"fc.weight has {class_count} classes, expected 400 or 700")
    if "layer3.6.conv1.weight" in weights:
        raise ValueError("it has the key layer3.6.conv1.weight, so it is deeper than ResNet-50")
    weights["mean"], weights["deviation"] = map(torch.tensor, _KINETICS_NORMALIZATION[class_count])
    return weights, {"name": f"kinetics-{class_count}", "is_the_papers": class_count == 400}


def _read_soundnet(path: Path) -> tuple[StateDict, dict[str, Any]]:
    with path.open("rb") as file:
        is_numpy = file.read(6) == b"\x93NUMPY"
    tensors = _read_tensorflow_soundnet(path) if is_numpy else _read_torch_tensors(path)
    with torch.device("meta"):
        convolution_indices = [
            n for n, layer in enumerate(SoundNet().layers) if isinstance(layer, nn.Conv1d)
        ]
    prefixes = {"soundnet8.": "layers."}
    for number, index in enumerate(convolution_indices, 1):
        prefixes |= {
            f"conv{number}.": f"layers.{index}.",
            f"batchnorm{number}.": f"layers.{index + 1}.",
        }
    weights = {
        new_prefix + key.removeprefix(old_prefix): tensor.flatten(2) if tensor.ndim == 4 else tensor
        for key, tensor in tensors.items()
        for old_prefix, new_prefix in prefixes.items()
        if key.startswith(old_prefix)
    }
    return weights, {"name": "soundnet"}


class _ArrayPlaceholder:
    """Replaces a pickled array or dtype, because NumPy's classes can crash on a corrupt state."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def to_tensor(self) -> Tensor:
        _, shape, kind, is_fortran, content = self.state
        dtype = np.dtype(kind.arguments[0]).newbyteorder(kind.state[1])
        # Python 2 pickles store bytes as text.
        content = content.encode("latin1") if isinstance(content, str) else content
        values = np.frombuffer(content, dtype)
        return torch.tensor(values.reshape(shape, order="F" if is_fortran else "C"))


class _ArrayUnpickler(RestrictedUnpickler):
    """Unpickles only NumPy arrays."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _ArrayPlaceholder
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes for Python 2.
            return lambda text, _encoding: text.encode("latin1")
        return super().find_class(module, name)


def _read_tensorflow_soundnet(path: Path) -> StateDict:
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        (layers,) = _ArrayUnpickler(file).load().state[-1]
    weights = {}
    for n in range(1, 8):
        layer = {key: array.to_tensor() for key, array in layers[f"conv{n}"].items()}
        weights[f"conv{n}.weight"] = layer["weights"].permute(3, 2, 0, 1)
        weights[f"conv{n}.bias"] = layer["biases"]
        weights |= {
            f"batchnorm{n}.{torch_name}": layer[tensorflow_name]
            for torch_name, tensorflow_name in _NORM_PARTS.items()
        }
    return weights


def _read_deepnet(path: Path) -> tuple[StateDict, dict[str, Any]]:
    """Read a Caffe model: a protocol buffer of layers, in the current format or in version 1."""
    name_and_blobs, weights = {100: (1, 7), 2: (4, 6)}, {}
    for field, layer in _iter_protobuf_fields(memoryview(path.read_bytes())):
        if field in name_and_blobs:
            name_field, blob_field = name_and_blobs[field]
            name = bytes(dict(_iter_protobuf_fields(layer))[name_field]).decode()
            blobs = (
                _parse_blob(value)
                for number, value in _iter_protobuf_fields(layer)
                if number == blob_field
            )
            for kind, blob in zip(("weight", "bias"), blobs, strict=False):
                weights[f"{name}.{kind}"] = blob.flatten() if kind == "bias" else blob
    return weights, {"name": "deepnet"}


def _parse_blob(message: memoryview) -> Tensor:
    fields = dict(_iter_protobuf_fields(message))
    shape = [fields.get(number, 0) for number in (1, 2, 3, 4)]
    if 7 in fields:
        shape, packed = [], dict(_iter_protobuf_fields(fields[7]))[1]
        while len(packed):
            side, packed = _parse_varint(packed)
            shape.append(side)
    return torch.tensor(np.frombuffer(fields[5], "<f4").reshape(shape))


def _iter_protobuf_fields(message: memoryview) -> Iterator[tuple[int, Any]]:
    """Yield each field number of a protocol buffer, with its integer or its bytes."""
    while len(message):
        tag, message = _parse_varint(message)
        if tag & 7 in (0, 2):
            size, message = _parse_varint(message)
        else:
            size = {1: 8, 5: 4}.get(tag & 7, -1)
        if tag & 7 == 0:
            yield tag >> 3, size
        elif 0 <= size <= len(message):
            yield tag >> 3, message[:size]
            message = message[size:]
        else:
            raise ValueError("the file is truncated, or is not a Caffe model")


def _parse_varint(data: memoryview) -> tuple[int, memoryview]:
    last = next(n for n in range(10) if data[n] < 128)
    return sum((data[n] & 127) << 7 * n for n in range(last + 1)), data[last + 1 :]
