"""Measure the audit's accuracy: `python -m benchmarks.alignment WORKSPACE [--tuning]`.

WORKSPACE holds the shards of the `small` preset, and AVGAZE_SOURCES its sources. Errors are
injected into the gaze rows before alignment, so gaze that leaves the video is dropped.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import polars as pl

from avgaze.core.workspace import Workspace
from avgaze.preprocessing.gaze.alignment import align_gaze
from avgaze.preprocessing.gaze.releases.video_database import read_gaze_file
from avgaze.preprocessing.media.timeline import MICROSECONDS
from avgaze.preprocessing.quality.alignment.audit import Misalignment, detect_misalignments
from avgaze.preprocessing.quality.alignment.dataset import compute_clock_delays_s
from avgaze.preprocessing.quality.alignment.scores import (
    AlignmentScores,
    GazeTrack,
    compute_alignment_scores,
    get_skip_reason,
)
from avgaze.preprocessing.quality.alignment.visual_features import extract_alignment_features
from avgaze.preprocessing.shards.playback import read_timeline
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.preprocessing.sources.source import Source

# Similar videos are in the same half, and the preset's test videos are held out.
TUNING = {
    *("011", "012", "021", "022", "Yan", "Simo", "Male", "Female", "Lee", "Couple"),
    *("RaceHorsesC", "RaceHorsesD", "BQTerrace", "PeopleOnStreet", "ChinaSpeed", "SlideEditing"),
}
GROUP_COUNT, GROUP_SIZE = 400, 5

X, Y, TIME = pl.col("x"), pl.col("y"), pl.col("time_ms")
# Values: the expected finding code, the change to the rows, and the seconds cut from each end.
CASES: dict[str, tuple[str | None, list[pl.Expr], tuple[int, int]]] = {
    "clean": (None, [], (0, 0)),
    "1 s late": ("time_shift", [TIME + 1000], (0, 0)),
    "1 s early": ("time_shift", [TIME - 1000], (0, 0)),
    "upside down": ("flip_y", [-Y + 1], (0, 0)),
    "15% right": ("offset", [X + 0.15], (0, 0)),
    "15% left": ("offset", [X - 0.15], (0, 0)),
    "15% down": ("offset", [Y + 0.15], (0, 0)),
    "15% up": ("offset", [Y - 0.15], (0, 0)),
    "15% left and up": ("offset", [X - 0.15, Y - 0.15], (0, 0)),
    "mirrored": ("flip_x", [-X + 1], (0, 0)),
    "720p read as 1080p": ("scale", [X / 1.5, Y / 1.5], (0, 0)),
    "spread by 1.4": ("scale", [(X - 0.5) * 1.4 + 0.5, (Y - 0.5) * 1.4 + 0.5], (0, 0)),
    "1 s late, both ends cut": ("time_shift", [TIME + 1000], (1, 1)),
    "1 s early, both ends cut": ("time_shift", [TIME - 1000], (1, 1)),
    "clean, first second cut": (None, [], (1, 0)),
    "clean, last second cut": (None, [], (0, 1)),
}


def iter_misaligned_scores(
    source: Source, videos: list[str]
) -> Iterator[tuple[str, str, AlignmentScores]]:
    dataset = StoredDataset(source.workspace.get_shard_directory(source.dataset))
    rows = read_gaze_file(source.search_directories[0] / source.declaration.gaze.pattern).rows
    for name in videos:
        video, features = dataset.videos[name], extract_alignment_features(dataset, name)
        timeline = read_timeline(dataset, name)
        video_rows = rows.filter(video=name).with_columns(X / video.width, Y / video.height)
        for case, (_, changes, (head_s, tail_s)) in CASES.items():
            clock = source.declaration.gaze.clock
            points = align_gaze(
                video_rows.with_columns(changes), clock, timeline, width=1, height=1
            )[0]
            frame_range = head_s * video.fps, video.n_frames - tail_s * video.fps
            points = points.filter(pl.col("frame").is_between(*frame_range))
            frames, positions = points["frame"].to_numpy(), points.select(X, Y).to_numpy()
            gaze = GazeTrack(
                frames=frames, points=positions, bounds_s=timeline.bounds_us / MICROSECONDS
            )
            if not get_skip_reason(features, gaze):
                yield case, name, compute_alignment_scores(features, gaze)


def main() -> None:
    cv2.setNumThreads(1)
    workspace, is_tuning = Workspace(Path(sys.argv[1])), "--tuning" in sys.argv
    evidence: dict[str, dict[str, AlignmentScores]] = {case: {} for case in CASES}
    delays_s: dict[str, float] = {}
    for name in ("mufvet", "hevc"):
        source, dataset = (
            Source.from_workspace(workspace, name, None),
            StoredDataset(workspace.get_shard_directory(name)),
        )
        selected_videos = [video for video in dataset.videos if (video in TUNING) == is_tuning]
        delays_s |= {
            v: compute_clock_delays_s(dataset, source.declaration.gaze.clock)[v]
            for v in selected_videos
        }
        for case, video, scores in iter_misaligned_scores(source, selected_videos):
            evidence[case][video] = scores

    def find_confident_misalignments(case: str, group: list[str]) -> list[Misalignment]:
        videos = {video: evidence[case][video] for video in group if video in evidence[case]}
        return [
            misalignment
            for misalignment in detect_misalignments(videos, delays_s).misalignments
            if misalignment.is_confident
        ]

    random, videos = np.random.default_rng(0), list(delays_s)
    groups = [random.choice(videos, GROUP_SIZE, replace=False).tolist() for _ in range(GROUP_COUNT)]
    print(f"{len(videos)} {'tuning' if is_tuning else 'held-out'} videos, {GROUP_COUNT} groups")
    print(f"{'':26}{'groups of five':>18}{'single videos':>18}\n{'':26}{'  flagged    named' * 2}")
    for case, (code, _, _) in CASES.items():
        print(f"{case:26}", end="")
        for video_groups in (groups, [[video] for video in videos]):
            detections = [find_confident_misalignments(case, group) for group in video_groups]
            correct_code_rate = np.mean(
                [
                    any(code in misalignment.codes for misalignment in misalignments)
                    for misalignments in detections
                ]
            )
            print(f"{np.mean(list(map(bool, detections))):9.1%}", end="")
            print(f"{correct_code_rate:9.1%}" if code else " " * 9, end="")
        print()


if __name__ == "__main__":
    main()
