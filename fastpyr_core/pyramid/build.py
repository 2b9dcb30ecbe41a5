"""The feature pyramid of one image."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from math import ceil, prod
from operator import attrgetter
from typing import Self

import numpy as np

from fastpyr.core.channels.registry import ChannelsLike, resolve_channels
from fastpyr.core.common.arrays import (
    Float32Array,
    Size,
    UInt8Array,
    UInt16Array,
)
from fastpyr.core.imaging.image_source import ImageSource, to_image_source
from fastpyr.core.imaging.rgb import validate_rgb
from fastpyr.core.kernels.scratch import ScratchKey
from fastpyr.core.kernels.simd import compute_pitch
from fastpyr.core.pyramid.acf_schedule import AcfSchedule
from fastpyr.core.pyramid.grid_cells import GridCellStream
from fastpyr.core.pyramid.grid_render import GridRenderer
from fastpyr.core.pyramid.level_buffers import (
    PART_TOP,
    LevelBuffer,
    LevelBufferLayout,
    fill_padding,
    plan_band_layout,
    plan_layouts,
)
from fastpyr.core.pyramid.octaves import CellStream
from fastpyr.core.pyramid.render import LevelRenderer, TapRenderer
from fastpyr.core.pyramid.schedule import Level
from fastpyr.core.pyramid.spec import LevelRange, PyramidSpec
from fastpyr.errors import InputError

MAX_UNBANDED_PIXELS = 12_000_000  # above this in the finest level, levels are rendered in bands
RENDER_BAND_ROWS = 192  # the new rows of a level in each such band
_FILTER_HALO_ROWS = 4  # the rows beyond a band that smoothing or resampling reads
_MAX_UPSAMPLED_OCTAVES = 4
_LEVEL_BUFFER_KEY = ScratchKey()
_get_source_index = attrgetter("source_index")


# glibc keeps free memory up to twice the largest block freed so far. Without this block, it returns
# a 1920x1080 image's arrays to the system, and the next image's page faults add half to its time.
np.empty(16 << 20, np.uint8)


@lru_cache(maxsize=64)
def _get_renderer(spec: PyramidSpec) -> LevelRenderer:
    return GridRenderer(spec) if spec.reads_planes else TapRenderer(spec)


@lru_cache(maxsize=256)
def _plan_pyramid(
    size: Size, spec: PyramidSpec, level_range: LevelRange
) -> tuple[tuple[Level, ...], Mapping[int, Level], LevelRenderer]:
    """Return all per-size constants from one cache lookup, because hashing `spec` is slow."""
    return (
        spec.get_levels(size, level_range),
        {level.index: level for level in spec.get_source_levels(size, level_range)},
        _get_renderer(spec),
    )


def is_banded(levels: Sequence[Level]) -> bool:
    """Return whether `levels` are too large to be rendered whole."""
    return bool(levels) and prod(levels[0].image_size) > MAX_UNBANDED_PIXELS


class Pyramid:
    """The 8-bit channels of one image at many scales, computed on demand.

    `pyramid[index]` is a level as float32 of shape (channel, y, x), and `pyramid.values(index)` is
    the same level as uint8. Level 0 has scale 1; negative levels are upsampled.

    Attributes
    ----------
    levels : tuple of Level
        Each level's `index`, `scale`, `shape` in cells and `computed` flag, finest first.
    size : tuple of int
        The image's height and width.
    spec : PyramidSpec
        The channel type, scale schedule and lambdas.
    """

    def __init__(self, size: Size, spec: PyramidSpec, level_range: LevelRange) -> None:
        self.size = size
        self.spec = spec
        self.level_range = level_range
        self.levels, self._sources, self._renderer = _plan_pyramid(size, spec, level_range)
        # Set by a store's reader.
        self.fetch_pixels: Callable[[], UInt8Array | ImageSource] | None = None
        self._image: ImageSource | None = None
        self._cells: Mapping[int, UInt16Array] = {}  # (row, channel, column), by level index
        self._stored_levels: Mapping[int, UInt8Array] = {}

    @classmethod
    def from_image(
        cls, image: UInt8Array | ImageSource, spec: PyramidSpec, level_range: LevelRange
    ) -> Self:
        """Wrap `image` without copying it. It must not change before the first level is read."""
        source = to_image_source(image)
        pyramid = cls(source.size, spec, level_range)
        pyramid._image = source
        return pyramid

    @classmethod
    def from_cells(
        cls,
        size: Size,
        spec: PyramidSpec,
        level_range: LevelRange,
        cells: Mapping[int, UInt16Array],
    ) -> Self:
        """Create a pyramid from the result of `get_cells` for each source level."""
        pyramid = cls(size, spec, level_range)
        rings = {}
        for index, level in pyramid._sources.items():
            rows, columns = level.shape
            rings[index] = np.zeros(
                (rows, len(spec.channels.channels), compute_pitch(columns)), np.uint16
            )
            rings[index][:, :, :columns] = cells[index].transpose(1, 0, 2)
        pyramid._cells = rings
        return pyramid

    @classmethod
    def from_levels(
        cls,
        size: Size,
        spec: PyramidSpec,
        level_range: LevelRange,
        values: Mapping[int, UInt8Array],
    ) -> Self:
        """Create a pyramid from the result of `values` for each level."""
        pyramid = cls(size, spec, level_range)
        pyramid._stored_levels = values
        return pyramid

    def __len__(self) -> int:
        return len(self.levels)

    def __repr__(self) -> str:
        computed_count = sum(level.computed for level in self.levels)
        return (
            f"<Pyramid of a {self.size[1]}x{self.size[0]} image: {len(self)} levels of "
            f"{self.spec.channels} channels, {computed_count} computed>"
        )

    def __getitem__(self, index: int) -> Float32Array:
        """Return a level as (channel, y, x), in the channels' own units."""
        steps = self.spec.channels.steps[:, None, None]
        lows = self.spec.channels.lows[:, None, None]
        return (self.values(index) * steps + lows).astype(np.float32)

    def __iter__(self) -> Iterator[Float32Array]:
        return (self[level.index] for level in self.levels)

    def get_level(self, index: int) -> Level:
        for level in self.levels:
            if level.index == index:
                return level
        indices = [level.index for level in self.levels]
        raise IndexError(f"level index must be one of {indices}; got {index}")

    def get_image(self) -> ImageSource:
        """Return the image, for rescorers."""
        if self._image is not None:
            return self._image
        if self.fetch_pixels is None:
            raise InputError("this model needs the image's pixels, and the pyramid has none")
        return to_image_source(self.fetch_pixels())

    def get_pixels(self) -> UInt8Array:
        """Return the full-size RGB image."""
        return self.get_image().get_rgb()

    def release_image(self) -> None:
        """Compute the cells that all levels derive from, and drop the reference to the image."""
        if self.levels:
            self._get_all_cells()
        self._image = None

    def get_cells(self, index: int) -> UInt16Array:
        """Return the unsmoothed cells of a computed level, as (channel, y, x)."""
        column_count = self._sources[index].shape[1]
        return self._get_all_cells()[index][:, :, :column_count].transpose(1, 0, 2)

    def values(self, index: int, out: UInt8Array | None = None) -> UInt8Array:
        """Return a level as uint8 of shape (channel, y, x), in `out` if it is given."""
        values = self.render_padded(self.get_level(index), (0, 0)).get_values()
        if out is None:
            return values.copy()
        out[...] = values
        return out

    def render_padded(self, level: Level, pad: Size, rows: range | None = None) -> LevelBuffer:
        """Render `level`, or `rows` of it, with `pad` cells around it, into scratch memory."""
        if rows is None:
            [(_, layout)] = plan_layouts((level,), pad)
        else:
            layout = plan_band_layout(level, pad, rows)
        return self._fill_buffer((level,), layout, pad, self._get_all_cells())

    def iterate_level_buffers(
        self, levels: tuple[Level, ...], pad: Size, window_rows: int
    ) -> Iterator[LevelBuffer]:
        """Yield buffers such that each window of `window_rows` rows is inside exactly one part.

        A very large image is processed in bands, so that no level is ever in memory whole.
        """
        if is_banded(levels) and self._image is not None and not self._cells:
            yield from self._iterate_bands(levels, pad, window_rows)
            return
        for group, layout in plan_layouts(levels, pad):
            yield self._fill_buffer(group, layout, pad, self._get_all_cells())

    def _iterate_bands(
        self, levels: tuple[Level, ...], pad: Size, window_rows: int
    ) -> Iterator[LevelBuffer]:
        sources = {level.source_index: self._sources[level.source_index] for level in levels}
        max_stride = max(sources[level.source_index].shape[0] / level.shape[0] for level in levels)
        band_rows = RENDER_BAND_ROWS + window_rows + _FILTER_HALO_ROWS
        retained_rows = ceil(band_rows * max_stride) + _FILTER_HALO_ROWS
        stream = self._open_stream(sources, retained_rows)
        next_tops = dict.fromkeys(levels, 0)
        for _ in stream.iterate_bands():
            for level, top in list(next_tops.items()):
                source_rows = stream.completed_rows[level.source_index]
                available_rows = self._renderer.count_renderable_rows(
                    sources[level.source_index], level, source_rows
                )
                is_last_band = available_rows == level.shape[0]
                stop = available_rows + (2 * pad[0] if is_last_band else pad[0])
                if is_last_band or stop - top >= RENDER_BAND_ROWS + window_rows:
                    layout = plan_band_layout(level, pad, range(top, stop))
                    yield self._fill_buffer((level,), layout, pad, stream.cells)
                    next_tops[level] = stop - window_rows + 1
                if is_last_band:
                    del next_tops[level]

    def _open_stream(
        self, sources: Mapping[int, Level], retained_rows: int | None = None
    ) -> CellStream | GridCellStream:
        image = self.get_image()
        levels = list(sources.values())
        if self.spec.reads_planes:
            return GridCellStream(image, self.spec, levels, retained_rows)
        return CellStream(image.get_rgb(), self.spec, levels, retained_rows)

    def _get_all_cells(self) -> Mapping[int, UInt16Array]:
        if not self._cells and self._image is not None:
            self._cells = self._open_stream(self._sources).compute_all_cells()
        return self._cells

    def _fill_buffer(
        self,
        levels: tuple[Level, ...],
        layout: LevelBufferLayout,
        pad: Size,
        cells: Mapping[int, UInt16Array],
    ) -> LevelBuffer:
        buffer = layout.get_buffer(_LEVEL_BUFFER_KEY, len(self._renderer.fill_values))
        if self._stored_levels:
            for part, level in enumerate(levels):
                self._copy_stored_level(level, pad, buffer, part)
            return buffer
        start = 0
        for index, siblings in groupby(levels, _get_source_index):
            group = tuple(siblings)
            section = LevelBuffer(buffer.parts[start : start + len(group)], buffer.planes)
            self._renderer.render_levels(cells[index], self._sources[index], group, pad, section)
            start += len(group)
        return buffer

    def _copy_stored_level(self, level: Level, pad: Size, buffer: LevelBuffer, part: int) -> None:
        out = buffer.get_values(part)
        _, height, width = out.shape
        top = int(buffer.parts[part, PART_TOP]) - pad[0]  # in the unpadded level
        values = self._stored_levels[level.index][:, max(top, 0) : top + height]
        start = max(-top, 0)
        stop = start + values.shape[1]
        out[:, start:stop, pad[1] : width - pad[1]] = values
        fill_values = self._renderer.fill_values
        fill_padding(buffer.planes, buffer.parts[part], start, stop, pad[1], fill_values)


