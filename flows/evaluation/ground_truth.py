"""Pairing of detections with the labels of the same images and class."""

import logging
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fastpyr.core.common.arrays import Array
from fastpyr.core.metrics.matching import RankedDetections
from fastpyr.errors import InputError
from fastpyr.storage.labels.labels import Labels
from fastpyr.storage.labels.names import format_truncated_list
from fastpyr.storage.results.detection_sets import DetectionSet, encode_names

logger = logging.getLogger(__name__)

MAX_LISTED_CLASSES = 20


@dataclass(frozen=True)
class ObjectFilter:
    """The objects that count, as in the Caltech protocol. The others are ignored."""

    min_height: float | None = None
    max_height: float | None = None
    min_visibility: float | None = None
    margin: float | None = None

    def __post_init__(self) -> None:
        for name, value, max_value in (
            ("min_height", self.min_height, np.inf),
            ("max_height", self.max_height, np.inf),
            ("min_visibility", self.min_visibility, 1),
            ("margin", self.margin, np.inf),
        ):
            if value is not None and not 0 <= value <= max_value:
                raise InputError(f"{name} must be in [0, {max_value}]; got {value!r}")

    def find_excluded(self, labels: Labels) -> Array:
        """Return a mask of the boxes that violate a limit."""
        x, y, width, height = labels.annotations.boxes.T
        is_excluded = height < (self.min_height or 0)
        if self.max_height is not None:
            is_excluded |= height > self.max_height
        if self.min_visibility:
            if np.isnan(labels.visibility).all():
                raise InputError(f"{labels.path} does not say how much of each object is visible")
            is_excluded |= labels.visibility < self.min_visibility
        if self.margin is not None:
            image_height, image_width = labels.sizes[labels.image_indices].T
            if np.isnan(image_height).any():
                raise InputError(f"margin needs the images' sizes, which {labels.path} lacks")
            distances = [x, y, image_width - x - width, image_height - y - height]
            is_excluded |= np.min(distances, axis=0) < self.margin
        return np.asarray(is_excluded)


def match_labels(detections: DetectionSet, labels: Labels) -> Labels:
    """Return the labels of the images that the detector processed."""
    if labels.needs_image_sizes and not detections.is_complete:
        raise InputError(
            f"{labels.path}: {labels.format} labels are fractions of their images, whose sizes "
            f"{detections.name} does not give; name the images with --images"
        )
    if detections.is_thresholded:
        message = "%s may lack low scores; `detect --threshold none` gives whole curves."
        logger.info(message, detections.name)
    labels = labels.match_images(detections.images, not detections.is_complete, detections.locator)
    if failed := [name for name in labels.images if name in detections.failed_images]:
        message = "%d images failed; their objects count as missed: %s"
        logger.warning(message, len(failed), format_truncated_list(failed))
    return labels


def pair_classes(detections: DetectionSet, labels: Labels, label: str | None) -> dict[str, str]:
    """Map each detection label that is to be evaluated to its class in `labels`."""
    # Models that share a label are distinguished as "person (model)".
    base_names = {
        name: name if labels.find_class(name) else re.sub(r" \(.*\)$", "", name)
        for name in detections.aspects
    }
    if label in base_names and label != base_names[label]:
        return {label: labels.select_class(None, base_names[label])}
    distinct_names = set(base_names.values())
    classes = {name: labels.find_class(base_name) for name, base_name in base_names.items()}
    if len(distinct_names) > 1 and label is None:
        indices = np.unique(labels.class_indices[~labels.annotations.ignore])
        present_classes = {labels.classes[index] for index in indices}
        pairs = {
            name: match for name, match in classes.items() if match and match in present_classes
        }
        if pairs and (omitted := [name for name in base_names if name not in pairs]):
            logger.warning(
                "Left out, with no object in %s: %s", labels.path, format_truncated_list(omitted)
            )
    else:
        class_name = labels.select_class(label, next(iter(distinct_names), None))
        pairs = {name: class_name for name in base_names if classes[name] == class_name}
        if len(distinct_names) <= 1 and not any(classes.values()):
            # A "pedestrian" model on "person" labels, or a table without labels.
            pairs = dict.fromkeys(base_names or [class_name], class_name)
    if not pairs:
        detected = format_truncated_list(base_names, MAX_LISTED_CLASSES)
        labelled = format_truncated_list([label] if label else labels.classes, MAX_LISTED_CLASSES)
        raise InputError(f"{detections.name} holds detections of {detected}, not of {labelled}")
    return pairs


def rank_detections(
    detections: DetectionSet, labels: Labels, detection_labels: Sequence[str]
) -> Iterator[RankedDetections]:
    """Yield the detections on labelled images, sorted by score, for each of `detection_labels`."""
    image_indices = {name: index for index, name in enumerate(labels.images)}
    label_indices = {name: index for index, name in enumerate(detection_labels)}
    # These arrays grow in place, whereas concatenating NumPy arrays would need a copy.
    buffers = [[array(typecode) for typecode in ("i", "d", "d")] for _ in detection_labels]
    for batch in detections.read_batches():
        images = encode_names(batch.image, image_indices)
        classes = np.zeros_like(images)
        if batch.label is not None:
            classes = encode_names(batch.label, label_indices)
        for class_index in np.unique(classes[classes >= 0]):
            is_selected = (images >= 0) & (classes == class_index)
            columns = images, batch.boxes, batch.scores
            for buffer, values in zip(buffers[class_index], columns, strict=True):
                buffer.frombytes(values[is_selected].astype(buffer.typecode, copy=False).tobytes())
    del image_indices
    while buffers:
        images, boxes, scores = map(np.asarray, buffers.pop(0))
        yield RankedDetections.sort_in_place(images, boxes.reshape(-1, 4), scores)
