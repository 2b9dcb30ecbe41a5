"""The dependence of a channel's mean on scale: measured on images, and fitted as a power law."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastpyr.core.channels.base import ChannelType
from fastpyr.core.common.arrays import (
    Array,
    Float64Array,
    Int32Array,
    Size,
    UInt8Array,
    UInt16Array,
)
from fastpyr.core.imaging.rgb import validate_rgb
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.pyramid.acf_schedule import AcfSchedule
from fastpyr.core.pyramid.octaves import CellStream
from fastpyr.core.pyramid.schedule import Level
from fastpyr.core.pyramid.spec import PyramidSpec
from fastpyr.errors import InputError

SCALES_PER_OCTAVE = 8
OCTAVE_COUNT = 3
_MIN_RESPONSE_FRACTION = 1 / 50  # of the strongest image's; ratios of weaker ones are mostly noise
_MAX_UNBANDED_PIXELS = 1_000_000  # the cells of a larger image are summed band by band


class ScaleResponse(NamedTuple):
    """One image's mean absolute channel values, at scales descending from 1."""

    scales: Float64Array  # (level,)
    means: Float64Array  # (level, group)


class PowerLaw(NamedTuple):
    """`mean[level] ~ intercepts * scales[level] ** -lambdas`, for each group of channels."""

    lambdas: Float64Array  # (group,)
    intercepts: Float64Array  # (group,)
    scales: Float64Array  # (level,)
    ratios: Float64Array  # (used image, level, group): the means, relative to those at scale 1
    used_mask: Array  # (input image,): False where the response was too weak to use

    @property
    def mean(self) -> Float64Array:
        return np.asarray(self.ratios.mean(axis=0))

    @property
    def std(self) -> Float64Array:
        return np.asarray(self.ratios.std(axis=0, ddof=1))

    @property
    def error(self) -> Float64Array:
        """The mean absolute difference, over the levels, between `mean` and the fit."""
        fitted = self.intercepts * self.scales[1:, None] ** -self.lambdas
        return np.asarray(abs(self.mean[1:] - fitted).mean(axis=0))

    @property
    def per_image_lambdas(self) -> Float64Array:
        """The lambdas fitted to each used image separately, as (image, group)."""
        lambdas, _ = _fit_log_log(self.scales, self.ratios)
        return lambdas


def measure_response(
    rgb: UInt8Array, channels: ChannelType, cell: int = 4, indices: Sequence[int] | None = None
) -> ScaleResponse:
    """Return each group's mean absolute value at each level of an exact, unsmoothed pyramid.

    Level i has a scale near `2 ** (-i / SCALES_PER_OCTAVE)`. `indices` defaults to three octaves.
    """
    if indices is None:
        indices = range(OCTAVE_COUNT * SCALES_PER_OCTAVE + 1)
    rgb = crop_to_cells(validate_rgb(rgb), cell)
    plan = _plan_measurement(channels, cell, rgb.shape[:2], tuple(indices))
    spec = PyramidSpec(channels, plan.schedule)
    channel_means = _compute_channel_means(rgb, spec, plan.unique_levels)
    return ScaleResponse(plan.scales.copy(), channel_means[plan.rows] @ plan.group_weights)


class _MeasurementPlan(NamedTuple):
    """It holds no channel type, because equal ones may wrap different functions of a user."""

    schedule: AcfSchedule
    unique_levels: tuple[Level, ...]  # at coarse scales, adjacent levels may have the same size
    rows: list[int]  # the index in `unique_levels` of each requested level
    scales: Float64Array
    group_weights: Float64Array  # (channel, group)


@lru_cache(maxsize=256)
def _plan_measurement(
    channels: ChannelType, cell: int, size: Size, indices: tuple[int, ...]
) -> _MeasurementPlan:
    schedule = AcfSchedule(cell, SCALES_PER_OCTAVE, approximated=0, smooth=False)
    levels = [schedule.get_level(size, index) for index in indices]
    levels_by_size = {level.image_size: level for level in levels}
    rows = [list(levels_by_size).index(level.image_size) for level in levels]
    scales = np.sqrt(np.prod([level.image_size for level in levels], axis=1) / np.prod(size))
    groups = [channel.group for channel in channels.channels]
    membership = np.equal.outer(groups, range(channels.group_count))
    group_weights = membership / membership.sum(axis=0)
    return _MeasurementPlan(schedule, tuple(levels_by_size.values()), rows, scales, group_weights)


def compare_levels(channels: ChannelType, expected: UInt8Array, actual: UInt8Array) -> Float64Array:
    """Return sums over the cells of two levels, as (sum, channel), in the channels' own units.

    The sums are of expected ** 2, (actual - expected) ** 2, abs(expected) and abs(actual).
    """
    sums = np.empty((4, len(expected)))
    zeros = -channels.lows.astype(float) / channels.steps
    _sum_level_terms(expected.reshape(len(zeros), -1), actual.reshape(len(zeros), -1), zeros, sums)
    return np.asarray(sums * channels.steps.astype(float) ** [[2], [2], [1], [1]])


