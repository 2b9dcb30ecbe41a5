import pickle
import shutil
from dataclasses import replace

import dask.array
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fastpyr
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.errors import InputError
from tests.helpers.sources import draw_people, encode_image, make_noise_image, write_directory

NAME = "scene000.jpg"


@pytest.fixture(scope="module")
def model():
    """Return a model whose boxes are exactly its windows."""
    bundled_model = fastpyr.load_model("pedestrian", 0.02).configured(threshold="none")
    return replace(bundled_model, rescorer=None, voting=False)


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    edge_cases = {
        "dot.png": encode_image(make_noise_image(1, 1)),
        "low.png": encode_image(make_noise_image(105, 300)),
        "bad.jpg": b"?",
    }
    contents = draw_people(7) | edge_cases
    return write_directory(tmp_path_factory.mktemp("photos"), contents)


@pytest.fixture(scope="module")
def expected_pyramids(model, photo_directory):
    return {
        path.name: Pyramid.from_image(fastpyr.read_image(path), model.spec, model.level_range)
        for path in photo_directory.iterdir()
        if path.name != "bad.jpg"
    }


@pytest.fixture(scope="module", params=[False, True], ids=["full", "octaves"])
def store(model, photo_directory, tmp_path_factory, request):
    store = tmp_path_factory.mktemp("store") / "store.zarr"
    fastpyr.cache(photo_directory, store, model=model, octaves_only=request.param)
    return store


@pytest.fixture
def tree(store):
    return fastpyr.open_pyramids(store)[NAME]


def test_tree_has_child_per_level(tree, expected_pyramids):
    pyramid = expected_pyramids[NAME]
    assert list(tree.children) == [f"level_{level.index}" for level in pyramid.levels]
    for level, child in zip(
        pyramid.levels, pickle.loads(pickle.dumps(tree)).fastpyr.levels, strict=True
    ):
        assert np.array_equal(child, pyramid[level.index])
        assert (child["scale"], child["computed"]) == (level.scale, level.computed)
        assert child["x"][0] + child["x"][-1] == pytest.approx(pyramid.size[1])
        assert child["channel"].values.tolist() == list(pyramid.spec.channels.names)


def test_levels_are_read_lazily(store, tmp_path):
    copy = shutil.copytree(store, tmp_path / "copy")
    for bucket in copy.glob("*x*"):
        shutil.rmtree(bucket)
    tree = fastpyr.open_pyramids(copy)[NAME]
    assert "level_8" in repr(tree)
    level = tree.fastpyr.at_scale(0.5).isel(channel=0)
    with pytest.raises(InputError, match="damaged"):
        level.compute()


def test_mapping_excludes_failed_images(store):
    pyramids = fastpyr.open_pyramids(store)
    assert len(pyramids) == 9
    assert "9 images (1 more failed)" in repr(pyramids)
    assert pyramids.images.loc["low.png"].tolist() == [300, 105, "320x128"]
    assert not pyramids["dot.png"].children
    assert "bad.jpg" not in pyramids
    with pytest.raises(KeyError, match="failed when it was cached"):
        pyramids["bad.jpg"]
    with pytest.raises(KeyError, match="names such as"):
        pyramids["nobody.jpg"]


def test_level_reduces_on_cluster(store, expected_pyramids, client):
    level = fastpyr.open_pyramids(store).level(3)
    assert isinstance(level.data, dask.array.Array)
    means = level.isel(channel=3).mean(["y", "x"]).compute(scheduler=client).to_series()
    expected = {
        name: pyramid[3][3].mean()
        for name, pyramid in expected_pyramids.items()
        if len(pyramid) > 3
    }
    assert means.dropna().to_dict() == pytest.approx(expected, rel=1e-5)
    assert sorted(means.index[means.isna()]) == ["dot.png", "low.png"]


def test_level_filters_by_bucket(store, expected_pyramids):
    pyramids = fastpyr.open_pyramids(store)
    assert np.array_equal(pyramids.level(0, "320x128"), expected_pyramids["low.png"][0][None])
    with pytest.raises(InputError, match="320x128"):
        pyramids.level(0, "1x2")
    for index in -1, 40:
        with pytest.raises(InputError, match="no image"):
            pyramids.level(index)


def test_xarray_opens_store(store, expected_pyramids, client, recwarn):
    root = xr.open_datatree(store, engine="zarr", chunks={})
    assert not recwarn
    level = root[f"{fastpyr.open_pyramids(store).images.bucket[NAME]}/level_8"].to_dataset()
    (stored,) = level.data_vars.values()
    assert stored.dims == ("image", "channel", "y", "x")
    assert (stored["scale"], stored["computed"], stored["x"][0]) == (0.5, True, 4)
    image = stored.sel(image=NAME).compute(scheduler=client)
    valid = image[:, : image["rows"].item(), : image["columns"].item()]
    expected = (
        expected_pyramids[NAME].get_cells
        if stored.name == "cells"
        else expected_pyramids[NAME].values
    )(8)
    assert np.array_equal(valid, expected)
    means = (root["low"] + root["step"] * valid).mean(["y", "x"])
    assert means.values == pytest.approx(expected_pyramids[NAME][8].mean(axis=(1, 2)), abs=0.005)


