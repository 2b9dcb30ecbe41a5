"""An advisory lock on a local output path."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

lazy import filelock

from fastpyr.errors import InputError
from fastpyr.storage.io import files

LOCK_PREFIX = ".fastpyr-lock-"


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Hold an advisory lock, which the operating system releases if this process is killed."""
    lock_file_path = path.with_name(LOCK_PREFIX + files.compute_digest(path.name))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock_file = lock_file_path.open("ab")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    with lock_file:
        if not _acquire_lock(lock_file.fileno(), lock_file_path):
            raise InputError(f"another process is writing {path}")
        try:
            yield
        finally:
            # POSIX must unlink the file while it is locked. Windows cannot unlink an open file,
            # so there the unlink fails if the next holder has already opened it.
            if sys.platform == "win32":
                lock_file.close()
            with suppress(PermissionError):
                lock_file_path.unlink(missing_ok=True)


def _acquire_lock(descriptor: int, path: Path) -> bool:
    try:
        if not filelock.lock_descriptor(descriptor, blocking=False):
            return False
        # The previous holder may have unlinked the file after this process opened it.
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
    except OSError:  # the file system has no locks, so `OutputFile.write` detects the conflict
        return True
