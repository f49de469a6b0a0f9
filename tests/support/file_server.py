"""An HTTP file server on loopback, with fault injection."""

import threading
import time
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class FileServer(ThreadingHTTPServer):
    """A server for the files in `directory`.

    Each GET of a file consumes the first item of `faults[name]`, if any. A fault is an HTTP status
    code, "page" (an HTML page), "no range" (ignore the Range header), "no length" (omit
    Content-Length), or a pair of a failure type and a byte count. The types are "cut", "stall" and
    "quiet cut", which also omits Content-Length.
    """

    def __init__(self, directory, tls_context=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        scheme = "https" if tls_context else "http"
        if tls_context:
            self.socket = tls_context.wrap_socket(self.socket, server_side=True)
        self.directory, self.url = directory, f"{scheme}://127.0.0.1:{self.server_port}"
        self.faults, self.requests, self.bytes_sent = defaultdict(list), [], 0
        self.stalled, self.closing = threading.Event(), threading.Event()
        self.reported_size, self.headers = None, {}
        self.pause_s = 0  # The delay before each 64 kB chunk.
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_headers(self, status, **headers):
        self.send_response(status)
        for name, value in (self.server.headers | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def do_HEAD(self):
        file = self.server.directory / unquote(self.path[1:])
        if not file.is_file():
            return self.send_headers(404)
        self.send_headers(200, Content_Length=self.server.reported_size or file.stat().st_size)

    def do_GET(self):
        server, name = self.server, unquote(self.path[1:])
        server.requests.append(name)
        faults = server.faults[name.rpartition("/")[2]]
        fault = faults.pop(0) if faults else None
        if isinstance(fault, int) or not (server.directory / name).is_file():
            return self.send_headers(fault or 404, Content_Length=0)
        content = (server.directory / name).read_bytes()
        content = b"\n<!DOCTYPE html><title>Log in</title>" if fault == "page" else content
        kind, byte_count = fault if isinstance(fault, tuple) else (fault, len(content))
        range_start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        if range_start and fault not in ("no range", "page"):
            if range_start >= len(content):
                return self.send_headers(416)
            content_range = f"bytes {range_start}-{len(content) - 1}/{len(content)}"
            self.send_headers(
                206, Content_Length=len(content) - range_start, Content_Range=content_range
            )
            content = content[range_start:]
        else:
            # Apache sends this header for a .tar.gz. A client that decodes it stores a plain tar.
            encoding_headers = {"Content_Encoding": "gzip"} if name.endswith(".gz") else {}
            self.send_headers(
                200,
                **encoding_headers,
                **{} if kind in ("no length", "quiet cut") else {"Content_Length": len(content)},
            )
        with suppress(ConnectionError):
            for start in range(0, byte_count, 2**16):
                time.sleep(server.pause_s)
                self.wfile.write(content[start : min(start + 2**16, byte_count)])
        server.bytes_sent += len(content[:byte_count])
        if kind == "stall":
            server.stalled.set()
            server.closing.wait()
