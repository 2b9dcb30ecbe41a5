"""The crosstalk scan, against the reference of the full scan."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastpyr
from fastpyr.core.detectors.multi_class import combine_detectors
from fastpyr.core.pyramid import build
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.trees.ensemble import TREES_PER_BLOCK, TreeEnsemble
from fastpyr.errors import InputError
from tests.helpers.core_references import generate_texture, scan_pyramid
from tests.helpers.random_models import make_random_model


def make_crosstalk_model(tree_count, window_shape):
    model = make_random_model("acf", 2, tree_count, window_shape, 1)
    return replace(model, window=replace(model.window, crosstalk=True))


@given(
    image_size=st.tuples(st.integers(1, 40), st.integers(1, 110)),
    window_shape=st.tuples(st.integers(2, 5), st.integers(2, 6)),
    tree_count=st.sampled_from([1, 33, 150]),
)
def test_window_is_accepted_if_its_neighbor_passes_the_first_trees(
    image_size, window_shape, tree_count
):
    model = make_crosstalk_model(tree_count, window_shape)
    pyramid = Pyramid.from_image(generate_texture(*image_size), model.spec, model.level_range)
    arrays = {name: array[:TREES_PER_BLOCK] for name, array in model.trees.to_arrays().items()}
    first_survivors = scan_pyramid(replace(model, trees=TreeEnsemble.from_arrays(arrays)), pyramid)
    expected = {
        (level, y, x): score
        for (level, y, x), score in scan_pyramid(model, pyramid).items()
        if (level, 3 * round(y / 3), x) in first_survivors
    }
    candidates = model.find_candidates(pyramid)
    scores = dict(zip(map(tuple, candidates.windows.tolist()), candidates.scores, strict=True))
    assert len(scores) == len(candidates)
    assert scores == pytest.approx(expected, abs=tree_count * model.trees.quantization_step)


@pytest.mark.parametrize("band_rows", [4, 5, 6])
def test_banded_and_shared_scans_equal_the_whole_scan(band_rows, monkeypatch):
    short = make_crosstalk_model(33, (3, 4))
    tall = make_crosstalk_model(33, (7, 3))
    tall = replace(tall, label="tall", window=replace(tall.window, pad=(3, 2)))
    short, tall = (replace(model, nms_threshold=1.0) for model in (short, tall))
    image = generate_texture(1200, 40)
    expected = [model.detect(image) for model in (short, tall)]
    monkeypatch.setattr(build, "MAX_UNBANDED_PIXELS", 0)
    monkeypatch.setattr(build, "RENDER_BAND_ROWS", band_rows)
    shared = combine_detectors([short, tall]).detect(image)
    for model, detections in zip((short, tall), expected, strict=True):
        assert len(detections)
        np.testing.assert_array_equal(model.detect(image).windows, detections.windows)
        np.testing.assert_array_equal(shared[shared.labels == model.label].boxes, detections.boxes)


def test_only_models_with_crosstalk_record_it(tmp_path):
    model = make_crosstalk_model(1, (3, 4))
    fastpyr.load_model(model).save(tmp_path / "model.npz")
    assert fastpyr.load_model(tmp_path / "model.npz").window == model.window
    assert model.format_version == 2
    assert "crosstalk" not in replace(model.window, crosstalk=False).to_dict()


def test_crosstalk_needs_a_step_of_one():
    with pytest.raises(InputError, match="step of 1"):
        replace(make_crosstalk_model(1, (3, 4)).window, step=2)
