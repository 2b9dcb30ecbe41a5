"""Histograms of oriented gradients (Dalal and Triggs), and their foveated form (Bileschi)."""

from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from fastpyr.core.channels import gradients
from fastpyr.core.channels.gradients import compute_orientation
from fastpyr.core.common.arrays import Float32Array, UInt8Array
from fastpyr.core.descriptors.batches import (
    TILE_WIDTH,
    transpose_from_lanes,
    transpose_to_lanes,
    validate_windows,
)
from fastpyr.core.descriptors.crops import foveate
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch
from fastpyr.core.kernels.simd import (
    LANES,
    Vector,
    convert,
    floor,
    fma,
    load,
    minimum,
    splat,
    sqrt,
    store,
    where,
)
from fastpyr.errors import InputError

type Norm = Literal["l2-hys", "l1"]

BINS = 9
BLOCK_SIZE = 4 * BINS
_CLIP = 0.2
_NORM_EPSILON = 1.0  # in gray levels; keeps a flat block at zero
_HISTOGRAM_SIZE = BINS * LANES
_FIRST_BINS_SIZE = 8 * LANES  # odd vector lengths compile badly, so 9 bins are 8 + 1
_ORIENTATION_TO_BINS = BINS / gradients.BIN_COUNT

_PIXELS_KEY = ScratchKey()
_VOTES_KEY = ScratchKey()
_BLOCKS_KEY = ScratchKey()


def hog(windows: ArrayLike, cell: int = 8, norm: Norm = "l2-hys") -> Float32Array:
    """Return a row of HoG values for each grayscale window.

    The order is block row, block column, cell row, cell column, bin. Blocks are 2 x 2 cells, one
    cell apart. Pixels beyond the last whole cell are ignored.
    """
    if norm not in ("l2-hys", "l1"):
        raise InputError(f"norm must be 'l2-hys' or 'l1'; got {norm!r}")
    if not (isinstance(cell, int | np.integer) and cell >= 2):
        raise InputError(f"cell must be an integer of at least 2; got {cell!r}")
    batch = validate_windows(windows, 2 * cell)
    window_count, height, width = batch.shape
    block_rows, block_columns = height // cell - 1, width // cell - 1
    out = np.empty((window_count, block_rows, block_columns * BLOCK_SIZE), np.float32)
    _compute_hog(
        batch.reshape(window_count, height * width),
        _compute_cell_weights(cell),
        norm == "l1",
        get_scratch(_PIXELS_KEY, (height, width * LANES), np.uint8),
        get_scratch(_VOTES_KEY, (width, _HISTOGRAM_SIZE)),
        get_scratch(_BLOCKS_KEY, (2, (block_columns * BLOCK_SIZE + TILE_WIDTH) * LANES)),
        out,
    )
    return out.reshape(window_count, block_rows * block_columns * BLOCK_SIZE)


def fhog(image: UInt8Array, boxes: ArrayLike) -> Float32Array:
    """Return the 2,592 foveated HoG values of each box of an RGB or grayscale image."""
    return compute_stack_fhog(foveate(image, boxes))


def compute_stack_fhog(stacks: UInt8Array) -> Float32Array:
    """Return the L1-normalized HoG of each view from `foveate`, narrowest first."""
    count, views, height, width = stacks.shape
    values = hog(stacks.reshape(-1, height, width), norm="l1")
    return values.reshape(count, views * values.shape[1])


@cache
def _compute_cell_weights(cell: int) -> Float32Array:
    """Return the weight of each pixel along one axis in each of a block's two cells.

    It is the linear interpolation weight times a Gaussian of half the block's width.
    """
    positions = (np.arange(2 * cell) + 0.5) / cell - 1
    linear_weights = np.maximum(0, 1 - abs(positions - np.array([[-0.5], [0.5]])))
    return np.asarray(linear_weights * np.exp(-(positions**2) / 2), np.float32)


@inline_function
def _load_pixel(pixels: UInt8Array, y: int, x: int) -> Vector:
    return convert(load(pixels, (y, x * LANES)), np.float32)


