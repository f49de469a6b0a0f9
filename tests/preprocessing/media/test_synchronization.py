"""Frame order and audio synchronization in encoded video files."""

import numpy as np
import polars as pl
import pytest

from avgaze.preprocessing.media.decoder import decode_video
from avgaze.preprocessing.media.encoder import open_video_writer
from tests.support.media import (
    B_FRAMES,
    H264,
    HEIGHT,
    WIDTH,
    ingest_video_file,
    run_ffmpeg_command,
    write_test_video,
)

pytestmark = pytest.mark.slow

TOLERANCE_S = 0.005
AAC = (*B_FRAMES, "-c:a", "aac")
PCM = (*B_FRAMES, "-c:a", "pcm_s16le")
FLASHES = (20, 47, 70)
N_FRAMES = 80


def assert_synchronized(stored, times_s, flashes):
    since_first_frame_s = times_s - times_s[0]
    assert stored.frame_numbers == list(range(len(times_s)))
    np.testing.assert_allclose(stored.times_s, since_first_frame_s, atol=0.001)
    np.testing.assert_allclose(stored.flash_times_s, since_first_frame_s[list(flashes)], atol=0.001)
    np.testing.assert_allclose(stored.beep_times_s, stored.flash_times_s, atol=TOLERANCE_S)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("aac.mp4", AAC),
        ("pcm.mov", PCM),
        ("pcm.avi", PCM),
        ("aac.mkv", AAC),
        ("aac.ts", AAC),
        ("opus.mp4", (*B_FRAMES, "-c:a", "libopus")),
        ("vorbis.webm", ("-c:v", "libvpx", "-c:a", "libvorbis")),
        ("mp2.mpg", ("-c:v", "mpeg2video", "-bf", "2", "-q:v", "2", "-c:a", "mp2")),
        ("mpeg4.avi", ("-c:v", "mpeg4", "-bf", "2", "-q:v", "2", "-c:a", "pcm_s16le")),
    ],
)
def test_ingest_synchronizes_b_frames_in_each_container(tmp_path, name, options):
    times_s = np.arange(N_FRAMES) / 25
    beeps = {"flashes": FLASHES, "beeps_s": times_s[list(FLASHES)], "audio_span_s": (0, 3.2)}
    assert_synchronized(
        ingest_video_file(write_test_video(tmp_path / name, N_FRAMES, options=options, **beeps)),
        times_s,
        FLASHES,
    )


@pytest.mark.parametrize("container", ["mp4", "mkv"])
@pytest.mark.parametrize(
    ("frame_time", "times_s", "audio_span_s", "count_key"),
    [
        ("1.8+N/25", 1.8 + np.arange(N_FRAMES) / 25, (0, 5), "dropped_before_first_frame"),
        ("N/25", np.arange(N_FRAMES) / 25, (0.6, 3.2), "padded_at_start"),
        (
            "N/50+N*N/2000",
            np.polyval([1 / 2000, 1 / 50, 0], range(N_FRAMES)),
            (0, 4),
            "padded_at_end",
        ),
    ],
    ids=["late video", "late audio", "variable rate"],
)
def test_ingest_synchronizes_late_streams_and_variable_frame_rate(
    tmp_path, container, frame_time, times_s, audio_span_s, count_key
):
    beeps = {"flashes": FLASHES, "beeps_s": times_s[list(FLASHES)], "audio_span_s": audio_span_s}
    path = tmp_path / f"video.{container}"
    stored = ingest_video_file(
        write_test_video(path, N_FRAMES, frame_time=frame_time, options=AAC, **beeps)
    )
    assert_synchronized(stored, times_s, FLASHES)
    assert stored.record["counts"]["sound_samples"][count_key] > 0.5 * 22_050


def test_ingest_does_not_drift_over_ten_minutes_at_fractional_rate(tmp_path):
    """At a quarter of the NTSC rate, a frame is no whole number of microseconds or samples."""
    times_s = np.arange(4496) * 1001 / 7500
    flashes = (3, 2250, 4490)
    options = (*PCM, "-preset", "ultrafast")
    beeps = {"flashes": flashes, "beeps_s": times_s[list(flashes)], "audio_span_s": (0, 600.1)}
    path = write_test_video(
        tmp_path / "long.mov", len(times_s), rate="7500/1001", options=options, **beeps
    )
    stored = ingest_video_file(path)
    assert_synchronized(stored, times_s, flashes)
    assert stored.record["row"]["fps"] == 7500 / 1001
    assert len(stored.audio) == pytest.approx(len(times_s) * 1001 / 7500 * 22_050, abs=1)
    assert len(stored.record["row"]["shards"]) > 1


