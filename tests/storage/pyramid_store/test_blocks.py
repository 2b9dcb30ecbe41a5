import os
from math import prod

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

from fastpyr.core.channels.registry import resolve_channels
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.dpm_schedule import DpmSchedule
from fastpyr.core.pyramid.spec import AcfSchedule, LevelRange, PyramidSpec
from fastpyr.storage.io.files import list_files, read_bytes
from fastpyr.storage.pyramid_store import layout as layouts
from fastpyr.storage.pyramid_store import verification
from fastpyr.storage.pyramid_store.blocks import Block, Row, blank_rows, read_pyramids, write_block
from fastpyr.storage.pyramid_store.layout import StoreLayout, get_bucket
from fastpyr.storage.pyramid_store.verification import find_corrupt_files
from fastpyr.storage.zarr.hierarchy import HierarchyWriter
from tests.helpers.corruption import flip_middle_byte
from tests.helpers.sources import make_noise_image

PYRAMIDS = {
    "acf": (PyramidSpec(), LevelRange(0, None, (24, 12))),
    "fine": (PyramidSpec(schedule=AcfSchedule(2, 5, 1)), LevelRange(-6, 7, (2, 2))),
    "dpm": (PyramidSpec(resolve_channels("fhog"), DpmSchedule()), LevelRange(-10, None, (40, 40))),
}
LAYOUTS = {
    f"{name}-{kind}": StoreLayout(*pyramid, kind == "octaves")
    for name, pyramid in PYRAMIDS.items()
    for kind in ("full", "octaves")
}
parametrize_layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
BUCKET_LENGTHS = st.sampled_from(layouts.BUCKET_SIZES)
LENGTHS = st.integers(1, 20_000) | BUCKET_LENGTHS | BUCKET_LENGTHS.map(lambda length: length + 1)


@parametrize_layouts
@given(size=st.tuples(LENGTHS, LENGTHS))
def test_levels_fit_bucket_and_file_size_limit(layout, size):
    bucket = get_bucket(size)
    for level in layout.get_stored_levels(size):
        assert level.index in layout.get_level_indices(bucket)
        assert np.all(np.less_equal(level.shape, layout.get_padded_shape(bucket, level.index)[1:]))
        file = layout.build_metadata(bucket, level.index, 1)["chunk_grid"]["configuration"][
            "chunk_shape"
        ]
        assert prod(file) * layout.dtype.itemsize <= layouts.MAX_BLOCK_BYTES


def check_round_trip(directory, layout, sizes, span):
    """Write the second block of a bucket, and read it back in reverse. Return its file sizes."""
    bucket = get_bucket(sizes[0])
    block = Block(bucket, layout.get_block_length(bucket), len(sizes))
    pyramids = [
        size and Pyramid.from_image(make_noise_image(*size), layout.spec, layout.level_range)
        for size in sizes
    ]
    file_sizes = write_block(str(directory), layout, block, pyramids)
    writer = HierarchyWriter(str(directory))
    for index in layout.get_level_indices(bucket):
        writer.add_node(
            layout.get_array_path(bucket, index),
            layout.build_metadata(bucket, index, sum(block[1:])),
        )
    writer.flush()
    rows = [Row(size, index) for index, size in enumerate(sizes, block.first_row) if size][::-1]
    for row, read in zip(rows, read_pyramids(str(directory), layout, span, rows), strict=True):
        written = pyramids[row.row_index - block.first_row]
        assert len(read)
        for level in read.levels:
            assert np.array_equal(read.values(level.index), written.values(level.index))
        level = layout.get_stored_levels(row.size)[0]
        zarr_values = zarr.open_array(directory / layout.get_array_path(bucket, level.index))[
            row.row_index
        ]
        expected = (written.get_cells if layout.octaves_only else written.values)(level.index)
        assert np.array_equal(zarr_values[:, : level.shape[0], : level.shape[1]], expected)
        assert zarr_values.sum() == expected.sum(), (
            "padding is zero, whatever the buffer held before"
        )
    return file_sizes


