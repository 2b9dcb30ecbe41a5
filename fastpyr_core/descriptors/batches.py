"""Batches of windows, transposed so that each vector lane holds one window.

In that layout a kernel for small windows uses every lane and never sums across lanes.
"""

import numpy as np

from fastpyr.core.common.arrays import Array, UInt8Array
from fastpyr.core.kernels.compilation import inline_function
from fastpyr.core.kernels.simd import LANES, load, store, take_strided
from fastpyr.errors import InputError

TILE_WIDTH = 16  # values of each window that one tile transposes
_TILE_SIZE = TILE_WIDTH * LANES
_HALF_TILE_SIZE = _TILE_SIZE // 2
_TILE_WIDTH_BITS = TILE_WIDTH.bit_length() - 1
_LANE_BITS = LANES.bit_length() - 1


def make_read_only(array: Array) -> Array:
    """Return a contiguous read-only view, so that kernels compile for one array type."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def validate_windows(windows: object, min_side: int) -> UInt8Array:
    """Return `windows` as a read-only uint8 batch with sides of at least `min_side` pixels."""
    requirement = "windows must be a uint8 array of shape (windows, height, width), in grayscale"
    try:
        batch = np.asarray(windows)
    except ValueError:
        raise InputError(f"{requirement}; these differ in size") from None
    if batch.dtype != np.uint8 or batch.ndim != 3:
        raise InputError(f"{requirement}; got {batch.dtype} of shape {batch.shape}")
    if min(batch.shape[1:]) < min_side:
        raise InputError(
            f"{requirement}, at least {min_side} pixels a side; got shape {batch.shape}"
        )
    return make_read_only(batch)


@inline_function
def _transpose_tile(values: Array, start: int, bits: int) -> None:
    """Transpose a tile with rows of `2 ** bits` values. Each pass rotates indices by one bit."""
    for _ in range(bits):
        tile = load(values, start, _TILE_SIZE)
        store(values, start, take_strided(tile, 0, 2))
        store(values, start + _HALF_TILE_SIZE, take_strided(tile, 1, 2))


@inline_function
def transpose_to_lanes(rows: Array, first_row: int, out: Array) -> None:
    """Set `out[i * LANES + lane] = rows[first_row + lane, i]`. Extra lanes repeat the last row."""
    length = rows.shape[1]
    for offset in range(0, length, TILE_WIDTH):
        start = min(offset, length - TILE_WIDTH)
        for lane in range(LANES):
            row = min(first_row + lane, len(rows) - 1)
            store(out, start * LANES + lane * TILE_WIDTH, load(rows, (row, start), TILE_WIDTH))
        _transpose_tile(out, start * LANES, _TILE_WIDTH_BITS)


@inline_function
def transpose_from_lanes(values: Array, first_row: int, rows: Array) -> None:
    """Invert `transpose_to_lanes`. Overwrites `values`, which must hold whole tiles."""
    length = rows.shape[1]
    for start in range(0, length, TILE_WIDTH):
        _transpose_tile(values, start * LANES, _LANE_BITS)
        for lane in range(min(LANES, len(rows) - first_row)):
            source = start * LANES + lane * TILE_WIDTH
            if start + TILE_WIDTH <= length:
                store(rows, (first_row + lane, start), load(values, source, TILE_WIDTH))
            else:
                for index in range(length - start):
                    rows[first_row + lane, start + index] = values[source + index]
