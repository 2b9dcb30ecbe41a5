import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fastpyr
from fastpyr.core.boxes.detections import BOX_COLUMNS
from fastpyr.core.channels.registry import resolve_channels
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.spec import PyramidSpec
from fastpyr.errors import InputError
from fastpyr.flows.jobs.cache import CacheJob
from fastpyr.storage.pyramid_store.source import get_original_refs, list_store
from fastpyr.storage.results.mined_sets import read_mined_set
from fastpyr.storage.sources.reading import read_images
from tests.helpers.part_models import make_random_part_model
from tests.helpers.random_models import add_random_rescorer
from tests.helpers.servers import serve_http
from tests.helpers.sources import (
    draw_people,
    encode_image,
    make_noise_image,
    write_directory,
    write_tar,
)

BOTH_LAYOUTS = pytest.mark.parametrize("octaves_only", [False, True], ids=["full", "octaves"])


@pytest.fixture(scope="module")
def model():
    return fastpyr.load_model("pedestrian-fast", 0.02).configured(threshold="none")


@pytest.fixture(scope="module")
def photos():
    contents = draw_people(12)
    truncated = next(iter(contents.values()))[:3000]
    edge_cases = {
        "dot.png": encode_image(make_noise_image(1, 1)),
        "thin/ü $x$.png": encode_image(make_noise_image(900, 43)),
    }
    return contents | edge_cases | {"cut.jpg": truncated, "text.jpg": b"no image"}


@pytest.fixture
def directory(photos, tmp_path):
    return write_directory(tmp_path / "photos", photos)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store.zarr"


def read_tables(output):
    detections = pd.read_parquet(output / "detections").sort_values("image", kind="stable")
    images = pd.read_parquet(output / "images").sort_values("image")
    # A missing probability is NaN, which equals nothing.
    return detections.fillna(-1).values.tolist(), images.to_csv(index=False)


def assert_store_equals(store, directory, model):
    """Assert that the store has exactly the directory's readable images, byte for byte."""
    stored = fastpyr.open_pyramids(store)
    names = {path.relative_to(directory).as_posix() for path in directory.rglob("*.*")}
    assert sorted(stored) == sorted(names - {"cut.jpg", "text.jpg"})
    for name in stored:
        expected = Pyramid.from_image(
            fastpyr.read_image(directory / name), model.spec, model.level_range
        )
        read = stored.pyramid(name)
        assert read.levels == expected.levels
        assert all(map(np.array_equal, read, expected, strict=False))


@BOTH_LAYOUTS
def test_detections_equal_those_from_the_images(model, directory, store, client, octaves_only):
    root = store.parent
    summary = fastpyr.cache(directory, store, model=model, octaves_only=octaves_only, client=client)
    assert (summary.images, summary.failed) == (16, 2)
    assert_store_equals(store, directory, model)
    for heights in {}, {"min_height": 130, "max_height": 200}:
        options = {"model": model, "overwrite": True, **heights}
        fastpyr.detect(directory, root / "pixels", **options)
        fastpyr.detect(store, root / "one", workers=1, **options)
        fastpyr.detect(store, root / "two", client=client, shard_size=3, **options)
        assert len(read_tables(root / "pixels")[0]) > 5
        assert (
            read_tables(root / "one") == read_tables(root / "two") == read_tables(root / "pixels")
        )


@BOTH_LAYOUTS
def test_custom_channel_is_stored(model, directory, store, client, octaves_only):
    redness = fastpyr.channel(lambda rgb: rgb[..., 0] - rgb[..., 1], low=-1, high=1, name="redness")
    options = {"channels": [redness, "gray"], "lambdas": "0.05,0", "octaves_only": octaves_only}
    fastpyr.cache(directory, store, model=model, client=client, **options)
    stored = fastpyr.open_pyramids(store)
    name = "scene000.jpg"
    spec = PyramidSpec(resolve_channels([redness, "gray"]), model.spec.schedule, (0.05, 0))
    pyramid = Pyramid.from_image(fastpyr.read_image(directory / name), spec, model.level_range)
    assert np.array_equal(stored.pyramid(name).values(7), pyramid.values(7))
    lazy_mean = stored.level(7).sel(image=name, channel="redness").mean()
    expected_mean = float(stored[name]["level_7/channels"][0].mean())
    assert lazy_mean.compute(scheduler=client) == pytest.approx(expected_mean, abs=1e-6)


