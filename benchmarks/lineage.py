"""Time `avgaze lineage`, and `avgaze verify` against sha256sum.

The workspace is simulated. It has the stages, videos and frame counts of `paper-av` on the six
datasets, and random bytes in its shards and checkpoints.
"""

import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from avgaze.artifacts.manifest import MANIFEST_NAME, write_manifest
from avgaze.artifacts.stage_context import enter_stage
from avgaze.artifacts.task_cache import TaskResult
from avgaze.config.declaration_loader import load_declaration
from avgaze.config.params import Params, load_params
from avgaze.config.yaml_files import read_yaml
from avgaze.core.run_id import RunId
from avgaze.core.workspace import Workspace
from avgaze.filesystem.atomic import remove_path, write_text
from avgaze.filesystem.csv_files import format_csv
from avgaze.filesystem.hashing import hash_directory, hash_file
from avgaze.pipeline.stage_builder import get_entry_path
from avgaze.preprocessing.media.fingerprint import (
    FINGERPRINTS_FILE,
    SAMPLES_PER_S,
    THUMBNAIL_SIDE,
    build_fingerprint_table,
)
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.preprocessing.shards.writer import publish_shards, sanitize_name, write_table
from avgaze.workspace_ops.initialization import init_workspace
from benchmarks.rows import AVGAZE, Row, compare_wall_times, print_rows, run_command

FRAME_COUNTS = {"avad": 9589, "coutrot1": 25192, "coutrot2": 16983, "diem": 236459}
FRAME_COUNTS |= {"etmd": 61668, "summe": 109788}
FPS, OBSERVERS, CHECKPOINT_FRACTION = 25, 20, 0.15
random = np.random.default_rng(0)


