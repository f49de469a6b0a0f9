"""Visual features that predict gaze in a stored video: object motion, cuts and faces."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import scipy  # Its slow submodules load on first use, and a cached audit uses none.
from numpy.typing import NDArray

from avgaze.preprocessing.shards.reader import StoredDataset

STEP_S = 0.1
GRID_SIZE = (64, 36)
CELL_Y, CELL_X = (np.mgrid[: GRID_SIZE[1], : GRID_SIZE[0]] + 0.5) / np.reshape(
    GRID_SIZE[::-1], (2, 1, 1)
)

_MOTION_IMAGE_SIZE = (128, 72)
_PIXELS = np.dstack(np.meshgrid(*map(np.arange, _MOTION_IMAGE_SIZE))).astype(np.float32)
_AFFINE_BASIS = np.dstack(
    [_PIXELS / _MOTION_IMAGE_SIZE - 0.5, np.ones(_MOTION_IMAGE_SIZE[::-1])]
).astype(np.float32)
# Only three segments of a long video are analyzed: its start, middle and end.
_MAX_SEGMENTS, _SEGMENT_STEPS = 3, 300
_MAX_KEYFRAMES, _MIN_KEYFRAME_SPACING_STEPS = 16, 7
_FACE_IMAGE_HEIGHT = 256
_FACE_PERSISTENCE_STEPS = 30
# A log-linear saliency model, fitted to the tuning half of benchmarks/alignment.py.
_MOTION_WEIGHT, _FACE_WEIGHT = 0.8, 4.4
# In gray levels.
_NOISE_LEVEL, _MIN_VISIBLE_CHANGE, _MIN_CUT_CHANGE = 0.3, 1.5, 15

GridMaps = NDArray[np.float32]  # (n, height, width) on the grid.


@dataclass(frozen=True, kw_only=True)
class AlignmentFeatures:
    """The visual features of one video, sampled every `STEP_S` seconds."""

    frames: NDArray[np.int64]  # The frame on screen at each step.
    # Per step, the log ratio of a cell's change to the frame's mean change, for every second row
    # and column of the grid.
    motion: GridMaps
    has_motion: NDArray[np.bool_]  # False at cuts and at the start of a segment.
    cuts: NDArray[np.int64]  # Steps that start a shot, including the video's first.
    keyframe_steps: NDArray[np.int64]  # The steps at which face detection ran.
    # Per keyframe, the logits of where recent motion and faces attract gaze.
    saliency: GridMaps
    is_still: bool


def extract_alignment_features(dataset: StoredDataset, video: str) -> AlignmentFeatures:
    """Return the motion, cuts and faces of `video`."""
    steps = np.arange(max(1, int(dataset.videos[video].duration_s / STEP_S)))
    if len(steps) > _MAX_SEGMENTS * _SEGMENT_STEPS:
        starts = np.linspace(0, len(steps) - _SEGMENT_STEPS, _MAX_SEGMENTS).astype(np.int64)
        steps = (starts[:, None] + np.arange(_SEGMENT_STEPS)).ravel()
    frames = np.searchsorted(dataset.index[video]["time_s"], steps * STEP_S + 1e-4, "right") - 1

    change = _compute_frame_differences(dataset, video, frames)
    mean_change = change.mean(axis=(1, 2))
    is_cut = (mean_change > _MIN_CUT_CHANGE) & (
        mean_change > 3 * scipy.ndimage.median_filter(mean_change, 9, mode="mirror")
    )
    is_segment_start = np.diff(steps, prepend=-2) > 1
    # If the video stream starts late, players may show its first frame while the audio begins, so
    # its start is not a cut.
    is_cut[is_segment_start] = (steps[is_segment_start] == 0) & (
        dataset.videos[video].first_frame_s < 0.25
    )
    change[is_cut | is_segment_start] = 0
    change = scipy.ndimage.gaussian_filter(change, (0, 1, 1))

    keyframe_count = int(np.clip(len(steps) // _MIN_KEYFRAME_SPACING_STEPS, 1, _MAX_KEYFRAMES))
    keyframe_steps = ((np.arange(keyframe_count) + 0.7) * len(steps) / keyframe_count).astype(
        np.int64
    )
    shots = np.cumsum(is_cut | is_segment_start)[keyframe_steps]
    # The detector misses turned faces, so average over nearby keyframes of the same shot.
    is_near = (shots[:, None] == shots) & (
        abs(keyframe_steps[:, None] - keyframe_steps) <= _FACE_PERSISTENCE_STEPS
    )
    weights = is_near / is_near.sum(axis=1, keepdims=True)
    faces = np.sqrt(np.tensordot(weights, _detect_faces(dataset, video, frames[keyframe_steps]), 1))
    motion = np.log(
        (change + _NOISE_LEVEL) / (change.mean(axis=(1, 2), keepdims=True) + _NOISE_LEVEL)
    )
    recent_maps = (motion[max(0, step - 4) : step + 1] for step in keyframe_steps)
    recent_motion = np.array([np.log(np.exp(maps).mean(axis=0)) for maps in recent_maps])
    return AlignmentFeatures(
        frames=frames,
        motion=motion[:, ::2, ::2],
        has_motion=~(is_cut | is_segment_start),
        cuts=np.flatnonzero(is_cut),
        keyframe_steps=keyframe_steps,
        saliency=_MOTION_WEIGHT * recent_motion + _FACE_WEIGHT * faces.astype(np.float32),
        is_still=bool(
            (change.max(axis=(1, 2)) > _MIN_VISIBLE_CHANGE).sum() < 10 and is_cut.sum() < 3
        ),
    )


def _compute_frame_differences(
    dataset: StoredDataset, video: str, frames: NDArray[np.int64]
) -> GridMaps:
    """Return each frame's absolute difference from the previous one, less camera motion."""
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    flow.setFinestScale(1)
    changes, previous = np.empty((len(frames), *GRID_SIZE[::-1]), np.float32), None
    for step, frame in enumerate(frames.tolist()):
        current = cv2.cvtColor(
            dataset.read_frame(video, frame, _MOTION_IMAGE_SIZE), cv2.COLOR_BGR2GRAY
        )
        previous = current if previous is None else previous
        change: NDArray[Any] = cv2.absdiff(current, previous).astype(np.float32)
        # On a plain background, a single moving object would be mistaken for camera motion.
        if np.count_nonzero(change > 1) > change.size / 3:
            displacements = _estimate_camera_motion(flow.calc(current, previous, None))  # type: ignore[call-overload]
            x, y = cv2.split(np.add(_PIXELS, displacements))
            levels = previous.astype(np.float32)
            expected = cv2.remap(levels, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
            change = np.abs(current - expected)
        changes[step] = cv2.resize(change, GRID_SIZE, interpolation=cv2.INTER_AREA)
        previous = current
    return changes


def _estimate_camera_motion(flow: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the affine motion field that fits most of `flow`."""
    positions = _AFFINE_BASIS[2::4, 2::4].reshape(-1, 3)
    displacements = flow[2::4, 2::4].reshape(-1, 2)
    coefficients = np.vstack([np.zeros((2, 2)), np.median(displacements, axis=0)])
    for _ in range(3):
        residuals = ((displacements - positions @ coefficients) ** 2).sum(axis=1)
        inliers = np.argsort(residuals)[: len(displacements) * 3 // 5]
        coefficients = np.linalg.lstsq(positions[inliers], displacements[inliers])[0]
    return np.asarray(_AFFINE_BASIS @ coefficients.astype(np.float32), np.float32)


def _detect_faces(dataset: StoredDataset, video: str, frames: NDArray[np.int64]) -> GridMaps:
    cascades = cv2.data.haarcascades  # type: ignore[attr-defined]
    detector = cv2.CascadeClassifier(f"{cascades}haarcascade_frontalface_alt2.xml")
    stored_video = dataset.videos[video]
    scale = min(1, _FACE_IMAGE_HEIGHT / stored_video.stored_height)
    size = (
        max(1, round(stored_video.stored_width * scale)),
        round(stored_video.stored_height * scale),
    )
    maps = np.zeros((len(frames), *GRID_SIZE[::-1]), np.float32)
    for face_map, frame in zip(maps, frames.tolist(), strict=True):
        gray = cv2.cvtColor(dataset.read_frame(video, frame, size), cv2.COLOR_BGR2GRAY)
        boxes = np.reshape(detector.detectMultiScale(gray, 1.25, 2), (-1, 4)) / (*size, *size)
        for left, top, width, height in boxes:
            x_distance = (CELL_X - left - width / 2) / (0.2 * width + 0.01)
            y_distance = (CELL_Y - top - 0.55 * height) / (0.2 * height + 0.018)
            np.maximum(
                face_map, np.exp(-0.5 * np.minimum(x_distance**2 + y_distance**2, 60)), out=face_map
            )
    return maps
