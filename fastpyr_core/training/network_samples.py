"""Choosing the boxes that a network learns from, and storing their crops."""

from collections.abc import Sequence
from enum import IntEnum
from math import sqrt
from typing import NamedTuple, Self

import numpy as np

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.geometry import compute_areas, compute_intersections, compute_iou
from fastpyr.core.common.arrays import Array, Float32Array, Float64Array, Size, UInt8Array
from fastpyr.core.rescoring.neural import compute_box_size, extract_crops
from fastpyr.core.training.window_selection import fit_boxes_to_aspect, reshape_annotations

NEIGHBOR_COUNT = 4  # the objects stored with each sample
_NO_OBJECT = (100.0, 100.0, 1.0, 1.0)  # far from any box
_MATCH_IOU = 0.5
_NEAR_MISS_IOU = 0.25
_NESTED_FRACTION = 0.7  # of the smaller box, inside the other
_MAX_IGNORED_FRACTION = 0.25
_MARGIN = 0.35  # around a stored crop, for jitter, over the square root of the crop's area


class SampleGroup(IntEnum):
    OBJECT = 0  # a labeled box
    MATCH = 1  # a candidate on a labeled box
    NEAR_MISS = 2  # a candidate beside, inside or around a labeled box
    BACKGROUND = 3


_POOL_FRACTIONS = {
    SampleGroup.OBJECT: 0.15,
    SampleGroup.MATCH: 0.15,
    SampleGroup.NEAR_MISS: 0.2,
}
_MAX_MATCHES_PER_OBJECT = 2
_MAX_NEAR_MISSES_PER_OBJECT = 4
_MAX_BACKGROUND_PER_IMAGE = 25


class CropGeometry(NamedTuple):
    crop_size: Size  # of the network's input
    aspect: float  # of the first stage's boxes

    @property
    def box_size(self) -> tuple[float, float]:
        return compute_box_size(self.crop_size, self.aspect)

    @property
    def stored_size(self) -> Size:
        height, width = self.crop_size
        margin = round(_MARGIN * sqrt(height * width))
        return height + 2 * margin, width + 2 * margin

    def extract_stored_crops(self, image: UInt8Array, boxes: Float64Array) -> UInt8Array:
        return extract_crops(image, boxes, self.stored_size, self.box_size)


class Samples(NamedTuple):
    """Boxes from one or more images, one row each."""

    boxes: Float64Array
    groups: Array  # SampleGroup values
    scores: Float32Array  # of the first stage; 0 for labeled boxes
    # (sample, NEIGHBOR_COUNT, 4): center and size of the objects that overlap the box most,
    # in units in which the box has center (0, 0) and size (1, 1).
    neighbors: Float32Array

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: Array) -> Self:
        return type(self)(
            self.boxes[rows], self.groups[rows], self.scores[rows], self.neighbors[rows]
        )


def select_image_samples(
    boxes: Float64Array,
    scores: Float32Array,
    annotations: Annotations,
    aspect: float,
    is_background: bool,
) -> Samples:
    """Return an image's labeled boxes, and the best of its candidates in each group.

    Candidates away from all labels count only if `is_background`.
    """
    objects = annotations.target_boxes
    targets = reshape_annotations(annotations, aspect).target_boxes
    best_ious = compute_iou(boxes, targets).max(axis=1, initial=0)
    smaller_areas = np.minimum(compute_areas(boxes)[:, None], compute_areas(objects))
    is_nested = (compute_intersections(boxes, objects) > _NESTED_FRACTION * smaller_areas).any(
        axis=1
    )
    ignored_areas = compute_intersections(boxes, annotations.boxes[annotations.ignore]).sum(axis=1)
    is_match = best_ious >= _MATCH_IOU
    is_negative = ~is_match & (ignored_areas <= _MAX_IGNORED_FRACTION * compute_areas(boxes))
    is_near = is_nested | (best_ious > _NEAR_MISS_IOU)

    matches = np.flatnonzero(is_match)[: _MAX_MATCHES_PER_OBJECT * len(objects)]
    near_misses = np.flatnonzero(is_negative & is_near)[
        : _MAX_NEAR_MISSES_PER_OBJECT * len(objects)
    ]
    background = np.flatnonzero(is_negative & ~is_near & is_background)[:_MAX_BACKGROUND_PER_IMAGE]
    rows = np.concatenate([matches, near_misses, background])
    counts = [len(objects), len(matches), len(near_misses), len(background)]
    sample_boxes = np.concatenate([fit_boxes_to_aspect(objects, aspect), boxes[rows]])
    return Samples(
        boxes=sample_boxes,
        groups=np.repeat(list(SampleGroup), counts),
        scores=np.concatenate([np.zeros(len(objects), np.float32), scores[rows]]),
        neighbors=_find_neighbors(sample_boxes, targets),
    )


def _find_neighbors(boxes: Float64Array, targets: Float64Array) -> Float32Array:
    neighbors = np.full((len(boxes), NEIGHBOR_COUNT, 4), _NO_OBJECT, np.float32)
    nearest = targets[
        np.argsort(-compute_iou(boxes, targets), axis=1, kind="stable")[:, :NEIGHBOR_COUNT]
    ]
    corners, sizes = boxes[:, None, :2], boxes[:, None, 2:]
    count = nearest.shape[1]
    neighbors[:, :count, :2] = (nearest[..., :2] + nearest[..., 2:] / 2 - corners) / sizes - 0.5
    neighbors[:, :count, 2:] = nearest[..., 2:] / sizes
    return neighbors


def select_pool_rows(samples: Samples, pool_size: int, rng: np.random.Generator) -> Array:
    """Return up to `pool_size` sorted rows: random ones near objects, and the hardest others."""
    selected = []
    for group, fraction in _POOL_FRACTIONS.items():
        rows = np.flatnonzero(samples.groups == group)
        selected.append(rng.permutation(rows)[: int(fraction * pool_size)])
    background = np.flatnonzero(samples.groups == SampleGroup.BACKGROUND)
    hardest_first = background[np.argsort(-samples.scores[background], kind="stable")]
    selected.append(hardest_first[: pool_size - sum(map(len, selected))])
    return np.sort(np.concatenate(selected))
