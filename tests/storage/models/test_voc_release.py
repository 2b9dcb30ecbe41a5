"""Importing the part models of voc-release5."""

from copy import deepcopy

import numpy as np
import pytest
import scipy.io

import fastpyr
from fastpyr.errors import InputError
from fastpyr.storage.models.importers import matlab


@pytest.fixture(scope="module")
def model_directory(data):
    return data / "models" / "dpm"


def test_published_models_have_mirrored_components_and_share_a_pyramid(model_directory):
    models = {path.stem: fastpyr.load_model(path) for path in model_directory.glob("*.mat")}
    assert len(models) == 21
    assert len({model.spec for model in models.values()}) == 1
    for name, model in models.items():
        assert name.removesuffix("_final").endswith(model.label)
        assert model.level_range.first == (-20 if name == "inriaperson_final" else -10)
        for left, right in zip(model.components[::2], model.components[1::2], strict=True):
            np.testing.assert_equal(right.to_arrays(0), left.create_mirror().to_arrays(0))


def get_first_rule(model):
    return model["rules"][0, 0][0, 0]


def make_grammar(model):
    model["type"][0] = "G"


def nest_rule(model):
    model["rules"][0, int(get_first_rule(model)["rhs"][0, 1]) - 1][0, 0]["type"][0] = "S"


def set_weight_to_nan(model):
    model["blocks"][0, 0]["w"][5] = np.nan


def move_part_to_root_octave(model):
    get_first_rule(model)["anchor"][0, 1][0, 2] = 0


def shift_window(model):
    get_first_rule(model)["shiftwindow"][0, 0] = 1


def enlarge_filter(model):
    model["filters"][0, 0]["size"][0, 0] = 200


def set_reference_to_zero(model):
    model["filters"][0, 0]["blocklabel"][0, 0] = 0


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (make_grammar, "is a grammar model"),
        (nest_rule, "rules of a grammar model"),
        (set_weight_to_nan, "finite"),
        (move_part_to_root_octave, "one octave finer"),
        (shift_window, "detection window"),
        (enlarge_filter, "damaged"),
        (set_reference_to_zero, "damaged"),
    ],
)
def test_unsupported_or_damaged_model_is_rejected(model_directory, tmp_path, mutate, message):
    # A copy, because SciPy's one-byte arrays are views of the interpreter's shared bytes objects.
    model = deepcopy(scipy.io.loadmat(model_directory / "inriaperson_final.mat")["model"])
    mutate(model[0, 0])
    scipy.io.savemat(tmp_path / "changed.mat", {"model": model})
    with pytest.raises(InputError, match=message):
        fastpyr.load_model(tmp_path / "changed.mat")


@pytest.mark.parametrize("value", [3, "text", {"sbin": 8, "rootfilters": [1, 2]}], ids=str)
def test_other_variable_named_model_is_rejected(tmp_path, value):
    scipy.io.savemat(tmp_path / "other.mat", {"model": value})
    with pytest.raises(InputError, match=r"other\.mat is not a detector"):
        fastpyr.load_model(tmp_path / "other.mat")


@pytest.mark.parametrize("length", [10, 130, 5000, -1])
def test_truncated_file_is_rejected(model_directory, tmp_path, length):
    (tmp_path / "truncated.mat").write_bytes(
        (model_directory / "car_final.mat").read_bytes()[:length]
    )
    with pytest.raises(InputError, match=r"truncated\.mat is (truncated|not a detector)"):
        fastpyr.load_model(tmp_path / "truncated.mat")


def test_file_over_the_uncompressed_size_limit_is_rejected(tmp_path, monkeypatch):
    scipy.io.savemat(tmp_path / "big.mat", {"model": np.zeros(1 << 19)}, do_compression=True)
    monkeypatch.setattr(matlab, "MAX_UNCOMPRESSED_BYTES", 1 << 21)
    with pytest.raises(InputError, match="over 2 MiB"):
        fastpyr.load_model(tmp_path / "big.mat")
