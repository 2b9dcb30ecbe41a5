"""`train --init`: adapting a model to images that hold a new kind of distractor."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import fastpyr
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.training.adaptation import append_trees, scale_trees
from fastpyr.storage.models.files import compute_model_fingerprint
from tests.helpers.rings import QUICK_TRAINING_OPTIONS, write_rings


def draw_distractor(pixels):
    """Draw a ring with a blue center, at a fixed position on the right of the image."""
    y, x = np.indices(pixels.shape[:2])
    distances = np.hypot(y - 48, x - pixels.shape[1] + 32) / 18
    pixels[distances < 1] = 220
    pixels[distances < 0.6] = (80, 80, 110)
    return pixels


def write_frames(directory, count, seed, has_rings=True):
    images, labels = write_rings(directory, count, seed)
    rng = np.random.default_rng(seed)
    for path in images.iterdir():
        pixels = rng.normal(80, 6, (96, 192, 3)).astype(np.uint8)
        if has_rings:
            pixels[:, :128] = Image.open(path)
        Image.fromarray(draw_distractor(pixels)).save(path)
    labels.write_text(labels.read_text().replace('"width": 128', '"width": 192'))
    return images, labels


def count_detections(model, images):
    """Return the numbers of detections on the rings' side and on the distractor's side."""
    boxes = np.concatenate(
        [model.detect(fastpyr.read_image(path)).boxes for path in images.iterdir()]
    )
    is_distractor = boxes[:, 0] + boxes[:, 2] / 2 > 135
    return int((~is_distractor).sum()), int(is_distractor.sum())


@pytest.fixture(scope="module")
def initial(rings, tmp_path_factory):
    path = tmp_path_factory.mktemp("initial") / "initial.npz"
    options = QUICK_TRAINING_OPTIONS | {"loss": "real", "depth": 3, "voting": True}
    return fastpyr.train(rings[0], path, labels=rings[1], held_out=0.3, **options)


@pytest.mark.parametrize("has_labels", [True, False])
def test_adapted_model_rejects_the_distractor(initial, tmp_path, model_path, has_labels):
    images, labels = write_frames(tmp_path / "train", 12, seed=1, has_rings=has_labels)
    test_images, _ = write_frames(tmp_path / "test", 10, seed=2)
    fastpyr.train(images, model_path, labels=[labels] if has_labels else [], init=initial, trees=48)
    model = fastpyr.load_model(model_path)
    initial_ring_count, initial_false_count = count_detections(initial, test_images)
    ring_count, false_count = count_detections(model, test_images)
    assert initial_false_count >= 8
    assert false_count <= 2
    assert ring_count >= 0.8 * min(initial_ring_count, 10)
    assert model.spec == initial.spec
    assert model.log[-1]["added_trees"] == len(model.trees) - len(initial.trees) > 0


def test_model_of_another_channel_type_adapts(rings, tmp_path, model_path):
    options = QUICK_TRAINING_OPTIONS | {"preset": "fast", "held_out": 0.3, "labels": rings[1]}
    initial = fastpyr.train(rings[0], tmp_path / "initial.npz", **options)
    assert initial.spec.reads_planes
    images, labels = write_frames(tmp_path / "train", 12, seed=1)
    model = fastpyr.train(images, model_path, labels=labels, init=initial, trees=48)
    assert model.spec == initial.spec
    assert model.log[-1]["held_out_ap"] > model.log[-1]["initial_ap"] + 0.1


def test_images_of_a_mined_set_are_background(initial, tmp_path, model_path):
    images, _ = write_frames(tmp_path / "train", 6, seed=1, has_rings=False)
    fastpyr.mine(images, tmp_path / "hard.zarr", model=initial, top=20)
    Image.new("RGB", (128, 96), "gray").save(tmp_path / "blank.png")
    negatives = [tmp_path / "blank.png", tmp_path / "hard.zarr"]
    model = fastpyr.train(tmp_path / "blank.png", model_path, init=initial, negatives=negatives)
    assert count_detections(model, images)[1] < count_detections(initial, images)[1] / 2


def test_initial_model_is_kept_without_a_gain(initial, tmp_path, model_path, caplog):
    (tmp_path / "blank").mkdir()
    for index in range(3):
        Image.new("RGB", (128, 96), "gray").save(tmp_path / "blank" / f"{index}.png")
    model = fastpyr.train(tmp_path / "blank", model_path, init=initial)
    assert compute_model_fingerprint(model) == compute_model_fingerprint(initial)
    assert "Keeping the initial model of 'ring'" in caplog.text


def test_initial_model_is_kept_on_its_own_training_images(initial, rings, model_path, caplog):
    model = fastpyr.train(rings[0], model_path, labels=rings[1], init=initial, trees=12)
    assert compute_model_fingerprint(model) == compute_model_fingerprint(initial)
    assert "Keeping the initial model of 'ring'" in caplog.text


def test_appended_trees_reject_no_window(initial, rings):
    extended = replace(initial, trees=append_trees(initial.trees, [scale_trees(initial.trees, -1)]))
    rgb = fastpyr.read_image(rings[0] / "0.png")
    pyramid = Pyramid.from_image(rgb, initial.spec, initial.level_range)
    candidates = extended.find_candidates(pyramid)
    assert len(candidates) == pytest.approx(len(initial.find_candidates(pyramid)), rel=0.05)
    np.testing.assert_allclose(candidates.scores, 0, atol=0.2)


@pytest.mark.parametrize("options", [{"preset": "fast"}, {"depth": 2}, {"held_out": 0.3}], ids=str)
def test_options_of_a_new_model_are_rejected(initial, rings, model_path, options):
    with pytest.raises(fastpyr.InputError, match="no effect, because init is set"):
        fastpyr.train(rings[0], model_path, labels=rings[1], init=initial, **options)


def test_labels_are_required_without_init(rings, model_path):
    with pytest.raises(fastpyr.InputError, match="labels are required without init"):
        fastpyr.train(rings[0], model_path)
