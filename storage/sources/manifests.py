"""Manifests: lists of images as text, CSV or Parquet. Paths are relative to the manifest."""

import os
import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote

lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from fastpyr.errors import InputError
from fastpyr.storage.io import files
from fastpyr.storage.io.local_paths import has_root, strip_file_scheme
from fastpyr.storage.io.refs import TableRow, is_hidden
from fastpyr.storage.io.urls import escape_invalid_utf8, is_http_url, is_remote, redact_url
from fastpyr.storage.sources import table_rows
from fastpyr.storage.sources.file_views import open_with_retry
from fastpyr.storage.sources.manifest_text import read_text_entries
from fastpyr.storage.sources.parquet_images import has_image_bytes

PARQUET_BATCH_ROWS = 4096
LABEL_SUFFIXES = (".txt", ".csv", ".json", ".xml")
METADATA_PREFIXES = (".", "_")  # of files such as _SUCCESS and _metadata


def read_manifest(url: str, skipped: Counter[str] | None = None) -> Iterator[tuple[str, str]]:
    """Yield the name and URL of each entry. The name is the entry without its credentials."""
    return ((name, entry_url) for name, entry_url, _ in read_manifest_rows(url, skipped))


def read_manifest_rows(
    url: str, skipped: Counter[str] | None = None
) -> Iterator[tuple[str, str, TableRow]]:
    """Yield the name, URL and row of each entry.

    Hidden files and label files, which a list made by `find` includes, are counted in `skipped`.
    """
    directory = (redact_url(url) if is_http_url(url) else url).rpartition("/")[0]
    for entry, row in _read_entries(url):
        if not entry:
            continue
        if not is_http_url(entry) and _is_hidden_or_label(entry):
            if skipped is not None:
                skipped[posixpath.splitext(entry)[1].lower()] += 1
            continue
        entry = strip_file_scheme(entry)
        if not is_remote(entry):
            entry = posixpath.normpath(entry.replace("\\", "/"))
            if not has_root(entry):
                yield entry, f"{directory}/{entry}", row
                continue
            if is_remote(url):
                raise InputError(
                    f"{redact_url(url)} is remote, so it may not name the local file {entry}"
                )
        yield redact_url(entry).removeprefix(f"{directory}/"), entry, row


def is_manifest_directory(url: str) -> bool:
    """Return whether a directory is a Parquet table in parts, as Dask and Spark write.

    If the parts hold the images themselves, it is an ordinary directory of containers.
    """
    if is_http_url(url):
        return False
    has_parts = False
    for name, is_directory in _iterate_directory(url):
        if name.startswith(METADATA_PREFIXES):
            continue
        if is_directory:
            is_part = "=" in name and is_manifest_directory(f"{url}/{name}")  # a partition
        else:
            is_part = name.lower().endswith(".parquet")
            if is_part and not has_parts and has_image_bytes(f"{url}/{name}"):
                return False
        if is_part:
            has_parts = True
        elif not url.lower().endswith(".parquet"):
            return False
    return has_parts


def _iterate_directory(url: str) -> Iterator[tuple[str, bool]]:
    """Yield (name, is_directory) lazily, as a directory of images may have millions."""
    if is_remote(url):
        for info in files.iterate_directory(url):
            yield posixpath.basename(info["name"]), info["type"] == "directory"
    else:
        with os.scandir(url) as entries:
            yield from ((entry.name, entry.is_dir()) for entry in entries)


def _is_hidden_or_label(entry: str) -> bool:
    return is_hidden(entry.rpartition("/")[2]) or entry.lower().endswith(LABEL_SUFFIXES)


def _is_directory(url: str) -> bool:
    if not is_remote(url):
        return Path(url).is_dir()
    return not is_http_url(url) and (files.read_file_metadata(url) or {}).get("type") == "directory"


def _read_entries(url: str) -> Iterator[tuple[str | None, TableRow]]:
    suffix = posixpath.splitext(redact_url(url))[1].lower()
    if _is_directory(url):
        return _read_parquet_directory(url, {})
    if suffix == ".parquet":
        return _read_parquet_entries(url, {})
    entries = read_text_entries(url, is_table=suffix in (".csv", ".tsv"))
    return ((entry, TableRow(escape_invalid_utf8(redact_url(entry)))) for entry in entries)


def _read_parquet_directory(
    url: str, partition_values: Mapping[str, str]
) -> Iterator[tuple[str | None, TableRow]]:
    for name, is_directory in sorted(_iterate_directory(url)):
        if name.startswith(METADATA_PREFIXES):
            continue
        if is_directory:
            column_name, separator, value = map(unquote, name.partition("="))
            new_values = {column_name: value} if separator else {}
            yield from _read_parquet_directory(f"{url}/{name}", {**partition_values, **new_values})
        elif name.lower().endswith(".parquet"):
            yield from _read_parquet_entries(f"{url}/{name}", partition_values)


def _read_parquet_entries(
    url: str, partition_values: Mapping[str, str]
) -> Iterator[tuple[str | None, TableRow]]:
    with open_with_retry(url) as file:
        try:
            table = pq.ParquetFile(file, pre_buffer=False)
            columns = table_rows.select_arrow_columns(table.schema_arrow, redact_url(url))
            if columns.path is None:
                raise InputError(f"{redact_url(url)} holds images, so it cannot be in a manifest")
            names = [
                name
                for name in table.schema_arrow.names
                if name != columns.content and not name.startswith("__")  # an unnamed index
            ]
            for batch in table.iter_batches(PARQUET_BATCH_ROWS, columns=names, use_threads=False):
                rows = batch
                for name in sorted(partition_values.keys() - names):
                    rows = rows.append_column(name, pa.repeat(partition_values[name], len(rows)))
                yield from table_rows.convert_arrow_rows(rows, columns._replace(content=None))
        except pa.ArrowException as error:
            raise InputError(f"cannot read {redact_url(url)}: {error}") from error
