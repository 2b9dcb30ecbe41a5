import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from fastpyr.storage.io.refs import Container
from fastpyr.storage.sources.provenance import restore_frame_location
from fastpyr.storage.sources.reading import list_container
from fastpyr.storage.sources.tables import _take_slice, open_table
from tests.helpers.videos import encode_video, generate_frames

PATHS = ["/photos/a.jpg", "/photos/b.jpg", "/photos/c.jpg"]
COLLECTIONS = {
    "series": lambda: dd.from_pandas(pd.Series(PATHS), npartitions=2),
    "bag": lambda: db.from_sequence(PATHS, npartitions=2),
    "array": lambda: da.from_array(np.array(PATHS), chunks=2),
}


@pytest.mark.parametrize("form", COLLECTIONS)
def test_dask_collection_of_paths_is_a_table(form):
    assert [url for _, url, _ in open_table(COLLECTIONS[form]()).iterate_entries()] == PATHS


def test_slice_of_a_partition_has_a_bounded_size():
    partition = pd.DataFrame({"image": [bytes([index]) * (1 << 20) for index in range(40)]})
    rows, length = _take_slice(partition, 3)
    assert (rows.index[0], length) == (3, 40)
    assert 1 < len(rows) <= 17


def test_frame_of_format_version_1_gets_its_time(tmp_path):
    path = tmp_path / "clip.mkv"
    path.write_bytes(encode_video(generate_frames(3), "matroska", "mjpeg", ticks=[0, 1, 10]))
    ref = list_container(Container("clip.mkv/", str(path), "video", "key", 0))[2]
    assert restore_frame_location(ref._replace(location=ref.location[:3])) == ref
