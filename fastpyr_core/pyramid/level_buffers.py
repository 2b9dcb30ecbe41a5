"""Padded levels concatenated in one buffer, so that one kernel call processes several."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastpyr.core.channels.base import ChannelType
from fastpyr.core.common.arrays import Array, Int32Array, Size, UInt8Array
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch
from fastpyr.core.kernels.simd import LANE_INDICES, Vector, load, store, where
from fastpyr.core.pyramid.schedule import Level

PLANE_PADDING = 128  # values after each plane, for vectors that start on its last cell
_MAX_BUFFER_CELLS = 50_000  # per channel, so that ten channels fit in the L2 cache
_CAPACITY_STEP = 1024  # so that images of all sizes share a few scratch views
_REPLICATE_BORDER = -1  # as a fill value
_FILL_LANES = 16

# Columns of `parts`. A part is a range of rows of one padded level.
PART_LEVEL = 0  # the level's index
PART_TOP = 1  # the first row, in the padded level
PART_HEIGHT = 2
PART_WIDTH = 3
PART_OFFSET = 4  # of the first cell in each plane


class LevelBufferLayout(NamedTuple):
    """The positions of parts in a level buffer."""

    parts: Int32Array  # (part, column)
    capacity: int  # the length of each plane

    @classmethod
    def from_shapes(cls, shapes: Iterable[Sequence[int]]) -> LevelBufferLayout:
        """Concatenate parts, each given as (level index, top, height, width)."""
        parts = []
        offset = 0
        for index, top, height, width in shapes:
            parts.append((index, top, height, width, offset))
            offset += height * width
        capacity = (offset // _CAPACITY_STEP + 1) * _CAPACITY_STEP + PLANE_PADDING
        return cls(np.array(parts, np.int32), capacity)

    def get_buffer(
        self, key: ScratchKey, channel_count: int, dtype: DTypeLike = np.uint8
    ) -> LevelBuffer:
        """Return an uninitialized level buffer in the scratch memory of `key`."""
        return LevelBuffer(self.parts, get_scratch(key, (channel_count, self.capacity), dtype))


class LevelBuffer(NamedTuple):
    """Parts of levels in scratch memory, which the next buffer with the same key overwrites."""

    parts: Int32Array  # (part, column)
    planes: Array  # (channel, cell)

    def split(self) -> list[LevelBuffer]:
        """Return a buffer for each part, on the same memory."""
        return [LevelBuffer(part[None], self.planes) for part in self.parts]

    def get_values(self, part: int = 0) -> Array:
        """Return a view of one part, as (channel, row, column)."""
        height, width, offset = self.parts[part, PART_HEIGHT:].tolist()
        cells = self.planes[:, offset : offset + height * width]
        return cells.reshape(len(self.planes), height, width)


def plan_band_layout(level: Level, pad: Size, rows: range) -> LevelBufferLayout:
    """Return the layout for `rows` of one padded level."""
    return LevelBufferLayout.from_shapes(
        [(level.index, rows.start, len(rows), level.shape[1] + 2 * pad[1])]
    )


@lru_cache(maxsize=2048)
def plan_layouts(
    levels: tuple[Level, ...], pad: Size
) -> list[tuple[tuple[Level, ...], LevelBufferLayout]]:
    """Partition whole levels into buffers."""
    groups: list[dict[Level, tuple[int, ...]]] = []
    cell_count = 0
    for level in levels:
        height = level.shape[0] + 2 * pad[0]
        width = level.shape[1] + 2 * pad[1]
        if not groups or cell_count + height * width > _MAX_BUFFER_CELLS:
            groups.append({})
            cell_count = 0
        groups[-1][level] = (level.index, 0, height, width)
        cell_count += height * width
    return [(tuple(group), LevelBufferLayout.from_shapes(group.values())) for group in groups]


def encode_fill_values(channel_type: ChannelType) -> Int32Array:
    """Return each channel's padding value for `fill_padding`."""
    fill_values = np.full(len(channel_type.channels), _REPLICATE_BORDER, np.int32)
    for index, channel in enumerate(channel_type.channels):
        if channel.fill_value is not None:
            value = (channel.fill_value - channel.low) / channel_type.steps[index]
            fill_values[index] = np.clip(np.floor(value + 0.5), 0, 255)
    return fill_values


@kernel
def fill_padding(
    planes: UInt8Array,
    part: Int32Array,
    start: int,
    stop: int,
    margin: int,
    fill_values: Int32Array,
) -> None:
    """Fill `margin` columns at both sides of `part`, and its rows outside `start` to `stop`."""
    height, width = part[PART_HEIGHT], part[PART_WIDTH]
    for channel in range(len(planes)):
        plane = planes[channel, part[PART_OFFSET] :]
        if fill_values[channel] == _REPLICATE_BORDER:
            _pad_by_replication(plane, height, width, start, stop, margin)
        else:
            value = np.uint8(fill_values[channel])
            _pad_with_constant(plane, height, width, start, stop, margin, value)


@inline_function
def _pad_with_constant(
    plane: UInt8Array, height: int, width: int, start: int, stop: int, margin: int, value: np.uint8
) -> None:
    plane[: start * width + margin] = value
    for x in range(0, 2 * margin, _FILL_LANES):  # a right margin, and the next row's left margin
        mask = load(LANE_INDICES, 0, _FILL_LANES) < 2 * margin - x
        for y in range(start + 1, stop):
            _fill_lanes(plane, y * width - margin + x, mask, value)
    plane[stop * width - margin : height * width] = value


@inline_function
def _pad_by_replication(
    plane: UInt8Array, height: int, width: int, start: int, stop: int, margin: int
) -> None:
    # Unsigned indices avoid Numba's check for negative ones.
    for x in range(0, margin, _FILL_LANES):
        mask = load(LANE_INDICES, 0, _FILL_LANES) < margin - x
        for y in range(start, stop):
            left = y * width
            _fill_lanes(plane, left + x, mask, plane[np.uint64(left + margin)])
        for y in range(start, stop):
            right = (y + 1) * width - margin
            _fill_lanes(plane, right + x, mask, plane[np.uint64(right - 1)])
    for y in range(height):
        if not start <= y < stop:
            row = plane[y * width :]
            border_row = plane[min(max(y, start), stop - 1) * width :]
            for x in range(width):
                row[x] = border_row[x]


@inline_function
def _fill_lanes(plane: UInt8Array, offset: int, mask: Vector, value: np.uint8) -> None:
    store(plane, offset, where(mask, value, load(plane, offset, _FILL_LANES)))
