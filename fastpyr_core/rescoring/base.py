"""The interface of a detector's second stage."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import inf
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from fastpyr.core.boxes.detections import Detections
from fastpyr.core.boxes.nms import Overlap, apply_nms
from fastpyr.core.boxes.postprocessing import NmsSettings
from fastpyr.core.common.arrays import Array, Float32Array, Float64Array, UInt8Array
from fastpyr.core.imaging.image_source import ImageSource

_DUPLICATE_IOU = 0.6
_MAX_BOXES_PER_CALL = 600  # bounds the memory of `score_boxes` on a huge image


class ScanSettings(NamedTuple):
    """The detector's settings, from which a rescorer can tell which candidates matter."""

    nms: NmsSettings
    score_std: float  # of first-stage scores on validation images; 0 if not measured
    threshold: float  # applies to final scores; -inf if there is none


class Rescorer(ABC):
    """Scores the candidate boxes of any kind of detector again, from the image's pixels.

    A subclass is immutable and picklable, and is listed in `registry.RESCORER_KINDS`.
    """

    kind: ClassVar[str]
    format_version: ClassVar[int] = 2  # the oldest version of model files that can hold it

    @abstractmethod
    def score_boxes(
        self, image: UInt8Array, boxes: Float64Array
    ) -> tuple[Float64Array, Float64Array]:
        """Return a score and a refined box for each of `boxes`, independently of the others.

        `image` is (height, width, 3) RGB. `boxes` is (n, 4): x, y, width and height in pixels.
        They may extend past the image.
        """

    @abstractmethod
    def to_arrays(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return the JSON settings and the arrays to store in a model file."""

    @classmethod
    @abstractmethod
    def from_arrays(cls, settings: Mapping[str, Any], arrays: Mapping[str, Array]) -> Self:
        """Invert `to_arrays`. Raise `InputError` for values that a kernel must not receive."""

    @property
    def preserves_aspect(self) -> bool:
        """Whether a refined box has the aspect ratio of its candidate."""
        return False

    @property
    def min_box_height(self) -> float:
        """The box height, in pixels, above which `score_boxes` gains nothing from more detail.

        Each box is scored in the most reduced image in which it is at least this tall.
        """
        return inf

    def select_candidates(self, candidates: Detections, settings: ScanSettings) -> Detections:
        """Return the candidates to rescore. The others are discarded."""
        return deduplicate_candidates(candidates)

    def combine_scores(
        self, first_scores: Float32Array, second_scores: Float64Array, settings: ScanSettings
    ) -> Array:
        """Return final scores, from those of the first stage and those of `score_boxes`."""
        return first_scores + second_scores

    def adjust_nms(self, nms: NmsSettings) -> NmsSettings:
        """Return the suppression to apply to rescored boxes, given the detector's own."""
        return nms

    def rescore(
        self, candidates: Detections, get_image: Callable[[], ImageSource], settings: ScanSettings
    ) -> Detections:
        """Return the selected candidates with final scores and boxes, by descending score.

        `get_image` may read a file, so it is called only if a candidate is selected.
        """
        selected = self.select_candidates(candidates, settings)
        if not len(selected):
            return selected
        image = get_image()
        second_scores = np.empty(len(selected))
        boxes = np.empty((len(selected), 4))
        reductions = self._choose_reductions(selected.boxes)
        for reduction in sorted(set(reductions.tolist())):
            rgb = np.ascontiguousarray(image.get_rgb(reduction))
            rows = np.flatnonzero(reductions == reduction)
            for start in range(0, len(rows), _MAX_BOXES_PER_CALL):
                batch = rows[start : start + _MAX_BOXES_PER_CALL]
                reduced_boxes = selected.boxes[batch] / reduction
                second_scores[batch], refined_boxes = self.score_boxes(rgb, reduced_boxes)
                boxes[batch] = refined_boxes * reduction
        scores = self.combine_scores(selected.scores, second_scores, settings).astype(np.float32)
        return replace(selected, boxes=boxes, scores=scores).sort_by_score()

    def _choose_reductions(self, boxes: Float64Array) -> Array:
        """Return the largest power of two by which each box can be reduced."""
        _, exponents = np.frexp(np.maximum(boxes[:, 3] / self.min_box_height, 1))
        return np.asarray(1 << (exponents - 1))


def deduplicate_candidates(candidates: Detections) -> Detections:
    """Drop each candidate whose IoU with a retained, higher-scoring one is above 0.6."""
    return candidates[apply_nms(candidates.boxes, _DUPLICATE_IOU, Overlap.UNION)]
