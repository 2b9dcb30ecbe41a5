"""A user's function as a detector. Outputs record its name and version, never its code."""

import io
import os
import pickle
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from math import inf
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike
lazy import cloudpickle

from fastpyr.core.boxes.detections import Detections
from fastpyr.core.common.arrays import Array, Float32Array, Float64Array, Int32Array, UInt8Array
from fastpyr.core.detectors.base import Detector
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.spec import LevelRange, PyramidSpec
from fastpyr.errors import InputError

type DetectionFunction = Callable[[UInt8Array], tuple[ArrayLike, ArrayLike]]

MAX_RETAINED_FUNCTIONS = 4  # in one worker, each with the model that it has loaded
_CACHE_WRAPPER_TYPE = type(cache(bool))

user_detectors: dict[str, FunctionDetector] = {}  # by function name
_unpickling_lock = threading.Lock()


class DetectionFunctionError(RuntimeError):
    """The function failed on one image. It is no InputError, which would end the job."""


class _SharedFunction:
    """A function that is unpickled once in each process, so that it keeps what it has loaded."""

    def __init__(self, function: DetectionFunction, name: str, version: str) -> None:
        self._function = function
        self._name = name
        self._version = version  # a new one must load its weights again, even with the same code
        self._first_call_lock = threading.Lock()
        self._has_returned = False

    def __call__(self, rgb: UInt8Array) -> Any:
        if not self._has_returned:
            with self._first_call_lock:  # or each thread of a worker would load the model
                if not self._has_returned:
                    result = self._function(rgb)
                    self._has_returned = True
                    return result
        return self._function(rgb)

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return _unpickle_function, (_pickle_function(self._function), self._name, self._version)
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(
                f"the detector function {self._name!r} cannot be sent to workers ({error}); "
                "load its model in a function that has @functools.cache"
            ) from error


def _pickle_function(function: DetectionFunction) -> bytes:
    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            # cloudpickle refers to a cached function by name, which fails for one of a script.
            if isinstance(value, _CACHE_WRAPPER_TYPE) and _is_in_script(value):
                return _add_cache, (value.__wrapped__, value.cache_parameters())
            return super().reducer_override(value)

    file = io.BytesIO()
    Pickler(file).dump(function)
    return file.getvalue()


def _is_in_script(function: Any) -> bool:
    """Return whether workers cannot import `function` by its name."""
    module = function.__module__
    return module == "__main__" or module not in sys.modules or "<" in function.__qualname__


