"""Without `model`, an existing output or store selects the bundled model that it was made for."""

import pytest

import fastpyr
from fastpyr.storage.jobs.journal import JobJournal
from fastpyr.storage.models.files import DEFAULT_MODEL, compute_model_fingerprint
from fastpyr.storage.pyramid_store.source import read_layout
from tests.helpers.sources import draw_people, write_directory

OTHER_MODELS = sorted({"pedestrian", "pedestrian-fast"} - {DEFAULT_MODEL})


@pytest.fixture
def photos(tmp_path):
    write_directory(tmp_path / "photos", draw_people(1))
    return tmp_path / "photos"


def read_recorded_model(output):
    return JobJournal(output).read_header()["settings"]["model"]


def describe_model(name, **options):
    return {"person": compute_model_fingerprint(fastpyr.load_model(name).configured(**options))}


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_output_keeps_its_model_until_overwritten(photos, tmp_path, name):
    output = tmp_path / "out"
    fastpyr.detect(photos, output, model=name, min_height=120)
    fastpyr.detect(iter([photos]), output, min_height=120)
    assert read_recorded_model(output) == describe_model(name, min_height=120)
    fastpyr.detect(photos, output, overwrite=True)
    assert read_recorded_model(output) == describe_model(DEFAULT_MODEL)


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_mined_set_keeps_its_model(photos, tmp_path, name):
    output = tmp_path / "mined.zarr"
    fastpyr.mine(photos, output, top=1, model=name)
    fastpyr.mine(photos, output, top=1)
    assert read_recorded_model(output) == describe_model(name, threshold="none")["person"]


def test_new_mined_set_uses_pyramid_of_default_preset(photos, tmp_path):
    fastpyr.mine(photos, tmp_path / "mined.zarr", top=1)
    expected = describe_model("pedestrian", threshold="none")["person"]
    assert read_recorded_model(tmp_path / "mined.zarr") == expected


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_store_selects_its_model(photos, tmp_path, name):
    store = tmp_path / "store.zarr"
    fastpyr.cache(photos, store, model=name)
    fastpyr.cache(photos, store)
    assert read_layout(store).spec == fastpyr.load_model(name).spec
    fastpyr.detect(store, tmp_path / "direct")
    fastpyr.detect(photos, tmp_path / "cached", cache=store)
    assert read_recorded_model(tmp_path / "direct") == describe_model(name)
    assert read_recorded_model(tmp_path / "cached") == describe_model(name)
