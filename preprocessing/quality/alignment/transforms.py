"""The candidate corrections of the alignment audit: delays and spatial transforms."""

from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np

from avgaze.preprocessing.quality.alignment.visual_features import STEP_S

FindingCode = Literal["time_shift", "offset", "flip_x", "flip_y", "scale"]
AxisPair = tuple[float, float]

DELAY_STEPS = np.arange(-30, 31)  # Candidate gaze delays, in units of STEP_S.
DELAYS_S = DELAY_STEPS * STEP_S
# Reaction times vary by about 0.3 s, so a smaller delay is not detectable.
IS_ON_TIME, IS_SHIFTED = abs(DELAY_STEPS) <= 3, abs(DELAY_STEPS) >= 5


@dataclass(frozen=True)
class SpatialTransform:
    """The mapping of a normalized point p to `(p - 0.5) * factor + 0.5 + offset`."""

    codes: tuple[FindingCode, ...]  # Empty for a transform close to the identity.
    factor: AxisPair = (1, 1)
    offset: AxisPair = (0, 0)


def _build_transforms() -> list[SpatialTransform]:
    steps = (np.arange(-14, 15) / 40).tolist()
    offsets = list(product(steps, steps))
    small_offsets = [offset for offset in offsets if np.hypot(*offset) <= 0.051]
    factors = (2 ** (np.arange(-10, 11) / 10)).tolist()

    def is_large(*factor: float) -> bool:
        return bool(np.abs(np.log2(factor)).max() > 0.25)

    flips: dict[tuple[FindingCode, ...], AxisPair] = {
        (): (1, 1),
        ("flip_x",): (-1, 1),
        ("flip_y",): (1, -1),
        ("flip_x", "flip_y"): (-1, -1),
    }
    return [
        *(
            SpatialTransform(codes, factor, offset)
            for codes, factor in flips.items()
            for offset in small_offsets
        ),
        *(
            SpatialTransform(("offset",), offset=offset)
            for offset in offsets
            if np.hypot(*offset) >= 0.099
        ),
        *(
            SpatialTransform(("scale",), (x_factor, y_factor))
            for x_factor, y_factor in product(factors, repeat=2)
            # A wrong resolution scales both axes similarly, and black bars scale only one.
            if is_large(x_factor, y_factor)
            and (1 in (x_factor, y_factor) or 0.7 < x_factor / y_factor < 1.4)
        ),
        # Pixel coordinates of a different resolution are scaled about the top left corner.
        *(
            SpatialTransform(("scale",), (factor, factor), ((factor - 1) / 2,) * 2)
            for factor in (1 / 3, 4 / 9, 1 / 2, 9 / 16, 2 / 3, 3 / 4, 0.8)
            for factor in (factor, 1 / factor)
        ),
    ]


TRANSFORMS = _build_transforms()
IDENTITY_INDEX = TRANSFORMS.index(SpatialTransform(()))
IS_NEAR_IDENTITY = np.array([not transform.codes for transform in TRANSFORMS])
FACTORS = np.array([transform.factor for transform in TRANSFORMS], np.float32)
OFFSETS = np.array([transform.offset for transform in TRANSFORMS], np.float32)
# Contracting the points improves any fit; the log of the Jacobian compensates for that.
SHRINK_PENALTIES = np.minimum(np.log(np.abs(FACTORS)), 0).sum(axis=1)
