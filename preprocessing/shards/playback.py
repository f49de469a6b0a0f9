"""The timeline and the sequential audio of a stored video."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from avgaze.preprocessing.media.timeline import Timeline
from avgaze.preprocessing.shards.reader import StoredDataset

_FRAMES_PER_CHUNK = 250


def read_timeline(dataset: StoredDataset, video: str) -> Timeline:
    """Return the frame timestamps of `video`."""
    stored_video = dataset.videos[video]
    bounds_s = np.append(dataset.index[video]["time_s"], stored_video.duration_s)
    return Timeline.from_seconds(stored_video.first_frame_s, bounds_s)


def iter_audio_chunks(dataset: StoredDataset, video: str) -> Iterator[NDArray[np.int16]]:
    """Yield all audio of `video` in order, in chunks of `_FRAMES_PER_CHUNK` frames."""
    frames = range(dataset.videos[video].n_frames)
    for first_frame in frames[::_FRAMES_PER_CHUNK]:
        yield dataset.read_audio(video, frames[first_frame : first_frame + _FRAMES_PER_CHUNK])
