"""Hard negatives: the highest-scoring windows that contain no object."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from numbers import Integral
from typing import Self

import numpy as np

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.detections import Detections
from fastpyr.core.boxes.geometry import compute_areas, compute_intersections, compute_iou
from fastpyr.core.common.arrays import Array, Float32Array, Float64Array, Int32Array, UInt8Array
from fastpyr.errors import InputError

DEFAULT_PER_IMAGE = 25
DEFAULT_MAX_OVERLAP = 0.1


def is_clear_of_objects(boxes: Float64Array, annotations: Annotations, overlap: float) -> Array:
    """Return a mask of the boxes that show no object.

    Their IoU with each object, and the fraction of their area in ignored boxes, is below `overlap`.
    """
    ious = compute_iou(boxes, annotations.boxes[~annotations.region])
    ignored_areas = compute_intersections(boxes, annotations.boxes[annotations.ignore]).sum(axis=1)
    return np.asarray(
        (ious < overlap).all(axis=1) & (ignored_areas < overlap * compute_areas(boxes))
    )


@dataclass(frozen=True)
class NegativeSelector:
    """Selects the detections of an image that count as negatives."""

    top: int
    per_image: int = DEFAULT_PER_IMAGE
    overlap: float = DEFAULT_MAX_OVERLAP

    def __post_init__(self) -> None:
        for name, count in ("top", self.top), ("per_image", self.per_image):
            if not isinstance(count, Integral) or count < 1:
                raise InputError(f"{name} must be an integer >= 1; got {count!r}")
        if not 0 < self.overlap <= 1:
            raise InputError(f"overlap must be in (0, 1]; got {self.overlap}")

    def select_negatives(
        self, detections: Detections, annotations: Annotations | None
    ) -> Detections:
        """Return the first `per_image` detections that are certain false positives."""
        if annotations:
            detections = detections[
                is_clear_of_objects(detections.boxes, annotations, self.overlap)
            ]
        return detections[: min(self.per_image, self.top)]


@dataclass(frozen=True, eq=False)
class Negatives:
    """Negative windows from many images, one per row."""

    images: Array  # names, or indices into a list of images
    scores: Float32Array
    boxes: Float64Array
    windows: Int32Array  # as in `Detections`
    features: UInt8Array  # has no columns until the features are extracted

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        # An empty part may have another number of columns.
        parts = [part for part in parts if len(part)] or parts[:1]
        return cls(*map(np.concatenate, zip(*(part._columns for part in parts), strict=True)))

    @property
    def _columns(self) -> tuple[Array, ...]:
        return self.images, self.scores, self.boxes, self.windows, self.features

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: slice | Array) -> Self:
        return type(self)(*(column[rows] for column in self._columns))

    def __repr__(self) -> str:
        scores = f", scores {self.scores.max():.4g} to {self.scores.min():.4g}" if len(self) else ""
        return f"<Negatives: {len(self)} from {len(np.unique(self.images))} images{scores}>"


NO_NEGATIVES = Negatives(
    np.zeros(0, np.int64),
    np.zeros(0, np.float32),
    np.zeros((0, 4)),
    np.zeros((0, 3), np.int32),
    np.zeros((0, 0), np.uint8),
)


class TopKNegatives:
    """Keeps the `top` highest-scoring negatives of a stream, in O(`top`) memory.

    Ties are broken by image, level, y and x, so the result is independent of the input order.
    """

    def __init__(self, top: int) -> None:
        self.top = top
        self.min_score = -inf  # a negative with a lower score cannot enter the result
        self._parts = [NO_NEGATIVES]
        self._row_count = 0

    def add(self, negatives: Negatives) -> None:
        candidates = negatives[negatives.scores >= self.min_score]
        self._parts.append(candidates)
        self._row_count += len(candidates)
        if self._row_count >= self.top + self.top // 2:
            self.select_top()

    def select_top(self) -> Negatives:
        """Return the `top` negatives by descending score, and discard the others."""
        candidates = Negatives.concatenate(self._parts)
        self._parts.clear()
        image_ranks = np.unique(candidates.images, return_inverse=True)[1]
        order = np.lexsort((*candidates.windows.T[::-1], image_ranks, -candidates.scores))
        selected = candidates[order[: self.top]]
        self._parts = [selected]
        self._row_count = len(selected)
        if len(selected) == self.top:
            self.min_score = float(selected.scores[-1])
        return selected
