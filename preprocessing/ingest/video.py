"""Conversion of one video and its gaze rows to shards."""

import hashlib
import io
import tempfile
import wave
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

import cv2
import numpy as np
import polars as pl
from numpy.typing import NDArray

from avgaze.artifacts.task_cache import TaskResult
from avgaze.config.dataset import FrameSettings
from avgaze.config.gaze_declaration import GazeClock, GazeCorrection
from avgaze.core.errors import AvgazeError
from avgaze.filesystem.atomic import link_or_copy
from avgaze.preprocessing.gaze.alignment import align_gaze
from avgaze.preprocessing.gaze.schema import VideoExpectations
from avgaze.preprocessing.ingest.cached_frames import load_cached_frames
from avgaze.preprocessing.ingest.image_sequence import FrameFiles, load_image_sequence
from avgaze.preprocessing.ingest.video_result import VideoResult
from avgaze.preprocessing.media.decoder import decode_audio_file
from avgaze.preprocessing.media.fingerprint import (
    FINGERPRINTS_FILE,
    build_fingerprint_table,
    compute_fingerprint,
)
from avgaze.preprocessing.media.frames import FrameSequence, load_video_frames
from avgaze.preprocessing.media.probe import VideoHeader
from avgaze.preprocessing.media.timeline import MICROSECONDS, SAMPLE_RATE
from avgaze.preprocessing.shards.writer import (
    INDEX_FILE,
    ShardSample,
    iter_sample_ranges,
    make_sample,
    write_shards,
    write_table,
)

_WAV_HEADER_BYTES = 44
_RATIO_TOLERANCE = 0.03
# Recordings may differ from the video's duration by the larger of these two tolerances.
_DURATION_TOLERANCE_S = 0.5
_DURATION_TOLERANCE_FRACTION = 0.25


@dataclass(frozen=True, kw_only=True)
class VideoJob:
    """The inputs and settings for ingesting one video."""

    dataset: str
    video: str
    visual_input: Path | FrameFiles
    video_header: VideoHeader | None = None  # Of `visual_input`, if it is already probed.
    audio_path: Path | None = None  # A separate file that replaces the video's audio track.
    uses_audio: bool = True  # If False, no audio is stored.
    gaze: pl.DataFrame
    clock: GazeClock
    correction: GazeCorrection = field(default_factory=GazeCorrection)
    accepts_corruption: bool = False
    expectations: VideoExpectations = field(default_factory=VideoExpectations)
    frame_settings: FrameSettings


def ingest_video(
    job: VideoJob,
    output_directory: Path,
    *,
    threads: int = 1,
    cached_media: TaskResult[VideoResult] | None = None,
) -> VideoResult:
    """Write the shards and tables of `job` to `output_directory`, and return their metadata.

    `cached_media` is the result of a job that differed only in its gaze. Its frames, audio and maps
    are copied, so that nothing is decoded.
    """
    frames_digest = hashlib.sha256()
    with tempfile.TemporaryFile(dir=output_directory) as spool:
        if cached_media:
            sequence = load_cached_frames(cached_media, spool)
        else:
            sequence = _decode_media(job, spool, threads)
        _check_expectations(job, sequence)
        timeline, audio = sequence.timeline, sequence.audio
        width, height = (1, 1) if job.expectations.is_normalized else sequence.size
        points, gaze_counts, by_observer, by_presentation = align_gaze(
            job.gaze,
            job.clock,
            timeline,
            width=width,
            height=height,
            correction=job.correction,
            subject=f"the gaze of {job.video}",
        )
        samples = _iter_samples(job, sequence, points, frames_digest.update)
        index = _build_frame_index(sequence, write_shards(output_directory, job.video, samples))

    for name, table in ((INDEX_FILE, index), ("fixations.parquet", points)):
        write_video_table(job.video, table, output_directory / name)
    if cached_media:
        fingerprint_path = cached_media.directory / FINGERPRINTS_FILE
        link_or_copy(fingerprint_path, output_directory / FINGERPRINTS_FILE)
        # The status also covers the samples outside the timeline, which are not stored.
        audio_status = cached_media.result["counts"]["sound"]
    else:
        _write_fingerprint(job.video, index, output_directory)
        audio_status = "absent" if not audio else "present" if audio.has_signal else "silent"
    return {
        "row": {
            "video": job.video,
            "n_frames": timeline.n_frames,
            "fps": sequence.fps,
            "width": sequence.size[0],
            "height": sequence.size[1],
            "has_audio": audio is not None,
            "shards": index["shard"].unique(maintain_order=True).to_list(),
            "duration_s": timeline.duration_s,
            "first_frame_s": timeline.first_frame_us / MICROSECONDS,
            "stored_width": sequence.stored_size[0],
            "stored_height": sequence.stored_size[1],
            "frames_sha256": frames_digest.hexdigest(),
        },
        "counts": {
            "frames": {
                **sequence.counts,
                "in_gaze_file": job.expectations.frame_count,
                "without_gaze": timeline.n_frames - points["frame"].n_unique(),
            },
            "sound": audio_status,
            "sound_samples": dict(sorted(audio.counts.items())) if audio else {},
            "gaze_rows": dict(gaze_counts),
            "gaze_rows_by_observer": by_observer,
            "gaze_points": points.height,
        },
        "gaze_rows_by_presentation": {
            str(key): dict(rows) for key, rows in by_presentation.items()
        },
    }


