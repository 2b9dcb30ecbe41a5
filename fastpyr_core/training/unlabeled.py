"""Annotations of incompletely labeled images: joining them, and finding what they lack."""

import numpy as np

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.detections import Detections
from fastpyr.core.boxes.geometry import compute_iou
from fastpyr.core.common.arrays import Float64Array
from fastpyr.core.training.hard_negatives import is_clear_of_objects

_SAME_OBJECT_IOU = 0.6
_MAX_LABELED_OVERLAP = 0.3  # the second stage's limit for negatives


def join_annotations(earlier: Annotations, later: Annotations) -> Annotations:
    """Return the boxes of both. A box of `later` replaces one of `earlier` on the same object."""
    is_replaced = (compute_iou(earlier.boxes, later.boxes) >= _SAME_OBJECT_IOU).any(axis=1)
    return _concatenate(earlier[~is_replaced], later)


def add_ignored_boxes(annotations: Annotations, boxes: Float64Array) -> Annotations:
    """Return `annotations` with `boxes` as objects that are neither positives nor negatives."""
    ignore = np.ones(len(boxes), bool)
    return _concatenate(annotations, Annotations(boxes, ignore, ~ignore))


def select_unlabeled(detections: Detections, annotations: Annotations) -> Detections:
    """Return the detections that no labeled or ignored box explains."""
    return detections[is_clear_of_objects(detections.boxes, annotations, _MAX_LABELED_OVERLAP)]


def _concatenate(first: Annotations, second: Annotations) -> Annotations:
    return Annotations(
        np.concatenate([first.boxes, second.boxes]),
        np.concatenate([first.ignore, second.ignore]),
        np.concatenate([first.region, second.region]),
    )
