"""The axes and conclusions of the report's score tables."""

import numpy as np
import pytest

from avgaze.reports.page.scores import AudioAblationView, ScoreBlock, ScoreRow
from avgaze.training.scoring.intervals import Estimate


def test_score_axis_has_at_most_five_ticks():
    ends = np.random.default_rng(0).normal(size=(500, 2)) * np.logspace(-4, 1, 500)[:, None]
    for low, high in np.sort([*ends, (-0.045, 0.004)]).tolist():
        row = ScoreRow("net", "net", [Estimate((low + high) / 2, low, high, 6)])
        ticks = ScoreBlock("", [], ["cc"], [row]).axis.ticks
        assert 2 <= len(ticks) <= 5
        assert ticks[0] <= min(low, 0) <= max(high, 0) <= ticks[-1]


@pytest.mark.parametrize(
    ("shifted", "other", "verdict"),
    [
        ((-0.2, -0.3, -0.1, 6), (-0.2, -0.3, -0.1, 6), "CC decreases when"),
        ((-0.2, -0.3, -0.1, 6), (-0.1, -0.3, 0.1, 6), "only one of the two"),
        ((0.2, 0.1, 0.3, 6), (-0.0002, -0.0003, -0.0001, 6), "does not decrease"),
        ((-0.2, -0.3, -0.1, 2), (-0.2, -0.3, -0.1, 2), "Too few"),
    ],
)
def test_audio_ablation_verdict_follows_the_intervals(shifted, other, verdict):
    changes = {"muted": (-0.5, -0.6, -0.4, 6), "shifted": shifted, "another video's": other}
    rows = [ScoreRow(label, "net", [Estimate(*change)]) for label, change in changes.items()]
    assert verdict in AudioAblationView("net", False, ScoreBlock("", [], ["cc"], rows)).verdict
