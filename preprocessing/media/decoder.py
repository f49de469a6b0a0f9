"""Single-pass decoding of a video into downscaled frames, their timestamps and aligned audio."""

import os
import re
import tempfile
import wave
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import ffmpeg
import numpy as np
from numpy.typing import NDArray

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.media.ffmpeg_process import CORRUPT_VIDEO_FIX, run_ffmpeg, to_file_url
from avgaze.preprocessing.media.probe import VideoHeader, probe_video
from avgaze.preprocessing.media.timeline import (
    MICROSECONDS,
    SAMPLE_RATE,
    AudioTrack,
    Timeline,
    align_audio,
    to_samples,
)

# A video may decode shorter than its header states by the larger of these two tolerances.
_MAX_SHORTFALL_S = 0.2
_MAX_SHORTFALL_FRAMES = 3
_MAX_DECLARED_SAMPLES = 2**29  # A WAV written to a pipe declares more samples than this.
_AUDIO_CONVERSION_FILTERS = f"aresample={SAMPLE_RATE},aformat=sample_fmts=s16:channel_layouts=mono"
# `setts` renumbers the packets, because the muxer rejects timestamps that decrease.
_PCM_OPTIONS = {"format": "s16le", "flush_packets": 0, "bsf:a": "setts=ts=N"}
_TIMESTAMP_TOLERANCE_S = 0.0011  # Matroska rounds to milliseconds.
_REFETCH_OR_ACCEPT_FIX = (
    f"{CORRUPT_VIDEO_FIX}. To use the decodable frames, add `accept_damage: [<video>]` to the "
    "dataset's declaration"
)


@dataclass(frozen=True, kw_only=True)
class DecodedVideo:
    """The header, frame timestamps and audio of a decoded video."""

    header: VideoHeader
    timeline: Timeline
    audio: AudioTrack | None
    corruption_reports: tuple[str, ...] = ()  # Decoding errors that were tolerated.

    @property
    def fps(self) -> float:
        """The mean frame rate, taken from the header if that matches the timestamps."""
        n_frames, duration_s = self.timeline.n_frames, self.timeline.duration_s
        header_fps = float(self.header.fps or 0)
        matches_timeline = header_fps and abs(n_frames / header_fps - duration_s) < 0.002
        return header_fps if matches_timeline else n_frames / duration_s


