"""The on-disk cache of the kernels' machine code."""

import hashlib
import os
import pickle
import stat
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
import platformdirs
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from fastpyr.core.kernels.dependencies import compute_source_digest

_LIBRARY_VERSIONS = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)


class KernelCache(NullCache):  # type: ignore[misc]
    """One file for each kernel and signature, named by a digest of all inputs to its compilation.

    Numba's own cache misses changes to callees, fails on a read-only installation, and shares an
    index that a crash or a second worker can corrupt. Here a corrupt file is a cache miss.
    """

    def __init__(self, function: Callable[..., Any], on_miss: Callable[[], None]) -> None:
        self._function = function
        self._on_miss = on_miss

    def load_overload(self, signature: object, context: Any) -> Any:
        with suppress(OSError):
            file_name = self._build_file_name(signature, context.codegen())
            for directory in _iterate_cache_directories():
                if payload := _read_payload(directory / file_name):
                    rtsys.initialize(context)  # sufficient for loading; a refresh takes 0.4 s
                    return CompileResult._rebuild(context, *pickle.loads(payload))
        self._on_miss()
        return None

    def save_overload(self, signature: object, result: Any) -> None:
        with suppress(OSError):  # without a writable directory, each process compiles for itself
            file_name = self._build_file_name(signature, result.codegen)
            for directory in _iterate_cache_directories():
                if os.access(directory, os.W_OK):
                    _write_payload(directory / file_name, dumps(result._reduce()))

    def _build_file_name(self, signature: object, codegen: Any) -> str:
        function = self._function
        key = (
            _LIBRARY_VERSIONS,
            numba.config.BOUNDSCHECK,
            codegen.magic_tuple(),
            compute_source_digest(function.__module__),
            function.__code__.co_firstlineno,
            str(signature),
        )
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        return f"{function.__module__}.{function.__name__}-{digest}"


def _iterate_cache_directories() -> Iterator[Path]:
    """Create and yield the trusted cache directories, up to the first writable one."""
    for get_directory in _get_user_directory, _get_temporary_directory:
        try:
            directory = get_directory()
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = directory.lstat()
        except OSError, RuntimeError:  # RuntimeError: the user has no home directory
            continue
        if _is_trusted(status):
            yield directory
            if os.access(directory, os.W_OK):
                return


def _get_user_directory() -> Path:
    root = os.environ.get("FASTPYR_CACHE_DIR") or platformdirs.user_cache_dir("fastpyr")
    return Path(root, "kernels").expanduser()


def _get_temporary_directory() -> Path:
    if sys.platform == "win32":  # each user has a separate temporary directory
        return Path(tempfile.gettempdir(), "fastpyr-kernels")
    return Path(tempfile.gettempdir(), f"fastpyr-kernels-{os.geteuid()}")


def _is_trusted(status: os.stat_result) -> bool:
    """Return whether only this user and root can write to a file or directory."""
    if sys.platform == "win32":  # `mkdir(mode=0o700)` sets an ACL, which `stat` does not report
        return True
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (0, os.geteuid()) and not is_shared


def _read_payload(path: Path) -> bytes | None:
    """Return the decompressed content of `path`, or None if it is missing, untrusted or corrupt."""
    with suppress(OSError, zlib.error), path.open("rb") as file:
        # Check the open file: another user may be able to replace a parent directory.
        if _is_trusted(os.fstat(file.fileno())):
            return zlib.decompress(file.read())
    return None


def _write_payload(path: Path, payload: bytes) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, delete_on_close=False) as file:
        file.write(zlib.compress(payload, 1))
        file.close()
        Path(file.name).replace(path)
