"""An S3 server in memory, with behaviors of other services that SeaweedFS does not have."""

import hashlib
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import s3fs

from tests.helpers.servers import build_s3_environment


def compute_etag(content):
    return f'"{hashlib.sha256(content).hexdigest()[:32]}"'


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        url = urlsplit(self.path)
        key = unquote(url.path).removeprefix("/bucket").removeprefix("/")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        objects = self.server.objects
        if error := self.server.get_error(self, key):
            status, code = error
            self.send_body(status, f"<Error><Code>{code}</Code></Error>".encode())
        elif self.command == "PUT":
            objects[key] = body  # conditions are ignored
            self.send_body(200, b"")
        elif self.command == "DELETE":
            objects.pop(key, None)
            self.send_body(204, b"")
        elif not key:
            self.send_body(200, self.build_listing(dict(parse_qsl(url.query))).encode())
        elif (content := objects.get(key)) is None:
            self.send_body(404, b"<Error><Code>NoSuchKey</Code></Error>")
        elif byte_range := self.headers.get("Range"):
            start, end = map(int, byte_range.removeprefix("bytes=").split("-"))
            self.send_body(206, content[start : end + 1], compute_etag(content))
        else:
            self.send_body(200, content, compute_etag(content))

    do_GET = do_HEAD = do_PUT = do_DELETE = handle_request

    def build_listing(self, query):
        prefix = query.get("prefix", "")
        entries = []
        for key, content in sorted(self.server.objects.copy().items()):
            if not key.startswith(prefix):
                continue
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if slash and "delimiter" in query:
                directory = escape(f"{prefix}{name}/")
                entries.append(f"<CommonPrefixes><Prefix>{directory}</Prefix></CommonPrefixes>")
            else:
                entries.append(
                    f"<Contents><Key>{escape(key)}</Key><Size>{len(content)}</Size>"
                    f"<ETag>{compute_etag(content)}</ETag></Contents>"
                )
        return f"<ListBucketResult>{''.join(dict.fromkeys(entries))}</ListBucketResult>"

    def send_body(self, status, body, etag='""'):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", etag)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def use_memory_bucket():
    """Serve `s3://bucket` to this process, and yield the server.

    Its `objects` holds the content by key. Its `get_error(request, key)` may be replaced to return
    an HTTP status and an S3 error code.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.objects = {}
        server.get_error = lambda request, key: None
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        environment = build_s3_environment(server.server_port) | {"AWS_MAX_ATTEMPTS": "1"}
        s3fs.S3FileSystem.clear_instance_cache()
        try:
            with patch.dict(os.environ, environment):
                yield server
        finally:
            s3fs.S3FileSystem.clear_instance_cache()
            server.shutdown()
