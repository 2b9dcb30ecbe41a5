"""Every channel type, and a user's own, through training, stores and detection."""

import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

import fastpyr
from fastpyr import InputError
from fastpyr.core.channels import functions
from fastpyr.core.channels.registry import list_channel_types, resolve_channels
from fastpyr.core.pyramid import octaves
from tests.helpers.rings import QUICK_TRAINING_OPTIONS, write_rings
from tests.helpers.sources import make_noise_image, read_result_table

SCRIPT = """
import numpy as np, fastpyr

WEIGHTS = np.float32([0.5, 0.3, 0.2])

@fastpyr.channel(radius=1)
def edges(rgb):
    return np.dstack([abs(axis) for axis in np.gradient(rgb @ WEIGHTS)])
"""


@pytest.fixture(scope="module")
def rings(tmp_path_factory):
    return write_rings(tmp_path_factory.mktemp("rings"), 30, seed=0)


@pytest.fixture(scope="module")
def validation_set(tmp_path_factory):
    return write_rings(tmp_path_factory.mktemp("unseen"), 8, seed=1)


@pytest.fixture(autouse=True)
def clear_user_channel_types():
    yield
    functions.user_channel_types.clear()


def define_edges(script=SCRIPT):
    """Define `edges` as a notebook would, in a module that no worker can import."""
    exec(script, names := {"__name__": "__main__"})
    return names["edges"]


@pytest.mark.parametrize("name", [*sorted(set(list_channel_types()) - {"acf"}), "gray+edges"])
def test_detections_from_pixels_and_store_are_equal(name, rings, validation_set, tmp_path):
    define_edges()
    model, store = tmp_path / "model.npz", tmp_path / "store.zarr"
    fastpyr.train(rings[0], model, labels=rings[1], channels=name, **QUICK_TRAINING_OPTIONS)
    assert fastpyr.load_model(model).spec.channels == resolve_channels(name)
    direct = fastpyr.detect(validation_set[0], tmp_path / "direct", model=model, threshold="none")
    assert fastpyr.evaluate(direct, validation_set[1], metric="ap").to_dict()["ap"] > 0.7

    fastpyr.cache(validation_set[0], store, model=model, octaves_only="-" in name)
    functions.user_channel_types.clear()  # a store is read without the function
    stored = fastpyr.detect(store, tmp_path / "stored", model=model, threshold="none")
    pd.testing.assert_frame_equal(
        read_result_table(stored.output), read_result_table(direct.output)
    )
    level = next(iter(fastpyr.open_pyramids(store)["0.png"].children.values()))
    assert tuple(level["channel"].values) == fastpyr.load_model(model).spec.channels.names


@pytest.fixture(scope="module")
def edges_model(rings, client, tmp_path_factory):
    path = tmp_path_factory.mktemp("edges") / "edges.npz"
    fastpyr.train(
        rings[0],
        path,
        labels=rings[1],
        channels=define_edges(),
        client=client,
        **QUICK_TRAINING_OPTIONS,
    )
    functions.user_channel_types.clear()
    return path


def test_function_is_sent_to_workers(edges_model, validation_set, client, tmp_path):
    model = fastpyr.load_model(edges_model)  # before the function exists
    define_edges()
    remote = fastpyr.detect(validation_set[0], tmp_path / "remote", model=model, client=client)
    local = fastpyr.detect(validation_set[0], tmp_path / "local", model=model)
    assert len(read_result_table(local.output)) >= 4
    pd.testing.assert_frame_equal(read_result_table(remote.output), read_result_table(local.output))


def test_model_stores_function_name_without_code(edges_model, validation_set, tmp_path):
    with zipfile.ZipFile(edges_model) as archive:
        assert not any(b"gradient" in archive.read(name) for name in archive.namelist())
    with pytest.raises(InputError, match=r"function 'edges' is required.*--import"):
        fastpyr.detect(validation_set[0], tmp_path / "out", model=edges_model)


