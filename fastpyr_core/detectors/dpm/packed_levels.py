"""Pyramid levels in the layout that filters read: four channels of a cell share one int32."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fastpyr.core.common.arrays import Int32Array, Size, UInt8Array
from fastpyr.core.detectors.dpm.components import CHANNEL_COUNT
from fastpyr.core.kernels.compilation import kernel
from fastpyr.core.kernels.simd import LANES, convert, load, splat, store
from fastpyr.core.pyramid.build import MAX_UNBANDED_PIXELS, Pyramid
from fastpyr.core.pyramid.level_buffers import PART_HEIGHT, PART_LEVEL, PART_OFFSET, PART_TOP
from fastpyr.core.pyramid.spec import Level

CHANNEL_GROUPS = CHANNEL_COUNT // 4

_OUTSIDE_WORD = -(1 << 24)  # the last group of a cell outside the image: only its last byte is set
_BAND_ROWS = 128
_MAX_CACHED_PIXELS = MAX_UNBANDED_PIXELS // 4


class PackedLevel(NamedTuple):
    """A level with a margin of outside cells on each side."""

    words: Int32Array  # (y, channel group, x), flattened
    rows: int
    columns: int
    pitch: int  # the length of the x axis
    margin: Size

    def has_margin(self, margin: Size) -> bool:
        return self.margin[0] >= margin[0] and self.margin[1] >= margin[1]

    def extract_windows(self, y: Int32Array, x: Int32Array, height: int, width: int) -> UInt8Array:
        """Return the windows that start at each y and x, as (..., channel, y, x)."""
        rows = np.clip(y[..., None] + np.arange(height), -1, self.rows) + self.margin[0]
        columns = np.clip(x[..., None] + np.arange(width), -1, self.columns) + self.margin[1]
        offsets = rows[..., None] * CHANNEL_GROUPS * self.pitch + columns[..., None, :]
        group_offsets = self.pitch * np.arange(CHANNEL_GROUPS)
        words: Int32Array = self.words[offsets[..., None] + group_offsets]
        return np.moveaxis(np.ascontiguousarray(words).view(np.uint8), -1, -3)


_level_cache: WeakKeyDictionary[Pyramid, dict[int, PackedLevel]] = WeakKeyDictionary()


def get_packed_level(pyramid: Pyramid, level_index: int, margin: Size) -> PackedLevel:
    """Return a level with at least `margin`. Unless the image is huge, models share the result."""
    cache = _level_cache.setdefault(pyramid, {})
    packed = cache.get(level_index)
    if packed is None or not packed.has_margin(margin):
        if packed is not None:  # keep it usable by the earlier models
            margin = (max(margin[0], packed.margin[0]), max(margin[1], packed.margin[1]))
        level = pyramid.get_level(level_index)
        packed = _allocate_level(level, margin)
        for top in range(0, packed.rows, _BAND_ROWS):
            band = range(top, min(top + _BAND_ROWS, packed.rows))
            _pack_part(*pyramid.render_padded(level, (0, 0), band), 0, packed)
        if _is_cacheable(pyramid):
            cache[level_index] = packed
    return packed


def prefetch_levels(pyramid: Pyramid, levels: tuple[Level, ...], margin: Size) -> None:
    """Fill the cache of `get_packed_level`, with fewer filter plans and kernel calls."""
    cache = _level_cache.setdefault(pyramid, {})
    if cache or not _is_cacheable(pyramid):
        return
    packed = {level.index: _allocate_level(level, margin) for level in levels}
    for parts, planes in pyramid.iterate_level_buffers(levels, (0, 0), window_rows=1):
        for part, level_index in enumerate(parts[:, PART_LEVEL].tolist()):
            _pack_part(parts, planes, part, packed[level_index])
    cache |= packed


def _is_cacheable(pyramid: Pyramid) -> bool:
    return pyramid.size[0] * pyramid.size[1] <= _MAX_CACHED_PIXELS


def _allocate_level(level: Level, margin: Size) -> PackedLevel:
    rows, columns = level.shape
    pitch = (columns + 2 * margin[1]) | 1  # odd, so that adjacent rows use different cache sets
    words = np.empty((rows + 2 * margin[0]) * CHANNEL_GROUPS * pitch + LANES, np.int32)
    return PackedLevel(words, rows, columns, pitch, margin)


@kernel
def _pack_part(parts: Int32Array, planes: UInt8Array, part: int, level: PackedLevel) -> None:
    """Write in ascending order, so that each store may overrun into the next one's words."""
    out, rows, columns, pitch, margin = level
    start = parts[part, PART_TOP]
    stop = start + parts[part, PART_HEIGHT]
    origin = parts[part, PART_OFFSET] - start * columns
    y_start = -margin[0] if start == 0 else start
    y_stop = rows + margin[0] if stop == rows else stop
    for y in range(y_start, y_stop):
        inside_count = columns if 0 <= y < rows else 0
        for group in range(CHANNEL_GROUPS):
            outside = splat(np.int32(_OUTSIDE_WORD if group == CHANNEL_GROUPS - 1 else 0))
            offset = ((y + margin[0]) * CHANNEL_GROUPS + group) * pitch
            for x in range(0, margin[1], LANES):
                store(out, offset + x, outside)
            for x in range(0, inside_count, LANES):
                words = splat(np.int32(0))
                for byte in range(4):
                    values = load(planes, (4 * group + byte, origin + y * columns + x))
                    words |= convert(values, np.int32) << (8 * byte)
                store(out, offset + margin[1] + x, words)
            for x in range(margin[1] + inside_count, pitch, LANES):
                store(out, offset + x, outside)
