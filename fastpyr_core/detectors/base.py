"""The interface that every kind of detector implements, and the scan that they share."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf, isfinite, isnan
from typing import Any, ClassVar, Literal, NamedTuple, Self

from fastpyr.core.boxes.detections import Detections
from fastpyr.core.boxes.nms import Overlap
from fastpyr.core.boxes.postprocessing import NmsSettings, suppress_and_vote
from fastpyr.core.common.arrays import Array, Float32Array, Int32Array, Size, UInt8Array
from fastpyr.core.detectors.probability import ProbabilityCalibration
from fastpyr.core.imaging.image_source import ImageSource
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.spec import LevelRange, PyramidSpec
from fastpyr.core.rescoring.base import Rescorer, ScanSettings
from fastpyr.errors import InputError


class FileAccess(NamedTuple):
    """The functions behind `Detector.save` and `Detector.detect_file`."""

    save_model: Callable[[Detector, str | os.PathLike[str]], None]
    load_image: Callable[[str | os.PathLike[str] | bytes, bool], UInt8Array | ImageSource]


_file_access: FileAccess | None = None


def set_file_access(file_access: FileAccess) -> None:
    """The core does no I/O, so storage supplies these functions."""
    global _file_access
    _file_access = file_access


def _get_file_access() -> FileAccess:
    if _file_access is None:  # unpickled in a process that has not imported the storage layer
        raise RuntimeError("this process cannot access files yet; use fastpyr.load_model(model)")
    return _file_access


@dataclass(frozen=True, eq=False, kw_only=True)
class Detector(ABC):
    """A trained model and the options that it runs with. It is immutable and picklable.

    `fastpyr.load_model` and `fastpyr.train` return one. A new kind implements the abstract
    methods, and is listed in `registry.DETECTOR_KINDS`.

    Attributes
    ----------
    kind : str
        "acf", "ldcf", "icf" or "dpm"; "multi" for a model of several classes.
    label : str
        The class name of its detections, or several names joined by commas.
    class_detectors : tuple of Detector
        A detector for each class. In a model of several classes, these hold the options below.
    spec : PyramidSpec
        The channels and scales that it reads.
    threshold : float
        Only boxes that score above it are reported.
    min_height, max_height : float or None
        The range of object heights to search, in pixels. None keeps the model's own limit.
    rescorer : Rescorer or None
        The second stage, which scores candidates again from the pixels.
    probability_calibration : ProbabilityCalibration or None
        Maps scores to `Detections.probability`.
    recipe : Mapping
        The training configuration.
    log : tuple of Mapping
        The metrics of each training round.

    Examples
    --------
    >>> model = fastpyr.load_model("pedestrian").configured(min_height=50)
    >>> detections = model.detect(fastpyr.read_image("photo.jpg"))
    >>> model.save("pedestrian-from-50.npz")
    """

    kind: ClassVar[str]
    has_parts: ClassVar[bool] = False  # whether its detections have part boxes
    reads_pyramid: ClassVar[bool] = True  # False if it reads only the pixels
    # Whether `extract_features` gives exactly the (channel, y, x) cells of a training window.
    features_are_window_cells: ClassVar[bool] = False

    label: str
    spec: PyramidSpec
    threshold: float = -inf
    min_height: float | None = None
    max_height: float | None = None
    nms_threshold: float = 0.65  # the NMS threshold
    score_std: float = 0.0  # standard deviation of first-stage scores; 0 if not measured
    rescorer: Rescorer | None = None
    probability_calibration: ProbabilityCalibration | None = None
    recipe: Mapping[str, Any] = field(default_factory=dict, repr=False)
    log: tuple[Mapping[str, Any], ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if not 0 <= self.nms_threshold <= 1:
            raise InputError(f"the NMS threshold must be in [0, 1]; got {self.nms_threshold!r}")
        if not 0 <= self.score_std < inf:
            raise InputError(
                f"the scores' standard deviation must be finite and >= 0; got {self.score_std!r}"
            )

    @property
    def class_detectors(self) -> tuple[Detector, ...]:
        return (self,)

    @property
    def candidate_aspect(self) -> float | None:
        """Width over height of the first stage's boxes; None if it varies."""
        return None

    @cached_property
    @abstractmethod
    def level_range(self) -> LevelRange:
        """The levels of `spec` that it reads, given `min_height` and `max_height`."""

    @abstractmethod
    def find_candidates(self, pyramid: Pyramid) -> Detections:
        """Return the first stage's boxes before suppression, by descending score."""

    @abstractmethod
    def extract_features(self, pyramid: Pyramid, windows: Int32Array) -> UInt8Array:
        """Return the training features of each row of `Detections.windows`, all of one shape."""

    @abstractmethod
    def compute_feature_importances(self) -> dict[str, Float32Array]:
        """Return the importance of each (channel, y, x) cell, by template name, for reports."""

    @abstractmethod
    def apply_calibration(self, calibration: float) -> Self:
        """Return a copy whose cascade accepts more windows (above 0) or fewer (below 0)."""

    @abstractmethod
    def to_arrays(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return the JSON settings and the arrays of the first stage, for a model file."""

    @classmethod
    @abstractmethod
    def from_arrays(
        cls, settings: Mapping[str, Any], arrays: Mapping[str, Array], **fields: Any
    ) -> Self:
        """Invert `to_arrays`. `fields` holds the constructor's other arguments."""

    @property
    def _nms(self) -> NmsSettings:
        return NmsSettings(self.nms_threshold, Overlap.SMALLER)

    def _suppress(self, candidates: Detections, nms: NmsSettings, image_size: Size) -> Detections:
        """Apply non-maximum suppression, and return the retained boxes by descending score."""
        return suppress_and_vote(candidates, nms)

    def _complete_detections(self, pyramid: Pyramid, detections: Detections) -> Detections:
        """Add whatever is too expensive to compute for every candidate, such as part boxes."""
        return detections

    @property
    def aspect(self) -> float | None:
        """Width over height of the detections; None if it varies."""
        if self.rescorer is None or self.rescorer.preserves_aspect:
            return self.candidate_aspect
        return None

    @property
    def format_version(self) -> int:
        """The oldest version of model files that can hold this model."""
        if self.rescorer is not None:
            return max(self.rescorer.format_version, 2)
        return 1 if self.probability_calibration is None else 2

    def to_exact(self) -> Self:
        """Return a copy whose pyramid has no approximated level."""
        return replace(self, spec=self.spec.to_exact())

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
        """Return a copy of the model with other options.

        Parameters
        ----------
        threshold : float or "none", optional
            Keep boxes that score above it; "none" keeps all. By default, the model's own.
        calibration : float, default 0
            Above 0 the cascade accepts more windows, which raises recall and takes longer.
        exact : bool, default False
            Compute every pyramid level, and approximate none.
        min_height, max_height : float, optional
            The range of object heights to search, in pixels. By default, the model's own.
        min_probability : float, optional
            Keep boxes with at least this probability, in place of the model's own threshold.
            If `threshold` is also given, a box must pass both.

        Returns
        -------
        Detector

        Examples
        --------
        >>> model = fastpyr.load_model().configured(threshold="none", min_height=50)
        """
        if not isfinite(calibration):
            raise InputError(f"calibration must be a finite number; got {calibration}")
        for name, height in ("min_height", min_height), ("max_height", max_height):
            if height is not None and not 0 < height < inf:
                raise InputError(f"{name} must be a positive number of pixels; got {height}")
        if min_height and max_height and min_height > max_height:
            raise InputError(f"min_height {min_height} is above max_height {max_height}")
        model = self.apply_calibration(calibration) if calibration else self
        if threshold == "none":
            model = replace(model, threshold=-inf)
        elif threshold is not None:
            if isinstance(threshold, str) or isnan(threshold):
                raise InputError(f"threshold must be a number or 'none'; got {threshold!r}")
            model = replace(model, threshold=float(threshold))
        if min_probability is not None:
            min_score = model._convert_probability_to_score(min_probability)
            if threshold is not None:
                min_score = max(min_score, model.threshold)
            model = replace(model, threshold=min_score)
        model = replace(
            model,
            min_height=min_height or self.min_height,
            max_height=max_height or self.max_height,
        )
        _ = model.level_range  # raises InputError for heights that the model cannot search
        return model.to_exact() if exact else model

    def _convert_probability_to_score(self, probability: float) -> float:
        if not 0 <= probability < 1:
            raise InputError(f"min_probability must be in [0, 1); got {probability!r}")
        if self.probability_calibration is None:
            raise InputError(
                "min_probability needs a model with a probability calibration, and the model of "
                f"{self.label!r} has none; use threshold"
            )
        return self.probability_calibration.compute_threshold(probability)

    def scan(self, pyramid: Pyramid) -> Detections:
        """Detect objects in a pyramid that has the model's `spec` and covers its levels.

        Parameters
        ----------
        pyramid : Pyramid
            A model with a rescorer also reads the pyramid's pixels.

        Returns
        -------
        Detections
        """
        return self.finish_scan(pyramid, self.find_candidates(pyramid))

    def finish_scan(self, pyramid: Pyramid, candidates: Detections) -> Detections:
        """Rescore, suppress and threshold the result of `find_candidates`."""
        detections = candidates
        nms = self._nms
        if self.rescorer is not None:
            settings = ScanSettings(nms, self.score_std, self.threshold)
            detections = self.rescorer.rescore(detections, pyramid.get_image, settings)
            nms = self.rescorer.adjust_nms(nms)
        detections = self._suppress(detections, nms, pyramid.size)
        detections = detections.select_above(self.threshold)
        if self.probability_calibration is not None:
            probability = self.probability_calibration.compute_probabilities(detections.scores)
            detections = detections.with_probability(probability)
        return self._complete_detections(pyramid, detections)

    def detect(self, rgb: UInt8Array) -> Detections:
        """Detect objects in one image.

        Parameters
        ----------
        rgb : numpy.ndarray of uint8, shape (height, width, 3)
            The image, in RGB order.

        Returns
        -------
        Detections
            The boxes that score above `threshold`, after non-maximum suppression.

        Examples
        --------
        >>> fastpyr.load_model().detect(fastpyr.read_image("photo.jpg")).to_pandas()
        """
        return self.scan(Pyramid.from_image(rgb, self.spec, self.level_range))

    def detect_file(self, source: str | os.PathLike[str] | bytes) -> Detections:
        """Detect objects in an image file, with exactly the result that a job gives for it.

        Only what the model reads is decoded, which for most models is a JPEG at half size. The
        scores can then differ slightly from those of `detect` on the full image.

        Parameters
        ----------
        source : str, os.PathLike or bytes
            The file's path or URL, or its content.

        Returns
        -------
        Detections

        Raises
        ------
        InputError
            If the file is missing, truncated, over a size limit, or not an image.

        Examples
        --------
        >>> fastpyr.load_model().detect_file("photo.jpg").to_pandas()
        """
        image = _get_file_access().load_image(source, self.spec.reads_planes)
        return self.scan(Pyramid.from_image(image, self.spec, self.level_range))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, with its current options, to a file that `fastpyr.load_model` reads.

        Parameters
        ----------
        path : str or os.PathLike
            A local path or a URL. An existing file is replaced only if it is a model file.

        Examples
        --------
        >>> fastpyr.load_model().configured(min_height=50).save("pedestrian-from-50.npz")
        """
        _get_file_access().save_model(self, path)
