"""The Prefect flows, with the temporary server.

Prefect reads its settings on import, so the tests import the flows only once they run.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from collections import Counter
from types import SimpleNamespace
from urllib.request import proxy_bypass_environment

import httpx
import pytest

from avgaze.core.errors import AvgazeError
from avgaze.preprocessing.ingest import dataset as ingest_dataset_module
from avgaze.preprocessing.ingest import stage as ingest_stage_module
from tests.support.workspaces import (
    USER_DECLARATION,
    create_lab_workspace,
    create_workspace,
    invoke_command,
    run_command,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """A workspace that declares `lab`, with that dataset's files in AVGAZE_SOURCES."""
    monkeypatch.setenv("AVGAZE_SOURCES", "../sources")
    return create_lab_workspace(tmp_path)[0]


@pytest.fixture
def source_directory(lab):
    return lab.root.parent / "sources" / "lab"


@pytest.fixture
def refusing_url():
    """A loopback URL whose port is reserved and refuses connections."""
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused_socket.getsockname()[1]}"


def capture_error(workspace, command):
    with pytest.raises(AvgazeError) as raised:
        invoke_command(workspace, command)
    return raised.value


def test_ingest_reruns_only_the_failed_video(lab, source_directory):
    video_path = source_directory / "b.mp4"
    content = video_path.read_bytes()
    video_path.write_bytes(content[:900])
    error = capture_error(lab, "ingest lab")
    assert error.subject.endswith("b.mp4")
    assert "truncated" in error.fix
    assert "1 of 3 failed (b)" in error.__notes__[0]
    assert not lab.get_shard_directory("lab").exists()

    video_path.write_bytes(content)
    assert "accept the change with `avgaze fetch lab`" in capture_error(lab, "ingest lab").fix
    invoke_command(lab, "fetch lab")
    assert "reused the cached results of 2 videos" in invoke_command(lab, "ingest lab")
    assert len(list(lab.get_shard_directory("lab").glob("*.tar"))) == 3
    # Source files must not be hard-linked, because DVC would make them read-only.
    assert [path.stat().st_nlink for path in source_directory.iterdir()] == [1] * 4


def test_ingest_requires_only_selected_videos(lab, source_directory):
    (source_directory / "c.mp4").unlink()
    assert capture_error(lab, "ingest lab --videos a,c").expected == "the videos c"
    assert "too few videos" in invoke_command(lab, "ingest lab --videos a")
    manifest = json.loads((lab.get_shard_directory("lab") / "manifest.json").read_text())
    assert (list(manifest["videos"]), manifest["videos_not_ingested"]) == (["a"], ["b", "c"])


