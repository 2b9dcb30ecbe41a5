"""Aliases for common array types."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type UInt8Array = NDArray[np.uint8]
type UInt16Array = NDArray[np.uint16]
type Int32Array = NDArray[np.int32]
type Float32Array = NDArray[np.float32]
type Float64Array = NDArray[np.float64]
type Size = tuple[int, int]  # height, width
