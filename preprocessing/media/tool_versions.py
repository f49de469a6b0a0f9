"""The versions of the tools that stored bytes depend on."""

from avgaze.core.versions import OPENCV_DISTRIBUTION, get_package_versions
from avgaze.preprocessing.media.ffmpeg_process import get_ffmpeg_version


def get_tool_versions() -> dict[str, str]:
    """Return the versions of FFmpeg and of the libraries that write shards."""
    libraries = get_package_versions("numpy", OPENCV_DISTRIBUTION, "polars", "pyarrow")
    return {"ffmpeg": get_ffmpeg_version(), **libraries}
