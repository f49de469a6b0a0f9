"""Running the alignment audit on a stored dataset, as a record for its manifest."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from avgaze.artifacts.array_cache import ArrayCache, Fields
from avgaze.artifacts.code_dependencies import compute_code_digest
from avgaze.artifacts.schemas import AlignmentFindingRecord, AlignmentRecord
from avgaze.core.progress import track_progress
from avgaze.core.versions import OPENCV_DISTRIBUTION, get_package_versions
from avgaze.preprocessing.quality.alignment.audit import detect_misalignments
from avgaze.preprocessing.quality.alignment.findings import Finding, describe_misalignment
from avgaze.preprocessing.quality.alignment.scores import (
    MIN_DURATION_S,
    AlignmentScores,
    GazeTrack,
    compute_alignment_scores,
    get_skip_reason,
)
from avgaze.preprocessing.quality.alignment.visual_features import (
    AlignmentFeatures,
    extract_alignment_features,
)
from avgaze.preprocessing.quality.statistics import compute_mean_agreement
from avgaze.preprocessing.shards.reader import StoredDataset

_CHANCE_NSS = 0.2


def audit_alignment(
    dataset: StoredDataset,
    declaration: dict[str, Any],
    accepted_outside_description: str | None = None,
    *,
    workers: int,
    cache_directory: Path | None = None,
) -> AlignmentRecord:
    """Run the alignment audit, and return the `alignment` entry of the manifest.

    `declaration` has the clock of the gaze. `accepted_outside_description` describes gaze outside
    the videos that the declaration accepts, which is recorded as a finding so that reports show it.
    Each video's features and scores are cached in `cache_directory`, if that is given.
    """
    cache = ArrayCache(cache_directory)

    def score_video(video: str) -> AlignmentScores | str:
        result = _score_video(dataset, video, cache)
        advance(1)
        return result

    videos = list(dataset.videos)
    label = f"audit {dataset.name}"
    with track_progress(label, len(videos)) as advance, ThreadPoolExecutor(workers) as pool:
        results = dict(zip(videos, pool.map(score_video, videos), strict=True))
    cache.remove_unused_entries()  # Scores must not outlive the gaze that they describe.
    scores = {
        video: result for video, result in results.items() if isinstance(result, AlignmentScores)
    }
    audit_result = detect_misalignments(
        scores, compute_clock_delays_s(dataset, declaration["gaze"]["clock"])
    )

    def describe_misalignments(*, is_confident: bool) -> list[AlignmentFindingRecord]:
        misalignments = (
            misalignment
            for misalignment in audit_result.misalignments
            if misalignment.is_confident == is_confident
        )
        return [
            finding.to_record()
            for misalignment in misalignments
            for finding in describe_misalignment(misalignment, declaration)
        ]

    findings = describe_misalignments(is_confident=True)
    if accepted_outside_description:
        finding = Finding(
            code="outside",
            videos=tuple(videos),
            message=f"gaze is often outside the videos: {accepted_outside_description}",
            fix="remove `outside` from `accept_findings` to see the options that may correct it",
            settings={},
            accepted=True,
        )
        findings.append(finding.to_record())
    return {
        "findings": findings,
        "suspicions": describe_misalignments(is_confident=False),
        "not_audited": {
            video: result for video, result in results.items() if isinstance(result, str)
        },
        "is_time_confirmed": audit_result.is_time_confirmed,
        "is_position_confirmed": audit_result.is_position_confirmed,
    }


def _score_video(dataset: StoredDataset, video: str, cache: ArrayCache) -> AlignmentScores | str:
    """Return the alignment scores of `video`, or the reason why it cannot be audited."""
    stored_video = dataset.videos[video]
    # Checked first, to avoid decoding frames.
    if stored_video.duration_s < MIN_DURATION_S:
        return f"shorter than {MIN_DURATION_S} s"
    gaze = GazeTrack.from_dataset(dataset, video)
    features_key = {
        "video": vars(stored_video),
        "times": _hash_array(gaze.bounds_s),
        "code": compute_code_digest(__name__),
        "tools": get_package_versions("numpy", "scipy", OPENCV_DISTRIBUTION),
    }
    gaze_key = _hash_array(gaze.frames), _hash_array(gaze.points), dataset.get_sigma(video)

    def compute_fields() -> Fields:
        features = AlignmentFeatures(
            **cache.get_or_compute(
                features_key, lambda: vars(extract_alignment_features(dataset, video))
            )
        )
        if reason := get_skip_reason(features, gaze):
            return {"skip_reason": reason}
        agreement = compute_mean_agreement(dataset, video)
        if agreement is not None and agreement < _CHANCE_NSS:
            return {"skip_reason": "agreement between observers is at chance level"}
        return vars(compute_alignment_scores(features, gaze))

    cache.retain_entry(features_key)
    fields = cache.get_or_compute([features_key, gaze_key], compute_fields)
    return fields.get("skip_reason") or AlignmentScores(**fields)


def _hash_array(array: NDArray[Any]) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()


def compute_clock_delays_s(dataset: StoredDataset, clock: str) -> dict[str, float]:
    """Return the delay of each video's gaze if it was recorded on the clock other than `clock`."""
    sign = -1 if clock == "container" else 1
    return {name: sign * video.first_frame_s for name, video in dataset.videos.items()}
