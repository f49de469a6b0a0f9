"""The flows on a real Prefect server on loopback: runs, artifacts and deployments."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.support.replicas import (
    STAVIS_DIRECTORIES,
    make_fold_lists,
    make_stavis_files,
    write_stavis,
)
from tests.support.workspaces import create_lab_workspace, create_workspace, run_command

pytestmark = pytest.mark.slow

TIMEOUT_S = 240
# Background services that poll the database and that no test needs.
UNUSED_SERVICES = (
    "CANCELLATION_CLEANUP",
    "EVENT_PERSISTER",
    "FOREMAN",
    "LATE_RUNS",
    "PAUSE_EXPIRATIONS",
    "SCHEDULER",
    "TRIGGERS",
)


def wait_until(get_value):
    """Return the first truthy result. The server records task runs a moment after they end."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := get_value()):
        assert time.monotonic() < deadline
        time.sleep(0.25)
    return value


@contextmanager
def start_process(command, directory, **environment):
    options = {"cwd": directory, "env": os.environ | environment, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class PrefectApiClient(httpx.Client):
    def request(self, *arguments, **options):
        """Retry as Prefect's own client does, because a locked SQLite database gives HTTP 503."""
        for _ in range(40):
            if (response := super().request(*arguments, **options)).status_code != 503:
                break
            time.sleep(0.25)
        return response

    def query_collection(self, collection, **filters):
        return self.post(f"/{collection}/filter", json=filters).raise_for_status().json()

    def is_healthy(self):
        with suppress(httpx.TransportError):
            return self.get("/health").is_success
        return False

    def list_subflow_runs(self, flow_run):
        """Return the runs by their flow's name."""
        names = {flow["id"]: flow["name"] for flow in self.query_collection("flows")}
        runs = self.query_collection(
            "flow_runs", flow_runs={"parent_flow_run_id": {"any_": [flow_run["id"]]}}
        )
        return sorted(((names[run["flow_id"]], run) for run in runs), key=lambda pair: pair[0])

    def list_completed_tasks(self, flow_run):
        runs = self.query_collection("task_runs", flow_runs={"id": {"any_": [flow_run["id"]]}})
        return {run["name"] for run in runs if run["state_type"] == "COMPLETED"}

    def get_artifacts(self, flow_run):
        artifacts = self.query_collection(
            "artifacts", artifacts={"flow_run_id": {"any_": [flow_run["id"]]}}
        )
        return {artifact["key"]: artifact["data"] for artifact in artifacts}

    def get_only_run(self, flow_name):
        (flow_run,) = self.query_collection("flow_runs", flows={"name": {"any_": [flow_name]}})
        return flow_run

    def run_deployment(self, name, /, **parameters):
        """Return the flow run once it has ended."""
        wait_until(lambda: self.get(f"/deployments/name/{name}").is_success)
        path = f"/deployments/{self.get(f'/deployments/name/{name}').json()['id']}/create_flow_run"
        created = self.post(path, json={"parameters": parameters})
        assert created.is_success, created.text

        def get_ended_run():
            flow_run = self.get(f"/flow_runs/{created.json()['id']}").json()
            return flow_run["state_type"] in ("COMPLETED", "FAILED", "CRASHED") and flow_run

        return wait_until(get_ended_run)


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = ["prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port), "--no-ui"]
    home = tmp_path_factory.mktemp("prefect")
    settings = {f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false" for name in UNUSED_SERVICES}
    with (
        start_process(command, home, PREFECT_HOME=str(home), **settings),
        PrefectApiClient(
            base_url=f"http://127.0.0.1:{port}/api", trust_env=False, timeout=60
        ) as client,
    ):
        wait_until(client.is_healthy)
        yield client


def test_served_flows_run_when_triggered(api, tmp_path):
    workspace, source = create_lab_workspace(tmp_path)
    script = """
        from prefect import serve
        from avgaze.flows.add import add
        from avgaze.flows.fetch import fetch
        from avgaze.flows.ingest import ingest
        from avgaze.flows.optical_flow import optical_flow
        from avgaze.flows.prepare import prepare

        serve(*(flow.to_deployment("lab") for flow in (add, fetch, ingest, optical_flow, prepare)))
    """
    (tmp_path / "serve.py").write_text(textwrap.dedent(script))
    environment = {"PREFECT_API_URL": str(api.base_url), "PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    parameters = {"name": "Pilot_1", "workspace": str(workspace.root), "videos": str(source)}
    with start_process([sys.executable, "serve.py"], tmp_path, **environment):
        failed = api.run_deployment("avgaze-ingest/lab", dataset="labb", workspace="workspace")
        added = api.run_deployment(
            "avgaze-add/lab", **parameters, gaze=str(source / "gaze.csv"), test=["c"], val=["b"]
        )
    assert failed["state_type"] == "FAILED"
    assert "did you mean 'lab'" in failed["state"]["message"]

    assert (added["state_type"], added["name"]) == ("COMPLETED", "Pilot_1"), added["state"]
    assert (
        workspace.get_shard_directory("Pilot_1") / "fold-1-test.txt"
    ).read_text() == "c-0000.tar\n"
    ((flow_name, ingested),) = api.list_subflow_runs(added)
    assert flow_name == "avgaze-ingest"
    wait_until(lambda: api.list_completed_tasks(ingested) >= set("abc"))
    (summary,) = api.get_artifacts(ingested).values()
    assert summary.startswith("    ingest Pilot_1: 3 videos, 120 frames, 3 gaze rows")
    ((key, checks),) = api.get_artifacts(added).items()
    assert key.startswith("avgaze-check-pilot-1-")
    assert "could not be checked" in checks

    schemas = [each["parameter_openapi_schema"] for each in api.query_collection("deployments")]
    assert len(schemas) == 5
    for name, schema in (item for each in schemas for item in each["properties"].items()):
        assert schema.keys() & {"type", "anyOf"}, name


def test_prepare_command_runs_the_six_datasets_as_subflows(api, tmp_path, server):
    videos = ["a", "b", "c"]
    lists = {
        n: text
        for name in STAVIS_DIRECTORIES
        for n, text in make_fold_lists(name, videos, 6).items()
    }
    for name in STAVIS_DIRECTORIES:
        write_stavis(server.directory / "stavis", name, make_stavis_files(name, videos, 6), lists)
    workspace = create_workspace(tmp_path / "workspace", "optical_flow: {width: 64, height: 48}")
    run_command(workspace.root, "avgaze", "prepare", PREFECT_API_URL=str(api.base_url))

    assert len(server.requests) == len(set(server.requests))  # The fold lists are shared.
    flow_run = api.get_only_run("avgaze-prepare")
    wait_until(lambda: api.list_completed_tasks(flow_run) >= set(STAVIS_DIRECTORIES))
    assert set(api.get_artifacts(flow_run)) == {
        f"avgaze-check-{name}" for name in STAVIS_DIRECTORIES
    }
    subflow_runs = api.list_subflow_runs(flow_run)
    assert sorted((flow_name, each["name"]) for flow_name, each in subflow_runs) == sorted(
        (f"avgaze-{stage}", name)
        for stage in ("ingest", "optical-flow")
        for name in STAVIS_DIRECTORIES
    )
    for _, subflow_run in subflow_runs:
        wait_until(lambda each=subflow_run: api.list_completed_tasks(each) >= set(videos))
    assert all(
        len(list(workspace.get_flow_directory(name).glob("*.tar"))) == len(videos)
        for name in STAVIS_DIRECTORIES
    )


@pytest.mark.parametrize("has_server", [True, False])
def test_add_runs_inside_user_flow(tmp_path, request, has_server):
    program = """
        from prefect import flow
        from avgaze.flows.add import add

        @flow
        def nightly():
            return add("own", videos="../sources/lab", gaze="../sources/lab/gaze.csv").shards

        print(len(list(nightly().glob("*.tar"))), "shards")
    """
    workspace, _ = create_lab_workspace(tmp_path)
    api = request.getfixturevalue("api") if has_server else None
    settings = {"PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "300"}
    settings |= {"PREFECT_API_URL": str(api.base_url)} if api else {}
    output = run_command(workspace.root, sys.executable, "-c", textwrap.dedent(program), **settings)
    assert "3 shards" in output
    if api:
        flow_run = api.get_only_run("nightly")
        for expected_name in ("avgaze-add", "avgaze-ingest", "avgaze-fetch"):
            ((flow_name, flow_run),) = api.list_subflow_runs(flow_run)
            assert flow_name == expected_name
