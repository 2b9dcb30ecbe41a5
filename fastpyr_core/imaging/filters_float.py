"""Vertical and horizontal filtering of float32 rows.

A ring is a ring buffer of shape (row, plane, column) that holds row y at index `y % len(ring)`.
"""

import numpy as np

from fastpyr.core.common.arrays import Float32Array, Int32Array, Size
from fastpyr.core.imaging.filter_plans import (
    PASS_ACCUMULATES,
    PASS_INPUT,
    PASS_OUTPUT,
    PASS_TAP_COUNT,
    PERMUTE_LANES,
    SPAN_START,
    SPAN_STOP,
    TAPS_PER_PASS,
    Passes,
    Taps,
    plan_resampling,
    plan_resampling_passes,
)
from fastpyr.core.kernels.compilation import inline_function, kernel, subroutine
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch
from fastpyr.core.kernels.simd import (
    INT16_LANES,
    LANE_INDICES,
    LANES,
    WIDE_LANES,
    Vector,
    compute_pitch,
    fma,
    load,
    mask_to_bits,
    permute,
    splat,
    store,
    take_strided,
)

_ROW_PADDING = 64  # the widest vector that can start on the last value of a row
_BATCH_VALUES = 32_768  # rows share the setup of each pass, as far as they stay in the CPU's cache
_MAX_BATCH_ROWS = 4
_RESAMPLED_ROWS_KEY = ScratchKey()


def get_row_buffer(key: ScratchKey, plane_count: int, width: int) -> Float32Array:
    """Return scratch for one row of each plane, between a vertical and a horizontal filter."""
    return get_scratch(key, (plane_count, compute_pitch(width) + _ROW_PADDING))


@subroutine
def filter_vertically(ring: Float32Array, taps: Taps, output: int, out: Float32Array) -> None:
    """Write row `output` of the filtered `ring` to `out`, of shape (plane, column)."""
    start, stop = taps.spans[output, SPAN_START], taps.spans[output, SPAN_STOP]
    weights = taps.weights[output]
    capacity, plane_count, width = ring.shape
    first_slot = start % capacity
    for plane in range(plane_count):
        for column in range(0, width, WIDE_LANES):
            x = min(column, width - WIDE_LANES)
            slot = first_slot
            total = splat(np.float32(0), WIDE_LANES)
            for tap in range(stop - start):
                total = fma(load(ring, (slot, plane, x), WIDE_LANES), weights[tap], total)
                slot = slot + 1 if slot + 1 < capacity else 0
            store(out, (plane, x), total)


@inline_function
def _sum_pairs(values: Vector) -> Vector:
    return take_strided(values, 0, 2) + take_strided(values, 1, 2)


@inline_function
def _apply_box_filter(
    rows: Float32Array, box_size: int, output_count: int, out: Float32Array
) -> None:
    for row in range(len(rows)):
        if box_size == 2:
            for x in range(0, output_count, LANES):
                store(out, (row, x), _sum_pairs(load(rows, (row, 2 * x), INT16_LANES)) * 0.5)
        else:
            for x in range(0, output_count, LANES):
                pair_sums = _sum_pairs(load(rows, (row, 4 * x), WIDE_LANES))
                store(out, (row, x), _sum_pairs(pair_sums) * 0.25)


@inline_function
def _apply_narrow_pass(
    rows: Float32Array, record: Int32Array, weights: Float32Array, out: Float32Array
) -> None:
    """Apply a pass in which each tap's inputs fit in one register, as at strides up to about 1."""
    start, x = record[PASS_INPUT] + record[0], record[PASS_OUTPUT]
    offsets = load(record, 0) - record[0]
    accumulates, tap_count = record[PASS_ACCUMULATES], record[PASS_TAP_COUNT]
    are_adjacent = mask_to_bits(offsets == load(LANE_INDICES, 0)) == (1 << LANES) - 1
    if are_adjacent and tap_count <= 2 and not accumulates:
        first_weights, second_weights = load(weights, (0, 0)), load(weights, (1, 0))
        for row in range(len(rows)):  # adjacent inputs need no permute
            total = fma(load(rows, (row, start)), first_weights, 0)
            store(out, (row, x), fma(load(rows, (row, start + 1)), second_weights, total))
        return
    for row in range(len(rows)):
        total = load(out, (row, x)) if accumulates else splat(np.float32(0))
        for tap in range(min(tap_count, TAPS_PER_PASS)):
            values = permute(load(rows, (row, start + tap)), offsets)
            total = fma(values, load(weights, (tap, 0)), total)
        store(out, (row, x), total)


