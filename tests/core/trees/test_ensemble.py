from dataclasses import replace

import numpy as np
import pytest

from fastpyr.core.trees.ensemble import NO_SPLIT, TreeEnsemble
from fastpyr.core.trees.rectangle_features import RectangleFeatures, sample_rectangle_pairs
from tests.helpers.random_models import make_random_model


def make_tree(features, thresholds, leaf_values):
    return TreeEnsemble(
        np.int32([features]), np.uint8([thresholds]), np.float64([leaf_values]), np.zeros(1)
    )


@pytest.mark.parametrize(
    ("thresholds", "expected"),
    [
        ([9, 9, 9], [4.5, 2, 5]),
        ([9, NO_SPLIT, 9], [5.5, 0, 5]),
        ([NO_SPLIT, 9, 9], [0, 2, 0]),
    ],
)
def test_node_importance_counts_only_reachable_splits(thresholds, expected):
    tree = make_tree([1, 2, 3], thresholds, [1, 3, 4, 9])
    assert tree.compute_node_importances().tolist() == expected


@pytest.mark.parametrize("kind", ["acf", "icf"])
def test_feature_weights_ignore_nodes_without_a_split(kind):
    model = make_random_model(kind, 2, 1, (5, 4), 1)
    last_feature = model.feature_count - 1
    tree = make_tree([last_feature, 0, 0], [9, NO_SPLIT, NO_SPLIT], [-2, 0, 3, 0])
    weights = replace(model, trees=tree).compute_feature_importances()["thing"]
    assert weights[0].sum() == 0
    assert weights.sum() == pytest.approx(5)


def test_rectangle_features_are_means_and_their_differences():
    rng = np.random.default_rng(0)
    cells = rng.integers(0, 256, (3, 2, 14, 37), np.uint8)
    pairs = sample_rectangle_pairs(2, (14, 37), 300, rng)
    features = RectangleFeatures(pairs, cells.shape[1:]).evaluate(cells)
    for values, pair in zip(features.T, pairs, strict=True):
        first_sum, second_sum = (
            cells[:, channel, top:bottom, left:right].sum(axis=(1, 2), dtype=int)
            for channel, top, left, bottom, right in pair
        )
        area = np.prod(pair[0, 3:] - pair[0, 1:3])
        expected = np.clip((first_sum - second_sum) // area + 128 * pair[1].any(), 0, 255)
        assert (values == expected).all()