@BOTH_LAYOUTS
def test_part_model_mines_and_browses_from_a_store(tmp_path, store, octaves_only):
    directory = write_directory(tmp_path / "photos", draw_people(2))
    model = make_random_part_model().configured(max_height=80)
    fastpyr.cache(directory, store, model=model, octaves_only=octaves_only)
    direct, cached = (
        read_mined_set(fastpyr.mine(source, tmp_path / name, top=15, model=model)).negatives
        for name, source in {"direct": directory, "cached": store}.items()
    )
    assert len(direct) == 15
    assert all(map(np.array_equal, vars(direct).values(), vars(cached).values(), strict=True))
    # A box that is clipped to its image no longer determines its level.
    top_left = direct.boxes[:, :2]
    bottom_right = top_left + direct.boxes[:, 2:]
    row = np.flatnonzero(((top_left > 0) & (bottom_right < (320, 240))).all(axis=1))[0]
    level, _, _, component = direct.windows[row, :4]
    tree = fastpyr.open_pyramids(store)[direct.images[row]]
    window = tree.fastpyr.window(dict(zip(BOX_COLUMNS, direct.boxes[row], strict=True)), model)
    assert (window["level"], window.shape) == (level, model.components[component].root.shape)


def test_upsampled_and_exact_levels(model, directory, store):
    fastpyr.cache(directory, store, model=model, exact=True, min_height=40, max_height=60)
    assert_store_equals(
        store, directory, model.configured(exact=True, min_height=40, max_height=60)
    )


@pytest.mark.parametrize(
    ("options", "difference"),
    [({"exact": True}, "approximated is 5, not 0"), ({"min_height": 50}, "first is 6, not 0")],
)
def test_store_without_required_levels_is_refused(model, directory, store, options, difference):
    fastpyr.cache(directory, store, model=model)
    with pytest.raises(InputError, match=difference):
        fastpyr.detect(store, store.parent / "out", model=model, **options)
    with pytest.raises(InputError, match=difference):
        fastpyr.detect(directory, store.parent / "out", model=model, cache=store, **options)
    with pytest.raises(InputError, match=difference):
        fastpyr.cache(directory, store, model=model, **options)


@BOTH_LAYOUTS
def test_detect_fills_and_reuses_a_cache(model, directory, store, octaves_only):
    root = store.parent
    if octaves_only:
        fastpyr.cache(directory, store, model=model, octaves_only=True)
    fastpyr.detect(directory, root / "a", model=model, cache=store)
    times = {path: path.stat().st_mtime_ns for path in store.glob("*/level_6/c[he]*/c.*")}
    fastpyr.detect(directory, root / "b", model=model, cache=store, min_height=130)
    fastpyr.detect(directory, root / "c", model=model, min_height=130)
    assert read_tables(root / "b") == read_tables(root / "c")
    assert times and times == {path: path.stat().st_mtime_ns for path in times}


def test_pruned_store_equals_its_source(model, directory, store, photos):
    fastpyr.cache(directory, store, model=model)
    first, second, third, *_ = photos
    write_directory(directory, {first: photos[third], "new.jpg": photos[second]})
    (directory / second).unlink()
    (directory / "thin/ü $x$.png").unlink()
    assert (
        fastpyr.cache(directory, store, model=model, prune=True).processed == 4
    )  # with the two that fail
    assert_store_equals(store, directory, model)
    assert not list(store.glob("64x1080/*/channels/c.*"))
    buckets = xr.open_datatree(store, engine="zarr").children.values()
    written = [
        name for bucket in buckets for name in bucket["image"].values[bucket["written"].values]
    ]
    assert sorted(written) == sorted(fastpyr.open_pyramids(store))


