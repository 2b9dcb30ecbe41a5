"""The trainers of each kind of detector and of each second stage.

The command line reads the keys, so a trainer's module is imported only when it is used.
"""

from collections.abc import Callable
from typing import Any

lazy from fastpyr.flows.training.base import DetectorTrainer, RescorerTrainer
lazy from fastpyr.flows.training.boosted import ACF_TRAINER, ICF_TRAINER
lazy from fastpyr.flows.training.dpm import DPM_TRAINER
lazy from fastpyr.flows.training.neural_rescorer import NEURAL_TRAINER
lazy from fastpyr.flows.training.tree_rescorer import TREE_RESCORER_TRAINER

DEFAULT_KIND = "acf"
DEFAULT_PRESET = "accurate"

# By the value of `--kind`.
DETECTOR_TRAINERS: dict[str, Callable[[], DetectorTrainer[Any]]] = {
    "acf": lambda: ACF_TRAINER,
    "icf": lambda: ICF_TRAINER,
    "dpm": lambda: DPM_TRAINER,
}

# By the value of `--preset`. A new second stage adds a preset.
RESCORER_TRAINERS: dict[str, Callable[[], RescorerTrainer[Any]]] = {
    "accurate": lambda: TREE_RESCORER_TRAINER,
    "fast": lambda: TREE_RESCORER_TRAINER,
    "neural": lambda: NEURAL_TRAINER,
    "paper": lambda: TREE_RESCORER_TRAINER,
}
