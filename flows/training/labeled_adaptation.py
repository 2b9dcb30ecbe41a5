"""`train --init` on labeled images: new trees and a size prior, each judged by cross-validation."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress
from math import ceil, floor, sqrt
from typing import NamedTuple

import numpy as np

from fastpyr.cluster.runner import Runner
from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.detections import Detections
from fastpyr.core.boxes.nms import Overlap, apply_nms
from fastpyr.core.common.arrays import UInt8Array
from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.core.metrics.curves import Curve
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.training.adaptation import append_trees, reject_below, relax_cascade, scale_trees
from fastpyr.core.training.config import TrainingConfig
from fastpyr.core.training.hard_negatives import is_clear_of_objects
from fastpyr.core.training.operating_point import ValidationResult
from fastpyr.core.training.window_selection import (
    find_unmatchable_boxes,
    fit_boxes_to_aspect,
    is_misplaced,
    reshape_annotations,
)
from fastpyr.core.trees.adaboost import BoostingConfig, train_adaboost
from fastpyr.core.trees.ensemble import TreeEnsemble
from fastpyr.flows.training.data import Example, TrainingData
from fastpyr.flows.training.passes import gather, map_candidates
from fastpyr.flows.training.plan import TrainingPlan
from fastpyr.flows.training.postprocessing import SIZE_PRIOR_MESSAGE, fit_camera_prior
from fastpyr.flows.training.sampling import (
    collect_candidate_scores,
    collect_positives,
    concatenate_windows,
)
from fastpyr.flows.training.session import get_thread_count
from fastpyr.flows.training.splitting import assign_contiguous_folds
from fastpyr.flows.training.validation import (
    apply_operating_point,
    match_examples,
    report_metrics,
    scan_examples,
)
from fastpyr.storage.sources.sequences import assign_sequences

logger = logging.getLogger(__name__)

_FOLD_COUNT = 3
_MIN_ERROR_REDUCTION = 0.005
_MAX_POSITIVES = 12_000
_MAX_NEGATIVES = 15_000
_MAX_NEGATIVE_OVERLAP = 0.3
_MAX_MISPLACED_IOU = 0.4
_DUPLICATE_IOU = 0.7
_MAX_JITTER = 3
_MAX_UPSAMPLING = 3
_MARGIN_STDS = 1.5  # the new trees' margin between the classes, over the detections' score std
# Of the new trees. Adjacent folds show the same objects, which flatters a high weight, so one is
# used only if it gains much: where false positives outrank objects.
_WEIGHTS = (0.5, 2, 8)
_MIN_WEIGHT_AP_GAIN = 0.05
_RELAXATION_STDS = 2.5  # of the first stage's scores
_CANDIDATE_RATIO = 1.5  # of the adapted model's candidates to the initial model's
_MIN_CANDIDATES_PER_IMAGE = 20
_MAX_BUDGET_IMAGES = 6


class _Variant(NamedTuple):
    model: BoostedDetector
    fold_models: Sequence[BoostedDetector]  # each is fitted without the fold of its index
    validation: ValidationResult  # of all `fold_models`, each on its fold

    def compute_error(self) -> float:
        """Return the mean of 1 - AP and the miss rate. AP hides a few confident false positives."""
        miss_rate = Curve.from_matches(self.validation.matches).compute_log_average_miss_rate()
        return (1 - self.validation.average_precision + miss_rate) / 2


type _Folds = Sequence[Sequence[Example]]


@dataclass(frozen=True)
class Adapter:
    """Boosts new trees on labeled images, and judges them by cross-validation."""

    runner: Runner
    plan: TrainingPlan
    tree_count: int

    async def adapt(self, initial: BoostedDetector, data: TrainingData) -> BoostedDetector:
        data = data.ignore_boxes_outside_images()
        model = _extend_height_range(initial, data)
        folds = _split_into_folds(data.examples)
        baseline = await _cross_validate(model, [model] * len(folds), folds)
        extended = await self._add_trees(baseline, data, folds)
        with_priors = await gather(
            _add_size_prior(variant, data, folds) for variant in (baseline, extended)
        )
        best = min([extended, *with_priors], key=_Variant.compute_error)
        initial_ap = baseline.validation.average_precision
        message = "Validation AP of %r: %.1f%% with the initial model, %.1f%% adapted"
        logger.info(message, model.label, 100 * initial_ap, 100 * best.validation.average_precision)
        if best.compute_error() > baseline.compute_error() - _MIN_ERROR_REDUCTION:
            logger.warning("Keeping the initial model of %r: validation shows no gain", model.label)
            initial_metrics = baseline.validation.compute_metrics(model.threshold)
            metrics = report_metrics(model.label, initial_metrics)
        else:
            if best.model.size_prior not in (None, model.size_prior):
                logger.info(SIZE_PRIOR_MESSAGE)
            false_per_image = self.plan.false_per_image
            model, metrics = apply_operating_point(best.model, best.validation, false_per_image)
        entry = {
            "round": len(initial.log) + 1,
            "added_trees": len(model.trees) - len(initial.trees),
            "initial_ap": initial_ap,
            **metrics,
        }
        return replace(model, log=(*initial.log, entry))

    async def _add_trees(self, baseline: _Variant, data: TrainingData, folds: _Folds) -> _Variant:
        """Boost trees without each fold in turn. The final model has the mean of those sets."""
        model = baseline.model
        budget_examples = data.examples[:: ceil(len(data.examples) / _MAX_BUDGET_IMAGES)]
        budget = ceil(
            _CANDIDATE_RATIO * len(await collect_candidate_scores(budget_examples, model))
        )
        # The new trees can recover objects that the initial cascade rejects.
        model = replace(model, trees=relax_cascade(model.trees, _RELAXATION_STDS * model.score_std))
        extend = partial(self._extend_model, model, budget_examples, budget)
        samples = await gather(
            self._collect_samples(model, fold, len(data.boxes)) for fold in folds
        )
        scores = baseline.validation.scores
        score_std = float(scores.std()) if len(scores) > 1 else 0.0
        target_margin = _MARGIN_STDS * (score_std or model.score_std or 1.0)
        fold_trees = {}
        for fold in range(_FOLD_COUNT):
            other_samples = [*samples[:fold], *samples[fold + 1 :]]
            positives, negatives = map(np.concatenate, zip(*other_samples, strict=True))
            if len(positives) and len(negatives):
                trees = self._boost(model, positives, negatives, fold)
                margin = _compute_mean_score(trees, positives)
                margin -= _compute_mean_score(trees, negatives)
                fold_trees[fold] = scale_trees(trees, target_margin / margin)

        async def apply_weight(weight: float) -> _Variant:
            weighted = {fold: scale_trees(trees, weight) for fold, trees in fold_trees.items()}
            mean_trees = [scale_trees(trees, 1 / len(weighted)) for trees in weighted.values()]
            additions = [[weighted[fold]] if fold in weighted else [] for fold in range(len(folds))]
            mean_model, *fold_models = await gather(map(extend, [mean_trees, *additions]))
            return await _cross_validate(mean_model, fold_models, folds)

        return await _choose_weight(apply_weight)

    async def _extend_model(
        self,
        model: BoostedDetector,
        examples: Sequence[Example],
        budget: int,
        additions: Sequence[TreeEnsemble],
    ) -> BoostedDetector:
        """Return `model` with `additions`, accepting about `budget` candidates on `examples`."""
        model = replace(model, trees=append_trees(model.trees, additions))
        scores = await collect_candidate_scores(examples, model)
        budget = max(budget, _MIN_CANDIDATES_PER_IMAGE * len(examples))
        if len(scores) <= budget:
            return model
        return replace(model, trees=reject_below(model.trees, float(np.sort(scores)[-budget - 1])))

    def _boost(
        self, model: BoostedDetector, positives: UInt8Array, negatives: UInt8Array, fold: int
    ) -> TreeEnsemble:
        config = BoostingConfig(
            trees=ceil(self.tree_count / _FOLD_COUNT),
            depth=model.trees.depth,
            loss="real",
            feature_share=1 / 16,
            shrinkage=0.25,
            seed=self.plan.seed * _FOLD_COUNT + fold,
        )
        return train_adaboost(positives, negatives, config, get_thread_count(self.runner)).trees

    async def _collect_samples(
        self, model: BoostedDetector, examples: Sequence[Example], object_count: int
    ) -> tuple[UInt8Array, UInt8Array]:
        """Return the tree inputs of one fold's positives and negatives."""
        positives = concatenate_windows(model, {})
        data = TrainingData(
            model.label, [_ignore_unmatchable(model, example) for example in examples]
        )
        if data.positive_examples:
            jitter = min(max(_MAX_POSITIVES // (2 * object_count) - 1, 0), _MAX_JITTER)
            config = TrainingConfig(jitter=jitter, mirror=model.recipe.get("mirror", True))
            positives = await collect_positives(data, model, config, self.plan.seed)
        max_count = ceil(_MAX_NEGATIVES / _FOLD_COUNT / max(len(examples), 1))
        results = await map_candidates(
            partial(_extract_false_candidates, max_count),
            model,
            [example.ref for example in examples],
            [example.annotations for example in examples],
            [example.is_background for example in examples],
        )
        negatives = concatenate_windows(model, results)
        return model.compute_tree_inputs(positives), model.compute_tree_inputs(negatives)


async def _cross_validate(
    model: BoostedDetector, fold_models: Sequence[BoostedDetector], folds: _Folds
) -> _Variant:
    fold_scans = await gather(map(scan_examples, fold_models, folds, strict=True))
    validation = match_examples(list(chain.from_iterable(fold_scans)), model.aspect)
    return _Variant(model, fold_models, validation)


async def _choose_weight(apply_weight: Callable[[float], Awaitable[_Variant]]) -> _Variant:
    """Return the variant of the lowest weight that the next does not clearly beat."""
    best = await apply_weight(_WEIGHTS[0])
    for weight in _WEIGHTS[1:]:
        required_ap = best.validation.average_precision + _MIN_WEIGHT_AP_GAIN
        if required_ap > 1:
            break
        variant = await apply_weight(weight)
        if variant.validation.average_precision < required_ap:
            break
        best = variant
    return best


async def _add_size_prior(variant: _Variant, data: TrainingData, folds: _Folds) -> _Variant:
    """Return `variant` with the prior of these labels, in place of any from other images."""
    prior = fit_camera_prior(variant.model, data.examples)
    if prior is None and variant.model.size_prior is None:
        return variant
    fold_models = []
    for index, model in enumerate(variant.fold_models):
        examples = list(chain(*folds[:index], *folds[index + 1 :]))
        fold_models.append(replace(model, size_prior=prior and fit_camera_prior(model, examples)))
    return await _cross_validate(replace(variant.model, size_prior=prior), fold_models, folds)


def _split_into_folds(examples: Sequence[Example]) -> _Folds:
    folds = np.zeros(len(examples), np.intp)
    has_objects = np.array([example.has_objects for example in examples])
    for stratum in has_objects, ~has_objects:
        groups = assign_sequences([example.pixel_ref for example in compress(examples, stratum)])
        folds[stratum] = assign_contiguous_folds(groups, _FOLD_COUNT)
    return [list(compress(examples, folds == fold)) for fold in range(_FOLD_COUNT)]


def _get_min_height(model: BoostedDetector) -> float:
    return model.min_height or model.window.object_size[0]


def _extend_height_range(model: BoostedDetector, data: TrainingData) -> BoostedDetector:
    """Return `model`, searching for smaller objects if over a tenth of the labels need it."""
    heights = fit_boxes_to_aspect(data.boxes, model.window.aspect)[:, 3]
    if np.quantile(heights, 0.1) >= _get_min_height(model) * sqrt(0.5):
        return model
    min_height = max(
        floor(np.quantile(heights, 0.02)), ceil(model.window.object_size[0] / _MAX_UPSAMPLING)
    )
    if min_height >= _get_min_height(model):
        return model
    logger.info("Searching for %r from %d pixels high, as the labels need", model.label, min_height)
    return model.configured(min_height=min_height)


def _ignore_unmatchable(model: BoostedDetector, example: Example) -> Example:
    if example.ref.size is None:
        return example
    height = _get_min_height(model)
    window = replace(model.window, object_size=(height, height * model.window.aspect))
    annotations = example.annotations
    masks = find_unmatchable_boxes(annotations.boxes, example.ref.size, window).values()
    ignore = np.logical_or.reduce([annotations.ignore, *masks])
    return example._replace(annotations=replace(annotations, ignore=ignore))


def _extract_false_candidates(
    max_count: int,
    model: BoostedDetector,
    pyramid: Pyramid,
    candidates: Detections,
    annotations: Annotations,
    is_background: bool,
) -> UInt8Array:
    """Return the highest-scoring windows that the cascade accepts, but that match no object."""
    reshaped = reshape_annotations(annotations, model.window.aspect)
    is_false = is_misplaced(candidates.boxes, reshaped, _MAX_MISPLACED_IOU)
    if is_background:
        is_false |= is_clear_of_objects(candidates.boxes, reshaped, _MAX_NEGATIVE_OVERLAP)
    candidates = candidates[is_false]
    if len(candidates) > max_count:
        candidates = candidates[apply_nms(candidates.boxes, _DUPLICATE_IOU, Overlap.UNION)]
    return model.extract_features(pyramid, candidates.windows[:max_count])


def _compute_mean_score(trees: TreeEnsemble, samples: UInt8Array) -> float:
    return float(trees.compute_scores(samples).mean())
