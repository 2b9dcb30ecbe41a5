"""Scanning the validation images, and the operating point and summary that follow from them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import isfinite
from typing import Any

import numpy as np

from fastpyr.core.boxes.detections import Detections
from fastpyr.core.detectors.base import Detector
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.training.operating_point import ValidationMetrics, ValidationResult
from fastpyr.core.training.window_selection import reshape_annotations
from fastpyr.errors import InputError
from fastpyr.flows.training.data import Example, TrainingData
from fastpyr.flows.training.passes import map_candidates

logger = logging.getLogger(__name__)

type ScannedExample = tuple[Example, Detections]

_MIN_VALIDATION_OBJECTS = 20
_MIN_AVERAGE_PRECISION = 0.5
_PERCENT_COLUMNS = {
    "AP": "held_out_ap",
    "precision": "held_out_precision",
    "recall": "held_out_recall",
}


async def scan_examples(model: Detector, examples: Sequence[Example]) -> list[ScannedExample]:
    """Return each readable example, with the detections of `model` at any score."""
    refs = [example.ref for example in examples]
    results = await map_candidates(_finish_scan, model.configured(threshold="none"), refs)
    return [(examples[index], detections) for index, detections in results.items()]


def _finish_scan(model: Detector, pyramid: Pyramid, candidates: Detections) -> Detections:
    return model.finish_scan(pyramid, candidates)


async def validate_model(model: Detector, data: TrainingData) -> ValidationResult:
    """Return all detections of `model` on `data`, matched to the labels."""
    return match_examples(await scan_examples(model, data.examples), model.aspect)


def match_examples(scanned: Sequence[ScannedExample], aspect: float | None) -> ValidationResult:
    """Match the detections of a model whose boxes have `aspect` to their examples' labels."""
    if not scanned:
        raise InputError("none of the validation images can be read")
    return ValidationResult.from_detections(
        [detections for _, detections in scanned],
        [reshape_annotations(example.annotations, aspect) for example, _ in scanned],
        np.array([example.is_background for example, _ in scanned]),
    )


def apply_operating_point[D: Detector](
    model: D, validation: ValidationResult, false_per_image: float | None
) -> tuple[D, dict[str, Any]]:
    """Return `model` with its threshold and probability calibration, and the metrics to log."""
    threshold = validation.choose_threshold(false_per_image)
    model = replace(
        model, threshold=threshold, probability_calibration=validation.fit_calibration()
    )
    if not isfinite(threshold):
        logger.warning(
            "%r has no threshold, and reports every candidate: the validation images gave only %d "
            "detections. Add images, raise --held-out, or pass --threshold to detect",
            model.label,
            len(validation.scores),
        )
    return model, report_metrics(model.label, validation.compute_metrics(threshold))


def report_metrics(label: str, metrics: ValidationMetrics) -> dict[str, Any]:
    """Warn about a poor model or a small validation set, and return the metrics' log record."""
    if metrics.object_count < _MIN_VALIDATION_OBJECTS:
        logger.warning(
            "The validation set is too small to tell how good %r is, or to set its threshold and "
            "probabilities reliably: it has %d objects, under %d. Label more images, or raise "
            "--held-out",
            label,
            metrics.object_count,
            _MIN_VALIDATION_OBJECTS,
        )
    if metrics.average_precision < _MIN_AVERAGE_PRECISION:
        logger.warning(
            "The model of %r is poor: its validation AP is %.1f%%. Check the labels, add images, "
            "or try --preset neural",
            label,
            100 * metrics.average_precision,
        )
    return {
        "held_out_objects": metrics.object_count,
        "held_out_ap": metrics.average_precision,
        "held_out_precision": metrics.precision,
        "held_out_recall": metrics.recall,
    }


def format_validation_table(model: Detector) -> str:
    """Return a table of the last validation of each class; empty if none has one."""
    rows = [
        _format_row(detector, detector.log[-1])
        for detector in model.class_detectors
        if detector.log and "held_out_objects" in detector.log[-1]
    ]
    if not rows:
        return ""
    rows.insert(0, ["class", "validation objects", *_PERCENT_COLUMNS, "threshold"])
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([label.ljust(label_width), *map(str.rjust, cells, widths, strict=True)])
        for label, *cells in rows
    )


def _format_row(detector: Detector, entry: Mapping[str, Any]) -> list[str]:
    percentages = [f"{entry[key]:.1%}" for key in _PERCENT_COLUMNS.values()]
    object_count = f"{entry['held_out_objects']:,}"
    return [detector.label, object_count, *percentages, f"{detector.threshold:.4g}"]
