"""`fastpyr mine`: the hardest negatives of a whole collection, resumably.

A running score threshold would not survive an image that changes between runs. So shards commit
all candidates, and the top ones are selected at the end. In a collection that is small beside
`top`, shards also commit the features of the likely top candidates.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, Unpack

from fastpyr.cluster.runner import connect
from fastpyr.core.boxes.detections import Detections
from fastpyr.core.common.arrays import UInt8Array
from fastpyr.core.common.validation import check_integer
from fastpyr.core.detectors.base import Detector
from fastpyr.core.detectors.multi_class import scan_detectors
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.training.hard_negatives import (
    DEFAULT_MAX_OVERLAP,
    DEFAULT_PER_IMAGE,
    NegativeSelector,
)
from fastpyr.errors import InputError
from fastpyr.flows.engine.job import FinishContext, Job, get_pyramid
from fastpyr.flows.engine.launch import list_job_images, run_job
from fastpyr.flows.engine.mapping import Outcome
from fastpyr.flows.engine.options import (
    JobOptions,
    RunOptions,
    check_number,
    get_cluster_options,
    with_runner,
)
from fastpyr.flows.engine.summary import Summary
from fastpyr.flows.jobs import early_features
from fastpyr.flows.jobs.default_model import DEFAULT_MINING_MODEL, choose_default_model
from fastpyr.flows.jobs.mining_labels import (
    MiningLabels,
    compute_annotations_digest,
    match_mining_labels,
)
from fastpyr.flows.jobs.models import check_reads_pyramid, collect_models, make_detector_options
from fastpyr.flows.jobs.top_negatives import collect_negatives
from fastpyr.storage.io.outputs import resolve_output
from fastpyr.storage.io.refs import ImageData, ImageRef, RequiredLevels
from fastpyr.storage.io.urls import Location
from fastpyr.storage.jobs.journal import Commit, Shard
from fastpyr.storage.labels.names import fold_class_name
from fastpyr.storage.models.files import ModelLike, compute_model_fingerprint, load_model
from fastpyr.storage.pyramid_store.source import get_original_refs
from fastpyr.storage.results import detections as results
from fastpyr.storage.results import mined_sets
from fastpyr.storage.results.label_sources import LabelSource, load_label_sources
from fastpyr.storage.sources.resolution import Sources, collect_locations

logger = logging.getLogger(__name__)

DATASETS = (mined_sets.CANDIDATES_DATASET,)


def mine(
    source: Sources,
    output: Location,
    *,
    top: int,
    model: ModelLike | None = None,
    labels: LabelSource | Sequence[LabelSource] | None = None,
    label: str | None = None,
    per_image: int = DEFAULT_PER_IMAGE,
    overlap: float | None = None,
    calibration: float = 0.0,
    exact: bool = False,
    min_height: float | None = None,
    max_height: float | None = None,
    **options: Unpack[JobOptions],
) -> Summary:
    """Keep the `top` highest-scoring windows of `source`, with their features, in `output`.

    Equal scores are ordered by image name, then level, y and x.

    Parameters
    ----------
    source : path, URL, or iterable of them
        As for `detect`.
    output : path or URL
        A new or empty directory, or this job's earlier output.
    top : int
        The number of negatives to keep, of each class of the model.
    model : str, path or Detector
        The one model whose false positives to find. By default, that of an existing output or
        store, or else "pedestrian", whose pyramid suits the default training preset.
    labels : path or sequence of paths, optional
        Objects and ignore regions, which negatives must not overlap: label files, outputs of
        `detect`, and review files.
    label : str, optional
        The class of those objects. The default is the model's. For a model of several classes,
        the only one to mine.
    per_image : int
        The maximum number of negatives from one image.
    overlap : float, optional
        With `labels`, the limit on a negative's IoU with objects and on the fraction of it in
        ignore regions. The default is 0.1.
    calibration, exact, min_height, max_height
        As for `detect`.
    every, overwrite, prune, dry_run, shard_size, timeout, workers, scheduler, cluster, client
        As for `detect`.

    Returns
    -------
    Summary
        Counts of images, negatives, failures, missing images and skipped files.

    Examples
    --------
    >>> fastpyr.mine("background", "hard.zarr", top=5000)
    >>> negatives = xarray.open_zarr("hard.zarr")
    """
    detector_options = make_detector_options("none", calibration, exact, min_height, max_height)
    if model is None:
        source = collect_locations(source)
        model = choose_default_model(
            resolve_output(output),
            source[:1],
            detector_options,
            overwrite=bool(options.get("overwrite")),
            fallback=DEFAULT_MINING_MODEL,
        )
    models = collect_models(model)
    if len(models) > 1:
        raise InputError(f"mine takes one model; got {len(models)}")
    selection = NegativeSelector(
        check_integer("top", top),
        check_integer("per_image", per_image),
        DEFAULT_MAX_OVERLAP if overlap is None else check_number("overlap", overlap),
    )
    detector = load_model(models[0]).configured(**detector_options)
    check_reads_pyramid(detector, "mine")
    has_labels = labels not in (None, (), [])
    if label is not None and len(detector.class_detectors) > 1:
        detector = _select_class(detector, label)
    elif label is not None and not has_labels:
        raise InputError(f"label needs labels; got label={label!r}")
    no_labels = MiningLabels([{} for _ in detector.class_detectors], None)
    job = MineJob(resolve_output(output), detector, selection, no_labels)
    if labels is None or not has_labels:
        if selection.overlap != DEFAULT_MAX_OVERLAP:
            raise InputError(f"overlap needs labels; got overlap={overlap!r}")
        return run_job(job, source, **options)
    label_sources = load_label_sources(labels)
    locations = collect_locations(source)
    with connect(**get_cluster_options(options)) as runner:
        refs = list_job_images(job, locations, runner, RunOptions.from_keywords(options))
        readable_refs = [ref for ref in refs if not ref.error]
        model_labels = [member.label for member in detector.class_detectors]
        matched_labels = match_mining_labels(label_sources, readable_refs, model_labels, label)
        return run_job(
            replace(job, labels=matched_labels), locations, **with_runner(options, runner)
        )


def _select_class(model: Detector, label: str) -> Detector:
    for detector in model.class_detectors:
        if fold_class_name(detector.label) == fold_class_name(label):
            return detector
    raise InputError(f"label must be one of the model's classes, {model.label}; got {label!r}")


type _Candidates = tuple[Detections, Sequence[UInt8Array]]  # and the features of the first few


@dataclass
class _WorkerState:
    negatives_per_image: float = 0.0  # in the final set; 0 if no features are to be extracted
    estimators: dict[str, early_features.TopScoreEstimator] = field(  # by label
        default_factory=lambda: defaultdict(early_features.TopScoreEstimator)
    )


@dataclass(frozen=True, eq=False)
class MineJob(Job[list[_Candidates]]):
    kind = "mine"

    detector: Detector
    selection: NegativeSelector
    labels: MiningLabels
    _state: _WorkerState = field(default_factory=_WorkerState)

    def get_settings(self) -> dict[str, Any]:
        return {
            "model": compute_model_fingerprint(self.detector),
            "top": self.selection.top,
            "per_image": self.selection.per_image,
            "overlap": self.selection.overlap,
            "labels": self.labels.digest,
        }

    def get_version_1_settings(self) -> dict[str, Any]:
        return self.get_settings() | {
            "labels": compute_annotations_digest(self.labels.annotations[0])
        }

    def get_required_levels(self) -> RequiredLevels:
        return [(self.detector.spec, self.detector.level_range)]

    def group_images(
        self,
        refs: Iterator[ImageRef],
        placements: Sequence[Any],
        max_shard_size: int | None,
        suggest_shard_size: Callable[[], int],
    ) -> Iterator[tuple[Sequence[ImageRef], Any]]:
        """In the first run on a small collection, each shard's placement is the image count."""
        max_count = early_features.MAX_IMAGES_PER_NEGATIVE * self.selection.top
        max_count = 0 if placements else min(max_count, early_features.MAX_IMAGES)
        first_refs = list(islice(refs, max_count))
        placement = [len(first_refs)] if len(first_refs) < max_count else None
        all_refs = chain(first_refs, refs)
        for batch, _ in super().group_images(all_refs, (), max_shard_size, suggest_shard_size):
            yield batch, placement

    def begin_output(self) -> None:
        mined_sets.begin_mined_set(self.output)

    def process_image(self, ref: ImageRef, image: ImageData) -> list[_Candidates]:
        pyramid = get_pyramid(image, self.detector.spec, self.detector.level_range)
        detectors = self.detector.class_detectors
        candidates = []
        for detector, detections, annotations in zip(
            detectors, scan_detectors(detectors, pyramid), self.labels.annotations, strict=True
        ):
            negatives = self.selection.select_negatives(detections, annotations.get(ref.name))
            candidates.append((negatives, self._extract_likely_top(detector, pyramid, negatives)))
        return candidates

    def _extract_likely_top(
        self, detector: Detector, pyramid: Pyramid, negatives: Detections
    ) -> Sequence[UInt8Array]:
        if not self._state.negatives_per_image:
            return ()
        estimator = self._state.estimators[detector.label]
        count = estimator.count_likely_top(negatives.scores, self._state.negatives_per_image)
        return list(detector.extract_features(pyramid, negatives.windows[:count])) if count else ()

    def write_shard(
        self, shard: Shard, outcomes: Iterator[Outcome[list[_Candidates]]]
    ) -> dict[str, Any]:
        if shard.placement:  # `outcomes` is lazy, so no image has been processed yet
            self._state.negatives_per_image = self.selection.top / shard.placement[0]
        candidates = [
            (outcome.ref.name, detections, features)
            for outcome in outcomes
            for detections, features in outcome.value or ()
            if len(detections)
        ]
        table = mined_sets.build_candidates_table(candidates)
        return results.write_parts(self.output, shard.id, {mined_sets.CANDIDATES_DATASET: table})

    def remove_images(self, shard: Shard, commit: Commit) -> dict[str, Any]:
        return results.remove_rows(self.output, DATASETS, shard, commit.dropped_names)

    def find_corrupt_shards(self, commits: Sequence[Commit]) -> Collection[str]:
        return results.find_corrupt_shards(self.output, DATASETS, commits)

    def finish_output(self, context: FinishContext) -> dict[str, Any]:
        top = self.selection.top
        selections, refs = collect_negatives(self.output, self.detector, top, context)
        classes = [
            mined_sets.MinedSet(negatives, detector.kind, detector.label, detector.spec.to_dict())
            for negatives, detector in zip(selections, self.detector.class_detectors, strict=True)
        ]
        mined_sets.write_mined_set(self.output, classes, get_original_refs(refs))
        count = sum(map(len, selections))
        requested_count = top * len(classes)
        details = {"negatives": count}
        if count < requested_count:
            details["too_few"] = requested_count - count
            logger.warning(
                "The images hold only %s of the %s negatives requested, at up to %s an image.",
                f"{count:,}",
                f"{requested_count:,}",
                self.selection.per_image,
            )
        return details

    def verify_finished_output(self) -> None:
        mined_sets.verify_mined_set(self.output)
