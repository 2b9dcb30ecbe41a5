"""Quantized networks with random weights, and a slow reference for running them."""

import hashlib
import os
from importlib.util import find_spec

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from fastpyr.core.network.inference import run_network
from fastpyr.core.network.layers import (
    MAX_PARTIAL_SUM,
    OUTPUT_ZERO_POINT,
    Layer,
    Network,
    Shape,
    compute_partial_sum_bounds,
)

# CI must have the extra, so there these tests fail without it.
requires_torch = pytest.mark.skipif(
    not (os.environ.get("CI") or (find_spec("torch") and find_spec("timm"))),
    reason="needs the extra fastpyr[neural]",
)


def create_layer(rng, shape, outputs=None, kernel=(1, 1), residual=None, **options):
    """Return a layer whose outputs spread over 0..255. It is depthwise if `outputs` is None."""
    is_depthwise = outputs is None
    inputs = 1 if is_depthwise else shape.channels
    outputs = outputs or shape.channels
    weights = rng.integers(-128, 128, (outputs, *kernel, inputs))
    if not is_depthwise:
        factors = MAX_PARTIAL_SUM / compute_partial_sum_bounds(weights)
        weights = np.trunc(weights * np.minimum(factors, 1)[:, None, None, None])
    # Scales are powers of two, so that the reference needs no fused multiply-add.
    norms = np.sqrt((weights**2).sum(axis=(1, 2, 3)) + 1)
    scales = 2.0 ** -np.floor(np.log2(norms))
    offsets = np.rint(128 - 128 * scales * weights.sum(axis=(1, 2, 3)))
    residual_scales = None
    if residual is not None:
        residual_scales = rng.choice(np.float32([0.25, 0.5]), outputs)
    return Layer(
        weights=weights.astype(np.int8),
        scales=scales.astype(np.float32),
        offsets=offsets.astype(np.float32),
        is_depthwise=is_depthwise,
        pad_value=int(rng.integers(256)),
        residual=residual,
        residual_scales=residual_scales,
        **options,
    )


def create_network(seed, input_size=(18, 11), width=24):
    """Return a network that has every kind of layer, and the five outputs of a rescorer."""
    rng = np.random.default_rng(seed)
    layers = []
    shape = Shape(*input_size, 3)
    for options in (
        {"outputs": width, "kernel": (3, 3), "stride": 2, "padding": 1},
        {"outputs": width + 9, "kernel": (3, 2), "padding": 1},
        {"outputs": 2 * width},
        {"kernel": (5, 5), "padding": 2},
        {"outputs": width + 9, "residual": 1},
        {"kernel": (3, 3), "padding": 1, "residual": 4},
        {"kernel": (3, 3), "padding": 1, "stride": 2},
    ):
        layers.append(create_layer(rng, shape, **options))
        shape = layers[-1].compute_output_shape(shape)
    layers.append(create_layer(rng, shape, 5, shape[:2]))
    return Network(input_size, tuple(layers), np.full(5, 1 / 64, np.float32))


def run_reference(network, images):
    tensors = [images.astype(np.int64)]
    for layer in network.layers:
        padding = ((0, 0), *[(layer.padding, layer.padding)] * 2, (0, 0))
        padded = np.pad(tensors[-1], padding, constant_values=layer.pad_value)
        windows = sliding_window_view(padded, layer.weights.shape[1:3], axis=(1, 2))
        windows = windows[:, :: layer.stride, :: layer.stride]
        if layer.is_depthwise:
            sums = np.einsum("nyxcij,cij->nyxc", windows, layer.weights[..., 0])
        else:
            sums = np.einsum("nyxcij,oijc->nyxo", windows, layer.weights)
        values = sums * layer.scales.astype(np.float64) + layer.offsets
        if layer.residual is not None:
            values += tensors[layer.residual + 1] * layer.residual_scales
        tensors.append(np.floor(values).clip(0, 255).astype(np.int64))
    return (tensors[-1][:, 0, 0] - OUTPUT_ZERO_POINT) * network.output_scales


def compute_network_digest():
    """Return a digest of the outputs of several networks, to compare between CPUs."""
    digest = hashlib.sha256()
    for seed, input_size, width in (0, (1, 1), 4), (1, (18, 11), 24), (2, (32, 17), 64):
        images = np.random.default_rng(seed).integers(0, 256, (3, *input_size, 3), np.uint8)
        digest.update(run_network(create_network(seed, input_size, width), images).tobytes())
    return digest.hexdigest()
