from dataclasses import replace

import numpy as np
import pytest
from scipy.io import loadmat

import fastpyr
from fastpyr.core.channels.fhog import FhogChannels
from fastpyr.core.pyramid.spec import PyramidSpec
from fastpyr.errors import InputError


@pytest.mark.parametrize("name", ["AcfInriaDetector.mat", "AcfCaltech+Detector.mat"])
def test_a_toolbox_model_round_trips(acf_inria, tmp_path, name):
    original = acf_inria.with_name(name)
    exported = fastpyr.export(original, tmp_path / "model.mat")
    original_model, exported_model = fastpyr.load_model(original), fastpyr.load_model(exported)
    assert (exported_model.spec, exported_model.window, exported_model.level_range) == (
        original_model.spec,
        original_model.window,
        original_model.level_range,
    )
    samples = np.random.default_rng(0).integers(
        0, 256, (20, original_model.feature_count), np.uint8
    )
    np.testing.assert_array_equal(
        exported_model.trees.compute_staged_scores(samples),
        original_model.trees.compute_staged_scores(samples),
    )

    def assert_same_types(actual, expected):
        """The toolbox's compiled code reads these without looking at their types."""
        if actual.dtype.names and actual.size:
            for field in actual.dtype.names:
                assert_same_types(actual[field].item(), expected[field].item())
        else:
            assert actual.dtype.char == expected.dtype.char

    actual, expected = (
        loadmat(path, mat_dtype=True)["detector"] for path in (exported.output, original)
    )
    assert_same_types(actual, expected)
    pyramids = (struct["opts"].item()["pPyramid"].item() for struct in (actual, expected))
    assert len({frozenset(struct.dtype.names) for struct in pyramids}) == 1


def test_learned_rejection_thresholds_move_into_leaf_values(data, acf_inria, tmp_path):
    model = fastpyr.load_model(acf_inria, calibration=0.01)
    rejection = np.linspace(-2, 30, len(model.trees))
    model = replace(model, trees=replace(model.trees, rejection_thresholds=rejection))
    exported = fastpyr.load_model(fastpyr.export(model, tmp_path / "model.mat"))
    photo = fastpyr.read_image(data / "tud-campus" / "img1" / "000001.jpg")
    original_model, exported_model = model.detect(photo), exported.detect(photo)
    assert len(original_model) == len(exported_model) > 2
    np.testing.assert_allclose(exported_model.scores, original_model.scores, atol=0.1)


def test_unsupported_stages_are_rejected(acf_inria, tmp_path):
    plain = fastpyr.load_model(acf_inria)
    overhanging = replace(plain, window=replace(plain.window, overhang=2))
    for model in "pedestrian", "pedestrian-fast", overhanging:
        with pytest.raises(InputError, match="no second stage, voting or overhang"):
            fastpyr.export(model, tmp_path / "model.mat")


def test_other_channel_types_are_rejected(acf_inria, tmp_path):
    model = replace(fastpyr.load_model(acf_inria), spec=PyramidSpec(FhogChannels()))
    with pytest.raises(InputError, match="only ACF models on the standard channels"):
        fastpyr.export(model, tmp_path / "model.mat")
