import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from avgaze.config.model import FastSettings
from avgaze.core.errors import AvgazeError
from avgaze.training.data.frame_cache import LIMIT_VARIABLE
from avgaze.training.data.inputs import AUDIO_SAMPLE_COUNT, Clip, InputReader
from avgaze.training.data.video_source import VideoSource
from avgaze.training.engine.trainer import Trainer
from avgaze.training.models.fast.dinov2 import Dinov2
from avgaze.training.models.fast.features import WINDOWS_S
from avgaze.training.models.fast.network import AudioGate, FastNetwork
from avgaze.training.models.fast.sampling_grid import SamplingGrid
from tests.support.media import write_test_video
from tests.support.models import TINY_FAST_SETTINGS, format_fast_experiment
from tests.support.workspaces import (
    TINY_DECLARATION,
    USER_DECLARATION,
    add_experiments,
    create_workspace,
    evaluate_experiment,
    make_tiny_workspace,
    replace_text,
    run_ingest,
    train_experiment,
)


def test_dinov2_matches_pytorch_transformer_with_published_layout():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 1, 256, 0, "gelu", 1e-6, True, True).eval()
    patches, position_embeddings = nn.Conv2d(3, 64, 14, 14), torch.randn(1, 1 + 37 * 37, 64)
    class_token = torch.randn(1, 1, 64)
    registers = torch.randn(1, 4, 64)
    scales = torch.rand(2, 64) + 0.5
    published = {
        "embeddings.position_embeddings": position_embeddings,
        "embeddings.cls_token": class_token,
        "embeddings.register_tokens": registers,
        **{f"encoder.layer.0.layer_scale{n + 1}.lambda1": scales[n] for n in (0, 1)},
    }
    for kind in ("weight", "bias"):
        state_dict, shape = layer.state_dict(), (-1, 1) if kind == "weight" else (-1,)
        query, key, value = state_dict[f"self_attn.in_proj_{kind}"].chunk(3)
        block = {
            "attention.attention.query": query,
            "attention.attention.key": key,
            "attention.attention.value": value,
            "attention.output.dense": state_dict[f"self_attn.out_proj.{kind}"]
            / scales[0].view(shape),
            "mlp.fc1": state_dict[f"linear1.{kind}"],
            "mlp.fc2": state_dict[f"linear2.{kind}"] / scales[1].view(shape),
            **{norm: state_dict[f"{norm}.{kind}"] for norm in ("norm1", "norm2")},
        }
        published |= {f"encoder.layer.0.{name}.{kind}": tensor for name, tensor in block.items()}
        published[f"embeddings.patch_embeddings.projection.{kind}"] = patches.state_dict()[kind]
    encoder = Dinov2("tiny")
    encoder.load_published_weights(published)

    image = torch.randint(256, (518, 518, 3), dtype=torch.uint8)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    embedded = patches(((image / 255 - mean) / deviation).movedim(2, 0)).flatten(1).T[None]
    tokens = torch.cat(
        [
            class_token + position_embeddings[:, :1],
            registers,
            embedded + position_embeddings[:, 1:],
        ],
        dim=1,
    )
    expected = nn.functional.layer_norm(layer(tokens)[0, 5:], [64])
    attention = layer.self_attn(*[layer.norm1(tokens)] * 3)[1][0, 0, 5:]
    actual = encoder(image[None])[0].flatten(0, 1)
    torch.testing.assert_close(actual[:, :64], expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(
        actual[:, 64], (attention / attention.mean()).log(), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.1)])
def test_dinov2_encodes_images_of_batch_independently(dtype, tolerance):
    torch.manual_seed(0)
    encoder, images = Dinov2("tiny"), torch.randint(256, (3, 28, 42, 3), dtype=torch.uint8)
    expected = torch.cat([encoder(image[None]) for image in images])
    torch.testing.assert_close(encoder.to(dtype)(images), expected, atol=tolerance, rtol=0)


def test_audio_gate_gives_unit_gains_for_silence():
    gate = AudioGate(4).eval()
    nn.init.normal_(gate.gains.weight)
    audio = torch.randn(2, AUDIO_SAMPLE_COUNT) * torch.tensor([[0], [1]])
    assert (gate(audio) == 1).flatten(1).tolist() == [[True] * 4, [False] * 4]


def test_upsampling_matrices_equal_bilinear_interpolation():
    network, image = FastNetwork(FastSettings(**TINY_FAST_SETTINGS)), torch.randn(1, 1, 9, 12)
    torch.testing.assert_close(
        network.vertical_upsampling @ image @ network.horizontal_upsampling.T,
        nn.functional.interpolate(image, scale_factor=2, mode="bilinear"),
    )


@given(st.integers(1, 300), st.integers(1, 40), st.integers(1, 8), st.floats(0, 1))
def test_sampling_grid_has_keys_and_ticks_at_any_position(
    frame_count, stride, tick_stride, fraction
):
    grid = SamplingGrid(25, frame_count, stride, tick_stride)
    position = fraction * (frame_count - 1)
    before, after, weight = grid.find_surrounding_keys(position)
    assert 0 <= before <= after < grid.key_count and 0 <= weight <= 1
    first, last = grid.get_key_frame(before), grid.get_key_frame(after)
    assert first + weight * (last - first) == pytest.approx(position)
    for window_s in WINDOWS_S:
        ticks = grid.find_ticks_in_window(int(position), window_s)
        assert ticks and ticks[0] >= 0 and ticks[-1] < grid.tick_count


