"""A network laid out for the kernel: packed weights, and tables of offsets into one buffer."""

from typing import NamedTuple

import numpy as np

from fastpyr.core.common.arrays import Array, Float32Array, Int32Array, UInt8Array
from fastpyr.core.kernels.scratch import allocate_aligned
from fastpyr.core.kernels.simd import LANES
from fastpyr.core.network.layers import (
    GROUP_BYTES,
    RGB_CHANNELS,
    Layer,
    Network,
    Shape,
    split_into_groups,
)

TILE_PIXELS = 4
TILE_CHANNELS = 2 * LANES
_CACHE_LINE = 64

# The columns of `Plan.tiles`, and the rows of `Plan.coefficients`.
INPUT, OUTPUT, RESIDUAL = range(3)
SCALE, OFFSET, RESIDUAL_SCALE = range(3)

_LAYER_RECORD = np.dtype(
    [
        ("is_depthwise", np.int64),
        ("has_residual", np.int64),
        ("weight_start", np.int64),
        ("channel_start", np.int64),
        ("channel_stop", np.int64),
        ("tile_start", np.int64),
        ("tile_stop", np.int64),
        ("tap_start", np.int64),
        ("tap_stop", np.int64),
    ]
)


class Plan(NamedTuple):
    layers: Array  # a _LAYER_RECORD each, with its ranges in the arrays below
    weights: Int32Array  # in the order in which the kernel reads them
    coefficients: Float32Array  # (3, channel)
    tiles: Int32Array  # (tile, output pixel, 3): offsets into the activations
    taps: Int32Array  # offsets from a pixel's INPUT to each group, or depthwise tap, of its window
    input_rows: Int32Array  # the offset of each row of the input image
    activations: UInt8Array  # all tensors, with their padding filled in; not thread-safe


class _Tensor(NamedTuple):
    offsets: Array  # (row, column) of each pixel, padding included
    padding: int
    pixel_stride: int

    @property
    def interior(self) -> Array:
        rows, columns = self.offsets.shape
        padding = self.padding
        return self.offsets[padding : rows - padding, padding : columns - padding]


def build_plan(network: Network) -> Plan:
    """Lay out a network for this CPU's vector width."""
    tensors, activations = _allocate_tensors(network)
    layers = network.layers
    weights = [_pack_weights(layer) for layer in layers]
    coefficients = [_pack_coefficients(layer) for layer in layers]
    tiles = [_list_tiles(layer, tensors, index) for index, layer in enumerate(layers)]
    taps = [_list_taps(layer, tensors[index]) for index, layer in enumerate(layers)]

    records = np.zeros(len(layers), _LAYER_RECORD)
    records["is_depthwise"] = [layer.is_depthwise for layer in layers]
    records["has_residual"] = [layer.residual is not None for layer in layers]
    records["weight_start"], _ = _compute_ranges(weights)
    records["channel_start"], records["channel_stop"] = _compute_ranges(coefficients)
    records["tile_start"], records["tile_stop"] = _compute_ranges(tiles)
    records["tap_start"], records["tap_stop"] = _compute_ranges(taps)
    return Plan(
        layers=records,
        weights=_copy_aligned(np.concatenate(weights)),
        coefficients=_copy_aligned(np.concatenate(coefficients).T),
        tiles=np.concatenate(tiles).astype(np.int32),
        taps=np.concatenate(taps).astype(np.int32),
        input_rows=tensors[0].interior[:, 0].astype(np.int32),
        activations=activations,
    )


def _compute_ranges(parts: list[Array]) -> tuple[Array, Array]:
    """Return where each part starts and stops in their concatenation."""
    bounds = np.cumsum([0, *map(len, parts)])
    return bounds[:-1], bounds[1:]


def _copy_aligned(array: Array) -> Array:
    copy = allocate_aligned(array.shape, array.dtype)
    copy[...] = array
    return copy


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _pad_axis(array: Array, axis: int, length: int) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, length - array.shape[axis])
    return np.pad(array, widths)


def _allocate_tensors(network: Network) -> tuple[list[_Tensor], UInt8Array]:
    """Give each tensor its own memory, with the padding that the layer which reads it needs."""
    tensors: list[_Tensor] = []
    blocks: list[UInt8Array] = []
    readers = [*network.layers, None]
    for shape, reader in zip(network.shapes, readers, strict=True):
        padding, pad_value = (reader.padding, reader.pad_value) if reader else (0, 0)
        stride = _round_up(shape.channels, TILE_CHANNELS) if tensors else shape.channels
        padded = Shape(shape.height + 2 * padding, shape.width + 2 * padding, stride)
        start = sum(block.size for block in blocks)
        offsets = start + stride * np.arange(padded.height * padded.width)
        tensors.append(_Tensor(offsets.reshape(padded[:2]), padding, stride))
        # Whole vectors may be read past the last pixel; their weights are zero.
        size = _round_up(offsets.size * stride + TILE_CHANNELS, _CACHE_LINE)
        blocks.append(np.full(size, pad_value, np.uint8))
    return tensors, np.concatenate(blocks)


def _pack_weights(layer: Layer) -> Int32Array:
    """Return (channel tile, tap, channel) lanes: one int16 if depthwise, else four int8."""
    weights = _pad_axis(layer.weights, 0, _round_up(len(layer.weights), TILE_CHANNELS))
    if layer.is_depthwise:
        lanes = weights.astype(np.int16).view(np.uint16).astype(np.int32)
    else:
        lanes = split_into_groups(weights).view(np.int32)
    return lanes.reshape(len(weights) // TILE_CHANNELS, TILE_CHANNELS, -1).swapaxes(1, 2).ravel()


def _pack_coefficients(layer: Layer) -> Float32Array:
    table = np.zeros((len(layer.weights), 3), np.float32)
    table[:, SCALE] = layer.scales
    table[:, OFFSET] = layer.offsets
    if layer.residual_scales is not None:
        table[:, RESIDUAL_SCALE] = layer.residual_scales
    return _pad_axis(table, 0, _round_up(len(table), TILE_CHANNELS))


def _list_tiles(layer: Layer, tensors: list[_Tensor], index: int) -> Array:
    outputs = tensors[index + 1].interior
    height, width = outputs.shape
    table = np.zeros((outputs.size, 3), np.int64)
    windows = tensors[index].offsets[:: layer.stride, :: layer.stride]
    table[:, INPUT] = windows[:height, :width].ravel()
    table[:, OUTPUT] = outputs.ravel()
    if layer.residual is not None:
        table[:, RESIDUAL] = tensors[layer.residual + 1].interior.ravel()
    # The last tile is filled with repeats of the last pixel.
    padded = np.pad(table, ((0, -len(table) % TILE_PIXELS), (0, 0)), mode="edge")
    return padded.reshape(-1, TILE_PIXELS, 3)


def _list_taps(layer: Layer, source: _Tensor) -> Array:
    _, rows, columns, inputs = layer.weights.shape
    window: Array = source.offsets[:rows, :columns] - source.offsets[0, 0]
    if layer.is_depthwise:
        return window.ravel()
    if inputs == RGB_CHANNELS:
        return np.ravel(window[:, :1] + np.arange(0, columns * inputs, GROUP_BYTES))
    return np.ravel(window[..., None] + np.arange(0, inputs, GROUP_BYTES))
