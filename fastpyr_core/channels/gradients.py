"""Row-by-row stages of a gradient histogram: smoothing, gradients, normalization and binning."""

from typing import NamedTuple

import numpy as np

from fastpyr.core.channels.borders import (
    MARGIN,
    extrapolate_borders,
    reflect_borders,
    reflect_index,
)
from fastpyr.core.common.arrays import Float32Array, Int32Array, Size
from fastpyr.core.imaging.filter_plans import SPAN_START, SPAN_STOP, Taps
from fastpyr.core.kernels.compilation import inline_function, subroutine
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch, memoize_with_scratch
from fastpyr.core.kernels.simd import (
    LANE_INDICES,
    LANES,
    PITCH_STEP,
    Vector,
    compute_pitch,
    fma,
    gather_neighbors,
    load,
    load_rows,
    maximum,
    splat,
    sqrt,
    store,
    where,
)

BIN_COUNT = 6
DIFFERENCE_ROWS = 3  # the pixel rows that one row of gradients reads
NORMALIZATION_RADIUS = 5
NORMALIZATION_BATCH_ROWS = 4  # adjacent output rows share most of their input rows
_NORMALIZATION_INPUT_ROWS = NORMALIZATION_BATCH_ROWS + 2 * NORMALIZATION_RADIUS
_NORMALIZATION_EPSILON = 0.005
_TRIANGLE_SUM = (NORMALIZATION_RADIUS + 1) ** 4  # of the 2-D filter's weights
# atan(r) / r as a polynomial in r * r, in bins. It is exact at r = 1, and within 2e-4 below.
_ATAN = tuple(np.array([0.9992150, -0.3211819, 0.1462766, -0.0389116]) * BIN_COUNT / np.pi)

_PIXELS_KEY = ScratchKey()
_MAGNITUDES_KEY = ScratchKey()
_ORIENTATIONS_KEY = ScratchKey()
_NORMALIZED_KEY = ScratchKey()
_SLOTS_KEY = ScratchKey()


class GradientRings(NamedTuple):
    """The ring buffers between the stages. The row count of each is a power of two."""

    pixels: Float32Array  # (row, plane, MARGIN + column)
    magnitudes: Float32Array  # (row, MARGIN + column) if they are normalized, else (row, column)
    orientations: Float32Array  # (row, column); with no columns, they are not computed
    normalized: Float32Array  # (row, column)
    slots: Int32Array  # the rows of `magnitudes` that one normalization batch reads


@memoize_with_scratch
def get_gradient_rings(
    width: int, plane_count: int, pixel_rows: int, pooled_rows: int
) -> GradientRings:
    """Return rings that retain `pixel_rows` of pixels, for cells that pool `pooled_rows`."""
    row_length = compute_pitch(width) + 2 * MARGIN

    def get_ring(key: ScratchKey, min_rows: int, *plane_axis: int) -> Float32Array:
        return get_scratch(key, (1 << (min_rows - 1).bit_length(), *plane_axis, row_length))

    pending_rows = pooled_rows + NORMALIZATION_BATCH_ROWS - 1
    return GradientRings(
        get_ring(_PIXELS_KEY, max(pixel_rows, DIFFERENCE_ROWS), plane_count),
        get_ring(_MAGNITUDES_KEY, max(pending_rows, _NORMALIZATION_INPUT_ROWS)),
        get_ring(_ORIENTATIONS_KEY, pending_rows + NORMALIZATION_RADIUS),
        get_ring(_NORMALIZED_KEY, pending_rows),
        get_scratch(_SLOTS_KEY, (_NORMALIZATION_INPUT_ROWS,), np.int32),
    )


@inline_function
def get_slot(ring: Float32Array, y: int) -> int:
    """Return `y % len(ring)`, for a ring whose row count is a power of two."""
    return y & (len(ring) - 1)


