"""The directory layout of a workspace."""

import os
from dataclasses import dataclass
from pathlib import Path

from avgaze.core.errors import AvgazeError
from avgaze.core.run_id import RunId

PACKAGE_DIRECTORY = Path(__file__).parent.parent

# Directories relative to the workspace's root, as dvc.yaml and manifests spell them.
CODE_DIRECTORY = "code"
FLOW_DIRECTORY = "data/flow"
PINS_DIRECTORY = "pins"
PRESET_DIRECTORY = "presets"
PROVENANCE_DIRECTORY = "provenance"
QUALITY_DIRECTORY = "data/checks"
RAW_DIRECTORY = "data/raw"
RECEIPT_DIRECTORY = "data/receipts"
REPORT_DIRECTORY = "reports"
RUN_DIRECTORY = "runs"
SHARD_DIRECTORY = "data/shards"
TABLE_DIRECTORY = "reports/tables"
WEIGHTS_DIRECTORY = "data/weights"

REPORT_OUTPUTS = ("index.html", "citations.bib", "openlineage.jsonl", "croissant")
TABLE_SUFFIXES = (".md", ".csv", ".tex", ".json")


def is_url(location: str) -> bool:
    """Return whether `location` is an HTTP or HTTPS URL."""
    return location.startswith(("http://", "https://"))


def is_offline(variable: str = "AVGAZE_OFFLINE") -> bool:
    """Return whether the environment `variable` disables network access."""
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no")


@dataclass(frozen=True)
class Workspace:
    """A directory that contains `params.yaml`, with the paths of its inputs and outputs."""

    root: Path

    @classmethod
    def find_nearest(cls, start: Path) -> "Workspace | None":
        """Return the nearest workspace at or above `start`, if there is one."""
        for directory in (start, *start.parents):
            if (workspace := cls(directory)).params_path.is_file():
                return workspace
        return None

    @classmethod
    def find_current(cls, start: Path | None = None) -> "Workspace":
        """Return the workspace that contains `start` (default: the working directory), or raise."""
        directory = start or Path.cwd()
        if workspace := cls.find_nearest(directory):
            return workspace
        raise AvgazeError(
            directory,
            "a workspace, which has params.yaml in this directory or a parent directory",
            "no params.yaml",
            "change to a workspace, or create one with `avgaze init DIR`",
        )

    @property
    def is_checkout(self) -> bool:
        """Whether this workspace is avgaze's own source checkout."""
        return self.root.resolve() == PACKAGE_DIRECTORY.resolve().parent

    @property
    def params_path(self) -> Path:
        """The settings file."""
        return self.root / "params.yaml"

    @property
    def declaration_directory(self) -> Path:
        """The directory of the workspace's dataset declarations."""
        return self.root / "flows" / "datasets"

    @property
    def state_directory(self) -> Path:
        """The directory of locks, caches and checkpoints, which git and DVC do not track."""
        return self.root / ".avgaze"

    @property
    def frame_cache_directory(self) -> Path:
        """The directory of the decoded frames that the data loaders share."""
        return self.state_directory / "frames"

    @property
    def settings_check_path(self) -> Path:
        """The output file of the `check-settings` stage."""
        return self.root / "data" / "checked.txt"

    @property
    def shared_source_directory(self) -> Path | None:
        """The directory named by `AVGAZE_SOURCES`, if that is set."""
        # A relative path is resolved against the root, where DVC runs the stages.
        directory = os.environ.get("AVGAZE_SOURCES")
        return self.root / Path(directory).expanduser() if directory else None

    def get_incomplete_marker_path(self, dataset: str) -> Path:
        """Return the file that exists while `avgaze add` has yet to complete the declaration."""
        return self.declaration_directory / f".{dataset}.incomplete"

    def get_lock_path(self, name: str) -> Path:
        """Return the lock file of a stage or shared resource."""
        return self.state_directory / "locks" / name

    def get_scratch_directory(self, stage: str) -> Path:
        """Return the directory for a stage's temporary files."""
        return self.state_directory / "scratch" / stage

    def get_task_cache_directory(self, stage: str) -> Path:
        """Return the directory of a stage's cached task results."""
        return self.state_directory / "work" / stage

    def get_checkpoint_directory(self, stage: str) -> Path:
        """Return the directory of the checkpoints from which a training stage resumes."""
        return self.state_directory / "checkpoints" / stage

    def get_job_directory(self, name: str) -> Path:
        """Return the directory of a job array's state."""
        return self.state_directory / "jobs" / name

    def get_verification_marker_path(self, stage: str) -> Path:
        """Return the file that records that a stage's outputs matched their manifest."""
        return self.state_directory / "verified" / stage

    def get_raw_directory(self, source: str) -> Path:
        """Return the directory of a source's original files."""
        return self.root / RAW_DIRECTORY / source

    def get_pins_path(self, dataset: str) -> Path:
        """Return the file that pins the checksums of a dataset's downloads."""
        return self.root / PINS_DIRECTORY / f"{dataset}.json"

    def get_receipt_path(self, dataset: str) -> Path:
        """Return the file in which `fetch` lists a dataset's source files."""
        return self.root / RECEIPT_DIRECTORY / f"{dataset}.json"

    def get_shard_directory(self, dataset: str) -> Path:
        """Return the output directory of `ingest`."""
        return self.root / SHARD_DIRECTORY / dataset

    def get_flow_directory(self, dataset: str) -> Path:
        """Return the output directory of `optical-flow`."""
        return self.root / FLOW_DIRECTORY / dataset

    def get_weights_directory(self, name: str) -> Path:
        """Return the directory of a set of converted pretrained weights."""
        return self.root / WEIGHTS_DIRECTORY / name

    def get_weight_pins_path(self, name: str) -> Path:
        """Return the file that pins the checksum of downloaded pretrained weights."""
        return self.root / PINS_DIRECTORY / "weights" / f"{name}.json"

    def get_run_directory(self, run: RunId) -> Path:
        """Return the directory of a run's checkpoint and scores."""
        return self.root / RUN_DIRECTORY / run.experiment / run.name

    def get_table_path(self, name: str, suffix: str) -> Path:
        """Return a table of scores in the format `suffix`, one of `TABLE_SUFFIXES`."""
        return self.root / TABLE_DIRECTORY / f"{name}{suffix}"

    def get_quality_path(self, dataset: str) -> Path:
        """Return the output file of the `check` stage."""
        return self.root / QUALITY_DIRECTORY / f"{dataset}.json"

    def get_preview_directory(self, dataset: str) -> Path:
        """Return the default output directory of `preview`."""
        return self.root / "data" / "previews" / dataset

    def get_report_path(self, name: str) -> Path:
        """Return the path of `name`, one of `REPORT_OUTPUTS`."""
        return self.root / REPORT_DIRECTORY / name

    def get_provenance_path(self, stage: str) -> Path:
        """Return the file that records when and where a stage ran."""
        return self.root / PROVENANCE_DIRECTORY / f"{stage}.json"
