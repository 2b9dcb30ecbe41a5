"""Rendering: from the uint16 cells of a computed level to the uint8 levels that derive from it."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastpyr.core.channels.base import CELL_STEPS, CELL_ZERO
from fastpyr.core.common.arrays import (
    Array,
    Float32Array,
    Float64Array,
    Int32Array,
    Size,
    UInt16Array,
)
from fastpyr.core.imaging.filter_plans import (
    PASS_OUTPUT,
    SPAN_STOP,
    Passes,
    Taps,
    round_up_to_lanes,
)
from fastpyr.core.imaging.filters_uint16 import (
    HORIZONTAL_GAIN,
    INT16_BIAS,
    filter_int16_horizontally,
    filter_uint16_vertically,
    quantize_horizontal_taps,
    quantize_to_uint8,
    quantize_vertical_taps,
)
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch, memoize_with_scratch
from fastpyr.core.kernels.simd import compute_pitch
from fastpyr.core.pyramid.level_buffers import (
    PART_HEIGHT,
    PART_OFFSET,
    PART_TOP,
    PART_WIDTH,
    LevelBuffer,
    encode_fill_values,
    fill_padding,
)
from fastpyr.core.pyramid.schedule import Level, ScaleSchedule
from fastpyr.core.pyramid.spec import PyramidSpec

_SUM_STEPS = CELL_STEPS * HORIZONTAL_GAIN  # of a filtered sum, per uint8 step

# Columns of `LevelFilters.ranges`.
_FIRST_TAP = 0  # in the stacked vertical taps
_ROW_COUNT = 1
_PASS_START = 2
_PASS_STOP = 3

# Columns of the table from `_compute_power_law_terms`.
_LAMBDA = 0
_ZERO_SUM = 1  # the filtered sum that represents the value 0
_ZERO_BYTE = 2  # the byte that represents it

_ROWS_KEY = ScratchKey()
_SUMS_KEY = ScratchKey()
_GAINS_KEY = ScratchKey()
_BIASES_KEY = ScratchKey()


class LevelFilters(NamedTuple):
    """The stacked filters from one computed level's cells to several levels."""

    vertical: Taps
    horizontal: Passes
    ranges: Int32Array  # (level, column)
    scales: Float64Array  # (level,), relative to the computed level
    output_length: int  # the pitch of the widest level


class _Workspace(NamedTuple):
    rows: Array  # (channel, column), after the vertical filter
    sums: Int32Array  # (channel, column), after both filters
    gains: Float32Array  # (channel,): with `biases`, maps a filtered sum to a byte
    biases: Float32Array


class LevelRenderer(ABC):
    """Resamples and smooths the cells of one `PyramidSpec`, and applies its power law."""

    def __init__(self, spec: PyramidSpec) -> None:
        self.spec = spec
        self.fill_values = encode_fill_values(spec.channels)

    @abstractmethod
    def count_renderable_rows(self, source: Level, level: Level, source_rows: int) -> int:
        """Return how many rows of `level` depend only on the first `source_rows` of `source`."""

    @abstractmethod
    def render_levels(
        self,
        cells: UInt16Array,
        source: Level,
        levels: tuple[Level, ...],
        pad: Size,
        buffer: LevelBuffer,
    ) -> None:
        """Fill the parts of `buffer` and their padding, from the ring `cells` of `source`."""


class TapRenderer(LevelRenderer):
    """Applies the taps that the schedule plans for each image size, on 16-bit integers."""

    def __init__(self, spec: PyramidSpec) -> None:
        super().__init__(spec)
        self._terms = _compute_power_law_terms(spec)

    def count_renderable_rows(self, source: Level, level: Level, source_rows: int) -> int:
        spans = _plan_level_filters(self.spec.schedule, source, (level,)).vertical.spans
        return int(spans[: level.shape[0], SPAN_STOP].searchsorted(source_rows, "right"))

    def render_levels(
        self,
        cells: UInt16Array,
        source: Level,
        levels: tuple[Level, ...],
        pad: Size,
        buffer: LevelBuffer,
    ) -> None:
        filters = _plan_level_filters(self.spec.schedule, source, levels)
        _, channel_count, row_length = cells.shape
        workspace = _get_workspace(channel_count, row_length, filters.output_length)
        _render_levels(cells, filters, self._terms, pad, self.fill_values, workspace, buffer)


