"""A user's function as a channel type.

A model or store records the function's name and a digest of its output on a fixed probe image,
never its code. The function is looked up among those that this process has passed to `channel`.
"""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import isfinite
from typing import Any, ClassVar, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from fastpyr.core.channels.base import Channel
from fastpyr.core.channels.colors import RgbInputChannels
from fastpyr.core.channels.pooling import plan_pooling, pool_rows
from fastpyr.core.common.arrays import Float32Array, Float64Array, Size, UInt16Array
from fastpyr.core.kernels.scratch import ScratchKey, get_scratch
from fastpyr.errors import InputError

type PixelFunction = Callable[[Float32Array], ArrayLike]

MAX_CHANNELS = 256
_MAX_BOUND = 1e12  # far below the overflow of float32
_RANGE_TOLERANCE = 1e-4  # as a fraction of high - low
_PROBE_HEIGHT = 48
_PROBE_WIDTH = 64
_VALUES_KEY = ScratchKey()

user_channel_types: dict[str, FunctionChannels] = {}


@dataclass(frozen=True)
class FunctionChannels(RgbInputChannels):
    """The channel type that `channel` returns. Its channels share one range and one lambda."""

    name: ClassVar[str] = "function"

    function_name: str
    channel_count: int
    low: float
    high: float
    radius: int | None
    digest: str
    function: PixelFunction | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w-]*", self.function_name):
            raise InputError(
                f"name must consist of letters, digits, '_' and '-'; got {self.function_name!r}"
            )
        if not -_MAX_BOUND <= self.low < self.high <= _MAX_BOUND:
            limits = f"-{_MAX_BOUND:g} <= low < high <= {_MAX_BOUND:g}"
            raise self._build_error(f"needs {limits}; got low={self.low} and high={self.high}")
        if self.radius is not None and not (isinstance(self.radius, int) and self.radius >= 0):
            raise self._build_error(f"needs an integer radius >= 0, or None; got {self.radius!r}")
        if not 1 <= self.channel_count <= MAX_CHANNELS:
            raise self._build_error(
                f"has {self.channel_count} channels; expected 1 to {MAX_CHANNELS}"
            )

    def __str__(self) -> str:
        return self.function_name

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the function too: a loaded model has none, and workers cannot look it up."""
        return self.from_dict, (self.to_dict(), self._find_function())

    @cached_property
    def channels(self) -> tuple[Channel, ...]:
        names = [self.function_name]
        if self.channel_count > 1:
            names = [f"{self.function_name}_{index}" for index in range(self.channel_count)]
        return tuple(Channel(name, self.low, self.high, fill_value=None) for name in names)

    def get_halo(self, cell: int) -> int | None:
        return self.radius

    def compute_cells(
        self, planes: Float32Array, size: Size, cell: int, rows: range, cells: UInt16Array
    ) -> None:
        height, width = size
        top, bottom = rows.start * cell, rows.stop * cell
        halo = height if self.radius is None else self.radius
        input_rows = np.arange(max(top - halo, 0), min(bottom + halo, height))
        image = np.empty((len(input_rows), width, 3), np.float32)
        for plane in range(3):  # resampling can overshoot by a rounding error
            image[:, :, plane] = planes[input_rows % len(planes), plane, :width].clip(0, 255) / 255
        values = self.evaluate_function(image)[top - input_rows[0] : bottom - input_rows[0]]
        if values.shape[2] != self.channel_count:
            raise self._build_error(
                f"returned {values.shape[2]} channels, but {self.channel_count} on its first call"
            )
        ring = get_scratch(_VALUES_KEY, (bottom - top, self.channel_count, planes.shape[2]))
        ring[np.arange(top, bottom) % len(ring), :, :width] = values.transpose(0, 2, 1)
        pool_rows(ring, plan_pooling(self, size, cell), rows.start, rows.stop, cells)

    def evaluate_function(self, image: Float32Array) -> Float32Array:
        """Call the function and return its validated result as (height, width, channel)."""
        function = self._require_function()
        height, width, _ = image.shape
        try:
            result = function(image)
            values = np.asarray(result)
        except MemoryError:
            raise
        except Exception as error:
            raise self._build_error(f"raised {error!r} on a {width}x{height} image") from error
        if values.dtype.kind not in "biuf":
            actual = values.dtype if values.ndim else type(result).__name__
            raise self._build_error(f"must return an array of real numbers; it returned {actual}")
        if values.shape[:2] != (height, width) or values.ndim > 3 or not values.size:
            raise self._build_error(
                f"returned shape {values.shape} for an image of shape {image.shape}; it must "
                f"return ({height}, {width}) or ({height}, {width}, channels)"
            )
        self._check_range(float(values.min()), float(values.max()))
        return np.atleast_3d(values).astype(np.float32, copy=False)

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "title": self.function_name,
            "count": self.channel_count,
            "low": self.low,
            "high": self.high,
            "radius": self.radius,
            "digest": self.digest,
        }

    @classmethod
    def from_dict(cls, record: Mapping[str, Any], function: PixelFunction | None = None) -> Self:
        return cls(
            function_name=record["title"],
            channel_count=record["count"],
            low=record["low"],
            high=record["high"],
            radius=record["radius"],
            digest=record["digest"],
            function=function,
        )

    def _check_range(self, min_value: float, max_value: float) -> None:
        if not (isfinite(min_value) and isfinite(max_value)):
            raise self._build_error("returned values that are not finite")
        tolerance = _RANGE_TOLERANCE * (self.high - self.low)
        if min_value < self.low - tolerance or max_value > self.high + tolerance:
            raise self._build_error(
                f"returned values from {min_value:.4g} to {max_value:.4g}, outside its declared "
                f"range of {self.low:g} to {self.high:g}; widen low and high, or clip the values"
            )

    def _check_radius(self, probe_values: Float32Array) -> None:
        """Raise if splitting the probe into two bands changes a value by a quantization step."""
        split = _PROBE_HEIGHT // 2
        if self.radius is None or self.radius >= split:
            return
        upper = self.evaluate_function(_build_probe()[: split + self.radius])[:split]
        lower = self.evaluate_function(_build_probe()[split - self.radius :])[self.radius :]
        step = (self.high - self.low) / 255
        if abs(np.concatenate([upper, lower]) - probe_values).max() > step:
            raise self._build_error(
                f"depends on pixels more than radius={self.radius} rows away, or on the position "
                "in the image; increase radius, or omit it"
            )

    def _find_function(self) -> PixelFunction | None:
        if self.function is not None:
            return self.function
        registered = user_channel_types.get(self.function_name)
        return registered.function if registered is not None and registered == self else None

    def _require_function(self) -> PixelFunction:
        function = self._find_function()
        if function is None:
            raise self._build_error(
                f"is required, with low={self.low:g}, high={self.high:g} and radius={self.radius}, "
                "and must return the same values as when this model or store was created. Define "
                "it with fastpyr.channel, or start with `fastpyr --import FILE.py`"
            )
        return function

    def _build_error(self, problem: str) -> InputError:
        return InputError(f"the channel function {self.function_name!r} {problem}")


@overload
def channel(
    function: PixelFunction,
    /,
    *,
    low: float = 0.0,
    high: float = 1.0,
    name: str | None = None,
    radius: int | None = None,
) -> FunctionChannels: ...
@overload
def channel(
    *, low: float = 0.0, high: float = 1.0, name: str | None = None, radius: int | None = None
) -> Callable[[PixelFunction], FunctionChannels]: ...
def channel(
    function: PixelFunction | None = None,
    /,
    *,
    low: float = 0.0,
    high: float = 1.0,
    name: str | None = None,
    radius: int | None = None,
) -> FunctionChannels | Callable[[PixelFunction], FunctionChannels]:
    """Create a channel type from a function of an image. Also usable as a decorator.

    Parameters
    ----------
    function : callable, optional
        Maps a float32 RGB image in [0, 1], of shape (height, width, 3), to values of shape
        (height, width) or (height, width, channels). It is called at once on a probe image.
    low, high : float, default 0 and 1
        The range of the values, which is quantized to 256 steps.
    name : str, optional
        The name in `channels=` options, models and stores. Defaults to the function's name.
    radius : int, optional
        The maximum distance, in rows, at which a pixel affects a value. With a radius, large
        images are processed in bands; without one, the function receives each image whole.

    Returns
    -------
    ChannelType
        A value for the `channels` option of `pyramid`, `scaling`, `cache` and `train`. Without
        `function`, a decorator that returns one.

    Examples
    --------
    >>> @fastpyr.channel(radius=0)
    ... def redness(rgb):
    ...     return np.clip(rgb[..., 0] - rgb[..., 1:].mean(axis=2), 0, 1)
    >>> pyramid = fastpyr.pyramid(image, channels=["acf", redness], exact=True)
    """
    if function is None:
        return partial(channel, low=low, high=high, name=name, radius=radius)
    name = name or str(getattr(function, "__name__", function))
    unprobed = FunctionChannels(name, 1, float(low), float(high), radius, "", function)
    values = unprobed.evaluate_function(_build_probe())
    digest = _compute_digest((values.astype(float) - low) / (high - low))
    channel_type = replace(unprobed, channel_count=values.shape[2], digest=digest)
    channel_type._check_radius(values)
    user_channel_types[name] = channel_type
    return channel_type


def _build_probe() -> Float32Array:
    """Return color ramps with weak noise, a bright patch and a dark patch."""
    shape = (_PROBE_HEIGHT, _PROBE_WIDTH, 3)
    noise_bytes = hashlib.shake_128().digest(_PROBE_HEIGHT * _PROBE_WIDTH * 3)
    noise = np.frombuffer(noise_bytes, np.uint8).reshape(shape)
    y, x = np.indices(shape[:2])
    pixels = np.dstack([2 * x, 3 * y, 128 - x - y]) + noise // 8 + 32
    pixels[8:20, 10:30] += 48
    pixels[28:40, 36:52] //= 4
    return np.asarray(pixels / 255, np.float32)


def _compute_digest(normalized_values: Float64Array) -> str:
    """Hash rounded moments, because the last bits of NumPy's results depend on the CPU."""
    row_weights = np.linspace(0, 1, _PROBE_HEIGHT)
    column_weights = np.linspace(1, 0, _PROBE_WIDTH) ** 2
    means = np.mean(normalized_values, axis=(0, 1))
    weighted_sums = np.einsum("y,x,yxc", row_weights, column_weights, normalized_values)
    moments = np.array([means, weighted_sums / (_PROBE_HEIGHT * _PROBE_WIDTH)])
    return hashlib.sha256(np.rint(moments * 1e4).astype("<i8").tobytes()).hexdigest()[:12]
