import numpy as np
import pytest

from fastpyr.core.boxes.detections import Detections
from fastpyr.core.boxes.nms import Overlap
from fastpyr.core.boxes.postprocessing import (
    NmsSettings,
    penalize_truncated_boxes,
    suppress_and_vote,
)


def make_detections(boxes, scores):
    return Detections("", boxes, np.float32(scores), np.zeros((len(boxes), 3), np.int32))


def test_truncation_penalty_lowers_only_positive_scores():
    boxes = np.array([[-8.0, 0, 10, 20], [20, -2, 10, 20], [20, 10, 10, 20], [-8, 0, 10, 20]])
    penalized = penalize_truncated_boxes(make_detections(boxes, [10, 8, 6, -1]), (50, 50))
    assert penalized.boxes.tolist() == boxes[[2, 1, 0, 3]].tolist()
    assert penalized.scores == pytest.approx([6, 4, 1, -1])


def test_voting_weights_suppressed_boxes_by_score():
    boxes = np.array([[0.0, 0, 10, 10], [2, 0, 10, 10], [4, 4, 2, 2], [50, 0, 10, 10]])
    candidates = make_detections(boxes, [9, 6, 5, 1])
    plain = NmsSettings(0.65, Overlap.SMALLER)
    voting = NmsSettings(0.65, Overlap.SMALLER, voting_std=1.0)
    assert suppress_and_vote(candidates, plain).boxes.tolist() == boxes[[0, 3]].tolist()
    expected = np.array([[0.4, 0, 10, 10], boxes[3]])
    assert suppress_and_vote(candidates, voting).boxes == pytest.approx(expected)
    assert len(suppress_and_vote(candidates[:0], voting)) == 0
