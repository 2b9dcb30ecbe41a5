"""The training configuration of a deformable part model, and its presets."""

from dataclasses import dataclass, replace
from typing import Any

from fastpyr.core.channels.base import ChannelType
from fastpyr.core.common.validation import check_integer
from fastpyr.core.detectors.dpm.components import MAX_PARTS
from fastpyr.core.detectors.dpm.detector import MAX_COMPONENTS, VOC_PYRAMID
from fastpyr.core.pyramid.spec import PyramidSpec
from fastpyr.errors import InputError

PRESETS: dict[str, dict[str, Any]] = {
    "accurate": {},
    "fast": {"root_rounds": 2, "rounds": 2, "batch": 150},
}


@dataclass(frozen=True)
class DpmConfig:
    """The options of a part model, which `fastpyr.train` documents."""

    aspects: int = 3
    parts: int = 8
    cost: float = 0.002
    lambdas: tuple[float, ...] | None = None
    exact: bool = False

    root_rounds: int = 3
    rounds: int = 6
    final_rounds: int = 1
    batch: int = 300
    pool: int = 24000
    per_image: int = 90

    def __post_init__(self) -> None:
        check_integer("aspects", self.aspects, 1, MAX_COMPONENTS // 2)
        check_integer("parts", self.parts, 0, MAX_PARTS)
        check_integer("root_rounds", self.root_rounds, 1)
        check_integer("rounds", self.rounds, 1)
        check_integer("final_rounds", self.final_rounds, 1)
        check_integer("batch", self.batch, 1)
        check_integer("pool", self.pool, 2)
        check_integer("per_image", self.per_image, 1)
        if not 1e-6 <= self.cost <= 1e3:
            raise InputError(f"cost must be in [0.000001, 1000]; got {self.cost!r}")

    @property
    def channels(self) -> ChannelType:
        return VOC_PYRAMID.channels

    @property
    def spec(self) -> PyramidSpec:
        spec = replace(VOC_PYRAMID, lambdas=self.lambdas or VOC_PYRAMID.lambdas)
        return spec.to_exact() if self.exact else spec

    def find_inactive_options(self, has_rescorer: bool) -> dict[str, str]:
        reasons = {}
        if self.exact and self.lambdas:
            reasons["lambdas"] = "no pyramid level is approximated"
        if not self.parts:
            reasons["rounds"] = "it counts the rounds with parts, and parts is 0"
        return reasons

    def to_dict(self) -> dict[str, Any]:
        return {
            "aspects": self.aspects,
            "parts": self.parts,
            "cost": self.cost,
            "lambdas": self.lambdas,
            "exact": self.exact,
            "root_rounds": self.root_rounds,
            "rounds": self.rounds,
            "final_rounds": self.final_rounds,
            "batch": self.batch,
            "pool": self.pool,
            "per_image": self.per_image,
        }
