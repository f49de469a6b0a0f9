"""Encoding of MP4 files (H.264 and AAC) that preserve each frame's timestamp."""

import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import cv2
import ffmpeg
import numpy as np
from numpy.typing import NDArray

from avgaze.filesystem.atomic import write_atomically
from avgaze.filesystem.disk_errors import translate_disk_errors
from avgaze.preprocessing.media.decoder import format_retiming_filter
from avgaze.preprocessing.media.ffmpeg_process import CORRUPT_VIDEO_FIX, run_ffmpeg, to_file_url
from avgaze.preprocessing.media.timeline import MICROSECONDS, Timeline

_TICKS_PER_SECOND = 90_000
_AUDIO_RATE = 48_000
_ACCESS_UNIT_DELIMITER = b"\0\0\0\1\x09"  # Starts each frame of the H.264 stream.
_ENCODER_FIX = "install an FFmpeg build that includes the libx264 encoder"


class VideoWriter:
    """An H.264 encoder that takes frames first and their timestamps last.

    This order lets it run alongside a decoder, whose timestamps are known only when it finishes.
    """

    def __init__(
        self,
        path: Path,
        size: tuple[int, int],
        threads: int,
        spool: IO[bytes],
        encoder_stack: ExitStack,
    ) -> None:
        self._path, self._spool, self._encoder_stack = path, spool, encoder_stack
        self._padding = size[0] % 2, size[1] % 2  # Players require even dimensions.
        self._size = size[0] + size[0] % 2, size[1] + size[1] % 2
        frame_size = "{}x{}".format(*self._size)
        output = ffmpeg.input("pipe:0", format="rawvideo", pix_fmt="yuv420p", s=frame_size).output(
            f"pipe:{spool.fileno()}",
            format="h264",
            vcodec="libx264",
            preset="ultrafast",
            threads=threads,
            colorspace="smpte170m",  # OpenCV's matrix. Players guess by size if it is untagged.
            color_range="tv",
            **{"x264-params": "aud=1:bframes=0:keyint=50"},
        )
        encoder_context = run_ffmpeg(
            output, subject=path, fix=_ENCODER_FIX, pass_fds=[spool.fileno()]
        )
        self._pipe: Any = encoder_stack.enter_context(encoder_context).stdin

    def add_frame(self, frame: NDArray[np.uint8]) -> None:
        """Encode a (height, width, BGR) frame, padding odd dimensions by edge replication."""
        if any(self._padding):
            right, bottom = self._padding
            frame = np.pad(frame, ((0, bottom), (0, right), (0, 0)), "edge")
        self._pipe.write(cv2.cvtColor(frame, cv2.COLOR_BGR2YUV_I420).data)

    def write_file(
        self,
        timeline: Timeline,
        audio_path: Path | None = None,
        audio_stream: int | None = 0,
        header_sample_rate: int = 0,
    ) -> None:
        """Mux the frames with the timestamps of `timeline` and the audio of `audio_path`.

        `timeline.first_frame_us` is on the container clock of `audio_path`, and `audio_stream` is
        the stream index in that file. Pass its `header_sample_rate` if the sample rate can change
        mid-stream.
        """
        self._encoder_stack.close()
        ticks = np.rint(timeline.bounds_us * (_TICKS_PER_SECOND / MICROSECONDS)).astype(np.int64)
        frame_indices = np.arange(len(ticks))
        # MP4 requires strictly increasing timestamps.
        ticks = np.maximum.accumulate(ticks - frame_indices) + frame_indices
        streams = [ffmpeg.input("pipe:0", format="ivf", copyts=None)["v"]]
        with (
            write_atomically(self._path) as temporary_path,
            tempfile.TemporaryFile(dir=self._path.parent) as audio_file,
        ):
            if audio_path and audio_stream is not None:
                _convert_audio(audio_path, audio_stream, header_sample_rate, timeline, audio_file)
                streams.append(_read_padded_audio(audio_file, timeline))
            output = ffmpeg.output(
                *streams,
                to_file_url(temporary_path),
                format="mp4",
                vcodec="copy",
                movflags="+faststart",
                **{"bsf:v": f"setts=pts=DTS:dts=DTS:duration={ticks[-1] - ticks[-2]}"},
                **({"acodec": "aac", "aac_coder": "fast"} if streams[1:] else {}),
            )
            with run_ffmpeg(
                output,
                subject=self._path,
                fix=_ENCODER_FIX,
                pass_fds=[audio_file.fileno()],
                tolerated_errors=[],
            ) as process:
                assert process.stdin
                process.stdin.writelines(self._iter_ivf_packets(ticks[:-1].tolist()))

    def _iter_ivf_packets(self, ticks: list[int]) -> Iterator[bytes]:
        """Yield the stream as IVF, the simplest container with per-frame timestamps."""
        header = b"DKIF", 0, 32, b"H264", *self._size, _TICKS_PER_SECOND, 1, len(ticks), 0
        yield struct.pack("<4sHH4sHHIIII", *header)
        for tick, frame in zip(ticks, self._iter_encoded_frames(), strict=True):
            payload = _ACCESS_UNIT_DELIMITER + frame
            yield struct.pack("<Iq", len(payload), tick) + payload

    def _iter_encoded_frames(self) -> Iterator[bytes]:
        """Yield each encoded frame without its leading access unit delimiter."""
        self._spool.seek(len(_ACCESS_UNIT_DELIMITER))
        remainder = b""
        while chunk := self._spool.read(2**20):
            *complete_frames, remainder = (remainder + chunk).split(_ACCESS_UNIT_DELIMITER)
            yield from complete_frames
        yield remainder


