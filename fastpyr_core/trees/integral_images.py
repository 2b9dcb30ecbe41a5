"""Integral images in 16 bits. They wrap around, which leaves sums below 65,536 exact."""

import numpy as np

from fastpyr.core.common.arrays import Int32Array, UInt8Array, UInt16Array
from fastpyr.core.kernels.compilation import kernel
from fastpyr.core.kernels.scratch import ScratchKey
from fastpyr.core.kernels.simd import convert, load, shift_lanes, splat, store
from fastpyr.core.pyramid.level_buffers import LevelBuffer, LevelBufferLayout

MAX_RECTANGLE_AREA = 256  # this many bytes always sum to less than 65,536
CHANNEL, TOP, LEFT, BOTTOM, RIGHT = range(5)  # a rectangle's columns, in cells
TOP_LEFT = slice(TOP, LEFT + 1)
BOTTOM_RIGHT = slice(BOTTOM, RIGHT + 1)

_VECTOR_LENGTH = 32
_INTEGRAL_BUFFER = ScratchKey()


def integrate_buffer(buffer: LevelBuffer) -> LevelBuffer:
    """Return the integral image of each level, which has one more row and column than the level.

    Entry (y, x) is the sum of the cells above row y and left of column x.
    """
    parts = buffer.parts.tolist()
    layout = LevelBufferLayout.from_shapes(
        (level, top, rows + 1, width + 1) for level, top, rows, width, _ in parts
    )
    sums = layout.get_buffer(_INTEGRAL_BUFFER, len(buffer.planes), np.uint16)
    for (*_, rows, width, start), (*_, sums_start) in zip(parts, sums.parts.tolist(), strict=True):
        integrate_planes(buffer.planes, start, rows, width, sums.planes, sums_start)
    return sums


def get_corner_coordinates(rectangles: Int32Array) -> Int32Array:
    """Return the channel, y and x of each corner, as (coordinate, rectangle, corner)."""
    channels = rectangles[:, [CHANNEL] * 4]
    ys = rectangles[:, [TOP, TOP, BOTTOM, BOTTOM]]
    xs = rectangles[:, [LEFT, RIGHT, LEFT, RIGHT]]
    return np.stack([channels, ys, xs])


def compute_rectangle_areas(rectangles: Int32Array) -> Int32Array:
    sizes = rectangles[:, BOTTOM_RIGHT] - rectangles[:, TOP_LEFT]
    return np.asarray(sizes.prod(axis=1, dtype=np.int32))


@kernel
def integrate_planes(
    planes: UInt8Array, start: int, rows: int, width: int, sums: UInt16Array, sums_start: int
) -> None:
    """Write the integral image of `rows` x `width` cells of each plane to `sums`."""
    for channel in range(len(planes)):
        cells = planes[channel, start:]
        out = sums[channel, sums_start:]
        out[: width + 1] = 0
        for y in range(rows):
            # sum_n holds the sums of n consecutive cells; previous_n is the last step's sum_n.
            prefix_sums = splat(np.uint16(0), _VECTOR_LENGTH)
            previous_1 = previous_2 = previous_4 = previous_8 = previous_16 = prefix_sums
            above = y * (width + 1) + 1
            for x in range(0, width, _VECTOR_LENGTH):
                sum_1 = convert(load(cells, y * width + x, _VECTOR_LENGTH), np.uint16)
                sum_2 = sum_1 + shift_lanes(previous_1, sum_1, 31)
                sum_4 = sum_2 + shift_lanes(previous_2, sum_2, 30)
                sum_8 = sum_4 + shift_lanes(previous_4, sum_4, 28)
                sum_16 = sum_8 + shift_lanes(previous_8, sum_8, 24)
                prefix_sums += sum_16 + shift_lanes(previous_16, sum_16, 16)
                previous_1, previous_2, previous_4 = sum_1, sum_2, sum_4
                previous_8, previous_16 = sum_8, sum_16
                sums_above = load(out, above + x, _VECTOR_LENGTH)
                store(out, above + width + 1 + x, sums_above + prefix_sums)
            out[above + width] = 0
