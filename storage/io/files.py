"""Files at a path or a URL: reads, atomic writes and listings, all with retries."""

import errno
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from itertools import count
from pathlib import Path
from typing import IO, Any, cast
from uuid import uuid4

import fsspec

from fastpyr.errors import InputError
from fastpyr.storage.io.block_cache import PrefetchingCache
from fastpyr.storage.io.formats import CorruptDataError
from fastpyr.storage.io.retries import call_with_retry, format_error
from fastpyr.storage.io.urls import (
    encode_http_url,
    has_ambiguous_host,
    is_http_url,
    is_remote,
    redact_url,
)
lazy from fastpyr.storage.io.http_files import get_http_filesystem, open_http_file

TEMPORARY_PREFIX = ".fastpyr-partial-"
_VERSION_KEYS = ("ETag", "etag", "Last-Modified", "mtime", "created")

# Called before a remote write or a deletion is retried. It raises if the writer no longer holds the
# output, as after a worker was cut off from the network.
write_guard: ContextVar[Callable[[], object]] = ContextVar("write_guard", default=bool)


def compute_digest(*parts: object) -> str:
    """Return a 96-bit hash of strings, numbers and containers of them, in hexadecimal."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=12).hexdigest()


def _is_s3_url(url: str) -> bool:
    return url[:6].lower().startswith(("s3://", "s3a://"))


def get_filesystem(url: str) -> tuple[Any, str]:
    """Return the fsspec file system of a path or URL, and the path within it."""
    if not is_remote(url):
        return fsspec.filesystem("file"), url
    if has_ambiguous_host(url):
        raise InputError(
            f"the host of the URL that ends in {redact_url(url).partition('://')[2]} is ambiguous; "
            'write "@" as %40 in a password or path, and "/" as %2F in a password'
        )
    path = url.partition("://")[2]
    is_s3 = _is_s3_url(url)
    if is_s3 and redact_url(url) != url:
        raise InputError(f"{redact_url(url)}: give credentials in the environment, not in the URL")
    # `url_to_fs` splits at "::", which object keys, queries and IPv6 addresses may contain.
    try:
        if is_http_url(url):
            return get_http_filesystem(), encode_http_url(url)
        if is_s3:
            return fsspec.filesystem("s3", use_listings_cache=False), path.rstrip("/")
        return cast(tuple[Any, str], fsspec.core.url_to_fs(url, use_listings_cache=False))
    except (ImportError, ValueError) as error:
        hint = "`pip install 'fastpyr[s3]'` first" if is_s3 else format_error(error)
        raise InputError(f"cannot open {redact_url(url)}: {hint}") from None


def open_file(url: str, block_size: int = 4 << 20) -> IO[bytes]:
    """Open a seekable file for reading. A remote file is fetched `block_size` bytes at a time."""
    if not is_remote(url):
        return open(url, "rb")  # noqa: PTH123 (a Path costs as much as reading a small image)
    filesystem, path = get_filesystem(url)
    if is_http_url(url):
        return call_with_retry(url, lambda: open_http_file(path, block_size))
    options: dict[str, Any] = {"block_size": block_size}
    if filesystem.async_impl:  # others may have one connection, which threads cannot share
        options["cache_type"] = PrefetchingCache.name
    return cast(IO[bytes], call_with_retry(url, lambda: filesystem.open(path, "rb", **options)))


def read_bytes(url: str) -> bytes:
    """Return the content of a file."""

    def read_content() -> bytes:
        if is_remote(url):
            filesystem, path = get_filesystem(url)
            return bytes(filesystem.cat_file(path))
        with open_file(url) as file:
            return file.read()

    return call_with_retry(url, read_content)


def write_bytes(url: str, data: bytes, *, exclusive: bool = False, durable: bool = True) -> None:
    """Write a file atomically. With `exclusive`, raise FileExistsError if it exists.

    Without `durable`, a local file is not synced, so a power failure may truncate it. A remote file
    is written atomically only by an object store, and `exclusive` needs `lock_remote_file` to be.
    """
    if not is_remote(url):
        call_with_retry(url, lambda: _write_local_file(Path(url), data, exclusive, durable))
        return
    if exclusive and exists(url):
        raise FileExistsError(errno.EEXIST, "File exists", redact_url(url))
    filesystem, path = _prepare_remote_write(url)

    def put_object() -> None:
        if exclusive:
            try:
                filesystem.pipe_file(path, data, mode="create")
                return
            except OSError as error:
                if error.errno != errno.ENOSYS:  # the service has no conditional PUT
                    raise
        filesystem.pipe_file(path, data)

    _write_with_retry(url, put_object)


def upload_file(path: Path, url: str) -> None:
    """Copy a local file to a URL."""
    filesystem, remote_path = _prepare_remote_write(url)
    _write_with_retry(url, lambda: filesystem.put_file(str(path), remote_path))


def _write_with_retry(url: str, write: Callable[[], object]) -> None:
    attempt_indices = count()

    def attempt_write() -> None:
        if next(attempt_indices):
            write_guard.get()()
        write()

    call_with_retry(url, attempt_write)


def _get_write_filesystem(url: str) -> tuple[Any, str]:
    """Return `get_filesystem(url)` without its own retries, which would bypass `write_guard`."""
    filesystem, path = get_filesystem(url)
    if _is_s3_url(url):
        config = filesystem.config_kwargs | {"retries": {"total_max_attempts": 1}}
        filesystem = fsspec.filesystem("s3", use_listings_cache=False, config_kwargs=config)
        filesystem.retries = 1
    return filesystem, path


def _prepare_remote_write(url: str) -> tuple[Any, str]:
    """Return the file system and path, after creating the parent directories that it may need."""
    filesystem, path = _get_write_filesystem(url)
    if not _is_s3_url(url):  # s3fs would create the bucket
        with suppress(OSError):  # another worker created them, or the write reports the cause
            filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
    return filesystem, path


def _write_local_file(path: Path, data: bytes, is_exclusive: bool, is_durable: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path if is_exclusive else path.with_name(TEMPORARY_PREFIX + uuid4().hex)
    file = temporary_path.open("xb")
    try:
        with file:
            file.write(data)
            file.flush()
            if is_durable:
                os.fsync(file.fileno())
        if not is_exclusive:
            temporary_path.replace(path)
    except OSError as error:
        temporary_path.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def read_json(url: str) -> Any:
    """Return the value in a JSON file. Raise CorruptDataError if it does not parse."""
    content = read_bytes(url)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CorruptDataError(f"{redact_url(url)} is damaged: {error}") from error


def write_json(url: str, value: Any, *, exclusive: bool = False) -> None:
    """Write a JSON file, as `write_bytes` does."""
    write_bytes(url, json.dumps(value, separators=(",", ":")).encode(), exclusive=exclusive)


def read_file_metadata(url: str) -> dict[str, Any] | None:
    """Return fsspec's metadata of a file or directory, or None if it does not exist.

    Any other failure, such as HTTP 403 or 503, raises an OSError that names it.
    """
    filesystem, path = get_filesystem(url)
    try:
        return dict(call_with_retry(url, lambda: filesystem.info(path)))
    except FileNotFoundError, NotADirectoryError:
        return None


def get_version_tag(metadata: Mapping[str, Any]) -> str:
    """Return the ETag or else the modification time in a file's `metadata`; "" if neither."""
    return str(next((metadata[key] for key in _VERSION_KEYS if key in metadata), ""))


