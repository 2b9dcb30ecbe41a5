"""Dalal and Triggs' histograms of oriented gradients, as 36 channels."""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np

from fastpyr.core.channels.base import Channel, ChannelType, encode_cells
from fastpyr.core.channels.blocks import (
    RING_ROWS,
    UNSIGNED_BIN_COUNT,
    ColumnPooling,
    HistogramBuffers,
    compute_block_gain,
    get_histogram_buffers,
    plan_column_pooling,
    push_histogram_row,
)
from fastpyr.core.channels.colors import RgbInputChannels
from fastpyr.core.channels.gradients import (
    BIN_COUNT,
    DIFFERENCE_ROWS,
    GradientRings,
    get_gradient_rings,
    get_slot,
    push_gradient_row,
    push_pixel_row,
)
from fastpyr.core.common.arrays import Float32Array, Size, UInt16Array
from fastpyr.core.imaging.filter_plans import (
    SPAN_START,
    SPAN_STOP,
    Taps,
    plan_bilinear_pooling,
)
from fastpyr.core.kernels.compilation import inline_function, kernel, subroutine
from fastpyr.core.kernels.simd import (
    LANES,
    WIDE_LANES,
    Vector,
    fma,
    load,
    maximum,
    minimum,
    splat,
    store,
)

_CLIP = 0.2
_EPSILON = 0.01  # the block energy of a gradient of 0.05 gray levels a pixel
_BLOCKS = ("up_left", "up_right", "down_left", "down_right")
_BLOCK_COUNT = len(_BLOCKS)
_CHANNELS = tuple(
    Channel(f"hog_{block}_{20 * index}", 0.0, _CLIP)
    for block in _BLOCKS
    for index in range(UNSIGNED_BIN_COUNT)
)


