"""The boosted-tree detectors against slow references, and their options."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import signal

import fastpyr
from fastpyr.core.boxes.geometry import compute_iou
from fastpyr.core.detectors.boosted.decorrelation import Decorrelation
from fastpyr.core.detectors.boosted.icf import IcfDetector
from fastpyr.core.pyramid import build
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.errors import InputError
from tests.helpers import core_references as reference
from tests.helpers.core_references import generate_texture
from tests.helpers.random_models import draw_labeled_scene, make_random_model


@pytest.fixture(scope="module")
def model():
    """A trained ACF model with no second stage, voting, overhang or threshold."""
    bundled = fastpyr.load_model("pedestrian").configured(threshold="none")
    return replace(bundled, rescorer=None, voting=False, window=replace(bundled.window, overhang=0))


@pytest.fixture(scope="module")
def scene():
    image, _ = draw_labeled_scene()
    return image


def assert_same_detections(actual, expected):
    assert len(expected)
    np.testing.assert_array_equal(actual.boxes, expected.boxes)
    np.testing.assert_array_equal(actual.scores, expected.scores)


def test_decorrelation_matches_the_reference():
    cells = np.array(
        [fastpyr.pyramid(generate_texture(40, 300, seed)).values(0) for seed in range(3)]
    )
    decorrelation = Decorrelation.fit(cells)
    components = decorrelation.filters[:, 3].reshape(4, 25)
    np.testing.assert_allclose(components @ components.T, np.eye(4), atol=0.01)
    filtered = decorrelation.filter_windows(cells[:1])[0]
    for index, channel in np.ndindex(4, 10):
        weights = decorrelation.filters[index, channel]
        responses = signal.correlate2d(cells[0, channel], weights, "valid")
        pooled = responses[:, :70].reshape(3, 2, 35, 2).mean(axis=(1, 3))
        low, high = decorrelation.ranges[index, channel]
        expected = ((pooled - low) / (high - low) * 255).clip(0, 255)
        assert abs(filtered[10 * index + channel] - expected).max() < 2


@pytest.mark.parametrize(
    ("kind", "depth"), [("acf", 1), ("acf", 2), ("acf", 5), ("acf", 7), ("icf", 2), ("icf", 6)]
)
@given(
    image_size=st.tuples(st.integers(1, 70), st.integers(1, 110)),
    window_shape=st.tuples(st.integers(2, 5), st.integers(2, 19)),
    tree_count=st.sampled_from([1, 33, 150]),
    step=st.integers(1, 3),
)
def test_candidates_match_the_reference(kind, depth, image_size, window_shape, tree_count, step):
    model = make_random_model(kind, depth, tree_count, window_shape, step)
    pyramid = Pyramid.from_image(generate_texture(*image_size), model.spec, model.level_range)
    candidates = model.find_candidates(pyramid)
    scores = dict(zip(map(tuple, candidates.windows.tolist()), candidates.scores, strict=True))
    assert len(scores) == len(candidates)
    tolerance = tree_count * model.trees.quantization_step
    assert scores == pytest.approx(reference.scan_pyramid(model, pyramid), abs=tolerance)


@pytest.mark.parametrize("kind", ["acf", "icf", "ldcf"])
def test_extracted_features_reproduce_the_scores(kind):
    model = make_random_model(kind, 2, 33, (6, 4), 1)
    pyramid = Pyramid.from_image(generate_texture(90, 90), model.spec, model.level_range)
    detections = model.scan(pyramid)
    scores = model.trees.compute_scores(
        model.compute_tree_inputs(model.extract_features(pyramid, detections.windows))
    )
    assert len(detections)
    np.testing.assert_allclose(scores, detections.scores, atol=0.1)


def test_rectangle_means_match_the_reference():
    model = make_random_model("icf", 2, 1, (12, 40), 1)
    cells = np.random.default_rng(0).integers(200, 256, (9, *model.feature_shape), np.uint8)
    assert (model.compute_tree_inputs(cells) == reference.compute_features(model, cells)).all()


def test_rescaled_icf_detects_the_objects_of_a_rescaled_pyramid(model, scene):
    """An ACF model is an ICF model whose rectangles are single cells."""
    channel, y, x = np.unravel_index(np.arange(model.feature_count), model.feature_shape)
    rectangles = np.column_stack([channel, y, x, y + 1, x + 1]).astype(np.int32)
    icf = IcfDetector(
        label="", spec=model.spec, window=model.window, trees=model.trees, rectangles=rectangles
    )
    expected = icf.detect(scene)
    assert_same_detections(expected, model.detect(scene))
    actual = replace(icf, across_scale="detector").detect(scene)
    assert (compute_iou(expected.boxes[:2], actual.boxes[:3]).max(axis=1) > 0.75).all()
    assert (actual.scores[:2] > expected.scores[1] / 2).all()


@pytest.mark.parametrize("kind", ["acf", "ldcf"])
def test_banded_scan_equals_whole_scan(kind, model, scene, monkeypatch):
    if kind == "ldcf":
        model = make_random_model(kind, 2, 150, (12, 6), 1)
    image = np.tile(scene[:, :160], (3, 1, 1))
    whole = Pyramid.from_image(image, model.spec, model.level_range)
    expected = model.find_candidates(whole)
    monkeypatch.setattr(build, "MAX_UNBANDED_PIXELS", 0)
    monkeypatch.setattr(build, "RENDER_BAND_ROWS", 21)
    banded = Pyramid.from_image(image, model.spec, model.level_range)
    assert_same_detections(model.find_candidates(banded), expected)
    assert (
        model.extract_features(banded, expected.windows)
        == model.extract_features(whole, expected.windows)
    ).all()


def test_banded_scan_memory_is_independent_of_image_height(model, scene, monkeypatch):
    monkeypatch.setattr(build, "MAX_UNBANDED_PIXELS", 0)
    peak_bytes = []
    for repeat_count in 8, 8, 32:  # the first run allocates the scratch buffers
        image = np.tile(scene[:, :16], (repeat_count, 160, 1))
        tracemalloc.start()
        model.detect(image)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[2] - peak_bytes[1] < image.nbytes / 10


def test_detect_is_independent_of_memory_layout(model, scene):
    read_only = scene.copy()
    read_only.flags.writeable = False
    views = [
        scene[7:, 11:-3],
        scene[:, ::-1],
        scene[..., ::-1],
        np.asfortranarray(scene),
        read_only,
    ]
    for view in views:
        assert_same_detections(model.detect(view), model.detect(np.array(view, order="C")))


@pytest.mark.parametrize("size", [(1, 1), (99, 500), (500, 40), (1, 5000)])
def test_image_smaller_than_the_object_has_no_detections(model, size):
    table = model.detect(generate_texture(*size)).to_pandas()
    assert len(table) == 0
    assert list(table) == ["label", "score", "x", "y", "width", "height", "probability"]


@pytest.mark.parametrize(
    "image",
    [
        np.zeros((9, 9, 3)),
        np.zeros((9, 9), np.uint8),
        np.zeros((9, 9, 4), np.uint8),
        np.zeros((0, 9, 3), np.uint8),
        [[1]],
    ],
)
def test_invalid_image_array_is_rejected(model, image):
    with pytest.raises(InputError, match="uint8 NumPy array of shape"):
        model.detect(image)


def test_height_range_selects_levels(model, scene):
    half_size = np.array(Image.fromarray(scene).reduce(2))
    detections = model.configured(min_height=50, max_height=95).detect(half_size)
    assert compute_iou(detections.boxes[:3] * 2, model.detect(scene).boxes[:1]).max() > 0.7
    assert (detections.boxes[:, 3] > 47).all()
    assert (detections.boxes[:, 3] < 100).all()
    with pytest.raises(InputError, match="cannot find objects under"):
        model.configured(min_height=1)


def test_threshold_keeps_only_higher_scores(model, scene):
    detections = model.detect(scene)
    strict_model = model.configured(threshold=float(detections.scores[2]))
    assert_same_detections(strict_model.detect(scene), detections[:2])


def test_features_outside_the_window_are_rejected(model):
    with pytest.raises(InputError, match="feature indices must be in"):
        replace(model, window=replace(model.window, shape=(8, 8), pad=(1, 1)))
