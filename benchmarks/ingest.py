"""Measure the time and disk use of `avgaze ingest` against loose files and decoding alone."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from avgaze.filesystem.atomic import remove_path
from avgaze.preprocessing.media.ffmpeg_process import to_file_url
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.runtime.resources import get_cpu_count
from avgaze.workspace_ops.initialization import init_workspace
from benchmarks.recordings import (
    DATASET,
    list_real_videos,
    make_workspace,
    run_ffmpeg,
    simulate_video,
)
from benchmarks.rows import AVGAZE, Row, measure_disk_mb, measure_wall_time, print_rows, run_command

CHECKOUT = Path(__file__).parents[1]


def decode_videos(videos: list[Path]) -> None:
    def decode_video(video: Path) -> None:
        run_ffmpeg("-threads", 1, "-i", to_file_url(video), "-f", "null", "-")

    with ThreadPoolExecutor(get_cpu_count()) as pool:
        list(pool.map(decode_video, sorted(videos, key=lambda video: -video.stat().st_size)))


def measure_ingest(root: Path, videos: list[Path], kind: str) -> Iterator[Row]:
    init_workspace(root, "demo")
    workspace, loose = make_workspace(root, videos), root / "loose"
    baseline = (
        sys.executable,
        "-m",
        "benchmarks.loose_files",
        workspace.get_raw_directory(DATASET),
        loose,
    )
    decoding_s = measure_wall_time(lambda: decode_videos(videos))
    ingest_s = measure_wall_time(lambda: run_command(root, *AVGAZE, "ingest", DATASET))
    loose_s = measure_wall_time(lambda: run_command(CHECKOUT, *baseline))
    run_command(root, *AVGAZE, "sync")
    run_command(root, sys.executable, "-m", "dvc", "repro", f"ingest-{DATASET}")
    stored_mb = measure_disk_mb(
        workspace.get_shard_directory(DATASET), workspace.state_directory, root / ".dvc"
    )

    n_frames = StoredDataset(workspace.get_shard_directory(DATASET)).manifest["totals"]["frames"]
    description = f"{kind}, {n_frames:,} frames"
    time_fields = {"job": "`ingest`", "input": description, "value": ingest_s, "unit": "s"}
    yield Row(**time_fields, baseline="loose files", baseline_value=loose_s)
    yield Row(**time_fields, baseline="decoding alone", baseline_value=decoding_s)
    size_fields = {"job": "Disk", "input": description, "value": stored_mb, "unit": "MB"}
    yield Row(**size_fields, baseline="loose files", baseline_value=measure_disk_mb(loose))
    remove_path(root)


def measure_rows(directory: Path) -> Iterator[Row]:
    for height in (720, 1080):
        for seconds in (10, 160):
            names = (directory / f"{height}-{seconds}-{n}.mp4" for n in range(get_cpu_count()))
            videos = [simulate_video(name, height, seconds) for name in names]
            yield from measure_ingest(directory / "workspace", videos, f"simulated {height}p")
    if videos := list_real_videos():
        yield from measure_ingest(directory / "workspace", videos, f"{len(videos)} real videos")


if __name__ == "__main__":
    print_rows(measure_rows)
