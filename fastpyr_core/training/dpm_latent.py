"""The latent searches of a part model's training: positives on objects, and hard negatives."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from math import ceil, floor
from typing import Self

import numpy as np

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.detections import Detections
from fastpyr.core.boxes.geometry import clip_boxes, compute_iou
from fastpyr.core.boxes.postprocessing import NmsSettings
from fastpyr.core.common.arrays import (
    Array,
    Float32Array,
    Float64Array,
    Int32Array,
    Size,
    UInt8Array,
)
from fastpyr.core.detectors.dpm.detector import NEGATIVE_MARGIN, DpmDetector
from fastpyr.core.detectors.dpm.mixture import WINDOW_COMPONENT
from fastpyr.core.detectors.dpm.scoring import concatenate_roots
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.dpm_schedule import BORDER_CELLS
from fastpyr.core.training.hard_negatives import DEFAULT_PER_IMAGE, NegativeSelector

MIN_POSITIVE_IOU = 0.7
_MIN_INITIAL_IOU = 0.55  # before there is a model to score windows
_MAX_WINDOW_AREA_RATIO = 2.5  # to the object's area, where the image border truncates both
_MIN_NEGATIVE_SCORE = NEGATIVE_MARGIN - 0.05
_MINING_LEVEL_STRIDE = 3  # adjacent levels hold nearly the same windows
_ROOT_COLUMN_COUNT = 4  # level, y, x and component


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class NegativeMiner(DpmDetector):
    """Finds the windows inside the margin, without suppression, for each mirrored pair.

    Of more than `max_count`, it takes a sample whose density falls with the score. The hardest
    windows alone are too similar, and a model trained on them oscillates between errors.
    """

    max_count: int

    @classmethod
    def from_model(cls, model: DpmDetector, max_count: int) -> Self:
        arguments = {field.name: getattr(model, field.name) for field in fields(model)}
        arguments.update(threshold=_MIN_NEGATIVE_SCORE, cascade_threshold=_MIN_NEGATIVE_SCORE)
        return cls(**arguments, max_count=max_count)

    def _score_all_levels(self, pyramid: Pyramid) -> tuple[Int32Array, Float32Array]:
        return concatenate_roots(
            self.score_level(pyramid, level_index, range(first_component, first_component + 2))
            for level_index in self.get_root_levels(pyramid)[::_MINING_LEVEL_STRIDE]
            for first_component in range(0, len(self.components), 2)
        )

    def _suppress(self, candidates: Detections, nms: NmsSettings, image_size: Size) -> Detections:
        pair_count = len(self.components) // 2
        kept_rows = []
        for pair_index in range(pair_count):
            rows = np.flatnonzero(candidates.windows[:, WINDOW_COMPONENT] // 2 == pair_index)
            count = min(len(rows), max(self.max_count // pair_count, 1))
            skipped_counts = np.linspace(0, 1, count, endpoint=False) ** 4 * (len(rows) - count)
            kept_rows.append(rows[np.arange(count) + skipped_counts.astype(int)])
        return candidates[np.sort(np.concatenate(kept_rows))]


def relabel_positives(model: DpmDetector, pyramid: Pyramid, boxes: Float64Array) -> UInt8Array:
    """Return the features of the highest-scoring window on each box that has a window.

    `model` must have neither a threshold nor a cascade.
    """
    selected_roots = []
    for box in boxes:
        roots, scores = _score_roots_near_box(model, pyramid, box, range(len(model.components)))
        root_boxes = model.compute_root_boxes(roots)
        # Clipping would let any huge window match an object that fills the image.
        doubled_box = np.array([[*(box[:2] - box[2:] / 2), *(2 * box[2:])]])
        if compute_iou(clip_boxes(doubled_box, pyramid.size), box[None])[0, 0] < MIN_POSITIVE_IOU:
            root_boxes = clip_boxes(root_boxes, pyramid.size)
        is_match = compute_iou(root_boxes, box[None])[:, 0] >= MIN_POSITIVE_IOU
        if is_match.any():
            selected_roots.append(roots[is_match][scores[is_match].argmax()])
    return _extract_features(model, pyramid, selected_roots)


def extract_closest_windows(
    model: DpmDetector, pyramid: Pyramid, boxes: Float64Array, components: Array
) -> UInt8Array:
    """Return, for each box, the features of its component's window with the highest IoU."""
    selected_roots = []
    for box, component in zip(boxes, components.tolist(), strict=True):
        roots, _ = _score_roots_near_box(model, pyramid, box, range(component, component + 1))
        ious = compute_iou(model.compute_root_boxes(roots), box[None])[:, 0]
        if ious.max(initial=0) >= _MIN_INITIAL_IOU:
            selected_roots.append(roots[ious.argmax()])
    return _extract_features(model, pyramid, selected_roots)


def sample_negatives(
    model: DpmDetector, pyramid: Pyramid, annotations: Annotations, seed: Sequence[int]
) -> UInt8Array:
    """Return the features of one random window per level, less those that overlap objects."""
    rng = np.random.default_rng(seed)
    roots = []
    for level_index in model.get_root_levels(pyramid):
        component = rng.integers(len(model.components))
        center = rng.integers(pyramid.get_level(level_index).shape)
        y, x = center - np.array(model.components[component].shape) // 2
        roots.append((level_index, y, x, component))
    windows = np.array(roots, np.int32).reshape(-1, _ROOT_COLUMN_COUNT)
    boxes = clip_boxes(model.compute_root_boxes(windows), pyramid.size)
    samples = Detections(model.label, boxes, np.zeros(len(boxes), np.float32), windows)
    negatives = NegativeSelector(DEFAULT_PER_IMAGE).select_negatives(samples, annotations)
    return _extract_features(model, pyramid, list(negatives.windows))


def _extract_features(model: DpmDetector, pyramid: Pyramid, roots: list[Int32Array]) -> UInt8Array:
    windows = model.append_part_displacements(
        pyramid, np.array(roots, np.int32).reshape(-1, _ROOT_COLUMN_COUNT)
    )
    return model.extract_features(pyramid, windows)


def _score_roots_near_box(
    model: DpmDetector, pyramid: Pyramid, box: Float64Array, components: range
) -> tuple[Int32Array, Float32Array]:
    """Return the roots that cover enough of `box` on both axes to match it, and their scores."""
    schedule = model.spec.schedule
    results = []
    for level_index in model.get_root_levels(pyramid):
        x, y, width, height = (
            box * schedule.get_nominal_scale(level_index) / schedule.cell
        ).tolist()
        for component in components:
            root_height, root_width = model.components[component].shape
            if root_height * root_width > _MAX_WINDOW_AREA_RATIO * width * height:
                continue
            y_range = _find_covering_starts(y - BORDER_CELLS, height, root_height)
            x_range = _find_covering_starts(x - BORDER_CELLS, width, root_width)
            if y_range and x_range:
                component_range = range(component, component + 1)
                results.append(
                    model.score_level(pyramid, level_index, component_range, (y_range, x_range))
                )
    return concatenate_roots(results)


def _find_covering_starts(start: float, length: float, window_length: int) -> range:
    """Return the window starts that cover MIN_POSITIVE_IOU of [start, start + length]."""
    min_covered = MIN_POSITIVE_IOU * length
    if window_length < min_covered:
        return range(0)
    return range(ceil(start + min_covered - window_length), floor(start + length - min_covered) + 1)
