"""Fault isolation, leases, options and ordered maps."""

import json
import os
import signal
import time

import numpy as np
import pandas as pd
import pytest

from fastpyr.cluster.runner import connect
from fastpyr.errors import InputError
from fastpyr.flows.engine.launch import run_job
from fastpyr.flows.engine.mapping import list_images, map_images
from fastpyr.storage.jobs import lease
from fastpyr.storage.jobs.journal import JobJournal
from fastpyr.storage.results.detections import Results
from tests.helpers.jobs import encode_value, make_job, raise_stop_error, read_values, run_pixel_job
from tests.helpers.sources import write_directory, write_tar

VALUES = {f"{value:02}.bmp": value for value in range(10)}
IMAGES = {name: encode_value(value) for name, value in VALUES.items()}


def make_scripted_job(output, actions):
    return make_job(output, on_image=lambda name: actions.get(name, bool)())


@pytest.fixture
def directory(tmp_path):
    return write_directory(tmp_path / "in", IMAGES)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


def test_exception_hang_and_crash_fail_only_their_images(directory, output, client):
    actions = {
        "01.bmp": lambda: 1 / 0,
        "03.bmp": lambda: time.sleep(20),
        "04.bmp": lambda: os.kill(os.getpid(), signal.SIGKILL),
    }
    job = make_scripted_job(output, actions)
    summary = run_job(job, directory, client=client, timeout=1, shard_size=10)
    assert summary.failures == {
        "01.bmp": "ZeroDivisionError: division by zero",
        "03.bmp": "hung its worker for over 1 s",
        "04.bmp": "killed its worker (Killed)",
    }
    assert read_values(output) == VALUES | dict.fromkeys(actions)


def test_stopped_job_is_unfinished_and_resumes(directory, output):
    job = make_scripted_job(output, {"07.bmp": raise_stop_error})
    with pytest.raises(InputError, match="stop here"):
        run_job(job, directory, shard_size=2, workers=1)
    with pytest.raises(InputError, match="unfinished"):
        Results(output)
    assert run_pixel_job(directory, output).processed <= 4
    assert read_values(output) == VALUES


def test_interrupted_retraction_is_completed(directory, output, tmp_path):
    run_pixel_job(directory, output)
    (directory / "03.bmp").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="stop here"):
        run_job(make_job(output, on_removal=raise_stop_error), directory, prune=True)
    (tmp_path / "moved").rename(directory / "03.bmp")
    assert run_pixel_job(directory, output).processed == 1
    assert read_values(output) == VALUES


def test_concurrent_job_on_one_output_is_refused(directory, output):
    def start_second_job():
        with pytest.raises(InputError, match=f"another job is writing .*process {os.getpid()}"):
            run_pixel_job(directory, output, overwrite=True)

    job = make_scripted_job(output, {"05.bmp": start_second_job})
    assert run_job(job, directory).failures == {}


def test_lease_from_another_host_holds_until_it_expires(output, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_INTERVAL", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_TIMEOUT", 1.0)
    journal = JobJournal(output)
    with lease.acquire_lease(journal) as first_lease:
        monkeypatch.setattr(lease.socket, "gethostname", lambda: "other-host")
        with (
            pytest.raises(InputError, match="another job is writing"),
            lease.acquire_lease(journal),
        ):
            pass
    record = {"host": "dead-host", "token": first_lease.token}
    (output / "_job/runs/0001.json").write_text(json.dumps(record))
    first_lease.check()
    with (
        lease.acquire_lease(journal) as second_lease,
        pytest.raises(InputError, match="taken over"),
    ):
        first_lease.check()
    assert (first_lease.follows_crash, second_lease.follows_crash) == (False, True)


@pytest.mark.parametrize("corrupt_record", [None, "[]", '{"pid": "x"}', "{"])
def test_unreleased_or_corrupt_lease_expires(output, monkeypatch, corrupt_record):
    monkeypatch.setattr(lease, "EXPIRY_TIMEOUT", 0.0)
    path = output / "_job/runs/0001.json"
    with lease.acquire_lease(JobJournal(output)):
        unreleased_record = path.read_text()
    path.write_text(corrupt_record or unreleased_record)
    with lease.acquire_lease(JobJournal(output)) as second_lease:
        assert second_lease.run_number == 2


def test_workers_write_nothing_after_takeover(directory, output):
    actions = {"05.bmp": lambda: (output / "_job/runs/0002.json").write_text("{}")}
    with pytest.raises(InputError, match="taken over"):
        run_job(make_scripted_job(output, actions), directory, shard_size=10)
    assert list(output.rglob("*.parquet")) == []


@pytest.mark.parametrize(
    "options",
    [
        {"shard_size": 2.5},
        {"shard_size": 0},
        {"every": "2"},
        {"every": 2},  # no source is a video
        {"workers": 1.5},
        {"timeout": float("nan")},
        {"timeout": "5"},
        {"overwrite": "no"},
        {"prune": "no"},
    ],
    ids=str,
)
def test_invalid_option_is_refused_by_name(directory, output, options):
    with pytest.raises(InputError, match=next(iter(options))):
        run_pixel_job(directory, output, **options)
    assert not output.exists()


def test_numpy_integers_and_no_timeout_are_accepted(directory, output):
    assert run_pixel_job(directory, output, timeout=None, shard_size=np.int64(4)).shards == 3


@pytest.mark.parametrize(
    "convert",
    [
        np.array,
        iter,
        set,
        lambda paths: pd.Series(paths, index=range(10, 20)),
        lambda paths: pd.DataFrame({"camera": 1, "File Path": paths}),
    ],
    ids=["ndarray", "iterator", "set", "Series", "DataFrame"],
)
def test_collection_of_paths_is_a_source(directory, output, convert):
    paths = {str(directory / name): value for name, value in VALUES.items()}
    run_pixel_job(convert(list(paths)), output)
    assert read_values(output) == (VALUES if convert is set else paths)
    assert set(pd.read_parquet(output / "images")["path"]) == paths.keys()


@pytest.mark.parametrize(
    ("source", "message"),
    [(pd.DataFrame({"id": [1]}), r"column.*\['id'\]"), ([None], "NoneType"), (5, "got 5")],
)
def test_invalid_source_type_is_refused(output, source, message):
    with pytest.raises(InputError, match=message):
        run_pixel_job(source, output)


def test_map_images_keeps_order_and_reports_failures(client, tmp_path):
    source = write_tar(tmp_path / "a.tar", {"bad.png": b"x"} | IMAGES)
    with connect(client=client) as runner:
        refs = list_images(runner, source, with_sizes=True)
        outcomes = list(map_images(runner, lambda rgb, k: k * rgb.max(), refs, range(11)))
        with pytest.raises(TypeError):
            list(map_images(runner, float, refs))
    assert [ref.size for ref in refs] == [None, *[(4, 4)] * 10]
    assert [outcome.value for outcome in outcomes] == [None, *(k * (k - 1) for k in range(1, 11))]
    assert [outcome.ref.name for outcome in outcomes if outcome.error] == ["bad.png"]


def test_small_source_starts_no_cluster(directory):
    with connect() as runner:
        assert len(list(map_images(runner, np.mean, list_images(runner, directory)))) == 10
        assert runner.is_in_process
