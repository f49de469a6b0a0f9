"""Published checkpoints, tested on synthetic files in their layouts, not on the real files."""

import json
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from avgaze.artifacts.run_manifest import describe_model_caveat
from avgaze.config.model import AudioVisualSettings, TwoStreamSettings
from avgaze.config.params import load_params
from avgaze.core.errors import AvgazeError
from avgaze.core.run_id import RunId
from avgaze.stages.weights import prepare_weights
from avgaze.training.model_factory import build_model
from avgaze.training.weights.conversion import convert_checkpoint
from avgaze.training.weights.legacy_checkpoints import read_pre_zip_tensors
from tests.support.checkpoints import (
    iter_soundnet_layers,
    make_kernel,
    make_norm_weights,
    save_soundnet,
)
from tests.support.replicas import write_archive
from tests.support.workspaces import (
    add_experiments,
    evaluate_experiment,
    invoke_command,
    replace_text,
    run_command,
)

DEEPNET = [(96, 7), (256, 5), (512, 3), (512, 5), (512, 5), (256, 7), (128, 11), (32, 11), (1, 13)]


def make_resnet_weights(class_count=400):
    keys = {"conv1.weight": make_kernel(64, 3, 7, 7, 7)} | make_norm_weights("bn1", 64)
    previous_channels = 64
    for layer, (block_count, width) in enumerate([(3, 64), (4, 128), (6, 256)], 1):
        keys[f"layer{layer}.0.downsample.0.weight"] = make_kernel(
            4 * width, previous_channels, 1, 1, 1
        )
        keys |= make_norm_weights(f"layer{layer}.0.downsample.1", 4 * width)
        for block in (f"layer{layer}.{n}" for n in range(block_count)):
            for n, (out, into, k) in enumerate(
                [(width, previous_channels, 1), (width, width, 3), (4 * width, width, 1)], 1
            ):
                keys |= {
                    f"{block}.conv{n}.weight": make_kernel(out, into, k, k, k)
                } | make_norm_weights(f"{block}.bn{n}", out)
            previous_channels = 4 * width
    return keys | {
        "layer4.0.conv1.weight": make_kernel(2, 2),
        "fc.weight": make_kernel(class_count, 2048),
    }


def encode_varint(number):
    return (
        bytes([number])
        if number < 128
        else bytes([number & 127 | 128]) + encode_varint(number >> 7)
    )


def encode_field(number, value):
    if isinstance(value, int):
        return encode_varint(number << 3) + encode_varint(value)
    return encode_varint(number << 3 | 2) + encode_varint(len(value)) + value


def make_deepnet_blobs():
    blobs, previous_channels = {}, 3
    for n, (out, k) in enumerate(DEEPNET, 1):
        blobs[f"conv{n}"] = [1.4 * make_kernel(out, previous_channels, k, k), make_kernel(out) / 50]
        previous_channels = out
    return blobs | {"relu1": [], "deconv1": [make_kernel(1, 1, 8, 8)]}


def encode_caffemodel(blobs, *, version_1=False):
    def encode_blob(tensor):
        data = encode_field(5, tensor.numpy().tobytes())
        if version_1:
            shape = (1, 1, 1, *tensor.shape)[-4:]
            return encode_field(
                6, b"".join(encode_field(n, side) for n, side in enumerate(shape, 1)) + data
            )
        return encode_field(
            7, data + encode_field(7, encode_field(1, b"".join(map(encode_varint, tensor.shape))))
        )

    layer, name_field = (2, 4) if version_1 else (100, 1)
    layers = (
        encode_field(name_field, name.encode()) + b"".join(map(encode_blob, b))
        for name, b in blobs.items()
    )
    return encode_field(1, b"SalNet") + b"".join(encode_field(layer, content) for content in layers)


def build_pretrained_network(settings, **files):
    network = build_model(settings).eval()
    record = network.load_starting_weights(lambda name: convert_checkpoint(name, files[name], name))
    return network, describe_model_caveat(
        {"model": settings.model_dump(), "starting_weights": record}
    )


@pytest.mark.parametrize(
    ("class_count", "prefix", "red"),
    [(400, "module.module.", 255 - 114.7748), (700, "", 0.5655 / 0.2768)],
)
@torch.no_grad()
@pytest.mark.slow
def test_kinetics_weights_set_color_normalization(tmp_path, class_count, prefix, red):
    keys, file = make_resnet_weights(class_count), tmp_path / "resnet.pth"
    torch.save({"arch": "resnet-50", "state_dict": {prefix + k: v for k, v in keys.items()}}, file)
    settings = AudioVisualSettings(variant="visual_only", visual_weights="kinetics")
    network, caveat = build_pretrained_network(settings, kinetics=file)
    assert all(torch.equal(p, keys[name]) for name, p in network.visual.named_parameters())
    captured = []
    network.visual.conv1.register_forward_pre_hook(
        lambda _, arguments: captured.append(arguments[0])
    )
    network.visual(torch.full((1, 16, 32, 32, 3), 255, dtype=torch.uint8))
    assert captured[0][0, 0, 0, 0, 0] == pytest.approx(red, 1e-5)
    assert caveat == (
        None if class_count == 400 else "not the paper's starting weights (visual kinetics-700)"
    )


