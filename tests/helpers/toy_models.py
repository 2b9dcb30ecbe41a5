"""A minimal detector kind and a minimal rescorer, written as an extension would be."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastpyr.core.boxes.detections import Detections
from fastpyr.core.detectors.base import Detector
from fastpyr.core.pyramid.spec import LevelRange
from fastpyr.core.rescoring.base import Rescorer


@dataclass(frozen=True, eq=False, kw_only=True)
class BrightCellDetector(Detector):
    """Proposes each cell of level 0 whose lightness is above `min_lightness`."""

    kind = "bright_cell"

    min_lightness: float

    @cached_property
    def level_range(self):
        return LevelRange(0, 0)

    def find_candidates(self, pyramid):
        lightness = pyramid.values(0)[0]
        y, x = np.nonzero(lightness > self.min_lightness)
        ones = np.ones(len(y))
        boxes = np.column_stack([x, y, ones, ones]) * self.spec.schedule.cell
        windows = np.column_stack([np.zeros_like(y), y, x]).astype(np.int32)
        scores = lightness[y, x].astype(np.float32)
        return Detections(self.label, boxes, scores, windows).sort_by_score()

    def extract_features(self, pyramid, windows):
        _, y, x = windows.T
        return pyramid.values(0)[:, y, x].T

    def compute_feature_importances(self):
        return {self.label: np.ones((1, 1, 1), np.float32)}

    def apply_calibration(self, calibration):
        return replace(self, min_lightness=self.min_lightness - calibration)

    def to_arrays(self):
        return {"min_lightness": self.min_lightness}, {}

    @classmethod
    def from_arrays(cls, settings, arrays, **fields):
        return cls(min_lightness=settings["min_lightness"], **fields)


@dataclass(frozen=True, eq=False)
class CenterColorRescorer(Rescorer):
    """Scores a box by a linear function of its center pixel, and shifts it to the right."""

    kind = "center_color"

    weights: np.ndarray
    shift: float = 0.0

    def score_boxes(self, image, boxes):
        x, y = (boxes[:, :2] + boxes[:, 2:] / 2).astype(int).T
        pixels = image[y.clip(0, len(image) - 1), x.clip(0, image.shape[1] - 1)]
        return pixels @ self.weights, boxes + np.array([self.shift, 0, 0, 0])

    def to_arrays(self):
        return {"shift": self.shift}, {"weights": self.weights}

    @classmethod
    def from_arrays(cls, settings, arrays):
        return cls(arrays["weights"], settings["shift"])
