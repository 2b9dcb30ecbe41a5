"""A model file with a damaged or inconsistent network is rejected on loading."""

from dataclasses import replace

import numpy as np
import pytest

import fastpyr
from fastpyr.core.rescoring.neural import NeuralRescorer
from fastpyr.errors import InputError
from fastpyr.storage.io.npz import pack_arrays
from fastpyr.storage.models.files import compute_model_fingerprint, encode_model
from tests.helpers.random_networks import create_network


@pytest.fixture(scope="module")
def model():
    rescorer = NeuralRescorer(create_network(0), aspect=0.41, weight=2.0, is_upright=True)
    return replace(fastpyr.load_model("pedestrian-fast"), rescorer=rescorer)


@pytest.fixture
def load_edited(model, tmp_path):
    def load(edit):
        header, arrays = encode_model(model)
        edit(header["settings"]["second"], arrays)
        (tmp_path / "model.npz").write_bytes(pack_arrays(header, arrays))
        return fastpyr.load_model(tmp_path / "model.npz")

    return load


def test_model_file_round_trips_as_version_2(model, load_edited):
    assert encode_model(model)[0]["version"] == 2
    assert compute_model_fingerprint(
        load_edited(lambda settings, arrays: None)
    ) == compute_model_fingerprint(model)


@pytest.mark.parametrize(
    ("index", "key", "value", "message"),
    [
        (0, "type", "attention", "layer 0: type must be"),
        (0, "type", "depthwise", "layer 0: weights of shape"),
        (1, "stride", 0, "layer 1: stride must be"),
        (1, "stride", 1.5, "layer 1: stride must be"),
        (1, "padding", -1, "layer 1: padding must be"),
        (1, "padding", 10**9, "layer 1: padding must be"),
        (2, "pad_value", 256, "layer 2: pad_value must be"),
        (2, "residual", 0, "layer 2: residual and residual_scales"),
        (4, "residual", 4, "layer 4: residual must be"),
        (4, "residual", -1, "layer 4: residual must be"),
        (4, "residual", 0, "layer 4: the residual must have shape"),
        (6, "stride", 1, "last layer must output one pixel"),
        (6, "stride", 4, "layer 7: a 5x4 kernel is larger"),
    ],
)
def test_load_rejects_invalid_layer(load_edited, index, key, value, message):
    def edit(settings, arrays):
        settings["network"]["layers"][index][key] = value

    with pytest.raises(InputError, match=message):
        load_edited(edit)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weights_1", lambda array: array.astype(np.int16), "int8"),
        ("weights_1", lambda array: array[0], "4-D"),
        ("weights_1", lambda array: array[..., :16], "cannot read"),
        ("weights_1", lambda array: np.full_like(array, 17), "partial sum"),
        ("weights_1", lambda array: np.full_like(array, -17), "partial sum"),
        ("scales_3", lambda array: array[1:], "scales must be 48 float32"),
        ("scales_3", lambda array: array * np.nan, "scales must be finite"),
        ("scales_3", lambda array: array * 1e20, "scaled sums"),
        ("offsets_0", lambda array: array.astype(float), "offsets must be"),
        ("output_scales", lambda array: array[1:], "output_scales must be"),
    ],
)
def test_load_rejects_invalid_array(load_edited, name, change, message):
    def edit(settings, arrays):
        arrays[f"second_{name}"] = change(arrays[f"second_{name}"])

    with pytest.raises(InputError, match=message):
        load_edited(edit)


@pytest.mark.parametrize(
    "edit",
    [
        lambda settings, arrays: arrays.pop("second_weights_2"),
        lambda settings, arrays: settings["network"]["layers"].pop(),
        lambda settings, arrays: settings["network"]["layers"].clear(),
        lambda settings, arrays: settings["network"].update(layers=[None]),
        lambda settings, arrays: settings["network"].update(input_size=[10**6, 10**6]),
        lambda settings, arrays: settings["network"].update(input_size=[18]),
        lambda settings, arrays: settings.update(aspect=0),
        lambda settings, arrays: settings.update(weight=float("nan")),
    ],
)
def test_load_rejects_inconsistent_network(load_edited, edit):
    with pytest.raises(InputError):
        load_edited(edit)