def _decode_media(job: VideoJob, spool: IO[bytes], threads: int) -> FrameSequence:
    if isinstance(job.visual_input, Path):
        sequence = load_video_frames(
            job.visual_input,
            job.frame_settings,
            spool,
            threads=threads,
            with_audio=job.uses_audio and not job.audio_path,
            accept_corruption=job.accepts_corruption,
            header=job.video_header,
        )
    else:
        sequence = load_image_sequence(job.visual_input, job.frame_settings)
    if job.uses_audio and job.audio_path:
        return replace(sequence, audio=decode_audio_file(job.audio_path, sequence.timeline))
    return sequence


def write_video_table(video: str, table: pl.DataFrame, path: Path) -> None:
    """Write `table` to `path` as Parquet, with `video` as an additional first column."""
    write_table(table.select(pl.lit(video).alias("video"), pl.all()).to_arrow(), path)


def _write_fingerprint(video: str, index: pl.DataFrame, output_directory: Path) -> None:
    byte_ranges = index.select("shard", "offset", "size")

    def read_frame(frame: int, flags: int) -> NDArray[np.uint8]:
        shard, offset, size = byte_ranges.row(frame)
        image = cv2.imdecode(
            np.fromfile(output_directory / shard, np.uint8, size, offset=offset), flags
        )
        if image is None:
            fix = "fetch or extract the source again"
            raise AvgazeError(f"frame {frame} of {video}", "a decodable image", "corrupt data", fix)
        return np.asarray(image, np.uint8)

    fingerprint = compute_fingerprint(index["time_s"].to_numpy(), read_frame)
    write_table(build_fingerprint_table(video, fingerprint), output_directory / FINGERPRINTS_FILE)


def _check_expectations(job: VideoJob, sequence: FrameSequence) -> None:
    """Raise AvgazeError if the video's length or size contradicts its gaze file."""
    stated, timeline, (width, height) = job.expectations, sequence.timeline, sequence.size
    visual_input = job.visual_input

    def make_mismatch_error(expected: str, actual: str) -> AvgazeError:
        subject = visual_input if isinstance(visual_input, Path) else str(visual_input.frames[0])
        fix = "fetch the video again; this file is not the video that the observers saw"
        return AvgazeError(subject, f"{expected}, as the gaze file states", actual, fix)

    if stated.frame_count and abs(stated.frame_count - timeline.n_frames) > stated.tolerance_frames:
        raise make_mismatch_error(f"{stated.frame_count} frames", f"{timeline.n_frames} frames")
    if stated.width and stated.height and (stated.width, stated.height) != sequence.size:
        # Non-square pixels change only the displayed width.
        aspect_ratio_factor = width * stated.height / (height * stated.width)
        is_rescaled = height == stated.height or abs(aspect_ratio_factor - 1) < _RATIO_TOLERANCE
        if not (stated.is_normalized and is_rescaled):
            expected = f"{stated.width}x{stated.height} pixels"
            raise make_mismatch_error(expected, f"{width}x{height} pixels")
    if stated.recorded_s is not None:
        tolerance_s = max(_DURATION_TOLERANCE_S, _DURATION_TOLERANCE_FRACTION * timeline.duration_s)
        # Short recordings only leave frames without gaze, so they are accepted. If the frame rate
        # is uncertain, however, they may mean that the rate is wrong.
        is_rate_certain = isinstance(visual_input, Path) and (
            not stated.fps or abs(stated.fps / sequence.fps - 1) < _RATIO_TOLERANCE
        )
        overrun_s = stated.recorded_s - timeline.duration_s
        if (overrun_s if is_rate_certain else abs(overrun_s)) > tolerance_s:
            actual = (
                f"{timeline.duration_s:.2f} s: {timeline.n_frames} frames at {sequence.fps:g} fps"
            )
            raise make_mismatch_error(f"about {stated.recorded_s:.2f} s", actual)


