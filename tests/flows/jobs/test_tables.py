"""Tables as sources of `detect`, and its result as tables."""

import os
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastpyr
from fastpyr.errors import InputError
from fastpyr.flows.engine.recorded_images import resolve_images, resolve_recorded_images
from fastpyr.storage.results.table_results import open_results
from fastpyr.storage.sources.reading import read_images
from tests.helpers.jobs import encode_value
from tests.helpers.pixel_model import make_pixel_model
from tests.helpers.servers import serve_http
from tests.helpers.sources import draw_people, write_directory, write_tar
from tests.helpers.videos import encode_video

MODEL = make_pixel_model()
VALUES = [1, 2, 3, 4, 5, 7]
CAMERAS = ["north", "north", "north", "south", "south", "south"]
BOX_COUNTS = {"north": 3, "south": 4}


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    """Return relative paths of which each base name occurs twice, with metadata."""
    monkeypatch.chdir(tmp_path)
    paths = [f"{camera}/{index % 3}.bmp" for index, camera in enumerate(CAMERAS)]
    write_directory(tmp_path, dict(zip(paths, map(encode_value, VALUES), strict=True)))
    return pd.DataFrame({"path": paths, "camera": CAMERAS, "value": VALUES})


def detect(source, **options):
    return fastpyr.detect(source, "out", model=MODEL, **options)


def compute(dataset="detections"):
    frame = getattr(fastpyr.open_result("out"), dataset)
    rows = frame.compute(scheduler="sync")
    assert dict(rows.dtypes) == dict(frame.dtypes)
    return rows.sort_values("image", kind="stable", ignore_index=True)


def write_parquet(table, **options):
    table.to_parquet("table.parquet", **options)
    return "table.parquet"


def add_content(table):
    return table.assign(image=[Path(path).read_bytes() for path in table.path])


def write_hugging_face_directory(table):
    rows = add_content(table)
    images = [{"bytes": row.image, "path": row.path} for row in rows.itertuples()]
    arrow_table = pa.table({"image": images, "camera": CAMERAS, "value": VALUES})
    write_directory(Path("hub"), {"README.md": b"", "data/.keep": b""})
    pq.write_table(arrow_table[:5], "hub/data/train-0.parquet", row_group_size=2)
    pq.write_table(arrow_table[5:], "hub/data/train-1.parquet")
    return "hub"


TABLE_FORMS = {
    "pandas": lambda table: table,
    "indexed": lambda table: table.set_index("path"),
    "path-objects": lambda table: table.assign(path=list(map(Path, table.path))),
    "arrow": pa.table,
    "dask": lambda table: dd.from_pandas(table, npartitions=4),
    "parquet": write_parquet,
    "partitioned": lambda table: write_parquet(table, partition_cols=["camera"]),
    "bytes-in-memory": add_content,
    "bytes-in-parquet": lambda table: write_parquet(add_content(table), row_group_size=4),
    "hugging-face": write_hugging_face_directory,
}


@pytest.mark.parametrize("form", TABLE_FORMS)
def test_own_columns_return_with_the_detections(form, table, client):
    source = TABLE_FORMS[form](table)
    options = {"client": client} if form == "dask" else {}
    assert detect(source, shard_size=4, **options).failed == 0
    detections = compute()
    assert dict(detections.groupby("camera").size()) == BOX_COUNTS
    assert list(detections.value) == list(detections.score)
    assert sorted(compute("images").path) == sorted(table.path)
    assert detect(source, **options).processed == 0


@pytest.mark.parametrize("convert", [list, iter, np.array, pd.Series])
def test_path_joins_to_the_paths_that_were_given(convert, table):
    detect(convert(list(table.path)))
    assert dict(compute().merge(table, on="path").groupby("camera").size()) == BOX_COUNTS


def test_dask_partitions_are_computed_by_workers(table, client):
    source = dd.from_pandas(table, npartitions=3).map_partitions(
        lambda rows: rows.assign(pid=os.getpid())
    )
    detect(source, client=client)
    assert set(compute("images").pid) <= set(client.run(os.getpid).values())


