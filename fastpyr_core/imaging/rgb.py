"""Validation, vector loads and 2x downsampling of uint8 RGB images."""

import numpy as np

from fastpyr.core.common.arrays import UInt8Array
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.kernels.integer_ops import average_rounding_up
from fastpyr.core.kernels.rgb_shuffles import (
    RGB_VECTOR_BYTES,
    deinterleave_rgb,
    take_alternate_pixels,
)
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch
from fastpyr.core.kernels.simd import Vector, convert, fma, load, store
from fastpyr.errors import InputError

type RgbVectors = tuple[Vector, Vector, Vector]

_MIN_WIDTH = 16  # kernels read whole vectors of pixels
_HALVING_INPUT_BYTES = 2 * RGB_VECTOR_BYTES
_HALVED_KEY = ScratchKey()


def validate_rgb(image: object) -> UInt8Array:
    """Return `image` if it is a non-empty uint8 array of shape (height, width, 3)."""
    expected = "an image must be a uint8 NumPy array of shape (height, width, 3), in RGB order"
    if not isinstance(image, np.ndarray):
        raise InputError(f"{expected}; got {type(image).__name__}")
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or image.size == 0:
        raise InputError(f"{expected}; got {image.dtype} of shape {image.shape}")
    return image


def flatten_rgb_rows(rgb: UInt8Array) -> UInt8Array:
    """Return contiguous, read-only rows of bytes: the one layout that kernels are compiled for."""
    rows = np.ascontiguousarray(_pad_width(rgb, _MIN_WIDTH)).reshape(len(rgb), -1)
    rows.flags.writeable = False
    return rows


def _pad_width(rgb: UInt8Array, min_width: int) -> UInt8Array:
    if rgb.shape[1] >= min_width:
        return rgb
    return np.pad(rgb, ((0, 0), (0, min_width - rgb.shape[1]), (0, 0)))


@inline_function
def load_rgb(rgb_rows: UInt8Array, y: int, x: int) -> RgbVectors:
    """Load the red, green and blue values of LANES pixels as float32."""
    pixels = load(rgb_rows, (y, 3 * x), RGB_VECTOR_BYTES)
    return (
        convert(deinterleave_rgb(pixels, 0), np.float32),
        convert(deinterleave_rgb(pixels, 1), np.float32),
        convert(deinterleave_rgb(pixels, 2), np.float32),
    )


@inline_function
def mix_colors(color: RgbVectors, weights: tuple[float, ...]) -> Vector:
    """Return the weighted sum of red, green and blue."""
    red, green, blue = color
    return fma(red, weights[0], fma(green, weights[1], blue * weights[2]))


def halve_rgb(rgb: UInt8Array) -> UInt8Array:
    """Return the rounded mean of each complete 2 x 2 block of pixels, in a scratch buffer."""
    height = rgb.shape[0] // 2
    width = rgb.shape[1] // 2
    padded = _pad_width(rgb, 2 * _MIN_WIDTH)
    out = get_scratch(_HALVED_KEY, (height, padded.shape[1] // 2 * 3), np.uint8)
    _halve_rows(flatten_rgb_rows(padded), out)
    return out.reshape(height, -1, 3)[:, :width]


@kernel
def _halve_rows(rgb_rows: UInt8Array, out: UInt8Array) -> None:
    for y in range(len(out)):
        upper_row, lower_row = rgb_rows[2 * y], rgb_rows[2 * y + 1]
        for column in range(0, out.shape[1], RGB_VECTOR_BYTES):
            x = min(column, out.shape[1] - RGB_VECTOR_BYTES)
            upper = load(upper_row, 2 * x, _HALVING_INPUT_BYTES)
            lower = load(lower_row, 2 * x, _HALVING_INPUT_BYTES)
            vertical_means = average_rounding_up(upper, lower)
            left = take_alternate_pixels(vertical_means, 0)
            right = take_alternate_pixels(vertical_means, 1)
            store(out, (y, x), average_rounding_up(left, right))
