"""The first two layers of HMAX, with the parameters of Serre et al.

A filter's disc has eightfold symmetry. Three signed sums of eight mirrored pixels serve every
orientation and size, so S1 needs an eighth of the multiplications.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastpyr.core.common.arrays import Array, Float32Array, Float64Array, Int32Array, UInt8Array
from fastpyr.core.descriptors.batches import validate_windows
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch
from fastpyr.core.kernels.simd import (
    LANES,
    Vector,
    compute_pitch,
    convert,
    fma,
    load,
    maximum,
    splat,
    sqrt,
    store,
)

SIZES = tuple(range(7, 39, 2))
ANGLES = (0, 45, 90, 135)  # of the normal to the stripes, from the x axis toward y (down)
POOL_SIZES = tuple(range(8, 24, 2))  # one for each band of two sizes
_ASPECT = 0.3
_HALO = SIZES[-1] // 2
_VECTOR_WIDTH = 2 * LANES  # so that each loaded weight is used twice

_PADDED_KEY = ScratchKey()
_ENERGY_KEY = ScratchKey()
_FOLDS_KEY = ScratchKey()
_ROW_KEY = ScratchKey()
_STRIPS_KEY = ScratchKey()


class _FilterBank(NamedTuple):
    offsets: Int32Array  # (tap, 2): the points of an octant, nearest first
    counts: Int32Array  # (band,): how many taps lie in the band's larger disc
    weights: Float32Array  # (band, tap, size in the band, term)


class _Workspace(NamedTuple):
    padded: Float32Array  # the window, with its border repeated
    energy: Array  # the integral image of its squares, modulo 2 ** 32
    folds: Float32Array  # (tap, fold and pixel)


def make_gabor_filter(size: int, angle: float) -> Float64Array:
    """Return an S1 filter: a Gabor function on a disc, with zero mean and unit norm."""
    sigma = 0.0036 * size**2 + 0.35 * size + 0.18
    wavelength = sigma / 0.8
    radians = np.radians(angle)
    y, x = np.indices((size, size)) - size // 2
    normal = x * np.cos(radians) + y * np.sin(radians)
    tangent = y * np.cos(radians) - x * np.sin(radians)
    envelope = np.exp(-(normal**2 + (_ASPECT * tangent) ** 2) / (2 * sigma**2))
    wave = envelope * np.cos(2 * np.pi * normal / wavelength)
    disc = np.hypot(x, y) <= size / 2
    wave = (wave - wave[disc].mean()) * disc
    return np.asarray(wave / np.linalg.norm(wave))


def s1(windows: ArrayLike) -> Float32Array:
    """Return |response| / patch norm for each filter, with shape (window, size, angle, y, x)."""
    batch = validate_windows(windows, 1)
    count, height, width = batch.shape
    out = np.empty((count, len(SIZES), len(ANGLES), height, width), np.float32)
    workspace, row = _get_workspace(height, width)
    for window, layer in zip(batch, out, strict=True):
        _pad_and_integrate(window, workspace)
        for y in range(height):
            _compute_s1_row(workspace, _build_filter_bank(), y, width, row)
            layer[:, :, y] = row[..., :width]
    return out


def c1(windows: ArrayLike) -> Float32Array:
    """Return a row for each grayscale window, ordered by band, angle, pool row, pool column.

    A pool is the maximum of S1 over a square and two sizes. Pools overlap by half, and each
    band's grid of whole pools is centered in the window.
    """
    batch = validate_windows(windows, POOL_SIZES[-1])
    count, height, width = batch.shape
    pool_count = sum((2 * height // pool - 1) * (2 * width // pool - 1) for pool in POOL_SIZES)
    out = np.empty((count, len(ANGLES) * pool_count), np.float32)
    workspace, row = _get_workspace(height, width)
    strips = get_scratch(
        _STRIPS_KEY, (len(POOL_SIZES), 2 * height // POOL_SIZES[0], *row.shape[1:])
    )
    _compute_c1(batch, workspace, _build_filter_bank(), row, strips, out)
    return out


def _get_workspace(height: int, width: int) -> tuple[_Workspace, Float32Array]:
    row_capacity = compute_pitch(width + 16)
    shape = (height + 2 * _HALO + 1, row_capacity + 48)
    workspace = _Workspace(
        get_scratch(_PADDED_KEY, shape),
        get_scratch(_ENERGY_KEY, shape, np.int32),
        get_scratch(_FOLDS_KEY, (len(_build_filter_bank().offsets), 3 * _VECTOR_WIDTH)),
    )
    return workspace, get_scratch(_ROW_KEY, (len(SIZES), len(ANGLES), row_capacity))


@cache
def _build_filter_bank() -> _FilterBank:
    far, near = np.tril_indices(_HALO + 1)
    radii = np.hypot(far, near)
    counts = [np.count_nonzero(radii <= size / 2) for size in SIZES[1::2]]
    order = np.argsort(far**2 + near**2, kind="stable")[: counts[-1]]
    far, near = far[order], near[order]
    repeats = (1 + (far == 0)) * (1 + (near == 0)) * (1 + (far == near))  # on a mirror line
    weights = np.empty((len(POOL_SIZES), len(order), 2, 4), np.float32)
    for size_index, size in enumerate(SIZES):
        at_0, at_45, at_90, at_135 = (
            np.pad(make_gabor_filter(size, angle), _HALO - size // 2)[_HALO + near, _HALO + far]
            for angle in ANGLES
        )
        folded = [at_0 + at_90, at_0 - at_90, at_45 + at_135, at_45 - at_135]
        # Rounded, so that the last bits of this machine's exp and cos do not reach the result.
        weights[size_index // 2, :, size_index % 2] = np.round(folded / (2 * repeats), 8).T
    return _FilterBank(
        np.stack([far, near], 1).astype(np.int32), np.array(counts, np.int32), weights
    )


@kernel
def _pad_and_integrate(window: UInt8Array, workspace: _Workspace) -> None:
    padded, energy, _ = workspace
    height, width = window.shape
    energy[0] = 0
    for y in range(height + 2 * _HALO):
        row = window[min(max(y - _HALO, 0), height - 1)]
        total = np.int64(0)
        energy[y + 1, 0] = 0
        for x in range(padded.shape[1] - 1):
            value = np.int64(row[min(max(x - _HALO, 0), width - 1)])
            total += value * value
            padded[y, x] = value
            energy[y + 1, x + 1] = energy[y, x + 1] + total


@inline_function
def _sum_opposite_pixels(padded: Float32Array, y: int, x: int, dy: int, dx: int) -> Vector:
    return load(padded, (y + dy, x + dx), _VECTOR_WIDTH) + load(
        padded, (y - dy, x - dx), _VECTOR_WIDTH
    )


@inline_function
def _fold_octants(
    padded: Float32Array, offsets: Int32Array, y: int, x: int, folds: Float32Array
) -> None:
    """Sum eight mirrored pixels: unsigned, signed by axis, and signed by diagonal."""
    for tap in range(len(offsets)):
        far, near = offsets[tap, 0], offsets[tap, 1]
        a, b = (
            _sum_opposite_pixels(padded, y, x, near, far),
            _sum_opposite_pixels(padded, y, x, near, -far),
        )
        c, d = (
            _sum_opposite_pixels(padded, y, x, far, near),
            _sum_opposite_pixels(padded, y, x, far, -near),
        )
        store(folds, (tap, 0), (a + b) + (c + d))
        store(folds, (tap, _VECTOR_WIDTH), (a + b) - (c + d))
        store(folds, (tap, 2 * _VECTOR_WIDTH), (a - b) + (c - d))


@inline_function
def _accumulate_tap(
    terms: tuple[Vector, ...], folds: Float32Array, tap: int, weights: Float32Array
) -> tuple[Vector, ...]:
    """Accumulate the half sum and half difference of the axial, then the diagonal filters."""
    total = load(folds, (tap, 0), _VECTOR_WIDTH)
    return (
        fma(total, weights[0], terms[0]),
        fma(load(folds, (tap, _VECTOR_WIDTH), _VECTOR_WIDTH), weights[1], terms[1]),
        fma(total, weights[2], terms[2]),
        fma(load(folds, (tap, 2 * _VECTOR_WIDTH), _VECTOR_WIDTH), weights[3], terms[3]),
    )


@inline_function
def _store_responses(
    terms: tuple[Vector, ...], energy: Array, y: int, x: int, size_index: int, out: Float32Array
) -> None:
    radius = SIZES[size_index] // 2
    top, bottom = y + _HALO - radius, y + _HALO + radius + 1
    left, right = x + _HALO - radius, x + _HALO + radius + 1
    patch = load(energy, (bottom, right), _VECTOR_WIDTH) - load(
        energy, (bottom, left), _VECTOR_WIDTH
    )
    patch -= load(energy, (top, right), _VECTOR_WIDTH) - load(energy, (top, left), _VECTOR_WIDTH)
    gain = 1 / sqrt(convert(maximum(patch, 1), np.float32))
    store(out, (size_index, 0, x), abs(terms[0] + terms[1]) * gain)
    store(out, (size_index, 1, x), abs(terms[2] + terms[3]) * gain)
    store(out, (size_index, 2, x), abs(terms[0] - terms[1]) * gain)
    store(out, (size_index, 3, x), abs(terms[2] - terms[3]) * gain)


@kernel
def _compute_s1_row(
    workspace: _Workspace, bank: _FilterBank, y: int, width: int, out: Float32Array
) -> None:
    padded, energy, folds = workspace
    zero = splat(np.float32(0), _VECTOR_WIDTH)
    for x in range(0, width, _VECTOR_WIDTH):
        _fold_octants(padded, bank.offsets, y + _HALO, x + _HALO, folds)
        for band in range(len(POOL_SIZES)):
            smaller: tuple[Vector, ...] = (zero, zero, zero, zero)
            larger = smaller
            for tap in range(bank.counts[band]):
                smaller = _accumulate_tap(smaller, folds, tap, bank.weights[band, tap, 0])
                larger = _accumulate_tap(larger, folds, tap, bank.weights[band, tap, 1])
            _store_responses(smaller, energy, y, x, 2 * band, out)
            _store_responses(larger, energy, y, x, 2 * band + 1, out)


@inline_function
def _pool_vertically(row: Float32Array, y: int, height: int, strips: Float32Array) -> None:
    """Merge a row of S1 into each band's maxima over strips of half a pool's height."""
    for band in range(len(POOL_SIZES)):
        half = POOL_SIZES[band] // 2
        strip = (y - height % half // 2) // half
        if 0 <= strip < height // half:
            for angle in range(len(ANGLES)):
                for x in range(0, row.shape[2], LANES):
                    smaller = load(row, (2 * band, angle, x))
                    larger = load(row, (2 * band + 1, angle, x))
                    index = (band, strip, angle, x)
                    store(strips, index, maximum(load(strips, index), maximum(smaller, larger)))


@inline_function
def _pool_horizontally(strips: Float32Array, height: int, width: int, out: Float32Array) -> None:
    output_index = 0
    for band in range(len(POOL_SIZES)):
        half = POOL_SIZES[band] // 2
        for angle in range(len(ANGLES)):
            for strip in range(height // half - 1):
                line, below = strips[band, strip, angle], strips[band, strip + 1, angle]
                for x in range(0, width, LANES):
                    store(line, x, maximum(load(line, x), load(below, x)))
                for x in range(0, width, LANES):
                    pooled = load(line, x)
                    for shift in range(1, 2 * half):
                        pooled = maximum(pooled, load(line, min(x + shift, len(line) - LANES)))
                    store(line, x, pooled)
                for column in range(width // half - 1):
                    out[output_index] = line[width % half // 2 + column * half]
                    output_index += 1


@kernel
def _compute_c1(
    windows: UInt8Array,
    workspace: _Workspace,
    bank: _FilterBank,
    row: Float32Array,
    strips: Float32Array,
    out: Float32Array,
) -> None:
    count, height, width = windows.shape
    for window in range(count):
        _pad_and_integrate(windows[window], workspace)
        strips[:] = 0
        for y in range(height):
            _compute_s1_row(workspace, bank, y, width, row)
            _pool_vertically(row, y, height, strips)
        _pool_horizontally(strips, height, width, out[window])