@pytest.mark.parametrize("edit", [("0.5, 0.3", "0.3, 0.5"), ("radius=1", "radius=1, high=2")])
def test_modified_function_is_rejected(edges_model, edit):
    define_edges(SCRIPT.replace(*edit))
    with pytest.raises(InputError, match="same values as when this model or store was created"):
        fastpyr.load_model(edges_model).detect(make_noise_image(64, 64))


def test_import_option_defines_functions(edges_model, validation_set, client, tmp_path):
    (tmp_path / "mine.py").write_text(SCRIPT)
    program = [sys.executable, "-c", "from fastpyr.cli.main import main; main()"]
    options = ["--model", edges_model, "--scheduler", client.scheduler.address]
    command = [*program, "--import", "mine.py", "detect", validation_set[0], "-o", "out", *options]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert len(read_result_table(tmp_path / "out")) >= 4


def test_function_matches_equivalent_built_in_type():
    luma = fastpyr.channel(lambda rgb: rgb @ np.float32([0.299, 0.587, 0.114]), name="luma")
    built_in, custom = (
        fastpyr.pyramid(make_noise_image(150, 90), channels=channels, lambdas=[0])
        for channels in ("gray", luma)
    )
    for expected, actual in zip(built_in, custom, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1.01 / 255)
        assert np.mean(actual != expected) < 0.01


def test_function_with_radius_is_independent_of_banding():
    heights = []

    def compute_range(rgb):
        heights.append(len(rgb))
        return ndimage.maximum_filter(rgb, (5, 5, 1)) - rgb

    def compute_levels(radius):
        channels = fastpyr.channel(compute_range, radius=radius)
        heights.clear()
        pyramid = fastpyr.pyramid(make_noise_image(900, 40), channels=channels, exact=True)
        return b"".join(level.tobytes() for level in pyramid), max(heights)

    (whole, max_height), (banded, max_band_height) = compute_levels(None), compute_levels(2)
    assert whole == banded
    assert (max_height, max_band_height < 3 * octaves.BAND_ROWS) == (900, True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rgb: rgb[1:, :, 0], r"returned shape \(47, 64\) for an image of shape"),
        (lambda rgb: rgb.transpose(2, 0, 1), r"returned shape \(3, 48, 64\)"),
        (lambda rgb: None, "must return an array of real numbers; it returned NoneType"),
        (lambda rgb: rgb * 1j, "must return .* complex"),
        (lambda rgb: rgb * np.nan, "returned values that are not finite"),
        (lambda rgb: rgb * 255, "returned values from .* outside its declared range of 0 to 1"),
        (lambda rgb: rgb.tile, "raised AttributeError"),
        (lambda rgb: np.tile(rgb, 100), "has 300 channels"),
    ],
)
def test_invalid_result_is_rejected_at_declaration(function, message):
    with pytest.raises(InputError, match=f"function 'mine' {message}"):
        fastpyr.channel(function, name="mine")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rgb: np.full_like(rgb, np.inf), "not finite"),
        (lambda rgb: rgb - 0.5, "outside its declared range"),
        (lambda rgb: rgb[..., 0], "1 channels, but 3 on its first call"),
    ],
)
def test_invalid_result_on_worker_names_function(function, message, validation_set, client):
    channels = fastpyr.channel(
        lambda rgb: rgb if rgb.shape[:2] == (48, 64) else function(rgb), name="mine"
    )
    with pytest.raises(InputError, match=f"function 'mine' .*{message}"):
        fastpyr.scaling(validation_set[0], channels=channels, client=client)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "name must consist of"), ({"name": "a", "high": 0}, "low < high")],
)
def test_invalid_declaration_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        fastpyr.channel(lambda rgb: rgb, **options)


def test_function_has_no_default_lambdas():
    with pytest.raises(InputError, match="edges channels have no default lambdas"):
        fastpyr.pyramid(make_noise_image(), channels=define_edges())


def test_understated_radius_is_rejected():
    with pytest.raises(InputError, match="more than radius=1 rows away"):
        fastpyr.channel(lambda rgb: ndimage.uniform_filter(rgb, (9, 9, 1)), name="blur", radius=1)
