"""The interface of channel types, and the integer encoding of channel values."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from fastpyr.core.common.arrays import Float32Array, Size, UInt8Array, UInt16Array
from fastpyr.core.kernels.compilation import inline_function
from fastpyr.core.kernels.simd import LANES, convert, fma, load, maximum, minimum, store
from fastpyr.errors import InputError

# A level is uint8: 0 at a channel's `low` and 255 at its `high`. The unsmoothed cells that levels
# derive from are uint16, CELL_ZERO + CELL_STEPS * byte, which leaves headroom at both ends.
CELL_ZERO = 16384
CELL_STEPS = 128

# Columns of `ChannelType.cell_encoding`.
_GAIN = 0
_OFFSET = 1


class Channel(NamedTuple):
    """One plane of a level."""

    name: str
    low: float
    high: float
    group: int = 0  # the index of its lambda
    fill_value: float | None = 0.0  # its value outside the image; None replicates the border


@dataclass(frozen=True)
class ChannelType(ABC):
    """Computes cells from pixels, one band of rows at a time.

    Planes and cells are ring buffers of shape (row, plane, column) that hold row y at index
    `y % len(ring)`. Rows are padded by `simd.compute_pitch`, with arbitrary finite values.
    """

    name: ClassVar[str]
    default_cell: ClassVar[int] = 4  # in pixels
    format_version: ClassVar[int] = 1  # the oldest version of model files that can name it

    @property
    @abstractmethod
    def channels(self) -> tuple[Channel, ...]: ...

    @abstractmethod
    def get_halo(self, cell: int) -> int | None:
        """Return how many pixel rows outside a cell affect it, or None for the whole image."""

    @abstractmethod
    def convert_colors(self, rgb_rows: UInt8Array, top: int, planes: Float32Array) -> None:
        """Convert `rgb_rows`, which start at row `top`, to the `planes` that are resampled."""

    @abstractmethod
    def compute_cells(
        self, planes: Float32Array, size: Size, cell: int, rows: range, cells: UInt16Array
    ) -> None:
        """Write `rows` of `cells`, each `cell` pixels wide, from `planes` of `size` pixels."""

    def __str__(self) -> str:
        return self.name

    @property
    def plane_count(self) -> int:
        """The number of planes that `convert_colors` writes."""
        return 3

    @property
    def default_lambdas(self) -> tuple[float, ...]:
        """Each group's lambda, as `scaling` measures it on natural images; empty if unknown."""
        return ()

    def to_group_means(self) -> ChannelType:
        """Return a type with the same mean absolute value in each group, and maybe fewer channels.

        The means differ by the rounding and saturation of cells.
        """
        return self

    def resolve_lambdas(self, lambdas: Sequence[float] | None) -> tuple[float, ...]:
        """Return `lambdas`, or the default lambdas if it is None."""
        if lambdas is not None:
            return tuple(lambdas)
        if not self.default_lambdas:
            raise InputError(
                f"{self} channels have no default lambdas; pass lambdas, which `scaling` "
                "measures, or request an exact pyramid"
            )
        return self.default_lambdas

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(channel.name for channel in self.channels)

    @property
    def group_count(self) -> int:
        return 1 + max(channel.group for channel in self.channels)

    @cached_property
    def lows(self) -> Float32Array:
        return np.array([channel.low for channel in self.channels], np.float32)

    @cached_property
    def steps(self) -> Float32Array:
        """The quantization steps: a level's byte b represents `lows + steps * b`."""
        steps = [(channel.high - channel.low) / 255 for channel in self.channels]
        return np.array(steps, np.float32)

    @cached_property
    def cell_encoding(self) -> Float32Array:
        """The gain and offset that map a value to a uint16 cell, as (channel, 2)."""
        gains = CELL_STEPS / self.steps
        return np.stack([gains, CELL_ZERO - gains * self.lows], axis=1).astype(np.float32)

    def to_dict(self) -> dict[str, Any]:
        """Return the stored record. A type with fields overrides this and `from_dict`."""
        return {"name": self.name}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        return cls()


@inline_function
def encode_cells(
    values: Float32Array, encoding: Float32Array, width: int, cells: UInt16Array
) -> None:
    """Round one row of `values`, of shape (channel, column), to nonzero uint16 `cells`."""
    for channel in range(len(values)):
        gain = encoding[channel, _GAIN]
        offset = encoding[channel, _OFFSET] + np.float32(0.5)
        for x in range(0, width, LANES):
            encoded = fma(load(values, (channel, x)), gain, offset)
            store(cells, (channel, x), convert(minimum(maximum(encoded, 1), 65535), np.uint16))
