"""Anti-aliased grayscale square crops, at a cost that is independent of the field of view.

Outside the image, a crop repeats the nearest border pixel.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastpyr.core.common.arrays import (
    Array,
    Float32Array,
    Float64Array,
    Int32Array,
    UInt8Array,
)
from fastpyr.core.imaging.rgb import flatten_rgb_rows, load_rgb, mix_colors, validate_rgb
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch
from fastpyr.core.kernels.simd import (
    LANES,
    Vector,
    compute_pitch,
    convert,
    floor,
    fma,
    load,
    maximum,
    minimum,
    permute,
    splat,
    store,
    take_strided,
)
from fastpyr.errors import InputError

FOVEA_SCALES = tuple(np.geomspace(0.5, 8, 8).tolist())
FOVEA_SIZE = 32
FOVEA_SHAPE = (len(FOVEA_SCALES), FOVEA_SIZE, FOVEA_SIZE)
MAX_CROP_SIZE = 4096  # pixels a side
_MAX_COORDINATE = 1e9
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
# Its second moment is zero, so octaves add no blur of their own to a crop.
_HALVING_FILTER = tuple(np.array([-5, -7, 35, 105, 105, 35, -7, -5]) / 256)
_BORDER = 2  # pixels of padding, so that a halved image ends in the border's value
_FILTER_OFFSET = 2 * _BORDER + 3  # pixels from the first filter tap to the image
_TAP_COUNT = 4  # of a triangle filter with a radius under two pixels
_DOUBLE_LANES = 2 * LANES
_LANE_INDICES = np.arange(LANES, dtype=np.float32)

_TAPS_KEY = ScratchKey()
_WEIGHTS_KEY = ScratchKey()
_ROWS_KEY = ScratchKey()
_HALVING_LINE_KEY = ScratchKey()


def validate_boxes(boxes: ArrayLike) -> Float64Array:
    """Return `boxes` as rows of x, y, width and height. Reject empty boxes."""
    requirement = "boxes must be rows of x, y, width, height"
    try:
        rows = np.asarray(boxes, np.float64)
    except TypeError, ValueError:
        raise InputError(f"{requirement}, as numbers") from None
    if rows.shape == (0,):
        return rows.reshape(0, 4)
    if rows.ndim != 2 or rows.shape[1] != 4:
        raise InputError(f"{requirement}; got shape {rows.shape}")
    is_valid = (abs(rows) < _MAX_COORDINATE).all(axis=1) & (rows[:, 2:] > 0).all(axis=1)
    if not is_valid.all():
        row = is_valid.argmin()
        raise InputError(f"box {row}, {rows[row].tolist()}, is empty or out of range")
    return rows


def make_squares(boxes: Float64Array, scale: float = 1.0) -> Float64Array:
    """Return the smallest square around each box, enlarged about its center by `scale`."""
    sides = boxes[:, 2:].max(axis=1, keepdims=True) * scale
    return np.hstack([boxes[:, :2] + (boxes[:, 2:] - sides) / 2, sides, sides])


def crops(
    image: UInt8Array, boxes: ArrayLike, scales: float | Sequence[float] = 1.0, size: int = 128
) -> UInt8Array:
    """Crop the square around each box in grayscale, enlarged by each scale factor.

    The image is RGB or grayscale. The result has shape (box, scale, size, size), or
    (box, size, size) for a single factor. Each call builds the image's octaves, so pass all of
    its boxes in one call.
    """
    rows = validate_boxes(boxes)
    factors = np.asarray(scales, np.float64)
    if factors.ndim > 1 or not ((factors > 0) & (factors < _MAX_COORDINATE)).all():
        raise InputError(f"scales must be positive numbers; got {scales}")
    if not (isinstance(size, int | np.integer) and 1 <= size <= MAX_CROP_SIZE):
        raise InputError(f"size must be from 1 to {MAX_CROP_SIZE}; got {size}")
    level, width = _convert_to_gray(image)
    centers = (rows[:, :2] + rows[:, 2:] / 2).repeat(factors.size, axis=0)
    steps = np.outer(rows[:, 2:].max(axis=1), factors).ravel() / size
    octaves = np.maximum(np.frexp(steps)[1] - 1, 0)  # where a step is from one to two pixels
    row_capacity = -(-size // 16) * 16
    out = np.empty((len(steps), size, row_capacity), np.uint8)
    workspace = (
        get_scratch(_TAPS_KEY, (2, _TAP_COUNT, row_capacity), np.int32),
        get_scratch(_WEIGHTS_KEY, (2, _TAP_COUNT, row_capacity)),
        get_scratch(_ROWS_KEY, (size, 2 * row_capacity + 48)),
    )
    for octave in range(octaves.max(initial=-1) + 1):
        if octave:
            level, width = _halve_level(level, width)
            centers = centers / 2 + _BORDER
            steps = steps / 2
        crop_indices = np.flatnonzero(octaves == octave)
        _resample_crops(level, width, crop_indices, centers, steps, workspace, out)
    return np.ascontiguousarray(out[..., :size]).reshape(len(rows), *factors.shape, size, size)


def foveate(image: UInt8Array, boxes: ArrayLike) -> UInt8Array:
    """Return (box, 8, 32, 32) crops, at scale factors from 0.5 to 8."""
    return crops(image, boxes, FOVEA_SCALES, FOVEA_SIZE)


def _allocate_level(height: int, width: int) -> UInt8Array:
    """Allocate a grayscale image whose rows can be read one vector past their ends."""
    return np.empty((height, compute_pitch(width) + 16), np.uint8)


def _convert_to_gray(image: UInt8Array) -> tuple[UInt8Array, int]:
    if isinstance(image, np.ndarray) and image.ndim == 2:
        image = np.broadcast_to(image[..., None], (*image.shape, 3))
    height, width, _ = validate_rgb(image).shape
    level = _allocate_level(height, width)
    _convert_rows_to_gray(flatten_rgb_rows(image), level)
    return level, width


def _halve_level(level: UInt8Array, width: int) -> tuple[UInt8Array, int]:
    half_width = (width + 1) // 2 + 2 * _BORDER
    half = _allocate_level((len(level) + 1) // 2 + 2 * _BORDER, half_width)
    _halve_rows(level, width, get_scratch(_HALVING_LINE_KEY, (compute_pitch(width) + 64,)), half)
    return half, half_width


@inline_function
def _round_to_uint8(values: Vector) -> Vector:
    return convert(values + 0.5, np.uint8)


@kernel
def _convert_rows_to_gray(rgb: UInt8Array, out: UInt8Array) -> None:
    width = rgb.shape[1] // 3
    for y in range(len(rgb)):
        for column in range(0, width, LANES):
            x = min(column, width - LANES)
            store(out, (y, x), _round_to_uint8(mix_colors(load_rgb(rgb, y, x), _LUMA_WEIGHTS)))


@kernel
def _halve_rows(level: UInt8Array, width: int, line: Float32Array, out: UInt8Array) -> None:
    for y in range(len(out)):
        for x in range(0, width, LANES):
            total = splat(np.float32(0))
            for tap in range(len(_HALVING_FILTER)):
                row = min(max(2 * y - _FILTER_OFFSET + tap, 0), len(level) - 1)
                total = fma(convert(load(level, (row, x)), np.float32), _HALVING_FILTER[tap], total)
            store(line, _FILTER_OFFSET + x, total)
        line[:_FILTER_OFFSET] = line[_FILTER_OFFSET]
        store(line, _FILTER_OFFSET + width, splat(line[_FILTER_OFFSET + width - 1]))
        for x in range(0, (width + 1) // 2 + 2 * _BORDER, LANES):
            total = splat(np.float32(0))
            for tap in range(0, len(_HALVING_FILTER), 2):
                pairs = load(line, 2 * x + tap, _DOUBLE_LANES)
                total = fma(take_strided(pairs, 0, 2), _HALVING_FILTER[tap], total)
                total = fma(take_strided(pairs, 1, 2), _HALVING_FILTER[tap + 1], total)
            store(out, (y, x), _round_to_uint8(minimum(maximum(total, 0), 255)))


@inline_function
def _plan_axis(
    center: float, step: float, size: int, length: int, taps: Int32Array, weights: Float32Array
) -> None:
    """Compute each sample's pixel indices, clamped to the image, and triangle filter weights."""
    first = center - 0.5 - (size - 1) / 2 * step
    slope = -1 / max(step, 1.0)
    for offset in range(0, size, LANES):
        position = fma(load(_LANE_INDICES, 0) + offset, step, first)
        position = minimum(maximum(position, -_TAP_COUNT), length + _TAP_COUNT)
        total = splat(np.float32(0))
        for tap in range(_TAP_COUNT):
            pixel = floor(position) + (tap - 1)
            weight = maximum(fma(abs(pixel - position), slope, 1), 0)
            total += weight
            store(weights, (tap, offset), weight)
            store(taps, (tap, offset), minimum(maximum(convert(pixel, np.int32), 0), length - 1))
        for tap in range(_TAP_COUNT):
            store(weights, (tap, offset), load(weights, (tap, offset)) / total)


