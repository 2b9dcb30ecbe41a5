"""The deformable part model: a mixture of components, each a root with parts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, isfinite
from typing import Any, ClassVar, Self

import numpy as np

from fastpyr.core.boxes.detections import WINDOW_LEVEL, WINDOW_X, WINDOW_Y, Detections
from fastpyr.core.boxes.geometry import clip_boxes
from fastpyr.core.boxes.nms import Overlap
from fastpyr.core.boxes.postprocessing import NmsSettings
from fastpyr.core.channels.fhog import FhogChannels
from fastpyr.core.common.arrays import (
    Array,
    Float32Array,
    Float64Array,
    Int32Array,
    Size,
    UInt8Array,
)
from fastpyr.core.detectors.base import Detector
from fastpyr.core.detectors.dpm.components import (
    CHANNEL_COUNT,
    HORIZONTAL,
    MAX_DISPLACEMENT,
    PART_SIZE,
    VERTICAL,
    Component,
)
from fastpyr.core.detectors.dpm.mixture import ROOT_COLUMN_COUNT, WINDOW_COMPONENT, Mixture
from fastpyr.core.detectors.dpm.packed_levels import PackedLevel, get_packed_level, prefetch_levels
from fastpyr.core.detectors.dpm.placement import find_displacements
from fastpyr.core.detectors.dpm.responses import compute_margin
from fastpyr.core.detectors.dpm.scoring import RootSearch, concatenate_roots, score_roots
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.dpm_schedule import BORDER_CELLS, DpmSchedule
from fastpyr.core.pyramid.spec import LevelRange, PyramidSpec
from fastpyr.errors import InputError

MAX_COMPONENTS = 64
NEGATIVE_MARGIN = -1.0  # training pushes the scores of background windows below this
VOC_PYRAMID = PyramidSpec(FhogChannels(), DpmSchedule(), FhogChannels().default_lambdas)
_MIN_LEVEL_CELLS = 5  # the short side of the coarsest level, outer ring included


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class DpmDetector(Detector):
    """A window is a level, y, x and component, then each part's (y, x) displacement."""

    kind: ClassVar[str] = "dpm"
    has_parts: ClassVar[bool] = True

    components: tuple[Component, ...]
    cascade_threshold: float = -inf  # windows that are unlikely to score above it are rejected
    first_root_level: int = 0  # the first level of roots, unless `min_height` is set
    nms_threshold: float = 0.5  # as a fraction of the suppressed box's own area

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= len(self.components) <= MAX_COMPONENTS:
            raise InputError(
                f"a part model needs 1 to {MAX_COMPONENTS} components; got {len(self.components)}"
            )
        part_counts = [len(component.parts) for component in self.components]
        if len(set(part_counts)) > 1:
            raise InputError(f"all components must have equal part counts; got {part_counts}")
        if not isinstance(self.spec.schedule, DpmSchedule):
            raise InputError(f"a part model needs the dpm schedule; got {self.spec.schedule.name}")
        if self.spec.channels != FhogChannels():
            raise InputError(f"a part model needs fhog channels; got {self.spec.channels}")
        if not self.cascade_threshold < inf:
            raise InputError(
                f"the cascade threshold must be below infinity; got {self.cascade_threshold}"
            )
        max_level = 2 * self.spec.schedule.per_octave
        if abs(self.first_root_level) > max_level:
            raise InputError(
                f"the first root level must be in [-{max_level}, {max_level}]; "
                f"got {self.first_root_level}"
            )

    def __repr__(self) -> str:
        sizes = ", ".join(dict.fromkeys(f"{width}x{height}" for height, width in self._root_shapes))
        return (
            f"<DPM detector of {self.label!r}: {len(self.components)} components of {sizes} cells, "
            f"{self.part_count} parts each, threshold {self.threshold:.4g}>"
        )

    @property
    def part_count(self) -> int:
        return len(self.components[0].parts)

    @cached_property
    def level_range(self) -> LevelRange:
        schedule = self.spec.schedule
        root_heights = self._root_shapes[:, VERTICAL] * float(schedule.cell)
        first = self.first_root_level
        last = None
        if self.min_height is not None:
            tallest_root = (float(root_heights.max()), 0)
            first = LevelRange.from_heights(schedule, tallest_root, self.min_height, None).first
        if self.max_height is not None:
            shortest_root = (float(root_heights.min()), 0)
            min_height = root_heights.min() / schedule.get_nominal_scale(first)
            last = LevelRange.from_heights(
                schedule, shortest_root, min_height, self.max_height
            ).last
        min_side = _MIN_LEVEL_CELLS * schedule.cell
        return LevelRange(first - schedule.per_octave, last, (min_side, min_side))

    @cached_property
    def _root_shapes(self) -> Int32Array:
        return np.array([component.shape for component in self.components], np.int32)

    @cached_property
    def _max_overhang(self) -> list[int]:
        """The cells by which a root may start outside a level, along each axis."""
        return [int(side) + 1 for side in self._root_shapes.max(axis=0)]

    @cached_property
    def _margin(self) -> Size:
        return compute_margin(max(int(self._root_shapes[:, HORIZONTAL].max()), PART_SIZE))

    @cached_property
    def _mixture(self) -> Mixture:
        return Mixture.from_components(self.components, self.cascade_threshold)

    @property
    def _nms(self) -> NmsSettings:
        return NmsSettings(self.nms_threshold, Overlap.OWN)

    def get_root_levels(self, pyramid: Pyramid) -> list[int]:
        """Return the indices of the levels that have a part level, an octave finer."""
        levels = self.spec.get_levels(pyramid.size, self.level_range)
        return [level.index for level in levels[self.spec.schedule.per_octave :]]

    def _get_root_level(self, pyramid: Pyramid, level_index: int) -> PackedLevel:
        return get_packed_level(pyramid, level_index, self._margin)

    def _get_part_level(self, pyramid: Pyramid, root_level_index: int) -> PackedLevel:
        level_offset = self.spec.schedule.per_octave if self.part_count else 0
        return self._get_root_level(pyramid, root_level_index - level_offset)

    @property
    def _second_octave_start(self) -> int:
        """The first root level that uses a component's second bias."""
        return self.first_root_level + self.spec.schedule.per_octave

    def score_level(
        self,
        pyramid: Pyramid,
        level_index: int,
        components: range | None = None,
        position_ranges: tuple[range, range] | None = None,
    ) -> tuple[Int32Array, Float32Array]:
        """Return a level's candidate roots and their scores, in all or in some y and x ranges."""
        root_level = self._get_root_level(pyramid, level_index)
        part_level = self._get_part_level(pyramid, level_index)
        overhang_y, overhang_x = self._max_overhang
        ys, xs = position_ranges or (
            range(-overhang_y, root_level.rows + overhang_y),
            range(-overhang_x, root_level.columns + overhang_x),
        )
        search = RootSearch(
            level_index,
            octave=int(level_index >= self._second_octave_start),
            # With a rescorer, the model's threshold is on the scale of the final scores.
            threshold=float(self.threshold if self.rescorer is None else NEGATIVE_MARGIN),
            components=components or range(len(self.components)),
            ys=ys,
            xs=xs,
        )
        return score_roots(root_level, part_level, self._mixture, search)

    def _score_all_levels(self, pyramid: Pyramid) -> tuple[Int32Array, Float32Array]:
        if self.part_count:  # otherwise the finest octave is unused
            levels = self.spec.get_levels(pyramid.size, self.level_range)
            prefetch_levels(pyramid, levels, self._margin)
        return concatenate_roots(
            self.score_level(pyramid, index) for index in self.get_root_levels(pyramid)
        )

    def find_candidates(self, pyramid: Pyramid) -> Detections:
        roots, scores = self._score_all_levels(pyramid)
        boxes = clip_boxes(self.compute_root_boxes(roots), pyramid.size)
        has_area = (boxes[:, 2:] > 0).all(axis=1)
        order = np.argsort(-scores, kind="stable")
        return Detections(self.label, boxes, scores, roots)[order[has_area[order]]]

    def _complete_detections(self, pyramid: Pyramid, detections: Detections) -> Detections:
        windows = self.append_part_displacements(pyramid, detections.windows)
        return replace(detections, windows=windows, parts=self._compute_part_boxes(windows))

    def append_part_displacements(self, pyramid: Pyramid, roots: Int32Array) -> Int32Array:
        """Append the best displacements of the parts to rows of level, y, x and component."""
        displacements = np.empty((len(roots), self.part_count, 2), np.int32)
        for level_index, rows in _group_by_level(roots):
            part_level = self._get_part_level(pyramid, level_index)
            displacements[rows] = find_displacements(part_level, self._mixture, roots[rows])
        return np.hstack([roots, displacements.reshape(len(roots), 2 * self.part_count)])

    def _compute_cell_sizes(self, windows: Int32Array) -> Float64Array:
        """Return sizes in image pixels. Like voc-release5, ignore the rounding of level sizes."""
        schedule = self.spec.schedule
        level_indices, inverse = np.unique(windows[:, WINDOW_LEVEL], return_inverse=True)
        scales = np.array([schedule.get_nominal_scale(index) for index in level_indices.tolist()])
        return np.asarray(schedule.cell / scales[inverse])

    def compute_root_boxes(self, windows: Int32Array) -> Float64Array:
        """Return the boxes of the roots, without clipping."""
        corners = windows[:, [WINDOW_X, WINDOW_Y]] + BORDER_CELLS
        sizes = self._root_shapes[windows[:, WINDOW_COMPONENT], ::-1]
        return np.asarray(np.hstack([corners, sizes]) * self._compute_cell_sizes(windows)[:, None])

    def _compute_part_positions(self, windows: Int32Array) -> Int32Array:
        """Return the positions on the part level, as (window, part, axis)."""
        displacements = windows[:, ROOT_COLUMN_COUNT:].reshape(len(windows), self.part_count, 2)
        root_positions = windows[:, None, WINDOW_Y : WINDOW_X + 1]
        anchors = self._mixture.anchors[windows[:, WINDOW_COMPONENT]]
        return np.asarray(2 * root_positions + BORDER_CELLS + anchors + displacements)

    def _compute_part_boxes(self, windows: Int32Array) -> Float64Array:
        corners = self._compute_part_positions(windows)[..., ::-1] + BORDER_CELLS
        cell_boxes = np.concatenate([corners, np.full_like(corners, PART_SIZE)], axis=-1)
        return np.asarray(cell_boxes * self._compute_cell_sizes(windows)[:, None, None] / 2)

    def extract_features(self, pyramid: Pyramid, windows: Int32Array) -> UInt8Array:
        """Return rows of component, octave, displacements, part cells, root cells, then zeros.

        Displacements are offset by MAX_DISPLACEMENT.
        """
        parts_start = 2 + 2 * self.part_count
        parts_length = self.part_count * CHANNEL_COUNT * PART_SIZE**2
        root_start = parts_start + parts_length
        max_root_length = CHANNEL_COUNT * int(self._root_shapes.prod(axis=1).max())
        features = np.zeros((len(windows), root_start + max_root_length), np.uint8)
        octaves = windows[:, WINDOW_LEVEL] >= self._second_octave_start
        features[:, :parts_start] = np.column_stack(
            [
                windows[:, WINDOW_COMPONENT],
                octaves,
                windows[:, ROOT_COLUMN_COUNT:] + MAX_DISPLACEMENT,
            ]
        )
        part_positions = self._compute_part_positions(windows)
        for level_index, rows in _group_by_level(windows):
            root_level = self._get_root_level(pyramid, level_index)
            part_level = self._get_part_level(pyramid, level_index)
            part_ys, part_xs = np.moveaxis(part_positions[rows], -1, 0)
            part_cells = part_level.extract_windows(part_ys, part_xs, PART_SIZE, PART_SIZE)
            features[rows, parts_start:root_start] = part_cells.reshape(len(rows), parts_length)
            for row in rows:
                _, y, x, component = windows[row, :ROOT_COLUMN_COUNT]
                root_cells = root_level.extract_windows(y, x, *self._root_shapes[component])
                features[row, root_start : root_start + root_cells.size] = root_cells.ravel()
        return features

    def compute_feature_importances(self) -> dict[str, Float32Array]:
        return {
            f"{self.label}, root {index + 1}": np.maximum(component.root, 0)
            for index, component in enumerate(self.components)
        }

    def apply_calibration(self, calibration: float) -> Self:
        """Lower the cascade threshold by `calibration`. Scores do not change."""
        return replace(self, cascade_threshold=self.cascade_threshold - calibration)

    def to_exact(self) -> Self:
        """Return a copy with no approximated level and no cascade."""
        return replace(super().to_exact(), cascade_threshold=-inf)

    def to_arrays(self) -> tuple[dict[str, Any], dict[str, Array]]:
        settings = {
            "components": len(self.components),
            "floor": self.cascade_threshold if isfinite(self.cascade_threshold) else None,
            "finest": self.first_root_level,
            "overlap": self.nms_threshold,
        }
        if self.score_std:
            settings["spread"] = self.score_std
        arrays: dict[str, Array] = {}
        for index, component in enumerate(self.components):
            arrays |= component.to_arrays(index)
        return settings, arrays

    @classmethod
    def from_arrays(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, Array], **fields: Any
    ) -> Self:
        indices = range(settings["components"])
        return cls(
            components=tuple(Component.from_arrays(arrays, index) for index in indices),
            cascade_threshold=-inf if settings["floor"] is None else float(settings["floor"]),
            first_root_level=int(settings["finest"]),
            nms_threshold=float(settings["overlap"]),
            score_std=float(settings.get("spread", 0.0)),
            **fields,
        )


def _group_by_level(windows: Int32Array) -> Iterator[tuple[int, Array]]:
    """Yield each level index that occurs in `windows`, and its rows."""
    level_indices = windows[:, WINDOW_LEVEL]
    for level_index in np.unique(level_indices).tolist():
        yield level_index, np.flatnonzero(level_indices == level_index)
