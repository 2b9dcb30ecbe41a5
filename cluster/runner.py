"""The shard runner: one loop of submission, retry and fault isolation for every job."""

import errno
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from numbers import Integral
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, cast

# Importing Dask takes over a second, which a small job never pays.
lazy from dask.system import CPU_COUNT

from fastpyr.cluster.executors import (
    Executor,
    Task,
    ThreadExecutor,
    WorkerLostError,
    check_cancellation,
)
from fastpyr.cluster.local_workers import LocalWorkers
from fastpyr.cluster.supervision import Heartbeat
from fastpyr.errors import InputError
lazy from fastpyr.cluster.clients import open_dask_executor
lazy from fastpyr.cluster.dask_executor import DaskExecutor
lazy from fastpyr.cluster.deployments import read_deployment

if TYPE_CHECKING:  # a TypedDict evaluates its annotations, which would resolve a lazy import
    from distributed import Client

logger = logging.getLogger(__name__)

DEFAULT_ITEM_TIMEOUT = 600.0  # seconds for one item
MAX_WORKER_LOSSES = 20  # for one shard
RETRY_DELAYS = (0.5, 2.0, 8.0)  # seconds before each retry of a shard that raised an OSError
PERMANENT_ERRNOS = frozenset(
    {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM}
    | {errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP}
)
SHARDS_PER_SLOT = 2
ORDERED_SHARDS_PER_SLOT = 4  # finished shards also wait for their predecessors
TAKE_TIMEOUT = 0.1  # seconds
POLL_TIMEOUT = 0.25  # seconds; short, so that new workers and cancellation are noticed


class ClusterOptions(TypedDict, total=False):
    """Where a job runs. At most one may be other than None; with none, on all local cores."""

    workers: int | None  # the number of local worker processes
    scheduler: str | None  # the address of a running Dask scheduler
    cluster: str | os.PathLike[str] | None  # a YAML file that describes a cluster to start
    client: Client | Runner | None  # an open connection, which stays open


def split_cluster_options(options: Mapping[str, Any]) -> tuple[ClusterOptions, dict[str, Any]]:
    """Return the cluster options among `options`, and the others."""
    names = ClusterOptions.__optional_keys__
    cluster_options = {name: value for name, value in options.items() if name in names}
    other_options = {name: value for name, value in options.items() if name not in names}
    return cast(ClusterOptions, cluster_options), other_options


def _validate_options(options: ClusterOptions) -> None:
    if unknown_options := split_cluster_options(options)[1]:
        raise InputError(f"unknown option {min(unknown_options)!r}")
    names = [name for name, value in options.items() if value is not None]
    if len(names) > 1:
        raise InputError(f"{' and '.join(names)} each say where to run; give only one")
    workers = options.get("workers")
    if workers is not None and not isinstance(workers, Integral):
        raise InputError(f"workers must be an integer; got {workers!r}")
    if workers is not None and workers < 1:
        raise InputError(f"workers must be at least 1; got {workers}")
    for name in "scheduler", "cluster":
        if options.get(name) == "":
            raise InputError(f"{name} must not be empty")


@dataclass(eq=False)
class _PendingShard:
    shard: Any
    isolated: bool
    task: Task | None = None
    loss_count: int = 0
    error_count: int = 0
    done: bool = False
    result: Any = None


