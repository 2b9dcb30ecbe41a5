"""From a pandas or Arrow table, or a list, to rows: an image, and the table's other columns."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
lazy import pandas as pd

from fastpyr.errors import InputError
from fastpyr.storage.io.refs import TableRow
from fastpyr.storage.io.urls import escape_invalid_utf8, redact_url

type Entries = list[tuple[str | None, TableRow]]  # each row, after its whole path or URL

# In order of preference. Letter case, spaces and underscores are ignored.
PATH_COLUMNS = (
    *("path", "url", "uri", "filepath", "imagepath", "imageurl", "image", "file", "filename"),
    *("imagename", "imagefile", "imgpath", "imgurl"),
)
# Beside a column of paths, a binary column of another name is metadata, such as a hash.
CONTENT_COLUMNS = (
    *("image", "img", "imagebytes", "imagedata", "bytes", "content", "data"),
    *("jpg", "jpeg", "png", "webp"),
)


class ImageColumns(NamedTuple):
    """The columns that give a table's images. At least one is set."""

    path: str | None
    content: str | None

    def get_path_alias(self) -> str | None:
        """Return the name of the path column, unless a result has a column of that name."""
        return None if self.path in ("path", "image") else self.path


def find_path_column(names: Sequence[str]) -> int | None:
    """Return the index of the column that holds paths or URLs; None if no name matches."""
    normalized = ["".join(filter(str.isalpha, name.lower())) for name in names]
    return next((normalized.index(name) for name in PATH_COLUMNS if name in normalized), None)


def select_image_columns(
    names: Sequence[str], binary_names: Collection[str], table_name: str = "source"
) -> ImageColumns:
    """Choose among `names`, of which `binary_names` can hold images."""
    content_names = [
        name
        for name in binary_names
        if "".join(filter(str.isalpha, name.lower())) in CONTENT_COLUMNS
    ]
    other_names = [name for name in names if name not in content_names]
    path_index = find_path_column(other_names)
    if path_index is None and not content_names and len(binary_names) == 1:
        content_names = list(binary_names)
    if path_index is None and not content_names:
        raise InputError(
            f"{table_name} has no column of images: name one path, url or image; "
            f"its columns are {list(names)}"
        )
    path_name = None if path_index is None else other_names[path_index]
    return ImageColumns(path_name, next(iter(content_names), None))


def is_image_struct(data_type: pa.DataType) -> bool:
    """Return whether a type is the one in which Hugging Face data sets store images."""
    return bool(pa.types.is_struct(data_type) and data_type.get_field_index("bytes") >= 0)


def _is_binary_type(data_type: pa.DataType) -> bool:
    return data_type in (pa.binary(), pa.large_binary()) or is_image_struct(data_type)


def select_arrow_columns(schema: pa.Schema, table_name: str = "source") -> ImageColumns:
    binary_names = [field.name for field in schema if _is_binary_type(field.type)]
    return select_image_columns(schema.names, binary_names, table_name)


def select_pandas_columns(frame: pd.DataFrame) -> ImageColumns:
    """Choose the columns of a frame, which may be the empty `meta` of a Dask DataFrame."""
    if not frame.columns.is_unique:
        raise InputError(f"source must have unique column names; got {list(frame.columns)}")
    binary_names = [name for name in frame.columns if _is_binary_series(frame[name])]
    return select_image_columns(list(frame.columns), binary_names)


def _is_binary_series(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.ArrowDtype):
        return _is_binary_type(column.dtype.pyarrow_dtype)
    if column.dtype != object:
        return False
    value = next((value for value in column if not _is_null(value)), b"")
    return isinstance(value, bytes | np.ndarray) or (
        isinstance(value, Mapping) and "bytes" in value
    )


def normalize_frame(frame: Any) -> Any:
    """Return a pandas or Dask DataFrame with string column names, and a named index as a column."""
    index_names = frame.index.names if isinstance(frame, pd.DataFrame) else [frame.index.name]
    if all(name is not None and name not in frame.columns for name in index_names):
        frame = frame.reset_index()
    return frame.rename(columns={name: str(name) for name in frame.columns})


def convert_items(items: Iterable[Any]) -> Entries:
    """Return the rows of paths, encoded files or pixel arrays, which have no other columns."""
    return _build_entries(items, None, {}, None)


def convert_pandas_rows(frame: pd.DataFrame, columns: ImageColumns) -> Entries:
    other_columns = {
        name: _convert_series(frame[name]) for name in frame.columns if name not in columns
    }
    paths, contents = (None if name is None else frame[name].tolist() for name in columns)
    return _build_entries(paths, contents, other_columns, columns.get_path_alias())


def _convert_series(column: pd.Series) -> pa.Array:
    try:
        return pa.array(column, from_pandas=True)
    except pa.ArrowException, OverflowError:  # objects, or values of several types
        return pa.array(column.map(str, na_action="ignore"), pa.string(), from_pandas=True)


def convert_arrow_rows(batch: pa.RecordBatch, columns: ImageColumns) -> Entries:
    other_columns = {name: batch[name] for name in batch.schema.names if name not in columns}
    paths = None if columns.path is None else batch[columns.path].cast(pa.string()).to_pylist()
    contents = None if columns.content is None else batch[columns.content].to_pylist()
    return _build_entries(paths, contents, other_columns, columns.get_path_alias())


def _build_entries(
    paths: Iterable[Any] | None,
    contents: Sequence[Any] | None,
    other_columns: Mapping[str, pa.Array],
    path_alias: str | None,
) -> Entries:
    parsed_items = list(map(_parse_item, contents if paths is None else paths))  # type: ignore[arg-type]
    if paths is not None and contents is not None:
        parsed_items = [
            (path, _parse_item(content)[1])
            for (path, _), content in zip(parsed_items, contents, strict=True)
        ]
    public_paths = [path and escape_invalid_utf8(redact_url(path)) for path, _ in parsed_items]
    fields = []
    value_lists: list[Sequence[Any]] = []
    if path_alias is not None:
        fields.append((path_alias, pa.string()))
        value_lists.append(public_paths)
    for name, column in other_columns.items():
        if not is_image_struct(column.type):  # further images, such as masks, are not copied
            is_encoded = pa.types.is_dictionary(column.type)
            fields.append((name, column.type.value_type if is_encoded else column.type))
            value_lists.append(column.to_pylist())
    schema = pa.schema(fields) if fields else None
    value_rows = zip(*value_lists, strict=True) if fields else repeat((), len(parsed_items))
    return [
        (path, TableRow(public_path, schema, values, content))
        for (path, content), public_path, values in zip(
            parsed_items, public_paths, value_rows, strict=True
        )
    ]


def _parse_item(item: Any) -> tuple[str | None, Any]:
    """Return the path and the content in a cell. Either may be None."""
    if isinstance(item, str | os.PathLike):
        return str(os.fsdecode(item)) or None, None
    if isinstance(item, bytes | np.ndarray):
        return None, item
    if isinstance(item, Mapping) and "bytes" in item:
        return item.get("path") or None, item["bytes"]
    if _is_null(item):
        return None, None
    raise InputError(
        f"source must contain paths, URLs, bytes or pixel arrays; got a {type(item).__name__}"
    )


def _is_null(value: Any) -> bool:
    return pd.isna(value) is True
