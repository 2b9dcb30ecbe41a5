"""`fastpyr.iter_detections`: detections as a stream of DataFrames, with no output."""

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any, Unpack, cast

import numpy as np
import pandas as pd
import pyarrow as pa

from fastpyr.cluster.runner import DEFAULT_ITEM_TIMEOUT, ClusterOptions, connect
from fastpyr.core.boxes.detections import Detections
from fastpyr.flows.engine.listing import connect_dask_table
from fastpyr.flows.engine.mapping import Outcome
from fastpyr.flows.engine.options import JobOptions, RunOptions, get_cluster_options
from fastpyr.flows.engine.streaming import open_stream_listing, stream_job
from fastpyr.flows.jobs.detect_job import DetectJob, DetectOptions, create_detect_job
from fastpyr.storage.results.own_columns import conform_table
from fastpyr.storage.results.shard_tables import convert_to_pandas, join_image_columns
from fastpyr.storage.sources.resolution import Sources, collect_locations


class StreamOptions(DetectOptions, ClusterOptions, total=False):
    """The options that decide the detections, and where to run."""


def build_rows(job: DetectJob, outcomes: Iterator[Outcome[list[Detections]]]) -> pa.Table:
    """Return a row for each detection, and one with an `error` and no box for each failed image."""
    detections, images, image_indices = job.build_tables(outcomes)
    failed_indices = np.flatnonzero(images["error"].is_valid())
    if len(failed_indices):
        failures = conform_table(images.select(["image"]).take(failed_indices), detections.schema)
        image_indices = np.concatenate([image_indices, failed_indices])
        order = np.argsort(image_indices, kind="stable")
        detections = pa.concat_tables([detections, failures]).take(order)
        image_indices = image_indices[order]
    return join_image_columns(detections, images, image_indices, extra_names=["error"])


def iter_detections(
    source: Sources,
    *,
    every: int = 1,
    shard_size: int | None = None,
    timeout: float | None = DEFAULT_ITEM_TIMEOUT,
    **options: Unpack[StreamOptions],
) -> Generator[pd.DataFrame]:
    """Yield the detections of each shard of `source` as soon as it is done. Nothing is written.

    Only a few shards run ahead of the consumer. Closing the generator stops them.

    Parameters
    ----------
    source : path, URL, list of them, or table
        Any source of `detect`. An iterator may be endless.
    every, shard_size, timeout : optional
        As in `detect`.
    model, threshold, min_probability, calibration, exact, min_height, max_height : optional
        As in `detect`.
    region, start, end, workers, scheduler, cluster, client : optional
        As in `detect`.

    Yields
    ------
    pandas.DataFrame
        A row for each box, with its image's `path` and own columns. A failed image has one row,
        with its cause in `error` and no box. A batch may be empty.

    Examples
    --------
    >>> for batch in fastpyr.iter_detections("photos", min_height=100):
    ...     print(batch.groupby("path").score.max())
    """
    detect_options: Any = {
        name: value for name, value in options.items() if name in DetectOptions.__optional_keys__
    }
    other_options = {name: value for name, value in options.items() if name not in detect_options}
    if unknown_names := other_options.keys() - ClusterOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown_names)!r}")
    job_options = other_options | {"every": every, "shard_size": shard_size, "timeout": timeout}
    run_options = RunOptions.from_keywords(cast(JobOptions, job_options))
    locations = collect_locations(source, is_streaming=True)
    job = create_detect_job("stream", locations[:1], resumes=False, **detect_options)

    def iterate_batches() -> Generator[pd.DataFrame]:
        with connect(**get_cluster_options(cast(JobOptions, other_options))) as runner:
            connect_dask_table(locations, runner)
            listing = open_stream_listing(job, locations, run_options)
            tables = stream_job(job, partial(build_rows, job), listing, runner, run_options)
            with closing(tables):
                yield from map(convert_to_pandas, tables)

    return iterate_batches()
