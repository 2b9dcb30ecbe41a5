"""Jobs under random faults must end in exactly a clean run's output.

    python -m benchmarks.faults [--kills 200] [--seed 0]

Driver, scheduler and workers are real processes, killed with SIGKILL. They are forked from a
server that has the imports done, so a fault costs a fraction of a second. Each trial runs a job on
one collection, changes the collection, and runs it again, so that retraction is hit as well.
"""

import argparse
import asyncio
import logging
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from distributed import Scheduler, Worker

from benchmarks.common import ACF_INRIA, DATA, print_table
from fastpyr.cli.main import program
from fastpyr.storage.io import files
from tests.helpers import servers
from tests.helpers.job_outputs import read_job_output
from tests.helpers.servers import LOOPBACK
from tests.helpers.sources import read_people_photos, write_directory, write_tar

JOBS = {"detect": ["--threshold", "none"], "cache": [], "mine": ["--top", "60"]}
RECORDS_PER_FAULT = {
    "detect": 6,
    "cache": 2,
    "mine": 5,
}  # records between faults; a store has few shards
KILLS = ("worker", "driver", "scheduler")
FAULTS = (*KILLS, "full disk", "S3 outage")
FAULTS_PER_RUN = 6
PROCESSES = multiprocessing.get_context("forkserver")


def start_process(function, *arguments):
    process = PROCESSES.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def run_dask_server(port, is_scheduler):
    async def run():
        if is_scheduler:
            server = Scheduler(port=port, dashboard=False, **LOOPBACK)
        else:
            server = Worker(f"tcp://127.0.0.1:{port}", nthreads=1, memory_limit=0, **LOOPBACK)
        async with server:
            await server.finished()

    logging.disable()
    asyncio.run(run())


def run_driver(arguments, log):
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    program(arguments)


