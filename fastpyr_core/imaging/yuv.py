"""Half-size planes from the 8-bit 4:2:0 planes of a video decoder."""

from functools import cache

import numpy as np

from fastpyr.core.common.arrays import Float32Array, Float64Array, UInt8Array
from fastpyr.core.imaging.planes import Planes, allocate_planes
from fastpyr.core.kernels.byte_filters import split_byte_pairs
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.kernels.simd import (
    LANES,
    Vector,
    convert,
    fma,
    load,
    maximum,
    minimum,
    store,
)

MIN_YUV_SIDE = 32  # the kernel reads whole vectors of chroma
_LUMA_BYTES = 2 * LANES
_RED_AND_BLUE_WEIGHTS = {"BT.601": (0.299, 0.114), "BT.709": (0.2126, 0.0722)}  # in luma


def halve_yuv420(
    luma: UInt8Array, blue: UInt8Array, red: UInt8Array, matrix: str, is_full_range: bool
) -> Planes:
    """Return the planes at reduction 2. Each side of `luma` is at least `MIN_YUV_SIDE`."""
    planes = allocate_planes((luma.shape[0] // 2, luma.shape[1] // 2))
    _halve_rows(luma, blue, red, _compute_conversion(matrix, is_full_range), planes.values)
    return planes


def _compute_rgb_weights(matrix: str) -> Float64Array:
    """Return the weights of red, green and blue in luma and in both centered chroma values."""
    red_weight, blue_weight = _RED_AND_BLUE_WEIGHTS[matrix]
    luma = np.array([red_weight, 1 - red_weight - blue_weight, blue_weight])
    blue = ([0, 0, 1] - luma) / (2 - 2 * blue_weight)
    red = ([1, 0, 0] - luma) / (2 - 2 * red_weight)
    return np.stack([luma, blue, red])


@cache
def _compute_conversion(matrix: str, is_full_range: bool) -> Float32Array:
    """Return for each plane the weights of the sum of four luma values, Cb, Cr and 1."""
    gains = np.ones(3) if is_full_range else 255 / np.array([219, 224, 224])
    zero = np.array([0 if is_full_range else 16, 128, 128])
    weights = _compute_rgb_weights("BT.601") @ np.linalg.inv(_compute_rgb_weights(matrix)) * gains
    offsets = np.array([0.5, 128.5, 128.5]) - weights @ zero  # 0.5, so that truncation rounds
    conversion = np.column_stack([weights / [4, 1, 1], offsets])
    # Rounding removes the last bits, in which the linear algebra of two CPUs may differ.
    return conversion.round(5).astype(np.float32)


@kernel
def _halve_rows(
    luma: UInt8Array, blue: UInt8Array, red: UInt8Array, conversion: Float32Array, out: UInt8Array
) -> None:
    width = luma.shape[1] // 2
    # Gray stays gray, so luma contributes to neither chroma plane.
    y_luma, y_blue, y_red, y_offset = conversion[0]
    _, cb_blue, cb_red, cb_offset = conversion[1]
    _, cr_blue, cr_red, cr_offset = conversion[2]
    for y in range(len(out)):
        for column in range(0, width, LANES):
            x = min(column, width - LANES)
            luma_sums = _sum_pairs(luma, 2 * y, 2 * x) + _sum_pairs(luma, 2 * y + 1, 2 * x)
            cb = convert(load(blue, (y, x)), np.float32)
            cr = convert(load(red, (y, x)), np.float32)
            correction = fma(cb, y_blue, fma(cr, y_red, y_offset))
            store(out, (y, 0, x), _clamp(fma(convert(luma_sums, np.float32), y_luma, correction)))
            store(out, (y, 1, x), _clamp(fma(cb, cb_blue, fma(cr, cb_red, cb_offset))))
            store(out, (y, 2, x), _clamp(fma(cb, cr_blue, fma(cr, cr_red, cr_offset))))


@inline_function
def _sum_pairs(luma: UInt8Array, y: int, x: int) -> Vector:
    left, right = split_byte_pairs(load(luma, (y, x), _LUMA_BYTES))
    return left + right


@inline_function
def _clamp(values: Vector) -> Vector:
    return convert(minimum(maximum(values, 0), 255), np.uint8)
