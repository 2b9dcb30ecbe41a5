import numpy as np
import pytest

import fastpyr
from fastpyr.core.boxes.geometry import compute_iou
from fastpyr.core.imaging.patches import extract_patches
from fastpyr.storage.models.files import list_bundled_models
from tests.helpers.random_models import draw_labeled_scene


@pytest.fixture(scope="module")
def street(data):
    return fastpyr.read_image(data / "golden" / "street_320x240.png")


@pytest.mark.parametrize("name", list_bundled_models())
@pytest.mark.parametrize("reduction", [1, 2])
def test_bundled_model_detects_the_same_people_as_the_toolbox(data, street, name, reduction):
    expected = np.load(data / "golden" / "street_320x240.npz")["det_nms"][:2, :4].astype(float)
    image = extract_patches(
        street, np.array([[0.0, 0, 320, 240]]), (240 // reduction, 320 // reduction)
    )[:, 0]
    detections = fastpyr.load_model(name).configured(min_height=100 / reduction).detect(image)
    assert (compute_iou(expected / reduction, detections.boxes).max(axis=1) > 0.65).all()
    assert len(detections) <= 6


@pytest.mark.parametrize(
    "crop",
    [np.s_[66:209, 125:184], np.s_[:, 137:], np.s_[:, :172], np.s_[:191, :]],
    ids=["tight", "left", "right", "feet"],
)
@pytest.mark.parametrize("name", ["pedestrian-v2", "pedestrian"])
def test_bundled_model_detects_a_truncated_person(street, crop, name):
    person = np.array([[125.0 - (crop[1].start or 0), 66 - (crop[0].start or 0), 59, 143]])
    if name == "pedestrian-v2":  # it learned from boxes that end at the image's lower border
        person[0, 3] = min(person[0, 3], len(street[crop]) - person[0, 1])
    assert compute_iou(person, fastpyr.load_model(name).detect(street[crop]).boxes).max() > 0.75


@pytest.mark.parametrize(
    ("name", "max_miss_rate"),
    [
        ("pedestrian-v2", 0.09),
        ("pedestrian", 0.135),
        ("pedestrian-fast", 0.17),
        ("pedestrian-fast-v2", 0.18),
    ],
)
def test_bundled_model_keeps_its_miss_rate(data, tmp_path, client, name, max_miss_rate):
    directory = data / "inria" / "test"
    fastpyr.detect(
        directory / "images", tmp_path / "out", model=name, threshold="none", client=client
    )
    assert fastpyr.evaluate(tmp_path / "out", directory / "labels.json").miss_rate <= max_miss_rate


@pytest.mark.parametrize("name", ["pedestrian", "pedestrian-fast", "pedestrian-fast-v2"])
def test_bundled_model_detects_drawn_figures(name):
    image, boxes = draw_labeled_scene()
    detections = fastpyr.load_model(name).detect(image)
    assert (compute_iou(boxes, detections.boxes).max(axis=1) > 0.5).all()
