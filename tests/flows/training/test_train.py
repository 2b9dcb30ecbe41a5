"""Training boosted detectors on synthetic scenes, from Python and the command line."""

import json
import logging
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fastpyr
from fastpyr.errors import InputError
from fastpyr.flows.scenes import draw_collection
from fastpyr.storage.models.files import compute_model_fingerprint

QUICK_OPTIONS = {
    "preset": "accurate",
    "second_trees": 0,
    "depth": 2,
    "jitter": 0,
    "trees": 128,
    "rounds": 3,
    "new_negatives": 600,
    "pool": 1000,
}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    draw_collection(directory / "train", 40, seed=0)
    draw_collection(directory / "test", 12, seed=1)
    draw_collection(directory / "background", 10, seed=2, max_figures=0)
    return directory


@pytest.fixture
def train(scenes, tmp_path, client):
    def train_scenes(source=scenes / "train" / "images", output=tmp_path / "model.npz", **options):
        defaults = {"labels": scenes / "train" / "labels.json", "client": client}
        return fastpyr.train(source, output, **QUICK_OPTIONS | defaults | options)

    return train_scenes


@pytest.fixture
def write_edited_labels(scenes, tmp_path):
    def write_labels(edit):
        coco = json.loads((scenes / "train" / "labels.json").read_text())
        edit(coco)
        (tmp_path / "labels.json").write_text(json.dumps(coco))
        return tmp_path / "labels.json"

    return write_labels


def compute_average_precision(model, scenes, tmp_path):
    test_directory = scenes / "test"
    output = tmp_path / "out"
    fastpyr.detect(test_directory / "images", output, model=model, threshold="none", overwrite=True)
    return fastpyr.evaluate(output, test_directory / "labels.json", metric="ap").ap


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": "real", "depth": 3, "jitter": 1, "exact": True},
        {"decorrelate": True, "cell": 2},
        {"second_trees": 32},
        {"preset": "fast"},
        {"kind": "icf"},
        {"kind": "icf", "across_scale": "detector"},
    ],
    ids=str,
)
def test_trained_model_detects_test_figures(train, scenes, tmp_path, options):
    model = train(**options)
    saved = fastpyr.load_model(tmp_path / "model.npz")
    assert compute_model_fingerprint(saved) == compute_model_fingerprint(model)
    assert (saved.label, saved.aspect) == ("figure", pytest.approx(0.41, abs=0.01))
    final_tree_count = 256 if options == {"preset": "fast"} else 128  # it mirrors its trees
    assert [entry["trees"] for entry in saved.log][:3] == [32, 32, final_tree_count]
    assert (saved.rescorer is not None) == ("second_trees" in options)
    assert saved.recipe.items() >= options.items()
    assert len(set(saved.trees.rejection_thresholds)) > 10
    assert compute_average_precision(saved, scenes, tmp_path) > 0.85
    assert {path.name for path in tmp_path.iterdir()} == {"model.npz", "out"}


def test_threshold_approximates_false_per_image(train, scenes, tmp_path):
    draw_collection(tmp_path / "more", 60, seed=3, max_figures=0)
    draw_collection(tmp_path / "unseen", 40, seed=4, max_figures=0)
    model = train(negatives=tmp_path / "more" / "images", held_out=0.5, false_per_image=0.5)
    detections = [
        model.detect(fastpyr.read_image(path)) for path in (tmp_path / "unseen").rglob("*.jpg")
    ]
    assert 0.2 < np.mean(list(map(len, detections))) < 1


