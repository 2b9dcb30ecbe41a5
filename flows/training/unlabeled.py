"""Finding likely unlabeled objects, which must not become hard negatives, and listing them."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import Any

from fastpyr.core.detectors.boosted.acf import AcfDetector
from fastpyr.core.training.config import PRESETS, AcfConfig
from fastpyr.core.training.unlabeled import select_unlabeled
from fastpyr.errors import InputError
from fastpyr.flows.training.boosted import initialize_stage
from fastpyr.flows.training.data import Example, TrainingData
from fastpyr.flows.training.passes import gather
from fastpyr.flows.training.proposals import train_fold_models
from fastpyr.flows.training.session import TrainingSession
from fastpyr.flows.training.validation import ScannedExample, match_examples, scan_examples
from fastpyr.storage.io import files
from fastpyr.storage.io.urls import redact_url
from fastpyr.storage.labels import reviews
from fastpyr.storage.labels.layout import get_image_locations

logger = logging.getLogger(__name__)

_MIN_OBJECT_COUNT = 40
# A model that misses more cannot tell an unlabeled object from its own errors.
_MIN_RECALL = 0.6
_MIN_PRECISION = 0.3


async def find_unlabeled_objects(session: TrainingSession) -> list[ScannedExample]:
    """Return the images that negatives come from and that likely hold unlabeled objects.

    Two small models each learn from half of the images, and scan the other half. A box is a likely
    object if no label explains it, and it scores above their threshold of best F1.
    """
    data = session.data
    if len(data.boxes) < _MIN_OBJECT_COUNT or not any(map(_may_lack_labels, data.examples)):
        return []
    examples = [
        example._replace(ref=example.pixel_ref)
        for example in data.examples
        if example.has_objects or _may_lack_labels(example)
    ]
    try:
        stage = initialize_stage(
            replace(session, data=TrainingData(data.label, examples)),
            AcfConfig(**PRESETS["fast"]),
            AcfDetector.create_untrained,
            log_ignored=False,
        )
        all_examples = [*stage.training_data.examples, *stage.validation_data.examples]
        stage = replace(stage, training_data=TrainingData(data.label, all_examples))
        fold_models = await train_fold_models(session, stage)
        fold_scans = await gather(
            scan_examples(model, fold.examples) for model, fold in fold_models
        )
        scanned = list(chain.from_iterable(fold_scans))
        validation = match_examples(scanned, stage.model.aspect)
    except InputError as error:  # the real training has other options, and reports its own cause
        session.log_message(f"The search for unlabeled objects is skipped: {error}")
        return []
    threshold = validation.choose_threshold(None)
    metrics = validation.compute_metrics(threshold)
    logger.debug("The search for unlabeled objects has %s", metrics)
    if metrics.recall < _MIN_RECALL or metrics.precision < _MIN_PRECISION:
        return []
    results = [
        (example, select_unlabeled(detections[detections.scores > threshold], example.annotations))
        for example, detections in scanned
        if _may_lack_labels(example)
    ]
    return [(example, detections) for example, detections in results if len(detections)]


def _may_lack_labels(example: Example) -> bool:
    return example.is_background and not example.is_negative


def write_unlabeled_objects(
    model_url: str, results: Mapping[str, Sequence[ScannedExample]]
) -> None:
    """Write the likely objects of each class as a review file next to the model.

    The user may have edited an earlier list, so a file with other content is never replaced.
    """
    if not any(results.values()):
        return
    content = json.dumps(_build_review(results), indent=1).encode()
    for number in count(1):
        suffix = "" if number == 1 else f"-{number}"
        url = f"{model_url.removesuffix('.npz')}.unlabeled{suffix}.json"
        try:
            files.write_bytes(url, content, exclusive=True)
            break
        except FileExistsError:
            if files.read_bytes(url) == content:
                break
    logger.warning(
        "Review the likely unlabeled objects in %s; with wrong boxes deleted, it serves as "
        "another --labels",
        redact_url(url),
    )


def _build_review(results: Mapping[str, Sequence[ScannedExample]]) -> dict[str, Any]:
    marks = [
        {
            "image": example.pixel_ref.name,
            "location": get_image_locations([example.pixel_ref])[example.pixel_ref.name],
            "label": label,
            "box": box,
            "mark": "object",
        }
        for label, scanned in results.items()
        for example, detections in scanned
        for box in detections.boxes.round(1).tolist()
    ]
    return {"format": reviews.FORMAT, "version": reviews.VERSION, "marks": marks}
