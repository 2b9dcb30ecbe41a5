"""The ICF detector: boosted trees whose features are the means of rectangles of cells."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from math import ceil
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np

from fastpyr.core.common.arrays import (
    Array,
    Float32Array,
    Float64Array,
    Int32Array,
    Size,
    UInt8Array,
    UInt16Array,
)
from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.core.detectors.boosted.window import Window
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.level_buffers import PART_LEVEL, LevelBuffer
from fastpyr.core.pyramid.spec import Level, LevelRange, PyramidSpec
from fastpyr.core.trees.cascade import NO_WINDOWS, Cascade
from fastpyr.core.trees.integral_images import (
    BOTTOM_RIGHT,
    CHANNEL,
    MAX_RECTANGLE_AREA,
    TOP_LEFT,
    compute_rectangle_areas,
    get_corner_coordinates,
    integrate_buffer,
)
from fastpyr.core.trees.rectangle_features import (
    RectangleFeatures,
    check_rectangle_pairs,
    make_mean_pairs,
)
from fastpyr.core.trees.scan_state import WINDOW_MARGIN
from fastpyr.errors import InputError

type AcrossScale = Literal["pyramid", "detector"]

_RECTANGLES_PER_CELL = 1.5  # per channel; sets the size of the pool that trees choose from


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class IcfDetector(BoostedDetector):
    """A feature index is a row of `rectangles`.

    With `across_scale="detector"`, only computed levels are read. The rectangles and their
    thresholds are rescaled in place of the approximated levels.
    """

    kind: ClassVar[str] = "icf"
    features_are_window_cells: ClassVar[bool] = True

    rectangles: Int32Array  # channel, top, left, bottom, right, in cells
    across_scale: AcrossScale = "pyramid"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.across_scale not in get_args(AcrossScale.__value__):
            raise InputError(f"across_scale must be pyramid or detector; got {self.across_scale!r}")
        if self.rectangles.dtype != np.int32:
            raise InputError(f"rectangles must be int32; got {self.rectangles.dtype}")
        check_rectangle_pairs(make_mean_pairs(self.rectangles), self.feature_shape)

    @classmethod
    def create_untrained(
        cls, label: str, spec: PyramidSpec, window: Window, seed: int, **fields: Any
    ) -> Self:
        """Also sample a pool of rectangles, whose sides are log-uniform."""
        rng = np.random.default_rng(seed)
        channel_count = len(spec.channels.channels)
        count = round(_RECTANGLES_PER_CELL * channel_count * window.shape[0] * window.shape[1])
        sizes = (np.add(window.shape, 1.0) ** rng.random((count, 2))).astype(np.int32)
        # A third of the limit, so that a detector enlarged by half an octave is still within it.
        sizes = sizes[sizes.prod(axis=1) <= MAX_RECTANGLE_AREA // 3]
        starts = rng.integers(np.add(window.shape, 1) - sizes)
        channels = rng.integers(channel_count, size=len(sizes))
        rectangles = np.unique(np.column_stack([channels, starts, starts + sizes]), axis=0)
        fields["rectangles"] = rectangles.astype(np.int32)
        return super().create_untrained(label, spec, window, seed, **fields)

    @property
    def feature_count(self) -> int:
        return len(self.rectangles)

    @property
    def scans_level_buffers(self) -> bool:
        return self.across_scale == "pyramid"

    @property
    def _node_rectangles(self) -> Int32Array:
        return self.rectangles[self.trees.features.ravel()]

    def compute_tree_inputs(self, cells: UInt8Array) -> UInt8Array:
        pairs = make_mean_pairs(self.rectangles)
        return RectangleFeatures(pairs, self.feature_shape).evaluate(cells)

    def compute_feature_importances(self) -> dict[str, Float32Array]:
        weights = np.zeros(self.feature_shape, np.float32)
        rectangles = self._node_rectangles
        densities = self.trees.compute_node_importances() / compute_rectangle_areas(rectangles)
        for (channel, top, left, bottom, right), density in zip(rectangles, densities, strict=True):
            weights[channel, top:bottom, left:right] += density
        return {self.label: weights}

    @cached_property
    def level_range(self) -> LevelRange:
        search_range = self._search_range
        if self.across_scale == "pyramid":
            return search_range
        # The last level's source may be coarser than it, and so smaller than the object.
        schedule = self.spec.schedule
        max_offset = schedule.approximated // 2
        scale = schedule.get_nominal_scale(max_offset + 1)
        height, width = (side * scale for side in search_range.min_size)
        first = min(search_range.first, schedule.get_source_index(search_range.first))
        last = None if search_range.last is None else search_range.last + max_offset
        return LevelRange(first, last, (height, width))

    @cached_property
    def _cascade(self) -> Cascade:
        _, cascade = self._rescale_model(0)
        return cascade

    def scan_buffer(self, buffer: LevelBuffer) -> Int32Array:
        return self._cascade.find_accepted_windows(integrate_buffer(buffer))

    @cached_property
    def _rescaled_models(self) -> dict[int, tuple[Window, Cascade]]:
        """The window and the cascade for each offset of a level from its source level."""
        approximated = self.spec.schedule.approximated
        offsets = range(-(approximated // 2), ceil(approximated / 2) + 1)
        return {offset: self._rescale_model(offset) for offset in offsets}

    def _rescale_model(self, level_offset: int) -> tuple[Window, Cascade]:
        """Return the window and cascade that find, on level i, the objects of i + level_offset."""
        scale = self.spec.schedule.get_nominal_scale(level_offset)
        rows, columns = (max(round(side / scale), 1) for side in self.window.shape)
        height, width = (side / scale for side in self.window.object_size)
        window = replace(self.window, shape=(rows, columns), object_size=(height, width))
        rectangles = self._rescale_rectangles(scale, window.shape)
        coordinates = get_corner_coordinates(rectangles).reshape(3, len(self.trees), -1)
        thresholds = self._rescale_thresholds(scale, rectangles)
        integral_shape = (len(self.spec.channels.channels), rows + 1, columns + 1)
        return window, Cascade(self.trees, coordinates, thresholds, integral_shape, window.step)

    def _rescale_rectangles(self, scale: float, shape: Size) -> Int32Array:
        """Return each node's rectangle divided by `scale`, inside a window of `shape`."""
        rectangles = self._node_rectangles
        starts, stops = rectangles[:, TOP_LEFT], rectangles[:, BOTTOM_RIGHT]
        center_offsets = (starts + stops - self.window.shape) / 2 / scale
        sizes = np.clip(np.rint((stops - starts) / scale), 1, shape)
        starts = np.floor(center_offsets + (shape - sizes) / 2 + 0.5)
        starts = np.clip(starts, 0, shape - sizes)
        return np.column_stack([rectangles[:, CHANNEL], starts, starts + sizes]).astype(np.int32)

    def _rescale_thresholds(self, scale: float, rectangles: Int32Array) -> UInt16Array:
        """Return thresholds on the sums of `rectangles`, corrected by the channels' power law."""
        areas = compute_rectangle_areas(rectangles)
        if areas.max() > MAX_RECTANGLE_AREA:
            raise InputError(
                f"with {self.spec.schedule.approximated} approximated levels, a rescaled rectangle "
                f"has {areas.max()} cells; the limit is {MAX_RECTANGLE_AREA}"
            )
        channels = self.spec.channels
        lambdas = np.array([self.spec.lambdas[channel.group] for channel in channels.channels])
        zero_points = (-channels.lows / channels.steps)[rectangles[:, CHANNEL]]
        gains = scale ** lambdas[rectangles[:, CHANNEL]]
        # A mean is rounded down to a byte, so it exceeds threshold t from t + 1 on.
        min_means = self.trees.thresholds.ravel() + 1.0
        corrected_means = min_means + (min_means - zero_points) * (gains - 1)
        min_sums = np.ceil(np.where(min_means < 256, corrected_means, np.inf) * areas)
        thresholds: UInt16Array = np.clip(min_sums - 1, 0, 65535).astype(np.uint16)
        return thresholds.reshape(self.trees.thresholds.shape)

    def _scan_levels(self, pyramid: Pyramid) -> tuple[Int32Array, Float64Array]:
        if self.across_scale == "pyramid":
            return super()._scan_levels(pyramid)
        empty_result = (NO_WINDOWS, np.empty((0, 4)))
        windows, boxes = zip(empty_result, *self._scan_source_levels(pyramid), strict=True)
        return np.concatenate(windows), np.concatenate(boxes)

    def _scan_source_levels(self, pyramid: Pyramid) -> Iterator[tuple[Int32Array, Float64Array]]:
        """Yield the accepted windows and their boxes, from each rescaled model in turn."""
        levels_by_source: dict[int, list[Level]] = {}
        for level in self.spec.get_levels(pyramid.size, self._search_range):
            levels_by_source.setdefault(level.source_index, []).append(level)
        sources = {
            level.index: level for level in pyramid.levels if level.index in levels_by_source
        }
        max_rows = max(window.shape[0] for window, _ in self._rescaled_models.values())
        buffers = pyramid.iterate_level_buffers(tuple(sources.values()), self.window.pad, max_rows)
        for buffer in chain.from_iterable(map(LevelBuffer.split, buffers)):
            source_index = buffer.parts[0, PART_LEVEL]
            sums = integrate_buffer(buffer)
            for level in levels_by_source[source_index]:
                window, cascade = self._rescaled_models[level.index - level.source_index]
                windows = cascade.find_accepted_windows(sums)
                if len(windows):
                    boxes = window.compute_boxes(windows, (sources[source_index],), pyramid.size)
                    nearest = self.window.find_nearest_windows(boxes, level, pyramid.size)
                    windows[:, :WINDOW_MARGIN] = nearest
                    yield windows, boxes

    def to_arrays(self) -> tuple[dict[str, Any], dict[str, Array]]:
        settings, arrays = super().to_arrays()
        settings["across_scale"] = self.across_scale
        arrays["rectangles"] = self.rectangles
        return settings, arrays

    @classmethod
    def from_arrays(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, Array], **fields: Any
    ) -> Self:
        fields["rectangles"] = arrays["rectangles"]
        fields["across_scale"] = settings["across_scale"]
        return super().from_arrays(settings, arrays, **fields)
