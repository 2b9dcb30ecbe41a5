"""Zarr chunks through TensorStore, at a path or a URL.

TensorStore reads and writes local files itself. It encodes and decodes remote files in memory, and
fsspec transfers them, so that all of storage has one set of credentials and retries. (TensorStore's
S3 driver also retries a conditional write indefinitely on some S3-compatible servers.)
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

lazy import tensorstore as ts

from fastpyr.storage.io import files
from fastpyr.storage.io.formats import CorruptDataError
from fastpyr.storage.io.urls import escape_invalid_utf8, is_remote, redact_url


@cache
def _get_shared_context() -> Any:
    return ts.Context(
        {
            # Dask provides the parallelism.
            "data_copy_concurrency": {"limit": 1},
            "file_io_concurrency": {"limit": 1},
            # Checksums detect what a power failure loses, and pyramids can be recomputed.
            "file_io_sync": False,
        }
    )


class ChunkStore:
    """The files below a URL, for one batch of reads or writes.

    Call `fetch_files` before reading, and `publish_files` after writing.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        # TensorStore accepts only UTF-8 paths.
        self._is_buffered = is_remote(url) or escape_invalid_utf8(url) != url
        self._context = ts.Context({"memory_key_value_store": {}}, _get_shared_context())
        if self._is_buffered:
            spec = {"driver": "memory", "path": f"{escape_invalid_utf8(redact_url(url))}/"}
        else:
            spec = {"driver": "file", "path": f"{url}/"}
        self._store = ts.KvStore.open(spec, context=self._context).result()

    def open_array(
        self, path: str, metadata: Mapping[str, Any], *, allow_missing_chunks: bool = False
    ) -> Any:
        """Open an array without reading or writing its metadata file."""
        spec = {
            "driver": "zarr3",
            "metadata": metadata,
            "fill_missing_data_reads": allow_missing_chunks,
            "store_data_equal_to_fill_value": True,
        }
        store = self._store / f"{path}/"
        return ts.open(
            spec, kvstore=store, open=True, assume_metadata=True, context=self._context
        ).result()

    def fetch_files(self, names: Iterable[str]) -> None:
        """Make these files readable. A missing file fails only when its chunks are read."""

        def download_file(name: str) -> None:
            with suppress(FileNotFoundError):
                self._store[name] = files.read_bytes(f"{self._url}/{name}")

        if self._is_buffered:
            list(files.map_concurrently(download_file, names))

    def publish_files(self, names: Sequence[str]) -> dict[str, int]:
        """Complete the writes of these files, and return their sizes by name."""

        def upload_file(name: str) -> int:
            data = self._store[name]
            files.write_bytes(f"{self._url}/{name}", data)
            return len(data)

        if self._is_buffered:
            return dict(zip(names, files.map_concurrently(upload_file, names), strict=True))
        return {name: Path(self._url, name).stat().st_size for name in names}

    def write_files(self, contents: Mapping[str, bytes]) -> None:
        """Write and publish many small files, each atomically."""
        self.wait_for_results([self._store.write(name, data) for name, data in contents.items()])
        self.publish_files(list(contents))

    def wait_for_results(self, futures: Sequence[Any]) -> list[Any]:
        """Return the results of TensorStore futures, or raise OSError or CorruptDataError."""
        # Wait for all, even if one fails: the others may still be using the caller's memory.
        errors = [future.exception() for future in futures]
        for error in filter(None, errors):
            # TensorStore raises ValueError for everything, with its details in brackets.
            if match := re.search(r"os_error_code='(\d+)|OS error (\d+)", str(error)):
                code = int(match[1] or match[2])
                raise OSError(code, os.strerror(code), redact_url(self._url)) from error
            cause = re.split(r" \[\w+[= ]", str(error))[0].partition(": ")[2]
            raise CorruptDataError(cause) from error
        return [future.result() for future in futures]
