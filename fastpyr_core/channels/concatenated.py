"""The concatenation of several channel types."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from fastpyr.core.channels.base import Channel, ChannelType
from fastpyr.core.common.arrays import Float32Array, Size, UInt8Array, UInt16Array
from fastpyr.errors import InputError

MAX_PARTS = 16


@dataclass(frozen=True)
class ConcatenatedChannels(ChannelType):
    """The channels of all `parts`, in order. Each part keeps its own lambdas."""

    name: ClassVar[str] = "joined"

    parts: tuple[ChannelType, ...]

    def __post_init__(self) -> None:
        if not 1 <= len(self.parts) <= MAX_PARTS:
            raise InputError(
                f"channels must list 1 to {MAX_PARTS} channel types; got {len(self.parts):,}"
            )
        for name, count in Counter(self.names).items():
            if count > 1:
                raise InputError(f"{self} has the channel {name!r} more than once")

    def __str__(self) -> str:
        return "+".join(map(str, self.parts))

    @cached_property
    def channels(self) -> tuple[Channel, ...]:
        channels = []
        first_group = 0
        for part in self.parts:
            for channel in part.channels:
                channels.append(channel._replace(group=first_group + channel.group))
            first_group += part.group_count
        return tuple(channels)

    @property
    def default_lambdas(self) -> tuple[float, ...]:
        lambdas = tuple(value for part in self.parts for value in part.default_lambdas)
        return lambdas if len(lambdas) == self.group_count else ()

    @cached_property
    def _conversions(self) -> dict[object, tuple[ChannelType, slice]]:
        """A part and a slice of planes for each distinct `convert_colors` method."""
        converters = {type(part).convert_colors: part for part in self.parts}
        conversions: dict[object, tuple[ChannelType, slice]] = {}
        start = 0
        for method, part in converters.items():
            conversions[method] = part, slice(start, start + part.plane_count)
            start += part.plane_count
        return conversions

    @property
    def plane_count(self) -> int:
        return sum(part.plane_count for part, _ in self._conversions.values())

    def get_halo(self, cell: int) -> int | None:
        halos = [part.get_halo(cell) for part in self.parts]
        return None if None in halos else max(halo or 0 for halo in halos)

    def convert_colors(self, rgb_rows: UInt8Array, top: int, planes: Float32Array) -> None:
        for part, plane_slice in self._conversions.values():
            part.convert_colors(rgb_rows, top, planes[:, plane_slice])

    def compute_cells(
        self, planes: Float32Array, size: Size, cell: int, rows: range, cells: UInt16Array
    ) -> None:
        for part, plane_slice, channel_slice in self._part_slices:
            part.compute_cells(planes[:, plane_slice], size, cell, rows, cells[:, channel_slice])

    @cached_property
    def _part_slices(self) -> list[tuple[ChannelType, slice, slice]]:
        """Each part, with the planes that it reads and the channels that it writes."""
        slices = []
        start = 0
        for part in self.parts:
            _, plane_slice = self._conversions[type(part).convert_colors]
            stop = start + len(part.channels)
            slices.append((part, plane_slice, slice(start, stop)))
            start = stop
        return slices

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "parts": [part.to_dict() for part in self.parts]}


def get_channel_parts(channel_type: ChannelType) -> tuple[ChannelType, ...]:
    """Return the parts of a concatenation, or any other channel type as the only part."""
    if isinstance(channel_type, ConcatenatedChannels):
        return channel_type.parts
    return (channel_type,)
