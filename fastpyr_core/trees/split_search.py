"""The search for a node's best threshold, over uint8 features."""

import numpy as np

from fastpyr.core.common.arrays import Array, Float32Array, Int32Array, UInt8Array
from fastpyr.core.kernels.compilation import inline_function, kernel
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch
from fastpyr.core.kernels.simd import (
    Vector,
    convert,
    load,
    minimum,
    reinterpret,
    splat,
    store,
    take_strided,
    where,
)
from fastpyr.core.trees.ensemble import NO_SPLIT

# Filling several histograms together hides the latency of repeated updates to one bin.
FEATURES_PER_BATCH = 8
TOTAL_WEIGHT = 1 << 29  # leaves room for sampling noise within 31 bits
_HISTOGRAMS = ScratchKey()


def pack_weights(weights: Array, is_positive: Array) -> Array:
    """Return int64 weights with positives in the high half, so that one sum serves both classes.

    Integer sums are exact, so no split depends on the order of samples or the number of threads.
    """
    return np.asarray(weights.astype(np.int64) << (32 * is_positive))


def find_best_splits(
    columns: UInt8Array, features: Int32Array, samples: Array, weights: Array, use_gini: bool
) -> tuple[Float32Array, Int32Array]:
    """Return each feature's minimum impurity on `samples`, and the threshold that gives it.

    `columns` is (feature, sample), and `features` is a whole number of batches. The impurity is
    the Gini impurity or the misclassified weight.
    """
    impurities = np.empty(len(features), np.float32)
    thresholds = np.empty(len(features), np.int32)
    histograms = get_scratch(_HISTOGRAMS, (256, FEATURES_PER_BATCH), np.int64)
    _search_splits(
        columns, features, samples, weights, use_gini, histograms, impurities, thresholds
    )
    return impurities, thresholds


@inline_function
def _compute_impurity(packed_weights: Vector, use_gini: bool) -> Vector:
    halves = convert(reinterpret(packed_weights, np.int32), np.float32)
    negative, positive = take_strided(halves, 0, 2), take_strided(halves, 1, 2)
    if use_gini:
        return negative * positive / (negative + positive + 1e-9)
    return minimum(negative, positive)


@kernel
def _search_splits(
    columns: UInt8Array,
    features: Int32Array,
    samples: Array,
    weights: Array,
    use_gini: bool,
    histograms: Array,
    impurities: Float32Array,
    thresholds: Int32Array,
) -> None:
    total = weights.sum()
    bins = histograms.reshape(256 * FEATURES_PER_BATCH)
    for start in range(0, len(features), FEATURES_PER_BATCH):
        bins[:] = 0
        batch = features[start:]
        values = (
            columns[batch[0]], columns[batch[1]], columns[batch[2]], columns[batch[3]],
            columns[batch[4]], columns[batch[5]], columns[batch[6]], columns[batch[7]],
        )  # fmt: skip
        for index in range(len(samples)):
            sample, weight = samples[index], weights[index]
            for lane in range(FEATURES_PER_BATCH):
                bins[np.uint64(values[lane][sample] * FEATURES_PER_BATCH + lane)] += weight
        left = splat(np.int64(0), FEATURES_PER_BATCH)
        min_impurity = _compute_impurity(left + total, use_gini)
        best_threshold = splat(np.int32(NO_SPLIT), FEATURES_PER_BATCH)
        for threshold in range(NO_SPLIT):
            left += load(histograms, (threshold, 0), FEATURES_PER_BATCH)
            impurity = _compute_impurity(left, use_gini) + _compute_impurity(total - left, use_gini)
            best_threshold = where(impurity < min_impurity, threshold, best_threshold)
            min_impurity = minimum(impurity, min_impurity)
        store(impurities, start, min_impurity)
        store(thresholds, start, best_threshold)
