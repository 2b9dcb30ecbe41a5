"""The decorators that compile kernels, and the one set of compile options."""

from collections.abc import Callable
from typing import Any, cast

import numba

from fastpyr.core.kernels.cache import KernelCache
from fastpyr.core.kernels.dependencies import is_core_module

# No fastmath: every CPU must give the same bytes.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_compilation_callbacks: list[Callable[[], None]] = []


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls, without allocation or reference counting."""
    return _compile_with_cache(function, _nrt=False)


def allocating_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls and that allocates arrays."""
    return _compile_with_cache(function)


def inline_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function to inline in kernels. It must not return an array to an allocating one."""
    options = {"_nrt": False, "forceinline": True, "no_cpython_wrapper": True, **_OPTIONS}
    return cast(Function, numba.njit(**options)(function))


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that kernels call. Inlined, its loop would compete for registers."""
    return cast(Function, numba.njit(_nrt=False, no_cpython_wrapper=True, **_OPTIONS)(function))


def inline_overload[Function: Callable[..., Any]](
    stub: Callable[..., Any],
) -> Callable[[Function], Function]:
    """Register a function that maps the argument types of `stub` to an inline implementation."""
    overload = numba.extending.overload(stub, {"_nrt": False, "forceinline": True})
    return cast(Callable[[Function], Function], overload)


def set_compilation_callback(callback: Callable[[], None]) -> None:
    """Call `callback` once, on the next cache miss. It replaces any earlier callback."""
    _compilation_callbacks[:] = [callback]


def _run_compilation_callbacks() -> None:
    while _compilation_callbacks:
        _compilation_callbacks.pop()()


def _compile_with_cache[Function: Callable[..., Any]](
    function: Function, **options: bool
) -> Function:
    dispatcher = numba.njit(**_OPTIONS, **options)(function)
    # The cache key covers the core's source code, but not the values that a closure captures.
    if is_core_module(function.__module__) and function.__closure__ is None:
        dispatcher._cache = KernelCache(function, on_miss=_run_compilation_callbacks)
    return cast(Function, dispatcher)
