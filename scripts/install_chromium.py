"""Install the browser for the report's tests. Run with the virtual environment's Python."""

import shutil
import subprocess
import sys

from system_packages import install_with_apt

if __name__ == "__main__":
    if not shutil.which("chromium"):
        install_with_apt("chromium")
    if not shutil.which("chromium"):
        # Playwright's build needs no root. The command does nothing if it is installed.
        command = [sys.executable, "-m", "playwright", "install", "--only-shell", "chromium"]
        if subprocess.run(command).returncode:
            sys.exit("Chromium could not be installed. Put `chromium` on PATH.")
