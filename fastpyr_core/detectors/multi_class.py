"""A model of several classes: one detector for each, on one pyramid."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from math import inf
from typing import Any, ClassVar, Literal, Self

from fastpyr.core.boxes.detections import Detections, merge_detections
from fastpyr.core.common.arrays import Array, Float32Array, Int32Array, UInt8Array
from fastpyr.core.detectors.base import Detector
from fastpyr.core.detectors.boosted.base import BoostedDetector
from fastpyr.core.detectors.boosted.shared_scan import find_shared_candidates
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.spec import LevelRange, PyramidSpec
from fastpyr.core.rescoring.base import Rescorer
from fastpyr.errors import InputError


def find_all_candidates(detectors: Sequence[Detector], pyramid: Pyramid) -> list[Detections]:
    """Return each detector's `find_candidates`. Boosted ones share each rendered level."""
    boosted = [
        detector
        for detector in detectors
        if isinstance(detector, BoostedDetector) and detector.scans_level_buffers
    ]
    shared: dict[Detector, Detections] = {}
    if len(boosted) > 1:
        shared = dict(zip(boosted, find_shared_candidates(boosted, pyramid), strict=True))
    return [
        shared[detector] if detector in shared else detector.find_candidates(pyramid)
        for detector in detectors
    ]


def scan_detectors(detectors: Sequence[Detector], pyramid: Pyramid) -> list[Detections]:
    """Return each detector's `scan`. They have one class each, and the pyramid's `spec`."""
    if len(detectors) == 1:
        return [detectors[0].scan(pyramid)]
    candidates = find_all_candidates(detectors, pyramid)
    return [
        detector.finish_scan(pyramid, class_candidates)
        for detector, class_candidates in zip(detectors, candidates, strict=True)
    ]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class MultiClassDetector(Detector):
    """Each of `members` has its own window, threshold, rescorer and probability calibration."""

    kind: ClassVar[str] = "multi"

    members: tuple[Detector, ...]
    # These derive from the members or belong to them, so `dataclasses.replace` rejects them.
    label: str = field(init=False)
    spec: PyramidSpec = field(init=False)
    threshold: float = field(init=False, default=-inf)
    min_height: float | None = field(init=False, default=None)
    max_height: float | None = field(init=False, default=None)
    rescorer: Rescorer | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        labels = [member.label for member in self.members]
        if len(labels) < 2 or len(set(labels)) < len(labels):
            raise InputError(f"a multi-class model needs 2 or more distinct labels; got {labels}")
        for member in self.members:
            if isinstance(member, MultiClassDetector):
                raise InputError(f"each member must have one class; got {member.label!r}")
            if member.spec != self.members[0].spec:
                raise InputError(
                    f"all classes must have one pyramid; {member.label!r} differs from "
                    f"{labels[0]!r} in channels, scales or lambdas"
                )
        part_counts = [getattr(member, "part_count", None) for member in self.members]
        if len(set(part_counts)) > 1:
            raise InputError(f"all classes must have equal part counts; got {part_counts}")
        object.__setattr__(self, "label", ", ".join(labels))
        object.__setattr__(self, "spec", self.members[0].spec)

    def __repr__(self) -> str:
        lines = "".join(f"\n  {member!r}" for member in self.members)
        return f"<Detector of {len(self.members)} classes:{lines}>"

    @property
    def class_detectors(self) -> tuple[Detector, ...]:
        return self.members

    @property
    def format_version(self) -> int:
        return max(2, *(member.format_version for member in self.members))

    @cached_property
    def level_range(self) -> LevelRange:
        return reduce(LevelRange.union, (member.level_range for member in self.members))

    def _map_members(self, transform: Callable[[Detector], Detector]) -> Self:
        members = []
        for member in self.members:
            try:
                members.append(transform(member))
            except InputError as error:
                raise InputError(f"class {member.label!r}: {error}") from None
        return replace(self, members=tuple(members))

    def configured(
        self,
        *,
        threshold: float | Literal["none"] | None = None,
        calibration: float = 0.0,
        exact: bool = False,
        min_height: float | None = None,
        max_height: float | None = None,
        min_probability: float | None = None,
    ) -> Self:
        """Apply the options of `Detector.configured` to each class."""
        return self._map_members(
            lambda member: member.configured(
                threshold=threshold,
                calibration=calibration,
                exact=exact,
                min_height=min_height,
                max_height=max_height,
                min_probability=min_probability,
            )
        )

    def apply_calibration(self, calibration: float) -> Self:
        return self._map_members(lambda member: member.apply_calibration(calibration))

    def to_exact(self) -> Self:
        return self._map_members(lambda member: member.to_exact())

    def find_candidates(self, pyramid: Pyramid) -> Detections:
        return merge_detections(find_all_candidates(self.members, pyramid))

    def scan(self, pyramid: Pyramid) -> Detections:
        return merge_detections(scan_detectors(self.members, pyramid))

    def compute_feature_importances(self) -> dict[str, Float32Array]:
        return {
            name: importances
            for member in self.members
            for name, importances in member.compute_feature_importances().items()
        }

    def extract_features(self, pyramid: Pyramid, windows: Int32Array) -> UInt8Array:
        raise TypeError("features belong to one class; use one of `class_detectors`")

    def to_arrays(self) -> tuple[dict[str, Any], dict[str, Array]]:
        raise TypeError("a model file stores each of `class_detectors` as a model of its own")

    @classmethod
    def from_arrays(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, Array], **fields: Any
    ) -> Self:
        raise TypeError("a model file stores each of `class_detectors` as a model of its own")


def combine_detectors(detectors: Sequence[Detector]) -> Detector:
    """Return one model with all classes of `detectors`. A single class is returned as it is."""
    members = tuple(member for detector in detectors for member in detector.class_detectors)
    return members[0] if len(members) == 1 else MultiClassDetector(members=members)
