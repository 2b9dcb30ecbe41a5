"""The sections of a result's report that need labels: curves, false positives and misses."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from fastpyr.core.metrics.matching import FALSE_POSITIVE, Matches
from fastpyr.flows.evaluation.ground_truth import match_labels, pair_classes, rank_detections
from fastpyr.flows.evaluation.protocol import EvaluationProtocol
from fastpyr.flows.evaluation.result import ClassEvaluation, Evaluation
from fastpyr.flows.reports.page import MAX_OVERLAYS, Overlay, Plot, Section, Table, Tile
from fastpyr.flows.reports.thumbnails import build_annotation_overlays, build_crop
from fastpyr.storage.labels.labels import Labels
from fastpyr.storage.results.detection_sets import DetectionSet

MAX_CROPS = 32
FPPI = 0.1
HEADER = ("label", "objects", "miss rate", "11-point AP", "COCO AP", "recall*", "threshold*")


@dataclass(frozen=True)
class Accuracy:
    metrics: dict[str, object]
    summary_section: Section
    error_sections: list[Section]
    overlays: dict[str, list[Overlay]]  # the annotations of the requested images
    threshold: float  # the lowest of the classes' thresholds at FPPI


class _RankedCrop(NamedTuple):
    rank: tuple[float, ...]  # the lowest are shown
    tile: Tile


def compute_accuracy(
    detections: DetectionSet, labels: Labels, label: str | None, image_names: list[str]
) -> Accuracy:
    labels = match_labels(detections, labels)
    classes = pair_classes(detections, labels, label)
    miss_rate_protocol = EvaluationProtocol("miss_rate", fppi=FPPI)
    ap_protocol = EvaluationProtocol("ap_11_point")
    miss_rates = []
    precisions = []
    false_positives: list[_RankedCrop] = []
    misses: list[_RankedCrop] = []
    overlays: dict[str, list[Overlay]] = {name: [] for name in image_names}
    image_indices = {name: index for index, name in enumerate(labels.images) if name in overlays}
    for name, ranked in zip(classes, rank_detections(detections, labels, [*classes]), strict=True):
        precisions.append(ap_protocol.evaluate_class(ranked, labels, name, classes[name], None)[0])
        miss_rate, matches = miss_rate_protocol.evaluate_class(
            ranked, labels, name, classes[name], detections.aspects[name]
        )
        miss_rates.append(miss_rate)
        prefix = f"{name} " if len(classes) > 1 else ""
        false_positives += islice(_iterate_false_positives(matches, labels, prefix), MAX_CROPS)
        misses += islice(_iterate_misses(matches, labels, prefix), MAX_CROPS)
        truth = labels.get_ground_truth(classes[name])
        for image_name, index in image_indices.items():
            overlays[image_name] += build_annotation_overlays(truth[index], classes[name])
        del ranked, matches  # before the next class is loaded

    by_miss_rate = Evaluation(detections.name, "miss_rate", len(labels.images), 0, miss_rates)
    by_ap = Evaluation(detections.name, "ap_11_point", len(labels.images), 0, precisions)
    means = {"log-average miss rate": by_miss_rate.miss_rate, "11-point AP": by_ap.ap}
    return Accuracy(
        {title: f"{value:.1%}" for title, value in means.items() if value is not None},
        _build_summary_section(by_miss_rate, by_ap),
        _build_error_sections(false_positives, misses),
        {name: boxes[:MAX_OVERLAYS] for name, boxes in overlays.items()},
        min(entry.operating_point.threshold for entry in miss_rates if entry.operating_point),
    )


def _build_summary_section(by_miss_rate: Evaluation, by_ap: Evaluation) -> Section:
    rows = list(map(_build_row, by_miss_rate.classes, by_ap.classes, strict=True))
    return Section(
        "Accuracy",
        f"On {by_ap.images:,} labelled images. * At {FPPI} false positives per image.",
        Table.from_rows(HEADER, rows, len(rows)),
        [
            Plot.from_figure("Miss rate", by_miss_rate.plot()),
            Plot.from_figure("Precision", by_ap.plot()),
        ],
    )


def _build_row(miss_rate: ClassEvaluation, precision: ClassEvaluation) -> list[object]:
    values = miss_rate.metrics | precision.metrics | miss_rate.get_details()
    percentages = [
        f"{values[key]:.1%}" for key in ("miss_rate", "ap_11_point", "ap_coco", "recall")
    ]
    return [miss_rate.label, values["objects"], *percentages, values["threshold"]]


def _build_error_sections(
    false_positives: list[_RankedCrop], misses: list[_RankedCrop]
) -> list[Section]:
    def select_tiles(crops: list[_RankedCrop]) -> list[Tile]:
        return [crop.tile for crop in heapq.nsmallest(MAX_CROPS, crops, attrgetter("rank"))]

    return [
        Section(
            "False positives",
            "The highest scores that match no label. Some may be objects that nobody labelled.",
            crops=select_tiles(false_positives),
        ),
        Section(
            "Misses",
            "The largest objects that were not found, then those found with the lowest scores.",
            crops=select_tiles(misses),
        ),
    ]


def _iterate_false_positives(
    matches: Matches, labels: Labels, prefix: str
) -> Iterator[_RankedCrop]:
    detections = matches.detections
    for row in np.flatnonzero(matches.outcomes == FALSE_POSITIVE):
        image = detections.image_indices[row]
        score = float(detections.scores[row])
        overlays = build_annotation_overlays(matches.ground_truth[image], "")
        caption = f"{prefix}{score:.3g}"
        tile = build_crop(labels.images[image], caption, detections.boxes[row], "false", overlays)
        yield _RankedCrop((-score,), tile)


def _iterate_misses(matches: Matches, labels: Labels, prefix: str) -> Iterator[_RankedCrop]:
    annotations = matches.ground_truth.annotations
    image_indices = matches.ground_truth.image_indices
    is_detected = matches.matched_rows >= 0
    scores = np.full(len(annotations), -np.inf)
    scores[is_detected] = matches.detections.scores[matches.matched_rows[is_detected]]
    heights = annotations.boxes[:, 3]
    order = np.lexsort((-heights, scores))
    for row in order[~annotations.ignore[order]]:
        caption = f"{prefix}{scores[row]:.3g}" if is_detected[row] else f"{prefix}missed"
        name = labels.images[image_indices[row]]
        tile = build_crop(name, caption, annotations.boxes[row], "object")
        yield _RankedCrop((scores[row], -heights[row]), tile)
