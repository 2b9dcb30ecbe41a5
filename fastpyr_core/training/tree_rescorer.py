"""Training samples of the boosted tree rescorer, and its assembly from the learned parts."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.detections import Detections
from fastpyr.core.boxes.geometry import compute_iou, encode_box_deltas
from fastpyr.core.common.arrays import Float64Array, Int32Array, UInt8Array
from fastpyr.core.rescoring.base import deduplicate_candidates
from fastpyr.core.rescoring.boosted_trees import (
    REGRESSION_UNIT,
    BoostedTreeRescorer,
    PatchFeatureExtractor,
)
from fastpyr.core.training.augmentation import crop_around_box, jitter_colors, mirror_image
from fastpyr.core.training.config import TrainingConfig
from fastpyr.core.training.hard_negatives import NegativeSelector
from fastpyr.core.training.window_selection import (
    fit_boxes_to_aspect,
    is_misplaced,
    reshape_annotations,
)
from fastpyr.core.trees.ensemble import TreeEnsemble
from fastpyr.core.trees.rectangle_features import (
    make_grid_pairs,
    mirror_rectangle_pairs,
    sample_rectangle_pairs,
)

_RANDOM_FEATURE_COUNT = 10_000
_GRID_CELLS = 4  # the side of the squares whose means are the inputs of box regression
_MIN_POSITIVE_IOU = 0.7
_MIN_REGRESSION_IOU = 0.5
_MAX_MISPLACED_IOU = 0.45
_MAX_NEGATIVE_IOU = 0.3
_MAX_MISPLACED_COUNT = 20  # per image, of the candidates and of the synthetic boxes
_SHIFT_STD = 0.015  # of jitter, as a fraction of the longer side
_SCALE_STD = 0.05
_RIDGE_PENALTY = 0.004  # per sample, for features in [0, 1]


class RescorerSamples(NamedTuple):
    positives: UInt8Array
    negatives: UInt8Array
    regression_features: UInt8Array  # the grid features of boxes near an object
    regression_targets: Float64Array  # the deltas from those boxes to the object


def create_feature_extractor(aspect: float, seed: int) -> PatchFeatureExtractor:
    """Return an extractor of the grid features, followed by random rectangle features."""
    channel_count, row_count, column_count = PatchFeatureExtractor.compute_patch_shape(aspect)
    shape = (row_count, column_count)
    rng = np.random.default_rng(seed)
    grid_features = make_grid_pairs(channel_count, shape, _GRID_CELLS)
    random_features = sample_rectangle_pairs(channel_count, shape, _RANDOM_FEATURE_COUNT, rng)
    return PatchFeatureExtractor(aspect, np.concatenate([grid_features, random_features]))


def _count_grid_features(extractor: PatchFeatureExtractor) -> int:
    channel_count, row_count, column_count = PatchFeatureExtractor.compute_patch_shape(
        extractor.aspect
    )
    return channel_count * (row_count // _GRID_CELLS) * (column_count // _GRID_CELLS)


def extract_rescorer_samples(
    extractor: PatchFeatureExtractor,
    rgb: UInt8Array,
    candidates: Detections,
    annotations: Annotations,
    *,
    selector: NegativeSelector | None,
    config: TrainingConfig,
    rng: np.random.Generator,
) -> RescorerSamples:
    """Return the samples of one image. Background gives negatives only with a `selector`."""
    candidates = deduplicate_candidates(candidates)
    object_boxes = annotations.target_boxes
    targets = fit_boxes_to_aspect(object_boxes, extractor.aspect)

    reshaped_annotations = reshape_annotations(annotations, extractor.aspect)
    negative_boxes = np.concatenate(
        [
            _select_misplaced_boxes(candidates.boxes, reshaped_annotations),
            _select_misplaced_boxes(
                _rescale_boxes(targets.repeat(3, axis=0), rng), reshaped_annotations
            ),
        ]
    )
    if selector is not None:
        background = replace(selector, overlap=_MAX_NEGATIVE_IOU).select_negatives(
            candidates, annotations
        )
        negative_boxes = np.unique(np.concatenate([negative_boxes, background.boxes]), axis=0)

    jittered_targets = _jitter_boxes(targets.repeat(3, axis=0), rng)
    boxes = np.concatenate([targets, jittered_targets, candidates.boxes[: 10 * len(targets)]])
    ious = compute_iou(boxes, targets)
    is_near_object = ious.max(axis=1, initial=0) >= _MIN_REGRESSION_IOU
    boxes = boxes[is_near_object]
    ious = ious[is_near_object]
    matched_boxes = object_boxes[ious.argmax(axis=1)] if len(boxes) else boxes
    views = [(rgb, boxes, matched_boxes)]
    if config.mirror and len(boxes):
        flipped_rgb, flipped_boxes = mirror_image(
            jitter_colors(rgb, rng), np.concatenate([boxes, matched_boxes])
        )
        views.append((flipped_rgb, flipped_boxes[: len(boxes)], flipped_boxes[len(boxes) :]))
    features = np.concatenate(
        [extractor.extract_features(image, inputs) for image, inputs, _ in views]
    )
    deltas = np.concatenate([encode_box_deltas(inputs, matches) for _, inputs, matches in views])

    is_positive = ious.max(axis=1, initial=0) >= _MIN_POSITIVE_IOU
    positives = [features[np.tile(is_positive, len(views))]]
    if config.overhang:
        for target in targets:
            crop, box = crop_around_box(rgb, target, config.overhang, rng)
            crop = jitter_colors(crop, rng)
            positives.append(extractor.extract_features(crop, _jitter_boxes(box[None], rng)))
    negative_rgb = rgb if rng.random() < 0.5 else jitter_colors(rgb, rng)
    return RescorerSamples(
        np.concatenate(positives),
        extractor.extract_features(negative_rgb, negative_boxes),
        features[:, : _count_grid_features(extractor)].copy(),
        deltas,
    )


def _select_misplaced_boxes(boxes: Float64Array, annotations: Annotations) -> Float64Array:
    return boxes[is_misplaced(boxes, annotations, _MAX_MISPLACED_IOU)][:_MAX_MISPLACED_COUNT]


def _jitter_boxes(boxes: Float64Array, rng: np.random.Generator) -> Float64Array:
    sides = boxes[:, 2:] * (1 + rng.normal(0, _SCALE_STD, (len(boxes), 1)))
    shifts = rng.normal(0, _SHIFT_STD, (len(boxes), 2)) * boxes[:, 2:].max(axis=1, keepdims=True)
    return np.hstack([boxes[:, :2] + (boxes[:, 2:] - sides) / 2 + shifts, sides])


def _rescale_boxes(boxes: Float64Array, rng: np.random.Generator) -> Float64Array:
    """Return boxes of about twice the size around `boxes` or, one time in 3, half of it inside."""
    octaves = rng.uniform(0.55, 1.1, (len(boxes), 1))
    signs = rng.choice([1, 1, -1], (len(boxes), 1))
    sides = boxes[:, 2:] * 2 ** (octaves * signs)
    return np.hstack([boxes[:, :2] + (boxes[:, 2:] - sides) * rng.random(sides.shape), sides])


def add_mirrored_trees(
    extractor: PatchFeatureExtractor, trees: TreeEnsemble
) -> tuple[PatchFeatureExtractor, TreeEnsemble]:
    """Append a copy of each tree that reads the flipped patch. Their errors partly cancel."""
    column_count = PatchFeatureExtractor.compute_patch_shape(extractor.aspect)[2]
    flipped_features = mirror_rectangle_pairs(extractor.rectangle_pairs, column_count)
    all_trees = TreeEnsemble(
        np.concatenate([trees.features, trees.features + np.int32(len(flipped_features))]),
        np.tile(trees.thresholds, (2, 1)),
        np.tile(trees.leaf_values, (2, 1)),
        np.tile(trees.rejection_thresholds, 2),
    )
    all_features = np.concatenate([extractor.rectangle_pairs, flipped_features])
    return replace(extractor, rectangle_pairs=all_features), all_trees


def fit_regression(features: UInt8Array, targets: Float64Array) -> Int32Array:
    """Return the fixed-point weights of a ridge regression; the last row is the intercept."""
    inputs = features.astype(float)
    mean = inputs.mean(axis=0)
    # The Gram matrix sums integers, so it is exact in any order.
    covariance = inputs.T @ inputs - len(inputs) * np.outer(mean, mean)
    covariance += _RIDGE_PENALTY * max(len(inputs), 1000) * 255**2 * np.eye(len(mean))
    weights = np.rint(np.linalg.solve(covariance, (inputs - mean).T @ targets) / REGRESSION_UNIT)
    intercept = np.rint(targets.mean(axis=0) / REGRESSION_UNIT - mean @ weights)
    return np.vstack([weights, intercept]).astype(np.int32)


def build_rescorer(
    extractor: PatchFeatureExtractor, trees: TreeEnsemble, regression: Int32Array | None
) -> BoostedTreeRescorer:
    """Return the rescorer, with only the features that `trees` or `regression` read."""
    regression_feature_count = 0 if regression is None else len(regression) - 1
    used_indices = np.union1d(trees.features, np.arange(regression_feature_count))
    trees = replace(trees, features=used_indices.searchsorted(trees.features).astype(np.int32))
    extractor = replace(extractor, rectangle_pairs=extractor.rectangle_pairs[used_indices])
    return BoostedTreeRescorer(extractor, trees, regression=regression)
