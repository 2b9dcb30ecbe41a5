"""The state that the early and the late trees of a scan share."""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from fastpyr.core.boxes.detections import WINDOW_X
from fastpyr.core.common.arrays import Array, Int32Array, UInt8Array
from fastpyr.core.kernels.compilation import inline_function
from fastpyr.core.kernels.simd import (
    LANE_INDICES,
    UNPACK_ORDER,
    load,
    splat,
    store,
    where,
)
from fastpyr.core.trees.evaluation import (
    WINDOWS_PER_VECTOR,
)

WINDOW_MARGIN = WINDOW_X + 1  # the last column of an accepted window
# Until the scan ends, a window's first columns are a part and an offset in the buffer.
WINDOW_PART, WINDOW_OFFSET = range(2)
# The rows of `ScanWorkspace.lanes`. Margins are in UNPACK_ORDER.
LANE_MARGINS, LANE_OFFSETS, LANE_PARTS, LANE_ROW_OFFSETS = range(4)


class ScanGeometry(NamedTuple):
    """The window's shape and step, in cells, and the shape of a tree."""

    channels: int
    rows: int
    columns: int
    step: int
    node_count: int
    crosstalk: int  # a flag; a tuple of one type is passed to a kernel faster


class ScanWorkspace(NamedTuple):
    windows: Int32Array  # the accepted windows
    lanes: Int32Array  # (4, WINDOWS_PER_VECTOR): the state of the vector being evaluated
    masks: UInt8Array  # the vector's active mask, then the periodic mask of valid window offsets
    early_table: Array  # a copy, because its feature offsets change with each level's width
    early_offsets: Array  # a view of those offsets
    packed_cells: UInt8Array  # (channel, row, column, window)


@inline_function
def append_windows(accepted_bits: Any, lanes: Int32Array, windows: Int32Array, count: int) -> int:
    """Append the lanes of `accepted_bits` to `windows[:count]`, and return the new count."""
    while accepted_bits:
        lane = trailing_zeros(accepted_bits)
        windows[count, WINDOW_PART] = lanes[LANE_PARTS, UNPACK_ORDER[lane]]
        windows[count, WINDOW_OFFSET] = lanes[LANE_OFFSETS, UNPACK_ORDER[lane]]
        windows[count, WINDOW_MARGIN] = lanes[LANE_MARGINS, lane]
        count += 1
        accepted_bits &= accepted_bits - np.uint64(1)
    return count


@inline_function
def activate_lanes(workspace: ScanWorkspace, lane_count: int) -> None:
    is_used = load(LANE_INDICES, 0, WINDOWS_PER_VECTOR) < lane_count
    store(workspace.masks, 0, where(is_used, splat(np.uint8(1), WINDOWS_PER_VECTOR), 0))
