"""The options of a neural rescorer's training."""

import os
from dataclasses import dataclass
from math import sqrt
from pathlib import Path
from typing import Any

from fastpyr.core.common.arrays import Size
from fastpyr.core.common.validation import check_integer
from fastpyr.errors import InputError

_CROP_AREA = 96 * 64  # pixels
_CROP_STEP = 16  # the backbone's stride
_MAX_CROP_SIDE = 256
_STEPS_PER_OBJECT = 5
_MIN_DEFAULT_STEPS = 1000
_MAX_DEFAULT_STEPS = 3500


@dataclass(frozen=True)
class NeuralConfig:
    """The options that `fastpyr.train` documents for the preset "neural"."""

    backbone: str = "mobilenetv4_conv_small.e2400_r224_in1k"
    backbone_weights: str | os.PathLike[str] | None = None
    backbone_blocks: int = 10
    crop_size: Size | None = None
    candidates: int = 100
    network_pool: int = 20_000
    network_steps: int | None = None
    network_batch: int = 64

    def __post_init__(self) -> None:
        check_integer("backbone_blocks", self.backbone_blocks, 1)
        check_integer("candidates", self.candidates, 1)
        check_integer("network_pool", self.network_pool, 100)
        if self.network_steps is not None:
            check_integer("network_steps", self.network_steps, 1)
        check_integer("network_batch", self.network_batch, 8)
        if self.crop_size is not None:
            if len(self.crop_size) != 2:
                raise InputError(f"crop_size must be a height and a width; got {self.crop_size!r}")
            for side in self.crop_size:
                check_integer("each side of crop_size", side, _CROP_STEP, _MAX_CROP_SIDE)

    def choose_crop_size(self, aspect: float) -> Size:
        """Return `crop_size`, or by default one that leaves even margins around the object."""
        if self.crop_size is not None:
            return self.crop_size[0], self.crop_size[1]
        crop_aspect = aspect**0.8
        height = sqrt(_CROP_AREA / crop_aspect)
        width = height * crop_aspect
        return _CROP_STEP * round(height / _CROP_STEP), _CROP_STEP * round(width / _CROP_STEP)

    def choose_step_count(self, object_count: int) -> int:
        """Return `network_steps`, or by default a count that grows with the labeled objects."""
        step_count = max(_STEPS_PER_OBJECT * object_count, _MIN_DEFAULT_STEPS)
        return self.network_steps or min(step_count, _MAX_DEFAULT_STEPS)

    def to_dict(self) -> dict[str, Any]:
        weights = self.backbone_weights
        return {
            "backbone": self.backbone,
            "backbone_weights": None if weights is None else Path(weights).name,
            "backbone_blocks": self.backbone_blocks,
            "crop_size": self.crop_size,
            "candidates": self.candidates,
            "network_pool": self.network_pool,
            "network_steps": self.network_steps,
            "network_batch": self.network_batch,
        }
