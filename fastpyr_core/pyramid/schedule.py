"""The interface of scale schedules: which scales a pyramid has, and which are computed."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import floor, log2
from typing import Any, ClassVar, NamedTuple, Self

from fastpyr.core.common.arrays import Size
from fastpyr.core.common.validation import check_integer
from fastpyr.core.imaging.filter_plans import Taps
from fastpyr.errors import InputError

_INTEGER_LIMITS = {"cell": (1, 64), "per_octave": (1, 64), "approximated": (0, 255)}


class Level(NamedTuple):
    """The geometry of one level of one image."""

    index: int  # type: ignore[assignment]  # 0 is scale 1, and negative levels are upsampled
    scale: float
    shape: Size  # in cells
    cell: int  # the side of a cell, in pixels of the resampled image
    image_size: Size  # the size of the resampled image
    source_index: int  # the index of the computed level that this one derives from
    inset: int = 0  # the number of cells omitted at each side of the image
    is_stretched: bool = True  # whether its cells cover the image exactly

    @property
    def computed(self) -> bool:
        return self.source_index == self.index

    def get_stride(self, size: Size) -> tuple[float, float]:
        """Return the height and width of a cell, in pixels of the original image of `size`."""
        if not self.is_stretched:
            return self.cell / self.scale, self.cell / self.scale
        return self.cell * size[0] / self.image_size[0], self.cell * size[1] / self.image_size[1]


@dataclass(frozen=True)
class ScaleSchedule(ABC):
    """The geometry of all levels, and how each derives from the image."""

    name: ClassVar[str]

    cell: int = 4
    per_octave: int = 8
    approximated: int = 7  # the number of levels between two computed ones
    smooth: bool = True  # whether levels are filtered by [1 2 1] / 4
    halves_rgb: bool = False  # whether scales up to 1/2 halve the image before color conversion

    def __post_init__(self) -> None:
        for name, limits in _INTEGER_LIMITS.items():
            object.__setattr__(self, name, check_integer(name, getattr(self, name), *limits))
        for name, value in ("smooth", self.smooth), ("halves_rgb", self.halves_rgb):
            if value not in (True, False):
                raise InputError(f"{name} must be True or False; got {value!r}")

    @abstractmethod
    def get_level(self, size: Size, index: int) -> Level:
        """Return the geometry of level `index` of an image of `size`."""

    @abstractmethod
    def get_computed_level(self, size: Size, index: int) -> Level:
        """Return the geometry of the unsmoothed cells from which levels derive."""

    @abstractmethod
    def plan_taps(self, source: Level, levels: Sequence[Level], axis: int) -> Taps:
        """Return the stacked taps that resample the cells of `source` to `levels` along `axis`."""

    @abstractmethod
    def get_parent_index(self, index: int) -> int | None:
        """Return the level whose image a computed level resamples, or None for the original."""

    @abstractmethod
    def get_max_shape(self, size: Size, index: int) -> Size:
        """Return a shape that contains level `index` of every image up to `size`."""

    def to_exact(self) -> ScaleSchedule:
        """Return the schedule in which every level is computed from pixels."""
        return replace(self, approximated=0)

    def get_nominal_scale(self, index: int) -> float:
        return float(2 ** (-index / self.per_octave))

    def get_last_index(self, size: Size, min_size: tuple[float, float]) -> int:
        """Return the last level whose image is at least `min_size` pixels."""
        return floor(self.per_octave * log2(min(size[0] / min_size[0], size[1] / min_size[1])))

    def get_source_index(self, index: int) -> int:
        """Return the index of the nearest computed level; on a tie, the finer one."""
        period = self.approximated + 1
        return (index + self.approximated // 2) // period * period

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "cell": self.cell,
            "per_octave": self.per_octave,
            "approximated": self.approximated,
            "smooth": self.smooth,
            "halves_rgb": self.halves_rgb,
        }

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            cell=record["cell"],
            per_octave=record["per_octave"],
            approximated=record["approximated"],
            smooth=record["smooth"],
            halves_rgb=record.get("halves_rgb", False),
        )


def round_length(length: float) -> int:
    """Round half up, to at least 1."""
    return max(int(length + 0.5), 1)
