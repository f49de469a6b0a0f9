import shutil
import tempfile

import numpy as np
import polars as pl
import pytest

from avgaze.config.dataset import FrameSettings
from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.schema import VideoExpectations
from avgaze.preprocessing.media.decoder import decode_video
from avgaze.preprocessing.media.frames import load_video_frames
from tests.support.media import (
    B_FRAMES,
    H264,
    ingest_video_file,
    run_ffmpeg_command,
    write_test_video,
)


def test_ingest_preserves_aspect_ratio_and_never_upscales(tmp_path):
    downscaled = ingest_video_file(write_test_video(tmp_path / "a.mp4", 3), max_height=32)
    assert downscaled.images[0].shape == (32, 64, 3)
    unscaled = ingest_video_file(write_test_video(tmp_path / "b.mp4", 3))
    assert unscaled.images[0].shape == (64, 128, 3)


def test_ingest_stores_display_size_for_non_square_pixels(tmp_path):
    path = write_test_video(tmp_path / "wide.mp4", 3, options=(*H264, "-vf", "setsar=3/2"))
    gaze = pl.DataFrame({"observer": "1", "frame": 0, "x": 144.0, "y": 16.0})
    stored = ingest_video_file(path, gaze=gaze)
    assert stored.images[0].shape == (64, 192, 3)
    assert stored.points == [(0, "1", 0.75, 0.25)]


def test_ingest_stores_rotated_video_upright(tmp_path):
    content = bytearray(write_test_video(tmp_path / "plain.mp4", 3, flashes=[0]).read_bytes())
    # The track header's matrix for a 90 degree clockwise rotation, as in a portrait phone video.
    matrix = content.index(b"tkhd") + 44
    quarter_turn = np.array([0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30], ">i4")
    content[matrix : matrix + 36] = quarter_turn.tobytes()
    (tmp_path / "turned.mp4").write_bytes(content)
    stored = ingest_video_file(tmp_path / "turned.mp4")
    assert (stored.record["row"]["width"], stored.record["row"]["height"]) == (64, 128)
    assert stored.images[0][:, :24].min() > 200  # The flash was at the bottom.
    assert stored.images[0][:, 40:].max() < 50


@pytest.mark.slow
@pytest.mark.parametrize(
    ("color_space", "color_range", "pixel_format"),
    [
        ("bt709", "tv", "yuv420p"),
        ("bt470bg", "tv", "yuv420p"),
        ("bt709", "pc", "yuvj420p"),
        ("bt709", "tv", "yuv444p10le"),
    ],
)
def test_ingest_preserves_colors_up_to_frame_edges(
    tmp_path, color_space, color_range, pixel_format
):
    path = tmp_path / "red.mp4"
    source = ("-f", "lavfi", "-i", "color=0xC83214:640x360:d=0.1,format=rgb24")
    convert = (
        "-vf",
        f"scale=out_color_matrix={color_space}:out_range={color_range},format={pixel_format}",
    )
    run_ffmpeg_command(
        *source,
        *convert,
        "-colorspace",
        color_space,
        "-color_range",
        color_range,
        "-c:v",
        "libx264",
        path,
    )
    for max_height in (256, 99, 360):
        copy = shutil.copyfile(path, tmp_path / f"{max_height}.mp4")
        image = ingest_video_file(copy, max_height=max_height).images[0]
        np.testing.assert_allclose(image, np.full(image.shape, (200, 50, 20)), atol=6)


@pytest.mark.parametrize(
    ("beeps_s", "status"), [(None, "absent"), ([], "silent"), ([1], "present")]
)
def test_ingest_distinguishes_missing_audio_from_silence(tmp_path, beeps_s, status):
    stored = ingest_video_file(write_test_video(tmp_path / "video.mp4", beeps_s=beeps_s))
    assert stored.record["counts"]["sound"] == status
    assert stored.record["row"]["has_audio"] == (status != "absent")
    assert len(stored.audio) == (0 if status == "absent" else 2 * 22_050)


def test_ingest_accepts_single_frame_video(tmp_path):
    assert ingest_video_file(write_test_video(tmp_path / "one.mp4", 1)).frame_numbers == [0]


@pytest.mark.parametrize("name", ["-i.mp4", "a: b, 'c' [d] %03d ü.mp4", "concat:x.mp4"])
def test_ingest_treats_special_file_names_literally(tmp_path, name):
    path = write_test_video(tmp_path / "plain.mp4", 3).rename(tmp_path / name)
    assert ingest_video_file(path).frame_numbers == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("index-last.mp4", ()),
        ("index-first.mp4", ("-movflags", "+faststart")),
        ("video.avi", ()),
        ("video.mkv", ()),
    ],
)
def test_ingest_rejects_truncated_video(tmp_path, name, options):
    noise = ("-f", "lavfi", "-i", "testsrc2=160x120:d=6,noise=alls=30:allf=t")
    run_ffmpeg_command(*noise, *B_FRAMES, *options, tmp_path / name)
    content = (tmp_path / name).read_bytes()
    for retained_fraction in (0, 0.3, 0.6, 0.9):
        path = tmp_path / f"{retained_fraction}-{name}"
        path.write_bytes(content[: round(retained_fraction * len(content))])
        with pytest.raises(AvgazeError) as raised:
            ingest_video_file(path)
        assert raised.value.subject == str(path)
        assert "truncated" in raised.value.fix