@pytest.mark.parametrize("layout", ["stavis", "final", "npy", "old npy"])
@torch.no_grad()
@pytest.mark.slow
def test_soundnet_gives_same_features_for_each_layout(tmp_path, layout):
    settings = AudioVisualSettings(width=1 / 16, audio_weights="soundnet")
    network, caveat = build_pretrained_network(
        settings, soundnet=save_soundnet(tmp_path / "weights", layout)
    )
    audio = make_kernel(1, 35_280)
    x = 256 * audio[:, None]
    for n, _, weight, bias, statistics in iter_soundnet_layers():
        scale, shift, mean, variance = statistics.values()
        x = F.batch_norm(
            F.conv1d(x, weight, bias, 2, weight.shape[2] // 2), mean, variance, scale, shift
        )
        x = F.max_pool1d(x.relu(), {1: 8, 2: 8, 5: 4, 7: 2}.get(n, 1))
    torch.testing.assert_close(network.audio(audio), x[..., 0])
    assert caveat == "not the paper's starting weights (visual random, audio soundnet)"


@pytest.mark.parametrize(
    ("variant", "version_1"), [("ssnet", True), ("stsconvnet", False), ("stsavgnet", False)]
)
@torch.no_grad()
@pytest.mark.slow
def test_two_stream_network_matches_deepnet_on_identical_streams(tmp_path, variant, version_1):
    blobs, file = make_deepnet_blobs(), tmp_path / "deep.caffemodel"
    file.write_bytes(encode_caffemodel(blobs, version_1=version_1))
    network, caveat = build_pretrained_network(
        TwoStreamSettings(variant=variant, weights="deepnet"), deepnet=file
    )
    flow = make_kernel(1, 16, 24, 2) * 9
    rgb = 255 * torch.cat([(flow + 1) / 2, flow.norm(dim=3, keepdim=True).clamp(max=1)], dim=3)
    x = ((rgb.flip(3) - torch.tensor([100, 110, 118])) * 2 / 255).permute(0, 3, 1, 2)
    for n, (_, k) in enumerate(DEEPNET, 1):
        x = F.conv2d(x, *blobs[f"conv{n}"], padding=k // 2)
        x = x.relu() if n < 9 else x
        x = F.local_response_norm(x, 5) if n == 1 else x
        x = F.max_pool2d(x, 3, 2, ceil_mode=True) if n <= 2 else x
    expected = F.conv_transpose2d(x, *blobs["deconv1"], stride=4, padding=2)[:, 0]
    torch.testing.assert_close(network({"frames": rgb[:, None], "flow": flow}), expected)
    assert caveat is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("kinetics", {"fc.weight": make_kernel(400, 2)}, "conv1.weight"),
        ("kinetics", {"conv1.weight": make_kernel(2)}, "fc.weight"),
        (
            "kinetics",
            lambda: make_resnet_weights() | {"layer3.5.bn2.bias": make_kernel(9)},
            r"bn2.bias with shape \(256,\)",
        ),
        (
            "kinetics",
            lambda: make_resnet_weights() | {"layer3.6.conv1.weight": make_kernel(2)},
            "deeper",
        ),
        ("soundnet", b"<html>", "corrupt|checkpoint"),
        ("deepnet", lambda: encode_caffemodel({"conv1": [make_kernel(96, 3, 7, 7)]}), "conv1.bias"),
        (
            "deepnet",
            lambda: encode_caffemodel({"conv1": [make_kernel(96, 3, 7, 7)]})[:-5],
            "truncated",
        ),
    ],
)
@pytest.mark.slow
def test_convert_checkpoint_rejects_missing_key_or_wrong_shape(tmp_path, name, content, message):
    content, file = content() if callable(content) else content, tmp_path / "file"
    file.write_bytes(content) if isinstance(content, bytes) else torch.save(content, file)
    with pytest.raises(AvgazeError, match=message):
        convert_checkpoint(name, file, "file")


def test_convert_checkpoint_rejects_huge_memo_index(tmp_path):
    put = pickle.LONG_BINPUT + (10**6).to_bytes(4, "little")
    (tmp_path / "file").write_bytes(pickle.EMPTY_DICT + put + pickle.STOP)
    with pytest.raises(AvgazeError) as raised:
        convert_checkpoint("soundnet", tmp_path / "file", "file")
    assert "invalid memo index 1000000" in raised.value.actual


def save_pre_zip(file, value):
    torch.save(value, file, _use_new_zipfile_serialization=False)


