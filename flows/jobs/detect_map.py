"""`fastpyr.map_detect`: detection as a lazy operation on a Dask collection."""

import os
import pickle
from contextlib import closing
from copy import replace
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, Unpack, cast
from uuid import uuid4

import cloudpickle
import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
from dask.delayed import delayed
lazy import dask.array as da
lazy import dask.bag as db

from fastpyr.cluster.runner import DEFAULT_ITEM_TIMEOUT
from fastpyr.errors import InputError
from fastpyr.flows.engine.nested import NestedRunner, has_lost_worker
from fastpyr.flows.engine.options import RunOptions
from fastpyr.flows.engine.progress import MAX_SHARD_SIZE
from fastpyr.flows.engine.streaming import open_stream_listing, stream_job
from fastpyr.flows.jobs.detect_job import DetectJob, DetectOptions, create_detect_job
from fastpyr.flows.jobs.detect_stream import build_rows
from fastpyr.storage.results.own_columns import conform_table, rename_own_columns
from fastpyr.storage.results.shard_tables import convert_to_pandas
from fastpyr.storage.results.tables import PROVENANCE_SCHEMA, get_detections_schema
from fastpyr.storage.sources.table_rows import ImageColumns, normalize_frame, select_pandas_columns
from fastpyr.storage.sources.tables import ItemTable, PandasTable, Table

ROW_COLUMN = "fastpyr_row"


@lru_cache(maxsize=4)
def _load_job(content: bytes) -> DetectJob:
    """Unpickle a job once in each worker, since its detectors cache their scan plans."""
    job: DetectJob = pickle.loads(content)
    return job


@dataclass(frozen=True)
class _PartitionDetector:
    """Runs the engine on one partition, in the worker that holds it."""

    pickled_job: bytes = field(repr=False)
    schema: pa.Schema  # of the standard columns
    options: RunOptions
    directory: str  # where relative paths start
    token: str = field(default_factory=lambda: uuid4().hex)

    def __dask_tokenize__(self) -> str:
        return self.token

    def _detect(self, table: Table, schema: pa.Schema) -> pd.DataFrame:
        tables = [schema.empty_table()]
        if table.row_count:
            table.directory = self.directory
            job = _load_job(self.pickled_job)
            options = self.options
            if is_isolated := has_lost_worker(self.token):  # each shard then starts a process
                options = replace(options, shard_size=MAX_SHARD_SIZE)
            listing = open_stream_listing(job, table, options)
            with closing(NestedRunner(is_isolated)) as runner:
                convert = partial(build_rows, job)
                stream = stream_job(job, convert, listing, runner, options, is_nested=True)
                tables += [conform_table(rows, schema) for rows in stream]
        return convert_to_pandas(pa.concat_tables(tables))

    def detect_items(
        self, items: Any, name_prefix: str = "", first_number: int = 0
    ) -> pd.DataFrame:
        table = ItemTable(list(items))
        table.name_prefix = name_prefix
        table.first_row_number = first_number
        return self._detect(table, self.schema)

    def detect_frame(
        self, frame: pd.DataFrame, columns: ImageColumns, partition_info: Any = None
    ) -> pd.DataFrame:
        """Return a frame's detections. Own columns are taken by row, to keep their dtypes."""
        image_names = [name for name in columns if name is not None]
        table = PandasTable(
            frame[image_names].reset_index(drop=True).assign(**{ROW_COLUMN: range(len(frame))}),
            columns,
        )
        table.name_prefix = f"{partition_info['number']}/" if partition_info else ""
        rows = self._detect(table, self.schema.append(pa.field(ROW_COLUMN, pa.int64())))
        own_columns = frame.drop(columns=image_names).reset_index(drop=True)
        own_columns = own_columns.reindex(rows.pop(ROW_COLUMN)).reset_index(drop=True)
        if alias := columns.get_path_alias():
            own_columns.insert(0, alias, rows["path"])
        own_columns.columns = rename_own_columns(list(own_columns.columns))
        errors = rows.pop("error")
        return pd.concat([rows, own_columns, errors], axis="columns")