def test_ingest_rejects_audio_only_file(tmp_path):
    run_ffmpeg_command("-f", "lavfi", "-i", "sine=d=0.2", tmp_path / "sound.mp4")
    with pytest.raises(AvgazeError, match="a video stream"):
        ingest_video_file(tmp_path / "sound.mp4")


@pytest.mark.parametrize(
    "expectations", [VideoExpectations(60, 128, 64), VideoExpectations(50, 1280, 720)]
)
def test_ingest_rejects_video_that_differs_from_expectations(tmp_path, expectations):
    with pytest.raises(AvgazeError) as raised:
        ingest_video_file(write_test_video(tmp_path / "video.mp4"), expectations=expectations)
    assert raised.value.actual in ("50 frames", "128x64 pixels")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("h264.mp4", (*H264, "-flags", "+ildct+ilme")),
        ("mpeg2.mpg", ("-c:v", "mpeg2video", "-q:v", 2, "-flags", "+ildct+ilme")),
        ("mpeg4.avi", ("-c:v", "mpeg4", "-q:v", 2, "-flags", "+ildct+ilme")),
        ("dv.avi", ("-c:v", "dvvideo", "-pix_fmt", "yuv420p")),
    ],
)
@pytest.mark.slow
def test_ingest_deinterlaces_frames(tmp_path, name, options):
    scene = "color=black:720x576:r=50:d=0.2[back];color=white:80x576:r=50[bar];"
    scene += "[back][bar]overlay=2000*t:shortest=1"
    run_ffmpeg_command(
        "-f", "lavfi", "-i", f"{scene},interlace=lowpass=0", *options, tmp_path / name
    )
    images = ingest_video_file(tmp_path / name).images
    assert len(images) == 5
    for image in images:  # Interleaved fields would leave wide gray edges.
        assert ((image > 60) & (image < 195)).mean() < 0.02


@pytest.mark.parametrize("name", ["video.avi", "video.mkv"])
@pytest.mark.slow
def test_load_video_frames_counts_accepted_corruption(tmp_path, name):
    path = tmp_path / name
    run_ffmpeg_command(
        "-f", "lavfi", "-i", "testsrc2=160x120:d=4,noise=alls=30:allf=t", *B_FRAMES, path
    )
    assert not decode_video(
        path, len, max_height=32, threads=1, accept_corruption=True
    ).corruption_reports
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(AvgazeError, match="accept_damage"):
        ingest_video_file(path)
    counts = load_frames(path, accept_corruption=True).counts
    assert 30 < counts["decoded"] < 70
    assert counts["damage_reports"] >= 1


def load_frames(path, accept_corruption=False):
    with tempfile.TemporaryFile() as spool:
        options = {"threads": 2, "with_audio": True, "accept_corruption": accept_corruption}
        return load_video_frames(path, FrameSettings(max_height=64), spool, **options)


@pytest.mark.parametrize(
    ("name", "n_frames", "size"),  # The counts are those of `ffprobe -count_frames`.
    [
        ("Sony ILCE-7M3 (A7M3).mts", 13, (1920, 1080)),
        ("ftyp3gp5.mp4", 39, (720, 1280)),
        ("awesome movie.mov", 123, (640, 480)),
        ("weird_aspect.small.mpg", 36, (501, 288)),
        ("big_buck_bunny_0_30.webm", 720, (1280, 720)),
        ("bigbuckbunny.mp4", 132, (1280, 720)),
        ("cockatoo.mp4", 280, (1280, 720)),
        ("flipping_a_pancake.mkv", 310, (426, 240)),
    ],
)
@pytest.mark.slow
def test_load_video_frames_reads_frames_size_and_audio_of_real_videos(
    real_data, name, n_frames, size
):
    (path,) = (real_data / "videos").rglob(name)
    if is_corrupt := name.startswith("weird"):
        with pytest.raises(AvgazeError, match="accept_damage"):
            load_frames(path)
    sequence = load_frames(path, accept_corruption=is_corrupt)
    assert (sequence.timeline.n_frames, sequence.size) == (n_frames, size)
    assert ("damage_reports" in sequence.counts) == is_corrupt
    is_silent = name in ("ftyp3gp5.mp4", "cockatoo.mp4")  # As FFmpeg's volumedetect finds.
    assert sequence.audio.read_samples(0, sequence.timeline.sample_bounds[-1]).any() != is_silent
