"""Time the data loader against reading loose files as STAViS does.

Both sides are a `DataLoader` in one thread. The second epoch follows a complete first epoch, which
fills the frame cache. Uncached rows decode as for a dataset far larger than any cache. Only avgaze
also reads the sound, which STAViS keeps in memory.
"""

from collections.abc import Iterable, Iterator
from itertools import islice, repeat
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from scipy.io import loadmat, savemat
from torch.utils.data import DataLoader, Dataset

from avgaze.core.workspace import Workspace
from avgaze.preprocessing.shards.density import compute_pixel_indices, render_density_map
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.training.batches import load_batches
from avgaze.training.data.clip_dataset import ClipDataset
from avgaze.training.data.device_loader import load_device_batches
from avgaze.training.data.frame_cache import get_limit_bytes
from avgaze.training.data.inputs import Clip, Inputs
from avgaze.training.data.sampling import split_into_batches
from benchmarks.recordings import DATASET, list_real_videos, make_workspace, simulate_video
from benchmarks.rows import (
    AVGAZE,
    Row,
    compare_wall_times,
    measure_wall_time,
    print_rows,
    run_command,
)

INPUTS = Inputs(size=(112, 112), n_frames=16, sound=True)
MAP_SIZE = (640, 480)
CLIP_COUNT, BATCH_SIZE = 160, 8


def get_clip_frames(dataset: StoredDataset, clip: Clip) -> np.ndarray:
    return np.arange(clip.frame - 8, clip.frame + 8).clip(
        0, dataset.videos[clip.video].n_frames - 1
    )


class LooseFiles(Dataset):
    """The shards' JPEGs as loose files, with a map and a `.mat` file for each target frame."""

    def __init__(self, dataset: StoredDataset, clips: list[Clip], directory: Path) -> None:
        self.dataset, self.clips, self.directory, self.jpegs = dataset, clips, directory, []
        for clip in clips:
            index = dataset.index[clip.video]
            for frame in get_clip_frames(dataset, clip):
                byte_range = (index[column][frame] for column in ("shard", "offset", "size"))
                self.jpegs.append(dataset.read_range(*byte_range))
                (directory / f"{clip.video}-{frame}.jpg").write_bytes(self.jpegs[-1])
            points, name = dataset.read_points(clip.video, clip.frame), f"{clip.video}-{clip.frame}"
            density = render_density_map(
                points, MAP_SIZE, sigma=dataset.get_sigma(clip.video), aspect=4 / 3
            )
            levels = (255 * density / density.max()).astype(np.uint8)
            Image.fromarray(levels).save(directory / f"{name}-map.jpg")
            fixated = np.zeros(MAP_SIZE[::-1], np.uint8)
            fixated.flat[compute_pixel_indices(points, MAP_SIZE)] = 1
            savemat(directory / f"{name}.mat", {"eyeMap": fixated}, do_compression=True)

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, clip_index: int) -> list[torch.Tensor]:
        def resize_image(image: Image.Image) -> torch.Tensor:
            resized = image.resize(INPUTS.size, Image.Resampling.BILINEAR)
            return torch.from_numpy(np.array(resized))

        clip = self.clips[clip_index]
        start = self.directory / clip.video
        frames = [
            resize_image(Image.open(f"{start}-{frame}.jpg").convert("RGB").resize((320, 240)))
            for frame in get_clip_frames(self.dataset, clip)
        ]
        density = Image.open(f"{start}-{clip.frame}-map.jpg").convert("L")
        fixated = Image.fromarray(255 * loadmat(f"{start}-{clip.frame}.mat")["eyeMap"])
        return [torch.stack(frames), resize_image(density), resize_image(fixated) > 0]


def ingest_as_training_videos(root: Path, videos: list[Path]) -> Workspace:
    workspace = make_workspace(root, videos)
    workspace.params_path.write_text(f"datasets: {{{DATASET}: {{split: {{test: [], val: []}}}}}}\n")
    run_command(root, *AVGAZE, "ingest", DATASET)
    return workspace


def read_batches(batches: Iterable[object]) -> None:
    for _ in batches:
        pass


def measure_loaders(root: Path, videos: list[Path], name: str) -> Iterator[Row]:
    workspace, indices = ingest_as_training_videos(root, videos), []
    public = load_batches(DATASET, INPUTS, workspace=root, batch_size=BATCH_SIZE, sampler=indices)
    all_clips, generator = public.dataset.clips, np.random.default_rng(0)
    indices += generator.permutation(len(all_clips)).tolist()
    first_epoch_s = measure_wall_time(lambda: read_batches(public))
    indices[:] = generator.permutation(len(all_clips))[:CLIP_COUNT].tolist()
    sampled_clips = [all_clips[clip_index] for clip_index in indices]
    uncached = ClipDataset(workspace, [DATASET], INPUTS, use_frame_cache=False)
    loose = LooseFiles(uncached.datasets[DATASET], sampled_clips, root)

    def read_uncached(clips: list[Clip], **memory_cache: int) -> None:
        uncached.reset_frame_cache(**memory_cache)
        read_batches(uncached.create_loader(split_into_batches(clips, BATCH_SIZE)))

    def decode_entropy() -> None:
        """Decode in grayscale at 1/8 scale, where entropy decoding is nearly all of the work."""
        for jpeg in loose.jpegs:
            cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_REDUCED_GRAYSCALE_8)

    # The meta device skips the arithmetic, which leaves the work of a GPU's host, without workers.
    device_batches = load_device_batches(
        ClipDataset(workspace, [DATASET], INPUTS),
        repeat(sampled_clips),
        torch.device("meta"),
        get_resident_bytes=get_limit_bytes,
    )
    read_batches(islice(device_batches, 16))
    ordered_clips = [all_clips[n] for n in range(len(sampled_clips))]
    jobs = {
        "`load_batches`, shuffled, second epoch": lambda: read_batches(public),
        "A GPU's loader with resident frames, the host's work alone": lambda: next(device_batches),
        "Loader, shuffled, uncached": lambda: read_uncached(sampled_clips, byte_count=0),
        "Loader, in order, uncached": lambda: read_uncached(ordered_clips),
        "A clip's JPEGs, entropy decoding alone": decode_entropy,
    }
    seconds = compare_wall_times(
        lambda: read_batches(DataLoader(loose, BATCH_SIZE)), *jobs.values()
    )
    baseline_ms, *actual_ms = (1000 * time_s / len(sampled_clips) for time_s in seconds)
    kilobytes = np.mean(list(map(len, loose.jpegs))) / 1000
    times_ms = {"`load_batches`, shuffled, first epoch": 1000 * first_epoch_s / len(all_clips)}
    for job, time_ms in (times_ms | dict(zip(jobs, actual_ms, strict=True))).items():
        yield Row(
            job=job,
            input=f"{name}, {len(all_clips):,} frames of {kilobytes:.0f} kB",
            value=time_ms,
            unit="ms per clip",
            baseline="STAViS's loader",
            baseline_value=baseline_ms,
        )


def measure_rows(directory: Path) -> Iterator[Row]:
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    for video_count, seconds in ((1, 20), (4, 100)):
        simulated_videos = [
            simulate_video(directory / f"{seconds}-{n}.mp4", 360, seconds)
            for n in range(video_count)
        ]
        yield from measure_loaders(directory / f"{seconds}s", simulated_videos, "simulated")
    if videos := list_real_videos():
        yield from measure_loaders(directory / "real", videos, f"{len(videos)} real videos")


if __name__ == "__main__":
    print_rows(measure_rows)
