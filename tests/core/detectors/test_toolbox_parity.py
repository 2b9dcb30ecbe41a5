"""Imported ACF and LDCF models against the output of the toolbox that trained them."""

import numpy as np
import pytest

import fastpyr
from fastpyr.core.boxes.geometry import compute_iou
from fastpyr.core.pyramid.build import Pyramid

GOLDEN_NAMES = ["street_320x240", "odd_301x227"]
HEIGHT, SCORE = 3, 4  # columns of the toolbox's detections


def load_golden(data, name):
    directory = data / "golden"
    return fastpyr.read_image(directory / f"{name}.png"), np.load(directory / f"{name}.npz")


def load_toolbox_model(data, name, calibration=0):
    return fastpyr.load_model(data / "models" / "acf" / f"{name}Detector.mat", calibration)


def assert_same_windows(actual, expected):
    rows, expected_rows = np.nonzero(compute_iou(actual.boxes, expected[:, :SCORE]) > 0.9999)
    # Quantization to bytes changes the outcome of a few marginal windows.
    assert len(rows) >= 0.85 * max(len(actual), len(expected))
    errors = abs(actual.scores[rows] - expected[expected_rows, SCORE])
    assert errors.mean() < 0.04 * expected[:, SCORE].max()


@pytest.mark.parametrize("name", GOLDEN_NAMES)
@pytest.mark.parametrize(
    ("model_name", "calibration", "key"),
    [
        ("AcfInria", 0, "det_raw"),
        ("AcfInria", 0.01, "det_raw_cal01"),
        ("AcfCaltech+", 0, "caltech_det_raw"),
    ],
)
def test_acf_candidates_match_the_toolbox(data, name, model_name, calibration, key):
    rgb, arrays = load_golden(data, name)
    model = load_toolbox_model(data, model_name, calibration)
    candidates = model.find_candidates(Pyramid.from_image(rgb, model.spec, model.level_range))
    assert_same_windows(candidates, arrays[key])


@pytest.mark.parametrize("name", GOLDEN_NAMES)
def test_ldcf_candidates_match_the_toolbox_on_levels_of_even_size(data, name):
    """The toolbox stretches odd levels as it halves them, which moves windows by up to a cell."""
    rgb, arrays = load_golden(data, name)
    model = load_toolbox_model(data, "LdcfInria")
    pyramid = Pyramid.from_image(rgb, model.spec, model.level_range)
    heights = [100 / level.scale for level in pyramid.levels if not np.mod(level.shape, 2).any()]
    actual = model.find_candidates(pyramid)
    expected = arrays["ldcf_det_raw"]
    assert_same_windows(
        actual[np.isclose(actual.boxes[:, [HEIGHT]], heights).any(axis=1)],
        expected[np.isclose(expected[:, [HEIGHT]], heights).any(axis=1)],
    )


def test_detections_match_the_toolbox(data):
    rgb, arrays = load_golden(data, "street_320x240")
    actual = load_toolbox_model(data, "AcfInria", 0.01).detect(rgb)
    expected = arrays["det_nms_cal01"]
    assert len(actual) == len(expected)
    np.testing.assert_allclose(actual.boxes[:3], expected[:3, :SCORE], atol=1e-3)