def test_selects_by_scale_and_by_height(tree, model):
    assert tree.fastpyr.at_scale(0.51)["level"] == 8
    assert tree.fastpyr.at_height(200, model)["level"] == 8
    assert tree.fastpyr.at_height(95, model)["level"] == 0
    with pytest.raises(InputError, match="positive"):
        tree.fastpyr.at_scale(0)


def test_selection_outside_stored_scales_is_rejected(tree, model):
    for scale in 0.1, 1.2, 8:
        with pytest.raises(InputError, match=f"near scale {scale}.*scales from"):
            tree.fastpyr.at_scale(scale)
    with pytest.raises(InputError, match="near scale 5"):
        tree.fastpyr.at_height(20, model)
    box = {"x": 50, "y": 50, "width": 30}
    assert tree.fastpyr.window(box | {"height": 80}, model)["level"] == 0
    with pytest.raises(InputError, match="near scale"):
        tree.fastpyr.window(box | {"height": 40}, model)


def test_window_equals_model_features(store, expected_pyramids, model):
    pyramids, outside_count = fastpyr.open_pyramids(store), 0
    channels = model.spec.channels
    for name, pyramid in expected_pyramids.items():
        detections = model.scan(pyramid)
        features = (
            model.extract_features(pyramid, detections.windows) * channels.steps[:, None, None]
        )
        for (_, row), values in zip(detections.to_pandas().iterrows(), features, strict=True):
            window = pyramids[name].fastpyr.window(row, model).values
            assert np.nanmax(np.abs(window - channels.lows[:, None, None] - values)) < 1e-6
            outside_count += np.isnan(window).any()
    assert outside_count


def test_compares_approximated_with_exact(tree, photo_directory):
    rgb = fastpyr.read_image(photo_directory / NAME)
    assert np.array_equal(tree.fastpyr.image(), rgb)
    comparison = tree.fastpyr.compare(0.7)
    assert np.array_equal(comparison["exact"], fastpyr.pyramid(rgb, exact=True)[4])
    assert 0 < abs(comparison["difference"]).mean() < 0.15 * comparison["exact"].mean()
    assert not tree.fastpyr.compare(1)["difference"].any()
    with pytest.raises(InputError, match="size"):
        tree.fastpyr.exact(rgb[1:])


def get_plotted_arrays(figure):
    return [image.get_array() for panel in figure.axes for image in panel.images]


def test_plots_show_the_values(tree, expected_pyramids):
    pyramid, names = expected_pyramids[NAME], expected_pyramids[NAME].spec.channels.names
    assert np.array_equal(get_plotted_arrays(tree.fastpyr.at_scale(0.5).fastpyr.plot()), pyramid[8])
    planes = get_plotted_arrays(tree.fastpyr.plot(names[3]))
    assert all(np.array_equal(a, b[3]) for a, b in zip(planes, pyramid, strict=True))
    assert np.array_equal(get_plotted_arrays(tree.fastpyr.plot_comparison(0.7))[:10], pyramid[4])
    with pytest.raises(InputError, match=names[3]):
        tree.fastpyr.plot("nothing")


def test_extract_features_gives_the_cells_that_the_model_scored(model, store, expected_pyramids):
    tables = []
    expected_rows = []
    for name in "scene001.jpg", NAME:
        detections = model.scan(expected_pyramids[name])
        tables.append(detections.to_pandas().assign(image=name))
        expected_rows += list(model.extract_features(expected_pyramids[name], detections.windows))
    order = np.random.default_rng(0).permutation(len(expected_rows))
    boxes = pd.concat(tables).iloc[order]
    features = fastpyr.open_pyramids(store).extract_features(boxes, model)
    assert features.dims == ("box", "feature")
    assert list(features["score"]) == list(boxes["score"])
    channels = model.spec.channels
    expected = np.array(expected_rows)[order] * channels.steps[:, None, None]
    expected += channels.lows[:, None, None]
    assert len(expected) > 2
    assert np.allclose(features, expected.reshape(len(order), -1), atol=1e-6)
    assert list(features.unstack("feature")["channel"]) == list(channels.names)
    empty = fastpyr.open_pyramids(store).extract_features(boxes[:0])
    assert empty.shape == (0, features.shape[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": "other.jpg"}, "'other.jpg', which the store does not have"),
        ({"height": 10}, "no level is near"),
        ({"x": 5000}, "outside the image"),
        ({"width": np.nan}, "must be finite"),
    ],
)
def test_extract_features_rejects_invalid_box(store, change, message):
    box = {"image": NAME, "x": 10, "y": 10, "width": 50, "height": 120} | change
    with pytest.raises(InputError, match=message):
        fastpyr.open_pyramids(store).extract_features(pd.DataFrame([box]))
