"""Reading a map from each file format, and rejecting invalid maps."""

import io
import struct

import cv2
import numpy as np
import pytest
from PIL import Image

from avgaze.core.errors import AvgazeError
from avgaze.training.scoring.map_files import encode_map
from avgaze.training.scoring.prediction_files import read_map

Y, X = np.mgrid[:24, :40]
MAP = np.exp(-((X - 30) ** 2 + (Y - 8) ** 2) / 40).astype(np.float32)
LEVELS = np.rint(255 * MAP).astype(np.uint8)
WHITE = np.full_like(LEVELS, 255)


def to_npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def to_image(values, image_format, **options):
    Image.fromarray(values).save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def to_opencv_tiff(values):
    return cv2.imencode(".tiff", values)[1].tobytes()


def replace_pixel(value):
    return np.where((X == 3) & (Y == 2), value, MAP).astype(np.float32)


def read_content(directory, name, content, **options):
    (directory / name).write_bytes(content)
    return read_map(directory / name, **options)[1]


VALID_FILES = {
    "float32.npy": to_npy(MAP),
    "float16.NPY": to_npy(MAP.astype(np.float16)),
    "big_endian_fortran.npy": to_npy(np.asfortranarray(MAP, ">f8")),
    "batch_axes.npy": to_npy(MAP[None, None]),
    "channel_axis.npy": to_npy(MAP[..., None]),
    "tiny.npy": to_npy(MAP.astype(float) * 1e-70),
    "huge.npy": to_npy(MAP.astype(float) * 1e70),
    "integers.npy": to_npy(LEVELS.astype(np.int64)),
    "overshoot.npy": to_npy(replace_pixel(-1e-3)),
    "float32.tif": to_image(MAP, "TIFF"),
    "deflated.TIFF": to_image(MAP, "TIFF", compression="tiff_adobe_deflate"),
    "big.tif": to_image(MAP, "TIFF", big_tiff=True),
    "float64.tiff": to_opencv_tiff(MAP.astype(float)),
    "big_endian.tif": to_image((257 * LEVELS.astype(int)).astype(">u2"), "TIFF"),
    "rgb.tif": to_image(np.dstack([LEVELS] * 3), "TIFF"),
    "opaque.png": to_image(np.dstack([LEVELS, WHITE]), "PNG"),
    "in_every_channel.png": to_image(np.dstack([LEVELS] * 4), "PNG"),
}
HUGE_TIFF = b"II*\0" + struct.pack("<IHHHIIHHIII", 8, 2, 256, 4, 1, 30_000, 257, 4, 1, 30_000, 0)
INVALID_FILES = {
    "nan.npy": (to_npy(replace_pixel(np.nan)), "NaN or infinity in 1 of 960"),
    "infinity.tif": (to_image(replace_pixel(np.inf), "TIFF"), "NaN or infinity"),
    "log_density.npy": (to_npy(np.log(MAP / MAP.sum())), "apply `exp`"),
    "log_of_zero.npy": (to_npy(replace_pixel(-np.inf)), "from -inf"),
    "logits.tif": (to_image(20 * MAP - 3, "TIFF"), "from -3 to 17"),
    "z_scores.npy": (to_npy((MAP - MAP.mean()) / MAP.std()), "standardized"),
    "stack.npy": (to_npy(np.stack([MAP] * 5)), r"shape \(5, 24, 40\)"),
    "flat.npy": (to_npy(MAP.ravel()), r"shape \(960,\)"),
    "empty.npy": (to_npy(MAP[:0]), r"shape \(0, 40\)"),
    "pickle.npy": (to_npy(np.array({"map": MAP})), "dtype object"),
    "complex.npy": (to_npy(MAP * 1j), "dtype complex"),
    "truncated.npy": (to_npy(MAP)[:-9], "a complete .npy"),
    "truncated.tif": (to_image(MAP, "TIFF")[:-900], "a complete TIFF"),
    "text.tif": (b"no image", "a complete TIFF"),
    "huge.tif": (HUGE_TIFF, "pixels in width and height"),
    "pages.tif": (
        to_image(MAP, "TIFF", save_all=True, append_images=[Image.fromarray(MAP)]),
        "several pages",
    ),
    "gray_alpha.png": (to_image(np.dstack([WHITE, LEVELS]), "PNG"), "alpha channel"),
    "gray_alpha.tif": (to_image(np.dstack([WHITE, LEVELS]), "TIFF"), "alpha"),
    "white_alpha.tif": (to_image(np.dstack([WHITE] * 3 + [LEVELS]), "TIFF"), "alpha channel"),
    "red_alpha.png": (to_image(np.dstack([WHITE, ~WHITE, ~WHITE, LEVELS]), "PNG"), "alpha channel"),
    "black_alpha.npy": (to_npy(np.dstack([0 * MAP] * 3 + [MAP])), "alpha channel"),
    "colors.npy": (to_npy(np.dstack([MAP, 1 - MAP, MAP])), "a gray map"),
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_read_map_keeps_the_values_up_to_scale(tmp_path, name):
    actual = read_content(tmp_path, name, VALID_FILES[name])
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual / actual.max(), MAP, atol=1 / 500)


@pytest.mark.parametrize("name", ["float32.npy", "tiny.npy", "float32.tif", "float64.tiff"])
def test_read_map_preserves_smallest_floats(tmp_path, name):
    actual = read_content(tmp_path, name, VALID_FILES[name])
    np.testing.assert_allclose(actual / actual.max(), MAP, rtol=1e-6)


@pytest.mark.parametrize("name", INVALID_FILES)
def test_read_map_names_file_and_cause_for_invalid_map(tmp_path, name):
    content, message = INVALID_FILES[name]
    with pytest.raises(AvgazeError, match=message) as raised:
        read_content(tmp_path, name, content)
    assert raised.value.subject == str(tmp_path / name)


@pytest.mark.parametrize("model_output", [MAP[::2, ::2], np.ones((1200, 1920), np.float32)])
def test_encoded_map_is_a_plain_png_to_other_readers(tmp_path, model_output):
    content = encode_map(LEVELS, model_output)
    assert np.array_equal(Image.open(io.BytesIO(content)), LEVELS)
    assert np.array_equal(read_content(tmp_path, "0.png", content, use_model_output=False), LEVELS)
    actual = read_content(tmp_path, "0.png", content)
    assert np.array_equal(actual / actual.max(), model_output)


def test_edited_png_is_read_by_its_pixels(tmp_path):
    image = Image.open(io.BytesIO(encode_map(LEVELS, MAP)))
    image.paste(200, (0, 0, 5, 5))
    image.save(tmp_path / "0.png")
    assert np.array_equal(read_map(tmp_path / "0.png")[1], image)


def test_corrupt_model_output_is_rejected(tmp_path):
    content = bytearray(encode_map(LEVELS, MAP))
    content[-50] ^= 1
    with pytest.raises(AvgazeError, match="corrupt"):
        read_content(tmp_path, "0.png", content)
