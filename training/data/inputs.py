"""The input tensors of a model, shared by training, evaluation and prediction."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.shards.reader import Size
from avgaze.preprocessing.splits.duplicates import VideoKey
from avgaze.training.data.frame_cache import FrameCache
from avgaze.training.data.video_source import VideoSource

AUDIO_SAMPLE_COUNT = 35_280  # The length of 16 frames at 10 frames per second.
_FRAME_CACHE_BYTES = 256 * 2**20
_LOOKBACK_FRAME_COUNT = 128  # How many earlier frames a model's features may read.

Batch = dict[str, torch.Tensor]


class Clip(NamedTuple):
    """Identifies one example: the frames around `frame`, whose gaze is the target.

    `mirrored` flips the clip horizontally. `shrink` divides its resolution by that factor, while
    the tensors keep their size.
    """

    dataset: str
    video: str
    frame: int
    mirrored: bool = False
    shrink: int = 1


# Returns a model's additional input tensors for a batch of clips, on the model's device.
FeatureReader = Callable[[Sequence[Clip]], Batch]
# Returns other clips, whose `sound` and `has_sound` a clip gets under keys with the given prefixes.
AudioSelector = Callable[[Clip], Mapping[str, Clip]]


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """Declares the tensors that a model takes.

    - `size`: the (width, height) to which frames and optical flow are resized.
    - `map_size`: the (width, height) of the target density. The default is `size`.
    - `n_frames`: the number of consecutive frames in a clip.
    - `sound`, `flow`: whether a clip includes audio and optical flow.
    - `sound_s`: seconds of audio around the target frame. The default is the frames' duration.
    - `mirror`: whether training flips half of the clips horizontally.
    - `shrinks`: factors from which training draws one per clip, to lower its resolution.
    """

    size: Size
    map_size: Size | None = None
    n_frames: int
    sound: bool = False
    sound_s: float | None = None
    flow: bool = False
    mirror: bool = False
    shrinks: tuple[int, ...] = (1,)

    def __post_init__(self) -> None:
        for name in ("size", "map_size") if self.map_size is not None else ("size",):
            size = getattr(self, name)
            if np.shape(size) != (2,) or np.asarray(size).dtype.kind not in "iu" or min(size) < 1:
                expected, fix = "a width and a height in pixels", "write it as (112, 112)"
                raise AvgazeError(f"Inputs.{name}", expected, repr(size), fix)
            object.__setattr__(self, name, tuple(map(int, size)))


class InputReader:
    """Reads the tensors of a `Clip` that `inputs` requests, under these keys.

    - `frame`: the index of the target frame, from 0.
    - `frames`: (time, height, width, RGB) uint8. The target is at `n_frames // 2`. The first or
      last frame repeats where the clip extends beyond the video.
    - `sound`: (AUDIO_SAMPLE_COUNT,) float32 in [-1, 1], under a Hann window.
    - `has_sound`: False if the video has no audio track, or all of the clip's samples are 0.
    - `flow`: (height, width, uv) float32 in [-1, 1].
    """

    def __init__(self, sources: Mapping[VideoKey, VideoSource], inputs: Inputs) -> None:
        self.sources, self.inputs = sources, inputs
        # For each video that may be cached on disk: the cache, and the key of the video's frames.
        self.video_caches: dict[VideoKey, tuple[FrameCache, object]] = {}
        self.reset_frame_cache()

    def reset_frame_cache(self, byte_count: int = _FRAME_CACHE_BYTES) -> None:
        """Start an empty in-memory cache of at most `byte_count` bytes of decoded frames.

        Neighboring clips share all frames but one.
        """
        frame_bytes = 3 * self.inputs.size[0] * self.inputs.size[1]
        self._frame_cache: LRUCache[Any, NDArray[Any]] = LRUCache(max(1, byte_count // frame_bytes))

    def limit_cache_to_sequential_reads(self) -> None:
        """Cache only the most recent frames, so that memory does not grow with a video's length."""
        self._frame_cache = LRUCache(self.inputs.n_frames + _LOOKBACK_FRAME_COUNT)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_frame_cache": LRUCache(self._frame_cache.maxsize)}

    def read_frames(self, video: VideoKey, frames: Sequence[int]) -> list[NDArray[Any]]:
        """Return `frames` as RGB images. Uncached frames are fetched in one read."""
        images = {n: self._frame_cache[video, n] for n in frames if (video, n) in self._frame_cache}
        missing = sorted(set(frames) - images.keys())
        decoded = self.sources[video].read_frames(missing, self.inputs.size)
        for frame, bgr in zip(missing, decoded, strict=False):
            images[frame] = self._frame_cache[video, frame] = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
        return [images[frame] for frame in frames]

    def read_frame(self, video: VideoKey, frame: int) -> NDArray[Any]:
        """Return one frame as an RGB image."""
        return self.read_frames(video, [frame])[0]

    def read_flow(self, video: VideoKey, frame: int) -> NDArray[Any]:
        """Return the optical flow into `frame`."""
        return self.sources[video].read_flow(frame, self.inputs.size)

    def read_inputs(self, clip: Clip) -> Batch:
        """Return the input tensors of `clip`."""
        source = self.sources[clip[:2]]
        images = self.read_frames(clip[:2], get_clip_frames(self.inputs, source, clip.frame))
        flow = self.read_flow(clip[:2], clip.frame) if self.inputs.flow else None
        return assemble_inputs(self.inputs, source, clip, images, flow)

    def read_audio(self, clip: Clip) -> Batch:
        """Return only the `sound` and `has_sound` tensors of `clip`."""
        return _read_audio(self.inputs, self.sources[clip[:2]], clip.frame)


