"""Published scores, and the selection of those that are comparable with avgaze's."""

import csv
from collections.abc import Collection
from pathlib import Path

PUBLISHED_FILE = Path(__file__).with_name("published.csv")
UNSTATED_PROTOCOL = "unstated"
_DEFAULT_SETS = ("ning-2", "later-models", "bak-2", "bak-3")


def read_published_rows(
    sets: Collection[str] | None, datasets: Collection[str], protocol: str
) -> list[dict[str, str]]:
    """Return the rows of `sets` for `datasets` whose protocol is `protocol` or unstated."""
    with PUBLISHED_FILE.open(encoding="utf-8", newline="") as file:
        return [
            row
            for row in csv.DictReader(file)
            if row["set"] in (_DEFAULT_SETS if sets is None else sets)
            and row["dataset"] in datasets
            and row["protocol"] in (protocol, UNSTATED_PROTOCOL)
        ]
