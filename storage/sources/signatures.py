"""File signatures, which detect a change that leaves the size and modification time as they were.

A local file has a status (inode and change time) and a checksum of its content. A new status alone
means only that the checksum must be compared, so a copy or a remount invalidates no result.
"""

import os
import sys
import zlib
from collections.abc import Buffer, Iterable, Mapping
from concurrent.futures import Future
from io import FileIO
from itertools import starmap
from pathlib import Path
from stat import S_ISREG
from typing import Any, NamedTuple

from fastpyr.storage.io import files
from fastpyr.storage.io.read_ahead import Download
from fastpyr.storage.io.retries import call_with_retry
from fastpyr.storage.io.urls import is_http_url, is_remote, redact_url

SAMPLE_BLOCK_BYTES = 64 << 10
SAMPLE_BLOCK_COUNT = 16
SAMPLE_BYTES = SAMPLE_BLOCK_BYTES * SAMPLE_BLOCK_COUNT  # a file up to this size is read whole
_VALIDATOR_TAG = "validator-"


class Signature(NamedTuple):
    status: str
    checksum: int | None = None  # of a local file's bytes, or of an HTTP image's pixels

    @property
    def has_validator(self) -> bool:
        """Whether the status is derived from an HTTP ETag or Last-Modified header."""
        return self.status.startswith(_VALIDATOR_TAG)

    def has_same_content(self, other: Signature) -> bool:
        if self.checksum is None or other.checksum is None:
            return self.status == other.status
        return self.checksum == other.checksum


class SignedContent(NamedTuple):
    content: bytes
    signature: Signature | None


def format_local_status(result: os.stat_result) -> str:
    # On Windows, `st_ctime` is the creation time, which a write does not change.
    change_time = result.st_mtime_ns if sys.platform == "win32" else result.st_ctime_ns
    return f"{result.st_ino:x}-{change_time:x}"


def compute_url_signature(url: str) -> Signature:
    """Return the signature of an HTTP resource whose server gives no validator."""
    return Signature(files.compute_digest(url))


def read_signature(url: str) -> Signature | None:
    """Return a file's signature; None for a directory, or for an object whose key has its ETag."""
    if is_http_url(url):
        return _read_http_signature(url)
    return None if is_remote(url) else _read_local_signature(url)


def read_signature_if_possible(url: str) -> Signature | None:
    """Like `read_signature`, but errors are left to the read that follows."""
    try:
        return read_signature(url)
    except OSError, ValueError:
        return compute_url_signature(url) if is_http_url(url) else None


def _read_http_signature(url: str) -> Signature:
    metadata = files.read_file_metadata(url)
    if metadata is None:
        raise FileNotFoundError(redact_url(url))
    return _compute_http_signature(url, metadata)


def _compute_http_signature(url: str, headers: Mapping[str, Any]) -> Signature:
    if etag := headers.get("ETag"):  # it identifies the content, however the URL is signed
        return Signature(_VALIDATOR_TAG + files.compute_digest(etag))
    if last_modified := headers.get("Last-Modified"):
        return Signature(_VALIDATOR_TAG + files.compute_digest(url, last_modified))
    return compute_url_signature(url)


def _read_local_signature(path: str) -> Signature | None:
    if not S_ISREG(Path(path).stat().st_mode):  # opening a FIFO would block
        return None
    with FileIO(path) as file:

        def read_block(offset: int, length: int) -> bytes:
            file.seek(offset)
            return file.read(length)

        result = os.fstat(file.fileno())
        blocks = starmap(read_block, _get_sampled_ranges(result.st_size))
        return Signature(format_local_status(result), _compute_checksum(blocks))


def _get_sampled_ranges(byte_count: int) -> list[tuple[int, int]]:
    """Return the offset and length of each block that a file's checksum covers."""
    if byte_count <= SAMPLE_BYTES:
        return [(0, byte_count)]
    last_offset = byte_count - SAMPLE_BLOCK_BYTES
    return [
        (last_offset * index // (SAMPLE_BLOCK_COUNT - 1), SAMPLE_BLOCK_BYTES)
        for index in range(SAMPLE_BLOCK_COUNT)
    ]


def _compute_checksum(blocks: Iterable[Buffer]) -> int:
    checksum = 0
    for block in blocks:
        checksum = zlib.crc32(block, checksum)
    return checksum


def sign_download(url: str, download: Future[Download]) -> SignedContent:
    """Return a remote file's content with what `read_signature` would give."""
    content, headers = download.result()
    return SignedContent(
        content, _compute_http_signature(url, headers) if is_http_url(url) else None
    )


def read_signed_file(path: str) -> SignedContent:
    """Return a local file's content with what `read_signature` would give, from one read."""
    return call_with_retry(path, lambda: _read_signed_local_file(path))


def _read_signed_local_file(path: str) -> SignedContent:
    with FileIO(path) as file:
        result = os.fstat(file.fileno())
        content = file.readall()
    if not S_ISREG(result.st_mode):
        return SignedContent(content, None)
    view = memoryview(content)
    blocks = (view[offset : offset + length] for offset, length in _get_sampled_ranges(len(view)))
    return SignedContent(content, Signature(format_local_status(result), _compute_checksum(blocks)))
