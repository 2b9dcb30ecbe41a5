"""`fastpyr sweep`: train and evaluate over a grid of options and seeds.

Each model and each set of detections is named by a digest of all that determines it. So a sweep
resumes, and grows by new values or seeds, with no record beyond its files.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, Literal, Unpack

import pandas as pd

from fastpyr.cluster.runner import connect, split_cluster_options
from fastpyr.core.common.validation import check_integer
from fastpyr.errors import InputError
from fastpyr.flows.engine.mapping import list_images
from fastpyr.flows.evaluation.evaluate import evaluate
from fastpyr.flows.jobs.detect import detect
from fastpyr.flows.plotting.figures import save_figure
from fastpyr.flows.studies.sweep import names
from fastpyr.flows.studies.sweep.grid import GridPoint, build_grid
from fastpyr.flows.studies.sweep.options import SweepOptions
from fastpyr.flows.studies.sweep.results import Sweep, format_option
from fastpyr.flows.training.data import TrainingData
from fastpyr.flows.training.loading import load_collection
from fastpyr.flows.training.run import RunOptions, claim_model_file, run_training
from fastpyr.storage.io import files
from fastpyr.storage.io.outputs import read_output_record
from fastpyr.storage.io.urls import Location
from fastpyr.storage.jobs.journal import JobJournal
from fastpyr.storage.jobs.lease import acquire_lease
from fastpyr.storage.labels.labels import Labels
from fastpyr.storage.labels.reviews import Review
from fastpyr.storage.models.files import load_model
from fastpyr.storage.results.label_sources import LabelSources, load_labels
from fastpyr.storage.sources.listing import Sources

logger = logging.getLogger(__name__)

FORMAT = "fastpyr-sweep"
VERSION = 1
_RECORD_NAME = "sweep.json"
_METRIC_COLUMNS = {"miss-rate": "miss_rate", "ap": "ap"}
_MAX_SEEDS = 1000


def sweep(
    source: Sources,
    output: Location,
    *,
    labels: Location | Labels,
    test: Sources,
    test_labels: Location | Labels,
    vary: Mapping[str, Sequence[Any]] | None = None,
    seeds: int = 3,
    separately: bool = False,
    retrain: bool = False,
    metric: Literal["miss-rate", "ap"] = "miss-rate",
    label: str | None = None,
    negatives: Sources = (),
    **options: Unpack[SweepOptions],
) -> Sweep:
    """Train on `source` and evaluate on `test`, for each combination in `vary` and each seed.

    A repeated call computes only what `output` lacks.

    Parameters
    ----------
    source, labels, label, negatives
        The training data, as for `train`.
    output : path or URL
        A new or empty directory, or that of an earlier sweep.
    test, test_labels
        The images to evaluate on, and their labels.
    vary : mapping of str to sequence, optional
        The values of each varied option. The names are those of `options`.
    seeds : int, default 3
        The number of seeds, from 0 on.
    separately : bool, default False
        Vary one option at a time, instead of every combination.
    retrain : bool, default False
        Train a model for each value of the options that only change the pyramid. By default,
        those share one model per seed.
    metric : {"miss-rate", "ap"}, default "miss-rate"
        As for `evaluate`.
    **options
        The cluster options, and the options of `train` that stay fixed. "lambda" sets the
        exponent of every channel group that depends on scale.

    Returns
    -------
    Sweep

    Examples
    --------
    >>> fastpyr.sweep("train", "sweep", labels="train.json", test="test", test_labels="test.json",
    ...               vary={"depth": [1, 2, 3]}, trees=512).table
    """
    check_integer("seeds", seeds, 1, _MAX_SEEDS)
    if metric not in _METRIC_COLUMNS:
        raise InputError(f"metric must be 'miss-rate' or 'ap'; got {metric!r}")
    metric_column = _METRIC_COLUMNS[metric]
    cluster_options, fixed_options = split_cluster_options(options)
    vary = vary or {}
    points = build_grid(fixed_options, vary, separately=separately, retrain=retrain)
    directory, record = read_output_record(output, _RECORD_NAME, FORMAT, VERSION)
    labels = load_labels(labels)
    test_labels = load_labels(test_labels)

    trials: list[dict[str, Any]] = []
    with connect(**cluster_options) as runner:
        collection = load_collection(
            runner, source, LabelSources([labels], Review()), negatives=negatives
        )
        label = collection.label_sets[0].labels.select_class(label)
        data = collection.build_class_data([label])[0].ignore_boxes_outside_images()
        # Validate the test set before the first training.
        test_refs = list_images(runner, test, with_sizes=test_labels.needs_image_sizes)
        test_labels.match_refs(test_refs).select_class(None, data.label)
        data_key = names.compute_data_key(data)
        if _continues_acf_inputs(points, data, directory):
            fixed_options["channels"] = "acf"
            points = build_grid(fixed_options, vary, separately=separately, retrain=retrain)
        test_set_digest = names.compute_test_set_digest(test_refs)
        if record is None:
            files.write_json(f"{directory}/{_RECORD_NAME}", {"format": FORMAT, "version": VERSION})

        with acquire_lease(JobJournal(directory)):
            for seed, point in product(range(seeds), points):
                model_name = names.compute_model_name(data_key, point.training, seed)
                model_url = f"{directory}/{model_name}"
                if not files.exists(model_url):
                    with claim_model_file(model_url) as model_file:
                        plan = replace(point.training.plan, seed=seed)
                        run_training(runner, plan, [data], model_file, RunOptions(overwrite=True))
                model = load_model(model_url)
                if point.scanning is not None:
                    model = point.scanning.apply_scan_options(model)
                detections_name = names.compute_detections_name(model, test_set_digest)
                detections_url = f"{directory}/{detections_name}"
                summary = detect(
                    test, detections_url, model=model, threshold="none", prune=True, client=runner
                )

                trial: dict[str, Any] = {
                    name: format_option(name, point.varied_options.get(name)) for name in vary
                }
                trial["seed"] = seed
                evaluation = evaluate(detections_url, test_labels, metric=metric)
                trial[metric_column] = evaluation.to_dict()[metric_column]
                _log_trial(trial, len(trials) + 1, seeds * len(points))
                trial["failed"] = summary.failed
                trials.append(trial | {"model": model_name, "detections": detections_name})
            table = pd.DataFrame(trials).drop_duplicates()  # a repeated value counts once
            result = Sweep(table, list(vary), metric_column, separately)
            _write_result(result, directory)
    return result


def _continues_acf_inputs(points: Sequence[GridPoint], data: TrainingData, directory: str) -> bool:
    """Return whether a store or the sweep's models have `acf` in place of the preset's channels."""
    data_key = names.compute_data_key(data)
    for point in points:
        if point.training.plan.has_preset_channels:
            variant = replace(point.training, plan=point.training.plan.with_acf_channels())
            model_name = names.compute_model_name(data_key, variant, 0)
            if data.has_acf_inputs or files.exists(f"{directory}/{model_name}"):
                return True
    return False


def _log_trial(trial: Mapping[str, Any], number: int, trial_count: int) -> None:
    # The varied options are text already, so their names are not passed on.
    values = ", ".join(f"{name} {format_option('', value)}" for name, value in trial.items())
    logger.info("Trial %d of %d: %s", number, trial_count, values)


def _write_result(result: Sweep, directory: str) -> None:
    record = {"format": FORMAT, "version": VERSION, **result.to_dict()}
    files.write_json(f"{directory}/{_RECORD_NAME}", record)
    files.write_bytes(f"{directory}/table.csv", result.table.to_csv(index=False).encode())
    files.write_bytes(f"{directory}/trials.csv", result.trials.to_csv(index=False).encode())
    save_figure(result.plot(), f"{directory}/sweep.png")
