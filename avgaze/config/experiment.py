"""The `experiments` section of `params.yaml`. The defaults follow the papers."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from avgaze.config.base import CaseInsensitive, Identifier, Settings
from avgaze.config.model import ModelSettings
from avgaze.core.run_id import RunId

ProtocolName = Literal["standard", "stavis"]
Seed = Annotated[int, Field(ge=0, lt=2**63)]

# The papers' schedule would leave the `fast` model almost untrained.
_FAST_LENGTH_DEFAULTS = {"epochs": 3, "clips_per_segment": 8}
_FAST_OPTIMIZER_DEFAULTS = {
    "batch_size": 8,
    "learning_rate": 0.01,
    "schedule": "cosine",
    "keep": "last",
}


class TrainingSettings(Settings):
    """The optimization schedule and the devices of an experiment."""

    seed: Seed = 0
    epochs: PositiveInt = 50
    batch_size: PositiveInt = 128
    learning_rate: float = Field(default=1e-4, gt=0)
    backbone_rate_factor: float = Field(default=1, gt=0)
    schedule: Annotated[Literal["constant", "cosine"], CaseInsensitive] = "constant"
    clips_per_segment: int = Field(default=1, ge=1, le=1000)
    min_steps: int = Field(default=0, ge=0, le=10**6)
    targets: Annotated[Literal["points", "shipped"], CaseInsensitive] = "points"
    keep: Annotated[Literal["best", "last"], CaseInsensitive] = "best"
    train_on_val: bool = False
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], CaseInsensitive] = "auto"
    devices: PositiveInt = 1
    precision: Annotated[Literal["auto", "float32", "bfloat16"], CaseInsensitive] = "auto"
    cpu_threads: PositiveInt | None = None

    @model_validator(mode="after")
    def _check_keep_policy(self) -> Self:
        if self.train_on_val and self.keep == "best":
            raise ValueError(
                "`keep: last` with `train_on_val`, because no validation videos remain"
            )
        return self

    @model_validator(mode="after")
    def _check_batch_size(self) -> Self:
        if self.batch_size < self.devices:
            raise ValueError("a `batch_size` of at least `devices`, because they split each batch")
        return self


def _check_unique(items: tuple[object, ...]) -> tuple[object, ...]:
    if not items or len(set(items)) < len(items):
        raise ValueError("a non-empty list without duplicates")
    return items


class ExperimentSettings(Settings):
    """One entry under `experiments`: a model, its datasets, its folds and its seeds."""

    runs_of: Identifier | None = None  # Evaluate that experiment's runs instead of training.
    model: ModelSettings
    train: Annotated[tuple[Identifier, ...], AfterValidator(_check_unique)] = ()
    test: Annotated[tuple[Identifier, ...], AfterValidator(_check_unique)] = ()
    test_whole: Annotated[tuple[Identifier, ...], AfterValidator(_check_unique)] = ()
    protocol: Annotated[ProtocolName, CaseInsensitive] = "standard"
    folds: Annotated[tuple[PositiveInt, ...], AfterValidator(_check_unique)] = (1,)
    seeds: Annotated[tuple[Seed, ...], AfterValidator(_check_unique)] | None = None
    training: TrainingSettings = TrainingSettings()

    @model_validator(mode="before")
    @classmethod
    def _apply_model_defaults(cls, values: Any) -> Any:
        match values:
            case {"model": {"name": "fast"}} if isinstance(
                overrides := values.get("training") or {}, dict
            ):
                defaults = _FAST_LENGTH_DEFAULTS | _FAST_OPTIMIZER_DEFAULTS
                if overrides.keys().isdisjoint(_FAST_LENGTH_DEFAULTS):
                    defaults["min_steps"] = 300
                return values | {"training": defaults | overrides}
        return values

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.model.is_trainable and not self.train:
            raise ValueError("a list of datasets under `train`")
        if not self.scored_datasets:
            raise ValueError("a list of datasets under `test`")
        if not set(self.test_whole).isdisjoint(self.train + self.test):
            raise ValueError("datasets under `test_whole` that are not under `train` or `test`")
        if self.model.name == "observers" and self.protocol != "standard":
            raise ValueError(
                "the protocol `standard` for the model `observers`, which needs gaze points"
            )
        if self.seeds and self.training.seed not in (0, *self.seeds):
            raise ValueError("either `seeds` or `training.seed`, not both")
        return self

    @property
    def training_datasets(self) -> tuple[str, ...]:
        """The datasets to train on. Empty for a model without trainable parameters."""
        return self.train if self.model.is_trainable else ()

    @property
    def scored_datasets(self) -> tuple[str, ...]:
        """The datasets under `test` and `test_whole`."""
        return self.test + self.test_whole

    def list_runs(self, name: str) -> list[RunId]:
        """Return a run for each fold and seed. `name` is this experiment's key in params.yaml."""
        return [RunId(name, fold, seed) for fold in self.folds for seed in self.seeds or [None]]

    def get_training_run(self, run: RunId) -> RunId:
        """Return the run whose weights `run` scores, which differs from it under `runs_of`."""
        return run._replace(experiment=self.runs_of or run.experiment)
