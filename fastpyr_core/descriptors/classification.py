"""Cross-validated equal error rates of features, with gentleBoost and a linear SVM."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.metrics import roc_curve
from sklearn.svm import SVC

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.common.arrays import Array, Float32Array, Float64Array, Size, UInt8Array
from fastpyr.core.descriptors.negatives import Sample, sample_matched_negatives
from fastpyr.core.trees.adaboost import BoostingConfig, train_adaboost
from fastpyr.errors import InputError

GROUP_COUNT = 8
TEST_GROUPS = ((0, 1), (2, 3), (4, 5), (6, 7), (1, 4))  # of each split of GROUP_COUNT groups
MIN_OBJECTS = 2 * GROUP_COUNT
STUMP_COUNT = 256
_FEATURES_PER_STUMP = 512


class Splits(NamedTuple):
    is_positive: Array  # (sample,)
    test_masks: Array  # (split, sample)

    @classmethod
    def from_groups(cls, groups: Array, group_count: int = GROUP_COUNT) -> Splits:
        """Build the splits from each pair's group. Samples alternate object and negative.

        If `group_count` is less than `GROUP_COUNT`, each split tests on one group.
        """
        if len(groups) < MIN_OBJECTS or len(set(groups.tolist())) < group_count:
            raise InputError(
                f"too few objects for a split: {len(groups)} are readable and have a matching "
                f"negative. A study needs at least {MIN_OBJECTS} on {GROUP_COUNT} images, and "
                "labelled images with no object at the same positions, in each video or sequence"
            )
        split_groups = TEST_GROUPS if group_count == GROUP_COUNT else range(group_count)
        test_masks = np.array([np.isin(groups, test_groups) for test_groups in split_groups])
        return cls(np.tile([True, False], len(groups)), test_masks.repeat(2, axis=1))


class FeatureEvaluation(NamedTuple):
    """The results of one feature set. Each list has an entry for each split."""

    errors: dict[str, list[float]]  # by classifier
    selected_features: list[UInt8Array]  # (sample, feature that gentleBoost selected)


def sample_grouped_pairs(
    sizes: Sequence[Size],
    annotations: Sequence[Annotations],
    sequence_ids: Array,
    max_objects: int,
    rng: np.random.Generator,
    group_count: int = GROUP_COUNT,
) -> tuple[list[Sample], Array]:
    """Return up to `max_objects` objects, each followed by its negative, and each pair's group.

    Images with one `sequence_ids` value (0 to n - 1) share a group. Negatives are matched within a
    group: one in the training set would teach the wrong label for its object's position.
    """
    object_counts = np.bincount(
        sequence_ids, [len(objects.target_boxes) for objects in annotations]
    )
    sequence_groups = rng.permutation(len(object_counts)) % group_count
    group_sizes = np.zeros(group_count)
    for sequence_id in rng.permutation(np.flatnonzero(object_counts)):
        sequence_groups[sequence_id] = group_sizes.argmin()
        group_sizes[sequence_groups[sequence_id]] += object_counts[sequence_id]
    samples = []
    groups = []
    for group, group_size in enumerate(group_sizes):
        members = np.flatnonzero(sequence_groups[sequence_ids] == group).tolist()
        fraction = 1.0
        if object_counts.sum() > max_objects:
            fraction = min(1, max_objects // group_count / max(group_size, 1))
        member_sizes = [sizes[index] for index in members]
        member_annotations = [annotations[index] for index in members]
        for pair in sample_matched_negatives(member_sizes, member_annotations, rng, fraction):
            samples += [sample._replace(image_index=members[sample.image_index]) for sample in pair]
            groups.append(group)
    return samples, np.array(groups, int)


def compute_equal_error_rate(scores: Array, is_positive: Array) -> float:
    """Return the false positive rate at which it equals the miss rate."""
    false_positive_rates, true_positive_rates, _ = roc_curve(is_positive, scores)
    return float(np.interp(1, false_positive_rates + true_positive_rates, false_positive_rates))


def quantize_features(values: Float32Array) -> UInt8Array:
    """Quantize values in [0, 1] by their square root, because most descriptor values are small."""
    levels = np.sqrt(values)
    levels *= 255
    return np.asarray(levels.astype(np.uint8))


def evaluate_features(values: Float32Array, splits: Splits, seed: int) -> FeatureEvaluation:
    """Train and test both classifiers on values in [0, 1]."""
    levels = quantize_features(values)
    shifted = values - values[0]  # the SVM ignores the origin, and a near one rounds less
    gram_matrix = shifted @ shifted.T
    evaluation = FeatureEvaluation({"gentleboost": [], "svm": []}, [])
    for test_mask in splits.test_masks:
        error, feature_indices = evaluate_gentleboost(levels, splits.is_positive, test_mask, seed)
        evaluation.errors["gentleboost"].append(error)
        evaluation.errors["svm"].append(_evaluate_svm(gram_matrix, splits.is_positive, test_mask))
        evaluation.selected_features.append(levels[:, feature_indices])
    return evaluation


def evaluate_fusion(
    evaluations: Sequence[FeatureEvaluation], splits: Splits, seed: int
) -> list[float]:
    """Return each split's gentleBoost error on the union of the selected features."""
    errors = []
    for split, test_mask in enumerate(splits.test_masks):
        levels = np.hstack([evaluation.selected_features[split] for evaluation in evaluations])
        errors.append(evaluate_gentleboost(levels, splits.is_positive, test_mask, seed)[0])
    return errors


def evaluate_gentleboost(
    levels: UInt8Array, is_positive: Array, test_mask: Array, seed: int
) -> tuple[float, Array]:
    """Return the equal error rate of boosted stumps, and the indices of their features."""
    fraction = min(1, _FEATURES_PER_STUMP / levels.shape[1])
    config = BoostingConfig(
        trees=STUMP_COUNT, depth=1, loss="gentle", feature_share=fraction, seed=seed
    )
    positives = levels[is_positive & ~test_mask]
    negatives = levels[~is_positive & ~test_mask]
    try:
        trees = train_adaboost(positives, negatives, config).trees
    except InputError:  # no feature separates the classes, as in views that are all blank
        return 0.5, np.zeros(1, int)
    scores = trees.compute_staged_scores(levels[test_mask])[:, -1]
    return compute_equal_error_rate(scores, is_positive[test_mask]), np.unique(trees.features)


def _evaluate_svm(gram_matrix: Float32Array, is_positive: Array, test_mask: Array) -> float:
    """Return the equal error rate of a linear SVM with C = 1 on samples of unit total variance.

    With more features than samples, a precomputed Gram matrix is much faster.
    """
    kernel: Float64Array = gram_matrix[:, ~test_mask].astype(np.float64)
    training_kernel = kernel[~test_mask]
    variance = max(training_kernel.diagonal().mean() - training_kernel.mean(), 1e-9)
    svm = SVC(C=1 / variance, kernel="precomputed").fit(training_kernel, is_positive[~test_mask])
    scores = svm.decision_function(kernel[test_mask])
    return compute_equal_error_rate(scores, is_positive[test_mask])