@pytest.mark.filterwarnings("ignore:Object at .* is not recognized")
def test_interrupted_store_is_unfinished_and_resumes(model, directory, store, monkeypatch):
    write = CacheJob.write_shard

    def fail_third_shard(self, shard, outcomes):
        if shard.id.endswith("2"):
            raise InputError("stop here")
        return write(self, shard, outcomes)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="stop here"):
        patch.setattr(CacheJob, "write_shard", fail_third_shard)
        fastpyr.cache(directory, store, model=model, workers=1)
    assert xr.open_datatree(store, engine="zarr", consolidated=False).attrs["finished"] is False
    assert fastpyr.info(store)["finished"] is False
    for read in fastpyr.open_pyramids, lambda s: fastpyr.detect(s, s.parent / "o", model=model):
        with pytest.raises(InputError, match="unfinished"):
            read(store)
    fastpyr.cache(directory, store, model=model)
    assert_store_equals(store, directory, model)


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


CORRUPTIONS = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "flipped": flip_bit,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_chunk_is_reported_and_repaired(model, directory, store, corruption):
    root = store.parent
    fastpyr.cache(directory, store, model=model)
    chunk = store / "320x240/level_7/channels/c.0.0.0.0"
    CORRUPTIONS[corruption](chunk)
    summary = fastpyr.detect(store, root / "corrupt", model=model)
    causes = [cause for cause in summary.failures.values() if "damaged" in cause]
    assert causes and all(str(chunk) in cause for cause in causes)
    with pytest.raises(InputError, match="damaged"):
        fastpyr.open_pyramids(store).level(7).mean().compute()
    fastpyr.cache(directory, store, model=model)
    assert_store_equals(store, directory, model)


@pytest.mark.parametrize("corruption", ["missing", "cut", "flipped"])
def test_corrupt_catalog_is_reported_and_repaired(model, directory, store, corruption):
    fastpyr.cache(directory, store, model=model)
    if corruption == "flipped":
        data = bytearray((store / "catalog.parquet").read_bytes())
        data[100] ^= 1
        (store / "catalog.parquet").write_bytes(data)
    else:
        CORRUPTIONS[corruption](store / "catalog.parquet")
    with pytest.raises(InputError, match=r"catalog\.parquet.*run the command"):
        fastpyr.open_pyramids(store)
    fastpyr.cache(directory, store, model=model)
    assert len(fastpyr.open_pyramids(store)) == 14


def test_moved_store_locates_its_original_pixels(model, photos, store, tmp_path):
    fastpyr.cache(write_tar(tmp_path / "photos.tar", photos), store, model=model)
    moved = shutil.move(store, tmp_path / "moved #1?.zarr")
    refs = [ref for ref in list_store(str(moved)) if not ref.error]
    assert len(refs) == 14
    for ref, rgb in zip(refs, read_images(get_original_refs(refs)), strict=True):
        assert np.array_equal(rgb, fastpyr.read_image(photos[ref.name]))
    assert all(isinstance(image, Pyramid) for image in read_images(refs))


def test_rescorer_reads_only_the_pixels_that_were_cached(model, directory, store, photos):
    model = add_random_rescorer(model)
    root = store.parent
    fastpyr.cache(directory, store, model=model)
    write_directory(directory, photos)  # newer files with the same pixels
    fastpyr.detect(directory, root / "direct", model=model)
    fastpyr.detect(store, root / "stored", model=model)
    assert read_tables(root / "stored") == read_tables(root / "direct")
    deleted, changed, *_ = dict.fromkeys(row[0] for row in read_tables(root / "direct")[0])
    (directory / deleted).unlink()
    (directory / changed).write_bytes(
        encode_image(fastpyr.read_image(directory / changed)[:, ::-1])
    )
    failures = fastpyr.detect(store, root / "later", model=model).failures
    assert failures.keys() == {deleted, changed, "cut.jpg", "text.jpg"}
    assert "cannot be read" in failures[deleted]
    assert "has changed" in failures[changed]


