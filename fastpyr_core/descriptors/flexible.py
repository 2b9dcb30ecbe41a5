"""The flexible foveated feature (Bileschi, section 6.2): connections and weights are learned."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fastpyr.core.common.arrays import Array, Float32Array, Float64Array, Int32Array, UInt8Array
from fastpyr.core.descriptors.batches import (
    TILE_WIDTH,
    make_read_only,
    transpose_from_lanes,
    transpose_to_lanes,
)
from fastpyr.core.descriptors.crops import FOVEA_SCALES, FOVEA_SHAPE, FOVEA_SIZE
from fastpyr.core.kernels.compilation import kernel
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch
from fastpyr.core.kernels.simd import LANES, convert, fma, load, maximum, splat, store
from fastpyr.errors import InputError

_ICA_ITERATIONS = 40  # the filters stabilize long before FastICA's convergence test passes
_QUANTIZATION_VARIANCE = 1 / 12  # of integer gray levels; whitening amplifies nothing below it

_INPUTS_KEY = ScratchKey()
_POOL_KEY = ScratchKey()
_LAYERS_KEY = ScratchKey()


@dataclass(frozen=True, eq=False)
class Network:
    """The weights and connections of a flexible feature.

    An S unit is a linear function of its pool's inputs. A C unit is the largest magnitude among
    its S units, because ICA leaves their signs arbitrary.
    """

    input_count: int
    pools: Int32Array  # (pool, member): input indices
    means: Float32Array  # (pool, member)
    weights: Float32Array  # (pool, unit, member)
    afferents: Int32Array  # (C unit, member): S unit indices, pool by pool

    def __post_init__(self) -> None:
        arrays = (self.pools, self.means, self.weights, self.afferents)
        array_types = [(array.dtype.name, array.ndim) for array in arrays]
        if not (
            array_types == [("int32", 2), ("float32", 2), ("float32", 3), ("int32", 2)]
            and self.pools.shape == self.means.shape == self.weights.shape[::2]
            and all(array.size and np.isfinite(array).all() for array in arrays)
            and self.input_count >= TILE_WIDTH
            and 0 <= self.pools.min() <= self.pools.max() < self.input_count
            and 0 <= self.afferents.min() <= self.afferents.max() < self.s_unit_count
        ):
            raise InputError("the arrays of a flexible feature are inconsistent")

    @property
    def s_unit_count(self) -> int:
        return int(self.weights.shape[0] * self.weights.shape[1])

    def s_layer(self, samples: ArrayLike) -> Float32Array:
        return self._compute_layer(samples, self.s_unit_count, is_c_layer=False)

    def c_layer(self, samples: ArrayLike) -> Float32Array:
        return self._compute_layer(samples, len(self.afferents), is_c_layer=True)

    def _compute_layer(self, samples: ArrayLike, unit_count: int, is_c_layer: bool) -> Float32Array:
        rows = _validate_samples(samples)
        if rows.shape[1] != self.input_count:
            raise InputError(
                f"the feature learned from {self.input_count} inputs; got {rows.shape[1]}"
            )
        out = np.empty((len(rows), unit_count), np.float32)
        _compute_layers(
            rows,
            make_read_only(self.pools),
            make_read_only(self.means),
            make_read_only(self.weights),
            make_read_only(self.afferents),
            is_c_layer,
            (
                get_scratch(_INPUTS_KEY, (self.input_count * LANES,), np.uint8),
                get_scratch(_POOL_KEY, (self.pools.shape[1], LANES)),
                get_scratch(
                    _LAYERS_KEY, (2, (max(unit_count, self.s_unit_count) + TILE_WIDTH) * LANES)
                ),
            ),
            out,
        )
        return out


def make_fovea_layout() -> Float64Array:
    """Return x, y and width of each input of a foveated stack, in units of the object's size."""
    view, y, x = np.indices(FOVEA_SHAPE).reshape(3, -1)
    widths, middle = np.array(FOVEA_SCALES)[view] / FOVEA_SIZE, (FOVEA_SIZE - 1) / 2
    return np.stack([(x - middle) * widths, (y - middle) * widths, widths], axis=1)


