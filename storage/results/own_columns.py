"""A source table's own columns, which the `images` table carries after its standard ones."""

from base64 import b64decode, b64encode
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby

import pyarrow as pa

from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.results.tables import DETECTIONS_SCHEMA, IMAGES_SCHEMA

RESERVED_NAMES = frozenset({*DETECTIONS_SCHEMA.names, *IMAGES_SCHEMA.names, "parts", "result"})
COLLISION_PREFIX = "source_"


def rename_own_columns(names: Collection[str]) -> list[str]:
    """Return the names under which a table's columns appear in a result."""
    new_names = []
    for name in names:
        new_name = name
        while new_name in RESERVED_NAMES or (new_name != name and new_name in names):
            new_name = COLLISION_PREFIX + new_name
        new_names.append(new_name)
    return new_names


def append_own_columns(images: pa.Table, refs: Sequence[ImageRef]) -> pa.Table:
    """Return an `images` table with the own columns of each reference's row."""
    if all(ref.row is None or ref.row.schema is None for ref in refs):
        return images
    tables = []
    offset = 0
    for schema, group in groupby(
        (ref.row for ref in refs), lambda row: row.schema if row else None
    ):
        value_rows = [row.values if row else () for row in group]
        table = images.slice(offset, len(value_rows))
        offset += len(value_rows)
        if schema is not None:
            names = rename_own_columns(schema.names)
            value_columns = zip(*value_rows, strict=True)
            for name, data_type, values in zip(names, schema.types, value_columns, strict=True):
                table = table.append_column(name, pa.array(values, data_type))
        tables.append(table)
    schema = unify_schemas(table.schema for table in tables)
    return pa.concat_tables([conform_table(table, schema) for table in tables])


def unify_schemas(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Return the union of the columns. One that has no common type becomes text."""
    fields: dict[str, pa.Field] = {}
    for schema in schemas:
        for field in schema:
            earlier_field = fields.setdefault(field.name, field)
            if earlier_field.type != field.type:
                pair = [pa.schema([earlier_field]), pa.schema([field])]
                try:
                    fields[field.name] = pa.unify_schemas(pair, promote_options="permissive")[0]
                except pa.ArrowException:
                    fields[field.name] = field.with_type(pa.string())
    return pa.schema(fields.values())


def conform_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return `table` with the columns and types of `schema`. Those that it lacks are null."""
    if table.schema == schema:
        return table
    columns = [
        _convert_column(table[field.name], field.type)
        if field.name in table.column_names
        else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def _convert_column(column: pa.ChunkedArray, data_type: pa.DataType) -> pa.ChunkedArray:
    if pa.types.is_nested(column.type) and data_type == pa.string():  # Arrow has no such cast
        return pa.array([None if value is None else str(value) for value in column.to_pylist()])
    return column.cast(data_type, safe=False)


def encode_schema(schema: pa.Schema) -> str:
    """Return a schema as text for a commit, so that opening a result reads no Parquet footer."""
    return b64encode(schema.serialize()).decode()


def decode_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(b64decode(text)))
