"""Conversion from RGB bytes to CIE LUV, scaled as in the ACF toolbox, without gamma decoding."""

import numpy as np

from fastpyr.core.channels.base import Channel
from fastpyr.core.common.arrays import Float32Array, UInt8Array
from fastpyr.core.imaging.rgb import load_rgb, mix_colors
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.kernels.scratch import allocate_aligned
from fastpyr.core.kernels.simd import (
    LANES,
    Vector,
    floor,
    fma,
    load,
    maximum,
    permute,
    reinterpret,
    store,
)

LUV_CHANNELS = (
    Channel("L", 0.0, 0.371, fill_value=None),
    Channel("U", 0.18, 0.7, fill_value=None),
    Channel("V", 0.25, 0.8, fill_value=None),
)

_LUMINANCE_STEPS = 1024  # as in the toolbox's lookup table
_X = np.array([0.430574, 0.341550, 0.178325]) * _LUMINANCE_STEPS / 255
_Y = np.array([0.222015, 0.706655, 0.071330]) * _LUMINANCE_STEPS / 255
_Z = np.array([0.020183, 0.129553, 0.939180]) * _LUMINANCE_STEPS / 255
# Scaled so that 13 u' = U_NUMERATOR / DENOMINATOR and 13 v' = LUMINANCE / DENOMINATOR.
_U_NUMERATOR_WEIGHTS = tuple(_X * 4 / 9)
_LUMINANCE_WEIGHTS = tuple(_Y)
_DENOMINATOR_WEIGHTS = tuple((_X + 15 * _Y + 3 * _Z) / (13 * 9))
_WHITE_U = 0.197833
_WHITE_V = 0.468331
# The outputs are L / 270, (u + 88) / 270 and (v + 134) / 270.
_OUTPUT_RANGE = 270
_U_OFFSET = 88 / _OUTPUT_RANGE
_V_OFFSET = 134 / _OUTPUT_RANGE

_SEGMENT_COUNT = 8
_POLYNOMIAL_DEGREE = 4
_MANTISSA_BITS = 23


def _fit_lightness_polynomials() -> Float32Array:
    """Return the coefficients for `_compute_lightness` as (term, segment), highest power first."""
    steps = np.arange(_LUMINANCE_STEPS + 1, dtype=np.float32)
    luminance = steps.astype(float) / _LUMINANCE_STEPS
    lightness = np.where(steps > 9, 116 * np.cbrt(luminance) - 16, (29 / 3) ** 3 * luminance)
    lightness /= _OUTPUT_RANGE
    segments = np.maximum(steps - 2, 7).view(np.int32) >> _MANTISSA_BITS
    coefficients = allocate_aligned((_POLYNOMIAL_DEGREE + 1, LANES), np.float32)
    for segment in np.unique(segments):
        mask = segments == segment
        polynomial = np.polyfit(steps[mask].astype(float), lightness[mask], _POLYNOMIAL_DEGREE)
        coefficients[:, segment % _SEGMENT_COUNT :: _SEGMENT_COUNT] = polynomial[:, None]
    return coefficients


_LIGHTNESS_COEFFICIENTS = _fit_lightness_polynomials()


@inline_function
def _compute_lightness(step: Vector, coefficients: Float32Array) -> Vector:
    """Evaluate a piecewise polynomial of the quantized luminance.

    A float's exponent selects the segment. Steps up to 9, where lightness is linear, share one.
    """
    segment = reinterpret(maximum(step - 2, 7), np.int32) >> _MANTISSA_BITS
    lightness = permute(load(coefficients, (0, 0)), segment)
    for term in range(1, _POLYNOMIAL_DEGREE + 1):
        lightness = fma(lightness, step, permute(load(coefficients, (term, 0)), segment))
    return lightness


def convert_to_luv(rgb_rows: UInt8Array, top: int, planes: Float32Array) -> None:
    # As a compile-time constant, the table would occupy too many registers.
    _convert_to_luv(rgb_rows, top, _LIGHTNESS_COEFFICIENTS, planes)


@kernel
def _convert_to_luv(
    rgb_rows: UInt8Array, top: int, coefficients: Float32Array, planes: Float32Array
) -> None:
    width = rgb_rows.shape[1] // 3
    for y in range(len(rgb_rows)):
        out = planes[(top + y) % len(planes)]
        for column in range(0, width, LANES):
            x = min(column, width - LANES)
            color = load_rgb(rgb_rows, y, x)
            luminance = mix_colors(color, _LUMINANCE_WEIGHTS)
            lightness = _compute_lightness(floor(luminance), coefficients)
            reciprocal = 1 / (mix_colors(color, _DENOMINATOR_WEIGHTS) + 1e-30)
            u = fma(mix_colors(color, _U_NUMERATOR_WEIGHTS), reciprocal, -13 * _WHITE_U)
            v = fma(luminance, reciprocal, -13 * _WHITE_V)
            store(out, (0, x), lightness)
            store(out, (1, x), fma(lightness, u, _U_OFFSET))
            store(out, (2, x), fma(lightness, v, _V_OFFSET))