def pyramid(
    rgb: UInt8Array,
    *,
    channels: ChannelsLike = "acf",
    cell: int = 4,
    scales_per_octave: int = 8,
    approximated: int | None = None,
    upsampled_octaves: int = 0,
    lambdas: Sequence[float] | None = None,
    exact: bool = False,
    smallest: tuple[float, float] = (16, 16),
) -> Pyramid:
    """Return the feature pyramid of an image.

    Parameters
    ----------
    rgb : ndarray
        A uint8 RGB image of shape (height, width, 3).
    channels : str, ChannelType or a list of them, default "acf"
        A channel type's name, names joined by `+`, or the result of `fastpyr.channel`.
    cell : int, default 4
        The side of a cell, in pixels.
    scales_per_octave : int, default 8
        The number of levels from one scale to half that scale.
    approximated : int, optional
        The number of levels between two computed ones. Defaults to `scales_per_octave - 1`.
    upsampled_octaves : int, default 0
        The number of octaves above scale 1, from 0 to 4.
    lambdas : sequence of float, optional
        The power-law exponent of each group of channels. Defaults to the channel type's own.
    exact : bool, default False
        Compute every level from pixels. Equivalent to `approximated=0`.
    smallest : tuple of float, default (16, 16)
        The minimum height and width of the last level's image, in pixels.

    Returns
    -------
    Pyramid
        `levels` describes the levels, and `pyramid[index]` is one as (channel, y, x) float32.

    Examples
    --------
    >>> pyramid = fastpyr.pyramid(np.zeros((480, 640, 3), np.uint8))
    >>> pyramid[0].shape
    (10, 120, 160)
    """
    if not 0 <= upsampled_octaves <= _MAX_UPSAMPLED_OCTAVES:
        raise InputError(
            f"upsampled_octaves must be from 0 to {_MAX_UPSAMPLED_OCTAVES}; "
            f"got {upsampled_octaves!r}"
        )
    if min(smallest) <= 0:
        raise InputError(f"smallest must be a positive height and width; got {smallest!r}")
    if exact and approximated:
        raise InputError(f"approximated must be 0 or None with exact=True; got {approximated!r}")
    if approximated is None:
        approximated = 0 if exact else scales_per_octave - 1
    schedule = AcfSchedule(cell, scales_per_octave, approximated)
    channel_type = resolve_channels(channels)
    lambdas = channel_type.resolve_lambdas(lambdas) if approximated else ()
    spec = PyramidSpec(channel_type, schedule, lambdas)
    level_range = LevelRange(
        -upsampled_octaves * scales_per_octave, None, (smallest[0], smallest[1])
    )
    return Pyramid.from_image(validate_rgb(rgb).copy(), spec, level_range)
