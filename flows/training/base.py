"""The interfaces of the trainers that `registry` lists."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fastpyr.core.detectors.base import Detector
from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.core.training.config import DetectorConfig, StageConfig, TrainingConfig
from fastpyr.flows.training.data import TrainingData
from fastpyr.flows.training.session import TrainingSession

type RescorerResult = tuple[Detector, Mapping[str, Any]] | None


@dataclass(frozen=True, eq=False)
class FirstStage[D: Detector = BoostedDetector, C: DetectorConfig = TrainingConfig]:
    """A trained first stage, with the configuration and the data split that produced it."""

    model: D
    config: C
    training_data: TrainingData
    validation_data: TrainingData


@dataclass(frozen=True)
class DetectorTrainer[C: DetectorConfig]:
    """Trains one kind of first stage, checkpoints its rounds, and sets its threshold.

    `train` awaits its passes over images (see `passes`), so that all classes share them.
    """

    config_type: type[C]
    presets: Mapping[str, Mapping[str, Any]]
    train: Callable[[TrainingSession, C], Awaitable[FirstStage[Any, Any]]]
    supports_rescorer: bool = False


@dataclass(frozen=True)
class RescorerTrainer[C: StageConfig]:
    """Trains one kind of second stage.

    `train` returns the model with its rescorer and the metrics to log, or None if there are too
    few samples. The caller then sets the threshold. Classes share the passes that it awaits.
    """

    config_type: type[C]
    train: Callable[[TrainingSession, FirstStage, C], Awaitable[RescorerResult]]
    # The options of both stages, if the first stage's trainer has no preset of this name.
    preset: Mapping[str, Any] = field(default_factory=dict)
    # Raises InputError for a missing requirement, before any image is read.
    check: Callable[[C], None] = lambda config: None
    is_enabled: Callable[[C], bool] = lambda config: True
