"""`fastpyr detect`: find objects in every image of a collection."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, Unpack

from fastpyr.cluster.runner import connect
from fastpyr.core.common.arrays import Array
from fastpyr.errors import InputError
from fastpyr.flows.engine.launch import ListedInputs, run_job
from fastpyr.flows.engine.options import JobOptions, RunOptions, get_cluster_options, with_runner
from fastpyr.flows.engine.outputs import check_output
from fastpyr.flows.engine.summary import Summary
from fastpyr.flows.jobs.detect_job import DetectJob, create_detect_job
from fastpyr.storage.io.outputs import resolve_output
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.urls import Location
from fastpyr.storage.models.files import ModelLike
from fastpyr.storage.sources.identity import add_columns_digest
from fastpyr.storage.sources.resolution import Sources, collect_locations
lazy from fastpyr.flows.jobs.cache import fill_cache
lazy from fastpyr.storage.pyramid_store import catalog

logger = logging.getLogger(__name__)


def detect(
    source: Sources,
    output: Location,
    *,
    model: ModelLike | Sequence[ModelLike] | None = None,
    threshold: float | Literal["none"] | None = None,
    min_probability: float | None = None,
    calibration: float = 0.0,
    exact: bool = False,
    min_height: float | None = None,
    max_height: float | None = None,
    region: Location | Array | None = None,
    start: float | None = None,
    end: float | None = None,
    cache: Location | None = None,
    **options: Unpack[JobOptions],
) -> Summary:
    """Find objects in all images of `source`, and write them to `output` as Parquet.

    The same call again processes only new, changed and failed images. Without `model`, an
    existing output or store selects the bundled model that it was made for.

    Parameters
    ----------
    source : path, URL, list of them, or table
        Directories, images, patterns, archives, videos, manifests, Parquet files or pyramid stores.
        A table is a pandas or Dask DataFrame with a column named ``path``, ``url`` or ``image``, or
        a Series, array or iterator. Its other columns are kept in the result.
    output : path or URL
        A new or empty directory, or this job's earlier output.
    model : str, path, Detector, or sequence of them
        Bundled names, model files or loaded models.
    threshold : float or "none", optional
        Keep boxes that score above it. The default is the model's own.
    min_probability : float, optional
        Keep boxes with at least this probability, in place of the model's own threshold.
    calibration : float
        Added to every leaf value: a higher one finds more, and takes longer.
    exact : bool
        Compute every pyramid level instead of approximating some.
    min_height, max_height : float, optional
        The range of object heights to find, in pixels.
    region : path, URL or array, optional
        A mask of the images' size. Only boxes whose center is in it are searched for.
    start, end : float, optional
        Take the video frames with ``start <= time < end``, in seconds.
    cache : path or URL, optional
        A pyramid store to add the images to, and to read their pyramids from.
    every : int
        Take one video frame in `every`.
    overwrite : bool
        Delete the earlier output instead of resuming it.
    prune : bool
        Remove the results of images that are no longer in `source`.
    dry_run : bool
        Estimate the job from a sample, and write nothing.
    shard_size : int, optional
        Images per task. By default shards are sized by time.
    timeout : float or None
        Seconds after which an image that hangs fails.
    workers, scheduler, cluster, client : optional
        Where to run; at most one. The default is a local cluster on all cores.

    Returns
    -------
    Summary
        Counts of images, detections, failures, missing images and skipped files.

    Examples
    --------
    >>> summary = fastpyr.detect("photos", "out", min_height=100)
    >>> boxes = fastpyr.open_result("out").detections.compute()
    """
    locations = collect_locations(source)
    job = create_detect_job(
        resolve_output(output),
        [cache, locations[0]],
        resumes=not options.get("overwrite"),
        model=model,
        threshold=threshold,
        min_probability=min_probability,
        calibration=calibration,
        exact=exact,
        min_height=min_height,
        max_height=max_height,
        region=region,
        start=start,
        end=end,
    )
    if cache is None:
        return run_job(job, locations, **options)
    return _detect_with_cache(job, locations, resolve_output(cache), options)


def _detect_with_cache(
    job: DetectJob, locations: Sources, store_url: str, options: JobOptions
) -> Summary:
    """Add the images to the store, and then detect in those images of the store."""
    if store_url == job.output:
        raise InputError("cache and output must be different directories")
    run_options = RunOptions.from_keywords(options)
    check_output(job, run_options)  # before the store is filled
    with connect(**get_cluster_options(options)) as runner:
        options = with_runner(options, runner)
        # These options are about the output: the store may hold days of work on other sources.
        store_options: JobOptions = options | {
            "overwrite": False,
            "prune": False,
            "shard_size": None,
        }
        inputs = ListedInputs()
        store_summary = fill_cache(locations, store_url, job.detectors, inputs, **store_options)
        logger.info("%s", store_summary)
        if run_options.dry_run:
            return run_job(job, locations, **options)
        selection = replace(
            job.get_selection(every=1),
            select_stored_ref=partial(_select_input, inputs),
            url_sources=inputs.sources,
        )
        summary = run_job(job, store_url, selection=selection, **options)
    return replace(summary, skipped=store_summary.skipped)


def _select_input(inputs: ListedInputs, ref: ImageRef) -> ImageRef | None:
    """Return a stored image with its source's row; None if this run did not list it."""
    input_key = catalog.get_original_ref(ref).key
    if input_key not in inputs.rows:
        return None
    row = inputs.rows[input_key]
    return ref._replace(key=add_columns_digest(ref.key, row), row=row)
