"""The detections of one image."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
lazy import pandas as pd

from fastpyr.core.common.arrays import Array, Float32Array, Float64Array, Int32Array

BOX_COLUMNS = ("x", "y", "width", "height")
WINDOW_LEVEL, WINDOW_Y, WINDOW_X = range(3)  # the leading columns of `Detections.windows`


@dataclass(frozen=True, eq=False)
class Detections:
    """The boxes that a detector found in one image, by descending score.

    Ties are ordered by level, then y, then x. Indexing with a slice, a boolean mask or an array
    of indices selects rows.

    Attributes
    ----------
    label : str
        The class name; from a model of several classes, their names joined by commas.
    labels : numpy.ndarray of str, shape (n,)
        The class name of each box.
    boxes : numpy.ndarray of float64, shape (n, 4)
        x, y, width and height, in image pixels.
    scores : numpy.ndarray of float32, shape (n,)
        Higher is more confident. The scale depends on the model.
    windows : numpy.ndarray of int32, shape (n, 3 or more)
        The pyramid level, cell y and cell x, then any columns specific to the kind of detector.
    parts : numpy.ndarray of float64, shape (n, part count, 4), or None
        The part boxes, from a part model.
    probability : numpy.ndarray of float32, shape (n,), or None
        The probability that each box is correct, which is comparable between classes. None if the
        model has no probability calibration, and NaN for a class that has none.

    Examples
    --------
    >>> detections = fastpyr.load_model().detect(fastpyr.read_image("photo.jpg"))
    >>> detections[detections.boxes[:, 3] > 200].to_pandas()
    """

    label: str
    boxes: Float64Array
    scores: Float32Array
    windows: Int32Array
    parts: Float64Array | None = None
    probability: Float32Array | None = None
    row_labels: Array | None = None  # None if every row has `label`

    @property
    def labels(self) -> Array:
        return np.full(len(self), self.label) if self.row_labels is None else self.row_labels

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: slice | Array) -> Self:
        return type(self)(
            self.label,
            self.boxes[rows],
            self.scores[rows],
            self.windows[rows],
            None if self.parts is None else self.parts[rows],
            None if self.probability is None else self.probability[rows],
            None if self.row_labels is None else self.row_labels[rows],
        )

    def select_above(self, min_score: float) -> Self:
        """Return the leading rows whose score is above `min_score`."""
        # Python floats, because NumPy would round `min_score` to float32.
        count = bisect_left(self.scores, -min_score, key=lambda score: -float(score))
        return self if count == len(self) else self[:count]

    def with_probability(self, probability: Float32Array) -> Self:
        """Return the same rows with `probability`. `dataclasses.replace` takes twice as long."""
        return type(self)(
            self.label,
            self.boxes,
            self.scores,
            self.windows,
            self.parts,
            probability,
            self.row_labels,
        )

    def get_probability_or_nan(self) -> Float32Array:
        if self.probability is None:
            return np.full(len(self), np.nan, np.float32)
        return self.probability

    def __repr__(self) -> str:
        best_score = f", best score {self.scores[0]:.4g}" if len(self) else ""
        return f"<Detections: {len(self)} of {self.label!r}{best_score}>"

    def sort_by_score(self) -> Self:
        """Return the rows by descending score. Ties keep their order."""
        return self[np.argsort(-self.scores, kind="stable")]

    def to_pandas(self) -> pd.DataFrame:
        """Convert the detections to a table.

        Returns
        -------
        pandas.DataFrame
            One row per box: label, score, x, y, width, height, probability (NaN without a
            calibration) and, from a part model, parts.
        """
        columns = {"label": self.labels, "score": self.scores}
        table = pd.DataFrame(columns | dict(zip(BOX_COLUMNS, self.boxes.T, strict=True)))
        table["probability"] = self.get_probability_or_nan()
        return table if self.parts is None else table.assign(parts=list(self.parts))


def merge_detections(groups: Sequence[Detections]) -> Detections:
    """Return the detections of several classes in one image, by descending score."""
    part_arrays = [group.parts for group in groups if group.parts is not None]
    probability = None
    if any(group.probability is not None for group in groups):
        probability = np.concatenate([group.get_probability_or_nan() for group in groups])
    return Detections(
        ", ".join(group.label for group in groups),
        np.concatenate([group.boxes for group in groups]),
        np.concatenate([group.scores for group in groups]),
        np.concatenate([group.windows for group in groups]),
        np.concatenate(part_arrays) if part_arrays else None,
        probability,
        np.concatenate([group.labels for group in groups]),
    ).sort_by_score()
