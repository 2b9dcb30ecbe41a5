"""The training configurations of boosted detectors, and their presets."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from fastpyr.core.channels.acf import AcfChannels
from fastpyr.core.channels.base import ChannelType
from fastpyr.core.channels.ycbcr import YCbCrAcfChannels
from fastpyr.core.common.arrays import Size
from fastpyr.core.common.validation import check_integer
from fastpyr.core.detectors.boosted.icf import AcrossScale
from fastpyr.core.pyramid.grid_schedule import adapt_schedule
from fastpyr.core.pyramid.spec import AcfSchedule, PyramidSpec
from fastpyr.core.trees.adaboost import BoostingConfig, Loss
from fastpyr.errors import InputError

_REAL_ADABOOST_OPTIONS: dict[str, Any] = {
    "trees": 1024,
    "depth": 3,
    "loss": "real",
    "feature_share": 1 / 32,
    "shrinkage": 0.25,
    "jitter": 1,
    "voting": True,
    "new_negatives": 10_000,
    "pool": 20_000,
}
_HALF_RESOLUTION_OPTIONS: dict[str, Any] = {
    "half_resolution": True,
    "channels": YCbCrAcfChannels(),
    "per_octave": 6,
}
PRESETS: dict[str, dict[str, Any]] = {
    "accurate": _REAL_ADABOOST_OPTIONS | {"second_trees": 768},
    "fast": _REAL_ADABOOST_OPTIONS | _HALF_RESOLUTION_OPTIONS,
    "paper": {"object_size": (100, 41), "window": (128, 64)},
}
DEFAULT_CASCADE_RECALL = 0.98
_MIN_TREES_PER_ROUND = 32


class StageConfig(Protocol):
    """The options of one stage of a model: a frozen dataclass of keywords of `train`."""

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON record that model files and checkpoints store."""


class DetectorConfig(StageConfig, Protocol):
    """The options of a first stage."""

    @property
    def channels(self) -> ChannelType: ...

    @property
    def lambdas(self) -> tuple[float, ...] | None: ...

    @property
    def spec(self) -> PyramidSpec: ...

    def find_inactive_options(self, has_rescorer: bool) -> dict[str, str]:
        """Return the reason for each option whose value the other options make ineffective."""


