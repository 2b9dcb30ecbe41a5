import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastpyr.core.descriptors.crops import crops, foveate
from fastpyr.core.descriptors.hog import fhog, hog
from fastpyr.errors import InputError
from tests.helpers.descriptor_references import compute_reference_hog


def compute_blocks(window):
    """Return HoG with shape (block row, block column, cell row, cell column, bin)."""
    return hog([window]).reshape(len(window) // 8 - 1, -1, 2, 2, 9)


@given(st.integers(2, 9), st.integers(0, 20), st.integers(0, 20), st.sampled_from(["l2-hys", "l1"]))
def test_any_shape_matches_the_reference(cell, taller, wider, norm):
    shape = (19, 2 * cell + taller, 2 * cell + wider)
    windows = np.random.default_rng(cell).integers(0, 256, shape, np.uint8)
    values = hog(windows, cell, norm)
    for index in 0, 7, 18:
        assert values[index] == pytest.approx(
            compute_reference_hog(windows[index], cell, norm), abs=1e-3
        )


def test_fhog_is_the_reference_on_each_view(photo, boxes):
    values = fhog(photo, boxes)
    assert values.shape == (150, 2592) and fhog(photo, []).shape == (0, 2592)
    for index in 0, 149:
        views = foveate(photo, boxes[[index]])[0]
        expected = np.concatenate([compute_reference_hog(view, norm="l1") for view in views])
        assert values[index] == pytest.approx(expected, abs=1e-3)


def test_hog_correlates_with_opencv(photo):
    window = crops(photo, [[150, 80, 160, 160]])[0, :, :64].copy()
    opencv_hog = cv2.HOGDescriptor((64, 128), (16, 16), (8, 8), (8, 8), 9, 1, 8.0, 0, 0.2, False)
    expected = opencv_hog.compute(window).reshape(7, 15, 2, 2, 9).transpose(1, 0, 3, 2, 4)
    assert np.corrcoef(compute_blocks(window).ravel(), expected.ravel())[0, 1] > 0.98


@pytest.mark.parametrize("bin", range(9))
def test_a_ramp_votes_for_its_direction(bin):
    y, x = np.indices((32, 32)) - 16
    angle = np.radians(10 + 20 * bin)
    ramp = (128 + 5.5 * (x * np.cos(angle) + y * np.sin(angle))).round().astype(np.uint8)
    assert (compute_blocks(ramp).argmax(axis=-1) == bin).all()


def test_hog_under_mirroring_shifts_and_inversion(photo):
    window = crops(photo, [[150, 80, 160, 160]], size=64)[0]
    original = compute_blocks(window)
    assert compute_blocks(window[:, ::-1]) == pytest.approx(
        original[:, ::-1, :, ::-1, ::-1], abs=1e-4
    )
    assert np.array_equal(compute_blocks(window[8:])[1:], original[2:])
    assert np.array_equal(compute_blocks(255 - window), original)
    assert compute_blocks(window // 2 * 2) == pytest.approx(compute_blocks(window // 2), abs=0.01)
    assert not compute_blocks(window * 0 + 77).any()


@pytest.mark.parametrize(
    ("windows", "message"),
    [
        (np.zeros((2, 32, 32)), "float64"),
        (np.zeros((32, 32), np.uint8), r"shape \(32, 32\)"),
        (np.zeros((2, 15, 32), np.uint8), "at least 16"),
        ([np.zeros((16, 16), np.uint8), np.zeros((16, 24), np.uint8)], "differ in size"),
    ],
)
def test_invalid_windows_are_rejected(windows, message):
    with pytest.raises(InputError, match=message):
        hog(windows)
