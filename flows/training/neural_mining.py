"""The passes over images behind a neural second stage: its candidate budget and its crops."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

import numpy as np

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.detections import Detections
from fastpyr.core.common.arrays import UInt8Array
from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.rescoring.base import deduplicate_candidates
from fastpyr.core.training.adaptation import relax_cascade
from fastpyr.core.training.network_samples import (
    CropGeometry,
    Samples,
    select_image_samples,
    select_pool_rows,
)
from fastpyr.errors import InputError
from fastpyr.flows.training.base import FirstStage
from fastpyr.flows.training.data import Example
from fastpyr.flows.training.passes import map_candidates, map_pixels, run_passes
from fastpyr.flows.training.session import TrainingSession

_BUDGET_AREA = 640 * 480  # `candidates` is per image of this many pixels
_MAX_BUDGET_IMAGES = 100
_BUDGET_SEARCH_STEPS = 7
_MAX_RELAXATION_STDS = 8.0
_CROWD_BUDGET_PER_OBJECT = 0.1  # of the budget per area
_CROPS_PER_PASS = 1000  # bounds the results that workers hold


async def fit_candidate_budget(first_stage: FirstStage, budget: int) -> BoostedDetector:
    """Return the first stage with rejection thresholds that pass about `budget` candidates.

    The budget is per _BUDGET_AREA pixels of the validation images, and is raised if they are
    crowded.
    """
    model = first_stage.model
    examples = _limit_examples(first_stage.validation_data.examples, _MAX_BUDGET_IMAGES)
    refs = [example.pixel_ref for example in examples]
    object_count = sum(np.count_nonzero(~example.annotations.ignore) for example in examples)
    crowd_budget = _CROWD_BUDGET_PER_OBJECT * budget * object_count
    low, high = -model.score_std, _MAX_RELAXATION_STDS * model.score_std
    for _ in range(_BUDGET_SEARCH_STEPS):
        middle = (low + high) / 2
        results = await map_candidates(_count_candidates, _relax_cascade(model, middle), refs)
        candidate_count = sum(image_count for image_count, _ in results.values())
        area = sum(image_area for _, image_area in results.values())
        if candidate_count > max(budget * area / _BUDGET_AREA, crowd_budget):
            high = middle
        else:
            low = middle
    return _relax_cascade(model, low)


def _relax_cascade(model: BoostedDetector, amount: float) -> BoostedDetector:
    return replace(model, trees=relax_cascade(model.trees, amount))


def _count_candidates(
    model: BoostedDetector, pyramid: Pyramid, candidates: Detections
) -> tuple[int, int]:
    """Return the number of distinct candidates, and the image's area."""
    return len(deduplicate_candidates(candidates)), pyramid.size[0] * pyramid.size[1]


def _limit_examples(examples: Sequence[Example], max_count: int) -> list[Example]:
    """Return evenly spaced examples, of which at most half of `max_count` have no objects."""
    selected: list[Example] = []
    for has_objects in True, False:
        matching = [example for example in examples if example.has_objects == has_objects]
        selected += matching[:: ceil(2 * len(matching) / max_count) or 1]
    return selected


def _select_samples(
    model: BoostedDetector,
    pyramid: Pyramid,
    candidates: Detections,
    annotations: Annotations,
    is_background: bool,
) -> Samples:
    candidates = deduplicate_candidates(candidates)
    return select_image_samples(
        candidates.boxes, candidates.scores, annotations, model.window.aspect, is_background
    )


async def mine_pool(
    session: TrainingSession,
    model: BoostedDetector,
    examples: Sequence[Example],
    geometry: CropGeometry,
    pool_size: int,
) -> tuple[Samples, UInt8Array]:
    """Return samples and their crops. Boxes are chosen first, so only those crops are sent."""
    examples = _limit_examples(examples, pool_size)
    refs = [example.pixel_ref for example in examples]
    annotations = [example.annotations for example in examples]
    is_background = [example.is_background for example in examples]
    samples_by_image = await map_candidates(
        _select_samples, model, refs, annotations, is_background
    )
    if not samples_by_image:
        raise InputError(f"none of the {len(refs)} training images can be read")
    samples = Samples.concatenate(list(samples_by_image.values()))
    counts = [len(part.boxes) for part in samples_by_image.values()]
    rows = select_pool_rows(samples, pool_size, np.random.default_rng(session.seed))
    image_indices = np.repeat(list(samples_by_image), counts)[rows]

    crops = np.empty((len(rows), *geometry.stored_size, 3), np.uint8)
    stored_rows: list[int] = []
    for start in range(0, len(rows), _CROPS_PER_PASS):
        batch = slice(start, start + _CROPS_PER_PASS)
        indices, first_offsets = np.unique(image_indices[batch], return_index=True)
        rows_by_image = np.split(rows[batch], first_offsets[1:])
        extraction = map_pixels(
            geometry.extract_stored_crops,
            [refs[index] for index in indices],
            [samples.boxes[image_rows] for image_rows in rows_by_image],
        )
        # These passes are not shared, so that only one class holds a pool at a time.
        for index, image_crops in run_passes(session.runner, extraction).items():
            crops[len(stored_rows) :][: len(image_crops)] = image_crops
            stored_rows.extend(rows_by_image[index])
    return samples.take(np.array(stored_rows, np.intp)), crops[: len(stored_rows)]
