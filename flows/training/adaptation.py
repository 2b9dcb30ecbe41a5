"""`train --init`: adapting a boosted model to a user's images, by appending trees to it.

The initial trees and any second stage stay as they are, so a few images suffice.
"""

import logging
from collections.abc import Sequence
from math import ceil

from fastpyr.cluster.runner import Runner
from fastpyr.core.detectors.base import Detector
from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.core.detectors.multi_class import combine_detectors
from fastpyr.errors import InputError
from fastpyr.flows.training.background_adaptation import adapt_to_background
from fastpyr.flows.training.data import Example, TrainingData
from fastpyr.flows.training.labeled_adaptation import Adapter
from fastpyr.flows.training.loading import Collection
from fastpyr.flows.training.passes import run_passes
from fastpyr.flows.training.plan import TrainingPlan
from fastpyr.storage.labels.names import fold_class_name

logger = logging.getLogger(__name__)

_DEFAULT_TREE_COUNT = 384
_MAX_IMAGES = 600  # with objects, and again without; this bounds the memory


def check_adaptable(model: Detector) -> None:
    for detector in model.class_detectors:
        if not isinstance(detector, BoostedDetector):
            raise InputError(f"init must be an ACF, LDCF or ICF model; got kind {detector.kind!r}")


def adapt_model(
    runner: Runner,
    model: Detector,
    collection: Collection,
    requested_classes: Sequence[str],
    plan: TrainingPlan,
    tree_count: int | None = None,
) -> Detector:
    """Return `model` with each class adapted, unless validation shows no gain for it."""
    labels = _pair_classes(model, collection, requested_classes)
    class_data = dict(zip(labels, collection.build_class_data(list(labels.values())), strict=True))
    detectors = []
    for detector in model.class_detectors:
        assert isinstance(detector, BoostedDetector), "check_adaptable has passed"
        if data := class_data.get(detector.label):
            data = TrainingData(data.label, _limit_examples(data.examples))
            adapter = Adapter(runner, plan, tree_count or _DEFAULT_TREE_COUNT)
            if len(data.positive_examples) >= 2:
                adaptation = adapter.adapt(detector, data)
            else:
                adaptation = adapt_to_background(
                    detector, data.background_examples, plan.seed, adapter.tree_count
                )
            detector = run_passes(runner, adaptation)
        detectors.append(detector)
    return combine_detectors(detectors)


def _pair_classes(
    model: Detector, collection: Collection, requested_classes: Sequence[str]
) -> dict[str, str]:
    """Map each class of `model` that is to be adapted to its name in the labels."""
    model_labels = {
        fold_class_name(detector.label): detector.label for detector in model.class_detectors
    }
    names = list(requested_classes) or list(model_labels.values())
    if collection.label_sets:
        names = collection.select_classes(requested_classes)
    if len(names) == len(model_labels) == 1:
        if fold_class_name(names[0]) not in model_labels:
            logger.warning("Taking %r for the model's class %r", names[0], model.label)
        return {model.label: names[0]}
    pairs = {
        model_labels[key]: name for name in names if (key := fold_class_name(name)) in model_labels
    }
    if len(pairs) < (len(names) if requested_classes else 1):
        raise InputError(
            f"init can adapt only the model's classes, {model.label}; got {', '.join(names)}"
        )
    return pairs


def _limit_examples(examples: Sequence[Example]) -> list[Example]:
    """Return evenly spaced examples that read pixels, because a store may lack their levels."""
    selected: list[Example] = []
    for has_objects in True, False:
        matching = [example for example in examples if example.has_objects == has_objects]
        selected += matching[:: ceil(len(matching) / _MAX_IMAGES) or 1]
    return [example._replace(ref=example.pixel_ref) for example in selected]
