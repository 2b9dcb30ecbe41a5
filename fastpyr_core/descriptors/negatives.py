"""Background boxes with the same distances to the image border as the objects."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.geometry import compute_areas, compute_intersections, compute_iou
from fastpyr.core.common.arrays import Float64Array, Size
from fastpyr.core.descriptors.crops import make_squares, validate_boxes

MAX_OVERLAP = 0.25
_CANDIDATE_COUNT = 256  # of the images with objects, and as many of those without
# An image's cost is the number of negatives that it has per object, plus these.
_ZOOM_COST = 8.0  # per octave of resolution by which it differs from the object's image
_EMPTY_IMAGE_COST = 4.0  # if it has no object, because the type of scene would be a cue


class Sample(NamedTuple):
    image_index: int
    frame: tuple[slice, slice]  # the rows and columns that are treated as the whole image
    box: Float64Array  # relative to the frame


def sample_matched_negatives(
    sizes: Sequence[Size],
    annotations: Sequence[Annotations],
    rng: np.random.Generator,
    fraction: float = 1.0,
) -> list[tuple[Sample, Sample]]:
    """Pair a random `fraction` of the objects with the same box in another, similar image.

    Sampling positions until one is free would favor small boxes near the border. So the position
    is fixed, and the image is sampled and cropped to the same aspect ratio. An object whose box
    is free in no image is omitted.
    """
    extents = np.array(sizes, np.float64).reshape(-1, 2)
    positives = [
        Sample(image_index, np.s_[:, :], box)
        for image_index, objects in enumerate(annotations)
        for box in validate_boxes(objects.target_boxes)
    ]
    object_counts = np.array([len(objects.target_boxes) for objects in annotations], int)
    costs = np.where(object_counts, 0, _EMPTY_IMAGE_COST)
    strata = np.flatnonzero(object_counts), np.flatnonzero(object_counts == 0)
    pairs = []
    for positive_index in rng.permutation(len(positives))[: round(fraction * len(positives))]:
        positive = positives[positive_index]
        extent = extents[positive.image_index]
        candidates = np.hstack(
            [rng.choice(stratum, min(len(stratum), _CANDIDATE_COUNT), False) for stratum in strata]
        )
        zooms = (extents[candidates] / extent).min(axis=1)
        ranks = costs[candidates] + _ZOOM_COST * abs(np.log2(zooms)) + rng.random(len(candidates))
        for choice in ranks.argsort():
            image_index = int(candidates[choice])
            box = positive.box * zooms[choice]
            height, width = np.maximum(np.rint(extent * zooms[choice]), 1).astype(int)
            top, left = rng.integers(extents[image_index] - (height, width), endpoint=True)
            if _is_background(box + np.array([left, top, 0, 0]), annotations[image_index]):
                costs[image_index] += 1 / max(object_counts[image_index], 1)
                frame = np.s_[top : top + height, left : left + width]
                pairs.append((positive, Sample(image_index, frame, box)))
                break
    return pairs


def _is_background(box: Float64Array, objects: Annotations) -> bool:
    square = make_squares(box[None])
    overlaps = compute_iou(square, make_squares(objects.boxes))
    coverage = compute_intersections(square, objects.boxes[objects.region]) / compute_areas(square)
    return bool((overlaps <= MAX_OVERLAP).all() and (coverage <= MAX_OVERLAP).all())
