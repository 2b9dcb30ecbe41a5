"""The bootstrapping rounds of a boosted first stage: mine hard negatives, then boost."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from math import ceil, inf
from typing import Any, NamedTuple

import numpy as np

from fastpyr.core.common.arrays import UInt8Array
from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.core.training.augmentation import add_mirrored_trees
from fastpyr.core.training.config import TrainingConfig
from fastpyr.core.trees import rejection
from fastpyr.core.trees.adaboost import train_adaboost
from fastpyr.core.trees.ensemble import TreeEnsemble
from fastpyr.errors import InputError
from fastpyr.flows.training import sampling
from fastpyr.flows.training.data import Example, TrainingData
from fastpyr.flows.training.early_trees import train_early_trees
from fastpyr.flows.training.mining import mine_hard_negatives
from fastpyr.flows.training.passes import gather
from fastpyr.flows.training.session import TrainingSession


class RoundResult(NamedTuple):
    model: BoostedDetector
    pool: UInt8Array  # the cells of the negatives
    metrics: dict[str, Any]


async def run_rounds(
    session: TrainingSession,
    data: TrainingData,
    model: BoostedDetector,
    config: TrainingConfig,
    *,
    first_index: int = 0,
    pool: UInt8Array | None = None,
) -> AsyncIterator[RoundResult]:
    """Yield each round from `first_index` on. `model` and `pool` are from the round before."""
    if first_index >= config.rounds:
        return
    if pool is None:
        pool = np.empty((0, *model.feature_shape), np.uint8)
    mined_set_windows = sampling.get_mined_set_windows(data, model)
    positives, new_windows = await gather(
        [
            sampling.collect_positives(data, model, config, session.seed),
            _collect_negatives(data, model, config, first_index, session.seed),
        ]
    )
    model = model.fit_feature_transform(positives)
    positives = model.compute_tree_inputs(positives)
    for round_index in range(first_index, config.rounds):
        rng = np.random.default_rng([session.seed, round_index])
        if round_index > first_index:
            new_windows = await _collect_negatives(data, model, config, round_index, session.seed)
        pool = _update_pool(pool, new_windows, config.pool, rng)
        # Concatenation copies the pool, so skip it when there is nothing to add.
        negatives = model.compute_tree_inputs(
            np.concatenate([pool, *mined_set_windows]) if mined_set_windows else pool
        )
        if not len(negatives):
            height, width = model.window.object_size
            raise InputError(
                "every window of these images overlaps an object; pass images without objects as "
                f"--negatives, of at least {width:g}x{height:g} px"
            )
        boosting_config = config.build_boosting_config(round_index, int(rng.integers(1 << 62)))
        trees, loss = train_adaboost(positives, negatives, boosting_config, session.thread_count)
        is_last_round = round_index + 1 == config.rounds
        if is_last_round and config.mirror_trees:
            trees = add_mirrored_trees(trees, model.feature_shape)
        if is_last_round and config.early_rejection:
            early_trees = await train_early_trees(
                session, data, model, config, positives, negatives
            )
            trees = TreeEnsemble.concatenate([early_trees, trees])
        model = replace(model, trees=rejection.fit_initial_thresholds(trees, positives, negatives))
        metrics = {
            "trees": len(trees),
            "positives": len(positives),
            "negatives": len(negatives),
            "new_negatives": len(new_windows),
            "loss": loss,
        }
        yield RoundResult(model, pool, metrics)


async def _collect_negatives(
    data: TrainingData, model: BoostedDetector, config: TrainingConfig, round_index: int, seed: int
) -> UInt8Array:
    """Return random windows in the first round; misplaced windows and hard negatives later."""
    background = data.background_examples
    if round_index == 0:
        return await sampling.collect_random_negatives(background, model, config, seed)
    model = replace(model, threshold=-inf)
    examples = []
    if config.misplaced:
        stride = ceil(len(data.positive_examples) / config.misplaced)
        examples = data.positive_examples[round_index % stride :: stride]
    misplaced = sampling.collect_misplaced_windows(examples, model)
    return np.concatenate(await gather([misplaced, _mine_windows(background, model, config)]))


async def _mine_windows(
    examples: Sequence[Example], model: BoostedDetector, config: TrainingConfig
) -> UInt8Array:
    refs = [example.ref for example in examples]
    annotations = [example.annotations for example in examples]
    negatives = await mine_hard_negatives(
        model, refs, config.new_negatives, annotations, config.per_image
    )
    return negatives.features.reshape(-1, *model.feature_shape)


def _update_pool(
    pool: UInt8Array, new_windows: UInt8Array, capacity: int, rng: np.random.Generator
) -> UInt8Array:
    """Return `new_windows`, filled up to `capacity` with random other windows of `pool`."""
    new_contents = {window.tobytes() for window in new_windows}
    old_rows = [row for row, window in enumerate(pool) if window.tobytes() not in new_contents]
    kept_rows = rng.permutation(old_rows)[: max(capacity - len(new_windows), 0)].astype(np.intp)
    return np.concatenate([new_windows[:capacity], pool[kept_rows]])
