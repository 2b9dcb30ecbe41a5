"""The weights of separable filters that resample, pool and smooth, computed once for each size."""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil, floor
from typing import NamedTuple

import numpy as np

from fastpyr.core.common.arrays import Array, Float32Array, Int32Array
from fastpyr.core.kernels.compilation import kernel, subroutine
from fastpyr.core.kernels.scratch import allocate_aligned
from fastpyr.core.kernels.simd import LANES, compute_pitch

TAPS_PER_PASS = 6  # enough to resample by half an octave and smooth in one pass
PERMUTE_LANES = 2 * LANES  # the number of inputs that one pass permutes
_MIN_DOWNSAMPLING_OVERLAP = 0.001
_MIN_UPSAMPLING_OVERLAP = 1e-9

# Columns of `Taps.spans`.
SPAN_START = 0
SPAN_STOP = 1

# Columns of `Passes.table`. The first LANES columns hold each lane's first input in the window.
PASS_INPUT = LANES  # the first input of the window
PASS_OUTPUT = LANES + 1  # the first output
PASS_ACCUMULATES = LANES + 2  # whether it adds to the outputs of the previous pass
PASS_TAP_COUNT = LANES + 3
_PASS_COLUMN_COUNT = LANES + 4
_NO_WEIGHTS = np.empty((0, TAPS_PER_PASS, LANES), np.float32)


class Taps(NamedTuple):
    """A 1-D filter: output j is the dot product of `weights[j]` and the inputs in `spans[j]`."""

    spans: Int32Array  # (output, 2)
    weights: Float32Array  # (output, tap)


class Passes(NamedTuple):
    """Taps vectorized along a row. A pass adds up to TAPS_PER_PASS inputs to LANES outputs."""

    table: Int32Array  # (pass, column)
    weights: Array  # (pass, tap, lane)
    box_size: int = 0  # 2 or 4 if each output is the mean of that many inputs, else 0


@lru_cache(maxsize=1024)
def plan_resampling(input_count: int, output_count: int) -> Taps:
    """Return taps that downsample by area averaging or upsample by linear interpolation."""
    stride, remainder = divmod(input_count, output_count)
    if remainder:
        return _build_resampling_taps(input_count, output_count)
    spans, weights = _plan_box_taps(stride, 1 << output_count.bit_length())
    return Taps(spans[:output_count], weights[:output_count])


@lru_cache(maxsize=64)
def _plan_box_taps(stride: int, capacity: int) -> Taps:
    """At a whole stride, the taps for a size are the first of those for any larger size."""
    return _build_resampling_taps(stride * capacity, capacity)


def _build_resampling_taps(input_count: int, output_count: int) -> Taps:
    taps = allocate_taps(output_count, ceil(input_count / output_count) + 2)
    _fill_stacked_taps(input_count, np.array([output_count]), 0, *taps)
    return taps


def plan_stacked_resampling(input_count: int, output_counts: Sequence[int], smooth: bool) -> Taps:
    """Concatenate the resampling taps for several sizes, each padded to whole vectors.

    With `smooth`, the taps also apply a [1 2 1] / 4 filter to the outputs.
    """
    max_tap_count = ceil(input_count / min(output_counts) * (3 if smooth else 1)) + 2
    taps = allocate_taps(sum(map(round_up_to_lanes, output_counts)), max_tap_count)
    _fill_stacked_taps(input_count, np.array(output_counts), int(smooth), *taps)
    return taps


