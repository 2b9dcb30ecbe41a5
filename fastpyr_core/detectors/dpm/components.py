"""A mixture component: a root filter, and deformable parts at twice its resolution."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from fastpyr.core.channels.fhog import MIRRORED_CHANNELS
from fastpyr.core.common.arrays import Array, Float32Array, Int32Array, Size
from fastpyr.errors import InputError

CHANNEL_COUNT = len(MIRRORED_CHANNELS)
MAX_DISPLACEMENT = 4  # cells by which a part may move from its anchor, in each direction
PART_SIZE = 6
MAX_ROOT_SIDE = 40  # cells; a filter's sum of byte products then fits in int32
MAX_PARTS = 32
VERTICAL, HORIZONTAL = range(2)  # the order of every axis pair

_MAX_MAGNITUDE = 1e6


def mirror_cells(cells: Array) -> Array:
    """Return (..., channel, y, x) features or weights as they are for the mirrored image."""
    return cells[..., MIRRORED_CHANNELS, :, ::-1]


@dataclass(frozen=True, eq=False)
class Component:
    """A part displaced by d along an axis costs `quadratic_costs * d**2 + linear_costs * d`."""

    root: Float32Array  # (channel, y, x)
    parts: Float32Array  # (part, channel, PART_SIZE, PART_SIZE)
    anchors: Int32Array  # (part, axis): from the root's corner, in the parts' cells
    quadratic_costs: Float32Array  # (part, axis)
    linear_costs: Float32Array  # (part, axis)
    biases: Float32Array  # for the finest octave of roots, then for the others

    def __post_init__(self) -> None:
        for field in fields(self):
            name = field.name
            values = getattr(self, name)
            if not (np.abs(values) < _MAX_MAGNITUDE).all():
                raise InputError(
                    f"a component's {name} must be finite, with magnitudes below {_MAX_MAGNITUDE:g}"
                )
            dtype = np.int32 if name == "anchors" else np.float32
            object.__setattr__(self, name, np.ascontiguousarray(values, dtype))
        self._check_shapes()

    def _check_shapes(self) -> None:
        if self.root.ndim != 3 or len(self.root) != CHANNEL_COUNT:
            raise InputError(
                f"a root must have shape ({CHANNEL_COUNT}, rows, columns); got {self.root.shape}"
            )
        if not 1 <= min(self.shape) <= max(self.shape) <= MAX_ROOT_SIDE:
            raise InputError(f"a root's sides must be 1 to {MAX_ROOT_SIDE} cells; got {self.shape}")
        part_count = len(self.parts)
        if part_count > MAX_PARTS:
            raise InputError(f"a component must have at most {MAX_PARTS} parts; got {part_count}")
        for name, shape, expected_shape in [
            ("parts", self.parts.shape, (part_count, CHANNEL_COUNT, PART_SIZE, PART_SIZE)),
            ("anchors", self.anchors.shape, (part_count, 2)),
            ("quadratic costs", self.quadratic_costs.shape, (part_count, 2)),
            ("linear costs", self.linear_costs.shape, (part_count, 2)),
            ("biases", self.biases.shape, (2,)),
        ]:
            if shape != expected_shape:
                raise InputError(
                    f"a component's {name} must have shape {expected_shape}; got {shape}"
                )
        max_distance = abs(self.anchors).max(initial=0)
        if max_distance > 2 * MAX_ROOT_SIDE:
            raise InputError(
                f"anchors must be within {2 * MAX_ROOT_SIDE} cells of the root; got {max_distance}"
            )

    def to_arrays(self, index: int) -> dict[str, Array]:
        """Return the arrays under the keys that model files use for component `index`."""
        return {
            f"root_{index}": self.root,
            f"parts_{index}": self.parts,
            f"anchors_{index}": self.anchors,
            f"squares_{index}": self.quadratic_costs,
            f"slopes_{index}": self.linear_costs,
            f"biases_{index}": self.biases,
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], index: int) -> Self:
        keys = ("root", "parts", "anchors", "squares", "slopes", "biases")
        return cls(*(arrays[f"{key}_{index}"] for key in keys))

    @classmethod
    def from_root(cls, root: Float32Array, bias: float = 0.0) -> Self:
        """Create a component with no parts."""
        parts = np.empty((0, CHANNEL_COUNT, PART_SIZE, PART_SIZE), np.float32)
        anchors = np.empty((0, 2), np.int32)
        costs = np.empty((0, 2), np.float32)
        return cls(root, parts, anchors, costs, costs, np.full(2, bias, np.float32))

    @property
    def shape(self) -> Size:
        """The root's rows and columns."""
        return self.root.shape[1], self.root.shape[2]

    def create_mirror(self) -> Self:
        """Return the component that detects the mirror image."""
        anchors = self.anchors.copy()
        anchors[:, HORIZONTAL] = 2 * self.shape[HORIZONTAL] - PART_SIZE - anchors[:, HORIZONTAL]
        linear_costs = self.linear_costs.copy()
        linear_costs[:, HORIZONTAL] *= -1
        root, parts = mirror_cells(self.root), mirror_cells(self.parts)
        return type(self)(root, parts, anchors, self.quadratic_costs, linear_costs, self.biases)

    def compute_deformation_costs(self) -> Float32Array:
        """Return the cost of each allowed displacement, as (part, axis, displacement)."""
        distances = np.arange(-MAX_DISPLACEMENT, MAX_DISPLACEMENT + 1, dtype=np.float32)
        return (
            self.quadratic_costs[..., None] * distances**2
            + self.linear_costs[..., None] * distances
        )
