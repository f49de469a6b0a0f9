"""Installation with the system's package manager, where that needs no password."""

import os
import shutil
import subprocess


def install_with_apt(package: str) -> bool:
    """Try to install `package`. Return False if apt-get is missing or the user is not root."""
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        return False
    print(f"Installing {package} with apt-get", flush=True)
    subprocess.run(["apt-get", "update", "-qq"])
    subprocess.run(
        ["apt-get", "install", "-qq", "--yes", "--no-install-recommends", package],
        env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"},
    )
    return True
