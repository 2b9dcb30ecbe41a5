import numpy as np
import pytest

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.geometry import clip_boxes, compute_intersections, compute_iou


def test_pairwise_overlaps_follow_from_geometry():
    first = np.array([[0, 0, 10, 10], [5, 5, 0, 0]])
    second = np.array(
        [[0, 0, 10, 10], [5, 0, 10, 10], [10, 0, 10, 10], [20, 20, 5, 5], [5, 5, 0, 0]]
    )
    assert compute_intersections(first, second).tolist() == [[100, 50, 0, 0, 0], [0] * 5]
    assert compute_iou(first, second) == pytest.approx(np.array([[1, 1 / 3, 0, 0, 0], [0] * 5]))
    assert compute_iou(first, second[:0]).shape == (2, 0)


def test_clip_boxes_keeps_the_part_inside_the_image():
    boxes = np.array([[-5.0, 15, 10, 10], [40, 0, 10, 10]])
    assert clip_boxes(boxes, (20, 30)).tolist() == [[0, 15, 5, 5], [30, 0, 0, 10]]


def test_aspect_change_keeps_height_and_center_and_skips_ignored_boxes():
    boxes = np.array([[0.0, 0, 10, 10], [20, 0, 10, 10]])
    annotations = Annotations(boxes, np.array([False, True]), np.zeros(2, bool))
    assert annotations.set_aspect(0.4).boxes.tolist() == [[3, 0, 4, 10], [20, 0, 10, 10]]
