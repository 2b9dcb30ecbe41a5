"""Runs every kernel, compiles its LLVM IR for AArch64, and prints a report as JSON.

Run it with no x86 extensions in NUMBA_CPU_FEATURES. The primitives then emit the same portable IR
as on AArch64, so Numba's front end need not run again.
"""

import json
import pkgutil
import re
import runpy
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from pathlib import Path

from llvmlite import binding
from numba.extending import is_jitted

import fastpyr.core
from fastpyr.core.kernels.cache import KernelCache
from tests.helpers.all_kernels import compute_digests

TRIPLE = "aarch64-unknown-linux-gnu"
# x86 instructions, and multiplications that AArch64 may fuse with an addition but x86 does not.
UNPORTABLE_IR = re.compile(r"@llvm\.x86\.\S+| asm |@llvm\.fmuladd|\bfmul (?:fast|contract)")


def discover_kernels():
    """Return the dispatcher of every kernel of the core, by its qualified name."""
    kernels = {}
    for module_info in pkgutil.walk_packages(fastpyr.core.__path__, "fastpyr.core."):
        spec = module_info.module_finder.find_spec(module_info.name)
        # Other modules need not be imported, and some need PyTorch.
        if b"kernels.compilation" not in Path(spec.origin).read_bytes():
            continue
        for value in vars(import_module(module_info.name)).values():
            if isinstance(getattr(value, "_cache", None), KernelCache):
                kernels[f"{value.__module__}.{value.__name__}"] = value
    return kernels


def find_callees(dispatchers):
    """Return the functions that `dispatchers` call, directly or not. Their IR contains them."""
    callees = set()
    pending = list(dispatchers)
    while pending:
        function = pending.pop().py_func
        for value in map(function.__globals__.get, function.__code__.co_names):
            if is_jitted(value) and value not in callees:
                callees.add(value)
                pending.append(value)
    return callees


def compile_for_aarch64(dispatcher, target_machine):
    """Return "compiled", or the reason why the kernel was not."""
    if not dispatcher.overloads:
        return "not called by tests/helpers/all_kernels.py"
    for result in dispatcher.overloads.values():
        module = result.library._get_module_for_linking().clone()  # also if it was cached
        # LLVM's x86 back end has rewritten the reference counting of Numba's runtime in place.
        for function in module.functions:
            if function.name.startswith("llvm.x86.atomic."):
                function.name = function.name.removeprefix("llvm.")
        if match := UNPORTABLE_IR.search(str(module)):
            return f"contains {match[0]}"
        module.triple = TRIPLE
        module.data_layout = str(target_machine.target_data)
        target_machine.emit_object(module)  # LLVM aborts if it cannot select an instruction
    return "compiled"


if __name__ == "__main__":
    with redirect_stdout(StringIO()) as output:
        runpy.run_module("tests.helpers.kernel_exercise", run_name="__main__")
    report = {"exercise_digest": output.getvalue(), "digests": compute_digests()}
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(TRIPLE).create_target_machine(opt=3)
    kernels = discover_kernels()
    # A kernel that is loaded from the cache does not compile its callees separately.
    callees = find_callees(kernel for kernel in kernels.values() if kernel.overloads)
    report["statuses"] = {
        name: compile_for_aarch64(kernel, machine)
        for name, kernel in kernels.items()
        if kernel.overloads or kernel not in callees
    }
    print(json.dumps(report))
