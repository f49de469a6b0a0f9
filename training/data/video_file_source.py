"""A video source over a video file, for prediction without shards."""

import os
from functools import lru_cache
from pathlib import Path
from typing import IO, override

import cv2
import numpy as np
from numpy.typing import NDArray

from avgaze.config.dataset import FrameSettings
from avgaze.config.optical_flow import FlowSettings
from avgaze.preprocessing.media.flow_estimator import STEPS_TO_BOUND, ZERO_LEVEL, FlowEstimator
from avgaze.preprocessing.media.frames import load_video_frames
from avgaze.preprocessing.media.timeline import MICROSECONDS
from avgaze.preprocessing.shards.reader import (
    Size,
    decode_flow_levels,
    resize_image,
    select_decode_flags,
)
from avgaze.training.data.video_source import VideoSource


class VideoFileSource(VideoSource):
    """Decodes the file at `path` as ingest would, and keeps its JPEG frames in the file `spool`."""

    def __init__(
        self,
        path: Path,
        spool: IO[bytes],
        frame_settings: FrameSettings,
        flow_settings: FlowSettings | None,
    ) -> None:
        self.frame_sequence = frame_sequence = load_video_frames(
            path, frame_settings, spool, threads=1, with_audio=True, accept_corruption=True
        )
        self._spool, self._offsets = spool, np.cumsum([0, *map(len, frame_sequence.jpegs)])
        self.frame_count, self.fps = frame_sequence.timeline.n_frames, frame_sequence.fps
        self.times_s = frame_sequence.timeline.bounds_us[:-1] / MICROSECONDS
        self.aspect = frame_sequence.size[0] / frame_sequence.size[1]
        self.corruption_reports = (
            frame_sequence.decoded.corruption_reports if frame_sequence.decoded else ()
        )
        self._sample_bounds = frame_sequence.timeline.sample_bounds
        self.audio_sample_counts = np.diff(self._sample_bounds) if frame_sequence.audio else None
        self._flow_estimator = FlowEstimator(flow_settings) if flow_settings else None
        self._read_cached_frame = lru_cache(2)(self.read_frame)

    @override
    def read_frame(self, frame: int, size: Size) -> NDArray[np.uint8]:
        start, stop = self._offsets[frame : frame + 2]
        jpeg = np.frombuffer(os.pread(self._spool.fileno(), stop - start, start), np.uint8)
        image = cv2.imdecode(jpeg, select_decode_flags(self.frame_sequence.stored_size, size))
        assert image is not None
        return resize_image(image, size)

    @override
    def read_audio(self, frames: range) -> NDArray[np.int16]:
        assert self.frame_sequence.audio
        return self.frame_sequence.audio.read_samples(
            *self._sample_bounds[[frames.start, frames.stop]]
        )

    @override
    def read_flow(self, frame: int, size: Size) -> NDArray[np.float32]:
        assert self._flow_estimator
        previous_frame = (
            self._read_cached_frame(frame - 1, self._flow_estimator.size) if frame else None
        )
        levels = self._flow_estimator.estimate_levels(
            previous_frame, self._read_cached_frame(frame, self._flow_estimator.size)
        )
        return decode_flow_levels(levels, size, ZERO_LEVEL, STEPS_TO_BOUND)
