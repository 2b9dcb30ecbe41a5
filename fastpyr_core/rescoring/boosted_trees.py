"""A rescorer made of boosted trees, on exact, fine channels of a patch around each candidate."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import isfinite, sqrt
from typing import Any, ClassVar, Self

import numpy as np

from fastpyr.core.boxes.detections import Detections
from fastpyr.core.boxes.geometry import apply_box_deltas
from fastpyr.core.boxes.nms import find_suppressors
from fastpyr.core.common.arrays import Array, Float32Array, Float64Array, Int32Array, UInt8Array
from fastpyr.core.imaging.patches import extract_patches
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.spec import AcfSchedule, LevelRange, PyramidSpec
from fastpyr.core.rescoring.base import Rescorer, ScanSettings, deduplicate_candidates
from fastpyr.core.trees.ensemble import TreeEnsemble
from fastpyr.core.trees.rectangle_features import RectangleFeatures, check_rectangle_pairs
from fastpyr.errors import InputError

REGRESSION_UNIT = 2.0**-24  # weights are integers, so that their sums are equal on every CPU
_CELL_SIZE = 2
_PATCH_SPEC = PyramidSpec(schedule=AcfSchedule(_CELL_SIZE, approximated=0))
_OBJECT_AREA = 100 * 41  # in patch pixels
_CONTEXT_PIXELS = 14  # on each side of the object
_BORDER_PIXELS = 10  # around the context, so that no cell depends on the adjacent patch
_PATCHES_PER_STRIP = 12  # the channels of a strip of patches are computed as one image
_MAX_ASPECT = 1000


@dataclass(frozen=True, eq=False)
class PatchFeatureExtractor:
    """Extracts rectangle features from the patch around each box of one aspect ratio."""

    aspect: float
    rectangle_pairs: Int32Array  # the rectangle pairs that define the features

    @staticmethod
    def compute_patch_shape(aspect: float) -> tuple[int, int, int]:
        """Return the channels, rows and columns of the cells of an object and its context."""
        object_size = (sqrt(_OBJECT_AREA / aspect), sqrt(_OBJECT_AREA * aspect))
        rows, columns = (
            4 * round((side + 2 * _CONTEXT_PIXELS) / _CELL_SIZE / 4) for side in object_size
        )
        return len(_PATCH_SPEC.channels.channels), rows, columns

    @cached_property
    def _rectangle_features(self) -> RectangleFeatures:
        return RectangleFeatures(self.rectangle_pairs, self.compute_patch_shape(self.aspect))

    def extract_features(self, rgb: UInt8Array, boxes: Float64Array) -> UInt8Array:
        """Return the features of `boxes`, as (box, feature)."""
        channels, rows, columns = self.compute_patch_shape(self.aspect)
        height = rows * _CELL_SIZE + 2 * _BORDER_PIXELS
        width = columns * _CELL_SIZE + 2 * _BORDER_PIXELS
        border = _BORDER_PIXELS // _CELL_SIZE
        region_sizes = boxes[:, 3:] / sqrt(_OBJECT_AREA / self.aspect) * (width, height)
        regions = np.hstack([boxes[:, :2] + (boxes[:, 2:] - region_sizes) / 2, region_sizes])
        features = np.empty((len(boxes), len(self.rectangle_pairs)), np.uint8)
        rgb = np.ascontiguousarray(rgb)
        for start in range(0, len(boxes), _PATCHES_PER_STRIP):
            batch = slice(start, start + _PATCHES_PER_STRIP)
            strip = extract_patches(rgb, regions[batch], (height, width)).reshape(height, -1, 3)
            pyramid = Pyramid.from_image(strip, _PATCH_SPEC, LevelRange(0, 0))
            cells = pyramid.render_padded(pyramid.levels[0], (0, 0)).get_values()
            cells = cells.reshape(channels, rows + 2 * border, -1, columns + 2 * border)
            inner_cells = cells.transpose(2, 0, 1, 3)[:, :, border:-border, border:-border]
            features[batch] = self._rectangle_features.evaluate(inner_cells)
        return features


@dataclass(frozen=True, eq=False)
class BoostedTreeRescorer(Rescorer):
    """Adds `weight` times the score of `trees` to a candidate's first-stage score."""

    kind: ClassVar[str] = "boosted_trees"
    format_version: ClassVar[int] = 1

    extractor: PatchFeatureExtractor
    trees: TreeEnsemble
    weight: float = 1.0
    # Maps the leading features to box deltas, in units of REGRESSION_UNIT. The last row is a bias.
    regression: Int32Array | None = None

    def __post_init__(self) -> None:
        aspect = self.extractor.aspect
        if not 1 / _MAX_ASPECT <= aspect <= _MAX_ASPECT:
            raise InputError(
                f"the rescorer's aspect must be in [1/{_MAX_ASPECT}, {_MAX_ASPECT}]; got {aspect!r}"
            )
        if not isfinite(self.weight):
            raise InputError(f"the rescorer's weight must be finite; got {self.weight!r}")
        check_rectangle_pairs(
            self.extractor.rectangle_pairs, PatchFeatureExtractor.compute_patch_shape(aspect)
        )
        feature_count = len(self.extractor.rectangle_pairs)
        self.trees.check_feature_indices(feature_count)
        if self.regression is None:
            return
        if self.regression.dtype != np.int32:
            raise InputError(
                f"the rescorer's regression must be int32; got {self.regression.dtype}"
            )
        shape = self.regression.shape
        if shape[1:] != (4,) or not 1 <= shape[0] <= feature_count + 1:
            raise InputError(
                f"the rescorer's regression must have 1 to {feature_count + 1} rows of 4 values; "
                f"got shape {shape}"
            )

    @property
    def preserves_aspect(self) -> bool:
        return self.regression is None

    def select_candidates(self, candidates: Detections, settings: ScanSettings) -> Detections:
        """Also drop candidates that score over `score_std` below the box that suppresses them."""
        unique = deduplicate_candidates(candidates)
        suppressor_rows = find_suppressors(
            unique.boxes, settings.nms.threshold, settings.nms.overlap
        )
        deficits = unique.scores[suppressor_rows] - unique.scores
        return unique[deficits <= settings.score_std]

    def score_boxes(
        self, image: UInt8Array, boxes: Float64Array
    ) -> tuple[Float64Array, Float64Array]:
        features = self.extractor.extract_features(image, boxes)
        scores = self.trees.compute_scores(features)
        if self.regression is None:
            return scores, boxes
        weights = self.regression.astype(np.int64)
        deltas = features[:, : len(weights) - 1] @ weights[:-1] + weights[-1]
        return scores, apply_box_deltas(boxes, deltas * REGRESSION_UNIT)

    def combine_scores(
        self, first_scores: Float32Array, second_scores: Float64Array, settings: ScanSettings
    ) -> Array:
        return first_scores + self.weight * second_scores

    def to_arrays(self) -> tuple[dict[str, Any], dict[str, Array]]:
        settings = {"aspect": self.extractor.aspect, "weight": self.weight}
        arrays = {"contrasts": self.extractor.rectangle_pairs, **self.trees.to_arrays()}
        if self.regression is not None:
            arrays["regression"] = self.regression
        return settings, arrays

    @classmethod
    def from_arrays(cls, settings: Mapping[str, Any], arrays: Mapping[str, Array]) -> Self:
        extractor = PatchFeatureExtractor(settings["aspect"], arrays["contrasts"])
        trees = TreeEnsemble.from_arrays(arrays)
        return cls(extractor, trees, settings["weight"], arrays.get("regression"))
