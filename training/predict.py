"""Prediction of saliency maps for any video file with a trained run."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

from avgaze.artifacts.manifest import MANIFEST_NAME, read_manifest
from avgaze.artifacts.schemas import PredictionRecord, RunManifest
from avgaze.config.base import validate_settings
from avgaze.config.dataset import FrameSettings
from avgaze.config.experiment import TrainingSettings
from avgaze.config.optical_flow import FlowSettings
from avgaze.core.errors import AvgazeError, format_list
from avgaze.core.progress import log_status, track_progress
from avgaze.core.versions import OPENCV_DISTRIBUTION, get_package_versions
from avgaze.filesystem.hashing import hash_file
from avgaze.preprocessing.media.decoder import compute_stored_size, decode_video
from avgaze.preprocessing.media.encoder import open_video_writer
from avgaze.training.data.inputs import Clip, InputReader
from avgaze.training.data.sampling import split_into_batches
from avgaze.training.data.video_file_source import VideoFileSource
from avgaze.training.data.video_source import VideoSource
from avgaze.training.engine.device import DeviceContext
from avgaze.training.model_factory import load_run
from avgaze.training.models.base import SaliencyModel
from avgaze.training.prediction_writer import (
    OVERLAY_FILE_NAME,
    PredictionWriter,
    open_prediction_writer,
)
from avgaze.training.scoring.prediction_origin import describe_training_data

PredictedMap = NDArray[np.float32]

_TRAIN_COMMAND = "avgaze train EXPERIMENT"


@dataclass(frozen=True)
class Prediction:
    """The output files of `predict`."""

    maps: list[Path]  # One PNG per frame, in order.
    overlay: Path
    damage: tuple[str, ...]  # FFmpeg's reports of corruption in the video file.


def predict(
    video: str | Path,
    run: str | Path,
    out: str | Path,
    *,
    max_height: int = 720,
    bits: int = 8,
    device: str = "auto",
) -> Prediction:
    """Write a PNG map for each frame of `video`, and an overlay video, into the directory `out`.

    `run` is the directory of a trained run. The outputs have the video's size, scaled down to at
    most `max_height` pixels. `bits` is the bit depth of the maps, 8 or 16. `device` is "auto",
    "cpu", "cuda" or "mps".
    """
    video, run, out = Path(video), Path(run), Path(out)
    if max_height < 1:
        raise AvgazeError(
            "max_height", "an integer of at least 1", str(max_height), "increase `max_height`"
        )

    with (
        open_prediction_writer(out, bits, video, other_inputs=[run]) as writer,
        _open_prediction(video, run, device, writer.staging_directory) as (source, maps, record),
    ):
        _write_maps_and_overlay(video, source, maps, writer, max_height)
        paths = writer.commit_files(source.frame_sequence.timeline, record)
    caveat = " The run trained on simulated data." if record["simulated"] else ""
    map_count = "1 map" if len(paths) == 1 else f"{len(paths):,} maps"
    log_status(f"{video.name}: {map_count} and {OVERLAY_FILE_NAME} in {out}.{caveat}")
    return Prediction(paths, out / OVERLAY_FILE_NAME, source.corruption_reports)


def predict_maps(
    video: str | Path, run: str | Path, *, device: str = "auto"
) -> Iterator[PredictedMap]:
    """Yield each frame's map at the model's own size, summing to 1, without writing outputs.

    `video`, `run` and `device` are as for `predict`.
    """
    with _open_prediction(Path(video), Path(run), device, None) as (_, maps, _):
        for saliency in maps:
            total = saliency.sum()
            yield saliency / total if total else np.full_like(saliency, 1 / saliency.size)


@contextmanager
def _open_prediction(
    video: Path, run_directory: Path, device: str, scratch_directory: Path | None
) -> Iterator[tuple[VideoFileSource, Iterator[PredictedMap], PredictionRecord]]:
    """Yield the decoded video, an iterator over its maps, and the fields of prediction.json."""
    if not video.is_file():
        actual = "a directory" if video.is_dir() else "no such file"
        raise AvgazeError(video, "a video file", actual, "pass the path of one video file")
    model, run_manifest = _load_model(run_directory)
    # The run may have trained on other hardware, so only a request for float32 carries over.
    precision = "float32" if run_manifest["training"]["precision"] == "float32" else "auto"
    requested = {"device": device, "precision": precision}
    settings = validate_settings(TrainingSettings, requested, Path("predict"))
    frame_settings = FrameSettings.model_validate(run_manifest["frames"])
    flow_settings = (
        FlowSettings.model_validate(run_manifest["flow"]) if run_manifest["flow"] else None
    )
    with (
        DeviceContext.configure_temporarily(settings) as device_context,
        tempfile.TemporaryFile(dir=scratch_directory) as spool,
    ):
        log_status(f"{video.name}: decoding")
        source = VideoFileSource(video, spool, frame_settings, flow_settings)
        if source.corruption_reports:
            reports = format_list(dict.fromkeys(source.corruption_reports), 3)
            log_status(
                f"warning: {video.name} is corrupt; using the frames that can be decoded: {reports}"
            )
        record: PredictionRecord = {
            "video": video.name,
            "simulated": run_manifest["simulated"],
            "damage": list(source.corruption_reports),
            "run": {
                "experiment": run_manifest["experiment"],
                "fold": run_manifest["fold"],
                "model": run_manifest["model"],
            },
            "training_data": describe_training_data(run_directory, run_manifest),
            "inputs": {"video": hash_file(video), "run": hash_file(run_directory / MANIFEST_NAME)},
            "tools": get_package_versions("avgaze", "torch", OPENCV_DISTRIBUTION),
            "compute": device_context.to_manifest_entry(),
        }
        yield (
            source,
            iter_predicted_maps(source, model.to(device_context.device), device_context),
            record,
        )


def _load_model(run_directory: Path) -> tuple[SaliencyModel, RunManifest]:
    manifest_path, kind = run_directory / MANIFEST_NAME, None
    if manifest_path.is_file():
        kind = read_manifest(manifest_path, producer_command=_TRAIN_COMMAND)["kind"]
    if kind != "run":
        expected = "the directory of a trained run, such as runs/fast/fold-1"
        actual = f"a {MANIFEST_NAME} of kind `{kind}`" if kind else f"no {MANIFEST_NAME}"
        fix = f"run `{_TRAIN_COMMAND}`, and pass the directory that it writes"
        if weight_files := sorted(run_directory.glob("**/fold-*/model.safetensors")):
            fix = f"pass one of {format_list((file.parent for file in weight_files), 4)}"
        raise AvgazeError(run_directory, expected, actual, fix)
    model, run_manifest = load_run(run_directory, producer_command=_TRAIN_COMMAND)
    if run_manifest["model"]["name"] == "observers":
        expected = "a model that predicts from a video"
        actual = "the model `observers`, which needs recorded gaze"
        raise AvgazeError(run_directory, expected, actual, "pass the run of another model")
    return model, run_manifest


def iter_predicted_maps(
    source: VideoSource, model: SaliencyModel, device_context: DeviceContext
) -> Iterator[PredictedMap]:
    """Yield the unnormalized output of `model` for each frame of `source`."""
    reader = InputReader({("", ""): source}, model.inputs)
    reader.limit_cache_to_sequential_reads()
    feature_reader = model.create_feature_reader(reader, device_context.dtype)
    for frames in split_into_batches(
        range(source.frame_count), device_context.inference_batch_size
    ):
        clips = [Clip("", "", frame) for frame in frames]
        batch = device_context.move_batch(default_collate(list(map(reader.read_inputs, clips))))
        if feature_reader:
            batch |= feature_reader(clips)
        with torch.inference_mode(), device_context.enable_autocast():
            maps = model.predict(batch).float().cpu().numpy()
        if not np.isfinite(maps).all():
            actual = f"NaN or infinity in the maps of frames {frames[0]} to {frames[-1]}"
            raise AvgazeError("the model's output", "finite values", actual, "train the run again")
        yield from maps


def _write_maps_and_overlay(
    video: Path,
    source: VideoFileSource,
    maps: Iterator[PredictedMap],
    writer: PredictionWriter,
    max_height: int,
) -> None:
    """Write `maps` and the overlay, decoding `video` again, as the model's frames are too small."""
    size = compute_stored_size(*source.frame_sequence.size, max_height)
    with (
        track_progress(f"predict {video.name}", source.frame_count) as advance,
        open_video_writer(writer.staging_directory / OVERLAY_FILE_NAME, size) as overlay,
    ):

        def draw_frame(frame: NDArray[np.uint8]) -> None:
            if (saliency := next(maps, None)) is not None:
                overlay.add_frame(writer.add_map(saliency, frame))
                advance(1)

        decoded = decode_video(
            video,
            draw_frame,
            max_height=max_height,
            threads=1,
            with_audio=False,
            accept_corruption=True,
        )
        if decoded.timeline.n_frames != source.frame_count:
            expected, actual = (
                f"{source.frame_count} frames, as when it was first decoded",
                f"{decoded.timeline.n_frames} frames",
            )
            raise AvgazeError(video, expected, actual, "wait until the file is completely written")
        overlay.write_file(
            decoded.timeline, video, decoded.header.audio_stream, decoded.header.sample_rate
        )
