"""Validation, decoding and encoding of PNG and JPEG images.

Pillow checks an image's header and structure before OpenCV allocates memory to decode it.
"""

import io
import struct
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import ChunkStream, PngImageFile, putchunk

from avgaze.core.errors import AvgazeError
from avgaze.core.input_limits import MAX_IMAGE_SIDE

REFETCH_FIX = "fetch or extract the source again"
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_MAX_JPEG_TRAILER_BYTES = 64  # Some cameras pad the file after its end marker.
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_END_HEADER = b"\0\0\0\0IEND"
_PNG_CRC_BYTES = 4


class ImageHeader(NamedTuple):
    """The format and size of an encoded image."""

    extension: str  # "jpg" or "png"
    size: tuple[int, int]  # (width, height)


def read_image_header(subject: object, content: bytes, fix: str = REFETCH_FIX) -> ImageHeader:
    """Return the header of `content`, or raise if it is truncated, too large or another format."""
    if not content.startswith((_JPEG_START, _PNG_SIGNATURE)):
        raise make_corrupt_image_error(subject, fix, f"a file that starts with {content[:8]!r}")
    is_jpeg, file = content.startswith(_JPEG_START), io.BytesIO(content)
    try:
        image = JpegImageFile(file) if is_jpeg else PngImageFile(file)
        MAX_IMAGE_SIDE.check_value(subject, max(image.size))
        image.verify()
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        # Pillow limits a JPEG's pixel count while it parses the header, before our check.
        expected = (
            f"at most {MAX_IMAGE_SIDE.maximum:,} {MAX_IMAGE_SIDE.unit}, "
            "and a total within Pillow's limit"
        )
        actual = str(error).partition(", could be")[0]
        raise AvgazeError(str(subject), expected, actual, MAX_IMAGE_SIDE.fix) from None
    except (OSError, SyntaxError, ValueError, struct.error) as error:
        raise make_corrupt_image_error(subject, fix, f"a corrupt file: {error}") from None
    if is_jpeg:
        is_complete = _JPEG_END in content[-_MAX_JPEG_TRAILER_BYTES:]
    else:
        # Pillow stops after IEND's header and ignores its length, which OpenCV would allocate.
        is_complete = content.endswith(_PNG_END_HEADER, 0, file.tell())
    if not is_complete:
        raise make_corrupt_image_error(subject, fix, "a truncated file, without an end marker")
    return ImageHeader("jpg" if is_jpeg else "png", image.size)


def detect_image_format(subject: object, content: bytes, fix: str) -> str:
    """Return "jpg" or "png", after validating `content` with `read_image_header`."""
    return read_image_header(subject, content, fix).extension


def make_corrupt_image_error(
    subject: object, fix: str, actual: str = "image data that cannot be decoded"
) -> AvgazeError:
    """Return the error for an image that cannot be read."""
    return AvgazeError(str(subject), "a complete PNG or JPEG image", actual, fix)


def decode_image(subject: object, content: bytes, flags: int = cv2.IMREAD_COLOR) -> NDArray[Any]:
    """Validate and decode `content`, ignoring its EXIF orientation. Errors name `subject`."""
    read_image_header(subject, content)
    image = cv2.imdecode(np.frombuffer(content, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
    if image is None:
        raise make_corrupt_image_error(subject, REFETCH_FIX)
    return image


def encode_jpeg(image: NDArray[Any], quality: int) -> NDArray[np.uint8]:
    """Return the bytes of the BGR `image` as a JPEG."""
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]


def append_png_chunk(png: bytes, chunk_type: bytes, data: bytes) -> bytes:
    """Return `png` with a chunk of `chunk_type` inserted before IEND."""
    putchunk(chunk := io.BytesIO(), chunk_type, data)
    end = png.rindex(_PNG_END_HEADER)
    return png[:end] + chunk.getvalue() + png[end:]


def read_png_chunk(subject: object, png: bytes, chunk_type: bytes, fix: str) -> bytes | None:
    """Validate `png`, and return the data of its first chunk of `chunk_type`, or None."""
    read_image_header(subject, png, fix)
    file = io.BytesIO(png)
    file.seek(len(_PNG_SIGNATURE))
    chunks = ChunkStream(file)
    while True:
        actual_type, offset, length = chunks.read()
        if actual_type == chunk_type:
            return png[offset : offset + length]
        if actual_type == b"IEND":
            return None
        file.seek(offset + length + _PNG_CRC_BYTES)
