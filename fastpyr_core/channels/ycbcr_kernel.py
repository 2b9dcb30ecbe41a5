"""One pass from Y, Cb and Cr bytes to the ten aggregated channels, with cells of 2 x 2 samples.

Each vector lane is a cell. Work per sample is in 16-bit integers, and only work per cell is in
floats. There is no arctangent and no square root: with p[k] the absolute projection of a gradient
onto the normal of orientation k, `p[k - 1] + p[k + 1] - 2 cos(30°) p[k]` is the gradient's share of
bin k, and is 0 unless the gradient is within 30° of it. That is linear, so it follows pooling.
"""

from math import sqrt
from typing import NamedTuple

import numpy as np

from fastpyr.core.channels.base import CELL_STEPS, CELL_ZERO
from fastpyr.core.channels.borders import MARGIN
from fastpyr.core.common.arrays import Array, Float32Array, Size, UInt8Array, UInt16Array
from fastpyr.core.kernels.byte_filters import split_byte_pairs
from fastpyr.core.kernels.compilation import inline_function, kernel, subroutine
from fastpyr.core.kernels.integer_ops import multiply_q15
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch, memoize_with_scratch
from fastpyr.core.kernels.simd import (
    INT16_LANES,
    PITCH_STEP,
    WIDE_LANES,
    Vector,
    compute_pitch,
    convert,
    load,
    maximum,
    minimum,
    reinterpret,
    splat,
    store,
    where,
)

SAMPLES_PER_CELL = 2  # along each axis
BIN_COUNT = 6
NORMALIZATION_RADIUS = 2  # in cells, of the triangle filter [1 2 3 2 1] / 9
MAX_MAGNITUDE = 2.2  # the values of byte 255
MAX_VOTE = 1.2
CHROMA_BYTE_STEPS = 1.5  # per chroma level, from byte 128 at gray

_LUMA_GAIN = 8  # of a sample, per level of its plane
_CHROMA_GAIN = 3 * _LUMA_GAIN  # chroma edges weigh about as much as they do in LUV
_NORMALIZATION_CONSTANT = 8 * 4 * _LUMA_GAIN  # a difference of 8 luma levels, at 4 samples
_COS_30_Q15 = round(sqrt(0.75) * 2**15)
_MAGNITUDE_CHANNEL = 3
_SAMPLE_ROWS = 4  # those of a cell, and one above and below
_CELL_ROWS = 2 * NORMALIZATION_RADIUS + 1
_EVEN, _ODD = range(2)

_SAMPLES_KEY = ScratchKey()
_PROJECTIONS_KEY = ScratchKey()
_MAGNITUDES_KEY = ScratchKey()
_ZOOMED_ROW_KEY = ScratchKey()


class _Rings(NamedTuple):
    samples: Array  # int16 (row, plane, column parity, MARGIN + cell column)
    projections: UInt16Array  # (cell row, bin, cell column): the sums of each cell's samples
    magnitudes: Float32Array  # (cell row, MARGIN + cell column); the last row is their blur
    zoomed_row: UInt8Array  # (plane, column)


def compute_ycbcr_cells(
    planes: UInt8Array, size: Size, zoom: int, shape: Size, rows: range, cells: UInt16Array
) -> None:
    """Write `rows` of `cells`, a ring for a level of `shape`.

    `planes` is a (row, plane, column) ring of `size` pixels, which are upsampled `zoom` times to
    give the samples. The border is replicated.
    """
    rings: tuple[Array, Array, Array, Array] = _get_rings(compute_pitch(shape[1]))
    _compute_cells(planes, *size, zoom, *shape, rows.start, rows.stop, *rings, cells)


@memoize_with_scratch
def _get_rings(pitch: int) -> _Rings:
    row_length = pitch + 2 * MARGIN + INT16_LANES
    return _Rings(
        get_scratch(_SAMPLES_KEY, (_SAMPLE_ROWS, 3, 2, row_length), np.int16),
        get_scratch(_PROJECTIONS_KEY, (_CELL_ROWS, BIN_COUNT, row_length), np.uint16),
        get_scratch(_MAGNITUDES_KEY, (_CELL_ROWS + 1, row_length)),
        get_scratch(_ZOOMED_ROW_KEY, (3, 2 * row_length), np.uint8),
    )