def learn_network(
    samples: ArrayLike,
    rng: np.random.RandomState,
    *,
    pools: int = 128,
    pool_size: int = 64,
    units_per_pool: int = 40,
    c_units: int = 2048,
    afferents: int = 16,
    layout: ArrayLike | None = None,
) -> Network:
    """Learn a network from unlabelled samples. Only the C layer depends on `layout`."""
    rows = _validate_samples(samples)
    sample_count, input_count = rows.shape
    positions = make_fovea_layout() if layout is None else np.asarray(layout, np.float64)
    if positions.shape != (input_count, 3) or not (
        np.isfinite(positions).all() and positions[:, 2].min() > 0
    ):
        raise InputError(f"layout must have x, y and width for each of {input_count} inputs")
    if sample_count < 2:
        raise InputError(
            f"the flexible feature needs 2 samples or more to learn; got {sample_count}"
        )
    s_unit_count = pools * units_per_pool
    for name, value, maximum_value in (
        ("pools", pools, input_count),
        ("pool_size", pool_size, input_count),
        ("units_per_pool", units_per_pool, pool_size),
        ("c_units", c_units, s_unit_count),
        ("afferents", afferents, s_unit_count),
    ):
        if not 1 <= value <= maximum_value:
            raise InputError(f"{name} must be from 1 to {maximum_value}; got {value}")

    # Sorting the inputs by value makes the result independent of their order.
    columns = np.ascontiguousarray(rows.T)
    order = columns.view(f"V{sample_count}").ravel().argsort(kind="stable")
    centered = columns[order].astype(np.float32)
    means = centered.mean(axis=1)
    centered -= means[:, None]
    members = _select_correlated_inputs(
        centered, rng.choice(input_count, pools, replace=False), pool_size
    )
    weights = np.array(
        [_learn_ica_filters(centered[pool], units_per_pool, rng) for pool in members]
    )
    fields = np.vstack(
        [
            _describe_receptive_fields(pool_positions, pool_weights)
            for pool_positions, pool_weights in zip(positions[order[members]], weights, strict=True)
        ]
    )
    similar = [
        np.argpartition(_compute_field_distances(fields[seed], fields), afferents - 1)[:afferents]
        for seed in rng.choice(s_unit_count, c_units, replace=False)
    ]
    input_indices = order[members].astype(np.int32)
    return Network(
        input_count, input_indices, means[members], weights, np.sort(similar).astype(np.int32)
    )


def _validate_samples(samples: ArrayLike) -> UInt8Array:
    batch = np.asarray(samples)
    input_count = int(np.prod(batch.shape[1:]))
    if batch.dtype != np.uint8 or input_count < TILE_WIDTH:
        raise InputError(
            f"samples must be a uint8 array, with {TILE_WIDTH} values or more each; "
            f"got {batch.dtype} of shape {batch.shape}"
        )
    return make_read_only(batch).reshape(len(batch), input_count)


def _select_correlated_inputs(centered: Float32Array, seeds: Array, size: int) -> Array:
    """Return each seed input, followed by the inputs most strongly correlated with it."""
    norms = np.sqrt(np.einsum("ij,ij->i", centered, centered))
    strengths = abs(centered[seeds] @ centered.T) / np.maximum(norms, 1e-6)
    strengths[np.arange(len(seeds)), seeds] = np.inf
    return np.argsort(-strengths, axis=1, kind="stable")[:, :size]


