"""Construction of a model from its settings, and loading of a trained run."""

from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic import TypeAdapter

from avgaze.artifacts.schemas import RunManifest, WeightsOrigin
from avgaze.config.model import (
    AudioVisualSettings,
    CustomModelSettings,
    FastSettings,
    ModelSettings,
    TwoStreamSettings,
)
from avgaze.core.errors import AvgazeError
from avgaze.training.models.audio_visual.network import AudioVisualNetwork
from avgaze.training.models.base import SaliencyModel
from avgaze.training.models.baselines import CenterBaseline, UniformBaseline
from avgaze.training.models.classical import GraphBasedSaliency, PhaseSpectrum, SpectralResidual
from avgaze.training.models.custom import CustomNetwork, find_model_workspace
from avgaze.training.models.fast.dinov2 import get_hub_record
from avgaze.training.models.fast.network import FastNetwork
from avgaze.training.models.two_stream import TwoStreamNetwork
from avgaze.training.models.weights import IMAGENET_RESNET50, read_weights

# The files that an evaluation adds to a run, and that training again deletes. They are listed here
# so that the train stage does not import, and so depend on, the evaluation code.
RESULT_FILE_NAMES = (
    "metrics.json",
    "scores.parquet",
    "videos.csv",
    "sound.csv",
    "examples.png",
    "extremes.parquet",
    "evaluation.json",
)
_BASELINES: dict[str, Callable[[], SaliencyModel]] = {
    "centre": CenterBaseline,
    "uniform": UniformBaseline,
    "observers": UniformBaseline,
    "sr": SpectralResidual,
    "pqft": PhaseSpectrum,
    "gbvs": GraphBasedSaliency,
}


def build_model(settings: ModelSettings, workspace_root: Path = Path()) -> SaliencyModel:
    """Return an untrained model. A custom model's file is relative to `workspace_root`."""
    if isinstance(settings, CustomModelSettings):
        return CustomNetwork(settings, workspace_root)
    if isinstance(settings, FastSettings):
        return FastNetwork(settings)
    if isinstance(settings, AudioVisualSettings):
        return AudioVisualNetwork(settings)
    if isinstance(settings, TwoStreamSettings):
        return TwoStreamNetwork(settings)
    return _BASELINES[settings.name]()


def iter_hub_weights(settings: ModelSettings) -> Iterator[tuple[WeightsOrigin, str]]:
    """Yield the record of each Hugging Face file that the model needs, with its setting's name."""
    if isinstance(settings, FastSettings) and settings.encoder_weights == "dinov2":
        yield get_hub_record(settings.encoder), "encoder_weights"
    if isinstance(settings, AudioVisualSettings) and settings.visual_weights == "imagenet":
        yield IMAGENET_RESNET50, "visual_weights"


def load_run(run_directory: Path, *, producer_command: str) -> tuple[SaliencyModel, RunManifest]:
    """Return the trained model in evaluation mode, and the run's manifest.

    Errors suggest `producer_command` as the way to create the run.
    """
    weights, manifest = read_weights(run_directory, RunManifest, producer_command=producer_command)
    settings: ModelSettings = TypeAdapter(ModelSettings).validate_python(manifest["model"])
    model_file = manifest.get("model_file")
    model = build_model(
        settings, find_model_workspace(model_file, run_directory) if model_file else Path()
    )
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        fix = "create every parameter and buffer in the model's constructor, and train again"
        expected, actual = (
            "saved weights whose names and shapes match the model's",
            " ".join(str(error).split()),
        )
        raise AvgazeError(
            run_directory,
            expected,
            actual[:300],
            fix if model_file else f"run `{producer_command}`",
        ) from None
    return model.eval(), manifest