@contextmanager
def open_video_writer(
    path: Path, size: tuple[int, int], *, threads: int = 1
) -> Iterator[VideoWriter]:
    """Yield a writer for frames of `size` (width, height). Only `write_file` creates `path`."""
    with translate_disk_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path.parent) as spool, ExitStack() as encoder_stack:
            yield VideoWriter(path, size, threads, spool, encoder_stack)


def _convert_audio(
    path: Path,
    stream_index: int,
    header_sample_rate: int,
    timeline: Timeline,
    output_file: IO[bytes],
) -> None:
    """Write the audio in a uniform format, with timestamps relative to the first frame.

    This is a separate pass because FFmpeg rebuilds a filter graph when the sample rate or channel
    layout changes, which would restart the padding filters.
    """
    filters = [
        format_retiming_filter(header_sample_rate),
        f"asetpts=PTS-({timeline.first_frame_us / MICROSECONDS:.6f})/TB",
        f"aresample={_AUDIO_RATE}",
        "aformat=channel_layouts=mono|stereo",
        "atrim=start=0",
        "apad=pad_len=1",  # A NUT file without packets cannot be read.
    ]
    output = ffmpeg.input(to_file_url(path), copyts=None)[str(stream_index)].output(
        f"pipe:{output_file.fileno()}", af=",".join(filters), format="nut", acodec="pcm_s16le"
    )
    # Errors in the audio were already rejected or accepted when the source was decoded.
    with run_ffmpeg(
        output,
        subject=path,
        fix=CORRUPT_VIDEO_FIX,
        pass_fds=[output_file.fileno()],
        tolerated_errors=[],
    ):
        pass
    output_file.seek(0)


def _read_padded_audio(file: IO[bytes], timeline: Timeline) -> Any:
    """Return the audio stream of `file`, padded with silence to span `timeline`."""
    return (
        ffmpeg.input(f"pipe:{file.fileno()}", format="nut")["a"]
        .filter("aresample", first_pts=0, min_hard_comp=0.02, **{"async": 1})
        .filter("apad", whole_dur=f"{timeline.duration_s:.6f}")
        .filter("atrim", end=f"{timeline.duration_s:.6f}")
    )