def _learn_ica_filters(
    centered: Float32Array, unit_count: int, rng: np.random.RandomState
) -> Float32Array:
    """Run symmetric FastICA on the strongest principal components of (input, sample) values.

    scikit-learn orthogonalizes W through the eigenvalues of W @ W.T. Near-Gaussian components make
    W nearly singular, those eigenvalues round to zero, and the filters overflow. The orthogonal
    factor from the SVD of W is bounded for any input.
    """
    variances, axes = np.linalg.eigh(np.cov(centered, bias=True).reshape(len(centered), -1))
    whitening = (axes / np.sqrt(np.maximum(variances, _QUANTIZATION_VARIANCE))).T[-unit_count:]
    whitened = whitening.astype(np.float32) @ centered
    sample_count = whitened.shape[1]
    unmixing = _orthogonalize(rng.normal(size=(unit_count, unit_count)).astype(np.float32))
    for _ in range(_ICA_ITERATIONS):
        contrast = np.tanh(unmixing @ whitened)
        mean_slope = 1 - np.vecdot(contrast, contrast) / sample_count
        update = contrast @ whitened.T / sample_count - mean_slope[:, None] * unmixing
        unmixing = _orthogonalize(update)
    return np.asarray(unmixing @ whitening, np.float32)


def _orthogonalize(matrix: Array) -> Array:
    left, _, right = np.linalg.svd(matrix)
    return np.asarray(left @ right)


def _describe_receptive_fields(positions: Float64Array, weights: Float32Array) -> Float64Array:
    """Return center x and y, size, and an orientation vector for each of a pool's filters.

    The vector is the mean of the doubled angle over the filter's power spectrum, so it is short
    for an isotropic filter.
    """
    points, widths = positions[:, :2], positions[:, 2]
    mass = weights.astype(np.float64) ** 2 + 1e-30
    mass /= mass.sum(axis=1, keepdims=True)
    centers = mass @ points
    sizes = np.sqrt(mass @ ((points**2).sum(axis=1) + widths**2 / 6) - (centers**2).sum(axis=1))
    directions = np.exp(1j * np.pi * np.arange(12) / 12)
    waves = np.outer(np.arange(1, 9) / 8 * np.pi / np.median(widths), directions).ravel()
    phases = np.outer(points[:, 0], waves.real) + np.outer(points[:, 1], waves.imag)
    blur = np.exp(-(np.outer(widths, abs(waves)) ** 2) / 12)
    power = abs(weights @ (np.exp(1j * phases) * blur)) ** 2 + 1e-30
    doubled = power @ (waves / abs(waves)) ** 2 / power.sum(axis=1)
    return np.column_stack([centers, sizes, doubled.real, doubled.imag])


def _compute_field_distances(seed: Float64Array, fields: Float64Array) -> Float64Array:
    """Return squared distances. A shift by one size, a 2x scale and 30 degrees each add 1."""
    x, y, _, cosine, sine = ((fields - seed) ** 2).T
    sizes = fields[:, 2]
    return np.asarray((x + y) / (sizes * seed[2]) + np.log2(sizes / seed[2]) ** 2 + cosine + sine)


@kernel
def _compute_layers(
    samples: UInt8Array,
    pools: Int32Array,
    means: Float32Array,
    weights: Float32Array,
    afferents: Int32Array,
    is_c_layer: bool,
    workspace: tuple[UInt8Array, Float32Array, Float32Array],
    out: Float32Array,
) -> None:
    inputs, members, layers = workspace
    s_values, c_values = layers[0], layers[1]
    units = weights.shape[1]
    for first_sample in range(0, len(samples), LANES):
        transpose_to_lanes(samples, first_sample, inputs)
        for pool in range(len(pools)):
            for member in range(len(members)):
                value = convert(load(inputs, pools[pool, member] * LANES), np.float32)
                store(members, (member, 0), value - means[pool, member])
            for unit in range(units):
                total = splat(np.float32(0))
                for member in range(len(members)):
                    total = fma(load(members, (member, 0)), weights[pool, unit, member], total)
                store(s_values, (pool * units + unit) * LANES, total)
        for unit in range(len(afferents) if is_c_layer else 0):
            largest = splat(np.float32(0))
            for afferent in afferents[unit]:
                largest = maximum(largest, abs(load(s_values, afferent * LANES)))
            store(c_values, unit * LANES, largest)
        transpose_from_lanes(c_values if is_c_layer else s_values, first_sample, out)
