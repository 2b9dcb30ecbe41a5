"""Boosted decision trees over uint8 features, with a soft cascade."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fastpyr.core.common.arrays import Array, Float32Array, Float64Array, Int32Array, UInt8Array
from fastpyr.core.kernels.compilation import kernel
from fastpyr.errors import InputError

MAX_DEPTH = 10
NO_SPLIT = 255  # no feature is above this threshold, so the node always leads left
TREES_PER_BLOCK = 32  # the scan sums the leaf values of a block in int16
EARLY_TREE_COUNT = 4 * TREES_PER_BLOCK  # the scan packs the windows that pass these trees
MAX_BLOCK_SUM = 16383  # half of the int16 range; the other half is for the incoming margin


@dataclass(frozen=True, eq=False)
class TreeEnsemble:
    """Complete binary trees of one depth.

    Node n leads to 2n + 2 if its feature is above its threshold, and otherwise to 2n + 1. A window
    is rejected once its cumulative score is at or below that tree's rejection threshold.
    """

    features: Int32Array  # (tree, node)
    thresholds: UInt8Array  # (tree, node)
    leaf_values: Float64Array  # (tree, leaf)
    rejection_thresholds: Float64Array  # (tree,)

    def __post_init__(self) -> None:
        tree_count, leaf_count = self.leaf_values.shape
        if not (tree_count and 1 <= self.depth <= MAX_DEPTH and leaf_count == 2**self.depth):
            raise InputError(
                f"a model needs complete trees of one depth from 1 to {MAX_DEPTH}; "
                f"got {tree_count} trees of {leaf_count} leaves"
            )
        node_shape = (tree_count, leaf_count - 1)
        node_arrays: list[tuple[str, Array, str]] = [
            ("feature indices", self.features, "int32"),
            ("thresholds", self.thresholds, "uint8"),
        ]
        for name, array, dtype in node_arrays:
            if array.shape != node_shape or array.dtype != dtype:
                raise InputError(
                    f"the {name} of complete trees must be {dtype} of shape {node_shape}; "
                    f"got {array.dtype} of shape {array.shape}"
                )
        if self.rejection_thresholds.shape != (tree_count,):
            raise InputError(
                f"the rejection thresholds must have shape ({tree_count},); "
                f"got {self.rejection_thresholds.shape}"
            )
        for name, array in (
            ("leaf values", self.leaf_values),
            ("rejection thresholds", self.rejection_thresholds),
        ):
            if array.dtype != np.float64:
                raise InputError(f"the trees' {name} must be float64; got {array.dtype}")
            if not np.isfinite(array).all():
                raise InputError(f"the trees' {name} must be finite")

    def __len__(self) -> int:
        return len(self.leaf_values)

    @property
    def depth(self) -> int:
        return int(self.leaf_values.shape[1]).bit_length() - 1

    def to_arrays(self) -> dict[str, Array]:
        """Return the arrays under the keys of model files."""
        return {
            "features": self.features,
            "splits": self.thresholds,
            "votes": self.leaf_values,
            "rejection": self.rejection_thresholds,
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        return cls(arrays["features"], arrays["splits"], arrays["votes"], arrays["rejection"])

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the trees of all `parts` in order. Their rejection thresholds need refitting."""
        return cls(
            np.concatenate([part.features for part in parts]),
            np.concatenate([part.thresholds for part in parts]),
            np.concatenate([part.leaf_values for part in parts]),
            np.concatenate([part.rejection_thresholds for part in parts]),
        )

    def check_feature_indices(self, feature_count: int) -> None:
        """Raise `InputError` unless every node reads one of `feature_count` features."""
        min_index, max_index = self.features.min(), self.features.max()
        if min_index < 0 or max_index >= feature_count:
            raise InputError(
                f"the trees' feature indices must be in [0, {feature_count}); "
                f"got {min_index} to {max_index}"
            )

    def apply_calibration(self, calibration: float) -> Self:
        """Return a copy with `calibration` added to every leaf value."""
        return replace(self, leaf_values=self.leaf_values + calibration)

    def compute_node_importances(self) -> Float64Array:
        """Return how much each node changes its tree's output, in row-major (tree, node) order.

        That is the absolute difference between the mean outputs of its two subtrees, or 0 for a
        node that does not split or that no sample can reach.
        """
        has_split = self.thresholds != NO_SPLIT
        node_count = has_split.shape[1]
        mean_outputs = np.hstack([np.zeros(has_split.shape), self.leaf_values])
        for node in reversed(range(node_count)):
            left, right = mean_outputs[:, 2 * node + 1], mean_outputs[:, 2 * node + 2]
            mean_outputs[:, node] = np.where(has_split[:, node], (left + right) / 2, left)
        is_reachable = np.ones(mean_outputs.shape, bool)
        for node in range(node_count):
            is_reachable[:, 2 * node + 1] = is_reachable[:, node]
            is_reachable[:, 2 * node + 2] = is_reachable[:, node] & has_split[:, node]
        differences = abs(mean_outputs[:, 2::2] - mean_outputs[:, 1::2])
        return np.where(has_split & is_reachable[:, :node_count], differences, 0).ravel()

    def compute_staged_scores(self, samples: UInt8Array) -> Float64Array:
        """Return the cumulative score of each sample after each tree, without rejection."""
        self.check_feature_indices(samples.shape[1])
        staged_scores = np.empty((len(samples), len(self)))
        samples = np.ascontiguousarray(samples)
        _accumulate_leaf_values(
            samples, self.features, self.thresholds, self.leaf_values, staged_scores
        )
        return staged_scores

    def compute_scores(self, samples: UInt8Array) -> Float64Array:
        """Return the score of each (sample, feature) row, without rejection."""
        return self.compute_staged_scores(samples)[:, -1]

    @cached_property
    def quantization_step(self) -> float:
        """The smallest step for which the int16 sum over a block of trees cannot overflow."""
        threshold_increments = np.diff(self.rejection_thresholds, prepend=0)
        max_increments = abs(self.leaf_values - threshold_increments[:, None]).max(axis=1)
        block_sums = np.add.reduceat(max_increments, np.arange(0, len(self), TREES_PER_BLOCK))
        return max(float(block_sums.max()), 1e-9) / (MAX_BLOCK_SUM - 2 * TREES_PER_BLOCK)

    @cached_property
    def margin_increments(self) -> Array:
        """Quantized leaf values that sum to the margin over the rejection threshold."""
        step = self.quantization_step
        threshold_increments = np.diff(np.rint(self.rejection_thresholds / step), prepend=0)
        increments = np.rint(self.leaf_values / step) - threshold_increments[:, None]
        return np.asarray(increments).astype(np.int16)

    def convert_margins_to_scores(self, margins: Array) -> Float32Array:
        """Return the scores of windows whose sums of `margin_increments` are `margins`."""
        final_threshold = round(self.rejection_thresholds.item(-1) / self.quantization_step)
        return np.asarray((margins + final_threshold) * self.quantization_step, np.float32)


@kernel
def _accumulate_leaf_values(
    samples: UInt8Array,
    features: Int32Array,
    thresholds: UInt8Array,
    leaf_values: Float64Array,
    staged_scores: Float64Array,
) -> None:
    node_count = features.shape[1]
    for row in range(len(samples)):
        sample = samples[row]
        score = 0.0
        for tree in range(len(leaf_values)):
            node = 0
            while node < node_count:
                node = 2 * node + 1 + (sample[features[tree, node]] > thresholds[tree, node])
            score += leaf_values[tree, node - node_count]
            staged_scores[row, tree] = score
