"""The expected values are those of the MIT benchmark's MATLAB code, and of pysaliency's tests."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import cosine
from scipy.stats import entropy

from avgaze.preprocessing.shards.density import compute_pixel_indices, render_density_map
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.training.scoring.metrics import METRICS, GroundTruth, MapComparison, MapStatistics
from avgaze.training.scoring.protocols import StandardScorer

NO_PIXELS = np.empty(0, int)


def to_pixel_indices(points, width):
    return np.array([y * width + x for x, y in points])


def score_frame(prediction, density, fixated, negatives, prior=None, convert=np.asarray):
    prior = MapStatistics(convert(0 * density if prior is None else prior))
    truth = GroundTruth(convert(density[None]), [fixated], convert(negatives), prior)
    (scores,) = MapComparison(convert(prediction[None]), truth).compute_scores().tolist()
    return dict(zip(METRICS, scores, strict=True))


for_each_library = pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
Y, X = np.mgrid[:12, :16]
PREDICTION = np.exp(-((X - 9.3) ** 2) / 23 - (Y - 4.6) ** 2 / 11) + 0.05
FIXATIONS = [(9, 5), (10, 4), (7, 6), (12, 3), (2, 9)]
DENSITY = sum(np.exp(-((X - a) ** 2 + (Y - b) ** 2) / 4.5) for a, b in FIXATIONS)


def score_mit_vector(
    prediction=PREDICTION,
    density=DENSITY,
    fixations=FIXATIONS * 2,
    dtype=np.float64,
    convert=np.asarray,
):
    negatives = to_pixel_indices([(8, 5), (1, 1), (14, 10), (6, 4), (11, 7)], 16)
    prior = np.exp(-((X - 7.5) ** 2 + (Y - 5.5) ** 2) / 50).astype(dtype)
    maps = prediction.astype(dtype), density.astype(dtype)
    fixated = to_pixel_indices(fixations, 16).astype(int)
    return score_frame(*maps, fixated, negatives, prior, convert)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-6)])
@for_each_library
def test_metrics_match_mit_reference_values(dtype, tolerance, convert):
    scores = score_mit_vector(dtype=dtype, convert=convert)
    assert scores.pop("auc_borji") == pytest.approx(0.781, abs=0.003)
    expected = {"cc": 0.8022843133, "sim": 0.7006479087, "nss": 1.4898910350, "kld": 0.4182495852}
    expected |= {"auc_judd": 0.8657754011, "sauc": 0.66, "ig": 0.0634539686}
    p, q = PREDICTION / PREDICTION.sum(), DENSITY / DENSITY.sum()
    expected |= {
        "chi2": ((p - q) ** 2 / (p + q)).sum() / 2,
        "ncc": 1 - cosine(p.ravel(), q.ravel()),
    }
    assert scores == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("case", "defined"),
    [
        ({"prediction": 0 * X + 0.5}, {"kld": 0.7850455036}),
        ({"prediction": 0 * X}, {"sim": 0, "kld": 31.5712035207}),
        ({"density": 0 * X, "fixations": []}, {"sim": 0, "kld": 0}),
    ],
)
@for_each_library
def test_metrics_match_mit_on_edge_cases(case, defined, convert):
    scores = score_mit_vector(**case, convert=convert)
    if "prediction" in case:  # MIT's AUC-Judd is then random, with this mean for 5 points.
        assert scores.pop("auc_judd") == pytest.approx(0.5 + 1 / 12)
    mit = {metric: score for metric, score in scores.items() if metric not in ("chi2", "ncc")}
    assert {m: s for m, s in mit.items() if not math.isnan(s)} == pytest.approx(defined, abs=1e-9)
    assert math.isnan(scores["chi2"]) == math.isnan(scores["ncc"]) == ("sim" in defined)


def test_only_auc_borji_is_undefined_for_one_fixation():
    scores = score_mit_vector(fixations=FIXATIONS[:1])
    assert [metric for metric in METRICS if math.isnan(scores[metric])] == ["auc_borji"]


def test_metrics_match_pysaliency_where_conventions_agree():
    y, x = np.mgrid[:40, :40]
    prediction = np.exp(-((x - 20) ** 2 + (y - 20) ** 2) / (2 * math.sqrt(3200)))
    actual = []
    for points in ([(0, 10), (1, 11), (2, 12)], [(1, 21), (5, 25), (3, 33)]):
        fixated = np.zeros((40, 40))
        fixated.flat[to_pixel_indices(points, 40)] = 1
        scores = score_frame(
            prediction, gaussian_filter(fixated, 10), to_pixel_indices(points, 40), NO_PIXELS
        )
        actual.append((scores["cc"], scores["kld"]))
    assert np.mean(actual, axis=0) == pytest.approx((-0.1542654, 2.0292832067), abs=1e-7)


def test_auc_judd_equals_mean_over_random_tie_breaking():
    generator = np.random.default_rng(0)
    prediction, fixated = generator.integers(0, 3, (8, 8)).astype(float), np.arange(0, 64, 11)
    noisy = prediction + 1e-7 * generator.random((3000, 1, 8, 8))
    truth = GroundTruth(prediction[None], [fixated], NO_PIXELS, MapStatistics(prediction))
    mean = MapComparison(noisy, truth).compute_scores(["auc_judd"]).mean()
    exact = score_frame(prediction, prediction, fixated, NO_PIXELS)["auc_judd"]
    assert exact == pytest.approx(mean, abs=0.002)


@given(st.integers(1, 2000), st.integers(1, 2000), st.data())
def test_compute_pixel_indices_round_trips_pixel_coordinates(width, height, data):
    x, y = data.draw(st.integers(0, width - 1)), data.draw(st.integers(0, height - 1))
    assert (
        compute_pixel_indices(np.array([[x / width, y / height]]), (width, height)) == y * width + x
    )


def test_density_matches_scipy_gaussian_filter():
    points = np.array([[100.5, 60.5], [130.5, 50.5]])
    expected = np.zeros((120, 200))
    expected[[60, 50], [100, 130]] = 1
    expected = gaussian_filter(expected, 6, mode="constant", truncate=8)
    density = render_density_map(points / (200, 120), (200, 120), sigma=0.03, aspect=200 / 120)
    np.testing.assert_allclose(density / density.sum(), expected / 2, atol=1e-8)


def test_density_is_isotropic_at_display_aspect_ratio():
    density = render_density_map(np.array([[0.5, 0.5]]), (112, 112), sigma=0.03, aspect=2)
    offsets = np.arange(112) - 55.5
    sigma_x, sigma_y = (np.average(offsets**2, weights=density.sum(axis)) ** 0.5 for axis in (0, 1))
    assert (sigma_x, sigma_y) == pytest.approx((0.03 * 112, 0.06 * 112), rel=1e-3)


@pytest.fixture
def scorer(ingested_once):
    return StandardScorer(StoredDataset(ingested_once.get_shard_directory("tiny")), "scene004")


@pytest.mark.slow
def test_standard_scorer_gives_perfect_scores_for_ground_truth(scorer):
    assert scorer.get_ground_truth(7).shape == (480, 640)
    scores = scorer.score_frame(7, scorer.get_ground_truth(7))
    assert (scores["cc"], scores["sim"]) == pytest.approx((1, 1), abs=1e-4)


@pytest.mark.slow
def test_sauc_negatives_are_points_of_other_videos(scorer):
    others = [scorer.dataset.read_points(f"scene00{n}") for n in (1, 2, 3, 5)]
    assert scorer.get_negatives_and_prior()[0].tolist() == sorted(
        compute_pixel_indices(np.vstack(others), (640, 480))
    )


@pytest.mark.slow
def test_standard_scorer_gives_chance_scores_for_any_constant_map(scorer):
    scores = scorer.score_frame(7, np.zeros((24, 32), np.float32))
    assert scores == scorer.score_frame(7, np.full((5, 7), 0.3, np.float32))
    assert [scores[m] for m in ("cc", "nss", "auc_judd", "sauc", "auc_borji")] == [
        0,
        0,
        0.5,
        0.5,
        0.5,
    ]
    assert scores["kld"] == pytest.approx(
        math.log(640 * 480) - entropy(scorer.get_ground_truth(7).ravel()), 1e-4
    )
    assert 0 < scores["sim"] < 0.1
    assert np.isfinite(list(scores.values())).all()
