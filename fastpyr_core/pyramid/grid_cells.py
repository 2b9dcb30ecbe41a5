"""The cells of a `GridSchedule`'s computed levels, straight from the image's planes."""

from collections.abc import Iterator, Sequence
from math import ceil

import numpy as np

from fastpyr.core.channels.ycbcr_kernel import compute_ycbcr_cells
from fastpyr.core.common.arrays import UInt16Array
from fastpyr.core.imaging.image_source import ImageSource
from fastpyr.core.kernels.scratch import allocate_aligned
from fastpyr.core.kernels.simd import compute_pitch
from fastpyr.core.pyramid.schedule import Level
from fastpyr.core.pyramid.spec import PyramidSpec

BAND_ROWS = 64  # of the finest level's cells


class GridCellStream:
    """Has the interface of `octaves.CellStream`."""

    def __init__(
        self,
        image: ImageSource,
        spec: PyramidSpec,
        sources: Sequence[Level],
        retained_rows: int | None = None,
    ) -> None:
        self._image = image
        self._sources = sources
        self._per_octave = spec.schedule.per_octave
        self.completed_rows = {level.index: 0 for level in sources}
        self.cells: dict[int, UInt16Array] = {}
        for level in sources:
            capacity, column_count = level.shape
            if retained_rows is not None:
                capacity = min(capacity, retained_rows + BAND_ROWS)
            shape = (capacity, len(spec.channels.channels), compute_pitch(column_count))
            self.cells[level.index] = allocate_aligned(shape, np.uint16, zeroed=False)

    def iterate_bands(self) -> Iterator[None]:
        """Process the image from top to bottom, yielding after each band."""
        band_count = ceil(max(level.shape[0] for level in self._sources) / BAND_ROWS)
        for band in range(1, band_count + 1):
            for level in self._sources:
                self._advance_cells(level, level.shape[0] * band // band_count)
            yield

    def compute_all_cells(self) -> dict[int, UInt16Array]:
        for level in self._sources:
            self._advance_cells(level, level.shape[0])
        return self.cells

    def _advance_cells(self, level: Level, stop: int) -> None:
        rows = range(self.completed_rows[level.index], stop)
        if rows:
            octave = level.index // self._per_octave
            planes = self._image.get_planes(1 << max(octave, 0))
            zoom = 1 << max(-octave, 0)
            compute_ycbcr_cells(*planes, zoom, level.shape, rows, self.cells[level.index])
            self.completed_rows[level.index] = stop
