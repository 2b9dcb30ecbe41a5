"""The LDCF detector: boosted trees on locally decorrelated channels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from fastpyr.core.common.arrays import Array, Int32Array, UInt8Array
from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.core.detectors.boosted.decorrelation import (
    FILTER_BORDER,
    FILTER_COUNT,
    FILTER_SIZE,
    Decorrelation,
)
from fastpyr.core.detectors.boosted.window import Window
from fastpyr.core.pyramid.level_buffers import LevelBuffer
from fastpyr.core.pyramid.spec import PyramidSpec
from fastpyr.core.trees.cascade import Cascade
from fastpyr.errors import InputError

# Multiplies a window's level, y, x and margin, from filtered cells to the pyramid's cells.
_TO_PYRAMID_CELLS = np.array([1, 2, 2, 1], np.int32)


def add_filter_border(window: Window) -> Window:
    """Enlarge `window` by the surrounding cells that the filters read."""
    rows, columns = window.shape
    pad_rows, pad_columns = window.pad
    shape = (rows + 2 * FILTER_BORDER, columns + 2 * FILTER_BORDER)
    return replace(window, shape=shape, pad=(pad_rows + FILTER_BORDER, pad_columns + FILTER_BORDER))


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class LdcfDetector(BoostedDetector):
    """`window` is in pyramid cells, border included. Filtered cells have half the resolution."""

    kind: ClassVar[str] = "ldcf"

    decorrelation: Decorrelation

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window.step % 2:
            raise InputError(f"an LDCF window's step must be even; got {self.window.step}")
        channel_count = self.feature_shape[0]
        filtered_count = self.decorrelation.filters.shape[1]
        if filtered_count != channel_count:
            raise InputError(
                f"an LDCF model needs filters for {channel_count} channels; got {filtered_count}"
            )

    @classmethod
    def create_untrained(
        cls, label: str, spec: PyramidSpec, window: Window, seed: int, **fields: Any
    ) -> Self:
        shape = (FILTER_COUNT, len(spec.channels.channels))
        filters = np.zeros((*shape, FILTER_SIZE, FILTER_SIZE))
        fields["decorrelation"] = Decorrelation(filters, np.resize([0.0, 1.0], (*shape, 2)))
        rows, columns = window.shape
        even_window = replace(window, shape=(rows // 2 * 2, columns // 2 * 2), step=2)
        return super().create_untrained(label, spec, add_filter_border(even_window), seed, **fields)

    def fit_feature_transform(self, positives: UInt8Array) -> Self:
        return replace(self, decorrelation=Decorrelation.fit(positives))

    @property
    def input_shape(self) -> tuple[int, int, int]:
        channels, rows, columns = self.feature_shape
        return FILTER_COUNT * channels, rows // 2 - FILTER_BORDER, columns // 2 - FILTER_BORDER

    def compute_tree_inputs(self, cells: UInt8Array) -> UInt8Array:
        return self.decorrelation.filter_windows(cells).reshape(len(cells), self.feature_count)

    @cached_property
    def _cascade(self) -> Cascade:
        return self._build_grid_cascade(self.window.step // 2)

    def scan_buffer(self, buffer: LevelBuffer) -> Int32Array:
        filtered = self.decorrelation.filter_buffer(buffer)
        return self._cascade.find_accepted_windows(filtered) * _TO_PYRAMID_CELLS

    def to_arrays(self) -> tuple[dict[str, Any], dict[str, Array]]:
        settings, arrays = super().to_arrays()
        arrays["filters"] = self.decorrelation.filters
        arrays["ranges"] = self.decorrelation.ranges
        return settings, arrays

    @classmethod
    def from_arrays(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, Array], **fields: Any
    ) -> Self:
        decorrelation = Decorrelation(arrays["filters"], arrays["ranges"])
        return super().from_arrays(settings, arrays, decorrelation=decorrelation, **fields)
