"""Hard negative mining in memory, for training: one pass over a list of images."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.detections import Detections
from fastpyr.core.detectors.base import Detector
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.training.hard_negatives import (
    DEFAULT_MAX_OVERLAP,
    DEFAULT_PER_IMAGE,
    Negatives,
    NegativeSelector,
    TopKNegatives,
)
from fastpyr.flows.training.passes import ImageFunction, ImagePass, PassRequest
from fastpyr.storage.io.refs import ImageRef


async def mine_hard_negatives(
    model: Detector,
    refs: Sequence[ImageRef],
    top: int,
    annotations: Sequence[Annotations | None] | None = None,
    per_image: int = DEFAULT_PER_IMAGE,
    overlap: float = DEFAULT_MAX_OVERLAP,
) -> Negatives:
    """Return the `top` highest-scoring negatives. Their `images` are indices into `refs`.

    `annotations` has an entry for each image; None means that it has no objects. Each task gets
    the running minimum score, so workers extract only features that can enter the result.
    """
    top_negatives = TopKNegatives(top)

    def get_arguments(index: int) -> tuple[int, Annotations | None, float]:
        return index, annotations[index] if annotations else None, top_negatives.min_score

    def add_result(index: int, negatives: Negatives | None) -> None:
        if negatives is not None:
            top_negatives.add(negatives)

    mine = partial(_mine_image, NegativeSelector(top, per_image, overlap))
    function = ImageFunction(mine, model, needs_candidates=True)
    await PassRequest([ImagePass(function, refs, get_arguments, add_result)])
    return top_negatives.select_top()


def _mine_image(
    selector: NegativeSelector,
    model: Detector,
    pyramid: Pyramid,
    candidates: Detections,
    image_index: int,
    annotations: Annotations | None,
    min_score: float,
) -> Negatives | None:
    detections = selector.select_negatives(model.finish_scan(pyramid, candidates), annotations)
    detections = detections[detections.scores >= np.float32(min_score)]
    if not len(detections):
        return None
    return Negatives(
        np.full(len(detections), image_index),
        detections.scores,
        detections.boxes,
        detections.windows,
        model.extract_features(pyramid, detections.windows),
    )
