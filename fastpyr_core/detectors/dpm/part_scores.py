"""One stage of the cascade: add a part's best score to the roots that are still active."""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from fastpyr.core.common.arrays import Float32Array, Int32Array
from fastpyr.core.detectors.dpm.band_sums import TILE_ROWS
from fastpyr.core.detectors.dpm.components import HORIZONTAL, MAX_DISPLACEMENT, PART_SIZE, VERTICAL
from fastpyr.core.detectors.dpm.filters import STRIP_ROWS
from fastpyr.core.detectors.dpm.mixture import (
    DISPLACEMENT_COUNT,
    Mixture,
    get_filter_index,
    get_first_part_position,
)
from fastpyr.core.detectors.dpm.packed_levels import PackedLevel
from fastpyr.core.detectors.dpm.responses import (
    TileList,
    append_tile,
    compute_tiles,
    get_tile_list,
)
from fastpyr.core.kernels.compilation import inline_function, subroutine
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch
from fastpyr.core.kernels.simd import (
    INT16_LANES,
    LANE_INDICES,
    LANES,
    Vector,
    fma,
    load,
    mask_to_bits,
    maximum,
    shift_lanes,
    splat,
    store,
    take_strided,
    where,
)

PRUNED = np.float32(-np.inf)
_LEFT_MARGIN = LANES  # of the responses and requests, for a tile that is moved to the left

_POSITIONS = ScratchKey()
_SCORES = ScratchKey()
_ESTIMATES = ScratchKey()
_RESPONSES = ScratchKey()
_REQUESTS = ScratchKey()


class Region(NamedTuple):
    """A rectangle of root positions."""

    top: int
    left: int
    rows: int
    columns: int


class CascadeState(NamedTuple):
    """A list of the vectors of LANES adjacent roots that have an active root, and work space."""

    positions: Int32Array  # (vector, axis): of its first root, relative to the region
    scores: Float32Array  # (vector, lane): the score so far, or PRUNED
    estimates: Float32Array  # (vector, lane): the proxy filter's estimate of the parts' total
    responses: Float32Array  # the current part's, where an active root can reach them
    requests: Int32Array  # (tile row, root column): a bit for each row that an active root reaches
    tiles: TileList


def get_cascade_state(rows: int, columns: int, segment_count: int) -> CascadeState:
    """Return scratch for a region up to this size. `columns` must be a multiple of LANES."""
    vector_count = rows * columns // LANES
    tile_rows = (2 * rows + DISPLACEMENT_COUNT) // TILE_ROWS + 2
    tile_columns = 2 * columns // LANES + 3
    return CascadeState(
        get_scratch(_POSITIONS, (vector_count, 2), np.int32),
        get_scratch(_SCORES, (vector_count, LANES)),
        get_scratch(_ESTIMATES, (vector_count, LANES)),
        get_scratch(_RESPONSES, (tile_rows * TILE_ROWS, tile_columns * LANES)),
        get_scratch(_REQUESTS, (tile_rows, columns + 2 * _LEFT_MARGIN), np.int32),
        get_tile_list(tile_rows * tile_columns, segment_count),
    )


@inline_function
def store_vector(
    state: CascadeState, index: int, y: int, x: int, scores: Vector, estimates: Vector
) -> None:
    state.positions[index, VERTICAL] = y
    state.positions[index, HORIZONTAL] = x
    store(state.scores, (index, 0), scores)
    store(state.estimates, (index, 0), estimates)


