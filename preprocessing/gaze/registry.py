"""The gaze reader for each value of `gaze.reader` in a declaration.

To support the format of a published dataset, add a module to `releases/` with a function that
matches one of the protocols below. Register it here, and add its name to `ReaderName` in
`avgaze.config.gaze_declaration`. Tables and tracker exports all use the reader in `studies/`, so a
new tracker format goes in `trackers/` or `dialects/` instead.

The dataset's BibTeX entry goes in avgaze/reports/exports/references.yaml.
"""

from pathlib import Path
from typing import Protocol

from avgaze.config.gaze_declaration import GazeDeclaration
from avgaze.core.errors import AvgazeError, format_list
from avgaze.preprocessing.gaze.releases import (
    coutrot,
    diem,
    fixation_maps,
    summe_etmd,
    ucf_sports,
    video_database,
)
from avgaze.preprocessing.gaze.schema import (
    GazeFile,
    SharedGaze,
    VideoExpectations,
    VideoGaze,
)
from avgaze.preprocessing.gaze.studies.reader import read_study_gaze
from avgaze.preprocessing.sources.inventory import SourceInventory
from avgaze.preprocessing.sources.layout import FilesByPart


class SingleFileReader(Protocol):
    """A reader for a release that stores the gaze of all videos in one file."""

    def __call__(self, path: Path, declaration: GazeDeclaration, /) -> GazeFile:
        """Read the file at `path`."""
        ...


class PerVideoReader(Protocol):
    """A reader for a release that has separate gaze files for each video."""

    def __call__(
        self, video: str, files: FilesByPart, declaration: GazeDeclaration, /
    ) -> VideoGaze:
        """Read the gaze of `video` from `files`, which include the source's shared files."""
        ...


SINGLE_FILE_READERS: dict[str, SingleFileReader] = {
    "coutrot": coutrot.read_gaze_file,
    "summe_etmd": summe_etmd.read_gaze_file,
    "video_database": video_database.read_gaze_file,
}
# These names must also be in `PER_VIDEO_READER_NAMES` in `avgaze.config.gaze_declaration`.
PER_VIDEO_READERS: dict[str, PerVideoReader] = {
    "diem": diem.read_video_gaze,
    "fixation_maps": fixation_maps.read_video_gaze,
    "ucf_sports": ucf_sports.read_video_gaze,
}


def get_reader_module(declaration: GazeDeclaration) -> str:
    """Return the name of the module that reads the gaze of `declaration`, for cache keys."""
    if declaration.uses_recordings:
        return read_study_gaze.__module__
    readers = PER_VIDEO_READERS if declaration.has_file_per_video else SINGLE_FILE_READERS
    return readers[declaration.reader].__module__


def read_shared_gaze(inventory: SourceInventory) -> SharedGaze:
    """Read the gaze files that all videos of `inventory` share, and group the rows by video."""
    declaration = inventory.source.declaration.gaze
    if declaration.has_file_per_video:
        return SharedGaze()
    if declaration.uses_recordings:
        return read_study_gaze(inventory)
    path = Path(inventory.shared_files["gaze"][0].path)
    gaze = SINGLE_FILE_READERS[declaration.reader](path, declaration)
    if ("frame" if declaration.clock == "frame" else "time_ms") not in gaze.rows.columns:
        expected = f"the columns for the declared clock `{declaration.clock}`"
        fix = "set `gaze.clock` in the declaration to frame, picture or container"
        raise AvgazeError(path, expected, f"the columns {format_list(gaze.rows.columns)}", fix)
    return _group_by_video(gaze, inventory)


def _group_by_video(gaze: GazeFile, inventory: SourceInventory) -> SharedGaze:
    resolve_name = inventory.source.layout.resolve_video_name
    groups = gaze.rows.partition_by("video", as_dict=True, include_key=False)
    unnamed_row_count = len(groups.pop((None,), ()))
    videos = {
        resolve_name(video): VideoGaze(rows, gaze.expectations.get(video, VideoExpectations()))
        for (video,), rows in groups.items()
    }
    unpresented_videos = set(map(resolve_name, gaze.unpresented_videos))
    return SharedGaze(
        videos={video: videos[video] for video in inventory.videos if video in videos},
        skipped_row_counts={
            video: video_gaze.rows.height
            for video, video_gaze in videos.items()
            if video not in inventory.videos
        },
        unnamed_row_count=unnamed_row_count,
        interpretations=gaze.interpretations,
        unpresented_videos=tuple(sorted(unpresented_videos.intersection(inventory.videos))),
    )
