"""The job behind `detect`, `map_detect` and `iter_detections`: from images to tables."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict, Unpack

import numpy as np
import pyarrow as pa

from fastpyr.core.boxes.detections import Detections
from fastpyr.core.common.arrays import Array
from fastpyr.core.detectors.base import Detector
from fastpyr.core.detectors.multi_class import scan_detectors
from fastpyr.core.pyramid.spec import LevelRange, PyramidSpec
from fastpyr.flows.engine.job import FinishContext, Job, get_pyramid
from fastpyr.flows.engine.listing import Selection
from fastpyr.flows.engine.mapping import Outcome
from fastpyr.flows.jobs.default_model import choose_default_model
from fastpyr.flows.jobs.models import collect_models, make_detector_options
from fastpyr.flows.jobs.region import Region, load_region
from fastpyr.storage.io.refs import ImageData, ImageRef, RequiredLevels
from fastpyr.storage.io.urls import Location
from fastpyr.storage.jobs.journal import Commit, Shard
from fastpyr.storage.models.files import ModelLike, compute_model_fingerprint, load_model
from fastpyr.storage.results import detections as results
from fastpyr.storage.results import shard_tables
from fastpyr.storage.results.own_columns import append_own_columns
from fastpyr.storage.results.tables import (
    add_probability_column,
    build_detections_table,
    build_images_table,
)
from fastpyr.storage.sources.provenance import restore_frame_location
from fastpyr.storage.sources.video_frames import TimeRange

DATASETS = ("detections", "images")


class DetectOptions(TypedDict, total=False):
    """The options that decide the detections, as `fastpyr.detect` documents them."""

    model: ModelLike | Sequence[ModelLike] | None
    threshold: float | Literal["none"] | None
    min_probability: float | None
    calibration: float
    exact: bool
    min_height: float | None
    max_height: float | None
    region: Location | Array | None
    start: float | None
    end: float | None


class ShardTables(NamedTuple):
    detections: pa.Table
    images: pa.Table
    image_indices: Array  # for each detection, its row in `images`


class _DetectorGroup(NamedTuple):
    """Detectors that scan one pyramid together."""

    spec: PyramidSpec
    level_range: LevelRange
    detectors: list[Detector]


def create_detect_job(
    output: str, stores: Sequence[Any], *, resumes: bool, **options: Unpack[DetectOptions]
) -> DetectJob:
    """Validate the options. The default model is that of a resumed output, or of a store."""
    detector_options = make_detector_options(
        options.get("threshold"),
        options.get("calibration", 0.0),
        options.get("exact", False),
        options.get("min_height"),
        options.get("max_height"),
        options.get("min_probability"),
    )
    time_range = TimeRange.from_options(options.get("start"), options.get("end"))
    mask = options.get("region")
    region = None if mask is None else load_region(mask)
    model = options.get("model")
    if model is None:
        model = choose_default_model(output, stores, detector_options, overwrite=not resumes)
    detectors = _load_detectors(collect_models(model), detector_options)
    return DetectJob(output, detectors, detector_options, region, time_range)


def _load_detectors(models: Sequence[ModelLike], options: dict[str, Any]) -> list[Detector]:
    """Return a configured detector for each class. Equal labels get their model's name added."""
    detectors = []
    names = []
    numbered_names = []
    for number, model in enumerate(models, 1):
        for detector in load_model(model).configured(**options).class_detectors:
            detectors.append(detector)
            names.append(model.kind if isinstance(model, Detector) else Path(model).stem)
            numbered_names.append(f"model {number}")
    labels = [detector.label for detector in detectors]
    if len(set(zip(labels, names, strict=True))) < len(detectors):
        names = numbered_names
    for index, (label, name) in enumerate(zip(labels, names, strict=True)):
        if labels.count(label) > 1:
            detectors[index] = replace(detectors[index], label=f"{label} ({name})")
    return detectors