def round_up_to_lanes(count: int) -> int:
    """Round up to whole vectors, so that no pass of stacked taps spans two sizes."""
    return -(-count // LANES) * LANES


def allocate_taps(output_count: int, max_tap_count: int) -> Taps:
    spans = np.empty((output_count, 2), np.int32)
    return Taps(spans, np.zeros((output_count, max_tap_count), np.float32))


@lru_cache(maxsize=1024)
def plan_resampling_passes(input_count: int, output_count: int) -> Passes:
    if input_count / output_count not in (2, 4):
        return vectorize_taps(plan_resampling(input_count, output_count))
    table = np.zeros((1, _PASS_COLUMN_COUNT), np.int32)  # a box filter reads only the last output
    table[0, PASS_OUTPUT] = (output_count - 1) // LANES * LANES
    return Passes(table, _NO_WEIGHTS, box_size=input_count // output_count)


@lru_cache(maxsize=256)
def plan_bilinear_pooling(input_count: int, cell: int, border_gain: float = 1.0) -> Taps:
    """Split each input between its two nearest cells, dropping weights beyond the border."""
    centers = (np.arange(input_count // cell)[:, None] + 0.5) * cell - 0.5
    starts = np.maximum(np.floor(centers - cell) + 1, 0)
    stops = np.minimum(np.ceil(centers + cell), input_count)
    distances = abs(starts + np.arange(2 * cell) - centers)
    weights = np.maximum(0, 1 - distances / cell) / cell
    weights[0] *= border_gain
    weights[-1] *= border_gain
    return Taps(np.hstack([starts, stops]).astype(np.int32), weights.astype(np.float32))


@lru_cache(maxsize=256)
def plan_bilinear_pooling_passes(input_count: int, cell: int, border_gain: float = 1.0) -> Passes:
    return vectorize_taps(plan_bilinear_pooling(input_count, cell, border_gain))


def vectorize_taps(
    taps: Taps,
    row_length: int | None = None,
    window: int = PERMUTE_LANES,
    taps_per_pass: int = TAPS_PER_PASS,
) -> Passes:
    """Arrange `taps` as passes. `row_length` defaults to the pitch of the inputs that they read."""
    row_length = row_length or compute_pitch(int(taps.spans[-1, SPAN_STOP]))
    table, weights, _ = allocate_passes(taps, window, taps_per_pass)
    pass_count = fill_passes(*taps, row_length, window, table, weights)
    return Passes(table[:pass_count], weights[:pass_count])


def allocate_passes(
    taps: Taps, window: int = PERMUTE_LANES, taps_per_pass: int = TAPS_PER_PASS
) -> Passes:
    """Allocate the maximum number of passes that taps of this shape can need."""
    output_count, max_tap_count = taps.weights.shape
    windows_per_vector = 1 + LANES * max_tap_count // window  # adjacent spans have no gap
    passes_per_window = ceil(max_tap_count / taps_per_pass)
    capacity = ceil(output_count / LANES) * windows_per_vector * passes_per_window
    table = np.empty((capacity, _PASS_COLUMN_COUNT), np.int32)
    weights = allocate_aligned((capacity, taps_per_pass, LANES), taps.weights.dtype, zeroed=False)
    return Passes(table, weights)


@kernel
def _fill_stacked_taps(
    input_count: int,
    output_counts: Int32Array,
    smoothing_radius: int,
    spans: Int32Array,
    weights: Float32Array,
) -> None:
    start = 0
    for output_count in output_counts:
        stop = start + output_count
        taps = Taps(spans[start:stop], weights[start:stop])
        fill_resampling_taps(input_count, 0.0, input_count / output_count, smoothing_radius, taps)
        start = -(-stop // LANES) * LANES
        for padding in range(stop, min(start, len(spans))):  # valid spans with zero weights
            spans[padding, SPAN_START] = spans[stop - 1, SPAN_START]
            spans[padding, SPAN_STOP] = spans[stop - 1, SPAN_STOP]


@subroutine
def fill_resampling_taps(
    input_count: int, origin: float, stride: float, smoothing_radius: int, taps: Taps
) -> None:
    """Fill `taps` for outputs `stride` inputs apart, from `origin`. The border is replicated."""
    spans, weights = taps
    weights.reshape(weights.size)[:] = 0
    length = max(stride, 1.0)  # linear interpolation is the mean over an interval of one input
    min_overlap = _MIN_DOWNSAMPLING_OVERLAP if stride > 1 else _MIN_UPSAMPLING_OVERLAP
    center_density = 0.5**smoothing_radius / length  # smoothing is [1] or [1 2 1] / 4
    side_density = center_density / 2
    for output in range(len(spans)):
        first = last = -1
        for offset in range(-smoothing_radius, smoothing_radius + 1):
            density = side_density if offset else center_density
            neighbor = min(max(output + offset, 0), len(spans) - 1)
            start = origin + (neighbor + 0.5) * stride - length / 2
            for source in range(floor(start), floor(start + length) + 1):
                overlap = min(start + length, source + 1.0) - max(start, float(source))
                if overlap > min_overlap:
                    last = min(max(source, 0), input_count - 1)
                    if first < 0:
                        first = last
                    weights[output, np.uint64(last - first)] += density * overlap
        spans[output, SPAN_START] = first
        spans[output, SPAN_STOP] = last + 1


@kernel
def fill_passes(
    spans: Int32Array,
    weights: Array,
    row_length: int,
    window: int,
    table: Int32Array,
    pass_weights: Array,
) -> int:
    """Fill the `table` and `pass_weights` of `Passes` from taps, and return the pass count."""
    taps_per_pass = pass_weights.shape[1]
    index = 0
    for first_output in range(0, len(spans), LANES):
        last_output = min(first_output + LANES, len(spans)) - 1
        first_index = index
        for start in range(spans[first_output, SPAN_START], spans[last_output, SPAN_STOP], window):
            window_start = min(start, row_length - window)
            # Each lane adds its inputs in ascending order, so the sum is independent of LANES.
            first_tap = 0
            max_tap_count = 1
            while first_tap < max_tap_count:
                for lane in range(LANES):
                    output = np.uint64(min(first_output + lane, last_output))
                    first_input = max(spans[output, SPAN_START], start)
                    tap_count = min(spans[output, SPAN_STOP], start + window) - first_input
                    max_tap_count = max(max_tap_count, tap_count)
                    table[index, lane] = first_input + first_tap - window_start
                    skipped_taps = first_input - spans[output, SPAN_START] + first_tap
                    remaining = weights[output, skipped_taps:]
                    for tap in range(taps_per_pass):
                        is_used = first_tap + tap < tap_count
                        pass_weights[index, tap, lane] = remaining[tap] if is_used else 0
                table[index, PASS_INPUT] = window_start
                table[index, PASS_OUTPUT] = first_output
                table[index, PASS_ACCUMULATES] = index > first_index
                table[index, PASS_TAP_COUNT] = max_tap_count - first_tap
                first_tap += taps_per_pass
                index += 1
    return index
