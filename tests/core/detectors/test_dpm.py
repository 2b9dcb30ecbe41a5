"""Scoring with part models."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from numba.core.codegen import get_host_cpu_features
from PIL import Image

import fastpyr
from fastpyr.core.boxes.geometry import compute_iou
from fastpyr.core.detectors.dpm import packed_levels
from fastpyr.core.metrics.curves import Curve
from fastpyr.core.metrics.matching import MatchingRule, match_images
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.errors import InputError
from fastpyr.storage.labels.read import read_labels
from tests.helpers.core_references import generate_texture
from tests.helpers.part_models import compute_reference_scores, make_random_part_model
from tests.helpers.processes import run_python


def load_voc_model(data, name):
    return fastpyr.load_model(data / "models" / "dpm" / f"{name}_final.mat")


@pytest.fixture(scope="module")
def car(data):
    return load_voc_model(data, "car")


@pytest.fixture(scope="module")
def photo(data):
    return fastpyr.read_image(data / "golden" / "car.png")


def test_detections_match_voc_release(data, car, photo):
    golden = np.load(data / "golden" / "car.npz")
    detections = car.to_exact().detect(photo)
    assert car.threshold == pytest.approx(golden["threshold"])
    assert detections.scores == pytest.approx(golden["scores"], abs=0.003)
    assert detections.boxes == pytest.approx(golden["boxes"], abs=1e-4)
    assert detections.parts == pytest.approx(golden["part_boxes"][:, 1:], abs=1e-4)
    assert np.array_equal(detections.windows[:, 3], golden["components"])
    assert np.array_equal(detections.windows[:, :3] + [10, *golden["pad"] + 1], golden["positions"])


@pytest.mark.parametrize(
    ("shapes", "part_count", "size", "level_index"),
    [
        (((4, 7), (8, 5)), 3, (70, 150), 0),
        (((3, 18),), 2, (100, 90), 11),
        (((1, 1), (5, 2)), 0, (60, 60), 3),
        (((4, 3),), 1, (1100, 30), 0),
    ],
    ids=["mixed", "wide", "no parts", "two bands"],
)
def test_root_scores_match_the_reference(shapes, part_count, size, level_index):
    model = make_random_part_model(shapes, part_count)
    pyramid = Pyramid.from_image(generate_texture(*size), model.spec, model.level_range)
    expected = compute_reference_scores(model, pyramid, level_index)
    best_scores = {}
    for (y, x, _), score in expected.items():
        best_scores[y, x] = max(best_scores.get((y, x), -np.inf), score)
    roots, scores = model.score_level(pyramid, level_index)
    assert roots[:, 1:3].tolist() == sorted(map(list, best_scores))
    assert scores == pytest.approx([best_scores[y, x] for y, x in sorted(best_scores)], abs=0.01)
    assert scores == pytest.approx([expected[tuple(root[1:])] for root in roots.tolist()], abs=0.01)


def test_cascade_preserves_scores_and_most_windows_above_its_threshold(data, car):
    retained_count = expected_count = accepted_root_count = 0
    for path in sorted((data / "voc2007" / "train" / "images").iterdir())[::100]:
        pyramid = Pyramid.from_image(fastpyr.read_image(path), car.spec, car.level_range)
        exhaustive = replace(car, cascade_threshold=-np.inf).scan(pyramid)
        expected_scores = dict(zip(map(bytes, exhaustive.windows), exhaustive.scores, strict=True))
        detections = car.scan(pyramid)
        for window, score in zip(map(bytes, detections.windows), detections.scores, strict=True):
            if window in expected_scores:
                assert score == expected_scores[window]
                retained_count += score > car.cascade_threshold
        expected_count += np.count_nonzero(exhaustive.scores > car.cascade_threshold)
        accepted_root_count += len(car.configured(threshold="none").score_level(pyramid, 0)[0])
    assert expected_count > 30
    assert retained_count > 0.8 * expected_count
    assert accepted_root_count < 2000  # of 40,000 positions


def test_calibration_makes_the_cascade_accept_more_roots():
    model = make_random_part_model(cascade_threshold=0.3)
    pyramid = Pyramid.from_image(generate_texture(150, 150), model.spec, model.level_range)
    counts = [
        len(model.configured(calibration=calibration).score_level(pyramid, 0)[0])
        for calibration in (-0.3, 0, 0.3)
    ]
    assert counts[0] < counts[1] < counts[2]


def test_bus_model_ap_is_near_that_of_voc_release(data):
    directory = data / "voc2007" / "test"
    model = load_voc_model(data, "bus")
    names = sorted(path.name for path in (directory / "images").iterdir())
    objects = (
        read_labels(directory / "labels.json")
        .match_images(dict.fromkeys(names))
        .group_by_image("bus")
    )
    detections = [model.detect(fastpyr.read_image(directory / "images" / name)) for name in names]
    matches = match_images(detections, [objects[name] for name in names], rule=MatchingRule.VOC)
    assert (
        Curve.from_matches(matches).compute_ap_11_point() > 0.53 - 0.041
    )  # the paper's loss on this class


def test_height_range_selects_levels(car, photo):
    small_photo = np.array(Image.fromarray(photo).resize((60, 45)))
    expected = car.detect(photo).boxes[:1] / 4
    assert compute_iou(car.configured(min_height=20).detect(small_photo).boxes[:1], expected) > 0.6
    assert (
        not len(car.detect(small_photo))
        or compute_iou(car.detect(small_photo).boxes[:1], expected) < 0.6
    )
    bounded = car.configured(threshold="none", exact=True, min_height=60, max_height=70)
    assert set(bounded.detect(photo).windows[:, 0]) <= set(range(3, 12))
    with pytest.raises(InputError, match="min_height"):
        car.configured(min_height=2)


@pytest.mark.parametrize("size", [(1, 1), (21, 500), (500, 3)])
def test_image_without_cells_has_no_detections(size):
    detections = make_random_part_model().detect(generate_texture(*size))
    assert (detections.boxes.shape, detections.parts.shape) == ((0, 4), (0, 3, 4))


def test_uncached_levels_give_equal_detections_in_bounded_memory(monkeypatch):
    model = make_random_part_model(part_count=1, threshold=0.1, cascade_threshold=0.1)
    rgb = generate_texture(1100, 600)
    expected = model.detect(rgb)
    monkeypatch.setattr(packed_levels, "_MAX_CACHED_PIXELS", 0)
    tracemalloc.start()
    detections = model.detect(rgb)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(expected)
    assert np.array_equal(detections.windows, expected.windows)
    levels = model.spec.get_levels(rgb.shape[:2], model.level_range)
    assert peak_bytes < sum(32 * np.prod(level.shape) for level in levels)


@pytest.mark.parametrize(
    "environment",
    [
        {"NUMBA_BOUNDSCHECK": "1"},
        {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2"},
    ],
    ids=["checked", "haswell"],
)
def test_other_compilation_targets_give_the_same_bytes(environment):
    if "+avx2" not in get_host_cpu_features():
        pytest.skip("this CPU lacks AVX2")
    native, other = (
        run_python("-m", "tests.helpers.part_models", **variables)
        for variables in ({}, environment)
    )
    assert other.returncode == 0, other.stderr
    assert other.stdout == native.stdout
