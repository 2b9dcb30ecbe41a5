import numpy as np
import pytest

from fastpyr.core.trees.ensemble import EARLY_TREE_COUNT, TREES_PER_BLOCK, TreeEnsemble
from fastpyr.core.trees.rejection import tighten_thresholds


@pytest.mark.parametrize("early_rejection", [0.0, 0.3])
def test_only_early_trees_reject_the_requested_fraction(early_rejection):
    rng = np.random.default_rng(0)
    trees = TreeEnsemble(
        rng.integers(0, 50, (200, 3), np.int32),
        rng.integers(100, 156, (200, 3), np.uint8),
        rng.normal(size=(200, 4)),
        np.full(200, -1000.0),
    )
    windows = rng.integers(0, 256, (1000, 50), np.uint8)
    thresholds = tighten_thresholds(trees, windows, early_rejection).rejection_thresholds
    fractions = (trees.compute_staged_scores(windows) <= thresholds).mean(axis=0)
    assert fractions[:TREES_PER_BLOCK].max() <= early_rejection / 3
    assert 0.8 * early_rejection <= fractions[EARLY_TREE_COUNT - 1] <= early_rejection
    assert not fractions[EARLY_TREE_COUNT:].any()
