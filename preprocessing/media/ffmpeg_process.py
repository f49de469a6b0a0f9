"""Locating and running FFmpeg. ffmpeg-python only builds the command line."""

import errno
import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from avgaze.core.errors import AvgazeError, InterruptedToolError
from avgaze.filesystem.disk_errors import (
    raise_if_cannot_grow,
    raise_if_nearly_full,
    raise_if_no_space,
)
from avgaze.runtime.subprocesses import add_parent_death_signal

_MIN_VERSION = (5, 1)  # The first release that supports -fps_mode.
_EXIT_ON_CAUGHT_SIGNAL = 255
_PIPE_BYTES = 2**18
_INSTALL_FIX = "run `make install` in avgaze's checkout, or `conda install -c conda-forge ffmpeg`"
CORRUPT_VIDEO_FIX = "fetch or export the video again; the file is corrupt, truncated or not a video"


def find_executable(name: str) -> str:
    """Return the path of the FFmpeg program `name`.

    Python's directory is searched before PATH, because `make` installs FFmpeg there for users
    without root.
    """
    directories = [str(Path(sys.executable).parent), *os.get_exec_path()]
    if executable := shutil.which(name, path=os.pathsep.join(directories)):
        return executable
    raise AvgazeError(name, "FFmpeg 5.1 or later on PATH", f"no `{name}` executable", _INSTALL_FIX)


@cache
def get_ffmpeg_version() -> str:
    """Return FFmpeg's version, or raise if it is missing or older than `_MIN_VERSION`."""
    find_executable("ffprobe")
    banner = subprocess.run(
        [find_executable("ffmpeg"), "-version"], capture_output=True, text=True
    ).stdout
    version_match = re.match(r"ffmpeg version (\S+)", banner)
    version = version_match[1] if version_match else f"the version output {banner[:80]!r}"
    release = re.match(r"n?(\d+)\.(\d+)", version)  # Nightly builds carry no release number.
    if not version_match or (release and (int(release[1]), int(release[2])) < _MIN_VERSION):
        raise AvgazeError(find_executable("ffmpeg"), "FFmpeg 5.1 or later", version, _INSTALL_FIX)
    return version


def to_file_url(path: Path) -> str:
    """Return a `file:` URL, so that FFmpeg cannot parse `path` as an option or a protocol."""
    return f"file:{path.absolute()}"


@contextmanager
def run_ffmpeg(
    outputs: Any,
    *,
    subject: Path,
    fix: str,
    pass_fds: Sequence[int] = (),
    tolerated_errors: list[str] | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Run the ffmpeg-python graph `outputs`, and yield the process with stdin and stdout piped.

    A logged error is raised as an AvgazeError with `subject` and `fix`. If `tolerated_errors` is a
    list, recoverable errors are appended to it instead.
    """
    options = ["-nostdin", "-y", "-loglevel", "repeat+error"]
    if tolerated_errors is None:
        options.append("-xerror")
    command = outputs.compile([find_executable("ffmpeg"), *options, "-filter_complex_threads", "1"])
    pipe = subprocess.PIPE
    # Log to a file, because FFmpeg blocks when an unread pipe is full.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with (
            suppress(BrokenPipeError),  # The log says why FFmpeg stopped reading.
            subprocess.Popen(
                add_parent_death_signal(*command),
                stdin=pipe,
                stdout=pipe,
                stderr=log,
                pass_fds=pass_fds,
            ) as process,
        ):
            _enlarge_pipe(process.stdout)
            yield process
        log.seek(0)
        errors = log.read()
        # Rule out a full disk before reporting or tolerating a video error. Filters do not report
        # failed writes to their logs.
        raise_if_no_space(
            os.strerror(errno.EFBIG) if process.returncode == -signal.SIGXFSZ else errors
        )
        for descriptor in (log.fileno(), *pass_fds):
            raise_if_cannot_grow(descriptor)
    if process.returncode < 0 or process.returncode == _EXIT_ON_CAUGHT_SIGNAL:
        actual = f"termination by a signal (exit code {process.returncode})"
        raise InterruptedToolError(subject, "FFmpeg to finish", actual, "run the command again")
    if tolerated_errors is not None and not process.returncode:
        tolerated_errors += _parse_log_lines(errors)
    elif process.returncode or errors.strip():
        if not (actual := format_log_excerpt(errors)):
            # The disk may have been too full for the log until another task's files were removed.
            raise_if_nearly_full(temporary_directory := Path(tempfile.gettempdir()))
            actual = f"exit code {process.returncode} and an empty log"
            fix = f"check that {temporary_directory} has free space; if it does, {fix}"
        raise AvgazeError(subject, "FFmpeg to finish without errors", actual, fix)


def _enlarge_pipe(pipe: Any) -> None:
    """Reduce the context switches for each frame, where the system allows it."""
    if sys.platform == "linux":
        with suppress(OSError):  # The user's pipes have reached their total limit.
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def format_log_excerpt(log: str) -> str:
    """Return the last three distinct lines of an FFmpeg log, joined into one."""
    return "; ".join(list(dict.fromkeys(_parse_log_lines(log)))[-3:])


def _parse_log_lines(log: str) -> list[str]:
    lines = re.sub(r"\[[^\]]* @ 0x\w+\] |file:/.*?: ", "", log).strip().splitlines()
    return [line.strip() for line in lines]
