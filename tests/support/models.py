"""Small model settings, and a cheaper evaluation, for tests of training."""

import json

TINY_FAST_SETTINGS = {
    "encoder": "tiny",
    "encoder_weights": "random",
    "frame_width": 168,
    "frame_height": 126,
}


def format_fast_experiment(dataset="tiny", **training):
    """Return the params.yaml entry of an experiment `fast` with a tiny encoder."""
    model = {"name": "fast", "readouts": 1, **TINY_FAST_SETTINGS}
    training = {"batch_size": 8, "learning_rate": 0.03, "keep": "last", "cpu_threads": 1} | training
    settings = {"model": model, "train": [dataset], "test": [dataset], "training": training}
    return f"fast: {json.dumps(settings)}"


def lower_scoring_resolution(monkeypatch):
    """Make the `standard` protocol score at a sixteenth of its pixels, in this process."""
    monkeypatch.setattr("avgaze.training.scoring.protocols._SCORING_WIDTH", 160)
