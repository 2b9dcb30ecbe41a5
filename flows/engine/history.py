"""What earlier runs left in an output: its intact shards, and the files that they cover."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from copy import replace
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from fastpyr.storage.io import files
from fastpyr.storage.io.urls import redact_url
from fastpyr.storage.jobs.journal import Commit, JobJournal, Shard
from fastpyr.storage.jobs.records import CorruptRecordError
from fastpyr.storage.sources import identity
from fastpyr.storage.sources.listing import RecordedNames, make_locator
from fastpyr.storage.sources.resolution import Source, assign_prefixes, get_unprefixed_url
from fastpyr.storage.sources.signatures import Signature

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class FileProgress:
    """The successfully processed images of one file key."""

    done_count: int
    image_count: int
    signature: Signature | None
    shard_ids: list[str]


@dataclass(slots=True)
class RecordedFile:
    """A file key that has rows in the output, successful or failed."""

    name: str
    url: str
    row_count: int = 0
    shard_ids: list[str] = field(default_factory=list)


class RecordedFailure(NamedTuple):
    name: str
    key: str
    shard_id: str


@dataclass
class FileIndex:
    """The names and locations of all recorded files. Of two with one name, the later counts."""

    files_by_key: dict[str, RecordedFile] = field(default_factory=dict)
    keys_by_name: dict[str, str] = field(default_factory=dict)
    names_by_location: dict[str, str] = field(default_factory=dict)
    root_names: set[str] = field(default_factory=set)  # the top-level directories in image names
    failures: dict[str, RecordedFailure] = field(default_factory=dict)  # by image name
    retried_failures: list[RecordedFailure] = field(default_factory=list)  # in a later shard too


class History(RecordedNames):
    """Counts images by file, so a finished archive is neither opened nor held in memory."""

    def __init__(
        self, journal: JobJournal, recorded_sources: Sequence[Source], sources: Sequence[Source]
    ) -> None:
        self.journal = journal
        self.recorded_sources = recorded_sources
        self.locator = make_locator(list({*recorded_sources, *sources}))
        self.commits: dict[str, Commit] = {}  # by shard ID, without their per-file fields
        self.progress: dict[str, FileProgress] = {}  # by file key
        self.discarded_ids: set[str] = set()  # of shards that are uncommitted or corrupt
        self.duplicate_keys: dict[str, set[str]] = defaultdict(set)  # by the earlier shard's ID

    def load(self, find_corrupt_shards: Callable[[Sequence[Commit]], Collection[str]]) -> None:
        shard_ids = sorted({*self.journal.list_planned_ids(), *self.journal.list_committed_ids()})
        commits = []
        for commit, is_intact in files.map_concurrently(self._read_commit, shard_ids):
            commits.append(commit)
            if not is_intact:
                self.discarded_ids.add(commit.id)
        verifiable_commits = [
            commit
            for commit in commits
            if commit.image_count and commit.id not in self.discarded_ids
        ]
        if verifiable_commits and (corrupt_ids := find_corrupt_shards(verifiable_commits)):
            logger.warning("Processing %d shards again: their files are damaged", len(corrupt_ids))
            self.discarded_ids.update(corrupt_ids)
        for commit in commits:
            if commit.id not in self.discarded_ids:
                self._add_progress(commit)
            self.commits[commit.id] = replace(commit, success_counts={}, signatures={})

    def _read_commit(self, shard_id: str) -> tuple[Commit, bool]:
        """Return a shard's commit, or a substitute, and whether its records are intact."""
        try:
            commit = self.journal.read_commit(shard_id)
        except FileNotFoundError, CorruptRecordError:
            shard = self.read_shard(shard_id)
            return Commit(
                shard_id, shard.placement, {}, len(shard.refs), {}, {}, seconds=0.0
            ), False
        success_count = sum(done_count for done_count, _ in commit.success_counts.values())
        if commit.image_count != success_count + len(commit.failures):
            return commit, False
        return commit, not commit.image_count or self.journal.is_shard_intact(shard_id)

    def read_shard(self, shard_id: str) -> Shard:
        """Return a shard; one without images if its record is corrupt."""
        try:
            return self.journal.read_shard(shard_id)
        except CorruptRecordError:
            return Shard(shard_id, [])

    def _add_progress(self, commit: Commit) -> None:
        for key, (done_count, image_count) in commit.success_counts.items():
            signature = commit.signatures.get(key)
            earlier = self.progress.get(key)
            if earlier is not None and _is_continuation(
                earlier, done_count, image_count, signature
            ):
                earlier.done_count += done_count
                # A run that could read only part of an archive undercounted its images.
                earlier.image_count = max(earlier.image_count, image_count)
                earlier.signature = signature or earlier.signature
                earlier.shard_ids.append(commit.id)
                continue
            # A run processed this key again, and was killed before it removed the earlier rows.
            for shard_id in earlier.shard_ids if earlier else ():
                self.duplicate_keys[shard_id].add(key)
            self.progress[key] = FileProgress(done_count, image_count, signature, [commit.id])

    @cached_property
    def index(self) -> FileIndex:
        """Built from every shard record, so a rerun that finds no difference avoids it."""
        index = FileIndex()
        unprefixed_url = get_unprefixed_url(self.recorded_sources)
        commits = [commit for commit in self.commits.values() if commit.image_count]
        for commit in commits:
            dropped_names = set(commit.dropped_names)
            is_discarded = commit.id in self.discarded_ids
            duplicate_keys = self.duplicate_keys.get(commit.id, ())
            for ref in self.read_shard(commit.id).refs:
                if ref.name in dropped_names or ref.key in duplicate_keys:
                    continue
                if "/" in ref.name:
                    index.root_names.add(ref.name.partition("/")[0])
                file = index.files_by_key.get(ref.key)
                if file is None:
                    file = RecordedFile(identity.get_file_name(ref, unprefixed_url), ref.url)
                    index.files_by_key[ref.key] = file
                    index.names_by_location[self._locate(ref.key, file)] = file.name
                if is_discarded:  # only its name is kept
                    index.keys_by_name.setdefault(file.name, ref.key)
                    continue
                index.keys_by_name[file.name] = ref.key
                file.row_count += 1
                if file.shard_ids[-1:] != [commit.id]:
                    file.shard_ids.append(commit.id)
                if failure := index.failures.pop(ref.name, None):
                    index.retried_failures.append(failure)
                    index.files_by_key[failure.key].row_count -= 1
                if ref.name in commit.failures:
                    index.failures[ref.name] = RecordedFailure(ref.name, ref.key, commit.id)
        return index

    def assign_prefixes(self, sources: Sequence[Source]) -> list[Source]:
        """Return the sources with their recorded prefixes, or with new ones that no name has."""
        recorded_roots = {source.root for source in self.recorded_sources}
        has_new_source = any(redact_url(source.root) not in recorded_roots for source in sources)
        reserved_names = self.index.root_names if has_new_source else set()
        return assign_prefixes(sources, self.recorded_sources, reserved_names)

    def _locate(self, key: str, file: RecordedFile) -> str:
        return self.locator.compute_location(file.url, identity.get_address_digest(key))

    def has_key(self, key: str) -> bool:
        return key in self.progress

    def has_unsigned_key(self, key: str) -> bool:
        return key in self.progress and self.progress[key].signature is None

    def find_name(self, location: str) -> str | None:
        return self.index.names_by_location.get(location)

    def find_location(self, name: str) -> str | None:
        key = self.index.keys_by_name.get(name)
        return None if key is None else self._locate(key, self.index.files_by_key[key])


def _is_continuation(
    earlier: FileProgress, done_count: int, image_count: int, signature: Signature | None
) -> bool:
    """Return whether a shard has further images of the same content as `earlier`."""
    if earlier.done_count + done_count > max(earlier.image_count, image_count):
        return False
    if signature is None or earlier.signature is None:
        return True
    return signature.has_same_content(earlier.signature)
