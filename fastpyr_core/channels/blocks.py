"""Block normalization, shared by all kinds of HOG: the L2 norms of 2 x 2 cell histograms."""

from typing import Any, NamedTuple

import numpy as np

from fastpyr.core.channels.borders import MARGIN
from fastpyr.core.common.arrays import Float32Array
from fastpyr.core.imaging.filter_plans import SPAN_START, SPAN_STOP, Passes, Taps, vectorize_taps
from fastpyr.core.imaging.filters_float import filter_horizontally, get_row_buffer
from fastpyr.core.kernels.compilation import inline_function, subroutine
from fastpyr.core.kernels.llvm import Call, primitive
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch, memoize_with_scratch
from fastpyr.core.kernels.simd import (
    LANE_INDICES,
    LANES,
    Vector,
    compute_pitch,
    fma,
    load,
    load_rows,
    permute,
    splat,
    sqrt,
    store,
)

UNSIGNED_BIN_COUNT = 9
RING_ROWS = 3  # a row of cells and its two neighbors
_ENERGY_PADDING = 32
_STRIDED_CELL = 4  # the cell size that is pooled by transposing, which beats general permutes
_TRANSPOSED_ORDER = LANE_INDICES[:LANES].reshape(4, -1).T.ravel()  # the output in each lane
_INVERSE_ORDER = np.argsort(_TRANSPOSED_ORDER).astype(np.int32)

_COLUMN_SUMS_KEY = ScratchKey()
_HISTOGRAMS_KEY = ScratchKey()
_ENERGIES_KEY = ScratchKey()
_FEATURES_KEY = ScratchKey()


class ColumnPooling(NamedTuple):
    """A bilinear filter from pixel columns to cell columns."""

    passes: Passes
    strided_weights: Float32Array  # (tap, cell column); no taps unless the cell is _STRIDED_CELL


