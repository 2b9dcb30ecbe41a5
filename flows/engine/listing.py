"""Listing, which runs ahead of processing: files on the driver, containers on workers."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import batched, chain, groupby, islice
from queue import Empty, Full, Queue
from typing import Self, cast

from fastpyr.cluster.executors import check_cancellation
from fastpyr.cluster.runner import DEFAULT_ITEM_TIMEOUT, POLL_TIMEOUT, Runner
from fastpyr.cluster.supervision import Heartbeat
from fastpyr.errors import InputError
from fastpyr.flows.engine.history import History
from fastpyr.flows.engine.summary import format_skipped
from fastpyr.flows.engine.url_recovery import UrlResolver, is_cached_pyramid
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.io.refs import Container, ImageRef, RequiredLevels
from fastpyr.storage.sources.base import make_failed_ref
from fastpyr.storage.sources.discovery import File
from fastpyr.storage.sources.listing import REPEATED_ROWS, Entry, FileNamer, ListedFile, find_files
from fastpyr.storage.sources.reading import list_container, read_sizes
from fastpyr.storage.sources.resolution import (
    Source,
    Sources,
    assign_prefixes,
    collect_locations,
    resolve_sources,
)
from fastpyr.storage.sources.tables import DaskTable
from fastpyr.storage.sources.video_frames import TimeRange

# Up to these limits, processing takes less time than starting a cluster.
MAX_IN_PROCESS_IMAGES = 64
MAX_IN_PROCESS_CONTAINER_BYTES = 4 << 20
BATCH_SIZE = 256
MAX_QUEUED_BATCHES = 400
MAX_QUEUED_ROW_BATCHES = 4  # of a stream, or of a table whose rows may be large
MAX_SMALL_ROW_BYTES = 512
MAX_INLINE_SHARD_SIZE = 256  # images that a task carries


@dataclass(frozen=True)
class Selection:
    """Which images of the sources to list."""

    required_levels: RequiredLevels = ()
    every: int = 1
    # Returns each image of a store as it is to be listed, or None to omit it.
    select_stored_ref: Callable[[ImageRef], ImageRef | None] | None = None
    url_sources: Sequence[Source] = ()  # further sources of the whole URLs behind a store
    time_range: TimeRange | None = None
    keeps_columns: bool = False  # whether the output has a table's own columns
    is_streaming: bool = False  # whether memory must not grow with the rows of a table

    def list_members(
        self,
        container: Container,
        heartbeat: Callable[[], object] = bool,
        skipped: Counter[str] | None = None,
    ) -> list[ImageRef]:
        refs = list_container(container, self.every, heartbeat, skipped)
        return refs if self.time_range is None else self.time_range.select(refs)


def connect_dask_table(locations: Sequence[object], runner: Runner) -> None:
    """Let the job's workers compute a Dask source, unless only a default client was chosen."""
    table = locations[0]
    if isinstance(table, DaskTable) and (table.client is None or not runner.is_local):
        table.client = runner.open_client()


