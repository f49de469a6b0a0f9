import numpy as np
import pytest

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.media.probe import probe_video
from tests.support.media import B_FRAMES, run_ffmpeg_command, write_test_video


@pytest.mark.parametrize("batch_line_count", [1, 500])
def test_probe_video_reads_packets_with_side_data(tmp_path, monkeypatch, batch_line_count):
    monkeypatch.setattr("avgaze.preprocessing.media.probe._MAX_BATCH_LINES", batch_line_count)
    header = probe_video(write_test_video(tmp_path / "a.ts", 10, beeps_s=[]))
    assert np.diff(header.packet_times_us).tolist() == [40_000] * 9


def test_probe_video_skips_packets_that_an_edit_list_discards(tmp_path):
    path = write_test_video(tmp_path / "a.mp4", 20)
    run_ffmpeg_command("-ss", 0.2, "-i", path, "-c", "copy", tmp_path / "trimmed.mp4")
    assert len(probe_video(tmp_path / "trimmed.mp4").packet_times_us) == 15


def test_probe_video_ignores_json_syntax_in_metadata(tmp_path):
    options = (*B_FRAMES, "-metadata", 'title={ "stream_index": 0,\n"streams": [')
    header = probe_video(write_test_video(tmp_path / "a.mkv", 3, options=options))
    assert len(header.packet_times_us) == 3


def test_probe_video_reports_ffprobe_error(tmp_path):
    with pytest.raises(AvgazeError) as raised:
        probe_video(tmp_path / "missing.mp4")
    assert "No such file" in raised.value.actual
