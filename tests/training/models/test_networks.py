import copy
from typing import get_args
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from avgaze.config.experiment import TrainingSettings
from avgaze.config.model import AudioVisualSettings, AudioVisualVariant, TwoStreamSettings
from avgaze.core.errors import AvgazeError
from avgaze.training.engine.device import DeviceContext
from avgaze.training.model_factory import build_model
from avgaze.training.models.audio_visual.branches import (
    CenterPrior,
    ResizeConvolution,
    SpatialAttention,
    TemporalAttention,
)
from avgaze.training.models.audio_visual.flat_resnet import FlatResNet
from avgaze.training.models.audio_visual.network import AudioVisualNetwork, StageMeans
from avgaze.training.models.audio_visual.resnet3d import ResNet3d
from avgaze.training.models.layers import LocalResponseNorm, MaskedBatchNorm, standardize_images
from avgaze.training.models.losses import compute_kl_divergence
from avgaze.training.models.two_stream import TwoStreamNetwork

SMALL = AudioVisualSettings(frame_size=32, width=1 / 16, audio_width=1 / 8, blocks=(1, 1, 1))
NARROW = TwoStreamSettings(frame_width=32, frame_height=32, width=1 / 16)
HAS_BFLOAT16_KERNELS = any(map(torch.cpu.get_capabilities().get, ("avx512_bw", "bf16")))
FUSIONS = [
    *({"variant": variant} for variant in ("ssnet", "tsnet", "stsavgnet")),
    *({"variant": v, "fuse_after": n} for v in ("stsmaxnet", "stsconvnet") for n in range(2, 8)),
]
VARIANTS = {
    variant: SMALL.model_copy(update={"variant": variant})
    for variant in get_args(AudioVisualVariant)
}
VARIANTS |= {"-".join(map(str, f.values())): NARROW.model_copy(update=f) for f in FUSIONS}


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def make_batch(has_sound, size=32):
    n = len(has_sound)
    return {
        "frames": torch.randint(256, (n, 16, size, size, 3), dtype=torch.uint8),
        "sound": torch.randn(n, 35_280) / 10,
        "has_sound": torch.tensor(has_sound),
        "density": torch.rand(n, size * size).softmax(dim=1).view(n, size, size),
    }


@pytest.mark.slow
@torch.no_grad()
def test_audio_visual_network_has_published_size_by_default():
    network, batch = AudioVisualNetwork(AudioVisualSettings()).eval(), make_batch([True], 112)
    assert count_parameters(network.audio) == 2_874_320
    assert count_parameters(network.visual) == 17_078_464
    shapes = [stage.shape[1:] for stage in network.visual(batch["frames"])]
    assert shapes == [(64, 16, 56, 56), (256, 8, 28, 28), (512, 4, 14, 14), (1024, 2, 7, 7)]
    assert network.audio.layers(batch["sound"][:, None]).shape == (1, 1024, 2)
    saliency = network.predict(batch)
    assert saliency.shape == (1, 112, 112)
    assert saliency.sum() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("variant", "count"),
    [
        ("ssnet", 25_806_209),
        ("tsnet", 25_806_209),
        ("stsmaxnet", 40_723_457),
        ("stsconvnet", 41_248_257),
    ],
)
def test_two_stream_network_has_published_size_by_default(variant, count):
    with torch.device("meta"):
        assert count_parameters(TwoStreamNetwork(TwoStreamSettings(variant=variant))) == count


def make_full_size_batch(network, n):
    width, height = network.inputs.size
    return make_batch([True] * n) | {
        "frames": torch.randint(
            256, (n, network.inputs.n_frames, height, width, 3), dtype=torch.uint8
        ),
        "flow": torch.rand(n, height, width, 2),
        "density": torch.rand(n, height, width) / (width * height / 2),
    }


def list_untrained_parameters(network):
    """Return the parameters without a gradient. That of `to_map.bias` may cancel to 0."""
    return [
        name
        for name, p in network.named_parameters()
        if p.grad is None or not (p.grad.any() or name.endswith("to_map.bias"))
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "clip_count"),
    [(AudioVisualSettings(), 2), (TwoStreamSettings(frame_width=64, frame_height=48), 1)],
)
def test_network_runs_forward_and_backward_at_full_width(settings, clip_count):
    network = build_model(settings)
    loss, maps = network.compute_loss(batch := make_full_size_batch(network, clip_count))
    loss.backward()
    assert maps.shape == batch["density"].shape
    assert loss.isfinite()
    assert list_untrained_parameters(network) == []


