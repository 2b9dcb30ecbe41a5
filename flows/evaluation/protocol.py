"""The evaluation of one class: matching, metrics, bootstrap samples and the operating point."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import nan

import numpy as np

from fastpyr.core.common.arrays import Array
from fastpyr.core.metrics.curves import Curve, find_score_threshold
from fastpyr.core.metrics.matching import (
    FALSE_POSITIVE,
    TRUE_POSITIVE,
    Matches,
    MatchingRule,
    RankedDetections,
    match_detections,
)
from fastpyr.core.metrics.summaries import CocoMatches, iterate_bootstrap_weights
from fastpyr.errors import InputError
from fastpyr.flows.evaluation.ground_truth import ObjectFilter
from fastpyr.flows.evaluation.result import ClassEvaluation, OperatingPoint
from fastpyr.storage.labels.labels import Labels

CURVE_METRICS: dict[str, Callable[[Curve], float]] = {
    "miss_rate": Curve.compute_log_average_miss_rate,
    "ap_11_point": Curve.compute_ap_11_point,
    "ap_all_point": Curve.compute_ap_all_point,
}
IOU_50_INDEX, IOU_75_INDEX = 0, 5  # among COCO's thresholds 0.5, 0.55, ..., 0.95


@dataclass(frozen=True)
class EvaluationProtocol:
    primary_metric: str
    object_filter: ObjectFilter = field(default_factory=ObjectFilter)
    bootstrap_count: int = 0
    fppi: float | None = None

    def evaluate_class(
        self,
        detections: RankedDetections,
        labels: Labels,
        label: str,
        class_name: str,
        aspect: float | None,
    ) -> tuple[ClassEvaluation, Matches]:
        """Evaluate the `detections` of `label` against the objects of `class_name`."""
        is_excluded = self.object_filter.find_excluded(labels)
        truth = labels.replace_ignore_mask(
            labels.annotations.ignore | is_excluded
        ).get_ground_truth(class_name)
        if truth.annotations.ignore.all():
            raise InputError(f"{labels.path} leaves no {class_name!r} to find in these images")
        if self.primary_metric == "miss_rate":
            matches = match_detections(
                detections, replace(truth, annotations=truth.annotations.set_aspect(aspect))
            )
            curve = Curve.from_matches(matches)
            metrics = {"miss_rate": curve.compute_log_average_miss_rate()}
        else:
            aspect = None
            matches = match_detections(detections, truth, MatchingRule.VOC)
            curve = Curve.from_matches(matches)
            coco_truth = truth
            # pycocotools, which defines the metric, reads no flag of a COCO file but iscrowd.
            if (
                labels.format == "COCO"
                and (labels.annotations.ignore != labels.annotations.region).any()
            ):
                coco_truth = labels.replace_ignore_mask(is_excluded).get_ground_truth(class_name)
            coco_matches = CocoMatches.from_detections(detections, coco_truth)
            ap_by_iou = coco_matches.compute_average_precisions()
            metrics = {
                "ap_11_point": curve.compute_ap_11_point(),
                "ap_all_point": curve.compute_ap_all_point(),
                "ap_coco": float(ap_by_iou.mean()),
                "ap_coco_50": float(ap_by_iou[IOU_50_INDEX]),
                "ap_coco_75": float(ap_by_iou[IOU_75_INDEX]),
            }
        object_images = truth.image_indices[~truth.annotations.ignore]

        def compute_resampled_metric(image_weights: Array) -> float:
            if not image_weights[object_images].any():
                return nan
            if self.primary_metric == "ap_coco":
                return float(coco_matches.compute_average_precisions(image_weights).mean())
            return CURVE_METRICS[self.primary_metric](Curve.from_matches(matches, image_weights))

        samples = map(
            compute_resampled_metric,
            iterate_bootstrap_weights(truth.image_count, self.bootstrap_count),
        )
        evaluation = ClassEvaluation(
            label=label,
            class_name=class_name,
            metrics=metrics,
            detection_count=len(detections),
            ignored_count=len(truth.annotations) - len(object_images),
            aspect=aspect,
            curve=curve,
            bootstrap_samples=np.fromiter(samples, float),
            operating_point=self._find_operating_point(matches, len(object_images)),
        )
        return evaluation, matches

    def _find_operating_point(self, matches: Matches, object_count: int) -> OperatingPoint | None:
        if self.fppi is None:
            return None
        threshold = find_score_threshold(matches, self.fppi)
        outcomes = matches.outcomes[matches.detections.scores > threshold]
        fppi = int(np.sum(outcomes == FALSE_POSITIVE)) / matches.ground_truth.image_count
        recall = int(np.sum(outcomes == TRUE_POSITIVE)) / object_count
        return OperatingPoint(threshold, fppi, recall)
