"""Run as a program, this module prints a digest of every descriptor at edge-case sizes."""

import hashlib

import numpy as np
import pytest
from numba.core.codegen import get_host_cpu_features

from fastpyr.core.descriptors.crops import crops
from fastpyr.core.descriptors.flexible import Network
from fastpyr.core.descriptors.hmax import c1
from fastpyr.core.descriptors.hog import fhog, hog
from tests.helpers.processes import run_python


def compute_digest():
    rng = np.random.default_rng(0)
    digest = hashlib.sha256()
    weights = rng.random((3, 5, 7), np.float32)
    pools, afferents = (rng.integers(0, 15, shape, np.int32) for shape in ((3, 7), (21, 2)))
    for height, width, size in (1, 1, 22), (37, 15, 33), (90, 64, 48), (200, 321, 49), (5, 79, 65):
        image = rng.integers(0, 256, (height, width, 3), np.uint8)
        boxes = rng.uniform((-40, -40, 1, 1), (width, height, 4 * size, size), (19, 4))
        windows = crops(image, boxes, size=size)
        network = Network(size * size, pools, weights[:, 0], weights, afferents)
        for values in windows, fhog(image, boxes), hog(windows, 5), c1(windows[:1]):
            digest.update(values)
        digest.update(network.c_layer(windows))
    return digest.hexdigest()


@pytest.mark.parametrize(
    "settings", [{}, {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}]
)
def test_descriptors_are_cpu_independent_and_within_bounds(settings):
    if settings and "+avx2" not in get_host_cpu_features():
        pytest.skip("this CPU cannot run code for the other")
    process = run_python(
        "-m", "tests.core.descriptors.test_other_cpus", NUMBA_BOUNDSCHECK="1", **settings
    )
    assert process.stdout.strip() == compute_digest(), process.stderr


if __name__ == "__main__":
    print(compute_digest())
