"""Dense optical flow between two frames, quantized to the stored 8-bit format."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from avgaze.config.optical_flow import FlowSettings

ZERO_LEVEL, STEPS_TO_BOUND = 128, 127


class FlowEstimator:
    """An optical flow estimator for BGR frames of `size` (width, height).

    `clipped_count` accumulates the number of values that exceeded `settings.bound_px`.
    """

    def __init__(self, settings: FlowSettings) -> None:
        opencv: Any = cv2  # The type stubs lack these factory functions.
        if settings.method == "deepflow":
            self._method = opencv.optflow.createOptFlow_DeepFlow()
        else:
            self._method = opencv.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        self._bound_px = settings.bound_px
        self.size, self.clipped_count = (settings.width, settings.height), 0

    def estimate_levels(
        self, previous_frame: NDArray[np.uint8] | None, frame: NDArray[np.uint8]
    ) -> NDArray[Any]:
        """Return the quantized motion of each pixel of `frame`, with u stacked above v.

        `previous_frame` is None for the first frame of a video, whose flow is zero.
        """
        if previous_frame is None:
            return np.full((2 * self.size[1], self.size[0]), ZERO_LEVEL, np.uint8)
        # Estimate backward flow, so that the field is aligned with this frame, as its gaze is.
        gray_frames = (cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) for image in (frame, previous_frame))
        steps: NDArray[Any] = np.vstack(cv2.split(self._method.calc(*gray_frames, None)))
        steps *= -STEPS_TO_BOUND / self._bound_px
        self.clipped_count += int(np.count_nonzero(np.abs(steps) > STEPS_TO_BOUND))
        np.rint(steps.clip(-STEPS_TO_BOUND, STEPS_TO_BOUND, out=steps), out=steps)
        return np.asarray(steps + ZERO_LEVEL, np.uint8)
