"""A quantized network as data: a list of convolutions on uint8 tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np

from fastpyr.core.common.arrays import Array, Float32Array, Size
from fastpyr.core.common.validation import check_integer
from fastpyr.errors import InputError

RGB_CHANNELS = 3
GROUP_BYTES = 16  # consecutive inputs whose products are first summed in int16
MAX_PARTIAL_SUM = 128  # 255 times this fits in int16
OUTPUT_ZERO_POINT = 128

MAX_LAYER_COUNT = 256
MAX_STRIDE = 4
MAX_FAN_IN = 1 << 15  # keeps every int32 sum far from overflow
MAX_TENSOR_BYTES = 1 << 22
MAX_MULTIPLY_COUNT = 1 << 32  # per input
_MAX_SCALED_SUM = 2.0**30  # float32 to int32 conversion is undefined from 2**31


class Shape(NamedTuple):
    height: int
    width: int
    channels: int


def split_into_groups(weights: Array) -> Array:
    """Reshape (output, row, column, input) weights to (output, group, GROUP_BYTES).

    Each run of contiguous inputs is padded with zeros to whole groups. A run is a kernel row in
    the RGB image, and one pixel in any other tensor.
    """
    outputs, _, columns, inputs = weights.shape
    run_length = columns * inputs if inputs == RGB_CHANNELS else inputs
    runs = weights.reshape(outputs, -1, run_length)
    runs = np.pad(runs, ((0, 0), (0, 0), (0, -run_length % GROUP_BYTES)))
    return runs.reshape(outputs, -1, GROUP_BYTES)


def compute_partial_sum_bounds(weights: Array) -> Array:
    """Return, per output, the largest sum of same-signed weights that share an int16 lane.

    A lane accumulates inputs 0 and 1, or 2 and 3, of each four in a group.
    """
    lanes = split_into_groups(weights.astype(np.float64)).reshape(len(weights), -1, 4, 2, 2)
    positive = lanes.clip(min=0).sum(axis=(2, 4))
    negative = -lanes.clip(max=0).sum(axis=(2, 4))
    return np.asarray(np.maximum(positive, negative).max(axis=(1, 2)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    """One convolution. A fully connected layer is one whose kernel covers its input.

    An output is `floor(sum * scales + offsets + residual * residual_scales)`, clipped to 0..255.
    The clipping also implements ReLU.
    """

    weights: Array  # int8 (output, row, column, input); a depthwise layer has one input
    scales: Float32Array
    offsets: Float32Array
    is_depthwise: bool = False
    stride: int = 1
    padding: int = 0
    pad_value: int = 0  # the zero point of the input
    residual: int | None = None  # the index of the earlier layer whose output is added
    residual_scales: Float32Array | None = None

    def __post_init__(self) -> None:
        weights = self.weights
        if weights.dtype != np.int8 or weights.ndim != 4 or weights.size == 0:
            raise InputError(
                f"weights must be a non-empty 4-D int8 array; got {weights.dtype} {weights.shape}"
            )
        if len(weights) <= RGB_CHANNELS:
            raise InputError(f"a layer must have at least 4 outputs; got {len(weights)}")
        if weights[0].size > MAX_FAN_IN:
            raise InputError(f"fan-in must be at most {MAX_FAN_IN}; got {weights[0].size}")
        if not isinstance(self.is_depthwise, bool):
            raise InputError(f"is_depthwise must be a boolean; got {self.is_depthwise!r}")
        check_integer("stride", self.stride, 1, MAX_STRIDE)
        check_integer("padding", self.padding, 0, min(weights.shape[1:3]) - 1)
        check_integer("pad_value", self.pad_value, 0, 255)
        if (self.residual is None) != (self.residual_scales is None):
            raise InputError("residual and residual_scales must be set together")
        self._check_ranges()

    def _check_ranges(self) -> None:
        weight_sums = abs(self.weights.astype(np.int32)).sum(axis=(1, 2, 3))
        bounds = np.zeros(len(self.weights))
        for name, values, factor in (
            ("scales", self.scales, 255.0 * weight_sums),
            ("offsets", self.offsets, 1.0),
            ("residual_scales", self.residual_scales, 255.0),
        ):
            if values is not None:
                _check_vector(name, values, len(self.weights))
                bounds += abs(values.astype(np.float64)) * factor
        if bounds.max() > _MAX_SCALED_SUM:
            raise InputError(f"scaled sums must stay under 2**30; they reach {bounds.max():.3g}")
        if not self.is_depthwise:
            bound = compute_partial_sum_bounds(self.weights).max()
            if bound > MAX_PARTIAL_SUM:
                raise InputError(
                    f"the weights of an int16 partial sum must total at most {MAX_PARTIAL_SUM}; "
                    f"got {bound:g}"
                )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Return the shape of the output, or raise if the layer cannot read `input_shape`."""
        outputs, rows, columns, inputs = self.weights.shape
        channels = input_shape.channels
        if (outputs, inputs) != ((channels, 1) if self.is_depthwise else (outputs, channels)):
            raise InputError(f"weights of shape {self.weights.shape} cannot read {input_shape}")
        height = (input_shape.height + 2 * self.padding - rows) // self.stride + 1
        width = (input_shape.width + 2 * self.padding - columns) // self.stride + 1
        if min(height, width) < 1:
            raise InputError(f"a {rows}x{columns} kernel is larger than its input {input_shape}")
        return Shape(height, width, outputs)


