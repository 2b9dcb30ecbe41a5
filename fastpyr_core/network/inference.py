"""Running a quantized network. Sums are exact integers, so every CPU gives the same bytes."""

from typing import Any

import numpy as np

from fastpyr.core.common.arrays import Float32Array, Int32Array, UInt8Array
from fastpyr.core.kernels.compilation import inline_function, kernel, subroutine
from fastpyr.core.kernels.integer_ops import accumulate_dot_int16
from fastpyr.core.kernels.scratch import memoize_with_scratch
from fastpyr.core.kernels.simd import LANES, Vector, convert, fma, load, splat, store
from fastpyr.core.network.layers import OUTPUT_ZERO_POINT, Network
from fastpyr.core.network.plan import (
    INPUT,
    OFFSET,
    OUTPUT,
    RESIDUAL,
    RESIDUAL_SCALE,
    SCALE,
    TILE_CHANNELS,
    Plan,
    build_plan,
)
from fastpyr.core.network.primitives import (
    Group,
    add_group_dots,
    broadcast_bytes,
    pack_to_bytes,
)

type _Sums = tuple[Vector, Vector]  # of TILE_CHANNELS channels at one pixel
type _Coefficients = tuple[Vector, Vector, Vector]  # by the rows of `Plan.coefficients`
type _Tile = tuple[_Sums, _Sums, _Sums, _Sums]


def run_network(network: Network, images: UInt8Array) -> Float32Array:
    """Return the network's outputs for (image, row, column, 3) RGB images of its input size."""
    if images.dtype != np.uint8 or images.shape[1:] != network.shapes[0]:
        raise ValueError(
            f"images must be uint8 of shape {network.shapes[0]}; got {images.dtype} {images.shape}"
        )
    outputs = np.empty((len(images), len(network.output_scales)), np.uint8)
    rows = images.reshape(len(images), images.shape[1], 3 * images.shape[2])
    _run_images(_get_plan(network), rows, outputs)
    return (outputs.astype(np.float32) - OUTPUT_ZERO_POINT) * network.output_scales


@memoize_with_scratch
def _get_plan(network: Network) -> Plan:
    return build_plan(network)


@kernel
def _run_images(plan: Plan, images: UInt8Array, outputs: UInt8Array) -> None:
    activations = plan.activations
    for index in range(len(images)):
        for row in range(images.shape[1]):
            source, target = images[index, row], activations[plan.input_rows[row] :]
            for byte in range(len(source)):
                target[byte] = source[byte]
        for layer in range(len(plan.layers)):
            _run_layer(plan, plan.layers[layer])
        for channel in range(outputs.shape[1]):
            outputs[index, channel] = activations[plan.tiles[-1, 0, OUTPUT] + channel]


@subroutine
def _run_layer(plan: Plan, layer: Any) -> None:
    taps = plan.taps[layer.tap_start : layer.tap_stop]
    tiles = plan.tiles[layer.tile_start : layer.tile_stop]
    is_depthwise = layer.is_depthwise
    has_residual = layer.has_residual
    lanes_per_channel = len(taps) if is_depthwise else 4 * len(taps)
    for channel in range(0, layer.channel_stop - layer.channel_start, TILE_CHANNELS):
        weights = plan.weights[layer.weight_start + channel * lanes_per_channel :]
        channel_activations = plan.activations[channel:]
        low = _load_coefficients(plan.coefficients, layer.channel_start + channel)
        high = _load_coefficients(plan.coefficients, layer.channel_start + channel + LANES)
        for index in range(len(tiles)):
            pixels = tiles[index]
            if is_depthwise:
                sums = _convolve_depthwise(channel_activations, pixels, taps, weights)
            else:
                sums = _convolve(plan.activations, pixels, taps, weights)
            _store_pixel(channel_activations, pixels[0], sums[0], low, high, has_residual)
            _store_pixel(channel_activations, pixels[1], sums[1], low, high, has_residual)
            _store_pixel(channel_activations, pixels[2], sums[2], low, high, has_residual)
            _store_pixel(channel_activations, pixels[3], sums[3], low, high, has_residual)


