"""The JSON metadata and the file names of Zarr v3 groups and arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

METADATA_FILE = "zarr.json"
# Matches the files of one node. TensorStore leaves a `.__lock` file if killed during a write.
NODE_FILE_PATTERN = r"(?:zarr\.json|c(?:\.\d+)+)(?:(?:_[0-9a-f]+)?\.__lock)?"
LITTLE_ENDIAN_CODEC = {"name": "bytes", "configuration": {"endian": "little"}}
CHECKSUM_CODEC = {"name": "crc32c"}


def format_chunk_key(*grid_indices: int) -> str:
    """Return the file name of the chunk at these indices of the chunk grid."""
    return ".".join(["c", *map(str, grid_indices)])


def build_array_metadata(
    dimensions: Sequence[str],
    shape: Sequence[int],
    chunk_shape: Sequence[int],
    dtype: str,
    codecs: Sequence[Mapping[str, Any]],
    fill_value: object,
) -> dict[str, Any]:
    """Return the content of an array's `zarr.json`."""
    return {
        "zarr_format": 3,
        "node_type": "array",
        "dimension_names": dimensions,
        "shape": shape,
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": codecs,
        "fill_value": fill_value,
    }


def build_group_metadata(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a group's `zarr.json`."""
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def get_chunk_shape(metadata: Mapping[str, Any]) -> Sequence[int]:
    """Return the shape that one file of an array holds."""
    return list(metadata["chunk_grid"]["configuration"]["chunk_shape"])
