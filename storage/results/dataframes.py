"""`fastpyr.open_result`: an output of `detect` as Dask DataFrames."""

from collections.abc import Iterator, Sequence
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from typing import cast
from uuid import uuid4

import dask
import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fastpyr.storage.io.urls import Location, escape_invalid_utf8, redact_url
from fastpyr.storage.jobs.journal import Commit, JobJournal
from fastpyr.storage.results.detections import Results, ShardReader, read_detect_header
from fastpyr.storage.results.shard_tables import convert_to_pandas, join_image_columns
from fastpyr.storage.results.tables import get_detections_schema

PARTITION_ROWS = 200_000  # images and detections


@dataclass(frozen=True)
class _PartitionReader:
    """Reads consecutive shards as one DataFrame. `token` makes each result's task keys unique."""

    reader: ShardReader
    detections_schema: pa.Schema
    dataset: str
    is_partial: bool
    token: str

    def __dask_tokenize__(self) -> tuple[str, str]:
        return self.token, self.dataset

    def __call__(self, partition: _Partition) -> pd.DataFrame:
        empty_table = self._build_table(
            self.detections_schema.empty_table(), self.reader.images_schema.empty_table()
        )
        tables = [empty_table, *self._read_shards(partition.commits)]
        frame = convert_to_pandas(pa.concat_tables(tables))
        if self.dataset == "detections":
            # A column survives filters and Parquet files, where `attrs` would not.
            name = escape_invalid_utf8(redact_url(self.reader.output))
            frame["result"] = pd.Categorical.from_codes([0] * len(frame), [name])
        return frame

    def _build_table(self, detections: pa.Table | None, images: pa.Table) -> pa.Table:
        return images if self.dataset == "images" else join_image_columns(detections, images)

    def _read_shards(self, commits: Sequence[Commit]) -> Iterator[pa.Table]:
        for commit in commits:
            try:
                images = self._read_table("images", commit)
                detections = images
                if self.dataset == "detections":
                    detections = self._read_table("detections", commit)
            except FileNotFoundError:
                if not self.is_partial:
                    raise
                continue  # the running job has since replaced all of the shard's images
            yield self._build_table(detections, images)

    def _read_table(self, dataset: str, commit: Commit) -> pa.Table:
        table = self.reader.read_table(dataset, commit, is_verified=not self.is_partial)
        if not commit.dropped_names:
            return table
        return table.filter(pc.invert(pc.is_in(table["image"], pa.array(commit.dropped_names))))


@dataclass(frozen=True)
class _Partition:
    commits: list[Commit]


class Result:
    """An output of `detect`, as lazy tables. Workers read its files when they are computed.

    Attributes
    ----------
    output : str
        The output's path or URL.
    detections : dask.dataframe.DataFrame
        A row for each box, with the `path`, `video`, `frame`, `time` and own columns of its image.
        The column `result` lets `evaluate`, `export`, `report` and `extract` take selected rows.
    images : dask.dataframe.DataFrame
        A row for each image, including those that failed or have no detection.

    Examples
    --------
    >>> fastpyr.open_result("out").detections.groupby("path").size().compute()
    """

    def __init__(self, output: str, commits: Sequence[Commit], is_partial: bool) -> None:
        self.output = output
        self._commits = commits
        self._is_partial = is_partial
        self._reader = ShardReader.from_commits(output, commits)
        self._token = uuid4().hex

    @cached_property
    def detections(self) -> dd.DataFrame:
        return self._build_frame("detections")

    @cached_property
    def images(self) -> dd.DataFrame:
        return self._build_frame("images")

    def _build_frame(self, dataset: str) -> dd.DataFrame:
        schema = get_detections_schema(with_parts=False)
        if self._commits and dataset == "detections":
            first_commit = self._commits[0]
            schema = self._reader.read_table(dataset, first_commit, is_verified=False).schema
        reader = _PartitionReader(self._reader, schema, dataset, self._is_partial, self._token)
        meta = reader(_Partition([]))
        with dask.config.set({"dataframe.convert-string": False}):  # it would stringify lists
            frame = dd.from_map(reader, self._group_commits(), meta=meta, label=f"read-{dataset}")
        return cast(dd.DataFrame, frame)

    def _group_commits(self) -> list[_Partition]:
        partitions = [_Partition([])]
        row_count = 0
        for commit in self._commits:
            if row_count >= PARTITION_ROWS:
                partitions.append(_Partition([]))
                row_count = 0
            partitions[-1].commits.append(commit)
            row_count += commit.image_count + commit.value["detections"]["rows"]
        return partitions

    def __fspath__(self) -> str:
        return self.output

    def __repr__(self) -> str:
        image_count = sum(commit.image_count for commit in self._commits)
        name = escape_invalid_utf8(redact_url(self.output))
        return f"<Result {name}: {image_count:,} images{' so far' if self._is_partial else ''}>"


def open_result(output: Location, *, partial: bool = False) -> Result:
    """Open an output of `detect` as Dask DataFrames.

    Parameters
    ----------
    output : path or URL
        The output, or the summary that `detect` returned.
    partial : bool
        Accept a job that is running or was stopped, and take the shards that it has committed.

    Returns
    -------
    Result
        Its `detections` and `images`.

    Examples
    --------
    >>> result = fastpyr.open_result("out")
    >>> result.detections.groupby("camera").size().compute()
    """
    journal = JobJournal(output)
    read_detect_header(journal)
    is_partial = partial and journal.read_summary() is None
    if is_partial:
        commits = [commit for commit in journal.read_commits() if commit.image_count]
        commits = _drop_replaced_images(journal, commits)
    else:
        commits = Results(journal.output).commits
    # Per-file fields would make the task graph as large as the collection.
    commits = [replace(commit, success_counts={}, signatures={}, failures={}) for commit in commits]
    return Result(journal.output, commits, is_partial)


def _drop_replaced_images(journal: JobJournal, commits: list[Commit]) -> list[Commit]:
    """Mark as dropped each image that a later run has processed again, but not yet removed."""
    if len({commit.id.partition("-")[0] for commit in commits}) < 2:
        return commits
    later_names: set[str] = set()
    current_commits = []
    for commit in reversed(commits):
        names = {ref.name for ref in journal.read_committed_refs(commit)}
        dropped_names = [*commit.dropped_names, *(names & later_names)]
        image_count = len(names - later_names)
        current_commits.append(
            replace(commit, dropped_names=dropped_names, image_count=image_count)
        )
        later_names |= names
    return [commit for commit in reversed(current_commits) if commit.image_count]