@subroutine
def _smooth_row(
    above: Float32Array,
    row: Float32Array,
    below: Float32Array,
    width: int,
    side_weight: float,
    out: Float32Array,
) -> None:
    """Filter one row in both directions by [side_weight, 1 - 2 side_weight, side_weight]."""
    center_weight = 1 - 2 * side_weight
    ratio = side_weight / center_weight
    last_x = (width - 1) // LANES * LANES
    left = center = fma(load(above, 0) + load(below, 0), ratio, load(row, 0))
    for x in range(0, width, LANES):
        next_x = min(x + LANES, last_x)
        right = fma(load(above, next_x) + load(below, next_x), ratio, load(row, next_x))
        before, _, after = gather_neighbors(left, center, right, 1)
        if x == 0:  # replicate the border
            before = where(load(LANE_INDICES, 0) == 0, center, before)
        if x == last_x:
            after = where(load(LANE_INDICES, 0) == width - 1 - last_x, center, after)
        weighted_center = center * (center_weight * center_weight)
        store(out, MARGIN + x, fma(before + after, side_weight * center_weight, weighted_center))
        left, center = center, right


@inline_function
def push_pixel_row(
    planes: Float32Array, y: int, size: Size, side_weight: float, pixels: Float32Array
) -> None:
    """Copy row y of `planes` to the ring `pixels`, smoothing it unless `side_weight` is 0."""
    height, width = size
    above = planes[max(y - 1, 0) % len(planes)]
    row = planes[y % len(planes)]
    below = planes[min(y + 1, height - 1) % len(planes)]
    out = pixels[get_slot(pixels, y)]
    for plane in range(len(row)):
        if side_weight:
            _smooth_row(above[plane], row[plane], below[plane], width, side_weight, out[plane])
        else:
            for x in range(0, width, LANES):
                store(out, (plane, MARGIN + x), load(row, (plane, x)))
        extrapolate_borders(out[plane], width)


@inline_function
def compute_orientation(dx: Vector, dy: Vector) -> Vector:
    """Return the gradient's direction modulo 180 degrees, in [0, BIN_COUNT]."""
    tangent = (abs(dy) - abs(dx)) / (abs(dy) + abs(dx) + 1e-30)  # of the angle from the diagonal
    square = tangent * tangent
    polynomial = fma(fma(fma(square, _ATAN[3], _ATAN[2]), square, _ATAN[1]), square, _ATAN[0])
    angle = fma(polynomial, tangent, BIN_COUNT / 4)
    return where(dx * dy < 0, BIN_COUNT - angle, angle)


@inline_function
def push_gradient_row(rings: GradientRings, y: int, size: Size, radius: int) -> None:
    """Compute row y of the gradients. A `radius` above 0 pads the magnitudes for normalization."""
    magnitudes = rings.magnitudes[get_slot(rings.magnitudes, y)]
    orientations = rings.orientations[get_slot(rings.orientations, y)]
    margin = MARGIN if radius else 0
    _compute_gradient_row(rings.pixels, y, size, magnitudes[margin:], orientations)
    reflect_borders(magnitudes, size[1], radius)


@subroutine
def _compute_gradient_row(
    pixels: Float32Array, y: int, size: Size, magnitudes: Float32Array, orientations: Float32Array
) -> None:
    height, width = size
    y_above, y_below = max(y - 1, 0), min(y + 1, height - 1)
    above = pixels[get_slot(pixels, y_above)]
    row = pixels[get_slot(pixels, y)]
    below = pixels[get_slot(pixels, y_below)]
    dy_gain = 1 if y_below - y_above == 2 else 2  # a one-sided difference spans half the distance
    if len(row) == 3 and dy_gain == 1:  # the common case, specialized for its constants
        _compute_gradients(above, row, below, 3, 1, width, magnitudes, orientations)
    elif len(row) == 1 and not len(orientations):
        _compute_gradients(above, row, below, 1, dy_gain, width, magnitudes, orientations)
    else:
        _compute_gradients(above, row, below, len(row), dy_gain, width, magnitudes, orientations)


@inline_function
def _compute_gradients(
    above: Float32Array,
    row: Float32Array,
    below: Float32Array,
    plane_count: int,
    dy_gain: int,
    width: int,
    magnitudes: Float32Array,
    orientations: Float32Array,
) -> None:
    """Compute each pixel's gradient in the plane where its magnitude is largest."""
    # Where PITCH_STEP spans two registers, their long dependency chains overlap.
    for x in range(MARGIN, MARGIN + width, PITCH_STEP):
        max_square = best_dx = best_dy = splat(np.float32(0), PITCH_STEP)
        for plane in range(plane_count):
            dx = load(row, (plane, x + 1), PITCH_STEP) - load(row, (plane, x - 1), PITCH_STEP)
            dy = load(below, (plane, x), PITCH_STEP) - load(above, (plane, x), PITCH_STEP)
            dy *= dy_gain
            square = fma(dx, dx, dy * dy)
            if plane == 0:
                max_square, best_dx, best_dy = square, dx, dy
            else:
                is_larger = square > max_square
                max_square = maximum(square, max_square)
                best_dx = where(is_larger, dx, best_dx)
                best_dy = where(is_larger, dy, best_dy)
        store(magnitudes, x - MARGIN, sqrt(max_square) * 0.5)
        if len(orientations):
            store(orientations, x - MARGIN, compute_orientation(best_dx, best_dy))


