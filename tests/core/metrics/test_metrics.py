from math import inf

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.detections import Detections
from fastpyr.core.boxes.geometry import compute_areas, compute_intersections, compute_iou
from fastpyr.core.metrics.curves import Curve, find_score_threshold
from fastpyr.core.metrics.matching import (
    DISCARDED,
    FALSE_POSITIVE,
    TRUE_POSITIVE,
    MatchingRule,
    match_images,
)

LEFT, RIGHT, FAR = [0, 0, 10, 10], [20, 0, 10, 10], [500, 500, 10, 10]


def make_detections(*scored_boxes):
    boxes = np.array([box for _, box in scored_boxes], float).reshape(-1, 4)
    scores = np.array([score for score, _ in scored_boxes], np.float32)
    return Detections("thing", boxes, scores, np.zeros((len(scored_boxes), 3), np.int32))


def make_annotations(boxes, ignore, region=None):
    region = np.zeros(len(boxes)) if region is None else region
    return Annotations(np.array(boxes, float), np.array(ignore, bool), np.array(region, bool))


def get_outcomes(detections, objects, rule):
    return match_images([detections], [objects], rule).outcomes.tolist()


@pytest.mark.parametrize("rule", MatchingRule)
def test_object_matches_only_the_highest_scoring_detection(rule):
    matches = match_images(
        [make_detections((1, LEFT), (2, [1, 0, 10, 10]))], [Annotations.from_boxes([LEFT])], rule
    )
    assert matches.outcomes.tolist() == [TRUE_POSITIVE, FALSE_POSITIVE]
    assert matches.detections.scores[matches.matched_rows].tolist() == [2]


@pytest.mark.parametrize(("height", "outcome"), [(5, TRUE_POSITIVE), (4.999, FALSE_POSITIVE)])
def test_iou_threshold_is_inclusive(height, outcome):
    assert get_outcomes(
        make_detections((1, [0, 0, 10, height])), Annotations.from_boxes([LEFT]), MatchingRule.VOC
    ) == [outcome]


def test_only_voc_never_matches_the_second_best_object():
    duplicates = make_detections((2, LEFT), (1, LEFT))
    pair = Annotations.from_boxes([LEFT, [1, 0, 10, 10]])
    assert (
        get_outcomes(duplicates, pair, MatchingRule.CALTECH)
        == get_outcomes(duplicates, pair, MatchingRule.COCO)
        == [TRUE_POSITIVE, TRUE_POSITIVE]
    )
    assert get_outcomes(duplicates, pair, MatchingRule.VOC) == [TRUE_POSITIVE, FALSE_POSITIVE]


@pytest.mark.parametrize(
    ("rule", "region", "expected"),
    [
        (MatchingRule.CALTECH, False, [DISCARDED, DISCARDED, DISCARDED]),
        (MatchingRule.VOC, False, [DISCARDED, DISCARDED, FALSE_POSITIVE]),
        (MatchingRule.COCO, False, [DISCARDED, FALSE_POSITIVE, FALSE_POSITIVE]),
        (MatchingRule.VOC, True, [DISCARDED, DISCARDED, DISCARDED]),
        (MatchingRule.COCO, True, [DISCARDED, DISCARDED, DISCARDED]),
    ],
)
def test_detections_on_an_ignored_box_follow_the_rule(rule, region, expected):
    detections = make_detections((3, LEFT), (2, LEFT), (1, [2, 2, 2, 2]))
    assert get_outcomes(detections, make_annotations([LEFT], [True], [region]), rule) == expected


@pytest.mark.parametrize("rule", MatchingRule)
def test_object_inside_an_ignored_region_is_matched(rule):
    objects = make_annotations([[0, 0, 99, 99], [1, 1, 10, 10]], [True, False], [True, False])
    assert get_outcomes(make_detections((1, LEFT)), objects, rule) == [TRUE_POSITIVE]


@given(st.integers(0, 2**32 - 1))
def test_caltech_matching_equals_the_reference(seed):
    rng = np.random.default_rng(seed)
    boxes, object_boxes = (rng.uniform([0, 0, 8, 8], [12, 12, 16, 16], (n, 4)) for n in (12, 6))
    ignore = rng.random(6) < 0.2
    is_unmatched = ~ignore
    expected = []
    inside_fractions = compute_intersections(boxes, object_boxes) / compute_areas(boxes)[:, None]
    for overlaps, fractions in zip(compute_iou(boxes, object_boxes), inside_fractions, strict=True):
        best = np.argmax(overlaps * is_unmatched)
        if is_unmatched[best] and overlaps[best] >= 0.5:
            is_unmatched[best] = False
            expected.append(TRUE_POSITIVE)
        else:
            expected.append(DISCARDED if (fractions[ignore] >= 0.5).any() else FALSE_POSITIVE)
    detections = make_detections(*zip(range(12, 0, -1), boxes, strict=True))
    assert (
        get_outcomes(detections, make_annotations(object_boxes, ignore), MatchingRule.CALTECH)
        == expected
    )


@pytest.fixture
def alternating_matches():
    """Ten images and four objects. By score, true and false positives alternate."""
    detections = [
        make_detections((4, LEFT), (3, FAR), (2, RIGHT), (1, FAR)),
        *[make_detections()] * 9,
    ]
    return match_images(
        detections, [Annotations.from_boxes([LEFT, RIGHT])] * 2 + [Annotations.from_boxes([])] * 8
    )


def test_metrics_of_a_known_curve(alternating_matches):
    curve = Curve.from_matches(alternating_matches)
    assert curve.compute_miss_rates(np.array([0.099, 0.1])).tolist() == [0.75, 0.5]
    assert curve.compute_log_average_miss_rate() == pytest.approx(0.75 ** (4 / 9) * 0.5 ** (5 / 9))
    assert curve.compute_ap_11_point() == pytest.approx((3 * 1 + 3 * 2 / 3) / 11)
    assert curve.compute_ap_all_point() == pytest.approx(0.25 + 0.25 * 2 / 3)


def test_threshold_respects_the_false_positive_rate(alternating_matches):
    assert [find_score_threshold(alternating_matches, rate) for rate in (0, 0.1, 0.19, 0.2)] == [
        3,
        1,
        1,
        -inf,
    ]


def test_image_weight_multiplies_its_counts(alternating_matches):
    curve = Curve.from_matches(alternating_matches, np.array([3, 0, *[1] * 8]))
    assert (curve.true_positive_counts.tolist(), curve.false_positive_counts.tolist()) == (
        [3, 6],
        [0, 3],
    )
    assert (curve.object_count, curve.image_count) == (6, 11)


def test_curve_is_independent_of_the_order_of_ties():
    detections = [make_detections((1, LEFT)), make_detections((1, FAR))]
    objects = [Annotations.from_boxes([LEFT])] * 2
    for ordered in detections, detections[::-1]:
        assert Curve.from_matches(match_images(ordered, objects)).precision.tolist() == [0.5]


def test_no_detections_give_the_worst_metrics():
    curve = Curve.from_matches(match_images([make_detections()], [Annotations.from_boxes([LEFT])]))
    assert (
        curve.compute_log_average_miss_rate(),
        curve.compute_ap_11_point(),
        curve.compute_ap_all_point(),
    ) == (1, 0, 0)
