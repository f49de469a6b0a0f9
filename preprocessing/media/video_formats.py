"""Recognition of video files by their extension."""

VIDEO_SUFFIXES = (
    *("3gp", "asf", "avi", "dv", "flv", "m2t", "m2ts", "m4v", "mkv", "mov", "mp4", "mpeg", "mpg"),
    *("mts", "mxf", "ogv", "ts", "vob", "webm", "wmv", "xvd", "y4m"),
)


def is_video_file(name: str) -> bool:
    """Return whether `name` has the extension of a video format."""
    return "." in name and name.rpartition(".")[2].lower() in VIDEO_SUFFIXES
