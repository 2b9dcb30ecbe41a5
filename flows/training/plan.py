"""Resolving a kind, a preset and option overrides into a validated plan of a training."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from fastpyr.core.channels.acf import AcfChannels
from fastpyr.core.channels.registry import resolve_channels
from fastpyr.core.common.validation import check_integer
from fastpyr.core.training.config import DetectorConfig, StageConfig
from fastpyr.errors import InputError
from fastpyr.flows.training.base import DetectorTrainer, RescorerTrainer
from fastpyr.flows.training.registry import DETECTOR_TRAINERS, RESCORER_TRAINERS
from fastpyr.storage.models.lambdas import read_lambdas

DEFAULT_HELD_OUT = 0.1


@dataclass(frozen=True)
class RescorerPlan:
    trainer: RescorerTrainer[Any]
    config: StageConfig


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """Everything but the data that determines a trained model."""

    kind: str
    preset: str
    trainer: DetectorTrainer[Any]
    config: DetectorConfig
    rescorer: RescorerPlan | None  # None if the model has one stage
    options: Mapping[str, Any]  # the stored records of both stages' configurations
    seed: int = 0
    held_out: float = DEFAULT_HELD_OUT
    false_per_image: float | None = None  # None maximizes F1
    complete_labels: bool = False  # whether to skip the search for unlabeled objects
    has_preset_channels: bool = False  # whether the preset chose the channel type, not the user

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", check_integer("seed", self.seed, 0))
        if not 0 < self.held_out < 1:
            raise InputError(f"held_out must be in (0, 1); got {self.held_out!r}")
        if self.false_per_image is not None and not self.false_per_image > 0:
            raise InputError(f"false_per_image must be positive; got {self.false_per_image!r}")

    def with_acf_channels(self) -> Self:
        """Return a copy with the `acf` channel type in place of one that the preset chose.

        The first release's presets all had it, so its stores, mined sets and checkpoints do.
        """
        if not self.has_preset_channels:
            return self
        config: Any = self.config
        config = replace(config, channels=AcfChannels(), mirror_trees=False)
        options = {name: value for name, value in self.options.items() if name != "mirror_trees"}
        return replace(self, config=config, options=options | config.to_dict())

    def find_inactive_options(self) -> dict[str, str]:
        """Return the reason for each option that cannot affect this training."""
        return self.config.find_inactive_options(has_rescorer=self.rescorer is not None)

    def to_dict(self) -> dict[str, Any]:
        """Return the record that the model stores as its recipe."""
        return {
            "kind": self.kind,
            "preset": self.preset,
            "seed": self.seed,
            "held_out": self.held_out,
            "false_per_image": self.false_per_image,
            "complete_labels": self.complete_labels,
            **self.options,
        }


def build_plan(kind: str, preset: str, overrides: Mapping[str, Any]) -> TrainingPlan:
    """Return the plan of `preset`, with the options in `overrides` replaced."""
    if kind not in DETECTOR_TRAINERS:
        raise InputError(f"kind must be one of {', '.join(DETECTOR_TRAINERS)}; got {kind!r}")
    trainer = DETECTOR_TRAINERS[kind]()
    preset_names = RESCORER_TRAINERS if trainer.supports_rescorer else trainer.presets
    if preset not in preset_names:
        raise InputError(
            f"preset must be one of {', '.join(preset_names)} for kind {kind!r}; got {preset!r}"
        )
    rescorer_trainer = RESCORER_TRAINERS[preset]() if trainer.supports_rescorer else None

    option_names = _list_option_names(trainer.config_type)
    options = dict(trainer.presets.get(preset, {}))
    if rescorer_trainer is not None:
        option_names += _list_option_names(rescorer_trainer.config_type)
        options |= rescorer_trainer.preset
    if unknown_names := sorted(overrides.keys() - set(option_names)):
        raise InputError(
            f"kind {kind!r} with preset {preset!r} has no option {', '.join(unknown_names)}; "
            f"it has: {', '.join(option_names)}"
        )
    options |= overrides
    if "channels" in options:
        options["channels"] = resolve_channels(options["channels"])
    if "lambdas" in options:
        channels = options.get("channels") or trainer.config_type().channels
        options["lambdas"] = read_lambdas(options["lambdas"], channels)

    config = _build_config(trainer.config_type, options)
    if preset == "fast" and "mirror_trees" not in overrides:
        config = replace(config, mirror_trees=config.mirror and config.can_mirror_trees)
    record = config.to_dict()
    rescorer = None
    if rescorer_trainer is not None:
        rescorer_config = _build_config(rescorer_trainer.config_type, options)
        record |= rescorer_config.to_dict()
        if rescorer_trainer.is_enabled(rescorer_config):
            rescorer_trainer.check(rescorer_config)
            rescorer = RescorerPlan(rescorer_trainer, rescorer_config)
    return TrainingPlan(
        kind=kind,
        preset=preset,
        trainer=trainer,
        config=config,
        rescorer=rescorer,
        options=record,
        complete_labels=preset == "paper",
        has_preset_channels="channels" in options.keys() - overrides.keys(),
    )


def reject_inactive_options(names: Iterable[str], reasons: Mapping[str, str]) -> None:
    """Raise InputError if one of the options that the user set, `names`, has no effect."""
    for name in names:
        if name in reasons:
            raise InputError(f"{name} would have no effect, because {reasons[name]}")


def _list_option_names(config_type: type[Any]) -> list[str]:
    return [field.name for field in fields(config_type)]


def _build_config[C](config_type: type[C], options: Mapping[str, Any]) -> C:
    names = _list_option_names(config_type)
    return config_type(**{name: value for name, value in options.items() if name in names})
