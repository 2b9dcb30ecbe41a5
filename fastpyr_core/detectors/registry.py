"""The kinds of detector, by the name that model files and mined sets store."""

from pkgutil import resolve_name

from fastpyr.core.detectors.base import Detector
from fastpyr.errors import InputError

# Classes are imported on first use, so that a job loads only the kinds that it runs.
DETECTOR_KINDS = {
    "acf": "fastpyr.core.detectors.boosted.acf:AcfDetector",
    "ldcf": "fastpyr.core.detectors.boosted.ldcf:LdcfDetector",
    "icf": "fastpyr.core.detectors.boosted.icf:IcfDetector",
    "dpm": "fastpyr.core.detectors.dpm.detector:DpmDetector",
}


def get_detector_class(kind: str) -> type[Detector]:
    if kind not in DETECTOR_KINDS:
        raise InputError(f"detector kind must be one of {', '.join(DETECTOR_KINDS)}; got {kind!r}")
    detector_class: type[Detector] = resolve_name(DETECTOR_KINDS[kind])
    return detector_class
