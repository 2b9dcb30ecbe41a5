"""A function over images on the cluster, with nothing recorded: results come back in order."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from fastpyr.cluster.runner import DEFAULT_ITEM_TIMEOUT, Runner
from fastpyr.cluster.supervision import Heartbeat
from fastpyr.core.common.arrays import Size
from fastpyr.core.common.validation import check_integer
from fastpyr.core.kernels.compilation import set_compilation_callback
from fastpyr.errors import InputError
from fastpyr.flows.engine.history import History
from fastpyr.flows.engine.listing import (
    MAX_IN_PROCESS_IMAGES,
    Listing,
    Selection,
    mark_failed_items,
)
from fastpyr.flows.engine.progress import Progress, ShardSizer
from fastpyr.flows.engine.shared_storage import check_sources_are_shared
from fastpyr.storage.io.images import ImageError
from fastpyr.storage.io.refs import ImageData, ImageRef, RequiredLevels
from fastpyr.storage.io.retries import StorageUnavailableError, format_error
from fastpyr.storage.sources.reading import read_images
from fastpyr.storage.sources.resolution import Sources


class Outcome[T](NamedTuple):
    """The result for one image. If it failed, `error` has the cause and `value` is None."""

    ref: ImageRef
    size: Size | None
    value: T
    error: str | None = None


@cache
def enable_compilation_notice() -> None:
    """Log a notice if this process has to compile. Only the first shard's worker enables it."""
    message = "Compiling the kernels for this CPU; later runs start at once."
    set_compilation_callback(partial(logging.getLogger(__name__).warning, message))


def process_images[T](
    refs: Sequence[ImageRef],
    images: Iterator[ImageData | ImageError],
    function: Callable[[int, ImageData], T],
    heartbeat: Heartbeat,
    captured_type: type[Exception],
) -> Iterator[Outcome[T]]:
    """Call `function(index, image)` on each of the lazily read `images`, on a worker.

    An exception of `captured_type` fails only its image, unless it is an InputError or an outage.
    """
    for index, ref in enumerate(refs):
        heartbeat.start_item(index)
        outcome: Outcome[Any]
        image = next(images)
        try:
            if isinstance(image, ImageError):
                raise image
            size = image.shape[:2] if isinstance(image, np.ndarray) else image.size
            if ref.size is not None and size != ref.size:
                raise ImageError(f"its size is {size}, but its header gave {ref.size}")
            outcome = Outcome(ref, size, function(index, image))
        except (ImageError, captured_type) as error:
            is_fatal = isinstance(error, InputError | StorageUnavailableError)
            if is_fatal and not isinstance(error, ImageError):
                raise
            outcome = Outcome(ref, None, None, format_error(error))
        del image  # or two huge images would be in memory at once
        heartbeat.start_item(None)
        yield outcome


def make_batches[T](items: Iterable[T], get_batch_size: Callable[[], int]) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, get_batch_size())):
        yield batch


def list_images(
    runner: Runner,
    source: Sources,
    *,
    required_levels: RequiredLevels = (),
    every: int = 1,
    with_sizes: bool = False,
) -> list[ImageRef]:
    """Return all images of the sources; with `sizes`, measured from their headers."""
    return collect_images(
        runner,
        Listing(source, Selection(required_levels, check_integer("every", every))),
        with_sizes,
    )


def collect_images(
    runner: Runner, listing: Listing, sizes: bool, history: History | None = None
) -> list[ImageRef]:
    with listing.start(history):
        check_sources_are_shared(runner, listing)
        if not listing.is_small:
            runner.scale_out()
        refs = list(listing.expand_entries(runner, listing.iterate_entries(), sizes))
    if not refs:
        raise listing.make_empty_error()
    return refs


@dataclass(frozen=True)
class _MapTask:
    function: Callable[..., Any]
    reads_planes: bool

    def __call__(
        self, shard: tuple[int, Sequence[Any]], heartbeat: Heartbeat
    ) -> tuple[list[Any], float]:
        """Return each item's size, value and error, and the time taken."""
        shard_index, items = shard

        def call_function(index: int, image: ImageData) -> Any:
            return self.function(image, *items[index][1:])

        if shard_index == 0:
            enable_compilation_notice()
        start_time = time.perf_counter()
        refs = mark_failed_items([item[0] for item in items], heartbeat)
        images = read_images(refs, reads_planes=self.reads_planes)
        outcomes = process_images(refs, images, call_function, heartbeat, MemoryError)
        results = [(outcome.size, outcome.value, outcome.error) for outcome in outcomes]
        return results, time.perf_counter() - start_time


def map_images[T](
    runner: Runner,
    function: Callable[..., T],
    refs: Sequence[ImageRef],
    arguments: Iterable[Any] | None = None,
    *,
    reads_planes: bool = False,
    title: str | None = None,
    timeout: float = DEFAULT_ITEM_TIMEOUT,
) -> Iterator[Outcome[T]]:
    """Yield `function(image)`, or `function(image, argument)`, for each image in order.

    The function is sent to each worker once. An unreadable image gives an outcome with an error;
    an exception of the function is raised. With a `title`, progress is shown. A function that
    calls `get_pyramid` needs its spec's `reads_planes`, to get the levels that a job computes.
    """
    if len(refs) > MAX_IN_PROCESS_IMAGES:
        runner.scale_out()
    items = zip(refs) if arguments is None else zip(refs, arguments, strict=True)
    sizer = ShardSizer(runner)
    shards = enumerate(make_batches(items, lambda: sizer.suggest_size(len(refs))))
    with sizer, Progress(title, lambda: len(refs)) as progress:
        task = _MapTask(function, reads_planes)
        completed = runner.run(task, shards, ordered=True, timeout=timeout, task_name="fastpyr_map")
        for (_, batch), (results, seconds) in completed:
            sizer.add_timing(len(batch), seconds)
            progress.advance(len(batch))
            for item, result in zip(batch, results, strict=True):
                yield Outcome(item[0], *result)
