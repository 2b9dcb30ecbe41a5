"""Training the early trees, which discard background before the last round's trees run.

The last round sees only hard negatives, so its first trees are slow to reject ordinary windows.
"""

from dataclasses import replace

import numpy as np

from fastpyr.core.common.arrays import UInt8Array
from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.core.training.adaptation import scale_trees
from fastpyr.core.training.config import TrainingConfig
from fastpyr.core.trees import rejection
from fastpyr.core.trees.adaboost import BoostingConfig, train_adaboost
from fastpyr.core.trees.ensemble import EARLY_TREE_COUNT, TREES_PER_BLOCK, TreeEnsemble
from fastpyr.flows.training import sampling
from fastpyr.flows.training.data import TrainingData
from fastpyr.flows.training.session import TrainingSession

_STAGE_ENDS = (8, TREES_PER_BLOCK, EARLY_TREE_COUNT)  # in trees
_MIN_FEATURE_SHARE = 1 / 8
_SHRINKAGE = 0.5


async def train_early_trees(
    session: TrainingSession,
    data: TrainingData,
    model: BoostedDetector,
    config: TrainingConfig,
    positives: UInt8Array,
    hard_negatives: UInt8Array,
) -> TreeEnsemble:
    """Boost in stages, each on random windows that the stages before it accept.

    `positives` and `hard_negatives` are tree inputs. The leaf values get `config.shrinkage`.
    """
    feature_share = max(config.feature_share, _MIN_FEATURE_SHARE)
    trees: TreeEnsemble | None = None
    for stage_end in _STAGE_ENDS:
        seed = int(np.random.default_rng([session.seed, config.rounds, stage_end]).integers(2**62))
        windows = await sampling.collect_random_negatives(
            data.background_examples, model, config, seed, accepted_only=trees is not None
        )
        negatives = model.compute_tree_inputs(windows)
        if stage_end == EARLY_TREE_COUNT or not len(negatives):
            stride = len(hard_negatives) // config.new_negatives + 1
            negatives = np.concatenate([negatives, hard_negatives[::stride]])
        tree_count = stage_end - (0 if trees is None else len(trees))
        settings = BoostingConfig(
            tree_count, config.depth, config.loss, feature_share, _SHRINKAGE, seed
        )
        stage, _ = train_adaboost(positives, negatives, settings, session.thread_count, trees)
        trees = stage if trees is None else TreeEnsemble.concatenate([trees, stage])
        model = replace(model, trees=rejection.fit_initial_thresholds(trees, positives, negatives))
    return scale_trees(model.trees, config.shrinkage / _SHRINKAGE)
