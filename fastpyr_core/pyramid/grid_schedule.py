"""Scales whose cells lie on fixed grids, so that no octave needs resampling."""

from dataclasses import dataclass, replace
from math import ceil
from typing import ClassVar

from fastpyr.core.channels.base import ChannelType
from fastpyr.core.channels.ycbcr import YCbCrAcfChannels
from fastpyr.core.channels.ycbcr_kernel import SAMPLES_PER_CELL
from fastpyr.core.common.arrays import Size
from fastpyr.core.pyramid.acf_schedule import AcfSchedule
from fastpyr.core.pyramid.schedule import Level, ScaleSchedule, round_length
from fastpyr.errors import InputError


@dataclass(frozen=True)
class GridSchedule(AcfSchedule):
    """Levels at exactly their nominal scales, with the grid's origin at the image's corner.

    A level ends within half a cell of the image's right and bottom edges. Computed levels are
    octaves, which read the image's planes at a reduction, and no filter depends on the image size.
    """

    name: ClassVar[str] = "grid"

    def __post_init__(self) -> None:
        super().__post_init__()
        expected = (SAMPLES_PER_CELL, self.per_octave - 1, True, True)
        actual = (self.cell, self.approximated, self.smooth, self.halves_rgb)
        if actual != expected:
            raise InputError(
                f"a grid schedule's cell, approximated, smooth and halves_rgb must be {expected}; "
                f"got {actual}"
            )

    def get_level(self, size: Size, index: int) -> Level:
        cell = self.cell
        scale = self.get_nominal_scale(index)
        rows = round_length(size[0] * scale / cell)
        columns = round_length(size[1] * scale / cell)
        image_size = (rows * cell, columns * cell)
        source_index = self.get_source_index(index)
        return Level(
            index, scale, (rows, columns), cell, image_size, source_index, is_stretched=False
        )

    def get_max_shape(self, size: Size, index: int) -> Size:
        rows, columns = (ceil(side * self.get_nominal_scale(index) / self.cell) for side in size)
        return rows, columns

    def to_exact(self) -> AcfSchedule:
        return replace(self.to_resampling(), approximated=0)

    def to_resampling(self) -> AcfSchedule:
        """Return the schedule of the same scales that suits any channels and any settings."""
        return AcfSchedule(
            self.cell, self.per_octave, self.approximated, self.smooth, self.halves_rgb
        )


def adapt_schedule(schedule: ScaleSchedule, channels: ChannelType, **changes: int) -> ScaleSchedule:
    """Return `schedule` with `changes`, on the grid if and only if that is possible."""
    if isinstance(schedule, GridSchedule):
        schedule = schedule.to_resampling()
    schedule = replace(schedule, **changes)  # type: ignore[arg-type]
    fits_grid = (
        isinstance(schedule, AcfSchedule)
        and isinstance(channels, YCbCrAcfChannels)
        and schedule.halves_rgb
        and schedule.smooth
        and schedule.cell == SAMPLES_PER_CELL
        and 0 < schedule.approximated == schedule.per_octave - 1
    )
    if not fits_grid:
        return schedule
    return GridSchedule(schedule.cell, schedule.per_octave, schedule.approximated, halves_rgb=True)
