"""The summary of a set of labels that `fastpyr info` prints."""

from typing import Any

import numpy as np

from fastpyr.core.common.arrays import Array, Float64Array
from fastpyr.storage.io.urls import Location
from fastpyr.storage.labels.labels import Labels
from fastpyr.storage.labels.read import read_labels


def describe_labels(source: Location | Labels) -> dict[str, Any]:
    """Return the format, the counts and the box sizes of each class, as JSON values."""
    labels = read_labels(source)
    sides = labels.annotations.boxes[:, 2:]
    if labels.needs_image_sizes:
        sides = sides / np.nan_to_num(labels.sizes[labels.image_indices, ::-1], nan=1.0)
    classes = {}
    for index, name in enumerate(labels.classes):
        rows = np.flatnonzero(labels.class_indices == index)
        classes[name] = _describe_boxes(labels, rows, sides[rows])
    return {
        "type": "labels",
        "path": labels.path,
        "format": labels.format,
        "images": len(labels.images),
        "empty_images": len(labels.images) - len(np.unique(labels.image_indices)),
        "boxes": len(labels.annotations),
        "ignored": int(labels.annotations.ignore.sum()),
        "size_unit": "fraction of the image" if labels.needs_image_sizes else "pixels",
        "classes": classes,
    }


def _describe_boxes(labels: Labels, rows: Array, sides: Float64Array) -> dict[str, Any]:
    summary: dict[str, Any] = {
        "boxes": len(rows),
        "ignored": int(labels.annotations.ignore[rows].sum()),
        "images": len(np.unique(labels.image_indices[rows])),
    }
    if len(rows):
        for side, values in zip(("width", "height"), sides.T, strict=True):
            quantiles = np.quantile(values, [0, 0.5, 1]).round(4).tolist()
            summary[f"{side}_min_median_max"] = quantiles
    return summary
