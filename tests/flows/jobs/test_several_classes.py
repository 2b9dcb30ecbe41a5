import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner

import fastpyr
from fastpyr.cli.main import program
from fastpyr.core.detectors.multi_class import combine_detectors
from fastpyr.core.detectors.probability import ProbabilityCalibration
from fastpyr.storage.results.label_sources import load_labels
from fastpyr.storage.results.mined_sets import read_mined_classes, read_mined_set
from tests.helpers.random_models import make_random_model
from tests.helpers.sources import encode_image, write_directory


@pytest.fixture(scope="module")
def model():
    calibration = ProbabilityCalibration((-5.0, 3.0), (-4.0, 4.0))
    fields = {"threshold": -3.0, "probability_calibration": calibration}
    return combine_detectors(
        [
            replace(make_random_model("acf", 2, 16, (6, 5), 1), label="cat", **fields),
            replace(make_random_model("acf", 2, 16, (8, 9), 1), label="dog", **fields),
        ]
    )


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    images = np.random.default_rng(0).integers(0, 256, (3, 20, 20, 3), np.uint8)
    images = images.repeat(6, 1).repeat(6, 2)
    contents = {f"{index}.png": encode_image(rgb) for index, rgb in enumerate(images)}
    return write_directory(tmp_path_factory.mktemp("photos"), contents)


def assert_negatives_equal(actual, expected):
    for name in "images", "scores", "boxes", "windows", "features":
        assert np.array_equal(getattr(actual, name), getattr(expected, name))


def test_mining_a_store_equals_mining_each_class(model, photos, tmp_path):
    store = fastpyr.cache(photos, tmp_path / "store.zarr", model=model)
    mined = fastpyr.mine(store, tmp_path / "all.zarr", top=7, model=model)
    for mined_class, label in zip(read_mined_classes(mined), ["cat", "dog"], strict=True):
        single = fastpyr.mine(photos, tmp_path / label, top=7, model=model, label=label.upper())
        assert mined_class.label == label
        assert_negatives_equal(mined_class.negatives, read_mined_set(single).negatives)
    assert xr.open_zarr(mined.output)["label"].values.tolist() == ["cat"] * 7 + ["dog"] * 7
    assert fastpyr.info(mined)["negatives"] == 14
    with pytest.raises(fastpyr.InputError, match="cat, dog; got 'cow'"):
        fastpyr.mine(photos, tmp_path / "cow", top=7, model=model, label="cow")


def test_class_without_negatives(model, photos, tmp_path):
    cat, dog = model.class_detectors
    model = combine_detectors([cat.configured(min_height=500), dog])
    mined = fastpyr.mine(photos, tmp_path / "out", top=3, model=model)
    assert [len(entry.negatives) for entry in read_mined_classes(mined)] == [0, 3]
    assert mined.details == {"negatives": 3, "too_few": 3}


def test_repeated_labels_are_united(model, photos, tmp_path):
    model.save(tmp_path / "model.npz")
    (tmp_path / "cats.csv").write_text("image,label,x,y,width,height\n0.png,cat,9,9,20,20\n")
    (tmp_path / "dogs.csv").write_text("image,label,x,y,width,height\n0.png,dog,9,9,20,20\n")
    mark = {"label": "dog", "box": [0, 0, 120, 120], "mark": "ignore"}
    marks = [mark | {"image": name, "location": str(photos / name)} for name in ("0.png", "2.png")]
    review = {"format": "fastpyr-review", "version": 1, "marks": marks}
    (tmp_path / "review.json").write_text(json.dumps(review))
    arguments = [
        "mine",
        photos,
        "-o",
        tmp_path / "out",
        "--top",
        99,
        "--model",
        tmp_path / "model.npz",
    ]
    for name in "cats.csv", "review.json":
        arguments += ["--labels", tmp_path / name]
    assert "has no label 'dog'" in CliRunner().invoke(program, list(map(str, arguments))).output
    arguments += ["--labels", tmp_path / "dogs.csv"]
    run = CliRunner().invoke(program, list(map(str, arguments)))
    assert run.exit_code == 0, run.output
    cats, dogs = (entry.negatives for entry in read_mined_classes(tmp_path / "out"))
    assert set(cats.images) == {"0.png", "1.png", "2.png"}
    assert set(dogs.images) == {"1.png"}


def test_result_serves_as_labels(model, photos, tmp_path):
    result = fastpyr.detect(photos, tmp_path / "out", model=model)
    detections = pd.read_parquet(tmp_path / "out/detections")
    labels = load_labels(result)
    assert labels.count_boxes() == detections["label"].value_counts().to_dict()
    assert labels.images == ["0.png", "1.png", "2.png"]
    assert np.array_equal(labels.annotations.boxes, detections[["x", "y", "width", "height"]])
    assert fastpyr.evaluate(result, result, metric="ap").ap == pytest.approx(1)
    mined = fastpyr.mine(photos, tmp_path / "mined", top=5, model=model, labels=result)
    assert read_mined_set(mined).negatives.scores.max() <= -3


def test_weak_detections_of_a_result_without_threshold_are_not_objects(model, photos, tmp_path):
    result = fastpyr.detect(photos, tmp_path / "out", model=model, threshold="none")
    probabilities = pd.read_parquet(tmp_path / "out/detections")["probability"]
    is_ignored = load_labels(result).annotations.ignore
    assert (~is_ignored).sum() == (probabilities >= 0.5).sum() > 0
    assert len(is_ignored) == (probabilities >= 0.2).sum() < len(probabilities)
    uncalibrated = replace(model.class_detectors[0], probability_calibration=None)
    result = fastpyr.detect(photos, tmp_path / "plain", model=uncalibrated, threshold="none")
    with pytest.raises(fastpyr.InputError, match="--threshold none and has no probabilities"):
        load_labels(result)
