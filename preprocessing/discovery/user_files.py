"""Resolution of the `--videos` and `--gaze` paths given to `avgaze add`. Nothing is written."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from avgaze.config.declaration import get_literal_prefix
from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.media.video_formats import is_video_file
from avgaze.preprocessing.sources.path_patterns import (
    find_matching_files,
    find_sidecars,
    walk_files,
)


class GazePattern(NamedTuple):
    """The key under `gaze` in a declaration that locates the gaze files, and its value."""

    key: Literal["file", "files"]
    pattern: str  # Relative to the dataset's raw directory.


@dataclass(frozen=True, kw_only=True)
class UserFiles:
    """A user's videos and gaze files, as the links that would include them in a dataset."""

    links: dict[str, Path]  # Absolute targets, by link path in the dataset's raw directory.
    has_videos: bool
    gaze_pattern: GazePattern | None
    relative_options: frozenset[str]  # Which of "videos" and "gaze" were given as relative paths.


def find_user_files(
    workspace_root: Path, videos: str | Path | None, gaze: str | Path | None
) -> UserFiles:
    """Return the files at `videos` and `gaze`, or raise if a given path has none.

    `videos` is a video file or a directory. `gaze` is a file, a directory or a path pattern.
    """
    paths = {
        option: Path(path).expanduser()
        for option, path in (("videos", videos), ("gaze", gaze))
        if path
    }
    links: dict[str, Path] = {}
    gaze_pattern = None
    if "videos" in paths:
        links |= _find_videos(paths["videos"].absolute(), workspace_root)
    if "gaze" in paths:
        gaze_links, gaze_pattern = _find_gaze(paths["gaze"].absolute(), workspace_root)
        links |= gaze_links
    return UserFiles(
        links=links,
        has_videos="videos" in paths,
        gaze_pattern=gaze_pattern,
        relative_options=frozenset(key for key, path in paths.items() if not path.is_absolute()),
    )


def _find_videos(path: Path, workspace_root: Path) -> dict[str, Path]:
    if path.is_file() and is_video_file(path.name):
        return {f"videos/{path.name}": path}
    if path.is_dir():
        _require_workspace_outside(path, workspace_root)
        if any(map(is_video_file, walk_files(path, "."))):
            return {"videos": path}
        actual = "a directory without video files"
    elif path.exists():
        actual = f"the file {path.name}, whose extension is not a video format"
    else:
        actual = "no such file or directory"
    raise AvgazeError(path, "a video file or a directory of videos", actual, "correct --videos")


def _find_gaze(path: Path, workspace_root: Path) -> tuple[dict[str, Path], GazePattern]:
    if path.is_file():
        sibling_names = [file.name for file in path.parent.iterdir()]
        names = [path.name, *find_sidecars([path.name], sibling_names)]
        links = {f"gaze/{name}": path.with_name(name) for name in names}
        if len(names) == 1 and "{video}" not in path.name:
            return links, GazePattern("file", f"gaze/{path.name}")
        return links, GazePattern("files", "gaze")
    # Existing directories are literal, even if their names contain pattern characters.
    directory = next(directory for directory in (path, *path.parents) if directory.is_dir())
    pattern = path.relative_to(directory).as_posix()
    literal_prefix = get_literal_prefix(pattern)
    if pattern == "." or literal_prefix == ".":
        _require_workspace_outside(directory, workspace_root)
        if find_matching_files(directory, pattern):
            return {"gaze": directory}, GazePattern("files", Path("gaze", pattern).as_posix())
    actual = "no such file or directory" if literal_prefix == pattern != "." else "no matching file"
    raise AvgazeError(path, "gaze files", actual, "correct --gaze")


def _require_workspace_outside(directory: Path, workspace_root: Path) -> None:
    if workspace_root.resolve().is_relative_to(directory.resolve()):
        raise AvgazeError(
            directory,
            "a directory that does not contain the workspace, because DVC tracks all of it",
            f"a directory that contains the workspace {workspace_root}",
            "move the files to a separate directory",
        )
