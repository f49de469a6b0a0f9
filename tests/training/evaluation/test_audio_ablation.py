"""Scoring a model again with perturbed audio."""

import cv2
import polars as pl
import pytest
import torch

from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.inputs import Clip, Inputs
from avgaze.training.evaluation.audio_ablation import AudioPerturbations
from avgaze.training.scoring.intervals import estimate_mean
from tests.support.workspaces import evaluate_experiment, replace_text, train_experiment

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("low_resolution_scoring")]


def test_perturb_audio_mutes_shifts_and_swaps_audio(ingested_once):
    clips = ClipDataset(ingested_once, ["tiny"], Inputs(size=(8, 8), n_frames=16, sound=True))
    test_videos = [("tiny", "scene004"), ("tiny", "scene005")]
    perturbations = AudioPerturbations(clips, test_videos)
    clip = Clip(*test_videos[1], 30)
    (batch,) = clips.create_loader([[clip]], select_audio=perturbations.select_audio)
    conditions = perturbations.list_conditions(test_videos[1])
    assert conditions == ["muted", "shifted", "other_video"]
    muted, shifted, other = perturbations.pop_audio(batch, test_videos[1])
    assert batch.keys() == clips[clip].keys()
    assert not muted["sound"].any() and not muted["has_sound"].any()
    # A video of under 4 s is shifted by half its length.
    assert torch.equal(shifted["sound"][0], clips[Clip(*test_videos[1], 10)]["sound"])
    assert torch.equal(other["sound"][0], clips[Clip(*test_videos[0], 30)]["sound"])
    assert not torch.equal(other["sound"][0], clips[clip]["sound"])


def test_evaluation_reports_paired_differences_and_decodes_each_frame_once(ingested, monkeypatch):
    run_directory, decoded, decode = train_experiment(ingested, "heard"), [], cv2.imdecode
    monkeypatch.setattr(cv2, "imdecode", lambda *arguments: decoded.append(1) or decode(*arguments))
    checks = evaluate_experiment(ingested, "heard")["sound_checks"]
    # 6 larger images: the middle, best and worst frame of each video.
    assert len(decoded) == 80 + 6

    by_video = pl.read_csv(run_directory / "sound.csv").pivot("sound", index="video", values="cc")
    assert by_video["true"].to_list() == pl.read_csv(run_directory / "videos.csv")["cc"].to_list()
    for condition in ("muted", "shifted", "other_video"):
        changes = by_video[condition] - by_video["true"]
        expected = estimate_mean(enumerate(changes), (-2, 2))._asdict()
        assert checks[condition]["cc"] == pytest.approx(expected)
        assert changes.abs().min() > 0


def test_evaluation_skips_ablation_for_visual_only_model(ingested):
    replace_text(
        ingested.params_path, "name: audio_visual", "name: audio_visual, variant: visual_only"
    )
    run_directory = train_experiment(ingested, "heard")
    assert "sound_checks" not in evaluate_experiment(ingested, "heard")
    assert not (run_directory / "sound.csv").exists()
