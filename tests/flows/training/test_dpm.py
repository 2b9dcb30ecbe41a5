"""Part models through the flows that every detector shares, and their training."""

import json
import logging
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fastpyr
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.errors import InputError
from fastpyr.storage.models.files import compute_model_fingerprint
from fastpyr.storage.results.mined_sets import read_mined_set
from tests.helpers.part_models import make_random_part_model
from tests.helpers.rings import write_rings
from tests.helpers.sources import encode_image, make_noise_image, read_result_table, write_directory

QUICK_OPTIONS = {"kind": "dpm", "root_rounds": 2, "rounds": 1, "final_rounds": 1, "parts": 3}
QUICK_OPTIONS |= {"per_image": 10, "cost": 0.02}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    contents = {
        "a.png": encode_image(make_noise_image(180, 240)),
        "b.png": encode_image(make_noise_image(227, 301)),
    }
    return write_directory(tmp_path_factory.mktemp("photos"), contents)


@pytest.fixture(scope="module")
def models():
    return [
        replace(make_random_part_model(shapes=[(5, 9)], seed=seed), label=label)
        for seed, label in enumerate(["car", "person"])
    ]


def test_models_share_one_pyramid_and_report_parts(photos, models, tmp_path, monkeypatch):
    from_image = Mock(wraps=Pyramid.from_image)
    monkeypatch.setattr(Pyramid, "from_image", from_image)
    fastpyr.detect(photos, tmp_path / "out", model=models)
    assert from_image.call_count == 2
    rows = read_result_table(tmp_path / "out").query("image == 'a.png' and label == 'car'")
    expected = models[0].detect(np.array(Image.open(photos / "a.png").convert("RGB")))
    assert rows.score.tolist() == expected.scores.tolist()
    assert pd.DataFrame(list(rows.parts.iloc[0])).to_numpy() == pytest.approx(expected.parts[0])


@pytest.mark.parametrize("options", [{}, {"exact": True}, {"octaves_only": True}], ids=str)
def test_store_gives_the_same_detections_and_levels(photos, models, tmp_path, options):
    store = tmp_path / "store.zarr"
    exact = options.get("exact", False)
    fastpyr.cache(photos, store, model=models[0], **options)
    for source, name in (photos, "direct"), (store, "stored"):
        fastpyr.detect(source, tmp_path / name, model=models, exact=exact)
    direct, stored = (
        read_result_table(tmp_path / name).drop(columns="parts") for name in ("direct", "stored")
    )
    assert len(direct)
    assert stored.equals(direct)
    if "octaves_only" not in options:
        finest = next(iter(fastpyr.open_pyramids(store)["a.png"].children.values()))
        assert finest["channels"].shape == (32, 43, 58)
        assert float(finest.x[0]) == 6  # the center of the second cell


def test_mined_features_include_parts(photos, models, tmp_path):
    fastpyr.mine(photos, tmp_path / "mined.zarr", top=3, model=models[0])
    negatives = read_mined_set(str(tmp_path / "mined.zarr")).negatives
    assert negatives.features.shape == (3, 2 + 2 * 3 + 32 * (3 * 36 + 45))
    assert negatives.features[:, 0].tolist() == negatives.windows[:, 3].tolist()


@pytest.fixture(scope="module")
def rings(tmp_path_factory):
    return write_rings(tmp_path_factory.mktemp("rings"), 24, 0)


@pytest.fixture
def train(rings, tmp_path, client):
    def train_dpm(source=rings[0], labels=rings[1], **options):
        output = tmp_path / "model.npz"
        return fastpyr.train(
            source, output, labels=labels, client=client, **QUICK_OPTIONS | options
        )

    return train_dpm


def test_trained_model_detects_test_rings(train, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        model = train()
    assert "too few for 3 aspects; training 1" in caplog.text
    assert (len(model.components), model.part_count, model.first_root_level) == (2, 3, -10)
    assert [entry["parts"] for entry in model.log] == [0, 0, 3, 3]
    assert model.components[0].quadratic_costs.min() >= np.float32(0.001)
    images, labels = write_rings(tmp_path / "test", 10, 1)
    fastpyr.detect(images, tmp_path / "out", model=tmp_path / "model.npz", threshold="none")
    assert fastpyr.evaluate(tmp_path / "out", labels, metric="ap").ap > 0.9


def test_model_is_independent_of_interruption_and_store(
    train, rings, tmp_path, interrupt_after_saves, caplog
):
    expected = train()
    fastpyr.cache(rings[0], tmp_path / "store.zarr", model=expected)
    with interrupt_after_saves(3):
        train(tmp_path / "store.zarr", overwrite=True)
    with caplog.at_level(logging.INFO):
        assert compute_model_fingerprint(
            train(tmp_path / "store.zarr")
        ) == compute_model_fingerprint(expected)
    assert "Resuming after round 3" in caplog.text


def test_blank_images_give_a_finite_model(train, rings, tmp_path):
    (tmp_path / "blank").mkdir()
    for index in range(3):
        Image.new("RGB", (128, 96)).save(tmp_path / "blank" / f"{index}.png")
    assert all(np.isfinite(entry["objective"]) for entry in train(tmp_path / "blank").log)


@pytest.mark.parametrize(
    ("box", "message"), [([9, 9, 8, 8], "under 525 square px"), ([2, 2, 124, 92], "--negatives")]
)
def test_unusable_labels_raise_input_error(train, rings, tmp_path, box, message):
    coco = json.loads(rings[1].read_text())
    for annotation in coco["annotations"]:
        annotation["bbox"] = box
    (tmp_path / "labels.json").write_text(json.dumps(coco))
    with pytest.raises(InputError, match=message):
        train(labels=tmp_path / "labels.json")
