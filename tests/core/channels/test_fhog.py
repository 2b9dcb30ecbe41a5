"""Felzenszwalb's HOG and its schedule, against voc-release and a reference implementation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fastpyr.core.detectors.dpm.components import mirror_cells
from fastpyr.core.detectors.dpm.detector import VOC_PYRAMID
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.spec import LevelRange, PyramidSpec
from tests.helpers.core_references import generate_texture
from tests.helpers.part_models import compute_reference_fhog

LEVEL_RANGE = LevelRange(-10, None, (40, 40))
HALF_STEP = VOC_PYRAMID.channels.steps[:, None, None] * 0.52
sizes = st.tuples(st.integers(22, 300), st.integers(22, 140))


def build_exact_pyramid(rgb, level_range=LEVEL_RANGE):
    return Pyramid.from_image(rgb, VOC_PYRAMID.to_exact(), level_range)


def test_pyramid_matches_voc_release(data):
    golden = np.load(data / "golden" / "car.npz")
    pyramid = build_exact_pyramid(np.array(Image.open(data / "golden" / "car.png").convert("RGB")))
    pad = tuple(golden["pad"].astype(int) + 1)
    assert [level.scale for level in pyramid.levels] == pytest.approx(golden["scales"])
    shapes = [np.add(level.shape, np.multiply(pad, 2)) for level in pyramid.levels]
    assert np.array_equal(shapes, golden["level_shapes"])
    assert (abs(pyramid[0] - golden["hog"]) <= HALF_STEP).all()
    for position, min_fraction in (0, 1), (12, 0.999), (22, 0.999):
        values = pyramid.render_padded(pyramid.levels[position], pad).get_values()
        errors = abs(
            values * VOC_PYRAMID.channels.steps[:, None, None] - golden[f"level_{position}"]
        )
        assert (errors <= HALF_STEP).mean() >= min_fraction


@given(sizes)
def test_unresampled_levels_match_definition(size):
    rgb = generate_texture(*size)
    pyramid = build_exact_pyramid(rgb, LevelRange(-20, 0, (40, 40)))
    for index, cell in (0, 8), (-10, 4), (-20, 2):
        assert (abs(pyramid[index] - compute_reference_fhog(rgb, cell)) <= HALF_STEP).all()


def test_mirrored_image_gives_mirrored_cells():
    # A vertical gradient's tie is not broken symmetrically, so this image has none.
    rgb = (generate_texture(64, 56) // 8 + 4 * np.arange(56)[:, None]).astype(np.uint8)
    expected = mirror_cells(build_exact_pyramid(rgb)[0])
    assert abs(build_exact_pyramid(rgb[:, ::-1])[0] - expected).mean() < 0.002


def test_approximated_levels_align_with_exact_levels():
    rgb = np.zeros((400, 480, 3), np.uint8)
    rgb[300:340, 370:420] = generate_texture(40, 50)
    fast = Pyramid.from_image(rgb, VOC_PYRAMID, LEVEL_RANGE)
    expected = build_exact_pyramid(rgb)
    assert sum(level.computed for level in fast.levels) == 5
    for index in range(-10, 5):
        centers = [
            np.average(np.indices(cells.shape).reshape(2, -1), 1, cells.ravel())
            for cells in (fast[index][27:31].sum(axis=0), expected[index][27:31].sum(axis=0))
        ]
        assert centers[0] == pytest.approx(centers[1], abs=0.5)


def test_flat_image_has_zero_features():
    pyramid = build_exact_pyramid(np.full((120, 90, 3), 255, np.uint8))
    assert not any(cells.any() for cells in pyramid)


@given(sizes, st.integers(-30, 25))
def test_max_shape_contains_levels_and_cells(size, index):
    max_shape = VOC_PYRAMID.get_max_shape((300, 140), index)
    for get_level in VOC_PYRAMID.schedule.get_level, VOC_PYRAMID.schedule.get_computed_level:
        assert np.less_equal(get_level(size, index).shape, max_shape).all()


def test_spec_round_trips():
    assert PyramidSpec.from_dict(VOC_PYRAMID.to_dict()) == VOC_PYRAMID
