"""Felzenszwalb's HOG: 18 signed and 9 unsigned orientations, 4 energies, and a border flag."""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np

from fastpyr.core.channels.base import Channel, encode_cells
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
from fastpyr.core.channels.gradients import get_slot
from fastpyr.core.common.arrays import Float32Array, Size, UInt16Array
from fastpyr.core.imaging.filter_plans import (
    SPAN_START,
    SPAN_STOP,
    Taps,
    plan_bilinear_pooling,
)
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch
from fastpyr.core.kernels.simd import (
    LANES,
    Vector,
    compute_pitch,
    fma,
    load,
    minimum,
    splat,
    sqrt,
    store,
    where,
)

_SIGNED_BIN_COUNT = 2 * UNSIGNED_BIN_COUNT
_FIRST_ENERGY = _SIGNED_BIN_COUNT + UNSIGNED_BIN_COUNT  # a channel index
_CLIP = 0.2
_EPSILON = 0.0001  # added to the energy of a block
_ENERGY_GAIN = 0.2357  # 1 / sqrt(18)
_MIN_MAGNITUDE = 0.0002  # float32 resampling leaves gradients up to this in flat areas
_SIGNED_ANGLES = range(0, 360, 20)
_UNSIGNED_ANGLES = range(0, 180, 20)
_BLOCKS = ("down_right", "up_right", "down_left", "up_left")
_CHANNELS = (
    *(Channel(f"signed_{angle}", 0.0, 2 * _CLIP) for angle in _SIGNED_ANGLES),
    *(Channel(f"unsigned_{angle}", 0.0, 2 * _CLIP, group=1) for angle in _UNSIGNED_ANGLES),
    *(Channel(f"energy_{block}", 0.0, 0.71, group=2) for block in _BLOCKS),
    Channel("outside", 0.0, 1.0, group=2, fill_value=1.0),
)
# Each channel's index after a horizontal flip.
MIRRORED_CHANNELS = np.r_[
    (UNSIGNED_BIN_COUNT - np.arange(_SIGNED_BIN_COUNT)) % _SIGNED_BIN_COUNT,
    _SIGNED_BIN_COUNT + -np.arange(UNSIGNED_BIN_COUNT) % UNSIGNED_BIN_COUNT,
    _FIRST_ENERGY + np.array([2, 3, 0, 1, 4]),
]
# The slopes dy / dx between adjacent bins, from unit vectors with the reference's four decimals.
_UNIT_VECTORS = np.exp(1j * np.radians(20 * np.arange(5))).round(4)
_BOUNDARY_SLOPES = tuple(-np.diff(_UNIT_VECTORS.real) / np.diff(_UNIT_VECTORS.imag))

# Planes of the ring of gradients.
_MAGNITUDE = 0
_BIN = 1
_GRADIENTS_KEY = ScratchKey()


@dataclass(frozen=True)
class FhogChannels(RgbInputChannels):
    """The channels of deformable part models. A side of n pixels has round(n / cell) cells."""

    name: ClassVar[str] = "fhog"
    default_cell: ClassVar[int] = 8

    @property
    def channels(self) -> tuple[Channel, ...]:
        return _CHANNELS

    @property
    def default_lambdas(self) -> tuple[float, ...]:
        return (0.03, 0.031, 0.03)

    def get_halo(self, cell: int) -> int:
        return 2 * cell + 1

    def compute_cells(
        self, planes: Float32Array, size: Size, cell: int, rows: range, cells: UInt16Array
    ) -> None:
        row_count, column_count = (max(int(side / cell + 0.5), 1) for side in size)
        width = compute_pitch(max(column_count * cell, size[1]))
        ring_rows = 1 << (2 * cell - 1).bit_length()
        _compute_cells(
            planes,
            size,
            (rows.start, rows.stop),
            _plan_pooling(row_count, cell),
            _plan_column_pooling(column_count, cell),
            self.cell_encoding,
            get_scratch(_GRADIENTS_KEY, (ring_rows, 2, width + 16)),
            get_histogram_buffers(width, column_count, _SIGNED_BIN_COUNT, len(_CHANNELS)),
            cells,
        )