class Listing:
    """One pass over some sources. A thread reads ahead, so that the total is known early."""

    def __init__(
        self, source: Sources, selection: Selection, recorded_sources: Sequence[Source] = ()
    ) -> None:
        """Check that each source exists, and that each new one has a file."""
        self.selection = selection
        self.skipped: Counter[str] = Counter()  # files outside containers, by extension
        self.skipped_members: dict[str, dict[str, int]] = {}  # by the key of an opened container
        self.sources: list[Source] = []
        self._refs: list[ImageRef] = []
        locations = collect_locations(source, selection.is_streaming)
        if isinstance(locations[0], ImageRef):
            self._refs = locations
        else:
            self.sources = resolve_sources(locations, self.skipped, recorded_sources)
        recorded_urls = {source.display_name for source in recorded_sources}
        self._files = [
            self._open_source(source, may_be_empty=source.display_name in recorded_urls)
            for source in self.sources
        ]
        self.first_files: list[ListedFile] = []
        self.is_small = False
        self._batches: Queue[Sequence[ListedFile] | Exception] = Queue(MAX_QUEUED_BATCHES)
        self._has_inline_images = False
        self._closed = threading.Event()
        self._is_complete = False
        self._image_file_count = 0
        self._container_bytes = 0
        self._opened_bytes = 0
        self._opened_image_count = 0

    def _open_source(self, source: Source, may_be_empty: bool) -> Iterator[File]:
        source_files = find_files(source, self.skipped)
        first_files = list(islice(source_files, 1))
        if not first_files and not may_be_empty:
            raise self.make_empty_error([source])
        return chain(first_files, source_files)

    def count_skipped_files(self) -> Counter[str]:
        return sum(map(Counter, self.skipped_members.values()), self.skipped)

    def make_empty_error(self, sources: Sequence[Source] = ()) -> InputError:
        names = ", ".join(source.display_name for source in (sources or self.sources)[:3])
        skipped = self.count_skipped_files()
        details = f" (skipped: {format_skipped(skipped)})" if skipped else ""
        if self.selection.time_range is not None and not sources:
            details = f" between start and end{details}"
        return InputError(f"no images in {names}{details}")

    @contextmanager
    def start(self, history: History | None = None) -> Iterator[Self]:
        """Name the files consistently with `history`, and read ahead until the block ends."""
        listed_files = self._name_files(history)
        self.first_files = list(islice(listed_files, MAX_IN_PROCESS_IMAGES + 1))
        if not self.first_files:
            raise self.make_empty_error()
        self.is_small = (
            len(self.first_files) <= MAX_IN_PROCESS_IMAGES
            and sum(_get_container_sizes(self.first_files)) <= MAX_IN_PROCESS_CONTAINER_BYTES
        )
        rows = [file.entry.row for file in self.first_files if file.entry.row is not None]
        self._has_inline_images = any(row.content is not None for row in rows)
        has_large_rows = self._has_inline_images or any(
            sum(map(sys.getsizeof, row.values)) > MAX_SMALL_ROW_BYTES for row in rows
        )
        if has_large_rows or (self.selection.is_streaming and rows):
            self._batches = Queue(MAX_QUEUED_ROW_BATCHES)
        arguments = [chain(self.first_files, listed_files)]
        threading.Thread(
            target=self._read_ahead, args=arguments, name="fastpyr-listing", daemon=True
        ).start()
        try:
            yield self
        finally:
            self._closed.set()

    def _name_files(self, history: History | None) -> Iterator[ListedFile]:
        if self._refs:
            yield from (ListedFile(ref.name, ref) for ref in self._refs)
            return
        selection = self.selection
        if history is None:
            self.sources = assign_prefixes(self.sources)
        else:
            self.sources = history.assign_prefixes(self.sources)
        namer = FileNamer(
            self.sources,
            selection.every,
            history,
            history.locator if history else None,
            keeps_columns=selection.keeps_columns,
            is_streaming=selection.is_streaming,
        )
        resolver = UrlResolver(selection.url_sources)
        for source, source_files in zip(self.sources, self._files, strict=True):
            for file in namer.name_files(source, source_files, selection.required_levels):
                if isinstance(file.entry, Container) or not is_cached_pyramid(file.entry):
                    yield file
                elif (ref := self._select_stored_ref(file.entry)) is not None:
                    yield ListedFile(file.name, resolver.attach_origin_url(ref))
        if namer.repeated_row_count:
            self.skipped[REPEATED_ROWS] = namer.repeated_row_count

    def _select_stored_ref(self, ref: ImageRef) -> ImageRef | None:
        selection = self.selection
        if selection.time_range is not None and not selection.time_range.accepts(ref):
            return None
        return ref if selection.select_stored_ref is None else selection.select_stored_ref(ref)

    def _read_ahead(self, listed_files: Iterator[ListedFile]) -> None:
        try:
            while not self._is_complete and not self._closed.is_set():
                batch = list(islice(listed_files, BATCH_SIZE))
                container_sizes = _get_container_sizes(batch)
                self._image_file_count += len(batch) - len(container_sizes)
                self._container_bytes += sum(container_sizes)
                self._is_complete = len(batch) < BATCH_SIZE
                self._enqueue(batch)
        except Exception as error:
            self._enqueue(error)

    def _enqueue(self, batch: Sequence[ListedFile] | Exception) -> None:
        while not self._closed.is_set():
            with suppress(Full):
                return self._batches.put(batch, timeout=1)

    def iterate_batches(self) -> Iterator[Sequence[ListedFile]]:
        while True:
            check_cancellation()
            try:
                batch = self._batches.get(timeout=POLL_TIMEOUT)
            except Empty:
                continue
            if isinstance(batch, Exception):
                raise batch
            yield batch
            if len(batch) < BATCH_SIZE:
                return

    def iterate_entries(self) -> Iterator[Entry]:
        return (file.entry for batch in self.iterate_batches() for file in batch)

    def count_container(self, container: Container, image_count: int) -> None:
        self._opened_bytes += container.byte_count
        self._opened_image_count += image_count

    def estimate_total(self) -> int | None:
        """Return the number of images, extrapolated by size for unopened containers; or None."""
        table = self.sources[0].table if self.sources else None
        if table is not None and not self._is_complete and not self._container_bytes:
            return table.row_count
        if not self._is_complete or (self._container_bytes and not self._opened_bytes):
            return None
        images_per_byte = self._opened_image_count / max(1, self._opened_bytes)
        return self._image_file_count + round(self._container_bytes * images_per_byte)

    def limit_shard_size(self, size: int) -> int:
        return min(size, MAX_INLINE_SHARD_SIZE) if self._has_inline_images else size

    def expand_entries(
        self,
        runner: Runner,
        entries: Iterator[Entry],
        sizes: bool,
        timeout: float = DEFAULT_ITEM_TIMEOUT,
    ) -> Iterator[ImageRef]:
        """Yield the images of `entries` in order; with `sizes`, measured from their headers."""
        # Image files need no worker. From the first entry that does, all go there, to keep order.
        for entry in entries:
            if isinstance(entry, Container) or (sizes and not (entry.size or entry.error)):
                break
            yield entry
        else:
            return
        task = _ExpansionTask(
            Selection(every=self.selection.every, time_range=self.selection.time_range), sizes
        )
        units = _group_entries(chain([entry], entries))
        results = runner.run(
            task, units, ordered=True, timeout=timeout, urgent=True, task_name="fastpyr_list"
        )
        for unit, (refs, skipped) in results:
            if isinstance(unit, Container):
                self.count_container(unit, len(refs))
                if skipped:
                    self.skipped_members[unit.key] = skipped
            yield from refs


