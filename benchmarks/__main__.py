"""Rewrite a page's benchmark tables: `python -m benchmarks PAGE [MODULE ...]`.

The rows of MODULE replace the text between `<!-- MODULE -->` and `<!-- end -->`.
"""

import os
import platform
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from avgaze.config.experiment import TrainingSettings
from avgaze.preprocessing.media.ffmpeg_process import get_ffmpeg_version
from avgaze.runtime.resources import get_cpu_count
from avgaze.training.engine.device import DeviceContext
from benchmarks.rows import format_table_row

HEADINGS = ("Job", "Input", "avgaze", "Baseline", "Ratio")
PYSALIENCY = f"{sys.prefix}/pysaliency"  # Where `make bench` installs requirements.txt.


def describe_machine() -> str:
    cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    precision = DeviceContext.from_settings(TrainingSettings()).to_manifest_entry()["precision"]
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return (
        f"Measured with avgaze {version('avgaze')} on "
        f"{get_cpu_count()} cores of {cpu}, {psutil.virtual_memory().total / 2**30:.0f} "
        f"GiB of memory and {gpu}, with networks in {precision}.\n{platform.system()}, Python "
        f"{platform.python_version()}, FFmpeg {get_ffmpeg_version().split('-')[0]} "
        "and the packages in `constraints.txt`."
    )


def measure_table(module: str) -> str:
    """Run `module` in its own process, so that its threads and memory affect no other module."""
    lines = [format_table_row(HEADINGS), "|---" * len(HEADINGS) + "|"]
    environment = os.environ | ({"PYTHONPATH": PYSALIENCY} if module.endswith(".metrics") else {})
    command = [sys.executable, "-m", module]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            if line.startswith("|"):
                lines.append(line.strip())
    if process.returncode:
        sys.exit(f"{module} failed")
    return "\n".join(lines)


def replace_block(page: Path, name: str, content: str) -> None:
    before, marker, rest = page.read_text().partition(f"<!-- {name} -->\n")
    page.write_text(f"{before}{marker}{content}\n\n{rest[rest.index('<!-- end -->') :]}")


if __name__ == "__main__":
    page = Path(sys.argv[1])
    for module in sys.argv[2:] or re.findall(r"<!-- (\w+\.\w+) -->", page.read_text()):
        replace_block(page, module, f"{measure_table(module)}\n\n{describe_machine()}")
