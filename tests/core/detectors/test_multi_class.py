from dataclasses import replace

import numpy as np
import pytest

import fastpyr
from fastpyr.core.detectors.multi_class import combine_detectors
from fastpyr.core.detectors.probability import ProbabilityCalibration
from fastpyr.core.pyramid import build
from fastpyr.storage.io.npz import write_arrays
from fastpyr.storage.models.files import compute_model_fingerprint, describe_model, encode_model
from tests.helpers.random_models import add_random_rescorer, make_random_model

RGB = np.random.default_rng(0).integers(0, 256, (30, 22, 3), np.uint8).repeat(6, 0).repeat(6, 1)


def make_member(label, kind, shape, pad, step=1, **fields):
    model = make_random_model(kind, 2, 16, shape, step)
    return replace(model, label=label, window=replace(model.window, pad=pad), **fields)


@pytest.fixture(scope="module")
def model():
    calibration = ProbabilityCalibration((0.0, 4.0), (-2.0, 2.0))
    members = [
        make_member("small", "acf", (6, 5), (0, 1), max_height=30),
        add_random_rescorer(make_member("tall", "acf", (14, 6), (4, 3), min_height=25)),
        make_member("filtered", "ldcf", (12, 12), (3, 2), 2, probability_calibration=calibration),
        make_member("rectangles", "icf", (8, 9), (1, 3), 2, threshold=0.5),
    ]
    return combine_detectors(members)


@pytest.mark.parametrize("is_banded", [False, True])
def test_each_class_equals_its_own_detector(model, monkeypatch, is_banded):
    if is_banded:
        monkeypatch.setattr(build, "MAX_UNBANDED_PIXELS", 100)
        monkeypatch.setattr(build, "RENDER_BAND_ROWS", 3)
    rgb = np.vstack([RGB] * 3) if is_banded else RGB
    candidates = model.find_candidates(build.Pyramid.from_image(rgb, model.spec, model.level_range))
    detections = model.detect(rgb)
    assert (np.diff(detections.scores) <= 0).all()
    for member in model.class_detectors:
        expected = member.find_candidates(
            build.Pyramid.from_image(rgb, member.spec, member.level_range)
        )
        assert np.array_equal(candidates[candidates.labels == member.label].boxes, expected.boxes)
        table = member.detect(rgb).to_pandas()
        assert len(table)
        assert detections[detections.labels == member.label].to_pandas().equals(table)


def test_each_level_is_rendered_once(model, monkeypatch):
    pyramid = build.Pyramid.from_image(RGB, model.spec, model.level_range)
    rendered = []
    fill_buffer = pyramid._fill_buffer

    def record_levels(levels, *arguments):
        rendered.extend(levels)
        return fill_buffer(levels, *arguments)

    monkeypatch.setattr(pyramid, "_fill_buffer", record_levels)
    model.scan(pyramid)
    assert tuple(rendered) == pyramid.levels


def test_file_keeps_classes_and_options(model, tmp_path):
    configured = model.configured(threshold=1.5, calibration=0.125)
    configured.save(tmp_path / "model.npz")
    loaded = fastpyr.load_model(tmp_path / "model.npz")
    assert [member.threshold for member in loaded.class_detectors] == [1.5] * 4
    assert loaded.detect(RGB).to_pandas().equals(configured.detect(RGB).to_pandas())
    assert compute_model_fingerprint(loaded) == compute_model_fingerprint(configured)
    assert compute_model_fingerprint(loaded) != compute_model_fingerprint(model)
    assert describe_model(loaded)["version"] == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda header, arrays: header.update(classes=[]),
        lambda header, arrays: header.update(classes=[header.copy() | {"classes": []}] * 2),
        lambda header, arrays: header["classes"].reverse(),
        lambda header, arrays: header["classes"][2]["probability"].update(logits=[1, 0]),
        lambda header, arrays: arrays.pop("class1_votes"),
    ],
)
def test_damaged_file_is_rejected_by_name(model, tmp_path, damage):
    header, arrays = encode_model(model)
    damage(header, arrays)
    write_arrays(tmp_path / "damaged.npz", header, arrays)
    with pytest.raises(fastpyr.InputError, match=r"damaged\.npz"):
        fastpyr.load_model(tmp_path / "damaged.npz")


def test_image_smaller_than_every_window_has_no_detections(model):
    assert model.detect(RGB[:4, :4]).to_pandas().shape == (0, 7)


def test_errors_name_the_class(model):
    first, second, *_ = model.class_detectors
    with pytest.raises(fastpyr.InputError, match="distinct labels"):
        combine_detectors([first, first])
    with pytest.raises(fastpyr.InputError, match="'tall' differs"):
        combine_detectors([first, second.to_exact()])
    with pytest.raises(fastpyr.InputError, match="class 'small': min_probability needs"):
        model.configured(min_probability=0.5)
