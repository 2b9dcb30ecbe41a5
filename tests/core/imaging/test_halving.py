import numpy as np
import pytest
from PIL import Image

from fastpyr.core.imaging.halving import INTERPOLATIONS, halve_with_each_interpolation
from tests.helpers.sources import make_noise_image


@pytest.mark.parametrize(("height", "width"), [(2, 4), (16, 24), (48, 100), (23, 35)])
def test_halved_images_equal_pillow(height, width):
    rgb = make_noise_image(height, width)
    for method, actual in zip(INTERPOLATIONS, halve_with_each_interpolation(rgb), strict=True):
        size = (width // 2, height // 2)
        expected = Image.fromarray(rgb).resize(size, Image.Resampling[method.upper()])
        np.testing.assert_array_equal(actual, expected)
