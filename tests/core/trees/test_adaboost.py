import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastpyr.core.trees.adaboost import BoostingConfig, train_adaboost
from fastpyr.core.trees.split_search import find_best_splits, pack_weights
from fastpyr.errors import InputError
from tests.helpers import core_references as reference


def make_conjunction_samples(count, seed):
    """Return positives, whose features 3 and 5 are both high, and negatives."""
    samples = np.random.default_rng(seed).integers(0, 256, (count, 24), np.uint8)
    is_positive = (samples[:, 3] > 100) & (samples[:, 5] > 150)
    return samples[is_positive], samples[~is_positive]


@given(st.integers(2, 200), st.booleans())
def test_best_split_matches_exhaustive_search(count, use_gini):
    rng = np.random.default_rng(count)
    columns = rng.integers(0, 256, (8, count), np.uint8)
    weights = rng.integers(1, 1000, count)
    is_positive = rng.integers(0, 2, count)
    samples = np.arange(count, dtype=np.uint32)
    min_impurities, thresholds = find_best_splits(
        columns, np.arange(8, dtype=np.int32), samples, pack_weights(weights, is_positive), use_gini
    )
    left = columns[:, None] <= np.arange(256)[:, None]
    impurities = 0
    for side in left, ~left:
        positive_weight = side @ (weights * is_positive)
        negative_weight = side @ (weights * (1 - is_positive))
        if use_gini:
            total_weight = np.maximum(positive_weight + negative_weight, 1)
            impurities += positive_weight * negative_weight / total_weight
        else:
            impurities += np.minimum(positive_weight, negative_weight)
    np.testing.assert_allclose(min_impurities, impurities.min(axis=1), rtol=1e-5)
    np.testing.assert_allclose(min_impurities, impurities[np.arange(8), thresholds], rtol=1e-5)


@pytest.mark.parametrize("loss", ["discrete", "real", "gentle"])
@pytest.mark.parametrize("depth", [1, 2, 6])
def test_boosting_generalizes_and_reports_its_loss(loss, depth):
    positives, negatives = make_conjunction_samples(2000, 0)
    trees, reported_loss = train_adaboost(
        positives, negatives, BoostingConfig(60, depth, loss, 0.3)
    )
    scores = [
        reference.evaluate_trees(trees, samples).sum(axis=1) for samples in (positives, negatives)
    ]
    assert reported_loss == pytest.approx(
        (np.exp(-scores[0]).mean() + np.exp(scores[1]).mean()) / 2
    )
    validation_scores = [
        trees.compute_staged_scores(samples)[:, -1] for samples in make_conjunction_samples(2000, 1)
    ]
    assert (validation_scores[0] > 0).mean() > 0.97
    assert (validation_scores[1] < 0).mean() > 0.97


def test_result_depends_on_the_seed_but_not_on_threads():
    samples = np.random.default_rng(0).integers(0, 256, (2, 400, 100), np.uint8)
    serial, threaded, reseeded = (
        train_adaboost(*samples, BoostingConfig(20, 3, "real", 0.4, seed=seed), threads).trees
        for seed, threads in [(1, 1), (1, 3), (2, 1)]
    )
    assert (serial.leaf_values == threaded.leaf_values).all()
    assert (serial.features == threaded.features).all()
    assert (serial.features != reseeded.features).any()


@pytest.mark.parametrize("loss", ["discrete", "real", "gentle"])
def test_separable_samples_train_and_identical_samples_are_rejected(loss):
    negatives, positives = np.zeros((2, 5, 400), np.uint8)
    positives[:, 123] = 9
    trees = train_adaboost(positives, negatives, BoostingConfig(2048, 2, loss)).trees
    assert (
        trees.compute_staged_scores(positives)[0, -1]
        > 0
        > trees.compute_staged_scores(negatives)[0, -1]
    )
    with pytest.raises(InputError, match="no feature tells"):
        train_adaboost(negatives, negatives[:3], BoostingConfig(8, 2, loss))


def test_previous_trees_shift_the_weights_to_their_errors():
    positives, negatives = make_conjunction_samples(2000, 0)
    stump = BoostingConfig(1, 1, "real", feature_share=1)
    first = train_adaboost(positives, negatives, stump).trees
    second = train_adaboost(positives, negatives, stump, previous_trees=first).trees
    assert {first.features.item(), second.features.item()} == {3, 5}