def test_ingest_synchronizes_timestamps_in_decoding_order(tmp_path):
    times_s = np.arange(N_FRAMES) / 25
    beeps = {"flashes": FLASHES, "beeps_s": times_s[list(FLASHES)], "audio_span_s": (0, 3.2)}
    avi = write_test_video(tmp_path / "first.avi", N_FRAMES, options=PCM, **beeps)
    run_ffmpeg_command("-i", avi, "-c", "copy", tmp_path / "remuxed.mov")
    assert_synchronized(ingest_video_file(tmp_path / "remuxed.mov"), times_s, FLASHES)


def test_ingest_synchronizes_audio_after_gap(tmp_path):
    times_s = np.arange(N_FRAMES) / 25
    options = (*H264, "-af", "aselect='not(between(t,1.1,1.6))'", "-c:a", "pcm_s16le")
    beeps = {"flashes": FLASHES, "beeps_s": times_s[list(FLASHES)], "audio_span_s": (0, 3.2)}
    stored = ingest_video_file(
        write_test_video(tmp_path / "gap.mkv", N_FRAMES, options=options, **beeps)
    )
    assert_synchronized(stored, times_s, FLASHES)
    padded_s = stored.record["counts"]["sound_samples"]["padded_in_gaps"] / 22_050
    assert padded_s == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(("clock", "frames"), [("container", [5, 6]), ("picture", [50, 51])])
def test_ingest_assigns_gaze_to_displayed_frame(tmp_path, clock, frames):
    path = tmp_path / "late.mp4"
    write_test_video(
        path, N_FRAMES, frame_time="1.8+N/25", beeps_s=[], audio_span_s=(0, 5), options=AAC
    )
    row = {"observer": "007", "time_ms": 2010.0, "duration_ms": 60.0, "x": 32.0, "y": 48.0}
    stored = ingest_video_file(path, gaze=pl.DataFrame(row), clock=clock)
    assert stored.points == [(frame, "007", 0.25, 0.75) for frame in frames]


@pytest.mark.parametrize(
    ("codec", "suffix", "formats"),
    [
        ("aac", "ts", [(48_000, 1), (16_000, 1), (44_100, 1)]),
        ("aac", "ts", [(22_050, 1), (48_000, 2)]),
        ("ac3", "ts", [(48_000, 2), (48_000, 6), (32_000, 1)]),
        ("libmp3lame", "mkv", [(44_100, 2), (32_000, 1)]),
    ],
)
def test_audio_stays_synchronized_when_rate_or_channels_change(tmp_path, codec, suffix, formats):
    """Each second has another format and a beep in its middle, as in a broadcast recording."""
    video, segment = (
        write_test_video(tmp_path / "a.mp4", 25, options=(*H264, "-bf", 0)),
        tmp_path / "a.ts",
    )
    path, content = tmp_path / "joined.ts", b""
    for second, (rate, channel_count) in enumerate(formats, 1):
        beep = "|".join(["0.8*cos(2*PI*2000*t)*between(t,0.52,0.56)"] * channel_count)
        inputs = ("-i", video, "-f", "lavfi", "-i", f"aevalsrc='{beep}':s={rate}:d=0.9")
        timing = ("-output_ts_offset", second, "-mpegts_flags", "initial_discontinuity")
        run_ffmpeg_command(*inputs, "-c:v", "copy", "-c:a", codec, *timing, segment)
        content += segment.read_bytes()
    path.write_bytes(content)
    if suffix != "ts":
        run_ffmpeg_command("-i", path, "-c", "copy", path := path.with_suffix(f".{suffix}"))
    stored = ingest_video_file(path)
    assert stored.frame_numbers == list(range(25)) * len(formats)
    np.testing.assert_allclose(stored.beep_times_s, stored.times_s[13::25], atol=TOLERANCE_S)

    with open_video_writer(tmp_path / "overlay.mp4", (WIDTH, HEIGHT)) as writer:
        decoded = decode_video(
            path, writer.add_frame, max_height=HEIGHT, threads=1, with_audio=False
        )
        header = decoded.header
        writer.write_file(decoded.timeline, path, header.audio_stream, header.sample_rate)
    overlay = ingest_video_file(tmp_path / "overlay.mp4")
    # The encoder corrects only offsets above 20 ms, so that timestamp jitter causes no clicks.
    np.testing.assert_allclose(overlay.beep_times_s, stored.times_s[13::25], atol=0.021)


def test_video_writer_writes_silence_when_audio_ends_before_first_frame(tmp_path):
    path = write_test_video(
        tmp_path / "a.mp4", 5, frame_time="N/25+1.5", beeps_s=[0.2], audio_span_s=(0, 0.5)
    )
    with open_video_writer(tmp_path / "overlay.mp4", (WIDTH, HEIGHT)) as writer:
        decoded = decode_video(
            path, writer.add_frame, max_height=HEIGHT, threads=1, with_audio=False
        )
        writer.write_file(decoded.timeline, path, decoded.header.audio_stream)
    overlay = ingest_video_file(tmp_path / "overlay.mp4")
    assert len(overlay.audio) and not overlay.audio.any()
