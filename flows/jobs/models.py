"""The model arguments that jobs share."""

import os
from collections.abc import Iterable
from typing import Any, Literal

from fastpyr.core.detectors.base import Detector
from fastpyr.errors import InputError
from fastpyr.flows.engine.options import check_flag, check_number
from fastpyr.storage.models.files import ModelLike


def collect_models(model: ModelLike | Iterable[ModelLike]) -> list[ModelLike]:
    """Return a `model` argument as a nonempty list."""
    is_single = isinstance(model, str | os.PathLike | Detector) or not isinstance(model, Iterable)
    models: list[Any] = [model] if is_single else list(model)  # type: ignore[arg-type]
    if not models:
        raise InputError("no model was given")
    for item in models:
        if not isinstance(item, str | os.PathLike | Detector):
            raise InputError(f"model must be a bundled name, a path or a Detector; got {item!r}")
    return models


def check_reads_pyramid(detector: Detector, command: str) -> None:
    if not detector.reads_pyramid:
        raise InputError(
            f"{command} needs a model that reads a pyramid; "
            f"the model of {detector.label!r} reads only pixels"
        )


def make_detector_options(
    threshold: float | Literal["none"] | None,
    calibration: float,
    exact: bool,
    min_height: float | None,
    max_height: float | None,
    min_probability: float | None = None,
) -> dict[str, Any]:
    """Return the arguments of `Detector.configured` as JSON values, which checks their ranges."""
    is_text = isinstance(threshold, str)
    options = {
        "threshold": threshold if is_text else check_number("threshold", threshold),
        "calibration": check_number("calibration", calibration) or 0.0,
        "exact": check_flag("exact", exact),
        "min_height": check_number("min_height", min_height),
        "max_height": check_number("max_height", max_height),
    }
    if min_probability is not None:  # released jobs have no such key, and must resume
        options["min_probability"] = check_number("min_probability", min_probability)
    return options
