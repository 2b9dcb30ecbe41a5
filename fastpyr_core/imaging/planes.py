"""Luma and chroma planes: the form in which decoders deliver pixels most cheaply."""

from typing import NamedTuple

import numpy as np

from fastpyr.core.common.arrays import Size, UInt8Array
from fastpyr.core.imaging.rgb import flatten_rgb_rows
from fastpyr.core.kernels.byte_filters import (
    SHUFFLE_BYTES,
    gather_dot_pairs,
    load_blocks,
    multiply_high,
    prefetch,
    split_byte_pairs,
)
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.kernels.integer_ops import average_rounding_up
from fastpyr.core.kernels.scratch import allocate_aligned
from fastpyr.core.kernels.simd import (
    PITCH_STEP,
    Vector,
    compute_pitch,
    convert,
    load,
    minimum,
    splat,
    store,
    take_strided,
    where,
)

# Full-range BT.601, as in JPEG: the weights of red, green and blue, and the chroma scales, in Q16.
_RED_WEIGHT, _GREEN_WEIGHT, _BLUE_WEIGHT = (round(2**16 * x) for x in (0.299, 0.587, 0.114))
_BLUE_CHROMA_SCALE, _RED_CHROMA_SCALE = (round(2**16 / x) for x in (1.772, 1.402))
_FRACTION_BITS = 7  # of colors during the conversion
_ROUNDING = (1 << _FRACTION_BITS - 1) + 1  # the 1 offsets the truncation in `multiply_high`
_RGB_BYTES = 3 * PITCH_STEP
_LANES = np.tile(np.arange(SHUFFLE_BYTES, dtype=np.uint8), 2)
_LANE_COLORS = _LANES % 3  # in a block that starts at a pixel
_PIXEL_LANES = np.stack([(3 * _LANES + color) % SHUFFLE_BYTES for color in range(3)])
_HALVING_INPUT_BYTES = 2 * PITCH_STEP


class Planes(NamedTuple):
    """Y, Cb and Cr planes of one size, in full-range BT.601."""

    values: UInt8Array  # (row, plane, column); rows are padded to the pitch with arbitrary bytes
    size: Size


