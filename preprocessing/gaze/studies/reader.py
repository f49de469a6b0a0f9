"""The gaze reader for tables, tracker exports and custom reader functions."""

from functools import cached_property
from pathlib import Path

import polars as pl

from avgaze.core.errors import AvgazeError
from avgaze.filesystem.hashing import hash_file
from avgaze.preprocessing.gaze.presentations.segmentation import Presentation
from avgaze.preprocessing.gaze.recording import FloatPair, format_option
from avgaze.preprocessing.gaze.schema import GazeSource, SharedGaze, VideoExpectations, VideoGaze
from avgaze.preprocessing.gaze.studies.assembly import compute_sigma
from avgaze.preprocessing.gaze.studies.inference import HeadersByVideo
from avgaze.preprocessing.gaze.studies.interpretation import (
    StudyInterpretation,
    interpret_presentations,
)
from avgaze.preprocessing.gaze.studies.study import Study, read_study
from avgaze.preprocessing.gaze.studies.unusable_files import compute_file_id
from avgaze.preprocessing.gaze.studies.video_headers import probe_videos
from avgaze.preprocessing.media.probe import VideoHeader
from avgaze.preprocessing.sources.inventory import SourceInventory


class StudyReader:
    """Reads a dataset's gaze files and matches them to its videos. Each step runs once, lazily."""

    def __init__(self, inventory: SourceInventory) -> None:
        self.inventory, source = inventory, inventory.source
        self.declaration = source.declaration
        # The marker outlives a killed `add`, whose missing keys must not get default values.
        marker_path = source.workspace.get_incomplete_marker_path(source.dataset)
        self.is_new_declaration = marker_path.exists()
        self.files = {
            source_file.name: Path(source_file.path)
            for source_file in inventory.shared_files["gaze"]
        }

    @cached_property
    def study(self) -> Study:
        """The parsed gaze files."""
        videos = {*self.inventory.known_videos, *self.inventory.videos}
        root = self.inventory.source.workspace.root
        return read_study(self.files, self.declaration.gaze, videos, root)

    @cached_property
    def _probe_results(self) -> dict[str, VideoHeader | AvgazeError]:
        return probe_videos(self.inventory)

    @cached_property
    def headers(self) -> HeadersByVideo:
        """The headers of the readable videos.

        A corrupt video fails later in its own task, so the other videos' results are still cached.
        """
        results = self._probe_results.items()
        return {video: result for video, result in results if isinstance(result, VideoHeader)}

    def require_readable_videos(self) -> None:
        """Raise the error of the first video that could not be probed, if any."""
        for result in self._probe_results.values():
            if isinstance(result, AvgazeError):
                raise result

    def get_video_size(self, video: str) -> FloatPair:
        """Return the display width and height of `video`."""
        if video not in self.headers:
            raise AvgazeError(
                self.inventory.source.dataset,
                "video files outside an archive, because converting this gaze needs their sizes",
                f"no separate video file for {video}",
                "unpack the videos",
            )
        return self.headers[video].width, self.headers[video].height

    @cached_property
    def interpretation(self) -> StudyInterpretation:
        """The validated gaze rows of the inventory's videos."""
        presentations = self.study.presentations
        accepted_ids = self.declaration.accept_unusable_files
        return interpret_presentations(
            {
                video: presentations[video]
                for video in self.inventory.videos
                if video in presentations
            },
            self.declaration.gaze,
            self.headers,
            self.get_video_size,
            unusable_paths={
                path
                for path in self.files.values()
                if accepted_ids and compute_file_id(path) in accepted_ids
            },
            accepts_outside="outside" in self.declaration.accept_findings,
            is_new_declaration=self.is_new_declaration,
        )

    def compute_sigmas(self, degrees: float) -> dict[str, float] | None:
        """Return `degrees` as a fraction of each video's width.

        Return None unless the viewing geometry of every file is known.
        """
        declaration, sigmas = self.interpretation.declaration, {}
        for video, presentations in self.interpretation.presentations.items():
            if not presentations:
                continue
            sigma = compute_sigma(video, presentations, degrees, declaration, self.get_video_size)
            if not sigma:
                return None
            sigmas[video] = sigma
        return sigmas

    def compute_declared_sigmas(self) -> dict[str, float]:
        """Return each video's sigma for the declared `sigma_degrees`; empty if that is not set."""
        degrees = self.declaration.sigma_degrees
        if (sigmas := self.compute_sigmas(degrees) if degrees else {}) is None:
            raise AvgazeError(
                f"{self.inventory.source.dataset}: sigma_degrees",
                "the viewing distance, the screen's size and the video's position on the screen",
                f"sigma_degrees: {degrees:g}, and a gaze file that lacks one of these values",
                f"pass {format_option('distance_cm', 'D')}, --screen-cm WxH, --screen WxH and "
                "--placement",
            )
        return sigmas

    def build_shared_gaze(self, sigmas: dict[str, float]) -> SharedGaze:
        """Return the gaze in the form that ingest takes, with each video's sigma from `sigmas`."""
        study, interpretation = self.study, self.interpretation
        unselected_row_counts = {
            video: sum(presentation.rows.height for presentation in presentations)
            for video, presentations in study.presentations.items()
            if video not in interpretation.rows
        }
        clock, reader_digest = interpretation.declaration.clock, {}
        if custom_reader := self.declaration.gaze.custom_reader:
            reader_path = self.inventory.source.workspace.root / custom_reader[0]
            reader_digest["reader_sha256"] = hash_file(reader_path)
        return SharedGaze(
            videos={
                video: VideoGaze(rows, VideoExpectations(), clock, self.headers.get(video))
                for video, rows in interpretation.rows.items()
            },
            skipped_row_counts=study.unknown_row_counts | unselected_row_counts,
            unnamed_row_count=study.unassigned_row_count,
            interpretations=reader_digest,
            sigmas=sigmas,
            sources={
                video: list(map(_make_gaze_source, presentations))
                for video, presentations in interpretation.all_presentations.items()
            },
            skipped_file_count=len(study.skipped_files),
            accepted_outside_message=interpretation.accepted_mismatch,
        )


def read_study_gaze(inventory: SourceInventory) -> SharedGaze:
    """Return the gaze of all videos in `inventory`."""
    reader = StudyReader(inventory)
    _ = reader.study  # A parse error is reported as it is, even if a video is also corrupt.
    try:
        return reader.build_shared_gaze(reader.compute_declared_sigmas())
    except AvgazeError:
        reader.require_readable_videos()  # A missing header is then the likely cause.
        raise


def _make_gaze_source(presentation: Presentation) -> GazeSource:
    first_row, last_row = presentation.rows.select(a=pl.min("line"), b=pl.max("line")).row(0)
    return GazeSource(presentation.file, presentation.recording.path, first_row, last_row)
