"""The interface through which the runner executes shards, and its in-process implementation."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, Protocol

from fastpyr.cluster.supervision import AttemptLimits, Work, supervise

# The event that cancels the job of the current thread, if it was started in the background.
cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


def check_cancellation() -> None:
    """Raise CancelledError if this thread's job was cancelled. Call it in each waiting loop."""
    event = cancel_event.get()
    if event is not None and event.is_set():
        raise CancelledError


class WorkerLostError(Exception):
    """A worker died while running this shard, which may or may not be its cause."""


class Task(Protocol):
    def add_done_callback(self, fn: Callable[[Any], object], /) -> None: ...


class Executor(Protocol):
    def get_slot_count(self) -> int:
        """Return how many shards run at once."""

    def run_on_each_host(self, probe: Callable[[], None]) -> None:
        """Call `probe` once on each host, and raise what it raises."""

    def share_work(self, work: Work, task_name: str) -> AbstractContextManager[Any]:
        """Provide a handle to `work` for tasks, so that it is sent to each worker only once."""

    def submit(self, work: Any, shard: Any, timeout: float, isolated: bool, urgent: bool) -> Task:
        """Start a shard; `work` is a handle from `share_work`."""

    def get_result(self, task: Any) -> Any:
        """Return a finished task's result, or raise its exception or `WorkerLostError`."""

    def cancel(self, task: Any) -> None: ...

    def close(self) -> None: ...


class ThreadExecutor:
    """Runs shards in this process. Kernels and decoders release the GIL."""

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._pool = ThreadPoolExecutor(thread_count, "fastpyr")
        self._closed = threading.Event()

    def get_slot_count(self) -> int:
        return self._thread_count

    def run_on_each_host(self, probe: Callable[[], None]) -> None:
        probe()

    def share_work(self, work: Work, task_name: str) -> AbstractContextManager[Work]:
        return nullcontext(work)

    def submit(self, work: Work, shard: Any, timeout: float, isolated: bool, urgent: bool) -> Task:
        limits = AttemptLimits(timeout, is_cancelled=self._closed.is_set)
        return self._pool.submit(supervise, work, shard, limits, isolated)

    def get_result(self, task: Any) -> Any:
        return task.result()

    def cancel(self, task: Any) -> None:
        task.cancel()

    def close(self) -> None:
        self._closed.set()
        self._pool.shutdown(cancel_futures=True)