@inline_function
def _compute_row_votes(pixels: UInt8Array, y: int, votes: Float32Array) -> None:
    """Split each gradient magnitude between the two nearest bins (10, 30, ... degrees)."""
    y_above = max(y - 1, 0)
    y_below = min(y + 1, len(pixels) - 1)
    last_x = len(votes) - 1
    for x in range(len(votes)):
        dx = _load_pixel(pixels, y, min(x + 1, last_x)) - _load_pixel(pixels, y, max(x - 1, 0))
        dy = _load_pixel(pixels, y_below, x) - _load_pixel(pixels, y_above, x)
        magnitude = sqrt(fma(dx, dx, dy * dy))
        angle = fma(compute_orientation(dx, dy), _ORIENTATION_TO_BINS, -0.5)
        lower = floor(angle)
        to_upper = magnitude * (angle - lower)
        to_lower = magnitude - to_upper
        lower = where(lower < 0, BINS - 1, lower)
        for bin_index in range(BINS):
            from_previous_bin = where(lower == (bin_index + BINS - 1) % BINS, to_upper, 0)
            store(
                votes,
                (x, bin_index * LANES),
                where(lower == bin_index, to_lower, from_previous_bin),
            )


@inline_function
def _accumulate_row_votes(
    votes: Float32Array, weights: Float32Array, y: int, block_rows: int, blocks: Float32Array
) -> None:
    """Add a row of votes to the two block rows that contain it. `blocks` is a ring buffer."""
    cell = weights.shape[1] // 2
    first_row, stop_row = max(y // cell - 1, 0), min(y // cell + 1, block_rows)
    for column in range(len(votes) // cell - 1):
        for cell_column in range(2):
            first_bins, last_bin = splat(np.float32(0), _FIRST_BINS_SIZE), splat(np.float32(0))
            for x in range(cell_column * (cell // 2), 2 * cell - (1 - cell_column) * (cell // 2)):
                vote = votes[column * cell + x]
                weight = weights[cell_column, x]
                first_bins = fma(load(vote, 0, _FIRST_BINS_SIZE), weight, first_bins)
                last_bin = fma(load(vote, _FIRST_BINS_SIZE), weight, last_bin)
            for row in range(first_row, stop_row):
                for cell_row in range(2):
                    sums = blocks[row & 1]
                    weight = weights[cell_row, y - row * cell]
                    offset = (4 * column + 2 * cell_row + cell_column) * _HISTOGRAM_SIZE
                    if weight > 0:
                        store(
                            sums,
                            offset,
                            fma(first_bins, weight, load(sums, offset, _FIRST_BINS_SIZE)),
                        )
                        store(
                            sums,
                            offset + _FIRST_BINS_SIZE,
                            fma(last_bin, weight, load(sums, offset + _FIRST_BINS_SIZE)),
                        )


@inline_function
def _normalize_block(
    blocks: Float32Array, start: int, is_l1: bool, epsilon: float, clip: float
) -> None:
    """Scale one block to unit norm, then clip its values at `clip`."""
    total = splat(np.float32(0))
    for offset in range(start, start + BLOCK_SIZE * LANES, LANES):
        value = load(blocks, offset)
        total = total + value if is_l1 else fma(value, value, total)
    gain = 1 / (total + epsilon if is_l1 else sqrt(total + epsilon * epsilon))
    for offset in range(start, start + BLOCK_SIZE * LANES, LANES):
        store(blocks, offset, minimum(load(blocks, offset) * gain, clip))


@kernel
def _compute_hog(
    windows: UInt8Array,
    weights: Float32Array,
    is_l1: bool,
    pixels: UInt8Array,
    votes: Float32Array,
    blocks: Float32Array,
    out: Float32Array,
) -> None:
    cell = weights.shape[1] // 2
    block_rows = out.shape[1]
    for first_window in range(0, len(windows), LANES):
        transpose_to_lanes(windows, first_window, pixels.reshape(-1))
        for cell_row in range(block_rows + 1):
            blocks[cell_row & 1] = 0
            for y in range(cell_row * cell, (cell_row + 1) * cell):
                _compute_row_votes(pixels, y, votes)
                _accumulate_row_votes(votes, weights, y, block_rows, blocks)
            if cell_row:
                finished_row = blocks[(cell_row - 1) & 1]
                for start in range(0, out.shape[2] * LANES, BLOCK_SIZE * LANES):
                    _normalize_block(
                        finished_row, start, is_l1, _NORM_EPSILON, 1.0 if is_l1 else _CLIP
                    )
                    if not is_l1:
                        _normalize_block(finished_row, start, False, 1e-3, 1.0)
                transpose_from_lanes(finished_row, first_window, out[:, cell_row - 1])
