"""The neural rescorer, with the bundled network."""

import tracemalloc

import numpy as np
import pytest

import fastpyr
from fastpyr.core.boxes.geometry import compute_iou


@pytest.fixture(scope="module")
def rescorer():
    return fastpyr.load_model("pedestrian-v2").rescorer


def create_boxes(count, seed=0):
    """Return upright boxes, some of which leave a 300x200 image or lie wholly outside it."""
    rng = np.random.default_rng(seed)
    heights = rng.uniform(5, 300, count)
    return np.column_stack([rng.uniform(-100, 350, (count, 2)), 0.41 * heights, heights])


def create_image(height=200, width=300):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


@pytest.mark.parametrize("size", [(200, 300), (1, 1)])
def test_score_boxes_is_independent_of_batch(rescorer, size):
    image = create_image(*size)
    boxes = create_boxes(40)
    scores, refined = rescorer.score_boxes(image, boxes)
    for row in 0, 17, 39:
        single_scores, single_refined = rescorer.score_boxes(image, boxes[row : row + 1])
        assert single_scores[0] == scores[row]
        np.testing.assert_array_equal(single_refined[0], refined[row])
    np.testing.assert_allclose(refined[:, 2] / refined[:, 3], 0.41)


def test_memory_is_bounded_for_thousands_of_boxes(rescorer):
    image = create_image()
    boxes = create_boxes(2000)
    rescorer.score_boxes(image, boxes[:1])
    tracemalloc.start()
    try:
        rescorer.score_boxes(image, boxes)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4e6  # all crops together would take 49e6


def test_regression_moves_box_onto_person(data, rescorer):
    image = fastpyr.read_image(data / "golden" / "street_320x240.png")
    person = np.array([[125.0, 66, 59, 143]])
    shifted = person + np.array([12, -12, 0, 0])
    _, refined = rescorer.score_boxes(image, shifted)
    assert compute_iou(refined, person).item() > compute_iou(shifted, person).item() + 0.1