@kernel
def _compute_cells(
    planes: UInt8Array,
    height: int,
    width: int,
    zoom: int,
    row_count: int,
    column_count: int,
    start: int,
    stop: int,
    samples: Array,
    projections: UInt16Array,
    magnitudes: Float32Array,
    zoomed_row: UInt8Array,
    cells: UInt16Array,
) -> None:
    """Normalization lags NORMALIZATION_RADIUS cell rows behind the gradients."""
    first_row = max(start - NORMALIZATION_RADIUS, 0)
    next_y = 2 * first_row - 1
    for row in range(first_row, stop + NORMALIZATION_RADIUS):
        if row < row_count:
            for y in range(next_y, 2 * row + 3):
                if zoom == 1:
                    pixels = planes[min(max(y, 0), height - 1) % len(planes)]
                else:
                    _zoom_row(planes, height, width, zoom, y, zoomed_row)
                    pixels = zoomed_row
                _split_row(pixels, width * zoom, column_count, samples[y % _SAMPLE_ROWS])
            next_y = 2 * row + 3
            _pool_projections(samples, row, column_count, projections[row % _CELL_ROWS])
            _sum_votes(projections[row % _CELL_ROWS], column_count, magnitudes[row % _CELL_ROWS])
            if start <= row < stop:
                _store_colors(samples, row, cells[row % len(cells)])
        output = row - NORMALIZATION_RADIUS
        if output >= start:
            _blur_vertically(magnitudes, output, row_count, column_count)
            slot = output % _CELL_ROWS
            _store_gradients(
                projections[slot], magnitudes[slot], magnitudes[_CELL_ROWS], column_count,
                cells[output % len(cells)],
            )  # fmt: skip


@inline_function
def _find_neighbors(index: int, length: int, zoom: int) -> tuple[int, int, int]:
    """Return the two pixels around a zoomed sample, and the second's weight out of `2 * zoom`."""
    position = min(max(2 * index + 1 - zoom, 0), 2 * zoom * (length - 1))
    first, weight = divmod(position, 2 * zoom)
    return first, min(first + 1, length - 1), weight


@subroutine
def _zoom_row(
    planes: UInt8Array, height: int, width: int, zoom: int, y: int, out: UInt8Array
) -> None:
    """Write row `y` of the planes, upsampled by bilinear interpolation."""
    top, bottom, bottom_weight = _find_neighbors(y, height, zoom)
    scale = 1 / (2 * zoom) ** 2
    for plane in range(3):
        upper, lower = planes[top, plane], planes[bottom, plane]
        right = upper[0] * (2 * zoom - bottom_weight) + lower[0] * bottom_weight
        for x in range(width + 1):
            left = right
            source = np.uint64(min(x, width - 1))
            right = upper[source] * (2 * zoom - bottom_weight) + lower[source] * bottom_weight
            origin = x * zoom - zoom // 2
            for step in range(max(-origin, 0), min(zoom, width * zoom - origin)):
                total = 2 * zoom * left + (2 * step + 1) * (right - left)
                out[plane, np.uint64(origin + step)] = np.uint8(total * scale + 0.5)


@inline_function
def _get_sample_encoding(plane: int) -> tuple[int, int]:
    """Return the gain of a plane's samples, and the level that becomes 0."""
    return (_CHROMA_GAIN, 128) if plane else (_LUMA_GAIN, 0)