@inline_function
def _filter_vertically(
    level: UInt8Array,
    left: int,
    right: int,
    taps: Int32Array,
    weights: Float32Array,
    rows: Float32Array,
) -> None:
    for y in range(len(rows)):
        source_rows = (taps[0, y], taps[1, y], taps[2, y], taps[3, y])
        row_weights = (weights[0, y], weights[1, y], weights[2, y], weights[3, y])
        for x in range(left, right + 1, LANES):
            total = splat(np.float32(0))
            for tap in range(_TAP_COUNT):
                total = fma(
                    convert(load(level, (source_rows[tap], x)), np.float32), row_weights[tap], total
                )
            store(rows, (y, x - left), total)


@inline_function
def _filter_horizontally(
    rows: Float32Array, left: int, taps: Int32Array, weights: Float32Array, out: UInt8Array
) -> None:
    for x in range(0, len(rows), LANES):
        starts = (taps[0, x], taps[1, x], taps[2, x], taps[3, x])
        tap_indices = (
            load(taps, (0, x)),
            load(taps, (1, x)),
            load(taps, (2, x)),
            load(taps, (3, x)),
        )
        for y in range(len(rows)):
            total = splat(np.float32(0))
            for tap in range(_TAP_COUNT):
                window = load(rows, (y, starts[tap] - left), _DOUBLE_LANES)
                total = fma(
                    permute(window, tap_indices[tap] - starts[tap]), load(weights, (tap, x)), total
                )
            store(out, (y, x), _round_to_uint8(total))


@kernel
def _resample_crops(
    level: UInt8Array,
    width: int,
    crop_indices: Array,
    centers: Float64Array,
    steps: Float64Array,
    workspace: tuple[Int32Array, Float32Array, Float32Array],
    out: UInt8Array,
) -> None:
    """Resample the crops at `crop_indices` from one octave. Coordinates are in its pixels."""
    taps, weights, rows = workspace
    size = len(rows)
    for crop in crop_indices:
        step = steps[crop]
        _plan_axis(centers[crop, 0], step, size, width, taps[0], weights[0])
        _plan_axis(centers[crop, 1], step, size, len(level), taps[1], weights[1])
        left, right = taps[0, 0, 0], taps[0, _TAP_COUNT - 1, size - 1]
        _filter_vertically(level, left, right, taps[1], weights[1], rows)
        _filter_horizontally(rows, left, taps[0], weights[0], out[crop])
