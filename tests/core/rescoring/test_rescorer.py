"""How `Detector.scan` applies a rescorer."""

from dataclasses import replace

import numpy as np
import pytest

from fastpyr.core.boxes.detections import Detections
from fastpyr.core.boxes.nms import Overlap
from fastpyr.core.boxes.postprocessing import NmsSettings
from fastpyr.core.imaging.image_source import RgbImage
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.rescoring.base import ScanSettings
from tests.helpers.core_references import generate_texture
from tests.helpers.part_models import make_random_part_model
from tests.helpers.random_models import make_random_model
from tests.helpers.toy_models import CenterColorRescorer

SETTINGS = ScanSettings(NmsSettings(0.65, Overlap.SMALLER), score_std=0.0, threshold=-np.inf)


def make_disjoint_candidates(count):
    boxes = np.column_stack([np.arange(count), np.zeros(count), np.ones((count, 2))])
    return Detections("", boxes, np.zeros(count, np.float32), np.zeros((count, 3), np.int32))


@pytest.mark.parametrize("kind", ["acf", "icf", "ldcf", "dpm"])
def test_threshold_applies_to_final_scores(kind):
    model = make_random_part_model() if kind == "dpm" else make_random_model(kind, 2, 5, (6, 4), 1)
    image = generate_texture(90, 90)
    image[..., 0] = 100
    rescorer = CenterColorRescorer(np.array([10.0, 0, 0]))
    assert not len(replace(model, threshold=500.0).detect(image))
    detections = replace(model, threshold=500.0, rescorer=rescorer).detect(image)
    assert detections.scores[0] == pytest.approx(model.detect(image).scores[0] + 1000, abs=1e-3)
    assert (detections.parts is not None) == model.has_parts


def test_rescore_sorts_candidates_across_batches():
    count = 1500
    image = np.random.default_rng(0).integers(0, 256, (1, count, 3), np.uint8)
    rescorer = CenterColorRescorer(np.array([1.0, 0, 0]))
    rescored = rescorer.rescore(make_disjoint_candidates(count), lambda: RgbImage(image), SETTINGS)
    expected_order = np.argsort(-image[0, :, 0].astype(int), kind="stable")
    assert rescored.boxes[:, 0].tolist() == expected_order.tolist()
    assert rescored.scores.tolist() == image[0, expected_order, 0].tolist()


def test_rescore_reads_no_pixels_without_candidates():
    rescorer = CenterColorRescorer(np.zeros(3))
    assert not len(rescorer.rescore(make_disjoint_candidates(0), pytest.fail, SETTINGS))


def test_each_box_is_scored_at_its_own_reduction():
    class HeightRescorer(CenterColorRescorer):
        min_box_height = 10

        def score_boxes(self, image, boxes):
            return np.full(len(boxes), float(len(image))), boxes + 1

    boxes = np.array([[200 * index, 8, 4, height] for index, height in enumerate([5, 19, 20, 85])])
    candidates = replace(make_disjoint_candidates(4), boxes=boxes.astype(float))
    image = RgbImage(np.zeros((96, 800, 3), np.uint8))
    rescored = HeightRescorer(np.zeros(3)).rescore(candidates, lambda: image, SETTINGS)
    assert rescored.scores.tolist() == [96, 96, 48, 12]
    assert (rescored.boxes - boxes).tolist() == [[reduction] * 4 for reduction in (1, 1, 2, 8)]


def test_rescorer_can_replace_the_nms_settings():
    class UnsuppressedRescorer(CenterColorRescorer):
        def adjust_nms(self, nms):
            return NmsSettings(1.0, Overlap.UNION)

    model = make_random_model("acf", 2, 5, (6, 4), 1)
    default_count, unsuppressed_count = (
        len(replace(model, rescorer=rescorer_class(np.zeros(3))).detect(generate_texture(90, 90)))
        for rescorer_class in (CenterColorRescorer, UnsuppressedRescorer)
    )
    assert 0 < default_count < unsuppressed_count


def test_voting_can_be_disabled_with_a_rescorer():
    image = generate_texture(90, 90)
    rescorer = CenterColorRescorer(np.zeros(3))
    model = replace(make_random_model("acf", 2, 5, (16, 12), 1), score_std=1.0, rescorer=rescorer)
    candidates = model.find_candidates(Pyramid.from_image(image, model.spec, model.level_range))
    candidate_boxes = set(map(tuple, candidates.boxes))
    with_voting = model.detect(image)
    without_voting = replace(model, voting=False).detect(image)
    assert set(map(tuple, without_voting.boxes)) <= candidate_boxes
    assert not set(map(tuple, with_voting.boxes)) <= candidate_boxes
    assert len(without_voting) == len(with_voting)
