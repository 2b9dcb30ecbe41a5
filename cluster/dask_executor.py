"""The executor that runs shards on a Dask cluster."""

import asyncio
import hashlib
import logging
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module, metadata
from math import inf
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple
from uuid import uuid4

import cloudpickle
from distributed import Client, KilledWorker, get_worker
from distributed.scheduler import NoWorkerError

from fastpyr.cluster.executors import WorkerLostError, check_cancellation
from fastpyr.cluster.local_workers import LocalWorkers
from fastpyr.cluster.supervision import AttemptLimits, Work, supervise
from fastpyr.cluster.tls_errors import isolate_tls_errors
from fastpyr.errors import InputError

logger = logging.getLogger(__name__)
LAYERS = ("core", "storage", "cluster", "flows")
SLOT_COUNT_LIFETIME = 2.0  # seconds
WAIT_TIMEOUT = 0.5  # seconds
REPLACEMENT_TIMEOUT = 60.0  # seconds for a worker to join after all have died during start-up
_fetch_lock = threading.Lock()


@cache
def get_build_id() -> str:
    """Return the version with a hash of the code, because installs from git share a version.

    Python's version is part of it, because work is pickled with bytecode, which crashes another.
    """
    digest = hashlib.sha256()
    for layer in LAYERS:
        directory = Path(import_module(f"fastpyr.{layer}").__path__[0])
        for path in sorted(directory.rglob("*.py")):
            digest.update(path.read_bytes())
    version = f"{metadata.version('fastpyr')}+{digest.hexdigest()[:8]}"
    return f"{version} on Python {_format_python_version(sys.hexversion)}"


def _format_python_version(hexversion: int) -> str:
    major, minor, _, _ = hexversion.to_bytes(4)
    return f"{major}.{minor}"


class WorkHandle(NamedTuple):
    """The key of work in the scheduler's metadata, from which workers fetch it when they join."""

    name: str
    build_id: str
    task_name: str  # under which the dashboard groups the tasks


class _ErrorResult(NamedTuple):
    """An error as a value, so that the user reads one message and no worker logs a traceback."""

    error: Exception


@lru_cache(maxsize=8)
def _fetch_work(handle: WorkHandle) -> Any:
    worker = get_worker()
    if get_build_id() != handle.build_id:
        raise InputError(
            f"worker {worker.address} has fastpyr {get_build_id()}, but this is {handle.build_id}; "
            "install the same one everywhere"
        )
    if worker.address.startswith("tls://"):
        isolate_tls_errors()
    request = worker.scheduler.get_metadata(keys=["fastpyr", handle.name])
    loop = worker.loop.asyncio_loop  # type: ignore[attr-defined]
    return pickle.loads(asyncio.run_coroutine_threadsafe(request, loop).result())


@dataclass(frozen=True, repr=False)
class _ShardTask:
    """A task with no arguments, so that Dask neither traverses, logs nor unpickles the shard."""

    key: str
    work: WorkHandle
    shard: bytes
    timeout: float
    isolated: bool

    def __call__(self) -> Any:
        worker = get_worker()

        def is_cancelled() -> bool:
            task = worker.state.tasks.get(self.key)
            is_closing = worker.status.name.startswith(("closing", "closed"))
            return task is None or task.state == "cancelled" or is_closing

        try:
            with _fetch_lock:
                work = _fetch_work(self.work)
            max_memory = worker.memory_manager.memory_limit or inf
            limits = AttemptLimits(self.timeout, max_memory, is_cancelled)
            return supervise(work, pickle.loads(self.shard), limits, self.isolated)
        except CancelledError:
            return _ErrorResult(WorkerLostError())
        except (InputError, OSError) as error:
            return _ErrorResult(error)


