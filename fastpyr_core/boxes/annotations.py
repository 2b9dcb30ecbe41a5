"""Ground-truth boxes, as training and evaluation use them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fastpyr.core.common.arrays import Array, Float64Array

# Importing geometry loads Numba, which reading labels does not need.
lazy from fastpyr.core.boxes.geometry import set_box_aspect


@dataclass(frozen=True, eq=False)
class Annotations:
    """The labeled boxes of one image or of many."""

    boxes: Float64Array  # (n, 4): x, y, width, height in image pixels
    ignore: Array  # bool: neither a target nor background (difficult, filtered out, or a region)
    region: Array  # bool: an ignored area that may contain any number of objects, such as a crowd

    @classmethod
    def from_boxes(cls, boxes: Array | Sequence[Sequence[float]]) -> Self:
        """Create annotations of which none is ignored."""
        flags = np.zeros(len(boxes), bool)
        return cls(np.asarray(boxes, np.float64).reshape(-1, 4), flags, flags)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(
            np.concatenate([part.boxes for part in parts]),
            np.concatenate([part.ignore for part in parts]),
            np.concatenate([part.region for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, rows: slice | Array) -> Self:
        return type(self)(self.boxes[rows], self.ignore[rows], self.region[rows])

    @property
    def target_boxes(self) -> Float64Array:
        """The boxes that are not ignored."""
        return self.boxes[~self.ignore]

    def set_aspect(self, aspect: float | None) -> Self:
        """Give the target boxes this width over height, and keep their heights and centers."""
        if aspect is None:
            return self
        boxes = np.where(self.ignore[:, None], self.boxes, set_box_aspect(self.boxes, aspect))
        return replace(self, boxes=boxes)