@subroutine
def _split_row(pixels: UInt8Array, width: int, column_count: int, out: Array) -> None:
    """Write a row's even and odd samples, and replicate its ends as far as gradients read."""
    for plane in range(3):
        gain, zero = _get_sample_encoding(plane)
        for column in range(0, width, WIDE_LANES):
            x = min(column, pixels.shape[1] - WIDE_LANES)
            even, odd = split_byte_pairs(load(pixels, (plane, x), WIDE_LANES))
            store(out, (plane, _EVEN, MARGIN + x // 2), (reinterpret(even, np.int16) - zero) * gain)
            store(out, (plane, _ODD, MARGIN + x // 2), (reinterpret(odd, np.int16) - zero) * gain)
        out[plane, _ODD, MARGIN - 1] = (np.int64(pixels[plane, 0]) - zero) * gain
        for x in range(width, 2 * column_count + 1):
            out[plane, x & 1, MARGIN + x // 2] = (np.int64(pixels[plane, width - 1]) - zero) * gain


@inline_function
def _abs(values: Vector) -> Vector:
    return maximum(values, 0 - values)


@inline_function
def _compute_gradient(
    samples: Array, y: int, plane: int, parity: int, x: int
) -> tuple[Vector, Vector, Vector]:
    """Return the central differences of one plane's samples, and their L1 norm."""
    row = y % _SAMPLE_ROWS
    right = load(samples, (row, plane, 1 - parity, x + parity), INT16_LANES)
    dx = right - load(samples, (row, plane, 1 - parity, x + parity - 1), INT16_LANES)
    below = load(samples, ((y + 1) % _SAMPLE_ROWS, plane, parity, x), INT16_LANES)
    dy = below - load(samples, ((y - 1) % _SAMPLE_ROWS, plane, parity, x), INT16_LANES)
    return dx, dy, _abs(dx) + _abs(dy)


@inline_function
def _compute_steepest_gradient(
    samples: Array, y: int, parity: int, x: int
) -> tuple[Vector, Vector]:
    dx, dy, norm = _compute_gradient(samples, y, 0, parity, x)
    for plane in range(1, 3):
        chroma_dx, chroma_dy, chroma_norm = _compute_gradient(samples, y, plane, parity, x)
        dx = where(chroma_norm > norm, chroma_dx, dx)
        dy = where(chroma_norm > norm, chroma_dy, dy)
        norm = maximum(norm, chroma_norm)
    return dx, dy


@subroutine
def _pool_projections(samples: Array, row: int, column_count: int, out: UInt16Array) -> None:
    """Sum the six absolute projections of each cell's gradients. The sums fit in uint16."""
    for x in range(0, column_count, INT16_LANES):
        sum_0 = sum_30 = sum_60 = sum_90 = sum_120 = sum_150 = splat(np.int16(0), INT16_LANES)
        for y in range(2 * row, 2 * row + 2):
            for parity in range(2):
                dx, dy = _compute_steepest_gradient(samples, y, parity, MARGIN + x)
                cos_dx, cos_dy = multiply_q15(dx, _COS_30_Q15), multiply_q15(dy, _COS_30_Q15)
                sum_0 += _abs(dy)
                sum_30 += _abs(cos_dy - (dx >> 1))
                sum_60 += _abs((dy >> 1) - cos_dx)
                sum_90 += _abs(dx)
                sum_120 += _abs((dy >> 1) + cos_dx)
                sum_150 += _abs(cos_dy + (dx >> 1))
        for index, total in enumerate((sum_0, sum_30, sum_60, sum_90, sum_120, sum_150)):
            store(out, (index, x), reinterpret(total, np.uint16))


@inline_function
def _load_projection(projections: UInt16Array, index: int, x: int) -> Vector:
    return convert(load(projections, (index % BIN_COUNT, x), PITCH_STEP), np.float32)


@subroutine
def _sum_votes(projections: UInt16Array, column_count: int, out: Float32Array) -> None:
    """Write the gradient magnitudes, as the sum of each cell's votes."""
    for x in range(0, column_count, PITCH_STEP):
        total = _load_projection(projections, 0, x)
        for index in range(1, BIN_COUNT):
            total += _load_projection(projections, index, x)
        store(out, MARGIN + x, total * (2 - sqrt(3)))


@subroutine
def _store_colors(samples: Array, row: int, out: UInt16Array) -> None:
    upper, lower = samples[2 * row % _SAMPLE_ROWS], samples[(2 * row + 1) % _SAMPLE_ROWS]
    for plane in range(3):
        sample_gain, zero = _get_sample_encoding(plane)
        gain = round(CELL_STEPS * (CHROMA_BYTE_STEPS if plane else 1)) // (4 * sample_gain)
        for x in range(0, out.shape[1], PITCH_STEP):
            total = load(upper, (plane, _EVEN, MARGIN + x), PITCH_STEP)
            total += load(upper, (plane, _ODD, MARGIN + x), PITCH_STEP)
            total += load(lower, (plane, _EVEN, MARGIN + x), PITCH_STEP)
            total += load(lower, (plane, _ODD, MARGIN + x), PITCH_STEP)
            encoded = reinterpret(total * gain, np.uint16) + (CELL_ZERO + CELL_STEPS * zero)
            store(out, (plane, x), encoded)


@inline_function
def _apply_triangle_filter(values: tuple[Vector, ...]) -> Vector:
    return (values[0] + values[4] + (values[1] + values[3]) * 2 + values[2] * 3) * (1 / 9)


@inline_function
def _load_magnitudes(magnitudes: Float32Array, row: int, row_count: int, x: int) -> Vector:
    return load(magnitudes, (min(max(row, 0), row_count - 1) % _CELL_ROWS, x), PITCH_STEP)


@subroutine
def _blur_vertically(magnitudes: Float32Array, row: int, row_count: int, column_count: int) -> None:
    out = magnitudes[_CELL_ROWS]
    for x in range(MARGIN, MARGIN + column_count, PITCH_STEP):
        values = (
            _load_magnitudes(magnitudes, row - 2, row_count, x),
            _load_magnitudes(magnitudes, row - 1, row_count, x),
            _load_magnitudes(magnitudes, row, row_count, x),
            _load_magnitudes(magnitudes, row + 1, row_count, x),
            _load_magnitudes(magnitudes, row + 2, row_count, x),
        )
        store(out, x, _apply_triangle_filter(values))
    last = MARGIN + column_count - 1
    for offset in range(1, NORMALIZATION_RADIUS + 1):
        out[MARGIN - offset] = out[MARGIN]
        out[last + offset] = out[last]


@inline_function
def _encode(steps: Vector) -> Vector:
    """Round a multiple of the cells' quantization step to a cell."""
    encoded = convert(steps + (CELL_ZERO + 0.5), np.int32)
    return convert(minimum(maximum(encoded, 0), 65535), np.uint16)


@subroutine
def _store_gradients(
    projections: UInt16Array,
    magnitudes: Float32Array,
    blurred: Float32Array,
    column_count: int,
    out: UInt16Array,
) -> None:
    """Write the magnitude and the orientations, divided by the local mean magnitude."""
    for x in range(0, column_count, PITCH_STEP):
        values = (
            load(blurred, MARGIN + x - 2, PITCH_STEP),
            load(blurred, MARGIN + x - 1, PITCH_STEP),
            load(blurred, MARGIN + x, PITCH_STEP),
            load(blurred, MARGIN + x + 1, PITCH_STEP),
            load(blurred, MARGIN + x + 2, PITCH_STEP),
        )
        gain = (255 * CELL_STEPS / MAX_VOTE) / (
            _apply_triangle_filter(values) + _NORMALIZATION_CONSTANT
        )
        magnitude = load(magnitudes, MARGIN + x, PITCH_STEP) * (MAX_VOTE / MAX_MAGNITUDE)
        store(out, (_MAGNITUDE_CHANNEL, x), _encode(magnitude * gain))
        previous = _load_projection(projections, -1, x)
        current = _load_projection(projections, 0, x)
        for index in range(BIN_COUNT):
            following = _load_projection(projections, index + 1, x)
            vote = previous + following - current * sqrt(3)
            store(out, (_MAGNITUDE_CHANNEL + 1 + index, x), _encode(vote * gain))
            previous, current = current, following
