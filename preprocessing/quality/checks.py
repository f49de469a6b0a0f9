"""The outcome of each quality check, from the statistics and the alignment audit."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from avgaze.config.quality import Limits
from avgaze.core.errors import format_list
from avgaze.preprocessing.quality.alignment.findings import Finding
from avgaze.preprocessing.quality.statistics import QualityMetrics

Outcome = Literal["passed", "warning", "failed", "not_checked"]
MetricsByName = Mapping[str, QualityMetrics]
# An observer is an outlier below this fraction of the median over observers.
_MIN_FRACTION_OF_MEDIAN = 1 / 3
_MIN_OBSERVERS_FOR_MEDIAN = 4
# Up to this fraction of correctly aligned videos is flagged when each is audited alone.
_MAX_FALSE_POSITIVE_FRACTION = 0.1


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check. It contains no observer identifiers, so it can be shared."""

    code: str
    outcome: Outcome
    message: str
    videos: tuple[str, ...] = ()


def check_videos(
    videos: MetricsByName, limits: Limits, *, expects_audio: bool
) -> Iterator[CheckResult]:
    """Yield the checks of gaze loss, empty frames, audio, corruption and observer agreement."""

    def make_result(
        code: str, flagged_videos: Iterable[str], warning_message: str, pass_message: str
    ) -> CheckResult:
        if names := tuple(flagged_videos):
            return CheckResult(code, "warning", f"{warning_message}: {format_list(names)}", names)
        return CheckResult(code, "passed", pass_message)

    loss_description = f"more than {limits.max_loss:.0%} of the gaze missing or outside the frame"
    high_loss_videos = (
        name for name, video in videos.items() if _compute_gaze_loss(video) > limits.max_loss
    )
    yield make_result(
        "gaze_loss", high_loss_videos, loss_description, f"no video has {loss_description}"
    )

    empty_description = f"more than {limits.max_empty:.0%} of the frames without gaze"
    sparse_videos = (
        name for name, metrics in videos.items() if metrics["empty_frame_share"] > limits.max_empty
    )
    yield make_result(
        "empty_frames", sparse_videos, empty_description, f"no video has {empty_description}"
    )

    videos_without_audio = {
        name: metrics["sound"]
        for name, metrics in videos.items()
        if expects_audio and metrics["sound"] != "present"
    }
    audio_problems = [
        f"{description}: {format_list(names)}"
        for status, description in (("absent", "no audio track"), ("silent", "silent audio track"))
        if (
            names := [name for name in videos_without_audio if videos_without_audio[name] == status]
        )
    ]
    pass_message = (
        "all videos have audio" if expects_audio else "audio is not required (`heard: false`)"
    )
    yield CheckResult(
        "sound",
        "warning" if videos_without_audio else "passed",
        "; ".join(audio_problems) or pass_message,
        tuple(videos_without_audio),
    )

    corrupt_videos = (name for name, video in videos.items() if video["damage_reports"])
    yield make_result(
        "damage",
        corrupt_videos,
        "corrupt and only partly decoded",
        "all videos decoded without errors",
    )

    nss = {
        name: metrics["agreement_nss"]
        for name, metrics in videos.items()
        if metrics["agreement_nss"] is not None
    }
    if nss:
        low_agreement_videos = (name for name in nss if nss[name] < limits.min_agreement)
        agreement_message = f"mean NSS between observers is {np.mean(list(nss.values())):.1f}"
        yield make_result(
            "agreement",
            low_agreement_videos,
            f"NSS between observers is below {limits.min_agreement}",
            agreement_message,
        )
    else:
        yield CheckResult(
            "agreement", "not_checked", "no frame has gaze from two observers", tuple(videos)
        )


