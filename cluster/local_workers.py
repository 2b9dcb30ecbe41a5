"""The worker processes of a local cluster: one parent starts them, and replaces those that die.

Dask's own nannies would start only once the driver has imported Dask, import it again for each
worker and each restart, print tracebacks on Ctrl-C, and run a user's unguarded script again.
"""

import asyncio
import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.process import BaseProcess
from typing import IO, Any, cast

import psutil
lazy from distributed.config import get_loop_factory

from fastpyr.cluster.processes import start_module
lazy from fastpyr.cluster.private_cluster import HOST, SharedKeySecurity, WorkerWithoutHttp

ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    # Otherwise glibc unmaps each image's memory, and the next image pays the page faults.
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
}
# Forked workers share one import. Windows cannot fork, and macOS's libraries crash after a fork.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
EXIT_UNRECOVERABLE = 70  # the exit status of a worker that must not be replaced
STDIN = 0  # the driver closes it to stop the workers
STDIN_POLL_INTERVAL = 0.02  # seconds; Windows cannot wait for a pipe and for processes at once


class LocalWorkers:
    """Worker processes that start importing at once, and take tasks after `connect`."""

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count
        modules = [name for name in list(sys.modules) if name.startswith("fastpyr.flows.")]
        self._parent = start_module(
            __name__, START_METHOD, str(worker_count), *modules, environment=ENVIRONMENT
        )
        self._stdin = cast(IO[bytes], self._parent.stdin)

    def connect(self, address: str, key: bytes) -> None:
        # Through the pipe, because other processes can read arguments and environments.
        self._stdin.write(f"{address} {key.hex()}\n".encode())
        self._stdin.flush()

    def require_running(self) -> None:
        if self._parent.poll() is not None:
            raise ChildProcessError("the local workers died; run the job again to resume it")

    def kill_worker(self, pid: int) -> None:
        """Kill one worker, which is then replaced."""
        if self._parent.poll() is not None:  # another process may have its PID now
            return
        with suppress(psutil.NoSuchProcess):
            # On Windows, a virtual environment's launcher is one more level of process.
            for worker in psutil.Process(self._parent.pid).children(recursive=True):
                if worker.pid == pid:
                    worker.kill()

    def close(self) -> None:
        with suppress(OSError):  # the parent has exited
            self._stdin.close()
        self._parent.wait()


def _import_modules(modules: list[str]) -> None:
    gc.disable()
    # Each Dask worker imports pandas.
    for module in "fastpyr.cluster.private_cluster", "pandas", *modules:
        import_module(module)
    gc.freeze()
    gc.enable()
    logging.getLogger("distributed").setLevel(logging.CRITICAL)


def _run_worker(modules: list[str], address: str, key_hex: str) -> None:
    def exit_with_parent() -> None:
        cast(BaseProcess, multiprocessing.parent_process()).join()
        os._exit(0)

    async def serve() -> None:
        security = SharedKeySecurity(bytes.fromhex(key_hex))
        # No memory limit: a worker holds no results to spill, and one huge image may use the
        # memory that the others leave free.
        async with WorkerWithoutHttp(
            address, host=HOST, security=security, nthreads=1, memory_limit=0
        ) as worker:
            await worker.finished()

    threading.Thread(target=exit_with_parent, daemon=True).start()
    try:
        _import_modules(modules)
        asyncio.run(serve(), loop_factory=get_loop_factory())
    except Exception:
        traceback.print_exc()
        os._exit(EXIT_UNRECOVERABLE)


def _is_stdin_open() -> bool:
    try:
        return bool(os.read(STDIN, 1))
    except BlockingIOError:
        return True


def _supervise_workers(start_method: str, worker_count: int, modules: list[str]) -> None:
    """Replace workers that die, until the driver closes our input."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the driver decides what Ctrl-C means
    if start_method == "fork":
        _import_modules(modules)
    address_and_key = sys.stdin.readline().split()
    os.set_blocking(STDIN, False)
    context: Any = multiprocessing.get_context(start_method)
    workers: list[BaseProcess] = []
    while address_and_key and _is_stdin_open():
        # One reading of each status, or a worker that exits between two would be replaced.
        statuses = {worker: worker.exitcode for worker in workers}
        if EXIT_UNRECOVERABLE in statuses.values():
            break
        workers = [worker for worker, status in statuses.items() if status is None]
        while len(workers) < worker_count:
            workers.append(context.Process(target=_run_worker, args=[modules, *address_and_key]))
            workers[-1].start()
        time.sleep(STDIN_POLL_INTERVAL)
    for worker in workers:
        worker.kill()
        worker.join()
    os._exit(0)


if __name__ == "__main__":
    _supervise_workers(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
