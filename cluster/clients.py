"""Opening a Dask client: the user's own, a running scheduler, a cluster file, or local workers."""

import logging
import secrets
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from distributed import Client, Scheduler, SchedulerPlugin, SpecCluster

from fastpyr.cluster.dask_executor import DaskExecutor
from fastpyr.cluster.deployments import start_deployment
from fastpyr.cluster.local_workers import LocalWorkers
from fastpyr.cluster.private_cluster import HOST, SchedulerWithoutHttp, SharedKeySecurity
from fastpyr.errors import InputError

KEY_BYTES = 32


def open_dask_executor(
    options: Mapping[str, Any], local_workers: LocalWorkers | None
) -> DaskExecutor:
    with ExitStack() as resources:
        client = options.get("client")
        if client is None:
            client = _create_client(options, local_workers, resources)
        elif not isinstance(client, Client):
            raise InputError(f"client must be a distributed.Client; got {type(client).__name__}")
        executor = DaskExecutor(client, resources.pop_all(), local_workers)
        resources.callback(executor.close)
        if local_workers is None:
            executor.prepare_cluster()
        resources.pop_all()
        return executor


def _create_client(
    options: Mapping[str, Any], local_workers: LocalWorkers | None, resources: ExitStack
) -> Client:
    if local_workers is not None:
        target = resources.enter_context(_start_local_scheduler(local_workers))
        resources.callback(local_workers.close)  # before the scheduler, which would wait for them
    elif options.get("cluster"):
        target = start_deployment(options["cluster"], resources)
    else:
        target = options["scheduler"]
    try:
        client = Client(target, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"cannot reach the scheduler {target}: {error}") from error
    resources.callback(client.close)
    return client


class _KillRemovedWorkers(SchedulerPlugin):
    """Kills each worker that the scheduler has removed, so that it is replaced."""

    def __init__(self, local_workers: LocalWorkers) -> None:
        self._local_workers = local_workers
        self._pids: dict[str, int] = {}

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._pids[worker] = scheduler.workers[worker].pid

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        self._local_workers.kill_worker(self._pids.pop(worker))


def _start_local_scheduler(local_workers: LocalWorkers) -> SpecCluster:
    key = secrets.token_bytes(KEY_BYTES)
    security = SharedKeySecurity(key)
    options = {
        "host": HOST,
        "port": 0,
        "protocol": "tls",
        "security": security,
        "dashboard": False,
        # The runner finds the item that killed a worker; Dask's retries would only kill more.
        "allowed_failures": 0,
        "plugins": [_KillRemovedWorkers(local_workers)],
    }
    cluster = SpecCluster(
        scheduler={"cls": SchedulerWithoutHttp, "options": options},
        security=security,
        silence_logs=logging.CRITICAL,
    )
    local_workers.connect(cluster.scheduler_address, key)
    return cluster