def test_results_outlive_rows_and_follow_changed_columns(table):
    detect(table)
    changed = table[1:].assign(camera=[*CAMERAS[1:5], "west"])
    summary = detect(changed)
    assert (summary.images, summary.processed, summary.missing) == (6, 1, 1)
    assert list(compute("images").camera) == [*CAMERAS[:5], "west"]
    Path(table.path[1]).unlink()
    summary = detect(changed)
    assert (summary.images, summary.failed, summary.missing) == (6, 0, 2)
    detect(changed[1:], prune=True)
    assert list(compute("images").value) == VALUES[2:]


def test_tables_with_different_columns_give_one_schema(table):
    detect(table[:3])
    detect(table[3:].assign(value="text", is_night=True))
    images = compute("images")
    assert list(images.value) == ["1", "2", "3", "text", "text", "text"]
    assert images.is_night.isna().sum() == 3


def test_colliding_column_is_renamed_and_other_types_are_kept(table):
    times = pd.date_range("2024-01-01", periods=6, tz="UTC")
    detect(table.assign(label=7, taken=times, tags=[["a", "b"]] * 6))
    row = compute().iloc[0]
    assert (row.label, row.source_label, row.taken) == ("pixel", 7, times[0])
    assert list(row.tags) == ["a", "b"]


def test_missing_and_repeated_paths_are_reported():
    paths = ["north/0.bmp", None, "gone.bmp", "north/0.bmp"]
    summary = detect(pd.DataFrame({"path": paths, "row": range(4)}))
    assert (summary.images, summary.failed) == (3, 2)
    assert summary.skipped == {"rows that repeat a path": 1}


def test_images_in_memory_with_one_path_are_distinct():
    detect(pd.DataFrame({"path": "a.bmp", "image": [encode_value(1), encode_value(4)]}))
    assert list(compute().score) == [1, 4]


@pytest.mark.parametrize(
    "convert", [pd.DataFrame, write_parquet, lambda table: dd.from_pandas(table, npartitions=1)]
)
def test_table_without_a_path_column_lists_its_columns(convert, table):
    with pytest.raises(InputError, match=r"\['camera', 'value'\]"):
        detect(convert(table.drop(columns="path")))
    assert not Path("out").exists()


def test_credentials_in_a_table_reach_no_file():
    with serve_http(lambda request: encode_value(int(request.path.partition("=")[2][0]))) as server:
        urls = [f"{server}/a.bmp?id={value}&token=hunter2" for value in (1, 4)]
        detect(pd.DataFrame({"url": urls, "camera": ["north", "south"]}))
    detections = compute()
    assert dict(zip(detections.camera, detections.score, strict=True)) == {"north": 1, "south": 4}
    assert set(detections.url) == set(detections.path) == {f"{server}/a.bmp"}
    assert not any(b"hunter2" in path.read_bytes() for path in Path("out").rglob("*.*"))


@pytest.mark.parametrize("form", ["pandas", "hugging-face"])
def test_images_of_a_table_are_read_again(form, table):
    detect(TABLE_FORMS[form](table))
    refs = resolve_recorded_images("out", list(compute("images").image))
    assert sorted(image[0, 0, 0] for image in read_images(refs.values())) == VALUES


def test_cache_keeps_own_columns(table):
    table = pd.DataFrame({"path": ["a.jpg"], "camera": ["north"]})
    Path("a.jpg").write_bytes(draw_people(1)["scene000.jpg"])
    fastpyr.detect(table, "out", model="pedestrian-fast", cache="store")
    assert compute("images")[["path", "camera"]].equals(table)


