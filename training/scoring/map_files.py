"""Encoding and decoding of one saliency map as a PNG, JPEG, TIFF or .npy file."""

import io
import math
import struct
import warnings
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from avgaze.core.errors import AvgazeError
from avgaze.core.input_limits import MAX_IMAGE_SIDE
from avgaze.preprocessing.media.images import (
    append_png_chunk,
    detect_image_format,
    make_corrupt_image_error,
    read_png_chunk,
)

_TIFF_SUFFIXES = (".tif", ".tiff")
MAP_SUFFIXES = (".png", ".jpg", ".jpeg", ".npy", *_TIFF_SUFFIXES)
# The letter case marks this PNG chunk as ancillary, private and unsafe to copy. Decoders therefore
# skip it, and an editor that changes the pixels drops it.
_MODEL_OUTPUT_CHUNK = b"avGZ"
_FIX = "save the map again"
_MAX_TINT = 0.1  # JPEG compression makes the channels of a gray image differ slightly.
# A fraction of the positive mass. Bicubic resizing undershoots 0 slightly.
_MAX_NEGATIVE_MASS = 0.05
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_WIDTH, _TIFF_HEIGHT, _TIFF_CHANNEL_COUNT, _TIFF_PLANAR_CONFIGURATION = 256, 257, 277, 284
_TIFF_INTEGER_FORMATS = {1: "B", 3: "H", 4: "I", 16: "Q"}


def encode_map(levels: NDArray[Any], model_output: NDArray[np.float32]) -> bytes:
    """Return a PNG of `levels` that also holds `model_output`, as a .npy in a private chunk.

    No bit depth is sufficient instead, because KLD and IG take the logarithm of a map's smallest
    values.
    """
    np.save(array_file := io.BytesIO(), model_output)
    png = cv2.imencode(".png", levels)[1].tobytes()
    return append_png_chunk(png, _MODEL_OUTPUT_CHUNK, array_file.getvalue())


def decode_map(path: Path, content: bytes, *, use_model_output: bool = False) -> NDArray[Any]:
    """Return the 2D map in `content`, in the file's own dtype.

    With `use_model_output`, a PNG from `encode_map` gives the model's output, not its pixels.
    """
    if use_model_output and (model_output := read_model_output(path, content)):
        values = _decode_npy(path, model_output)
    elif path.suffix.lower() == ".npy":
        values = _decode_npy(path, content)
    elif content.startswith(_TIFF_SIGNATURES) or path.suffix.lower() in _TIFF_SUFFIXES:
        values = _decode_tiff(path, content)
    else:
        is_png = detect_image_format(path, content, _FIX) == "png"
        flags = cv2.IMREAD_UNCHANGED if is_png else cv2.IMREAD_ANYCOLOR
        if (image := cv2.imdecode(np.frombuffer(content, np.uint8), flags)) is None:
            raise make_corrupt_image_error(path, _FIX)
        values = image
    if values.dtype.kind in "if":
        _check_values(path, values)
    return _select_gray_channel(path, values) if values.ndim == 3 else values


def read_model_output(path: Path, content: bytes) -> bytes | None:
    """Return the .npy that `encode_map` stored in `content`, if there is one."""
    if not content.startswith(b"\x89PNG"):
        return None
    detect_image_format(path, content, _FIX)
    return read_png_chunk(path, content, _MODEL_OUTPUT_CHUNK, _FIX)


def to_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    """Scale floats by a power of 2, which changes no score, so that float32 can square them."""
    if values.dtype.kind == "f":
        values = values.astype(np.promote_types(values.dtype, np.float32))
        values = np.ldexp(values, -np.frexp(values.max())[1])
    return np.ascontiguousarray(values, np.float32)


def _decode_npy(path: Path, content: bytes) -> NDArray[Any]:
    """Decode a .npy file. Unlike `np.load`, allocate nothing if its header has a huge shape."""
    file, npy = io.BytesIO(content), np.lib.format
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPy warns about Python 2 headers.
            is_version_1 = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            shape, is_fortran_order, dtype = read_header(file)
        if dtype.kind not in "biuf":
            fix = "save one array of floats with `numpy.save`"
            raise AvgazeError(path, "an array of real numbers", f"the dtype {dtype}", fix)
        values = np.frombuffer(content, dtype, math.prod(shape), file.tell())
        values = values.reshape(shape, order="F" if is_fortran_order else "C")
    except AvgazeError:
        raise
    except Exception as error:  # NumPy's header parser raises many types on a corrupt file.
        raise AvgazeError(path, "a complete .npy file", repr(error)[:200], _FIX) from None
    while values.ndim > 2 and 1 in values.shape:  # Batch and channel axes.
        values = values.squeeze(values.shape.index(1))
    has_channels = values.ndim == 3 and values.shape[-1] in (3, 4)
    if not (values.size and (values.ndim == 2 or has_channels)):
        expected = "one map, of shape (height, width)"
        raise AvgazeError(path, expected, f"the shape {shape}", "save each frame in its own file")
    MAX_IMAGE_SIDE.check_value(path, max(values.shape))
    return values


