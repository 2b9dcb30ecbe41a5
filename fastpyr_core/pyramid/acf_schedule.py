"""The scales of the ACF toolbox's pyramid."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, floor
from typing import ClassVar

from fastpyr.core.common.arrays import Size
from fastpyr.core.imaging.filter_plans import Taps, plan_stacked_resampling
from fastpyr.core.kernels.compilation import kernel
from fastpyr.core.pyramid.schedule import Level, ScaleSchedule, round_length

_CANDIDATE_COUNT = 100


@dataclass(frozen=True)
class AcfSchedule(ScaleSchedule):
    """Geometrically spaced scales, each adjusted so that both sides are close to whole cells."""

    name: ClassVar[str] = "acf"

    def get_level(self, size: Size, index: int) -> Level:
        cell = self.cell
        scale = _align_scale_to_cells(min(size), max(size), self.get_nominal_scale(index), cell)
        rows = round_length(size[0] * scale / cell)
        columns = round_length(size[1] * scale / cell)
        image_size = (rows * cell, columns * cell)
        return Level(index, scale, (rows, columns), cell, image_size, self.get_source_index(index))

    def get_computed_level(self, size: Size, index: int) -> Level:
        return self.get_level(size, index)

    def plan_taps(self, source: Level, levels: Sequence[Level], axis: int) -> Taps:
        lengths = [level.shape[axis] for level in levels]
        return plan_stacked_resampling(source.shape[axis], lengths, self.smooth)

    def get_parent_index(self, index: int) -> int | None:
        """Below scale 1/2, resample the image two octaves up, or the half-size image.

        The toolbox resamples the original unless the half-size image is exact, at a cost that
        grows with the number of octaves.
        """
        half_index = self.per_octave
        is_fast = self.approximated > 0 or self.per_octave == 1
        if is_fast and index > half_index and self.get_source_index(half_index) == half_index:
            return max(index // self.per_octave - 2, 1) * self.per_octave
        return None

    def get_max_shape(self, size: Size, index: int) -> Size:
        """Cover every image whose short side is at least half that of `size`.

        Alignment moves the short side by up to 3/4 of a cell, and the long side in proportion.
        """
        scale = self.get_nominal_scale(index)
        min_short_cells = max(min(size) * scale / self.cell / 2, 1)
        max_stretch = 1 + 0.75 / min_short_cells
        rows, columns = (ceil(side * scale / self.cell * max_stretch) for side in size)
        return rows, columns


@kernel
def _align_scale_to_cells(short_side: int, long_side: int, scale: float, cell: int) -> float:
    """Search near `scale` for the scale at which both sides are closest to multiples of `cell`."""
    aligned_side = cell * max(int(short_side * scale / cell + 0.5), 1)
    min_scale = (aligned_side - cell / 4) / short_side
    max_scale = (aligned_side + cell / 4) / short_side
    best_scale = min_scale
    min_error = float(cell)
    for step in range(_CANDIDATE_COUNT):
        candidate = step / _CANDIDATE_COUNT * (max_scale - min_scale) + min_scale
        error = 0.0
        for side in short_side * candidate, long_side * candidate:
            error = max(error, abs(side - cell * floor(side / cell + 0.5)))
        if error < min_error:
            best_scale = candidate
            min_error = error
    return best_scale
