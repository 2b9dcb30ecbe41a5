"""The output of `detect`: the Parquet datasets `detections/` and `images/`, one file per shard."""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq
lazy import pyarrow.compute as pc

from fastpyr.errors import InputError
from fastpyr.storage.io import files
from fastpyr.storage.io.formats import CorruptDataError, translate_format_errors
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.retries import format_error
from fastpyr.storage.io.urls import Location, redact_url
from fastpyr.storage.jobs.journal import Commit, JobJournal, Shard
from fastpyr.storage.results.own_columns import conform_table, decode_schema, unify_schemas
from fastpyr.storage.results.shard_tables import is_current_schema, upgrade_images_table
from fastpyr.storage.results.tables import IMAGES_SCHEMA, add_probability_column

_REPAIR_ADVICE = "run its job again"


def format_part_name(shard_id: str) -> str:
    """Return the name of a shard's file in each dataset."""
    return f"part-{shard_id}.parquet"


def write_parts(output: str, shard_id: str, tables: Mapping[str, pa.Table]) -> dict[str, Any]:
    """Write a shard's file in each named dataset. Return a record of each, for the commit."""
    records = {}
    for dataset, table in tables.items():
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
        data = sink.getvalue().to_pybytes()
        files.write_bytes(f"{output}/{dataset}/{format_part_name(shard_id)}", data)
        records[dataset] = {"rows": len(table), "bytes": len(data), "crc32": zlib.crc32(data)}
    return records


def read_part(
    output: str,
    dataset: str,
    shard_id: str,
    record: Mapping[str, int] = frozendict(),
    columns: Sequence[str] | None = None,
) -> pa.Table:
    """Return a shard's table, verified against its page checksums and its committed `record`."""
    url = f"{output}/{dataset}/{format_part_name(shard_id)}"
    data = files.read_bytes(url)
    # Page checksums do not cover the footer.
    if "crc32" in record and zlib.crc32(data) != record["crc32"]:
        raise CorruptDataError(
            f"{redact_url(url)} is damaged (checksum mismatch); {_REPAIR_ADVICE}"
        )
    try:
        parquet_file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
        table = parquet_file.read(columns, use_threads=False)
        if len(table) != record.get("rows", len(table)):
            raise ValueError(f"expected {record['rows']} rows; got {len(table)}")
    except (pa.ArrowException, OSError, ValueError) as error:
        raise CorruptDataError(
            f"{redact_url(url)} is damaged ({format_error(error)}); {_REPAIR_ADVICE}"
        ) from error
    return table


def remove_rows(
    output: str,
    datasets: Sequence[str],
    shard: Shard,
    names: Collection[str],
    write_tables: Callable[[dict[str, pa.Table]], dict[str, Any]] | None = None,
) -> dict[str, Any]:
    """Rewrite a shard's files without the images `names`, by default with `write_parts`."""
    if len(names) == len(shard.refs):
        for dataset in datasets:
            files.remove_file(f"{output}/{dataset}/{format_part_name(shard.id)}")
        return {}
    removed_names = pa.array(list(names), pa.string())
    tables = {}
    for dataset in datasets:
        table = read_part(output, dataset, shard.id)
        tables[dataset] = table.filter(pc.invert(pc.is_in(table["image"], removed_names)))
    return write_tables(tables) if write_tables else write_parts(output, shard.id, tables)


def find_corrupt_shards(
    output: str, datasets: Sequence[str], commits: Sequence[Commit]
) -> list[str]:
    """Return the IDs of the shards with a file that is missing or corrupt."""

    def is_corrupt(commit: Commit) -> bool:
        try:
            for dataset in datasets:
                _verify_part(output, dataset, commit)
        except FileNotFoundError, CorruptDataError:
            return True
        return False

    nonempty_commits = [commit for commit in commits if commit.image_count]
    results = files.map_concurrently(is_corrupt, nonempty_commits)
    return [commit.id for commit, result in zip(nonempty_commits, results, strict=True) if result]


def _verify_part(output: str, dataset: str, commit: Commit) -> None:
    if commit.is_retracting:  # the file may have been rewritten since the commit
        read_part(output, dataset, commit.id)
        return
    with translate_format_errors(f"commit {commit.id} of {redact_url(output)}", "a commit record"):
        record = commit.value[dataset]
        # Where the commit has a checksum, no column needs decoding.
        read_part(output, dataset, commit.id, record, columns=[] if "crc32" in record else None)


