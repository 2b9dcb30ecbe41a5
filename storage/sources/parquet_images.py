"""Parquet files that hold encoded images in a column, as Hugging Face data sets do."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from fastpyr.errors import InputError
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.io.refs import TableRow
from fastpyr.storage.sources import table_rows
from fastpyr.storage.sources.container_files import Archive, Member, MemberLocation
from fastpyr.storage.sources.file_views import open_with_retry
from fastpyr.storage.sources.table_rows import ImageColumns

BATCH_ROWS = 32  # a row group may hold gigabytes
BUFFER_BYTES = 1 << 20


def has_image_bytes(url: str) -> bool:
    """Return whether `url` is a Parquet file with a column of encoded images."""
    with suppress(OSError, InputError, pa.ArrowException), open_with_retry(url) as file:
        return table_rows.select_arrow_columns(pq.read_schema(file)).content is not None
    return False


class ParquetImages(Archive):
    """An image's location is its row index. Its name is its path if all are unique, else that."""

    kind = "parquet"
    suffixes = frozenset({".parquet"})
    has_file_members = False

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._parquet = pq.ParquetFile(
            file, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        self._columns = ImageColumns(None, None)
        with suppress(InputError):
            self._columns = table_rows.select_arrow_columns(self._parquet.schema_arrow)
        metadata = self._parquet.metadata
        row_counts = (
            metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)
        )
        self._group_offsets = [0, *accumulate(row_counts)]
        self._batches: Iterator[Any] = iter(())
        self._batch: list[Any] = []
        self._batch_offset = -1  # the row index of `_batch[0]`; -1 before the first read

    def is_unrelated(self, extension: str) -> bool:
        return self._columns.content is None

    def list_members(self, every: int) -> Iterator[Member]:
        rows = self._read_rows()
        paths = {row.path for row in rows}
        is_named = len(paths - {None}) == len(rows)
        for index, row in enumerate(rows):
            yield Member(str(row.path) if is_named else f"{index:06}", (index,), row)

    def _read_rows(self) -> list[TableRow]:
        """Return each row's path and other columns, without reading the images."""
        schema = self._parquet.schema_arrow
        path_name, content_name = self._columns
        if content_name is None:
            raise ImageError("the Parquet file has no column of encoded images")
        names = [
            field.name
            for field in schema
            if field.name != content_name
            and not field.name.startswith("__")
            and not table_rows.is_image_struct(field.type)
        ]
        table = self._parquet.read(names, use_threads=False)
        if path_name is None:
            path_name = "path"
            table = table.append_column(path_name, self._read_struct_paths(content_name))
        columns = ImageColumns(path_name, None)
        entries = (table_rows.convert_arrow_rows(batch, columns) for batch in table.to_batches())
        return [row for batch_entries in entries for _, row in batch_entries]

    def _read_struct_paths(self, name: str) -> Any:
        data_type = self._parquet.schema_arrow.field(name).type
        if not table_rows.is_image_struct(data_type) or data_type.get_field_index("path") < 0:
            return pa.nulls(self._group_offsets[-1], pa.string())
        return self._parquet.read([f"{name}.path"], use_threads=False).flatten()[0]

    def read_member(self, location: MemberLocation) -> bytes:
        (index,) = location
        group_index = bisect_right(self._group_offsets, index) - 1
        group_offset = self._group_offsets[group_index]
        if not group_offset <= self._batch_offset <= index:
            self._batches = self._parquet.iter_batches(
                BATCH_ROWS, [group_index], [self._columns.content], use_threads=False
            )
            self._batch = []
            self._batch_offset = group_offset
        while index >= self._batch_offset + len(self._batch):
            next_offset = self._batch_offset + len(self._batch)
            self._batch_offset = -1  # so that a failed read starts again
            self._batch = next(self._batches)[0]
            self._batch_offset = next_offset
        content = self._batch[index - self._batch_offset].as_py()
        if isinstance(content, dict):
            content = content["bytes"]
        if content is None:
            raise ImageError("its row has no image")
        return bytes(content)
