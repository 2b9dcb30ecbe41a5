"""Options after the second stage are kept only where the validation set gains from them."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import fastpyr
from fastpyr.cluster.runner import connect
from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.boxes.detections import Detections
from fastpyr.core.detectors.boosted.acf import AcfDetector
from fastpyr.core.rescoring.base import Rescorer
from fastpyr.flows.training.base import FirstStage
from fastpyr.flows.training.data import Example, TrainingData
from fastpyr.flows.training.passes import run_passes
from fastpyr.flows.training.postprocessing import choose_postprocessing
from fastpyr.storage.io.refs import ImageRef

SIZE = (200, 300)
OBJECT = [20, 20, 40, 40]
HUGE_BOX = [100, 70, 120, 120]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ScriptedDetector(AcfDetector):
    boxes: np.ndarray

    def find_candidates(self, pyramid):
        scores = np.linspace(2, 1, len(self.boxes), dtype=np.float32)
        return Detections(self.label, self.boxes, scores, np.zeros((len(scores), 3), np.int32))


class IdentityRescorer(Rescorer):
    to_arrays = from_arrays = None

    def select_candidates(self, candidates, settings):
        return candidates

    def score_boxes(self, image, boxes):
        return np.zeros(len(boxes)), boxes


@pytest.fixture
def choose(tmp_path):
    Image.new("RGB", SIZE[::-1]).save(tmp_path / "a.png")
    ref = ImageRef("a.png", str(tmp_path / "a.png"), size=SIZE)
    bundled = fastpyr.load_model("pedestrian-fast")

    def choose(labels, candidates, other_size=SIZE):
        model = ScriptedDetector(
            label="cell",
            spec=bundled.spec,
            window=bundled.window,
            trees=bundled.trees,
            score_std=1.0,
            voting=False,
            rescorer=IdentityRescorer(),
            boxes=np.array(candidates, float),
        )
        example = Example(ref, ref, Annotations.from_boxes(labels), True)
        other_example = example._replace(ref=ref._replace(size=other_size))
        training_data = TrainingData("cell", [example] * 30 + [other_example])
        stage = FirstStage(model, None, training_data, replace(training_data, examples=[example]))
        session = SimpleNamespace(log_message=print)
        with connect(workers=1) as runner:
            return run_passes(runner, choose_postprocessing(session, model, stage))

    return choose


def test_options_without_a_gain_are_not_set(choose):
    model, validation = choose([OBJECT], [OBJECT, HUGE_BOX])
    assert (model.nms_iou, model.size_prior, validation.average_precision) == (None, None, 1)


def test_overlapping_objects_get_iou_suppression(choose):
    neighbor = [20, 35, 40, 36]  # 69% of it is inside OBJECT, at an IoU of 0.49
    model, validation = choose([OBJECT, neighbor], [OBJECT, neighbor])
    assert (model.nms_iou, validation.average_precision) == (0.5, 1)


@pytest.mark.parametrize(("other_size", "expected_ap"), [(SIZE, 1), ((201, 300), 0.5)])
def test_size_prior_needs_images_of_one_size(choose, other_size, expected_ap):
    model, validation = choose([OBJECT], [HUGE_BOX, OBJECT], other_size)
    assert validation.average_precision == expected_ap
    assert (model.size_prior is not None) == (other_size == SIZE)


@pytest.mark.parametrize(("left", "clips_boxes"), [(0, True), (-10, False)])
def test_boxes_are_clipped_only_if_the_labels_are(choose, left, clips_boxes):
    model, _ = choose([[left, 20, 40, 40]], [OBJECT])
    assert model.clips_boxes == clips_boxes
