"""Collecting a boosted detector's training samples and statistics on the cluster."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import ceil

import numpy as np

from fastpyr.cluster.runner import Runner
from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.detections import Detections
from fastpyr.core.boxes.nms import apply_nms
from fastpyr.core.common.arrays import Array, Float64Array, UInt8Array
from fastpyr.core.detectors.base import Detector
from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.core.detectors.boosted.window import Window
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.power_law import ScaleResponse, fit_lambdas
from fastpyr.core.pyramid.spec import PyramidSpec
from fastpyr.core.rescoring.base import deduplicate_candidates
from fastpyr.core.training.augmentation import crop_around_box, jitter_colors, mirror_image
from fastpyr.core.training.config import TrainingConfig
from fastpyr.core.training.hard_negatives import NegativeSelector
from fastpyr.core.training.sampling import (
    extract_window,
    jitter_box,
    measure_object_response,
    sample_random_windows,
)
from fastpyr.core.training.window_selection import (
    fit_boxes_to_aspect,
    is_misplaced,
    reshape_annotations,
)
from fastpyr.errors import InputError
from fastpyr.flows.training.data import Example, TrainingData
from fastpyr.flows.training.passes import map_candidates, map_pixels, map_pyramids, run_passes

_MAX_MISPLACED_PER_IMAGE = 4
_MAX_LAMBDA_IMAGES = 200  # lambda converges to within 0.005 on this many
_MAX_LAMBDA_BOXES_PER_IMAGE = 4
_RANDOM_NEGATIVES_PER_IMAGE = 8  # more only if the images are too few


def estimate_lambdas(
    runner: Runner, data: TrainingData, window: Window, spec: PyramidSpec
) -> tuple[float, ...]:
    """Return the power-law exponents of the channels around the labeled objects."""
    examples = data.positive_examples
    examples = examples[:: ceil(len(examples) / _MAX_LAMBDA_IMAGES)]
    measurements = map_pixels(
        partial(_measure_responses, window, spec),
        [example.pixel_ref for example in examples],
        [example.annotations.target_boxes[:_MAX_LAMBDA_BOXES_PER_IMAGE] for example in examples],
    )
    results = run_passes(runner, measurements).values()
    responses = [response for image_responses in results for response in image_responses]
    if not responses:
        raise InputError("none of the labeled images can be read")
    return fit_lambdas(responses)


def _measure_responses(
    window: Window, spec: PyramidSpec, rgb: UInt8Array, boxes: Float64Array
) -> list[ScaleResponse]:
    return [measure_object_response(rgb, box, window, spec) for box in boxes]


def get_mined_set_windows(data: TrainingData, model: BoostedDetector) -> list[UInt8Array]:
    """Return the windows of each mined set, which join the negatives of every round."""
    mined_sets = [mined_set for mined_set in data.mined_sets if len(mined_set.negatives)]
    for mined_set in mined_sets:
        if mined_set.shape != model.feature_shape:
            raise InputError(
                f"a mined set holds windows of {mined_set.shape} cells, and this training's are "
                f"{model.feature_shape}; train with the --window of the model that mined it"
            )
    return [mined_set.negatives.features for mined_set in mined_sets]


async def collect_positives(
    data: TrainingData, model: BoostedDetector, config: TrainingConfig, seed: int
) -> UInt8Array:
    """Return the windows of the labeled objects, and of their augmented copies."""
    examples = data.positive_examples
    refs = [example.pixel_ref for example in examples]
    boxes = [example.annotations.target_boxes for example in examples]
    seeds = [(seed, index) for index in range(len(examples))]
    extract = partial(_extract_positives, model, config)
    positives = concatenate_windows(model, await map_pixels(extract, refs, boxes, seeds))
    if not len(positives):
        raise InputError("none of the labeled images can be read")
    return positives


def _extract_positives(
    model: BoostedDetector,
    config: TrainingConfig,
    rgb: UInt8Array,
    object_boxes: Float64Array,
    seed: Sequence[int],
) -> UInt8Array:
    rng = np.random.default_rng(seed)
    views = [(rgb, fit_boxes_to_aspect(object_boxes, model.window.aspect))]
    if config.mirror:
        views.append(mirror_image(*views[0]))
    objects = [(image, box) for image, boxes in views for box in boxes]
    windows = [extract_window(image, box, model.window, model.spec) for image, box in objects]
    for image, box in objects * config.jitter:
        crop, crop_box = crop_around_box(image, box, config.overhang, rng)
        crop_box = jitter_box(crop_box, model.window, model.spec, rng)
        windows.append(extract_window(jitter_colors(crop, rng), crop_box, model.window, model.spec))
    return np.array(windows)


async def collect_random_negatives(
    examples: Sequence[Example],
    model: BoostedDetector,
    config: TrainingConfig,
    seed: int,
    *,
    accepted_only: bool = False,
) -> UInt8Array:
    """Return random background windows, from a random subset of `examples`.

    With `accepted_only`, they are drawn from the windows that the cascade of `model` accepts.
    """
    count = config.new_negatives
    expected_per_image = min(config.per_image, _RANDOM_NEGATIVES_PER_IMAGE)
    image_count = min(len(examples), ceil(count / expected_per_image))
    indices = np.sort(np.random.default_rng(seed).choice(len(examples), image_count, replace=False))
    selector = NegativeSelector(count, min(config.per_image, ceil(count / max(image_count, 1))))
    refs = [examples[index].ref for index in indices]
    annotations = [examples[index].annotations for index in indices]
    seeds = [(seed, index) for index in indices]
    extract = partial(_extract_random_negatives, selector, accepted_only)
    results = await map_pyramids(extract, model, refs, annotations, seeds)
    return concatenate_windows(model, results)[:count]


def _extract_random_negatives(
    selector: NegativeSelector,
    accepted_only: bool,
    model: BoostedDetector,
    pyramid: Pyramid,
    annotations: Annotations,
    seed: Sequence[int],
) -> UInt8Array:
    rng = np.random.default_rng(seed)
    count = 4 * selector.per_image  # some will overlap objects
    if accepted_only:
        candidates = model.find_candidates(pyramid)
        samples = candidates[rng.permutation(len(candidates))[:count]]
    else:
        samples = sample_random_windows(pyramid, model.window, model.level_range, count, rng)
    return model.extract_features(pyramid, selector.select_negatives(samples, annotations).windows)


async def collect_misplaced_windows(
    examples: Sequence[Example], model: BoostedDetector
) -> UInt8Array:
    """Return the highest-scoring windows that lie on labeled objects at the wrong scale."""
    refs = [example.ref for example in examples]
    annotations = [example.annotations for example in examples]
    results = await map_candidates(_extract_misplaced_windows, model, refs, annotations)
    return concatenate_windows(model, results)


def _extract_misplaced_windows(
    model: BoostedDetector, pyramid: Pyramid, candidates: Detections, annotations: Annotations
) -> UInt8Array:
    annotations = reshape_annotations(annotations, model.window.aspect)
    candidates = candidates[is_misplaced(candidates.boxes, annotations)]
    candidates = candidates[apply_nms(candidates.boxes, model.nms_threshold)]
    return model.extract_features(pyramid, candidates.windows[:_MAX_MISPLACED_PER_IMAGE])


async def collect_detected_windows(data: TrainingData, model: BoostedDetector) -> UInt8Array:
    """Return the windows of all detections of `model`, true or false."""
    refs = [example.ref for example in data.examples]
    return concatenate_windows(model, await map_candidates(_extract_detected_windows, model, refs))


def _extract_detected_windows(
    model: BoostedDetector, pyramid: Pyramid, candidates: Detections
) -> UInt8Array:
    return model.extract_features(pyramid, model.finish_scan(pyramid, candidates).windows)


def concatenate_windows(model: BoostedDetector, results: Mapping[int, UInt8Array]) -> UInt8Array:
    return np.concatenate([np.empty((0, *model.feature_shape), np.uint8), *results.values()])


async def collect_candidate_scores(examples: Sequence[Example], model: Detector) -> Float64Array:
    """Return the first stage's scores of the distinct candidates on `examples`."""
    refs = [example.ref for example in examples]
    return concatenate_scores(await map_candidates(_get_distinct_scores, model, refs))


def _get_distinct_scores(model: Detector, pyramid: Pyramid, candidates: Detections) -> Array:
    return deduplicate_candidates(candidates).scores


def concatenate_scores(results: Mapping[int, Array]) -> Float64Array:
    return np.concatenate([np.empty(0), *results.values()])


async def measure_candidate_score_std(data: TrainingData, model: Detector) -> float:
    """Return the standard deviation of `collect_candidate_scores`; 0 with no candidates."""
    scores = await collect_candidate_scores(data.examples, model)
    return float(scores.std()) if len(scores) else 0.0
