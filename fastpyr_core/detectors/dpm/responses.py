"""A filter's responses, on a list of tiles of positions."""

from typing import NamedTuple

import numpy as np

from fastpyr.core.common.arrays import Float32Array, Int32Array, Size
from fastpyr.core.detectors.dpm.band_sums import TILE_ROWS, BandOperands, add_band_sums
from fastpyr.core.detectors.dpm.filters import (
    BAND_BASELINE,
    BAND_HEIGHT,
    BAND_START,
    BAND_STOP,
    BAND_TOP,
    OUTSIDE_TOTAL,
    PAIR_START,
    SEGMENT_START,
    SEGMENT_STOP,
    STRIP_ROWS,
    WIDTH,
    QuantizedFilters,
)
from fastpyr.core.detectors.dpm.packed_levels import CHANNEL_GROUPS, PackedLevel
from fastpyr.core.kernels.compilation import inline_function, subroutine
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch
from fastpyr.core.kernels.simd import LANE_INDICES, LANES, convert, load, splat, store, where

# The columns of `TileList.bounds`: a tile's corner in the output, and the rows to compute in it.
_TILE_Y, _TILE_X, _ROW_START, _ROW_STOP = range(4)

_BOUNDS = ScratchKey()
_STRIP_OFFSETS = ScratchKey()
_TOTALS = ScratchKey()


class TileList(NamedTuple):
    """The input of `compute_tiles`, and its work space."""

    bounds: Int32Array  # (tile, column)
    strip_offsets: Int32Array  # (segment, strip): in the level's words, from a band's corner
    totals: Int32Array  # (TILE_ROWS, LANES)


def get_tile_list(max_tile_count: int, segment_count: int) -> TileList:
    return TileList(
        get_scratch(_BOUNDS, (max_tile_count, 4), np.int32),
        get_scratch(_STRIP_OFFSETS, (segment_count, 2), np.int32),
        get_scratch(_TOTALS, (TILE_ROWS, LANES), np.int32),
    )


def compute_margin(max_filter_width: int) -> Size:
    """Return the margin that a packed level needs. The last row covers lanes that overrun a row."""
    return STRIP_ROWS, max_filter_width


@inline_function
def append_tile(tiles: TileList, count: int, y: int, x: int, start: int, stop: int) -> int:
    """Add a tile whose rows `start` to `stop` are needed, and return the new count of tiles."""
    tiles.bounds[count, _TILE_Y] = y
    tiles.bounds[count, _TILE_X] = x
    tiles.bounds[count, _ROW_START] = start
    tiles.bounds[count, _ROW_STOP] = stop
    return count + 1


@inline_function
def list_all_tiles(tiles: TileList, rows: int, columns: int) -> int:
    """Cover a rectangle with tiles, and return their count."""
    count = 0
    for y in range(0, rows, TILE_ROWS):
        for x in range(0, columns, LANES):
            count = append_tile(tiles, count, y, x, 0, min(rows - y, TILE_ROWS))
    return count


@inline_function
def _add_band(
    level: PackedLevel,
    filters: QuantizedFilters,
    band: Int32Array,
    corner: tuple[int, int],
    bounds: Int32Array,
    tiles: TileList,
) -> None:
    """Add a band's response on the rows of a tile where it overlaps the image.

    Most roots that pass the cascade lie across the border, so many rows have no overlap.
    """
    y, x = corner[0] + band[BAND_TOP], corner[1]
    start = max(bounds[_ROW_START], 1 - band[BAND_HEIGHT] - y)
    stop = min(bounds[_ROW_STOP], level.rows - y)
    if start < stop:
        stride = CHANNEL_GROUPS * level.pitch
        operands = BandOperands(
            filters.segments[band[SEGMENT_START] : band[SEGMENT_STOP]],
            tiles.strip_offsets[band[SEGMENT_START] :],
            band[PAIR_START],
            band[BAND_BASELINE],
            level.words[(level.margin[0] + y + start) * stride + level.margin[1] + x :],
            stride,
        )
        add_band_sums(operands, band[BAND_HEIGHT], stop - start, tiles.totals[start:])


@subroutine
def compute_tiles(
    level: PackedLevel,
    filters: QuantizedFilters,
    index: int,
    origin: tuple[int, int],
    tiles: TileList,
    tile_count: int,
    out: Float32Array,
) -> None:
    """Write filter `index`'s responses on `tiles` to `out`, which starts at `origin` on `level`.

    The rows of a tile that are not needed get arbitrary finite values.
    """
    layout = filters.layouts[index]
    bands = filters.bands[layout[BAND_START] : layout[BAND_STOP]]
    start, stop = bands[0, SEGMENT_START], bands[-1, SEGMENT_STOP]
    positions, offsets = filters.positions[start:stop], tiles.strip_offsets[start:stop]
    for segment in range(len(positions)):
        for strip in range(2):
            group, column = positions[segment, strip, 0], positions[segment, strip, 1]
            offsets[segment, strip] = group * level.pitch + column
    outside_total = splat(layout[OUTSIDE_TOTAL])
    for bounds in tiles.bounds[:tile_count]:
        y, x = origin[0] + bounds[_TILE_Y], origin[1] + bounds[_TILE_X]
        for row in range(TILE_ROWS):
            store(tiles.totals, (row, 0), outside_total)
        if 1 - LANES - layout[WIDTH] < x < level.columns:
            for band in bands:
                _add_band(level, filters, band, (y, x), bounds, tiles)
        columns = load(LANE_INDICES, 0) + x
        overlaps_image = (columns > -layout[WIDTH]) & (columns < level.columns)
        for row in range(TILE_ROWS):
            total = where(overlaps_image, load(tiles.totals, (row, 0)), outside_total)
            response = convert(total, np.float32) * filters.scales[index]
            store(out, (bounds[_TILE_Y] + row, bounds[_TILE_X]), response)