@lru_cache(maxsize=1024)
def _plan_pooling(cell_count: int, cell: int) -> Taps:
    """Return bilinear sums in which the first and last pixel have zero weight."""
    pixel_count = cell_count * cell
    spans, mean_weights = plan_bilinear_pooling(pixel_count, cell)
    pixels = spans[:, SPAN_START, None] + np.arange(mean_weights.shape[1])
    is_interior = (pixels > 0) & (pixels < pixel_count - 1)
    return Taps(spans, mean_weights * np.float32(cell) * is_interior)


@lru_cache(maxsize=1024)
def _plan_column_pooling(cell_count: int, cell: int) -> ColumnPooling:
    return plan_column_pooling(_plan_pooling(cell_count, cell))


@kernel
def _compute_cells(
    planes: Float32Array,
    size: Size,
    rows: tuple[int, int],
    vertical: Taps,
    horizontal: ColumnPooling,
    encoding: Float32Array,
    gradients: Float32Array,
    buffers: HistogramBuffers,
    cells: UInt16Array,
) -> None:
    """Run all stages in one pass. A cell row is normalized after the next row's histograms."""
    start, stop = rows
    row_count, tap_count = vertical.weights.shape
    grid_width = buffers.column_count * (tap_count // 2)  # bilinear taps span two cells
    y = vertical.spans[max(start - 1, 0), SPAN_START]
    for row in range(max(start - 1, 0), stop + 1):
        if row < row_count:
            while y < vertical.spans[row, SPAN_STOP]:
                out_row = gradients[get_slot(gradients, y)]
                _compute_gradient_row(planes, y, size, grid_width, out_row)
                y += 1
            _accumulate_bins(gradients, vertical, row, grid_width, buffers.column_sums)
            push_histogram_row(buffers, horizontal, row)
        if row > start:
            _normalize_row(buffers, row - 1, row_count)
            out = cells[(row - 1) % len(cells)]
            encode_cells(buffers.features, encoding, buffers.column_count, out)


@inline_function
def _find_nearest_bin(dx: Vector, dy: Vector) -> Vector:
    """Return the signed bin, from 0 to 17. A vertical gradient is a tie, and gets 4 or 13."""
    offset = splat(np.float32(0))  # in bins from the horizontal axis
    for slope in _BOUNDARY_SLOPES:
        offset = where(abs(dy) > abs(dx) * slope, offset + 1, offset)
    up_right = where(offset > 0, _SIGNED_BIN_COUNT - offset, offset)
    upward = where(dx > 0, up_right, UNSIGNED_BIN_COUNT + offset)
    downward = where(dx < 0, UNSIGNED_BIN_COUNT - offset, offset)
    return where(dy < 0, upward, downward)


@inline_function
def _compute_gradient_row(
    planes: Float32Array, y: int, size: Size, grid_width: int, out: Float32Array
) -> None:
    """Compute each pixel's gradient in the color where its magnitude is largest.

    The last interior row and column are replicated to the edge of the cell grid.
    """
    height, width = size
    y = max(min(y, height - 2), min(1, height - 1))
    above = planes[max(y - 1, 0) % len(planes)]
    row = planes[y % len(planes)]
    below = planes[min(y + 1, height - 1) % len(planes)]
    for column in range(1, max(width - 1, 2), LANES):
        x = min(column, row.shape[1] - LANES - 1)
        max_square = best_dx = best_dy = splat(np.float32(0))
        for plane in range(3):
            dx = load(row, (plane, x + 1)) - load(row, (plane, x - 1))
            dy = load(below, (plane, x)) - load(above, (plane, x))
            square = fma(dx, dx, dy * dy)
            is_larger = square > max_square
            max_square = where(is_larger, square, max_square)
            best_dx = where(is_larger, dx, best_dx)
            best_dy = where(is_larger, dy, best_dy)
        store(out, (_MAGNITUDE, x), where(max_square > _MIN_MAGNITUDE**2, sqrt(max_square), 0))
        store(out, (_BIN, x), _find_nearest_bin(best_dx, best_dy))
    for x in range(max(width - 1, 1), grid_width):
        out[_MAGNITUDE, x] = out[_MAGNITUDE, x - 1] if width > 2 else 0
        out[_BIN, x] = out[_BIN, x - 1]


@inline_function
def _accumulate_bins(
    gradients: Float32Array, taps: Taps, cell_row: int, width: int, out: Float32Array
) -> None:
    """Sum the votes for each bin over the pixel rows of `cell_row`, into (bin, pixel column)."""
    start, stop = taps.spans[cell_row, SPAN_START], taps.spans[cell_row, SPAN_STOP]
    for x in range(0, width, LANES):
        for first_bin in range(0, _SIGNED_BIN_COUNT, 6):  # six sums fit in the registers
            sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = splat(np.float32(0))
            for tap in range(stop - start):
                slot = get_slot(gradients, start + tap)
                vote = load(gradients, (slot, _MAGNITUDE, x)) * taps.weights[cell_row, tap]
                bins = load(gradients, (slot, _BIN, x))
                sum0 = where(bins == first_bin, sum0 + vote, sum0)
                sum1 = where(bins == first_bin + 1, sum1 + vote, sum1)
                sum2 = where(bins == first_bin + 2, sum2 + vote, sum2)
                sum3 = where(bins == first_bin + 3, sum3 + vote, sum3)
                sum4 = where(bins == first_bin + 4, sum4 + vote, sum4)
                sum5 = where(bins == first_bin + 5, sum5 + vote, sum5)
            for offset, total in enumerate((sum0, sum1, sum2, sum3, sum4, sum5)):
                store(out, (first_bin + offset, x), total)


@inline_function
def _normalize_and_clip(votes: Vector, gains: tuple[Vector, ...]) -> tuple[Vector, ...]:
    return (
        minimum(votes * gains[0], _CLIP),
        minimum(votes * gains[1], _CLIP),
        minimum(votes * gains[2], _CLIP),
        minimum(votes * gains[3], _CLIP),
    )


@inline_function
def _sum_blocks(values: tuple[Vector, ...]) -> Vector:
    return (values[0] + values[1] + values[2] + values[3]) * 0.5


@inline_function
def _normalize_row(buffers: HistogramBuffers, row: int, row_count: int) -> None:
    """Fill `buffers.features` from one row of histograms and the energies around it."""
    histograms = buffers.histograms[row % RING_ROWS]
    above = buffers.energies[max(row - 1, 0) % RING_ROWS]
    center = buffers.energies[row % RING_ROWS]
    below = buffers.energies[min(row + 1, row_count - 1) % RING_ROWS]
    out = buffers.features
    for x in range(0, buffers.column_count, LANES):
        gains = (  # in the order of _BLOCKS
            compute_block_gain(center, below, x + 1, _EPSILON),
            compute_block_gain(above, center, x + 1, _EPSILON),
            compute_block_gain(center, below, x, _EPSILON),
            compute_block_gain(above, center, x, _EPSILON),
        )
        energy0 = energy1 = energy2 = energy3 = outside = splat(np.float32(0))
        for bin_index in range(_SIGNED_BIN_COUNT):
            normalized = _normalize_and_clip(load(histograms, (bin_index, x)), gains)
            store(out, (bin_index, x), _sum_blocks(normalized))
            energy0 += normalized[0]
            energy1 += normalized[1]
            energy2 += normalized[2]
            energy3 += normalized[3]
        for bin_index in range(UNSIGNED_BIN_COUNT):
            opposite = load(histograms, (bin_index + UNSIGNED_BIN_COUNT, x))
            normalized = _normalize_and_clip(load(histograms, (bin_index, x)) + opposite, gains)
            store(out, (_SIGNED_BIN_COUNT + bin_index, x), _sum_blocks(normalized))
        for offset, total in enumerate((energy0, energy1, energy2, energy3, outside)):
            store(out, (_FIRST_ENERGY + offset, x), total * _ENERGY_GAIN)
