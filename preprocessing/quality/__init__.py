"""Dataset quality checks: gaze loss, empty frames, audio, observer agreement and alignment."""

from avgaze.config.quality import Limits
from avgaze.preprocessing.quality.alignment.findings import Finding
from avgaze.preprocessing.quality.dataset import check_dataset
from avgaze.preprocessing.quality.result import DatasetCheck

__all__ = ["DatasetCheck", "Finding", "Limits", "check_dataset"]
