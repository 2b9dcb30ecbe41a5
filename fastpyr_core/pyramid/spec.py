"""The settings that determine a pyramid's values, and the range of levels that a model reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import isfinite, log2
from typing import Any, Self

from fastpyr.core.channels.acf import AcfChannels
from fastpyr.core.channels.base import ChannelType
from fastpyr.core.channels.registry import deserialize_channels
from fastpyr.core.channels.ycbcr import YCbCrAcfChannels
from fastpyr.core.common.arrays import Size
from fastpyr.core.common.settings import reject_unknown_keys
from fastpyr.core.pyramid.acf_schedule import AcfSchedule
from fastpyr.core.pyramid.dpm_schedule import DpmSchedule
from fastpyr.core.pyramid.grid_schedule import GridSchedule
from fastpyr.core.pyramid.schedule import Level, ScaleSchedule
from fastpyr.errors import InputError

__all__ = ["AcfSchedule", "Level", "LevelRange", "PyramidSpec"]

_MAX_UPSAMPLING = 8
_SCHEDULES: dict[str, type[ScaleSchedule]] = {
    AcfSchedule.name: AcfSchedule,
    DpmSchedule.name: DpmSchedule,
    GridSchedule.name: GridSchedule,
}


@dataclass(frozen=True)
class LevelRange:
    """Levels `first` to `last` inclusive, except those whose image is under `min_size` pixels."""

    first: int = 0
    last: int | None = None
    min_size: tuple[float, float] = (16, 16)

    @classmethod
    def from_heights(
        cls,
        schedule: ScaleSchedule,
        object_size: tuple[float, float],
        min_height: float | None,
        max_height: float | None,
    ) -> Self:
        """Return the levels at which objects of these heights are closest to `object_size`."""

        def find_nearest_index(height: float) -> int:
            return round(schedule.per_octave * log2(height / object_size[0]))

        height_limit = object_size[0] / _MAX_UPSAMPLING
        if min_height is not None and min_height < height_limit:
            raise InputError(
                f"this model cannot find objects under {height_limit:g} px; "
                f"got min_height {min_height:g}"
            )
        first = 0 if min_height is None else find_nearest_index(min_height)
        last = None if max_height is None else find_nearest_index(max_height)
        if last is not None and last < first:
            first_height = object_size[0] / schedule.get_nominal_scale(first)
            raise InputError(
                f"max_height {max_height:g} is under the smallest scanned height, "
                f"{first_height:.0f} px; set a lower min_height"
            )
        return cls(first, last, object_size)

    def union(self, other: LevelRange) -> LevelRange:
        last = None if self.last is None or other.last is None else max(self.last, other.last)
        height, width = map(min, self.min_size, other.min_size, strict=True)
        return LevelRange(min(self.first, other.first), last, (height, width))

    def covers(self, other: LevelRange) -> bool:
        return self.union(other) == self

    def to_dict(self) -> dict[str, Any]:
        return {"first": self.first, "last": self.last, "smallest": list(self.min_size)}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        return cls(record["first"], record["last"], tuple(record["smallest"]))


@dataclass(frozen=True)
class PyramidSpec:
    """All settings that determine a level's values. Padding and level range belong to the model."""

    channels: ChannelType = field(default_factory=AcfChannels)
    schedule: ScaleSchedule = field(default_factory=AcfSchedule)
    lambdas: tuple[float, ...] = ()  # one for each group of channels; empty means all zero

    def __post_init__(self) -> None:
        if self.reads_planes and not isinstance(self.channels, YCbCrAcfChannels):
            raise InputError(
                f"a grid schedule needs {YCbCrAcfChannels.name} channels; got {self.channels}"
            )
        group_count = self.channels.group_count
        zeros = (0.0,) * group_count
        lambdas = tuple(map(float, self.lambdas)) or zeros
        if len(lambdas) != group_count or not all(map(isfinite, lambdas)):
            raise InputError(
                f"{self.channels} channels need {group_count} finite lambdas; got {lambdas}"
            )
        # Exact pyramids do not use lambdas, so specs that differ only in them must be equal.
        object.__setattr__(self, "lambdas", lambdas if self.schedule.approximated else zeros)

    def to_exact(self) -> Self:
        """Return the spec in which every level is computed from pixels."""
        return replace(self, schedule=self.schedule.to_exact())

    @property
    def reads_planes(self) -> bool:
        """Whether the pyramid is computed from `ImageSource.get_planes`, and not from RGB."""
        return isinstance(self.schedule, GridSchedule)

    def get_levels(self, size: Size, level_range: LevelRange) -> tuple[Level, ...]:
        """Return the levels of an image of `size`, finest first."""
        return _compute_levels(self.schedule, size, level_range)

    def get_source_levels(self, size: Size, level_range: LevelRange) -> tuple[Level, ...]:
        """Return the computed levels that those levels derive from, also outside `level_range`."""
        return _compute_source_levels(self.schedule, size, level_range)

    def get_max_shape(self, size: Size, index: int) -> Size:
        """Return a shape that contains level `index` of every image up to `size`."""
        return self.schedule.get_max_shape(size, index)

    def to_dict(self) -> dict[str, Any]:
        return {
            "channels": self.channels.to_dict(),
            "schedule": self.schedule.to_dict(),
            "lambdas": list(self.lambdas),
        }

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        schedule = _SCHEDULES[record["schedule"]["name"]].from_dict(record["schedule"])
        reject_unknown_keys(record["schedule"], schedule.to_dict(), "the scale schedule")
        return cls(deserialize_channels(record["channels"]), schedule, tuple(record["lambdas"]))


@lru_cache(maxsize=256)
def _compute_levels(
    schedule: ScaleSchedule, size: Size, level_range: LevelRange
) -> tuple[Level, ...]:
    last = schedule.get_last_index(size, level_range.min_size)
    if level_range.last is not None:
        last = min(last, level_range.last)
    return tuple(schedule.get_level(size, index) for index in range(level_range.first, last + 1))


@lru_cache(maxsize=256)
def _compute_source_levels(
    schedule: ScaleSchedule, size: Size, level_range: LevelRange
) -> tuple[Level, ...]:
    indices = sorted({level.source_index for level in _compute_levels(schedule, size, level_range)})
    return tuple(schedule.get_computed_level(size, index) for index in indices)
