import numpy as np
import pytest

from avgaze.preprocessing.media.decoder import decode_video
from avgaze.preprocessing.media.encoder import open_video_writer
from avgaze.preprocessing.media.probe import probe_video
from avgaze.preprocessing.media.timeline import Timeline
from tests.support.media import HEIGHT, WIDTH, ingest_video_file, write_test_video


@pytest.mark.parametrize(
    ("frame_time", "audio_span_s", "flash_s"),
    [
        ("N/25", (0, 2), 1.2),
        ("N/25+0.7*gte(N,20)", (0, 3), 1.9),
        ("N/25+0.5", (0, 3), 1.7),
        ("N/25", (0.6, 1.5), 1.2),
    ],
    ids=["plain", "a gap", "late video", "late and short audio"],
)
@pytest.mark.slow
def test_video_writer_preserves_timestamps_and_audio(tmp_path, frame_time, audio_span_s, flash_s):
    source = tmp_path / "source.mp4"
    write_test_video(
        source, frame_time=frame_time, flashes=[30], beeps_s=[flash_s], audio_span_s=audio_span_s
    )
    with open_video_writer(tmp_path / "copy.mp4", (WIDTH, HEIGHT)) as video:
        decoded = decode_video(source, video.add_frame, max_height=HEIGHT, threads=1)
        video.write_file(decoded.timeline, source, decoded.header.audio_stream)
    copy = ingest_video_file(tmp_path / "copy.mp4")
    assert copy.frame_numbers == list(range(50))
    np.testing.assert_allclose(copy.times_s, decoded.timeline.bounds_us[:-1] / 1e6, atol=1e-4)
    np.testing.assert_allclose(copy.beep_times_s, copy.flash_times_s, atol=0.005)
    duration_s = probe_video(tmp_path / "copy.mp4").duration_s
    assert duration_s == pytest.approx(decoded.timeline.duration_s, abs=0.002)


@pytest.mark.parametrize("bounds_us", [[0, 40_000], [0, 0, 40_000, 80_000]])
def test_video_writer_pads_odd_dimensions_and_preserves_colors(tmp_path, bounds_us):
    with open_video_writer(tmp_path / "odd.mp4", (33, 17)) as video:
        for _ in bounds_us[1:]:
            video.add_frame(np.full((17, 33, 3), (20, 50, 200), np.uint8))
        video.write_file(Timeline(0, np.array(bounds_us)))
    images = ingest_video_file(tmp_path / "odd.mp4").images
    expected = np.full((len(bounds_us) - 1, 18, 34, 3), (200, 50, 20))
    np.testing.assert_allclose(images, expected, atol=6)


def test_video_writer_leaves_no_file_on_error(tmp_path):
    with pytest.raises(KeyError), open_video_writer(tmp_path / "video.mp4", (16, 16)) as video:
        video.add_frame(np.zeros((16, 16, 3), np.uint8))
        raise KeyError
    assert not list(tmp_path.iterdir())
