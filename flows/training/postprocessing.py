"""Choosing how a trained model treats the image border, neighboring objects and object sizes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastpyr.core.boxes.geometry import clip_boxes
from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.core.detectors.size_prior import SizePrior, fit_size_prior
from fastpyr.core.training.operating_point import ValidationResult
from fastpyr.core.training.window_selection import is_upright, reshape_annotations
from fastpyr.flows.training.base import FirstStage
from fastpyr.flows.training.data import Example
from fastpyr.flows.training.session import TrainingSession
from fastpyr.flows.training.validation import validate_model

SIZE_PRIOR_MESSAGE = "On images of the labeled ones' size, boxes of unusual size score lower"
_MIN_PADDING_AP_GAIN = 0.01
_NMS_IOU = 0.5
_MAX_OUTSIDE_FRACTION = 0.01  # of the labels; so few beyond the border are labeling errors
_BORDER_TOLERANCE = 1.0  # pixels


async def choose_postprocessing(
    session: TrainingSession, model: BoostedDetector, stage: FirstStage
) -> tuple[BoostedDetector, ValidationResult]:
    """Return `model` with each option that raises its validation AP, and that validation."""
    examples = stage.training_data.positive_examples
    window = model.window
    has_regressed_boxes = model.aspect is None
    if has_regressed_boxes and not window.overhang and _are_labels_clipped(examples):
        model = replace(model, clips_boxes=True)  # cannot lower the IoU with such a label
    validation = await validate_model(model, stage.validation_data)

    async def keep_if_better(variant: BoostedDetector, message: str, min_gain: float = 0) -> None:
        nonlocal model, validation
        result = await validate_model(variant, stage.validation_data)
        if result.average_precision > validation.average_precision + min_gain:
            session.log_message(message)
            model, validation = variant, result

    # Some data sets label truncated objects, and others do not.
    if not is_upright(window.aspect) and not window.overhang:
        pad_y, pad_x = (
            min(pad + 1, side - 1) for pad, side in zip(window.pad, window.shape, strict=True)
        )
        await keep_if_better(
            replace(model, window=replace(window, pad=(pad_y, pad_x))),
            "Scanning one more cell beyond the image border, for truncated objects",
            _MIN_PADDING_AP_GAIN,
        )
    if prior := fit_camera_prior(model, examples):
        await keep_if_better(replace(model, size_prior=prior), SIZE_PRIOR_MESSAGE)
    if has_regressed_boxes:
        message = f"Suppressing boxes only above an IoU of {_NMS_IOU}, for overlapping objects"
        await keep_if_better(replace(model, nms_iou=_NMS_IOU), message)
    return model, validation


def fit_camera_prior(model: BoostedDetector, examples: Sequence[Example]) -> SizePrior | None:
    """Return the prior of the labeled sizes, if all labeled images could be from one camera."""
    examples = [example for example in examples if example.has_objects]
    image_sizes = {example.ref.size for example in examples}
    if not model.score_std or len(image_sizes) != 1 or (image_size := image_sizes.pop()) is None:
        return None
    boxes = [
        reshape_annotations(example.annotations, model.aspect).target_boxes for example in examples
    ]
    return fit_size_prior(np.concatenate(boxes), image_size)


def _are_labels_clipped(examples: Sequence[Example]) -> bool:
    is_outside: list[bool] = []
    for example in examples:
        if example.ref.size is None:
            return False
        boxes = example.annotations.target_boxes
        differences = abs(clip_boxes(boxes, example.ref.size) - boxes)
        is_outside.extend(differences.max(axis=1) > _BORDER_TOLERANCE)
    return bool(np.mean(is_outside) <= _MAX_OUTSIDE_FRACTION)