@dataclass(frozen=True, eq=False)
class DetectJob(Job[list[Detections]]):
    kind = "detect"

    detectors: Sequence[Detector]  # of one class each
    detector_options: dict[str, Any]
    region: Region | None = None
    time_range: TimeRange | None = None

    @property
    def requires_trial(self) -> bool:
        return self.region is not None  # a mask of the wrong size would fail every image

    @property
    def has_parts(self) -> bool:
        return any(detector.has_parts for detector in self.detectors)

    def get_settings(self) -> dict[str, Any]:
        fingerprints = {
            detector.label: compute_model_fingerprint(detector) for detector in self.detectors
        }
        settings = self.detector_options | {"model": fingerprints}
        for option in self.region, self.time_range:
            if option is not None:
                settings |= option.get_settings()
        return settings

    def get_metadata(self) -> dict[str, Any]:
        models = [
            {"label": detector.label, "kind": detector.kind, "aspect": detector.aspect}
            for detector in self.detectors
        ]
        return {"models": models}

    def get_required_levels(self) -> RequiredLevels:
        return [
            (group.spec, group.level_range)
            for group in self._groups
            if group.detectors[0].reads_pyramid
        ]

    def get_selection(self, every: int) -> Selection:
        return Selection(
            self.get_required_levels(), every, time_range=self.time_range, keeps_columns=True
        )

    @cached_property
    def _groups(self) -> list[_DetectorGroup]:
        """Detectors with equal specs share a pyramid. One that reads only pixels is alone."""
        members: dict[int, list[Detector]] = {}  # by the index of the first
        specs = [detector.spec if detector.reads_pyramid else None for detector in self.detectors]
        for index, (spec, detector) in enumerate(zip(specs, self.detectors, strict=True)):
            members.setdefault(index if spec is None else specs.index(spec), []).append(detector)
        return [
            _DetectorGroup(
                group[0].spec,
                reduce(LevelRange.union, (detector.level_range for detector in group)),
                group,
            )
            for group in members.values()
        ]

    def process_image(self, ref: ImageRef, image: ImageData) -> list[Detections]:
        if self.region is None:
            return self._scan_image(image)
        return self.region.detect(image, self._scan_image)

    def _scan_image(self, image: ImageData) -> list[Detections]:
        """Return each detector's detections, in the order of `detectors`."""
        detections_by_label = {}
        for spec, level_range, detectors in self._groups:
            for detections in scan_detectors(detectors, get_pyramid(image, spec, level_range)):
                detections_by_label[detections.label] = detections
        return [detections_by_label[detector.label] for detector in self.detectors]

    def build_tables(self, outcomes: Iterable[Outcome[list[Detections]]]) -> ShardTables:
        image_rows = []
        named_detections = []
        image_indices: list[int] = []
        probabilities = [np.empty(0, np.float32)]
        for index, (ref, size, model_detections, error) in enumerate(outcomes):
            image_rows.append((ref, size, error))
            for detections in filter(len, model_detections or ()):
                named_detections.append((ref.name, detections))
                image_indices += [index] * len(detections)
                probabilities.append(detections.get_probability_or_nan())
        table = build_detections_table(named_detections, self.has_parts)
        return ShardTables(
            add_probability_column(table, np.concatenate(probabilities)),
            append_own_columns(build_images_table(image_rows), [ref for ref, _, _ in image_rows]),
            np.array(image_indices, np.int64),
        )

    def write_shard(
        self, shard: Shard, outcomes: Iterator[Outcome[list[Detections]]]
    ) -> dict[str, Any]:
        detections, images, _ = self.build_tables(outcomes)
        return self._write_tables(shard, {"detections": detections, "images": images})

    def _write_tables(self, shard: Shard, tables: dict[str, pa.Table]) -> dict[str, Any]:
        records = results.write_parts(self.output, shard.id, tables)
        return records | shard_tables.describe_schema(tables["images"])

    def is_outdated(self, commit: Commit) -> bool:
        return not shard_tables.is_current_schema(commit.value)

    def remove_images(self, shard: Shard, commit: Commit) -> dict[str, Any]:
        write_tables = partial(self._write_upgraded_tables, shard)
        return results.remove_rows(self.output, DATASETS, shard, commit.dropped_names, write_tables)

    def _write_upgraded_tables(self, shard: Shard, tables: dict[str, pa.Table]) -> dict[str, Any]:
        detections = tables["detections"]
        if "probability" not in detections.column_names:
            detections = add_probability_column(detections, self._compute_probabilities(detections))
        refs = map(restore_frame_location, shard.refs)
        images = shard_tables.upgrade_images_table(tables["images"], refs)
        return self._write_tables(shard, {"detections": detections, "images": images})

    def _compute_probabilities(self, detections: pa.Table) -> Array:
        scores = detections["score"].to_numpy()
        labels = detections["label"].to_numpy()
        probabilities = np.full(len(scores), np.nan, np.float32)
        for detector in self.detectors:
            if (calibration := detector.probability_calibration) is not None:
                is_selected = labels == detector.label
                probabilities[is_selected] = calibration.compute_probabilities(scores[is_selected])
        return probabilities

    def find_corrupt_shards(self, commits: Sequence[Commit]) -> Collection[str]:
        return results.find_corrupt_shards(self.output, DATASETS, commits)

    def finish_output(self, context: FinishContext) -> dict[str, Any]:
        commits = (commit for commit in context.commits if commit.image_count)
        return {"detections": sum(commit.value["detections"]["rows"] for commit in commits)}
