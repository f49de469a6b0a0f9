"""Decoding a video file into JPEG frames on one timeline."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from avgaze.config.dataset import FrameSettings
from avgaze.preprocessing.media.decoder import DecodedVideo, compute_stored_size, decode_video
from avgaze.preprocessing.media.images import encode_jpeg
from avgaze.preprocessing.media.probe import VideoHeader
from avgaze.preprocessing.media.timeline import AudioTrack, Timeline


@dataclass(frozen=True, kw_only=True)
class FrameSequence:
    """One video's JPEG frames, with their timeline, audio and source density maps."""

    size: tuple[int, int]  # (width, height) before scaling.
    stored_size: tuple[int, int]
    fps: float
    timeline: Timeline
    audio: AudioTrack | None
    jpegs: Iterator[bytes]
    maps: Iterator[tuple[str, bytes] | None] | None = None  # (extension, content)
    counts: dict[str, int | None]
    decoded: DecodedVideo | None = None  # None unless FFmpeg decoded the frames.


def load_video_frames(
    path: Path,
    settings: FrameSettings,
    spool: IO[bytes],
    *,
    threads: int,
    with_audio: bool,
    accept_corruption: bool = False,
    header: VideoHeader | None = None,
) -> FrameSequence:
    """Decode the video file at `path` into JPEG frames.

    The JPEGs are buffered in `spool`, because timestamps and audio are complete only when decoding
    ends.
    """
    jpeg_sizes = []
    decoded = decode_video(
        path,
        lambda frame: jpeg_sizes.append(
            spool.write(encode_jpeg(frame, settings.jpeg_quality).data)
        ),
        max_height=settings.max_height,
        threads=threads,
        with_audio=with_audio,
        accept_corruption=accept_corruption,
        header=header,
    )
    spool.seek(0)
    size = decoded.header.width, decoded.header.height
    corruption_counts = (
        {"damage_reports": len(decoded.corruption_reports)} if decoded.corruption_reports else {}
    )
    return FrameSequence(
        size=size,
        stored_size=compute_stored_size(*size, settings.max_height),
        fps=decoded.fps,
        timeline=decoded.timeline,
        audio=decoded.audio,
        jpegs=map(spool.read, jpeg_sizes),
        counts={
            "decoded": len(jpeg_sizes),
            "in_header": decoded.header.n_frames,
            **corruption_counts,
        },
        decoded=decoded,
    )
