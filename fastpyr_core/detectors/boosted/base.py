"""What ACF, LDCF and ICF share: a rigid window, scored by boosted trees with a soft cascade."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np

from fastpyr.core.boxes.detections import Detections
from fastpyr.core.boxes.geometry import clip_boxes, compute_areas
from fastpyr.core.boxes.nms import Overlap
from fastpyr.core.boxes.postprocessing import NmsSettings, penalize_truncated_boxes
from fastpyr.core.channels.concatenated import get_channel_parts
from fastpyr.core.common.arrays import (
    Array,
    Float32Array,
    Float64Array,
    Int32Array,
    Size,
    UInt8Array,
)
from fastpyr.core.detectors.base import Detector
from fastpyr.core.detectors.boosted.window import Window
from fastpyr.core.detectors.size_prior import SizePrior
from fastpyr.core.pyramid.build import Pyramid, is_banded
from fastpyr.core.pyramid.level_buffers import LevelBuffer
from fastpyr.core.pyramid.spec import LevelRange, PyramidSpec
from fastpyr.core.trees.cascade import NO_WINDOWS, Cascade
from fastpyr.core.trees.ensemble import TreeEnsemble
from fastpyr.core.trees.scan_state import WINDOW_MARGIN
from fastpyr.errors import InputError

# Combine level, y and x into one integer, which sorts faster than three keys.
_POSITION_KEY_WEIGHTS = np.array([1 << 52, 1 << 26, 1])


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class BoostedDetector(Detector):
    """A subclass defines the features that the trees split on, for training and for the scan."""

    window: Window
    trees: TreeEnsemble
    voting: bool = True  # box voting also needs `score_std` above 0
    clips_boxes: bool = False  # whether boxes end at the image border
    nms_iou: float | None = None  # if set, the final NMS uses this IoU threshold
    size_prior: SizePrior | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.trees.check_feature_indices(self.feature_count)
        if self.nms_iou is not None and not 0 <= self.nms_iou <= 1:
            raise InputError(f"nms_iou must be in [0, 1]; got {self.nms_iou!r}")

    def __repr__(self) -> str:
        height = self.min_height or self.window.object_size[0]
        properties = [
            f"{height * self.window.aspect:.4g}x{height:g} px objects",
            f"{len(self.trees)} trees of depth {self.trees.depth}",
        ]
        if self.rescorer is not None:
            properties.append("a second stage")
        properties.append(f"threshold {self.threshold:.4g}")
        return f"<{self.kind.upper()} detector of {self.label!r}: {', '.join(properties)}>"

    @abstractmethod
    def compute_tree_inputs(self, cells: UInt8Array) -> UInt8Array:
        """Return the (window, feature) values that trees split on, from `extract_features`."""

    @abstractmethod
    def scan_buffer(self, buffer: LevelBuffer) -> Int32Array:
        """Return the level, y, x and margin of each window that the cascade accepts."""

    @classmethod
    def create_untrained(
        cls, label: str, spec: PyramidSpec, window: Window, seed: int, **fields: Any
    ) -> Self:
        """Create a detector with one tree that scores 0, to extract the first samples."""
        nodes = np.zeros((1, 1), np.int32)
        trees = TreeEnsemble(nodes, nodes.astype(np.uint8), np.zeros((1, 2)), np.zeros(1))
        return cls(label=label, spec=spec, window=window, trees=trees, **fields)

    def fit_feature_transform(self, positives: UInt8Array) -> Self:
        """Return a copy with whatever it learns from the cells of `positives` before boosting."""
        return self

    @property
    def feature_shape(self) -> tuple[int, int, int]:
        """The channels, rows and columns of a window's cells."""
        return (len(self.spec.channels.channels), *self.window.shape)

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The channels, rows and columns of the grid on which the trees' features lie."""
        return self.feature_shape

    @property
    def feature_count(self) -> int:
        return prod(self.input_shape)

    @property
    def candidate_aspect(self) -> float:
        return self.window.aspect

    @property
    def uses_voting(self) -> bool:
        return self.voting and self.score_std > 0

    @property
    def format_version(self) -> int:
        parts = get_channel_parts(self.spec.channels)
        if self.window.crosstalk or any(part.format_version > 1 for part in parts):
            return 2
        if self.clips_boxes or self.nms_iou is not None or self.size_prior:
            return 2
        if self.score_std and not self.voting:
            return 2  # in version 1, a standard deviation implies voting
        version = 1 if self.probability_calibration is None else 2
        return version if self.rescorer is None else max(version, self.rescorer.format_version)

    @property
    def scans_level_buffers(self) -> bool:
        """Whether the first stage is `scan_buffer` on each level of `level_range`."""
        return True

    @cached_property
    def level_range(self) -> LevelRange:
        return self._search_range

    @cached_property
    def _search_range(self) -> LevelRange:
        """The levels whose windows match the requested object heights."""
        schedule = self.spec.schedule
        object_size = self.window.object_size
        overhang_pixels = self.window.overhang * schedule.cell
        height, width = (max(side - overhang_pixels, 1) for side in object_size)
        level_range = LevelRange.from_heights(
            schedule, object_size, self.min_height, self.max_height
        )
        return replace(level_range, min_size=(height, width))

    def _build_grid_cascade(self, step: int) -> Cascade:
        """Build the cascade for features that are single cells of the `input_shape` grid."""
        coordinates = np.array(np.unravel_index(self.trees.features, self.input_shape))
        thresholds = self.trees.thresholds
        crosstalk = self.window.crosstalk
        return Cascade(self.trees, coordinates, thresholds, self.input_shape, step, crosstalk)

    def _scan_levels(self, pyramid: Pyramid) -> tuple[Int32Array, Float64Array]:
        """Return the level, y, x and margin of each accepted window, and its box."""
        levels = self.spec.get_levels(pyramid.size, self._search_range)
        buffers = pyramid.iterate_level_buffers(levels, self.window.pad, self.window.scan_rows)
        windows = np.concatenate([NO_WINDOWS, *map(self.scan_buffer, buffers)])
        if self.window.crosstalk and is_banded(levels):  # two bands may share a row of windows
            windows = np.unique(windows, axis=0)
        return windows, self.window.compute_boxes(windows, levels, pyramid.size)

    def find_candidates(self, pyramid: Pyramid) -> Detections:
        return self.build_candidates(*self._scan_levels(pyramid))

    def build_candidates(self, windows: Int32Array, boxes: Float64Array) -> Detections:
        """Return accepted windows and their boxes as detections, by descending score."""
        scores = self.trees.convert_margins_to_scores(windows[:, WINDOW_MARGIN])
        position_keys = windows[:, :WINDOW_MARGIN] @ _POSITION_KEY_WEIGHTS
        order = np.lexsort((position_keys, -scores))
        positions = windows.take(order, axis=0)[:, :WINDOW_MARGIN]
        return Detections(self.label, boxes.take(order, axis=0), scores[order], positions)

    @property
    def _nms(self) -> NmsSettings:
        return NmsSettings(self.nms_threshold, Overlap.SMALLER, voting_std=self.score_std)

    def _suppress(self, candidates: Detections, nms: NmsSettings, image_size: Size) -> Detections:
        if not self.voting:
            nms = nms._replace(voting_std=0.0)
        if self.nms_iou is not None:
            nms = nms._replace(threshold=self.nms_iou, overlap=Overlap.UNION)
        if self.clips_boxes:
            candidates = replace(candidates, boxes=clip_boxes(candidates.boxes, image_size))
            candidates = candidates[compute_areas(candidates.boxes) > 0]
        if self.size_prior:
            candidates = self.size_prior.penalize(candidates, image_size, self.score_std)
        detections = super()._suppress(candidates, nms, image_size)
        if self.window.overhang:
            return penalize_truncated_boxes(detections, image_size)
        return detections

    def extract_features(self, pyramid: Pyramid, windows: Int32Array) -> UInt8Array:
        return self.window.extract_cells(pyramid, windows)

    def compute_feature_importances(self) -> dict[str, Float32Array]:
        node_importances = self.trees.compute_node_importances()
        weights = np.bincount(self.trees.features.ravel(), node_importances, self.feature_count)
        return {self.label: weights.reshape(self.input_shape).astype(np.float32)}

    def apply_calibration(self, calibration: float) -> Self:
        """Add `calibration` to every leaf value, and shift what depends on the scores."""
        offset = calibration * len(self.trees)
        probabilities = self.probability_calibration
        return replace(
            self,
            trees=self.trees.apply_calibration(calibration),
            threshold=self.threshold + offset,
            probability_calibration=probabilities and probabilities.shift_scores(offset),
        )

    def to_arrays(self) -> tuple[dict[str, Any], dict[str, Array]]:
        settings = {
            "window": self.window.to_dict(),
            "overlap": self.nms_threshold,
            "spread": self.score_std,
        }
        if self.score_std and not self.voting:
            settings["voting"] = False
        if self.clips_boxes:
            settings["clips_boxes"] = True
        if self.nms_iou is not None:
            settings["nms_iou"] = self.nms_iou
        if self.size_prior:
            settings["size_prior"] = self.size_prior.to_dict()
        return settings, self.trees.to_arrays()

    @classmethod
    def from_arrays(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, Array], **fields: Any
    ) -> Self:
        size_prior = settings.get("size_prior")
        return cls(
            window=Window.from_dict(settings["window"]),
            trees=TreeEnsemble.from_arrays(arrays),
            nms_threshold=settings["overlap"],
            score_std=settings["spread"],
            voting=settings.get("voting", True),
            clips_boxes=bool(settings.get("clips_boxes")),
            nms_iou=settings.get("nms_iou"),
            size_prior=None if size_prior is None else SizePrior.from_dict(size_prior),
            **fields,
        )
