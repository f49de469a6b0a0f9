import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from avgaze.config.optical_flow import FlowSettings
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.inputs import Clip, Inputs
from avgaze.training.data.sampling import VideoClips, sample_epoch_clips, split_into_segments
from tests.support.media import B_FRAMES, write_test_video
from tests.support.workspaces import (
    USER_DECLARATION,
    create_workspace,
    run_ingest,
    run_optical_flow,
)

INPUTS = Inputs(size=(128, 64), n_frames=16, sound=True, flow=True)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    workspace = create_workspace(tmp_path_factory.mktemp("lab"), "", lab=USER_DECLARATION)
    source = workspace.get_raw_directory("lab")
    lossless = {"options": (*B_FRAMES, "-c:a", "alac"), "audio_span_s": (0, 4)}
    write_test_video(source / "beep.mp4", 100, beeps_s=[30 / 25], **lossless)
    write_test_video(source / "mute.mp4", 20)
    (source / "gaze.csv").write_text("video,observer,frame,x,y\nbeep,1,30,20.5,40.5\nmute,1,0,1,1")
    stored = run_ingest(workspace, "lab")
    run_optical_flow(workspace, stored, FlowSettings(width=128, height=64))
    return ClipDataset(workspace, ["lab"], INPUTS, use_frame_cache=False)


def decode_frame_numbers(item):
    return ((item["frames"][:, 16, 4::8, 0] > 128).long() << torch.arange(16)).sum(dim=1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frame", "numbers"),
    [(30, [*range(22, 38)]), (0, [0] * 8 + [*range(8)]), (99, [*range(91, 100)] + [99] * 7)],
)
def test_clip_has_target_at_index_eight(clips, frame, numbers):
    assert decode_frame_numbers(clips[Clip("lab", "beep", frame)]) == numbers


@pytest.mark.slow
def test_read_frames_reads_once_and_reuses_cached_frames(clips, monkeypatch):
    storage, sizes = clips.datasets["lab"].storage, []
    read = storage.read_range
    monkeypatch.setattr(
        storage, "read_range", lambda *byte_range: sizes.append(byte_range[2]) or read(*byte_range)
    )
    clips.reset_frame_cache()
    clips.read_frames(("lab", "beep"), range(22, 38))
    clips.read_frames(("lab", "beep"), range(23, 39))
    assert sizes[1:] == [clips.datasets["lab"].index["beep"]["size"][38]]


@pytest.mark.slow
def test_density_peaks_at_gaze_point(clips):
    density = clips[Clip("lab", "beep", 30)]["density"].numpy()
    assert np.unravel_index(density.argmax(), (64, 128)) == (40, 20)
    assert density.sum() == pytest.approx(1)


@pytest.mark.slow
def test_clip_audio_is_centered_in_buffer(clips):
    audio = clips[Clip("lab", "beep", 30)]["sound"].numpy()
    # The audio spans frames 21.5 to 37.5, so frame 30 starts half a frame past its middle.
    assert np.argmax(np.abs(audio) > 0.3) == pytest.approx(35_280 / 2 + 441, abs=10)


@pytest.mark.slow
@pytest.mark.parametrize(("video", "frame"), [("mute", 5), ("beep", 80)])
def test_has_sound_is_false_without_track_or_on_silence(clips, video, frame):
    assert not clips[Clip("lab", video, frame)]["has_sound"]
    assert clips[Clip("lab", "beep", 30)]["has_sound"]


@pytest.mark.slow
def test_mirroring_flips_frames_target_and_flow_together(clips):
    plain, mirrored = (clips[Clip("lab", "beep", 30, flip)] for flip in (False, True))
    assert plain["flow"][..., 0].any()
    assert torch.equal(mirrored["frames"], plain["frames"].flip(2))
    assert torch.equal(mirrored["density"], plain["density"].flip(1))
    assert torch.equal(mirrored["flow"], plain["flow"].flip(1) * torch.tensor([-1, 1]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This (DataLoader will create|process .* is multi-threaded)")
def test_loader_yields_same_batches_with_workers(clips):
    batches = [[Clip("lab", "beep", n), Clip("lab", "mute", n)] for n in range(4)]
    as_spawned = pickle.loads(pickle.dumps(clips))
    expected = list(clips.create_loader(batches))
    torch.testing.assert_close(list(as_spawned.create_loader(batches, worker_count=2)), expected)


def test_sample_epoch_clips_covers_segments_and_depends_on_seed_and_epoch():
    segment_clips = split_into_segments([VideoClips("d", "v", np.arange(200))])

    def sample_clips(seed, epoch):
        return sample_epoch_clips(
            segment_clips, replace(INPUTS, mirror=True), clips_per_segment=2, seed=seed, epoch=epoch
        )

    assert sorted(clip.frame // 74 for clip in sample_clips(0, 0)) == [0, 0, 1, 1, 2, 2]
    assert sample_clips(0, 1) != sample_clips(0, 0) == sample_clips(0, 0) != sample_clips(1, 0)


def test_split_into_segments_splits_at_multiples_of_74_with_missing_frames():
    video = VideoClips("d", "v", np.array([3, 73, 74, 300, 301]))
    segment_clips = [
        [clip.frame for clip in segment] for segment in split_into_segments([video, video[3:]])
    ]
    assert segment_clips == [[3, 73], [74], [300, 301], [300, 301]]


@pytest.mark.slow
def test_shrink_blurs_frames_and_flow_but_not_density(clips):
    sharp, low = (clips[Clip("lab", "beep", 30, shrink=shrink)] for shrink in (1, 4))
    for name, image in (("frames", sharp["frames"][8]), ("flow", sharp["flow"])):
        small = F.avg_pool2d(image.float().movedim(2, 0)[None], 4)
        expected = F.interpolate(small, scale_factor=4, mode="bilinear")[0].movedim(0, 2)
        actual = low["frames"][8].float() if name == "frames" else low["flow"]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0.01 * float(image.abs().max()))
    assert torch.equal(low["density"], sharp["density"])

    segment_clips, inputs = [[Clip("d", "v", 0)]], replace(INPUTS, shrinks=(1, 2, 4))
    sampled = sample_epoch_clips(segment_clips, inputs, clips_per_segment=900, seed=0, epoch=0)
    assert Counter(clip.shrink for clip in sampled) == pytest.approx(
        {1: 300, 2: 300, 4: 300}, abs=45
    )
