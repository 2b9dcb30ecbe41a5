"""A job's records in `OUTPUT/_job/`: its header, shards, commits and summary.

Version 2 adds a checksum to each record, file signatures to commits, and address digests to keys.
An output that both versions wrote has records of both.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastpyr.storage.io import files, outputs
from fastpyr.storage.io.formats import check_format_version
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.urls import Location, redact_url, to_absolute_url
from fastpyr.storage.jobs import records
from fastpyr.storage.jobs.records import CorruptRecordError, Schema
from fastpyr.storage.sources.signatures import Signature

VERSION = 2
JOURNAL_DIRECTORY = "_job"
HEADER_PATH = f"{JOURNAL_DIRECTORY}/job.json"

_SHARD_RECORD_NAME = re.compile(r"([\d-]+)\.json")
_HEADER_SCHEMA: Schema = {
    "version": int,
    "kind": str,
    "settings": dict,
    "every": int,
    "about": dict,
    "sources": list,
}
_OPTIONAL_HEADER_SCHEMA: Schema = {"owns": list, "deleting": bool}
_SOURCE_SCHEMA: Schema = {"root": str, "kind": str, "pattern": str, "prefix": str}
_SHARD_SCHEMA: Schema = {"place": list | None, "count": int, "images": dict}
_COLUMNS_SCHEMA: Schema = dict.fromkeys(
    ("name", "url", "kind", "at", "key", "of", "size", "error"), list
)
_COMMIT_SCHEMA: Schema = {
    "id": str,
    "place": list | None,
    "value": dict,
    "images": int,
    "failures": dict,
    "done": dict,
    "seconds": int | float,
    "dropped": list,
    "retracting": bool,
}
_SUMMARY_SCHEMA: Schema = {
    "kind": str,
    "output": str,
    "images": int,
    "failed": int,
    "processed": int,
    "seconds": int | float,
    "worker_seconds": int | float,
    "shards": int,
    "failures": dict,
    "facts": dict,
}
_OPTIONAL_SUMMARY_SCHEMA: Schema = {"missing": int, "skipped": dict}


@dataclass(frozen=True)
class Shard:
    """The images of one task, which is the only writer of their files."""

    id: str
    refs: Sequence[ImageRef] = field(repr=False)
    placement: Any = None  # where the job stores them, as JSON

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain tuples pickle several times as fast, and every image passes through the driver.
        return _unpickle_shard, (self.id, list(zip(*self.refs, strict=True)), self.placement)


def _unpickle_shard(shard_id: str, columns: Sequence[Sequence[Any]], placement: Any) -> Shard:
    return Shard(shard_id, list(map(ImageRef._make, zip(*columns, strict=True))), placement)


@dataclass(frozen=True)
class Commit:
    """The state of a shard, written after its files. It counts only images that it still has."""

    id: str
    placement: Any
    value: Any  # the result of `Job.write_shard`
    image_count: int  # including failures
    failures: Mapping[str, str]  # cause by image name
    success_counts: Mapping[
        str, Sequence[int]
    ]  # by file key: successful images, and images in the file
    seconds: float
    dropped_names: Sequence[str] = ()  # names of images that were since replaced or pruned
    is_retracting: bool = False  # whether the shard's files may still contain some of those
    signatures: Mapping[str, Signature] = field(default_factory=dict)  # by file key


class JobJournal:
    """The journal of the job at `output`."""

    def __init__(self, output: Location) -> None:
        self.output = to_absolute_url(output)
        self.directory = f"{self.output}/{JOURNAL_DIRECTORY}"

    def read_header(self) -> dict[str, Any] | None:
        """Return the job's kind, settings and sources; None if there is no job."""
        url = f"{self.output}/{HEADER_PATH}"
        try:
            data = files.read_bytes(url)
        except FileNotFoundError, NotADirectoryError:
            return None
        header = records.parse_record(url, data)
        if type(header.get("version")) is int and header["version"] > VERSION:
            check_format_version(header, url, VERSION)
        records.check_checksum(url, data, header)
        records.check_schema(url, header, _HEADER_SCHEMA, _OPTIONAL_HEADER_SCHEMA)
        for source in header["sources"]:
            records.check_schema(url, source, _SOURCE_SCHEMA)
        return header

    def write_header(self, header: Mapping[str, Any]) -> None:
        records.write_record(f"{self.output}/{HEADER_PATH}", {**header, "version": VERSION})

    def read_summary(self) -> dict[str, Any] | None:
        """Return the summary of the run that finished the job; None while it is unfinished."""
        url = f"{self.directory}/finished.json"
        try:
            return records.read_record(url, _SUMMARY_SCHEMA, _OPTIONAL_SUMMARY_SCHEMA)
        except FileNotFoundError, NotADirectoryError:
            return None

    def mark_finished(self, summary: Mapping[str, Any]) -> None:
        records.write_record(f"{self.directory}/finished.json", summary)

    def mark_unfinished(self) -> None:
        files.remove_file(f"{self.directory}/finished.json")

    def read_skipped_members(self) -> dict[str, dict[str, int]]:
        """Return the counts of skipped members by extension, for each container's key."""
        try:
            record = records.read_record(f"{self.directory}/skipped.json", {"containers": dict})
        except FileNotFoundError, CorruptRecordError:  # only the summary depends on it
            return {}
        return dict(record["containers"])

    def write_skipped_members(self, counts: Mapping[str, Mapping[str, int]]) -> None:
        records.write_record(f"{self.directory}/skipped.json", {"containers": counts})

    def _list_ids(self, directory: str) -> list[str]:
        names = files.list_directory(f"{self.directory}/{directory}")
        return sorted(match[1] for match in map(_SHARD_RECORD_NAME.fullmatch, names) if match)

    def list_planned_ids(self) -> list[str]:
        return self._list_ids("shards")

    def list_committed_ids(self) -> list[str]:
        return self._list_ids("commits")

    def delete_records(self) -> None:
        """Delete all records except the header and the leases."""
        names = [f"commits/{shard_id}.json" for shard_id in self.list_committed_ids()]
        names += [f"shards/{shard_id}.json" for shard_id in self.list_planned_ids()]
        outputs.delete_files(self.directory, [*names, "skipped.json", "finished.json"])

    def write_shards(self, shards: Iterable[Shard]) -> None:
        list(files.map_concurrently(self._write_shard, shards))

    def _write_shard(self, shard: Shard) -> None:
        refs = shard.refs
        columns = {
            "name": _compress_column([ref.name for ref in refs]),
            "url": list(map(redact_url, _compress_column([ref.url for ref in refs]))),
            "kind": _compress_column([ref.kind for ref in refs]),
            "at": _compress_column([ref.location for ref in refs]),
            "key": _compress_column([ref.key for ref in refs]),
            "of": _compress_column([ref.file_image_count for ref in refs]),
            "size": _compress_column([ref.size for ref in refs]),
            "error": _compress_column([ref.error for ref in refs]),
        }
        record = {"place": shard.placement, "count": len(refs), "images": columns}
        records.write_record(f"{self.directory}/shards/{shard.id}.json", record)

    def read_shard(self, shard_id: str) -> Shard:
        """Return a shard as it was planned, with its URLs redacted."""
        url = f"{self.directory}/shards/{shard_id}.json"
        try:
            record = records.read_record(url, _SHARD_SCHEMA)
        except FileNotFoundError:
            raise CorruptRecordError(url, "it is missing") from None
        records.check_schema(url, record["images"], _COLUMNS_SCHEMA)
        columns = (record["images"][key] for key in _COLUMNS_SCHEMA)
        columns = (column * record["count"] if len(column) == 1 else column for column in columns)
        try:
            refs = [
                ImageRef(name, file, kind, tuple(location), key, count, size and tuple(size), error)
                for name, file, kind, location, key, count, size, error in zip(
                    *columns, strict=True
                )
            ]
        except (TypeError, ValueError) as error:
            raise CorruptRecordError(url, "its columns are malformed") from error
        return Shard(shard_id, refs, record["place"])

    def is_shard_intact(self, shard_id: str) -> bool:
        """Return whether a shard's record is readable, without parsing it if it has a checksum."""
        try:
            data = files.read_bytes(f"{self.directory}/shards/{shard_id}.json")
            if not records.has_valid_checksum(data):
                self.read_shard(shard_id)
        except FileNotFoundError, CorruptRecordError:
            return False
        return True

    def read_commit(self, shard_id: str) -> Commit:
        url = f"{self.directory}/commits/{shard_id}.json"
        record = records.read_record(url, _COMMIT_SCHEMA, {"signatures": dict})
        if record["id"] != shard_id:
            raise CorruptRecordError(url, f"its id is {record['id']!r}")
        try:
            done_counts = {key: (done, total) for key, (done, total) in record["done"].items()}
            signatures = {
                key: Signature(status, checksum)
                for key, (status, checksum) in record.get("signatures", {}).items()
            }
        except (TypeError, ValueError) as error:
            raise CorruptRecordError(url, "its counts are malformed") from error
        return Commit(
            id=shard_id,
            placement=record["place"],
            value=record["value"],
            image_count=record["images"],
            failures=record["failures"],
            success_counts=done_counts,
            seconds=record["seconds"],
            dropped_names=record["dropped"],
            is_retracting=record["retracting"],
            signatures=signatures,
        )

    def read_commits(self) -> Iterator[Commit]:
        """Yield every commit, in planning order."""
        return files.map_concurrently(self.read_commit, self.list_committed_ids())

    def write_commit(self, commit: Commit) -> None:
        record = {
            "id": commit.id,
            "place": commit.placement,
            "value": commit.value,
            "images": commit.image_count,
            "failures": commit.failures,
            "done": commit.success_counts,
            "seconds": commit.seconds,
            "dropped": commit.dropped_names,
            "retracting": commit.is_retracting,
            "signatures": {
                key: (signature.status, signature.checksum)
                for key, signature in commit.signatures.items()
            },
        }
        records.write_record(f"{self.directory}/commits/{commit.id}.json", record)

    def read_committed_refs(self, commit: Commit) -> list[ImageRef]:
        """Return the references of the images that a shard still has."""
        if not commit.image_count:
            return []
        dropped_names = set(commit.dropped_names)
        return [ref for ref in self.read_shard(commit.id).refs if ref.name not in dropped_names]

    def read_refs(self) -> Iterator[ImageRef]:
        """Yield the reference of each image in the output, with its URL redacted."""
        for commit in self.read_commits():
            yield from self.read_committed_refs(commit)


def _compress_column[T](column: list[T]) -> list[T]:
    """Reduce a constant column, as most are within an archive, to its one value."""
    return column[:1] if column.count(column[0]) == len(column) else column
