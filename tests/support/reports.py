"""A workspace with one of everything that the report shows, and markup in its names."""

import itertools
import shutil

from avgaze.artifacts.stage_context import enter_stage
from avgaze.config.params import load_params
from avgaze.filesystem.atomic import write_json
from avgaze.preprocessing.quality import check_dataset
from avgaze.reports.report import write_report
from avgaze.reports.tables.stage import write_table
from tests.support import replicas
from tests.support.media import write_test_video
from tests.support.workspaces import (
    create_workspace,
    evaluate_experiment,
    run_ingest,
    train_experiment,
)

MARKUP_NAME = "=<img src=x onerror=alert(1)><b>&amp;"
OBSERVERS = ("Quennell", "Zbigniew")
CLIPS = ["Diving-Side-001", "Diving-Side-008"]
PARAMS = f"""\
datasets:
  tiny:
    split: {{test: [scene004, scene005], val: [scene003]}}
  lab: {{}}
  avad: {{split: {{val_share: 0}}}}
  ucf_sports: {{videos: {CLIPS}}}
tables:
  main:
    title: '<script>alert(2)</script>'
    rows: {{'<i>Net</i>': heard, Spectral: sr}}
    metrics: [cc, nss]
    compare_with: sr
  benchmark: {{rows: {{Centre: centre}}}}
experiments:
  heard:
    model: {{name: audio_visual, frame_size: 32, width: 0.0625, audio_width: 0.0625,
      blocks: [1, 1, 1]}}
    train: [tiny]
    test: [tiny]
    training: {{epochs: 2, batch_size: 4, learning_rate: 0.005, device: cpu, cpu_threads: 1}}
  sr: {{model: {{name: sr}}, test: [tiny], test_whole: [lab, ucf_sports]}}
  centre: {{model: {{name: centre}}, train: [avad], test: [avad], protocol: stavis}}
  elsewhere: {{runs_of: heard, test_whole: [lab]}}
"""
CITATION = r"Our lab }, 100% \input{secret} @book{x, $5 & more_"
LAB = f"""\
source: lab
title: '</p><script>alert(3)</script>'
terms: '<a href="https://example.invalid">ask</a>'
citation: '{CITATION}'
videos: '*.mp4'
gaze: {{file: {OBSERVERS[0]}.csv}}
"""


def write_sources(workspace):
    write_test_video(workspace.get_raw_directory("lab") / f"{MARKUP_NAME}.mp4", 6)
    shutil.copy(
        workspace.get_raw_directory("tiny") / "videos" / "scene001.mp4",
        workspace.get_raw_directory("lab") / "again.mp4",
    )
    gaze = itertools.product((MARKUP_NAME, "again"), OBSERVERS, range(6))
    rows = [f"{video},{name},{n},{20 + 9 * n},40\n" for video, name, n in gaze]
    table = "".join(["video,observer,frame,x,y\n", *rows])
    (workspace.get_raw_directory("lab") / f"{OBSERVERS[0]}.csv").write_text(table)

    files, lists = (
        replicas.make_stavis_files("avad", "abc", 12),
        replicas.make_fold_lists("avad", "abc", 12),
    )
    replicas.write_stavis(workspace.get_raw_directory("stavis"), "avad", files, lists)

    gaze = replicas.make_ucf_gaze_files(CLIPS, 0.5)
    files = {name.replace("/017_", f"/{OBSERVERS[1]}_"): text for name, text in gaze.items()}
    for clip, n in ((clip, n) for clip in CLIPS for n in range(5)):
        files[f"Diving-Side/{clip[-3:]}/a_70{10 + n}.jpg"] = replicas.encode_numbered_frame(
            n, (720, 404)
        )
    replicas.write_files(workspace.get_raw_directory("ucf_sports"), files)


def build_report(workspace):
    return write_report(workspace, load_params(workspace))


def build_reported_workspace(root, tiny):
    """Extend a copy of the workspace `tiny` at `root`, run every stage and write the report."""
    shutil.copytree(tiny.root, root)
    workspace = create_workspace(root, PARAMS, lab=LAB)
    write_sources(workspace)
    params = load_params(workspace)
    for name, settings in params.datasets.items():
        with enter_stage(workspace, f"ingest-{name}"):
            if name != "tiny":
                run_ingest(workspace, name, settings)
        check = check_dataset(workspace.get_shard_directory(name), workers=2)
        write_json(workspace.get_quality_path(name), check.as_json())
    for name, experiment in params.experiments.items():
        if not experiment.runs_of:
            train_experiment(workspace, name)
        evaluate_experiment(workspace, name)
    for name, settings in params.tables.items():
        write_table(workspace, name, settings, params.experiments)
    assert build_report(workspace) == []
