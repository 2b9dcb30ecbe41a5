"""Discrete, real and gentle AdaBoost over trees of any depth."""

import math
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple, get_args

import numpy as np

from fastpyr.core.common.arrays import Array, Float64Array, Int32Array, UInt8Array
from fastpyr.core.kernels.compilation import kernel
from fastpyr.core.trees.ensemble import MAX_DEPTH, NO_SPLIT, TreeEnsemble
from fastpyr.core.trees.split_search import (
    FEATURES_PER_BATCH,
    TOTAL_WEIGHT,
    find_best_splits,
    pack_weights,
)
from fastpyr.errors import InputError

type Loss = Literal["discrete", "real", "gentle"]

_MIN_NODE_WEIGHT = 0.01  # a node with a smaller fraction of the total weight is not split
_MIN_CLASS_FRACTION = 0.001  # nor is a node in which either class has a smaller fraction
_MAX_LEAF_VALUES = {"discrete": 5.0, "real": 4.0}
_DEFAULT_REJECTION_THRESHOLD = -1.0  # the toolbox's constant, used until thresholds are fitted
_SUBSAMPLING_WEIGHT = 0.5  # samples below this multiple of the mean weight are subsampled
_TRANSPOSE_ROWS = 64


@dataclass(frozen=True)
class BoostingConfig:
    """The hyperparameters of `train_adaboost`."""

    trees: int = 2048
    depth: int = 2
    loss: Loss = "discrete"
    feature_share: float = 1 / 16  # the fraction of the features that each node samples
    shrinkage: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        losses = get_args(Loss.__value__)
        if self.loss not in losses:
            raise InputError(f"loss must be one of {', '.join(losses)}; got {self.loss!r}")
        if self.trees < 1:
            raise InputError(f"trees must be at least 1; got {self.trees!r}")
        if not 1 <= self.depth <= MAX_DEPTH:
            raise InputError(f"depth must be in [1, {MAX_DEPTH}]; got {self.depth!r}")
        if not 0 < self.feature_share <= 1:
            raise InputError(f"feature_share must be in (0, 1]; got {self.feature_share!r}")
        if not 0 < self.shrinkage <= 1:
            raise InputError(f"shrinkage must be in (0, 1]; got {self.shrinkage!r}")


class BoostingResult(NamedTuple):
    trees: TreeEnsemble
    loss: float  # the mean of exp(-margin), with the two classes weighted equally


def train_adaboost(
    positives: UInt8Array,
    negatives: UInt8Array,
    settings: BoostingConfig,
    threads: int = 1,
    previous_trees: TreeEnsemble | None = None,
) -> BoostingResult:
    """Train trees on (sample, feature) bytes. The result does not depend on `threads`.

    The scores of `previous_trees` set the initial weights, so the result can be added to them.
    """
    counts = [len(positives), len(negatives)]
    if not all(counts):
        raise InputError(
            "boosting needs both positive and negative samples; "
            f"got {len(positives)} and {len(negatives)}"
        )
    columns = np.empty((positives[0].size, sum(counts)), np.uint8)
    _transpose_samples(positives, columns[:, : len(positives)])
    _transpose_samples(negatives, columns[:, len(positives) :])
    is_positive = np.repeat([1, 0], counts)
    weights = np.repeat([0.5 / count for count in counts], counts)
    if previous_trees is not None:
        positive_weights = _compute_class_weights(previous_trees.compute_scores(positives))
        negative_weights = _compute_class_weights(-previous_trees.compute_scores(negatives))
        weights = np.concatenate([positive_weights, negative_weights])
    trees: list[tuple[Array, Array, Array]] = []
    loss = 1.0
    with ThreadPoolExecutor(max(threads - 1, 1)) as executor:
        builder = _TreeBuilder(columns, is_positive, settings, threads, executor)
        while len(trees) < settings.trees and loss > 1e-200:
            features, thresholds, leaves = builder.build_tree(weights)
            bins = 2 * leaves + is_positive
            class_weights: Array = np.bincount(bins, weights, 2 << settings.depth).reshape(-1, 2)
            leaf_values = settings.shrinkage * _compute_leaf_values(class_weights, settings.loss)
            if abs(leaf_values).max() < 1e-9:
                if trees:
                    break
                if settings.feature_share < 1:  # only the sampled features may be uninformative
                    settings = replace(settings, feature_share=1)
                    return train_adaboost(positives, negatives, settings, threads, previous_trees)
                raise InputError("no feature tells the positives from the negatives")
            trees.append((features, thresholds, leaf_values))
            factors = np.array([[math.exp(value), math.exp(-value)] for value in leaf_values])
            normalizer = math.fsum((class_weights * factors).ravel())
            weights *= (factors.ravel() / normalizer)[bins]
            loss *= normalizer
    features, thresholds, leaf_values = map(np.array, zip(*trees, strict=True))
    rejection_thresholds = np.full(len(trees), _DEFAULT_REJECTION_THRESHOLD)
    return BoostingResult(
        TreeEnsemble(features, thresholds, leaf_values, rejection_thresholds), loss
    )


def _compute_class_weights(margins: Float64Array) -> Float64Array:
    """Return weights proportional to exp(-margin) that sum to 0.5."""
    # NumPy's exp gives different last bits on different CPUs.
    weights = np.array([math.exp(exponent) for exponent in margins.min() - margins])
    return np.asarray(weights * (0.5 / math.fsum(weights)))


