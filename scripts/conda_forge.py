"""Install a package from conda-forge, without conda or root: `conda_forge.py SPEC PREFIX`."""

from __future__ import annotations

import asyncio
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent

# These publish no wheel. They are pure Python, so installing them compiles nothing.
_SOURCE_ONLY_PACKAGES = "antlr4-python3-runtime,jsonpath-rw"


def run_pip_install(python: str | Path, *arguments: str) -> None:
    """Install the pinned versions, and fail rather than compile a package that has no wheel."""
    wheels_only = ("--only-binary", ":all:", "--no-binary", _SOURCE_ONLY_PACKAGES)
    options = ("--quiet", "--constraint", "constraints.txt", *wheels_only)
    subprocess.run([python, "-m", "pip", "install", *options, *arguments], cwd=CHECKOUT, check=True)


def install_package(spec: str, prefix: Path) -> None:
    """Install into `prefix`. `spec` is a conda match specification that starts with the name."""
    print(f"Installing {spec.split()[0]} from conda-forge into {prefix}", flush=True)
    run_pip_install(sys.executable, "py-rattler")
    import rattler

    async def install_records() -> None:
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], [spec], virtual_packages=machine)
        await rattler.install(records, target_prefix=prefix, show_progress=False)

    asyncio.run(install_records())


def install_programs(spec: str, *programs: str) -> None:
    """Install `spec` inside the virtual environment, and link its `programs` into `bin/`."""
    prefix = Path(sys.prefix) / spec.split()[0]
    install_package(spec, prefix)
    for name in programs:
        link = Path(sys.prefix) / "bin" / name
        link.unlink(missing_ok=True)
        link.symlink_to(prefix / "bin" / name)


if __name__ == "__main__":
    install_package(sys.argv[1], Path(sys.argv[2]))