class Runner:
    """Runs shards in this process until `scale_out`, and on its Dask cluster from then on."""

    def __init__(self, **options: Unpack[ClusterOptions]) -> None:
        _validate_options(options)
        self._options = options
        self.is_local = all(value is None for name, value in options.items() if name != "workers")
        thread_count = options.get("workers") or os.process_cpu_count() or 1
        self._executor: Executor = ThreadExecutor(thread_count)
        self._local_workers: LocalWorkers | None = None

    @property
    def is_in_process(self) -> bool:
        return isinstance(self._executor, ThreadExecutor)

    def _get_local_worker_count(self) -> int:
        # Dask's count respects a container's CPU quota.
        return self._options.get("workers") or int(CPU_COUNT)

    def scale_out(self) -> None:
        """Start or connect to the cluster."""
        if not self.is_in_process:
            return
        if self.is_local:  # first, so that they import Dask while this process does
            self._local_workers = LocalWorkers(self._get_local_worker_count())
        self._executor.close()
        self._executor = open_dask_executor(self._options, self._local_workers)

    def open_client(self) -> Client:
        """Start or connect to the cluster, and return its Dask client."""
        self.scale_out()
        return cast("DaskExecutor", self._executor).client

    def get_slot_count(self) -> int:
        """Return how many shards currently run at once."""
        return self._executor.get_slot_count()

    def get_planned_slot_count(self) -> int:
        """Return how many shards would run at once, without starting a cluster."""
        if cluster := self._options.get("cluster"):
            workers = read_deployment(os.fspath(cluster)).workers
            return workers if isinstance(workers, int) else workers["maximum"]
        if self.is_local:
            return self._get_local_worker_count()
        self.scale_out()
        return self.get_slot_count()

    def run_on_each_host(self, probe: Callable[[], None]) -> None:
        """Check that each host has this build of fastpyr, and call `probe` on it."""
        self._executor.run_on_each_host(probe)

    def close(self) -> None:
        self._executor.close()
        if self._local_workers is not None:
            self._local_workers.close()

    def run[S, R](
        self,
        work: Callable[[S, Heartbeat], R],
        shards: Iterable[S],
        *,
        ordered: bool = False,
        timeout: float = DEFAULT_ITEM_TIMEOUT,
        record_shards: Callable[[Sequence[S]], None] | None = None,
        isolated: bool = False,
        urgent: bool = False,
        task_name: str = "fastpyr",
    ) -> Generator[tuple[S, R]]:
        """Yield each shard with its result. `work` may be called more than once for a shard.

        Shards are taken only as the queue has capacity, and are passed to `record_shards` before
        they run. `timeout` is for one item. `isolated` shards run in a child process from the
        start, and `urgent` ones have priority over those of other calls. Dask's dashboard shows
        `task_name`, up to its first hyphen.
        """
        if not self.is_local:
            self.scale_out()
        executor = self._executor
        remaining_shards = iter(shards)
        shards_per_slot = ORDERED_SHARDS_PER_SLOT if ordered else SHARDS_PER_SLOT
        queue: deque[_PendingShard] = deque()
        completions: SimpleQueue[_PendingShard] = SimpleQueue()

        def submit_shard(pending: _PendingShard) -> None:
            pending.task = executor.submit(handle, pending.shard, timeout, pending.isolated, urgent)
            pending.task.add_done_callback(lambda task: completions.put(pending))

        with executor.share_work(work, task_name) as handle:
            try:
                while True:
                    check_cancellation()
                    capacity = shards_per_slot * executor.get_slot_count() + 1 - len(queue)
                    new_shards = _take_shards(remaining_shards, capacity)
                    if record_shards and new_shards:
                        record_shards(new_shards)
                    for shard in new_shards:
                        queue.append(_PendingShard(shard, isolated))
                        submit_shard(queue[-1])
                    if not queue:
                        return
                    # If `_take_shards` timed out before filling the queue, poll without blocking.
                    has_work = 0 < len(new_shards) < capacity or queue[0].done
                    ready = _drain_completions(completions, block=not has_work)
                    if ordered:  # later results stay on their workers
                        ready = [queue[0]] if queue[0].done else []
                    for pending in ready:
                        if _collect_result(pending, executor):
                            queue.remove(pending)
                            yield pending.shard, pending.result
                        else:
                            submit_shard(pending)
            finally:
                for pending in queue:
                    if pending.task is not None:
                        executor.cancel(pending.task)


def _take_shards[S](shards: Iterator[S], max_count: int) -> list[S]:
    """Return up to `max_count` shards; fewer after `TAKE_TIMEOUT`, so that the first can start."""
    taken: list[S] = []
    deadline = time.monotonic() + TAKE_TIMEOUT
    for shard in islice(shards, max(0, max_count)):
        taken.append(shard)
        if time.monotonic() > deadline:
            break
    return taken


def _drain_completions(completions: SimpleQueue[_PendingShard], block: bool) -> list[_PendingShard]:
    """Return the shards that have completed since the last call, marked as done."""
    try:
        completed = [completions.get(block, POLL_TIMEOUT)]
    except Empty:
        return []
    completed += [completions.get() for _ in range(completions.qsize())]
    for pending in completed:
        pending.done = True
    return completed


def _collect_result(pending: _PendingShard, executor: Executor) -> bool:
    """Store the result of a completed shard. Return False if the shard must run again."""
    task = pending.task
    pending.task = None
    pending.done = False
    try:
        pending.result = executor.get_result(task)
    except WorkerLostError:
        pending.loss_count += 1
        pending.isolated = True
        if pending.loss_count == MAX_WORKER_LOSSES:
            raise ChildProcessError(f"{MAX_WORKER_LOSSES} workers died under one shard") from None
        logger.info("A worker died; its shard runs again in a process of its own")
    except OSError as error:
        is_permanent = error.errno in PERMANENT_ERRNOS or isinstance(
            error, ChildProcessError | PermissionError
        )
        if is_permanent or pending.error_count == len(RETRY_DELAYS):
            raise
        time.sleep(RETRY_DELAYS[pending.error_count])
        pending.error_count += 1
    else:
        return True
    return False


@contextmanager
def connect(**options: Unpack[ClusterOptions]) -> Iterator[Runner]:
    """Open a runner for `options`. A client or runner that is passed in stays open."""
    _validate_options(options)
    if isinstance(client := options.get("client"), Runner):
        yield client
        return
    runner = Runner(**options)
    try:
        yield runner
    finally:
        runner.close()