@subroutine
def filter_horizontally(rows: Float32Array, passes: Passes, out: Float32Array) -> None:
    """Filter `rows` from `get_row_buffer` into `out`. Their padding must hold finite values."""
    table, pass_weights, box_size = passes
    if box_size:
        _apply_box_filter(rows, box_size, table[-1, PASS_OUTPUT] + LANES, out)
        return
    for index in range(len(table)):
        offsets = load(table, (index, 0))
        window_start = table[index, PASS_INPUT]
        x = table[index, PASS_OUTPUT]
        accumulates = table[index, PASS_ACCUMULATES]
        tap_count = table[index, PASS_TAP_COUNT]
        first_offset = table[index, 0]
        is_outside = (offsets < first_offset) | (offsets >= first_offset + LANES)
        if 0 <= first_offset < PERMUTE_LANES and not mask_to_bits(is_outside):
            _apply_narrow_pass(rows, table[index], pass_weights[index], out)
            continue
        weights = (  # a tuple stays in registers
            load(pass_weights, (index, 0, 0)),
            load(pass_weights, (index, 1, 0)),
            load(pass_weights, (index, 2, 0)),
            load(pass_weights, (index, 3, 0)),
            load(pass_weights, (index, 4, 0)),
            load(pass_weights, (index, 5, 0)),
        )
        for row in range(len(rows)):
            window = load(rows, (row, window_start), PERMUTE_LANES)
            total = load(out, (row, x)) if accumulates else splat(np.float32(0))
            for tap in range(TAPS_PER_PASS):  # a constant bound, so that LLVM unrolls the loop
                if tap >= 2 and tap >= tap_count:
                    break
                total = fma(permute(window, offsets + tap), weights[tap], total)
            store(out, (row, x), total)


def resample_rows(
    ring: Float32Array, size: Size, out: Float32Array, out_size: Size, rows: range
) -> None:
    """Resample `ring`, an image of `size`, into `rows` of the ring `out`, of `out_size`."""
    vertical = plan_resampling(size[0], out_size[0])
    horizontal = plan_resampling_passes(size[1], out_size[1])
    plane_count = ring.shape[1]
    batch_rows = min(max(_BATCH_VALUES // (plane_count * size[1]), 1), _MAX_BATCH_ROWS)
    row_buffer = get_row_buffer(_RESAMPLED_ROWS_KEY, batch_rows * plane_count, size[1])
    same_width = size[1] == out_size[1]
    _resample_rows(ring, vertical, horizontal, same_width, rows.start, rows.stop, row_buffer, out)


@kernel
def _resample_rows(
    ring: Float32Array,
    vertical: Taps,
    horizontal: Passes,
    same_width: bool,
    start: int,
    stop: int,
    row_buffer: Float32Array,
    out: Float32Array,
) -> None:
    capacity, plane_count, pitch = out.shape
    out_rows = out.reshape(capacity * plane_count, pitch)
    y = start
    while y < stop:
        slot = y % capacity
        row_count = min(len(row_buffer) // plane_count, stop - y, capacity - slot)
        batch_out = out_rows[slot * plane_count :]
        batch = batch_out if same_width else row_buffer
        for row in range(row_count):
            filter_vertically(ring, vertical, y + row, batch[row * plane_count :])
        if not same_width:
            filter_horizontally(row_buffer[: row_count * plane_count], horizontal, batch_out)
        y += row_count
