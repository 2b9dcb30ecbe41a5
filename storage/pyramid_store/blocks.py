"""Writing pyramids into a store a block at a time, and reading them back."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fastpyr.core.common.arrays import Array, Size
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.spec import Level, LevelRange
from fastpyr.storage.io import files
from fastpyr.storage.io.formats import CorruptDataError
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.pyramid_store.layout import MAX_BLOCK_BYTES, StoreLayout, get_bucket
from fastpyr.storage.zarr.chunks import ChunkStore

# Page faults on a new buffer would add a fifth to the job. Each shard runs in a new thread, so
# thread-local scratch buffers would not be reused.
_free_buffers: list[Array] = []


class Block(NamedTuple):
    """Consecutive rows of one bucket, which one task writes."""

    bucket: Size
    first_row: int
    length: int


class Row(NamedTuple):
    """The location of an image in a store. Its size determines its bucket."""

    size: Size
    row_index: int


def write_block(
    url: str, layout: StoreLayout, block: Block, pyramids: Iterable[Pyramid | None]
) -> dict[str, int]:
    """Write a pyramid into each row, or zeros for None. Return the size of each file."""
    if layout.get_block_length(block.bucket) == 1:
        return _write_level_by_level(url, layout, block, pyramids)
    try:
        buffer = _free_buffers.pop()
    except IndexError:
        buffer = np.empty(MAX_BLOCK_BYTES, np.uint8)
    file_sizes = _write_buffered(url, layout, block, pyramids, buffer.view(layout.dtype))
    _free_buffers.append(buffer)
    return file_sizes


def _write_buffered(
    url: str, layout: StoreLayout, block: Block, pyramids: Iterable[Pyramid | None], buffer: Array
) -> dict[str, int]:
    batches = {}
    offset = 0
    for index in layout.get_level_indices(block.bucket):
        shape = (block.length, *layout.get_padded_shape(block.bucket, index))
        batches[index] = buffer[offset : offset + prod(shape)].reshape(shape)
        offset += prod(shape)
    used_indices = set()
    for row, pyramid in enumerate(pyramids):
        for batch in batches.values():
            batch[row] = 0
        if pyramid is not None:
            for level in layout.get_stored_levels(pyramid.size):
                _copy_level(batches[level.index][row], layout, pyramid, level)
                used_indices.add(level.index)
    return _write_levels(url, layout, block, {index: batches[index] for index in used_indices})


def _write_level_by_level(
    url: str, layout: StoreLayout, block: Block, pyramids: Iterable[Pyramid | None]
) -> dict[str, int]:
    """Write a block of one huge image."""
    file_sizes: dict[str, int] = {}
    for pyramid in pyramids:
        if pyramid is not None:
            for level in layout.get_stored_levels(pyramid.size):
                file_sizes |= _write_tiles(url, layout, block, pyramid, level)
    return file_sizes


def _write_tiles(
    url: str, layout: StoreLayout, block: Block, pyramid: Pyramid, level: Level
) -> dict[str, int]:
    """Write a level with only one row of its tiles in memory at a time."""
    store = ChunkStore(url)
    array = _open_level(store, layout, block.bucket, level.index, block.first_row + 1)
    channel_count, height, width = layout.get_padded_shape(block.bucket, level.index)
    _, _, tile_height, _ = layout.get_chunk_shape(block.bucket, level.index)
    for top in range(0, height, tile_height):
        bottom = min(top + tile_height, height)
        band = np.zeros((channel_count, bottom - top, width), layout.dtype)
        if rows := range(top, min(bottom, level.shape[0])):
            _copy_level(band, layout, pyramid, level, rows)
        tiles = array[block.first_row, :, top:bottom]
        write = tiles.write(band, can_reference_source_data_indefinitely=True)
        store.wait_for_results([write.commit])
    return store.publish_files(
        layout.list_block_files(block.bucket, [level.index], block.first_row)
    )


def _copy_level(
    padded: Array, layout: StoreLayout, pyramid: Pyramid, level: Level, rows: range | None = None
) -> None:
    """Copy a level, or `rows` of it, to the top left of `padded`."""
    if layout.octaves_only:
        cells = pyramid.get_cells(level.index)
        values: Array = cells if rows is None else cells[:, rows.start : rows.stop]
    else:
        values = pyramid.render_padded(level, (0, 0), rows).get_values()
    _, row_count, column_count = values.shape
    padded[:, :row_count, :column_count] = values


def _write_levels(
    url: str, layout: StoreLayout, block: Block, batches: Mapping[int, Array]
) -> dict[str, int]:
    store = ChunkStore(url)
    futures = []
    for index, batch in batches.items():
        array = _open_level(store, layout, block.bucket, index, block.first_row + block.length)
        write = array[block.first_row :].write(batch, can_reference_source_data_indefinitely=True)
        futures.append(write.commit)
    store.wait_for_results(futures)
    return store.publish_files(layout.list_block_files(block.bucket, batches, block.first_row))


def _open_level(
    store: ChunkStore, layout: StoreLayout, bucket: Size, index: int, length: int
) -> Any:
    metadata = layout.build_metadata(bucket, index, length)
    return store.open_array(layout.get_array_path(bucket, index), metadata)


def blank_rows(
    url: str, layout: StoreLayout, block: Block, row_offsets: Collection[int]
) -> dict[str, int]:
    """Zero the rows at these offsets of a block. Return the new size of each of its files.

    A block with no row left is deleted. A killed call can be repeated.
    """
    bucket, first_row, length = block
    if len(row_offsets) == length:
        names = layout.list_block_files(bucket, layout.get_level_indices(bucket), first_row)
        list(files.map_concurrently(files.remove_file, (f"{url}/{name}" for name in names)))
        return {}
    file_sizes: dict[str, int] = {}
    for index in layout.get_level_indices(bucket):
        [name] = layout.list_block_files(
            bucket, [index], first_row
        )  # only single-row blocks have tiles
        if not files.exists(f"{url}/{name}"):  # no image of the block has this level
            continue
        store = ChunkStore(url)
        store.fetch_files([name])
        array = _open_level(store, layout, bucket, index, first_row + length)
        try:
            [batch] = store.wait_for_results([array[first_row:].read()])
        except CorruptDataError as error:
            raise CorruptDataError(_format_corruption(error)) from error
        batch[list(row_offsets)] = 0
        file_sizes |= _write_levels(url, layout, block, {index: batch})
    return file_sizes


def _format_corruption(error: CorruptDataError) -> str:
    return f"the store is damaged ({error}): delete that file, and run `fastpyr cache` again"


def read_pyramids(
    url: str, layout: StoreLayout, level_range: LevelRange, rows: Iterable[Row]
) -> Iterator[Pyramid | ImageError]:
    """Yield the levels in `level_range` of each row. Consecutive rows of a block share reads."""

    def locate_block(row: Row) -> tuple[Size, int]:
        bucket = get_bucket(row.size)
        return bucket, row.row_index - row.row_index % layout.get_block_length(bucket)

    for (bucket, first_row), group in groupby(rows, locate_block):
        batch = list(group)
        indices = _get_level_indices(layout, level_range, batch)
        store = ChunkStore(url)
        store.fetch_files(layout.list_block_files(bucket, indices, first_row))
        yield from _read_batch(store, layout, level_range, batch)


def _get_level_indices(
    layout: StoreLayout, level_range: LevelRange, rows: Iterable[Row]
) -> set[int]:
    sizes = {row.size for row in rows}
    return {level.index for size in sizes for level in layout.get_stored_levels(size, level_range)}


def _read_batch(
    store: ChunkStore, layout: StoreLayout, level_range: LevelRange, rows: Sequence[Row]
) -> Iterator[Pyramid | ImageError]:
    bucket = get_bucket(rows[0].size)
    indices = _get_level_indices(layout, level_range, rows)
    row_indices = [row.row_index for row in rows]
    start, stop = min(row_indices), max(row_indices) + 1
    is_contiguous = row_indices == list(range(start, stop))
    selection = slice(start, stop) if is_contiguous else row_indices
    try:
        arrays = [_open_level(store, layout, bucket, index, stop) for index in indices]
        results = store.wait_for_results([array[selection].read() for array in arrays])
    except CorruptDataError as error:
        if len(rows) == 1:
            yield ImageError(_format_corruption(error))
        else:  # bisect, so that only the rows in corrupt chunks fail
            middle = len(rows) // 2
            yield from _read_batch(store, layout, level_range, rows[:middle])
            yield from _read_batch(store, layout, level_range, rows[middle:])
        return
    batches = dict(zip(indices, results, strict=True))
    build_pyramid = Pyramid.from_cells if layout.octaves_only else Pyramid.from_levels
    for offset, row in enumerate(rows):
        planes = {
            level.index: batches[level.index][offset, :, : level.shape[0], : level.shape[1]]
            for level in layout.get_stored_levels(row.size, level_range)
        }
        yield build_pyramid(row.size, layout.spec, level_range, planes)
