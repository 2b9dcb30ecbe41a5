"""The groups and small arrays of a Zarr v3 dataset, and the manifest that identifies it.

A store has thousands of these nodes. zarr-python takes milliseconds for each, longer in total than
caching a few hundred images, so this module encodes and decodes them itself.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
lazy from numcodecs import VLenUTF8, Zstd

from fastpyr.core.common.arrays import Array
from fastpyr.errors import InputError
from fastpyr.storage.io import files
from fastpyr.storage.io.formats import (
    CorruptDataError,
    check_format_version,
    translate_format_errors,
)
from fastpyr.storage.io.urls import is_http_url, redact_url
from fastpyr.storage.zarr.chunks import ChunkStore
from fastpyr.storage.zarr.metadata import (
    LITTLE_ENDIAN_CODEC,
    METADATA_FILE,
    build_array_metadata,
    build_group_metadata,
    format_chunk_key,
    get_chunk_shape,
)

VERSION = 1
MANIFEST_FILE = "fastpyr.json"
MAX_CHUNK_BYTES = 8 << 20
REPAIR_ADVICE = "run the command that wrote it again"
_ESTIMATED_STRING_BYTES = 128
_STRING_CODEC = {"name": "vlen-utf8", "configuration": {}}
_ZSTD_CODEC = {"name": "zstd", "configuration": {"level": 1, "checksum": True}}
_CONSOLIDATED_HEADER = {"kind": "inline", "must_understand": False}


class HierarchyWriter:
    """Collects the nodes of the dataset at `url`. They become visible with `finish`."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._nodes: dict[str, Mapping[str, Any]] = {}
        self._pending_files: dict[str, bytes] = {}

    def add_node(self, path: str, metadata: Mapping[str, Any]) -> None:
        """Add the metadata of a group, or of an array whose chunks are written elsewhere."""
        self._nodes[path] = metadata
        self._pending_files[f"{path}/{METADATA_FILE}"] = json.dumps(metadata).encode()

    def add_group(self, path: str, **attributes: Any) -> None:
        self.add_node(path, build_group_metadata(attributes))

    def add_scalar(self, path: str, value: float | bool) -> None:
        """Add a scalar array. `value` is its fill value, which saves a chunk file."""
        dtype = np.asarray(value).dtype.name
        self.add_node(path, build_array_metadata((), (), (), dtype, [LITTLE_ENDIAN_CODEC], value))

    def add_array(
        self, path: str, dimensions: Sequence[str], values: Array, **attributes: Any
    ) -> None:
        """Add an array of numbers or strings, chunked along its first dimension."""
        is_string = values.dtype.kind in "OTU"
        if is_string:
            dtype, codec = "string", _STRING_CODEC
            fill_value = ""
            row_bytes = _ESTIMATED_STRING_BYTES
        else:
            dtype, codec = values.dtype.name, LITTLE_ENDIAN_CODEC
            fill_value = values.dtype.type().item()
            row_bytes = max(1, values[:1].nbytes)
        rows_per_chunk = max(1, min(len(values), MAX_CHUNK_BYTES // row_bytes))
        chunk_shape = (rows_per_chunk, *(max(1, length) for length in values.shape[1:]))
        metadata = build_array_metadata(
            dimensions, values.shape, chunk_shape, dtype, [codec, _ZSTD_CODEC], fill_value
        )
        self.add_node(path, metadata | {"attributes": attributes})
        for index, name in enumerate(list_chunk_files(path, metadata)):
            rows = values[index * rows_per_chunk :][:rows_per_chunk]
            chunk = np.full(chunk_shape, fill_value, object if is_string else values.dtype)
            chunk[: len(rows)] = rows
            data = VLenUTF8().encode(chunk) if is_string else chunk.tobytes()
            self._pending_files[name] = bytes(Zstd(level=1, checksum=True).encode(data))

    def flush(self) -> list[str]:
        """Write the files of the nodes added since the last call, and return their names."""
        contents, self._pending_files = self._pending_files, {}
        ChunkStore(self._url).write_files(contents)
        return list(contents)

    def finish(self, manifest: Mapping[str, Any]) -> None:
        """Write the root group, with all metadata consolidated in it, and then the manifest."""
        self.flush()
        manifest = {**manifest, "version": VERSION, "finished": True}
        files.write_json(f"{self._url}/{METADATA_FILE}", _build_root(manifest, self._nodes))
        files.write_json(f"{self._url}/{MANIFEST_FILE}", manifest)


def _build_root(attributes: Mapping[str, Any], nodes: Mapping[str, Any]) -> dict[str, Any]:
    consolidated = _CONSOLIDATED_HEADER | {"metadata": nodes}
    return build_group_metadata(attributes) | {"consolidated_metadata": consolidated}


def list_chunk_files(path: str, metadata: Mapping[str, Any]) -> list[str]:
    """Return the names of the chunk files of an array that `add_array` wrote."""
    length, *other_lengths = metadata["shape"]
    chunk_count = -(-length // get_chunk_shape(metadata)[0])
    zeros = [0] * len(other_lengths)
    return [f"{path}/{format_chunk_key(index, *zeros)}" for index in range(chunk_count)]


def read_array(url: str, path: str) -> Array:
    """Return an array that `add_array` wrote. Unlike in Zarr, a missing chunk is an error."""
    with translate_format_errors(redact_url(f"{url}/{path}"), "a Zarr array"):
        return _decode_array(url, path, _read_metadata(url, f"{path}/{METADATA_FILE}"))


def _decode_array(url: str, path: str, metadata: Mapping[str, Any]) -> Array:
    is_string = metadata["data_type"] == "string"
    values = np.empty(metadata["shape"], object if is_string else metadata["data_type"])
    chunk_shape = get_chunk_shape(metadata)
    for index, name in enumerate(list_chunk_files(path, metadata)):
        data = Zstd().decode(read_required_file(url, name))
        chunk = VLenUTF8().decode(data) if is_string else np.frombuffer(data, values.dtype)
        rows = values[index * chunk_shape[0] :][: chunk_shape[0]]
        rows[...] = chunk.reshape(chunk_shape)[: len(rows)]
    return values


def read_required_file(url: str, name: str) -> bytes:
    """Return the content of a file of the dataset. Raise CorruptDataError if it is missing."""
    try:
        return files.read_bytes(f"{url}/{name}")
    except FileNotFoundError:
        raise CorruptDataError(
            f"{redact_url(url)} is damaged (it has lost {name}): {REPAIR_ADVICE}"
        ) from None


def _read_metadata(url: str, name: str) -> dict[str, Any]:
    with translate_format_errors(redact_url(f"{url}/{name}"), "Zarr metadata"):
        return dict(json.loads(read_required_file(url, name)))


def verify_manifest(url: str, manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Compare a finished manifest with its copy in the root group, and return the root group."""
    root = _read_metadata(url, METADATA_FILE)
    attributes = root.get("attributes")
    if not isinstance(attributes, dict) or not manifest.items() <= attributes.items():
        raise CorruptDataError(
            f"{redact_url(url)} is damaged ({MANIFEST_FILE} and {METADATA_FILE} differ): "
            f"{REPAIR_ADVICE}"
        )
    return root


def verify_hierarchy(url: str, manifest: Mapping[str, Any]) -> None:
    """Raise CorruptDataError unless all that `HierarchyWriter` wrote is intact.

    All metadata is stored twice, and every chunk has a checksum.
    """

    def verify_node(path: str) -> None:
        metadata = _read_metadata(url, f"{path}/{METADATA_FILE}")
        with translate_format_errors(redact_url(f"{url}/{path}"), "a Zarr node"):
            if metadata != nodes[path]:
                raise ValueError(f"its {METADATA_FILE} differs from the consolidated copy")
            if _ZSTD_CODEC in metadata.get("codecs", ()):
                _decode_array(url, path, metadata)

    root = verify_manifest(url, manifest)
    with translate_format_errors(redact_url(f"{url}/{METADATA_FILE}"), "Zarr metadata"):
        nodes = dict(root["consolidated_metadata"]["metadata"])
        if root != _build_root(root["attributes"], nodes):
            raise ValueError("it has unexpected fields")
    list(files.map_concurrently(verify_node, nodes))


def mark_unfinished(url: str, manifest: Mapping[str, Any]) -> None:
    """Set "finished" to false. Other Zarr readers still see the nodes of the last finished run."""
    previous_manifest = {}
    with suppress(FileNotFoundError, CorruptDataError):  # but refuse a newer format
        previous_manifest = _read_any_manifest(url)
    manifest = {**previous_manifest, **manifest, "version": VERSION, "finished": False}
    files.write_json(f"{url}/{MANIFEST_FILE}", manifest)
    root = build_group_metadata({})
    with suppress(CorruptDataError):
        root = _read_metadata(url, METADATA_FILE)
    files.write_json(f"{url}/{METADATA_FILE}", root | {"attributes": manifest})


def read_format(url: str) -> str | None:
    """Return the format that the manifest at `url` names, or None if there is no manifest."""
    try:
        return str(_read_any_manifest(url)["format"])
    except FileNotFoundError, NotADirectoryError:
        return None
    except OSError, CorruptDataError:
        if is_http_url(url):  # a server may give any response for a path that it does not have
            return None
        raise


def _read_any_manifest(url: str) -> dict[str, Any]:
    manifest_url = f"{url}/{MANIFEST_FILE}"
    manifest: dict[str, Any] = files.read_json(manifest_url)
    check_format_version(manifest, manifest_url, VERSION)
    if not {"format", "finished"} <= manifest.keys():
        raise CorruptDataError(f"{redact_url(manifest_url)} is damaged: {REPAIR_ADVICE}")
    return manifest


def read_manifest(url: str, expected_format: str, *, finished: bool = True) -> dict[str, Any]:
    """Return the manifest of a dataset. With `finished`, reject an unfinished dataset."""
    try:
        manifest = _read_any_manifest(url)
    except FileNotFoundError, NotADirectoryError:
        raise InputError(f"there is no {expected_format} at {redact_url(url)}") from None
    if manifest["format"] != expected_format:
        raise InputError(f"{redact_url(url)} is a {manifest['format']}, not a {expected_format}")
    if finished and not manifest["finished"]:
        raise InputError(
            f"the {expected_format} {redact_url(url)} is unfinished: "
            "run the command that writes it again"
        )
    return manifest
