"""An S3 server on loopback, and a proxy that records responses and injects faults."""

import http.client
import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import botocore.config
import botocore.exceptions
import botocore.session

KEY, SECRET, BUCKET = "lab-key-4711", "lab-secret-0815", "lab"
_SERVICES = ("master", "volume", "filer", "s3")


def find_free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server_socket.getsockname()[1] for server_socket in sockets]


@contextmanager
def start_s3_server(directory):
    """Start SeaweedFS with an empty `BUCKET`, and yield a botocore client for it."""
    assert shutil.which("weed"), "`make test` installs it: python scripts/install_s3_server.py"
    user = {"name": "lab", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    users = {"identities": [user | {"actions": ["Admin", "Read", "Write", "List"]}]}
    (directory / "users.json").write_text(json.dumps(users))
    names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(names, find_free_ports(len(names)), strict=True))
    options = ports | {
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",  # Skips the leader election.
        "volume.minFreeSpace": "100MiB",
        "volume.max": 32,
        "dir": ".",
        "s3.config": "users.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": "s3.sock",
        "filer.localSocket": "filer.sock",
    }
    command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    client = botocore.session.Session().create_client(
        "s3",
        region_name="us-east-1",
        endpoint_url=f"http://127.0.0.1:{ports['s3.port']}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=botocore.config.Config(retries={"total_max_attempts": 1}),
    )
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while not _try_create_bucket(client):
                is_starting = server.poll() is None and time.monotonic() < deadline
                assert is_starting, (directory / "log").read_text()
                time.sleep(0.2)
            yield client
        finally:
            client.close()
            server.kill()
            for service in _SERVICES:  # SeaweedFS has no option for these socket paths.
                name = f"seaweedfs-{service}-grpc-{ports[f'{service}.port.grpc']}.sock"
                Path("/tmp", name).unlink(missing_ok=True)


def _try_create_bucket(client):
    try:
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket=BUCKET)
        return client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(2**16))
    except botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError:
        return False


class FaultInjectingProxy(ThreadingHTTPServer):
    """A proxy that fails one response for each entry in `faults`: an HTTP status, or "cut".

    `response_sizes` has the size in bytes of each response that was forwarded intact.
    """

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.target, self.faults, self.response_sizes = endpoint.removeprefix("http://"), [], []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _ProxyHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        connection = http.client.HTTPConnection(self.server.target)
        connection.request("GET", self.path, headers=dict(self.headers))
        response = connection.getresponse()
        content, fault = response.read(), self.server.faults and self.server.faults.pop(0)
        connection.close()
        if isinstance(fault, int):
            return self.send_error(fault)
        if not fault:
            self.server.response_sizes.append(len(content))
        self.send_response(response.status)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault else content)

    def log_message(self, *_):
        pass