@torch.no_grad()
def test_two_stream_output_has_density_shape_at_default_frame_size():
    network = build_model(TwoStreamSettings(width=1 / 32))
    batch = make_full_size_batch(network, 1)
    assert network.predict(batch).shape == batch["density"].shape


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize(
    ("settings", "n"), [(AudioVisualSettings(), 128), (TwoStreamSettings(), 2)]
)
def test_network_runs_published_batch_size_on_cuda_in_mixed_precision(settings, n):
    device_context = DeviceContext.from_settings(TrainingSettings(device="cuda"))
    network = build_model(settings).to(device_context.device)
    with device_context.enable_autocast():
        loss, _ = network.compute_loss(device_context.move_batch(make_full_size_batch(network, n)))
    loss.backward()
    assert device_context.dtype != torch.float32
    assert all(p.grad.isfinite().all() for p in network.parameters())


def make_corner_batch():
    """Return four clips, each with gaze on a flickering, moving patch in a different corner."""
    batch = make_batch([True, True, False, True])
    y, x = torch.meshgrid(torch.arange(32.0), torch.arange(32.0), indexing="ij")
    corners = torch.tensor([[9.0, 9], [9, 22], [22, 9], [22, 22]])[..., None, None]
    blobs = torch.exp(-((x - corners[:, 0]) ** 2 + (y - corners[:, 1]) ** 2) / 24)
    return batch | {
        "frames": (batch["frames"] * blobs[:, None, ..., None]).byte(),
        "flow": blobs[..., None].repeat(1, 1, 1, 2),
        "density": blobs / blobs.sum(dim=(1, 2), keepdim=True),
    }


@pytest.mark.slow
@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_variant_trains_every_parameter_and_overfits_four_clips(settings):
    network, batch = build_model(settings), make_corner_batch()
    rate = 0.01 if settings.name == "audio_visual" else 0.001
    optimizer = torch.optim.Adam(network.parameters(), rate, fused=True)
    for step in range(300):
        optimizer.zero_grad()
        loss, maps = network.compute_loss(batch)
        loss.backward()
        assert step or list_untrained_parameters(network) == []
        optimizer.step()
        pairs = torch.stack([maps, batch["density"]], dim=1).flatten(2)
        if fits := min(torch.corrcoef(pair)[0, 1] for pair in pairs) > 0.9:
            break
    assert fits


SHARED_SPACE = (
    "location.embed_sound location.project_places location.project_sound location.to_sound"
)


def list_submodules(settings):
    with torch.device("meta"):
        names = (name.split(".") for name, _ in build_model(settings).named_parameters())
    return {".".join([part for part in name if not part.isdigit()][:2]) for name in names}


@pytest.mark.parametrize(
    ("variant", "removed"),
    [
        ("visual_only", f"audio.layers location.resize {SHARED_SPACE}"),
        ("inner_product", SHARED_SPACE),
        ("concatenate_fusion", "aggregation.global_context aggregation.local_context"),
        ("no_spatial_attention", "spatial.to_weight"),
        ("no_temporal_attention", "temporal.to_map temporal.resize"),
    ],
)
def test_ablation_removes_only_its_named_submodules(variant, removed):
    assert (
        list_submodules(VARIANTS[variant])
        == list_submodules(SMALL) - set(removed.split())
        != list_submodules(SMALL)
    )


@torch.no_grad()
@pytest.mark.parametrize(
    ("variant", "inputs"),
    [
        ("full", {"frames", "sound"}),
        ("inner_product", {"frames", "sound"}),
        ("visual_only", {"frames"}),
        ("ssnet", {"frames"}),
        ("tsnet", {"flow"}),
        ("stsavgnet", {"frames", "flow"}),
    ],
)
def test_variant_requests_and_uses_only_its_inputs(variant, inputs):
    network, batch = build_model(VARIANTS[variant]).eval(), make_corner_batch()
    requested = {
        "frames": network.inputs.n_frames,
        "sound": network.inputs.sound,
        "flow": network.inputs.flow,
    }
    changed = {name: network.predict(batch | {name: batch[name].roll(1, 0)}) for name in requested}
    used = {name for name, maps in changed.items() if not torch.equal(maps, network.predict(batch))}
    assert used == {name for name in requested if requested[name]} == inputs


