import numpy as np
import pytest

from fastpyr.core.descriptors.crops import crops
from fastpyr.core.descriptors.hmax import ANGLES, SIZES, c1, make_gabor_filter, s1
from fastpyr.errors import InputError
from tests.helpers.descriptor_references import compute_reference_c1, compute_reference_s1


@pytest.mark.parametrize("shape", [(128, 128), (22, 22), (47, 65), (60, 49)])
def test_both_layers_match_the_reference(photo, boxes, shape):
    windows = crops(photo, boxes[:2])[:, : shape[0], : shape[1]]
    np.testing.assert_allclose(s1(windows)[1], compute_reference_s1(windows[1]), atol=1e-5)
    np.testing.assert_allclose(c1(windows)[1], compute_reference_c1(windows[1]), atol=1e-5)


@pytest.mark.parametrize("angle", ANGLES)
@pytest.mark.parametrize("size", [7, 21, 37])
def test_filter_responds_most_to_its_own_orientation(size, angle):
    pattern = make_gabor_filter(size, angle)
    window = (128 + 127 * pattern / abs(pattern).max()).round().astype(np.uint8)
    center_responses = s1([window])[0, :, :, size // 2, size // 2]
    assert center_responses[SIZES.index(size)].argmax() == ANGLES.index(angle)


def test_vertical_stripes_have_angle_zero():
    stripes = np.tile(np.uint8([0, 0, 200, 200]), (40, 10))
    assert s1([stripes])[0, 0].mean(axis=(1, 2)).argmax() == 0


def test_s1_is_equivariant_to_rotation_and_invariant_to_gain(photo):
    window = crops(photo, [[150, 80, 90, 90]], size=48)[0] // 2
    expected = s1([window])[0]
    rotated = np.rot90(np.roll(expected, 2, axis=1), axes=(2, 3))
    np.testing.assert_allclose(s1([np.rot90(window)])[0], rotated, atol=1e-5)
    np.testing.assert_allclose(s1([window * 2])[0], expected, atol=1e-5)
    assert c1([window * 0, window * 0 + 200]).max() < 1e-5


def test_c1_is_more_shift_invariant_than_s1():
    line = np.full((64, 64), 50, np.uint8)
    line[:, 29] = 250
    pair = [line, np.roll(line, 1, axis=1)]
    changes = [np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in (c1(pair), s1(pair))]
    assert changes[0] < changes[1] / 2


def test_a_window_must_hold_the_largest_pool():
    with pytest.raises(InputError, match="at least 22"):
        c1(np.zeros((1, 21, 40), np.uint8))