def plan_column_pooling(taps: Taps) -> ColumnPooling:
    """Arrange bilinear `taps`, whose first input lies half a cell before each cell."""
    column_count, tap_count = taps.weights.shape
    if tap_count != 2 * _STRIDED_CELL:
        return ColumnPooling(vectorize_taps(taps), np.empty((0, 0), np.float32))
    is_used = (
        np.arange(tap_count) < taps.spans[:, SPAN_STOP, None] - taps.spans[:, SPAN_START, None]
    )
    weights = np.zeros((tap_count, compute_pitch(column_count)), np.float32)
    weights[:, :column_count] = (taps.weights * is_used).T
    weights[:, 0] = np.roll(weights[:, 0], _STRIDED_CELL // 2)  # its span starts at the border
    vectors = weights.reshape(-1, LANES)
    vectors[:] = vectors[:, _TRANSPOSED_ORDER]
    return ColumnPooling(vectorize_taps(taps), weights)


class HistogramBuffers(NamedTuple):
    """The buffers between orientation binning and block normalization."""

    column_count: int  # of cells
    column_sums: Float32Array  # (bin, pixel column): the votes of one cell row
    padded_sums: Float32Array  # the same, as (bin, MARGIN + pixel column)
    histograms: Float32Array  # (RING_ROWS, bin, cell column)
    energies: Float32Array  # (RING_ROWS, 1 + cell column): each histogram's squared norm
    features: Float32Array  # (channel, cell column): one normalized row


@memoize_with_scratch
def get_histogram_buffers(
    width: int, column_count: int, bin_count: int, channel_count: int
) -> HistogramBuffers:
    padded_sums = get_row_buffer(_COLUMN_SUMS_KEY, bin_count, MARGIN + width)
    return HistogramBuffers(
        column_count,
        padded_sums[:, MARGIN:],
        padded_sums,
        get_scratch(_HISTOGRAMS_KEY, (RING_ROWS, bin_count, compute_pitch(column_count))),
        get_scratch(_ENERGIES_KEY, (RING_ROWS, compute_pitch(column_count) + _ENERGY_PADDING)),
        get_row_buffer(_FEATURES_KEY, channel_count, column_count),
    )


@primitive(lambda first, _second, _parity: first)
def _unzip_blocks(call: Call) -> Any:
    """`_unzip_blocks(a, b, parity)`: join `a[parity::2]` and `b[parity::2]` in every 4 lanes."""
    starts = range(call.types[2].literal_value, LANES, 4)
    lanes = [start + offset for start in starts for offset in (0, 2, LANES, LANES + 2)]
    return call.emit_shuffle(call.values[0], lanes, call.values[1])


@inline_function
def _accumulate_four_taps(
    total: Vector, row: Float32Array, x: int, weights: tuple[Vector, ...]
) -> Vector:
    """Add `row[x + 4 * j + tap] * weights[tap]` to each output j, in _TRANSPOSED_ORDER."""
    first, second = load(row, x), load(row, x + LANES)
    third, fourth = load(row, x + 2 * LANES), load(row, x + 3 * LANES)
    even = _unzip_blocks(first, second, 0), _unzip_blocks(third, fourth, 0)
    odd = _unzip_blocks(first, second, 1), _unzip_blocks(third, fourth, 1)
    total = fma(_unzip_blocks(even[0], even[1], 0), weights[0], total)
    total = fma(_unzip_blocks(odd[0], odd[1], 0), weights[1], total)
    total = fma(_unzip_blocks(even[0], even[1], 1), weights[2], total)
    return fma(_unzip_blocks(odd[0], odd[1], 1), weights[3], total)


@subroutine
def _pool_strided_columns(
    padded_sums: Float32Array, weights: Float32Array, column_count: int, out: Float32Array
) -> None:
    """Add the taps in the order of `filter_horizontally`, so that the sums are the same."""
    for x in range(0, column_count, LANES):
        tap_weights = load_rows(weights, load(LANE_INDICES, 0, 8), x)
        start = MARGIN + _STRIDED_CELL * x - _STRIDED_CELL // 2
        for index, row in enumerate(padded_sums):
            total = _accumulate_four_taps(splat(np.float32(0)), row, start, tap_weights[:4])
            total = _accumulate_four_taps(total, row, start + 4, tap_weights[4:])
            store(out, (index, x), permute(total, load(_INVERSE_ORDER, 0)))


@inline_function
def push_histogram_row(buffers: HistogramBuffers, horizontal: ColumnPooling, row: int) -> None:
    """Pool `buffers.column_sums` into the histograms and energies of one cell row."""
    histograms = buffers.histograms[row % RING_ROWS]
    energies = buffers.energies[row % RING_ROWS]
    passes, strided_weights = horizontal
    if len(strided_weights):
        _pool_strided_columns(
            buffers.padded_sums, strided_weights, buffers.column_count, histograms
        )
    else:
        filter_horizontally(buffers.column_sums, passes, histograms)
    for x in range(0, buffers.column_count, LANES):
        energy = splat(np.float32(0))
        for bin_index in range(UNSIGNED_BIN_COUNT):
            votes = load(histograms, (bin_index, x))
            if len(histograms) > UNSIGNED_BIN_COUNT:  # signed bins: add the opposite direction
                votes += load(histograms, (bin_index + UNSIGNED_BIN_COUNT, x))
            energy = fma(votes, votes, energy)
        store(energies, x + 1, energy)
    energies[0] = energies[1]  # replicate the border
    energies[buffers.column_count + 1] = energies[buffers.column_count]


@inline_function
def compute_block_gain(first: Float32Array, second: Float32Array, x: int, epsilon: float) -> Vector:
    """Return 1 / norm of the blocks whose right column is cell x, from two rows of energies."""
    energy = load(first, x) + load(first, x + 1) + load(second, x) + load(second, x + 1)
    return 1 / sqrt(energy + epsilon)