@subroutine
def add_part_scores(
    level: PackedLevel,
    mixture: Mixture,
    component: int,
    part: int,
    region: Region,
    state: CascadeState,
    vector_count: int,
) -> int:
    """Prune the roots that fail a part's stage, score the others, and return their vector count."""
    top = get_first_part_position(mixture, component, part, VERTICAL, region.top)
    left = get_first_part_position(mixture, component, part, HORIZONTAL, region.left)
    # Align the tiles to where a part's first band overlaps the image, so that it fills them.
    y_shift = (top + STRIP_ROWS - 1) % TILE_ROWS
    requests = state.requests[: (y_shift + 2 * (region.rows + MAX_DISPLACEMENT)) // TILE_ROWS + 1]
    for tile_row in range(len(requests)):
        for x in range(0, region.columns + 2 * _LEFT_MARGIN, LANES):
            store(requests, (tile_row, x), splat(np.int32(0)))

    remaining_fraction = mixture.remaining_fractions[component, part + 1]
    threshold = mixture.stage_thresholds[component, part + 1]
    active_count = 0
    for index in range(vector_count):
        y, x = state.positions[index, VERTICAL], state.positions[index, HORIZONTAL]
        scores, estimates = load(state.scores, (index, 0)), load(state.estimates, (index, 0))
        is_active = fma(estimates, remaining_fraction, scores) > threshold
        store_vector(state, active_count, y, x, where(is_active, scores, PRUNED), estimates)
        active_count += mask_to_bits(is_active) != 0
        _request_rows(requests, y_shift + 2 * y, x, is_active)

    filter_index = get_filter_index(mixture, component, part)
    tile_count = _list_requested_tiles(requests, region.columns, 1 - PART_SIZE - left, state.tiles)
    origin = (top - y_shift, left - _LEFT_MARGIN)
    compute_tiles(
        level, mixture.filters, filter_index, origin, state.tiles, tile_count, state.responses
    )
    costs = mixture.costs[component, part]
    for index in range(active_count):
        part_y = y_shift + 2 * state.positions[index, VERTICAL]
        part_x = _LEFT_MARGIN + 2 * state.positions[index, HORIZONTAL]
        part_scores = _maximize_part_score(state.responses, part_y, part_x, costs)
        store(state.scores, (index, 0), load(state.scores, (index, 0)) + part_scores)
    return active_count


@inline_function
def _request_rows(requests: Int32Array, top: int, x: int, is_active: Vector) -> None:
    """Request the DISPLACEMENT_COUNT rows from `top`, for the active roots of a vector."""
    row_bits = ((1 << DISPLACEMENT_COUNT) - 1) << (top % TILE_ROWS)
    for step in range(0, DISPLACEMENT_COUNT, TILE_ROWS):
        index = ((top + step) // TILE_ROWS, _LEFT_MARGIN + x)
        previous = load(requests, index)
        tile_bits = (row_bits >> step) & ((1 << TILE_ROWS) - 1)
        store(requests, index, where(is_active, previous | tile_bits, previous))


@inline_function
def _list_requested_tiles(
    requests: Int32Array, column_count: int, first_overlap: int, tiles: TileList
) -> int:
    """Cover the columns that the requesting roots reach with the fewest tiles, row by row.

    `first_overlap` is the first column in which the part overlaps the image.
    """
    count = 0
    for tile_row in range(len(requests)):
        y = tile_row * TILE_ROWS
        x = 0  # the end of the last tile
        for first_root in range(0, column_count, LANES):
            last_columns = 2 * (load(LANE_INDICES, 0) + first_root + MAX_DISPLACEMENT)
            is_requesting = load(requests, (tile_row, _LEFT_MARGIN + first_root)) > 0
            while mask_to_bits(is_requesting & (last_columns >= x)):
                lane = trailing_zeros(mask_to_bits(is_requesting & (last_columns >= x)))
                x = max(x, 2 * (first_root + int(np.intp(lane))))
                if x < first_overlap:  # a tile that is all outside costs nothing
                    x = min(x, first_overlap - LANES)
                start, stop = _find_requested_rows(requests[tile_row], x)
                count = append_tile(tiles, count, y, _LEFT_MARGIN + x, start, stop)
                x += LANES
    return count


@inline_function
def _find_requested_rows(row_requests: Int32Array, x: int) -> tuple[int, int]:
    """Return the start and stop of the rows that roots request from the tile at column x."""
    first_root = (x + 1) // 2 - MAX_DISPLACEMENT
    requests = load(row_requests, _LEFT_MARGIN + first_root)
    reaches_tile = load(LANE_INDICES, 0) < MAX_DISPLACEMENT + LANES // 2
    start, stop = TILE_ROWS, 0
    for row in range(TILE_ROWS):
        if mask_to_bits(reaches_tile & ((requests & (1 << row)) > 0)):
            start, stop = min(start, row), row + 1
    return start, stop


@inline_function
def _maximize_columns(responses: Float32Array, y: int, x: int, costs: Float32Array) -> Vector:
    """Return the best vertical displacement's score in each of 2 * LANES columns."""
    maxima = load(responses, (y, x), INT16_LANES) - costs[VERTICAL, 0]
    for step in range(1, DISPLACEMENT_COUNT):
        scores = load(responses, (y + step, x), INT16_LANES) - costs[VERTICAL, step]
        maxima = maximum(maxima, scores)
    return maxima


@inline_function
def _maximize_part_score(responses: Float32Array, y: int, x: int, costs: Float32Array) -> Vector:
    """Return the distance transform at LANES anchors, which are two columns apart."""
    first = _maximize_columns(responses, y, x, costs)
    second = _maximize_columns(responses, y, x + 2 * LANES, costs)
    even = _get_shifts(take_strided(first, 0, 2), take_strided(second, 0, 2))
    odd = _get_shifts(take_strided(first, 1, 2), take_strided(second, 1, 2))
    maxima = even[0] - costs[HORIZONTAL, 0]
    for shift in range(MAX_DISPLACEMENT):
        maxima = maximum(maxima, odd[shift] - costs[HORIZONTAL, 2 * shift + 1])
        maxima = maximum(maxima, even[shift + 1] - costs[HORIZONTAL, 2 * shift + 2])
    return maxima


@inline_function
def _get_shifts(first: Vector, second: Vector) -> tuple[Vector, ...]:
    return (
        first,
        shift_lanes(first, second, 1),
        shift_lanes(first, second, 2),
        shift_lanes(first, second, 3),
        shift_lanes(first, second, 4),
    )