@parametrize_layouts
def test_read_pyramids_returns_written_levels(layout, tmp_path):
    level_subrange = LevelRange(2, 6, layout.level_range.min_size)
    check_round_trip(
        tmp_path / "a", layout, [(128, 160), (128, 160), (128, 160)], layout.level_range
    )
    file_sizes = check_round_trip(
        tmp_path / "b", layout, [(65, 129), None, (97, 143), (128, 160)], level_subrange
    )
    chunk_paths = {path for path in (tmp_path / "b").rglob("*") if path.name.startswith("c.")}
    assert {tmp_path / "b" / name for name in file_sizes} == chunk_paths


@pytest.mark.parametrize("octaves_only", [False, True])
def test_image_larger_than_block_is_tiled(octaves_only, tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "MAX_BLOCK_BYTES", 100_000)
    monkeypatch.setattr(layouts, "MAX_TILE_BYTES", 20_000)
    layout = StoreLayout(PyramidSpec(), LevelRange(0, None, (101, 101)), octaves_only)
    file_sizes = check_round_trip(tmp_path, layout, [(330, 650)], layout.level_range)
    assert sum("/level_0/" in name for name in file_sizes) >= 12
    assert max(file_sizes.values()) < 20_100
    assert not find_corrupt_files(str(tmp_path), layout, file_sizes)
    flip_middle_byte(tmp_path / max(file_sizes))
    assert find_corrupt_files(str(tmp_path), layout, file_sizes) == {max(file_sizes)}


def test_file_system_error_is_raised_as_os_error(tmp_path):
    (tmp_path / "160x128").write_text("a file where a directory belongs")
    with pytest.raises(NotADirectoryError):
        check_round_trip(tmp_path, LAYOUTS["acf-full"], [(128, 160)], LevelRange())


def write_noise_block(url, layout):
    sizes = [(128, 160), (65, 129), (128, 160)]
    block = Block((128, 160), 0, len(sizes))
    pyramids = [
        Pyramid.from_image(make_noise_image(*size), layout.spec, layout.level_range)
        for size in sizes
    ]
    return block, pyramids, write_block(url, layout, block, pyramids)


@pytest.mark.parametrize("layout", [LAYOUTS["acf-full"], LAYOUTS["acf-octaves"]])
@pytest.mark.parametrize("template", ["{}", "memory://{}", os.fsdecode(b"{}/caf\xe9")])
def test_blank_rows_equals_writing_without_them(layout, template, tmp_path):
    url = template.format(tmp_path / "actual")
    expected_url = str(tmp_path / "expected")
    block, pyramids, _ = write_noise_block(url, layout)
    expected_sizes = write_block(expected_url, layout, block, [None, None, pyramids[2]])
    for _ in range(2):
        assert blank_rows(url, layout, block, [0, 1]) == expected_sizes
    for name in expected_sizes:
        assert read_bytes(f"{url}/{name}") == read_bytes(f"{expected_url}/{name}")
    assert blank_rows(url, layout, block, [0, 1, 2]) == {}
    assert not list_files(url)


def test_find_corrupt_files_verifies_newest_files_first(tmp_path, monkeypatch):
    layout = LAYOUTS["acf-full"]
    _, _, file_sizes = write_noise_block(str(tmp_path), layout)
    assert not find_corrupt_files(str(tmp_path), layout, file_sizes)
    for name in file_sizes:
        os.utime(tmp_path / name, (1, 1))
    missing_name, truncated_name, altered_name, *_ = file_sizes
    (tmp_path / missing_name).unlink()
    os.truncate(tmp_path / truncated_name, 10)
    flip_middle_byte(tmp_path / altered_name)
    monkeypatch.setattr(verification, "MAX_VERIFIED_BYTES", 1)
    corrupt_names = find_corrupt_files(str(tmp_path), layout, file_sizes)
    assert corrupt_names == {missing_name, truncated_name, altered_name}
