"""Features of a patch of cells: the mean of a rectangle, or the difference of two such means.

A feature is defined by a pair of equally sized rectangles. For a mean, the second is all zeros.
"""

import numpy as np

from fastpyr.core.channels.acf import MIRRORED_CHANNELS
from fastpyr.core.common.arrays import Array, Float64Array, Int32Array, Size, UInt8Array
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch
from fastpyr.core.pyramid.level_buffers import PLANE_PADDING
from fastpyr.core.trees.integral_images import (
    BOTTOM_RIGHT,
    MAX_RECTANGLE_AREA,
    compute_rectangle_areas,
    get_corner_coordinates,
    integrate_planes,
)
from fastpyr.errors import InputError

_MIN_SIDE, _MAX_SIDE = 2, 12  # of a random rectangle, in cells
_NEIGHBOR_STEPS = np.array([(1, 0), (0, 1), (0, 1), (1, 1), (1, -1)])  # (y, x), in rectangle sizes
_GAIN, _OFFSET = range(2)  # the columns that map a sum to a byte
_PATCH_CELLS = ScratchKey()
_PATCH_SUMS = ScratchKey()


def make_mean_pairs(rectangles: Array) -> Int32Array:
    """Return the rectangle pairs whose features are the means of `rectangles`."""
    return np.stack([rectangles, np.zeros_like(rectangles)], axis=1).astype(np.int32)


def check_rectangle_pairs(pairs: Int32Array, shape: tuple[int, int, int]) -> None:
    """Raise `InputError` unless `pairs` can be evaluated on patches of `shape`."""
    if pairs.shape[1:] != (2, 5) or pairs.dtype != np.int32:
        raise InputError(
            f"rectangle pairs must be int32 of shape (n, 2, 5); got {pairs.dtype} {pairs.shape}"
        )
    channels, rows, columns = shape
    if not ((pairs >= 0) & (pairs <= (channels - 1, rows, columns, rows, columns))).all():
        raise InputError(f"the model's rectangles must lie inside its window of shape {shape}")
    areas = compute_rectangle_areas(pairs[:, 0])
    if not ((areas > 0) & (areas <= MAX_RECTANGLE_AREA)).all():
        raise InputError(
            f"rectangle areas must be in [1, {MAX_RECTANGLE_AREA}] cells; "
            f"got {areas.min()} to {areas.max()}"
        )


def make_grid_pairs(channels: int, shape: Size, side: int) -> Int32Array:
    """Return the pairs for the mean of every square of a grid, in each channel."""
    channel, y, x = np.indices((channels, shape[0] // side, shape[1] // side)).reshape(3, -1)
    squares = np.column_stack([channel, y * side, x * side, (y + 1) * side, (x + 1) * side])
    return make_mean_pairs(squares)


def sample_rectangle_pairs(
    channels: int, shape: Size, count: int, rng: np.random.Generator
) -> Int32Array:
    """Sample up to `count` distinct pairs.

    The second rectangle is absent, adjacent, in the same row or anywhere, with equal probability.
    """
    sizes = np.rint(_MIN_SIDE * (_MAX_SIDE / _MIN_SIDE) ** rng.random((count, 2))).astype(int)
    position_counts = np.maximum(np.subtract(shape, sizes), 0) + 1
    first_starts, random_starts = rng.integers(position_counts, size=(2, count, 2))
    steps = _NEIGHBOR_STEPS[rng.integers(len(_NEIGHBOR_STEPS), size=count)]
    choices = [
        first_starts,
        first_starts + steps * sizes,
        np.column_stack([first_starts[:, 0], random_starts[:, 1]]),
        random_starts,
    ]
    second_starts = np.choose(rng.integers(len(choices), size=(count, 1)), choices)
    channel = rng.integers(channels, size=count)
    first = np.column_stack([channel, first_starts, first_starts + sizes])
    second = np.column_stack([channel, second_starts, second_starts + sizes])
    second[(first_starts == second_starts).all(axis=1)] = 0
    pairs = np.stack([first, second], axis=1)
    is_inside = (pairs >= 0).all(axis=(1, 2)) & (pairs[..., BOTTOM_RIGHT] <= shape).all(axis=(1, 2))
    return np.unique(pairs[is_inside], axis=0).astype(np.int32)


def mirror_rectangle_pairs(pairs: Int32Array, columns: int) -> Int32Array:
    """Return the pairs that give the same values on the ACF channels of the mirrored image."""
    channel, top, left, bottom, right = np.moveaxis(pairs, -1, 0)
    mirrored = [np.take(MIRRORED_CHANNELS, channel), top, columns - right, bottom, columns - left]
    is_present = pairs.any(axis=-1, keepdims=True)
    return np.where(is_present, np.stack(mirrored, axis=-1), 0).astype(np.int32)


class RectangleFeatures:
    """Evaluates rectangle pairs on patches of one (channels, rows, columns) shape."""

    def __init__(self, pairs: Int32Array, shape: tuple[int, int, int]) -> None:
        _, rows, columns = shape
        self._shape = shape
        self._plane_size = (rows + 1) * (columns + 1) + PLANE_PADDING
        channel, y, x = get_corner_coordinates(pairs.reshape(-1, 5))
        offsets = channel * self._plane_size + y * (columns + 1) + x
        self._corner_offsets = offsets.astype(np.uint32).reshape(-1, 8)
        areas = compute_rectangle_areas(pairs[:, 0])
        is_difference = pairs[:, 1].any(axis=1)
        # Adding 0.5 to the sum keeps an integer quotient from rounding to just below itself.
        self._encoding = np.column_stack([1 / areas, 0.5 / areas + 128 * is_difference])

    def evaluate(self, patches: UInt8Array) -> UInt8Array:
        """Return (patch, feature) bytes. A difference is offset by 128 and saturates."""
        channels, rows, columns = self._shape
        features = np.empty((len(patches), len(self._corner_offsets)), np.uint8)
        planes = get_scratch(_PATCH_CELLS, (channels, rows * columns + PLANE_PADDING), np.uint8)
        cells = planes[:, :-PLANE_PADDING].reshape(self._shape)
        sums = get_scratch(_PATCH_SUMS, (channels, self._plane_size), np.uint16)
        for patch, out in zip(patches, features, strict=True):
            cells[...] = patch
            integrate_planes(planes, 0, rows, columns, sums, 0)
            _evaluate_pairs(sums.reshape(-1), self._corner_offsets, self._encoding, out)
        return features


@inline_function
def _sum_rectangle(sums: Array, corner_offsets: Array, first_corner: int) -> np.int64:
    top_left = sums[corner_offsets[first_corner]]
    top_right = sums[corner_offsets[first_corner + 1]]
    bottom_left = sums[corner_offsets[first_corner + 2]]
    bottom_right = sums[corner_offsets[first_corner + 3]]
    return np.int64(np.uint16(top_left - top_right - bottom_left + bottom_right))


@kernel
def _evaluate_pairs(
    sums: Array, corner_offsets: Array, encoding: Float64Array, out: UInt8Array
) -> None:
    for feature in range(len(out)):
        offsets = corner_offsets[feature]
        difference = _sum_rectangle(sums, offsets, 0) - _sum_rectangle(sums, offsets, 4)
        value = difference * encoding[feature, _GAIN] + encoding[feature, _OFFSET]
        out[feature] = min(max(int(value), 0), 255)
