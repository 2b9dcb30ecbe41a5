"""The points of a sweep's grid, and which of them need a training of their own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any, Self

from fastpyr.core.channels.base import ChannelType
from fastpyr.core.channels.concatenated import get_channel_parts
from fastpyr.core.detectors.base import Detector
from fastpyr.core.pyramid.grid_schedule import adapt_schedule
from fastpyr.errors import InputError
from fastpyr.flows.training.plan import TrainingPlan, build_plan, reject_inactive_options
from fastpyr.flows.training.registry import DEFAULT_KIND, DEFAULT_PRESET

# These options change only how a model crosses scales, so they apply to trained trees.
_SCAN_OPTIONS = frozenset(
    {"across_scale", "approximated", "exact", "lambda", "lambdas", "per_octave"}
)
_MAX_POINTS = 10_000


@dataclass(frozen=True)
class Variant:
    """A validated set of options."""

    plan: TrainingPlan
    overrides: Mapping[str, Any]
    held_out: float | None  # None if the user did not set it

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        overrides = {name: value for name, value in options.items() if value is not None}
        kind = overrides.pop("kind", DEFAULT_KIND)
        preset = overrides.pop("preset", DEFAULT_PRESET)
        held_out = overrides.pop("held_out", None)
        if "lambda" in overrides:
            if "lambdas" in overrides:
                raise InputError("lambda and lambdas are mutually exclusive; got both")
            exponent = overrides.pop("lambda")
            channels = build_plan(kind, preset, overrides).config.channels
            overrides["lambdas"] = _expand_lambda(exponent, channels)
        plan = build_plan(kind, preset, overrides)
        if held_out is not None:
            plan = replace(plan, held_out=held_out)
        return cls(plan, overrides, held_out)

    def apply_scan_options(self, model: Detector) -> Detector:
        """Return `model`, which was trained with other scan options, with those of this variant."""
        config = self.plan.config
        spec = model.spec
        schedule = adapt_schedule(
            spec.schedule,
            spec.channels,
            per_octave=config.spec.schedule.per_octave,
            approximated=config.spec.schedule.approximated,
        )
        # No lambdas are estimated for an exact pyramid.
        model_lambdas = (
            spec.lambdas if spec.schedule.approximated else spec.channels.default_lambdas
        )
        changes: dict[str, Any] = {
            "spec": replace(spec, schedule=schedule, lambdas=config.lambdas or model_lambdas)
        }
        if "across_scale" in self.overrides:
            changes["across_scale"] = self.overrides["across_scale"]
        return replace(model, **changes)


@dataclass(frozen=True)
class GridPoint:
    varied_options: dict[str, Any]
    training: Variant
    scanning: Variant | None  # None if the model scans as it was trained


def build_grid(
    fixed_options: Mapping[str, Any],
    vary: Mapping[str, Sequence[Any]],
    *,
    separately: bool,
    retrain: bool,
) -> list[GridPoint]:
    """Return every combination in `vary`; if `separately`, the baseline and then each value."""
    for name, values in vary.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise InputError(f"vary[{name!r}] must be a nonempty list of values; got {values!r}")
        if not separately and fixed_options.get(name) is not None:
            raise InputError(f"{name} is both fixed and varied, so its fixed value has no effect")
    value_counts = [len(values) for values in vary.values()]
    point_count = sum(value_counts) if separately else prod(value_counts)
    if point_count > _MAX_POINTS:
        raise InputError(f"a sweep may have at most {_MAX_POINTS:,} points; got {point_count:,}")
    if separately:
        grid = [{}, *({name: value} for name, values in vary.items() for value in values)]
    else:
        grid = [dict(zip(vary, values, strict=True)) for values in product(*vary.values())]
    points = [_build_point(fixed_options, varied_options, retrain) for varied_options in grid]
    _reject_inactive_options(points)
    return points


def _build_point(
    fixed_options: Mapping[str, Any], varied_options: dict[str, Any], retrain: bool
) -> GridPoint:
    variant = Variant.from_options({**fixed_options, **varied_options})
    if retrain or _SCAN_OPTIONS.isdisjoint(varied_options):
        return GridPoint(varied_options, training=variant, scanning=None)
    training_options = {
        name: value for name, value in varied_options.items() if name not in _SCAN_OPTIONS
    }
    training = Variant.from_options({**fixed_options, **training_options})
    return GridPoint(varied_options, training=training, scanning=variant)


def _reject_inactive_options(points: Sequence[GridPoint]) -> None:
    """Reject an option that has no effect at any of the points that set it."""
    active_names = set[str]()
    reasons: dict[str, str] = {}
    for point in points:
        variant = point.scanning or point.training
        point_reasons = variant.plan.find_inactive_options()
        active_names |= variant.overrides.keys() - point_reasons.keys()
        reasons |= {name: text for name, text in point_reasons.items() if name in variant.overrides}
    reject_inactive_options(sorted(reasons.keys() - active_names), reasons)


def _expand_lambda(exponent: float, channels: ChannelType) -> list[float]:
    """Return `exponent` for each channel group, but 0 for scale-invariant ones such as color."""
    return [
        0.0 if default == 0 else exponent
        for part in get_channel_parts(channels)
        for default in part.default_lambdas or [None] * part.group_count
    ]
