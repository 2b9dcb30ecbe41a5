"""The soft cascade: boosted trees slid over pyramid levels, a vector of windows at a time.

The early trees run on adjacent windows, in the level's own memory layout. The few windows that
pass them would leave most lanes idle, so they are packed side by side for the late trees.
"""

from math import ceil, prod

import numpy as np

from fastpyr.core.boxes.detections import WINDOW_LEVEL, WINDOW_X, WINDOW_Y
from fastpyr.core.common.arrays import Array, Int32Array, UInt8Array
from fastpyr.core.kernels.compilation import inline_function, kernel, subroutine
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch, memoize_with_scratch
from fastpyr.core.kernels.simd import (
    UNPACK_ORDER,
    load,
    store,
    transpose_bytes,
)
from fastpyr.core.pyramid.level_buffers import (
    PART_LEVEL,
    PART_OFFSET,
    PART_TOP,
    PART_WIDTH,
    LevelBuffer,
)
from fastpyr.core.trees.early_scan import scan_early_trees
from fastpyr.core.trees.ensemble import EARLY_TREE_COUNT, TreeEnsemble
from fastpyr.core.trees.evaluation import (
    MAX_UNROLLED_DEPTH,
    WINDOWS_PER_VECTOR,
    build_node_table,
    evaluate_trees,
    get_feature_offsets,
)
from fastpyr.core.trees.scan_state import (
    LANE_MARGINS,
    LANE_OFFSETS,
    LANE_PARTS,
    LANE_ROW_OFFSETS,
    WINDOW_MARGIN,
    WINDOW_OFFSET,
    WINDOW_PART,
    ScanGeometry,
    ScanWorkspace,
    activate_lanes,
    append_windows,
)

NO_WINDOWS = np.empty((0, WINDOW_MARGIN + 1), np.int32)

_TILE_WIDTH = 16  # the number of columns that `transpose_bytes` reads
_WINDOWS = ScratchKey()
_LANES = ScratchKey()
_MASKS = ScratchKey()
_EARLY_TABLE = ScratchKey()
_PACKED_CELLS = ScratchKey()


class Cascade:
    """Trees arranged for scanning windows of one (channels, rows, columns) shape.

    `coordinates` is (3, tree, node): the channel, row and column that each node reads in the
    window. On an integral image, each node has four corners and `thresholds` is uint16.
    """

    def __init__(
        self,
        trees: TreeEnsemble,
        coordinates: Array,
        thresholds: Array,
        window_shape: tuple[int, int, int],
        step: int,
        crosstalk: bool = False,
    ) -> None:
        channels, rows, columns = window_shape
        node_count = thresholds.shape[1]
        self._geometry = ScanGeometry(
            channels, rows, columns, int(step), node_count, int(crosstalk)
        )
        # A tuple's length is part of its type, so the kernels are compiled for this depth.
        self._unrolled_depth = (0,) * trees.depth if trees.depth <= MAX_UNROLLED_DEPTH else ()
        early_count = EARLY_TREE_COUNT if thresholds.dtype == np.uint8 else len(trees)
        table = build_node_table(trees, thresholds)
        self._early_table = table[:early_count]
        self._late_table = table[early_count:]
        self._early_coordinates = np.ascontiguousarray(coordinates[:, :early_count], np.uint32)
        packed_shape = (channels, rows, ceil(columns / _TILE_WIDTH) * _TILE_WIDTH)
        self._packed_size = prod(packed_shape) * WINDOWS_PER_VECTOR if len(self._late_table) else 0
        late_cells = np.ravel_multi_index(tuple(coordinates[:, early_count:]), packed_shape)
        late_offsets = get_feature_offsets(self._late_table, node_count)
        late_offsets[:, : late_cells.shape[1]] = late_cells * WINDOWS_PER_VECTOR

    def find_accepted_windows(self, buffer: LevelBuffer) -> Int32Array:
        """Return the level, y, x and margin of each window that no tree rejects."""
        parts, planes = buffer
        geometry = self._geometry
        capacity = 1 << planes.shape[1].bit_length()
        workspace = _get_workspace(capacity, geometry, self._early_table.shape, self._packed_size)
        workspace.early_table[...] = self._early_table
        count = _scan_parts(
            planes,
            parts,
            geometry,
            self._early_coordinates,
            self._late_table if len(self._late_table) else None,
            self._unrolled_depth,
            workspace,
        )
        return workspace.windows[:count].copy()