class FlashSource(VideoSource):
    """A black video whose top left quarter turns white at 2 s."""

    read_audio = read_flow = audio_sample_counts = None

    def __init__(self, fps, aspect):
        self.fps, self.frame_count, self.aspect = fps, round(4 * fps), aspect

    def read_frame(self, frame, size):
        image = np.zeros((*size[::-1], 3), np.uint8)
        image[: size[1] // 2, : size[0] // 2] = 255 * (frame >= 2 * self.fps)
        return image


@pytest.mark.parametrize(("fps", "aspect"), [(12, 1), (25, 16 / 9), (60, 9 / 16)])
def test_features_preserve_time_and_position_at_any_rate_and_aspect(fps, aspect):
    network = FastNetwork(FastSettings(**TINY_FAST_SETTINGS))
    reader = InputReader({("", ""): FlashSource(fps, aspect)}, network.inputs)
    read_features = network.create_feature_reader(reader, torch.float32)

    def read_at_time(time_s, mirrored=False):
        batch = read_features([Clip("", "", round(time_s * fps), mirrored)])
        return {name: tensor[0] for name, tensor in batch.items()}

    for time_s, window in ((2, 0), (2.25, 1), (2.7, 2)):
        change = read_at_time(time_s)["change"]
        assert change.flatten(1).any(dim=1).tolist() == [n == window for n in range(3)]
        assert change[window, :9, :12].sum() == pytest.approx(change.sum())
        assert torch.equal(read_at_time(time_s, True)["change"], change.flip(2))
    for mirrored, column in ((False, 1), (True, -2)):
        moved = (
            (read_at_time(3.5, mirrored)["projected"] - read_at_time(0, mirrored)["projected"])[0]
            .float()
            .norm(dim=2)
        )
        assert moved[1, column] > 2 * max(moved[-2, column], moved[1, -1 - column])


@pytest.mark.slow
def test_fast_scores_drop_with_perturbed_audio(tmp_path, monkeypatch, low_resolution_scoring):
    # Long enough for each object to be the audio source once.
    monkeypatch.setattr(
        "tests.support.workspaces.TINY_DECLARATION", TINY_DECLARATION.replace("40", "110")
    )
    monkeypatch.setattr("tests.support.workspaces.run_optical_flow", lambda *_: None)
    ingested = make_tiny_workspace(tmp_path)
    training = {"epochs": 2, "clips_per_segment": 100, "schedule": "cosine", "train_on_val": True}
    add_experiments(ingested, format_fast_experiment(**training))
    train_experiment(ingested, "fast")
    actual = evaluate_experiment(ingested, "fast")
    assert actual["datasets"]["tiny"]["cc"] > 0.7
    assert all(change["cc"]["mean"] < -0.15 for change in actual["sound_checks"].values())


@pytest.mark.slow
@pytest.mark.parametrize("limit_gb", ["1", "0"])
def test_fast_resumes_exactly_and_reuses_features(ingested, monkeypatch, limit_gb):
    add_experiments(ingested, format_fast_experiment(epochs=2, clips_per_segment=8))
    weights = (train_experiment(ingested, "fast") / "model.safetensors").read_bytes()
    monkeypatch.setenv(LIMIT_VARIABLE, limit_gb)
    step = Trainer._run_step

    def raise_at_fourth_step(self, batch, number, step_count):
        if number == 3:
            raise KeyboardInterrupt
        return step(self, batch, number, step_count)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_run_step", raise_at_fourth_step)
        train_experiment(ingested, "fast")
    monkeypatch.setattr(Dinov2, "forward", None)
    assert (train_experiment(ingested, "fast") / "model.safetensors").read_bytes() == weights
    assert not list((ingested.state_directory / "checkpoints").rglob("*.frames"))


@pytest.mark.slow
def test_train_on_val_adds_validation_videos_to_training(ingested):
    add_experiments(ingested, format_fast_experiment(epochs=1, train_on_val=True))
    manifest = json.loads((train_experiment(ingested, "fast") / "manifest.json").read_text())
    assert manifest["videos"] == {
        "train": {"tiny": ["scene001", "scene002", "scene003"]},
        "val": {},
    }
    replace_text(ingested.params_path, '"last"', '"best"')
    with pytest.raises(AvgazeError, match="`keep: last` with `train_on_val`"):
        train_experiment(ingested, "fast")


@pytest.mark.slow
def test_fast_trains_on_one_short_silent_video(tmp_path):
    params = f"experiments:\n  {format_fast_experiment('lab', epochs=1)}\ndatasets: {{lab: {{}}}}"
    workspace = create_workspace(tmp_path, params, lab=USER_DECLARATION)
    for name in "ab":
        write_test_video(workspace.get_raw_directory("lab") / f"{name}.mp4", 2, scene=name)
    (workspace.get_raw_directory("lab") / "gaze.csv").write_text(
        "video,observer,frame,x,y\na,1,0,9,9\nb,1,1,9,9"
    )
    run_ingest(workspace, "lab", split={"test": ["b"], "val": []})
    train_experiment(workspace, "fast")
    assert evaluate_experiment(workspace, "fast")["caveat"].startswith(
        "avgaze's own model, from no paper"
    )


def test_load_starting_weights_suggests_download_if_encoder_is_missing(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(AvgazeError, match=r"hf download facebook/dinov2.*encoder_weights: random"):
        FastNetwork(FastSettings()).load_starting_weights(None)


@pytest.mark.slow
def test_fast_default_schedule_has_min_steps_on_few_videos(ingested, monkeypatch):
    monkeypatch.setattr(Trainer, "_run_step", lambda *_: 0)
    add_experiments(ingested, format_fast_experiment().partition(', "training"')[0] + "}")
    manifest = json.loads((train_experiment(ingested, "fast") / "manifest.json").read_text())
    assert (manifest["steps"], manifest["training"]["learning_rate"]) == (300, 0.01)
