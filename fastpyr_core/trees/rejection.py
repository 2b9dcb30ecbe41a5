"""Fitting the soft cascade's rejection threshold for each tree."""

from dataclasses import replace

import numpy as np

from fastpyr.core.common.arrays import Float64Array, UInt8Array
from fastpyr.core.trees.ensemble import EARLY_TREE_COUNT, TREES_PER_BLOCK, TreeEnsemble

MIN_TIGHTENING_WINDOWS = 100  # thresholds tightened on fewer windows would reject unseen objects
_MAX_SAMPLES = 2000  # staged scores take samples x trees values
# With crosstalk, a rejection in the first block also discards the windows of the adjacent rows.
_FIRST_BLOCK_REJECTION_FACTOR = 1 / 3


def fit_initial_thresholds(
    trees: TreeEnsemble, positives: UInt8Array, negatives: UInt8Array
) -> TreeEnsemble:
    """Fit thresholds that accept nearly all training positives and the hardest negatives.

    Trees overfit their positives, so the negatives estimate how low unseen objects may score.
    """
    positive_bounds = np.quantile(_sample_staged_scores(trees, positives), 0.01, axis=0)
    negative_bounds = np.quantile(_sample_staged_scores(trees, negatives), 0.9, axis=0)
    thresholds = np.minimum(positive_bounds, negative_bounds) - _compute_tolerance(trees)
    return replace(trees, rejection_thresholds=thresholds)


def tighten_thresholds(
    trees: TreeEnsemble, windows: UInt8Array, early_rejection: float = 0.0
) -> TreeEnsemble:
    """Raise each threshold as far as it can go while accepting all of `windows`.

    Each early tree may reject the fraction `early_rejection` of them. The others cost little time.
    """
    staged_scores = _sample_staged_scores(trees, windows)
    fractions = np.zeros(len(trees))
    fractions[:EARLY_TREE_COUNT] = early_rejection
    fractions[:TREES_PER_BLOCK] *= _FIRST_BLOCK_REJECTION_FACTOR
    ranks = (fractions * len(staged_scores)).astype(np.intp)
    bounds = np.sort(staged_scores, axis=0)[ranks, np.arange(len(trees))]
    thresholds = bounds - _compute_tolerance(trees)
    return replace(trees, rejection_thresholds=np.maximum(thresholds, trees.rejection_thresholds))


def _sample_staged_scores(trees: TreeEnsemble, samples: UInt8Array) -> Float64Array:
    return trees.compute_staged_scores(samples[:: len(samples) // _MAX_SAMPLES + 1])


def _compute_tolerance(trees: TreeEnsemble) -> float:
    """Return half of a typical leaf value, which covers quantization errors and ties."""
    return float(np.median(abs(trees.leaf_values).max(axis=1))) / 2
