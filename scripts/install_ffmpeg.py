"""Install FFmpeg if there is no usable version. Run with the virtual environment's Python."""

import shutil
import subprocess
import sys

from conda_forge import install_programs
from system_packages import install_with_apt

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.media.ffmpeg_process import get_ffmpeg_version


def is_ffmpeg_usable() -> bool:
    """Return whether a supported version of FFmpeg is installed."""
    get_ffmpeg_version.cache_clear()
    try:
        get_ffmpeg_version()
    except AvgazeError:
        return False
    return True


def install_from_system() -> None:
    """Try to install FFmpeg with apt-get or Homebrew."""
    if not install_with_apt("ffmpeg") and shutil.which("brew"):
        print("Installing FFmpeg with Homebrew", flush=True)
        subprocess.run(["brew", "install", "ffmpeg"])


if __name__ == "__main__":
    if not is_ffmpeg_usable():
        install_from_system()
    if not is_ffmpeg_usable():
        # The GPL build is the one with libx264, which encodes the demo's videos.
        install_programs("ffmpeg >=5.1 gpl_*", "ffmpeg", "ffprobe")
    if not is_ffmpeg_usable():
        sys.exit("FFmpeg could not be installed. Put ffmpeg and ffprobe, 5.1 or later, on PATH.")
