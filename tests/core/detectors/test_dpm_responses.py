"""Filter responses, which must be exact although their partial sums have 16 bits."""

import numpy as np
import pytest
from scipy.signal import correlate

from fastpyr.core.channels.fhog import FhogChannels
from fastpyr.core.detectors.dpm.components import Component
from fastpyr.core.detectors.dpm.detector import VOC_PYRAMID, DpmDetector
from fastpyr.core.pyramid.build import Pyramid
from tests.helpers.core_references import generate_texture
from tests.helpers.part_models import make_random_part_model

SHAPE = (32, 4, 5)
RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    "weights",
    [
        np.full(SHAPE, 127),
        np.full(SHAPE, -127),
        RNG.choice([-127, 127], SHAPE),
        RNG.integers(-127, 128, SHAPE),
        RNG.choice([-127, -21, 0, 22], SHAPE, p=[0.01, 0.45, 0.09, 0.45]),
    ],
    ids=["largest", "smallest", "extremes", "uniform", "near the limit of a pair"],
)
def test_responses_equal_integer_correlation(weights):
    root = weights / FhogChannels().steps[:, None, None] / 2**14
    model = DpmDetector(
        label="thing", spec=VOC_PYRAMID, components=(Component.from_root(root),), threshold=-1e6
    )
    size = (120, 200)
    shape = (32, *model.spec.schedule.get_level(size, 0).shape)
    cells = np.random.default_rng(1).choice(np.uint8([0, 255]), shape)
    cells[:, :, :8] = 255
    cells[:, :, 8:16] = 0
    roots, scores = model.score_level(
        Pyramid.from_levels(size, model.spec, model.level_range, {0: cells}), 0
    )
    margin = max(SHAPE[1:]) + 1
    padded = np.zeros((32, shape[1] + 2 * margin, shape[2] + 2 * margin), int)
    padded[-1] = 255  # the flag of cells outside the image
    padded[:, margin:-margin, margin:-margin] = cells
    expected = correlate(padded, weights, "valid", "direct")[0]
    ys, xs = roots[:, 1:3].T + margin
    assert len(roots) > shape[1] * shape[2]
    assert scores * 2**14 == pytest.approx(expected[ys, xs], rel=1e-6)


def test_models_with_different_root_sizes_share_a_pyramid():
    rgb = generate_texture(90, 120)
    models = [make_random_part_model(shapes, 1) for shapes in ([(3, 3)], [(3, 14)], [(12, 3)])]
    pyramid = Pyramid.from_image(rgb, VOC_PYRAMID, models[0].level_range)
    for model in models * 2:
        actual, expected = model.scan(pyramid), model.detect(rgb)
        assert len(expected)
        assert np.array_equal(actual.windows, expected.windows)
        assert np.array_equal(actual.scores, expected.scores)