@lru_cache(maxsize=1024)
def _plan_level_filters(
    schedule: ScaleSchedule, source: Level, levels: tuple[Level, ...]
) -> LevelFilters:
    vertical = quantize_vertical_taps(schedule.plan_taps(source, levels, 0))
    horizontal = quantize_horizontal_taps(schedule.plan_taps(source, levels, 1), source.shape[1])
    pass_outputs = horizontal.table[:, PASS_OUTPUT].tolist()
    ranges = []
    first_tap = column_stop = pass_start = 0
    for level in levels:
        row_count, column_count = level.shape
        column_stop += round_up_to_lanes(column_count)
        pass_stop = bisect_left(pass_outputs, column_stop)
        ranges.append((first_tap, row_count, pass_start, pass_stop))
        first_tap += round_up_to_lanes(row_count)
        pass_start = pass_stop
    scales = np.array([level.scale / source.scale for level in levels])
    output_length = compute_pitch(max(level.shape[1] for level in levels))
    return LevelFilters(vertical, horizontal, np.array(ranges, np.int32), scales, output_length)


def _compute_power_law_terms(spec: PyramidSpec) -> Float64Array:
    """Return each channel's lambda, and the filtered sum and the byte that represent 0."""
    channel_type = spec.channels
    lambdas = [spec.lambdas[channel.group] for channel in channel_type.channels]
    zero_bytes = -channel_type.lows / channel_type.steps
    zero_sums = ((CELL_ZERO - INT16_BIAS) / CELL_STEPS + zero_bytes) * _SUM_STEPS
    return np.column_stack([lambdas, zero_sums, zero_bytes])


@memoize_with_scratch
def _get_workspace(channel_count: int, row_length: int, output_length: int) -> _Workspace:
    return _Workspace(
        rows=get_scratch(_ROWS_KEY, (channel_count, row_length), np.int16),
        sums=get_scratch(_SUMS_KEY, (channel_count, output_length), np.int32),
        gains=get_scratch(_GAINS_KEY, (channel_count,)),
        biases=get_scratch(_BIASES_KEY, (channel_count,)),
    )


@kernel
def _render_levels(
    cells: UInt16Array,
    filters: LevelFilters,
    power_law_terms: Float64Array,
    pad: Size,
    fill_values: Int32Array,
    workspace: _Workspace,
    buffer: LevelBuffer,
) -> None:
    pad_rows, pad_columns = pad
    rows, sums, gains, biases = workspace
    parts, planes = buffer
    table, pass_weights, box_size = filters.horizontal
    # The vertical filter treats all channels as one row, so that narrow levels waste no lanes.
    flat_cells = cells.reshape(len(cells), rows.size)
    flat_rows = rows.reshape(rows.size)
    for index in range(len(parts)):
        part = parts[index]
        ranges = filters.ranges[index]
        _apply_power_law(power_law_terms, filters.scales[index], gains, biases)
        pass_start, pass_stop = ranges[_PASS_START], ranges[_PASS_STOP]
        passes = Passes(table[pass_start:pass_stop], pass_weights[pass_start:pass_stop], box_size)
        level_top = pad_rows - part[PART_TOP]  # the part's row that holds the level's row 0
        start = max(level_top, 0)
        stop = min(level_top + ranges[_ROW_COUNT], part[PART_HEIGHT])
        origin = part[PART_OFFSET] + pad_columns
        column_count = part[PART_WIDTH] - 2 * pad_columns
        for y in range(start, stop):
            output = ranges[_FIRST_TAP] + y - level_top
            filter_uint16_vertically(flat_cells, filters.vertical, output, flat_rows)
            filter_int16_horizontally(rows, passes, sums)
            offset = origin + y * part[PART_WIDTH]
            quantize_to_uint8(sums, column_count, gains, biases, planes, offset)
        if pad_rows or pad_columns:
            fill_padding(planes, part, start, stop, pad_columns, fill_values)


@inline_function
def _apply_power_law(
    terms: Float64Array, scale: float, gains: Float32Array, biases: Float32Array
) -> None:
    """Set the affine map from sums to bytes that multiplies each value by `scale ** -lambda`."""
    for channel in range(len(terms)):
        gain = scale ** -terms[channel, _LAMBDA] / _SUM_STEPS
        gains[channel] = gain
        biases[channel] = terms[channel, _ZERO_BYTE] + 0.5 - gain * terms[channel, _ZERO_SUM]
