"""Kernels under other compile settings."""

import json

import pytest
from numba.core.codegen import get_host_cpu_features

from tests.helpers import all_kernels
from tests.helpers.processes import run_python

requires_avx2 = pytest.mark.skipif(
    "+avx2" not in get_host_cpu_features(), reason="this CPU cannot run code for the others"
)


def compute_digest(**environment):
    process = run_python("-m", "tests.helpers.kernel_exercise", **environment)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def native_digest():
    return compute_digest()


def test_loads_and_stores_are_in_bounds(native_digest):
    assert compute_digest(NUMBA_BOUNDSCHECK="1") == native_digest


def test_bounds_check_covers_last_lane():
    code = (
        "import numba, numpy as np; from fastpyr.core.kernels.simd import *;"
        "numba.njit(lambda a: store(a, (0, 1), load(a, (0, 0))))(np.zeros((2, LANES), 'f'))"
    )
    assert "IndexError" in run_python("-c", code, NUMBA_BOUNDSCHECK="1").stderr


@requires_avx2
def test_avx2_kernels_give_native_results(native_digest):
    features = "+avx,+avx2,+fma,+bmi,+bmi2"
    assert compute_digest(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=features) == native_digest


@requires_avx2
def test_portable_kernels_give_native_results_and_compile_for_aarch64(native_digest):
    process = run_python(
        "-m", "tests.helpers.aarch64", NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="+sse2"
    )
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    statuses = report["statuses"]
    assert "fastpyr.core.channels.acf._compute_cells" in statuses
    assert statuses == dict.fromkeys(statuses, "compiled")
    assert report["exercise_digest"] == native_digest
    assert report["digests"] == all_kernels.compute_digests()
