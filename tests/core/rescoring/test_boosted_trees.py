"""The boosted-tree rescorer's patches and features, and what its training adds to them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastpyr.core.boxes.geometry import apply_box_deltas, encode_box_deltas
from fastpyr.core.imaging.patches import extract_patches
from fastpyr.core.rescoring.boosted_trees import REGRESSION_UNIT
from fastpyr.core.training.augmentation import crop_around_box, mirror_image
from fastpyr.core.training.tree_rescorer import (
    add_mirrored_trees,
    create_feature_extractor,
    fit_regression,
)
from fastpyr.core.trees.ensemble import TreeEnsemble
from tests.helpers import core_references as reference
from tests.helpers.core_references import generate_texture

SIZES = st.tuples(st.integers(1, 90), st.integers(1, 90))


@given(image_size=SIZES, region_size=SIZES, patch_size=SIZES, corner=SIZES)
def test_patch_is_its_region_resampled_with_edge_padding(
    image_size, region_size, patch_size, corner
):
    rgb = generate_texture(*image_size)
    top, left = np.subtract(corner, 45)
    height, width = region_size
    patch_size = np.minimum(patch_size, region_size)  # upsampling reads outside the region
    rows = np.arange(top, top + height).clip(0, image_size[0] - 1)
    columns = np.arange(left, left + width).clip(0, image_size[1] - 1)
    expected = reference.resample_planes(rgb[rows][:, columns].transpose(2, 0, 1), patch_size)
    regions = np.array([[left, top, width, height]], float)
    actual = extract_patches(rgb, regions, tuple(patch_size.tolist()))
    assert abs(actual[:, 0].transpose(2, 0, 1) - expected).max() < 0.6


def test_extract_features_is_independent_of_batch():
    rgb = generate_texture(200, 200)
    extractor = create_feature_extractor(0.5, 0)
    boxes = np.array([[7.0 * n - 20, 3.5 * n, 20 + 4 * n, 40 + 8 * n] for n in range(15)])
    expected = [extractor.extract_features(rgb, box[None])[0] for box in boxes]
    assert (extractor.extract_features(rgb, boxes) == expected).all()


def test_mirrored_features_equal_the_features_of_the_mirrored_image():
    rgb = generate_texture(200, 160)
    boxes = np.array([[50.0, 40, 41, 100]])
    extractor = create_feature_extractor(0.41, 0)
    features = np.array([[3], [5000]], np.int32)
    trees = TreeEnsemble(features, np.zeros((2, 1), np.uint8), np.ones((2, 2)), np.zeros(2))
    doubled_extractor, doubled_trees = add_mirrored_trees(extractor, trees)
    count = len(extractor.rectangle_pairs)
    assert doubled_trees.features.ravel().tolist() == [3, 5000, count + 3, count + 5000]
    original, mirrored = np.split(doubled_extractor.extract_features(rgb, boxes)[0].astype(int), 2)
    expected = extractor.extract_features(*mirror_image(rgb, boxes))[0]
    assert abs(mirrored - expected).mean() < 0.2
    assert abs(original - expected).mean() > 2


@pytest.mark.parametrize(("overhang", "expected_counts"), [(0, [0]), (0.5, range(6, 40))])
def test_crop_moves_the_box_and_truncates_it_only_with_an_overhang(overhang, expected_counts):
    y, x = np.indices((200, 200), np.uint8)
    rgb = np.dstack([x, y, np.zeros_like(x)])
    box = np.array([80.0, 60, 40, 80])
    rng = np.random.default_rng(0)
    truncated_count = 0
    for _ in range(100):
        crop, crop_box = crop_around_box(rgb, box, overhang, rng)
        assert (crop_box[:2] + crop[0, 0, :2] == box[:2]).all()
        far_margins = crop.shape[1::-1] - crop_box[:2] - crop_box[2:]
        truncated_count += min(*crop_box[:2], *far_margins) < 0
    assert truncated_count in expected_counts


def test_regression_predicts_the_deltas_to_the_targets():
    rng = np.random.default_rng(0)
    features = rng.integers(0, 256, (5000, 6), np.uint8)
    boxes = rng.uniform(10, 50, (5000, 4))
    targets = apply_box_deltas(boxes, features[:, :4] / 1000 - 0.1)
    deltas = encode_box_deltas(boxes, targets)
    np.testing.assert_allclose(apply_box_deltas(boxes, deltas), targets)
    weights = fit_regression(features, deltas).astype(np.int64)
    predicted_deltas = (features @ weights[:-1] + weights[-1]) * REGRESSION_UNIT
    np.testing.assert_allclose(apply_box_deltas(boxes, predicted_deltas), targets, atol=0.6)