def _get_container_sizes(listed_files: Iterable[ListedFile]) -> list[int]:
    return [file.entry.byte_count for file in listed_files if isinstance(file.entry, Container)]


def _group_entries(entries: Iterable[Entry]) -> Iterator[Container | list[ImageRef]]:
    for is_container, group in groupby(entries, lambda entry: isinstance(entry, Container)):
        if is_container:
            yield from cast(Iterator[Container], group)
        else:
            yield from map(list, batched(cast(Iterator[ImageRef], group), BATCH_SIZE, strict=False))


@dataclass(frozen=True)
class _ExpansionTask:
    selection: Selection
    sizes: bool

    def __call__(
        self, unit: Container | list[ImageRef], heartbeat: Heartbeat
    ) -> tuple[list[ImageRef], dict[str, int]]:
        """Return the images and the skipped members. Item 0 is the container; images follow."""
        skipped: Counter[str] = Counter()
        if isinstance(unit, Container):
            if 0 in heartbeat.failed_items:
                return [make_failed_ref(unit, heartbeat.failed_items[0])], {}
            heartbeat.start_item(0)
            unit = self.selection.list_members(unit, lambda: heartbeat.start_item(0), skipped)
        if self.sizes:
            unit = _measure_images(mark_failed_items(unit, heartbeat, start=1), heartbeat)
        return unit, dict(skipped)


def _measure_images(refs: Sequence[ImageRef], heartbeat: Heartbeat) -> list[ImageRef]:
    sizes = read_sizes(refs)
    measured_refs = []
    for index, ref in enumerate(refs, start=1):
        heartbeat.start_item(index)
        size = next(sizes)
        if isinstance(size, ImageError):
            measured_refs.append(ref._replace(error=str(size)))
        else:
            measured_refs.append(ref._replace(size=size))
    return measured_refs


def mark_failed_items(
    refs: Sequence[ImageRef], heartbeat: Heartbeat, start: int = 0
) -> list[ImageRef]:
    """Return the references, with an error on each that has crashed or hung a worker."""
    causes = heartbeat.failed_items
    return [
        ref._replace(error=causes[index]) if index in causes else ref
        for index, ref in enumerate(refs, start)
    ]
