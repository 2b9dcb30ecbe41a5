import errno
import os
import signal
import threading
import time
from functools import partial
from itertools import count, islice

import pytest

from fastpyr.cluster import dask_executor
from fastpyr.cluster import runner as runner_module
from fastpyr.cluster.runner import connect
from fastpyr.errors import InputError


@pytest.fixture(params=["threads", "cluster"])
def runner(request):
    client = request.getfixturevalue("client") if request.param == "cluster" else None
    with connect(client=client, workers=None if client else 2) as open_runner:
        yield open_runner


def test_ordered_results_keep_shard_order(runner):
    def work(shard, heartbeat):
        time.sleep(0.05 * (shard % 3 == 0))
        return shard**2

    assert list(runner.run(work, range(12), ordered=True)) == [(n, n**2) for n in range(12)]


def test_shards_are_taken_lazily_and_recorded_before_running(runner):
    recorded = []
    results = runner.run(lambda shard, heartbeat: shard, count(), record_shards=recorded.extend)
    assert all(shard in recorded for shard, _ in islice(results, 20))
    assert len(recorded) <= 20 + 2 * runner.get_slot_count() + 1


def test_shard_thread_is_reused_and_exits_with_runner():
    with connect(workers=1) as runner:
        [thread] = {
            thread for _, thread in runner.run(lambda *_: threading.current_thread(), range(5))
        }
    thread.join(10)
    assert not thread.is_alive()


def make_failing_work(path, failure_count, error_number):
    def work(shard, heartbeat):
        with path.open("a") as attempts:
            attempts.write("x")
        if path.stat().st_size <= failure_count:
            raise OSError(error_number, os.strerror(error_number))
        return "done"

    return work


def test_only_transient_errors_are_retried(runner, tmp_path, monkeypatch):
    monkeypatch.setattr(runner_module, "RETRY_DELAYS", (0.01, 0.01))
    assert list(runner.run(make_failing_work(tmp_path / "a", 2, errno.EIO), [0])) == [(0, "done")]
    with pytest.raises(OSError, match="Input/output"):
        list(runner.run(make_failing_work(tmp_path / "b", 3, errno.EIO), [0]))
    with pytest.raises(OSError, match="No space"):
        list(runner.run(make_failing_work(tmp_path / "c", 1, errno.ENOSPC), [0]))
    assert (tmp_path / "c").read_text() == "x"


def test_work_is_sent_to_each_worker_once(client, tmp_path):
    log = tmp_path / "arrivals"

    def log_unpickling():
        with log.open("a") as arrivals:
            arrivals.write(f"{os.getpid()}\n")
        return lambda shard, heartbeat: os.getpid()

    class Work:
        def __reduce__(self):
            return log_unpickling, ()

    with connect(client=client) as runner:
        workers = {pid for _, pid in runner.run(Work(), range(30))}
    assert sorted(map(int, log.read_text().split())) == sorted(workers)


def make_scripted_work():
    """Return work that executes each item as a command. It is local, so it pickles by value."""

    def work(shard, heartbeat):
        results = []
        for index, item in enumerate(shard):
            heartbeat.start_item(index)
            if index in heartbeat.failed_items:
                item = heartbeat.failed_items[index]
            elif item == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            elif item == "hang":
                time.sleep(30)
            results.append(item)
        return results

    return work


def test_crashing_item_fails_alone():
    shards = [["a", "b"], ["c", "crash", "d"], ["e"], ["f"]]
    with connect(workers=2) as runner:
        runner.scale_out()
        results = [result for _, result in runner.run(make_scripted_work(), shards, ordered=True)]
    assert results == [["a", "b"], ["c", "killed its worker (Killed)", "d"], ["e"], ["f"]]


def test_hanging_item_fails_alone(runner):
    [(_, result)] = runner.run(make_scripted_work(), [["a", "hang", "b"]], timeout=0.3)
    assert result == ["a", "hung its worker for over 0.3 s", "b"]


def test_crash_outside_any_item_ends_run():
    with connect() as runner, pytest.raises(ChildProcessError, match="exit status 3"):
        list(runner.run(lambda shard, heartbeat: os._exit(3), [0], isolated=True))


def test_worker_with_other_build_is_rejected(client, monkeypatch):
    monkeypatch.setattr(dask_executor, "get_build_id", lambda: "0.0.1+other")
    with connect(client=client) as runner, pytest.raises(InputError, match=r"this is 0\.0\.1"):
        runner.scale_out()
        runner.run_on_each_host(partial(int))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "workers and scheduler"),
        ({"workers": 2, "client": runner_module.Runner()}, "workers and client"),
        ({"workers": 1.5}, "workers must be an integer; got 1.5"),
        ({"worker": 2}, "unknown option 'worker'"),
        ({"scheduler": ""}, "scheduler must not be empty"),
        ({"client": "tcp://127.0.0.1:1"}, "client must be a distributed.Client; got str"),
    ],
)
def test_invalid_cluster_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message), connect(**options) as runner:
        runner.scale_out()
