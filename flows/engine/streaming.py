"""A job that records nothing: each shard's value comes back as soon as it is ready."""

import logging
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from copy import replace
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from fastpyr.cluster.runner import Runner
from fastpyr.cluster.supervision import Heartbeat
from fastpyr.flows.engine.job import Job
from fastpyr.flows.engine.listing import Listing, mark_failed_items
from fastpyr.flows.engine.mapping import Outcome, make_batches, process_images
from fastpyr.flows.engine.options import RunOptions
from fastpyr.flows.engine.progress import ShardSizer
from fastpyr.flows.engine.shared_storage import check_sources_are_shared
from fastpyr.flows.engine.summary import format_skipped
from fastpyr.storage.io.refs import ImageData
from fastpyr.storage.jobs.journal import Shard

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _StreamTask[T, R]:
    job: Job[T]
    convert_outcomes: Callable[[Iterator[Outcome[T]]], R]

    def __call__(self, shard: Shard, heartbeat: Heartbeat) -> tuple[R, float]:
        start_time = time.perf_counter()
        refs = mark_failed_items(shard.refs, heartbeat)

        def process_image(index: int, image: ImageData) -> T:
            return self.job.process_image(refs[index], image)

        images = self.job.read_images(refs)
        value = self.convert_outcomes(
            process_images(refs, images, process_image, heartbeat, Exception)
        )
        return value, time.perf_counter() - start_time


def open_stream_listing(job: Job[Any], source: Any, options: RunOptions) -> Listing:
    """Return a listing that holds nothing for the rows of a table that it has passed."""
    return Listing(source, replace(job.get_selection(options.every), is_streaming=True))


def stream_job[T, R](
    job: Job[T],
    convert_outcomes: Callable[[Iterator[Outcome[T]]], R],
    listing: Listing,
    runner: Runner,
    options: RunOptions,
    *,
    is_nested: bool = False,
) -> Generator[R]:
    """Yield the converted outcomes of each shard. Shards start only as fast as they are consumed.

    A stream that `is_nested` in a Dask task stays in this process, and keeps the source's order.
    """
    task = _StreamTask(job, convert_outcomes)
    sizer = ShardSizer(runner)

    def get_shard_size() -> int:
        size = options.shard_size or sizer.suggest_size(listing.estimate_total())
        return listing.limit_shard_size(size)

    with sizer, listing.start():
        if not is_nested:
            check_sources_are_shared(runner, listing)
            if not listing.is_small:
                runner.scale_out()
        refs = listing.expand_entries(runner, listing.iterate_entries(), False, options.timeout)
        shards = (Shard("", batch) for batch in make_batches(refs, get_shard_size))
        first_shards = list(islice(shards, 1))
        if not first_shards and not is_nested:
            raise listing.make_empty_error()
        results = runner.run(
            task,
            chain(first_shards, shards),
            ordered=is_nested,
            timeout=options.timeout,
            task_name=job.task_name,
        )
        with closing(results):
            for shard, (value, seconds) in results:
                sizer.add_timing(len(shard.refs), seconds)
                yield value
    if skipped := listing.count_skipped_files():
        logger.warning("Skipped: %s", format_skipped(skipped))
