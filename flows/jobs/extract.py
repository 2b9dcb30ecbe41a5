"""`fastpyr extract`: write crops, matching images, or images and videos with boxes drawn."""

from collections.abc import Sequence
from math import isfinite
from typing import Unpack

from fastpyr.core.common.validation import check_integer
from fastpyr.errors import InputError
from fastpyr.flows.engine.launch import run_job
from fastpyr.flows.engine.options import JobOptions, check_flag, check_number
from fastpyr.flows.engine.summary import Summary
from fastpyr.flows.jobs.extract_job import ExtractJob
from fastpyr.flows.jobs.extract_refs import build_extraction_refs
from fastpyr.flows.jobs.extract_selection import open_box_source, resolve_sources, select_boxes
from fastpyr.storage.io.local_paths import resolve_links
from fastpyr.storage.io.outputs import resolve_output
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.urls import Location, is_remote, redact_url
from fastpyr.storage.results.extract_ownership import find_edited_paths, find_existing_paths
from fastpyr.storage.results.extracts import Product, list_extracted_paths
from fastpyr.storage.results.job_files import list_job_files
from fastpyr.storage.results.table_results import DetectionSource


def extract(
    result: DetectionSource,
    output: Location,
    *,
    crops: bool = False,
    images: bool = False,
    draw: bool = False,
    top: int | None = None,
    threshold: float | None = None,
    label: str | Sequence[str] = (),
    **options: Unpack[JobOptions],
) -> Summary:
    """Write the detections' crops, their images, or copies with the boxes drawn, and an index.

    The same call again writes only what is new, changed, failed or lost. It refuses to replace
    a file that it did not write, or that was edited since.

    Parameters
    ----------
    result : path, URL or DataFrame
        An output of `detect` or `mine`, or a DataFrame or Parquet file of detections.
    output : path or URL
        A new or empty directory, or this job's earlier output.
    crops, images, draw : bool
        Set exactly one. `crops` writes a JPEG of each box. `images` copies each file that has a
        box; a video frame becomes a JPEG. `draw` writes JPEGs with the boxes drawn and, without
        `top`, an MP4 file for each video.
    top : int, optional
        Take only this many images: those with the most confident boxes.
    threshold : float, optional
        Take only boxes that score above it.
    label : str or sequence of str, optional
        Take only boxes of these classes.
    overwrite, prune, dry_run, shard_size, timeout, workers, scheduler, cluster, client : optional
        As for `detect`. `prune` deletes the files of images that are no longer selected.

    Returns
    -------
    Summary
        Counts of images, files and failures.

    Examples
    --------
    >>> fastpyr.extract("out", "best", images=True, top=500)
    >>> index = pandas.read_parquet("best/index")
    """
    mode = _choose_mode({"crops": crops, "images": images, "draw": draw})
    product = {"crops": Product.CROPS, "images": Product.COPY, "draw": Product.DRAWING}[mode]
    top = None if top is None else check_integer("top", top)
    threshold = check_number("threshold", threshold)
    if threshold is not None and not isfinite(threshold):
        raise InputError(f"threshold must be finite; got {threshold!r}")
    if options.get("every", 1) != 1:
        raise InputError(f"every does not apply to extract; got {options['every']!r}")
    labels = [label] if isinstance(label, str) else sorted(set(label or ()))
    output_url = resolve_output(output)

    source = open_box_source(result)
    boxes = select_boxes(source, labels, threshold, top)
    if not boxes:
        filters = " that passes threshold and label" if labels or threshold is not None else ""
        raise InputError(f"nothing to extract: {source.name} has no detection{filters}")
    draws_videos = product is Product.DRAWING and top is None
    image_refs = resolve_sources(source, boxes, draws_videos)
    image_directories = {ref.url.rpartition("/")[0] for ref in image_refs}
    _check_outside_output([source.name, *image_directories], output_url)
    refs = build_extraction_refs(image_refs, boxes, product, output_url, draws_videos)
    _check_user_files(output_url, refs, bool(options.get("overwrite")))
    settings = {
        "result": source.name,
        "mode": mode,
        "top": top,
        "threshold": threshold,
        "label": labels,
    }
    return run_job(ExtractJob(output_url, product, settings, source.labels), refs, **options)


def _choose_mode(flags: dict[str, bool]) -> str:
    modes = [name for name, value in flags.items() if check_flag(name, value)]
    if len(modes) != 1:
        raise InputError(
            f"choose exactly one of crops, images and draw; got {' and '.join(modes) or 'none'}"
        )
    return modes[0]


def _check_user_files(output_url: str, refs: Sequence[ImageRef], overwrite: bool) -> None:
    """Raise InputError if the job could replace or delete a file that it did not write."""
    paths = find_existing_paths(output_url, list_extracted_paths(refs))
    if paths:
        paths.difference_update(list_job_files(output_url))
    if paths:
        raise InputError(
            f"{redact_url(output_url)} already holds {min(paths)}, which this command did not "
            "write; move that file, or choose a new or empty directory"
        )
    if not overwrite and (paths := find_edited_paths(output_url)):
        raise InputError(
            f"{redact_url(output_url)}/{min(paths)} was changed after this command wrote it; "
            "move or delete it, or pass --overwrite to start again"
        )


def _check_outside_output(input_urls: Sequence[str], output_url: str) -> None:
    """Raise InputError if the job could replace or delete one of its own inputs."""

    def resolve_directory(url: str) -> str:
        return f"{url if is_remote(url) else resolve_links(url)}/"

    output_prefix = resolve_directory(output_url)
    for url in input_urls:
        if "/" in url and resolve_directory(url).startswith(output_prefix):
            raise InputError(
                f"output must not contain this job's inputs; got {redact_url(output_url)}, "
                f"which has {redact_url(url)}"
            )
