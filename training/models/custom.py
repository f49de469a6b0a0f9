"""The adapter for a user's own PyTorch module, which `params.yaml` names."""

from pathlib import Path
from typing import override

import torch.nn.functional as F
from torch import Tensor, nn

from avgaze.artifacts.schemas import WeightsOrigin
from avgaze.config.model import CustomModelSettings
from avgaze.core.errors import AvgazeError
from avgaze.core.plugins import load_plugin, translate_plugin_errors
from avgaze.core.workspace import Workspace
from avgaze.filesystem.hashing import hash_file
from avgaze.training.data.inputs import Batch, Inputs
from avgaze.training.models.base import PublishedWeightsLoader, SaliencyNetwork
from avgaze.training.models.losses import compute_kl_divergence, to_density

_FIX = "correct the class; docs/guides/custom-models.md has an example"


class CustomNetwork(SaliencyNetwork):
    """Wraps a user's module as a `SaliencyNetwork`.

    The module declares `inputs`, maps a batch to logits, and may define `loss(logits, batch)`.
    """

    is_compilable = False  # The module may branch on values, or keep state in Python.

    def __init__(self, settings: CustomModelSettings, workspace_root: Path) -> None:
        super().__init__()
        self._file = (workspace_root / settings.file).absolute()
        class_name = settings.network.rpartition(":")[2]
        module_class = load_plugin(self._file, class_name)
        if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
            raise AvgazeError(
                self._file,
                f"{class_name} to be a subclass of torch.nn.Module",
                repr(module_class),
                _FIX,
            )
        self.file_record = {"file": settings.file, "sha256": hash_file(self._file)}
        with translate_plugin_errors(
            self._file, f"{class_name} to be built from `model.arguments`"
        ):
            self.network = module_class(**settings.arguments)
        inputs = getattr(self.network, "inputs", None)
        if not isinstance(inputs, Inputs):
            raise AvgazeError(
                self._file, f"{class_name}.inputs to be an `Inputs` object", repr(inputs), _FIX
            )
        self.inputs = inputs
        for name in ("sound", "flow"):
            is_required, is_set = getattr(inputs, name), getattr(settings, name)
            if is_required != is_set:
                value = str(is_required).lower()
                raise AvgazeError(
                    f"params.yaml: model.{name}",
                    f"{value}, because {class_name}.inputs.{name} is {is_required}",
                    str(is_set).lower(),
                    f"set `{name}: {value}` under `model`, or change {class_name}.inputs",
                )
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise AvgazeError(
                self._file,
                f"at least 1 trainable parameter in {class_name}",
                "0 parameters with requires_grad=True",
                _FIX,
            )

    def forward(self, batch: Batch) -> Tensor:
        """Return the module's logits as (batch, 1, height, width), at the density's size."""
        with translate_plugin_errors(self._file, "`forward` to run"):
            # Omit the target, so that the module cannot return it as its prediction.
            logits = self.network({name: batch[name] for name in batch if name != "density"})
        shape, clip_count = tuple(getattr(logits, "shape", ())), len(batch["frame"])
        if not isinstance(logits, Tensor) or shape[:-2] not in ((clip_count,), (clip_count, 1)):
            expected = f"`forward` to return a tensor of shape ({clip_count}, height, width)"
            raise AvgazeError(self._file, expected, str(shape or type(logits).__name__), _FIX)
        size = (self.inputs.map_size or self.inputs.size)[::-1]
        return F.interpolate(
            logits.float().reshape(clip_count, 1, *shape[-2:]), size, mode="bilinear"
        )

    @override
    def predict(self, batch: Batch) -> Tensor:
        return to_density(self(batch))

    @override
    def compute_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        logits = self(batch)
        with translate_plugin_errors(self._file, "`loss` to return a tensor"):
            custom_loss = getattr(self.network, "loss", None)
            loss = (
                custom_loss(logits[:, 0], batch)
                if custom_loss
                else compute_kl_divergence(logits, batch["density"])
            )
            return loss.mean(), to_density(logits.detach())

    @override
    def backward(self, loss: Tensor) -> None:
        with translate_plugin_errors(self._file, "the backward pass to run"):
            loss.backward()

    @override
    def load_starting_weights(
        self, load_published_weights: PublishedWeightsLoader
    ) -> dict[str, WeightsOrigin]:
        return {}


def find_model_workspace(file_record: dict[str, str], run_directory: Path) -> Path:
    """Return the root of the workspace that has the model file with the digest in `file_record`.

    The current workspace and the run's are searched. A run contains no code, so loading a run from
    someone else executes only files that the user already has.
    """
    name, digest = file_record["file"], file_record["sha256"]
    actual = "no such file in the current workspace or in the run's"
    for workspace in filter(
        None, map(Workspace.find_nearest, (Path.cwd(), run_directory.resolve()))
    ):
        file = workspace.root / name
        if ".." not in file.parts and file.is_relative_to(workspace.root) and file.is_file():
            if (actual_digest := hash_file(file)) == digest:
                return workspace.root
            actual = f"a changed file, with SHA-256 {actual_digest[:8]}"
    expected = f"{name} in the workspace, with SHA-256 {digest[:8]} as in training"
    raise AvgazeError(run_directory, expected, actual, "restore the file, or train the run again")
