import cv2
import numpy as np
import pytest

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.media.images import (
    append_png_chunk,
    decode_image,
    read_image_header,
    read_png_chunk,
)

IMAGE = np.random.default_rng(0).integers(256, size=(6, 10), dtype=np.uint8)


def encode_image(extension, image=IMAGE):
    return cv2.imencode(f".{extension}", image)[1].tobytes()


@pytest.mark.parametrize("trailer", [b"", bytes(20)])
@pytest.mark.parametrize("extension", ["jpg", "png"])
def test_read_image_header_returns_format_and_size(extension, trailer):
    assert read_image_header("a", encode_image(extension) + trailer) == (extension, (10, 6))


@pytest.mark.parametrize("extension", ["jpg", "png"])
def test_read_image_header_rejects_truncation_at_any_offset(extension):
    content = encode_image(extension)
    # The checksum of a PNG's empty final chunk is not needed.
    for length in range(len(content) - (4 if extension == "png" else 0)):
        with pytest.raises(AvgazeError, match="a complete PNG or JPEG"):
            read_image_header("a", content[:length])


@pytest.mark.parametrize("side", [16_384, 65_000])
def test_read_image_header_rejects_jpeg_above_pillow_pixel_limit(side):
    content = encode_image("jpg").replace(b"\x08\x00\x06\x00\x0a", b"\x08" + 2 * side.to_bytes(2))
    with pytest.raises(AvgazeError) as raised:
        read_image_header("a", content)
    assert str(side**2) in raised.value.actual
    assert raised.value.fix == "reduce the resolution"


def test_read_image_header_names_start_of_other_format():
    with pytest.raises(AvgazeError) as raised:
        read_image_header("a", encode_image("bmp"))
    assert "starts with b'BM" in raised.value.actual


@pytest.mark.parametrize("extension", ["jpg", "png"])
def test_read_image_header_raises_only_avgaze_error_for_corrupt_bytes(extension):
    content = encode_image(extension)
    rejected_count = 0
    for offset in range(len(content)):
        for value in (0, 1, 255):
            try:
                read_image_header("a", content[:offset] + bytes([value]) + content[offset + 1 :])
            except AvgazeError:
                rejected_count += 1
    assert rejected_count


def test_png_chunk_round_trips_and_leaves_pixels_unchanged():
    png = append_png_chunk(encode_image("png"), b"teST", b"\0\0\0\0IEND data")
    assert read_png_chunk("a", png, b"teST", "") == b"\0\0\0\0IEND data"
    assert read_png_chunk("a", png, b"noNE", "") is None
    np.testing.assert_array_equal(decode_image("a", png, cv2.IMREAD_GRAYSCALE), IMAGE)
    with pytest.raises(AvgazeError, match="checksum"):
        read_png_chunk("a", png.replace(b"data", b"date"), b"teST", "")