@torch.no_grad()
def test_spatial_attention_matches_published_formula():
    attention, features = SpatialAttention(6, 8, 8, uses_attention=True), torch.rand(2, 6, 8, 8)
    weight = attention.to_weight(torch.stack([features.amax(1), features.mean(1)], 1)).sigmoid()
    torch.testing.assert_close(attention(features), attention.to_map(features * weight))


def test_fuse_streams_applies_operation_of_variant():
    streams = [torch.tensor([1.0, 4.0]), torch.tensor([3.0, 2.0])]
    assert build_model(VARIANTS["stsmaxnet-5"]).fuse_streams(streams).tolist() == [3, 4]
    assert build_model(VARIANTS["stsavgnet"]).fuse_streams(streams).tolist() == [2, 3]
    network = build_model(VARIANTS["stsconvnet-3"])
    assert [name for name, _ in network.list_deepnet_layers()] == [
        *("conv1", "conv2", "conv3") * 2,
        *(f"conv{n}" for n in range(4, 10)),
        "deconv1",
    ]


@pytest.mark.slow
@pytest.mark.skipif(not HAS_BFLOAT16_KERNELS, reason="this CPU has no bfloat16 kernels")
@pytest.mark.parametrize(
    "settings",
    [
        AudioVisualSettings(),
        AudioVisualSettings(frame_size=48, clip_frames=24, width=1 / 16, blocks=(2, 2, 2)),
        AudioVisualSettings(frame_size=96, width=1 / 8, blocks=(1, 1, 1)),
        TwoStreamSettings(frame_width=128, frame_height=96, width=1 / 8),
    ],
    ids=["audio-visual", "narrow", "demo", "two-stream"],
)
def test_convolution_gradient_in_bfloat16_matches_float32(settings):
    network, inputs = build_model(settings), {}
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            layer.register_forward_pre_hook(
                lambda layer, arguments: inputs.update({layer: arguments[0]})
            )
    width, height = network.inputs.size
    frames = torch.randint(256, (2, network.inputs.n_frames, height, width, 3))
    with torch.no_grad():
        network(
            make_batch([True, True]) | {"frames": frames, "flow": torch.rand(2, height, width, 2)}
        )
    for layer, features in list(inputs.items()):
        exact = layer(features)
        with torch.autocast("cpu", torch.bfloat16):
            mixed = layer(features)
        upstream_gradient = torch.randn_like(exact).bfloat16()
        expected, actual = (
            torch.autograd.grad(output, layer.weight, upstream_gradient.to(output.dtype))[0]
            for output in (exact, mixed)
        )
        assert (actual - expected).norm() < 0.1 * expected.norm(), layer


def test_loss_ignores_audio_where_has_sound_is_false():
    network, batch = AudioVisualNetwork(SMALL), make_batch([True, False, True])
    other = batch | {"sound": batch["sound"] * torch.tensor([[1], [-9], [1]])}
    torch.testing.assert_close(
        network.compute_loss(batch), network.compute_loss(other), rtol=0, atol=0
    )


def test_audio_branch_gets_no_gradient_without_audio():
    network, batch = AudioVisualNetwork(SMALL), make_batch([False, False])
    audio, visual, fused = network.compute_loss_terms(network(batch), batch)
    (audio + visual + fused).backward()
    assert audio == 0
    assert all(
        p.grad is None for p in (*network.audio.parameters(), *network.location.parameters())
    )
    assert network.audio.layers[1].num_batches_tracked == 0


@pytest.mark.parametrize("mask", [[1, 1, 1], [1, 0, 1], [0, 1, 0], [0, 0, 0]])
def test_masked_batch_norm_matches_batch_norm_of_selected_samples(mask):
    mask, layer, reference = torch.tensor(mask).bool(), MaskedBatchNorm(4), nn.BatchNorm1d(4)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    reference.load_state_dict(layer.state_dict())
    reference.train(int(mask.sum()) > 1)
    features = torch.randn(3, 4, 5, requires_grad=True)
    actual, expected = layer(features, mask), torch.zeros(3, 4, 5)
    expected[mask] = reference(features[mask])
    upstream = torch.randn_like(actual)
    torch.testing.assert_close((actual, layer.state_dict()), (expected, reference.state_dict()))
    torch.testing.assert_close(
        torch.autograd.grad(actual, [features, *layer.parameters()], upstream),
        torch.autograd.grad(expected, [features, *reference.parameters()], upstream),
    )


