"""Training a second stage of boosted trees on the candidates of proposal models."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, starmap
from math import ceil

import numpy as np

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.detections import Detections
from fastpyr.core.common.arrays import Float64Array
from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.rescoring.base import Rescorer, deduplicate_candidates
from fastpyr.core.rescoring.boosted_trees import PatchFeatureExtractor
from fastpyr.core.training.config import TrainingConfig, TreeRescorerConfig
from fastpyr.core.training.hard_negatives import NegativeSelector
from fastpyr.core.training.tree_rescorer import (
    RescorerSamples,
    add_mirrored_trees,
    build_rescorer,
    create_feature_extractor,
    extract_rescorer_samples,
    fit_regression,
)
from fastpyr.core.training.window_selection import is_upright
from fastpyr.core.trees.adaboost import BoostingConfig, train_adaboost
from fastpyr.flows.training.base import FirstStage, RescorerTrainer
from fastpyr.flows.training.data import Example
from fastpyr.flows.training.passes import gather, map_candidates
from fastpyr.flows.training.proposals import train_proposal_models
from fastpyr.flows.training.sampling import concatenate_scores
from fastpyr.flows.training.session import TrainingSession

_NEGATIVES_PER_FOLD = 12_000
_MIN_SAMPLES_PER_CLASS = 20


async def _train_tree_rescorer(
    session: TrainingSession, first_stage: FirstStage, config: TreeRescorerConfig
) -> tuple[BoostedDetector, dict[str, float]] | None:
    model = first_stage.model
    extractor = create_feature_extractor(model.window.aspect, session.seed)
    samples = await _collect_samples(session, first_stage, extractor)
    if samples is None:
        return None
    if min(len(samples.positives), len(samples.negatives)) < _MIN_SAMPLES_PER_CLASS:
        return None

    boosting_config = BoostingConfig(
        trees=config.second_trees,
        depth=3,
        loss="real",
        feature_share=1 / 24,
        shrinkage=0.3,
        seed=session.seed,
    )
    trees, loss = train_adaboost(
        samples.positives, samples.negatives, boosting_config, session.thread_count
    )
    metrics = {
        "trees": len(trees),
        "positives": len(samples.positives),
        "negatives": len(samples.negatives),
        "loss": loss,
    }
    regression = None
    # Regression gains nothing for upright objects, whose boxes are evaluated by height.
    if not is_upright(extractor.aspect):
        regression = fit_regression(samples.regression_features, samples.regression_targets)
    del samples
    if first_stage.config.mirror:
        extractor, trees = add_mirrored_trees(extractor, trees)
    rescorer = build_rescorer(extractor, trees, regression)

    # Weight the two stages so that their scores have equal standard deviations.
    refs = [example.pixel_ref for example in first_stage.validation_data.examples]
    results = await map_candidates(partial(_score_candidates, rescorer), model, refs)
    scores = concatenate_scores(results)
    score_std = float(scores.std()) if len(scores) else 0.0
    if score_std and model.score_std:
        rescorer = replace(rescorer, weight=model.score_std / score_std)
    return replace(model, rescorer=rescorer), metrics


async def _collect_samples(
    session: TrainingSession, first_stage: FirstStage, extractor: PatchFeatureExtractor
) -> RescorerSamples | None:
    config = first_stage.config

    async def collect_fold_samples(
        proposal_model: BoostedDetector, examples: Sequence[Example]
    ) -> list[RescorerSamples]:
        background_count = sum(example.is_background for example in examples)
        per_image = min(ceil(_NEGATIVES_PER_FOLD / max(background_count, 1)), config.per_image)
        selector = NegativeSelector(_NEGATIVES_PER_FOLD, per_image)
        results = await map_candidates(
            partial(_extract_samples, extractor, config),
            proposal_model,
            [example.pixel_ref for example in examples],
            [example.annotations for example in examples],
            [selector if example.is_background else None for example in examples],
            [(session.seed, index) for index in range(len(examples))],
        )
        return list(results.values())

    proposals = await train_proposal_models(session, first_stage)
    fold_samples = await gather(starmap(collect_fold_samples, proposals))
    image_samples = list(chain.from_iterable(fold_samples))
    if not image_samples:
        return None
    return RescorerSamples(*map(np.concatenate, zip(*image_samples, strict=True)))


def _extract_samples(
    extractor: PatchFeatureExtractor,
    config: TrainingConfig,
    model: BoostedDetector,
    pyramid: Pyramid,
    candidates: Detections,
    annotations: Annotations,
    selector: NegativeSelector | None,
    seed: Sequence[int],
) -> RescorerSamples:
    return extract_rescorer_samples(
        extractor,
        pyramid.get_pixels(),
        candidates,
        annotations,
        selector=selector,
        config=config,
        rng=np.random.default_rng(seed),
    )


def _score_candidates(
    rescorer: Rescorer, model: BoostedDetector, pyramid: Pyramid, candidates: Detections
) -> Float64Array:
    scores, _ = rescorer.score_boxes(pyramid.get_pixels(), deduplicate_candidates(candidates).boxes)
    return scores


TREE_RESCORER_TRAINER = RescorerTrainer(
    TreeRescorerConfig, _train_tree_rescorer, is_enabled=lambda config: config.second_trees > 0
)
