"""Training on incomplete labels, reviews and mined sets."""

import json
import logging

import numpy as np
import pytest
from PIL import Image

import fastpyr
from fastpyr.core.boxes.geometry import compute_iou
from fastpyr.flows.training import rounds
from fastpyr.flows.training.mining import mine_hard_negatives
from fastpyr.storage.labels import reviews
from fastpyr.storage.results.mined_sets import read_mined_set
from tests.helpers.rings import write_rings


@pytest.fixture(scope="module")
def mosaics(tmp_path_factory):
    """Images of four rings, of which the last has no label; their labels; the unlabeled boxes."""
    directory = tmp_path_factory.mktemp("mosaics")
    tiles, tile_labels = write_rings(directory / "tiles", 64, seed=0)
    coco = json.loads(tile_labels.read_text())
    (directory / "images").mkdir()
    for index in range(16):
        row = [np.array(Image.open(tiles / f"{4 * index + column}.png")) for column in range(4)]
        Image.fromarray(np.hstack(row)).save(directory / "images" / f"{index}.png")
    for annotation in coco["annotations"]:
        annotation["image_id"], column = divmod(annotation["id"], 4)
        annotation["bbox"][0] += 128 * column
    unlabeled = {f"{box['image_id']}.png": box["bbox"] for box in coco["annotations"][3::4]}
    del coco["annotations"][3::4]
    coco["images"] = [image | {"width": 512} for image in coco["images"][:16]]
    (directory / "labels.json").write_text(json.dumps(coco))
    return directory / "images", directory / "labels.json", unlabeled


def test_unlabeled_objects_are_listed_and_not_learned_as_negatives(
    train_rings, mosaics, tmp_path, monkeypatch
):
    images, labels, unlabeled = mosaics
    mined_ring_counts = []

    async def count_mined_rings(model, refs, *arguments):
        negatives = await mine_hard_negatives(model, refs, *arguments)
        rings = np.reshape([unlabeled[refs[index].name] for index in negatives.images], (-1, 4))
        mined_ring_counts.append((compute_iou(negatives.boxes, rings).diagonal() > 0.5).sum())
        return negatives

    monkeypatch.setattr(rounds, "mine_hard_negatives", count_mined_rings)
    train_rings(images, tmp_path / "naive.npz", labels=labels, complete_labels=True)
    assert mined_ring_counts[-1] >= 12
    model = train_rings(images, labels=labels, complete_labels=False)
    assert mined_ring_counts[-1] == 0
    (review_path,) = tmp_path.glob("*.json")
    assert review_path.name == "model.unlabeled.json"
    marks = json.loads(review_path.read_text())["marks"]
    ious = [compute_iou([mark["box"]], [unlabeled[mark["image"]]])[0, 0] for mark in marks]
    assert sum(iou > 0.5 for iou in ious) >= max(12, 0.8 * len(marks))

    joined = train_rings(images, tmp_path / "joined.npz", labels=[labels, review_path])
    assert joined.log[0]["positives"] > model.log[0]["positives"] + 20


def test_edited_list_is_not_replaced(train_rings, mosaics, tmp_path):
    (tmp_path / "model.unlabeled.json").write_text("edited")
    train_rings(mosaics[0], labels=mosaics[1], complete_labels=False)
    assert (tmp_path / "model.unlabeled.json").read_text() == "edited"
    assert json.loads((tmp_path / "model.unlabeled-2.json").read_text())["marks"]


def test_marked_windows_leave_the_negatives(train_rings, rings, tmp_path):
    background, _ = write_rings(tmp_path / "background", 4, seed=5)
    first = train_rings(output=tmp_path / "first.npz")
    fastpyr.mine(background, tmp_path / "mined", top=4, per_image=1, model=first)
    negatives = read_mined_set(tmp_path / "mined").negatives
    marks = [
        {"image": name, "location": str(background / name), "label": "ring", "box": box}
        | {"mark": mark}
        for name, box, mark in zip(
            negatives.images, negatives.boxes.tolist(), ["object", "ignore"], strict=False
        )
    ]
    review = {"format": reviews.FORMAT, "version": reviews.VERSION, "marks": marks}
    (tmp_path / "review.json").write_text(json.dumps(review))
    model = train_rings(labels=[rings[1], tmp_path / "review.json"], negatives=tmp_path / "mined")
    assert model.log[0]["negatives"] == model.log[0]["new_negatives"] + 2
    assert model.log[0]["positives"] == first.log[0]["positives"] + 2


def test_mined_windows_on_labeled_objects_leave_the_negatives(train_rings, rings, tmp_path, caplog):
    first = train_rings(output=tmp_path / "first.npz")
    fastpyr.mine(rings[0], tmp_path / "mined", top=5, per_image=1, model=first)
    with caplog.at_level(logging.INFO, "fastpyr"):
        model = train_rings(negatives=tmp_path / "mined")
    assert "Leaving out 5 mined windows" in caplog.text
    assert model.log[0]["negatives"] == model.log[0]["new_negatives"]


def test_part_model_learns_from_the_mined_set_of_any_model(train_rings, rings, tmp_path):
    background, _ = write_rings(tmp_path / "background", 3, seed=5)
    fastpyr.mine(background, tmp_path / "mined", top=3, per_image=1, model=train_rings())
    options = {"kind": "dpm", "root_rounds": 1, "rounds": 1, "parts": 2, "labels": rings[1]}
    model = fastpyr.train(rings[0], tmp_path / "dpm.npz", negatives=tmp_path / "mined", **options)
    assert all(entry["mined_set_negatives"] > 0 for entry in model.log)
