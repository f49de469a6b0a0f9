"""The loop that predicts and scores the test frames."""

import numpy as np
import pytest
import torch

from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.inputs import Clip, Inputs
from avgaze.training.engine.device import DeviceContext
from avgaze.training.evaluation.scoring_loop import ScoringLoop
from avgaze.training.models.base import SaliencyModel
from avgaze.training.scoring.protocols import StandardScorer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("low_resolution_scoring")]
CUDA_MARKS = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"),
]


class BrightnessAndAudioModel(SaliencyModel):
    inputs = Inputs(size=(16, 12), n_frames=4, sound=True)

    def predict(self, batch):
        ramp = torch.arange(16 * 12, device=batch["frame"].device).view(12, 16) / 7
        loudness = batch["sound"].abs().amax(dim=1)[:, None, None]
        return batch["frames"][:, 2, ..., 1] + ramp * (1 + 100 * loudness)


@pytest.mark.filterwarnings("ignore:This (DataLoader will create|process .* is multi-threaded)")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=CUDA_MARKS)])
def test_loop_scores_tensors_from_workers_as_single_frames(ingested_once, monkeypatch, device):
    monkeypatch.setattr(DeviceContext, "loader_worker_count", 2)
    monkeypatch.setattr(DeviceContext, "inference_batch_size", 7)
    monkeypatch.setattr("avgaze.training.engine.device._ASSEMBLING_DEVICE_TYPES", [device])
    monkeypatch.setattr(
        "avgaze.training.evaluation.scoring_loop._TORCH_SCORING_DEVICE_TYPES", [device]
    )
    monkeypatch.setattr("avgaze.training.scoring.protocols._DEVICE_BATCH_LIMITS", (5, 2**25))
    model = BrightnessAndAudioModel()
    clips = ClipDataset(ingested_once, ["tiny"], model.inputs, use_frame_cache=False)
    scorers = [StandardScorer(clips.datasets["tiny"], video) for video in ("scene004", "scene005")]
    loop = ScoringLoop(model, clips, DeviceContext(torch.device(device), torch.float32))
    results = loop.score_local_videos(scorers, "evaluate")

    def predict_frame(frame, audio_clip):
        inputs = clips[Clip("tiny", "scene005", frame)] | clips.read_audio(audio_clip)
        return model.predict({name: tensor[None] for name, tensor in inputs.items()})[0].numpy()

    for condition, video, shift in [
        ("true", "scene005", 0),
        ("shifted", "scene005", 20),
        ("other_video", "scene004", 0),
    ]:
        expected = [
            scorers[1].score_frame(n, predict_frame(n, Clip("tiny", video, (n + shift) % 40)))
            for n in range(40)
        ]
        actual, _ = results[1].arrays_by_condition[condition]
        np.testing.assert_allclose(actual, [list(row.values()) for row in expected], atol=1e-3)
    middle_prediction = predict_frame(20, Clip("tiny", "scene005", 20))
    np.testing.assert_allclose(results[1].example.prediction, middle_prediction, rtol=1e-6)