def run_proxy(port, target):
    """Proxy the S3 server. Killing this process simulates an outage."""

    async def copy(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.close()

    async def handle_connection(reader, writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", target)
        await asyncio.gather(copy(reader, server_writer), copy(server_reader, writer))

    async def run():
        await (await asyncio.start_server(handle_connection, "127.0.0.1", port)).serve_forever()

    asyncio.run(run())


class FaultInjector:
    """A cluster, a small disk and an S3 server, each of which can be made to fail."""

    def __init__(self, directory, rng, stack):
        self.directory = directory
        self.rng = rng
        self.faults = Counter()
        self.disk = directory / "disk"
        self.cluster = []
        self.disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "none", self.disk], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", self.disk])
        (directory / "s3").mkdir()
        self.s3 = (
            *servers.find_free_ports(1),
            stack.enter_context(servers.run_s3_server(directory / "s3")),
        )
        os.environ.update(servers.build_s3_environment(self.s3[0]))
        self.proxy = start_process(run_proxy, *self.s3)
        self.restart_cluster()

    def restart_cluster(self):
        for process in self.cluster:
            process.kill()
        [self.port] = servers.find_free_ports(1)
        self.cluster = [start_process(run_dask_server, self.port, index == 0) for index in range(3)]

    def inject_fault(self, fault, driver):
        if fault == "driver":
            driver.kill()
            driver.join()
        elif fault == "worker":
            worker_index = self.rng.choice([1, 2])
            self.cluster[worker_index].kill()
            self.cluster[worker_index] = start_process(run_dask_server, self.port, False)
        elif fault == "scheduler":
            self.restart_cluster()
            driver.join(3)  # one that was only connecting would go on trying for a while
            driver.kill()
            driver.join()
        elif fault == "full disk":
            with suppress(OSError), (self.disk / "filler").open("wb", buffering=0) as filler:
                while filler.write(bytes(1 << 20)):
                    pass
            driver.join(1)
            (self.disk / "filler").unlink()
        else:
            self.proxy.kill()
            time.sleep(self.rng.uniform(0.5, 3))
            self.proxy = start_process(run_proxy, *self.s3)

    def run_to_completion(self, arguments, output, faults):
        """Rerun the command until it finishes, injecting `faults` while it works."""
        log = self.directory / "driver.log"
        driver = None
        for attempt in count():
            before = len(self._list_records(output))
            if driver is None or not driver.is_alive():
                address = f"tcp://127.0.0.1:{self.port}"
                driver = start_process(run_driver, [*arguments, "--scheduler", address], log)
            if faults:
                progress = before + self.rng.randint(1, RECORDS_PER_FAULT[arguments[0]])
                while driver.is_alive() and len(self._list_records(output)) < progress:
                    driver.join(0.02)
                driver.join(self.rng.expovariate(20))
                if driver.is_alive():
                    self.faults[faults[0]] += 1
                    self.inject_fault(faults.pop(0), driver)
                    continue
            driver.join(300)
            output_text = log.read_text()
            if (
                "Traceback" in output_text
                or driver.exitcode is None
                or attempt > 3 * FAULTS_PER_RUN
            ):
                raise AssertionError(f"{arguments} ended with {driver.exitcode}:\n{output_text}")
            if driver.exitcode in (0, 1):
                return

    def _list_records(self, output):
        return [
            *files.list_directory(f"{output}/_job/commits"),
            *files.list_directory(f"{output}/_job/runs"),
        ]


def make_collection_states(directory):
    """Return functions that write two states of a collection, with every kind of change."""
    images = list(read_people_photos(DATA, 48).items())
    old, new = (dict(images[:20]) | {"bad.jpg": b"no image"} for _ in range(2))
    new |= {images[3][0]: images[47][1], "added.jpg": images[46][1]}
    del new[images[11][0]]

    def set_old():
        shutil.rmtree(directory, ignore_errors=True)
        write_directory(directory, old)
        write_tar(directory / "kept.tar", dict(images[20:30]) | {"cut.jpg": images[0][1][:900]})
        write_tar(directory / "changed.tar", dict(images[30:36]))

    def set_new():
        write_directory(directory, {name: new[name] for name in new if new[name] != old.get(name)})
        (directory / images[11][0]).unlink()
        write_tar(directory / "changed.tar", dict(images[32:46]))

    return set_old, set_new


def run_trials(directory, min_kills, seed, stack):
    rng = random.Random(seed)
    source = directory / "source"
    clean = {}
    injector = FaultInjector(directory, rng, stack)
    states = make_collection_states(source)

    def make_command(kind, output):
        arguments = [
            kind,
            source,
            "-o",
            output,
            "--model",
            ACF_INRIA,
            "--shard-size",
            2,
            "--prune",
            *JOBS[kind],
        ]
        return list(map(str, arguments))

    for state in states:
        state()
        for kind in JOBS:
            output = str(directory / f"{kind}-{state.__name__}")
            injector.run_to_completion(make_command(kind, output), output, [])
            clean[kind, state] = read_job_output(kind, output)
    fault_counts = {kind: Counter() for kind in JOBS}
    for trial in count():
        kills = sum(faults[kill] for faults in fault_counts.values() for kill in KILLS)
        if trial >= len(JOBS) and kills >= min_kills:
            return fault_counts
        kind, on_s3 = list(JOBS)[trial % len(JOBS)], trial % 4 == 0
        output = f"s3://bucket/{trial}" if on_s3 else f"{injector.disk}/{trial}"
        injector.faults = fault_counts[kind]
        for state in states:
            state()
            faults = rng.choices(KILLS, (3, 2, 1), k=FAULTS_PER_RUN - 1)
            faults.insert(rng.randrange(4), "S3 outage" if on_s3 else "full disk")
            injector.run_to_completion(make_command(kind, output), output, faults)
            if read_job_output(kind, output) != clean[kind, state]:
                raise AssertionError(f"trial {trial} ({kind}) differs from a clean run")
            fault_counts[kind]["runs"] += 1
        shutil.rmtree(output, ignore_errors=True)
        print(f"trial {trial}: {kind} {dict(fault_counts[kind])}", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--private", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.private:  # the small disk is a mount, in a namespace of our own
        command = sys.executable, "-m", "benchmarks.faults", "--private", *sys.argv[1:]
        os.execvp("unshare", ["unshare", "--map-root-user", "--mount", *command])
    flows = [f"fastpyr.flows.jobs.{kind}" for kind in JOBS]
    heavy = "distributed", "xarray", "tests.helpers.servers", "benchmarks.preload"
    PROCESSES.set_forkserver_preload([*heavy, *flows])
    with TemporaryDirectory() as directory, ExitStack() as stack:
        fault_counts = run_trials(Path(directory), options.kills, options.seed, stack)
    print_table(
        ["job", *FAULTS, "runs, all equal to a clean one"],
        [[kind, *(fault_counts[kind][name] for name in (*FAULTS, "runs"))] for kind in JOBS],
    )


if __name__ == "__main__":
    main()
