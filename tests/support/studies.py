"""A finished workspace under git and DVC, built once for the lineage and sharing tests."""

import json
import os
import shutil
from functools import partial

from avgaze.artifacts.stage_context import enter_stage
from avgaze.config.params import load_params
from avgaze.core.workspace import Workspace
from avgaze.pipeline.sync import sync_pipeline
from avgaze.preprocessing.sources.source import Source
from avgaze.reports.tables.stage import write_table
from avgaze.verification.verify import verify_workspace
from avgaze.workspace_ops.initialization import init_workspace
from tests.support import replicas
from tests.support.shared_fixtures import build_once
from tests.support.workspaces import (
    TINY_DECLARATION,
    create_workspace,
    evaluate_experiment,
    invoke_command,
    replace_text,
    run_command,
    run_fetch,
    run_ingest,
    run_optical_flow,
    train_experiment,
)

UCF_ARCHIVE = "data/raw/ucf_sports/UCF-001.zip"
PARAMS = """\
datasets:
  tiny:
    split: {test: [scene004, scene005], val: [scene003]}
  ucf_sports: {videos: [Lifting-001]}
optical_flow: {width: 64, height: 48, bound_px: 8}
experiments:
  centre: {model: {name: centre}, train: [tiny], test: [tiny]}
  moved:
    model: {name: two_stream, frame_width: 32, frame_height: 24, width: 0.03125}
    train: [tiny]
    test: [tiny]
    training: {epochs: 1, batch_size: 2, learning_rate: 0.005, device: cpu, cpu_threads: 1}
  abroad: {runs_of: moved, test_whole: [ucf_sports]}
tables:
  scores: {rows: {Centre: centre, Moved: moved}}
"""


def _build_study(root, tiny):
    """Run all stages in this process, without Prefect, and commit their results to DVC."""
    init_workspace(root, "demo")
    workspace = create_workspace(root, PARAMS, tiny=TINY_DECLARATION)
    shutil.copytree(tiny.root / "data", root / "data")
    replicas.write_archive(
        root / UCF_ARCHIVE, replicas.make_dhf1k_files("testing", "Lifting", "001", 3)
    )
    params = load_params(workspace)
    ucf = run_ingest(workspace, "ucf_sports", params.datasets["ucf_sports"])
    run_optical_flow(workspace, ucf, params.optical_flow)
    for dataset, settings in params.datasets.items():
        receipt = run_fetch(Source.from_workspace(workspace, dataset, None), settings.videos)
        receipt.write(workspace.get_receipt_path(dataset))
        for stage in (f"{verb}-{dataset}" for verb in ("fetch", "ingest", "optical-flow")):
            with enter_stage(workspace, stage):
                pass  # Writes the provenance record.
        invoke_command(workspace, f"check {dataset} --out data/checks/{dataset}.json")
    for name in params.experiments:
        if name != "abroad":
            train_experiment(workspace, name)
        evaluate_experiment(workspace, name)
    write_table(workspace, "scores", params.tables["scores"], params.experiments)
    sync_pipeline(workspace)
    invoke_command(workspace, "sync --check")
    invoke_command(workspace, "report")
    run_command(root, "dvc", "commit", "--force")
    run_command(root, "git", "add", "--all")
    run_command(root, "git", "commit", "-m", "Results")


def copy_study(tmp_path_factory, tiny, directory):
    """Return a copy of the study without hard links, so that edits cannot reach the original."""
    original = build_once(tmp_path_factory, "study", partial(_build_study, tiny=tiny))
    ignore = shutil.ignore_patterns(".avgaze")
    copy = shutil.copytree(original, directory, True, ignore, copy_function=shutil.copyfile)
    return Workspace(copy)


def add_default_remote(root, name):
    """Write what `dvc remote add --default NAME ../remote` does, without starting DVC."""
    with (root / ".dvc" / "config").open("a") as config:
        config.write(f"['remote \"{name}\"']\n    url = ../../remote\n")
    replace_text(root / ".dvc" / "config", "[core]\n", f"[core]\n    remote = {name}\n")


def flip_bit(path, relative_offset=0.7):
    """Flip one bit of `path` in place, preserving its size and timestamps."""
    original_status = path.stat()
    with path.open("r+b") as file:
        offset = int(original_status.st_size * relative_offset)
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)
    os.utime(path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content, indent=2) + "\n")


def list_problems(workspace):
    return [(problem.code, problem.path) for problem in verify_workspace(workspace).faults]