def _decode_tiff(path: Path, content: bytes) -> NDArray[Any]:
    expected = "a complete TIFF of integers, or of 32-bit or 64-bit floats"
    corrupt_file_error = AvgazeError(
        path, expected, f"{len(content):,} bytes that cannot be decoded as such a TIFF", _FIX
    )
    try:
        tags, has_next_page = _read_tiff_tags(content)
        MAX_IMAGE_SIDE.check_value(path, max(tags[_TIFF_WIDTH], tags[_TIFF_HEIGHT]))
    except (struct.error, KeyError, OverflowError):
        raise corrupt_file_error from None
    if has_next_page:
        fix = "save each frame in its own file"
        raise AvgazeError(path, "a TIFF with one map", "several pages", fix)
    # OpenCV drops the alpha channel of a gray TIFF, and can mix up separate planes.
    channel_count = tags.get(_TIFF_CHANNEL_COUNT, 1)
    is_interleaved = tags.get(_TIFF_PLANAR_CONFIGURATION, 1) == 1
    if channel_count != 1 and not (channel_count in (3, 4) and is_interleaved):
        actual = f"{channel_count} channels, such as gray and alpha, or separate color planes"
        raise AvgazeError(path, "a TIFF with one channel", actual, "save the map's values alone")
    try:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error:
        image = None
    if image is None:
        raise corrupt_file_error
    return image


def _read_tiff_tags(content: bytes) -> tuple[dict[int, int], bool]:
    """Return the first page's tags that hold one integer, and whether another page follows."""
    order = {b"II": "<", b"MM": ">"}[content[:2]]
    is_big_tiff = b"+" in content[2:4]
    offset_format, count_format, word_bytes = ("Q", "Q", 8) if is_big_tiff else ("I", "H", 4)
    (offset,) = struct.unpack_from(order + offset_format, content, word_bytes)
    (entry_count,) = struct.unpack_from(order + count_format, content, offset)
    offset += struct.calcsize(count_format)
    entry, tags = struct.Struct(f"{order}HH{offset_format}{word_bytes}s"), {}
    for _ in range(entry_count):
        tag, kind, value_count, value = entry.unpack_from(content, offset)
        if value_count == 1 and kind in _TIFF_INTEGER_FORMATS and tag not in tags:
            (tags[tag],) = struct.unpack_from(order + _TIFF_INTEGER_FORMATS[kind], value)
        offset += entry.size
    return tags, bool(struct.unpack_from(order + offset_format, content, offset)[0])


def _check_values(path: Path, values: NDArray[Any]) -> None:
    """Raise unless `values` is proportional to a probability density."""
    minimum, maximum = values.min(), values.max()
    if np.isnan(minimum) or maximum == np.inf:
        count = np.count_nonzero(~np.isfinite(values))
        actual = f"NaN or infinity in {count:,} of {values.size:,} pixels"
        raise AvgazeError(path, "finite values", actual, "correct the model's output")
    if minimum >= 0:
        return
    with np.errstate(over="ignore"):
        negative_mass = -values.sum(where=values < 0, dtype=np.float64)
        positive_mass = values.sum(where=values > 0, dtype=np.float64)
    if negative_mass >= _MAX_NEGATIVE_MASS * positive_mass:
        raise AvgazeError(
            path,
            "values of 0 or more, in proportion to the density of gaze",
            f"values from {minimum:.3g} to {maximum:.3g}",
            "apply `exp` to log densities, and the model's softmax or sigmoid to logits; "
            "save other maps before they are standardized",
        )


def _select_gray_channel(path: Path, image: NDArray[Any]) -> NDArray[Any]:
    gray = image[..., 1]
    if image.shape[2] == 4:
        alpha = image[..., 3]
        # OpenCV multiplies a TIFF's colors by its alpha, so there they can only seem equal.
        is_redundant = path.suffix.lower() not in _TIFF_SUFFIXES and np.array_equal(alpha, gray)
        if alpha.min() != alpha.max() and not is_redundant:
            actual = f"an alpha channel that varies, from {alpha.min():.5g} to {alpha.max():.5g}"
            fix = "save the map's values as a gray image, without transparency"
            raise AvgazeError(path, "the map's values in the gray levels", actual, fix)
    reference = gray.astype(np.result_type(gray.dtype, np.int16))  # Signed, for the differences.
    tint = max(np.abs(reference - image[..., channel]).max() for channel in (0, 2))
    if tint > _MAX_TINT * image[..., :3].max():
        raise AvgazeError(
            path,
            "a gray map",
            f"color channels that differ by up to {tint:.5g}",
            "save it without a color map or overlay",
        )
    return gray
