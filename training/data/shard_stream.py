"""Sequential reading of a video's shards through `webdataset`, decoding each frame once."""

import hashlib
import io
import tarfile
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count
from typing import Any, override

import cv2
import numpy as np
from numpy.typing import NDArray
from webdataset.tariterators import group_by_keys, tar_file_iterator

from avgaze.preprocessing.shards.reader import ShardDirectory, Size, StoredDataset, StoredFlow
from avgaze.preprocessing.shards.writer import FRAMES_PER_SAMPLE, SAMPLES_PER_SHARD
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.inputs import Clip, get_frame_range
from avgaze.training.data.sampling import VideoClips
from avgaze.training.data.video_source import VideoSource

SampleMembers = dict[str, Any]  # A WebDataset sample: the bytes of each member, by its extension.


class _HashingStream:
    """A file object over `chunks`, for `tarfile`, that hashes what it reads."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._buffer, self._hash = chunks, io.BytesIO(), hashlib.sha256()

    def read(self, size: int) -> bytes:
        while not (content := self._buffer.read(size)) and (chunk := next(self._chunks, b"")):
            self._hash.update(chunk)
            self._buffer = io.BytesIO(chunk)
        return content

    def compute_digest(self) -> str:
        for chunk in self._chunks:  # The padding after the last member.
            self._hash.update(chunk)
        return self._hash.hexdigest()


def _iter_members(stored: ShardDirectory[Any], shard: str) -> Generator[dict[str, Any]]:
    stored.check_shard_name(shard)
    with closing(stored.storage.iter_chunks(shard)) as chunks:
        stream = _HashingStream(chunks)
        try:
            for member in tar_file_iterator(stream, handler=_raise_error):
                yield member | {"__url__": shard}
        except tarfile.TarError:
            raise stored.storage.make_corrupt_file_error(shard) from None
        # `tarfile` ends without an error where a shard is truncated at a header.
        if stream.compute_digest() != stored.manifest["outputs"][shard]:
            raise stored.storage.make_corrupt_file_error(shard)


def _raise_error(error: Exception) -> bool:
    # webdataset has appended the file object's repr to the first argument.
    if error.args and isinstance(error.args[0], str):
        error.args = (error.args[0].partition(" @ <")[0], *error.args[1:])
    raise error


def _iter_samples(stored: ShardDirectory[Any], shards: Sequence[str]) -> Generator[SampleMembers]:
    for shard in shards:
        with closing(_iter_members(stored, shard)) as members:
            yield from group_by_keys(members)


@dataclass
class _StreamedSample:
    """`FRAMES_PER_SAMPLE` consecutive frames. On first use, a frame's pixels replace its JPEG."""

    members: SampleMembers
    flow_members: SampleMembers
    audio_offsets: list[int]  # The index of each frame's first audio sample, then the total.
    decoded: dict[int, NDArray[np.uint8]] = field(default_factory=dict)

    def get_audio_bytes(self, start: int, stop: int) -> bytes:
        """Return the PCM bytes of frames `start` to `stop`, limited to this sample's frames."""
        offsets, wav = self.audio_offsets, self.members["wav"]
        header_size = len(wav) - 2 * offsets[-1]
        first, last = (offsets[min(max(n, 0), len(offsets) - 1)] for n in (start, stop))
        return bytes(wav[header_size + 2 * first : header_size + 2 * last])