@dataclass(frozen=True)
class ShardReader:
    """Reads the tables of an output's shards with one schema, whichever version wrote them."""

    output: str
    images_schema: pa.Schema  # with the own columns of all shards

    @classmethod
    def from_commits(cls, output: str, commits: Sequence[Commit]) -> Self:
        texts = dict.fromkeys(commit.value.get("images_schema") for commit in commits)
        return cls(output, unify_schemas([IMAGES_SCHEMA, *map(decode_schema, filter(None, texts))]))

    def read_table(
        self,
        dataset: str,
        commit: Commit,
        columns: Sequence[str] | None = None,
        is_verified: bool = True,
    ) -> pa.Table:
        """Return a shard's table; if `is_verified`, only if it is still the committed one."""
        record = commit.value[dataset] if is_verified else {}
        table = read_part(self.output, dataset, commit.id, record, columns)
        if columns is not None and table.column_names == list(columns):
            return table
        if columns is not None:  # it lacks some, which may derive from the others
            table = read_part(self.output, dataset, commit.id, record)
        if dataset == "images":
            if not is_current_schema(commit.value):
                shard = JobJournal(self.output).read_shard(commit.id)
                table = upgrade_images_table(table, shard.refs)
            table = conform_table(table, self.images_schema)
        elif "probability" not in table.column_names:
            table = add_probability_column(table)
        return table if columns is None else table.select(columns)


def read_detect_header(journal: JobJournal) -> dict[str, Any]:
    header = journal.read_header()
    if header is None or header["kind"] != "detect":
        raise InputError(f"{redact_url(journal.output)} is not an output of `fastpyr detect`")
    return header


class Results:
    """A finished output of `detect`. Each file is verified against its commit as it is read."""

    DATASETS = ("detections", "images")

    def __init__(self, output: Location) -> None:
        self._journal = JobJournal(output)
        self.url = self._journal.output
        name = redact_url(self.url)
        header = read_detect_header(self._journal)
        summary = self._journal.read_summary()
        if summary is None:
            raise InputError(f"{name} is unfinished; run its `fastpyr detect` command again")
        self._summary = summary
        self.commits = [commit for commit in self._journal.read_commits() if commit.image_count]
        with translate_format_errors(name, "an output of `fastpyr detect`"):
            self.sources: list[str] = [source["root"] for source in header["sources"]]
            self.models: list[dict[str, Any]] = header["about"]["models"]
            self.aspects: dict[str, float | None] = {
                model["label"]: model["aspect"] for model in self.models
            }
            self.is_thresholded = header["settings"].get("threshold") != "none" or (
                "min_probability" in header["settings"]
            )
            self._reader = ShardReader.from_commits(self.url, self.commits)
            if (missing_file := self._find_missing_file()) is not None:
                raise CorruptDataError(
                    f"{name} has lost {missing_file} or part of it; "
                    "run its `fastpyr detect` command again"
                )

    @property
    def summary(self) -> dict[str, Any]:
        return self._summary

    def _find_missing_file(self) -> str | None:
        for dataset in self.DATASETS:
            sizes = files.list_directory(f"{self.url}/{dataset}")
            for commit in self.commits:
                if sizes.get(format_part_name(commit.id)) != commit.value[dataset]["bytes"]:
                    return format_part_name(commit.id)
        if sum(commit.image_count for commit in self.commits) != self.summary["images"]:
            return "a commit record"
        return None

    def __repr__(self) -> str:
        counts = f"{self.summary['facts']['detections']:,} in {self.summary['images']:,} images"
        return f"<Results {redact_url(self.url)}: {', '.join(self.aspects)}; {counts}>"

    def iterate_tables(
        self, dataset: str = "detections", columns: Sequence[str] | None = None
    ) -> Iterator[pa.Table]:
        """Yield one table per shard, in order. All rows of an image are adjacent, in one table."""

        def read_table(commit: Commit) -> pa.Table:
            return self._reader.read_table(dataset, commit, columns)

        return files.map_concurrently(read_table, self.commits, concurrency=2)

    def read_detections(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Return the whole `detections` table."""
        return pa.concat_tables(self.iterate_tables("detections", columns))

    def read_images(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Return the whole `images` table."""
        return pa.concat_tables(self.iterate_tables("images", columns))

    def find_refs(self, names: Collection[str]) -> dict[str, ImageRef]:
        """Return the references to the images `names`, from which their pixels can be read."""
        requested_names = set(names)
        refs = (ref for ref in self._journal.read_refs() if ref.name in requested_names)
        return {ref.name: ref for ref in islice(refs, len(requested_names))}