class SpooledSamples:
    """16-bit samples, read from a file on demand.

    A memory map would eventually keep all of a long video's audio resident.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return os.fstat(self._descriptor).st_size // 2

    def __getitem__(self, span: slice) -> NDArray[np.int16]:
        content = os.pread(self._descriptor, 2 * (span.stop - span.start), 2 * span.start)
        return np.frombuffer(content, np.int16)


def compute_stored_size(width: int, height: int, max_height: int) -> tuple[int, int]:
    """Return (width, height) scaled down to `max_height`, preserving the aspect ratio."""
    stored_height = min(height, max_height)
    return max(1, round(width * stored_height / height)), stored_height


def decode_video(
    path: Path,
    on_frame: Callable[[NDArray[np.uint8]], object],
    *,
    max_height: int,
    threads: int,
    with_audio: bool = True,
    accept_corruption: bool = False,
    header: VideoHeader | None = None,
) -> DecodedVideo:
    """Decode the video at `path`, and call `on_frame` with each BGR frame in display order.

    The frame's buffer is reused after each call. If `accept_corruption` is true, decoding errors
    and truncation are returned in `corruption_reports` instead of raised. Passing the video's
    `header` avoids probing it again.
    """
    header = header or probe_video(path)
    width, height = compute_stored_size(header.width, header.height, max_height)
    frame = np.empty((height, width, 3), np.uint8)
    n_frames = 0
    corruption_reports: list[str] = []
    with (
        tempfile.TemporaryFile() as frame_log,
        tempfile.TemporaryFile() as audio_time_log,
        tempfile.TemporaryFile() as audio_length_log,
        tempfile.TemporaryFile() as pcm,
    ):
        # copyts preserves each stream's start time, and reinit_filter=0 keeps the filter graph when
        # the frame size changes. Error concealment depends on the decoder's thread count.
        options = {"threads": 1 if accept_corruption else threads, "reinit_filter:v": 0}
        source = ffmpeg.input(to_file_url(path), copyts=None, **options)
        video_stream = source[str(header.video_stream)]
        if header.may_be_interlaced:  # Keep the first field, which matches the frame's timestamp.
            video_stream = video_stream.filter("yadif", mode="send_frame", deint="interlaced")
        outputs = [_build_video_output(video_stream, width, height, frame_log)]
        if with_audio and header.audio_stream is not None:
            audio_stream = source[str(header.audio_stream)]
            outputs.append(
                _build_audio_output(
                    audio_stream, header.sample_rate, pcm, audio_time_log, audio_length_log
                )
            )
        with run_ffmpeg(
            ffmpeg.merge_outputs(*outputs),
            subject=path,
            fix=CORRUPT_VIDEO_FIX if accept_corruption else _REFETCH_OR_ACCEPT_FIX,
            tolerated_errors=corruption_reports if accept_corruption else None,
            pass_fds=[file.fileno() for file in (frame_log, audio_time_log, audio_length_log, pcm)],
        ) as process:
            pipe: Any = process.stdout
            while pipe.readinto(frame) == frame.nbytes:
                on_frame(frame)
                n_frames += 1

        timeline = _build_timeline(path, header, _read_logged_timestamps(frame_log), n_frames)
        if _is_truncated(header, timeline):
            expected = f"{header.duration_s:.2f} s of video, as stated in the header"
            actual = f"{timeline.duration_s:.2f} s ({n_frames} frames)"
            if not accept_corruption:
                raise AvgazeError(path, expected, actual, _REFETCH_OR_ACCEPT_FIX)
            corruption_reports.append(f"{actual} instead of {expected}")
        audio = None
        if len(lengths := _read_logged_timestamps(audio_length_log)):
            samples, times = SpooledSamples(pcm), _read_logged_timestamps(audio_time_log)
            if len(times) != len(lengths) or lengths.sum() != len(samples):
                expected = f"{len(lengths)} audio timestamps, covering {len(samples)} samples"
                actual = f"{len(times)} timestamps, covering {lengths.sum()} samples"
                raise AvgazeError(path, expected, actual, CORRUPT_VIDEO_FIX)
            audio = align_audio(samples, times, lengths, timeline)
    return DecodedVideo(
        header=header, timeline=timeline, audio=audio, corruption_reports=tuple(corruption_reports)
    )


def decode_audio_file(path: Path, timeline: Timeline) -> AudioTrack:
    """Decode an audio file that starts at the first frame of `timeline`.

    A WAV that is already 16-bit mono at `SAMPLE_RATE` passes through without resampling.
    """
    pcm, fix = None, "fetch the file again"
    with suppress(wave.Error, EOFError, RuntimeError), wave.open(str(path)) as wav:
        declared_sample_count = wav.getnframes()
        if (wav.getnchannels(), wav.getsampwidth(), wav.getframerate()) == (1, 2, SAMPLE_RATE):
            pcm = wav.readframes(declared_sample_count)
            if len(pcm) // 2 < declared_sample_count < _MAX_DECLARED_SAMPLES:
                expected = f"{declared_sample_count:,} samples, as stated in the header"
                raise AvgazeError(path, expected, f"{len(pcm) // 2:,} samples", fix)
    if not pcm:
        output = ffmpeg.input(to_file_url(path))["a:0"].output(
            "pipe:1", af=_AUDIO_CONVERSION_FILTERS, **_PCM_OPTIONS
        )
        with run_ffmpeg(output, subject=path, fix=fix) as process:
            pcm = process.communicate()[0]
    samples = np.frombuffer(pcm, "<i2", len(pcm) // 2)
    start = to_samples(np.array([timeline.first_frame_us]))
    return align_audio(samples, start, np.array([len(samples)]), timeline)


def _build_video_output(stream: Any, width: int, height: int, log: IO[bytes]) -> Any:
    """Return an output that pipes scaled BGR frames and logs their timestamps to `log`."""
    scaled = (
        stream.filter("scale", width, height, flags="area")
        # Scaling directly to BGR is four times slower, for chroma detail that JPEG discards.
        .filter("format", "yuv420p")
        .filter("scale")
        .filter("format", "bgr24")
        .filter("settb", f"1/{MICROSECONDS}")
        .filter("metadata", "add", key="logged", value="1")
        .filter("metadata", "print", key="logged", file=f"pipe:{log.fileno()}")
    )
    # The muxer rejects timestamps that are too close together.
    renumbered = scaled.filter("setpts", "N/TB")
    return renumbered.output("pipe:1", format="rawvideo", fps_mode="passthrough", threads=1)


def _build_audio_output(
    stream: Any, header_sample_rate: int, pcm: IO[bytes], time_log: IO[bytes], length_log: IO[bytes]
) -> Any:
    """Return an output that writes samples to `pcm` and logs each packet's time and length.

    Both logs are in samples. FFmpeg rebuilds a filter graph when the sample rate or channel layout
    changes, so this graph is separate from the video's and none of its filters may count from the
    start of the stream.
    """
    filters = [
        format_retiming_filter(header_sample_rate),
        _AUDIO_CONVERSION_FILTERS,
        f"asettb=1/{SAMPLE_RATE}",
        _format_log_filters(time_log),
        "asetpts=NB_SAMPLES",
        _format_log_filters(length_log),
    ]
    return stream.output(f"pipe:{pcm.fileno()}", af=",".join(filters), **_PCM_OPTIONS)


def format_retiming_filter(header_sample_rate: int) -> str:
    """Return a filter that corrects packet timestamps interpolated at the wrong sample rate.

    MPEG-TS stores a timestamp only for the first of several AAC packets. FFmpeg spaces the others
    by `header_sample_rate` even after the rate has changed, and remuxing preserves those
    timestamps. The filter makes such a packet start where the previous one ends.
    """
    if not header_sample_rate:
        return "anull"
    deviation_s = f"abs(T-PREV_INT-NB_SAMPLES/{header_sample_rate})"
    is_interpolated = f"not(eq(SR,{header_sample_rate}))*lt({deviation_s},{_TIMESTAMP_TOLERANCE_S})"
    return f"asetpts='if({is_interpolated},round(PREV_OUTPTS+NB_SAMPLES/SR/TB),PTS)'"


def _format_log_filters(log: IO[bytes]) -> str:
    print_filter = f"ametadata=print:key=logged:file='pipe\\:{log.fileno()}'"
    return f"ametadata=add:key=logged:value=1,{print_filter}"


def _read_logged_timestamps(log: IO[bytes]) -> NDArray[np.int64]:
    log.seek(0)
    return np.array(list(map(int, re.findall(rb" pts:(-?\d+) ", log.read()))), np.int64)


def _build_timeline(
    path: Path, header: VideoHeader, times_us: NDArray[np.int64], n_frames: int
) -> Timeline:
    # If a file with B-frames has its timestamps in decoding order (AVI and some MP4 files),
    # FFmpeg's frame times lag by the decoder delay. The sorted packet timestamps are correct.
    if len(header.packet_times_us) == n_frames:
        times_us = header.packet_times_us
    elif header.is_avi and len(times_us) and len(header.packet_times_us):
        times_us = times_us - times_us[0] + header.packet_times_us[0]
    if not n_frames or len(times_us) != n_frames:
        actual = f"{n_frames} frames and {len(times_us)} timestamps"
        raise AvgazeError(
            path, "at least 1 frame, each with a timestamp", actual, CORRUPT_VIDEO_FIX
        )
    intervals_us = np.diff(times_us)
    if (intervals_us < 0).any():
        actual = f"a decreasing timestamp at frame {np.argmax(intervals_us < 0) + 1}"
        raise AvgazeError(path, "increasing frame timestamps", actual, CORRUPT_VIDEO_FIX)

    # The last frame has no successor to mark its end, so it gets the median duration.
    median_interval_us = round(
        np.median(intervals_us[intervals_us > 0])
        if intervals_us.any()
        else MICROSECONDS / (header.fps or 25)
    )
    first_us = int(times_us[0])
    bounds_us = np.append(times_us, times_us[-1] + median_interval_us) - first_us
    return Timeline(first_us, bounds_us)


def _is_truncated(header: VideoHeader, timeline: Timeline) -> bool:
    # Headers also count frames that are never displayed, and a long last frame extends the
    # duration, so truncation requires a shortfall in both duration and frame count.
    frame_duration_s = (timeline.bounds_us[-1] - timeline.bounds_us[-2]) / MICROSECONDS
    tolerance_s = max(_MAX_SHORTFALL_S, _MAX_SHORTFALL_FRAMES * frame_duration_s)
    is_too_short = (header.duration_s or 0) - timeline.duration_s > tolerance_s
    return bool(is_too_short and timeline.n_frames < (header.n_frames or 0))
