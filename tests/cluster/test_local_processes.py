"""The processes that a job starts, also with the start method of macOS and Windows."""

import os
import sys
import time

import psutil
import pytest

from fastpyr.cluster.runner import connect
from fastpyr.cluster.supervision import AttemptLimits, supervise
from tests.helpers.processes import run_python

UNGUARDED_SCRIPT = """
import os, sys
from pathlib import Path
from fastpyr.cluster import local_workers
from fastpyr.cluster.runner import connect

def exit_on_first_attempt(path, heartbeat):
    if not path.exists():
        path.touch()
        os._exit(1)
    return "retried"

print("started")
local_workers.START_METHOD = "spawn"
with connect(workers=1) as runner:
    runner.scale_out()
    [(_, result)] = runner.run(exit_on_first_attempt, [Path(sys.argv[1])])
print(result)
"""


def test_spawned_worker_is_replaced_without_running_the_main_script(tmp_path):
    script_path = tmp_path / "script.py"
    script_path.write_text(UNGUARDED_SCRIPT)
    process = run_python(script_path, tmp_path / "attempted")
    assert (process.stdout.split(), process.stderr) == (["started", "retried"], "")


def test_workers_exit_when_their_parent_is_killed():
    with connect(workers=2) as runner:
        runner.open_client().wait_for_workers(2)
        [(_, pid)] = runner.run(lambda shard, heartbeat: os.getpid(), [0])
        psutil.Process(pid).parent().kill()
        deadline = time.monotonic() + 30
        while runner.open_client().nthreads():
            assert time.monotonic() < deadline
            time.sleep(0.05)
        with pytest.raises(ChildProcessError, match="local workers died"):
            runner.get_slot_count()


def test_isolated_work_may_use_standard_streams(capfd):
    def echo_shard(shard, heartbeat):
        print("printed by the work", flush=True)
        heartbeat.start_item(0)
        return shard, sys.stdin.read()

    shard = bytes(range(256)) * 4096  # larger than a pipe's buffer
    assert supervise(echo_shard, shard, AttemptLimits(60), isolated=True) == (shard, "")
    assert "printed by the work" in capfd.readouterr().err


def test_isolated_item_over_the_memory_limit_fails():
    def allocate_and_wait(shard, heartbeat):
        heartbeat.start_item(0)
        if heartbeat.failed_items:
            return heartbeat.failed_items[0]
        allocation = b"x" * (200 << 20)
        time.sleep(60)
        return len(allocation)

    result = supervise(allocate_and_wait, None, AttemptLimits(60, 150 << 20), isolated=True)
    assert result == "needed more memory than its worker has"
