"""Detection of gaze misalignments from the alignment scores of a dataset's videos.

The thresholds were set on the tuning half of benchmarks/alignment.py.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from avgaze.preprocessing.quality.alignment.scores import AlignmentScores, ScoreArray
from avgaze.preprocessing.quality.alignment.transforms import (
    DELAY_STEPS,
    DELAYS_S,
    IS_NEAR_IDENTITY,
    IS_ON_TIME,
    IS_SHIFTED,
    SHRINK_PENALTIES,
    TRANSFORMS,
    FindingCode,
    SpatialTransform,
)
from avgaze.preprocessing.quality.alignment.visual_features import STEP_S

# In standard deviations of chance: the minimum score of a shift, and its margin over no shift.
_MIN_PEAK, _MIN_MARGIN = 3.2, 1.8
_MIN_PREDICTED_PEAK = 2.0  # For a shift that was predicted rather than searched for.
_MIN_MARGIN_WITH_GAP = 0.3  # If a gap in the gaze at one end indicates the same shift.
_MIN_SINGLE_VIDEO_MARGIN = 1.0
_MIN_MARGIN_PER_VIDEO = 0.2  # Keeps a small bias from accumulating over many videos.
_GAP_TOLERANCE_S = 0.35
# A transform must gain _MIN_GAIN + _SINGLE_VIDEO_EXTRA_GAIN / video count in log-likelihood per
# point.
_MIN_GAIN, _SINGLE_VIDEO_EXTRA_GAIN = 0.05, 0.25
_IS_OFFSET = np.array(["offset" in transform.codes for transform in TRANSFORMS])
_IS_SCALE = np.array(["scale" in transform.codes for transform in TRANSFORMS])
# An offset overfits most easily, so a flip or a scale is preferred if it fits nearly as well.
_TRANSFORM_WEIGHTS = np.select([_IS_OFFSET, _IS_SCALE], [1, 1.1], 1.2)
# A misalignment of a subset is confident if it affects at least two videos and this fraction.
_MIN_AFFECTED_FRACTION = 0.25


@dataclass(frozen=True, kw_only=True)
class Misalignment:
    """A temporal or spatial error in the gaze of `videos`."""

    videos: tuple[str, ...]
    is_confident: bool
    gain: float  # The log-likelihood per point that correcting it gains.
    delay_s: float = 0
    is_clock_mismatch: bool = False  # Each video's delay equals the offset between the two clocks.
    transform: SpatialTransform | None = None
    affects_all_videos: bool = True

    @property
    def codes(self) -> tuple[FindingCode, ...]:
        """The codes of the findings that report it."""
        return self.transform.codes if self.transform else ("time_shift",)


@dataclass(frozen=True, kw_only=True)
class AlignmentResult:
    """The misalignments of a dataset, and whether its stored alignment is confirmed."""

    misalignments: tuple[Misalignment, ...] = ()
    # If the audit is inconclusive, these are false and there are no misalignments.
    is_time_confirmed: bool = False
    is_position_confirmed: bool = False


def detect_misalignments(
    videos: Mapping[str, AlignmentScores], clock_delays_s: Mapping[str, float]
) -> AlignmentResult:
    """Find misalignments that affect all `videos`, or else a subset of them.

    `clock_delays_s` is the delay that each video's gaze would have if it was recorded on the other
    clock (`container` instead of `picture`, or the reverse).
    """
    if not videos:
        return AlignmentResult()
    misalignments = _find_shared_misalignments(videos, clock_delays_s)
    if len(videos) > 1 and not any(misalignment.is_confident for misalignment in misalignments):
        misalignments += _find_subset_misalignments(videos)
    timing = _average_scores([video.timing for video in videos.values()]) * np.sqrt(len(videos))
    spatial_scores = _average_scores([video.spatial for video in videos.values()])
    return AlignmentResult(
        misalignments=tuple(misalignments),
        is_time_confirmed=bool(
            timing[IS_ON_TIME].max() >= max(_MIN_PREDICTED_PEAK, timing[IS_SHIFTED].max())
        ),
        is_position_confirmed=bool(
            spatial_scores[IS_NEAR_IDENTITY].max() >= spatial_scores[_IS_OFFSET].max() + _MIN_GAIN
        ),
    )


def _find_shared_misalignments(
    videos: Mapping[str, AlignmentScores], clock_delays_s: Mapping[str, float]
) -> list[Misalignment]:
    """Return the misalignments common to all `videos`, the most likely first."""
    candidates = [
        _find_clock_mismatch(videos, clock_delays_s) or _find_time_shift(videos),
        _find_spatial_misalignment(videos),
    ]
    misalignments = sorted(
        filter(None, candidates),
        key=lambda misalignment: (not misalignment.is_confident, -misalignment.gain),
    )
    # Gaze that lags a moving object is also displaced from it, so only the better fit is confident.
    return misalignments[:1] + [
        replace(misalignment, is_confident=False) for misalignment in misalignments[1:]
    ]


def _find_subset_misalignments(videos: Mapping[str, AlignmentScores]) -> list[Misalignment]:
    groups = defaultdict(list)
    for name, video in videos.items():
        for misalignment in _find_shared_misalignments({name: video}, {})[:1]:
            if misalignment.is_confident:
                groups[misalignment.codes, np.sign(misalignment.delay_s)].append(misalignment)
    misalignments = []
    for group in groups.values():
        affected_videos = {name: videos[name] for member in group for name in member.videos}
        shared = [
            candidate
            for candidate in _find_shared_misalignments(affected_videos, {})
            if candidate.is_confident and candidate.codes == group[0].codes
        ]
        min_video_count = max(2, _MIN_AFFECTED_FRACTION * len(videos))
        is_common = len(affected_videos) >= min_video_count and bool(shared)
        misalignments += [
            replace(
                misalignment,
                affects_all_videos=False,
                is_confident=is_common or _is_confirmed_by_gap(misalignment, videos),
            )
            for misalignment in shared or group
        ]
    return misalignments


def _is_confirmed_by_gap(misalignment: Misalignment, videos: Mapping[str, AlignmentScores]) -> bool:
    """Return whether a time shift matches a gaze gap that its videos have and most others lack."""
    videos_with_gap = {
        name for name, video in videos.items() if _has_matching_gap(video, misalignment.delay_s)
    }
    is_minority = 2 * len(videos_with_gap) <= len(videos)
    is_specific = videos_with_gap.issuperset(misalignment.videos) and is_minority
    margins = (
        _compute_margin(videos[name].timing, misalignment.delay_s) for name in misalignment.videos
    )
    return not misalignment.transform and is_specific and min(margins) >= _MIN_SINGLE_VIDEO_MARGIN


def _find_time_shift(videos: Mapping[str, AlignmentScores]) -> Misalignment | None:
    timing = _average_scores([video.timing for video in videos.values()])
    sqrt_video_count = np.sqrt(len(videos))

    def is_significant(delay_s: float, min_peak: float, min_margin: float) -> bool:
        is_high = _get_peak_score(timing, delay_s) * sqrt_video_count >= min_peak
        required_margin = max(min_margin / sqrt_video_count, _MIN_MARGIN_PER_VIDEO)
        return bool(is_high and _compute_margin(timing, delay_s) >= required_margin)

    def make_misalignment(delay_s: float, *, is_confident: bool) -> Misalignment:
        gain = _get_peak_score(
            _average_scores([video.temporal for video in videos.values()]), delay_s
        )
        return Misalignment(
            videos=tuple(videos), is_confident=is_confident, gain=gain, delay_s=delay_s
        )

    gap_s = _find_common_gap_s(videos)
    if gap_s and is_significant(gap_s, _MIN_PREDICTED_PEAK, _MIN_MARGIN_WITH_GAP):
        return make_misalignment(gap_s, is_confident=True)
    best_s = float(DELAYS_S[np.where(IS_SHIFTED, timing, -np.inf).argmax()])
    if is_significant(best_s, _MIN_PEAK, _MIN_MARGIN):
        return make_misalignment(best_s, is_confident=True)
    if gap_s and _compute_margin(timing, gap_s) > 0:
        return make_misalignment(gap_s, is_confident=False)
    return None


def _find_common_gap_s(videos: Mapping[str, AlignmentScores]) -> float | None:
    gaps = [gap for video in videos.values() if (gap := video.gap_delay_s)]
    gap_s = float(np.median(gaps or [0]))
    is_common = 2 * sum(_has_matching_gap(video, gap_s) for video in videos.values()) >= len(videos)
    return gap_s if is_common and _is_detectable(gap_s) else None


def _find_clock_mismatch(
    videos: Mapping[str, AlignmentScores], clock_delays_s: Mapping[str, float]
) -> Misalignment | None:
    """Return a misalignment if the gaze fits the other clock better than the declared one."""
    delays_s = {
        name: clock_delays_s[name] for name in videos if _is_detectable(clock_delays_s.get(name, 0))
    }
    if not delays_s:
        return None

    def score_other_clock(names: Iterable[str]) -> float:
        # Shift each video's scores so that its predicted delay is at zero.
        recentered = [
            np.interp(DELAYS_S + clock_delays_s[name], DELAYS_S, videos[name].timing)
            for name in names
        ]
        return float(_average_scores(recentered)[IS_ON_TIME].max())

    timing = _average_scores([videos[name].timing for name in delays_s])
    peak, sqrt_video_count = score_other_clock(delays_s), np.sqrt(len(delays_s))
    margin = peak - timing[IS_ON_TIME].max()
    if peak * sqrt_video_count < _MIN_PREDICTED_PEAK or margin * sqrt_video_count < _MIN_MARGIN:
        return None
    # A constant shift explains the data better if the videos without a clock offset have it too.
    overall_timing = _average_scores([video.timing for video in videos.values()])
    if overall_timing[IS_SHIFTED].max() > score_other_clock(videos) + _MIN_MARGIN_PER_VIDEO:
        return None
    gains = [_get_peak_score(videos[name].temporal, delays_s[name]) for name in delays_s]
    return Misalignment(
        videos=tuple(delays_s),
        is_confident=True,
        gain=float(np.mean(gains)),
        delay_s=max(delays_s.values(), key=abs),
        is_clock_mismatch=True,
    )


def _find_spatial_misalignment(videos: Mapping[str, AlignmentScores]) -> Misalignment | None:
    spatial_scores = _average_scores([video.spatial for video in videos.values()])
    content_scores = _average_scores(
        [video.spatial_without_center_bias for video in videos.values()]
    )
    # Observers need not look at the center, so a transform must also fit without the center bias.
    is_preferred = content_scores > content_scores[IS_NEAR_IDENTITY].max()
    gains = (spatial_scores - spatial_scores[IS_NEAR_IDENTITY].max()) * is_preferred
    best = int((gains * _TRANSFORM_WEIGHTS).argmax())
    if gains[best] < _MIN_GAIN + _SINGLE_VIDEO_EXTRA_GAIN / len(videos):
        return None
    is_confident = (
        spatial_scores[best] > _average_scores([video.temporal for video in videos.values()]).max()
    )
    gain = float(spatial_scores[best])
    if _IS_SCALE[best]:  # The center bias and the Jacobian both underestimate the scale.
        best = int(
            np.where(_IS_SCALE & (gains > 0), content_scores - SHRINK_PENALTIES, -np.inf).argmax()
        )
    return Misalignment(
        videos=tuple(videos), is_confident=bool(is_confident), gain=gain, transform=TRANSFORMS[best]
    )


def _is_detectable(delay_s: float) -> bool:
    return bool(abs(DELAYS_S[IS_SHIFTED]).min() <= abs(delay_s) <= DELAYS_S[-1])


def _has_matching_gap(video: AlignmentScores, delay_s: float) -> bool:
    return video.gap_delay_s is not None and abs(video.gap_delay_s - delay_s) <= _GAP_TOLERANCE_S


def _get_peak_score(scores: ScoreArray, delay_s: float) -> float:
    return float(scores[IS_SHIFTED & (abs(DELAY_STEPS - delay_s / STEP_S) <= 3)].max())


def _compute_margin(timing: ScoreArray, delay_s: float) -> float:
    return _get_peak_score(timing, delay_s) - float(timing[IS_ON_TIME].max())


def _average_scores(scores: Sequence[ScoreArray]) -> ScoreArray:
    return np.asarray(np.mean(scores, axis=0))
