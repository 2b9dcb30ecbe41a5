"""Which files in the output of `extract` are its own, and which are a user's."""

import os
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from fastpyr.storage.io import files
from fastpyr.storage.io.formats import CorruptDataError
from fastpyr.storage.io.urls import is_remote
from fastpyr.storage.jobs.journal import JobJournal
from fastpyr.storage.jobs.records import CorruptRecordError
from fastpyr.storage.results.detections import read_part
from fastpyr.storage.results.extracts import INDEX_DATASET, list_extracted_paths, read_video_sizes

UNOWNED_PATHS = "unowned"  # in a commit: planned paths that it never wrote, or has deleted
_BLOCK_BYTES = 4096  # a power failure leaves an unsynced file with whole blocks


def list_owned_paths(url: str, shard_id: str) -> set[str]:
    """Return the paths that a shard wrote or, if it has no commit, may have written."""
    journal = JobJournal(url)
    paths: set[str] = set()
    with suppress(CorruptRecordError):  # its files are then unknown, and stay
        paths = list_extracted_paths(journal.read_shard(shard_id).refs)
    with suppress(FileNotFoundError, CorruptRecordError):
        paths.difference_update(journal.read_commit(shard_id).value.get(UNOWNED_PATHS, ()))
    return paths


def find_existing_paths(url: str, paths: Collection[str]) -> set[str]:
    """Return those of the relative `paths` that exist below `url`."""
    if is_remote(url):
        return files.list_directory(url, recursive=True).keys() & paths
    # Unlike a listing, this follows linked directories, and ignores case if the file system does.
    return {path for path in paths if os.path.lexists(f"{url}/{path}")}


def find_edited_paths(url: str) -> set[str]:
    """Return the files whose size is not the recorded one, unless a crash explains that."""
    journal = JobJournal(url)
    recorded_sizes: dict[str, set[int]] = defaultdict(set)
    uncommitted_paths: set[str] = set()
    for shard_id in journal.list_planned_ids():
        try:
            if journal.read_commit(shard_id).image_count:
                rows = read_part(url, INDEX_DATASET, shard_id, columns=["file", "bytes"])
                for row in rows.drop_null().to_pylist():
                    recorded_sizes[row["file"]].add(row["bytes"])
        except FileNotFoundError, CorruptRecordError, CorruptDataError:
            uncommitted_paths |= list_owned_paths(url, shard_id)
    with suppress(CorruptRecordError):
        for path, size in read_video_sizes(url).items():
            recorded_sizes[path].add(size)
    sizes = files.list_directory(url, recursive=True) if recorded_sizes else {}

    def is_edited(path: str) -> bool:
        is_truncated = sizes[path] % _BLOCK_BYTES == 0 and sizes[path] < max(recorded_sizes[path])
        return sizes[path] not in recorded_sizes[path] and not is_truncated

    return set(filter(is_edited, (sizes.keys() & recorded_sizes.keys()) - uncommitted_paths))