@pytest.mark.parametrize("has_sound", [[True, False, True], [False, True, False]])
def test_audio_loss_gradients_and_statistics_equal_those_of_clips_with_audio(has_sound):
    network, batch = AudioVisualNetwork(SMALL), make_batch(has_sound)
    network.visual.eval()  # Its statistics do include the silent clips.
    selected = {name: tensor[batch["has_sound"]] for name, tensor in batch.items()}

    def compute_audio_results(network, batch):
        loss = network.compute_loss_terms(network(batch), batch)[0] * len(batch["density"])
        branch = nn.Sequential(network.audio, network.location)
        return loss, torch.autograd.grad(loss, list(branch.parameters())), branch.state_dict()

    expected = compute_audio_results(copy.deepcopy(network), selected)
    actual = compute_audio_results(network, batch)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_masked_audio_branch_equals_skipped_branch_for_silent_batch(monkeypatch):
    network, batch = AudioVisualNetwork(SMALL), make_batch([False, False])
    reference = copy.deepcopy(network)
    expected_loss, _ = reference.compute_loss(batch)
    monkeypatch.setattr("avgaze.training.models.audio_visual.network.is_eager_cpu", lambda _: False)
    loss, _ = network.compute_loss(batch)
    loss.backward()
    torch.testing.assert_close(
        (loss, network.state_dict()), (expected_loss, reference.state_dict())
    )
    assert not any(
        p.grad.any() for p in (*network.audio.parameters(), *network.location.parameters())
    )


def test_center_prior_equals_bilinear_resizing_of_its_grid():
    grid, prior = CenterPrior(7), CenterPrior(20)
    grid.log_sigma_xy = prior.log_sigma_xy = nn.Parameter(torch.tensor([-1.0, 0.0]))
    torch.testing.assert_close(prior(), F.interpolate(grid(), 20, mode="bilinear"))
    assert grid()[0, 0, 3, 0] < grid()[0, 0, 0, 3]


def test_loss_is_finite_for_batch_of_one():
    assert AudioVisualNetwork(SMALL).compute_loss(make_batch([True]))[0].isfinite()


def test_temporal_attention_cancels_inner_frames_if_literal():
    pulse = torch.tensor([0.0, 0.25, 0.0]).view(1, 3, 1, 1)
    assert TemporalAttention(1, 8, literal=True).compute_similarity(pulse) == 2
    assert TemporalAttention(1, 8, literal=False).compute_similarity(pulse) == 1.5


def test_kl_divergence_matches_pytorch():
    logits, density = torch.randn(3, 1, 32, 32), make_batch([True] * 3)["density"]
    expected = F.kl_div(logits.flatten(1).log_softmax(1), density.flatten(1), reduction="none")
    torch.testing.assert_close(compute_kl_divergence(logits, density), expected.sum(dim=1))


def test_stage_means_and_gradients_match_autograd():
    stage = torch.randn(2, 3, 4, 5, 6, requires_grad=True)
    actual, plain = StageMeans.apply(stage), (stage.mean(dim=1), stage.mean(dim=2))
    torch.testing.assert_close(actual, plain)
    weights = [torch.randn_like(mean) for mean in plain]
    torch.testing.assert_close(*(torch.autograd.grad(m, stage, weights) for m in (actual, plain)))


def assert_same_with_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, upstream) for y in (actual, expected))
    )


@pytest.mark.parametrize("size", [3, 7, 16])
def test_resize_convolution_matches_resize_then_convolution(size):
    torch.manual_seed(0)
    layer, logits = ResizeConvolution(size, 16), torch.randn(2, 1, size, size, requires_grad=True)
    nn.init.normal_(layer.kernel, std=0.1)
    large = F.pad(F.interpolate(logits, 16, mode="bilinear"), (1, 1, 1, 1), mode="replicate")
    actual, expected = layer(logits) / 16, F.conv2d(large, layer.kernel) / 16
    assert_same_with_gradients(actual, expected, [logits, layer.kernel])


