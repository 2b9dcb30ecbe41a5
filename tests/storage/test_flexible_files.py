from dataclasses import asdict

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

from fastpyr.core.descriptors.transformers import FlexibleFeature
from fastpyr.errors import InputError
from fastpyr.storage.flexible import FORMAT, load_flexible, save_flexible
from fastpyr.storage.io import npz

STACKS = np.random.default_rng(0).integers(0, 256, (50, 8, 32, 32), np.uint8)


@pytest.fixture(scope="module")
def feature():
    return FlexibleFeature(pools=3, c_units=20, afferents=5).fit(STACKS)


def test_round_trip(feature, tmp_path):
    save_flexible(feature, tmp_path / "feature")
    loaded = load_flexible(tmp_path / "feature")
    assert np.array_equal(loaded.transform(STACKS), feature.transform(STACKS))
    assert loaded.get_params() == feature.get_params()
    with pytest.raises(NotFittedError):
        save_flexible(FlexibleFeature(), tmp_path / "unfitted")


@pytest.mark.parametrize(
    ("header", "arrays", "message"),
    [
        ({"version": 2}, {}, "newer fastpyr"),
        ({"format": "fastpyr-model"}, {}, "not a flexible feature"),
        ({"inputs": 100}, {}, "are inconsistent"),
        ({}, {"afferents": np.int32([[120]])}, "are inconsistent"),
        ({}, {"means": np.full((3, 64), np.nan, np.float32)}, "are inconsistent"),
        ({}, {"pools": np.zeros((3, 64))}, "are inconsistent"),
    ],
)
def test_inconsistent_contents_are_rejected(feature, tmp_path, header, arrays, message):
    saved = asdict(feature.network_)
    header = {"format": FORMAT, "version": 1, "inputs": saved.pop("input_count")} | header
    npz.write_arrays(tmp_path / "feature", header, saved | arrays)
    with pytest.raises(InputError, match=message):
        load_flexible(tmp_path / "feature")


def test_damaged_and_pickled_files_are_rejected(feature, tmp_path):
    path = tmp_path / "feature.npz"
    np.savez(path, header=np.array([{}], object))
    with pytest.raises(InputError, match="allow_pickle"):
        load_flexible(path)
    save_flexible(feature, path)
    valid_content = path.read_bytes()
    for content in (
        b"",
        valid_content[:-100],
        valid_content[:500] + bytes(100) + valid_content[600:],
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match="damaged"):
            load_flexible(path)
