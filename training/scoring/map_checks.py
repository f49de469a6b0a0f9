"""Checks on a sample of each video's maps, before any is scored."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from avgaze.core.errors import AvgazeError, format_list
from avgaze.preprocessing.shards.density import compute_pixel_indices
from avgaze.training.scoring.intervals import estimate_mean
from avgaze.training.scoring.map_files import decode_map, read_model_output, to_float32
from avgaze.training.scoring.prediction_files import read_map_bytes
from avgaze.training.scoring.protocols import StandardScorer, VideoScorer

_MAX_SAMPLE_COUNT = 12  # Maps per video.
_ASPECT_TOLERANCE = 0.05  # On the logarithm of the aspect ratio.
_MIN_NSS_GAIN = 0.5  # The gain from transposing that counts if it is consistent across videos.
# A weak model's transposed maps can win by chance, but stay below this NSS.
_MIN_CONCLUSIVE_NSS = 2


@dataclass(frozen=True)
class _MapSample:
    """Statistics of some maps of one video."""

    scorer: VideoScorer
    size: tuple[int, int]  # Width, height.
    nss: float
    transposed_nss: float
    is_quantized_to_zero: bool  # Whether an 8-bit map is 0 under some gaze.

    @property
    def log_aspect(self) -> float:
        return math.log(self.size[0] / self.size[1])

    @property
    def orientation(self) -> int:
        """1 if map and video are both landscape or both portrait, -1 if they differ, else 0."""
        log_aspects = self.log_aspect, math.log(self.scorer.aspect)
        if min(map(abs, log_aspects)) <= _ASPECT_TOLERANCE:
            return 0
        return 1 if math.prod(log_aspects) > 0 else -1

    @property
    def has_inverse_aspect(self) -> bool:
        error = abs(self.log_aspect + math.log(self.scorer.aspect))
        return self.orientation == -1 and error <= _ASPECT_TOLERANCE


def check_maps(
    directory: Path, scorers: Sequence[VideoScorer], files: Mapping[str, Sequence[Path]]
) -> list[str]:
    """Raise if the maps are transposed, and return warnings."""
    samples = [sample for s in scorers for sample in _sample_maps(s, files[s.video])]
    # A model with a fixed output size resizes portrait and landscape videos to the same shape.
    fixed_sizes = {sample.size for sample in samples if sample.orientation == 1}
    undecided = [sample for sample in samples if sample.size not in fixed_sizes]
    _check_orientation(directory, undecided)
    warnings = []
    if _is_transpose_better(samples):
        warnings.append(f"the maps may be transposed: {_describe_nss(samples)}")
    # Published `stavis` scores come from 8-bit maps too.
    if any(s.is_quantized_to_zero and isinstance(s.scorer, StandardScorer) for s in samples):
        warnings.append(
            "8-bit maps are 0 under some gaze, which worsens kld and ig; "
            "save the model's floats as .npy"
        )
    return warnings


def _check_orientation(directory: Path, samples: Sequence[_MapSample]) -> None:
    transposed = [sample for sample in samples if sample.has_inverse_aspect]
    opposite = [sample for sample in samples if sample.orientation == -1]
    evidence = ""
    if not transposed:
        if sum(sample.transposed_nss - sample.nss for sample in opposite) > 0:
            transposed = opposite
        elif _is_transpose_better(samples):
            transposed = list(samples)
        else:
            return
        evidence = f"; {_describe_nss(transposed)}"
    sizes = (
        f"{s.size[0]}x{s.size[1]} for {s.scorer.video} "
        f"({s.scorer.stored.width}x{s.scorer.stored.height})"
        for s in transposed
    )
    raise AvgazeError(
        directory,
        "maps of shape (height, width)",
        f"transposed maps, as width x height: {format_list(sizes, 3)}{evidence}",
        "transpose the maps or, if they are upright, resize them to the video's aspect ratio",
    )


def _is_transpose_better(samples: Sequence[_MapSample]) -> bool:
    if not samples:
        return False
    nss, transposed_nss = _get_mean_nss(samples)
    if transposed_nss >= max(_MIN_CONCLUSIVE_NSS, 2 * nss):
        return True
    gain = estimate_mean((s.scorer.video, s.transposed_nss - s.nss) for s in samples)
    return transposed_nss - nss > _MIN_NSS_GAIN and gain.low is not None and gain.low > 0


def _get_mean_nss(samples: Sequence[_MapSample]) -> list[float]:
    return list(np.mean([(sample.nss, sample.transposed_nss) for sample in samples], axis=0))


def _describe_nss(samples: Sequence[_MapSample]) -> str:
    nss, transposed_nss = _get_mean_nss(samples)
    return f"NSS on a sample is {nss:.2f}, and {transposed_nss:.2f} after transposing"


def _sample_maps(scorer: VideoScorer, paths: Sequence[Path]) -> Iterator[_MapSample]:
    """Yield a `_MapSample` for each map size. Maps from `avgaze predict` are skipped."""
    by_size: dict[tuple[int, int], list[tuple[float, float, bool]]] = {}
    for index in range(0, len(paths), math.ceil(len(paths) / _MAX_SAMPLE_COUNT) or 1):
        content = read_map_bytes(paths[index])
        points = scorer.dataset.read_points(scorer.video, scorer.frames[index])
        if not len(points) or read_model_output(paths[index], content):
            continue
        stored_values = decode_map(paths[index], content)
        values = to_float32(stored_values)
        if values.min() == values.max():
            continue
        size, mean, deviation = (values.shape[1], values.shape[0]), values.mean(), values.std()
        upright, transposed = (
            values.take(compute_pixel_indices(p, size)) for p in (points, points[:, ::-1])
        )
        by_size.setdefault(size, []).append(
            (
                float((upright.mean() - mean) / deviation),
                float((transposed.mean() - mean) / deviation),
                stored_values.dtype == np.uint8 and not upright.all(),
            )
        )
    for size, rows in by_size.items():
        nss, transposed_nss, zero_fraction = np.mean(rows, axis=0).tolist()
        yield _MapSample(scorer, size, nss, transposed_nss, zero_fraction > 0)
