"""Real servers on loopback, for tests and benchmarks."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

import s3fs

from tests.conftest import absent

SCRIPTS_DIRECTORY = Path(sys.executable).parent
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
LOOPBACK_ARGUMENTS = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
KEY, SECRET = "test-key", "test-secret"
S3_CONFIG = {
    "identities": [
        {
            "name": "test",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin", "Read", "List", "Write"],
        }
    ]
}


def find_free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def wait_until(condition, timeout_seconds=120):
    """Poll until `condition` returns true and raises no OSError."""
    for _ in range(timeout_seconds * 50):
        try:
            if condition():
                return
        except OSError:
            pass
        time.sleep(0.02)
    raise TimeoutError(f"{condition} did not come true")


def wait_for_port(port):
    wait_until(lambda: socket.create_connection(("127.0.0.1", port)).close() is None)


@contextmanager
def serve_http(get_response, *, is_chunked=False, has_ranges=True, headers=None):
    """Yield the base URL of a server. `get_response(request)` returns a body or an error status."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            body = get_response(self)
            status = 200
            response_headers = {"Connection": "close", **(headers or {})}
            byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if isinstance(body, int):
                status = body
                body = b""
            elif is_chunked:
                response_headers["Transfer-Encoding"] = "chunked"
                body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
            elif byte_range and has_ranges:
                status = 206
                body = body[int(byte_range[1]) : int(byte_range[2]) + 1]
            if "Transfer-Encoding" not in response_headers:
                response_headers["Content-Length"] = len(body)
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in response_headers.items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body)

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def run_process(*command, **options):
    default_options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **(default_options | options)) as process:
        try:
            yield process
        finally:
            process.kill()


def build_s3_environment(port):
    """Return dummy keys and an explicit endpoint, so that no client looks for real ones."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextmanager
def run_s3_server(directory):
    """Run SeaweedFS with one empty bucket, `bucket`, and yield its port."""
    (directory / "s3.json").write_text(json.dumps(S3_CONFIG))
    parts = ("s3", "master", "volume", "filer")
    names = [f"{part}.port{protocol}" for part in parts for protocol in ("", ".grpc")]
    ports = dict(zip(names, find_free_ports(len(names)), strict=True))
    with run_process(
        *("weed", "server", "-s3", f"-dir={directory}", f"-s3.config={directory}/s3.json"),
        *("-ip=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
        *("-master.volumeSizeLimitMB=256", "-volume.max=32"),
        *(f"-{name}={port}" for name, port in ports.items()),
        cwd=directory,
    ):
        wait_for_port(ports["s3.port"])
        endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        filesystem = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=endpoint)
        filesystem.call_s3("create_bucket", Bucket="bucket")
        wait_until(lambda: filesystem.pipe_file("bucket/.ready", b"ready"))
        yield ports["s3.port"]


@contextmanager
def use_s3_bucket(directory):
    """Make such a server this process's S3 endpoint, and yield a file system for it."""
    if not shutil.which("weed"):
        absent("no S3 server; see .ci/install-seaweedfs")
    with run_s3_server(directory) as port, patch.dict(os.environ, build_s3_environment(port)):
        s3fs.S3FileSystem.clear_instance_cache()
        yield s3fs.S3FileSystem(use_listings_cache=False)
    s3fs.S3FileSystem.clear_instance_cache()
