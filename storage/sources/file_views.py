"""Seekable read-only views of an open file."""

import io
import os
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

from fastpyr.storage.io import files
from fastpyr.storage.io.retries import call_with_retry


class FileView(io.RawIOBase):
    """A byte range of `file` with its own position. With a `url`, transient errors are retried."""

    def __init__(
        self, file: IO[bytes], offset: int = 0, length: int | None = None, url: str | None = None
    ) -> None:
        self._file = file
        self._offset = offset
        self._length = length
        self._url = url
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            if self._length is None:
                self._length = self._file.seek(0, os.SEEK_END) - self._offset
            offset += self._length
        if offset < 0:
            raise OSError(f"offset must not be negative; got {offset}")
        self._position = offset
        return offset

    def readinto(self, buffer: Buffer) -> int:
        target = memoryview(buffer).cast("B")
        if self._length is not None:
            target = target[: max(0, self._length - self._position)]
        read = partial(self._read, len(target))
        data = read() if self._url is None else call_with_retry(self._url, read)
        target[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read(self, length: int) -> bytes:
        self._file.seek(self._offset + self._position)
        return self._file.read(length)


@contextmanager
def open_with_retry(url: str) -> Iterator[IO[bytes]]:
    """Open `url` so that single reads are retried, and never the parser that calls them."""
    with files.open_file(url) as file:
        yield io.BufferedReader(FileView(file, url=url))
