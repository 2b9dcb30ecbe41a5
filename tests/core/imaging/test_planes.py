import numpy as np
import pytest
from PIL import Image

from fastpyr.core.imaging.image_source import RgbImage
from fastpyr.core.imaging.planes import get_reduced_size

SIZES = [(1, 1), (1, 70), (9, 1), (5, 7), (33, 64), (48, 131), (64, 160)]


def crop_planes(planes):
    return planes.values[:, :, : planes.size[1]].transpose(0, 2, 1).astype(float)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("reduction", [1, 2, 4, 8])
def test_planes_are_block_means_of_jpeg_ycbcr(size, reduction):
    rgb = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    rgb[0, 0] = (0, 0, 255)  # its Cb rounds to 256 unless it is clamped
    planes = RgbImage(rgb).get_planes(reduction)
    assert planes.size == get_reduced_size(size, reduction)
    expected = np.asarray(Image.fromarray(rgb).convert("YCbCr"), float)
    for _ in range(reduction.bit_length() - 1):
        for _ in range(2):
            stop = len(expected) // 2 * 2
            if stop:
                expected = (expected[0:stop:2] + expected[1:stop:2]) / 2
            expected = expected.transpose(1, 0, 2)
    # Pillow truncates, and each halving rounds up twice.
    assert np.abs(crop_planes(planes) - expected).max() <= reduction.bit_length() + 0.5
