import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastpyr.core.boxes.nms import Overlap, apply_nms
from tests.helpers import core_references as reference

DENOMINATORS = {
    Overlap.SMALLER: lambda area, other_area, _: np.minimum(area, other_area),
    Overlap.OWN: lambda area, *_: area,
    Overlap.UNION: lambda area, other_area, intersection: area + other_area - intersection,
}


@pytest.mark.parametrize("overlap", Overlap)
@given(st.integers(0, 300), st.integers(1, 5000), st.integers(1, 10), st.floats(0, 1))
def test_nms_matches_the_reference(overlap, count, extent, octaves, threshold):
    rng = np.random.default_rng(count)
    corners = rng.integers(-extent, extent, (count, 2))
    boxes = np.hstack([corners, np.floor(2 ** rng.uniform(-0.2, octaves, (count, 2)))])
    expected = reference.apply_nms(boxes, threshold, DENOMINATORS[overlap])
    assert apply_nms(boxes, threshold, overlap).tolist() == expected


def test_suppressed_box_suppresses_no_other():
    chain = np.array([[0, 0, 10, 10], [3, 0, 10, 10], [6, 0, 10, 10]])
    assert apply_nms(chain, 0.65).tolist() == [0, 2]


def test_nms_retains_one_box_per_cluster():
    corners = 20 * np.indices((250, 200)).reshape(2, -1).T
    boxes = np.hstack([np.vstack([corners, corners + 1]), np.full((100_000, 2), 10)])
    assert apply_nms(boxes, 0.65).tolist() == list(range(50_000))
