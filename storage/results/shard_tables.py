"""A shard's two tables in the current schema, and their conversion to pandas.

Schema version 1 lacks `probability`, `path`, `video`, `frame` and `time`. Its tables are upgraded
as they are read, and on disk when a run changes their output.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import pyarrow as pa
lazy import pandas as pd
lazy import pyarrow.compute as pc

from fastpyr.core.common.arrays import Array
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.results.own_columns import encode_schema
from fastpyr.storage.results.tables import (
    IMAGES_SCHEMA,
    PROVENANCE_SCHEMA,
    build_provenance_columns,
)

SCHEMA_VERSION = 2
_IMAGE_ONLY_COLUMNS = ("image", "width", "height", "status", "error")


def is_current_schema(commit_value: Mapping[str, Any]) -> bool:
    return bool(commit_value.get("version") == SCHEMA_VERSION)


def describe_schema(images: pa.Table) -> dict[str, Any]:
    """Return the entries of a commit's value that describe its tables."""
    if images.schema == IMAGES_SCHEMA:
        return {"version": SCHEMA_VERSION}
    return {"version": SCHEMA_VERSION, "images_schema": encode_schema(images.schema)}


def upgrade_images_table(images: pa.Table, refs: Iterable[ImageRef]) -> pa.Table:
    """Return an `images` table with the columns that derive from its shard's references."""
    if "path" in images.column_names:
        return images
    refs_by_name = {ref.name: ref for ref in refs}
    columns = build_provenance_columns([refs_by_name[name] for name in images["image"].to_pylist()])
    for field, column in zip(PROVENANCE_SCHEMA, columns, strict=True):
        images = images.append_column(field, column)
    return images


def join_image_columns(
    detections: pa.Table,
    images: pa.Table,
    image_indices: Array | None = None,
    extra_names: Collection[str] = (),
) -> pa.Table:
    """Return the detections with their images' provenance, own columns and `extra_names`."""
    indices = image_indices
    if indices is None:
        indices = pc.index_in(detections["image"], images["image"])
    names = [name for name in images.column_names if name not in _IMAGE_ONLY_COLUMNS]
    for name in *names, *extra_names:
        detections = detections.append_column(name, images[name].take(indices))
    return detections


def convert_to_pandas(table: pa.Table) -> pd.DataFrame:
    """Return a DataFrame whose dtypes do not depend on whether a column has nulls."""

    def get_nullable_dtype(data_type: pa.DataType) -> Any:
        if pa.types.is_integer(data_type):
            return pd.api.types.pandas_dtype(str(data_type).replace("u", "U").replace("i", "I"))
        return pd.BooleanDtype() if pa.types.is_boolean(data_type) else None

    return table.to_pandas(types_mapper=get_nullable_dtype, use_threads=False)