def test_pre_zip_checkpoint_gives_the_saved_tensors(tmp_path):
    matrix = torch.arange(24.0).view(4, 6)
    tensors = {
        "matrix": matrix,
        "view": matrix.T[1::2, 1:],
        "parameter": torch.nn.Parameter(matrix.half()),
        "count": torch.tensor(7),
        "empty": torch.empty(0, 3),
    }
    optimizer = {"state": {0: {"momentum_buffer": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}
    save_pre_zip(tmp_path / "a.pth", {"epoch": 3, "state_dict": tensors, "optimizer": optimizer})
    torch.testing.assert_close(read_pre_zip_tensors(tmp_path / "a.pth"), tensors, rtol=0, atol=0)
    os.truncate(tmp_path / "a.pth", (tmp_path / "a.pth").stat().st_size - 9)
    with pytest.raises(AvgazeError, match="truncated"):
        convert_checkpoint("soundnet", tmp_path / "a.pth", "a.pth")


@pytest.mark.parametrize(
    "save", [lambda file, value: torch.save(value, file), save_pre_zip, np.save]
)
def test_convert_checkpoint_does_not_run_pickled_code(tmp_path, save):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with (tmp_path / "file").open("wb") as file:
        save(file, {"conv1": CreatesDirectory()})
    with pytest.raises(AvgazeError, match="would run code"):
        convert_checkpoint("soundnet", tmp_path / "file", "file")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_train_downloads_and_records_starting_weights(
    ingested, server, tmp_path, low_resolution_scoring
):
    audio = save_soundnet(tmp_path / "soundnet8.pth", "stavis").read_bytes()
    bundle = server.directory / "weights" / "pretrained_models.tar.gz"
    replace_text(ingested.params_path, "audio_width: 0.0625", "audio_weights: soundnet")
    with pytest.raises(AvgazeError, match="HTTP 404"):
        invoke_command(ingested, "train heard")
    assert not ingested.get_run_directory(RunId("heard", 1)).exists()

    write_archive(bundle, {"pretrained_models/soundnet8.pth": audio})
    invoke_command(ingested, "train heard")
    record = json.loads(
        (ingested.get_run_directory(RunId("heard", 1)) / "manifest.json").read_text()
    )["starting_weights"]
    assert record["audio"]["url"].endswith("/stavis/data/pretrained_models.tar.gz")
    assert (record["audio"]["is_the_papers"], record["visual"]["name"]) == (True, "random")
    assert evaluate_experiment(ingested, "heard")["caveat"].endswith(
        "(visual random, audio soundnet)"
    )
    assert bundle.name in ingested.get_weight_pins_path("soundnet").read_text()


@pytest.mark.slow
def test_prepare_weights_accepts_custom_file_or_url(ingested, server):
    file = save_soundnet(ingested.root / "custom.pth", "final")
    server.directory.mkdir()
    (server.directory / "custom.pth").write_bytes(file.read_bytes())
    params, origins = ingested.params_path.read_text(), []
    for location in ("custom.pth", f"{server.url}/custom.pth"):
        ingested.params_path.write_text(f"weights: {{soundnet: '{location}'}}\n{params}")
        for _ in range(2):
            prepare_weights(ingested, load_params(ingested), "soundnet", only_if_outdated=True)
        origins.append(
            json.loads((ingested.get_weights_directory("soundnet") / "manifest.json").read_text())[
                "origin"
            ]
        )
    assert (origins[0]["file"], origins[1]["url"]) == ("custom.pth", f"{server.url}/custom.pth")
    assert origins[0]["checkpoint_sha256"] == origins[1]["checkpoint_sha256"]
    assert len(server.requests) == 1


@pytest.mark.slow
def test_weights_stage_precedes_training_and_depends_on_file(ingested):
    file = save_soundnet(ingested.root / "custom.pth", "final")
    model = "{name: audio_visual, audio_weights: soundnet}"
    add_experiments(ingested, f"custom: {{model: {model}, train: [tiny], test: [tiny]}}")
    replace_text(
        ingested.params_path, "experiments:", "weights: {soundnet: custom.pth}\nexperiments:"
    )
    run_command(ingested.root, "dvc", "init", "--no-scm")
    invoke_command(ingested, "sync")
    assert "stage 'weights-soundnet'" in run_command(
        ingested.root, "dvc", "repro", "weights-soundnet"
    )
    assert "weights-soundnet" in run_command(
        ingested.root, "dvc", "dag", "--dot", "train-custom-fold-1"
    )
    save_soundnet(file, "stavis")
    assert "custom.pth" in run_command(ingested.root, "dvc", "status", "weights-soundnet")


def test_describe_model_caveat_returns_none_for_baseline():
    assert describe_model_caveat({"model": {"name": "centre"}}) is None


@pytest.mark.slow
def test_prepare_weights_runs_once_for_concurrent_calls(ingested, capsys):
    save_soundnet(ingested.root / "custom.pth", "final")
    replace_text(
        ingested.params_path, "experiments:", "weights: {soundnet: custom.pth}\nexperiments:"
    )
    prepare = partial(prepare_weights, ingested, load_params(ingested), only_if_outdated=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(prepare, ["soundnet"] * 3))
    assert capsys.readouterr().err.count("weights soundnet:") == 1