def _add_cache(function: Callable[..., Any], parameters: Mapping[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _unpickle_function(content: bytes, name: str, version: str) -> _SharedFunction:
    with _unpickling_lock:
        return _load_function(content, name, version)


@lru_cache(maxsize=MAX_RETAINED_FUNCTIONS)
def _load_function(content: bytes, name: str, version: str) -> _SharedFunction:
    return _SharedFunction(pickle.loads(content), name, version)


@dataclass(frozen=True, eq=False, kw_only=True)
class FunctionDetector(Detector):
    """The detector that `fastpyr.detector` returns. Its function's boxes are not suppressed."""

    kind: ClassVar[str] = "function"
    reads_pyramid: ClassVar[bool] = False

    name: str
    version: str
    function: Callable[[UInt8Array], Any] = field(repr=False)
    spec: PyramidSpec = field(default_factory=PyramidSpec, repr=False)  # no level is computed

    def __call__(self, rgb: UInt8Array) -> Any:
        """Call the undecorated function."""
        return self.function(rgb)

    @cached_property
    def level_range(self) -> LevelRange:
        return LevelRange()

    def find_candidates(self, pyramid: Pyramid) -> Detections:
        rgb = pyramid.get_pixels().copy()  # other models read the same pixels
        try:
            result = self.function(rgb)
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            raise self._build_error(f"raised {error!r}") from error
        boxes, scores = self._validate_result(result)
        return Detections(self.label, boxes, scores, np.zeros((len(boxes), 3), np.int32))

    def finish_scan(self, pyramid: Pyramid, candidates: Detections) -> Detections:
        heights = candidates.boxes[:, 3]
        is_in_range = (heights >= (self.min_height or 0)) & (heights <= (self.max_height or inf))
        is_accepted = is_in_range & (candidates.scores.astype(float) > self.threshold)
        return candidates[is_accepted].sort_by_score()

    def _validate_result(self, result: Any) -> tuple[Float64Array, Float32Array]:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise self._build_error(f"must return (boxes, scores); got a {type(result).__name__}")
        boxes = self._convert_numbers("boxes", result[0], np.float64)
        scores = self._convert_numbers("scores", result[1], np.float32)
        if boxes.size == scores.size == 0:
            return boxes.reshape(0, 4), scores.reshape(0)
        if scores.ndim != 1 or boxes.shape != (len(scores), 4):
            raise self._build_error(
                "must return boxes of shape (n, 4) and scores of shape (n,); "
                f"got {boxes.shape} and {scores.shape}"
            )
        if (boxes[:, 2:] < 0).any():
            raise self._build_error(
                "returned a negative width or height; a box is (x, y, width, height)"
            )
        return boxes, scores

    def _convert_numbers(self, name: str, values: Any, dtype: type[np.floating]) -> Array:
        try:
            array = np.asarray(values.detach() if hasattr(values, "detach") else values)
        except Exception as error:  # tensor libraries raise their own types
            raise self._build_error(f"returned {name} that are not an array: {error}") from error
        if array.dtype.kind not in "iuf":
            raise self._build_error(f"must return real numbers as {name}; got {array.dtype}")
        with np.errstate(over="ignore"):
            array = array.astype(dtype)
        if not np.isfinite(array).all():
            raise self._build_error(f"returned {name} that are not finite")
        return array

    def _build_error(self, problem: str) -> DetectionFunctionError:
        return DetectionFunctionError(f"the detector function {self.name!r} {problem}")

    def _reject(self, operation: str) -> NoReturn:
        raise InputError(f"{operation} does not apply to the detector function {self.name!r}")

    def to_arrays(self) -> tuple[dict[str, Any], dict[str, Array]]:
        return {"name": self.name, "version": self.version}, {}

    @classmethod
    def from_arrays(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, Array], **fields: Any
    ) -> Self:
        raise InputError("a detector function cannot be loaded from a file")

    def save(self, path: str | os.PathLike[str]) -> None:
        self._reject("saving a model file")

    def to_exact(self) -> Self:
        self._reject("exact")

    def apply_calibration(self, calibration: float) -> Self:
        self._reject("calibration")

    def extract_features(self, pyramid: Pyramid, windows: Int32Array) -> UInt8Array:
        self._reject("feature extraction")

    def compute_feature_importances(self) -> dict[str, Float32Array]:
        self._reject("feature importance")


def detector(*, label: str, version: str) -> Callable[[DetectionFunction], FunctionDetector]:
    """Return a decorator that makes a function a model for `detect` and the other detection calls.

    The function takes a uint8 RGB image of shape (height, width, 3). It returns boxes of shape
    (n, 4), as x, y, width and height in pixels, and scores of shape (n,). An exception or a
    malformed result fails only that image. Each worker keeps one copy of the function, so a model
    that it loads through `functools.cache` is loaded once in each worker.

    Parameters
    ----------
    label : str
        The class name of the detections.
    version : str
        Identifies the code and weights. Change it whenever they change: a job resumes an output
        only if the function's name and `version` are those that it recorded.

    Returns
    -------
    callable
        The decorator, which returns a `Detector`.

    Examples
    --------
    >>> @fastpyr.detector(label="person", version="1")
    ... def find_people(rgb):
    ...     return [[10, 20, 40, 100]], [0.9]
    >>> fastpyr.detect("photos", "out", model=find_people)
    """
    for parameter, value in ("label", label), ("version", version):
        if not isinstance(value, str) or not value:
            raise InputError(f"{parameter} must be a nonempty string; got {value!r}")

    def decorate(function: DetectionFunction) -> FunctionDetector:
        if not callable(function):
            raise InputError(f"fastpyr.detector must decorate a function; got {function!r}")
        name = getattr(function, "__name__", type(function).__name__)
        user_detectors[name] = FunctionDetector(
            label=label,
            name=name,
            version=version,
            function=_SharedFunction(function, name, version),
        )
        return user_detectors[name]

    return decorate