class DaskExecutor:
    """A Dask client as an executor. `resources` closes whatever was started for it."""

    def __init__(
        self, client: Client, resources: ExitStack, local_workers: LocalWorkers | None = None
    ) -> None:
        self._client = client
        self._resources = resources
        self._local_workers = local_workers
        self._slot_count = 0
        self._count_time = -inf
        self._has_had_workers = False
        self._loss_time: float | None = None  # since when the cluster has had no worker left

    @property
    def client(self) -> Client:
        return self._client

    @contextmanager
    def _use_client(self) -> Iterator[Client]:
        connection_error = ConnectionError(
            "lost the Dask scheduler; run the job again to resume it"
        )
        if self._client.status != "running":
            raise connection_error
        try:
            yield self._client
        except (Exception, CancelledError) as error:
            if self._client.status != "running" or isinstance(error, CancelledError):
                raise connection_error from error
            raise

    def get_slot_count(self) -> int:
        if self._local_workers is not None:
            self._local_workers.require_running()
            return self._local_workers.worker_count
        with self._use_client() as client:
            if time.monotonic() - self._count_time > SLOT_COUNT_LIFETIME or not self._slot_count:
                self._update_slot_count(sum(client.nthreads().values()))
        return max(1, self._slot_count)

    def _update_slot_count(self, slot_count: int) -> None:
        self._count_time = time.monotonic()
        if slot_count:
            self._has_had_workers = True
            self._loss_time = None
        elif self._has_had_workers and self._loss_time is None:
            self._loss_time = self._count_time
            logger.warning("The cluster has lost all its workers; waiting for one to join")
        self._slot_count = slot_count

    def _wait_for_worker(self) -> None:
        self.get_slot_count()
        if not self._slot_count:
            logger.info("Waiting for a worker to join")
            with self._use_client() as client:
                task = client.submit(int, pure=False)  # a task makes an adaptive cluster grow
            self._wait_for_probe(task)
        self._has_had_workers = True

    def _wait_for_probe(self, task: Any) -> None:
        with suppress(WorkerLostError):  # inconclusive; a shard would report the same error
            self._fetch_result(task, REPLACEMENT_TIMEOUT)

    def prepare_cluster(self) -> None:
        """Wait for a worker, and refuse a cluster that could not even unpickle our tasks."""
        with self._use_client() as client:
            is_tls = client.scheduler_info(n_workers=0)["address"].startswith("tls://")
        if is_tls:
            isolate_tls_errors()
        self._wait_for_worker()
        expected_version = _format_python_version(sys.hexversion)
        for host, hexversion in self._resolve_everywhere("sys:hexversion").items():
            if isinstance(hexversion, Exception):
                continue  # the worker has left
            if (version := _format_python_version(hexversion)) != expected_version:
                raise InputError(
                    f"{host} runs Python {version}, but this is Python {expected_version}; "
                    "use the same version everywhere"
                )
        for host, response in self._resolve_everywhere("fastpyr:__name__").items():
            if isinstance(response, ImportError):
                raise InputError(f"fastpyr is not installed on {host}")
        if is_tls:
            with self._use_client() as client:
                try:
                    client.run_on_scheduler(isolate_tls_errors)
                except ImportError:
                    raise InputError(
                        "the scheduler has another fastpyr; install the same one everywhere"
                    ) from None

    def _resolve_everywhere(self, name: str) -> dict[str, Any]:
        """Return the value of `name`, or the error, on each worker and the scheduler.

        `resolve_name` is pickled by reference, so this needs neither fastpyr nor bytecode.
        """
        with self._use_client() as client:
            responses = dict(client.run(resolve_name, name, on_error="return"))
            try:
                responses["the scheduler"] = client.run_on_scheduler(resolve_name, name)
            except ImportError as error:
                responses["the scheduler"] = error
        return responses

    def run_on_each_host(self, probe: Callable[[], None]) -> None:
        with self._use_client() as client:
            hosts = {address.rpartition(":")[0]: address for address in client.nthreads()}
        with self.share_work(lambda shard, heartbeat: probe(), "fastpyr_check") as handle:
            tasks = [
                self._submit(handle, None, inf, False, workers=[address], allow_other_workers=True)
                for address in hosts.values()
            ] or [self._submit(handle, None, inf, False)]
            for task in tasks:
                self._wait_for_probe(task)

    @contextmanager
    def share_work(self, work: Work, task_name: str) -> Iterator[WorkHandle]:
        handle = WorkHandle(uuid4().hex, get_build_id(), task_name)
        with self._use_client() as client:
            client.set_metadata(["fastpyr", handle.name], cloudpickle.dumps(work))
        try:
            yield handle
        finally:
            if client.status == "running":
                client.set_metadata(["fastpyr", handle.name], None)

    def submit(
        self, work: WorkHandle, shard: Any, timeout: float, isolated: bool, urgent: bool
    ) -> Any:
        return self._submit(work, shard, timeout, isolated, priority=int(urgent))

    def _submit(
        self, work: WorkHandle, shard: Any, timeout: float, isolated: bool, **options: Any
    ) -> Any:
        key = f"{work.task_name}-{uuid4().hex}"
        with self._use_client() as client:
            call = _ShardTask(key, work, cloudpickle.dumps(shard), timeout, isolated)
            return client.submit(call, key=key, **options)

    def get_result(self, task: Any) -> Any:
        # A batch system may take hours to replace its workers.
        return self._fetch_result(task, replacement_timeout=inf)

    def _fetch_result(self, task: Any, replacement_timeout: float) -> Any:
        """Wait for a result. Even a finished task runs again if its worker is lost."""

        async def gather_result() -> Any:
            return await self._client.gather(task, asynchronous=True)

        with self._use_client() as client:
            loop = client.loop.asyncio_loop  # type: ignore[union-attr]
            # A timeout of `task.result` would restart the transfer.
            result = asyncio.run_coroutine_threadsafe(gather_result(), loop)
        try:
            while not wait([result], WAIT_TIMEOUT).done:
                check_cancellation()
                self.get_slot_count()
                if self._loss_time and time.monotonic() - self._loss_time > replacement_timeout:
                    raise ConnectionError(
                        "all workers died while the job was starting, and none joined within "
                        f"{replacement_timeout:g} s; see the workers' logs"
                    )
            with self._use_client():
                value = result.result()
        except KilledWorker as error:
            raise WorkerLostError from error
        except NoWorkerError:
            raise ChildProcessError(
                "the cluster had no worker until its no-workers-timeout; "
                "run the job again to resume it"
            ) from None
        finally:
            if not result.done():
                task.release()  # cancelling `result` would cancel the transfers of other jobs too
        if isinstance(value, _ErrorResult):
            raise value.error
        return value

    def cancel(self, task: Any) -> None:
        task.release()

    def close(self) -> None:
        self._resources.close()