@pytest.mark.parametrize(
    ("send", "signal_number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.kill, signal.SIGKILL)],
    ids=["Ctrl-C", "kill", "kill -9"],
)
def test_fetch_leaves_no_traceback_output_or_process_on_signal(tmp_path, send, signal_number):
    workspace = create_workspace(tmp_path, "")
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    # A background job inherits SIGINT as ignored.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(["avgaze", "fetch", "demo"], cwd=tmp_path, **options) as process:
        while process.poll() is None and not any(workspace.state_directory.glob("work/*/*")):
            time.sleep(0.05)
        send(process.pid, signal_number)
        # Every child inherits this pipe, so it closes only when they have all exited.
        output = process.communicate(timeout=120)[1]
    assert process.returncode == -signal_number
    assert "Traceback" not in output
    assert not workspace.get_raw_directory("demo").exists()


def test_subflow_handles_signals_while_task_runs(tmp_path):
    """`add` runs its tasks in subflows."""
    program = """
        import os, queue, signal, time
        received = queue.Queue()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: received.put(signal.Signals(number).name))
        import polars
        from avgaze.flows.definition import define_flow
        from avgaze.flows.task_executor import PrefectExecutor
        from avgaze.flows.ephemeral_server import get_user_server_url

        def run_task(_name, _advance):
            for number in (signal.SIGINT, signal.SIGTERM):
                time.sleep(0.2)  # Until the flow waits.
                os.kill(os.getpid(), number)
                print(received.get(timeout=10))
            print(get_user_server_url())

        inner = define_flow("inner")(lambda: PrefectExecutor(1)("wait", run_task, {"long": 1}))
        define_flow("outer")(lambda: inner())()
    """
    output = run_command(tmp_path, sys.executable, "-c", textwrap.dedent(program))
    assert output.split() == ["SIGINT", "SIGTERM", "None"]


def test_executor_runs_tasks_in_parallel_and_retries_transient_errors():
    from avgaze.flows.definition import define_flow
    from avgaze.flows.task_executor import PrefectExecutor

    attempts, both_running = Counter(), threading.Barrier(2, timeout=60)

    def run_task(name, _advance):
        attempts[name] += 1
        if attempts[name] == 1:
            both_running.wait()
        if name == "transient" and attempts[name] < 2:
            raise OSError("stale file handle")
        if name == "invalid":
            raise AvgazeError(name, "", "", "")

    sizes = {"transient": 1, "invalid": 1}
    with pytest.raises(AvgazeError) as raised:
        define_flow("both")(lambda: PrefectExecutor(2)("try", run_task, sizes))()
    assert attempts == {"transient": 2, "invalid": 1}
    assert raised.value.__notes__[0].startswith("try: 1 of 2 failed (invalid)")


def test_executor_returns_results_in_order_of_sizes():
    from avgaze.flows.definition import define_flow
    from avgaze.flows.task_executor import PrefectExecutor

    sizes = {"small": 1, "large": 3, "medium": 2}
    flow = define_flow("names")(lambda: PrefectExecutor(1)("echo", lambda name, _: name, sizes))
    assert flow() == list(sizes)


def test_temporary_server_applies_flow_retries_and_delay(monkeypatch):
    from prefect.runtime import flow_run

    from avgaze.flows.definition import define_flow

    attempts, delays_s = [], []
    monkeypatch.setattr("prefect.utilities.engine.time", SimpleNamespace(sleep=delays_s.append))
    subflow = define_flow("inner", run_name="{name}")(lambda name: flow_run.name)

    @define_flow("outer")
    def fail():
        attempts.append((flow_run.run_count, subflow("lab")))
        raise OSError("stale file handle")

    state = fail.with_options(retries=1, retry_delay_seconds=1000)(return_state=True)
    assert state.is_failed()
    assert attempts == [(1, "lab"), (2, "lab")]
    assert delays_s == [pytest.approx(1000, abs=120)]


def test_temporary_server_requires_its_secret_path():
    from avgaze.flows.flow_run_api import start_api_server

    url = start_api_server("/secret/api")
    with httpx.Client(trust_env=False) as client:
        created = client.post(f"{url}/flows/", json={"name": "any"}).json()
        assert client.get(f"{url}/flows/{created['id']}").json()["name"] == "any"
        assert client.get(f"{url.replace('secret', 'other')}/flows/{created['id']}").is_error
        assert client.get(f"{url}/deployments/absent").status_code == 404


@pytest.mark.parametrize("no_proxy", ["", "*"])
def test_flow_bypasses_proxy_for_its_server_only(monkeypatch, refusing_url, no_proxy):
    from avgaze.flows.definition import define_flow

    monkeypatch.setenv("http_proxy", refusing_url)
    monkeypatch.setenv("no_proxy", no_proxy)
    assert define_flow("any")(lambda: "finished")() == "finished"
    assert proxy_bypass_environment("example.invalid") == (no_proxy == "*")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no CPU affinity on this system")
def test_cpu_count_respects_affinity(tmp_path):
    program = "import os, avgaze.runtime.resources as c\n"
    program += "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(c.get_cpu_count())"
    assert run_command(tmp_path, sys.executable, "-c", program) == "1\n"


def test_flow_names_unreachable_server(lab, refusing_url):
    url = f"{refusing_url}/api"
    command = "avgaze", "fetch", "lab"
    output = run_command(lab.root, *command, expect_success=False, PREFECT_API_URL=url)
    assert "unset PREFECT_API_URL" in output


def test_flow_rejects_missing_workspace_directory(lab):
    from avgaze.flows.prepare import prepare

    with pytest.raises(AvgazeError) as raised:
        prepare(["lab"], workspace=lab.root / "absent")
    assert raised.value.expected == "an existing directory"


def test_prepare_finishes_the_other_datasets_when_one_fails(lab):
    declaration = USER_DECLARATION.replace("lab", "absent")
    (lab.declaration_directory / "absent.yaml").write_text(declaration)
    assert "did you mean 'lab'" in capture_error(lab, "prepare lab labb").fix
    error = capture_error(lab, "prepare absent,lab --no-optical-flow")
    assert "prepare: 1 of 2 failed (absent)" in error.__notes__[-1]
    assert len(list(lab.get_shard_directory("lab").glob("*.tar"))) == 3
    assert not lab.get_flow_directory("lab").exists()


def test_prepare_overlaps_datasets_and_shares_its_workers(lab, monkeypatch):
    from avgaze.flows.prepare import prepare

    shutil.copy(lab.declaration_directory / "lab.yaml", lab.declaration_directory / "other.yaml")
    both_started, worker_slot = threading.Barrier(2, timeout=120), threading.Lock()
    plan_ingest, ingest_video = ingest_stage_module.plan_ingest, ingest_dataset_module.ingest_video
    had_free_slot = []

    def plan_together(*arguments):
        both_started.wait()
        return plan_ingest(*arguments)

    def ingest_exclusively(*arguments, **options):
        had_free_slot.append(not worker_slot.locked())
        with worker_slot:
            return ingest_video(*arguments, **options)

    monkeypatch.setattr(ingest_stage_module, "plan_ingest", plan_together)
    monkeypatch.setattr(ingest_dataset_module, "ingest_video", ingest_exclusively)
    results = prepare(["lab", "other"], workspace=lab.root, with_optical_flow=False, workers=1)
    assert list(results) == ["lab", "other"]
    assert had_free_slot == [True] * 6


def test_ctrl_c_in_prepare_cancels_the_queued_tasks_of_its_subflows(lab):
    program = """
        import os, signal, time
        from avgaze.flows import prepare as module, task_executor as executor

        signal.signal(signal.SIGINT, signal.default_int_handler)
        started = []

        def interrupt(name, _advance):
            started.append(name)
            if len(started) == 1:
                time.sleep(0.2)  # Until the flow waits.
                os.kill(os.getpid(), signal.SIGINT)
                executor._shared_pool.get().interrupted.wait(30)

        videos = dict.fromkeys("abcdef", 1)
        module.ingest = lambda *_, **__: executor.PrefectExecutor(1)("ingest", interrupt, videos)
        try:
            module.prepare.with_options(name="renamed")(["lab"], workers=1)
        except KeyboardInterrupt:
            print("started", *started)
    """
    assert "started a\n" in run_command(lab.root, sys.executable, "-c", textwrap.dedent(program))
