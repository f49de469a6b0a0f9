"""The `tables` section of `params.yaml`."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from avgaze.config.base import CaseInsensitive, Identifier, Settings

MetricName = Literal[
    "cc", "nss", "sim", "auc_judd", "sauc", "kld", "auc_borji", "ig", "chi2", "ncc"
]
PublishedScoreSet = Literal["ning-1", "ning-2", "later-models", "bak-1", "bak-2", "bak-3"]


def _normalize_rows(rows: object) -> object:
    if not isinstance(rows, dict) or len({isinstance(row, dict) for row in rows.values()}) > 1:
        raise ValueError(
            "all rows as `label: experiment`, or all rows as `label: {heading: experiment}`"
        )
    return {label: row if isinstance(row, dict) else {"": row} for label, row in rows.items()}


class TableSettings(Settings):
    """One entry under `tables`: the experiments, datasets and metrics of a table of scores."""

    title: str = ""
    # Row label -> column heading -> experiment. The heading is "" in a table without headings.
    rows: Annotated[dict[str, dict[str, Identifier]], BeforeValidator(_normalize_rows)] = Field(
        min_length=1
    )
    datasets: tuple[Identifier, ...] = ()
    pooled: bool = False
    metrics: tuple[Annotated[MetricName, CaseInsensitive], ...] = Field(
        default=("cc", "nss", "auc_judd", "sauc", "sim"), min_length=1
    )
    compare_with: Identifier | None = None
    published: tuple[PublishedScoreSet, ...] | None = None

    @model_validator(mode="after")
    def _check_compare_with(self) -> Self:
        if self.compare_with and self.compare_with not in self.experiments:
            raise ValueError("one of the rows' experiments for `compare_with`")
        return self

    @property
    def experiments(self) -> list[str]:
        """The distinct experiments in `rows`, in order."""
        return list(dict.fromkeys(name for row in self.rows.values() for name in row.values()))
