"""`avgaze score`: scoring of any model's saved maps. It does not import PyTorch."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from avgaze.artifacts.accepted_findings import format_findings, make_finding_records
from avgaze.artifacts.duplicate_records import describe_leaked_videos
from avgaze.artifacts.manifest import write_manifest
from avgaze.core.errors import AvgazeError, format_list, make_unknown_name_error
from avgaze.core.progress import log_status, track_progress
from avgaze.core.versions import OPENCV_DISTRIBUTION, get_package_versions
from avgaze.core.workspace import Workspace
from avgaze.filesystem.hashing import hash_json
from avgaze.guards.output_paths import check_output_file
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.preprocessing.shards.remote_storage import open_storage
from avgaze.runtime.allocator import configure_allocator
from avgaze.runtime.process_group import RankInfo, launch_workers
from avgaze.training.scoring.aggregation import (
    VideoScores,
    average_over_videos,
    count_frames,
    format_means,
)
from avgaze.training.scoring.leakage import exclude_leaked_videos
from avgaze.training.scoring.map_checks import check_maps
from avgaze.training.scoring.map_operations import disable_blas_threads
from avgaze.training.scoring.prediction_files import (
    list_numbered_maps,
    list_video_directories,
    match_frames,
    read_map,
)
from avgaze.training.scoring.prediction_origin import read_prediction_origin
from avgaze.training.scoring.protocols import FILE_SCORERS, SaliencyMap, StandardScorer, VideoScorer

_MIN_FRAMES_PER_PROCESS = 250  # Fewer frames do not repay the cost of starting a process.
_MAX_S3_PROCESS_COUNT = 4  # Each process downloads the dataset's tables.


class _FileBatch(NamedTuple):
    """The map files of consecutive entries of `scorer.frames`, from the index `first_row`."""

    scorer: VideoScorer
    first_row: int
    paths: Sequence[Path]


def score_predictions(
    shards: Path,
    predictions: Path,
    out: Path,
    *,
    fold: int | None,
    protocol: str,
    workers: int,
    first: int | None = None,
) -> None:
    """Score the maps in `predictions` against the dataset in `shards`, and write JSON to `out`.

    `predictions` has one subdirectory of numbered maps per video. With `fold`, only that fold's
    test videos are scored. `workers` is the maximum number of processes. `first` is the number of
    the first frame's map, 0 or 1, and is inferred by default.
    """
    if protocol not in FILE_SCORERS:
        raise make_unknown_name_error("--protocol", "protocol", protocol, FILE_SCORERS)
    dataset, directories = StoredDataset(shards, open_storage), list_video_directories(predictions)
    dataset.require_accepted_alignment()
    videos = _select_videos(dataset, predictions, directories, fold)
    check_output_file(
        out,
        command="score",
        has_expected_keys=lambda document: document.get("kind") == "score",
        inputs=[shards, *(directories[video] for video in videos)],
    )
    all_scorers = [FILE_SCORERS[protocol](dataset, video) for video in videos]
    workspace = Workspace(shards.parent.parent.parent)  # `shards` is data/shards/<dataset>.
    origin = read_prediction_origin(workspace, directories, all_scorers)
    scorers = exclude_leaked_videos(all_scorers, origin.leaked_videos)
    maps = {video: list_numbered_maps(directories[video]) for video in videos}
    first_number, files = match_frames(predictions, maps, scorers, first)
    if not any(files.values()):
        raise AvgazeError(
            predictions,
            "at least 1 video with frames to score",
            f"0 frames to score in {format_list(videos)}",
            "pass maps for videos that have recorded gaze",
        )
    warnings = origin.warnings + check_maps(predictions, scorers, files)

    workers = workers if shards.exists() else min(workers, _MAX_S3_PROCESS_COUNT)
    all_scores, digests = _score_all_frames(f"score {dataset.name}", scorers, files, workers)
    means, frames = average_over_videos(all_scores), count_frames(all_scores)
    scored = [video_scores for video_scores in all_scores if len(video_scores.values)]
    warnings += _check_constant_maps(predictions, scored)
    findings = origin.findings + make_finding_records(
        dataset.name, "scoring", dataset.alignment_findings
    )
    is_simulated = dataset.manifest["simulated"] or origin.is_simulated
    write_manifest(
        out,
        "score",
        **means,
        protocol=protocol,
        dataset=dataset.name,
        fold=fold,
        simulated=is_simulated,
        inputs={"predictions": hash_json(digests), "shards": dataset.digest},
        tools=get_package_versions("avgaze", "numpy", OPENCV_DISTRIBUTION),
        numbered_from=first_number,
        frames=frames,
        maps_not_scored=sum(map(len, maps.values())) - len(digests),
        folders_not_scored=[name for name in directories if name not in videos],
        seen_in_training=origin.leaked_videos,
        accepted_findings=findings,
        warnings=warnings,
        total_videos=len(dataset.videos),
        videos={video_scores.scorer.video: video_scores.means for video_scores in scored},
    )
    title = f"{dataset.name} (simulated)" if is_simulated else dataset.name
    basis = f"{len(scored)} of {len(dataset.videos)} videos"
    basis += f", {frames['scored']:,} frames numbered from {first_number}"
    log_status(f"{title}: {format_means(means)} ({basis}, protocol {protocol})")
    for note in (*describe_leaked_videos(origin.leaked_videos), *format_findings(findings)):
        log_status(f"  {note}")
    for warning in warnings:
        log_status(f"  warning: {warning}")


def _check_constant_maps(directory: Path, all_scores: Sequence[VideoScores]) -> list[str]:
    """Raise if every map is constant, and return a warning if some are."""
    counts = {
        video_scores.scorer.video: int(video_scores.is_constant.sum())
        for video_scores in all_scores
    }
    constant_count, map_count = sum(counts.values()), sum(len(t.is_constant) for t in all_scores)
    if constant_count == map_count:
        raise AvgazeError(
            directory,
            "maps whose values vary",
            f"all {map_count:,} maps are constant",
            "save the model's float output as .npy; in 8 bits, NaN and values below 1 become 0",
        )
    if not constant_count:
        return []
    by_video = format_list((f"{count:,} of {video}" for video, count in counts.items() if count), 5)
    return [f"{constant_count:,} of {map_count:,} maps are constant ({by_video})"]


def _score_all_frames(
    label: str,
    scorers: Sequence[VideoScorer],
    files: Mapping[str, Sequence[Path]],
    worker_count: int,
) -> tuple[list[VideoScores], dict[str, str]]:
    """Return each video's scores and each file's digest.

    It uses processes, because threads would contend for the global interpreter lock.
    """
    all_scores, digests = {scorer: VideoScores(scorer) for scorer in scorers}, {}
    # The batches do not depend on `worker_count`, so neither does any rounding.
    batches = [
        _FileBatch(scorer, start, files[scorer.video][start : start + scorer.get_batch_size()])
        for scorer in scorers
        for start in range(0, len(scorer.frames), scorer.get_batch_size())
    ]
    frame_count = sum(len(batch.paths) for batch in batches)
    process_count = max(1, min(worker_count, frame_count // _MIN_FRAMES_PER_PROCESS))
    bounds = (len(batches) * rank // process_count for rank in range(process_count + 1))
    tasks = [partial(_score_batches, label, batches[a:b]) for a, b in pairwise(bounds)]
    results = chain(*launch_workers(label, tasks, memory_setting="--workers"))
    rows = ((b.scorer, *entry) for b in batches for entry in enumerate(b.paths, b.first_row))
    for (scorer, row, path), result in zip(rows, results, strict=True):
        video_scores, name = all_scores[scorer], f"{scorer.video}/{path.name}"
        video_scores.values[row], video_scores.is_constant[row], digests[name] = result
    return list(all_scores.values()), digests


def _score_batches(
    label: str, batches: Sequence[_FileBatch], _rank_info: RankInfo
) -> list[tuple[list[float], bool, str]]:
    """Return the scores of each file, whether its map is constant, and its digest."""
    cv2.setNumThreads(0)
    configure_allocator()
    results: list[tuple[list[float], bool, str]] = []
    frame_count = sum(len(batch.paths) for batch in batches)
    with disable_blas_threads(), track_progress(label, frame_count) as advance:
        for batch in batches:
            for _, group in groupby(_read_maps(batch), lambda entry: entry[1].shape):
                frames, maps, digests = zip(*group, strict=True)
                values, is_constant = batch.scorer.score_frames(frames, np.stack(maps))
                results += zip(values.tolist(), is_constant.tolist(), digests, strict=True)
            advance(len(batch.paths))
    return results


def _read_maps(batch: _FileBatch) -> Iterator[tuple[int, SaliencyMap, str]]:
    """Yield the frame, the map and the digest of each file."""
    # STAViS's evaluation code reads a file's pixels, so the `stavis` protocol does too.
    use_model_output = isinstance(batch.scorer, StandardScorer)
    for row, path in enumerate(batch.paths, batch.first_row):
        content, prediction = read_map(path, use_model_output=use_model_output)
        yield batch.scorer.frames[row], prediction, hashlib.sha256(content).hexdigest()


def _select_videos(
    dataset: StoredDataset,
    predictions_directory: Path,
    directories: dict[str, Path],
    fold: int | None,
) -> list[str]:
    if fold is None:
        if unknown_names := directories.keys() - dataset.videos.keys():
            name = min(unknown_names)
            raise make_unknown_name_error(
                predictions_directory / name, "video", name, dataset.videos
            )
        if not directories:
            expected = (
                f"a subdirectory of maps for each video, such as {next(iter(dataset.videos))}/"
            )
            raise AvgazeError(
                predictions_directory,
                expected,
                "0 subdirectories",
                "pass the parent of the videos' directories as --predictions",
            )
        return list(directories)
    if not (videos := dataset.list_split_videos(fold, "test")):
        folds = sorted(set(dataset.read_table("splits.parquet")["fold"].to_pylist()))
        expected = f"a fold of {dataset.name} with test videos, among {format_list(folds)}"
        raise AvgazeError("--fold", expected, str(fold), "choose one of those folds")
    if missing := [video for video in videos if video not in directories]:
        expected = f"a subdirectory for each test video of fold {fold}"
        actual = f"no subdirectory for {format_list(missing)}"
        raise AvgazeError(
            predictions_directory, expected, actual, "predict those videos, or omit --fold"
        )
    return videos