@dataclass(frozen=True, eq=False)
class Network:
    """A chain of layers from an RGB image of `input_size` to one vector.

    The vector is `(last layer's output - OUTPUT_ZERO_POINT) * output_scales`.
    """

    input_size: Size
    layers: tuple[Layer, ...]
    output_scales: Float32Array

    def __post_init__(self) -> None:
        if len(self.input_size) != 2:
            raise InputError(f"input_size must be a height and a width; got {self.input_size!r}")
        for side in self.input_size:
            check_integer("input_size", side, 1, 1024)
        check_integer("the layer count", len(self.layers), 1, MAX_LAYER_COUNT)
        if self.shapes[-1][:2] != (1, 1):
            raise InputError(f"the last layer must output one pixel; got {self.shapes[-1]}")
        _check_vector("output_scales", self.output_scales, self.shapes[-1].channels)
        check_integer("the multiply count", self.multiply_count, 1, MAX_MULTIPLY_COUNT)

    @cached_property
    def shapes(self) -> list[Shape]:
        """The shape of the input, then that of each layer's output."""
        shapes = [Shape(*self.input_size, RGB_CHANNELS)]
        for index, layer in enumerate(self.layers):
            try:
                shapes.append(_check_layer(layer, shapes))
            except InputError as error:
                raise InputError(f"network layer {index}: {error}") from None
        return shapes

    @property
    def multiply_count(self) -> int:
        pairs = zip(self.layers, self.shapes[1:], strict=True)
        return sum(layer.weights.size * shape.height * shape.width for layer, shape in pairs)

    def to_arrays(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return the JSON settings and the arrays of a model file."""
        records = []
        arrays: dict[str, Array] = {"output_scales": self.output_scales}
        for index, layer in enumerate(self.layers):
            records.append(
                {
                    "type": "depthwise" if layer.is_depthwise else "convolution",
                    "stride": layer.stride,
                    "padding": layer.padding,
                    "pad_value": layer.pad_value,
                    "residual": layer.residual,
                }
            )
            arrays[f"weights_{index}"] = layer.weights
            arrays[f"scales_{index}"] = layer.scales
            arrays[f"offsets_{index}"] = layer.offsets
            if layer.residual_scales is not None:
                arrays[f"residual_scales_{index}"] = layer.residual_scales
        return {"input_size": list(self.input_size), "layers": records}, arrays

    @classmethod
    def from_arrays(cls, settings: Mapping[str, Any], arrays: Mapping[str, Array]) -> Self:
        """Invert `to_arrays`."""
        check_integer("the layer count", len(settings["layers"]), 1, MAX_LAYER_COUNT)
        layers = []
        for index, record in enumerate(settings["layers"]):
            try:
                layers.append(_read_layer(record, arrays, index))
            except InputError as error:
                raise InputError(f"network layer {index}: {error}") from None
        return cls(tuple(settings["input_size"]), tuple(layers), arrays["output_scales"])


def _read_layer(record: Mapping[str, Any], arrays: Mapping[str, Array], index: int) -> Layer:
    if record["type"] not in ("convolution", "depthwise"):
        raise InputError(f"type must be 'convolution' or 'depthwise'; got {record['type']!r}")
    return Layer(
        weights=arrays[f"weights_{index}"],
        scales=arrays[f"scales_{index}"],
        offsets=arrays[f"offsets_{index}"],
        is_depthwise=record["type"] == "depthwise",
        stride=record["stride"],
        padding=record["padding"],
        pad_value=record["pad_value"],
        residual=record["residual"],
        residual_scales=arrays.get(f"residual_scales_{index}"),
    )


def _check_layer(layer: Layer, earlier_shapes: list[Shape]) -> Shape:
    """Return the output shape of a layer that follows tensors of `earlier_shapes`."""
    shape = layer.compute_output_shape(earlier_shapes[-1])
    height, width, channels = earlier_shapes[-1]
    padded = (height + 2 * layer.padding, width + 2 * layer.padding, channels)
    if max(prod(shape), prod(padded)) > MAX_TENSOR_BYTES:
        raise InputError(f"tensors must be at most {MAX_TENSOR_BYTES} bytes; got {padded}, {shape}")
    if layer.residual is not None:
        check_integer("residual", layer.residual, 0, len(earlier_shapes) - 2)
        if earlier_shapes[layer.residual + 1] != shape:
            raise InputError(
                f"the residual must have shape {shape}; got {earlier_shapes[layer.residual + 1]}"
            )
    return shape


def _check_vector(name: str, values: Array, length: int) -> None:
    if values.dtype != np.float32 or values.shape != (length,):
        raise InputError(
            f"{name} must be {length} float32 values; got {values.dtype} {values.shape}"
        )
    if not np.isfinite(values).all():
        raise InputError(f"{name} must be finite")
