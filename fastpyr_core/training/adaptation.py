"""Trees that are appended to a trained first stage, to adapt it to other images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastpyr.core.common.arrays import Float64Array, UInt8Array
from fastpyr.core.trees.ensemble import NO_SPLIT, TreeEnsemble

_TAIL_FRACTION = 0.1  # of the reference windows that meet one condition of a penalty tree
_FEATURES_PER_CONDITION = 256
_PENALTY_STEPS = 4  # trees that it takes to remove the median excess score


def append_trees(trees: TreeEnsemble, additions: Sequence[TreeEnsemble]) -> TreeEnsemble:
    """Return `trees` followed by `additions`, which change scores but reject no window."""
    joined = TreeEnsemble.concatenate([trees, *additions])
    min_increments = joined.leaf_values[len(trees) :].min(axis=1)
    # The extra term covers the rounding of quantized leaf values.
    min_scores = (
        trees.rejection_thresholds[-1] + (min_increments - trees.quantization_step).cumsum()
    )
    thresholds = np.concatenate([trees.rejection_thresholds, min_scores])
    return replace(joined, rejection_thresholds=thresholds)


def relax_cascade(trees: TreeEnsemble, amount: float) -> TreeEnsemble:
    """Lower the rejection thresholds, by a margin that grows to `amount` at the last tree."""
    margins = amount * np.arange(1, len(trees) + 1) / len(trees)
    return replace(trees, rejection_thresholds=trees.rejection_thresholds - margins)


def reject_below(trees: TreeEnsemble, min_score: float) -> TreeEnsemble:
    """Return `trees`, also rejecting the windows that can no longer reach `min_score`."""
    max_gains = trees.leaf_values.max(axis=1)[::-1].cumsum()[::-1]
    bounds = min_score - np.append(max_gains[1:], 0)
    return replace(trees, rejection_thresholds=np.maximum(trees.rejection_thresholds, bounds))


def scale_trees(trees: TreeEnsemble, factor: float) -> TreeEnsemble:
    return replace(trees, leaf_values=factor * trees.leaf_values)


def fit_penalty_trees(
    windows: UInt8Array,
    excess_scores: Float64Array,
    references: UInt8Array,
    *,
    depth: int,
    max_trees: int,
    rng: np.random.Generator,
) -> TreeEnsemble | None:
    """Return trees that lower the score of each of `windows` by its positive `excess_scores`.

    This needs no positives. Each tree penalizes a single leaf, whose conditions these windows meet
    and few `references` do, so it adds 0 to most other windows. Return None if there is no excess.
    """
    if not len(references) or not (excess_scores > 0).any():
        return None
    lows, highs = np.quantile(
        references, [_TAIL_FRACTION, 1 - _TAIL_FRACTION], axis=0, method="nearest"
    )
    penalty = float(np.median(excess_scores[excess_scores > 0])) / _PENALTY_STEPS
    residuals = excess_scores.copy()
    node_levels = np.repeat(np.arange(depth), 2 ** np.arange(depth))
    features = np.zeros((max_trees, len(node_levels)), np.int32)
    thresholds = np.full(features.shape, NO_SPLIT, np.uint8)
    leaf_values = np.zeros((max_trees, 2**depth))
    tree_count = 0
    while tree_count < max_trees and residuals.max() > 0:
        worst_window = windows[residuals.argmax()]
        is_high = worst_window > highs
        splits = np.where(is_high, highs, np.maximum(lows, 1) - 1)
        usable_features = np.flatnonzero(is_high | (worst_window < lows))
        if not len(usable_features):
            residuals[residuals.argmax()] = 0
            continue
        rows = np.flatnonzero(residuals > 0)
        matching_references = references
        leaf = 0
        for level in range(depth):
            options = rng.choice(usable_features, _FEATURES_PER_CONDITION)
            is_met = (windows[np.ix_(rows, options)] > splits[options]) == is_high[options]
            is_reference_met = (matching_references[:, options] > splits[options]) == is_high[
                options
            ]
            gains = np.where(is_met, residuals[rows, None], 0).sum(axis=0)
            best = np.argmax(gains / (is_reference_met.sum(axis=0) + 1))
            rows = rows[is_met[:, best]]
            matching_references = matching_references[is_reference_met[:, best]]
            features[tree_count, node_levels == level] = options[best]
            thresholds[tree_count, node_levels == level] = splits[options[best]]
            leaf = 2 * leaf + int(is_high[options[best]])
        leaf_values[tree_count, leaf] = -penalty
        residuals[rows] -= penalty
        tree_count += 1
    if not tree_count:
        return None
    return TreeEnsemble(
        features[:tree_count],
        thresholds[:tree_count],
        leaf_values[:tree_count],
        np.zeros(tree_count),
    )
