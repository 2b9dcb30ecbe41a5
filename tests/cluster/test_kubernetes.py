"""`--cluster kubernetes.yaml`, with the commands of its pods run as local processes."""

import json
from pathlib import Path
from urllib.error import HTTPError

import psutil
import pytest
import yaml
from dask_kubernetes.operator import make_cluster_spec
from distributed import Client

from fastpyr.cluster.runner import connect
from fastpyr.errors import InputError
from tests.helpers.jobs import encode_value, read_values, run_pixel_job
from tests.helpers.kubernetes import MISSING_IMAGE, serve_kubernetes
from tests.helpers.sources import write_directory

EXAMPLE = Path(__file__).parents[2] / "cluster/deploy/kubernetes.yaml"


@pytest.fixture(scope="module")  # kr8s reads its configuration once
def kubernetes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("kubernetes")
    with serve_kubernetes(directory) as cluster, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("KUBECONFIG", str(directory / "kubeconfig"))
        yield cluster


def write_cluster_file(directory, **settings):
    path = directory / "kubernetes.yaml"
    path.write_text(yaml.dump(yaml.safe_load(EXAMPLE.read_text()) | settings))
    return path


def test_example_runs_job_over_tls_and_is_deleted(kubernetes, tmp_path):
    source = write_directory(tmp_path / "in", {"a.bmp": encode_value(7)})
    with connect(cluster=write_cluster_file(tmp_path, workers=1)) as runner:
        run_pixel_job(source, tmp_path / "out", client=runner)
        [worker_address] = runner.open_client().nthreads()
        assert worker_address.startswith("tls://")
        with pytest.raises((OSError, TypeError, RuntimeError), match=r"TLS|ssl"):
            Client(f"tls://127.0.0.1:{kubernetes.comm_port}", timeout=1)

        assert "workers" in json.loads(kubernetes.read_scheduler_route("/api/v1/adaptive_target"))
        for path in "/api/v1/retire_workers", "/json/identity.json":
            with pytest.raises(HTTPError, match="404"):
                kubernetes.read_scheduler_route(path)
        nanny = psutil.Process(kubernetes.processes[-1].pid)
        worker_processes = nanny.children(recursive=True)
    assert read_values(tmp_path / "out") == {"a.bmp": 7}
    assert kubernetes.objects == {}
    assert not psutil.wait_procs(worker_processes, timeout=30)[1]


@pytest.mark.parametrize("is_custom", [False, True])
def test_each_job_has_own_name_and_failed_cluster_is_deleted(kubernetes, tmp_path, is_custom):
    settings = {"image": MISSING_IMAGE}
    if is_custom:
        settings = {"custom_cluster_spec": make_cluster_spec("fastpyr", MISSING_IMAGE)}
    for _ in range(2):
        with (
            pytest.raises(InputError, match="image missing is in ImagePullBackOff"),
            connect(cluster=write_cluster_file(tmp_path, **settings)) as runner,
        ):
            runner.scale_out()
        assert kubernetes.objects == {}
    names = kubernetes.created_names
    assert len(set(names)) == len(names)
    assert all(name.startswith("fastpyr-") for name in names)