class BufferedVideoSource(VideoSource):
    """A video source over the samples around a clip, which it keeps in memory."""

    def __init__(
        self, clip_dataset: ClipDataset, video: tuple[str, str], samples: dict[int, _StreamedSample]
    ) -> None:
        source = clip_dataset.sources[video]
        self.frame_count, self.fps, self.aspect = source.frame_count, source.fps, source.aspect
        self.audio_sample_counts = source.audio_sample_counts
        self.uniform_time_grid = source.uniform_time_grid
        self._dataset: StoredDataset = clip_dataset.datasets[video[0]]
        self._flow: StoredFlow | None = clip_dataset.flows.get(video[0])
        self._video, self._samples = video[1], samples

    def _locate_frame(self, frame: int) -> tuple[_StreamedSample, int]:
        return self._samples[frame // FRAMES_PER_SAMPLE], frame % FRAMES_PER_SAMPLE

    def get_rgb_frame(self, frame: int, size: Size) -> NDArray[np.uint8]:
        """Return `frame` as an RGB image, decoding it on the first call only."""
        sample, index = self._locate_frame(frame)
        if index not in sample.decoded:
            rgb = cv2.cvtColor(self.read_frame(frame, size), cv2.COLOR_BGR2RGB)
            sample.decoded[index] = np.asarray(rgb, np.uint8)
            del sample.members[f"{index:03d}.jpg"]
        return sample.decoded[index]

    @override
    def read_frame(self, frame: int, size: Size) -> NDArray[np.uint8]:
        sample, index = self._locate_frame(frame)
        jpeg, shard = sample.members.get(f"{index:03d}.jpg", b""), sample.members["__url__"]
        return self._dataset.decode_frame(self._video, shard, jpeg, size)

    @override
    def read_audio(self, frames: range) -> NDArray[np.int16]:
        pieces = []
        for number, sample in self._samples.items():
            first_frame = number * FRAMES_PER_SAMPLE
            pieces.append(
                sample.get_audio_bytes(frames.start - first_frame, frames.stop - first_frame)
            )
        return np.frombuffer(b"".join(pieces), "<i2")

    @override
    def read_flow(self, frame: int, size: Size) -> NDArray[np.float32]:
        assert self._flow
        sample, index = self._locate_frame(frame)
        members = sample.flow_members
        png = members.get(f"flow{index:03d}.png", b"")
        return self._flow.decode_field(members["__url__"], png, size)


def stream_video(
    clip_dataset: ClipDataset, clips: VideoClips
) -> Generator[tuple[Clip, BufferedVideoSource]]:
    """Yield each of `clips` with the samples that it spans, which can lie in two shards."""
    video = clips.dataset, clips.video
    source, inputs = clip_dataset.sources[video], clip_dataset.inputs
    first_number = get_frame_range(inputs, source, clips[0].frame).start // FRAMES_PER_SAMPLE
    window: deque[tuple[int, _StreamedSample]] = deque()
    buffered_source, buffered_numbers = None, range(0)
    with closing(_iter_video_samples(clip_dataset, video, first_number)) as samples:
        for clip in clips:
            frames = get_frame_range(inputs, source, clip.frame)
            numbers = range(frames[0] // FRAMES_PER_SAMPLE, frames[-1] // FRAMES_PER_SAMPLE + 1)
            if not buffered_source or numbers != buffered_numbers:
                while not window or window[-1][0] < numbers[-1]:
                    window.append(next(samples))
                    if window[0][0] < numbers[0]:
                        window.popleft()
                while window[0][0] < numbers[0]:
                    window.popleft()
                buffered_source = BufferedVideoSource(clip_dataset, video, dict(window))
                buffered_numbers = numbers
            yield clip, buffered_source


def _iter_video_samples(
    clip_dataset: ClipDataset, video: tuple[str, str], first_number: int
) -> Generator[tuple[int, _StreamedSample]]:
    """Yield the samples with their numbers, from the start of the shard of `first_number`."""
    dataset, flow = clip_dataset.datasets[video[0]], clip_dataset.flows.get(video[0])
    first_shard = first_number // SAMPLES_PER_SHARD
    shards = dataset.videos[video[1]].shards[first_shard:]
    lengths = clip_dataset.sources[video].audio_sample_counts
    flow_samples = _iter_samples(flow, shards) if flow else ({} for _ in count())
    with closing(_iter_samples(dataset, shards)) as samples, closing(flow_samples):
        for number, members in enumerate(samples, first_shard * SAMPLES_PER_SHARD):
            first_frame, offsets = number * FRAMES_PER_SAMPLE, [0]
            if lengths is not None:
                offsets += lengths[first_frame : first_frame + FRAMES_PER_SAMPLE].cumsum().tolist()
            yield number, _StreamedSample(members, next(flow_samples), offsets)
