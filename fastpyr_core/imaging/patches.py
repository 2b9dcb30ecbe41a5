"""Regions of an RGB image, resampled to one size. The image's border is replicated."""

from math import ceil
from typing import NamedTuple

import numpy as np

from fastpyr.core.common.arrays import Float32Array, Float64Array, Size, UInt8Array
from fastpyr.core.imaging.filter_plans import (
    PERMUTE_LANES,
    SPAN_START,
    SPAN_STOP,
    Passes,
    Taps,
    allocate_passes,
    allocate_taps,
    fill_passes,
    fill_resampling_taps,
)
from fastpyr.core.imaging.filters_float import filter_horizontally, get_row_buffer
from fastpyr.core.imaging.rgb import flatten_rgb_rows, load_rgb
from fastpyr.core.kernels.compilation import inline_function, kernel, subroutine
from fastpyr.core.kernels.rgb_shuffles import interleave_rgb
from fastpyr.core.kernels.scratch import ScratchKey
from fastpyr.core.kernels.simd import LANES, convert, fma, load, splat, store

_REGION_ROW_KEY = ScratchKey()
_PATCH_ROW_KEY = ScratchKey()


class _Workspace(NamedTuple):
    """Buffers that are refilled for each region."""

    vertical: Taps
    horizontal: Taps
    passes: Passes  # the vectorized `horizontal` taps
    region_row: Float32Array  # (plane, column), after the vertical filter
    patch_row: Float32Array  # (plane, column), after both filters


def extract_patches(rgb: UInt8Array, regions: Float64Array, size: Size) -> UInt8Array:
    """Resample each (x, y, width, height) region to `size`.

    The result has shape (row, region, column, 3), so it is also one image of adjacent patches.
    """
    height, width = size
    out = np.empty((height, len(regions), width, 3), np.uint8)
    if len(regions) == 0:
        return out
    max_width, max_height = regions[:, 2:].max(axis=0).tolist()
    horizontal = allocate_taps(width, ceil(max_width / width) + 2)
    workspace = _Workspace(
        vertical=allocate_taps(height, ceil(max_height / height) + 2),
        horizontal=horizontal,
        passes=allocate_passes(horizontal),
        region_row=get_row_buffer(_REGION_ROW_KEY, 3, rgb.shape[1]),
        patch_row=get_row_buffer(_PATCH_ROW_KEY, 3, width),
    )
    regions = np.ascontiguousarray(regions, np.float64)
    _resample_regions(flatten_rgb_rows(rgb), rgb.shape[1], regions, workspace, out)
    return out


@kernel
def _resample_regions(
    rgb_rows: UInt8Array,
    image_width: int,
    regions: Float64Array,
    workspace: _Workspace,
    out: UInt8Array,
) -> None:
    vertical, horizontal, (table, pass_weights, box_size), region_row, patch_row = workspace
    spans, weights = horizontal
    patch_height, _, patch_width, _ = out.shape
    for index in range(len(regions)):
        left, top, width, height = regions[index]
        fill_resampling_taps(len(rgb_rows), top, height / patch_height, 0, vertical)
        fill_resampling_taps(image_width, left, width / patch_width, 0, horizontal)
        pass_count = fill_passes(
            spans, weights, region_row.shape[1], PERMUTE_LANES, table, pass_weights
        )
        passes = Passes(table[:pass_count], pass_weights[:pass_count], box_size)
        x_start, x_stop = spans[0, SPAN_START], spans[-1, SPAN_STOP]
        for y in range(patch_height):
            _filter_rgb_vertically(rgb_rows, vertical, y, x_start, x_stop, region_row)
            filter_horizontally(region_row, passes, patch_row)
            _store_pixels(patch_row, patch_width, out[y, index].reshape(3 * patch_width))


@subroutine
def _filter_rgb_vertically(
    rgb_rows: UInt8Array, taps: Taps, output: int, x_start: int, x_stop: int, out: Float32Array
) -> None:
    start, stop = taps.spans[output, SPAN_START], taps.spans[output, SPAN_STOP]
    for column in range(x_start, x_stop, LANES):
        x = min(column, rgb_rows.shape[1] // 3 - LANES)
        red_sum = green_sum = blue_sum = splat(np.float32(0.5))  # so that truncation rounds
        for tap in range(stop - start):
            red, green, blue = load_rgb(rgb_rows, start + tap, x)
            weight = taps.weights[output, tap]
            red_sum = fma(red, weight, red_sum)
            green_sum = fma(green, weight, green_sum)
            blue_sum = fma(blue, weight, blue_sum)
        store(out, (0, x), red_sum)
        store(out, (1, x), green_sum)
        store(out, (2, x), blue_sum)


@inline_function
def _store_pixels(planes: Float32Array, width: int, out: UInt8Array) -> None:
    """Truncate one row of three planes to interleaved bytes."""
    vectorized_width = width // LANES * LANES
    for x in range(0, vectorized_width, LANES):
        red = convert(load(planes, (0, x)), np.uint8)
        green = convert(load(planes, (1, x)), np.uint8)
        blue = convert(load(planes, (2, x)), np.uint8)
        store(out, 3 * x, interleave_rgb(red, green, blue))
    for x in range(vectorized_width, width):
        for plane in range(3):
            out[3 * x + plane] = np.int32(planes[plane, x])
