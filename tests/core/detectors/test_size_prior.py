"""Size priors, clipping and IoU suppression: the options that validation gives a boosted model."""

from dataclasses import replace

import numpy as np
import pytest

import fastpyr
from fastpyr.core.boxes.detections import Detections
from fastpyr.core.detectors.size_prior import SizePrior, fit_size_prior
from fastpyr.core.pyramid.build import Pyramid

IMAGE_SIZE = (400, 600)


def make_squares(sides, bottoms):
    sides, bottoms = np.broadcast_arrays(sides, bottoms)
    return np.column_stack([np.zeros(len(sides)), bottoms - sides, sides, sides]).astype(float)


def make_detections(boxes):
    scores = np.linspace(10, 9, len(boxes), dtype=np.float32)
    return Detections("person", np.array(boxes, float), scores, np.zeros((len(boxes), 3), np.int32))


def compute_penalties(prior, boxes, image_size=IMAGE_SIZE):
    return [
        10 - prior.penalize(make_detections([box]), image_size, 2.0).scores.item() for box in boxes
    ]


def test_unusual_sizes_get_a_bounded_penalty_on_images_of_the_same_size():
    rng = np.random.default_rng(0)
    labels = make_squares(rng.uniform(40, 60, 200), rng.uniform(100, 400, 200))
    prior = fit_size_prior(labels, IMAGE_SIZE)
    boxes = make_squares([10, 42, 58, 63, 300], 350)
    assert prior.slope == 0
    assert compute_penalties(prior, boxes) == [6, 0, 0, pytest.approx(1.7, abs=0.5), 6]
    assert compute_penalties(prior, boxes, (800, 1200)) == [0] * 5


def test_expected_size_follows_the_ground_plane_despite_outliers():
    rng = np.random.default_rng(0)
    bottoms = rng.uniform(150, 400, 200)
    sides = 0.5 * (bottoms - 100) * rng.uniform(0.9, 1.1, 200)
    sides[:3] = 1000
    prior = fit_size_prior(make_squares(sides, bottoms), IMAGE_SIZE)
    boxes = make_squares([30, 140, 140, 30, 30], [160, 380, 160, 380, 50])
    assert compute_penalties(prior, boxes) == [0, 0, 6, 6, 6]


def test_few_labels_give_no_prior():
    assert fit_size_prior(make_squares([50] * 29, 100), IMAGE_SIZE) is None


@pytest.mark.parametrize(
    ("options", "expected_widths"),
    [
        ({}, [100]),
        ({"clips_boxes": True}, [80]),
        ({"nms_iou": 0.5}, [100, 40]),
        ({"size_prior": SizePrior(IMAGE_SIZE, 40.0, 0.0, 0.8, 1.2, 0.1)}, [40]),
    ],
    ids=str,
)
def test_saved_option_applies_to_the_final_boxes(tmp_path, options, expected_widths):
    model = fastpyr.load_model("pedestrian-fast").configured(threshold="none")
    replace(model, **options).save(tmp_path / "model.npz")
    model = fastpyr.load_model(tmp_path / "model.npz")
    pyramid = Pyramid(IMAGE_SIZE, model.spec, model.level_range)
    candidates = make_detections([[-20, 0, 100, 100], [10, 10, 40, 40]])
    assert model.finish_scan(pyramid, candidates).boxes[:, 2].tolist() == expected_widths
    assert model.format_version == (2 if options else 1)


def test_invalid_prior_is_rejected():
    with pytest.raises(fastpyr.InputError, match="positive ratios"):
        SizePrior(IMAGE_SIZE, 40.0, 0.0, 0.8, 1.2, 0.0)
