"""The job array of docs/guides/cluster.md, with plain processes instead of Slurm's."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from safetensors.torch import save_file

from avgaze.artifacts.dvc_files import read_stages
from avgaze.core.errors import AvgazeError
from avgaze.core.run_id import RunId
from avgaze.core.workspace import Workspace
from avgaze.filesystem.hashing import hash_file
from avgaze.pipeline import sync as pipeline
from avgaze.stages import job_array as jobs
from avgaze.training.models.audio_visual.resnet3d import ResNet3d
from avgaze.verification.verify import verify_workspace
from tests.support.checkpoints import save_soundnet
from tests.support.file_server import FileServer
from tests.support.pipelines import commit_stages, list_upstream_stages
from tests.support.workspaces import replace_text, run_command

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs" / "guides" / "cluster.md").read_text()
JOB_SCRIPT, SUBMIT_SCRIPT = re.findall(
    r"```sh\n(.*?)```", PAGE.partition("## Slurm")[2], re.DOTALL
)[:2]
SBATCH = """\
sbatch() {
    for n in $(seq "${2#--array=1-}"); do SLURM_ARRAY_TASK_ID=$n sh "$3" & done
    wait
}
"""
NETWORK = """\
import os

import torch
from avgaze.training.batches import Inputs


class Net(torch.nn.Module):
    inputs = Inputs(size=(32, 24), n_frames=1)

    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(3, 1, 3)

    def forward(self, batch):
        return self.convolution(batch["frames"][:, 0].movedim(3, 1) / 255)
"""
EXPERIMENTS = """\
experiments:
  mine:
    model: {name: own, network: "net.py:Net"}
    train: [tiny]
    test: [tiny]
    seeds: [1, 2]
    training: {epochs: 1, batch_size: 2, device: cpu, cpu_threads: 1}
  borrowed: {runs_of: mine, test: [tiny]}
