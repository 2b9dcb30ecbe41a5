import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fastpyr.core.descriptors.crops import FOVEA_SCALES, crops, foveate, make_squares
from fastpyr.errors import InputError
from tests.helpers.descriptor_references import (
    compute_reference_crop,
    compute_reference_octave_crop,
)


def make_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@given(
    st.tuples(st.integers(1, 70), st.integers(1, 70)),
    st.tuples(st.floats(-60, 90), st.floats(-60, 90)),
    st.floats(0.05, 1.99),
    st.integers(1, 40),
)
def test_reduction_under_two_matches_a_triangle_filter(shape, corner, step, size):
    gray, box = make_noise(*shape), (*corner, step * size, step * size / 2)
    assert (
        abs(crops(gray, [box], size=size)[0] - compute_reference_crop(gray, box, 1, size)).max()
        < 0.51
    )


@pytest.mark.parametrize("scale", [1, 1.9, 4, 7.3, 16, 100])
def test_wide_views_match_the_reference(photo, scale):
    box, gray = (150.3, 90.7, 40, 70), np.array(Image.fromarray(photo).convert("L"))
    expected = compute_reference_octave_crop(gray, box, scale, 32)
    assert abs(crops(photo, [box], scale, 32)[0] - expected).max() < 1


@pytest.mark.parametrize("scale", [1, 1.9, 4, 7.3, 16])
def test_octaves_match_a_single_filter_on_smooth_images(scale):
    box, (y, x) = (450.3, 290.7, 40, 70), np.indices((601, 900)) / (70 * scale / 32)
    waves = (128 + 50 * np.sin(x / 3) + 50 * np.sin(y / 3)).round().astype(np.uint8)
    errors = abs(crops(waves, [box], scale, 32)[0] - compute_reference_crop(waves, box, scale, 32))
    assert errors.max() < 0.1 * (2 * 50 / 3)  # a tenth of a sample, where both waves are steepest


def test_unscaled_crop_equals_the_source_pixels():
    gray = make_noise(50, 60)
    assert np.array_equal(crops(gray, [[15, 7, 12, 32]], size=32)[0], gray[7:39, 5:37])


@pytest.mark.parametrize("scale", [1, 2.3, 5, 11])
def test_stripes_above_the_nyquist_frequency_are_removed(scale):
    period = 64 * scale / 32 * 1.1  # sampled at points, these would beat slowly at full contrast
    stripes = 128 + 100 * np.cos(2 * np.pi * np.arange(1000) / period)
    image = np.tile(stripes.round().astype(np.uint8), (1000, 1))
    for oriented_image in image, image.T:
        assert abs(crops(oriented_image, [[470, 470, 64, 64]], scale, 32) - 128.0).max() <= 8


def test_foveated_views_are_centered_and_scaled():
    y, x = np.indices((700, 900)) + 0.5
    disc = (np.hypot(x - 401.5, y - 333) < 20) * np.uint8(255)
    stack = foveate(disc, [[351.5, 313, 100, 40]])[0] / 255
    assert FOVEA_SCALES[-1] / FOVEA_SCALES[0] == pytest.approx(16) and stack.shape == (8, 32, 32)
    for scale, view in zip(FOVEA_SCALES, stack, strict=True):
        assert view.sum() * (100 * scale / 32) ** 2 == pytest.approx(np.pi * 400, rel=0.12)
        center = [np.average(axis, weights=view) for axis in np.indices(view.shape)]
        assert center == pytest.approx([15.5, 15.5], abs=0.05)


def test_the_border_is_repeated_at_any_distance():
    gray = make_noise(90, 130)
    for scale in 20, 1e3, 1e8:
        view = crops(gray, [[50, 30, 30, 30]], scale, 16)[0]
        assert np.array_equal(view[::15, ::15], gray[::89, ::129])


def test_output_shapes():
    image = make_noise(20, 20, 3)
    assert crops(image, [[0, 0, 5, 5]] * 3, [1, 2], 20).shape == (3, 2, 20, 20)
    assert foveate(image, []).shape == (0, 8, 32, 32)
    assert make_squares(np.array([[10.0, 10, 2, 6]]), 2).tolist() == [[5, 7, 12, 12]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": [[0, 0, 5, 5], [3, 3, 0, 4]]}, "box 1.* is empty"),
        ({"boxes": [[np.nan, 0, 5, 5]]}, "out of range"),
        ({"boxes": [0, 0, 5, 5]}, "rows of x, y"),
        ({"scales": 0}, "positive"),
        ({"size": 10**6}, "from 1 to 4096"),
        ({"image": np.zeros((9, 9))}, "uint8"),
    ],
)
def test_invalid_input_is_rejected(change, message):
    with pytest.raises(InputError, match=message):
        crops(**{"image": make_noise(9, 9), "boxes": [[0, 0, 5, 5]]} | change)
