"""The models that need no training."""

import numpy as np
import polars as pl
import pytest
import torch

from avgaze.config.model import BaselineSettings
from avgaze.core.errors import AvgazeError
from avgaze.training.model_factory import build_model
from avgaze.training.models.classical import GraphBasedSaliency
from tests.support.workspaces import (
    add_experiments,
    evaluate_experiment,
    run_ingest,
    train_experiment,
)


def find_saliency_peak(name, paint):
    """Return the peak (x, y) of the model's map for a gray texture that `paint` modifies."""
    model = build_model(BaselineSettings(name=name))
    (width, height), frame_count = model.inputs.size, model.inputs.n_frames
    texture = torch.randint(
        120, 136, (height, width, 1), generator=torch.Generator().manual_seed(0)
    )
    frames = texture.repeat(frame_count, 1, 1, 3).byte()

    def get_patch(x, y):
        return frames[:, round(y * height) - 2 :, round(x * width) - 2 :][:, :4, :4]

    paint(get_patch, frame_count // 2)
    saliency = model.predict({"frames": frames[None]})[0]
    assert saliency.min() >= 0
    y, x = np.unravel_index(int(saliency.argmax()), saliency.shape)
    return (x + 0.5) / saliency.shape[1], (y + 0.5) / saliency.shape[0]


@pytest.mark.parametrize("name", ["sr", "pqft", "gbvs"])
def test_classical_model_peaks_at_bright_patch(name):
    assert find_saliency_peak(name, lambda patch, _: patch(0.75, 0.3).fill_(255)) == pytest.approx(
        (0.75, 0.3), abs=0.05
    )


@pytest.mark.parametrize("name", ["pqft", "gbvs"])
def test_classical_model_prefers_patch_that_just_appeared(name):
    def draw_patches(patch, now):
        patch(0.7, 0.5).fill_(255)
        patch(0.3, 0.5)[now:].fill_(255)

    assert find_saliency_peak(name, draw_patches) == pytest.approx((0.3, 0.5), abs=0.05)


@pytest.mark.parametrize("name", ["pqft", "gbvs"])
def test_classical_model_peaks_at_isoluminant_color_patch(name):
    red = torch.tensor([228, 78, 78])
    assert find_saliency_peak(name, lambda patch, _: patch(0.3, 0.7).copy_(red)) == pytest.approx(
        (0.3, 0.7), abs=0.05
    )


@pytest.mark.parametrize("name", ["sr", "pqft", "gbvs"])
def test_classical_model_returns_constant_map_for_black_frame(name):
    model = build_model(BaselineSettings(name=name))
    frames = torch.zeros(1, model.inputs.n_frames, *model.inputs.size[::-1], 3, dtype=torch.uint8)
    assert model.predict({"frames": frames}).unique().tolist() == [0]


@pytest.mark.slow
def test_gbvs_closed_forms_equal_stationary_distributions():
    def compute_equilibrium(weights):
        steps = (weights / weights.sum(dim=1, keepdim=True)).double()
        return torch.linalg.matrix_power(steps / steps.sum(dim=1, keepdim=True), 2**14)[0].float()

    model = GraphBasedSaliency()
    values = torch.rand(768, generator=torch.Generator().manual_seed(0))
    expected = compute_equilibrium((values[:, None] - values).abs() * model.near)
    torch.testing.assert_close(
        model.compute_activation(values[None])[0], expected, rtol=1e-4, atol=0
    )
    expected = compute_equilibrium(values * model.nearest)
    torch.testing.assert_close(model.concentrate_activation(values), expected, rtol=1e-4, atol=0)


def train_and_evaluate(workspace, name):
    add_experiments(workspace, f"{name}: {{model: {{name: {name}}}, test: [tiny]}}")
    train_experiment(workspace, name)
    return evaluate_experiment(workspace, name)


@pytest.mark.slow
def test_uniform_baseline_scores_chance_without_training_data(ingested, low_resolution_scoring):
    actual = train_and_evaluate(ingested, "uniform")
    assert [actual["datasets"]["tiny"][metric] for metric in ("cc", "nss", "sauc")] == [0, 0, 0.5]
    assert actual["frames"]["constant_prediction"] == 80
    assert "caveat" not in actual


@pytest.mark.slow
def test_observers_baseline_uses_disjoint_halves(ingested, low_resolution_scoring):
    """Two observers look at distant points, giving CC 0, and then at the same point."""
    actual = []
    for second_x in (200, 30):
        rows = [
            f"scene00{n},{observer},{frame},{x},50"
            for n in range(1, 6)
            for observer, x, frames in (("a", 30, range(40)), ("b", second_x, range(30)))
            for frame in frames
        ]
        (ingested.get_raw_directory("tiny") / "gaze.csv").write_text(
            "\n".join(["video,observer,frame,x,y", *rows])
        )
        run_ingest(ingested, "tiny", split={"test": ["scene005"]})
        actual.append(
            evaluate_experiment(ingested, "observers")
            if actual
            else train_and_evaluate(ingested, "observers")
        )
    assert [one["datasets"]["tiny"]["cc"] for one in actual] == pytest.approx([0, 1], abs=0.02)
    assert (actual[0]["frames"]["scored"], actual[0]["frames"]["left_out_without_both_halves"]) == (
        30,
        10,
    )


@pytest.mark.slow
def test_observers_baseline_rejects_unknown_observers(ingested):
    gaze = pl.read_csv(ingested.get_raw_directory("tiny") / "gaze.csv", infer_schema=False)
    gaze.filter(pl.col("x") != "x").with_columns(observer=None).write_csv(
        ingested.get_raw_directory("tiny") / "gaze.csv"
    )
    run_ingest(ingested, "tiny", split={"test": ["scene005"]})
    with pytest.raises(AvgazeError, match="known observers"):
        train_and_evaluate(ingested, "observers")
