"""Reading, writing and checking weight files, including those from Hugging Face."""

import os
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load_file, save
from torch import Tensor, nn

from avgaze.artifacts.manifest import MANIFEST_NAME, read_manifest
from avgaze.artifacts.schemas import RunManifest, WeightsManifest, WeightsOrigin
from avgaze.core.errors import AvgazeError, format_list
from avgaze.core.tls_errors import describe_certificate_error, get_certificate_fix
from avgaze.filesystem.atomic import detect_corruption, write_atomically
from avgaze.filesystem.hashing import hash_file

WEIGHTS_FILE_NAME = "model.safetensors"
LAYOUT_FIX = (
    "use the published checkpoint file; docs/reference/models.md lists the supported layouts"
)
RANDOM_WEIGHTS_RECORD: WeightsOrigin = {"name": "random", "is_the_papers": False}
IMAGENET_RESNET50: WeightsOrigin = {
    "name": "imagenet",
    "is_the_papers": False,
    "repository": "timm/resnet50.a1_in1k",
    "file": "model.safetensors",
    "sha256": "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
}


def read_weights[M: (RunManifest, WeightsManifest)](
    directory: Path, schema: type[M], *, producer_command: str
) -> tuple[dict[str, Tensor], M]:
    """Return the tensors in `directory`, checked against its manifest, and that manifest.

    Errors suggest `producer_command` as the way to create the files.
    """
    manifest = read_manifest(directory / MANIFEST_NAME, schema, producer_command=producer_command)
    path, digest = directory / WEIGHTS_FILE_NAME, manifest["outputs"][WEIGHTS_FILE_NAME]
    if not path.is_file() or detect_corruption(path, digest):
        expected = f"SHA-256 {digest[:8]}, from `outputs` in {MANIFEST_NAME}"
        actual = f"SHA-256 {hash_file(path)[:8]}" if path.is_file() else "no such file"
        raise AvgazeError(path, expected, actual, f"run `{producer_command}`")
    return load_file(path), manifest


def write_weights(
    tensors: Mapping[str, Tensor], directory: Path, metadata: dict[str, str] | None = None
) -> None:
    """Write `tensors` and `metadata` to model.safetensors in `directory`, atomically."""
    # Clone, because safetensors rejects tensors that share memory, as tied weights do.
    content = save({name: t.cpu().contiguous().clone() for name, t in tensors.items()}, metadata)
    with write_atomically(directory / WEIGHTS_FILE_NAME) as temporary_path:
        temporary_path.write_bytes(content)


def get_loadable_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the state dict without `num_batches_tracked`, which published checkpoints lack."""
    return {k: v for k, v in module.state_dict().items() if not k.endswith("num_batches_tracked")}


def load_weights_into(
    module: nn.Module, weights: Mapping[str, Tensor], subject: str | Path
) -> None:
    """Copy `weights` into `module`, ignoring extra keys. `subject` names them in errors."""
    expected_tensors = get_loadable_tensors(module)
    check_shapes(
        {name: tensor.shape for name, tensor in expected_tensors.items()}, weights, subject
    )
    for name, tensor in expected_tensors.items():
        tensor.copy_(weights[name])


def check_shapes(
    shapes: Mapping[str, tuple[int, ...]], weights: Mapping[str, Tensor], subject: str | Path
) -> None:
    """Raise an `AvgazeError` unless `weights` has every key of `shapes`, with that shape."""
    if missing := [name for name in shapes if name not in weights]:
        raise AvgazeError(
            subject,
            f"the keys {format_list(missing, 4)}",
            f"{len(weights):,} keys, without those",
            LAYOUT_FIX,
        )
    for name, shape in shapes.items():
        if weights[name].shape != shape:
            actual = str(tuple(weights[name].shape))
            raise AvgazeError(subject, f"{name} with shape {tuple(shape)}", actual, LAYOUT_FIX)


def load_hub_weights(record: WeightsOrigin, setting: str) -> dict[str, Tensor]:
    """Return the tensors of the Hugging Face file in `record`. See `fetch_hub_file`."""
    return load_file(fetch_hub_file(record, setting))


def fetch_hub_file(record: WeightsOrigin, setting: str) -> Path:
    """Return the path of the file in `record`, after checking its SHA-256.

    The file is downloaded only if Hugging Face's cache lacks it. `setting` is the name of the
    setting that requested it, for error messages.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, file, sha256 = record["repository"], record["file"], record["sha256"]
    path = try_to_load_from_cache(repository, file)
    try:
        path = path if isinstance(path, str) else hf_hub_download(repository, file)
    except Exception as error:  # The hub client and its HTTP library raise many types.
        if rejection := describe_certificate_error(error):
            expected = "these weights from huggingface.co"
            raise AvgazeError(repository, expected, rejection, get_certificate_fix()) from None
        raise AvgazeError(
            repository,
            "these weights from huggingface.co or its local cache",
            str(error).splitlines()[0],
            f"run `hf download {repository}` with network access, or set `{setting}: random`",
        ) from None
    if (actual := hash_file(Path(path))) != sha256:
        raise AvgazeError(
            path, f"SHA-256 {sha256}", f"SHA-256 {actual}", "delete the file and train again"
        )
    return Path(path)
