"""Reader for binary fixation maps, one per frame: STAViS's `fixMap_*.mat`, or PNG files."""

from typing import Any

import cv2
import numpy as np
import polars as pl
from isal import isal_zlib
from numpy.typing import NDArray

from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.core.errors import AvgazeError
from avgaze.core.input_limits import MAX_SMALL_FILE_BYTES
from avgaze.preprocessing.gaze.releases.matlab import translate_matlab_errors
from avgaze.preprocessing.gaze.schema import VideoExpectations, VideoGaze
from avgaze.preprocessing.media.images import decode_image
from avgaze.preprocessing.sources.layout import FilesByPart, SourceFile, read_files
from avgaze.runtime.sandbox import run_in_sandbox
from avgaze.runtime.sandboxed_parsers import read_matlab_map

_VARIABLE = "eyeMap"
_HEADER_BYTES, _TAG_BYTES = 128, 8
_COMPRESSED_MARKER = b"IM\x0f\0\0\0"  # The end of the header, and the first variable's type.
_MAX_FIXATED_PIXELS = 2000  # Per frame. A map with more is a blurred density map.


def read_video_gaze(_video: str, files: FilesByPart, _declaration: GazeDeclaration) -> VideoGaze:
    """Read one gaze row, with an unknown observer, for each nonzero pixel of each map."""
    frames, pixels, shapes = [], [], []
    matlab_reader = _MatlabMapReader()
    for file, content in read_files(files["gaze"]):
        if file.name.endswith(".mat"):
            fixation_map = matlab_reader(file, content)
        else:
            fixation_map = decode_image(file, content, cv2.IMREAD_GRAYSCALE)
        if fixation_map.dtype.kind == "f" and np.isnan(fixation_map.min()):
            raise AvgazeError(str(file), "a number for each pixel", "NaN", "fetch the file again")
        # The transpose is contiguous for a MATLAB array. OpenCV is seven times as fast as NumPy.
        mask = (
            fixation_map if fixation_map.dtype == np.uint8 else (fixation_map != 0).view(np.uint8)
        ).T
        if (fixated_count := cv2.countNonZero(mask)) > _MAX_FIXATED_PIXELS:
            expected = f"at most {_MAX_FIXATED_PIXELS:,} fixated pixels"
            fix = "fetch the file again; it is not a binary fixation map"
            raise AvgazeError(str(file), expected, f"{fixated_count:,}", fix)
        frames.append(int(file.label) - 1)
        pixels.append(cv2.findNonZero(mask).reshape(-1, 2) if fixated_count else np.empty((0, 2)))
        shapes.append(fixation_map.shape)
    counts = list(map(len, pixels))
    y, x = ((np.concatenate(pixels) + 0.5) / np.repeat(shapes, counts, axis=0)).T
    rows = pl.DataFrame({"frame": np.repeat(frames, counts), "x": x, "y": y})
    return VideoGaze(
        rows.with_columns(observer=pl.lit(None, pl.String)), VideoExpectations(is_normalized=True)
    )


class _MatlabMapReader:
    """A fast reader for many MATLAB files of the same structure.

    SciPy parses the first file. A later file with the same size and prefix differs only in its
    pixels, which are then read directly.
    """

    def __init__(self) -> None:
        self._prefix, self._size = b"", -1
        self._template: NDArray[Any] = np.empty(0)

    def __call__(self, file: SourceFile, content: bytes) -> NDArray[Any]:
        with translate_matlab_errors(str(file), f"the map `{_VARIABLE}`"):
            variables = _decompress_variables(content)
            if len(variables) == self._size and variables.startswith(self._prefix):
                flat = np.frombuffer(
                    variables, self._template.dtype, self._template.size, len(self._prefix)
                )
                return flat.reshape(self._template.shape, order="F")
            fixation_map: NDArray[Any] = run_in_sandbox(
                file, len(content), read_matlab_map, str(file), content, _VARIABLE
            )
        # The pixels are the file's last bytes if the tag before them gives their size.
        prefix = variables[: -fixation_map.nbytes]
        is_last = prefix.endswith(fixation_map.nbytes.to_bytes(4, "little"))
        if is_last and variables.endswith(fixation_map.tobytes("F")):
            self._prefix, self._size, self._template = prefix, len(variables), fixation_map
        return fixation_map


def _decompress_variables(content: bytes) -> bytes:
    """Return the bytes after the header, decompressed if they are one compressed variable."""
    compressed = content[_HEADER_BYTES + _TAG_BYTES :]
    if not content.startswith(
        _COMPRESSED_MARKER + len(compressed).to_bytes(4, "little"), _HEADER_BYTES - 2
    ):
        return content[_HEADER_BYTES:]
    decompressor = isal_zlib.decompressobj()
    variable: bytes = decompressor.decompress(compressed, MAX_SMALL_FILE_BYTES.maximum)
    if not decompressor.eof:
        raise ValueError(
            f"the data is truncated, or exceeds {MAX_SMALL_FILE_BYTES.maximum:,} bytes"
        )
    return variable