@inline_function
def _sum_triangle(values: tuple[Vector, ...]) -> Vector:
    """Return the sum of 11 values with weights 1 2 3 4 5 6 5 4 3 2 1."""
    total = values[0] + values[10]
    for index in range(1, 5):
        total = fma(values[index] + values[10 - index], index + 1, total)
    return fma(values[5], 6, total)


@inline_function
def _sum_triangles_vertically(ring: Float32Array, slots: Vector, x: int) -> tuple[Vector, ...]:
    rows = load_rows(ring, slots, x)
    return (
        _sum_triangle(rows[0:11]),
        _sum_triangle(rows[1:12]),
        _sum_triangle(rows[2:13]),
        _sum_triangle(rows[3:14]),
    )


@subroutine
def normalize_magnitudes(rings: GradientRings, top: int, size: Size) -> None:
    """Divide one batch of magnitude rows, from row `top`, by their 11 x 11 triangle mean."""
    height, width = size
    magnitudes, out = rings.magnitudes, rings.normalized
    for index in range(_NORMALIZATION_INPUT_ROWS):
        y = reflect_index(top - NORMALIZATION_RADIUS + index, height)
        rings.slots[index] = get_slot(magnitudes, y)
    slots = load(rings.slots, 0, _NORMALIZATION_INPUT_ROWS)
    left = _sum_triangles_vertically(magnitudes, slots, MARGIN - LANES)
    center = _sum_triangles_vertically(magnitudes, slots, MARGIN)
    for x in range(MARGIN, MARGIN + width, LANES):
        right = _sum_triangles_vertically(magnitudes, slots, x + LANES)
        inputs = load_rows(magnitudes, slots, x)
        for row in range(NORMALIZATION_BATCH_ROWS):
            total = _sum_triangle(
                gather_neighbors(left[row], center[row], right[row], NORMALIZATION_RADIUS)
            )
            mean = fma(total, 1 / _TRIANGLE_SUM, _NORMALIZATION_EPSILON)
            normalized = inputs[NORMALIZATION_RADIUS + row] / mean
            store(out, (get_slot(out, top + row), x - MARGIN), normalized)
        left, center = center, right


@subroutine
def accumulate_orientation_bins(
    magnitudes: Float32Array,
    orientations: Float32Array,
    taps: Taps,
    cell_row: int,
    width: int,
    out: Float32Array,
) -> None:
    """Sum the votes for each bin over the pixel rows of `cell_row`, into (bin, pixel column).

    A pixel's weight for bin b is max(0, 1 - |angle - b|). That equals the second difference in b
    of max(angle, b), which is cheaper to sum.
    """
    start, stop = taps.spans[cell_row, SPAN_START], taps.spans[cell_row, SPAN_STOP]
    for x in range(0, width, LANES):
        total = sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = splat(np.float32(0))
        for tap in range(stop - start):
            y = start + tap
            vote = load(magnitudes, (get_slot(magnitudes, y), x)) * taps.weights[cell_row, tap]
            angle = load(orientations, (get_slot(orientations, y), x))
            total += vote
            sum0 = fma(vote, angle, sum0)
            sum1 = fma(vote, maximum(angle, 1), sum1)
            sum2 = fma(vote, maximum(angle, 2), sum2)
            sum3 = fma(vote, maximum(angle, 3), sum3)
            sum4 = fma(vote, maximum(angle, 4), sum4)
            sum5 = fma(vote, maximum(angle, 5), sum5)
        sum6 = total * BIN_COUNT
        slopes = (sum1 - sum0, sum2 - sum1, sum3 - sum2, sum4 - sum3, sum5 - sum4, sum6 - sum5)
        store(out, (0, x), slopes[0] + total - slopes[5])  # 180 degrees wraps to bin 0
        for bin_index in range(1, BIN_COUNT):
            store(out, (bin_index, x), slopes[bin_index] - slopes[bin_index - 1])
