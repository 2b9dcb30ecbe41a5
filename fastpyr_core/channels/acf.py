"""The ten aggregated channels: LUV, normalized gradient magnitude, and six orientations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from fastpyr.core.channels.base import Channel, ChannelType
from fastpyr.core.channels.borders import MARGIN
from fastpyr.core.channels.gradients import (
    BIN_COUNT,
    NORMALIZATION_BATCH_ROWS,
    NORMALIZATION_RADIUS,
    GradientRings,
    accumulate_orientation_bins,
    get_gradient_rings,
    normalize_magnitudes,
    push_gradient_row,
    push_pixel_row,
)
from fastpyr.core.channels.luv import LUV_CHANNELS, convert_to_luv
from fastpyr.core.channels.pooling import Pooling, plan_pooling, store_channels
from fastpyr.core.common.arrays import Float32Array, Size, UInt8Array, UInt16Array
from fastpyr.core.imaging.filter_plans import (
    SPAN_START,
    SPAN_STOP,
    plan_bilinear_pooling,
    plan_bilinear_pooling_passes,
)
from fastpyr.core.imaging.filters_float import filter_vertically
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.kernels.scratch import memoize_with_scratch
from fastpyr.errors import InputError

_CHANNELS = (
    *LUV_CHANNELS,
    Channel("magnitude", 0.0, 2.2, group=1),
    *(Channel(f"orientation_{30 * index}", 0.0, 1.2, group=2) for index in range(BIN_COUNT)),
)
_MAGNITUDE = len(LUV_CHANNELS)  # channel indices
_FIRST_BIN = _MAGNITUDE + 1
MIRRORED_CHANNELS = (0, 1, 2, 3, 4, 9, 8, 7, 6, 5)  # each channel's index after a horizontal flip
_SOFT_BORDER_GAIN = 8 / 7  # the toolbox's compensation for votes outside the image


@dataclass(frozen=True)
class AcfChannels(ChannelType):
    """The channels of ACF and ICF, as the authors' toolbox defines them."""

    name: ClassVar[str] = "acf"

    smoothing: float = 1.0  # the radius, in [0, 1], of a triangle filter on the image
    soft: bool = False  # whether orientation votes are split bilinearly between cells

    def __post_init__(self) -> None:
        if not (isinstance(self.smoothing, int | float) and 0 <= self.smoothing <= 1):
            raise InputError(f"smoothing must be in [0, 1]; got {self.smoothing!r}")
        if self.soft not in (True, False):
            raise InputError(f"soft must be True or False; got {self.soft!r}")

    @property
    def channels(self) -> tuple[Channel, ...]:
        return _CHANNELS

    @property
    def default_lambdas(self) -> tuple[float, ...]:
        return (0.0, 0.11, 0.11)  # the mean of the toolbox's pedestrian models

    def get_halo(self, cell: int) -> int:
        return NORMALIZATION_RADIUS + 2 + (cell if self.soft else 0)

    def convert_colors(self, rgb_rows: UInt8Array, top: int, planes: Float32Array) -> None:
        convert_to_luv(rgb_rows, top, planes)

    def compute_cells(
        self, planes: Float32Array, size: Size, cell: int, rows: range, cells: UInt16Array
    ) -> None:
        side_weight = self.smoothing * (self.smoothing + 2) / 12
        workspace = self._get_workspace(size, cell)
        _compute_cells(planes, size, cell, side_weight, (rows.start, rows.stop), *workspace, cells)

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "smoothing": self.smoothing, "soft": self.soft}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        return cls(smoothing=record["smoothing"], soft=record["soft"])

    @memoize_with_scratch
    def _get_workspace(self, size: Size, cell: int) -> tuple[Pooling, Pooling, GradientRings]:
        height, width = size
        pooling = bin_pooling = plan_pooling(self, size, cell)
        if self.soft:
            bin_pooling = pooling._replace(
                vertical=plan_bilinear_pooling(height, cell, _SOFT_BORDER_GAIN),
                horizontal=plan_bilinear_pooling_passes(width, cell, _SOFT_BORDER_GAIN),
            )
        pooled_rows = 2 * cell if self.soft else cell
        rings = get_gradient_rings(width, self.plane_count, cell, pooled_rows)
        return pooling, bin_pooling, rings


@kernel
def _compute_cells(
    planes: Float32Array,
    size: Size,
    cell: int,
    side_weight: float,
    rows: tuple[int, int],
    pooling: Pooling,
    bin_pooling: Pooling,
    rings: GradientRings,
    cells: UInt16Array,
) -> None:
    """Run all stages in one pass over the rows. Each stage lags the previous one by its halo."""
    height, width = size
    start, stop = rows
    spans = bin_pooling.vertical.spans
    colors = rings.pixels[:, :, MARGIN:-MARGIN]
    batch_top = spans[start, SPAN_START]  # the first pixel row that is not normalized yet
    last_y = spans[stop - 1, SPAN_STOP] + NORMALIZATION_RADIUS
    cell_row = start
    for y in range(max(batch_top - NORMALIZATION_RADIUS - 1, 0), last_y + 1):
        if y < height:
            push_pixel_row(planes, y, size, side_weight, rings.pixels)
            if (y + 1) % cell == 0 and start <= y // cell < stop:
                filter_vertically(colors, pooling.vertical, y // cell, pooling.column_sums)
                store_channels(pooling, 0, _MAGNITUDE, y // cell, cells)
        if max(batch_top - NORMALIZATION_RADIUS, 0) < y <= height:
            push_gradient_row(rings, y - 1, size, NORMALIZATION_RADIUS)
        if y == min(batch_top + NORMALIZATION_BATCH_ROWS + NORMALIZATION_RADIUS, last_y):
            normalize_magnitudes(rings, batch_top, size)
            batch_top += NORMALIZATION_BATCH_ROWS
            while cell_row < stop and spans[cell_row, SPAN_STOP] <= batch_top:
                _pool_magnitudes(rings.normalized, pooling, cell_row, cells)
                _pool_orientations(rings, bin_pooling, cell_row, width, cells)
                cell_row += 1


@inline_function
def _pool_magnitudes(
    normalized: Float32Array, pooling: Pooling, row: int, cells: UInt16Array
) -> None:
    capacity, row_length = normalized.shape
    ring = normalized.reshape(capacity, 1, row_length)[:, :, : -2 * MARGIN]
    filter_vertically(ring, pooling.vertical, row, pooling.column_sums[_MAGNITUDE:])
    store_channels(pooling, _MAGNITUDE, _FIRST_BIN, row, cells)


@inline_function
def _pool_orientations(
    rings: GradientRings, pooling: Pooling, row: int, width: int, cells: UInt16Array
) -> None:
    sums = pooling.column_sums[_FIRST_BIN:]
    taps = pooling.vertical
    accumulate_orientation_bins(rings.normalized, rings.orientations, taps, row, width, sums)
    store_channels(pooling, _FIRST_BIN, _FIRST_BIN + len(sums), row, cells)
