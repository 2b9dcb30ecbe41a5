"""The default threshold and the metrics of a validation set."""

from math import inf

import numpy as np
import pytest

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.detections import Detections
from fastpyr.core.training.operating_point import ValidationResult


def build_image(true_scores, false_scores, missed_count=0):
    """Return detections and annotations, all on boxes that do not overlap."""
    scores = np.array([*true_scores, *false_scores], np.float32)
    boxes = np.array([[20.0 * index, 0, 10, 10] for index in range(len(scores) + missed_count)])
    boxes = boxes.reshape(-1, 4)
    detections = Detections("a", boxes[: len(scores)], scores, np.zeros((len(scores), 3), np.int32))
    objects = np.concatenate([boxes[: len(true_scores)], boxes[len(scores) :]])
    return detections.sort_by_score(), Annotations.from_boxes(objects)


def validate(*images, background_mask=None):
    detections, annotations = zip(*images, strict=True)
    mask = np.array(background_mask or [True] * len(images))
    return ValidationResult.from_detections(detections, annotations, mask)


def compute_f1(result, threshold):
    metrics = result.compute_metrics(threshold)
    return 2 * metrics.precision * metrics.recall / (metrics.precision + metrics.recall or 1)


@pytest.mark.parametrize("seed", range(4))
def test_default_threshold_nearly_maximizes_f1_with_unlabeled_objects(seed):
    rng = np.random.default_rng(seed)
    false_scores = [*rng.normal(0, 1, 1000), *rng.normal(3, 1, 80)]
    result = validate(build_image(rng.normal(3, 1, 200), false_scores, missed_count=10))
    best_f1 = max(compute_f1(result, threshold) for threshold in np.linspace(0, 5, 100))
    assert compute_f1(result, result.choose_threshold(None)) > best_f1 - 0.015
    assert result.compute_metrics(result.choose_threshold(0.1)).recall < 0.2


def test_default_threshold_lies_inside_a_gap():
    assert 2 < validate(build_image([10, 11, 12, 13], [-1, 0, 1])).choose_threshold(None) < 9


def test_default_threshold_is_finite_if_there_is_any_detection():
    assert -inf < validate(build_image([5], [])).choose_threshold(None) < 5
    assert validate(build_image([], [1, 2], missed_count=1)).choose_threshold(None) == 2
    assert validate(build_image([], [], missed_count=1)).choose_threshold(None) == -inf


def test_metrics_follow_their_definitions():
    metrics = validate(build_image([4, 2], [3, 1], missed_count=2)).compute_metrics(1.5)
    assert metrics == pytest.approx(((1 + 2 / 3) / 4, 2 / 3, 2 / 4, 4))


def test_false_positives_of_the_background_stand_for_all_images():
    result = validate(build_image([9], [8]), build_image([], [7]), background_mask=[False, True])
    assert result.scores.tolist() == [9, 7, 7]


def test_recall_threshold_keeps_the_fraction_of_true_positives():
    result = validate(build_image(range(10), [20, 30]))
    assert result.compute_metrics(result.find_recall_threshold(0.75)).recall == 0.8
    assert result.find_recall_threshold(0) == inf
