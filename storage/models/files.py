"""Model files: a NumPy archive of plain arrays, one of which is a JSON header."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from importlib import resources
from math import inf
from typing import Any

import numpy as np

from fastpyr.core.common.arrays import Array
from fastpyr.core.detectors.base import Detector, FileAccess, set_file_access
from fastpyr.core.detectors.function import user_detectors
from fastpyr.core.detectors.probability import ProbabilityCalibration
from fastpyr.core.detectors.registry import DETECTOR_KINDS, get_detector_class
from fastpyr.core.pyramid.spec import PyramidSpec
from fastpyr.core.rescoring.base import Rescorer
from fastpyr.core.rescoring.registry import RESCORER_KINDS, get_rescorer_class
from fastpyr.errors import InputError
from fastpyr.storage.io import files, outputs
from fastpyr.storage.io.formats import translate_format_errors
from fastpyr.storage.io.images import load_image
from fastpyr.storage.io.npz import MAX_UNCOMPRESSED_BYTES, unpack_arrays, write_arrays
from fastpyr.storage.io.urls import redact_url, to_absolute_url
lazy from fastpyr.core.detectors.multi_class import MultiClassDetector
lazy from fastpyr.storage.models.importers.matlab import read_matlab_model

type ModelLike = str | os.PathLike[str] | Detector
type _EncodedModel = tuple[dict[str, Any], dict[str, Array]]

DEFAULT_MODEL = "pedestrian-v2"
FORMAT = "fastpyr-model"
VERSION = 2  # the newest that can be read; a model is written as its own `format_version`

_RESCORER_PREFIX = "second_"  # of the keys of the rescorer's arrays
_CLASS_PREFIX = "class{}_"  # of the keys of each class's arrays, in a model of several
_VERSION_1_RESCORER = "boosted_trees"  # implied where the header names no rescorer
_BUNDLED_DIRECTORY = resources.files("fastpyr.models")


def list_bundled_models() -> list[str]:
    names = (entry.name for entry in _BUNDLED_DIRECTORY.iterdir())
    return sorted(name.removesuffix(".npz") for name in names if name.endswith(".npz"))


def load_model(model: ModelLike = DEFAULT_MODEL, calibration: float = 0.0) -> Detector:
    """Load a detector.

    Parameters
    ----------
    model : str, os.PathLike or Detector, default "pedestrian-v2"
        A bundled model's name, or the path or URL of a model file or of a `.mat` file from the
        ACF toolbox or voc-release5. A `Detector` is used as it is.
    calibration : float, default 0
        Above 0 the cascade accepts more windows, which raises recall and takes longer.

    Returns
    -------
    Detector

    Raises
    ------
    InputError
        If the file is missing, is damaged or needs a newer fastpyr.

    Examples
    --------
    >>> model = fastpyr.load_model("pedestrian-fast")
    >>> detections = model.detect(fastpyr.read_image("photo.jpg"))
    """
    if not isinstance(model, Detector):
        model = _read_model(os.fspath(model))
    return model.configured(calibration=calibration) if calibration else model


def save_model(model: Detector, path: str | os.PathLike[str]) -> None:
    """Write `model` atomically. An existing file is replaced only if it is a model file."""
    url = outputs.check_output_file(path, overwrite=True)
    if files.exists(url) and not is_model_file(url):
        raise InputError(f"{redact_url(url)} exists and is not a model file; choose another path")
    write_arrays(url, *encode_model(model))


set_file_access(FileAccess(save_model, load_image))


def is_model_file(url: str) -> bool:
    """Return whether `url` is a file in a version of the model format that can be read."""
    try:
        content = _read_content(url)
        with translate_format_errors(url, "a detector"):
            unpack_arrays(content, url, FORMAT, VERSION)
    except InputError:
        return False
    return True


def compute_model_fingerprint(model: Detector) -> str:
    """Return a digest of everything that determines the model's output."""
    header, arrays = _encode_parameters(model)
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for key in sorted(arrays):
        digest.update(arrays[key].tobytes())
    return digest.hexdigest()[:16]


def describe_model(model: Detector) -> dict[str, Any]:
    """Return the model's header, fingerprint and array shapes, as JSON values."""
    header, arrays = encode_model(model)
    description: dict[str, Any] = json.loads(json.dumps(header))
    if len(model.class_detectors) > 1:
        description["label"] = model.label
        description["classes"] = list(map(describe_model, model.class_detectors))
    description["aspect"] = model.aspect
    description["fingerprint"] = compute_model_fingerprint(model)
    description["arrays"] = {key: list(array.shape) for key, array in arrays.items()}
    return description


def encode_model(model: Detector) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the header and the arrays of the model's file."""
    if len(model.class_detectors) > 1:
        header, arrays = _encode_classes(model, encode_model)
    else:
        header, arrays = _encode_parameters(model)
    if model.rescorer is not None:
        header["rescorer"] = model.rescorer.kind
    return header | {"recipe": dict(model.recipe), "log": list(model.log)}, arrays