def _iter_samples(
    job: VideoJob, sequence: FrameSequence, points: pl.DataFrame, on_jpeg: Callable[[bytes], None]
) -> Iterator[ShardSample]:
    times_s = (sequence.timeline.bounds_us / MICROSECONDS).tolist()
    sample_bounds = sequence.timeline.sample_bounds
    observers = np.array(points["observer"].unique().fill_null("").to_list(), str)
    point_dtype = [("frame", "<i4"), ("observer", observers.dtype), ("x", "<f8"), ("y", "<f8")]
    point_offsets = np.searchsorted(points["frame"], np.arange(len(times_s)))
    for frame_range in iter_sample_ranges(sequence.timeline.n_frames):
        members = {
            f"{position:03d}.jpg": next(sequence.jpegs) for position in range(len(frame_range))
        }
        on_jpeg(b"".join(members.values()))
        for position, published_map in zip(
            range(len(frame_range)), sequence.maps or (), strict=False
        ):
            if published_map:
                members[f"map{position:03d}.{published_map[0]}"] = published_map[1]
        if sequence.audio:
            members["wav"] = _encode_wav(
                sequence.audio.read_samples(*sample_bounds[[frame_range.start, frame_range.stop]])
            )
        npy = io.BytesIO()
        rows = points[point_offsets[frame_range.start] : point_offsets[frame_range.stop]]
        columns = (
            column.fill_null("").to_list() if column.dtype == pl.String else column.to_numpy()
            for column in rows
        )
        np.save(npy, np.rec.fromarrays(list(columns), dtype=point_dtype), allow_pickle=False)
        members["fixations.npy"] = npy.getvalue()
        yield make_sample(
            job.dataset,
            job.video,
            frame_range,
            members,
            frame_times=times_s[frame_range.start : frame_range.stop],
            end_time=times_s[frame_range.stop],
        )


def _encode_wav(samples: NDArray[np.int16]) -> bytes:
    content = io.BytesIO()
    with wave.open(content, "wb") as wav:
        wav.setparams((1, 2, SAMPLE_RATE, len(samples), "NONE", ""))
        wav.writeframes(samples.tobytes())
    return content.getvalue()


def _build_frame_index(
    sequence: FrameSequence, written_samples: Iterator[tuple[str, dict[str, tuple[int, int]]]]
) -> pl.DataFrame:
    """Return a table with the byte ranges of each frame's image, audio and map in the shards."""
    timeline = sequence.timeline
    bounds, times_s = timeline.sample_bounds.tolist(), (timeline.bounds_us / MICROSECONDS).tolist()
    rows = []
    for frame_range, (shard, byte_ranges) in zip(
        iter_sample_ranges(timeline.n_frames), written_samples, strict=True
    ):
        ranges_by_stem = {
            name.partition(".")[0]: byte_range for name, byte_range in byte_ranges.items()
        }
        for position, frame in enumerate(frame_range):
            audio_range = (0, 0)
            if sequence.audio:
                audio_offset = _WAV_HEADER_BYTES + 2 * (bounds[frame] - bounds[frame_range.start])
                audio_range = (
                    byte_ranges["wav"][0] + audio_offset,
                    bounds[frame + 1] - bounds[frame],
                )
            map_range = ranges_by_stem.get(f"map{position:03d}", (0, 0)) if sequence.maps else ()
            image_range = ranges_by_stem[f"{position:03d}"]
            rows.append((frame, times_s[frame], shard, *image_range, *audio_range, *map_range))
    columns = ["frame", "time_s", "shard", "offset", "size", "sound_offset", "sound_samples"]
    columns += ["map_offset", "map_size"] if sequence.maps else []
    return pl.DataFrame(rows, schema=columns, orient="row")
