"""Histograms of luma gradients, plain and normalized (Dollár et al. 2014, section 3)."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fastpyr.core.channels.base import Channel, ChannelType
from fastpyr.core.channels.colors import GrayInputChannels
from fastpyr.core.channels.gradients import (
    BIN_COUNT,
    DIFFERENCE_ROWS,
    NORMALIZATION_BATCH_ROWS,
    NORMALIZATION_RADIUS,
    GradientRings,
    accumulate_orientation_bins,
    get_gradient_rings,
    get_slot,
    normalize_magnitudes,
    push_gradient_row,
    push_pixel_row,
)
from fastpyr.core.channels.pooling import Pooling, plan_pooling, store_cell_row
from fastpyr.core.common.arrays import Float32Array, Size, UInt16Array
from fastpyr.core.imaging.filter_plans import SPAN_START, SPAN_STOP, Taps
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.kernels.simd import LANES, fma, load, splat, store

_ANGLES = range(0, 180, 180 // BIN_COUNT)
_NO_ORIENTATIONS = np.empty((1, 0), np.float32)


@dataclass(frozen=True)
class GradientHistogram(GrayInputChannels):
    """Gradient magnitude, split between the two nearest of six orientation bins."""

    name: ClassVar[str] = "gradient-histogram"
    normalization_radius: ClassVar[int] = 0

    @property
    def channels(self) -> tuple[Channel, ...]:
        return tuple(Channel(f"gradient_{angle}", 0.0, 0.3) for angle in _ANGLES)

    @property
    def default_lambdas(self) -> tuple[float, ...]:
        return (0.39,)

    def to_group_means(self) -> ChannelType:
        return _MeanBin(self)

    def get_halo(self, cell: int) -> int:
        return self.normalization_radius + 1

    def compute_cells(
        self, planes: Float32Array, size: Size, cell: int, rows: range, cells: UInt16Array
    ) -> None:
        rings = get_gradient_rings(size[1], self.plane_count, DIFFERENCE_ROWS, cell)
        pooling = plan_pooling(self, size, cell)
        radius = self.normalization_radius
        _compute_cells(planes, size, radius, (rows.start, rows.stop), pooling, rings, cells)


@dataclass(frozen=True)
class NormalizedGradientHistogram(GradientHistogram):
    """A gradient histogram in which each magnitude is divided by its local mean."""

    name: ClassVar[str] = "normalized-gradient-histogram"
    normalization_radius: ClassVar[int] = NORMALIZATION_RADIUS

    @property
    def channels(self) -> tuple[Channel, ...]:
        return tuple(Channel(f"normalized_gradient_{angle}", 0.0, 1.2) for angle in _ANGLES)

    @property
    def default_lambdas(self) -> tuple[float, ...]:
        return (0.09,)


@dataclass(frozen=True)
class _MeanBin(GrayInputChannels):
    """The mean of a histogram's bins. They sum to the magnitude, so it needs no orientations."""

    name: ClassVar[str] = "mean-bin"

    histogram: GradientHistogram

    @property
    def channels(self) -> tuple[Channel, ...]:
        return self.histogram.channels[:1]

    def get_halo(self, cell: int) -> int:
        return self.histogram.get_halo(cell)

    def compute_cells(
        self, planes: Float32Array, size: Size, cell: int, rows: range, cells: UInt16Array
    ) -> None:
        rings = get_gradient_rings(size[1], self.plane_count, DIFFERENCE_ROWS, cell)
        rings = rings._replace(orientations=_NO_ORIENTATIONS)
        pooling = plan_pooling(self, size, cell)
        radius = self.histogram.normalization_radius
        _compute_cells(planes, size, radius, (rows.start, rows.stop), pooling, rings, cells)


@kernel
def _compute_cells(
    planes: Float32Array,
    size: Size,
    radius: int,
    rows: tuple[int, int],
    pooling: Pooling,
    rings: GradientRings,
    cells: UInt16Array,
) -> None:
    """Run all stages in one pass over the rows. A `radius` of 0 skips the normalization."""
    height, width = size
    start, stop = rows
    taps, sums = pooling.vertical, pooling.column_sums
    votes = rings.normalized if radius else rings.magnitudes
    orientations = rings.orientations
    batch_top = taps.spans[start, SPAN_START]  # the first pixel row whose votes are not final
    last_y = taps.spans[stop - 1, SPAN_STOP] + radius
    cell_row = start
    for y in range(max(batch_top - radius - 1, 0), last_y + 1):
        if y < height:
            push_pixel_row(planes, y, size, 0.0, rings.pixels)
        if max(batch_top - radius, 0) < y <= height:
            push_gradient_row(rings, y - 1, size, radius)
        if y == min(batch_top + NORMALIZATION_BATCH_ROWS + radius, last_y):
            if radius:
                normalize_magnitudes(rings, batch_top, size)
            batch_top += NORMALIZATION_BATCH_ROWS
            while cell_row < stop and taps.spans[cell_row, SPAN_STOP] <= batch_top:
                if orientations.size:
                    accumulate_orientation_bins(votes, orientations, taps, cell_row, width, sums)
                else:
                    _accumulate_mean_bin(votes, taps, cell_row, width, sums[0])
                store_cell_row(pooling, cell_row, cells)
                cell_row += 1


@inline_function
def _accumulate_mean_bin(
    votes: Float32Array, taps: Taps, cell_row: int, width: int, out: Float32Array
) -> None:
    start, stop = taps.spans[cell_row, SPAN_START], taps.spans[cell_row, SPAN_STOP]
    weights = taps.weights[cell_row]
    for x in range(0, width, LANES):
        total = splat(np.float32(0))
        for tap in range(stop - start):
            total = fma(load(votes, (get_slot(votes, start + tap), x)), weights[tap], total)
        store(out, x, total * (1 / BIN_COUNT))
