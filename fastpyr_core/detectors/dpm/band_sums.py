"""The innermost loop of filter responses: one band of a filter, on one tile of positions.

A vector holds four channels of LANES adjacent cells, and one instruction multiplies them all by
four weights. Sums are integers, so they are equal on every CPU.
"""

from typing import NamedTuple

import numpy as np

from fastpyr.core.common.arrays import Int32Array, Size
from fastpyr.core.detectors.dpm.filters import (
    FIRST_WEIGHTS,
    SECOND_WEIGHTS,
    SEGMENT_BIASES,
    STRIP_ROWS,
)
from fastpyr.core.kernels.compilation import inline_function
from fastpyr.core.kernels.partial_sums import (
    accumulate_partial_sum,
    finish_partial_sum,
    start_partial_sum,
)
from fastpyr.core.kernels.simd import Vector, load, splat, store

TILE_ROWS = 4  # a tile is TILE_ROWS x LANES positions

type _Rows = tuple[Vector, ...]  # a tuple stays in registers


class BandOperands(NamedTuple):
    """One band of a filter, and the cells under it."""

    segments: Int32Array
    strip_offsets: Int32Array  # (segment, strip): in `words`
    pair_start: int
    baseline: int
    words: Int32Array  # of the level, from the band's corner at the first position
    stride: int  # between two rows of cells in `words`


@inline_function
def add_band_sums(band: BandOperands, height: int, row_count: int, totals: Int32Array) -> None:
    """Add the response of a band of `height` rows, less its baseline, to `row_count` rows.

    Each branch passes a constant, so that LLVM specializes the loop for it.
    """
    if height == STRIP_ROWS:
        _dispatch_row_count(band, STRIP_ROWS, row_count, totals)
    else:
        _dispatch_row_count(band, STRIP_ROWS - 1, row_count, totals)


@inline_function
def _dispatch_row_count(
    band: BandOperands, height: int, row_count: int, totals: Int32Array
) -> None:
    if row_count == 4:
        _add_segments(band, (4, height), totals)
    elif row_count == 3:
        _add_segments(band, (3, height), totals)
    elif row_count == 2:
        _add_segments(band, (2, height), totals)
    else:
        _add_segments(band, (1, height), totals)


@inline_function
def _add_segments(band: BandOperands, shape: Size, totals: Int32Array) -> None:
    """`shape` is the number of rows of positions, and of rows of weights."""
    total = splat(np.int32(-band.baseline))
    band_totals: _Rows = (total, total, total, total)
    for index in range(band.pair_start):
        band_totals = _add_segment(band_totals, band, shape, index, False)
    for index in range(band.pair_start, len(band.segments)):
        band_totals = _add_segment(band_totals, band, shape, index, True)
    for row in range(shape[0]):
        store(totals, (row, 0), load(totals, (row, 0)) + band_totals[row])


@inline_function
def _add_segment(
    totals: _Rows, band: BandOperands, shape: Size, index: int, is_pair: bool
) -> _Rows:
    segment, offsets = band.segments[np.uint64(index)], band.strip_offsets[np.uint64(index)]
    biases = start_partial_sum(segment[SEGMENT_BIASES])
    sums: _Rows = (biases, biases, biases, biases)
    sums = _accumulate_strip(sums, band, shape, offsets[0], segment[FIRST_WEIGHTS:])
    if is_pair:
        sums = _accumulate_strip(sums, band, shape, offsets[1], segment[SECOND_WEIGHTS:])
    return (
        finish_partial_sum(totals[0], sums[0]),
        finish_partial_sum(totals[1], sums[1]),
        finish_partial_sum(totals[2], sums[2]),
        finish_partial_sum(totals[3], sums[3]),
    )


@inline_function
def _accumulate_strip(
    sums: _Rows, band: BandOperands, shape: Size, offset: int, strip: Int32Array
) -> _Rows:
    """Load each row of cells just before its first use, so that no register spills."""
    words, stride = band.words, band.stride
    row_count, height = shape
    weights = (strip[0], strip[1], strip[2])
    sum0, sum1, sum2, sum3 = sums
    cells = (load(words, offset), load(words, offset + stride), load(words, offset + 2 * stride))
    sum0 = _accumulate_products(sum0, cells, weights, height)
    if row_count > 1:
        cells = (cells[1], cells[2], load(words, offset + 3 * stride))
        sum1 = _accumulate_products(sum1, cells, weights, height)
    if row_count > 2:
        cells = (cells[1], cells[2], load(words, offset + 4 * stride))
        sum2 = _accumulate_products(sum2, cells, weights, height)
    if row_count > 3:
        cells = (cells[1], cells[2], load(words, offset + 5 * stride))
        sum3 = _accumulate_products(sum3, cells, weights, height)
    return sum0, sum1, sum2, sum3


@inline_function
def _accumulate_products(
    partial_sum: Vector, cells: _Rows, weights: tuple[int, ...], height: int
) -> Vector:
    for row in range(height):
        partial_sum = accumulate_partial_sum(partial_sum, cells[row], weights[row])
    return partial_sum
