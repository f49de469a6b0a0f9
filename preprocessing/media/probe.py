"""Reading a video file's container metadata with ffprobe, without decoding it."""

import json
import subprocess
import tempfile
from array import array
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from avgaze.core.errors import AvgazeError
from avgaze.core.input_limits import MAX_IMAGE_SIDE, check_video_length
from avgaze.preprocessing.media.ffmpeg_process import (
    CORRUPT_VIDEO_FIX,
    find_executable,
    format_log_excerpt,
    to_file_url,
)
from avgaze.preprocessing.media.timeline import MICROSECONDS

_MAX_UNCHECKED_SCAN_BYTES = 50_000_000
_JSON_OPTIONS = ("-v", "error", "-show_streams", "-show_format", "-of", "json=compact=1")
_MAX_BATCH_LINES = 500
_DISCARD_FLAG = "D"
_MISSING_TIMESTAMP = -(2**63)
_INTERLACED_FIELD_ORDERS = ("tt", "bb", "tb", "bt")
# These codecs flag interlacing per frame, not in the header.
_PER_FRAME_INTERLACE_CODECS = ("dvvideo", "mpeg4")


# By stream index, the pts and dts of each packet, interleaved.
_PacketTicks = dict[int, "array[int]"]


@dataclass(frozen=True, kw_only=True)
class VideoHeader:
    """The container's metadata for the main video and audio streams."""

    video_stream: int
    audio_stream: int | None
    sample_rate: int = 0  # From the header; it can change mid-stream. 0 without audio.
    audio_start_s: float | None  # On the container's clock.
    width: int  # As displayed: after rotation, in square pixels.
    height: int
    fps: Fraction | None
    n_frames: int | None
    duration_s: float | None
    # Of the displayed frames, sorted. Empty if any packet has no timestamp.
    packet_times_us: NDArray[np.int64]
    is_avi: bool
    may_be_interlaced: bool


def probe_video(path: Path) -> VideoHeader:
    """Return the header of the video at `path`, or raise if it exceeds the input limits."""
    if path.is_file() and path.stat().st_size > _MAX_UNCHECKED_SCAN_BYTES:
        # Reject an overlong video from its header, before scanning all its packets.
        header = _parse_header(path, *_run_ffprobe(path))
        if not header.is_avi:  # An AVI written to a pipe declares a billion frames.
            check_video_length(path, header.n_frames or 0, header.duration_s or 0)
    return _parse_header(
        path, *_run_ffprobe(path, "-show_entries", "packet=stream_index,pts,dts,flags")
    )


def _run_ffprobe(path: Path, *options: str) -> tuple[dict[str, Any], _PacketTicks]:
    """Return the stream and format metadata, and the timestamps of any listed packets."""
    command = [find_executable("ffprobe"), *_JSON_OPTIONS, *options, to_file_url(path)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, encoding="utf-8", errors="replace"
        ) as process:
            assert process.stdout
            try:
                result = _parse_ffprobe_output(process.stdout)
            except json.JSONDecodeError:  # The output is incomplete if ffprobe fails.
                result = None
        if process.returncode or result is None:
            log.seek(0)
            actual = format_log_excerpt(log.read()) or f"ffprobe exit code {process.returncode}"
            raise AvgazeError(path, "a video file", actual, CORRUPT_VIDEO_FIX)
    return result


def _parse_ffprobe_output(output: IO[str]) -> tuple[dict[str, Any], _PacketTicks]:
    """Parse ffprobe's JSON in batches of packets, because a video can have millions of them."""
    ticks: _PacketTicks = defaultdict(lambda: array("q"))
    batch: list[str] = []

    def parse_batch(closing_bracket: str) -> None:
        for packet in json.loads("[" + "".join(batch).rstrip(", \n") + closing_bracket):
            if _DISCARD_FLAG not in packet["flags"]:
                ticks[packet["stream_index"]].extend(
                    (packet.get("pts", _MISSING_TIMESTAMP), packet.get("dts", _MISSING_TIMESTAMP))
                )
        batch.clear()

    for line in output:
        if '"stream_index"' in line:
            if len(batch) >= _MAX_BATCH_LINES:
                parse_batch("]")
            batch.append(line)
        elif line.lstrip().startswith('"streams"'):  # The metadata follows the packets.
            if batch:
                parse_batch("")
            return json.loads("{" + line + output.read()), ticks
        elif batch:  # A packet's side data, or the end of the list of packets.
            batch.append(line)
    raise json.JSONDecodeError("no `streams` key", "", 0)


