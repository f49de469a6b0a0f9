"""Dataset declarations: where a source stores its videos and gaze, and how to read them."""

from itertools import takewhile
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, StringConstraints, model_validator

from avgaze.config.base import CaseInsensitive, Identifier, Settings
from avgaze.config.gaze_declaration import GazeDeclaration, SourcePath

SourcePart = Literal[
    "videos", "frames", "sound", "maps", "gaze", "gaze_notes", "fold_lists", "video_archives"
]
FindingKind = Literal["time_shift", "offset", "flip_x", "flip_y", "scale", "outside"]
FileDigest = Annotated[str, StringConstraints(pattern=r"^sha256:[0-9a-f]{16}$")]
# These fields document a dataset and do not affect its stored data.
DESCRIPTIVE_FIELDS = {"size", "sound_note", "quirks", "evidence", "creator"}
# Placeholder in `gaze.file` or `gaze.files` for a path that is recorded only on this machine.
LOCAL_GAZE_PATTERN = "gaze/{local}"


def _wrap_scalar(value: object) -> object:
    return [value] if isinstance(value, str | dict) else value


class DownloadDeclaration(Settings):
    """A file to download, the parts of the source that it contains, and its mirrors."""

    file: SourcePath
    holds: tuple[SourcePart, ...]
    urls: tuple[Annotated[str, StringConstraints(pattern=r"^https?://")], ...] = ()
    by_hand: str | None = None
    md5: str | None = None


class PublishedFolds(Settings):
    """A dataset's published folds. Each trains on the videos that it neither tests nor excludes."""

    test: tuple[tuple[str, ...], ...] = Field(min_length=1)
    never_tested: tuple[str, ...] = ()
    always_tested: tuple[str, ...] = ()
    left_out: dict[PositiveInt, tuple[str, ...]] = {}

    @property
    def videos(self) -> list[str]:
        """The sorted names of all videos in the folds."""
        return sorted(set().union(*self.test, self.never_tested, self.always_tested))

    def get_split(self, fold: int) -> dict[str, list[str]]:
        """Return the `train` and `test` videos of `fold`, which is numbered from 1."""
        test = {*self.test[fold - 1], *self.always_tested}
        train = set(self.videos) - test - set(self.left_out.get(fold, ()))
        return {"train": sorted(train), "test": sorted(test)}


class SimulationSettings(Settings):
    """The size and random seed of a simulated dataset."""

    videos: int = Field(ge=1, le=999)
    frames: int = Field(ge=1, le=10_000)
    observers: int = Field(ge=1, le=100)
    seed: int = Field(default=0, ge=0)


class Organization(Settings):
    """A dataset creator that is an organization rather than a person."""

    organization: str


class Declaration(Settings):
    """The contents of a dataset's declaration file."""

    title: str = ""
    source: Identifier
    upstream: str | None = None
    simulation: SimulationSettings | None = None
    terms: str = "not stated"
    citation: str = "none"
    creator: Annotated[tuple[str | Organization, ...], BeforeValidator(_wrap_scalar)] = ()
    shareable: bool = True  # Whether its terms allow redistribution.
    downloads: tuple[DownloadDeclaration, ...] = ()

    videos: SourcePath | None = None
    frames: SourcePath | None = None
    fps: float | None = Field(default=None, gt=0)
    sound: SourcePath | None = None
    heard: bool = True
    maps: SourcePath | None = None
    video_archives: SourcePath | None = None
    gaze: GazeDeclaration
    sigma: float = Field(default=0.03, ge=0.002, le=0.5)
    sigma_degrees: float | None = Field(default=None, gt=0, le=20)  # Replaces `sigma`.
    accept_damage: tuple[str, ...] = ()  # Corrupt videos to use as far as they decode.
    accept_findings: tuple[Annotated[FindingKind, CaseInsensitive], ...] = ()
    # Digests, because the declaration is committed to git and a file name may identify a person.
    accept_unusable_files: tuple[FileDigest, ...] = ()
    without: tuple[str, ...] = ()  # Videos to exclude.

    n_videos: PositiveInt | None = None
    video_names: dict[str, str] = {}
    look_alikes: tuple[tuple[str, ...], ...] = ()
    folds: PublishedFolds | None = None
    fold_lists: SourcePath | None = None

    variant: str | None = None  # The selected key of `variants`.
    variants: dict[Identifier, dict[str, Any] | None] = {}

    size: str = ""
    sound_note: str = ""
    quirks: tuple[str, ...] = ()
    evidence: str = ""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not (self.videos or self.frames):
            raise ValueError("a path pattern under `videos` or `frames`")
        if self.downloads and not (self.upstream and "{video}" in (self.videos or "{video}")):
            raise ValueError("`upstream`, and {video} in `videos`, when `downloads` is set")
        if self.sigma_degrees and (
            "sigma" in self.model_fields_set or not self.gaze.uses_recordings
        ):
            raise ValueError(
                "either `sigma` or `sigma_degrees`, which needs gaze tables or tracker exports"
            )
        for part in ("frames", "maps"):
            if not all(
                placeholder in self.patterns.get(part, placeholder)
                for placeholder in ("{video}", "{frame}")
            ):
                raise ValueError(f"{{video}} and {{frame}} in `{part}`")
        return self

    @property
    def patterns(self) -> dict[SourcePart, str]:
        """The path pattern of each source part, in the order in which paths are matched."""
        patterns: dict[SourcePart, str | None] = {
            "gaze": self.gaze.pattern,
            "gaze_notes": self.gaze.notes,
            "maps": self.maps,
            "frames": self.frames,
            "sound": self.sound,
            "fold_lists": self.fold_lists,
            "video_archives": self.video_archives,
            "videos": self.videos,
        }
        return {part: pattern for part, pattern in patterns.items() if pattern}

    @property
    def source_paths(self) -> list[str]:
        """The files and directories in the source that contain every match of the patterns."""
        is_literal = (
            self.gaze.file not in (None, LOCAL_GAZE_PATTERN) and not self.gaze.has_file_per_video
        )
        return [
            pattern if is_literal and part == "gaze" else get_literal_prefix(pattern)
            for part, pattern in self.patterns.items()
        ]

    @property
    def is_user_dataset(self) -> bool:
        """Whether the dataset is the user's own, rather than published or simulated."""
        return self.upstream is None and self.simulation is None

    @property
    def has_private_paths(self) -> bool:
        """Whether a user chose the file names, even if the declaration has an `upstream`."""
        return not (self.downloads or self.simulation)


def get_literal_prefix(pattern: str) -> str:
    """Return the path components of `pattern` before the first one with a wildcard."""
    return str(PurePosixPath(*takewhile(set("*?[{").isdisjoint, PurePosixPath(pattern).parts)))
