"""`map_detect`, `iter_detections` and `submit`."""

import itertools
import os
import time
from concurrent.futures import CancelledError

import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import fastpyr
from fastpyr.errors import InputError
from tests.helpers.jobs import encode_value
from tests.helpers.pixel_model import make_pixel_model
from tests.helpers.servers import wait_until
from tests.helpers.sources import draw_people, write_directory

MODEL = make_pixel_model()
SLOW_MODEL = make_pixel_model(delay_seconds=0.02)


@pytest.fixture
def directory(tmp_path):
    contents = {f"{value:03}.bmp": encode_value(value) for value in range(200)}
    return write_directory(tmp_path / "images", contents)


def sort_rows(rows):
    return rows.sort_values("image", kind="stable", ignore_index=True)


def compute_rows(frame, client):
    rows = client.compute(frame).result()
    assert dict(rows.dtypes) == dict(frame.dtypes)
    return sort_rows(rows)


def test_three_calls_give_the_same_rows(tmp_path, client):
    write_directory(tmp_path, draw_people(6) | {"bad.jpg": b"not an image"})
    paths = sorted(map(str, tmp_path.iterdir()))
    table = pd.DataFrame({"url": paths, "camera": list("abababa"), "label": "own"})
    options = {"model": "pedestrian-fast", "threshold": "none", "calibration": 0.02}
    summary = fastpyr.detect(table, tmp_path / "out", client=client, **options)
    expected = compute_rows(fastpyr.open_result(summary).detections, client).drop(columns="result")
    mapped = compute_rows(
        fastpyr.map_detect(dd.from_pandas(table, npartitions=3), **options), client
    )
    batches = fastpyr.iter_detections(table, client=client, shard_size=2, **options)
    assert len(expected) > 0
    for rows in mapped, sort_rows(pd.concat(batches)):
        assert dict(rows.set_index("image").error.dropna()) == summary.failures != {}
        detections = sort_rows(rows[rows.error.isna()].drop(columns="error"))
        pd.testing.assert_frame_equal(detections, expected, check_exact=True, check_dtype=False)


def test_map_detect_survives_an_image_that_kills_its_worker(directory, client):
    @fastpyr.detector(label="pixel", version="1")
    def crash_on_7(rgb):
        if rgb[0, 0, 0] == 7:
            os._exit(1)
        return [[0, 0, 1, 1]], [float(rgb[0, 0, 0])]

    paths = db.from_sequence(sorted(directory.iterdir())[4:10], npartitions=1)
    rows = compute_rows(fastpyr.map_detect(paths, model=crash_on_7), client)
    client.wait_for_workers(2)  # for later tests
    assert list(rows.score.dropna()) == [4, 5, 6, 8, 9]
    assert list(rows.error.dropna()) == ["killed its worker (exit status 1)"]


COLLECTIONS = {
    "bag-of-paths": lambda paths: db.from_sequence(paths, npartitions=2),
    "bag-of-bytes": lambda paths: db.from_sequence(paths, npartitions=2).map(
        type(paths[0]).read_bytes
    ),
    "series": lambda paths: dd.from_pandas(pd.Series(list(map(str, paths))), npartitions=2),
    "array": lambda paths: da.from_array(np.stack(list(map(fastpyr.read_image, paths))), chunks=2),
}


@pytest.mark.parametrize("form", COLLECTIONS)
def test_map_detect_takes_each_collection(form, directory, client):
    frame = fastpyr.map_detect(COLLECTIONS[form](sorted(directory.iterdir())[:5]), model=MODEL)
    rows = compute_rows(frame, client)
    assert list(rows.score) == [1, 2, 2, 4]
    if form == "array":
        assert list(rows.image) == ["1", "2", "2", "4"]


def test_map_detect_is_lazy_and_keeps_dtypes(directory, client):
    cameras = pd.Categorical(["a", "b", "a", "b"])
    paths = [str(directory / f"{value:03}.bmp") for value in (1, 2, 3, 999)]
    frame = dd.from_pandas(pd.DataFrame({"path": paths, "camera": cameras}), npartitions=4)
    detections = fastpyr.map_detect(frame[frame.path != paths[0]], model=MODEL)
    (directory / "999.bmp").write_bytes(encode_value(4))
    rows = compute_rows(detections, client)
    assert rows.camera.dtype == cameras.dtype
    assert list(rows.score) == [2, 2, 4]


