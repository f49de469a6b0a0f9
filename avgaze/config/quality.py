"""The thresholds of `avgaze check`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The thresholds beyond which `avgaze check` warns."""

    max_loss: float = 0.25  # Fraction of rows that are missing or outside the frame.
    max_empty: float = 0.1  # Fraction of frames without gaze.
    min_agreement: float = 0.5  # Agreement between observers, as NSS.