@dataclass(frozen=True)
class Hog(RgbInputChannels):
    """A cell's nine orientation bins, normalized by each of the four blocks that contain it."""

    name: ClassVar[str] = "hog"

    @property
    def channels(self) -> tuple[Channel, ...]:
        return _CHANNELS

    @property
    def default_lambdas(self) -> tuple[float, ...]:
        return (0.02,)

    def to_group_means(self) -> ChannelType:
        return _MeanHog()

    def get_halo(self, cell: int) -> int:
        return 2 * cell + 1

    def compute_cells(
        self, planes: Float32Array, size: Size, cell: int, rows: range, cells: UInt16Array
    ) -> None:
        height, width = size
        _compute_cells(
            planes,
            size,
            (rows.start, rows.stop),
            plan_bilinear_pooling(height, cell),
            _plan_column_pooling(width, cell),
            self.cell_encoding,
            get_gradient_rings(width, self.plane_count, DIFFERENCE_ROWS, 2 * cell),
            get_histogram_buffers(width, width // cell, UNSIGNED_BIN_COUNT, len(_CHANNELS)),
            cells,
        )


@dataclass(frozen=True)
class _MeanHog(Hog):
    """The mean of the 36 channels."""

    name: ClassVar[str] = "mean-hog"

    @property
    def channels(self) -> tuple[Channel, ...]:
        return _CHANNELS[:1]


@lru_cache(maxsize=256)
def _plan_column_pooling(width: int, cell: int) -> ColumnPooling:
    return plan_column_pooling(plan_bilinear_pooling(width, cell))


@kernel
def _compute_cells(
    planes: Float32Array,
    size: Size,
    rows: tuple[int, int],
    vertical: Taps,
    horizontal: ColumnPooling,
    encoding: Float32Array,
    rings: GradientRings,
    buffers: HistogramBuffers,
    cells: UInt16Array,
) -> None:
    """Run all stages in one pass. A cell row is normalized after the next row's histograms."""
    height, width = size
    start, stop = rows
    row_count = len(vertical.spans)
    is_mean = len(encoding) == 1
    gradient_y = vertical.spans[max(start - 1, 0), SPAN_START]
    pixel_y = max(gradient_y - 1, 0)
    for row in range(max(start - 1, 0), stop + 1):
        if row < row_count:
            while gradient_y < vertical.spans[row, SPAN_STOP]:
                while pixel_y < min(gradient_y + 2, height):
                    push_pixel_row(planes, pixel_y, size, 0.0, rings.pixels)
                    pixel_y += 1
                push_gradient_row(rings, gradient_y, size, 0)
                gradient_y += 1
            if is_mean:
                _accumulate_bins_by_differences(rings, vertical, row, width, buffers.column_sums)
            else:
                _accumulate_bins(rings, vertical, row, width, buffers.column_sums)
            push_histogram_row(buffers, horizontal, row)
        if row > start:
            _normalize_row(buffers, row - 1, row_count)
            if is_mean:
                _average_into_first_row(buffers.features, buffers.column_count)
            out = cells[(row - 1) % len(cells)]
            encode_cells(buffers.features[: len(encoding)], encoding, buffers.column_count, out)


@inline_function
def _average_into_first_row(features: Float32Array, column_count: int) -> None:
    for x in range(0, column_count, WIDE_LANES):
        total = load(features, (0, x), WIDE_LANES)
        for channel in range(1, len(features)):
            total += load(features, (channel, x), WIDE_LANES)
        store(features, (0, x), total * (1 / len(features)))


@inline_function
def _compute_bin_weight(angle: Vector, bin_index: int, row_weight: float) -> Vector:
    distance = abs(fma(angle, UNSIGNED_BIN_COUNT / BIN_COUNT, -bin_index))
    if bin_index == 0:  # 180 degrees wraps to 0
        distance = minimum(distance, UNSIGNED_BIN_COUNT - distance)
    return maximum(fma(distance, -row_weight, row_weight), 0)


@subroutine
def _accumulate_bins(
    rings: GradientRings, taps: Taps, cell_row: int, width: int, out: Float32Array
) -> None:
    """Sum the votes for each bin over the pixel rows of `cell_row`, into (bin, pixel column)."""
    start, stop = taps.spans[cell_row, SPAN_START], taps.spans[cell_row, SPAN_STOP]
    for x in range(0, width, LANES):
        zero = splat(np.float32(0))
        sums = (zero, zero, zero, zero, zero, zero, zero, zero, zero)  # a tuple stays in registers
        for tap in range(stop - start):
            angle = load(rings.orientations, (get_slot(rings.orientations, start + tap), x))
            vote = load(rings.magnitudes, (get_slot(rings.magnitudes, start + tap), x))
            row_weight = taps.weights[cell_row, tap]
            sums = (
                fma(vote, _compute_bin_weight(angle, 0, row_weight), sums[0]),
                fma(vote, _compute_bin_weight(angle, 1, row_weight), sums[1]),
                fma(vote, _compute_bin_weight(angle, 2, row_weight), sums[2]),
                fma(vote, _compute_bin_weight(angle, 3, row_weight), sums[3]),
                fma(vote, _compute_bin_weight(angle, 4, row_weight), sums[4]),
                fma(vote, _compute_bin_weight(angle, 5, row_weight), sums[5]),
                fma(vote, _compute_bin_weight(angle, 6, row_weight), sums[6]),
                fma(vote, _compute_bin_weight(angle, 7, row_weight), sums[7]),
                fma(vote, _compute_bin_weight(angle, 8, row_weight), sums[8]),
            )
        for bin_index, total in enumerate(sums):
            store(out, (bin_index, x), total)


@subroutine
def _accumulate_bins_by_differences(
    rings: GradientRings, taps: Taps, cell_row: int, width: int, out: Float32Array
) -> None:
    """Like `_accumulate_bins`, by the faster method of `accumulate_orientation_bins`.

    It rounds differently, so it must not replace the sums that models were trained on.
    """
    start, stop = taps.spans[cell_row, SPAN_START], taps.spans[cell_row, SPAN_STOP]
    step = BIN_COUNT / UNSIGNED_BIN_COUNT  # the angle between two bins
    for x in range(0, width, LANES):
        total = zero = splat(np.float32(0))
        sums = (zero, zero, zero, zero, zero, zero, zero, zero, zero)
        for tap in range(stop - start):
            angle = load(rings.orientations, (get_slot(rings.orientations, start + tap), x))
            magnitude = load(rings.magnitudes, (get_slot(rings.magnitudes, start + tap), x))
            vote = magnitude * taps.weights[cell_row, tap]
            total += vote
            sums = (
                fma(vote, angle, sums[0]),
                fma(vote, maximum(angle, step), sums[1]),
                fma(vote, maximum(angle, 2 * step), sums[2]),
                fma(vote, maximum(angle, 3 * step), sums[3]),
                fma(vote, maximum(angle, 4 * step), sums[4]),
                fma(vote, maximum(angle, 5 * step), sums[5]),
                fma(vote, maximum(angle, 6 * step), sums[6]),
                fma(vote, maximum(angle, 7 * step), sums[7]),
                fma(vote, maximum(angle, 8 * step), sums[8]),
            )
        sums_to_wrap = sums + (total * BIN_COUNT,)  # noqa: RUF005 (Numba cannot unpack here)
        previous_slope = sums_to_wrap[-1] - sums[-1] - total * step  # 180 degrees wraps to 0
        for bin_index in range(UNSIGNED_BIN_COUNT):
            slope = sums_to_wrap[bin_index + 1] - sums_to_wrap[bin_index]
            store(out, (bin_index, x), (slope - previous_slope) * (1 / step))
            previous_slope = slope


@inline_function
def _normalize_row(buffers: HistogramBuffers, row: int, row_count: int) -> None:
    """Fill `buffers.features`. A block that crosses the border counts the border cells twice."""
    histograms = buffers.histograms[row % RING_ROWS]
    energies = buffers.energies[row % RING_ROWS]
    for block in range(_BLOCK_COUNT):
        neighbor_row = max(row - 1, 0) if block < 2 else min(row + 1, row_count - 1)
        neighbor_energies = buffers.energies[neighbor_row % RING_ROWS]
        for x in range(0, buffers.column_count, LANES):
            gain = compute_block_gain(energies, neighbor_energies, x + block % 2, _EPSILON)
            for bin_index in range(UNSIGNED_BIN_COUNT):
                value = minimum(load(histograms, (bin_index, x)) * gain, _CLIP)
                store(buffers.features, (block * UNSIGNED_BIN_COUNT + bin_index, x), value)
