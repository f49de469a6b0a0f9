"""Construction of a `VideoJob` from one video's source files."""

from pathlib import Path

from avgaze.config.dataset import FrameSettings
from avgaze.config.declaration import Declaration
from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.gaze.schema import VideoGaze
from avgaze.preprocessing.ingest.image_sequence import FrameFiles, select_frame_files
from avgaze.preprocessing.ingest.video import VideoJob
from avgaze.preprocessing.sources.fold_lists import FoldListEntry
from avgaze.preprocessing.sources.layout import FilesByPart


def make_job(
    dataset: str,
    video: str,
    files: FilesByPart,
    *,
    declaration: Declaration,
    settings: FrameSettings,
    gaze: VideoGaze,
    fold_list_entry: FoldListEntry | None,
) -> VideoJob:
    """Return the job that ingests `video` from `files`."""
    clock = gaze.clock or declaration.gaze.clock
    visual_input: Path | FrameFiles
    if "videos" in files:
        visual_input = Path(files["videos"][0].path)
    else:
        fps = fold_list_entry.fps if fold_list_entry else gaze.expectations.fps or declaration.fps
        if not fps:
            expected = f"a frame rate for the image files of {video}"
            actual = "no rate in the declaration, the fold lists or the gaze files"
            raise AvgazeError(dataset, expected, actual, "set `fps` in the declaration")
        visual_input = select_frame_files(files, fps, fold_list_entry, declaration, clock)
    return VideoJob(
        dataset=dataset,
        video=video,
        visual_input=visual_input,
        video_header=gaze.video_header,
        audio_path=Path(files["sound"][0].path) if "sound" in files else None,
        uses_audio=declaration.heard,
        gaze=gaze.rows,
        clock=clock,
        correction=declaration.gaze.correct,
        accepts_corruption=video in declaration.accept_damage,
        expectations=gaze.expectations,
        frame_settings=settings,
    )
