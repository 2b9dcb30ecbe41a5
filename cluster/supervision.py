"""Supervised execution of one shard, which identifies an item that hangs or crashes.

A shard first runs in a thread of its worker. After a timeout or the loss of a worker, it runs in a
child process that reports each item that it starts. An item on which two attempts fail is marked
as failed, and the shard runs again without it.
"""

import os
import pickle
import signal
import subprocess
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from queue import Empty, SimpleQueue
from typing import IO, Any, cast

import cloudpickle
import psutil

from fastpyr.cluster.processes import start_module

# Idle time is counted in polls, so that a suspended machine does not cause a timeout.
POLL_INTERVAL = 0.1
MAX_ITEM_FAILURES = 2
MAX_SHARD_FAILURES = 3


class Heartbeat:
    """Reports the item that the work is processing, and holds the items that it must skip."""

    def __init__(self, failed_items: Mapping[int, str] | None = None) -> None:
        self.failed_items = failed_items or {}  # index in the shard -> cause
        self.item_index: int | None = None
        self.beat_count = 0
        self.is_abandoned = False

    def start_item(self, item_index: int | None) -> None:
        """Call before each item, and with None before work that belongs to no item."""
        if self.is_abandoned:
            raise CancelledError
        self.item_index = item_index
        self.beat_count += 1


type Work = Callable[[Any, Heartbeat], Any]


@dataclass(frozen=True)
class AttemptLimits:
    timeout: float  # seconds for one item
    max_memory: float = inf  # bytes
    is_cancelled: Callable[[], bool] = bool


class _AttemptFailedError(Exception):
    """An attempt timed out or crashed."""

    def __init__(self, item_index: int | None, cause: str) -> None:
        self.item_index = item_index
        self.cause = cause


def supervise(work: Work, shard: Any, limits: AttemptLimits, isolated: bool) -> Any:
    """Return `work(shard, heartbeat)`, retrying without the items that hang or crash."""
    failed_items: dict[int, str] = {}
    failed_indices: list[int | None] = []
    while True:
        try:
            if isolated or failed_indices:
                return _run_in_child(work, shard, limits, failed_items)
            return _run_in_thread(work, shard, limits)
        except _AttemptFailedError as failure:
            failed_indices.append(failure.item_index)
            if failed_indices.count(None) == MAX_SHARD_FAILURES:
                raise ChildProcessError(
                    f"a shard {failure.cause}, {MAX_SHARD_FAILURES} times"
                ) from None
            failure_count = failed_indices.count(failure.item_index)
            if failure.item_index is not None and failure_count == MAX_ITEM_FAILURES:
                failed_items[failure.item_index] = failure.cause


def _make_timeout_error(item_index: int | None, limits: AttemptLimits) -> _AttemptFailedError:
    return _AttemptFailedError(item_index, f"hung its worker for over {limits.timeout:g} s")


class _ShardThread:
    """A thread that is reused for shards, so that their scratch buffers are allocated once.

    It is a daemon, because a hung one must not keep the process alive, and ends with this object.
    """

    def __init__(self) -> None:
        self.calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        threading.Thread(target=self._run_calls, args=[self.calls], daemon=True).start()
        weakref.finalize(self, self.calls.put, None)

    @staticmethod
    def _run_calls(calls: SimpleQueue[Callable[[], None] | None]) -> None:
        for call in iter(calls.get, None):
            call()


_thread_state = threading.local()


def _run_in_thread(work: Work, shard: Any, limits: AttemptLimits) -> Any:
    heartbeat = Heartbeat()
    result: Future[Any] = Future()

    def run_attempt() -> None:
        try:
            result.set_result(work(shard, heartbeat))
        except BaseException as error:
            result.set_exception(error)

    thread = vars(_thread_state).pop("thread", None) or _ShardThread()
    thread.calls.put(run_attempt)
    beat_count = 0
    idle_seconds = 0.0
    try:
        while not wait([result], POLL_INTERVAL).done:
            if limits.is_cancelled():
                raise CancelledError
            idle_seconds = (
                idle_seconds + POLL_INTERVAL if heartbeat.beat_count == beat_count else 0.0
            )
            beat_count = heartbeat.beat_count
            item_index = heartbeat.item_index
            if item_index is not None and idle_seconds > limits.timeout:
                raise _make_timeout_error(item_index, limits)
        _thread_state.thread = thread  # not reached after a timeout, so a hung thread is dropped
        return result.result()
    finally:
        heartbeat.is_abandoned = True


