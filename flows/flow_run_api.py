"""The part of Prefect's REST API that its flow engine calls, served from memory.

Prefect's own server takes longer to import than the rest of a data stage's start-up. Without a UI
or a history, the engine only needs to read back the runs that it creates.
"""

import json
import threading
import time
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, override
from uuid import uuid4

type JsonObject = dict[str, Any]


def start_api_server(base_path: str) -> str:
    """Serve the API under `base_path` on the loopback interface, in a thread. Return its URL."""
    server = _ApiServer(base_path)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_address[1]}{base_path}"


class _ApiServer(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128  # `prepare` starts the subflows of all datasets at once.

    def __init__(self, base_path: str) -> None:
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.base_path = base_path
        self.records: dict[str, JsonObject] = {}  # Flows, flow runs and task runs, by ID.
        self.retry_times: dict[str, float] = {}  # On the monotonic clock, by flow run ID.

    def route_request(self, method: str, path: str, body: JsonObject) -> object:
        """Return the response to a request, or None if `path` is not served."""
        match method, *path.strip("/").split("/"):
            case "POST", "flows" | "flow_runs" | "task_runs":
                record: JsonObject = {"id": str(uuid4()), "name": "run", "run_count": 0}
                record |= {key: value for key, value in body.items() if value is not None}
                return self.records.setdefault(record["id"], record)
            case "POST", "flow_runs", "filter":
                return []  # The engine looks for an earlier run of a subflow to resume.
            case "GET", _, record_id:
                return self.records.get(record_id)
            case "PATCH", "flow_runs", run_id:
                self.records[run_id] |= body
                return {}
            case "PATCH", "flow_runs", _, "labels":
                return {}
            case "POST", "flow_runs", run_id, "set_state":
                return self._propose_state(self.records[run_id], body["state"])
        return None

    def _propose_state(self, run: JsonObject, state: JsonObject) -> JsonObject:
        """Accept `state`, unless the flow's `retries` or `retry_delay_seconds` apply."""
        policy = run["empirical_policy"]
        status, details = "ACCEPT", {"type": "accept_details"}
        if state["type"] == "RUNNING":
            if (delay_s := self.retry_times.pop(run["id"], 0) - time.monotonic()) > 0:
                wait_details = {"type": "wait_details", "delay_seconds": round(delay_s)}
                return {"status": "WAIT", "state": None, "details": wait_details}
            run["run_count"] += 1
        elif state["type"] == "FAILED" and run["run_count"] <= (policy.get("retries") or 0):
            self.retry_times[run["id"]] = time.monotonic() + (policy.get("retry_delay") or 0)
            state = {"type": "SCHEDULED", "name": "AwaitingRetry"}
            status, details = "REJECT", {"type": "reject_details"}
        run["state"] = state
        return {"status": status, "state": state, "details": details}


class _RequestHandler(BaseHTTPRequestHandler):
    server: _ApiServer
    disable_nagle_algorithm = True

    def _respond(self) -> None:
        response = None
        if self.path.startswith(self.server.base_path):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            path = self.path.removeprefix(self.server.base_path)
            response = self.server.route_request(self.command, path, body)
        with suppress(ConnectionError):  # The flow was interrupted.
            self.send_response(HTTPStatus.NOT_FOUND if response is None else HTTPStatus.OK)
            self.end_headers()
            self.wfile.write(json.dumps({} if response is None else response).encode())

    do_GET = do_PATCH = do_POST = _respond  # noqa: N815

    @override
    def log_message(self, format: str, *args: Any) -> None:
        pass
