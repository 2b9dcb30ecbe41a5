"""Files that the first release wrote must open and resume in every later release."""

import json
import logging
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fastpyr
from fastpyr.storage.flexible import load_flexible

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the records use /proc/self/cwd")

ARCHIVE = Path(__file__).parent / "fixtures" / "format-1.tar.xz"
ROOT = "/proc/self/cwd"
PHOTOS = f"{ROOT}/photos"
TRAINING_IMAGES = f"{ROOT}/train/images"
IMAGE_NAMES = ["a.jpg", "inner/b.jpg", "shard.tar/c.jpg"]
BOX_COLUMNS = ["x", "y", "width", "height", "score"]
JOBS = {
    "result": (fastpyr.detect, {"threshold": "none"}),
    "store": (fastpyr.cache, {"model": "pedestrian-fast"}),
    "octave-store": (fastpyr.cache, {"octaves_only": True}),
    "mined": (fastpyr.mine, {"top": 6, "model": "pedestrian-fast"}),
}


@pytest.fixture(autouse=True)
def expected(tmp_path, monkeypatch):
    """Extract the fixtures into the working directory, and return their recorded values."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def read_detections(output):
    table = pd.read_parquet(f"{output}/detections")
    return sorted(table[["image", *BOX_COLUMNS]].values.tolist())


def read_levels(store):
    pyramids = fastpyr.open_pyramids(store)
    return [
        level.values.tobytes() for name in IMAGE_NAMES for level in pyramids[name].fastpyr.levels
    ]


def read_negatives(mined_set):
    dataset = xr.open_zarr(mined_set)
    return dataset["score"].values.tolist(), dataset["features"].values.tobytes()


READERS = {
    "result": read_detections,
    "store": read_levels,
    "octave-store": read_levels,
    "mined": read_negatives,
}


def run_job(name, output):
    job, options = JOBS[name]
    return job(PHOTOS, f"{ROOT}/{output}", **options)


@pytest.mark.parametrize("name", JOBS)
def test_finished_job_is_not_run_again(name):
    contents = READERS[name](name)
    summary = run_job(name, name)
    assert (summary.images, summary.processed, summary.failed) == (3, 0, 0)
    assert READERS[name](name) == contents
    assert fastpyr.info(name).to_dict()["finished"]


@pytest.mark.parametrize("name", JOBS)
def test_unfinished_job_resumes(name):
    summary = run_job(name, f"unfinished-{name}")
    assert (summary.images, summary.processed, summary.failed) == (3, 2, 0)
    assert READERS[name](f"unfinished-{name}") == READERS[name](name)


@pytest.mark.parametrize("name", JOBS)
def test_finished_job_takes_a_new_image(name):
    Path("photos/new.jpg").write_bytes(Path("train/images/scene005.jpg").read_bytes())
    summary = run_job(name, name)
    assert (summary.images, summary.processed, summary.failed) == (4, 1, 0)


@pytest.mark.parametrize("name", JOBS)
def test_overwrite_replaces_only_the_files_of_the_job(name):
    contents = READERS[name](name)
    user_file = Path(name, "notes.txt")
    user_file.write_text("mine")
    job, options = JOBS[name]
    options = {"model": "pedestrian"} | options
    summary = job(PHOTOS, f"{ROOT}/{name}", overwrite=True, **options)
    assert summary.processed == 3
    assert user_file.read_text() == "mine"
    assert READERS[name](name) == contents


def test_result_is_evaluated_exported_and_reported():
    fastpyr.export("result", "boxes.csv", format="csv")
    assert len(pd.read_csv("boxes.csv")) == len(read_detections("result")) > 0
    assert fastpyr.evaluate("result", "boxes.csv", metric="ap").ap > 0.99
    fastpyr.report("result", "report.html")
    assert "data:image/jpeg" in Path("report.html").read_text()


def test_store_is_a_source_with_its_own_model():
    fastpyr.detect("octave-store", "from-store", threshold="none")
    assert read_detections("from-store") == read_detections("result")


@pytest.mark.parametrize("name", ["acf", "two-stage", "ldcf", "icf", "dpm"])
def test_model_gives_its_recorded_detections(name, expected):
    model = fastpyr.load_model(f"{name}.npz").configured(threshold="none")
    table = model.detect(fastpyr.read_image("photos/a.jpg")).to_pandas()
    assert table[BOX_COLUMNS].values.tolist() == expected[name]["rows"]
    assert fastpyr.info(f"{name}.npz").to_dict()["fingerprint"] == expected[name]["fingerprint"]


@pytest.mark.parametrize("name", ["pedestrian", "pedestrian-fast"])
def test_bundled_model_keeps_its_fingerprint(name, expected):
    assert fastpyr.info(name).to_dict()["fingerprint"] == expected[name]["fingerprint"]


@pytest.mark.parametrize("name", ["acf", "dpm"])
def test_checkpoint_resumes(name, expected, caplog):
    with caplog.at_level(logging.INFO, "fastpyr"):
        model = fastpyr.train(
            TRAINING_IMAGES, f"unfinished-{name}.npz", **expected[name]["options"]
        )
    assert "resum" in caplog.text.lower()
    assert not Path(f"unfinished-{name}.npz.checkpoint").exists()
    assert len(model.detect(fastpyr.read_image("train/images/scene000.jpg"))) > 0


def test_sweep_reuses_its_models_and_detections(expected):
    def get_modification_times():
        paths = [*Path("sweep").glob("models/*"), *Path("sweep").rglob("*.parquet")]
        return {path: path.stat().st_mtime_ns for path in paths}

    modification_times = get_modification_times()
    trials = pd.read_csv("sweep/trials.csv")
    fastpyr.sweep(TRAINING_IMAGES, f"{ROOT}/sweep", **expected["sweep"]["options"])
    assert get_modification_times() == modification_times
    pd.testing.assert_frame_equal(pd.read_csv("sweep/trials.csv"), trials)


def test_flexible_feature_gives_its_recorded_values():
    recorded = np.load("flexible-expected.npz")
    features = load_flexible("flexible.npz").transform(recorded["stacks"])
    np.testing.assert_array_equal(features, recorded["features"])
