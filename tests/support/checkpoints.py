"""Synthetic weights in the layouts of the published checkpoints."""

import pickle

import numpy as np
import torch

SOUNDNET = [
    (16, 64, 0),
    (32, 32, 4),
    (64, 16, 8),
    (128, 8, 11),
    (256, 4, 14),
    (512, 4, 18),
    (1024, 4, 21),
]


def make_kernel(*shape):
    return (
        torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
        / np.prod(shape[1:]) ** 0.5
    )


def make_norm_weights(name, channels):
    parts = ("weight", "bias", "running_mean", "running_var")
    return {
        f"{name}.{part}": torch.linspace(0.2, 0.3 + n / 9, channels) for n, part in enumerate(parts)
    }


def iter_soundnet_layers():
    for n, ((out, k, index), into) in enumerate(
        zip(SOUNDNET, [1, 16, 32, 64, 128, 256, 512], strict=True), 1
    ):
        yield n, index, make_kernel(out, into, k), make_kernel(out), make_norm_weights("", out)


def save_soundnet(path, layout):
    keys = {}
    for n, index, weight, bias, statistics in iter_soundnet_layers():
        if layout.endswith("npy"):
            arrays = (weight.permute(2, 1, 0)[:, None], bias, *statistics.values())
            names = ("weights", "biases", "gamma", "beta", "mean", "var")
            keys[f"conv{n}"] = {
                name: array.numpy() for name, array in zip(names, arrays, strict=True)
            }
            continue
        names = (f"module.soundnet8.{index}", f"module.soundnet8.{index + 1}")
        conv, bn = names if layout == "stavis" else (f"conv{n}", f"batchnorm{n}")
        keys |= {
            f"{conv}.weight": weight.unsqueeze(2 if layout == "stavis" else 3),
            f"{conv}.bias": bias,
        }
        keys |= {bn + part: tensor for part, tensor in statistics.items()}
    with path.open("wb") as file:
        if layout == "npy":
            np.save(file, keys)
        elif layout == "old npy":
            keys["conv2"]["weights"] = np.asfortranarray(keys["conv2"]["weights"])
            header = {"descr": "|O", "fortran_order": False, "shape": ()}
            np.lib.format.write_array_header_1_0(file, header)
            pickle.dump(np.array(keys), file, protocol=2)
        else:
            torch.save(
                keys | {"conv8_objs.weight": make_kernel(2)},
                file,
                _use_new_zipfile_serialization=False,
            )
    return path
