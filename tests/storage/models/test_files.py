"""Saving and loading model files."""

import io
import json
import zipfile
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import scipy.io

import fastpyr
from fastpyr.errors import InputError
from fastpyr.storage.io import npz
from fastpyr.storage.models.files import compute_model_fingerprint, describe_model, encode_model
from tests.helpers.core_references import generate_texture
from tests.helpers.part_models import make_random_part_model
from tests.helpers.random_models import add_random_rescorer, make_random_model

KINDS = ["acf", "icf", "ldcf", "dpm"]


def make_model(kind):
    if kind == "dpm":
        return make_random_part_model(((4, 3),), 1, cascade_threshold=0.0)
    return make_random_model(kind, 2, 3, (6, 4), 1)


def write_model(path, header, arrays):
    np.savez(path, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
    return path


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("has_rescorer", [False, True])
def test_saved_model_keeps_its_options_and_detections(tmp_path, kind, has_rescorer):
    model = make_model(kind).configured(threshold=-1.5, min_height=20, calibration=0.01)
    if has_rescorer:
        model = add_random_rescorer(replace(model, score_std=0.5))
    model.save(tmp_path / "model")
    loaded = fastpyr.load_model(tmp_path / "model")
    assert describe_model(loaded) == describe_model(model)
    assert (loaded.threshold, loaded.min_height, loaded.score_std) == (-1.5, 20, model.score_std)
    actual, expected = (
        loaded.detect(generate_texture(90, 90)),
        model.detect(generate_texture(90, 90)),
    )
    assert len(expected)
    np.testing.assert_array_equal(actual.boxes, expected.boxes)
    np.testing.assert_array_equal(actual.scores, expected.scores)
    np.testing.assert_array_equal(actual.parts, expected.parts)


def test_only_models_that_version_1_would_misread_are_version_2(tmp_path):
    acf = add_random_rescorer(replace(make_model("acf"), score_std=1.0))
    without_voting = replace(acf, voting=False)
    dpm = make_model("dpm")
    models = [acf, dpm, without_voting, add_random_rescorer(dpm)]
    assert [describe_model(model)["version"] for model in models] == [1, 1, 2, 2]
    assert describe_model(acf)["rescorer"] == "boosted_trees"
    without_voting.save(tmp_path / "model")
    assert not fastpyr.load_model(tmp_path / "model").voting


def test_save_replaces_only_a_model_file(tmp_path):
    path = tmp_path / "model.npz"
    make_model("acf").save(path)
    make_model("icf").save(path)
    assert fastpyr.load_model(path).kind == "icf"
    np.savez(path, measurements=np.arange(3))
    with pytest.raises(InputError, match="is not a model file"):
        make_model("acf").save(path)
    assert list(np.load(path)) == ["measurements"]
    with pytest.raises(InputError, match="is a directory"):
        make_model("acf").save(tmp_path)


def test_fingerprint_depends_on_every_option():
    model = fastpyr.load_model("pedestrian")
    options = [{}, {"exact": True}, {"calibration": 0.01}, {"threshold": 3}, {"max_height": 200}]
    assert len(
        {compute_model_fingerprint(model.configured(**changes)) for changes in options}
    ) == len(options)


@pytest.mark.parametrize(
    ("header_changes", "array_changes", "message"),
    [
        ({"version": 99}, {}, "newer fastpyr"),
        ({"format": "other"}, {}, "not a detector"),
        ({"threshold": "high"}, {}, "threshold must be a number"),
        ({"min_height": -1}, {}, "min_height must be a positive"),
        ({}, {"votes": np.array([{}], object)}, "not a detector"),
        ({}, {"votes": np.full((3, 4), np.nan)}, "must be finite"),
        ({}, {"features": np.full((3, 3), 10**6, np.int32)}, "feature indices must be in"),
        ({}, {"splits": np.zeros((3, 3), np.uint16)}, "must be uint8"),
    ],
)
def test_invalid_model_file_is_rejected_by_name(tmp_path, header_changes, array_changes, message):
    header, arrays = encode_model(make_model("acf"))
    path = write_model(tmp_path / "model.npz", header | header_changes, arrays | array_changes)
    with pytest.raises(InputError, match=message) as error:
        fastpyr.load_model(path)
    assert str(path) in str(error.value)


def iterate_damaged_records(record):
    """Yield copies of a JSON value with one of its entries deleted or replaced."""
    for key in list(record) if isinstance(record, dict) else range(len(record)):
        values = [None, "none", -1, 0.5, 1e9, float("nan"), []]
        if isinstance(record[key], dict | list):
            values += iterate_damaged_records(record[key])
        for value in values:
            damaged = deepcopy(record)
            damaged[key] = value
            yield damaged
        damaged = deepcopy(record)
        del damaged[key]
        yield damaged


def iterate_damaged_arrays(arrays):
    for key, array in arrays.items():
        yield {other_key: arrays[other_key] for other_key in arrays if other_key != key}
        variants = [array[:0], array[..., :-1], array[None], array.ravel()[0], array.astype(str)]
        variants += [array.astype(np.float16), np.asfortranarray(array)]
        for variant in variants:
            yield arrays | {key: variant}


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_model_file_is_rejected_or_runs(tmp_path, kind):
    header, arrays = encode_model(add_random_rescorer(make_model(kind)))
    header = json.loads(json.dumps(header))
    contents = [(damaged, arrays) for damaged in iterate_damaged_records(header)]
    contents += [(header, damaged) for damaged in iterate_damaged_arrays(arrays)]
    image = generate_texture(48, 48)
    rejected_count = 0
    for content in contents:
        try:
            model = fastpyr.load_model(write_model(tmp_path / "model.npz", *content))
        except InputError:
            rejected_count += 1
        else:
            assert np.isfinite(model.detect(image).boxes).all()
            assert model.threshold < np.inf
    assert rejected_count > 0.7 * len(contents)


def test_other_files_are_rejected(tmp_path):
    matlab_file = io.BytesIO()
    scipy.io.savemat(matlab_file, {"answer": 42, "padding": np.zeros(1000)})
    for content, message in [
        (b"", "not a detector"),
        (matlab_file.getvalue(), "it holds answer"),
        (matlab_file.getvalue()[:150], "truncated"),
        (npz.pack_arrays(*encode_model(make_model("acf")))[:900], "damaged"),
    ]:
        (tmp_path / "model").write_bytes(content)
        with pytest.raises(InputError, match=message):
            fastpyr.load_model(tmp_path / "model")
    for source in "pedestrain", tmp_path:
        with pytest.raises(InputError, match=r"no model .*pedestrian"):
            fastpyr.load_model(source)


def test_model_over_the_size_limit_is_rejected_before_it_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "compressed", "w") as archive:
        archive.writestr("votes.npy", b"")
        archive.infolist()[0].file_size = npz.MAX_UNCOMPRESSED_BYTES + 1
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(npz.MAX_UNCOMPRESSED_BYTES + 1)
    for name in "compressed", "sparse":
        with pytest.raises(InputError, match="the limit"):
            fastpyr.load_model(tmp_path / name)
