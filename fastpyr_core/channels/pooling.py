"""Average pooling from rows of per-pixel values to rows of cells."""

from typing import NamedTuple

from fastpyr.core.channels.base import ChannelType, encode_cells
from fastpyr.core.common.arrays import Float32Array, Size, UInt16Array
from fastpyr.core.imaging.filter_plans import Passes, Taps, plan_resampling, plan_resampling_passes
from fastpyr.core.imaging.filters_float import (
    filter_horizontally,
    filter_vertically,
    get_row_buffer,
)
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.kernels.scratch import ScratchKey, memoize_with_scratch

_COLUMN_SUMS_KEY = ScratchKey()
_CELL_MEANS_KEY = ScratchKey()


class Pooling(NamedTuple):
    """The filters and buffers with which a kernel averages each cell's pixels."""

    vertical: Taps
    horizontal: Passes
    encoding: Float32Array
    column_count: int  # of cells
    column_sums: Float32Array  # (channel, pixel column), after the vertical filter
    cell_means: Float32Array  # (channel, cell column), after both filters


@memoize_with_scratch
def plan_pooling(channel_type: ChannelType, size: Size, cell: int) -> Pooling:
    height, width = size
    channel_count = len(channel_type.cell_encoding)
    return Pooling(
        plan_resampling(height, height // cell),
        plan_resampling_passes(width, width // cell),
        channel_type.cell_encoding,
        width // cell,
        get_row_buffer(_COLUMN_SUMS_KEY, channel_count, width),
        get_row_buffer(_CELL_MEANS_KEY, channel_count, width // cell),
    )


@inline_function
def store_channels(pooling: Pooling, start: int, stop: int, row: int, cells: UInt16Array) -> None:
    """Pool `pooling.column_sums[start:stop]` horizontally into those channels of a cell row."""
    means = pooling.cell_means
    filter_horizontally(pooling.column_sums[start:stop], pooling.horizontal, means)
    out = cells[row % len(cells), start:]
    encode_cells(means[: stop - start], pooling.encoding[start:], pooling.column_count, out)


@inline_function
def store_cell_row(pooling: Pooling, row: int, cells: UInt16Array) -> None:
    store_channels(pooling, 0, len(pooling.column_sums), row, cells)


@kernel
def pool_rows(
    ring: Float32Array, pooling: Pooling, start: int, stop: int, cells: UInt16Array
) -> None:
    """Write rows `start` to `stop` of `cells` from a (row, channel, column) ring of pixels."""
    for row in range(start, stop):
        filter_vertically(ring, pooling.vertical, row, pooling.column_sums)
        store_cell_row(pooling, row, cells)
