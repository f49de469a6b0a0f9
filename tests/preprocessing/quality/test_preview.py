import cv2
import numpy as np
import polars as pl
import pytest

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.media.probe import probe_video
from avgaze.preprocessing.quality.preview import write_preview
from tests.support.media import ingest_video_file, write_test_video
from tests.support.workspaces import USER_DECLARATION, create_workspace, run_command, run_ingest

NAME = "clip 1.5x"


def ingest_clip(root, **options):
    workspace = create_workspace(root, "", lab=USER_DECLARATION)
    write_test_video(workspace.get_raw_directory("lab") / f"{NAME}.mp4", **options)
    rows = [(NAME, "a", 0, 96, 16), (NAME, "a", 10, 32, 40), (NAME, "b", 10, 96, 40)]
    gaze = pl.DataFrame(rows, schema=["video", "observer", "frame", "x", "y"], orient="row")
    gaze.filter(pl.col("frame") < options.get("n_frames", 50)).write_csv(
        workspace.get_raw_directory("lab") / "gaze.csv"
    )
    return run_ingest(workspace, "lab")


@pytest.mark.slow
def test_preview_preserves_gaze_position_and_audio_timing(tmp_path):
    timing = {"frame_time": "N/25+0.7*gte(N,20)", "beeps_s": [1.9], "audio_span_s": (0, 3)}
    ingest_clip(tmp_path, flashes=[30], **timing)
    (tmp_path / "data" / "raw" / "lab" / f"{NAME}.mp4").unlink()  # Only the shards are read.
    run_command(tmp_path, "avgaze", "preview", "lab", NAME)
    video_path, sheet = sorted((tmp_path / "data" / "previews" / "lab").iterdir())
    preview = ingest_video_file(video_path, max_height=480)
    np.testing.assert_allclose(preview.flash_times_s, [1.9], atol=0.001)
    np.testing.assert_allclose(preview.beep_times_s, [1.9], atol=0.005)

    colored = [np.ptp(image, axis=2) > 80 for image in preview.images]
    assert [frame for frame, mask in enumerate(colored) if mask.any()] == [0, 10]
    hues = []
    for half, center in ((slice(0, 480), (240, 300)), (slice(480, None), (240, 300))):
        mask = colored[10][:, half]
        np.testing.assert_allclose(np.argwhere(mask).mean(axis=0)[::-1], center, atol=2)
        hues.append(preview.images[10][:, half][mask].mean(axis=0))
    assert np.abs(hues[0] - hues[1]).max() > 80
    assert cv2.imread(str(sheet)).shape[1] > 1000


def test_write_preview_handles_single_silent_frame_and_rejects_unknown_video(tmp_path):
    dataset = ingest_clip(tmp_path, n_frames=1)
    header = probe_video(write_preview(dataset, NAME, tmp_path / "out")[0])
    assert (header.n_frames, header.audio_stream) == (1, None)
    with pytest.raises(AvgazeError, match="did you mean 'clip 1"):
        write_preview(dataset, "clip 1.5", tmp_path / "out")
