"""Post-training quantization: from float layers and activation statistics to a `Network`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastpyr.core.common.arrays import Array, Float64Array, Size
from fastpyr.core.network.layers import (
    MAX_PARTIAL_SUM,
    OUTPUT_ZERO_POINT,
    RGB_CHANNELS,
    Layer,
    Network,
    compute_partial_sum_bounds,
)

# A float network reads (pixel - PIXEL_MEAN) / PIXEL_STD, which are ImageNet's.
PIXEL_MEAN = 114
PIXEL_STD = 58.0

_MIN_RELATIVE_RANGE = 0.01  # of the layer's largest; a channel may be silent during calibration
_MIN_STEP = 1e-12


class FloatLayer(NamedTuple):
    """A convolution with batch normalization folded in, and statistics of its output."""

    weights: Array  # (output, row, column, input), as in `Layer`
    biases: Array
    is_depthwise: bool
    stride: int
    padding: int
    residual: int | None
    has_relu: bool  # applied after the residual is added
    output_ranges: Array  # the largest magnitude to represent, per channel
    output_means: Array


class _Encoding(NamedTuple):
    """A tensor's real values are `(byte - zero_point) * steps`."""

    steps: Float64Array
    zero_point: int
    means: Float64Array  # of the real values


def quantize_network(input_size: Size, layers: Sequence[FloatLayer]) -> Network:
    """Return the 8-bit network. The last layer must have no ReLU."""
    image = _Encoding(np.full(RGB_CHANNELS, 1 / PIXEL_STD), PIXEL_MEAN, np.zeros(RGB_CHANNELS))
    outputs = [_choose_encoding(layer) for layer in layers]
    inputs = [image, *outputs]
    quantized = []
    for index, layer in enumerate(layers):
        residual = None if layer.residual is None else outputs[layer.residual]
        quantized.append(_quantize_layer(layer, inputs[index], outputs[index], residual))
    return Network(input_size, tuple(quantized), outputs[-1].steps.astype(np.float32))


def _choose_encoding(layer: FloatLayer) -> _Encoding:
    ranges = layer.output_ranges.astype(np.float64)
    ranges = np.maximum(ranges, max(_MIN_RELATIVE_RANGE * ranges.max(), 1e-3))
    zero_point = 0 if layer.has_relu else OUTPUT_ZERO_POINT
    return _Encoding(ranges / (255 - zero_point), zero_point, layer.output_means.astype(np.float64))


def _quantize_layer(
    layer: FloatLayer, source: _Encoding, output: _Encoding, residual: _Encoding | None
) -> Layer:
    per_input = (-1, 1, 1, 1) if layer.is_depthwise else (1, 1, 1, -1)
    weights = layer.weights * source.steps.reshape(per_input)
    integers, weight_steps = _round_weights(weights, layer.is_depthwise)
    rounded = integers * weight_steps[:, None, None, None]

    # Cancel the mean effect of the rounding errors, and the input's zero point.
    mean_inputs = (source.means / source.steps).reshape(per_input)
    corrections = (weights - rounded) * mean_inputs - rounded * source.zero_point
    biases = layer.biases + corrections.sum(axis=(1, 2, 3))
    residual_scales = None
    if residual is not None:
        biases -= residual.zero_point * residual.steps
        residual_scales = (residual.steps / output.steps).astype(np.float32)
    offsets = biases / output.steps + output.zero_point + 0.5  # the half makes floor round
    return Layer(
        weights=integers.astype(np.int8),
        scales=(weight_steps / output.steps).astype(np.float32),
        offsets=offsets.astype(np.float32),
        is_depthwise=layer.is_depthwise,
        stride=layer.stride,
        padding=layer.padding,
        pad_value=source.zero_point,
        residual=layer.residual,
        residual_scales=residual_scales,
    )


def _round_weights(weights: Float64Array, is_depthwise: bool) -> tuple[Float64Array, Float64Array]:
    """Return integer weights, and each output's smallest step that satisfies `Layer`'s bounds."""
    steps = np.maximum(abs(weights).max(axis=(1, 2, 3)) / 127, _MIN_STEP)
    if is_depthwise:
        return np.rint(weights / steps[:, None, None, None]), steps
    steps = np.maximum(steps, compute_partial_sum_bounds(weights) / MAX_PARTIAL_SUM)
    while True:
        integers = np.rint(weights / steps[:, None, None, None])
        overflows = compute_partial_sum_bounds(integers) > MAX_PARTIAL_SUM
        if not overflows.any():
            return integers, steps
        steps[overflows] *= 1.01
