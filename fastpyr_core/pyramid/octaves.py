"""The cells of an image's computed levels, from one pass over its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from math import ceil

import numpy as np

from fastpyr.core.common.arrays import Float32Array, Size, UInt8Array, UInt16Array
from fastpyr.core.imaging.filter_plans import SPAN_STOP, plan_resampling
from fastpyr.core.imaging.filters_float import resample_rows
from fastpyr.core.imaging.rgb import flatten_rgb_rows, halve_rgb
from fastpyr.core.kernels.scratch import ScratchKey, allocate_aligned, get_scratch
from fastpyr.core.kernels.simd import compute_pitch
from fastpyr.core.pyramid.schedule import Level
from fastpyr.core.pyramid.spec import PyramidSpec

BAND_ROWS = 128  # smaller bands recompute more halo rows; larger ones exceed the CPU's cache
_MAX_NARROW_WIDTH = 1024  # narrower images get bands twice as tall
_MAX_NORMAL_WIDTH = 4096  # wider images get bands half as tall

# Parents of the images that are converted from RGB rather than resampled.
_RGB = -1
_HALVED_RGB = -2

_TRANSIENT_RING_KEY = ScratchKey()


@dataclass(slots=True)
class _ScaledImage:
    """The color planes of the image at one size."""

    size: Size
    parent: int  # the index of the image that it is resampled from, or _RGB or _HALVED_RGB
    max_new_rows: int  # per band
    retained_rows: int = 0  # rows from earlier bands that its consumers may still read
    has_children: bool = False
    levels: list[Level] = field(default_factory=list)  # whose cells are computed from it


class _ImagePlan:
    """The scaled images that some computed levels need, parents first, and their ring sizes."""

    def __init__(
        self, spec: PyramidSpec, size: Size, sources: Sequence[Level], band_rows: int
    ) -> None:
        self._schedule = spec.schedule
        self._size = size
        self._band_rows = band_rows
        self.images: list[_ScaledImage] = []
        self.image_indices: dict[int, int] = {}  # by level index
        self.max_new_cell_rows: dict[int, int] = {}  # per band, by level index
        for level in sources:
            image = self.images[self._add_image(level)]
            image.levels.append(level)
            halo = spec.channels.get_halo(level.cell)
            pending_rows = image.size[0] if halo is None else 2 * (halo + level.cell)
            if image.parent != _RGB:  # its rows accumulate until they fill a band
                pending_rows += min(band_rows, BAND_ROWS)
            image.retained_rows = max(image.retained_rows, pending_rows)
            max_rows = image.max_new_rows + pending_rows
            self.max_new_cell_rows[level.index] = max_rows // level.cell + 1

    def _add_image(self, level: Level) -> int:
        """Add the image of `level` and its ancestors if they are missing; return its index."""
        if level.index in self.image_indices:
            return self.image_indices[level.index]
        parent_level = self._schedule.get_parent_index(level.index)
        if parent_level is None:
            index = self._add_root_image(level)
        else:
            index = self._add_image(self._schedule.get_level(self._size, parent_level))
        parent = self.images[index]
        if level.image_size != parent.size:
            stride = parent.size[0] / level.image_size[0]
            parent.has_children = True
            parent.retained_rows = max(parent.retained_rows, ceil(stride) + 2)
            max_new_rows = ceil((parent.max_new_rows + 2) / stride) + 2
            self.images.append(_ScaledImage(level.image_size, index, max_new_rows))
            index = len(self.images) - 1
        self.image_indices[level.index] = index
        return index

    def _add_root_image(self, level: Level) -> int:
        height, width = self._size
        is_halved = self._schedule.halves_rgb and level.index >= self._schedule.per_octave
        if is_halved and min(height, width) > 1:
            root = _ScaledImage((height // 2, width // 2), _HALVED_RGB, self._band_rows // 2 + 1)
        else:
            root = _ScaledImage(self._size, _RGB, self._band_rows)
        for index, image in enumerate(self.images):
            if image.parent == root.parent:
                return index
        self.images.append(root)
        return len(self.images) - 1


_get_image_plan = lru_cache(maxsize=256)(_ImagePlan)


@cache
def _get_ring_key(image_index: int) -> ScratchKey:
    return ScratchKey()


def _choose_band_rows(width: int, halves_rgb: bool) -> int:
    if width <= _MAX_NARROW_WIDTH:
        band_rows = 2 * BAND_ROWS
    elif width <= _MAX_NORMAL_WIDTH:
        band_rows = BAND_ROWS
    else:
        band_rows = BAND_ROWS // 2
    return 2 * band_rows if halves_rgb else band_rows


class CellStream:
    """Computes `cells[level.index]`, a (row, channel, column) ring, for each of `sources`.

    With `retained_rows`, a ring holds only the latest band's rows and that many earlier ones.
    `band_rows` defaults to a height that suits the image's width.
    """

    def __init__(
        self,
        rgb: UInt8Array,
        spec: PyramidSpec,
        sources: Sequence[Level],
        retained_rows: int | None = None,
        band_rows: int | None = None,
    ) -> None:
        self._rgb = rgb
        self._channel_type = spec.channels
        self._band_rows = band_rows or _choose_band_rows(rgb.shape[1], spec.schedule.halves_rgb)
        self._plan = _get_image_plan(spec, rgb.shape[:2], tuple(sources), self._band_rows)
        self.cells: dict[int, UInt16Array] = {}
        self.completed_rows = dict.fromkeys(self._plan.max_new_cell_rows, 0)
        for level in sources:
            capacity = level.shape[0]
            if retained_rows is not None:
                capacity = min(capacity, retained_rows + self._plan.max_new_cell_rows[level.index])
            shape = (capacity, len(spec.channels.cell_encoding), compute_pitch(level.shape[1]))
            self.cells[level.index] = allocate_aligned(shape, np.uint16, zeroed=False)
        self._image_rings: list[Float32Array] = []
        self._completed_image_rows = [0] * len(self._plan.images)
        for index, image in enumerate(self._plan.images):
            capacity = min(image.size[0], image.max_new_rows + image.retained_rows)
            shape = (capacity, spec.channels.plane_count, compute_pitch(image.size[1]))
            if retained_rows is None:
                # In a single band, an image with no children is dead once its cells are computed.
                is_transient = len(rgb) <= self._band_rows and not image.has_children
                key = _TRANSIENT_RING_KEY if is_transient else _get_ring_key(index)
                self._image_rings.append(get_scratch(key, shape))
            else:  # the caller may compute another pyramid between two bands
                self._image_rings.append(allocate_aligned(shape, np.float32))

    def iterate_bands(self) -> Iterator[None]:
        """Process the image from top to bottom, yielding after each band."""
        height = len(self._rgb)
        for top in range(0, height, self._band_rows):
            for index, image in enumerate(self._plan.images):
                self._advance_image(index, min(top + self._band_rows, height))
                for level in image.levels:
                    self._advance_cells(level)
            yield

    def compute_all_cells(self) -> dict[int, UInt16Array]:
        for _ in self.iterate_bands():
            pass
        return self.cells

    def _advance_image(self, index: int, rgb_stop: int) -> None:
        """Compute the rows of one image that depend only on the RGB rows before `rgb_stop`."""
        image = self._plan.images[index]
        ring = self._image_rings[index]
        start = self._completed_image_rows[index]
        if image.parent == _RGB:
            stop = rgb_stop
            self._channel_type.convert_colors(flatten_rgb_rows(self._rgb[start:stop]), start, ring)
        elif image.parent == _HALVED_RGB:
            stop = rgb_stop // 2
            if stop > start:
                band = halve_rgb(self._rgb[2 * start : 2 * stop])
                self._channel_type.convert_colors(flatten_rgb_rows(band), start, ring)
        else:
            parent_size = self._plan.images[image.parent].size
            parent_rows = self._completed_image_rows[image.parent]
            stop = image.size[0]
            if parent_rows < parent_size[0]:
                spans = plan_resampling(parent_size[0], image.size[0]).spans
                stop = int(spans[:, SPAN_STOP].searchsorted(parent_rows, "right"))
            if stop > start:
                parent_ring = self._image_rings[image.parent]
                resample_rows(parent_ring, parent_size, ring, image.size, range(start, stop))
        self._completed_image_rows[index] = stop

    def _advance_cells(self, level: Level) -> None:
        """Compute the cell rows whose pixels are available, once those fill a band."""
        image_index = self._plan.image_indices[level.index]
        size = self._plan.images[image_index].size
        image_rows = self._completed_image_rows[image_index]
        start = self.completed_rows[level.index]
        stop = level.shape[0]
        if image_rows < size[0]:
            halo = self._channel_type.get_halo(level.cell)
            if halo is None or image_rows - start * level.cell < min(self._band_rows, BAND_ROWS):
                return
            stop = min((image_rows - halo) // level.cell, stop)
        if stop > start:
            ring = self._image_rings[image_index]
            cells = self.cells[level.index]
            self._channel_type.compute_cells(ring, size, level.cell, range(start, stop), cells)
            self.completed_rows[level.index] = stop
