"""Files of plain arrays and a JSON header, as a NumPy archive. Reading one runs no code."""

import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastpyr.core.common.arrays import Array
from fastpyr.errors import InputError
from fastpyr.storage.io import files
from fastpyr.storage.io.formats import check_format_version
from fastpyr.storage.io.outputs import resolve_output
from fastpyr.storage.io.urls import Location

MAX_UNCOMPRESSED_BYTES = 1 << 30  # bytes, uncompressed


def pack_arrays(
    header: Mapping[str, Any], arrays: Mapping[str, Array], compress: bool = True
) -> bytes:
    """Return the content of an archive. `header` must have a "format" and a "version"."""
    buffer = io.BytesIO()
    members = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays}
    save = np.savez_compressed if compress else np.savez
    save(buffer, allow_pickle=False, **members)
    return buffer.getvalue()


def write_arrays(
    path: Location,
    header: Mapping[str, Any],
    arrays: Mapping[str, Array],
    uncompressed: bool = False,
) -> None:
    """Write an archive atomically. `uncompressed` trades size for speed."""
    files.write_bytes(resolve_output(path), pack_arrays(header, arrays, compress=not uncompressed))


def unpack_arrays(
    content: bytes, name: str, format: str, version: int, max_bytes: float = MAX_UNCOMPRESSED_BYTES
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the header and the arrays. Call it, and use them, under `translate_format_errors`."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > max_bytes:
            raise InputError(f"{name} unpacks to over {max_bytes / 2**30:g} GiB, the limit")
    arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))
    header = json.loads(arrays.pop("header").tobytes())
    if header["format"] != format:
        raise ValueError(f"its format is {header['format']}")
    check_format_version(header, name, version)
    return header, arrays