def find_observer_outliers(observers: MetricsByName, limits: Limits) -> dict[str, list[str]]:
    """Return, for each observer, a remark for each metric on which they are an outlier."""
    remarks = {
        name: ["high gaze loss"] if _compute_gaze_loss(observer) > limits.max_loss else []
        for name, observer in observers.items()
    }
    for metric, remark in (
        ("frame_share", "few frames with gaze"),
        ("agreement_nss", "low agreement"),
    ):
        values = {
            name: metrics[metric]
            for name, metrics in observers.items()
            if metrics[metric] is not None
        }
        if len(values) >= _MIN_OBSERVERS_FOR_MEDIAN:
            median = np.median(list(values.values()))
            for name, value in values.items():
                if median > 0 and value < _MIN_FRACTION_OF_MEDIAN * median:
                    remarks[name].append(remark)
    return remarks


def check_observers(observers: MetricsByName) -> CheckResult:
    """Return a warning if any observer is an outlier."""
    code = "observer_loss"
    if outlier_count := sum(bool(observer["remarks"]) for observer in observers.values()):
        message = f"{outlier_count} of {len(observers)} observers "
        message += "have high gaze loss, few frames with gaze or low agreement"
        return CheckResult(code, "warning", message)
    if not observers:
        return CheckResult(code, "not_checked", "the source does not identify observers")
    return CheckResult(code, "passed", f"none of {len(observers)} observers is an outlier")


def check_alignment(
    axis: Literal["time", "space"],
    findings: Sequence[Finding],
    suspicions: Sequence[Finding],
    skip_reasons: Mapping[str, str | None],
    *,
    is_confirmed: bool,
) -> CheckResult:
    """Return the outcome of the alignment audit on one `axis`.

    `skip_reasons` has, for each video, the reason why it was not audited, or None. `is_confirmed`
    is whether the video content supports the stored alignment.
    """
    code = f"alignment_{axis}"

    def filter_by_axis(candidates: Iterable[Finding]) -> list[Finding]:
        return [
            finding for finding in candidates if (finding.code == "time_shift") == (axis == "time")
        ]

    relevant_findings = filter_by_axis(findings) or filter_by_axis(suspicions)
    videos = tuple(dict.fromkeys(name for finding in relevant_findings for name in finding.videos))
    if filter_by_axis(findings) or len(videos) > _MAX_FALSE_POSITIVE_FRACTION * len(skip_reasons):
        has_unaccepted = any(not finding.accepted for finding in filter_by_axis(findings))
        if has_unaccepted:
            prefix = ""
        else:
            prefix = "accepted: " if filter_by_axis(findings) else "suspected: "
        message = prefix + format_list((finding.message for finding in relevant_findings), 3)
        return CheckResult(code, "failed" if has_unaccepted else "warning", message, videos)

    videos_by_reason = defaultdict(list)
    for name, reason in skip_reasons.items():
        videos_by_reason[reason].append(name)
    audited_videos = videos_by_reason.pop(None, [])
    skipped_description = "; ".join(
        f"{format_list(names, 6)} ({reason})" for reason, names in videos_by_reason.items()
    )
    if not audited_videos:
        return CheckResult(code, "not_checked", skipped_description, tuple(skip_reasons))
    if any(
        finding.videos == tuple(audited_videos) and not finding.accepted for finding in findings
    ):
        other_axis = "space" if axis == "time" else "time"
        message = f"correct the finding of alignment_{other_axis} first"
        return CheckResult(code, "not_checked", message, tuple(skip_reasons))
    if not is_confirmed:
        correction = "time shift" if axis == "time" else "flip, offset or scale"
        message = (
            f"inconclusive: no {correction} fits the video clearly better or worse than the "
            "stored gaze; inspect it with `avgaze preview`"
        )
        return CheckResult(code, "not_checked", message, tuple(skip_reasons))
    if axis == "time":
        message = "gaze timing matches the motion and cuts in the video"
    else:
        message = "gaze positions match the motion and faces in the video"
    if videos:
        message += f", except possibly in {format_list(videos)}"
    if skipped_description:
        message += f"; could not be checked: {skipped_description}"
    return CheckResult(code, "passed", message, tuple(audited_videos))


def _compute_gaze_loss(metrics: QualityMetrics) -> float:
    return float((metrics["missing_share"] or 0) + (metrics["off_picture_share"] or 0))