def map_detect(
    collection: Any,
    *,
    every: int = 1,
    timeout: float | None = DEFAULT_ITEM_TIMEOUT,
    **options: Unpack[DetectOptions],
) -> dd.DataFrame:
    """Return the detections in a Dask collection, lazily. Each partition gives one partition.

    Parameters
    ----------
    collection : Dask DataFrame, Series, Bag or Array
        Paths, URLs or encoded images; an Array is uint8 RGB of shape (n, height, width, 3). A
        DataFrame needs a column named ``path``, ``url`` or ``image``.
    every, timeout : optional
        As in `detect`.
    model, threshold, min_probability, calibration, exact, min_height, max_height : optional
        As in `detect`.
    region, start, end : optional
        As in `detect`.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each box, with its image's `path` and own columns. A failed image has one row,
        with its cause in `error` and no box. On a distributed cluster, that includes an image
        that crashes its worker.

    Examples
    --------
    >>> boxes = fastpyr.map_detect(dask.dataframe.read_parquet("photos.parquet"))
    >>> boxes.groupby("camera").score.count().compute()
    """
    if unknown_names := options.keys() - DetectOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown_names)!r}")
    run_options = RunOptions.from_keywords({"every": every, "timeout": timeout})
    job = create_detect_job("map", (), resumes=False, **options)
    fields = [*get_detections_schema(job.has_parts), *PROVENANCE_SCHEMA, ("error", pa.string())]
    directory = os.getcwd()  # noqa: PTH109 (as `Table.directory`)
    detector = _PartitionDetector(cloudpickle.dumps(job), pa.schema(fields), run_options, directory)
    if isinstance(collection, dd.Series):
        collection = collection.rename("image").reset_index(drop=True).to_frame()
    if isinstance(collection, dd.DataFrame):
        return _map_frame(detector, normalize_frame(collection))
    if isinstance(collection, db.Bag):
        partitions = collection.to_delayed()
        names = [(f"{index}/", 0) for index in range(len(partitions))]
    elif isinstance(collection, da.Array):
        partitions, names = _split_array(collection)
    else:
        raise InputError(
            "collection must be a Dask DataFrame, Series, Bag or Array; got a "
            f"{type(collection).__name__}, which detect and iter_detections may take"
        )
    detect_items = delayed(detector.detect_items, name=f"fastpyr_map_detect-{detector.token}")
    frames = [
        detect_items(partition, *name) for partition, name in zip(partitions, names, strict=True)
    ]
    with dask.config.set({"dataframe.convert-string": False}):  # it would stringify `parts`
        meta = detector.detect_items([])
        return cast(dd.DataFrame, dd.from_delayed(frames, meta=meta, verify_meta=False))


def _map_frame(detector: _PartitionDetector, frame: dd.DataFrame) -> dd.DataFrame:
    columns = select_pandas_columns(frame._meta)
    meta = detector.detect_frame(frame._meta, columns)

    def fastpyr_map_detect(partition: pd.DataFrame, partition_info: Any = None) -> pd.DataFrame:
        return detector.detect_frame(partition, columns, partition_info)

    detections = frame.map_partitions(fastpyr_map_detect, meta=meta, clear_divisions=True)
    return cast(dd.DataFrame, detections)


def _split_array(array: da.Array) -> tuple[list[Any], list[tuple[str, int]]]:
    """Return blocks of whole images, with the prefix and first number of their names."""
    is_images = array.ndim == 4 and array.shape[3] == 3 and array.dtype == np.uint8
    if not is_images and not (array.ndim == 1 and array.dtype.kind in "OUT"):
        raise InputError(
            "an array must be uint8 RGB of shape (n, height, width, 3), or a vector of paths; "
            f"got {array.dtype} of shape {array.shape}"
        )
    blocks = list(array.rechunk(dict.fromkeys(range(1, array.ndim), -1)).to_delayed().flat)
    if np.isnan(array.shape[0]):
        return blocks, [(f"{index}/", 0) for index in range(len(blocks))]
    return blocks, [("", offset) for offset in accumulate(array.chunks[0][:-1], initial=0)]
