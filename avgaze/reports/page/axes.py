"""Axes that end on round numbers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class PlotAxis:
    """A linear axis from its first tick to its last."""

    ticks: tuple[float, ...]

    @classmethod
    def from_values(
        cls, values: Iterable[float], *, min_step: float = 1e-3, max_tick_count: int = 7
    ) -> PlotAxis:
        """Return an axis that covers `values`, with ticks at least `min_step` apart."""
        numbers = list(values) or [0]
        low, high = min(numbers), max(numbers)
        approximate_step = max((high - low) / 5, min_step)
        unit = 10 ** math.floor(math.log10(approximate_step))
        for step in (n * unit for n in (1, 2, 5, 10, 20) if n * unit >= approximate_step):
            first = math.floor(low / step)
            last = max(math.ceil(high / step), first + 1)
            if last - first < max_tick_count:
                break
        return cls(tuple(round(n * step, 9) for n in range(first, last + 1)))

    def to_percent(self, value: float) -> float:
        """Return the position of `value` as a percentage of the axis length."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 1)
