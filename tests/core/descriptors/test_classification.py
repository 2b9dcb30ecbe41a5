import numpy as np
import pytest

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.geometry import compute_iou
from fastpyr.core.descriptors.classification import (
    Splits,
    compute_equal_error_rate,
    evaluate_features,
    evaluate_fusion,
    sample_grouped_pairs,
)
from fastpyr.core.descriptors.crops import make_squares
from fastpyr.core.descriptors.negatives import sample_matched_negatives
from fastpyr.errors import InputError


@pytest.fixture(scope="module")
def scenes():
    rng = np.random.default_rng(0)
    sizes = rng.integers(200, 900, (160, 2))
    relative_boxes = (rng.uniform(0.1, 0.45, (rng.integers(4), 4)) for _ in sizes)
    objects = [
        Annotations.from_boxes(boxes * np.tile(size[::-1], 2))
        for boxes, size in zip(relative_boxes, sizes, strict=True)
    ]
    return list(map(tuple, sizes)), objects


def compute_margins(sample, sizes):
    """Return the distance from the box to each border of its frame, in box heights."""
    extent = np.empty(sizes[sample.image_index], bool)[sample.frame].shape[::-1]
    corner = sample.box[:2]
    return np.hstack([corner, extent - corner - sample.box[2:]]) / sample.box[3]


def test_a_negative_is_free_and_as_far_from_each_border_as_its_object(scenes):
    sizes, objects = scenes
    pairs = sample_matched_negatives(sizes, objects, np.random.default_rng(0))
    assert len(pairs) == sum(map(len, objects))
    for positive, negative in pairs:
        assert compute_margins(negative, sizes) == pytest.approx(
            compute_margins(positive, sizes), abs=0.05
        )
        box = negative.box + np.array([negative.frame[1].start, negative.frame[0].start, 0, 0])
        assert (
            compute_iou(make_squares(box[None]), make_squares(objects[negative.image_index].boxes))
            <= 0.25
        ).all()
    assert np.mean([len(objects[negative.image_index]) > 0 for _, negative in pairs]) > 0.9


def test_ignored_objects_and_crowds_are_not_background():
    box, true_mask, false_mask = np.array([[40.0, 40, 20, 20]]), np.ones(1, bool), np.zeros(1, bool)
    occupied = [
        Annotations.from_boxes(box),
        Annotations(box, true_mask, false_mask),
        Annotations(np.array([[0.0, 0, 99, 99]]), true_mask, true_mask),
    ]
    rng = np.random.default_rng(0)
    assert sample_matched_negatives([(100, 100)] * 3, occupied, rng) == []
    ((_, negative),) = sample_matched_negatives(
        [(100, 100)] * 4, [*occupied, Annotations.from_boxes([])], rng
    )
    assert negative.image_index == 3


@pytest.mark.parametrize("max_objects", [100, 1000])
def test_no_image_is_on_both_sides_of_a_split(scenes, max_objects):
    samples, groups = sample_grouped_pairs(
        *scenes, np.arange(160), max_objects, np.random.default_rng(0)
    )
    splits, images = (
        Splits.from_groups(groups),
        np.array([sample.image_index for sample in samples]),
    )
    assert 0.9 * min(max_objects, sum(map(len, scenes[1]))) <= len(groups) <= max_objects
    assert len(np.unique(splits.test_masks, axis=0)) == 5
    for test_mask in splits.test_masks:
        assert not set(images[test_mask]) & set(images[~test_mask])
        assert test_mask.mean() == pytest.approx(0.25, abs=0.02)
        assert splits.is_positive[test_mask].mean() == 0.5


@pytest.mark.parametrize("groups", [np.arange(15) % 8, np.arange(99) % 7, np.arange(0)])
def test_too_few_objects_are_rejected(groups):
    with pytest.raises(InputError, match="too few objects for a split"):
        Splits.from_groups(groups)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([8, 7, 6, 5, 4, 3, 2, 1], 0),
        ([8, 7, 6, 4, 5, 3, 2, 1], 0.25),
        ([1, 1, 1, 1, 1, 1, 1, 1], 0.5),
        ([1, 2, 3, 4, 5, 6, 7, 8], 1),
    ],
)
def test_equal_error_rate(scores, expected):
    assert compute_equal_error_rate(np.array(scores), np.arange(8) < 4) == pytest.approx(expected)


def test_classifiers_reach_the_error_of_two_gaussians_and_fusion_adds_evidence():
    rng, splits = np.random.default_rng(0), Splits.from_groups(np.arange(600) % 8)
    evaluations = []
    for _ in range(3):
        values = rng.normal(0.4, 0.05, (1200, 2)).astype(np.float32)
        values[splits.is_positive, 0] += 0.1  # two deviations apart: 15.9% at best
        evaluations.append(evaluate_features(values, splits, 0))
    for classifier in "gentleboost", "svm":
        assert 0.14 < np.mean([evaluation.errors[classifier] for evaluation in evaluations]) < 0.21
    assert 0.03 < np.mean(evaluate_fusion(evaluations, splits, 0)) < 0.08  # 4.2% at best


def test_constant_features_give_chance_error():
    evaluation = evaluate_features(
        np.zeros((32, 9), np.float32), Splits.from_groups(np.arange(16) % 8), 0
    )
    assert evaluation.errors == {"gentleboost": [0.5] * 5, "svm": [0.5] * 5}