def test_overwrite_deletes_only_the_store(model, directory, store):
    fastpyr.cache(directory, store, model=model)
    (store / "notes.txt").write_text("mine")
    fastpyr.cache(directory, store, model=model, octaves_only=True, overwrite=True)
    assert (store / "notes.txt").exists()
    assert not list(store.glob("*/*/channels"))
    assert_store_equals(store, directory, model)


def test_invalid_calls_are_refused(model, directory, store):
    other = replace(model, spec=replace(model.spec, lambdas=(0, 0.2, 0.2)))
    with pytest.raises(InputError, match="different stores: lambdas"):
        fastpyr.cache(directory, store, model=[model, other])
    with pytest.raises(InputError, match="no pyramid store at"):
        fastpyr.open_pyramids(directory)
    fastpyr.cache(directory, store, model=model)
    with pytest.raises(InputError, match="lambdas applies"):
        fastpyr.cache(directory, store, model=model, exact=True, lambdas="0,0.1,0.1")
    with pytest.raises(InputError, match="count them twice"):
        fastpyr.detect([directory, store], store.parent / "out", model=model)
    with pytest.raises(InputError, match="both a source and the output"):
        fastpyr.detect(store, store, model=model, overwrite=True)
    with pytest.raises(InputError, match="is a store"):
        fastpyr.cache(store, store.parent / "again", model=model)
    manifest = json.loads((store / "fastpyr.json").read_text())
    (store / "fastpyr.json").write_text(json.dumps(manifest | {"version": 99}))
    with pytest.raises(InputError, match="upgrade fastpyr"):
        fastpyr.open_pyramids(store)
    with pytest.raises(InputError, match="upgrade fastpyr"):
        fastpyr.cache(directory, store, model=model)


def test_removed_and_replaced_rows_are_blank(model, store, tmp_path):
    scenes = draw_people(4)
    directory = write_directory(tmp_path / "photos", dict(list(scenes.items())[:3]))
    fastpyr.cache(directory, store, model=model)
    (directory / "scene000.jpg").unlink()
    write_directory(directory, {"scene001.jpg": scenes["scene003.jpg"]})
    for prune, row_count in (False, 3), (True, 2):
        fastpyr.cache(directory, store, model=model, prune=prune)
        tree = xr.open_datatree(store, engine="zarr", mask_and_scale=False)
        assert tree["320x240/level_6/channels"].values.any(axis=(1, 2, 3)).sum() == row_count


def test_detect_with_cache_covers_only_its_own_sources(model, store, tmp_path):
    old_scene, new_scene = draw_people(2).values()
    fastpyr.cache(write_directory(tmp_path / "old", {"a.jpg": old_scene}), store, model=model)
    source = write_directory(tmp_path / "new", {"a.jpg": new_scene})
    summary = fastpyr.detect(source, tmp_path / "out", model=model, cache=store, prune=True)
    assert list(pd.read_parquet(f"{summary.output}/images")["image"]) == ["new/a.jpg"]
    assert sorted(fastpyr.open_pyramids(store)) == ["a.jpg", "new/a.jpg"]


def test_rescorer_takes_whole_urls_from_the_manifest(model, store, tmp_path):
    scene = draw_people(1)["scene000.jpg"]
    model = add_random_rescorer(model)
    with serve_http(lambda request: scene if "?key=secret" in request.path else 403) as base_url:
        (tmp_path / "list.txt").write_text(f"{base_url}/a.jpg?key=secret")
        fastpyr.cache(tmp_path / "list.txt", store, model=model)
        summary = fastpyr.detect(store, tmp_path / "out", model=model)
    assert summary.failures == {}
    assert summary.details["detections"] > 0
    assert "secret" not in pd.read_parquet(store / "catalog.parquet").to_csv()
