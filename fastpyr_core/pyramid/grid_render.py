"""Rendering for a `GridSchedule`, on bytes: a value is the mean over 2 x 2 cells around its own.

At a computed level that is the filter [1 2 1] / 4. Within half an octave of it, four taps suffice.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastpyr.core.channels.base import CELL_STEPS, CELL_ZERO
from fastpyr.core.common.arrays import Array, Int32Array, Size, UInt8Array, UInt16Array
from fastpyr.core.kernels.byte_filters import (
    SHUFFLE_BYTES,
    concatenate,
    gather_dot_pairs,
    load_blocks,
    multiply_high,
    saturate_to_uint8,
)
from fastpyr.core.kernels.compilation import inline_function, kernel, subroutine
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch
from fastpyr.core.kernels.simd import MIN_PITCH, load, minimum, reinterpret, splat, store
from fastpyr.core.pyramid.level_buffers import (
    PART_HEIGHT,
    PART_LEVEL,
    PART_OFFSET,
    PART_TOP,
    PART_WIDTH,
    LevelBuffer,
    fill_padding,
)
from fastpyr.core.pyramid.render import LevelRenderer
from fastpyr.core.pyramid.schedule import Level
from fastpyr.core.pyramid.spec import PyramidSpec

_TAP_COUNT = 4
_WEIGHT_SUM = 64
_BLOCK_OUTPUTS = SHUFFLE_BYTES // 2  # their inputs lie in one block of SHUFFLE_BYTES
_STEP_OUTPUTS = 2 * _BLOCK_OUTPUTS
_STEP_BYTES = 2 * SHUFFLE_BYTES
_MIN_CAPACITY = 1024  # outputs of a plan
_BATCH_ROWS = 8  # rows that share each load of the horizontal taps
_VERTICAL_GAIN = 512  # of the weights, so that `multiply_high` gives half of the mean
_HALF_STEP_BITS = CELL_STEPS.bit_length() - 2
_FRACTION_BITS = 4  # of a value after the power law
_MAX_GAIN = 3.99  # of the power law, so that it fits in uint16
_GAIN, _BIAS = range(2)

_ROWS_KEY = ScratchKey()


class _Plan(NamedTuple):
    """The filters of each level of an octave. An image of any size uses a prefix of them."""

    starts: Int32Array  # (level, output): the first input, which may lie outside the cells
    weights: UInt8Array  # (level, tap pair, 2 * output + tap of the pair)
    indices: UInt8Array  # the same shape: each tap's input, relative to its block's first
    power_law: Int32Array  # (level, channel, 2): the gain and bias from sums to values


class GridRenderer(LevelRenderer):
    def __init__(self, spec: PyramidSpec) -> None:
        super().__init__(spec)
        self._plan = self._build_plan(_MIN_CAPACITY)

    def count_renderable_rows(self, source: Level, level: Level, source_rows: int) -> int:
        if source_rows == source.shape[0]:
            return level.shape[0]
        starts = self._get_plan(level).starts[level.index % self.spec.schedule.per_octave]
        return int(starts[: level.shape[0]].searchsorted(source_rows - _TAP_COUNT, "right"))

    def render_levels(
        self,
        cells: UInt16Array,
        source: Level,
        levels: tuple[Level, ...],
        pad: Size,
        buffer: LevelBuffer,
    ) -> None:
        plan: tuple[Array, Array, Array, Array] = self._get_plan(levels[0])
        _, channel_count, pitch = cells.shape
        rows = get_scratch(_ROWS_KEY, (_BATCH_ROWS, channel_count * pitch + MIN_PITCH), np.uint8)
        row_counts = np.array([level.shape[0] for level in levels])
        _render_levels(
            cells, *source.shape, row_counts, *plan, *pad, self.fill_values, rows, *buffer
        )

    def _get_plan(self, level: Level) -> _Plan:
        plan = self._plan
        if max(level.shape) > plan.starts.shape[1]:
            plan = self._plan = self._build_plan(1 << max(level.shape).bit_length())
        return plan

    def _build_plan(self, capacity: int) -> _Plan:
        schedule = self.spec.schedule
        channel_type = self.spec.channels
        indices = range(schedule.per_octave)
        offsets = [index - schedule.get_source_index(index) for index in indices]
        scales = [schedule.get_nominal_scale(offset) for offset in offsets]
        taps = map(np.stack, zip(*(_plan_taps(scale, capacity) for scale in scales), strict=True))
        lambdas = [self.spec.lambdas[channel.group] for channel in channel_type.channels]
        gains = np.array([[min(scale**-x, _MAX_GAIN) for x in lambdas] for scale in scales])
        biases = (gains - 1) * channel_type.lows / channel_type.steps + 0.5
        power_law = np.stack([gains * 2**16 / _WEIGHT_SUM, biases], axis=2) * 2**_FRACTION_BITS
        starts, weights, tap_indices = taps
        return _Plan(starts, weights, tap_indices, np.rint(power_law).astype(np.int32))


@lru_cache(maxsize=64)
def _plan_taps(scale: float, capacity: int) -> tuple[Int32Array, UInt8Array, UInt8Array]:
    lefts = (np.arange(capacity) - 0.5) / scale
    starts = np.floor(lefts).astype(np.int32)
    edges = starts[:, None] + np.arange(_TAP_COUNT + 1)
    # Rounding the cumulative weights preserves their sum, which leaves flat areas unchanged.
    cumulative_weights = np.clip((edges - lefts[:, None]) * scale / 2, 0, 1)
    weights = np.diff(np.rint(_WEIGHT_SUM * cumulative_weights))
    block_starts = np.maximum(starts[::_BLOCK_OUTPUTS], 0).repeat(_BLOCK_OUTPUTS)
    indices = np.maximum(edges[:, :-1], 0) - block_starts[:, None]
    paired_weights, paired_indices = (
        table.astype(np.uint8).reshape(-1, 2, 2).transpose(1, 0, 2).reshape(2, -1)
        for table in (weights, indices)
    )
    return starts, paired_weights, paired_indices


@kernel
def _render_levels(
    cells: UInt16Array,
    source_height: int,
    source_width: int,
    row_counts: Array,
    starts: Int32Array,
    weights: UInt8Array,
    indices: UInt8Array,
    power_law: Int32Array,
    pad_rows: int,
    pad_columns: int,
    fill_values: Int32Array,
    rows: UInt8Array,
    parts: Int32Array,
    planes: UInt8Array,
) -> None:
    capacity, channel_count, pitch = cells.shape
    flat_cells = cells.reshape(capacity, channel_count * pitch)
    for index in range(len(parts)):
        part = parts[index]
        phase = part[PART_LEVEL] % len(starts)
        plan = _Plan(starts[phase], weights[phase], indices[phase], power_law[phase])
        width = part[PART_WIDTH]
        level_top = pad_rows - part[PART_TOP]  # the part's row that holds the level's row 0
        start = max(level_top, 0)
        stop = min(level_top + row_counts[index], part[PART_HEIGHT])
        for y in range(start, stop, _BATCH_ROWS):
            batch = rows[: stop - y]
            for row in range(len(batch)):
                _filter_vertically(flat_cells, source_height, plan, y + row - level_top, batch[row])
            offset = part[PART_OFFSET] + y * width + pad_columns
            column_count = width - 2 * pad_columns
            _filter_horizontally(
                batch, pitch, source_width, plan, column_count, planes, offset, width
            )
        if pad_rows or pad_columns:
            fill_padding(planes, part, start, stop, pad_columns, fill_values)


@inline_function
def _get_tap(plan: _Plan, output: int, tap: int, height: int, capacity: int) -> tuple[int, int]:
    """Return the ring index and the weight of a vertical tap."""
    row = min(max(plan.starts[output] + tap, 0), height - 1)
    weight = plan.weights[tap // 2, 2 * output + tap % 2] * _VERTICAL_GAIN
    return row if row < capacity else row % capacity, weight


@subroutine
def _filter_vertically(
    cells: UInt16Array, height: int, plan: _Plan, output: int, out: UInt8Array
) -> None:
    """Write one row of bytes. All channels are one row, so that narrow levels waste no lanes."""
    taps = (
        _get_tap(plan, output, 0, height, len(cells)),
        _get_tap(plan, output, 1, height, len(cells)),
        _get_tap(plan, output, 2, height, len(cells)),
        _get_tap(plan, output, 3, height, len(cells)),
    )
    for x in range(0, cells.shape[1], _STEP_BYTES):  # ten pitches are a whole number of steps
        left = right = splat(np.uint16(0), _STEP_OUTPUTS)
        for row, weight in taps:
            left += multiply_high(load(cells, (row, x), _STEP_OUTPUTS), weight)
            right += multiply_high(load(cells, (row, x + _STEP_OUTPUTS), _STEP_OUTPUTS), weight)
        halves = reinterpret(concatenate(left, right), np.int16)
        steps = (halves - (CELL_ZERO - CELL_STEPS // 2) // 2) >> _HALF_STEP_BITS
        store(out, x, saturate_to_uint8(steps))


@subroutine
def _filter_horizontally(
    rows: UInt8Array,
    pitch: int,
    source_width: int,
    plan: _Plan,
    column_count: int,
    planes: UInt8Array,
    offset: int,
    row_stride: int,
) -> None:
    """Write each of `rows` to `planes[:, offset + row * row_stride :]`, in whole steps.

    The steps go from right to left, so a row's excess lands where the next row overwrites it.
    """
    for x in range((column_count - 1) // _STEP_OUTPUTS * _STEP_OUTPUTS, -1, -_STEP_OUTPUTS):
        left = min(max(plan.starts[x], 0), source_width - 1)
        right = min(plan.starts[x + _BLOCK_OUTPUTS], source_width - 1)
        max_indices = concatenate(
            splat(np.uint8(min(source_width - 1 - left, 255)), SHUFFLE_BYTES),
            splat(np.uint8(min(source_width - 1 - right, 255)), SHUFFLE_BYTES),
        )
        first_indices = minimum(load(plan.indices, (0, 2 * x), _STEP_BYTES), max_indices)
        second_indices = minimum(load(plan.indices, (1, 2 * x), _STEP_BYTES), max_indices)
        first_weights = load(plan.weights, (0, 2 * x), _STEP_BYTES)
        second_weights = load(plan.weights, (1, 2 * x), _STEP_BYTES)
        for channel in range(len(planes)):
            gain = splat(np.uint16(plan.power_law[channel, _GAIN]), _STEP_OUTPUTS)
            bias = splat(np.int16(plan.power_law[channel, _BIAS]), _STEP_OUTPUTS)
            origin = channel * pitch
            for row in range(len(rows)):
                blocks = load_blocks(rows[np.uint64(row)], origin + left, origin + right)
                total = gather_dot_pairs(blocks, first_indices, first_weights)
                total += gather_dot_pairs(blocks, second_indices, second_weights)
                values = (
                    reinterpret(multiply_high(total, gain), np.int16) + bias
                ) >> _FRACTION_BITS
                store(planes, (channel, offset + row * row_stride + x), saturate_to_uint8(values))
