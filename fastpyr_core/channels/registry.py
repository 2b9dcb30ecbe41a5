"""Channel types by name, for stores, model files and the command line.

The imports are lazy, so that `--help` can list the names without loading NumPy or Numba.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastpyr.errors import InputError
lazy from fastpyr.core.channels.acf import AcfChannels
lazy from fastpyr.core.channels.base import ChannelType
lazy from fastpyr.core.channels.colors import Gray, Luv
lazy from fastpyr.core.channels.concatenated import ConcatenatedChannels, get_channel_parts
lazy from fastpyr.core.channels.contrast import DifferenceOfGaussians, LocalStandardDeviation
lazy from fastpyr.core.channels.fhog import FhogChannels
lazy from fastpyr.core.channels.functions import FunctionChannels, user_channel_types
lazy from fastpyr.core.channels.histograms import GradientHistogram, NormalizedGradientHistogram
lazy from fastpyr.core.channels.hog import Hog
lazy from fastpyr.core.channels.ycbcr import YCbCrAcfChannels
lazy from fastpyr.core.common.settings import reject_unknown_keys

type ChannelsLike = str | ChannelType | Sequence[str | ChannelType]

CHANNEL_TYPES: dict[str, Callable[[], type[ChannelType]]] = {
    "acf": lambda: AcfChannels,
    "acf-ycbcr": lambda: YCbCrAcfChannels,
    "difference-of-gaussians": lambda: DifferenceOfGaussians,
    "fhog": lambda: FhogChannels,
    "gradient-histogram": lambda: GradientHistogram,
    "gray": lambda: Gray,
    "hog": lambda: Hog,
    "local-standard-deviation": lambda: LocalStandardDeviation,
    "luv": lambda: Luv,
    "normalized-gradient-histogram": lambda: NormalizedGradientHistogram,
}
_ALIASES = {
    "dog": "difference-of-gaussians",
    "grey": "gray",
    "local-std": "local-standard-deviation",
    "normalised-gradient-histogram": "normalized-gradient-histogram",
}


def list_channel_types() -> list[str]:
    """Return the names of the built-in channel types."""
    return list(CHANNEL_TYPES)


def resolve_channels(channels: ChannelsLike) -> ChannelType:
    """Return one channel type for a name, names joined by `+`, a type, or a list of those."""
    parts = _resolve_parts(channels)
    return parts[0] if len(parts) == 1 else ConcatenatedChannels(tuple(parts))


def deserialize_channels(record: Mapping[str, Any]) -> ChannelType:
    """Invert `ChannelType.to_dict`."""
    if record["name"] == ConcatenatedChannels.name:
        return ConcatenatedChannels(tuple(map(_deserialize_part, record["parts"])))
    return _deserialize_part(record)


def _deserialize_part(record: Mapping[str, Any]) -> ChannelType:
    name = record["name"]
    channel_class = FunctionChannels if name == FunctionChannels.name else _get_built_in_class(name)
    channel_type = channel_class.from_dict(record)
    reject_unknown_keys(record, channel_type.to_dict(), f"{name} channels")
    return channel_type


def _resolve_parts(channels: object) -> list[ChannelType]:
    if isinstance(channels, ChannelType):
        return list(get_channel_parts(channels))
    if isinstance(channels, str):
        return [_resolve_name(name.strip()) for name in channels.split("+")]
    if isinstance(channels, Sequence):
        return [part for item in channels for part in _resolve_parts(item)]
    message = f"channels must be a channel type or its name; got {channels!r}"
    if callable(channels):
        message += ". Convert a function with fastpyr.channel"
    raise InputError(message)


def _resolve_name(name: str) -> ChannelType:
    if name not in user_channel_types:
        normalized_name = name.lower().replace("_", "-")
        return _get_built_in_class(_ALIASES.get(normalized_name, normalized_name))()
    if name in CHANNEL_TYPES:
        raise InputError(f"the channel function {name!r} has a built-in type's name; rename it")
    return user_channel_types[name]


def _get_built_in_class(name: str) -> type[ChannelType]:
    if name not in CHANNEL_TYPES:
        choices = ", ".join([*CHANNEL_TYPES, *user_channel_types])
        raise InputError(f"unknown channel type {name!r}; expected one of: {choices}")
    return CHANNEL_TYPES[name]()
