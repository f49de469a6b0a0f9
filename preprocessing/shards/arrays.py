"""Support for functions that take either NumPy arrays or torch tensors, without importing torch.

Such functions call what the two libraries have in common, which is most of the array API standard
and the `out` parameter. The operations in which they differ are here.
"""

import sys
from typing import Any

import numpy as np

type Array = Any  # A NumPy array, or a torch tensor on any device.


def get_namespace(array: Array) -> Any:
    """Return the module `numpy` or `torch`, whichever `array` belongs to."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def cast_array(array: Array, dtype: Any) -> Array:
    """Return `array` as `dtype`, without a copy if it has that type."""
    return array.astype(dtype, copy=False) if get_namespace(array) is np else array.to(dtype)


def multiply_matrices(first: Array, second: Array) -> Array:
    """Return `first @ second` with at least the precision of their type.

    torch multiplies in float64, which neither autocast nor TF32 affects. MPS has no float64.
    """
    if get_namespace(first) is np or first.is_mps:
        return first @ second
    return (first.double() @ second.double()).to(first.dtype)
