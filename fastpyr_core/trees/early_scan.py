"""The early trees of a scan, on vectors of adjacent windows.

With crosstalk, the scan starts on every third row only. A window of another row is scanned if its
neighbor in such a row passes the first block of trees.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from fastpyr.core.common.arrays import Array, Int32Array
from fastpyr.core.kernels.compilation import inline_function, subroutine
from fastpyr.core.kernels.simd import (
    LANE_INDICES,
    UNPACK_ORDER,
    load,
    splat,
    store,
    where,
)
from fastpyr.core.pyramid.level_buffers import (
    PART_HEIGHT,
    PART_OFFSET,
    PART_TOP,
    PART_WIDTH,
)
from fastpyr.core.trees.ensemble import TREES_PER_BLOCK
from fastpyr.core.trees.evaluation import (
    WINDOWS_PER_VECTOR,
    evaluate_trees,
)
from fastpyr.core.trees.scan_state import (
    LANE_MARGINS,
    LANE_OFFSETS,
    LANE_PARTS,
    ScanGeometry,
    ScanWorkspace,
    activate_lanes,
    append_windows,
)

_CROSSTALK_PERIOD = 3  # in rows


@inline_function
def _fill_feature_offsets(coordinates: Array, plane_size: int, width: int, offsets: Array) -> None:
    for tree in range(len(offsets)):
        channels, rows, columns = coordinates[0, tree], coordinates[1, tree], coordinates[2, tree]
        for node in range(len(rows)):
            offsets[tree, node] = channels[node] * plane_size + rows[node] * width + columns[node]


@subroutine
def scan_early_trees(
    planes: Array,
    parts: Int32Array,
    geometry: ScanGeometry,
    coordinates: Array,
    unrolled_depth: tuple[int, ...],
    workspace: ScanWorkspace,
) -> int:
    """Write the windows that pass the early trees to the workspace, and return their count."""
    cells = planes.reshape(planes.size)
    count = 0
    for part_index, part in enumerate(parts):
        if part[PART_HEIGHT] < geometry.rows or part[PART_WIDTH] < geometry.columns:
            continue
        _fill_feature_offsets(
            coordinates, planes.shape[1], part[PART_WIDTH], workspace.early_offsets
        )
        store(workspace.lanes, (LANE_PARTS, 0), splat(np.int32(part_index), WINDOWS_PER_VECTOR))
        if geometry.crosstalk:
            count = _scan_with_crosstalk(cells, part, geometry, unrolled_depth, workspace, count)
        else:
            count = _scan_all_windows(cells, part, geometry, unrolled_depth, workspace, count)
    return count


@inline_function
def _scan_vector(
    cells: Array,
    offset: int,
    table: Array,
    geometry: ScanGeometry,
    unrolled_depth: tuple[int, ...],
    workspace: ScanWorkspace,
    count: int,
) -> int:
    """Append the active windows from `offset` that pass `table`, and return the new count."""
    lanes = workspace.lanes
    accepted_bits = evaluate_trees(
        cells[offset:], table, geometry.node_count, unrolled_depth,
        workspace.masks, lanes[LANE_MARGINS],
    )  # fmt: skip
    if accepted_bits:
        store(lanes, (LANE_OFFSETS, 0), load(LANE_INDICES, 0, WINDOWS_PER_VECTOR) + offset)
        count = append_windows(accepted_bits, lanes, workspace.windows, count)
    return count


@inline_function
def _clear_margins(workspace: ScanWorkspace) -> None:
    store(workspace.lanes, (LANE_MARGINS, 0), splat(np.int32(0), WINDOWS_PER_VECTOR))


@subroutine
def _scan_all_windows(
    cells: Array,
    part: Int32Array,
    geometry: ScanGeometry,
    unrolled_depth: tuple[int, ...],
    workspace: ScanWorkspace,
    count: int,
) -> int:
    """A vector may span several rows, so that narrow levels also fill their vectors."""
    width = part[PART_WIDTH]
    start = part[PART_OFFSET]
    x_count = width - geometry.columns + 1
    period = geometry.step * width
    valid_mask = workspace.masks[WINDOWS_PER_VECTOR : period + 2 * WINDOWS_PER_VECTOR]
    valid_mask[:] = 0
    for row_start in range(0, len(valid_mask), period):
        valid_mask[row_start : row_start + x_count : geometry.step] = 1
    phase_shift = part[PART_TOP] * width - start
    offset: Any = np.int64(start)
    stop = start + (part[PART_HEIGHT] - geometry.rows) * width + x_count
    table = workspace.early_table
    while offset < stop:
        phase = (offset + phase_shift) % period
        if phase >= x_count:
            offset += period - phase
            continue
        is_inside = load(LANE_INDICES, 0, WINDOWS_PER_VECTOR) < stop - offset
        store(workspace.masks, 0, where(is_inside, load(valid_mask, phase, WINDOWS_PER_VECTOR), 0))
        _clear_margins(workspace)
        count = _scan_vector(cells, offset, table, geometry, unrolled_depth, workspace, count)
        offset += WINDOWS_PER_VECTOR
    return count


@subroutine
def _scan_with_crosstalk(
    cells: Array,
    part: Int32Array,
    geometry: ScanGeometry,
    unrolled_depth: tuple[int, ...],
    workspace: ScanWorkspace,
    count: int,
) -> int:
    width = part[PART_WIDTH]
    y_count = part[PART_HEIGHT] - geometry.rows + 1
    x_count = width - geometry.columns + 1
    table = workspace.early_table
    first_block, other_blocks = table[:TREES_PER_BLOCK], table[TREES_PER_BLOCK:]
    for x in range(0, x_count, WINDOWS_PER_VECTOR):  # by columns, which stay in the L1 cache
        for y in range(-part[PART_TOP] % _CROSSTALK_PERIOD, y_count, _CROSSTALK_PERIOD):
            offset = part[PART_OFFSET] + y * width + x
            activate_lanes(workspace, x_count - x)
            _clear_margins(workspace)
            active_bits = evaluate_trees(
                cells[offset:], first_block, geometry.node_count, unrolled_depth,
                workspace.masks, workspace.lanes[LANE_MARGINS],
            )  # fmt: skip
            if not active_bits:
                continue
            activate_lanes(workspace, 0)
            while active_bits:
                workspace.masks[UNPACK_ORDER[trailing_zeros(active_bits)]] = 1
                active_bits &= active_bits - np.uint64(1)
            count = _scan_vector(
                cells, offset, other_blocks, geometry, unrolled_depth, workspace, count
            )
            for shift in -1, 1:
                if 0 <= y + shift < y_count:
                    _clear_margins(workspace)
                    neighbor = offset + shift * width
                    count = _scan_vector(
                        cells, neighbor, table, geometry, unrolled_depth, workspace, count
                    )
    return count
