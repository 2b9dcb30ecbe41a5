"""The `scaling` flow: sample images, measure them on the cluster, and fit the power law."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from heapq import nsmallest
from itertools import islice
from math import ceil
from typing import Any, Unpack

import numpy as np
import xarray as xr

from fastpyr.cluster.runner import ClusterOptions, connect
from fastpyr.core.channels.concatenated import get_channel_parts
from fastpyr.core.channels.registry import ChannelsLike, resolve_channels
from fastpyr.core.common.arrays import Size
from fastpyr.core.pyramid.power_law import (
    OCTAVE_COUNT,
    PowerLaw,
    find_usable_responses,
    fit_power_law,
)
from fastpyr.core.pyramid.spec import AcfSchedule
from fastpyr.errors import InputError
from fastpyr.flows.engine.mapping import Outcome, list_images, map_images
from fastpyr.flows.engine.summary import MAX_SHOWN_FAILURES
from fastpyr.flows.studies.scaling.measurements import ImageMeasurements, Sample, Study, Subject
from fastpyr.flows.studies.scaling.results import (
    attach_report,
    build_subject_dataset,
    format_sample_counts,
    get_group_lambdas,
)
from fastpyr.storage.io import files, outputs
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.urls import Location
from fastpyr.storage.models.lambdas import FORMAT, REPORT_FILE_NAME, VERSION
from fastpyr.storage.pyramid_store.source import get_original_refs
from fastpyr.storage.sources.listing import Sources
lazy from fastpyr.flows.plotting.figures import save_figure
lazy from fastpyr.flows.studies.scaling.plots import PLOTS_BY_FILE_NAME

logger = logging.getLogger(__name__)

PAPER_CHANNELS = (
    "gradient-histogram",
    "normalized-gradient-histogram",
    "difference-of-gaussians",
    "gray",
    "local-standard-deviation",
    "hog",
)
MIN_SAMPLES = 3
MAX_SAMPLES = 200_000
MAX_COMPARED_IMAGES = 100
MIN_WINDOW_GRADIENT = 0.01  # the paper's limit
MIN_IMAGE_GRADIENT = 0.002  # large photos are smooth from pixel to pixel, without being flat
DATASET_NAME = "scaling.nc"


def scaling(
    source: Sources,
    output: Location | None = None,
    *,
    channels: ChannelsLike = PAPER_CHANNELS,
    cell: int | None = None,
    octaves: int = OCTAVE_COUNT,
    window: Size | None = None,
    windows: int = 4,
    images: int = 2000,
    min_gradient: float | None = None,
    seed: int = 0,
    every: int = 1,
    **cluster: Unpack[ClusterOptions],
) -> xr.Dataset:
    """Measure how each channel type changes with scale, and fit the power law.

    Parameters
    ----------
    source
        The images, in any form that `detect` accepts.
    output
        A directory or URL for the report, the data set and the plots. None writes nothing.
    channels
        The channel types to measure. The default is the paper's six.
    cell
        The cell size in pixels. The default is each type's own.
    octaves
        The number of octaves to fit over.
    window
        The (height, width) of random crops to measure. None measures whole images.
    windows
        The number of crops from each image.
    images
        The size of the random sample of images.
    min_gradient
        Samples with a mean gradient at or below this value are excluded.
    seed
        Seeds the choice of images and crops.
    every
        Use every Nth frame of a video.
    **cluster
        Where to run: `workers`, `scheduler`, `cluster` or `client`.

    Returns
    -------
    xarray.Dataset
        The fitted exponents (`lambda`) and the measurements, by channel. `cache` and `train`
        accept it as `lambdas`.

    Examples
    --------
    >>> fastpyr.scaling("photos", channels="acf")["lambda"].to_series()
    """
    if min_gradient is None:
        min_gradient = MIN_IMAGE_GRADIENT if window is None else MIN_WINDOW_GRADIENT
    study = Study(_create_subjects(channels, cell), octaves, window, windows, min_gradient)
    _validate_options(study, images, seed)
    directory = None
    if output is not None:
        directory, _ = outputs.read_output_record(output, REPORT_FILE_NAME, FORMAT, VERSION)
    with connect(**cluster) as runner:
        listed_refs = list_images(runner, source, every=every)
        # Seeds depend on names alone, so the order of a listing or a store has no effect.
        seeds = {ref.name: int(files.compute_digest(ref.name, seed), 16) for ref in listed_refs}
        max_seed = nsmallest(images, seeds.values())[-1]
        refs = get_original_refs([ref for ref in listed_refs if seeds[ref.name] <= max_seed])

        def map_sorted(
            function: Callable[..., Any], refs: Sequence[ImageRef]
        ) -> list[Outcome[Any]]:
            image_seeds = [seeds[ref.name] for ref in refs]
            outcomes = map_images(runner, function, refs, image_seeds, title="scaling")
            return sorted(outcomes, key=lambda outcome: outcome.ref.name)

        outcomes = map_sorted(study.measure_image, refs)
        counts = _count_outcomes(study, outcomes, len(listed_refs))
        measurements = {
            outcome.ref.name: outcome.value
            for outcome in outcomes
            if outcome.value and outcome.value.samples[0]
        }
        samples = {
            subject: [sample for image in measurements.values() for sample in image.samples[index]]
            for index, subject in enumerate(study.subjects)
        }
        laws = {
            subject: _fit_subject(study, counts, subject, samples[subject]) for subject in samples
        }
        lambdas = {subject: get_group_lambdas(subject, law) for subject, law in laws.items()}
        compared_names = set(list(measurements)[:: ceil(len(measurements) / MAX_COMPARED_IMAGES)])
        compare = partial(study.measure_level_errors, lambdas=list(lambdas.values()))
        comparisons = map_sorted(compare, [ref for ref in refs if ref.name in compared_names])

    datasets = []
    for index, subject in enumerate(study.subjects):
        window_ratios = np.array([image.window_ratios[index] for image in measurements.values()])
        errors = np.array([outcome.value[index] for outcome in comparisons if not outcome.error])
        datasets.append(
            build_subject_dataset(subject, laws[subject], samples[subject], window_ratios, errors)
        )
    sample_names = [name for name, image in measurements.items() for _ in image.samples[0]]
    dataset = xr.concat(datasets, "channel").assign_coords(image=("sample", sample_names))
    dataset = attach_report(dataset, lambdas, counts)
    if failing_channels := dataset["channel"][~dataset["holds"]].values.tolist():
        logger.warning("The power law does not hold here for: %s", ", ".join(failing_channels))
    if directory is not None:
        _write_results(dataset, directory)
    return dataset


def _create_subjects(channels: ChannelsLike, cell: int | None) -> tuple[Subject, ...]:
    """Return a subject for each distinct part of the concatenated channel types."""
    specs = channels if isinstance(channels, list | tuple) and channels else [channels]
    types = dict.fromkeys(
        part for spec in specs for part in get_channel_parts(resolve_channels(spec))
    )
    names = [str(channel_type) for channel_type in types]
    if len(set(names)) < len(names):
        raise InputError(f"channels must have distinct names; got {', '.join(names)}")
    return tuple(
        Subject(channel_type, channel_type.default_cell if cell is None else AcfSchedule(cell).cell)
        for channel_type in types
    )


def _validate_options(study: Study, images: int, seed: int) -> None:
    if not 1 <= study.octaves <= 6:
        raise InputError(f"octaves must be from 1 to 6; got {study.octaves}")
    for name, value, minimum in (
        ("images", images, 1),
        ("windows", study.windows_per_image, 1),
        ("seed", seed, 0),
        ("min_gradient", study.min_gradient, 0),
    ):
        if not value >= minimum:
            raise InputError(f"{name} must be at least {minimum}; got {value}")
    sample_count = images * (study.windows_per_image if study.window else 1)
    if sample_count > MAX_SAMPLES:
        raise InputError(f"images x windows must be at most {MAX_SAMPLES:,}; got {sample_count:,}")
    if study.window is not None and min(study.window) < study.min_side:
        raise InputError(f"the window is too small: {_format_size_requirement(study)}")


def _format_size_requirement(study: Study) -> str:
    return f"a fit over {study.octaves} octaves needs sides of {study.min_side} px or more"


def _count_outcomes(
    study: Study, outcomes: Sequence[Outcome[Any]], listed_count: int
) -> dict[str, Any]:
    measured: list[ImageMeasurements] = [outcome.value for outcome in outcomes if outcome.value]
    failures = {outcome.ref.name: outcome.error for outcome in outcomes if outcome.error}
    return {
        "listed": listed_count,
        "images": len(outcomes),
        "window": study.window,
        "samples": sum(len(image.samples[0]) for image in measured),
        "flat": sum(image.flat_sample_count for image in measured),
        "too_small": len(outcomes) - len(measured) - len(failures),
        "failed": len(failures),
        "failures": dict(islice(failures.items(), MAX_SHOWN_FAILURES)),
    }


def _fit_subject(
    study: Study, counts: Mapping[str, Any], subject: Subject, samples: Sequence[Sample]
) -> PowerLaw:
    if len(samples) < MIN_SAMPLES:
        reasons = [f"too few images for a fit, which needs {MIN_SAMPLES} samples"]
        reasons.append(format_sample_counts(counts))
        if counts["too_small"]:
            reasons.append(
                "each must hold the window" if study.window else _format_size_requirement(study)
            )
        if counts["flat"]:
            reasons.append(f"near flat is a mean gradient of {study.min_gradient:g} or less")
        reasons += [f"{name!r}: {cause}" for name, cause in islice(counts["failures"].items(), 1)]
        if not study.window and samples:
            reasons.append("--window takes several samples from one image")
        raise InputError(". ".join(reasons))
    responses = [sample.response for sample in samples]
    if (usable_count := np.count_nonzero(find_usable_responses(responses))) < MIN_SAMPLES:
        raise InputError(
            f"too few images for a fit: {subject.channels} channels are about zero in all but "
            f"{usable_count} of {len(samples):,} samples"
        )
    return fit_power_law(responses)


def _write_results(dataset: xr.Dataset, directory: str) -> None:
    files.write_bytes(f"{directory}/{REPORT_FILE_NAME}", dataset.attrs["report"].encode())
    files.write_bytes(f"{directory}/{DATASET_NAME}", bytes(dataset.to_netcdf(engine="scipy")))
    for name, plot in PLOTS_BY_FILE_NAME.items():
        save_figure(plot(dataset), f"{directory}/{name}")
