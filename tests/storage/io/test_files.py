"""Reading over HTTP, and the classification of storage errors."""

import errno
import gzip
import zipfile

import pytest

from fastpyr.errors import InputError
from fastpyr.storage.io import files, retries
from tests.helpers.servers import find_free_ports, serve_http

CONTENT = bytes(range(256)) * 40


@pytest.fixture
def short_retry_timeout(monkeypatch):
    monkeypatch.setattr(retries, "HTTP_RETRY_TIMEOUT_SECONDS", 0)


@pytest.mark.parametrize("options", [{}, {"is_chunked": True}, {"has_ranges": False}])
@pytest.mark.parametrize("block_size", [1000, 1 << 20])
def test_http_file_is_seekable(options, block_size):
    with (
        serve_http(lambda request: CONTENT, **options) as base_url,
        files.open_file(f"{base_url}/a.tar?range={{1}}::*", block_size) as file,
    ):
        assert file.read(3) == CONTENT[:3]
        file.seek(7001)
        assert file.read(10) == CONTENT[7001:7011]
        file.seek(0)
        assert file.read() == CONTENT


def test_request_has_encoded_path_and_unchanged_signature():
    with serve_http(lambda request: request.path.encode()) as base_url:
        target = files.read_bytes(f"{base_url}/a b%20c.jpg?sig=x%2fy+%7E#fragment")
    assert target == b"/a%20b%20c.jpg?sig=x%2fy+%7E"


@pytest.mark.parametrize("header", ["ETag", "Last-Modified"])
def test_version_tag_comes_from_response_header(header):
    with serve_http(lambda request: CONTENT, headers={header: "v1"}) as base_url:
        assert files.get_version_tag(files.read_file_metadata(f"{base_url}/a.jpg")) == "v1"


@pytest.mark.usefixtures("short_retry_timeout")
@pytest.mark.parametrize("function", [files.read_file_metadata, files.read_bytes, files.open_file])
@pytest.mark.parametrize("status", [403, 500, 503])
def test_http_error_names_status_and_hides_query(function, status, caplog):
    with serve_http(lambda request: status) as base_url, pytest.raises(OSError) as raised:
        function(f"{base_url}/a.tar?title=a b&token=secret")
    assert str(raised.value).startswith(f"{base_url}/a.tar: HTTP {status} ")
    assert "secret" not in str(raised.value) + caplog.text
    assert isinstance(raised.value, PermissionError) == (status == 403)


@pytest.mark.parametrize("status", [404, 410])
def test_missing_http_file_does_not_exist(status):
    with serve_http(lambda request: status) as base_url:
        assert not files.exists(f"{base_url}/a.tar")


@pytest.mark.usefixtures("short_retry_timeout")
def test_refused_connection_is_not_reported_as_missing():
    [port] = find_free_ports(1)
    with pytest.raises(OSError, match="Cannot connect"):
        files.exists(f"http://127.0.0.1:{port}/a.tar")


@pytest.mark.parametrize("status", [429, 503])
def test_transient_http_error_is_retried(status):
    responses = iter([status, CONTENT])
    with serve_http(lambda request: next(responses)) as base_url:
        assert files.read_bytes(f"{base_url}/a.jpg") == CONTENT


@pytest.mark.parametrize(
    ("error", "expected_call_count"),
    [
        (zipfile.BadZipFile("bad CRC"), 1),
        (gzip.BadGzipFile("bad magic"), 1),
        (NotImplementedError("compression method"), 1),
        (EOFError(), 1),
        (OSError(errno.ENOSPC, "full"), 1),
        (ConnectionResetError(), 2),
        (OSError(errno.EIO, "I/O error"), 2),
    ],
)
def test_only_transient_errors_are_retried(error, expected_call_count):
    errors = [error, InputError("second call")]

    def raise_next_error():
        raise errors.pop(0)

    with pytest.raises((OSError, InputError)):
        retries.call_with_retry("memory://bucket/a.zip", raise_next_error)
    assert 2 - len(errors) == expected_call_count


@pytest.mark.parametrize("proxy_prefix", ["http://", "", "http://user:secret@"])
def test_request_goes_through_proxy_unless_exempt(proxy_prefix, monkeypatch):
    def describe_request(request):
        return f"{request.path} {request.headers.get('Proxy-Authorization')}".encode()

    with serve_http(lambda request: CONTENT) as base_url, serve_http(describe_request) as proxy_url:
        monkeypatch.setenv("http_proxy", proxy_url.replace("http://", proxy_prefix))
        monkeypatch.setenv("no_proxy", "")
        authorization = "Basic dXNlcjpzZWNyZXQ=" if "@" in proxy_prefix else None
        assert files.read_bytes(f"{base_url}/a.jpg") == f"{base_url}/a.jpg {authorization}".encode()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert files.read_bytes(f"{base_url}/a.jpg") == CONTENT


def test_default_login_of_netrc_is_not_sent(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login user password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with serve_http(lambda request: request.headers.get("Authorization", "").encode()) as base_url:
        assert files.read_bytes(f"{base_url}/a.jpg") == b""
