"""The scales of Felzenszwalb's pyramid, which uses smaller cells in place of upsampling."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import ClassVar

from fastpyr.core.common.arrays import Float32Array, Int32Array, Size
from fastpyr.core.imaging.filter_plans import (
    SPAN_START,
    SPAN_STOP,
    Taps,
    allocate_taps,
    round_up_to_lanes,
)
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.pyramid.schedule import Level, ScaleSchedule, round_length
from fastpyr.errors import InputError

BORDER_CELLS = 1  # levels omit the outermost cells, which lack neighbors for block normalization
_SMALL_CELL_OCTAVES = 2  # octaves above scale 1 that halve the cell; further ones upsample
_KEYS_A = -1.0  # the cubic kernel's parameter; the usual -0.5 loses too much contrast
_CUBIC_TAP_COUNT = 4


@dataclass(frozen=True)
class DpmSchedule(ScaleSchedule):
    """Level 0 has full-size cells on the original image. The two finer octaves halve the cell."""

    name: ClassVar[str] = "dpm"

    cell: int = 8
    per_octave: int = 10
    approximated: int = 9
    smooth: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.smooth:
            raise InputError(f"smooth must be False in a DPM pyramid; got {self.smooth!r}")
        if self.cell % 4:
            raise InputError(f"cell must be a multiple of 4 in a DPM pyramid; got {self.cell}")

    def get_last_index(self, size: Size, min_size: tuple[float, float]) -> int:
        """Give a small image a whole octave of root levels, provided that each has a cell."""
        one_cell_side = (2 * BORDER_CELLS + 0.75) * self.cell
        last = max(super().get_last_index(size, min_size), self.per_octave - 1)
        return min(last, super().get_last_index(size, (one_cell_side, one_cell_side)))

    def get_level(self, size: Size, index: int) -> Level:
        uncropped = self.get_computed_level(size, index)
        rows, columns = (max(side - 2 * BORDER_CELLS, 1) for side in uncropped.shape)
        return uncropped._replace(shape=(rows, columns), inset=BORDER_CELLS)

    def get_computed_level(self, size: Size, index: int) -> Level:
        octave, step = divmod(index, self.per_octave)
        cell = self.cell >> min(max(-octave, 0), _SMALL_CELL_OCTAVES)
        upsampling = 2 ** max(-octave - _SMALL_CELL_OCTAVES, 0)
        height, width = (
            round_length(side * self.get_nominal_scale(step) * upsampling) for side in size
        )
        for _ in range(octave):
            height, width = round_length(height / 2), round_length(width / 2)
        shape = (round_length(height / cell), round_length(width / cell))
        scale = self.get_nominal_scale(index)
        return Level(index, scale, shape, cell, (height, width), self.get_source_index(index))

    def plan_taps(self, source: Level, levels: Sequence[Level], axis: int) -> Taps:
        lengths = [round_up_to_lanes(level.shape[axis]) for level in levels]
        spans, weights = taps = allocate_taps(sum(lengths), _CUBIC_TAP_COUNT)
        start = 0
        for level, length in zip(levels, lengths, strict=True):
            stride = self.get_nominal_scale(source.index - level.index)
            stop = start + length
            _fill_cubic_taps(source.shape[axis], stride, spans[start:stop], weights[start:stop])
            start = stop
        return taps

    def get_parent_index(self, index: int) -> int | None:
        """Halve the previous octave's image. The small-cell octaves reuse octave 0's images."""
        if index >= self.per_octave:
            return index - self.per_octave
        if -_SMALL_CELL_OCTAVES * self.per_octave <= index < 0:
            return index + self.per_octave
        return None

    def get_max_shape(self, size: Size, index: int) -> Size:
        return self.get_computed_level(size, index).shape


@inline_function
def _evaluate_cubic(distance: float) -> float:
    """Evaluate Keys' cubic convolution kernel at a `distance` in [0, 2]."""
    if distance < 1:
        return ((_KEYS_A + 2) * distance - _KEYS_A - 3) * distance * distance + 1
    return _KEYS_A * (distance - 1) * (distance - 2) ** 2


@kernel
def _fill_cubic_taps(
    input_count: int, stride: float, spans: Int32Array, weights: Float32Array
) -> None:
    """Fill taps for outputs `stride` inputs apart, skipping the outputs in the omitted border."""
    for output in range(len(spans)):
        center = (output + BORDER_CELLS + 0.5) * stride - 0.5
        if stride == 1:
            first = last = int(center)
        else:
            first, last = ceil(center - 2), ceil(center + 1)
        start = min(max(first, 0), input_count - 1)
        for source in range(first, last + 1):
            tap = min(max(source, 0), input_count - 1) - start
            weights[output, tap] += _evaluate_cubic(abs(source - center))
        spans[output, SPAN_START] = start
        spans[output, SPAN_STOP] = min(last, input_count - 1) + 1
