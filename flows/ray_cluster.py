"""Execution of tasks on the Ray cluster at `AVGAZE_RAY`, whose nodes share the workspace."""

import logging
import os
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import cv2
from prefect.task_runners import TaskRunner

from avgaze.artifacts.code_dependencies import compute_code_digest
from avgaze.core.errors import AvgazeError, format_list
from avgaze.core.progress import ProgressCallback, log_status
from avgaze.core.workspace import Workspace
from avgaze.flows.ephemeral_server import disable_events, get_user_server_url
from avgaze.preprocessing.media.tool_versions import get_tool_versions
from avgaze.runtime.subprocesses import make_signal_restorer

_ADDRESS_VARIABLE = "AVGAZE_RAY"
_CONNECT_TIMEOUT_S = 10


@dataclass(frozen=True)
class RayCluster:
    """Connection to a Ray cluster, with the checks that each node must pass."""

    marker_path: Path  # A file with a random name, which identifies the workspace.
    modules: tuple[str, ...]  # The modules that the tasks run.

    @classmethod
    def from_environment(cls, workspace: Workspace, *modules: str) -> RayCluster | None:
        """Connect to the cluster at `AVGAZE_RAY`, or return None if that variable is unset."""
        if not (address := os.environ.get(_ADDRESS_VARIABLE, "").strip()):
            return None
        _connect_to_cluster(address)
        marker_directory = workspace.state_directory / "id"
        marker_directory.mkdir(parents=True, exist_ok=True)
        marker = next(marker_directory.iterdir(), marker_directory / secrets.token_hex(8))
        marker.touch()
        return cls(marker, modules)

    def create_task_runner(self) -> TaskRunner[Any]:
        """Return a Prefect task runner that submits to this cluster."""
        from prefect_ray import RayTaskRunner

        runner: TaskRunner[Any] = RayTaskRunner()
        return runner

    def put_function[R](
        self, function: Callable[[str, ProgressCallback], R]
    ) -> Callable[[str, ProgressCallback], R]:
        """Put `function` in Ray's object store, and return a wrapper that workers call.

        `function` contains the plans of all videos, so it is sent once per worker, not per task.
        """
        import ray

        return partial(_run_shared_function, self, self.get_versions(), ray.put(function))

    def get_versions(self) -> dict[str, str]:
        """Return the versions of the code and the tools that determine the output bytes."""
        return {"avgaze's code": compute_code_digest(*self.modules)[:12], **get_tool_versions()}

    def translate_error(self, error: BaseException) -> BaseException:
        """Convert a Ray error to an `AvgazeError`. Return any other error unchanged."""
        from ray.exceptions import RayError

        if not isinstance(error, RayError):
            return error
        actual = " ".join(str(error).split())[-400:]
        fix = "check that each node has avgaze[ray] and enough memory, then run the command again"
        return AvgazeError(_ADDRESS_VARIABLE, "Ray's workers to finish their tasks", actual, fix)


def _connect_to_cluster(address: str) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import prefect_ray  # noqa: F401
        import ray
    except ImportError as error:
        fix = "run `pip install -e '.[ray]'` in avgaze's checkout"
        raise AvgazeError(_ADDRESS_VARIABLE, "the package prefect-ray", str(error), fix) from None
    if ray.is_initialized():
        return
    setup_hook = set_up_worker if get_user_server_url() else set_up_worker_without_server
    restore_signals = make_signal_restorer()
    try:
        if address != "auto":  # Ray would keep trying for minutes.
            head = urlsplit(f"//{address}")
            socket.create_connection((head.hostname, head.port or 0), _CONNECT_TIMEOUT_S).close()
        ray.init(
            address,
            logging_level=logging.CRITICAL,
            log_to_driver=False,
            runtime_env={"worker_process_setup_hook": f"{__name__}.{setup_hook.__name__}"},
        )
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        expected = "`auto` or the head's HOST:PORT, on a node of a running Ray cluster"
        fix = f"start one with `ray start`, or unset {_ADDRESS_VARIABLE} to work on this machine"
        raise AvgazeError(_ADDRESS_VARIABLE, expected, f"{address}: {error}", fix) from None
    restore_signals()
    node_count = sum(node["Alive"] for node in ray.nodes())
    if not (cpu_count := ray.cluster_resources().get("CPU", 0)):
        fix = "add a node with `ray start --address`"
        raise AvgazeError(
            _ADDRESS_VARIABLE, "a cluster with at least 1 CPU", f"0 CPUs on {node_count} nodes", fix
        )
    log_status(f"Ray: {node_count} nodes with {cpu_count:g} cores")


def set_up_worker() -> None:
    """Limit OpenCV to one thread in a Ray worker, which has one core."""
    cv2.setNumThreads(1)


def set_up_worker_without_server() -> None:
    """Set up a Ray worker that has no Prefect server to send events to."""
    set_up_worker()
    disable_events()


def _run_shared_function(
    cluster: RayCluster,
    expected_versions: dict[str, str],
    function_ref: Any,
    name: str,
    advance: ProgressCallback,
) -> Any:
    node = f"the Ray node {socket.gethostname()}"
    if not cluster.marker_path.exists():
        expected = f"this workspace at {cluster.marker_path.parents[2]}"
        fix = "put the workspace and its sources on a disk that all nodes mount at one path"
        raise AvgazeError(node, expected, f"no file {cluster.marker_path} on this node", fix)
    actual_versions = cluster.get_versions()
    if mismatched := [
        tool for tool in expected_versions if actual_versions[tool] != expected_versions[tool]
    ]:
        expected, actual = (
            format_list(f"{t} {versions[t]}" for t in mismatched)
            for versions in (expected_versions, actual_versions)
        )
        fix = "install the same versions on all nodes, because the output bytes depend on them"
        raise AvgazeError(node, expected, actual, fix)
    return _get_shared_object(function_ref)(name, advance)


@lru_cache(1)
def _get_shared_object(object_ref: Any) -> Any:
    import ray

    return ray.get(object_ref)