"""
FIRST_RUN, SECOND_RUN = (f"mine-fold-1-seed-{seed}" for seed in (1, 2))


@pytest.fixture(scope="module")
def ingested_study(ingested_once, tmp_path_factory):
    root = shutil.copytree(ingested_once.root, tmp_path_factory.mktemp("jobs") / "study")
    workspace = Workspace(root)
    shutil.rmtree(workspace.get_flow_directory("tiny"))
    workspace.params_path.write_text(
        workspace.params_path.read_text().split("experiments:")[0] + EXPERIMENTS
    )
    (root / "net.py").write_text(NETWORK)
    (root / "job.sh").write_text(JOB_SCRIPT)
    (root / ".dvcignore").write_text("/.avgaze\n")
    run_command(root, "dvc", "init", "--no-scm")
    pipeline.sync_pipeline(workspace)
    commit_stages(workspace, list_upstream_stages(workspace, "ingest-tiny"))
    return workspace


@pytest.fixture
def study(ingested_study, tmp_path):
    return Workspace(shutil.copytree(ingested_study.root, tmp_path / "study", symlinks=True))


def list_locked_run_stages(workspace):
    return {name for name in read_stages(workspace.root / "dvc.lock") if "-fold-" in name}


def test_documented_slurm_script_leaves_nothing_for_dvc_to_train(study):
    output = run_command(study.root, "sh", "-ec", SBATCH + SUBMIT_SCRIPT)
    assert set(re.findall(r"Running stage '(.*)'", output)) <= {"quality-tiny", "report"}
    assert len(list_locked_run_stages(study)) == 6
    assert (study.root / "jobs.txt").read_text().splitlines() == [
        f"avgaze jobs run mine --fold 1 --seed {seed}" for seed in (1, 2)
    ]
    assert verify_workspace(study).faults == []

    # A run that dvc.lock records is not trained again, even without its receipt.
    shutil.rmtree(study.state_directory / "jobs")
    (study.get_run_directory(RunId("borrowed", 1, 2)) / "metrics.json").unlink()
    trained_at = study.get_provenance_path(f"train-{SECOND_RUN}").stat().st_mtime_ns
    assert jobs.prepare_jobs(study, ["borrowed"]) == ["avgaze jobs run mine --fold 1 --seed 2"]
    jobs.run_job(study, RunId("mine", 1, 2))
    assert (study.get_run_directory(RunId("borrowed", 1, 2)) / "metrics.json").exists()
    assert study.get_provenance_path(f"train-{SECOND_RUN}").stat().st_mtime_ns == trained_at


def test_record_jobs_commits_only_finished_and_current_stages(study, monkeypatch, tmp_path):
    jobs.run_job(study, RunId("mine", 1, 1))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(jobs, "run_evaluate_stage", lambda *_: sys.exit())
        jobs.run_job(study, RunId("mine", 1, 2))

    replace_text(study.params_path, "epochs: 1", "epochs: 2")
    with pytest.raises(AvgazeError, match=f"^train-{FIRST_RUN}, train-{SECOND_RUN}\n"):
        jobs.record_jobs(study, [])
    assert not list_locked_run_stages(study)
    replace_text(study.params_path, "epochs: 2", "epochs: 1")

    training = jobs._build_job_stages(jobs.StageBuilder(study), RunId("mine", 1, 1))[0]
    for file in ("net.py", "runs/mine/fold-1-seed-1/history.csv", "data/shards/tiny/manifest.json"):
        path = study.root / file
        path.rename(backup_path := study.root / "aside")
        path.write_bytes(backup_path.read_bytes() + b"\n")
        assert not training.is_receipt_current()
        backup_path.replace(path)
    with monkeypatch.context() as patch:
        package = shutil.copytree(jobs.PACKAGE_DIRECTORY, tmp_path / "another-install")
        patch.setattr(jobs, "PACKAGE_DIRECTORY", package)
        assert training.is_receipt_current()
        replace_text(package / "training" / "models" / "layers.py", "import torch", "import  torch")
        assert not training.is_receipt_current()

    with pytest.raises(
        AvgazeError, match=f"^evaluate-{SECOND_RUN}, evaluate-borrowed-fold-1-seed-2\n"
    ):
        jobs.record_jobs(study, [])
    assert list_locked_run_stages(study) == {
        *(f"train-{FIRST_RUN}", f"evaluate-{FIRST_RUN}", "evaluate-borrowed-fold-1-seed-1"),
        f"train-{SECOND_RUN}",
    }


def test_run_job_writes_no_receipt_when_code_changes(study):
    replace_text(
        study.root / "net.py", "class Net", "os.system('echo >> %s' % __file__)\nclass Net"
    )
    with pytest.raises(AvgazeError, match="do not change while the job runs"):
        jobs.run_job(study, RunId("mine", 1, 1))
    assert not (study.state_directory / "jobs").exists()


def test_run_job_fails_without_local_shards(study):
    shutil.rmtree(study.get_shard_directory("tiny"))
    with pytest.raises(AvgazeError, match=r"(?s)missing: data/shards/tiny.*jobs prepare"):
        jobs.run_job(study, RunId("mine", 1, 1))


def test_prepare_jobs_downloads_weights_for_offline_nodes(study, tmp_path):
    flat = {
        name: tensor[:, :, 0].contiguous() if tensor.ndim == 5 else tensor
        for name, tensor in ResNet3d(1, (1, 1, 1)).state_dict().items()
    }
    published = tmp_path / "hub/timm/resnet50.a1_in1k/resolve/main/model.safetensors"
    published.parent.mkdir(parents=True)
    save_file(flat, published)
    save_soundnet(study.root / "sound.pth", "final")
    model = "visual_weights: imagenet, audio_weights: soundnet, frame_size: 32, blocks: [1, 1, 1]"
    replace_text(
        study.params_path,
        'own, network: "net.py:Net"',
        f"audio_visual, {model}, freeze_visual: true",
    )
    replace_text(study.params_path, "experiments:", "weights: {soundnet: sound.pth}\nexperiments:")
    replace_text(study.params_path, "  borrowed: {runs_of: mine, test: [tiny]}", "")
    pipeline.sync_pipeline(study)

    def run_jobs_command(*arguments, **environment):
        """Run `avgaze jobs` with the test file's digest instead of the published digest."""
        program = (
            "from avgaze.cli.app import main;"
            "from avgaze.training.model_factory import IMAGENET_RESNET50 as r;"
            f"r['sha256'] = '{hash_file(published)}'; main()"
        )
        environment["HF_HOME"] = str(tmp_path / "shared")
        run_command(study.root, sys.executable, "-c", program, "jobs", *arguments, **environment)

    with FileServer(tmp_path / "hub") as hub:
        hub.headers = {"ETag": "1", "X_Repo_Commit": 40 * "a"}
        run_jobs_command("prepare", HF_ENDPOINT=hub.url, HF_HUB_OFFLINE="0")
    run_jobs_command("run", "mine", "--seed", "1")
    starting_weights = json.loads(
        (study.get_run_directory(RunId("mine", 1, 1)) / "manifest.json").read_text()
    )["starting_weights"]
    assert [start["name"] for start in starting_weights.values()] == ["imagenet", "soundnet"]
