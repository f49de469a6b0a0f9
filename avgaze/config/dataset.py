"""The `datasets` section of `params.yaml`: settings that change stored data."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from avgaze.config.base import Settings
from avgaze.config.declaration import PublishedFolds


class SplitSettings(Settings):
    """How videos are split: published folds, seeded random folds, or one listed fold."""

    folds: int = Field(default=3, ge=2, le=100)
    seed: int = 0
    test: tuple[str, ...] | None = None
    val: tuple[str, ...] | None = None
    val_share: float = Field(default=0.15, ge=0, lt=1)
    not_copies: tuple[Annotated[tuple[str, ...], Field(min_length=2)], ...] = ()

    @model_validator(mode="after")
    def _check_video_lists(self) -> Self:
        if self.test is None and self.val is not None:
            raise ValueError("a `test` list when `val` is set")
        if self.test is not None and "folds" in self.model_fields_set:
            raise ValueError("either `folds` or a `test` list, not both; `test` defines one fold")
        return self

    def count_folds(self, published: PublishedFolds | None) -> int:
        """Return the number of folds, given the dataset's `published` folds if it has any."""
        if self.test is not None:
            return 1
        return len(published.test) if published else self.folds


class FrameSettings(Settings):
    """The resolution and JPEG quality of stored frames."""

    max_height: int = Field(default=256, ge=16, le=4320)
    jpeg_quality: int = Field(default=85, ge=1, le=100)


class DatasetSettings(Settings):
    """One entry under `datasets`."""

    videos: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    variant: str | None = None
    frames: FrameSettings = FrameSettings()
    split: SplitSettings = SplitSettings()
