"""A lock on a URL, for storage that may have no conditional write."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from uuid import uuid4

from fastpyr.storage.io import files
from fastpyr.storage.io.locks import LOCK_PREFIX

REMOTE_LOCK_EXPIRY = 30.0  # seconds
MAX_BACKOFF = 1.0  # seconds


@contextmanager
def lock_remote_file(url: str) -> Iterator[None]:
    """Wait until no other process holds the lock of `url`, and hold it for a short block.

    A process writes a lock file, and holds the lock if a listing then shows no other. Of two
    processes, at least one sees the other's file. This needs no conditional write, which some S3
    services reject and others ignore.
    """
    directory, _, name = url.rpartition("/")
    prefix = f"{LOCK_PREFIX}{files.compute_digest(name)}-"
    expiry_times: dict[str, float] = {}  # on this host's clock, since those of others may differ
    while True:
        lock_name = prefix + uuid4().hex
        files.write_bytes(f"{directory}/{lock_name}", b"")
        try:
            entries = files.iterate_directory(directory, prefix)
            other_names = {entry["name"].rpartition("/")[2] for entry in entries} - {lock_name}
            if not other_names:
                yield
                return
        finally:
            files.remove_file(f"{directory}/{lock_name}")
        for other_name in other_names:
            now = time.monotonic()
            if now > expiry_times.setdefault(other_name, now + REMOTE_LOCK_EXPIRY):
                files.remove_file(f"{directory}/{other_name}")  # its process was killed
        time.sleep(random.SystemRandom().uniform(0, MAX_BACKOFF))
