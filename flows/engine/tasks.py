"""The tasks that workers execute for a resumable job."""

import time
from collections import Counter
from collections.abc import Iterator
from copy import replace
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastpyr.cluster.supervision import Heartbeat
from fastpyr.flows.engine.job import Job
from fastpyr.flows.engine.listing import mark_failed_items
from fastpyr.flows.engine.mapping import Outcome, enable_compilation_notice, process_images
from fastpyr.flows.engine.resume import Retraction
from fastpyr.storage.io.refs import ImageData, ImageRef
from fastpyr.storage.jobs.journal import Commit, Shard
from fastpyr.storage.jobs.lease import Lease
from fastpyr.storage.jobs.records import CorruptRecordError
from fastpyr.storage.sources.signatures import Signature


class ShardResult(NamedTuple):
    failed_count: int
    seconds: float  # spent on images, excluding the final write


@dataclass(frozen=True)
class ShardTask:
    """Processes, writes and commits a shard."""

    job: Job[Any]
    lease: Lease

    def __call__(self, shard: Shard, heartbeat: Heartbeat) -> ShardResult:
        start_time = time.perf_counter()
        refs = mark_failed_items(shard.refs, heartbeat)
        signatures: dict[str, Signature | None] = {}
        images = self.job.read_images(refs, signatures)
        failures: dict[str, str] = {}
        processing_seconds = 0.0

        def process_image(index: int, image: ImageData) -> Any:
            return self.job.process_image(refs[index], image)

        def iterate_outcomes() -> Iterator[Outcome[Any]]:
            nonlocal processing_seconds
            for outcome in process_images(refs, images, process_image, heartbeat, Exception):
                if outcome.error is not None:
                    failures[outcome.ref.name] = outcome.error
                yield outcome
            processing_seconds = time.perf_counter() - start_time
            self.lease.check()

        if shard.id == self.lease.make_shard_id(0):
            enable_compilation_notice()
        self.lease.check()
        value = self.job.write_shard(shard, iterate_outcomes())
        success_counts = Counter(
            (ref.key, ref.file_image_count) for ref in refs if ref.name not in failures
        )
        done_counts = {key: (count, total) for (key, total), count in success_counts.items()}
        commit = Commit(
            id=shard.id,
            placement=shard.placement,
            value=value,
            image_count=len(refs),
            failures=failures,
            success_counts=done_counts,
            seconds=time.perf_counter() - start_time,
            signatures={
                key: signature
                for key, signature in signatures.items()
                if signature is not None and key in done_counts
            },
        )
        heartbeat.start_item(None)
        self.lease.check()
        self.lease.journal.write_commit(commit)
        return ShardResult(len(failures), processing_seconds or commit.seconds)


@dataclass(frozen=True)
class RetractionTask:
    """Removes images from a shard's files and from its commit."""

    job: Job[Any]
    lease: Lease

    def __call__(self, request: tuple[Commit, Retraction], heartbeat: Heartbeat) -> None:
        commit, retraction = request
        journal = self.lease.journal
        try:
            shard = replace(journal.read_shard(commit.id), placement=commit.placement)
        except CorruptRecordError:
            if commit.image_count and not retraction.is_total:
                raise
            shard = Shard(commit.id, [], commit.placement)
        if retraction.is_total:
            dropped_names = {ref.name for ref in shard.refs}
        else:
            commit = journal.read_commit(commit.id)
            dropped_names = {ref.name for ref in shard.refs if ref.key in retraction.keys}
            dropped_names.update(retraction.names, commit.dropped_names)
        commit = _drop_images(commit, shard, dropped_names)
        self.lease.check()
        # The intent is committed first, so no later run relies on these images.
        journal.write_commit(replace(commit, is_retracting=True))
        value = self.job.remove_images(shard, commit)
        journal.write_commit(replace(commit, value=value, is_retracting=False))


def _drop_images(commit: Commit, shard: Shard, dropped_names: set[str]) -> Commit:
    remaining_refs = [ref for ref in shard.refs if ref.name not in dropped_names]
    names = {ref.name for ref in remaining_refs}
    keys = {ref.key for ref in remaining_refs}
    return replace(
        commit,
        image_count=len(remaining_refs),
        failures={name: cause for name, cause in commit.failures.items() if name in names},
        success_counts={
            key: counts for key, counts in commit.success_counts.items() if key in keys
        },
        signatures={key: value for key, value in commit.signatures.items() if key in keys},
        dropped_names=sorted(dropped_names),
    )


@dataclass(frozen=True)
class TrialTask:
    """Processes one image and writes nothing. Returns the cause if it fails."""

    job: Job[Any]

    def __call__(self, ref: ImageRef, heartbeat: Heartbeat) -> str | None:
        refs = mark_failed_items([ref], heartbeat)
        images = self.job.read_images(refs)

        def process_image(index: int, image: ImageData) -> Any:
            return self.job.process_image(ref, image)

        (outcome,) = process_images(refs, images, process_image, heartbeat, Exception)
        return outcome.error