type _Message = tuple[str, Any]  # a kind ("pid", "item", "result", "error", "exit") and its value


def _run_in_child(
    work: Work, shard: Any, limits: AttemptLimits, failed_items: Mapping[int, str]
) -> Any:
    request = cloudpickle.dumps((work, shard, failed_items))
    # Dask's workers are daemons, to which multiprocessing denies children.
    child = start_module(__name__, stdout=subprocess.PIPE)
    stdin = cast(IO[bytes], child.stdin)
    messages: SimpleQueue[_Message] = SimpleQueue()
    try:
        # A thread, because Windows cannot read a pipe with a timeout.
        threading.Thread(target=_read_messages, args=[child.stdout, messages], daemon=True).start()
        with suppress(OSError):  # the child has exited, which `_read_messages` reports
            _send_message(stdin, request)
        return _wait_for_reply(child, messages, limits)
    finally:
        child.kill()
        child.wait()
        with suppress(OSError):
            stdin.close()


def _send_message(stream: IO[bytes], message: object) -> None:
    pickle.dump(message, stream)
    stream.flush()


def _read_messages(stream: IO[bytes], messages: SimpleQueue[_Message]) -> None:
    try:
        with stream, suppress(EOFError, pickle.UnpicklingError):
            while True:
                messages.put(pickle.load(stream))
    finally:
        messages.put(("exit", None))


def _wait_for_reply(
    child: subprocess.Popen[bytes], messages: SimpleQueue[_Message], limits: AttemptLimits
) -> Any:
    pid = child.pid
    item_index = None
    idle_seconds = 0.0
    while not limits.is_cancelled():
        try:
            message = messages.get(timeout=POLL_INTERVAL)
        except Empty:
            message = "idle", None
        match message:
            case "pid", pid:  # on Windows, `child` may be a virtual environment's launcher
                pass
            case "item", item_index:
                idle_seconds = 0.0
            case "result", payload:
                return cloudpickle.loads(payload)
            case "error", payload:
                raise cloudpickle.loads(payload)
            case "exit", _:
                status = child.wait()
                reason = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                raise _AttemptFailedError(item_index, f"killed its worker ({reason})")
            case "idle", _:
                idle_seconds += POLL_INTERVAL
                if item_index is not None and idle_seconds > limits.timeout:
                    raise _make_timeout_error(item_index, limits)
                with suppress(psutil.NoSuchProcess):
                    if psutil.Process(pid).memory_info().rss > limits.max_memory:
                        cause = "needed more memory than its worker has"
                        raise _AttemptFailedError(item_index, cause)
    raise CancelledError


def _serve_parent() -> None:
    """Run the child's side of `_run_in_child`."""
    # The work must not read from or print to the parent's pipes.
    from_parent = os.fdopen(os.dup(0), "rb")
    to_parent = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    class ReportingHeartbeat(Heartbeat):
        def start_item(self, item_index: int | None) -> None:
            _send_message(to_parent, ("item", item_index))

    def exit_with_parent() -> None:
        os.read(from_parent.fileno(), 1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _send_message(to_parent, ("pid", os.getpid()))
    request = pickle.load(from_parent)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    try:
        work, shard, failed_items = cloudpickle.loads(request)
        kind, value = "result", work(shard, ReportingHeartbeat(failed_items))
    except Exception as error:
        kind, value = "error", error
    _send_message(to_parent, (kind, cloudpickle.dumps(value)))


if __name__ == "__main__":
    _serve_parent()
