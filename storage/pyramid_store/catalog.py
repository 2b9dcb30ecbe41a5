"""A store's table of images: the row of each, and the source of its pixels."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fastpyr.storage.io.files import compute_digest, write_bytes
from fastpyr.storage.io.formats import CorruptDataError
from fastpyr.storage.io.refs import STORE_KIND, ImageRef
from fastpyr.storage.io.urls import escape_invalid_utf8, redact_url
from fastpyr.storage.zarr.hierarchy import REPAIR_ADVICE, read_required_file

CATALOG_FILE = "catalog.parquet"
_ESCAPED_URL_PREFIX = "percent-encoded:"
SCHEMA = pa.schema(
    {
        "image": pa.string(),
        "height": pa.int32(),
        "width": pa.int32(),
        "row": pa.int64(),  # null for an image that failed
        "error": pa.string(),
        "url": pa.string(),
        "kind": pa.string(),
        "at": pa.string(),
        "key": pa.string(),
        "pixels": pa.uint32(),
    }
)


def build_entry(
    origin: ImageRef, row: int | None = None, pixels: int | None = None
) -> dict[str, Any]:
    """Return the entry for an image's source, its row in its bucket and its pixel checksum."""
    height, width = origin.size or (None, None)
    return {
        "image": origin.name,
        "height": height,
        "width": width,
        "row": row,
        "error": None if origin.error is None else escape_invalid_utf8(origin.error),
        "url": _escape_url(redact_url(origin.url)),
        "kind": origin.kind,
        "at": json.dumps(origin.location),
        "key": origin.key,
        "pixels": origin.checksum if pixels is None else pixels,
    }


def _escape_url(url: str) -> str:
    """Return `url` as valid UTF-8, which Parquet requires and file names need not be."""
    if escape_invalid_utf8(url) == url:
        return url
    return _ESCAPED_URL_PREFIX + quote(url, errors="surrogateescape")


def _unescape_url(url: str) -> str:
    if not url.startswith(_ESCAPED_URL_PREFIX):
        return url
    return unquote(url.removeprefix(_ESCAPED_URL_PREFIX), errors="surrogateescape")


def build_table(entries: Iterable[Mapping[str, Any]]) -> pa.Table:
    """Return a catalog of these entries."""
    return pa.Table.from_pylist(list(entries), SCHEMA)


def write_catalog(url: str, catalog: pa.Table) -> None:
    """Write the catalog of the store or mined set at `url`."""
    sink = pa.BufferOutputStream()
    pq.write_table(catalog, sink, compression="zstd", write_page_checksum=True)
    write_bytes(f"{url}/{CATALOG_FILE}", sink.getvalue().to_pybytes())


def read_catalog(url: str) -> pa.Table:
    """Return the catalog of a store or mined set, with its checksums verified."""
    reader = pa.BufferReader(read_required_file(url, CATALOG_FILE))
    with suppress(pa.ArrowException, OSError, ValueError):
        parquet_file = pq.ParquetFile(reader, page_checksum_verification=True)
        catalog = parquet_file.read()
        if catalog.schema == SCHEMA and len(catalog) == parquet_file.metadata.num_rows:
            return catalog
    raise CorruptDataError(f"{redact_url(url)} has a damaged {CATALOG_FILE}: {REPAIR_ADVICE}")


def iterate_entries(catalog: pa.Table) -> Iterator[dict[str, Any]]:
    """Yield each entry, converting a batch at a time to bound memory."""
    for batch in catalog.to_batches(max_chunksize=4096):
        yield from batch.to_pylist()


def build_stored_ref(url: str, entry: Mapping[str, Any]) -> ImageRef:
    """Return a reference to an entry's pyramid. It includes its source, for use by workers."""
    name = entry["image"]
    row = entry["row"]
    size = None if row is None else (entry["height"], entry["width"])
    source_url = _unescape_url(entry["url"])
    location = row, source_url, entry["kind"], entry["at"], entry["key"], entry["pixels"]
    key = compute_digest(name, *location)
    return ImageRef(name, url, STORE_KIND, location, key, size=size, error=entry["error"])


def get_original_ref(stored: ImageRef) -> ImageRef:
    """Return a reference to the image that a stored pyramid was computed from."""
    _, url, kind, location, key, pixel_checksum = stored.location
    return stored._replace(
        url=stored.origin_url or url,
        kind=kind,
        location=tuple(json.loads(location)),
        key=key,
        file_image_count=1,
        checksum=pixel_checksum,
        origin_url=None,
    )


def find_entry(catalog: pa.Table, name: str) -> dict[str, Any]:
    """Return the entry of the image `name`. Raise KeyError if there is none."""
    index = pc.index(catalog["image"], escape_invalid_utf8(str(name))).as_py()
    if index < 0:
        examples = ", ".join(map(repr, catalog["image"][:3].to_pylist()))
        raise KeyError(f"no image {name!r} in the store; it has names such as {examples}")
    return next(iterate_entries(catalog.slice(index, 1)))
