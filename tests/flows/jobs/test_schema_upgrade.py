"""Results that the first release wrote get the current columns."""

import sys
import tarfile
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import fastpyr
from fastpyr.storage.results.tables import DETECTIONS_SCHEMA, IMAGES_SCHEMA

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the records use /proc/self/cwd")

ARCHIVE = Path(__file__).parents[2] / "fixtures" / "format-1.tar.xz"
PHOTOS = "/proc/self/cwd/photos"
PATHS = [f"{PHOTOS}/{name}" for name in ("a.jpg", "inner/b.jpg", "shard.tar/c.jpg")]


@pytest.fixture(autouse=True)
def extract_fixtures(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def test_released_result_opens_with_paths():
    result = fastpyr.open_result("result")
    detections = result.detections.compute()
    assert sorted(result.images.compute().path) == PATHS
    assert len(detections) == len(pd.read_parquet("result/detections"))
    assert list(detections.path) == [f"{PHOTOS}/{name}" for name in detections.image]


def test_resumed_result_has_one_schema():
    summary = fastpyr.detect(PHOTOS, "/proc/self/cwd/unfinished-result", threshold="none")
    assert summary.processed == 2
    for dataset, schema in ("detections", DETECTIONS_SCHEMA), ("images", IMAGES_SCHEMA):
        paths = Path(summary, dataset).iterdir()
        assert {pq.read_schema(path) for path in paths} == {schema}
    assert sorted(pd.read_parquet(Path(summary, "images")).path) == PATHS
    assert fastpyr.info(summary)["finished"]
