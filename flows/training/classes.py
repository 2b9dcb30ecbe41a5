"""The steps of training that the classes of a model take together."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, starmap
from typing import Any

from fastpyr.core.detectors.base import Detector
from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.core.pyramid.spec import PyramidSpec
from fastpyr.flows.training.base import FirstStage
from fastpyr.flows.training.data import TooFewObjectsError
from fastpyr.flows.training.passes import gather
from fastpyr.flows.training.plan import RescorerPlan, TrainingPlan
from fastpyr.flows.training.postprocessing import choose_postprocessing
from fastpyr.flows.training.sampling import measure_candidate_score_std
from fastpyr.flows.training.session import TrainingSession
from fastpyr.flows.training.unlabeled import find_unlabeled_objects
from fastpyr.flows.training.validation import ScannedExample, apply_operating_point, validate_model

logger = logging.getLogger(__name__)

SKIPPED_CLASS_MESSAGE = "Leaving out the class %r: %s"
# The samples of the classes that train together are all in memory, so their number is limited.
_MAX_CONCURRENT_CLASSES = 8
_MAX_CONCURRENT_RESCORERS = 3


async def prepare_classes(
    sessions: Sequence[TrainingSession], plan: TrainingPlan
) -> dict[str, list[ScannedExample]]:
    """Return the likely unlabeled objects of each class."""
    search_specs: dict[PyramidSpec, PyramidSpec] = {}
    results = []
    for batch in batched(sessions, _MAX_CONCURRENT_CLASSES, strict=False):
        results += await gather(_prepare_data(session, plan, search_specs) for session in batch)
    return {session.data.label: result for session, result in zip(sessions, results, strict=True)}


async def _prepare_data(
    session: TrainingSession, plan: TrainingPlan, search_specs: dict[PyramidSpec, PyramidSpec]
) -> list[ScannedExample]:
    """Keep likely objects, labeled or not, out of the negatives. Return the unlabeled ones."""
    results = []
    if not plan.complete_labels:
        # The search ignores stores and mined sets, so its lambdas must not become the model's.
        results = await find_unlabeled_objects(replace(session, resolved_specs=search_specs))
    if results:
        logger.warning(
            "Likely %r objects without a label: %d. They are kept out of the negatives, and "
            "validation counts them as false positives",
            session.data.label,
            sum(len(detections) for _, detections in results),
        )
    session.data = session.data.exclude_from_negatives(
        {example.key: detections.boxes for example, detections in results}
    )
    return results


async def train_classes(
    sessions: Sequence[TrainingSession], plan: TrainingPlan, skips_rare_classes: bool
) -> list[Detector]:
    """Return a detector for each class that has enough objects, in the order of `sessions`."""
    labels = [session.data.label for session in sessions]
    checkpoint = sessions[0].checkpoint
    detectors = {}
    for label in labels:
        if detector := checkpoint.restore_finished_class(label):
            detectors[label] = detector
            sessions[0].resolved_specs[plan.config.spec] = detector.spec
    skipped_labels = []

    async def train_first_stage(session: TrainingSession) -> FirstStage[Any, Any] | None:
        if len(labels) > 1:
            logger.info("Class %r, with %d objects", session.data.label, len(session.data.boxes))
        try:
            return await plan.trainer.train(session, plan.config)
        except TooFewObjectsError as error:
            skipped_labels.append(session.data.label)
            if not skips_rare_classes or len(skipped_labels) == len(labels):
                raise
            logger.warning(SKIPPED_CLASS_MESSAGE, session.data.label, error)
            return None

    finishing_count = _MAX_CONCURRENT_RESCORERS if plan.rescorer else _MAX_CONCURRENT_CLASSES
    for batch in batched(sessions, _MAX_CONCURRENT_CLASSES, strict=False):
        unfinished = [session for session in batch if session.data.label not in detectors]
        stages = await gather(map(train_first_stage, unfinished))
        trained = [pair for pair in zip(unfinished, stages, strict=True) if pair[1] is not None]
        for pairs in batched(trained, finishing_count, strict=False):
            finished = await gather(starmap(partial(_finish_class, plan), pairs))
            detectors |= {detector.label: detector for detector in finished}
            if len(detectors) + len(skipped_labels) < len(labels):
                for detector in finished:
                    checkpoint.finish_class(detector)
                checkpoint.flush()
    return [detectors[label] for label in labels if label in detectors]


async def _finish_class(
    plan: TrainingPlan, session: TrainingSession, first_stage: FirstStage[Any, Any]
) -> Detector:
    """Add the second stage, and the postprocessing and operating point from validation."""
    model: Detector = first_stage.model
    if plan.rescorer is not None:
        model = await _add_rescorer(session, first_stage, plan.rescorer)
    if isinstance(model, BoostedDetector):
        model, validation = await choose_postprocessing(session, model, first_stage)
    else:
        validation = await validate_model(model, first_stage.validation_data)
    model, metrics = apply_operating_point(model, validation, session.false_per_image)
    return replace(model, log=(*session.log[:-1], {**session.log[-1], **metrics}))


async def _add_rescorer(
    session: TrainingSession, first_stage: FirstStage[Any, Any], plan: RescorerPlan
) -> Detector:
    model: Detector = first_stage.model
    if not model.score_std:
        score_std = await measure_candidate_score_std(first_stage.validation_data, model)
        first_stage = replace(first_stage, model=replace(model, score_std=score_std))
    result = await plan.trainer.train(session, first_stage, plan.config)
    if result is None:
        message = "There are too few samples for a second stage; the model has none"
        session.log_message(message, logging.WARNING)
        return model
    model, metrics = result
    session.log_round({"stage": 2, **metrics})
    return model
