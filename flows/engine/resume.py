"""A listing compared with an output's history: what to process, and which rows to remove.

Rows are removed only when the file of that name was processed again, or with `prune`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import replace
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from fastpyr.flows.engine.history import History, RecordedFile
from fastpyr.storage.io import files
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.urls import is_http_url
from fastpyr.storage.sources.discovery import FileState
from fastpyr.storage.sources.formats import find_directory_reader
from fastpyr.storage.sources.listing import Entry, ListedFile
from fastpyr.storage.sources.signatures import Signature, compute_url_signature, read_signature


@dataclass
class Retraction:
    """The images to remove from one shard."""

    keys: set[str] = field(default_factory=set)  # all images of these files
    names: set[str] = field(default_factory=set)
    is_total: bool = False


@dataclass(frozen=True)
class _CheckedFile:
    file: ListedFile
    has_changed: bool = False  # although its key has not
    new_signature: Signature | None = None  # the same content has another status


class ResumeState:
    """Classifies the files of one listing, and then derives the rows to remove."""

    def __init__(self, history: History, prune: bool) -> None:
        self._history = history
        self._prune = prune
        self._kept_keys: set[str] = set()  # listed, and their recorded images are current
        self._replaced_names: set[str] = set()  # of recorded files that are processed again
        self._unavailable_names: set[str] = set()  # of recorded files that were not examined
        self._unavailable_urls: set[str] = set()  # of files and directories
        self._read_done_names = lru_cache(maxsize=8)(self._read_done_names_uncached)
        self.new_signatures: dict[str, dict[str, Signature]] = defaultdict(dict)  # by shard ID
        self.done_count = 0  # listed images that need no processing
        self.unread_count = 0  # listed files that keep their rows without being examined
        self.missing_count = 0  # set by `plan_retractions`
        self.unavailable_keys: set[str] = set()  # set by `plan_retractions`

    def classify_files(self, batch: Sequence[ListedFile]) -> Iterator[tuple[Entry, int | None]]:
        """Yield each entry with its number of finished images; with None if it needs processing."""
        if not self._history.commits:
            return ((file.entry, None) for file in batch)
        checked_files: Iterable[_CheckedFile] = map(_CheckedFile, batch)
        if any(map(self._needs_content_check, batch)):
            checked_files = files.map_concurrently(self._check_content, batch)
        return ((checked.file.entry, self._classify_file(checked)) for checked in checked_files)

    def _needs_content_check(self, file: ListedFile) -> bool:
        progress = self._history.progress.get(file.entry.key)
        if progress is None or progress.signature is None:
            return False
        return file.state is FileState.PRESENT and progress.signature.status != file.status

    def _check_content(self, file: ListedFile) -> _CheckedFile:
        if not self._needs_content_check(file):
            return _CheckedFile(file)
        recorded = self._history.progress[file.entry.key].signature
        assert recorded is not None
        url = file.entry.url
        if is_http_url(url) and compute_url_signature(url).status == recorded.status:
            return _CheckedFile(file)  # its server gave no validator to compare
        try:
            current = read_signature(url)
        except FileNotFoundError:
            return _CheckedFile(file._replace(state=FileState.MISSING))
        except OSError:
            return _CheckedFile(file._replace(state=FileState.UNAVAILABLE))
        if current is None or not current.has_same_content(recorded):
            return _CheckedFile(file, has_changed=True)
        return _CheckedFile(file, new_signature=None if is_http_url(url) else current)

    def _classify_file(self, checked: _CheckedFile) -> int | None:
        file = checked.file
        key = file.entry.key
        if file.state is FileState.UNAVAILABLE:
            self._unavailable_urls.add(file.entry.url)
        if file.state is not FileState.PRESENT:
            is_pruned = self._prune and file.state is FileState.MISSING
            if not is_pruned and self._history.has_key(self._get_recorded_key(file.name)):
                if file.state is FileState.UNAVAILABLE:
                    self._unavailable_names.add(file.name)
                self.unread_count += 1
                return 0
        elif not checked.has_changed and (progress := self._history.progress.get(key)):
            self._kept_keys.add(key)
            if checked.new_signature is not None:
                for shard_id in progress.shard_ids:
                    self.new_signatures[shard_id][key] = checked.new_signature
            if progress.done_count < progress.image_count:
                return None
            self.done_count += progress.done_count
            return progress.done_count
        if self._get_recorded_key(file.name):
            self._replaced_names.add(file.name)
        return None

    def _get_recorded_key(self, name: str) -> str:
        return self._history.index.keys_by_name.get(name, "")

    def drop_done_images(self, refs: Iterable[ImageRef]) -> Iterator[ImageRef]:
        """Yield the references except the finished images of partly processed containers."""
        for ref in refs:
            if ref.key in self._kept_keys and ref.name in self._read_done_names(ref.key):
                self.done_count += 1
            else:
                yield ref

    def _read_done_names_uncached(self, key: str) -> set[str]:
        names: set[str] = set()
        progress = self._history.progress[key]
        for shard_id in progress.shard_ids:
            commit = self._history.commits[shard_id]
            refs = self._history.journal.read_committed_refs(commit)
            names |= {ref.name for ref in refs if ref.key == key} - commit.failures.keys()
        return names

    def plan_retractions(self) -> dict[str, Retraction]:
        """Return what to remove from each shard. Call it when all new shards are committed."""
        history = self._history
        retractions: dict[str, Retraction] = defaultdict(Retraction)
        for shard_id, commit in history.commits.items():
            if commit.is_retracting or shard_id in history.discarded_ids:
                retractions[shard_id].is_total = shard_id in history.discarded_ids
        for shard_id, keys in history.duplicate_keys.items():
            retractions[shard_id].keys |= keys
        has_failures = any(commit.failures for commit in history.commits.values())
        if len(self._kept_keys) == len(history.progress) and not has_failures:
            return retractions

        index = history.index
        current_names = self._replaced_names | {
            index.files_by_key[key].name for key in self._kept_keys
        }
        for key, file in index.files_by_key.items():
            if key in self._kept_keys:
                continue
            if file.name in current_names or self._is_obsolete(key, file):
                for shard_id in file.shard_ids:
                    retractions[shard_id].keys.add(key)
            else:
                self.missing_count += file.row_count
        failures = [
            failure for failure in index.failures.values() if failure.key in self._kept_keys
        ]
        for failure in [*index.retried_failures, *failures]:
            retractions[failure.shard_id].names.add(failure.name)
        return retractions

    def _is_obsolete(self, key: str, file: RecordedFile) -> bool:
        """Return whether to remove the rows of a file that this run did not list."""
        if self._history.index.keys_by_name[file.name] != key:
            return True  # a killed run had already processed a later version
        if self._is_unavailable(file):
            self.unavailable_keys.add(key)
            return False
        return self._prune or (not self._history.has_key(key) and _is_directory_row(file))

    def _is_unavailable(self, file: RecordedFile) -> bool:
        url = file.url
        while url and self._unavailable_urls:
            if url in self._unavailable_urls:
                return True
            url = url.rpartition("/")[0]
        return file.name in self._unavailable_names

    def write_new_signatures(self) -> None:
        """Record the statuses of copied files, so that no later run reads them again."""
        journal = self._history.journal

        def update_commit(shard_id: str) -> None:
            commit = journal.read_commit(shard_id)
            signatures = {**commit.signatures, **self.new_signatures[shard_id]}
            journal.write_commit(replace(commit, signatures=signatures))

        list(files.map_concurrently(update_commit, self.new_signatures))


def _is_directory_row(file: RecordedFile) -> bool:
    """Return whether `file` is the failed row of a directory that is now readable."""
    return Path(file.url).is_dir() and find_directory_reader(file.url) is None
