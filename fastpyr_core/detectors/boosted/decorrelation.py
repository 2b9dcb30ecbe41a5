"""LDCF's filters: four per channel, each followed by 2x2 mean pooling."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fastpyr.core.common.arrays import Array, Float32Array, Float64Array, Int32Array, UInt8Array
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.kernels.integer_ops import accumulate_dot_int8
from fastpyr.core.kernels.scratch import ScratchKey
from fastpyr.core.kernels.simd import (
    LANES,
    WIDE_LANES,
    Vector,
    convert,
    fma,
    load,
    maximum,
    minimum,
    reinterpret,
    splat,
    store,
)
from fastpyr.core.pyramid.level_buffers import LevelBuffer, LevelBufferLayout
from fastpyr.errors import InputError

FILTER_COUNT = 4
FILTER_SIZE = 5
FILTER_BORDER = FILTER_SIZE // 2  # cells around a window on which its filtered cells depend
_POOLED_SIZE = FILTER_SIZE + 1  # a filter combined with the pooling after it
_SATURATED_FRACTION = 0.001  # of responses, at each end of the range
_MAX_FIT_WINDOWS = 200
_GAIN, _OFFSET = range(2)  # the columns that map a response to a byte
_FILTERED_BUFFER = ScratchKey()


@dataclass(frozen=True, eq=False)
class Decorrelation:
    """Filtered channel `f * channels + c` is channel c correlated with `filters[f, c]`."""

    filters: Float64Array  # (FILTER_COUNT, channel, FILTER_SIZE, FILTER_SIZE)
    ranges: Float64Array  # (FILTER_COUNT, channel, 2): the responses that map to 0 and 255

    def __post_init__(self) -> None:
        channel_count = self.filters.shape[1]
        for name, array, shape in [
            ("filters", self.filters, (FILTER_COUNT, channel_count, FILTER_SIZE, FILTER_SIZE)),
            ("ranges", self.ranges, (FILTER_COUNT, channel_count, 2)),
        ]:
            if array.shape != shape:
                raise InputError(f"LDCF {name} must have shape {shape}; got {array.shape}")
            if not np.isfinite(array).all():
                raise InputError(f"LDCF {name} must be finite")
        if not (np.diff(self.ranges) > 0).all():
            raise InputError("each LDCF range must have its maximum above its minimum")

    @classmethod
    def fit(cls, cells: UInt8Array) -> Self:
        """Fit each channel's leading principal components to the patches of these windows."""
        sample = cells[:: len(cells) // _MAX_FIT_WINDOWS + 1].astype(np.int64)
        patch_shape = (FILTER_SIZE, FILTER_SIZE)
        patches = np.lib.stride_tricks.sliding_window_view(sample, patch_shape, axis=(2, 3))
        filters = []
        ranges = []
        for channel_patches in np.moveaxis(patches[:, :, ::2, ::2], 1, 0):
            rows = channel_patches.reshape(-1, FILTER_SIZE**2)
            components = np.linalg.eigh(np.cov(rows.T)).eigenvectors[:, ::-1][:, :FILTER_COUNT]
            # Fix the sign and round, so that every LAPACK build gives the same filters.
            signs = np.sign(np.cos(np.arange(FILTER_SIZE**2)) @ components)
            components = np.round(components * signs, 3)
            quantiles = [_SATURATED_FRACTION, 1 - _SATURATED_FRACTION]
            bounds = np.quantile(rows @ components, quantiles, axis=0).T
            filters.append(components.T.reshape(FILTER_COUNT, *patch_shape))
            ranges.append(np.round(bounds) + np.array([-1, 1]))
        return cls(np.stack(filters, axis=1), np.stack(ranges, axis=1))

    @cached_property
    def _quantized(self) -> tuple[Int32Array, Float32Array]:
        """The int8 weights, four per int32, and each (filter, channel)'s gain and offset.

        The weights are (channel, row, half of the row, filter).
        """
        padded = np.pad(self.filters, ((0, 0), (0, 0), (1, 1), (1, 1)))
        lower, upper = padded[..., 1:, :], padded[..., :-1, :]
        pooled = (lower[..., 1:] + lower[..., :-1] + upper[..., 1:] + upper[..., :-1]) / 4
        weight_steps = np.maximum(abs(pooled).max(axis=(2, 3), keepdims=True), 1e-9) / 126
        # Rounding the cumulative sum preserves each filter's total, so flat areas get no bias.
        cumulative = np.rint((pooled / weight_steps).reshape(*pooled.shape[:2], -1).cumsum(axis=2))
        weights = np.diff(cumulative, prepend=0).reshape(pooled.shape).astype(np.int8)
        packed = np.pad(weights, ((0, 0), (0, 0), (0, 0), (0, 8 - _POOLED_SIZE))).view(np.int32)
        output_steps = np.diff(self.ranges)[..., 0] / 255
        gains = weight_steps[..., 0, 0] / output_steps
        offsets = 0.5 - self.ranges[..., 0] / output_steps
        encoding = np.stack([gains, offsets], axis=-1).astype(np.float32)
        return np.moveaxis(packed, 0, -1).copy(), encoding

    def filter_buffer(self, buffer: LevelBuffer) -> LevelBuffer:
        """Filter each level. Output cell (y, x) pools the 2x2 cells from 2 (y, x) + the border."""
        parts = buffer.parts.tolist()
        layout = LevelBufferLayout.from_shapes(
            (level, (top + 1) // 2, _get_filtered_size(rows - top % 2), _get_filtered_size(width))
            for level, top, rows, width, _ in parts
        )
        filtered = layout.get_buffer(_FILTERED_BUFFER, FILTER_COUNT * len(buffer.planes))
        for part, filtered_part in zip(parts, filtered.parts.tolist(), strict=True):
            _, top, _, width, start = part
            *_, rows, columns, out_start = filtered_part
            start += top % 2 * width  # a band of a level may begin on an odd row
            _filter_planes(
                buffer.planes, start, width, *self._quantized,
                filtered.planes, out_start, rows, columns,
            )  # fmt: skip
        return filtered

    def filter_windows(self, cells: UInt8Array) -> UInt8Array:
        """Filter each window of (window, channel, y, x) `cells`."""
        channels, height, width = cells.shape[1:]
        rows, columns = _get_filtered_size(height), _get_filtered_size(width)
        planes = np.zeros((channels, height * width + 2 * WIDE_LANES), np.uint8)
        out_planes = np.empty((FILTER_COUNT * channels, rows * columns + WIDE_LANES), np.uint8)
        filtered = np.empty((len(cells), len(out_planes), rows * columns), np.uint8)
        for index, window in enumerate(cells):
            planes[:, : height * width] = window.reshape(channels, -1)
            _filter_planes(planes, 0, width, *self._quantized, out_planes, 0, rows, columns)
            filtered[index] = out_planes[:, : rows * columns]
        return filtered.reshape(len(cells), len(out_planes), rows, columns)


def _get_filtered_size(cell_count: int) -> int:
    return max(cell_count // 2 - FILTER_BORDER, 0)


@inline_function
def _compute_responses(
    plane: UInt8Array, offset: int, width: int, weights: Array
) -> tuple[Vector, Vector, Vector, Vector]:
    """Return the responses of the four filters at every fourth cell from `offset`."""
    sum_0 = sum_1 = sum_2 = sum_3 = splat(np.int32(0))
    for row in range(_POOLED_SIZE):
        for half in range(2):
            cells = reinterpret(load(plane, offset + row * width + 4 * half, WIDE_LANES), np.int32)
            sum_0 = accumulate_dot_int8(sum_0, cells, weights[row, half, 0])
            sum_1 = accumulate_dot_int8(sum_1, cells, weights[row, half, 1])
            sum_2 = accumulate_dot_int8(sum_2, cells, weights[row, half, 2])
            sum_3 = accumulate_dot_int8(sum_3, cells, weights[row, half, 3])
    return sum_0, sum_1, sum_2, sum_3


@inline_function
def _quantize_response(response: Vector, gain: float, offset: float) -> Vector:
    value = fma(convert(response, np.float32), gain, offset)
    return convert(minimum(maximum(value, 0), 255), np.int32)


@kernel
def _filter_planes(
    planes: UInt8Array,
    start: int,
    width: int,
    weights: Int32Array,
    encoding: Float32Array,
    out: UInt8Array,
    out_start: int,
    out_rows: int,
    out_columns: int,
) -> None:
    for channel in range(len(planes)):
        plane = planes[channel]
        for y in range(out_rows):
            for x in range(0, out_columns, 2 * LANES):
                position = start + 2 * (y * width + x)
                even_responses = _compute_responses(plane, position, width, weights[channel])
                odd_responses = _compute_responses(plane, position + 2, width, weights[channel])
                for index in range(FILTER_COUNT):
                    gain = encoding[index, channel, _GAIN]
                    offset = encoding[index, channel, _OFFSET]
                    even = _quantize_response(even_responses[index], gain, offset)
                    odd = _quantize_response(odd_responses[index], gain, offset)
                    cells = reinterpret(convert(even | odd << 8, np.uint16), np.uint8)
                    out_channel = index * len(planes) + channel
                    store(out, (out_channel, out_start + y * out_columns + x), cells)
