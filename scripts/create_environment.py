"""Create or update `.venv/` for `make`: `python3 create_environment.py [EXTRA]`.

This runs on whichever Python the machine has, so it uses only the standard library of 3.9.
"""

from __future__ import annotations

import hashlib
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from conda_forge import CHECKOUT, run_pip_install

VENV = CHECKOUT / ".venv"
VENV_PYTHON = VENV / "bin" / "python"
CONDA_PREFIX = CHECKOUT / ".python"
VERSION = (CHECKOUT / ".python-version").read_text().strip()

# Free-threaded builds lack wheels, and Debian packages ensurepip separately.
_PROBE = f"""
import ensurepip, os, sys, sysconfig
is_free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")
if sysconfig.get_python_version() == "{VERSION}" and not is_free_threaded:
    print(os.path.realpath(sys.executable))
"""


def find_base_interpreter(*commands: str | Path) -> str | None:
    """Return the interpreter behind the first of `commands` that runs Python `VERSION`."""
    for command in commands:
        try:
            result = subprocess.run(
                [command, "-I", "-c", _PROBE], cwd=CHECKOUT, capture_output=True, text=True
            )
        except OSError:
            continue
        if path := result.stdout.strip():
            return path
    return None


def install_interpreter() -> Path:
    """Install Python `VERSION` from conda-forge into `.python/`, and return its executable."""
    print(f"Python {VERSION} was not found on PATH.", flush=True)
    # The conda client is a Python package, which must not go into the user's own Python.
    with tempfile.TemporaryDirectory() as directory:
        venv.create(directory, with_pip=True, symlinks=True)
        script = Path(__file__).with_name("conda_forge.py")
        spec = f"python {VERSION}.* *_cp{VERSION.replace('.', '')}"
        subprocess.run([Path(directory, "bin", "python"), script, spec, CONDA_PREFIX], check=True)
    return CONDA_PREFIX / "bin" / "python"


def ensure_venv() -> None:
    """Create `.venv/`, or replace it if it is incomplete or has another Python version."""
    # pip is installed last, so an interrupted creation has none.
    if find_base_interpreter(VENV_PYTHON) and VENV_PYTHON.with_name("pip").exists():
        return
    commands = sys.executable, f"python{VERSION}", "python3"
    interpreter = find_base_interpreter(*commands) or install_interpreter()
    action = "Replacing" if VENV.exists() else "Creating"
    print(f"{action} .venv/ with Python {VERSION} from {interpreter}", flush=True)
    if VENV.is_symlink():  # `--clear` would empty its target.
        VENV.unlink()
    subprocess.run([interpreter, "-m", "venv", "--clear", VENV], check=True)


def install_packages(extra: str | None) -> None:
    """Install avgaze with `extra`, unless that was done with the current requirements."""
    requirements = (CHECKOUT / name for name in ("pyproject.toml", "constraints.txt"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, requirements))).hexdigest()
    stamp = VENV / f".installed-{extra or 'pipeline'}"
    if stamp.exists() and stamp.read_text() == digest:
        return
    target = f".[{extra}]" if extra else "."
    print(f"Installing avgaze ({target}) and its dependencies into .venv/", flush=True)
    run_pip_install(VENV_PYTHON, "--editable", target)
    for path in (stamp, VENV / ".installed-pipeline"):
        path.write_text(digest)


if __name__ == "__main__":
    try:
        ensure_venv()
        install_packages(sys.argv[1] if len(sys.argv) > 1 else None)
    except subprocess.CalledProcessError as error:
        command = " ".join(map(str, error.cmd))
        sys.exit(f"error: setting up .venv/ failed: `{command}` exited with {error.returncode}")
