"""The geometry of a rigid sliding window."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import inf
from numbers import Integral
from typing import Any, Self

import numpy as np

from fastpyr.core.boxes.detections import WINDOW_LEVEL, WINDOW_X, WINDOW_Y
from fastpyr.core.boxes.geometry import HEIGHT, WIDTH, X, Y
from fastpyr.core.common.arrays import Float64Array, Int32Array, Size, UInt8Array
from fastpyr.core.kernels.compilation import kernel
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.spec import Level
from fastpyr.errors import InputError

MAX_WINDOW_SIDE = 256  # cells

# A level's geometry, in image pixels: the box of its window (0, 0), then the size of a cell.
_STRIDE_X, _STRIDE_Y = HEIGHT + 1, HEIGHT + 2


@dataclass(frozen=True)
class Window:
    """A window of cells, with the object at its center. Pairs are (vertical, horizontal)."""

    shape: Size  # in cells
    object_size: tuple[float, float]  # in pixels
    pad: Size  # cells added around each level, to detect objects at the border
    step: int = 1  # cells between adjacent windows
    overhang: int = 0  # cells by which the object may be larger than the image
    crosstalk: bool = False  # whether the scan skips windows next to early rejections

    def __post_init__(self) -> None:
        for side, pad in zip(self.shape, self.pad, strict=True):
            _check_cell_count("side", side, 1, MAX_WINDOW_SIDE)
            _check_cell_count("padding", pad, 0, side - 1)
        _check_cell_count("step", self.step, 1, MAX_WINDOW_SIDE)
        _check_cell_count("overhang", self.overhang, 0, MAX_WINDOW_SIDE)
        if self.crosstalk not in (True, False) or (self.crosstalk and self.step != 1):
            raise InputError(
                "a window's crosstalk must be False, or True with a step of 1; "
                f"got {self.crosstalk!r} with step {self.step}"
            )
        if not all(1 <= side < inf for side in self.object_size):
            raise InputError(
                f"a window's object_size must be finite and at least 1; got {self.object_size}"
            )

    def to_dict(self) -> dict[str, Any]:
        record = {
            "shape": self.shape,
            "object_size": self.object_size,
            "pad": self.pad,
            "step": self.step,
            "overhang": self.overhang,
        }
        return record | {"crosstalk": True} if self.crosstalk else record

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        rows, columns = settings["shape"]
        height, width = settings["object_size"]
        pad_rows, pad_columns = settings["pad"]
        return cls(
            shape=(rows, columns),
            object_size=(height, width),
            pad=(pad_rows, pad_columns),
            step=settings["step"],
            overhang=settings["overhang"],
            crosstalk=settings.get("crosstalk", False),
        )

    @property
    def scan_rows(self) -> int:
        """The number of consecutive rows that decide whether the scan accepts a window."""
        return self.shape[0] + self.crosstalk

    @property
    def aspect(self) -> float:
        height, width = self.object_size
        return width / height

    def compute_boxes(
        self, windows: Int32Array, levels: tuple[Level, ...], image_size: Size
    ) -> Float64Array:
        """Return the object's box for each level, y and x of a window on the padded level."""
        boxes = np.empty((len(windows), 4))
        if len(windows):
            geometry = _compute_level_geometry(self, levels, image_size)
            _fill_boxes(np.ascontiguousarray(windows), levels[0].index, geometry, boxes)
        return boxes

    def find_nearest_windows(
        self, boxes: Float64Array, level: Level, image_size: Size
    ) -> Int32Array:
        """Return the level, y and x of the window whose center is nearest to each box's."""
        centers_xy = boxes[:, :2] + boxes[:, 2:] / 2
        centers = centers_xy[:, ::-1] / level.get_stride(image_size)
        corners = np.floor(centers - np.divide(self.shape, 2) + self.pad + 0.5)
        max_corner = np.maximum(np.add(level.shape, np.multiply(self.pad, 2)) - self.shape, 0)
        level_indices = np.full(len(boxes), level.index)
        return np.column_stack([level_indices, np.clip(corners, 0, max_corner)]).astype(np.int32)

    def extract_cells(self, pyramid: Pyramid, windows: Int32Array) -> UInt8Array:
        """Return the cells of each window, as (window, channel, y, x)."""
        height, width = self.shape
        channel_count = len(pyramid.spec.channels.channels)
        cells = np.empty((len(windows), channel_count, height, width), np.uint8)
        level_indices = windows[:, WINDOW_LEVEL]
        levels = tuple(pyramid.get_level(index) for index in np.unique(level_indices))
        for buffer in pyramid.iterate_level_buffers(levels, self.pad, height):
            for part, (level_index, top, rows, *_) in enumerate(buffer.parts.tolist()):
                values = buffer.get_values(part)
                ys = windows[:, WINDOW_Y] - top
                is_inside = (level_indices == level_index) & (ys >= 0) & (ys + height <= rows)
                for row in np.flatnonzero(is_inside):
                    y, x = ys[row], windows[row, WINDOW_X]
                    cells[row] = values[:, y : y + height, x : x + width]
        return cells


def _check_cell_count(name: str, value: int, minimum: int, maximum: int) -> None:
    if not (isinstance(value, Integral) and minimum <= value <= maximum):
        raise InputError(
            f"a window's {name} must be at least {minimum} and at most {maximum} cells, "
            f"as an integer; got {value!r}"
        )


@kernel
def _fill_boxes(
    windows: Int32Array, first_level: int, geometry: Float64Array, boxes: Float64Array
) -> None:
    for row in range(len(windows)):
        level = geometry[windows[row, WINDOW_LEVEL] - first_level]
        boxes[row, X] = level[X] + windows[row, WINDOW_X] * level[_STRIDE_X]
        boxes[row, Y] = level[Y] + windows[row, WINDOW_Y] * level[_STRIDE_Y]
        boxes[row, WIDTH] = level[WIDTH]
        boxes[row, HEIGHT] = level[HEIGHT]


@lru_cache(maxsize=256)
def _compute_level_geometry(
    window: Window, levels: tuple[Level, ...], image_size: Size
) -> Float64Array:
    height, width = window.object_size
    geometry = np.zeros((levels[-1].index - levels[0].index + 1, 6))
    for level in levels:
        stride_y, stride_x = level.get_stride(image_size)
        top = (window.shape[0] - height / level.cell) / 2 - window.pad[0]
        left = (window.shape[1] - width / level.cell) / 2 - window.pad[1]
        box = (left * stride_x, top * stride_y, width / level.scale, height / level.scale)
        geometry[level.index - levels[0].index] = (*box, stride_x, stride_y)
    return geometry
