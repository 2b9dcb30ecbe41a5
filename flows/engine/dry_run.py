"""`--dry-run`: estimates from a small real job in a temporary directory."""

import random
import sys
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass, field
from itertools import islice
from math import ceil
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
lazy import resource  # absent on Windows

import psutil
from tqdm import tqdm

from fastpyr.cluster.runner import connect
from fastpyr.flows.engine.history import History
from fastpyr.flows.engine.job import Job
from fastpyr.flows.engine.listing import Listing, Selection
from fastpyr.flows.engine.options import RunOptions
from fastpyr.flows.engine.progress import MAX_SHARD_SECONDS, MAX_SHARD_SIZE, MIN_SHARD_SECONDS
from fastpyr.flows.engine.run import JobRun
from fastpyr.flows.engine.summary import MAX_SHOWN_FAILURES, Summary, format_skipped
from fastpyr.storage.io import files
from fastpyr.storage.io.refs import Container, ImageRef
from fastpyr.storage.io.urls import redact_url
from fastpyr.storage.jobs.journal import JobJournal
from fastpyr.storage.jobs.lease import acquire_lease

SAMPLE_SECONDS = 2.0
MAX_SAMPLE_SIZE = 1000
MAX_OPENED_CONTAINERS = 3
DASK_WORKER_BYTES = 80 << 20


@dataclass(frozen=True, repr=False)
class Estimate(Summary):
    """The expected summary of the whole job, with disk, memory and cores among its details."""

    def __repr__(self) -> str:
        details = self.details
        milliseconds = 1000 * self.worker_seconds / self.images
        rows = {
            "images": f"{self.images:,}" if details["counted"] else f"about {self.images:,}",
            "shards": f"about {self.shards:,}",
            "disk": tqdm.format_sizeof(details["disk_bytes"], "B"),
            "memory per worker": tqdm.format_sizeof(details["worker_bytes"], "B"),
            "time": f"{tqdm.format_interval(self.seconds)} on {details['cores']:,} cores "
            f"({milliseconds:.3g} ms an image)",
        }
        if self.skipped:
            rows["skipped"] = format_skipped(self.skipped)
        lines = [f"Dry run of {self.kind} on {details['sample']:,} images; nothing was written."]
        lines += [f"  {name:<19}{value}" for name, value in rows.items()]
        lines += [f"  {name!r}: {cause}" for name, cause in self.failures.items()]
        return "\n".join(lines)


@dataclass
class _Reservoir[T]:
    """A uniform sample of a stream."""

    capacity: int
    rng: random.Random
    items: list[T] = field(default_factory=list)
    seen_count: int = 0

    def add(self, item: T) -> None:
        self.seen_count += 1
        if len(self.items) < self.capacity:
            self.items.append(item)
        elif (index := self.rng.randrange(self.seen_count)) < self.capacity:
            self.items[index] = item


class _Sample(NamedTuple):
    refs: list[ImageRef]
    total: int
    is_total_exact: bool


class _Measurement(NamedTuple):
    image_count: int
    seconds_per_image: float
    bytes_per_image: float
    failures: dict[str, str]


def _draw_sample(listing: Listing) -> _Sample:
    rng = random.Random(0)
    image_files = _Reservoir[ImageRef](MAX_SAMPLE_SIZE, rng)
    containers = _Reservoir[Container](MAX_OPENED_CONTAINERS, rng)
    for entry in listing.iterate_entries():
        if isinstance(entry, Container):
            containers.add(entry)
        else:
            image_files.add(entry)
    members = []
    for container in containers.items:
        container_refs = listing.selection.list_members(container)
        listing.count_container(container, len(container_refs))
        members += container_refs
    total = listing.estimate_total() or image_files.seen_count + len(members)
    if not total:
        raise listing.make_empty_error()
    file_fraction = image_files.seen_count / total
    file_count = min(len(image_files.items), ceil(min(total, MAX_SAMPLE_SIZE) * file_fraction))
    refs = rng.sample(image_files.items, file_count)
    refs += rng.sample(members, min(len(members), MAX_SAMPLE_SIZE - file_count))
    rng.shuffle(refs)
    return _Sample(refs, total, containers.seen_count == len(containers.items))


def _run_sample(job: Job[Any], refs: Sequence[ImageRef]) -> _Measurement:
    """Process `refs` in this process, with a temporary output."""
    listing = Listing(sorted(refs, key=lambda ref: (ref.url, ref.location[:1])), Selection())
    with TemporaryDirectory() as directory:
        journal = JobJournal(directory)
        with listing.start(), connect(workers=1) as runner, acquire_lease(journal) as lease:
            listing.is_small = True
            options = RunOptions(shard_size=len(refs))
            sample_job = replace(job, output=directory)
            history = History(journal, (), ())
            JobRun(sample_job, options, listing, history, runner, lease).process_new_images()
        commits = list(journal.read_commits())
        byte_count = sum(files.list_directory(directory, recursive=True).values())
    seconds = sum(commit.seconds for commit in commits)
    failures = {name: cause for commit in commits for name, cause in commit.failures.items()}
    return _Measurement(len(refs), seconds / len(refs), byte_count / len(refs), failures)


def _get_peak_memory_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


def estimate_job(job: Job[Any], listing: Listing, options: RunOptions, core_count: int) -> Estimate:
    with listing.start():
        sample = _draw_sample(listing)
    _run_sample(job, sample.refs[:2])  # loads the kernels
    pilot = _run_sample(job, sample.refs[:2])
    sample_size = max(2, int(SAMPLE_SECONDS / pilot.seconds_per_image))
    measurement = _run_sample(job, sample.refs[:sample_size])

    worker_seconds = measurement.seconds_per_image * sample.total
    seconds = worker_seconds / core_count
    mean_shard_seconds = min(max(MIN_SHARD_SECONDS, seconds / 40), MAX_SHARD_SECONDS)
    shard_size = options.shard_size or min(
        mean_shard_seconds / measurement.seconds_per_image, MAX_SHARD_SIZE
    )
    peak_bytes = _get_peak_memory_bytes()
    return Estimate(
        kind=job.kind,
        output=redact_url(job.output),
        images=sample.total,
        failed=0,
        processed=0,
        seconds=seconds,
        worker_seconds=worker_seconds,
        shards=ceil(sample.total / max(1, shard_size)),
        failures=dict(islice(measurement.failures.items(), MAX_SHOWN_FAILURES)),
        details={
            "sample": measurement.image_count,
            "counted": sample.is_total_exact,
            "disk_bytes": round(measurement.bytes_per_image * sample.total),
            "worker_bytes": peak_bytes + DASK_WORKER_BYTES,
            "cores": core_count,
        },
        skipped=dict(listing.skipped),
    )
