"""The `context_study` flow: equal error rate as a function of the field of view."""

import re
from collections.abc import Mapping
from typing import Any, Unpack

from fastpyr.cluster.runner import ClusterOptions, connect
from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.common.settings import describe_differences
from fastpyr.core.common.validation import check_integer
from fastpyr.core.descriptors.classification import MIN_OBJECTS
from fastpyr.core.descriptors.crops import validate_boxes
from fastpyr.errors import InputError
from fastpyr.flows.engine.mapping import list_images
from fastpyr.flows.plotting.figures import save_figure
from fastpyr.flows.studies.context import plots
from fastpyr.flows.studies.context.experiments import run_experiments
from fastpyr.flows.studies.context.results import ContextStudy
from fastpyr.flows.studies.context.samples import collect_samples
from fastpyr.storage.flexible import save_flexible
from fastpyr.storage.io import files, outputs
from fastpyr.storage.io.urls import Location, redact_url
from fastpyr.storage.labels.labels import Labels
from fastpyr.storage.labels.read import read_labels
from fastpyr.storage.sources.listing import Sources

FORMAT = "fastpyr-context-study"
VERSION = 1
RECORD_NAME = "context-study.json"
FEATURE_NAME = "flexible-feature.npz"
FIGURE_NAMES = (
    "figure-3-fields-of-view.png",
    "figure-4-error-by-scale.png",
    "figure-5-three-scales.png",
    "figure-6-receptive-fields.png",
    "figure-7-conditions.png",
)
MAX_OBJECTS = 10_000  # the SVM's Gram matrix is quadratic in the object count


def context_study(
    source: Sources,
    output: Location,
    *,
    labels: Location | Labels,
    label: str | None = None,
    max_objects: int = 2000,
    sequence_pattern: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
    **options: Unpack[ClusterOptions],
) -> ContextStudy:
    """Measure how much of an object's surroundings helps to classify it.

    Parameters
    ----------
    source
        The labelled images, in any form that `detect` accepts.
    output
        The directory or URL for the figures and the JSON record.
    labels
        A label file or directory.
    label
        The class to study. Required if the labels have several.
    max_objects
        The size of the random sample of objects.
    sequence_pattern
        A regular expression that every image name must contain. Images with equal matches, or
        equal capture groups if it has any, stay on one side of each split. By default the frames
        of a video do.
    seed
        Seeds the negatives, the splits and the classifiers.
    overwrite
        Replace a study with other settings in `output`.
    **options
        Where to run: `workers`, `scheduler`, `cluster` or `client`.

    Returns
    -------
    ContextStudy
        The equal error rates, the best scale factor and a recommendation.

    Examples
    --------
    >>> study = fastpyr.context_study("photos", "study", labels="labels.json", label="car")
    >>> print(study.advice)
    """
    max_objects = check_integer("max_objects", max_objects, MIN_OBJECTS, MAX_OBJECTS)
    seed = check_integer("seed", seed, 0, 2**32 - 1)
    pattern = None if sequence_pattern is None else _compile_sequence_pattern(sequence_pattern)
    directory, previous_record = outputs.read_output_record(output, RECORD_NAME, FORMAT, VERSION)
    labels = read_labels(labels)
    labels.select_class(label)  # rejects an unknown name before a cluster starts
    with connect(**options) as runner:
        refs = list_images(runner, source, with_sizes=True)
        failures = {ref.name: ref.error for ref in refs if ref.error}
        labels = labels.match_refs([ref for ref in refs if not ref.error])
        label = labels.select_class(label)
        annotations = labels.group_by_image(label)
        refs = [ref for ref in refs if ref.name in annotations]
        labelled_count = _count_objects(annotations)
        inputs = sorted(
            (ref.name, ref.key, annotations[ref.name].target_boxes.tolist()) for ref in refs
        )
        settings = {"label": label, "max_objects": max_objects, "seed": seed}
        settings["sequence_pattern"] = sequence_pattern
        settings["inputs"] = files.compute_digest(inputs)
        record = {"format": FORMAT, "version": VERSION, "settings": settings}
        if previous_record is None:
            files.write_json(f"{directory}/{RECORD_NAME}", record)
        elif not overwrite:
            _check_same_settings(directory, previous_record, settings)
        samples = collect_samples(runner, refs, annotations, max_objects, seed, pattern)
        errors, feature = run_experiments(runner, samples, seed)

    object_count = len(samples.stacks) // 2
    study = ContextStudy(
        label=label,
        output=redact_url(directory),
        objects=object_count,
        left_out=labelled_count - object_count,
        from_empty_images=samples.empty_image_negative_count,
        images=samples.image_count,
        failures=failures | samples.failures,
        errors=errors,
    )
    figures = (
        plots.plot_fields_of_view(samples),
        plots.plot_error_by_scale(study),
        plots.plot_scale_fusion(study),
        plots.plot_receptive_fields(feature.network_),
        plots.plot_conditions(study),
    )
    for name, figure in zip(FIGURE_NAMES, figures, strict=True):
        save_figure(figure, f"{directory}/{name}")
    save_flexible(feature, f"{directory}/{FEATURE_NAME}")
    files.write_json(f"{directory}/{RECORD_NAME}", record | study.to_dict())
    return study


def _compile_sequence_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.PatternError, TypeError) as error:
        raise InputError(
            f"sequence_pattern must be a regular expression; got {pattern!r}: {error}"
        ) from None


def _count_objects(annotations: Mapping[str, Annotations]) -> int:
    object_count = 0
    for name, objects in annotations.items():
        try:
            object_count += len(validate_boxes(objects.target_boxes))
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
    return object_count


def _check_same_settings(
    directory: str, record: Mapping[str, Any], settings: Mapping[str, Any]
) -> None:
    is_finished = "eer" in record
    changes = describe_differences(record.get("settings", {}), settings)
    if is_finished and changes:
        raise InputError(
            f"{redact_url(directory)} holds another study ({'; '.join(changes)}); "
            "choose another output, or pass --overwrite to replace it"
        )
