"""Two measures of local contrast, each computed from two separable blurs."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fastpyr.core.channels.base import Channel
from fastpyr.core.channels.borders import MARGIN, reflect_borders, reflect_index
from fastpyr.core.channels.colors import GrayInputChannels
from fastpyr.core.channels.pooling import Pooling, plan_pooling, store_cell_row
from fastpyr.core.common.arrays import Float32Array, Int32Array, Size, UInt16Array
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch
from fastpyr.core.kernels.simd import (
    LANES,
    WIDE_LANES,
    Vector,
    compute_pitch,
    fma,
    gather_neighbors,
    load,
    maximum,
    sqrt,
    store,
)

# A symmetric filter's weights from its center outward. A tuple's length is a compile-time constant.
type HalfFilter = tuple[float, ...]

_RADIUS = 3
# Rows of the table of ring slots, whose columns are distances from the center row.
_ABOVE = 0
_BELOW = 1
_SLOTS_KEY = ScratchKey()
_BLURRED_KEY = ScratchKey()


def _build_gaussian(sigma: float) -> HalfFilter:
    weights = np.exp(-(np.arange(-_RADIUS, _RADIUS + 1) ** 2) / (2 * sigma**2))
    return tuple((weights / weights.sum())[_RADIUS:].round(7).tolist())


_NARROW_GAUSSIAN = _build_gaussian(0.71)
_WIDE_GAUSSIAN = _build_gaussian(1.14)
_BOX = (0.2, 0.2, 0.2)


@dataclass(frozen=True)
class _Contrast(GrayInputChannels):
    is_std: ClassVar[bool]  # whether the second blur is of the squared pixels

    def get_halo(self, cell: int) -> int:
        return _RADIUS

    def compute_cells(
        self, planes: Float32Array, size: Size, cell: int, rows: range, cells: UInt16Array
    ) -> None:
        _compute_cells(
            planes,
            size,
            cell,
            self.is_std,
            (rows.start, rows.stop),
            get_scratch(_SLOTS_KEY, (2, _RADIUS + 1), np.int32),
            get_scratch(_BLURRED_KEY, (2, compute_pitch(size[1]) + 2 * MARGIN)),
            plan_pooling(self, size, cell),
            cells,
        )


@dataclass(frozen=True)
class DifferenceOfGaussians(_Contrast):
    """The absolute difference of two 7 x 7 Gaussian blurs, with sigmas from Dollár et al. 2014."""

    name: ClassVar[str] = "difference-of-gaussians"
    is_std: ClassVar[bool] = False

    @property
    def channels(self) -> tuple[Channel, ...]:
        return (Channel("difference_of_gaussians", 0.0, 0.12),)

    @property
    def default_lambdas(self) -> tuple[float, ...]:
        return (0.37,)


@dataclass(frozen=True)
class LocalStandardDeviation(_Contrast):
    """The standard deviation of luma over 5 x 5 pixels."""

    name: ClassVar[str] = "local-standard-deviation"
    is_std: ClassVar[bool] = True

    @property
    def channels(self) -> tuple[Channel, ...]:
        return (Channel("standard_deviation", 0.0, 0.4),)

    @property
    def default_lambdas(self) -> tuple[float, ...]:
        return (0.34,)


@kernel
def _compute_cells(
    planes: Float32Array,
    size: Size,
    cell: int,
    is_std: bool,
    rows: tuple[int, int],
    slots: Int32Array,
    blurred: Float32Array,
    pooling: Pooling,
    cells: UInt16Array,
) -> None:
    height, width = size
    start, stop = rows
    sums = pooling.column_sums[0]
    for row in range(start, stop):
        sums[:] = 0
        for y in range(row * cell, (row + 1) * cell):
            for offset in range(_RADIUS + 1):
                slots[_ABOVE, offset] = reflect_index(y - offset, height) % len(planes)
                slots[_BELOW, offset] = reflect_index(y + offset, height) % len(planes)
            if is_std:
                _blur_vertically(planes, slots, width, _BOX, _BOX, True, blurred)
                _accumulate_std(blurred, width, 1 / cell, sums)
            else:
                _blur_vertically(
                    planes, slots, width, _NARROW_GAUSSIAN, _WIDE_GAUSSIAN, False, blurred
                )
                _accumulate_difference(blurred, width, 1 / cell, sums)
        store_cell_row(pooling, row, cells)


@inline_function
def _blur_vertically(
    planes: Float32Array,
    slots: Int32Array,
    width: int,
    first_filter: HalfFilter,
    second_filter: HalfFilter,
    square_second: bool,
    out: Float32Array,
) -> None:
    """Write both blurs of the rows in `slots`. With `square_second`, the second blurs squares."""
    for column in range(0, width, WIDE_LANES):
        x = min(column, planes.shape[2] - WIDE_LANES)
        center = load(planes, (slots[_ABOVE, 0], 0, x), WIDE_LANES)
        first = center * first_filter[0]
        second = (center * center if square_second else center) * second_filter[0]
        for offset in range(1, len(first_filter)):
            above = load(planes, (slots[_ABOVE, offset], 0, x), WIDE_LANES)
            below = load(planes, (slots[_BELOW, offset], 0, x), WIDE_LANES)
            pair_sum = above + below
            first = fma(pair_sum, first_filter[offset], first)
            if square_second:
                pair_sum = fma(above, above, below * below)
            second = fma(pair_sum, second_filter[offset], second)
        store(out, (0, MARGIN + x), first)
        store(out, (1, MARGIN + x), second)
    for row in out:
        reflect_borders(row, width, _RADIUS)


@inline_function
def _blur_horizontally(row: Float32Array, x: int, weights: HalfFilter) -> Vector:
    left = load(row, MARGIN + x - LANES)
    center = load(row, MARGIN + x)
    right = load(row, MARGIN + x + LANES)
    neighbors = gather_neighbors(left, center, right, _RADIUS)
    total = center * weights[0]
    for offset in range(1, len(weights)):
        pair_sum = neighbors[_RADIUS - offset] + neighbors[_RADIUS + offset]
        total = fma(pair_sum, weights[offset], total)
    return total


@inline_function
def _accumulate_std(blurred: Float32Array, width: int, weight: float, sums: Float32Array) -> None:
    for x in range(0, width, LANES):
        mean = _blur_horizontally(blurred[0], x, _BOX)
        mean_square = _blur_horizontally(blurred[1], x, _BOX)
        std = sqrt(maximum(mean_square - mean * mean, 0))
        store(sums, x, fma(std, weight, load(sums, x)))


@inline_function
def _accumulate_difference(
    blurred: Float32Array, width: int, weight: float, sums: Float32Array
) -> None:
    for x in range(0, width, LANES):
        narrow = _blur_horizontally(blurred[0], x, _NARROW_GAUSSIAN)
        wide = _blur_horizontally(blurred[1], x, _WIDE_GAUSSIAN)
        store(sums, x, fma(abs(narrow - wide), weight, load(sums, x)))