@memoize_with_scratch
def _get_workspace(
    cell_capacity: int, geometry: ScanGeometry, table_shape: tuple[int, ...], packed_size: int
) -> ScanWorkspace:
    early_table = get_scratch(_EARLY_TABLE, table_shape, np.uint64)
    return ScanWorkspace(
        windows=get_scratch(_WINDOWS, (cell_capacity, WINDOW_MARGIN + 1), np.int32),
        lanes=get_scratch(_LANES, (4, WINDOWS_PER_VECTOR), np.int32),
        masks=get_scratch(
            _MASKS, (geometry.step * cell_capacity + 2 * WINDOWS_PER_VECTOR,), np.uint8
        ),
        early_table=early_table,
        early_offsets=get_feature_offsets(early_table, geometry.node_count),
        packed_cells=get_scratch(_PACKED_CELLS, (packed_size,), np.uint8),
    )


@kernel
def _scan_parts(
    planes: Array,
    parts: Int32Array,
    geometry: ScanGeometry,
    early_coordinates: Array,
    late_table: Array | None,
    unrolled_depth: tuple[int, ...],
    workspace: ScanWorkspace,
) -> int:
    """Write the accepted windows to the workspace, and return their count."""
    count = scan_early_trees(planes, parts, geometry, early_coordinates, unrolled_depth, workspace)
    if late_table is not None:  # resolved at compile time: the late trees need uint8 planes
        count = _scan_late_trees(
            planes, parts, geometry, late_table, unrolled_depth, workspace, count
        )
    _locate_windows(parts, workspace.windows[:count])
    return count


@inline_function
def _locate_windows(parts: Int32Array, windows: Int32Array) -> None:
    """Replace each window's part and buffer offset by its level, y and x."""
    for window in windows:
        part = parts[window[WINDOW_PART]]
        y, x = divmod(window[WINDOW_OFFSET] - part[PART_OFFSET], part[PART_WIDTH])
        window[WINDOW_LEVEL] = part[PART_LEVEL]
        window[WINDOW_Y] = part[PART_TOP] + y
        window[WINDOW_X] = x


@inline_function
def _pack_windows(
    planes: UInt8Array, geometry: ScanGeometry, lanes: Int32Array, packed_cells: UInt8Array
) -> None:
    """Transpose a vector of windows. On entry, `LANE_ROW_OFFSETS` holds their levels' widths."""
    cells = planes.reshape(planes.size)
    row_offsets = lanes[LANE_ROW_OFFSETS]
    widths = load(row_offsets, 0, WINDOWS_PER_VECTOR)
    tile_count = (geometry.columns + _TILE_WIDTH - 1) // _TILE_WIDTH
    for y in range(geometry.rows):
        store(row_offsets, 0, load(lanes, (LANE_OFFSETS, 0), WINDOWS_PER_VECTOR) + widths * y)
        for channel in range(geometry.channels):
            for tile in range(tile_count):
                source = channel * planes.shape[1] + tile * _TILE_WIDTH
                tile_index = (channel * geometry.rows + y) * tile_count + tile
                target = tile_index * _TILE_WIDTH * WINDOWS_PER_VECTOR
                transpose_bytes(cells, source, row_offsets, packed_cells, target)


@subroutine
def _scan_late_trees(
    planes: UInt8Array,
    parts: Int32Array,
    geometry: ScanGeometry,
    table: Array,
    unrolled_depth: tuple[int, ...],
    workspace: ScanWorkspace,
    window_count: int,
) -> int:
    """Move the workspace's windows that pass the late trees to the front; return their count."""
    windows = workspace.windows
    lanes = workspace.lanes
    last_row = window_count - 1
    count = 0
    for start in range(0, window_count, WINDOWS_PER_VECTOR):
        for lane in range(WINDOWS_PER_VECTOR):
            window = windows[min(start + lane, last_row)]
            lanes[LANE_PARTS, lane] = window[WINDOW_PART]
            lanes[LANE_OFFSETS, lane] = window[WINDOW_OFFSET]
            lanes[LANE_ROW_OFFSETS, lane] = parts[window[WINDOW_PART], PART_WIDTH]
            margin_row = min(start + UNPACK_ORDER[lane], last_row)
            lanes[LANE_MARGINS, lane] = windows[margin_row, WINDOW_MARGIN]
        _pack_windows(planes, geometry, lanes, workspace.packed_cells)
        activate_lanes(workspace, window_count - start)
        accepted_bits = evaluate_trees(
            workspace.packed_cells, table, geometry.node_count, unrolled_depth,
            workspace.masks, lanes[LANE_MARGINS],
        )  # fmt: skip
        count = append_windows(accepted_bits, lanes, windows, count)
    return count