def test_model_depends_on_seed_but_not_on_workers_or_sigkill(train, scenes, tmp_path):
    expected = compute_model_fingerprint(train(trees=2048, loss="gentle", shrinkage=0.05))
    model_path = tmp_path / "model_path.npz"
    options = QUICK_OPTIONS | {"trees": 2048, "loss": "gentle", "shrinkage": 0.05, "workers": 1}
    command = [
        Path(sys.executable).with_name("fastpyr"),
        "train",
        scenes / "train" / "images",
        "-o",
        model_path,
    ]
    command += ["--labels", scenes / "train" / "labels.json"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with subprocess.Popen(command) as process:
        while not model_path.with_suffix(".npz.checkpoint").exists():
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    with pytest.raises(InputError, match="seed is 0, not 1"):
        train(output=model_path, trees=2048, loss="gentle", shrinkage=0.05, seed=1)
    resumed = subprocess.run([*command, "--json"], capture_output=True, text=True, check=True)
    assert "Resuming after round" in resumed.stderr
    assert json.loads(resumed.stdout)["fingerprint"] == expected
    assert (
        compute_model_fingerprint(
            train(overwrite=True, trees=2048, loss="gentle", shrinkage=0.05, seed=1)
        )
        != expected
    )


def test_store_and_mined_set_are_accepted_as_inputs(train, scenes, tmp_path, client):
    first = train()
    store = tmp_path / "store.zarr"
    mined = tmp_path / "mined.zarr"
    fastpyr.cache(scenes / "train" / "images", store, model=first, client=client)
    assert compute_model_fingerprint(train(store, overwrite=True)) == compute_model_fingerprint(
        first
    )
    with pytest.raises(InputError, match="lacks the levels"):
        train(store, overwrite=True, object_size=(40, 16))

    fastpyr.mine(scenes / "background" / "images", mined, top=20, model=first, calibration=0.2)
    second = train(negatives=mined, overwrite=True)
    assert second.log[0]["negatives"] == second.log[0]["new_negatives"] + 20
    assert 0 < second.log[0]["new_negatives"] <= 25 * 10, "only the mined set's images give more"
    with pytest.raises(InputError, match="train with the --window"):
        train(negatives=mined, overwrite=True, window=(64, 32))


def test_mined_set_determines_the_window(train, scenes, tmp_path):
    bundled = fastpyr.load_model("pedestrian")
    background = scenes / "background" / "images"
    fastpyr.mine(background, tmp_path / "mined", top=20, model=bundled, calibration=0.05)
    model = train(negatives=tmp_path / "mined")
    assert (model.window.shape, model.spec) == (bundled.window.shape, bundled.spec)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "car"}, "'car'.*figure"),
        ({"object_size": (600, 250)}, "too small"),
        ({"object_size": (100, 41), "window": (64, 32)}, "smaller than the object"),
    ],
)
def test_options_that_conflict_with_the_labels_are_rejected(train, options, message):
    with pytest.raises(InputError, match=message):
        train(**options)


def test_unusable_boxes_and_missing_images_are_logged(train, write_edited_labels, caplog):
    def add_unusable_boxes(coco):
        boxes = [[5, 5, 3, 7], [0, 50, 390, 100], [900, 0, 50, 120], [9, 9, 0, 0]]
        for annotation, box in zip(coco["annotations"], boxes, strict=False):
            annotation["bbox"] = box
        coco["images"].append({"id": 999, "file_name": "gone.jpg"})

    with caplog.at_level(logging.INFO):
        train(labels=write_edited_labels(add_unusable_boxes), rounds=1)
    for text in (
        "1 boxes that are too small",
        "(3x7 at 5,5)",
        "1 boxes that are of extreme",
        "outside",
        "gone.jpg",
    ):
        assert text in caplog.text
    assert caplog.text.index("too small") < caplog.text.index("round 1")


def test_too_few_negatives_are_logged(train, tmp_path, caplog):
    (tmp_path / "blank").mkdir()
    for index in range(5):
        Image.new("RGB", (300, 200), "gray").save(tmp_path / "blank" / f"{index}.png")
    with caplog.at_level(logging.INFO):
        model = train(negatives=tmp_path / "blank", new_negatives=12_000, pool=12_000)
    assert "of the 12000 new negatives requested" in caplog.text
    assert np.isfinite(model.trees.leaf_values).all()


def test_uniform_images_raise_input_error(train, scenes, tmp_path):
    (tmp_path / "flat").mkdir()
    for path in (scenes / "train" / "images").iterdir():
        Image.new("RGB", (400, 300), "gray").save(tmp_path / "flat" / path.name)
    with pytest.raises(InputError, match=r"lambda|no feature"):
        train(tmp_path / "flat")
