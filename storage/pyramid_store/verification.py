"""Finding the missing and corrupt files of a store."""

import re
from collections.abc import Mapping
from typing import Any

from fastpyr.storage.io import files
from fastpyr.storage.io.formats import CorruptDataError, translate_format_errors
from fastpyr.storage.io.urls import redact_url
from fastpyr.storage.pyramid_store.catalog import read_catalog
from fastpyr.storage.pyramid_store.layout import FORMAT, StoreLayout
from fastpyr.storage.zarr.chunks import ChunkStore
from fastpyr.storage.zarr.hierarchy import read_manifest, verify_hierarchy
from fastpyr.storage.zarr.metadata import get_chunk_shape

# A store may hold terabytes. Readers verify the remaining chunks as they read them.
MAX_VERIFIED_BYTES = 512 << 20
_BLOCK_FILE_NAME = re.compile(r"(\d+)x(\d+)/level_(-?\d+)/\w+/c\.(\d+)\.0\.(\d+)\.(\d+)")


def find_corrupt_files(
    url: str, layout: StoreLayout, expected_sizes: Mapping[str, int | None]
) -> set[str]:
    """Return the block files that are missing, have another size, or fail their checksums.

    An expected size of None matches any size. Checksums are verified for the most recently
    modified files, up to `MAX_VERIFIED_BYTES`: those that an edit or a power failure affects.
    """
    metadata = files.list_files(url)
    corrupt_names = {
        name
        for name, size in expected_sizes.items()
        if name not in metadata or size not in (None, metadata[name]["size"])
    }
    names = expected_sizes.keys() - corrupt_names
    verified_bytes = 0
    for name in sorted(names, key=lambda name: _get_mtime(metadata[name]), reverse=True):
        if verified_bytes >= MAX_VERIFIED_BYTES:
            break
        verified_bytes += metadata[name]["size"]
        if not _is_decodable(url, layout, name):
            corrupt_names.add(name)
    return corrupt_names


def _get_mtime(metadata: Mapping[str, Any]) -> Any:
    return metadata.get("mtime") or metadata.get("LastModified") or 0


def _is_decodable(url: str, layout: StoreLayout, name: str) -> bool:
    match = _BLOCK_FILE_NAME.fullmatch(name)
    if match is None:
        return False
    width, height, level_index, block_index, tile_y, tile_x = map(int, match.groups())
    bucket = height, width
    length = (block_index + 1) * layout.get_block_length(bucket)
    metadata = layout.build_metadata(bucket, level_index, length)
    grid_indices = block_index, 0, tile_y, tile_x
    region = tuple(
        slice(index * step, min((index + 1) * step, stop))
        for index, step, stop in zip(
            grid_indices, get_chunk_shape(metadata), metadata["shape"], strict=True
        )
    )
    store = ChunkStore(url)
    store.fetch_files([name])
    # A block that is not full has no chunks for its last rows.
    array = store.open_array(
        layout.get_array_path(bucket, level_index), metadata, allow_missing_chunks=True
    )
    try:
        store.wait_for_results([array[region].read()])
    except CorruptDataError:
        return False
    return True


def verify_store_index(url: str) -> None:
    """Raise InputError unless a store is finished, and all that `finish_store` wrote is intact."""
    manifest = read_manifest(url, FORMAT)
    verify_hierarchy(url, manifest)
    row_indices = read_catalog(url)["row"]
    with translate_format_errors(redact_url(url), f"a {FORMAT}"):
        if len(row_indices) - row_indices.null_count != sum(manifest["buckets"].values()):
            raise ValueError("its catalog and its manifest count different numbers of images")
