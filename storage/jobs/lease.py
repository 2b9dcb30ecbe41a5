"""One run at a time on an output, on any storage.

Run N holds the output by creating `runs/N.json` and renewing it. Workers write nothing more once
their run has ended or has a successor, so one that was cut off cannot disturb the output later.
"""

import logging
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import psutil

from fastpyr.errors import InputError
from fastpyr.storage.io import files
from fastpyr.storage.io.remote_locks import lock_remote_file
from fastpyr.storage.io.urls import is_remote, redact_url
from fastpyr.storage.jobs.journal import JobJournal

logger = logging.getLogger(__name__)

RENEWAL_INTERVAL = 1.0  # seconds; each renewal also publishes the progress
RELEASE_TIMEOUT = 5.0  # seconds
EXPIRY_TIMEOUT = 20.0  # seconds
REREAD_DELAYS = (0.05, 0.2, 1.0, 0.0)  # seconds after each read of an incomplete record


@dataclass(frozen=True)
class Lease:
    journal: JobJournal
    run_number: int
    token: str
    follows_crash: bool = False  # whether the previous run died without releasing its lease

    def make_shard_id(self, index: int) -> str:
        """Return a shard ID that no other run uses."""
        return f"{self.run_number:04}-{index:07}"

    def check(self) -> None:
        """Raise InputError unless this run still holds the output, as seen from this host."""
        output = redact_url(self.journal.output)
        holder = _read_holder(self.journal, self.run_number)
        if holder.get("token") != self.token:
            raise InputError(
                f"{socket.gethostname()} does not see this job's output at {output}; "
                "it must be on storage that all workers share"
            )
        if files.exists(_get_lease_url(self.journal, self.run_number + 1)):
            raise InputError(f"another job has taken over {output}")
        if holder.get("ended"):
            raise InputError(f"run {self.run_number} of the job at {output} has ended")

    def call_guarded[R](self, function: Callable[..., R], *arguments: object) -> R:
        """Call `function`. A write that it retries first checks the lease again."""
        with files.write_guard.set(self.check):
            return function(*arguments)


def _get_lease_url(journal: JobJournal, run_number: int) -> str:
    return f"{journal.directory}/runs/{run_number:04}.json"


def _read_holder(journal: JobJournal, run_number: int) -> dict[str, Any]:
    """Return a run's lease record; an empty one if it is missing or corrupt."""
    for delay in REREAD_DELAYS:
        try:
            record = files.read_json(_get_lease_url(journal, run_number))
            return record if isinstance(record, dict) else {}
        except FileNotFoundError:
            break
        except InputError:  # an exclusive write to a disk is not atomic, nor any write over SFTP
            time.sleep(delay)
    return {}


def _describe_process(pid: int | None = None) -> dict[str, Any]:
    process = psutil.Process(pid)
    start_time = None
    if process.status() != psutil.STATUS_ZOMBIE:
        # Setting the clock moves the creation time only on Linux, where it moves the boot time too.
        origin = psutil.boot_time() if sys.platform == "linux" else 0
        start_time = round(process.create_time() - origin, 1)
    return {"host": socket.gethostname(), "pid": process.pid, "started": start_time}


def _is_process_alive(pid: int, holder: dict[str, Any]) -> bool:
    try:
        return _describe_process(pid).items() <= holder.items()
    except psutil.NoSuchProcess, ValueError:
        return False


def _is_running(journal: JobJournal, run_number: int) -> bool:
    holder = _read_holder(journal, run_number)
    match holder:
        case {"ended": True}:
            return False
        case {"host": host, "pid": int(pid), "renewed": float(renewal_time)} if (
            host == socket.gethostname()
        ):
            if not _is_process_alive(pid, holder):
                return False
            # A process may outlive its job, and fail to record that on a full disk.
            if time.time() - renewal_time < EXPIRY_TIMEOUT:
                return True
    logger.info("Waiting up to %d s to see whether an earlier run is still alive", EXPIRY_TIMEOUT)
    deadline = time.monotonic() + EXPIRY_TIMEOUT
    while time.monotonic() < deadline:
        time.sleep(RENEWAL_INTERVAL)
        if (latest_holder := _read_holder(journal, run_number)) != holder:
            return not latest_holder.get("ended")
    return False


def _find_last_run_number(journal: JobJournal) -> int:
    stems = (
        name.removesuffix(".json") for name in files.list_directory(f"{journal.directory}/runs")
    )
    return max((int(stem) for stem in stems if stem.isdecimal()), default=0)


def read_running_progress(journal: JobJournal) -> dict[str, Any] | None:
    """Return the progress that a running job last published; None if no job is running."""
    holder = _read_holder(journal, _find_last_run_number(journal))
    if holder.get("ended") or time.time() - holder.get("renewed", 0) > EXPIRY_TIMEOUT:
        return None
    if holder["host"] == socket.gethostname() and not _is_process_alive(holder["pid"], holder):
        return None
    return dict(holder.get("progress", {}))


@contextmanager
def acquire_lease(
    journal: JobJournal, get_progress: Callable[[], Mapping[str, Any]] = dict
) -> Iterator[Lease]:
    """Acquire the output, and renew the lease in a thread until the block ends."""
    last_run = _find_last_run_number(journal)
    run_number = last_run + 1
    url = _get_lease_url(journal, run_number)
    token = uuid4().hex
    record = _describe_process() | {"token": token, "renewed": time.time()}
    if not (last_run and _is_running(journal, last_run)):
        lock = lock_remote_file(url) if is_remote(url) else nullcontext()
        with lock, suppress(FileExistsError):  # perhaps from a retry of this same write
            files.write_json(url, record, exclusive=True)
    last_holder = _read_holder(journal, last_run) if last_run else {"ended": True}
    holder = _read_holder(journal, run_number) or last_holder
    if holder.get("token") != token:
        raise InputError(
            f"another job is writing {redact_url(journal.output)} "
            f"(process {holder.get('pid')} on {holder.get('host')})"
        )
    released = threading.Event()

    def renew_until_released() -> None:
        is_released = False
        while not is_released:
            is_released = released.wait(RENEWAL_INTERVAL)
            with suppress(OSError):  # the job gets the same error, and reports it
                if _read_holder(journal, run_number).get("token") == token:
                    state = {"renewed": time.time(), "ended": is_released}
                    files.write_json(url, record | state | {"progress": get_progress()})

    thread = threading.Thread(target=renew_until_released, name="fastpyr-lease", daemon=True)
    thread.start()
    try:
        lease = Lease(journal, run_number, token, follows_crash=not last_holder.get("ended"))
        with files.write_guard.set(lease.check):
            yield lease
    finally:
        released.set()
        thread.join(RELEASE_TIMEOUT)
