"""The ACF detector: boosted trees whose features are single cells of a window."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from fastpyr.core.common.arrays import Int32Array, UInt8Array
from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.core.detectors.boosted.window import Window
from fastpyr.core.pyramid.level_buffers import LevelBuffer
from fastpyr.core.pyramid.spec import PyramidSpec
from fastpyr.core.trees.cascade import Cascade


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class AcfDetector(BoostedDetector):
    """A feature index is a flat index into the window's (channel, y, x) cells."""

    kind: ClassVar[str] = "acf"
    features_are_window_cells: ClassVar[bool] = True

    @classmethod
    def create_untrained(
        cls, label: str, spec: PyramidSpec, window: Window, seed: int, **fields: Any
    ) -> Self:
        """Scan with crosstalk where levels are so cheap that a full scan would dominate."""
        window = replace(window, crosstalk=spec.reads_planes)
        return super().create_untrained(label, spec, window, seed, **fields)

    def compute_tree_inputs(self, cells: UInt8Array) -> UInt8Array:
        return cells.reshape(len(cells), self.feature_count)

    @cached_property
    def _cascade(self) -> Cascade:
        return self._build_grid_cascade(self.window.step)

    def scan_buffer(self, buffer: LevelBuffer) -> Int32Array:
        return self._cascade.find_accepted_windows(buffer)
