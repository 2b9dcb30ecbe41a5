"""Choosing a detection window for a set of labeled boxes, and fitting boxes to it."""

from math import ceil, sqrt

import numpy as np

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.geometry import (
    compute_areas,
    compute_intersections,
    compute_iou,
    reshape_keeping_area,
    set_box_aspect,
)
from fastpyr.core.common.arrays import Array, Float64Array, Size
from fastpyr.core.detectors.boosted.window import Window
from fastpyr.core.training.config import TrainingConfig
from fastpyr.errors import InputError

_MAX_OBJECT_AREA = 100 * 41  # pixels; the paper's pedestrian
_MIN_OBJECT_AREA = 20 * 20
_CONTEXT_FRACTION = 0.18  # margin on each side of the object, over the square root of its area
_MATCH_IOU = 0.5
_MAX_UPRIGHT_ASPECT = 0.6


def choose_window(boxes: Float64Array, config: TrainingConfig) -> Window:
    """Return the window of `config`, with the sizes that it lacks derived from `boxes`."""
    height, width = config.object_size or _choose_object_size(boxes, config.window)
    window_size = config.window
    if window_size is None:
        margin = _CONTEXT_FRACTION * sqrt(height * width)
        window_size = (round(height + 2 * margin), round(width + 2 * margin))
    if window_size[0] < height or window_size[1] < width:
        raise InputError(f"the window {window_size} is smaller than the object {(height, width)}")
    cell = config.cell
    row_count, column_count = (round(side / cell) for side in window_size)
    max_overhang = 0.4 * min(height, width)
    overhang_cells = round(min(config.overhang * sqrt(height * width), max_overhang) / cell)
    pad_y = max(ceil((row_count - height / cell) / 2), 0) + overhang_cells
    pad_x = max(ceil((column_count - width / cell) / 2), 0) + overhang_cells
    return Window(
        (row_count, column_count),
        (float(height), float(width)),
        (pad_y, pad_x),
        overhang=overhang_cells,
    )


def _choose_object_size(boxes: Float64Array, window_size: Size | None) -> tuple[float, float]:
    """Return `window_size` less its context, or the median aspect at the 20th area percentile."""
    if window_size is not None:
        height, width = window_size
        margin = _CONTEXT_FRACTION * 0.7 * sqrt(height * width)
        return max(height - 2 * margin, height / 2), max(width - 2 * margin, width / 2)
    aspect = float(np.clip(np.median(boxes[:, 2] / boxes[:, 3]), 1 / 8, 8))
    area = np.percentile(compute_areas(fit_boxes_to_aspect(boxes, aspect)), 20)
    height = round(sqrt(np.clip(area, _MIN_OBJECT_AREA, _MAX_OBJECT_AREA) / aspect))
    return height, round(height * aspect)


def is_upright(aspect: float) -> bool:
    """Return whether objects are sized by height: the width of narrow ones varies with pose."""
    return aspect < _MAX_UPRIGHT_ASPECT


def fit_boxes_to_aspect(boxes: Float64Array, aspect: float) -> Float64Array:
    """Return the boxes that a detector with this `aspect` should report for these objects."""
    if is_upright(aspect):
        return set_box_aspect(boxes, aspect)
    return reshape_keeping_area(boxes, aspect)


def reshape_annotations(annotations: Annotations, aspect: float | None) -> Annotations:
    """Return the annotations that a detector with this `aspect` is evaluated against."""
    return annotations.set_aspect(aspect if aspect and is_upright(aspect) else None)


def is_misplaced(boxes: Float64Array, annotations: Annotations, max_iou: float = 0.3) -> Array:
    """Return a mask of the boxes that lie in or around an object, with an IoU below `max_iou`.

    They are false positives even in an image with unlabeled objects.
    """
    object_boxes = annotations.target_boxes
    smaller_areas = np.minimum(compute_areas(boxes)[:, None], compute_areas(object_boxes))
    is_nested = (compute_intersections(boxes, object_boxes) > 0.7 * smaller_areas).any(axis=1)
    ignored_areas = compute_intersections(boxes, annotations.boxes[annotations.ignore]).sum(axis=1)
    is_ignored = ignored_areas > 0.1 * compute_areas(boxes)
    return np.asarray(
        is_nested & ~is_ignored & (compute_iou(boxes, object_boxes) < max_iou).all(axis=1)
    )


def is_outside_image(boxes: Float64Array, image_size: Size) -> Array:
    """Return a mask of the boxes that are empty, or have at most half their area in the image."""
    starts = np.maximum(boxes[:, :2], 0)
    stops = np.minimum(boxes[:, :2] + boxes[:, 2:], image_size[::-1])
    visible_areas = np.maximum(stops - starts, 0).prod(axis=1)
    return np.asarray(visible_areas <= _MATCH_IOU * abs(compute_areas(boxes)))


def find_unmatchable_boxes(
    boxes: Float64Array, image_size: Size, window: Window
) -> dict[str, Array]:
    """Return a mask of `boxes` for each reason why no position of `window` can match a box."""
    height, width = window.object_size
    targets = fit_boxes_to_aspect(boxes, width / height)
    intersection_areas = np.minimum(boxes[:, 2:], targets[:, 2:]).prod(axis=1)
    ious = intersection_areas / (compute_areas(boxes) + compute_areas(targets) - intersection_areas)
    # Upright objects are evaluated by height, so their width may differ more.
    min_iou = 0.4 if is_upright(width / height) else _MATCH_IOU
    is_too_small = targets[:, 3] < height * sqrt(_MATCH_IOU)
    is_too_large = (targets[:, 2:] * sqrt(_MATCH_IOU) > image_size[::-1]).any(axis=1)
    has_extreme_aspect = (ious < min_iou) | is_too_large
    return {"too small": is_too_small, "of extreme aspect": has_extreme_aspect & ~is_too_small}
