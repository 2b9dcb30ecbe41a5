"""The file names of a sweep's models and detections: digests of all that determines them.

The text that is hashed is part of the format. It is built from stored records and from the tags
below, so renaming a Python class or field changes no name.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastpyr.core.detectors.base import Detector
from fastpyr.core.pyramid.spec import PyramidSpec
from fastpyr.core.training.config import DEFAULT_CASCADE_RECALL
from fastpyr.flows.studies.sweep.grid import Variant
from fastpyr.flows.training.data import TrainingData
from fastpyr.storage.io.files import compute_digest
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.models.files import compute_model_fingerprint

# By stored name. A name that is not listed is its own tag.
_KIND_TAGS = {"acf": "AcfRecipe", "icf": "IcfRecipe", "dpm": "DpmRecipe"}
_SCHEDULE_TAGS = {"acf": "Schedule", "dpm": "DpmSchedule"}
_CHANNEL_TAGS = {
    "acf": "AcfChannels",
    "difference-of-gaussians": "DifferenceOfGaussians",
    "fhog": "FhogChannels",
    "function": "FunctionChannels",
    "gradient-histogram": "GradientHistogram",
    "gray": "Gray",
    "hog": "Hog",
    "joined": "Joined",
    "local-standard-deviation": "LocalDeviation",
    "luv": "Luv",
    "normalized-gradient-histogram": "NormalizedGradientHistogram",
}
_LAST_OPTIONS = ("decorrelate", "across_scale")  # these follow the second stage's options


@dataclass(frozen=True)
class _TaggedRecord:
    """`digest` hashes it as `tag(key=value, ...)`."""

    tag: str
    values: Mapping[str, object]

    def __repr__(self) -> str:
        items = ", ".join(f"{key}={value!r}" for key, value in self.values.items())
        return f"{self.tag}({items})"


def compute_data_key(data: TrainingData) -> tuple[object, ...]:
    """Return the part of a model's name that depends on the training data."""
    specs = data.store_specs
    return data.label, data.compute_digests(), _tag_spec(specs[0]) if specs else None


def compute_model_name(data_key: tuple[object, ...], variant: Variant, seed: int) -> str:
    plan = variant.plan
    options = dict(sorted(plan.options.items(), key=lambda item: item[0] in _LAST_OPTIONS))
    if options.get("cascade_recall") == DEFAULT_CASCADE_RECALL:
        del options["cascade_recall"]  # the first release's names lack it
    if "channels" in options:
        options["channels"] = _tag_channels(options["channels"])
    config = _TaggedRecord(_KIND_TAGS.get(plan.kind, plan.kind), options)
    return f"models/{compute_digest(data_key, (plan.kind, variant.held_out, config), seed)}.npz"


def compute_test_set_digest(refs: Sequence[ImageRef]) -> str:
    return compute_digest([ref.url for ref in refs])


def compute_detections_name(model: Detector, test_set_digest: str) -> str:
    return f"detections/{compute_digest(compute_model_fingerprint(model), test_set_digest)}"


def _tag_spec(spec: PyramidSpec) -> _TaggedRecord:
    record = spec.to_dict()
    values = {
        "channels": _tag_channels(record["channels"]),
        "schedule": _tag_record(record["schedule"], _SCHEDULE_TAGS),
        "lambdas": tuple(record["lambdas"]),
    }
    return _TaggedRecord("PyramidSpec", values)


def _tag_channels(record: Mapping[str, Any]) -> _TaggedRecord:
    if "parts" in record:
        record = {**record, "parts": tuple(map(_tag_channels, record["parts"]))}
    return _tag_record(record, _CHANNEL_TAGS)


def _tag_record(record: Mapping[str, Any], tags: Mapping[str, str]) -> _TaggedRecord:
    values = dict(record)
    name = values.pop("name")
    return _TaggedRecord(tags.get(name, name), values)
