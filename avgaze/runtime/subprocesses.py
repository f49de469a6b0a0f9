"""Ensuring that processes exit promptly on a signal, and when their parent is killed."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache

_SETPRIV_PREFIX = ("setpriv", "--pdeathsig", "KILL")


def add_parent_death_signal(*command: str) -> list[str]:
    """Return `command` wrapped so that it is killed when the thread that starts it ends.

    Without Linux's `setpriv` it is returned unchanged, and exits only when its pipes close.
    """
    if _supports_parent_death_signal(os.environ.get("PATH")):
        return [*_SETPRIV_PREFIX, *command]
    return [*command]


@cache
def _supports_parent_death_signal(_search_path: str | None) -> bool:
    with suppress(OSError):
        return not subprocess.run([*_SETPRIV_PREFIX, "true"], capture_output=True).returncode
    return False


def make_signal_restorer() -> Callable[[], None]:
    """Return a function that restores the current handling of SIGINT and SIGTERM.

    Prefect and Ray replace the SIGTERM handler, and polars makes system calls restart after SIGINT.
    An interrupted command would then wait for its running tasks before it exits.
    """
    handler = signal.getsignal(signal.SIGTERM)

    def restore_signals() -> None:
        signal.siginterrupt(signal.SIGINT, True)
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)

    return restore_signals


def start_dvc_watchdog() -> None:
    """If this process is a DVC stage, terminate it when DVC exits.

    The stage lock cannot replace this. After `dvc repro` is killed, the orphaned stage would keep
    its lock, so every rerun would fail until the stage finished, which can take hours.
    """
    if "DVC_STAGE" in os.environ:
        threading.Thread(target=_watch_dvc, daemon=True).start()


def _is_shell_wrapper(command: list[str]) -> bool:
    return command[-2:-1] == ["-c"] and command[0].endswith("sh")


def _watch_dvc() -> None:
    import psutil

    try:
        child = psutil.Process()
        while (parent := child.parent()) and _is_shell_wrapper(parent.cmdline()):
            child = parent
        # If DVC has already exited, the stage was reparented and its process group has no leader.
        is_adopted = parent and os.getsid(parent.pid) != os.getsid(0)
        is_orphan = is_adopted and psutil.Process(os.getpgid(0) or None).status() == "zombie"
        while parent and not is_orphan and child.ppid() == parent.pid:
            time.sleep(0.2)
    except (psutil.AccessDenied, OSError):
        return
    except psutil.NoSuchProcess:  # The shell or the group leader has exited.
        parent = child
    if parent:
        os.kill(os.getpid(), signal.SIGTERM)