def exists(url: str) -> bool:
    """Return whether a file or directory exists."""
    return read_file_metadata(url) is not None


def remove_file(url: str) -> None:
    """Delete one file, if it exists."""
    filesystem, path = _get_write_filesystem(url)
    with suppress(FileNotFoundError):
        _write_with_retry(url, lambda: filesystem.rm_file(path))


def list_directory(url: str, *, recursive: bool = False) -> dict[str, int]:
    """Return the size of each entry by name; with `recursive`, of all files below the directory.

    A directory that does not exist is empty.
    """
    return {name: entry["size"] for name, entry in _list_entries(url, recursive).items()}


def list_files(url: str) -> dict[str, dict[str, Any]]:
    """Return fsspec's metadata of all files below a directory, by relative path."""
    return _list_entries(url, recursive=True)


def _list_entries(url: str, recursive: bool) -> dict[str, dict[str, Any]]:
    filesystem, path = get_filesystem(url)
    try:
        if recursive:
            entries = call_with_retry(url, lambda: filesystem.find(path, detail=True)).values()
        else:
            entries = call_with_retry(url, lambda: filesystem.ls(path, detail=True))
    except FileNotFoundError, NotADirectoryError:
        return {}
    prefix_length = len(path.rstrip("/")) + 1
    entries_by_name = {entry["name"][prefix_length:].rstrip("/"): entry for entry in entries}
    entries_by_name.pop("", None)  # object stores may list the directory itself
    return entries_by_name


def iterate_directory(url: str, prefix: str = "") -> Iterator[dict[str, Any]]:
    """Yield fsspec's metadata of the entries of a remote directory whose names start with `prefix`.

    S3 is listed a page at a time. There a directory's name may be empty, so that `url` ends in "/".
    """
    filesystem, path = get_filesystem(url)
    if not _is_s3_url(url):
        entries = call_with_retry(url, lambda: filesystem.ls(path, detail=True))
        for entry in sorted(entries, key=lambda entry: entry["name"]):
            if entry["name"].rstrip("/").rpartition("/")[2].startswith(prefix):
                yield entry | {"name": entry["name"].rstrip("/")}
        return
    bucket, _, directory = f"{url.partition('://')[2]}/".partition("/")
    request = {"Bucket": bucket, "Prefix": directory + prefix, "Delimiter": "/"}
    while True:
        page = call_with_retry(url, lambda: filesystem.call_s3("list_objects_v2", **request))
        for file in page.get("Contents", []):
            if not file["Key"].endswith("/"):
                yield {"name": file["Key"], "type": "file", "size": file["Size"], **file}
        for subdirectory in page.get("CommonPrefixes", []):
            yield {"name": subdirectory["Prefix"].removesuffix("/"), "type": "directory"}
        if not page.get("IsTruncated"):
            return
        request["ContinuationToken"] = page["NextContinuationToken"]


def map_concurrently[T, R](
    function: Callable[[T], R], items: Iterable[T], concurrency: int = 16
) -> Iterator[R]:
    """Map `function` over `items` in order, in `concurrency` threads, to hide storage latency."""
    context = copy_context()  # for `write_guard`

    def call_function(item: T) -> R:
        return context.copy().run(function, item)

    pool = ThreadPoolExecutor(concurrency)
    try:
        yield from pool.map(call_function, items, buffersize=concurrency)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
