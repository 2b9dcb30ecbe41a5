"""TIFF layouts of scientific cameras and rasters."""

from io import BytesIO

import numpy as np
import pytest
import tifffile

from fastpyr.storage.io.images import ImageError, read_image, read_image_size

PIXELS = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
WHITE_LEVELS = {"u1": 255, "u2": 65535, "u4": 2**32 - 1, "f2": 1, "f4": 1, "f8": 255}


def encode_tiff(samples, **options):
    tifffile.imwrite(buffer := BytesIO(), samples, **options)
    return buffer.getvalue()


def assert_pixels(content, expected):
    np.testing.assert_allclose(read_image(content), expected, atol=1)
    assert read_image_size(BytesIO(content)) == expected.shape[:2]


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("layout", ["minisblack", "miniswhite", "contig", "separate"])
@pytest.mark.parametrize("dtype", WHITE_LEVELS)
def test_sample_type_and_layout(dtype, layout, byte_order, compression):
    samples = (PIXELS / 255 * WHITE_LEVELS[dtype]).astype(dtype)
    options = {"photometric": "rgb", "planarconfig": layout}
    expected = PIXELS
    if layout == "separate":
        samples = samples.transpose(2, 0, 1)
    elif layout != "contig":
        samples = samples[..., 0]
        options = {"photometric": layout}
        expected = PIXELS[..., [0, 0, 0]]
    if layout == "miniswhite":
        expected = 255 - expected
    content = encode_tiff(samples, byteorder=byte_order, compression=compression, **options)
    assert_pixels(content, expected)


def test_float_color_with_alpha_orientation_and_outlier():
    samples = np.dstack([PIXELS / 255, np.ones(PIXELS.shape[:2])]).astype("f4")
    samples[0, 0] = 0
    samples[1, 1, :3] = 1000
    expected = PIXELS.copy()
    expected[[0, 1], [0, 1]] = 255
    content = encode_tiff(samples, photometric="rgb", extratags=[(274, "H", 1, 6)])
    assert_pixels(content, np.rot90(expected, -1))


def test_max_sample_value_declares_12_bits_in_16():
    samples = np.rint(PIXELS[..., 0] / 255 * 4095).astype("u2")
    assert_pixels(encode_tiff(samples, extratags=[(281, "H", 1, 4095)]), PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_truncated_float_color_is_rejected(compression):
    content = encode_tiff(PIXELS.astype("f4"), photometric="rgb", compression=compression)
    with pytest.raises(ImageError, match="truncated"):
        read_image(content[:-100])