def _parse_header(path: Path, info: dict[str, Any], ticks: _PacketTicks) -> VideoHeader:
    video, audio = _select_main_stream(info, "video"), _select_main_stream(info, "audio")
    is_text = info["format"]["format_name"] == "tty"  # FFmpeg renders text files as video.
    if not video or not (video.get("width") and video.get("height")) or is_text:
        stream_types = [stream.get("codec_type", "unknown") for stream in info["streams"]]
        actual = "a text file" if is_text else f"no usable video among the streams {stream_types}"
        raise AvgazeError(path, "a video stream", actual, CORRUPT_VIDEO_FIX)

    width = max(1, round(video["width"] * (_parse_ratio(video.get("sample_aspect_ratio")) or 1)))
    height = video["height"]
    if any(
        round(side_data.get("rotation", 0)) % 180 == 90
        for side_data in video.get("side_data_list", [])
    ):
        width, height = height, width
    MAX_IMAGE_SIDE.check_value(path, max(width, height, video["width"]))

    n_frames = int(video.get("nb_frames", 0)) or None
    duration_s = float(video.get("duration", 0)) or None
    is_avi = info["format"]["format_name"] == "avi"
    tick_s = _parse_ratio(video.get("time_base")) or Fraction()
    if is_avi and n_frames:  # ffprobe shortens the duration of a truncated AVI to fit the file.
        duration_s = float(n_frames * tick_s)
    pts, dts = np.asarray(ticks[video["index"]], np.int64).reshape(-1, 2).T
    return VideoHeader(
        video_stream=video["index"],
        audio_stream=audio["index"] if audio else None,
        sample_rate=int(audio.get("sample_rate", 0)) if audio else 0,
        audio_start_s=float(audio["start_time"]) if audio and "start_time" in audio else None,
        width=width,
        height=height,
        fps=_parse_ratio(video.get("avg_frame_rate")) or _parse_ratio(video.get("r_frame_rate")),
        n_frames=n_frames,
        duration_s=duration_s,
        packet_times_us=_compute_packet_times_us(path, dts if is_avi else pts, tick_s),
        is_avi=is_avi,
        may_be_interlaced=video.get("field_order") in _INTERLACED_FIELD_ORDERS
        or video.get("codec_name") in _PER_FRAME_INTERLACE_CODECS,
    )


def _compute_packet_times_us(
    path: Path, ticks: NDArray[np.int64], tick_s: Fraction
) -> NDArray[np.int64]:
    times = np.sort(ticks[ticks != _MISSING_TIMESTAMP]) * float(tick_s * MICROSECONDS)
    check_video_length(path, len(ticks), np.ptp(times) / MICROSECONDS if len(times) else 0)
    return np.rint(times.clip(-(2**62), 2**62) if len(times) == len(ticks) else []).astype(np.int64)


def _select_main_stream(info: dict[str, Any], codec_type: str) -> dict[str, Any] | None:
    """Return the default stream of `codec_type`, or else the first, ignoring cover art."""
    streams = [
        stream
        for stream in info["streams"]
        if stream.get("codec_type") == codec_type and not stream["disposition"]["attached_pic"]
    ]
    return max(streams, key=lambda stream: stream["disposition"]["default"], default=None)


def _parse_ratio(text: str | None) -> Fraction | None:
    numerator, denominator = map(int, (text or "0/0").replace(":", "/").split("/"))
    return Fraction(numerator, denominator) if numerator and denominator else None
