"""`train --init` on images without objects: penalizing the model's false positives on them."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from math import ceil, isfinite
from typing import NamedTuple

import numpy as np

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.detections import Detections
from fastpyr.core.boxes.geometry import compute_iou
from fastpyr.core.common.arrays import Float64Array, UInt8Array
from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.training.adaptation import append_trees, fit_penalty_trees
from fastpyr.core.training.hard_negatives import is_clear_of_objects
from fastpyr.errors import InputError
from fastpyr.flows.training.data import Example
from fastpyr.flows.training.passes import map_candidates
from fastpyr.flows.training.splitting import assign_contiguous_folds
from fastpyr.flows.training.validation import scan_examples
from fastpyr.storage.sources.sequences import assign_sequences

logger = logging.getLogger(__name__)

_MARGIN_STDS = 0.5  # false positives are pushed this far below the threshold
_MAX_OVERLAP = 0.3  # of a false positive with an ignored box
_MIN_SUPPORT_IOU = 0.5  # of a candidate that could replace a penalized detection
_MAX_WINDOWS = 5000
_MAX_REFERENCES = 3000
_FOLD_COUNT = 3  # the last fold validates


class _Samples(NamedTuple):
    windows: UInt8Array  # the tree inputs of the candidates behind false positives
    excess_scores: Float64Array
    references: UInt8Array  # of windows that resemble the object, and are not in the scene


async def adapt_to_background(
    model: BoostedDetector, examples: Sequence[Example], seed: int, max_trees: int
) -> BoostedDetector:
    """Return `model` with penalty trees, if they remove false positives from unseen images."""
    if len(examples) < 2:
        raise InputError(f"init needs at least 2 background images; got {len(examples)}")
    if not isfinite(model.threshold):
        raise InputError("init needs labels, because the model has no threshold to adapt to")
    folds = assign_contiguous_folds(
        assign_sequences([example.pixel_ref for example in examples]), _FOLD_COUNT
    )
    is_validation = folds == folds.max()
    fit = partial(_add_penalty_trees, model, seed=seed, max_trees=max_trees)
    validation_examples = list(compress(examples, is_validation))
    initial_count = await _count_false_positives(model, validation_examples)
    adapted_count = await _count_false_positives(
        await fit(list(compress(examples, ~is_validation))), validation_examples
    )
    message = "False positives of %r on %d validation images: %d with the initial model, %d adapted"
    logger.info(message, model.label, len(validation_examples), initial_count, adapted_count)
    if adapted_count >= initial_count:
        logger.warning("Keeping the initial model of %r: validation shows no gain", model.label)
        adapted = model
        adapted_count = initial_count
    else:
        adapted = await fit(examples)
    entry = {
        "round": len(model.log) + 1,
        "added_trees": len(adapted.trees) - len(model.trees),
        "initial_false_positives": initial_count,
        "held_out_false_positives": adapted_count,
    }
    return replace(adapted, log=(*model.log, entry))


async def _count_false_positives(model: BoostedDetector, examples: Sequence[Example]) -> int:
    count = 0
    for example, detections in await scan_examples(model, examples):
        boxes = detections.boxes[detections.scores > model.threshold]
        count += int(is_clear_of_objects(boxes, example.annotations, _MAX_OVERLAP).sum())
    return count


async def _add_penalty_trees(
    model: BoostedDetector,
    examples: Sequence[Example],
    *,
    seed: int,
    max_trees: int,
) -> BoostedDetector:
    results = await map_candidates(
        partial(_extract_samples, len(examples)),
        model,
        [example.pixel_ref for example in examples],
        [example.annotations for example in examples],
    )
    image_samples = list(results.values())
    if not image_samples:
        raise InputError("none of the background images can be read")
    trees = fit_penalty_trees(
        *_Samples(*map(np.concatenate, zip(*image_samples, strict=True))),
        depth=model.trees.depth,
        max_trees=max_trees,
        rng=np.random.default_rng(seed),
    )
    return model if trees is None else replace(model, trees=append_trees(model.trees, [trees]))


def _extract_samples(
    image_count: int,
    model: BoostedDetector,
    pyramid: Pyramid,
    candidates: Detections,
    annotations: Annotations,
) -> _Samples:
    target_score = model.threshold - _MARGIN_STDS * model.score_std
    detections = replace(model, threshold=target_score).finish_scan(pyramid, candidates)
    detections = detections[is_clear_of_objects(detections.boxes, annotations, _MAX_OVERLAP)]
    # A candidate's final score is unknown, so assume that it trails as its first-stage score does.
    is_support = compute_iou(detections.boxes, candidates.boxes) >= _MIN_SUPPORT_IOU
    first_scores = np.where(is_support, candidates.scores.astype(float), -np.inf)
    best_scores = first_scores.max(axis=1, initial=candidates.scores.min(initial=0))
    offsets = detections.scores - best_scores - target_score
    excess_scores = (first_scores + offsets[:, None]).max(axis=0, initial=0)
    rows = np.flatnonzero(excess_scores > 0)[: ceil(_MAX_WINDOWS / image_count)]

    # The model's best windows on the mirrored image resemble the object, but not the scene.
    mirrored_rgb = np.ascontiguousarray(pyramid.get_pixels()[:, ::-1])
    mirrored = Pyramid.from_image(mirrored_rgb, model.spec, model.level_range)
    references = model.find_candidates(mirrored).windows
    references = references[:: ceil(len(references) * image_count / _MAX_REFERENCES) or 1]
    return _Samples(
        model.compute_tree_inputs(model.extract_features(pyramid, candidates.windows[rows])),
        excess_scores[rows],
        model.compute_tree_inputs(model.extract_features(mirrored, references)),
    )
