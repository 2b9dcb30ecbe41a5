"""Thread-local buffers that are reused from image to image, because page faults are slow."""

import ctypes
import threading
from collections.abc import Callable, Hashable
from functools import wraps
from math import prod
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from fastpyr.core.common.arrays import Array

_CACHE_LINE_BYTES = 64
_MAX_CACHED_VIEWS = 4096


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike, zeroed: bool = True) -> Array:
    """Allocate an array that starts on a cache line."""
    allocate = np.zeros if zeroed else np.empty
    memory = allocate(prod(shape) * np.dtype(dtype).itemsize + _CACHE_LINE_BYTES, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # `memory.ctypes` is slow
    return np.ndarray(shape, dtype, memory.data, -address % _CACHE_LINE_BYTES)


class ScratchKey:
    """Identifies one scratch buffer. Keys compare by identity, so two modules cannot collide."""

    __slots__ = ()


class _Pool(threading.local):
    def __init__(self) -> None:
        self.buffers: dict[object, Array] = {}
        self.views: dict[object, Any] = {}  # creating a view costs more than a small kernel call


_pool = _Pool()


def _cache_view(key: object, view: object) -> None:
    if len(_pool.views) >= _MAX_CACHED_VIEWS:
        _pool.views.clear()
    _pool.views[key] = view


def get_scratch(key: ScratchKey, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
    """Return this thread's aligned buffer for `key`. It holds zeros or its previous contents."""
    views = _pool.views
    view: Array | None = views.get((key, shape, dtype))
    if view is None:
        size = prod(shape)
        buffer = _pool.buffers.get((key, dtype))
        if buffer is None or len(buffer) < size:
            buffer = _pool.buffers[key, dtype] = allocate_aligned((size + size // 4,), dtype)
            views.clear()
        view = buffer[:size].reshape(shape)
        _cache_view((key, shape, dtype), view)
    return view


def memoize_with_scratch[Function: Callable[..., Any]](function: Function) -> Function:
    """Memoize a function that returns scratch views: per thread, until a buffer is reallocated."""

    @wraps(function)
    def call_memoized(*arguments: Hashable) -> Any:
        result = _pool.views.get((function, arguments))
        if result is None:
            result = function(*arguments)
            _cache_view((function, arguments), result)
        return result

    return cast(Function, call_memoized)
