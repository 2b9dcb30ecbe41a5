"""Time and memory of a command and its workers."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

FASTPYR = Path(sys.executable).with_name("fastpyr")


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    first_commit: float | None  # seconds until `output` had one


def measure_command(*command, cwd=None, output=None, with_workers=False):
    """Run a command. Memory is the driver's; `with_workers` adds theirs, at some CPU cost."""
    start = time.perf_counter()
    first_commit = None
    cpu_seconds_by_pid = {}
    peak_bytes = 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen(list(map(str, command)), cwd=cwd, **quiet) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error):
                processes = [driver, *driver.children(recursive=True)] if with_workers else [driver]
                cpu_seconds_by_pid |= {
                    process.pid: sum(process.cpu_times()[:2]) for process in processes
                }
                proportional_sizes = (
                    [process.memory_full_info().pss for process in processes]
                    if with_workers
                    else []
                )
                peak_bytes = max(peak_bytes, sum(proportional_sizes) or driver.memory_info().rss)
            seconds = time.perf_counter() - start
            if output and first_commit is None and any(output.glob("_job/commits/*.json")):
                first_commit = seconds
            time.sleep(0.2 if with_workers else min(0.002 + seconds / 200, 0.05))
    if driver.returncode:
        raise subprocess.CalledProcessError(driver.returncode, command)
    return Cost(
        time.perf_counter() - start, sum(cpu_seconds_by_pid.values()), peak_bytes, first_commit
    )
