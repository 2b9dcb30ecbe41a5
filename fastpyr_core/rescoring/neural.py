"""A second stage that scores each candidate's crop with a small quantized network."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf, sqrt
from typing import Any, ClassVar, Self

import numpy as np

from fastpyr.core.boxes.detections import Detections
from fastpyr.core.boxes.geometry import apply_box_deltas, reshape_keeping_area, set_box_aspect
from fastpyr.core.boxes.nms import Overlap, apply_nms, find_suppressors
from fastpyr.core.boxes.postprocessing import NmsSettings
from fastpyr.core.common.arrays import Array, Float64Array, Size, UInt8Array
from fastpyr.core.imaging.patches import extract_patches
from fastpyr.core.network.inference import run_network
from fastpyr.core.network.layers import Network
from fastpyr.core.rescoring.base import Rescorer, ScanSettings
from fastpyr.errors import InputError

OUTPUT_COUNT = 5  # a logit, then four box deltas
DELTA_UNIT = 0.2  # the box delta of an output of 1
_BOX_AREA_FRACTION = 0.5  # of a crop
_CROPS_PER_BATCH = 16
_DUPLICATE_IOU = 0.5
_MIN_SECOND_PASS_LOGIT = -2.0
_NMS_THRESHOLD = 0.8  # refined boxes of one object nearly coincide, so neighbors can stay


def compute_box_size(crop_size: Size, aspect: float) -> tuple[float, float]:
    """Return the height and width, in crop pixels, of the box at the center of a crop."""
    height = sqrt(_BOX_AREA_FRACTION * crop_size[0] * crop_size[1] / aspect)
    return height, height * aspect


def extract_crops(
    image: UInt8Array, boxes: Float64Array, crop_size: Size, box_size: tuple[float, float]
) -> UInt8Array:
    """Return (box, row, column, 3) crops, each scaled so that its box has `box_size`."""
    sides = boxes[:, 2:] * (crop_size[1] / box_size[1], crop_size[0] / box_size[0])
    regions = np.hstack([boxes[:, :2] + (boxes[:, 2:] - sides) / 2, sides])
    return np.ascontiguousarray(extract_patches(image, regions, crop_size).swapaxes(0, 1))


@dataclass(frozen=True, eq=False)
class NeuralRescorer(Rescorer):
    """A box's final score is its first-stage score plus `weight` times the network's logit."""

    kind: ClassVar[str] = "neural"

    network: Network
    aspect: float  # width over height of the candidates
    weight: float
    is_upright: bool  # whether refined boxes keep `aspect`

    def __post_init__(self) -> None:
        if not 1 / 256 <= self.aspect <= 256:
            raise InputError(f"the rescorer's aspect must be in [1/256, 256]; got {self.aspect!r}")
        if not 0 < self.weight < inf:
            raise InputError(f"the rescorer's weight must be positive; got {self.weight!r}")
        if (output_count := len(self.network.output_scales)) != OUTPUT_COUNT:
            raise InputError(f"the network must have {OUTPUT_COUNT} outputs; got {output_count}")

    @property
    def preserves_aspect(self) -> bool:
        return self.is_upright

    @property
    def min_box_height(self) -> float:
        return compute_box_size(self.network.input_size, self.aspect)[0]

    def select_candidates(self, candidates: Detections, settings: ScanSettings) -> Detections:
        """Keep few candidates per upright object. The first stage ranks other shapes poorly."""
        if not self.is_upright:
            return super().select_candidates(candidates, settings)
        unique = candidates[apply_nms(candidates.boxes, _DUPLICATE_IOU, Overlap.UNION)]
        leaders = find_suppressors(unique.boxes, settings.nms.threshold, settings.nms.overlap)
        return unique[unique.scores[leaders] - unique.scores <= settings.score_std]

    def adjust_nms(self, nms: NmsSettings) -> NmsSettings:
        return nms._replace(threshold=_NMS_THRESHOLD, overlap=Overlap.SMALLER)

    def score_boxes(
        self, image: UInt8Array, boxes: Float64Array
    ) -> tuple[Float64Array, Float64Array]:
        logits, refined = self._run_on_boxes(image, boxes)
        if self.is_upright:
            return self.weight * logits, set_box_aspect(refined, self.aspect)
        # A box of another shape moves far, so a second crop around its new position scores better.
        is_likely = logits > _MIN_SECOND_PASS_LOGIT
        centered = reshape_keeping_area(refined[is_likely], self.aspect)
        logits[is_likely], refined[is_likely] = self._run_on_boxes(image, centered)
        return self.weight * logits, refined

    def _run_on_boxes(
        self, image: UInt8Array, boxes: Float64Array
    ) -> tuple[Float64Array, Float64Array]:
        """Return the logits and the regressed boxes."""
        crop_size = self.network.input_size
        box_size = compute_box_size(crop_size, self.aspect)
        outputs = np.empty((len(boxes), OUTPUT_COUNT))
        for start in range(0, len(boxes), _CROPS_PER_BATCH):
            batch = slice(start, start + _CROPS_PER_BATCH)
            crops = extract_crops(image, boxes[batch], crop_size, box_size)
            outputs[batch] = run_network(self.network, crops)
        return outputs[:, 0], apply_box_deltas(boxes, DELTA_UNIT * outputs[:, 1:])

    def to_arrays(self) -> tuple[dict[str, Any], dict[str, Array]]:
        network, arrays = self.network.to_arrays()
        settings = {
            "network": network,
            "aspect": self.aspect,
            "weight": self.weight,
            "upright": self.is_upright,
        }
        return settings, arrays

    @classmethod
    def from_arrays(cls, settings: Mapping[str, Any], arrays: Mapping[str, Array]) -> Self:
        network = Network.from_arrays(settings["network"], arrays)
        return cls(network, settings["aspect"], settings["weight"], bool(settings["upright"]))