def _compute_leaf_values(class_weights: Float64Array, loss: Loss) -> Float64Array:
    """`class_weights` is (leaf, 2): the total weight of negatives, then of positives."""
    negative, positive = class_weights.T
    if loss == "gentle":
        return np.asarray((positive - negative) / np.maximum(positive + negative, 1e-300))
    limit = _MAX_LEAF_VALUES[loss]
    if loss == "real":
        pairs = zip(positive, negative, strict=True)
        return np.array([_compute_half_log_ratio(*pair, limit) for pair in pairs])
    correct_weight = math.fsum(class_weights.max(axis=1))
    error_weight = math.fsum(class_weights.min(axis=1))
    alpha = _compute_half_log_ratio(correct_weight, error_weight, limit)
    return np.asarray(np.sign(positive - negative) * alpha)


def _compute_half_log_ratio(numerator: float, denominator: float, limit: float) -> float:
    log_ratio = math.log(numerator + 1e-300) - math.log(denominator + 1e-300)
    return min(max(log_ratio / 2, -limit), limit)


class _Node(NamedTuple):
    node_index: int
    samples: Array
    weights: Array  # from `pack_weights`

    def is_splittable(self) -> bool:
        positive, negative = divmod(int(self.weights.sum()), 1 << 32)
        total = positive + negative
        is_mixed = min(positive, negative) >= _MIN_CLASS_FRACTION * total
        return is_mixed and total >= _MIN_NODE_WEIGHT * TOTAL_WEIGHT

    def select_samples(self, child_index: int, mask: Array) -> _Node:
        return _Node(child_index, self.samples.compress(mask), self.weights.compress(mask))


class _TreeBuilder:
    """Builds one tree at a time, breadth first."""

    def __init__(
        self,
        columns: UInt8Array,
        is_positive: Array,
        settings: BoostingConfig,
        thread_count: int,
        executor: Executor,
    ) -> None:
        self._columns = columns
        self._is_positive = is_positive
        self._settings = settings
        self._executor = executor
        self._rng = np.random.default_rng(settings.seed)
        self._features_per_node = math.ceil(settings.feature_share * len(columns))
        batch_count = math.ceil(self._features_per_node / FEATURES_PER_BATCH)
        batch_bounds = np.unique(np.linspace(0, batch_count, thread_count + 1).astype(int))
        # Each thread searches one slice of a node's features.
        self._slices = [slice(*bounds) for bounds in pairwise(batch_bounds * FEATURES_PER_BATCH)]

    def build_tree(self, weights: Float64Array) -> tuple[Int32Array, UInt8Array, Int32Array]:
        """Return a tree's features and thresholds, and the leaf that each sample reaches."""
        node_count = 2**self._settings.depth - 1
        features = np.zeros(node_count, np.int32)
        thresholds = np.full(node_count, NO_SPLIT, np.uint8)
        sample_nodes = np.zeros(len(weights), np.int32)
        nodes = [self._sample_root(weights)]
        for _ in range(self._settings.depth):
            nodes = [node for node in nodes if node.is_splittable()]
            children = []
            for node, (feature, threshold) in zip(nodes, self._find_splits(nodes), strict=True):
                features[node.node_index] = feature
                thresholds[node.node_index] = threshold
                left_index = 2 * node.node_index + 1
                if threshold != NO_SPLIT and left_index < node_count:
                    goes_right = self._columns[feature].take(node.samples) > threshold
                    children.append(node.select_samples(left_index, ~goes_right))
                    children.append(node.select_samples(left_index + 1, goes_right))
            _descend_one_level(self._columns, features, thresholds, sample_nodes)
            nodes = children
        return features, thresholds, sample_nodes - node_count

    def _sample_root(self, weights: Float64Array) -> _Node:
        """Subsample low-weight samples and raise their weights, which keeps sums unbiased."""
        min_weight = _SUBSAMPLING_WEIGHT / len(weights)
        samples = np.flatnonzero(weights > min_weight * self._rng.random(len(weights), np.float32))
        scaled_weights = np.maximum(weights[samples], min_weight) * TOTAL_WEIGHT
        packed_weights = pack_weights(scaled_weights, self._is_positive[samples])
        return _Node(0, samples.astype(np.uint32), packed_weights)

    def _sample_features(self) -> Int32Array:
        features = self._rng.choice(len(self._columns), self._features_per_node, replace=False)
        return np.resize(features.astype(np.int32), self._slices[-1].stop)  # whole batches

    def _find_splits(self, nodes: list[_Node]) -> list[tuple[int, int]]:
        """Return the best feature and threshold of each node."""
        node_features = [self._sample_features() for _ in nodes]
        use_gini = self._settings.loss != "discrete"

        def search_slice(rows: slice) -> list[tuple[Array, Array]]:
            return [
                find_best_splits(
                    self._columns, features[rows], node.samples, node.weights, use_gini
                )
                for features, node in zip(node_features, nodes, strict=True)
            ]

        other_results = self._executor.map(search_slice, self._slices[1:])
        own_results = search_slice(self._slices[0])
        splits = []
        for features, *results in zip(node_features, own_results, *other_results, strict=True):
            impurities, thresholds = map(np.concatenate, zip(*results, strict=True))
            best_index = impurities.argmin()
            splits.append((int(features[best_index]), int(thresholds[best_index])))
        return splits


@kernel
def _descend_one_level(
    columns: UInt8Array, features: Int32Array, thresholds: UInt8Array, sample_nodes: Int32Array
) -> None:
    for sample in range(len(sample_nodes)):
        node = sample_nodes[sample]
        sample_nodes[sample] = 2 * node + 1 + (columns[features[node], sample] > thresholds[node])


def _transpose_samples(samples: UInt8Array, out: UInt8Array) -> None:
    """Copy in blocks that fit the CPU cache; a single NumPy copy is several times slower."""
    rows = samples.reshape(len(samples), -1)
    for start in range(0, len(rows), _TRANSPOSE_ROWS):
        block = slice(start, start + _TRANSPOSE_ROWS)
        out[:, block] = rows[block].T
