"""Filters with int8 weights, divided into strips for `kernels.partial_sums`.

A band is up to STRIP_ROWS rows of a filter, and a strip is one column and channel group of a band.
A segment is the strips of one partial sum: two if their weights are small enough, else one.
"""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple, Self

import numpy as np

from fastpyr.core.channels.fhog import FhogChannels
from fastpyr.core.common.arrays import Array, Float32Array, Int32Array
from fastpyr.core.detectors.dpm.packed_levels import CHANNEL_GROUPS
from fastpyr.core.kernels.partial_sums import MAX_HALF_NORM, MAX_PAIR_SUM

STRIP_ROWS = 3  # filter rows that share one load of the cells under them

# The columns of `segments`. Each strip has four int8 weights for each of its rows.
FIRST_WEIGHTS, SECOND_WEIGHTS = 0, STRIP_ROWS
SEGMENT_BIASES = 2 * STRIP_ROWS  # two int16

# The columns of `bands`. A band's segments of one strip precede its pairs.
SEGMENT_START, SEGMENT_STOP, PAIR_START, BAND_TOP, BAND_HEIGHT = range(5)
BAND_BASELINE = 5  # the sum of its segments on cells outside the image
# The columns of `layouts`. The outside total is the response to such cells, before scaling.
BAND_START, BAND_STOP, OUTSIDE_TOTAL, WIDTH = range(4)


class QuantizedFilters(NamedTuple):
    segments: Int32Array  # (segment, column), for all filters
    positions: Int32Array  # (segment, strip, 2): the channel group, and x
    bands: Int32Array  # (band, column), for all filters
    layouts: Int32Array  # (filter, column)
    scales: Float32Array  # (filter,): the weight that one integer step represents

    @classmethod
    def from_filters(cls, filters: Sequence[Float32Array]) -> Self:
        all_segments, all_positions, layouts, scales = [], [], [], []
        bands: list[tuple[int, ...]] = []
        start = 0
        for weights in filters:
            quantized, scale = _quantize_weights(weights)
            _, height, width = quantized.shape
            band_start = len(bands)
            for rows in np.array_split(np.arange(height), ceil(height / STRIP_ROWS)):
                segments, positions, pair_start, total_bias = _build_segments(quantized[:, rows])
                baseline = total_bias + _compute_outside_total(quantized[:, rows])
                stop = start + len(segments)
                bands.append((start, stop, pair_start, rows[0], len(rows), baseline))
                all_segments.append(segments)
                all_positions.append(positions)
                start = stop
            outside_total = _compute_outside_total(quantized)
            layouts.append((band_start, len(bands), outside_total, width))
            scales.append(scale)
        return cls(
            np.concatenate(all_segments, dtype=np.int32),
            np.concatenate(all_positions, dtype=np.int32),
            np.array(bands, np.int32),
            np.array(layouts, np.int32),
            np.array(scales, np.float32),
        )


def _quantize_weights(weights: Float32Array) -> tuple[Array, float]:
    """Return int8 weights for the bytes of a level, and their scale."""
    byte_weights = weights * FhogChannels().steps[:, None, None]
    scale = max(abs(byte_weights).max() / np.float32(127), np.finfo(np.float32).tiny)
    return np.rint(byte_weights / scale).astype(np.int8), float(scale)


def _compute_outside_total(weights: Array) -> int:
    return 255 * int(weights[-1].sum())


def _build_segments(weights: Array) -> tuple[Array, Array, int, int]:
    """Return one band's segments, their positions, the first pair's index, and the total bias."""
    positions, strips = _split_into_strips(weights)
    indices = _pair_strips(_compute_half_norms(strips))
    segment_weights = np.concatenate([strips, np.zeros_like(strips[:1])])[indices]
    # Move the smallest possible sum of each half to the smallest int16.
    min_sums = 255 * np.minimum(segment_weights, 0).sum(axis=(1, 2, 4))
    biases = (np.iinfo(np.int16).min - min_sums).astype(np.int16)
    words = segment_weights.reshape(len(indices), -1).view(np.int32)
    is_pair = indices[:, 1] >= 0
    order = np.argsort(is_pair)
    segments = np.c_[words, biases.view(np.int32)]
    return segments[order], positions[indices[order]], int((~is_pair).sum()), int(biases.sum())


def _split_into_strips(weights: Array) -> tuple[Array, Array]:
    """Return positions as (strip, 2) and weights as (strip, row, half, 2).

    A strip that exceeds the limits of a partial sum becomes several with smaller weights.
    """
    _, height, width = weights.shape
    padded = np.zeros((CHANNEL_GROUPS, 4, STRIP_ROWS, width), np.int8)
    padded[:, :, :height] = weights.reshape(CHANNEL_GROUPS, 4, height, width)
    strips = padded.transpose(0, 3, 2, 1).reshape(-1, STRIP_ROWS, 2, 2).copy()
    positions = np.indices((CHANNEL_GROUPS, width)).reshape(2, -1).T
    while True:
        norms = _compute_half_norms(strips).max(axis=1)
        pair_sums = abs(strips.sum(axis=3)).max(axis=(1, 2))
        is_too_large = (norms > MAX_HALF_NORM) | (pair_sums > MAX_PAIR_SUM)
        if not is_too_large.any():
            return positions, strips
        shares = strips[is_too_large] // 2
        strips[is_too_large] -= shares
        strips = np.concatenate([strips, shares])
        positions = np.concatenate([positions, positions[is_too_large]])


def _compute_half_norms(strips: Array) -> Array:
    return np.asarray(abs(strips).sum(axis=(1, 3)))


def _pair_strips(half_norms: Array) -> Array:
    """Return indices as (segment, 2): the largest remaining strip, with the largest one that fits.

    If none fits, the second index is -1.
    """
    fits = (half_norms[:, None] + half_norms <= MAX_HALF_NORM).all(axis=2).tolist()
    remaining = np.argsort(-half_norms.max(axis=1)).tolist()
    pairs = []
    while remaining:
        largest = remaining.pop(0)
        partner = next((strip for strip in remaining if fits[largest][strip]), -1)
        if partner >= 0:
            remaining.remove(partner)
        pairs.append((largest, partner))
    return np.array(pairs)
