"""One run of a job: plan and process shards, remove obsolete rows, finish the output."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from copy import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from fastpyr.cluster.runner import Runner
from fastpyr.errors import InputError
from fastpyr.flows.engine import outputs
from fastpyr.flows.engine.history import History
from fastpyr.flows.engine.job import FinishContext, Job
from fastpyr.flows.engine.listing import Listing
from fastpyr.flows.engine.options import RunOptions
from fastpyr.flows.engine.progress import JobProgress, Progress, ProgressMonitor, ShardSizer
from fastpyr.flows.engine.resume import ResumeState, Retraction
from fastpyr.flows.engine.shared_storage import check_sources_are_shared
from fastpyr.flows.engine.summary import MAX_SHOWN_FAILURES, Summary
from fastpyr.flows.engine.tasks import RetractionTask, ShardTask
from fastpyr.storage.io.outputs import delete_temporary_files
from fastpyr.storage.io.refs import Container, TableRow
from fastpyr.storage.io.urls import redact_url
from fastpyr.storage.jobs.journal import VERSION, Shard
from fastpyr.storage.jobs.lease import Lease
from fastpyr.storage.jobs.records import CorruptRecordError
from fastpyr.storage.sources.listing import Entry
from fastpyr.storage.sources.resolution import (
    DIRECTORY,
    MANIFEST,
    PATTERN,
    TABLE,
    is_directory_container,
)


def connect_workers(runner: Runner, listing: Listing, lease: Lease) -> None:
    """Start or join the cluster, unless the job is small, and check that it shares the storage."""
    if listing.is_small and runner.is_local:
        return
    runner.scale_out()
    if not runner.is_local:
        runner.run_on_each_host(lease.check)
    check_sources_are_shared(runner, listing)


class JobRun:
    """One run of a job, over a started listing, while it holds the output's lease."""

    def __init__(
        self,
        job: Job[Any],
        options: RunOptions,
        listing: Listing,
        history: History,
        runner: Runner,
        lease: Lease,
        listed_rows: dict[str, TableRow | None] | None = None,
        monitor: ProgressMonitor | None = None,
    ) -> None:
        self._job = job
        self._options = options
        self._listing = listing
        self._history = history
        self._runner = runner
        self._lease = lease
        self._journal = lease.journal
        self._state = ResumeState(history, options.prune)
        self._sizer = ShardSizer(runner)
        self._sources = outputs.merge_sources(history.recorded_sources, listing.sources)
        self._container_keys: set[str] = set()
        self._processed_count = 0
        self._is_connected = False
        self._has_begun = False
        self._listed_rows = listed_rows
        self._failed_count = 0
        self._is_processed = False
        self._processing_start_time: float | None = None
        self._monitor = monitor or ProgressMonitor()
        self._monitor.get_progress = self.get_progress

    def get_progress(self) -> JobProgress:
        done_count = self._state.done_count + self._processed_count
        total = done_count if self._is_processed else self._listing.estimate_total()
        rate = None
        if self._processed_count and self._processing_start_time is not None:
            rate = self._processed_count / (time.monotonic() - self._processing_start_time)
        return JobProgress(done_count, self._failed_count, total and max(total, done_count), rate)

    def _connect_workers(self) -> None:
        if not self._is_connected:
            self._is_connected = True
            connect_workers(self._runner, self._listing, self._lease)

    def _write_header(self) -> None:
        header = outputs.make_header(self._job, self._sources, self._options.every)
        recorded = None
        with suppress(CorruptRecordError):  # after `overwrite`
            recorded = self._journal.read_header()
        if recorded != header | {"version": VERSION}:
            self._journal.write_header(header)

    def _begin_change(self) -> None:
        """Call before each change to the output's data."""
        self._lease.check()
        if not self._has_begun:
            self._has_begun = True
            self._write_header()
            self._job.begin_output()
            self._journal.mark_unfinished()
            self._monitor.begun_output = self._journal.output

    def process_new_images(self) -> None:
        with self._sizer:
            self._process_shards(self._plan_shards())
        self._is_processed = True
        if not (self._processed_count or self._state.done_count or self._state.unread_count):
            raise self._listing.make_empty_error()

    def _process_shards(self, shards: Iterator[Shard]) -> None:
        if first_shards := list(islice(shards, 1)):
            self._processing_start_time = time.monotonic()
            # An image that crashed a run without workers would crash this one too.
            is_isolated = self._lease.follows_crash and self._runner.is_in_process
            results = self._runner.run(
                partial(self._lease.call_guarded, ShardTask(self._job, self._lease)),
                chain(first_shards, shards),
                timeout=self._options.timeout,
                record_shards=self._record_shards,
                isolated=is_isolated,
                task_name=self._job.task_name,
            )
            with closing(results), Progress(self._job.kind, self._estimate_total) as progress:
                for shard, result in results:
                    self._processed_count += len(shard.refs)
                    self._failed_count += result.failed_count
                    self._sizer.add_timing(len(shard.refs), result.seconds)
                    progress.advance(len(shard.refs), result.failed_count)

    def _estimate_total(self) -> int | None:
        total = self._listing.estimate_total()
        return total - self._state.done_count if total else None

    def _iterate_pending_entries(self) -> Iterator[Entry]:
        for batch in self._listing.iterate_batches():
            if self._listed_rows is not None:
                self._listed_rows.update((file.entry.key, file.entry.row) for file in batch)
            for entry, done_count in self._state.classify_files(batch):
                if isinstance(entry, Container):
                    self._container_keys.add(entry.key)
                    if done_count is not None:
                        self._listing.count_container(entry, done_count)
                if done_count is None:
                    self._connect_workers()
                    yield entry

    def _plan_shards(self) -> Iterator[Shard]:
        entries = self._iterate_pending_entries()
        refs = self._listing.expand_entries(
            self._runner, entries, self._job.requires_sizes, self._options.timeout
        )
        groups = self._job.group_images(
            self._state.drop_done_images(refs),
            [commit.placement for commit in self._history.commits.values()],
            self._options.shard_size,
            lambda: self._listing.limit_shard_size(
                self._sizer.suggest_size(self._estimate_total())
            ),
        )
        for index, (members, placement) in enumerate(groups):
            yield Shard(self._lease.make_shard_id(index), members, placement)

    def _record_shards(self, shards: Sequence[Shard]) -> None:
        self._begin_change()
        self._journal.write_shards(shards)

    def remove_obsolete_images(self) -> None:
        if self._state.new_signatures:
            self._lease.check()
            self._state.write_new_signatures()
        retractions = self._state.plan_retractions()
        if self._listed_rows is not None:
            self._listed_rows |= dict.fromkeys(self._state.unavailable_keys)
        self._plan_upgrades(retractions)
        if retractions:
            self._begin_change()
            commits = self._history.commits
            requests = [(commits[shard_id], retractions[shard_id]) for shard_id in retractions]
            task = partial(self._lease.call_guarded, RetractionTask(self._job, self._lease))
            timeout = self._options.timeout
            list(self._runner.run(task, requests, timeout=timeout, task_name=self._job.task_name))
        if self._options.prune and not self._state.missing_count:
            self._forget_omitted_sources()

    def _plan_upgrades(self, retractions: dict[str, Retraction]) -> None:
        """Rewrite shards of an earlier schema, unless the output is uniform and stays unchanged."""
        commits = [commit for commit in self._history.commits.values() if commit.image_count]
        outdated_ids = [commit.id for commit in commits if self._job.is_outdated(commit)]
        if self._has_begun or retractions or len(outdated_ids) < len(commits):
            for shard_id in outdated_ids:
                retractions.setdefault(shard_id, Retraction())

    def _forget_omitted_sources(self) -> None:
        # The names of an unprefixed archive's images can be parsed only with its URL.
        unprefixed_archives = [
            source
            for source in self._history.recorded_sources
            if not source.prefix
            and source.kind not in (DIRECTORY, PATTERN, MANIFEST, TABLE)
            and not is_directory_container(source)
        ]
        self._sources = outputs.merge_sources(unprefixed_archives, self._listing.sources)

    def finish(self, start_time: float) -> Summary:
        """Complete the output if it has changed or is damaged, and record the summary."""
        earlier_summary = None if self._has_begun else self._read_valid_summary()
        summary = replace(
            earlier_summary or self._finish_output(),
            output=redact_url(self._journal.output),
            missing=self._state.missing_count,
            skipped=self._count_skipped_files(),
        )
        seconds = time.monotonic() - start_time
        self._lease.check()
        self._write_header()
        if earlier_summary is None:
            summary = replace(summary, seconds=seconds)
        if summary != earlier_summary:
            self._journal.mark_finished(summary.to_record())
        return (
            summary if earlier_summary is None else replace(summary, processed=0, seconds=seconds)
        )

    def _read_valid_summary(self) -> Summary | None:
        """Return the recorded summary, unless the output has to be finished again."""
        try:
            record = self._journal.read_summary()
            if record is None:
                return None
            self._job.verify_finished_output()
        except InputError, FileNotFoundError:
            return None
        summary = Summary.from_record(record)
        commits = self._history.commits.values()
        image_count = sum(commit.image_count for commit in commits)
        failed_count = sum(len(commit.failures) for commit in commits)
        return summary if (summary.images, summary.failed) == (image_count, failed_count) else None

    def _finish_output(self) -> Summary:
        self._begin_change()
        # Per-file fields are dropped, since a million image files would fill the driver's memory.
        commits = [
            replace(commit, success_counts={}, signatures={})
            for commit in self._journal.read_commits()
        ]
        url_sources = [*self._listing.sources, *self._listing.selection.url_sources]
        context = FinishContext(commits, self._runner, url_sources, self._options.timeout)
        details = self._job.finish_output(context)
        delete_temporary_files(self._journal.output)
        failure_maps = [*(commit.failures for commit in commits), context.failures]
        failures = chain.from_iterable(causes.items() for causes in failure_maps)
        image_count = sum(commit.image_count for commit in commits)
        return Summary(
            kind=self._job.kind,
            output=self._journal.output,
            images=image_count,
            failed=sum(map(len, failure_maps)),
            processed=min(self._processed_count, image_count),
            seconds=0.0,
            worker_seconds=sum(commit.seconds for commit in commits),
            shards=len(commits),
            failures=dict(islice(failures, MAX_SHOWN_FAILURES)),
            details=details,
        )

    def _count_skipped_files(self) -> dict[str, int]:
        """Count skipped files, using recorded counts for containers that this run did not open."""
        recorded_counts = self._journal.read_skipped_members() if self._container_keys else {}
        all_counts = recorded_counts | self._listing.skipped_members
        if all_counts != recorded_counts:
            self._journal.write_skipped_members(all_counts)
        totals = Counter(self._listing.skipped)
        for key in self._container_keys & all_counts.keys():
            totals.update(all_counts[key])
        return dict(sorted(totals.items()))
