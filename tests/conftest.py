import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# No deadline: an example may be the one that compiles a kernel.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def absent(reason):
    """Skip a test whose requirement is missing. In CI, which has them all, fail it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def data():
    if os.environ.get("FASTPYR_DATA") == "":  # as on a hosted CI runner
        pytest.skip("FASTPYR_DATA is empty")
    default = Path(__file__).parents[2] / "shared" / "data"
    directory = Path(os.environ.get("FASTPYR_DATA", default))
    if not directory.is_dir():
        absent(f"no test data in {directory}; set FASTPYR_DATA")
    return directory


@pytest.fixture(scope="session")
def acf_inria(data):
    return data / "models" / "acf" / "AcfInriaDetector.mat"


@pytest.fixture(scope="session")
def client():
    """A real two-process cluster on loopback, shared because it takes seconds to start."""
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster, set_as_default=False) as connected,
    ):
        yield connected
