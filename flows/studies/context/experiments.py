"""The study's experiments, each as a task of the cluster."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.config

from fastpyr.cluster.runner import Runner
from fastpyr.cluster.supervision import Heartbeat
from fastpyr.core.common.arrays import Array, Float32Array, UInt8Array
from fastpyr.core.descriptors.classification import (
    FeatureEvaluation,
    Splits,
    evaluate_features,
    evaluate_fusion,
    evaluate_gentleboost,
    quantize_features,
)
from fastpyr.core.descriptors.hmax import c1
from fastpyr.core.descriptors.hog import compute_stack_fhog, hog
from fastpyr.core.descriptors.transformers import FlexibleFeature
from fastpyr.flows.studies.context.samples import SCALES, Samples

logger = logging.getLogger(__name__)

type Key = tuple[str, int]  # a feature name, and a scale or split index
type Task = tuple[Key, Callable[[], Any]]

DESCRIPTORS: dict[str, Callable[[UInt8Array], Float32Array]] = {"hog": hog, "hmax": c1}
FUSED_SCALE_INDICES = (1, 5, 9)  # the factors 0.63, 1.59 and 4


@dataclass(frozen=True, eq=False)
class EqualErrorRates:
    """The innermost lists have an entry for each split."""

    by_scale: dict[str, dict[str, list[list[float]]]]  # descriptor, classifier, scale
    three_scales: dict[str, list[float]]  # by descriptor
    fhog: list[float]
    flexible: list[float]
    raw_pixels: list[float]

    def to_dict(self) -> dict[str, Any]:
        return {
            "by_scale": self.by_scale,
            "three_scales": self.three_scales,
            "fhog": self.fhog,
            "flexible": self.flexible,
            "raw_pixels": self.raw_pixels,
        }


def run_experiments(
    runner: Runner, samples: Samples, seed: int
) -> tuple[EqualErrorRates, FlexibleFeature]:
    """Return all error rates, and the flexible feature of the first split."""
    splits = samples.splits
    results = _run_tasks(runner, _generate_tasks(samples, seed))
    by_scale = {}
    fusion_tasks: list[Task] = []
    for descriptor in DESCRIPTORS:
        evaluations = [results[descriptor, index] for index in range(len(SCALES))]
        by_scale[descriptor] = {
            classifier: [evaluation.errors[classifier] for evaluation in evaluations]
            for classifier in evaluations[0].errors
        }
        fused = [evaluations[index] for index in FUSED_SCALE_INDICES]
        fusion_tasks.append(((descriptor, 0), partial(evaluate_fusion, fused, splits, seed)))
    fusion_results = _run_tasks(runner, fusion_tasks)
    errors = EqualErrorRates(
        by_scale=by_scale,
        three_scales={name: fusion_results[name, 0] for name in sorted(DESCRIPTORS)},
        fhog=results["fhog", 0],
        flexible=[results["flexible", split][0] for split in range(len(splits.test_masks))],
        raw_pixels=results["raw pixels", 0],
    )
    return errors, results["flexible", 0][1]


def _generate_tasks(samples: Samples, seed: int) -> Iterator[Task]:
    """Yield tasks lazily, because each holds a copy of its windows."""
    stacks = samples.stacks
    splits = samples.splits
    for split, test_mask in enumerate(splits.test_masks):
        task = partial(_evaluate_flexible_feature, stacks, splits.is_positive, test_mask, seed)
        yield ("flexible", split), task
    for scale_index in range(len(SCALES)):
        windows = samples.get_windows(scale_index)
        for name in DESCRIPTORS:
            yield (name, scale_index), partial(_evaluate_descriptor, name, windows, splits, seed)
    yield ("fhog", 0), partial(_evaluate_fhog, stacks, splits, seed)
    pixels = stacks.reshape(len(stacks), -1)
    yield ("raw pixels", 0), partial(_evaluate_all_splits, pixels, splits, seed)


def _run_tasks(runner: Runner, tasks: Iterable[Task]) -> dict[Key, Any]:
    results = {}
    # Dask warns about tasks that carry megabytes, but each task's data is used only once.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TiB"}):
        for ((name, index), _), result in runner.run(_run_task, tasks):
            results[name, index] = result
            if name == "hmax" and index % 4 == 3:
                logger.info("Studied scale %d of %d", index + 1, len(SCALES))
    return results


def _run_task(task: Task, heartbeat: Heartbeat) -> Any:
    _, function = task
    return function()


def _evaluate_descriptor(
    descriptor: str, windows: UInt8Array, splits: Splits, seed: int
) -> FeatureEvaluation:
    return evaluate_features(DESCRIPTORS[descriptor](windows), splits, seed)


def _evaluate_all_splits(levels: UInt8Array, splits: Splits, seed: int) -> list[float]:
    return [
        evaluate_gentleboost(levels, splits.is_positive, test_mask, seed)[0]
        for test_mask in splits.test_masks
    ]


def _evaluate_fhog(stacks: UInt8Array, splits: Splits, seed: int) -> list[float]:
    return _evaluate_all_splits(quantize_features(compute_stack_fhog(stacks)), splits, seed)


def _evaluate_flexible_feature(
    stacks: UInt8Array, is_positive: Array, test_mask: Array, seed: int
) -> tuple[float, FlexibleFeature]:
    feature = FlexibleFeature(random_state=seed).fit(stacks[~test_mask])
    values = feature.transform(stacks)
    levels = quantize_features(values / (1 + values))
    error, _ = evaluate_gentleboost(levels, is_positive, test_mask, seed)
    return error, feature