def _encode_classes(model: Detector, encode: Callable[[Detector], _EncodedModel]) -> _EncodedModel:
    class_headers = []
    arrays: dict[str, Array] = {}
    for index, detector in enumerate(model.class_detectors):
        class_header, class_arrays = encode(detector)
        class_headers.append(class_header)
        arrays |= {_CLASS_PREFIX.format(index) + key: array for key, array in class_arrays.items()}
    header = {
        "format": FORMAT,
        "version": model.format_version,
        "kind": model.kind,
        "classes": class_headers,
    }
    return header, arrays


def _encode_parameters(model: Detector) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return what the fingerprint covers. Stores and unfinished jobs depend on every key."""
    if len(model.class_detectors) > 1:
        return _encode_classes(model, _encode_parameters)
    settings, arrays = model.to_arrays()
    header = {
        "format": FORMAT,
        "version": model.format_version,
        "kind": model.kind,
        "label": model.label,
        "spec": model.spec.to_dict(),
        "threshold": None if model.threshold == -inf else model.threshold,
        "min_height": model.min_height,
        "max_height": model.max_height,
        "settings": settings,
    }
    if model.probability_calibration is not None:
        header["probability"] = model.probability_calibration.to_dict()
    if model.rescorer is not None:
        settings["second"], rescorer_arrays = model.rescorer.to_arrays()
        arrays |= {_RESCORER_PREFIX + key: array for key, array in rescorer_arrays.items()}
        if model.rescorer.kind != _VERSION_1_RESCORER:
            header["rescorer"] = model.rescorer.kind
    return header, arrays


def decode_model(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Detector:
    """Invert `encode_model`."""
    if "classes" not in header:
        return _decode_class(header, arrays)
    members = tuple(
        _decode_class(class_header, _select_arrays(arrays, _CLASS_PREFIX.format(index)))
        for index, class_header in enumerate(header["classes"])
    )
    return MultiClassDetector(
        members=members, recipe=dict(header["recipe"]), log=tuple(map(dict, header["log"]))
    )


def _select_arrays(arrays: Mapping[str, Array], prefix: str) -> dict[str, Array]:
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def _decode_class(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Detector:
    _check_kind("detector", header["kind"], DETECTOR_KINDS)
    if not isinstance(header["label"], str):
        raise InputError(f"label must be a string; got {header['label']!r}")
    if not isinstance(header["threshold"], int | float | None):
        raise InputError(f"threshold must be a number or null; got {header['threshold']!r}")
    arrays = {key: np.asarray(array, order="C") for key, array in arrays.items()}
    probability_calibration = None
    if "probability" in header:
        probability_calibration = ProbabilityCalibration.from_dict(header["probability"])
    model = get_detector_class(header["kind"]).from_arrays(
        header["settings"],
        arrays,
        label=header["label"],
        spec=PyramidSpec.from_dict(header["spec"]),
        rescorer=_decode_rescorer(header, arrays),
        probability_calibration=probability_calibration,
        recipe=dict(header["recipe"]),
        log=tuple(map(dict, header["log"])),
        threshold=-inf if header["threshold"] is None else header["threshold"],
        min_height=header["min_height"],
        max_height=header["max_height"],
    )
    # Validate the stored options with the checks that apply to a user's options.
    model.configured(
        threshold=header["threshold"], min_height=model.min_height, max_height=model.max_height
    )
    return model


def _decode_rescorer(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Rescorer | None:
    if "second" not in header["settings"]:
        return None
    kind = header.get("rescorer", _VERSION_1_RESCORER)
    _check_kind("rescorer", kind, RESCORER_KINDS)
    rescorer_arrays = _select_arrays(arrays, _RESCORER_PREFIX)
    return get_rescorer_class(kind).from_arrays(header["settings"]["second"], rescorer_arrays)


def _check_kind(component: str, kind: str, registry: Mapping[str, str]) -> None:
    if kind not in registry:
        raise InputError(f"its {component} kind {kind!r} needs a newer fastpyr; upgrade fastpyr")


def _read_model(source: str) -> Detector:
    if source in user_detectors:
        return user_detectors[source]
    name = redact_url(source)
    if source in list_bundled_models():
        content = (_BUNDLED_DIRECTORY / f"{source}.npz").read_bytes()
    else:
        content = _read_content(source)
    with translate_format_errors(name, "a detector"):
        if content.startswith(b"MATLAB"):
            return read_matlab_model(content, name)
        header, arrays = unpack_arrays(content, name, FORMAT, VERSION)
        try:
            return decode_model(header, arrays)
        except InputError as error:
            raise InputError(f"cannot load the model {name}: {error}") from None


def _read_content(source: str) -> bytes:
    url = to_absolute_url(source)
    name = redact_url(source)
    metadata = files.read_file_metadata(url)
    if metadata is None or metadata["type"] == "directory":
        bundled = ", ".join(list_bundled_models())
        raise InputError(f"no model {name}: give a model file, a .mat, or one of: {bundled}")
    if (metadata["size"] or 0) > MAX_UNCOMPRESSED_BYTES:
        raise InputError(
            f"{name} is over {MAX_UNCOMPRESSED_BYTES >> 30} GiB, the limit for a model"
        )
    return files.read_bytes(url)
