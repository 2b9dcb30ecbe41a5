"""Jobs on storage that behaves unlike a local disk, and unlike SeaweedFS."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastpyr.cluster import runner
from fastpyr.cluster.supervision import Heartbeat
from fastpyr.errors import InputError
from fastpyr.flows.engine.tasks import ShardTask
from fastpyr.storage.io import files, outputs, remote_locks, retries
from fastpyr.storage.io.locks import LOCK_PREFIX
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.jobs.journal import JobJournal, Shard
from fastpyr.storage.jobs.lease import acquire_lease
from tests.helpers.jobs import encode_value, make_job, read_values, run_pixel_job
from tests.helpers.memory_s3 import use_memory_bucket
from tests.helpers.sources import write_directory, write_tar

IMAGES = {"a.bmp": encode_value(1), "b.bmp": encode_value(2)}
VALUES = {"a.bmp": 1, "b.bmp": 2}


@pytest.fixture(scope="module")
def server():
    with use_memory_bucket() as running_server:
        yield running_server


@pytest.fixture
def bucket(server, monkeypatch):
    monkeypatch.setattr(remote_locks, "MAX_BACKOFF", 0.1)
    monkeypatch.setattr(server, "objects", {})
    monkeypatch.setattr(server, "get_error", server.get_error)
    return server


def reject_conditions(request, key):
    return (501, "NotImplemented") if "If-None-Match" in request.headers else None


def delay_writes(request, key):
    """Let concurrent writers all check for a file before the first of them has written it."""
    if request.command == "PUT" and LOCK_PREFIX not in key:
        time.sleep(0.2)


def test_job_runs_on_service_that_rejects_conditional_put(bucket, tmp_path):
    bucket.get_error = reject_conditions
    source = write_directory(tmp_path, IMAGES)
    assert run_pixel_job(source, "s3://bucket/out").processed == 2
    assert run_pixel_job(source, "s3://bucket/out").processed == 0
    assert not any(LOCK_PREFIX in key for key in bucket.objects)


def test_one_run_acquires_lease_on_service_that_ignores_conditional_put(bucket):
    def delay_each_write_longer(request, key):
        if request.command == "PUT" and key.endswith("0001.json"):
            time.sleep(next(delays, 0))

    def try_lease(_):
        try:
            with acquire_lease(JobJournal("s3://bucket/out")):
                barrier.wait(30)
                return True
        except InputError:
            barrier.wait(30)
            return False

    delays = iter([0.2, 0.5])
    barrier = threading.Barrier(2)
    bucket.get_error = delay_each_write_longer
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(try_lease, range(2))) == [False, True]


@pytest.mark.parametrize("overwrite", [False, True])
def test_one_of_two_simultaneous_writers_succeeds(bucket, overwrite):
    def try_write(data):
        with outputs.claim_output_file("s3://bucket/model", overwrite=overwrite) as output:
            barrier.wait(30)
            try:
                output.write(data)
            except InputError:
                return None
        return data

    barrier = threading.Barrier(2)
    bucket.objects = {"model": b"old"} if overwrite else {}
    bucket.get_error = delay_writes
    with ThreadPoolExecutor(2) as pool:
        [written] = filter(None, pool.map(try_write, [b"first", b"second"]))
    assert bucket.objects == {"model": written}


def test_lock_of_killed_process_expires(bucket, monkeypatch):
    monkeypatch.setattr(remote_locks, "REMOTE_LOCK_EXPIRY", 0.1)
    with remote_locks.lock_remote_file("s3://bucket/model"):
        abandoned_objects = bucket.objects.copy()
    assert abandoned_objects
    bucket.objects = abandoned_objects
    with remote_locks.lock_remote_file("s3://bucket/model"):
        pass
    assert bucket.objects == {}


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [((400, "UnknownCode"), OSError), ((412, "PreconditionFailed"), FileExistsError)],
)
def test_rejected_write_is_not_retried(bucket, error, expected_type):
    errors = [error]
    bucket.get_error = lambda request, key: request.command == "PUT" and errors and errors.pop()
    with pytest.raises(expected_type):
        files.write_bytes("s3://bucket/file", b"text", exclusive=True)


@pytest.mark.parametrize(
    ("source", "prefix"),
    [("s3://bucket", ""), ("s3://bucket/in", "in/"), ("s3://bucket/in/**/*.bmp", "in/")],
)
def test_keys_with_empty_components_are_found(bucket, tmp_path, source, prefix):
    values = {"a.bmp": 1, "/a.bmp": 2, "b/a.bmp": 3, "b//a.bmp": 4, "b///c/a.bmp": 5}
    bucket.objects = {prefix + name: encode_value(value) for name, value in values.items()}
    run_pixel_job(source, tmp_path)
    assert read_values(tmp_path) == values


@pytest.mark.parametrize("is_archive", [False, True])
def test_outage_stops_job_and_fails_no_image(bucket, tmp_path, monkeypatch, is_archive):
    monkeypatch.setattr(retries, "RETRY_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(runner, "RETRY_DELAYS", ())
    bucket.objects = IMAGES.copy()
    if is_archive:
        bucket.objects = {"all.tar": write_tar(tmp_path / "all.tar", IMAGES).read_bytes()}
    source = "s3://bucket/all.tar" if is_archive else "s3://bucket"
    bucket.get_error = lambda request, key: key and request.command == "GET" and (502, "502")
    with pytest.raises(retries.StorageUnavailableError, match="HTTP 502"):
        run_pixel_job(source, tmp_path / "out")
    bucket.get_error = lambda request, key: None
    run_pixel_job(source, tmp_path / "out")
    assert read_values(tmp_path / "out") == VALUES


def test_server_error_for_one_object_fails_only_its_image(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_TIMEOUT_SECONDS", 0)
    bucket.objects = IMAGES.copy()
    bucket.get_error = lambda request, key: key == "a.bmp" and (500, "InternalError")
    run_pixel_job("s3://bucket", tmp_path)
    assert read_values(tmp_path) == VALUES | {"a.bmp": None}


def test_output_on_file_system_that_needs_parent_directories(tmp_path):
    # Like SFTP and SMB, fsspec's local file system creates no directory for a new file.
    source = write_directory(tmp_path / "in", IMAGES)
    assert run_pixel_job(source, f"local://{tmp_path}/new/out").processed == 2
    assert run_pixel_job(source, f"local://{tmp_path}/new/out").processed == 0
    assert read_values(tmp_path / "new/out") == VALUES
    files.upload_file(source / "a.bmp", f"local://{tmp_path}/other/a.bmp")
    assert (tmp_path / "other/a.bmp").read_bytes() == IMAGES["a.bmp"]


def test_lease_check_waits_for_incomplete_renewal(tmp_path, monkeypatch):
    with acquire_lease(JobJournal(tmp_path)) as lease:
        pass
    path = tmp_path / "_job/runs/0001.json"
    path.write_text("")
    monkeypatch.setattr(time, "sleep", lambda _: path.write_text(f'{{"token": "{lease.token}"}}'))
    lease.check()


def test_worker_that_returns_after_its_run_writes_nothing(tmp_path):
    source = write_directory(tmp_path / "in", IMAGES)
    with acquire_lease(JobJournal(tmp_path / "out")) as lease:
        task = ShardTask(make_job(tmp_path / "out"), lease)
    shard = Shard(lease.make_shard_id(1), [ImageRef("a.bmp", f"{source}/a.bmp")])
    with pytest.raises(InputError, match="has ended"):
        task(shard, Heartbeat())
    assert list(files.list_files(f"{tmp_path}/out")) == ["_job/runs/0001.json"]


def test_write_is_not_retried_after_takeover(bucket):
    def take_over_during_write(request, key):
        if request.command == "PUT" and key.endswith(".parquet") and not failed_keys:
            failed_keys.append(key)
            bucket.objects["out/_job/runs/0002.json"] = b'{"ended": true}'
            return 503, "SlowDown"
        return None

    failed_keys = []
    bucket.objects = {f"in/{name}": content for name, content in IMAGES.items()}
    bucket.get_error = take_over_during_write
    with pytest.raises(InputError, match="taken over"):
        run_pixel_job("s3://bucket/in", "s3://bucket/out")
    assert failed_keys[0] not in bucket.objects