@pytest.mark.parametrize(
    ("collection", "message"),
    [
        (["a.jpg"], "got a list"),
        (da.zeros((2, 8, 8)), r"float64 of shape \(2, 8, 8\)"),
        (dd.from_pandas(pd.DataFrame({"id": [1]})), r"\['id'\]"),
    ],
    ids=["list", "array", "frame"],
)
def test_map_detect_refuses_other_collections(collection, message):
    with pytest.raises(InputError, match=message):
        fastpyr.map_detect(collection, model=MODEL)


def test_stream_has_back_pressure_and_stops_when_closed(directory, client):
    counter = itertools.count()
    paths = (directory / "001.bmp" for _ in counter)
    batches = fastpyr.iter_detections(paths, model=MODEL, client=client, shard_size=10)
    assert list(next(batches).score) == [1] * 10
    time.sleep(0.5)
    assert next(counter) < 3000
    batches.close()
    wait_until(lambda: not any(client.processing().values()))
    with pytest.raises(StopIteration):
        next(batches)


def test_stream_refuses_the_options_of_an_output(directory):
    with pytest.raises(TypeError, match="overwrite"):
        fastpyr.iter_detections(directory, overwrite=True)


def test_submitted_job_is_watched_cancelled_and_resumed(directory, tmp_path, client):
    output = tmp_path / "my-out"
    options = {"model": make_pixel_model(delay_seconds=0.1), "client": client, "shard_size": 2}
    handle = fastpyr.submit(fastpyr.detect, directory, output, **options)
    with pytest.raises(TimeoutError):
        handle.result(timeout=0)
    wait_until(lambda: handle.get_progress().done)
    wait_until(lambda: fastpyr.info(output).to_dict().get("progress", {}).get("done"))
    progress = handle.get_progress()
    assert progress.total == 200
    assert progress.seconds_left == pytest.approx((200 - progress.done) / progress.rate)
    assert handle.cancel()
    assert handle.done()
    with pytest.raises(CancelledError):
        handle.result()
    assert not fastpyr.info(output)["running"]
    prefixes = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.task_prefixes))
    assert "fastpyr_detect_my_out" in prefixes
    partial_count = len(handle.open_partial_result().images.compute())
    assert progress.done <= partial_count < 200
    with pytest.raises(InputError, match="unfinished"):
        fastpyr.open_result(output)

    handle = fastpyr.submit(fastpyr.detect, directory, output, model=MODEL, client=client)
    summary = handle.result()
    assert summary.images == handle.get_progress().done == 200
    assert summary.processed <= 200 - partial_count
    assert not handle.cancel()


def test_partial_result_has_each_image_once(directory, tmp_path):
    source = [directory / "001.bmp", directory / "002.bmp"]
    output = tmp_path / "out"
    fastpyr.detect(source, output, model=MODEL)
    first_run = {path: path.read_bytes() for path in output.rglob("*0001-*")}
    source[0].write_bytes(encode_value(4))
    fastpyr.detect(source, output, model=MODEL)
    for path, content in first_run.items():  # as before the second run removed the earlier rows
        path.write_bytes(content)
    (output / "_job" / "finished.json").unlink()
    assert sorted(fastpyr.open_result(output, partial=True).detections.score.compute()) == [2, 2, 4]


def test_two_jobs_share_a_client(directory, tmp_path, client):
    options = {"model": SLOW_MODEL, "client": client, "shard_size": 4}
    first, second = (
        fastpyr.submit(fastpyr.detect, directory, tmp_path / name, **options) for name in "ab"
    )
    wait_until(lambda: first.done() or second.done())
    assert min(first.get_progress().done, second.get_progress().done) > 100
    assert first.result().images == second.result().images == 200


def test_handle_raises_the_error_of_its_job(tmp_path):
    handle = fastpyr.submit(fastpyr.detect, tmp_path / "gone", tmp_path / "out", model=MODEL)
    with pytest.raises(InputError, match="does not exist"):
        handle.result()
    assert "failed" in repr(handle)
