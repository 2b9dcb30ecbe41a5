"""Star mixtures saved by voc-release5, of Girshick, Felzenszwalb and McAllester."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastpyr.core.common.arrays import Array
from fastpyr.core.detectors.dpm.components import CHANNEL_COUNT, PART_SIZE, Component, mirror_cells
from fastpyr.core.detectors.dpm.detector import NEGATIVE_MARGIN, VOC_PYRAMID, DpmDetector
from fastpyr.core.pyramid.dpm_schedule import DpmSchedule
from fastpyr.errors import InputError

_MAX_THRESHOLD = -1.1  # voc-release5's evaluation never uses a higher one
_RIGID_COST = 100  # a root whose quadratic deformation cost is this high does not move
_ANCHOR_X, _ANCHOR_Y, _ANCHOR_OCTAVE = range(3)


class _UnsupportedFeatureError(Exception):
    pass


def import_voc_release_model(model: Any, name: str) -> DpmDetector:
    """Convert a struct whose fields are attributes, and whose references are one-based."""
    if getattr(model, "type", None) == "G":
        raise InputError(f"{name} is a grammar model; fastpyr reads only star mixtures")
    if not hasattr(model, "blocks") or not hasattr(model, "features"):
        raise InputError(f"{name} is not a detector of voc-release5; no earlier release is read")
    try:
        components = tuple(_convert_rule(model, rule) for rule in _get_rules(model, model.start))
    except _UnsupportedFeatureError as feature:
        raise InputError(f"{name} uses an unsupported feature: {feature}") from None
    levels_per_octave = int(model.interval)
    schedule = DpmSchedule(int(model.sbin), levels_per_octave, levels_per_octave - 1)
    label = str(getattr(model, "class"))
    return DpmDetector(
        label="person" if label == "inriaperson" else label,
        spec=replace(VOC_PYRAMID, schedule=schedule),
        components=components,
        threshold=min(float(model.thresh), _MAX_THRESHOLD),
        cascade_threshold=min(float(model.thresh), NEGATIVE_MARGIN),
        first_root_level=-levels_per_octave if getattr(model.features, "extra_octave", 0) else 0,
        recipe={"imported_from": "voc-release5"},
    )


def _get_entry(table: Any, one_based_index: Any) -> Any:
    if one_based_index < 1:
        raise IndexError(f"a reference to entry {one_based_index}")
    return np.atleast_1d(table)[int(one_based_index) - 1]


def _get_rules(model: Any, symbol: Any) -> Array:
    return np.array(_get_entry(model.rules, symbol), ndmin=1, copy=None)


def _get_weights(model: Any, owner: Any) -> Array:
    return np.ravel(_get_entry(model.blocks, owner.blocklabel).w).astype(float)


def _compute_biases(model: Any, rule: Any) -> Array:
    """Return a rule's bias in the finest octave of roots, then in the others."""
    offset = float(model.features.bias) * _get_weights(model, rule.offset)
    return np.asarray(offset + _get_weights(model, rule.loc))[1:]


def _get_deformation_rule(model: Any, symbol: Any) -> Any:
    """Return the one rule that places a filter for a symbol of a star model."""
    rule, *other_rules = _get_rules(model, symbol)
    if other_rules or rule.type != "D" or _get_entry(model.symbols, rule.rhs).type != "T":
        raise _UnsupportedFeatureError("the nested rules of a grammar model")
    return rule


def _convert_filter(model: Any, deformation_rule: Any) -> Array:
    entry = _get_entry(model.filters, _get_entry(model.symbols, deformation_rule.rhs).filter)
    shape = (*map(int, entry.size), CHANNEL_COUNT)
    weights = _get_weights(model, entry).reshape(shape, order="F").transpose(2, 0, 1)
    return mirror_cells(weights) if entry.flip else weights


def _convert_costs(model: Any, deformation_rule: Any) -> list[tuple[float, float]]:
    """Return the quadratic costs, then the linear costs, each as (y, x)."""
    deformation = getattr(deformation_rule, "def")
    quadratic_x, linear_x, quadratic_y, linear_y = _get_weights(model, deformation)
    if deformation.flip:
        linear_x = -linear_x
    # voc-release5 measures a displacement from the part to its anchor; fastpyr, the opposite way.
    return [(quadratic_y, quadratic_x), (-linear_y, -linear_x)]


def _convert_rule(model: Any, rule: Any) -> Component:
    """Convert a top-level rule. Its first symbol is the root, and the others are parts."""
    child_rules = [_get_deformation_rule(model, symbol) for symbol in np.atleast_1d(rule.rhs)]
    root, *parts = (_convert_filter(model, child_rule) for child_rule in child_rules)
    costs = [_convert_costs(model, child_rule) for child_rule in child_rules]
    quadratic_costs, linear_costs = np.transpose(costs, (1, 0, 2))
    biases = _compute_biases(model, rule)
    for child_rule in child_rules:
        biases = biases + _compute_biases(model, child_rule)
    anchors = np.array(rule.anchor.tolist(), int).reshape(-1, 3)
    root_anchor, part_anchors = anchors[0], anchors[1:]
    if any(_get_weights(model, part_rule.loc).any() for part_rule in child_rules[1:]):
        raise _UnsupportedFeatureError("parts with a bias for each octave")
    if root_anchor.any() or quadratic_costs[0].min() < _RIGID_COST:
        raise _UnsupportedFeatureError("a root that moves")
    if (part_anchors[:, _ANCHOR_OCTAVE] != 1).any():
        raise _UnsupportedFeatureError("parts that are not one octave finer than the root")
    if any(part.shape[1:] != (PART_SIZE, PART_SIZE) for part in parts):
        raise _UnsupportedFeatureError(f"parts other than {PART_SIZE}x{PART_SIZE} cells")
    if tuple(rule.detwindow) != root.shape[1:] or rule.shiftwindow.any():
        raise _UnsupportedFeatureError("a detection window other than the root's")
    return Component(
        root,
        np.reshape(parts, (-1, CHANNEL_COUNT, PART_SIZE, PART_SIZE)),
        part_anchors[:, [_ANCHOR_Y, _ANCHOR_X]],
        quadratic_costs[1:],
        linear_costs[1:],
        biases,
    )
