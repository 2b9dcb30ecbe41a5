"""Mean-color channels, and the color spaces from which other channel types are computed."""

from dataclasses import dataclass
from typing import ClassVar

from fastpyr.core.channels.base import Channel, ChannelType
from fastpyr.core.channels.luv import LUV_CHANNELS, convert_to_luv
from fastpyr.core.channels.pooling import plan_pooling, pool_rows
from fastpyr.core.common.arrays import Float32Array, Size, UInt8Array, UInt16Array
from fastpyr.core.imaging.rgb import load_rgb, mix_colors
from fastpyr.core.kernels.compilation import kernel
from fastpyr.core.kernels.simd import LANES, store

_LUMA_WEIGHTS = (0.299 / 255, 0.587 / 255, 0.114 / 255)  # ITU-R BT.601


@dataclass(frozen=True)
class GrayInputChannels(ChannelType):
    """A channel type that is computed from luma, in [0, 1]."""

    @property
    def plane_count(self) -> int:
        return 1

    def convert_colors(self, rgb_rows: UInt8Array, top: int, planes: Float32Array) -> None:
        _convert_to_gray(rgb_rows, top, planes)


@dataclass(frozen=True)
class RgbInputChannels(ChannelType):
    """A channel type that is computed from red, green and blue, in [0, 255]."""

    def convert_colors(self, rgb_rows: UInt8Array, top: int, planes: Float32Array) -> None:
        _convert_to_planar_rgb(rgb_rows, top, planes)


@dataclass(frozen=True)
class _MeanColor(ChannelType):
    @property
    def default_lambdas(self) -> tuple[float, ...]:
        return (0.0,)

    def get_halo(self, cell: int) -> int:
        return 0

    def compute_cells(
        self, planes: Float32Array, size: Size, cell: int, rows: range, cells: UInt16Array
    ) -> None:
        pool_rows(planes, plan_pooling(self, size, cell), rows.start, rows.stop, cells)


@dataclass(frozen=True)
class Gray(GrayInputChannels, _MeanColor):
    """The mean luma of each cell."""

    name: ClassVar[str] = "gray"

    @property
    def channels(self) -> tuple[Channel, ...]:
        return (Channel("gray", 0.0, 1.0, fill_value=None),)


@dataclass(frozen=True)
class Luv(_MeanColor):
    """The three color channels of ACF, without its smoothing."""

    name: ClassVar[str] = "luv"

    @property
    def channels(self) -> tuple[Channel, ...]:
        return LUV_CHANNELS

    def convert_colors(self, rgb_rows: UInt8Array, top: int, planes: Float32Array) -> None:
        convert_to_luv(rgb_rows, top, planes)


@kernel
def _convert_to_gray(rgb_rows: UInt8Array, top: int, planes: Float32Array) -> None:
    width = rgb_rows.shape[1] // 3
    for y in range(len(rgb_rows)):
        out = planes[(top + y) % len(planes), 0]
        for column in range(0, width, LANES):
            x = min(column, width - LANES)
            store(out, x, mix_colors(load_rgb(rgb_rows, y, x), _LUMA_WEIGHTS))


@kernel
def _convert_to_planar_rgb(rgb_rows: UInt8Array, top: int, planes: Float32Array) -> None:
    width = rgb_rows.shape[1] // 3
    for y in range(len(rgb_rows)):
        out = planes[(top + y) % len(planes)]
        for column in range(0, width, LANES):
            x = min(column, width - LANES)
            color = load_rgb(rgb_rows, y, x)
            for plane in range(3):
                store(out, (plane, x), color[plane])
