"""The identifier of one training run."""

import re
from pathlib import PurePath
from typing import NamedTuple


class RunId(NamedTuple):
    """One fold and seed of an experiment. `seed` is None unless the experiment lists `seeds`."""

    experiment: str
    fold: int = 1
    seed: int | None = None

    @classmethod
    def from_directory(cls, directory: PurePath) -> "RunId | None":
        """Return the run stored in `directory`, or None if its name is not that of a run."""
        if not (match := re.fullmatch(r"fold-([0-9]+)(?:-seed-(-?[0-9]+))?", directory.name)):
            return None
        return cls(directory.parent.name, int(match[1]), int(match[2]) if match[2] else None)

    @property
    def name(self) -> str:
        """The name of the run's directory, such as `fold-1` or `fold-1-seed-2`."""
        return f"fold-{self.fold}" if self.seed is None else f"fold-{self.fold}-seed-{self.seed}"
