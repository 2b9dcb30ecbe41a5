"""Sources that are Python objects: tables, arrays, iterators and Dask collections."""

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import batched, chain, islice
from typing import Any

import pyarrow as pa
lazy import distributed
lazy import pandas as pd
lazy from dask.sizeof import sizeof

from fastpyr.storage.io.local_paths import join_paths, strip_file_scheme
from fastpyr.storage.io.refs import TableRow
from fastpyr.storage.io.urls import is_remote
from fastpyr.storage.sources import table_rows
from fastpyr.storage.sources.inline_images import URL_PREFIX
from fastpyr.storage.sources.table_rows import Entries, ImageColumns

SLICE_ROWS = 1024
DASK_SLICE_ROWS = 16_384
DASK_SLICE_BYTES = 16 << 20
PREFETCHED_PARTITIONS = 4
MAX_PARTITION_ATTEMPTS = 20  # an image that kills a worker also ends that worker's other tasks


class Table(ABC):
    """Rows that are read in slices. Relative paths start at the directory where it was created."""

    row_count: int | None = None  # an estimate, if not all rows have been read
    name_prefix = ""  # of the row numbers that name images without a path
    first_row_number = 0

    def __init__(self) -> None:
        self.directory = os.getcwd()  # noqa: PTH109 (joined with millions of strings)

    @abstractmethod
    def iterate_slices(self) -> Iterator[Entries]: ...

    def iterate_entries(self) -> Iterator[tuple[str, str, TableRow]]:
        """Yield the name, URL and row of each image. A row without one becomes a failed image."""
        entries = chain.from_iterable(self.iterate_slices())
        for row_number, (path, row) in enumerate(entries, self.first_row_number):
            name = row.path or f"{self.name_prefix}{row_number}"
            if path is None or row.content is not None:
                yield name, URL_PREFIX + name, row
            else:
                yield name, self._resolve_path(strip_file_scheme(path)), row

    def _resolve_path(self, path: str) -> str:
        if is_remote(path):
            return path
        return join_paths(self.directory, os.path.expanduser(path))  # noqa: PTH111


class ItemTable(Table):
    """Paths, encoded files or pixel arrays. An iterator can be read only once."""

    def __init__(self, items: Iterable[Any]) -> None:
        super().__init__()
        self._items = items
        if hasattr(items, "__len__"):
            self.row_count = len(items)  # type: ignore[arg-type]

    def iterate_slices(self) -> Iterator[Entries]:
        # Small slices, since each item of an iterator may be a decoded image.
        return map(table_rows.convert_items, batched(self._items, 64, strict=False))


class PandasTable(Table):
    def __init__(self, frame: pd.DataFrame, columns: ImageColumns | None = None) -> None:
        super().__init__()
        self._frame = table_rows.normalize_frame(frame)
        self._columns = columns or table_rows.select_pandas_columns(self._frame)
        self.row_count = len(frame)

    def iterate_slices(self) -> Iterator[Entries]:
        for start in range(0, len(self._frame), SLICE_ROWS):
            rows = self._frame.iloc[start : start + SLICE_ROWS]
            yield table_rows.convert_pandas_rows(rows, self._columns)


class ArrowTable(Table):
    def __init__(self, table: pa.Table) -> None:
        super().__init__()
        self._table = table
        self._columns = table_rows.select_arrow_columns(table.schema)
        self.row_count = len(table)

    def iterate_slices(self) -> Iterator[Entries]:
        for batch in self._table.to_batches(SLICE_ROWS):
            yield table_rows.convert_arrow_rows(batch, self._columns)


class DaskTable(Table):
    """Workers compute and hold the partitions. This process fetches one slice at a time."""

    def __init__(self, collection: Any) -> None:
        super().__init__()
        if isinstance(getattr(collection, "_meta", None), pd.DataFrame):
            collection = table_rows.normalize_frame(collection)
            table_rows.select_pandas_columns(collection._meta)
        elif hasattr(collection, "rechunk"):  # each block of an array must hold whole images
            collection = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
        elif hasattr(collection, "pluck"):  # a bag's partition may be an iterator
            collection = collection.map_partitions(list)
        self._collection = collection
        self.client: Any = None
        with suppress(ValueError):  # the collection may refer to data on this client's workers
            self.client = distributed.default_client()

    def iterate_slices(self) -> Iterator[Entries]:
        partitions = self._collection.to_delayed()
        partitions = list(getattr(partitions, "flat", partitions))
        if self.client is None:
            for partition in partitions:
                yield from open_table(partition.compute()).iterate_slices()
            return
        remaining_partitions = iter(partitions)
        futures = deque(map(self._submit, islice(remaining_partitions, PREFETCHED_PARTITIONS)))
        seen_count = 0
        for index in range(len(partitions)):
            futures.extend(map(self._submit, islice(remaining_partitions, 1)))
            offset = 0
            length = 1
            while offset < length:
                rows, length = self._fetch_slice(futures[0], offset)
                self.row_count = round((seen_count + length) * len(partitions) / (index + 1))
                offset += len(rows)
                yield from open_table(rows).iterate_slices()
            seen_count += length
            futures.popleft()

    def _submit(self, partition: Any) -> Any:
        return self.client.compute(partition, priority=1)

    def _fetch_slice(self, future: Any, offset: int) -> tuple[Any, int]:
        """Return rows from `offset` of a future's partition, and its length."""
        attempt_count = 0
        while True:
            task = self.client.submit(_take_slice, future, offset, pure=False, priority=1)
            try:
                rows, length = task.result()
            except distributed.KilledWorker:
                attempt_count += 1
                if attempt_count == MAX_PARTITION_ATTEMPTS:
                    raise
                future.retry()
            else:
                return rows, length


def _take_slice(partition: Any, offset: int) -> tuple[Any, int]:
    rows = getattr(partition, "iloc", partition)
    sample = rows[offset : offset + 64]
    # By cell, since Dask's size of a whole frame is a random underestimate.
    cells = sample.to_numpy(object).ravel() if hasattr(sample, "to_numpy") else sample
    row_bytes = max(1, sum(map(sizeof, cells)) // max(1, len(sample)))
    row_count = min(DASK_SLICE_ROWS, 1 + DASK_SLICE_BYTES // row_bytes)
    return rows[offset : offset + row_count], len(partition)


def open_table(source: Any) -> Table:
    """Return a Dask collection, a pandas or Arrow table, or any other iterable as a `Table`."""
    if hasattr(source, "__dask_graph__"):
        return DaskTable(source)
    if isinstance(source, pa.RecordBatch):
        return ArrowTable(pa.Table.from_batches([source]))
    if isinstance(source, pa.Table):
        return ArrowTable(source)
    if isinstance(source, pa.Array | pa.ChunkedArray):
        return ItemTable(source.to_pylist())
    if hasattr(source, "columns"):
        return PandasTable(source if isinstance(source, pd.DataFrame) else source.to_pandas())
    return ItemTable(source)