@dataclass(frozen=True)
class TrainingConfig:
    """The options of a boosted first stage, which `fastpyr.train` documents.

    Sizes are (height, width) in pixels. Those that are None are derived from the labels.
    """

    object_size: tuple[float, float] | None = None
    window: Size | None = None
    overhang: float = 0.0
    half_resolution: bool = False
    channels: ChannelType = field(default_factory=AcfChannels)
    lambdas: tuple[float, ...] | None = None
    exact: bool = False
    cell: int = 4
    per_octave: int = 8
    approximated: int | None = None  # None computes one level per octave

    trees: int = 2048
    rounds: int = 4
    depth: int = 2
    loss: Loss = "discrete"
    feature_share: float = 1 / 16
    shrinkage: float = 1.0

    mirror: bool = True
    mirror_trees: bool = False
    jitter: int = 0
    new_negatives: int = 5000
    pool: int = 10000
    per_image: int = 25
    misplaced: int = 300

    curve_end: float = 3.0
    cascade_recall: float = DEFAULT_CASCADE_RECALL
    early_rejection: float = 0.0  # 0 trains no early trees
    nms_threshold: float | None = None  # None keeps the default, which mining always has
    voting: bool = False

    def __post_init__(self) -> None:
        check_integer("trees", self.trees, 1)
        check_integer("rounds", self.rounds, 1)
        check_integer("new_negatives", self.new_negatives, 1)
        check_integer("pool", self.pool, 1)
        check_integer("per_image", self.per_image, 1)
        check_integer("jitter", self.jitter, 0)
        check_integer("misplaced", self.misplaced, 0)
        for name, size in ("object_size", self.object_size), ("window", self.window):
            if size is None:
                continue
            if len(size) != 2 or min(size) < self.cell:
                raise InputError(
                    f"{name} must be (height, width), each at least cell={self.cell}; got {size!r}"
                )
            object.__setattr__(self, name, tuple(size))
        if not 0 <= self.overhang <= 0.5:
            raise InputError(f"overhang must be in [0, 0.5]; got {self.overhang!r}")
        if not self.curve_end > 0:
            raise InputError(f"curve_end must be positive; got {self.curve_end!r}")
        if not 0 <= self.cascade_recall <= 1:
            raise InputError(f"cascade_recall must be in [0, 1]; got {self.cascade_recall!r}")
        if not 0 <= self.early_rejection <= 0.5:
            raise InputError(f"early_rejection must be in [0, 0.5]; got {self.early_rejection!r}")
        if self.nms_threshold is not None and not 0 <= self.nms_threshold <= 1:
            raise InputError(f"nms_threshold must be in [0, 1]; got {self.nms_threshold!r}")
        if self.half_resolution and self.cell % 2:
            raise InputError(f"cell must be even with half_resolution; got {self.cell}")
        if self.mirror_trees and not self.can_mirror_trees:
            raise InputError(
                f"mirror_trees needs an ACF detector on {YCbCrAcfChannels.name} channels, "
                f"without decorrelate; got {self.channels} channels"
            )
        # These two constructors validate the remaining options.
        _ = self.spec
        self.build_boosting_config(round_index=0, seed=0)

    @property
    def can_mirror_trees(self) -> bool:
        return False

    @property
    def spec(self) -> PyramidSpec:
        approximated = self.per_octave - 1 if self.approximated is None else self.approximated
        cell = self.cell
        channels = self.channels
        if self.half_resolution:
            cell //= 2
            if isinstance(channels, AcfChannels):  # downsampling already smooths the image
                channels = replace(channels, smoothing=0.0)
        if self.exact:
            approximated = 0
        schedule = AcfSchedule(cell, self.per_octave, approximated, halves_rgb=self.half_resolution)
        return PyramidSpec(channels, adapt_schedule(schedule, channels), self.lambdas or ())

    def build_boosting_config(self, round_index: int, seed: int) -> BoostingConfig:
        """Return the settings of one round. Each round has 4 times the trees of the previous."""
        remaining_rounds = self.rounds - 1 - round_index
        tree_count = max(self.trees // 4**remaining_rounds, min(self.trees, _MIN_TREES_PER_ROUND))
        return BoostingConfig(
            tree_count, self.depth, self.loss, self.feature_share, self.shrinkage, seed
        )

    def find_inactive_options(self, has_rescorer: bool) -> dict[str, str]:
        reasons = {}
        if self.exact and self.approximated:
            reasons["approximated"] = "exact is set"
        if self.lambdas and not self.spec.schedule.approximated:
            reasons["lambdas"] = "no pyramid level is approximated"
        # A rescorer's proposal models have two rounds of their own.
        if self.misplaced and self.rounds == 1 and not has_rescorer:
            reasons["misplaced"] = "rounds is 1, and the first round mines nothing"
        if self.new_negatives > self.pool:
            reasons["new_negatives"] = f"it exceeds pool={self.pool}"
        return reasons

    def to_dict(self) -> dict[str, Any]:
        record = {
            "object_size": self.object_size,
            "window": self.window,
            "overhang": self.overhang,
            "half_resolution": self.half_resolution,
            "channels": self.channels.to_dict(),
            "lambdas": self.lambdas,
            "exact": self.exact,
            "cell": self.cell,
            "per_octave": self.per_octave,
            "approximated": self.approximated,
            "trees": self.trees,
            "rounds": self.rounds,
            "depth": self.depth,
            "loss": self.loss,
            "feature_share": self.feature_share,
            "shrinkage": self.shrinkage,
            "mirror": self.mirror,
            "jitter": self.jitter,
            "new_negatives": self.new_negatives,
            "pool": self.pool,
            "per_image": self.per_image,
            "misplaced": self.misplaced,
            "curve_end": self.curve_end,
            "cascade_recall": self.cascade_recall,
            "voting": self.voting,
        }
        # Omitted at their defaults, so that older checkpoints still match.
        if self.early_rejection:
            record["early_rejection"] = self.early_rejection
        if self.nms_threshold is not None:
            record["nms_threshold"] = self.nms_threshold
        if self.mirror_trees:
            record["mirror_trees"] = True
        return record


@dataclass(frozen=True)
class AcfConfig(TrainingConfig):
    decorrelate: bool = False

    @property
    def can_mirror_trees(self) -> bool:
        return isinstance(self.channels, YCbCrAcfChannels) and not self.decorrelate

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"decorrelate": self.decorrelate}


@dataclass(frozen=True)
class IcfConfig(TrainingConfig):
    across_scale: AcrossScale = "pyramid"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.across_scale not in ("pyramid", "detector"):
            raise InputError(
                f"across_scale must be 'pyramid' or 'detector'; got {self.across_scale!r}"
            )

    def find_inactive_options(self, has_rescorer: bool) -> dict[str, str]:
        reasons = super().find_inactive_options(has_rescorer)
        if self.across_scale == "detector" and not self.spec.schedule.approximated:
            reasons["across_scale"] = "no pyramid level is approximated"
        return reasons

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"across_scale": self.across_scale}


@dataclass(frozen=True)
class TreeRescorerConfig:
    """The options of a second stage of boosted trees."""

    second_trees: int = 0  # 0 trains no second stage

    def __post_init__(self) -> None:
        check_integer("second_trees", self.second_trees, 0)

    def to_dict(self) -> dict[str, Any]:
        return {"second_trees": self.second_trees}
