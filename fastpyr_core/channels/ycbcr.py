"""The ten aggregated channels, from the luma and chroma planes that decoders deliver."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fastpyr.core.channels.base import Channel, ChannelType
from fastpyr.core.channels.ycbcr_kernel import (
    BIN_COUNT,
    CHROMA_BYTE_STEPS,
    MAX_MAGNITUDE,
    MAX_VOTE,
    NORMALIZATION_RADIUS,
    SAMPLES_PER_CELL,
    compute_ycbcr_cells,
)
from fastpyr.core.common.arrays import Float32Array, Size, UInt8Array, UInt16Array
from fastpyr.core.imaging.filters_float import resample_rows
from fastpyr.core.imaging.planes import convert_rgb_to_planes
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch
from fastpyr.core.kernels.simd import compute_pitch

_CHROMA_STEP = 1 / (255 * CHROMA_BYTE_STEPS)
_CHANNELS = (
    Channel("luma", 0.0, 1.0, fill_value=None),
    Channel("blue_chroma", -128 * _CHROMA_STEP, 127 * _CHROMA_STEP, fill_value=None),
    Channel("red_chroma", -128 * _CHROMA_STEP, 127 * _CHROMA_STEP, fill_value=None),
    Channel("magnitude", 0.0, MAX_MAGNITUDE, group=1),
    *(Channel(f"orientation_{30 * index}", 0.0, MAX_VOTE, group=2) for index in range(BIN_COUNT)),
)
_SAMPLES_KEY = ScratchKey()


@dataclass(frozen=True)
class YCbCrAcfChannels(ChannelType):
    """ACF's channels in YCbCr, from 2 x 2 samples of each cell.

    With a `GridSchedule`, the samples are the decoder's planes. The methods here serve every other
    schedule, by resampling the image.
    """

    name: ClassVar[str] = "acf-ycbcr"
    format_version: ClassVar[int] = 2

    @property
    def channels(self) -> tuple[Channel, ...]:
        return _CHANNELS

    @property
    def default_lambdas(self) -> tuple[float, ...]:
        return (0.0, 0.09, 0.09)

    def get_halo(self, cell: int) -> int:
        return (NORMALIZATION_RADIUS + 1) * cell + 1

    def convert_colors(self, rgb_rows: UInt8Array, top: int, planes: Float32Array) -> None:
        values = convert_rgb_to_planes(rgb_rows.reshape(len(rgb_rows), -1, 3)).values
        planes[np.arange(top, top + len(values)) % len(planes)] = values

    def compute_cells(
        self, planes: Float32Array, size: Size, cell: int, rows: range, cells: UInt16Array
    ) -> None:
        shape = size[0] // cell, size[1] // cell
        height, width = SAMPLES_PER_CELL * shape[0], SAMPLES_PER_CELL * shape[1]
        halo = SAMPLES_PER_CELL * NORMALIZATION_RADIUS + 1
        sample_rows = range(
            max(SAMPLES_PER_CELL * rows.start - halo, 0),
            min(SAMPLES_PER_CELL * rows.stop + halo, height),
        )
        samples = get_scratch(_SAMPLES_KEY, (len(sample_rows), 3, compute_pitch(width)))
        resample_rows(planes, size, samples, (height, width), sample_rows)
        rounded = np.zeros(samples.shape, np.uint8)
        rounded[..., :width] = samples[..., :width] + 0.5
        compute_ycbcr_cells(rounded, (height, width), 1, shape, rows, cells)