def get_clip_frames(inputs: Inputs, source: VideoSource, frame: int) -> list[int]:
    """Return the indices of the frames in the clip whose target is `frame`."""
    first_frame, last_frame = frame - inputs.n_frames // 2, source.frame_count - 1
    frames = range(first_frame, first_frame + inputs.n_frames)
    return [0 if n < 0 else last_frame if n > last_frame else n for n in frames]


def get_frame_range(inputs: Inputs, source: VideoSource, frame: int) -> range:
    """Return a range that covers every frame whose image, flow or audio the clip needs."""
    span = inputs.n_frames
    if inputs.sound:  # The audio starts in the frame before its span.
        span = max(span, _get_audio_span(inputs, source) + 2)
    return range(max(frame - span // 2, 0), min(frame + span // 2 + 1, source.frame_count))


def assemble_inputs(
    inputs: Inputs,
    source: VideoSource,
    clip: Clip,
    images: Sequence[NDArray[Any]],
    flow: NDArray[Any] | None,
) -> Batch:
    """Return the input tensors of `clip`, from its RGB frames `images` and its `flow`, if any."""
    arrays = {"frame": np.array(clip.frame)}
    if images:
        arrays["frames"] = np.stack(
            [apply_mirroring(apply_shrinking(image, clip), clip) for image in images]
        )
    if flow is not None:
        arrays["flow"] = augment_flow(flow, clip)
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return tensors | (_read_audio(inputs, source, clip.frame) if inputs.sound else {})


def apply_shrinking(image: NDArray[Any], clip: Clip) -> NDArray[Any]:
    """Return `image` at its own size, but with its resolution divided by `clip.shrink`."""
    if clip.shrink <= 1:
        return image
    size = image.shape[1::-1]
    small_size = tuple(max(1, side // clip.shrink) for side in size)
    return cv2.resize(cv2.resize(image, small_size, interpolation=cv2.INTER_AREA), size)


def apply_mirroring(image: NDArray[Any], clip: Clip) -> NDArray[Any]:
    """Return `image`, flipped horizontally if `clip` is mirrored."""
    return cv2.flip(image, 1) if clip.mirrored else image


def augment_flow(flow: NDArray[Any], clip: Clip) -> NDArray[Any]:
    """Return a copy of `flow`, shrunk and mirrored as `clip` specifies."""
    flow = apply_mirroring(apply_shrinking(flow, clip), clip).copy()
    if clip.mirrored:
        flow[..., 0] *= -1
    return flow


def _get_audio_span(inputs: Inputs, source: VideoSource) -> int:
    """Return the length of a clip's audio, in frames."""
    rate, _ = source.uniform_time_grid
    return max(1, round(inputs.sound_s * rate) if inputs.sound_s else inputs.n_frames)


def _read_audio(inputs: Inputs, source: VideoSource, frame: int) -> Batch:
    """Return the clip's samples under a Hann window, centered in a buffer of zeros."""
    samples = read_clip_samples(inputs, source, frame)
    windowed, margin = samples * get_hann_window(len(samples)), get_audio_margin(len(samples))
    audio = np.zeros(AUDIO_SAMPLE_COUNT, np.float32)
    audio[margin : margin + len(samples)] = windowed
    has_sound = np.array((windowed != 0).any())
    return {"sound": torch.from_numpy(audio), "has_sound": torch.from_numpy(has_sound)}


def read_clip_samples(inputs: Inputs, source: VideoSource, frame: int) -> NDArray[np.int16]:
    """Return at most `AUDIO_SAMPLE_COUNT` audio samples of the clip whose target is `frame`.

    They extend from half a frame before the first frame of the audio's span to the middle of its
    last frame.
    """
    if (lengths := source.audio_sample_counts) is None:
        return np.zeros(0, np.int16)
    span = _get_audio_span(inputs, source)
    first_frame = frame - span // 2
    last_frame = first_frame + span - 1
    samples = source.read_audio(range(max(first_frame - 1, 0), min(last_frame + 1, len(lengths))))
    start = lengths[first_frame - 1] // 2 if first_frame > 0 else 0
    stop = len(samples) - (lengths[last_frame] // 2 if last_frame < len(lengths) else 0)
    # Positive only for audio longer than the buffer, such as 16 frames below 10 fps.
    surplus = max(stop - start - AUDIO_SAMPLE_COUNT, 0)
    return samples[start + surplus // 2 : stop][:AUDIO_SAMPLE_COUNT]


def get_audio_margin(sample_count: int) -> int:
    """Return the number of zeros before `sample_count` samples in the tensor `sound`."""
    return (AUDIO_SAMPLE_COUNT - sample_count) // 2


@lru_cache(256)  # Clips at either end of a video have other lengths, for each frame rate.
def get_hann_window(sample_count: int) -> NDArray[np.float32]:
    """Return a Hann window that also scales 16-bit samples to [-1, 1]."""
    return (np.hanning(sample_count) / 2**15).astype(np.float32)
