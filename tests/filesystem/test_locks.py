"""File locks end with the process that acquired them."""

import subprocess
import sys

from avgaze.filesystem.locks import acquire_lock


def test_forked_child_does_not_keep_lock_after_parent_exits(tmp_path):
    program = """if True:
        import os, pathlib, sys
        from avgaze.filesystem.locks import acquire_lock
        with acquire_lock(pathlib.Path("lock"), ""):
            if not os.fork():
                print(flush=True)
                sys.stdin.read()
            os._exit(0)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, **pipes) as parent:
        parent.wait()
        assert parent.stdout.readline()
        with acquire_lock(tmp_path / "lock", ""):
            pass
