import numpy as np
import pytest
import xarray as xr

import fastpyr
from fastpyr.storage.results.mined_sets import read_mined_set
from tests.helpers import servers
from tests.helpers.sources import draw_people, write_directory


@pytest.fixture
def bucket(tmp_path):
    with servers.use_s3_bucket(tmp_path) as filesystem:
        yield filesystem


@pytest.mark.timeout(120)
def test_store_and_mined_set_on_s3(bucket, tmp_path):
    photos = draw_people(5)
    store = "s3://bucket/a b/store.zarr"
    directory = write_directory(tmp_path / "photos", dict(list(photos.items())[:3]))
    options = {"model": fastpyr.load_model("pedestrian-fast", 0.02), "max_height": 120}
    fastpyr.cache(directory, store, **options)
    write_directory(directory, dict(list(photos.items())[3:]))
    assert fastpyr.cache(directory, store, **options).processed == 2

    remote = read_mined_set(fastpyr.mine(store, "s3://bucket/n.zarr", top=4, **options))
    local = read_mined_set(fastpyr.mine(directory, tmp_path / "n.zarr", top=4, **options))
    assert len(remote.negatives) == 4
    assert np.array_equal(remote.negatives.features, local.negatives.features)
    assert xr.open_datatree(store, engine="zarr").attrs["finished"]

    bucket.rm(bucket.glob("bucket/a b/store.zarr/*/level_6/channels/c.*"))
    summary = fastpyr.detect(store, tmp_path / "out", **options)
    assert summary.failed == 5
    assert all("damaged" in cause for cause in summary.failures.values())
    assert fastpyr.cache(directory, store, **options).processed == 5
    assert len(fastpyr.open_pyramids(store).pyramid(min(photos)))
