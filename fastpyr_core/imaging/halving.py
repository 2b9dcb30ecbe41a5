"""Halving an RGB image by common interpolation methods: Pillow's bytes, in a third of its time."""

from functools import lru_cache

import numpy as np

from fastpyr.core.common.arrays import Float64Array, UInt8Array
from fastpyr.core.imaging.filter_plans import SPAN_START, SPAN_STOP, Taps
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.kernels.simd import (
    WIDE_LANES,
    Vector,
    convert,
    load,
    maximum,
    minimum,
    splat,
    store,
)

INTERPOLATIONS = ("nearest", "bilinear", "bicubic")

_WEIGHT_BITS = 22
_ROUNDING = np.int32(1 << _WEIGHT_BITS - 1)
_PIXEL_LANES = 4  # the last lane overruns into the next pixel


def halve_with_each_interpolation(rgb: UInt8Array) -> list[UInt8Array]:
    """Return `rgb` at half its size, rounded down, for each of INTERPOLATIONS."""
    height, width, _ = rgb.shape
    rows = np.empty((height, 3 * width + 1), np.uint8)
    rows[:, :-1] = rgb.reshape(height, -1)
    row_bytes = 3 * (width // 2)
    narrow_rows = np.empty((height, row_bytes + WIDE_LANES), np.uint8)
    images = []
    for method in INTERPOLATIONS:
        out = np.empty((height // 2, row_bytes + WIDE_LANES), np.uint8)
        _filter_columns(rows, _plan_halving(width, method), narrow_rows)
        _filter_rows(narrow_rows, _plan_halving(height, method), row_bytes, out)
        images.append(out[:, :row_bytes].reshape(len(out), -1, 3))
    return images


@lru_cache(maxsize=256)
def _plan_halving(input_count: int, method: str) -> Taps:
    """Return fixed-point taps. At the border, the weights inside the image sum to 1."""
    stride = input_count / (input_count // 2)
    centers = (np.arange(input_count // 2)[:, None] + 0.5) * stride
    radius = {"nearest": 0.5, "bilinear": stride, "bicubic": 2 * stride}[method]
    spans = np.clip(centers + 0.5 + radius * np.array([-1, 1]), 0, input_count).astype(np.int32)
    inputs = spans[:, [SPAN_START]] + np.arange(np.ptp(spans, axis=1).max())
    distances = abs(inputs - centers + 0.5) / stride
    weights = _evaluate_cubic(distances) if method == "bicubic" else 1 - distances
    weights *= inputs < spans[:, [SPAN_STOP]]
    weights /= weights.sum(axis=1, keepdims=True)
    return Taps(spans, np.rint(weights * (1 << _WEIGHT_BITS)).astype(np.int32))


def _evaluate_cubic(distances: Float64Array) -> Float64Array:
    """Evaluate the Catmull-Rom kernel at `distances` in [0, 2]."""
    near = (1.5 * distances - 2.5) * distances**2 + 1
    return np.where(distances < 1, near, -0.5 * (distances - 1) * (distances - 2) ** 2)


@inline_function
def _round_to_bytes(totals: Vector) -> Vector:
    return convert(minimum(maximum(totals >> _WEIGHT_BITS, 0), 255), np.uint8)


@kernel
def _filter_columns(rows: UInt8Array, taps: Taps, out: UInt8Array) -> None:
    """Filter two rows at a time, because they share the weights."""
    for y in range(0, len(rows), 2):
        next_y = min(y + 1, len(rows) - 1)
        for x in range(len(taps.spans)):
            start, stop = taps.spans[x, SPAN_START], taps.spans[x, SPAN_STOP]
            upper = lower = splat(_ROUNDING, _PIXEL_LANES)
            for tap in range(stop - start):
                offset, weight = 3 * (start + tap), taps.weights[x, tap]
                upper += convert(load(rows, (y, offset), _PIXEL_LANES), np.int32) * weight
                lower += convert(load(rows, (next_y, offset), _PIXEL_LANES), np.int32) * weight
            store(out, (y, 3 * x), _round_to_bytes(upper))
            store(out, (next_y, 3 * x), _round_to_bytes(lower))


@kernel
def _filter_rows(rows: UInt8Array, taps: Taps, row_bytes: int, out: UInt8Array) -> None:
    for y in range(len(out)):
        start, stop = taps.spans[y, SPAN_START], taps.spans[y, SPAN_STOP]
        for x in range(0, row_bytes, WIDE_LANES):
            totals = splat(_ROUNDING, WIDE_LANES)
            for tap in range(stop - start):
                values = convert(load(rows, (start + tap, x), WIDE_LANES), np.int32)
                totals += values * taps.weights[y, tap]
            store(out, (y, x), _round_to_bytes(totals))