def test_archive_members_and_frames_have_paths(tmp_path):
    frames = [np.full((16, 16, 3), 100, np.uint8)] * 4
    video = encode_video(frames, "matroska", "mjpeg", ticks=[0, 1, 10, 25])
    write_tar(tmp_path / "north" / "a.tar", {"x/b.bmp": encode_value(1), "c.mkv": video})
    detect(tmp_path / "north" / "*.tar", start=0.04, end=1)
    images = compute("images")
    archive = tmp_path / "north" / "a.tar"
    assert list(images.path) == [f"{archive}/c.mkv"] * 2 + [f"{archive}/x/b.bmp"]
    assert images[["video", "frame", "time"]][:2].values.tolist() == [
        ["a.tar/c.mkv", 2, 0.04],
        ["a.tar/c.mkv", 3, 0.4],
    ]
    assert images[["video", "frame", "time"]].iloc[2].isna().all()
    with pytest.raises(InputError, match="no video"):
        fastpyr.detect("south", "other", model=MODEL, start=1)


@pytest.fixture
def labels(table):
    """Return labels that have the first box of each image with one."""
    rows = table[table.value % 3 > 0][["path"]].assign(x=0, y=0, width=1, height=2, label="pixel")
    rows.rename(columns={"path": "image"}).to_csv("labels.csv", index=False)
    return "labels.csv"


DETECTION_FORMS = {
    "pandas": lambda rows: rows.compute(),
    "dask": lambda rows: rows,
    "parquet": lambda rows: write_parquet(rows.compute()),
    "paths-only": lambda rows: rows.drop(columns="result").compute(),
}


@pytest.mark.parametrize("form", DETECTION_FORMS)
def test_selected_detections_are_evaluated_and_exported(form, table, labels):
    detect(table)
    detections = fastpyr.open_result("out").detections
    selection = DETECTION_FORMS[form](detections[detections.x == 0])
    assert fastpyr.evaluate("out", labels, ap="all-point").ap < 1
    assert fastpyr.evaluate(selection, labels, ap="all-point").ap == 1
    assert fastpyr.export(selection, "dataset", format="yolo", scores=False).detections == 5
    assert next(Path("dataset").rglob("1.txt")).read_text().split()[3:] == ["0.25", "0.5"]


def test_empty_selection_has_no_detections(table, labels):
    detect(table)
    selection = compute().query("score > 100")
    assert fastpyr.evaluate(selection, labels, metric="ap").ap == 0
    assert fastpyr.export(selection, "boxes.csv").detections == 0


def test_table_locates_archive_members_by_path(tmp_path):
    archive = write_tar(tmp_path / "a.tar", {"x/b.bmp": encode_value(1)})
    results = open_results(next(fastpyr.iter_detections(archive, model=MODEL)))
    (image,) = read_images(resolve_images(results, ["x/b.bmp"]).values())
    assert image[0, 0, 0] == 1


def test_invalid_detection_tables_are_refused(table, labels):
    detect(table)
    detections = compute()
    with pytest.raises(InputError, match="no column 'score'"):
        fastpyr.evaluate(detections.drop(columns="score"), labels)
    with pytest.raises(InputError, match="'x' of the table has missing"):
        fastpyr.export(detections.assign(x=np.nan), "boxes.csv")
    with pytest.raises(InputError, match="needs the size"):
        fastpyr.export(detections.drop(columns="result").assign(path="gone.bmp"), "boxes.json")
    with pytest.raises(InputError, match="needs probabilities"):
        fastpyr.evaluate("out", labels, min_probability=0.5)


def test_evaluate_selects_by_probability(table, labels):
    detect(table)
    detections = compute().assign(probability=lambda rows: np.where(rows.x == 0, 0.9, 0.1))
    assert fastpyr.evaluate(detections, labels, ap="all-point", min_probability=0.5).ap == 1


def test_summary_of_a_non_utf8_output_is_a_path(table, labels):
    summary = fastpyr.detect(table, os.fsdecode(b"caf\xe9"), model=MODEL)
    assert "caf" in str(fastpyr.evaluate(summary, labels, metric="ap")).encode().decode()
    assert len(fastpyr.open_result(summary).detections.compute()) == 7