def crop_to_cells(rgb: UInt8Array, cell: int) -> UInt8Array:
    """Crop `rgb` so that scale 1 needs no resampling and scale 1/2 is exact."""
    height, width = (side - side % (2 * cell) or side for side in rgb.shape[:2])
    return rgb[:height, :width]


def find_usable_responses(responses: Sequence[ScaleResponse]) -> Array:
    """Return a mask of the images in which every group of channels has a usable response."""
    means = np.array([response.means[0] for response in responses])
    return np.asarray((means > _MIN_RESPONSE_FRACTION * means.max(axis=0)).all(axis=1))


def fit_power_law(responses: Sequence[ScaleResponse]) -> PowerLaw:
    """Fit a line to log mean ratio against log scale, excluding images with weak responses."""
    used_mask = find_usable_responses(responses)
    if not used_mask.any():
        raise InputError("cannot fit lambdas: in every image, a group of channels is about zero")
    log_scales = np.log([response.scales for response in responses])
    scales = np.exp(log_scales[used_mask].mean(axis=0))
    means = np.array([response.means for response in responses])
    ratios = means[used_mask] / means[used_mask, :1]
    lambdas, intercepts = _fit_log_log(scales, ratios.mean(axis=0))
    return PowerLaw(lambdas, intercepts, scales, ratios, used_mask)


def fit_lambdas(responses: Sequence[ScaleResponse]) -> tuple[float, ...]:
    """Return the lambdas for a `PyramidSpec`."""
    return round_lambdas(fit_power_law(responses).lambdas)


def round_lambdas(lambdas: Float64Array) -> tuple[float, ...]:
    """Round to five decimals, so that the result is the same on every CPU."""
    return tuple(round(float(value), 5) + 0.0 for value in lambdas)  # + 0.0 removes negative zero


def _fit_log_log(scales: Float64Array, ratios: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return lambdas and intercepts for `ratios` of shape (..., level, group).

    Scale 1 is excluded: only it lacks the blur of resampling, which the intercept absorbs.
    """
    octaves = -np.log2(scales[1:])
    log_ratios = np.log2(np.maximum(np.moveaxis(ratios, -2, 0)[1:], 1e-6))
    slopes, offsets = np.polyfit(octaves, log_ratios.reshape(len(octaves), -1), 1)
    shape = log_ratios.shape[1:]
    return slopes.reshape(shape), np.exp2(offsets).reshape(shape)


def _compute_channel_means(
    rgb: UInt8Array, spec: PyramidSpec, levels: Sequence[Level]
) -> Float64Array:
    """Return mean absolute values as (level, channel); a signed channel's plain mean is near 0."""
    gains, offsets = spec.channels.cell_encoding.T
    zeros = np.rint(offsets).astype(np.int32)
    if rgb.shape[0] * rgb.shape[1] <= _MAX_UNBANDED_PIXELS:
        stream = CellStream(rgb, spec, levels, band_rows=len(rgb))
    else:
        stream = CellStream(rgb, spec, levels, retained_rows=0)
    sums = np.zeros((len(levels), len(gains)), np.int64)
    summed_rows = dict(stream.completed_rows)
    for _ in stream.iterate_bands():
        for level, out in zip(levels, sums, strict=True):
            start, stop = summed_rows[level.index], stream.completed_rows[level.index]
            if stop > start:
                cells = stream.cells[level.index]
                _accumulate_absolute_values(cells, start, stop, level.shape[1], zeros, out)
        summed_rows = dict(stream.completed_rows)
    cell_counts = np.array([level.shape[0] * level.shape[1] for level in levels])
    return np.asarray(sums / gains / cell_counts[:, None])


@kernel
def _accumulate_absolute_values(
    cells: UInt16Array, start: int, stop: int, width: int, zeros: Int32Array, sums: Array
) -> None:
    for y in range(start, stop):
        for channel in range(len(zeros)):
            row = cells[y % len(cells), channel]
            zero = zeros[channel]
            total = 0
            for x in range(width):
                total += abs(np.int32(row[x]) - zero)
            sums[channel] += total


@inline_function
def _sum_distances(values: UInt8Array, zero: float) -> float:
    """Return the sum of `abs(values - zero)`, from integer sums, which LLVM may vectorize."""
    threshold = int(np.ceil(zero))
    signed_total = sign_total = np.int64(0)
    for index in range(len(values)):
        is_above = values[index] >= threshold
        signed_total += np.int64(values[index]) if is_above else -np.int64(values[index])
        sign_total += 1 if is_above else -1
    return float(signed_total - zero * sign_total)


@kernel
def _sum_level_terms(
    expected: UInt8Array, actual: UInt8Array, zeros: Float64Array, sums: Float64Array
) -> None:
    """Write the sums of `compare_levels` in steps. `zeros` are the bytes that represent 0."""
    for channel, zero in enumerate(zeros):
        total = square_total = error = np.int64(0)
        for index in range(expected.shape[1]):
            value = np.int64(expected[channel, index])
            difference = np.int64(actual[channel, index]) - value
            total += value
            square_total += value * value
            error += difference * difference
        sums[0, channel] = square_total - 2 * zero * total + zero * zero * expected.shape[1]
        sums[1, channel] = error
        sums[2, channel] = _sum_distances(expected[channel], zero)
        sums[3, channel] = _sum_distances(actual[channel], zero)