def test_local_response_norm_matches_pytorch():
    features = 100 * torch.randn(2, 9, 4, 4)
    torch.testing.assert_close(LocalResponseNorm(9)(features), nn.LocalResponseNorm(5)(features))


def test_local_response_norm_stays_finite_in_float16():
    features = torch.full((1, 9, 2, 2), 300.0)
    with torch.autocast("cpu", torch.float16):
        actual = LocalResponseNorm(9)(features.half())
    torch.testing.assert_close(actual, nn.LocalResponseNorm(5)(features))


def test_standardize_images_scales_each_color():
    images, (mean, deviation) = make_batch([True])["frames"], 100 * torch.rand(2, 3)
    expected = ((images - mean) / deviation).permute(0, 4, 1, 2, 3)
    torch.testing.assert_close(standardize_images(images, mean, deviation), expected)


@torch.no_grad()
def test_inflated_resnet_matches_2d_resnet_on_still_image():
    network = ResNet3d(1 / 8, (1, 1, 1)).eval()
    weights = {
        name: torch.randn(tensor[:, :, 0].shape) / 8
        if tensor.ndim == 5
        else 0.5 + tensor.uniform_()
        for name, tensor in ResNet3d(1 / 8, (1, 1, 1)).state_dict().items()
        if tensor.is_floating_point()
    }
    network.inflate_weights(weights)

    def apply_convolution(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        parts = (weights[f"{norm}.{p}"] for p in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2), *parts)

    image = make_batch([True])["frames"][:, 0]
    x = (image / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    x = F.max_pool2d(apply_convolution(x.permute(0, 3, 1, 2), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block, stride in (("layer1.0", 1), ("layer2.0", 2), ("layer3.0", 2)):
        inner = apply_convolution(x, f"{block}.conv1", f"{block}.bn1").relu()
        inner = apply_convolution(inner, f"{block}.conv2", f"{block}.bn2", stride).relu()
        shortcut = apply_convolution(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (apply_convolution(inner, f"{block}.conv3", f"{block}.bn3") + shortcut).relu()
    for step in network(image[:, None].repeat(1, 16, 1, 1, 1))[-1].unbind(dim=2):
        torch.testing.assert_close(step, x, rtol=1e-4, atol=1e-4)

    moving = make_batch([True, True])["frames"]
    expected = list(map(StageMeans.apply, network(moving)))
    torch.testing.assert_close(
        FlatResNet(network).compute_stage_means(moving), expected, rtol=1e-4, atol=1e-4
    )


def test_flat_resnet_computes_only_new_steps_of_consecutive_clips(monkeypatch):
    flat_resnet = FlatResNet(ResNet3d(1 / 16, (1, 1, 1)).eval())
    video = torch.randint(256, (22, 32, 32, 3), dtype=torch.uint8)
    clips = video.unfold(0, 16, 1).movedim(-1, 1)
    expected = flat_resnet.compute_stage_means(clips[6:])
    flat_resnet.compute_stage_means(clips[:6], reuses_steps=True)
    convolution_spy = mock.Mock(wraps=flat_resnet._apply_fused_convolution)
    monkeypatch.setattr(flat_resnet, "_apply_fused_convolution", convolution_spy)
    actual = flat_resnet.compute_stage_means(clips[6:], reuses_steps=True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    # One frame for the stem, and two steps of four convolutions for each layer.
    assert convolution_spy.call_count == 1 + 3 * 2 * 4


def test_frozen_backbone_keeps_weights_and_statistics():
    settings = SMALL.model_copy(
        update={"freeze_visual": True, "feature_dropout": 0.5, "map_size": 16}
    )
    network = AudioVisualNetwork(settings).train()
    loss, _ = network.compute_loss(make_batch([True, True]) | {"density": torch.rand(2, 16, 16)})
    loss.backward()
    assert {name.split(".")[0] for name in list_untrained_parameters(network)} == {"visual"}
    assert network.visual.bn1.num_batches_tracked == 0


def test_load_starting_weights_raises_if_imagenet_weights_are_missing():
    settings = AudioVisualSettings(visual_weights="imagenet", blocks=(1, 1, 1))
    with pytest.raises(AvgazeError, match="hf download timm/resnet50"):
        AudioVisualNetwork(settings).load_starting_weights(None)