def get_reduced_size(size: Size, reduction: int) -> Size:
    """Return the size of an image's complete blocks of `reduction` x `reduction` pixels."""
    return max(size[0] // reduction, 1), max(size[1] // reduction, 1)


def allocate_planes(size: Size) -> Planes:
    shape = (size[0], 3, compute_pitch(size[1]))
    return Planes(allocate_aligned(shape, np.uint8, zeroed=False), size)


def convert_rgb_to_planes(rgb: UInt8Array, reduction: int = 1) -> Planes:
    """Return the planes of `rgb` at a `reduction` of 1 or 2."""
    planes = allocate_planes(get_reduced_size(rgb.shape[:2], reduction))
    if reduction == 1:
        _convert_rgb_rows(flatten_rgb_rows(rgb), planes.values)
        return planes
    if rgb.shape[1] < _HALVING_INPUT_BYTES:
        rgb = np.pad(rgb, ((0, 0), (0, _HALVING_INPUT_BYTES - rgb.shape[1]), (0, 0)), "edge")
    _halve_and_convert_rgb_rows(flatten_rgb_rows(rgb), planes.values)
    return planes


def halve_planes(planes: Planes) -> Planes:
    """Return the mean of each complete 2 x 2 block. A side of 1 pixel stays 1."""
    values = planes.values
    if planes.size[1] == 1:
        values = np.repeat(values[:, :, :1], values.shape[2], axis=2)
    halved = allocate_planes(get_reduced_size(planes.size, 2))
    _halve_planes(values, halved.size[1], halved.values)
    return halved


@kernel
def _convert_rgb_rows(rgb_rows: UInt8Array, out: UInt8Array) -> None:
    width = rgb_rows.shape[1] // 3
    for y in range(len(rgb_rows)):
        for column in range(0, width, PITCH_STEP):
            x = min(column, width - PITCH_STEP)
            pixels = load(rgb_rows, (y, 3 * x), _RGB_BYTES)
            red = convert(take_strided(pixels, 0, 3), np.uint16) << _FRACTION_BITS
            green = convert(take_strided(pixels, 1, 3), np.uint16) << _FRACTION_BITS
            blue = convert(take_strided(pixels, 2, 3), np.uint16) << _FRACTION_BITS
            _store_ycbcr(red, green, blue, out[y], x)


@kernel
def _halve_and_convert_rgb_rows(rgb_rows: UInt8Array, out: UInt8Array) -> None:
    width = rgb_rows.shape[1] // 6
    for y in range(len(out)):
        upper_row, lower_row = rgb_rows[2 * y], rgb_rows[min(2 * y + 1, len(rgb_rows) - 1)]
        out_row = out[y]
        for column in range(0, width, PITCH_STEP):
            x = min(column, width - PITCH_STEP)
            for offset in 0, _RGB_BYTES:  # the next two rows: without this, loads wait for memory
                prefetch(upper_row, 6 * x + offset + 2 * len(upper_row))
                prefetch(lower_row, 6 * x + offset + 2 * len(upper_row))
            first = _average_blocks(upper_row, lower_row, 6 * x)
            second = _average_blocks(upper_row, lower_row, 6 * x + SHUFFLE_BYTES)
            third = _average_blocks(upper_row, lower_row, 6 * x + 2 * SHUFFLE_BYTES)
            red = _average_pixel_pairs(first, second, third, 0)
            green = _average_pixel_pairs(first, second, third, 1)
            blue = _average_pixel_pairs(first, second, third, 2)
            _store_ycbcr(red, green, blue, out_row, x)


@inline_function
def _average_blocks(upper_row: UInt8Array, lower_row: UInt8Array, offset: int) -> Vector:
    """Return the mean of two rows, for a block of bytes and the block 16 pixels to its right."""
    upper = load_blocks(upper_row, offset, offset + _RGB_BYTES)
    return average_rounding_up(upper, load_blocks(lower_row, offset, offset + _RGB_BYTES))


@inline_function
def _average_pixel_pairs(first: Vector, second: Vector, third: Vector, color: int) -> Vector:
    """Return one color with _FRACTION_BITS. It has other lanes in each of the three vectors."""
    colors = load(_LANE_COLORS, 0, _HALVING_INPUT_BYTES)
    merged = where(colors == color, first, where(colors == (color + 2) % 3, second, third))
    weights = splat(np.uint8(1 << _FRACTION_BITS - 1), _HALVING_INPUT_BYTES)
    return gather_dot_pairs(merged, load(_PIXEL_LANES, (color, 0), _HALVING_INPUT_BYTES), weights)


@inline_function
def _sum_byte_pairs(values: Vector) -> Vector:
    even, odd = split_byte_pairs(values)
    return even + odd


@inline_function
def _store_ycbcr(red: Vector, green: Vector, blue: Vector, out: UInt8Array, x: int) -> None:
    """Convert uint16 colors that have _FRACTION_BITS."""
    luma = multiply_high(red, _RED_WEIGHT) + multiply_high(green, _GREEN_WEIGHT)
    luma += multiply_high(blue, _BLUE_WEIGHT)
    store(out, (0, x), _round_to_uint8(luma))
    store(out, (1, x), _compute_chroma(blue, luma, _BLUE_CHROMA_SCALE))
    store(out, (2, x), _compute_chroma(red, luma, _RED_CHROMA_SCALE))


@inline_function
def _compute_chroma(color: Vector, luma: Vector, scale: int) -> Vector:
    """Return `128 + scale * (color - luma)`. The difference is biased by 2**15 to be unsigned."""
    offset = (128 << _FRACTION_BITS) - scale // 2
    return _round_to_uint8(multiply_high(color - luma + 2**15, scale) + offset)


@inline_function
def _round_to_uint8(values: Vector) -> Vector:
    return convert(minimum((values + _ROUNDING) >> _FRACTION_BITS, 255), np.uint8)


@kernel
def _halve_planes(values: UInt8Array, width: int, out: UInt8Array) -> None:
    last_x = values.shape[2] // 2 - PITCH_STEP
    for y in range(len(out)):
        lower_y = min(2 * y + 1, len(values) - 1)
        for plane in range(3):
            for column in range(0, width, PITCH_STEP):
                x = min(column, last_x)
                upper = load(values, (2 * y, plane, 2 * x), _HALVING_INPUT_BYTES)
                lower = load(values, (lower_y, plane, 2 * x), _HALVING_INPUT_BYTES)
                total = _sum_byte_pairs(upper) + _sum_byte_pairs(lower)
                store(out, (y, plane, x), convert((total + 2) >> 2, np.uint8))