@inline_function
def _convolve(
    activations: UInt8Array, pixels: Int32Array, taps: Int32Array, weights: Int32Array
) -> _Tile:
    zero = splat(np.int32(0))
    first = second = third = fourth = (zero, zero)
    is_single_pixel = pixels[1, OUTPUT] == pixels[0, OUTPUT]  # as in a fully connected layer
    if is_single_pixel:
        for tap in range(len(taps)):
            low = _load_group_weights(weights, 4 * TILE_CHANNELS * tap)
            high = _load_group_weights(weights, 4 * TILE_CHANNELS * tap + LANES)
            first = _add_group(first, activations, pixels[0, INPUT] + taps[tap], low, high)
        return first, first, first, first
    for tap in range(len(taps)):
        low = _load_group_weights(weights, 4 * TILE_CHANNELS * tap)
        high = _load_group_weights(weights, 4 * TILE_CHANNELS * tap + LANES)
        offset = taps[np.uint64(tap)]
        first = _add_group(first, activations, pixels[0, INPUT] + offset, low, high)
        second = _add_group(second, activations, pixels[1, INPUT] + offset, low, high)
        third = _add_group(third, activations, pixels[2, INPUT] + offset, low, high)
        fourth = _add_group(fourth, activations, pixels[3, INPUT] + offset, low, high)
    return first, second, third, fourth


@inline_function
def _load_group_weights(weights: Int32Array, start: int) -> Group:
    return (
        load(weights, start),
        load(weights, start + TILE_CHANNELS),
        load(weights, start + 2 * TILE_CHANNELS),
        load(weights, start + 3 * TILE_CHANNELS),
    )


@inline_function
def _add_group(sums: _Sums, activations: UInt8Array, start: int, low: Group, high: Group) -> _Sums:
    values = (
        broadcast_bytes(activations, start),
        broadcast_bytes(activations, start + 4),
        broadcast_bytes(activations, start + 8),
        broadcast_bytes(activations, start + 12),
    )
    return add_group_dots(sums[0], values, low), add_group_dots(sums[1], values, high)


@inline_function
def _convolve_depthwise(
    activations: UInt8Array, pixels: Int32Array, taps: Int32Array, weights: Int32Array
) -> _Tile:
    zero = splat(np.int32(0))
    first = second = third = fourth = (zero, zero)
    for tap in range(len(taps)):
        low = load(weights, TILE_CHANNELS * tap)
        high = load(weights, TILE_CHANNELS * tap + LANES)
        offset = taps[np.uint64(tap)]
        first = _add_tap(first, activations, pixels[0, INPUT] + offset, low, high)
        second = _add_tap(second, activations, pixels[1, INPUT] + offset, low, high)
        third = _add_tap(third, activations, pixels[2, INPUT] + offset, low, high)
        fourth = _add_tap(fourth, activations, pixels[3, INPUT] + offset, low, high)
    return first, second, third, fourth


@inline_function
def _add_tap(sums: _Sums, activations: UInt8Array, start: int, low: Vector, high: Vector) -> _Sums:
    return (
        accumulate_dot_int16(sums[0], convert(load(activations, start), np.int32), low),
        accumulate_dot_int16(sums[1], convert(load(activations, start + LANES), np.int32), high),
    )


@inline_function
def _load_coefficients(coefficients: Float32Array, channel: int) -> _Coefficients:
    return (
        load(coefficients, (SCALE, channel)),
        load(coefficients, (OFFSET, channel)),
        load(coefficients, (RESIDUAL_SCALE, channel)),
    )


@inline_function
def _store_pixel(
    activations: UInt8Array,
    pixel: Int32Array,
    sums: _Sums,
    low: _Coefficients,
    high: _Coefficients,
    has_residual: bool,
) -> None:
    """Requantize one pixel's sums, and store them as bytes."""
    low_values = fma(convert(sums[0], np.float32), low[SCALE], low[OFFSET])
    high_values = fma(convert(sums[1], np.float32), high[SCALE], high[OFFSET])
    if has_residual:
        low_residual = convert(load(activations, pixel[RESIDUAL]), np.float32)
        high_residual = convert(load(activations, pixel[RESIDUAL] + LANES), np.float32)
        low_values = fma(low_residual, low[RESIDUAL_SCALE], low_values)
        high_values = fma(high_residual, high[RESIDUAL_SCALE], high_values)
    packed = pack_to_bytes(convert(low_values, np.int32), convert(high_values, np.int32))
    store(activations, pixel[OUTPUT], packed)
