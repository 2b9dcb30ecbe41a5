"""A new kind of detector or rescorer needs only its class and one registry entry."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fastpyr
from fastpyr.core.detectors.registry import DETECTOR_KINDS
from fastpyr.core.pyramid.spec import PyramidSpec
from fastpyr.core.rescoring.registry import RESCORER_KINDS
from fastpyr.storage.models.files import compute_model_fingerprint
from tests.helpers.toy_models import BrightCellDetector, CenterColorRescorer

YELLOW_SQUARE = np.s_[8:24, 8:24]
CYAN_SQUARE = np.s_[8:24, 40:56]


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setitem(
        DETECTOR_KINDS, "bright_cell", "tests.helpers.toy_models:BrightCellDetector"
    )
    monkeypatch.setitem(
        RESCORER_KINDS, "center_color", "tests.helpers.toy_models:CenterColorRescorer"
    )
    return BrightCellDetector(label="square", spec=PyramidSpec(), min_lightness=150)


@pytest.fixture
def image():
    rgb = np.zeros((32, 64, 3), np.uint8)
    rgb[YELLOW_SQUARE] = (255, 255, 0)
    rgb[CYAN_SQUARE] = (0, 255, 255)
    return rgb


def run_job(model, image, directory):
    model.save(directory / "model.npz")
    Image.fromarray(image).save(directory / "image.png")
    fastpyr.detect(directory / "image.png", directory / "out", model=directory / "model.npz")
    return pd.read_parquet(directory / "out" / "detections")


def test_registered_detector_runs_in_a_job(model, image, tmp_path):
    table = run_job(model, image, tmp_path)
    assert (
        table[["x", "y", "width", "height"]].values.tolist() == model.detect(image).boxes.tolist()
    )
    assert table["x"].between(8, 20).any()
    assert table["x"].between(40, 52).any()


def test_registered_rescorer_runs_in_a_job(model, image, tmp_path):
    rejects_blue = CenterColorRescorer(np.array([0.0, 0, -2]), shift=0.5)
    table = run_job(replace(model, rescorer=rejects_blue, threshold=0.0), image, tmp_path)
    assert len(table)
    assert table["x"].between(8.5, 20.5).all()
    assert fastpyr.load_model(tmp_path / "model.npz").rescorer.kind == "center_color"


def test_fingerprint_depends_on_the_rescorer(model):
    rescorers = [
        None,
        CenterColorRescorer(np.zeros(3)),
        CenterColorRescorer(np.ones(3)),
        CenterColorRescorer(np.ones(3), shift=1),
    ]
    assert (
        len(
            {compute_model_fingerprint(replace(model, rescorer=rescorer)) for rescorer in rescorers}
        )
        == 4
    )


@pytest.mark.parametrize(
    ("registry", "kind"), [(DETECTOR_KINDS, "bright_cell"), (RESCORER_KINDS, "center_color")]
)
def test_unregistered_kind_is_reported_as_newer(model, tmp_path, monkeypatch, registry, kind):
    replace(model, rescorer=CenterColorRescorer(np.zeros(3))).save(tmp_path / "model.npz")
    monkeypatch.delitem(registry, kind)
    with pytest.raises(fastpyr.InputError, match=f"{kind}' needs a newer fastpyr"):
        fastpyr.load_model(tmp_path / "model.npz")
