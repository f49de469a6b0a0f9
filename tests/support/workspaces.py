"""Creating small workspaces, and running stages and commands in them."""

import json
import os
import signal
import subprocess
from contextlib import chdir, contextmanager, suppress
from functools import partial

from typer.testing import CliRunner

from avgaze.artifacts.task_cache import TaskCache
from avgaze.cli.app import app
from avgaze.config.dataset import DatasetSettings
from avgaze.config.declaration_loader import load_declaration
from avgaze.config.params import load_params
from avgaze.core.executor import run_sequentially
from avgaze.core.run_id import RunId
from avgaze.core.workspace import Workspace
from avgaze.filesystem.atomic import create_scratch_directory
from avgaze.preprocessing.fetch import simulation as simulate
from avgaze.preprocessing.fetch.dataset import check_request, fetch_dataset
from avgaze.preprocessing.fetch.stage import run_fetch_stage
from avgaze.preprocessing.ingest.stage import run_ingest_stage
from avgaze.preprocessing.optical_flow.shards import compute_video_flow, publish_flow
from avgaze.preprocessing.shards.reader import StoredDataset
from avgaze.preprocessing.sources.source import Source
from avgaze.training.evaluate import evaluate_run
from avgaze.training.train import train_run
from tests.support.media import write_test_video

TINY_DECLARATION = """\
source: tiny
simulation: {videos: 5, frames: 40, observers: 4}
videos: videos/*.mp4
gaze: {file: gaze.csv}
"""
TINY_PARAMS = """\
datasets:
  tiny:
    split: {test: [scene004, scene005], val: [scene003]}
optical_flow: {width: 64, height: 48, bound_px: 8}
experiments:
  heard:
    model: {name: audio_visual, frame_size: 32, width: 0.0625, audio_width: 0.0625,
      blocks: [1, 1, 1]}
    train: [tiny]
    test: [tiny]
    training: {epochs: 2, clips_per_segment: 6, batch_size: 4, learning_rate: 0.005, device: cpu}
  moved:
    model: {name: two_stream, frame_width: 32, frame_height: 24, width: 0.03125}
    train: [tiny]
    test: [tiny]
    training: {epochs: 2, clips_per_segment: 6, batch_size: 4, learning_rate: 0.001, device: cpu}
"""
USER_DECLARATION = "source: lab\nvideos: '*.mp4'\ngaze: {file: gaze.csv}\n"


def run_command(directory, *command, expect_success=True, **environment):
    """Run `command` in `directory`, check its exit status, and return its stdout and stderr."""
    process = subprocess.run(
        list(map(str, command)),
        cwd=directory,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (process.returncode == 0) == expect_success, process.stdout
    assert "Traceback" not in process.stdout, process.stdout
    return process.stdout


def invoke_command(workspace, command):
    """Run `avgaze COMMAND` in this process and return its output. Errors are raised."""
    with chdir(workspace.root):
        return CliRunner().invoke(app, command.split(), catch_exceptions=False).output


def create_workspace(root, params, **declarations):
    workspace = Workspace(root)
    workspace.declaration_directory.mkdir(parents=True, exist_ok=True)
    workspace.params_path.write_text(params)
    for name, text in declarations.items():
        (workspace.declaration_directory / f"{name}.yaml").write_text(text)
    return workspace


def create_lab_workspace(directory):
    """Return a workspace that declares `lab`, and that dataset's directory below `sources/`."""
    declaration = USER_DECLARATION + "upstream: the lab's archive\n"
    workspace = create_workspace(directory / "workspace", "", lab=declaration)
    source = directory / "sources" / "lab"
    for name in "abc":
        write_test_video(source / f"{name}.mp4", 40, scene=name)
    rows = [f"{name},1,0,5,5" for name in "abc"]
    (source / "gaze.csv").write_text("\n".join(["video,observer,frame,x,y", *rows]))
    return workspace, source


def replace_text(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def run_fetch(source, videos=None, repin=False):
    check_request(source, videos)
    with create_scratch_directory(source.workspace.get_scratch_directory("fetch")) as scratch:
        return fetch_dataset(source, videos, scratch, run_sequentially, repin=repin)


def run_ingest(workspace, dataset, settings=None, *, repin=False, **overrides):
    """Write a receipt for the files as they are now, and run the ingest stage sequentially."""
    settings = settings or DatasetSettings(**overrides)
    source = Source.from_workspace(workspace, dataset, settings.variant)
    run_fetch(source, settings.videos, repin).write(workspace.get_receipt_path(dataset))
    summary = run_ingest_stage(
        source,
        settings,
        run_sequentially,
        workers=2,
        fetch=partial(run_fetch_stage, source, settings.videos, run_sequentially),
        fetch_executor=run_sequentially,
    )
    stored = StoredDataset(workspace.get_shard_directory(dataset))
    stored.summary = "\n".join(summary)
    return stored


def run_optical_flow(workspace, stored, settings):
    cache = TaskCache.from_stage(workspace, f"optical-flow-{stored.name}")
    task_results = [compute_video_flow(stored, video, settings, cache) for video in stored.videos]
    publish_flow(stored, settings, task_results, workspace.get_flow_directory(stored.name))


def make_tiny_workspace(root):
    workspace = create_workspace(root, TINY_PARAMS, tiny=TINY_DECLARATION)
    params, simulation = load_params(workspace), load_declaration(workspace, "tiny").simulation
    source = workspace.get_raw_directory("tiny")
    (source / "videos").mkdir(parents=True)
    with (source / "gaze.csv").open("w") as table:
        for video in simulate.list_video_names(simulation):
            simulate.write_video(simulation, video, source / "videos" / f"{video}.mp4")
            table.write(simulate.simulate_gaze(simulation, video).write_csv())
    stored = run_ingest(workspace, "tiny", params.datasets["tiny"])
    run_optical_flow(workspace, stored, params.optical_flow)
    return workspace


def train_experiment(workspace, name, fold=1, seed=None):
    train_run(workspace, RunId(name, fold, seed), load_params(workspace).experiments[name])
    return workspace.get_run_directory(RunId(name, fold, seed))


def read_tensor_bytes(run_directory):
    """Return a checkpoint without its header, whose lineage changes with any setting or input."""
    content = (run_directory / "model.safetensors").read_bytes()
    return content[8 + int.from_bytes(content[:8], "little") :]


def evaluate_experiment(workspace, name, fold=1, seed=None):
    """Evaluate a run and return its evaluation.json."""
    evaluate_run(workspace, RunId(name, fold, seed), load_params(workspace).experiments[name])
    return json.loads(
        (workspace.get_run_directory(RunId(name, fold, seed)) / "evaluation.json").read_text()
    )


@contextmanager
def start_process(workspace, *command):
    """Start `command` in a new session, and require all its processes to exit after the block."""
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=workspace.root, **options) as process:
        try:
            yield process
            process.stderr_text = process.communicate(timeout=60)[1]  # Waits for EOF.
            assert "Traceback" not in process.stderr_text, process.stderr_text
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def read_until(process, text):
    stderr = ""
    for line in process.stderr:
        stderr += line
        if text in line:
            return stderr
    raise AssertionError(stderr)


def add_experiments(workspace, *lines):
    workspace.params_path.write_text(
        workspace.params_path.read_text() + "".join(f"  {line}\n" for line in lines)
    )
