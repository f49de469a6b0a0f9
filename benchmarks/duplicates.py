"""Measure duplicate detection's errors and cost: python -m benchmarks.duplicates VIDEO ...

The videos should differ from each other; those that match are named.
"""

import sys
import tempfile
import time
from collections import Counter
from itertools import combinations
from pathlib import Path

import cv2
import numpy as np

from avgaze.config.dataset import FrameSettings
from avgaze.preprocessing.media.ffmpeg_process import to_file_url
from avgaze.preprocessing.media.fingerprint import (
    SAMPLES_PER_S,
    THUMBNAIL_SIDE,
    Fingerprint,
    compute_fingerprint,
)
from avgaze.preprocessing.media.frames import load_video_frames
from avgaze.preprocessing.splits.fingerprint_matching import match_fingerprints
from benchmarks.recordings import run_ffmpeg
from benchmarks.rows import measure_cpu_time

DUPLICATE_FILTERS = {
    "re-encoded": "null",
    "half the size": "scale=trunc(iw/4)*2:-2",
    "squashed": "scale=ih:ih,setsar=1",
    "at 15 fps": "fps=15",
    "4% faster": "setpts=PTS/1.04",
    "trimmed": "trim=0.9:4.3,setpts=PTS-STARTPTS",
    "letterboxed": "pad=iw:ih*4/3:-1:-1",
    "pillarboxed": "pad=iw*4/3:ih:-1:-1",
    "brighter": "eq=brightness=0.08:contrast=1.1",
    "with a logo": "drawbox=iw*0.77:ih*0.05:iw*0.2:ih*0.15:white:fill",
}
DUPLICATE_FILTERS["all at once"] = ",".join(DUPLICATE_FILTERS.values())
DUPLICATE_FILTERS["cropped by 5%"] = "crop=iw*0.95:ih*0.95,scale=trunc(iw/2)*2:trunc(ih/2)*2"
TITLE_CARD_FILTERS = (
    "drawbox=c=navy:t=fill",
    "drawgrid=40:30:t=3",
    "drawbox=iw/4:ih/3:iw/2:ih/3:white:fill",
)
TITLE_FILTER = (
    "".join(f"{part}:enable='lt(t,3)'," for part in TITLE_CARD_FILTERS) + "fade=in:st=0.5:d=1"
)


def compute_video_fingerprint(video: Path) -> tuple[Fingerprint, float]:
    """Return the fingerprint of `video` and the CPU seconds spent computing it."""
    with tempfile.TemporaryFile() as spool:
        frames = load_video_frames(video, FrameSettings(), spool, threads=1, with_audio=False)
        jpegs = [np.frombuffer(jpeg, np.uint8) for jpeg in frames.jpegs]
    times_s, started = frames.timeline.bounds_us[:-1] / 1e6, time.process_time()
    fingerprint = compute_fingerprint(times_s, lambda n, flags: cv2.imdecode(jpegs[n], flags))
    return fingerprint, time.process_time() - started


def write_variants(video: Path, directory: Path) -> dict[str, Path]:
    """Write the first 10 s of `video`, at most 288 pixels high, and its lossy duplicates."""
    directory.mkdir()
    encoding = ("-an", "-preset", "ultrafast", "-pix_fmt", "yuv420p", "-fps_mode", "vfr")
    shrink = "setpts=PTS-STARTPTS,trim=0:10,scale=-2:'min(288,trunc(ih/2)*2)'"
    original = directory / "original.mp4"
    run_ffmpeg("-i", to_file_url(video), "-vf", shrink, *encoding, "-crf", 18, original)
    filters = DUPLICATE_FILTERS | {"titled": TITLE_FILTER}
    files = {kind: directory / f"{n}.mp4" for n, kind in enumerate(filters)}
    outputs = (("-vf", filters[kind], *encoding, "-crf", 30, files[kind]) for kind in files)
    run_ffmpeg("-i", original, *(argument for output in outputs for argument in output))
    return files | {"original": original}


def report_errors(fingerprints: dict[tuple[str, str], Fingerprint]) -> None:
    videos = list(dict.fromkeys(video for video, _ in fingerprints))
    pairs = {frozenset(pair) for pair in match_fingerprints(fingerprints)}

    def is_match(*pair: tuple[str, str]) -> bool:
        return frozenset(pair) in pairs

    for kind in DUPLICATE_FILTERS:
        missed = [v for v in videos if not is_match((v, "original"), (v, kind))]
        print(f"  {kind:<16}missed {len(missed)} of {len(videos)}  {' '.join(missed)}")
    matching_originals = [
        (a, b) for a, b in combinations(videos, 2) if is_match((a, "original"), (b, "original"))
    ]
    print(f"  originals that match: {matching_originals}")
    others = set(map(frozenset, combinations(videos, 2))) - set(map(frozenset, matching_originals))
    match_counts = Counter(frozenset(video for video, _ in pair) for pair in pairs)
    version_count, false_match_count = (
        len(fingerprints) // len(videos),
        sum(match_counts[pair] for pair in others),
    )
    print(f"  false matches: {false_match_count} of {len(others) * version_count**2:,} pairs")
    thirds = {v: dict(enumerate(np.array_split(fingerprints[v, "original"], 3))) for v in videos}
    self_matches = [video for video in videos for _ in match_fingerprints(thirds[video])]
    print(f"  matching thirds: {len(self_matches)} of {3 * len(videos)} pairs {self_matches}")


def report_scale(video_count: int, duration_s: int) -> None:
    random, shape = (
        np.random.default_rng(0),
        (duration_s * SAMPLES_PER_S, THUMBNAIL_SIDE, THUMBNAIL_SIDE),
    )
    fingerprints = {n: random.integers(256, size=shape, dtype=np.uint8) for n in range(video_count)}
    seconds = measure_cpu_time(lambda: match_fingerprints(fingerprints))
    print(f"  {video_count:,} simulated videos of {duration_s:,} s: matched in {seconds:.1f} CPU s")


def main(root: Path, videos: list[Path]) -> None:
    cv2.setNumThreads(1)
    costs_s: list[float] = []
    total_s = measure_cpu_time(
        lambda: costs_s.extend(compute_video_fingerprint(video)[1] for video in videos)
    )
    print(f"Fingerprints take {sum(costs_s) / total_s:.1%} of the CPU time from video to JPEGs")
    report_errors(
        {
            (video.stem, kind): compute_video_fingerprint(file)[0]
            for n, video in enumerate(videos)
            for kind, file in write_variants(video, root / str(n)).items()
        }
    )
    report_scale(3000, 20)
    report_scale(10, 7200)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), [Path(name) for name in sys.argv[1:]])
