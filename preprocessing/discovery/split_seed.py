"""The choice of a split seed for a new dataset."""

from collections import Counter
from collections.abc import Sequence

from avgaze.config.dataset import SplitSettings
from avgaze.preprocessing.splits.assignment import ROLES, assign_roles

_SEED_CANDIDATE_COUNT = 100


def choose_split_seed(videos: Sequence[str]) -> int:
    """Return a split seed that leaves no role of any fold empty if possible, with even folds."""

    def measure_imbalance(seed: int) -> tuple[int, int]:
        split = SplitSettings(seed=seed)
        sizes = Counter(row[1:] for row in assign_roles(videos, split, ()))
        folds = range(1, split.folds + 1)
        # Training works without validation videos, so an empty validation set costs least.
        empty_role_penalty = sum(
            1 if role == "val" else 10 for fold in folds for role in ROLES if not sizes[fold, role]
        )
        return empty_role_penalty, max(sizes[fold, "test"] + sizes[fold, "val"] for fold in folds)

    return min(range(_SEED_CANDIDATE_COUNT), key=measure_imbalance)