def write_video(directory: Path, video: str, n_frames: int, byte_count: int) -> TaskResult:
    directory.mkdir(parents=True)
    shard = f"{sanitize_name(video)}-0000.tar"
    (directory / shard).write_bytes(random.bytes(byte_count))
    frames = np.arange(n_frames)
    byte_ranges = {"offset": frames * 30_000, "size": random.integers(20_000, 30_000, n_frames)}
    byte_ranges |= {"sound_offset": frames * 30_000, "sound_samples": np.full(n_frames, 882)}
    gaze_frames = frames[random.random(n_frames) < 0.98].repeat(OBSERVERS)
    x, y = random.integers(0, 640, (2, len(gaze_frames))) / 640
    observers = pa.array(np.arange(OBSERVERS).astype(str)).take(np.arange(len(x)) % OBSERVERS)
    tables = {
        "index": {
            "frame": frames,
            "time_s": frames / FPS,
            "shard": [shard] * n_frames,
            **byte_ranges,
        },
        "fixations": {"frame": gaze_frames, "observer": observers, "x": x, "y": y},
    }
    for name, columns in tables.items():
        table = pa.table({"video": pa.repeat(video, len(columns["frame"])), **columns})
        write_table(table, directory / f"{name}.parquet")
    thumbnails = random.integers(
        0, 256, (n_frames * SAMPLES_PER_S // FPS, THUMBNAIL_SIDE, THUMBNAIL_SIDE), np.uint8
    )
    write_table(build_fingerprint_table(video, thumbnails), directory / FINGERPRINTS_FILE)
    row = {"video": video, "n_frames": n_frames, "fps": FPS, "has_audio": True, "shards": [shard]}
    sizes = ("width", "height", "stored_width", "stored_height", "duration_s", "first_frame_s")
    return TaskResult(
        directory, hash_directory(directory), row | dict.fromkeys(sizes, 1), is_reused=False
    )


def write_dataset(
    workspace: Workspace, params: Params, name: str, byte_count: float, scale: int
) -> None:
    def repeat_videos(videos: list[str]) -> list[str]:
        return [f"{video}-{n}" for video in videos for n in range(scale)]

    declaration = load_declaration(workspace, name)
    videos = repeat_videos(declaration.folds.videos)
    n_frames = FRAME_COUNTS[name] * scale // len(videos)
    results = [
        write_video(
            workspace.state_directory / name / video, video, n_frames, int(byte_count / len(videos))
        )
        for video in videos
    ]
    splits = [
        {"video": video, "fold": fold, "role": role}
        for fold in (1, 2, 3)
        for role, members in declaration.folds.get_split(fold).items()
        for video in repeat_videos(members)
    ]
    inputs = {download.file: random.bytes(32).hex() for download in declaration.downloads}
    write_manifest(
        workspace.get_receipt_path(name),
        "receipt",
        dataset=name,
        request={},
        videos={},
        files=inputs,
    )
    publish_shards(
        workspace.get_shard_directory(name),
        results,
        extra_files={
            "videos.parquet": pa.Table.from_pylist(
                [w.result | {"frames_sha256": random.bytes(32).hex()} for w in results]
            ),
            "splits.parquet": pa.Table.from_pylist(splits),
        },
        kind="shards",
        dataset=name,
        simulated=True,
        sigma=declaration.sigma,
        declaration=declaration.model_dump(),
        settings=params.datasets[name].model_dump(),
        inputs=inputs,
        video_files=dict.fromkeys(videos, declaration.downloads[1].file),
        tools={},
        gaze_readings={},
        folds={"origin": "published", "oddities": [], "copies": []},
        totals={"videos": len(videos), "frames": n_frames * len(videos)}
        | dict.fromkeys(("frames_without_gaze", "gaze_files_passed_over"), 0)
        | {"gaze_rows": {}, "sound_samples": {}},
        videos_not_ingested=[],
        videos_not_shown=[],
        empty_roles=[],
        videos={video: {"frames": {"decoded": n_frames}} for video in videos},
    )
    remove_path(workspace.state_directory / name)


def write_run(
    workspace: Workspace, params: Params, name: str, fold: int, byte_count: float
) -> None:
    experiment, run = params.experiments[name], workspace.get_run_directory(RunId(name, fold))
    stored = {
        dataset: StoredDataset(workspace.get_shard_directory(dataset))
        for dataset in experiment.scored_datasets
    }
    inputs = {"shards": {dataset: s.digest for dataset, s in stored.items()}, "flow": {}}
    trained_on = {
        dataset: stored[dataset].list_split_videos(fold, "train")
        for dataset in experiment.training_datasets
    }
    (run / "model.safetensors").write_bytes(random.bytes(int(byte_count)))
    write_manifest(
        run / MANIFEST_NAME,
        "run",
        experiment=name,
        fold=fold,
        simulated=True,
        frames=None,
        flow=None,
        withheld_copies=[],
        tools={},
        code={},
        model=experiment.model.model_dump(),
        training=experiment.training.model_dump(),
        inputs=inputs if trained_on else {"shards": {}, "flow": {}},
        videos={"train": trained_on, "val": {}},
        outputs={"model.safetensors": hash_file(run / "model.safetensors")},
    )
    rows = [(d, video) for d in stored for video in stored[d].list_split_videos(fold, "test")]
    table = pa.table({"dataset": [d for d, _ in rows], "video": [v for _, v in rows]})
    write_text(run / "videos.csv", format_csv(table.column_names, table.to_pylist()))
    lengths = [stored[d].videos[v].n_frames for d, v in rows]
    scored, frames = (
        np.arange(len(rows)).repeat(lengths),
        np.concatenate([*map(np.arange, lengths)]),
    )
    write_table(table.take(scored).append_column("frame", pa.array(frames)), run / "scores.parquet")
    write_manifest(
        run / "evaluation.json",
        "evaluation",
        protocol=experiment.protocol,
        run=run.relative_to(workspace.root).as_posix(),
        simulated=True,
        tools={},
        compute={},
        whole_and_as_published=[],
        seen_in_training=[],
        videos=len(rows),
        frames={"scored": len(frames)},
        inputs={"run": hash_file(run / MANIFEST_NAME), **inputs},
        datasets={dataset: {"cc": 0.5} for dataset in stored},
        outputs={file: hash_file(run / file) for file in ("videos.csv", "scores.parquet")},
    )


def make_workspace(root: Path, byte_count: float, scale: int = 1) -> Workspace:
    """Write `byte_count` bytes of shards and checkpoints, with `scale` times the videos."""
    init_workspace(root, "paper-av")
    workspace, params = Workspace(root), load_params(Workspace(root))
    stages = read_yaml(root / "dvc.yaml")["stages"]
    for stage in stages.values():
        for out in map(get_entry_path, (*stage["outs"], *stage.get("metrics", ()))):
            is_directory = not Path(out).suffix
            write_text(root / out / "model.safetensors" if is_directory else root / out, "{}")
    for name in stages:
        if workspace.get_provenance_path(name).exists():
            with enter_stage(workspace, name):  # Writes the stage's provenance.
                pass
    for directory in (root / "data" / "weights").iterdir():
        write_manifest(
            directory / MANIFEST_NAME,
            "weights",
            origin={"name": directory.name, "is_the_papers": True},
            outputs=hash_directory(directory),
        )
    runs = [(name, fold) for name, e in params.experiments.items() for fold in e.folds]
    frame_bytes = byte_count * (1 - CHECKPOINT_FRACTION) / sum(FRAME_COUNTS.values())
    for name, n_frames in FRAME_COUNTS.items():
        write_dataset(workspace, params, name, n_frames * frame_bytes, scale)
    for name, fold in runs:
        write_run(workspace, params, name, fold, byte_count * CHECKPOINT_FRACTION / len(runs))
    for name, table in params.tables.items():
        scores = [f"runs/{e}/fold-{k}/evaluation.json" for e, k in runs if e in table.experiments]
        write_manifest(
            workspace.get_table_path(name, ".json"),
            "table",
            table=name,
            simulated=True,
            settings=table.model_dump(),
            inputs={path: hash_file(root / path) for path in scores},
            outputs={f"{name}.md": hash_file(workspace.get_table_path(name, ".md"))},
        )
    run_command(root, sys.executable, "-m", "dvc", "commit", "-q", "-f")
    return workspace


def list_lineage_commands(workspace: Workspace) -> dict[str, tuple[object, ...]]:
    table = workspace.get_table_path(next(iter(load_params(workspace).tables)), ".md")
    dataset = StoredDataset(workspace.get_shard_directory("diem"))
    video = f"diem/{dataset.list_split_videos(1, 'test')[0]}"
    arguments = {
        "a table": [table],
        "a shard": [next(workspace.get_shard_directory("diem").glob("*.tar"))],
        "an archive, forward": ["data/raw/stavis/fold_lists.tar.gz"],
        "one frame through a table": [table, "--video", video, "--frame", 100],
    }
    return {f"`avgaze lineage` of {q}": (*AVGAZE, "lineage", *w) for q, w in arguments.items()}


def measure_rows(directory: Path) -> Iterator[Row]:
    """Time each command with the files in the page cache."""
    for byte_count in (2e8, 2e9):
        root = directory / "study"
        workspace = make_workspace(root, byte_count)
        files = [f for part in ("data", "runs") for f in (root / part).rglob("*") if f.is_file()]
        size = f"simulated, {len(files)} files, {sum(f.stat().st_size for f in files) / 1e9:.2f} GB"
        hasher = ["sha256sum"] if shutil.which("sha256sum") else ["shasum", "-a", "256"]
        commands = {"`avgaze verify`": (*AVGAZE, "verify"), "sha256sum": (*hasher, *files)}
        commands |= list_lineage_commands(workspace)
        jobs = (partial(run_command, root, *command) for command in commands.values())
        seconds = dict(zip(commands, compare_wall_times(*jobs), strict=True))
        hashing = {"baseline": "`sha256sum`", "baseline_value": seconds.pop("sha256sum")}
        for job, time_s in seconds.items():
            yield Row(
                job=job, input=size, value=time_s, unit="s", **hashing if "verify" in job else {}
            )
        remove_path(root)


if __name__ == "__main__":
    print_rows(measure_rows)
