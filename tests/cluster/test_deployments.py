"""Jobs on real deployments, which must all give the same output."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import psutil
import pytest
import yaml
from distributed import LocalCluster, Security

import fastpyr
from fastpyr.cluster.deployments import read_deployment, start_deployment
from fastpyr.errors import InputError
from fastpyr.storage.results.detections import Results
from tests.conftest import absent
from tests.helpers import servers
from tests.helpers.servers import (
    LOOPBACK,
    LOOPBACK_ARGUMENTS,
    SCRIPTS_DIRECTORY,
    run_process,
    wait_until,
)
from tests.helpers.sources import draw_people, read_result_table, write_directory, write_tar

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "cluster" / "deploy"
MODEL = "pedestrian-fast"
AS_UNKNOWN_USER = "unshare", "--map-user=54321"  # no passwd entry, as with `docker run --user`


@pytest.fixture(scope="module")
def photos():
    """Return more images than a job processes without a cluster."""
    scenes = draw_people(10)
    return {f"{copy}/{name}": content for name, content in scenes.items() for copy in range(7)}


@pytest.fixture(scope="module")
def source(photos, tmp_path_factory):
    return write_directory(tmp_path_factory.mktemp("photos"), photos)


@pytest.fixture(scope="module")
def expected(source, client, tmp_path_factory):
    output = tmp_path_factory.mktemp("expected")
    fastpyr.detect(source, output, model=MODEL, client=client)
    assert len(read_result_table(output)) > 20
    return read_result_table(output)


@pytest.fixture
def command(source, tmp_path):
    return [
        SCRIPTS_DIRECTORY / "fastpyr",
        "detect",
        source,
        "--model",
        MODEL,
        "-o",
        tmp_path / "out",
    ]


def run_command(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=400, **options)


def assert_succeeded(process, output, expected):
    assert process.returncode == 0, process.stderr
    pd.testing.assert_frame_equal(read_result_table(output), expected, check_exact=True)


def require_namespaces(*flags):
    if run_command("unshare", *flags, "true").returncode:
        absent("this user may not create namespaces")


def test_tls_scheduler_with_late_worker(command, expected, tmp_path):
    keys = Security.temporary()
    (tmp_path / "cert").write_text(keys.tls_ca_file)
    (tmp_path / "key").write_text(keys.tls_client_key)
    pair = {"cert": str(tmp_path / "cert"), "key": str(tmp_path / "key")}
    tls = {"ca-file": pair["cert"]} | dict.fromkeys(("client", "worker", "scheduler"), pair)
    settings = {"distributed": {"comm": {"require-encryption": True, "tls": tls}}}
    (tmp_path / "dask.yaml").write_text(yaml.dump(settings))
    env = os.environ | {"DASK_CONFIG": str(tmp_path / "dask.yaml")}
    [port] = servers.find_free_ports(1)
    address, log = f"tls://127.0.0.1:{port}", tmp_path / "log"
    with ExitStack() as stack:
        scheduler = SCRIPTS_DIRECTORY / "dask", "scheduler", "--protocol", "tls", "--port", port
        stack.enter_context(run_process(*scheduler, *LOOPBACK_ARGUMENTS, env=env))
        errors = stack.enter_context(log.open("w"))
        job = stack.enter_context(
            run_process(*command, "--scheduler", address, env=env, stderr=errors)
        )
        wait_until(lambda: "Waiting for a worker" in log.read_text())
        stack.enter_context(
            run_process(
                SCRIPTS_DIRECTORY / "dask",
                "worker",
                address,
                "--no-nanny",
                *LOOPBACK_ARGUMENTS,
                env=env,
            )
        )
        assert job.wait(200) == 0
    pd.testing.assert_frame_equal(read_result_table(tmp_path / "out"), expected, check_exact=True)


@pytest.mark.parametrize("hidden", ["source", "output"])
def test_worker_without_shared_storage_is_rejected_before_start(hidden, source, tmp_path):
    require_namespaces("-rm")
    output = tmp_path / "out"
    output.mkdir()
    with LocalCluster(n_workers=0, **LOOPBACK) as cluster:
        hide = "unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"'
        worker = (
            SCRIPTS_DIRECTORY / "dask",
            "worker",
            cluster.scheduler_address,
            "--no-nanny",
            *LOOPBACK_ARGUMENTS,
        )
        with (
            run_process(*hide, source if hidden == "source" else output, *worker),
            pytest.raises(InputError, match=r"does not see .* storage that all workers share"),
        ):
            fastpyr.detect(source, output, model=MODEL, scheduler=cluster.scheduler_address)
    assert not (output / "images").exists()


def test_worker_without_fastpyr_is_named(source, tmp_path):
    preload = "--preload", "import sys; sys.modules['fastpyr'] = None"
    with (
        LocalCluster(n_workers=0, **LOOPBACK) as cluster,
        run_process(
            SCRIPTS_DIRECTORY / "dask",
            "worker",
            cluster.scheduler_address,
            "--no-nanny",
            *LOOPBACK_ARGUMENTS,
            *preload,
        ),
        pytest.raises(InputError, match="fastpyr is not installed on tcp://"),
    ):
        fastpyr.detect(source, tmp_path, model=MODEL, scheduler=cluster.scheduler_address)


def test_sources_and_results_on_s3(photos, expected, tmp_path):
    with servers.use_s3_bucket(tmp_path) as bucket:
        subset = {name: content for name, content in photos.items() if name < "3"}
        bucket.pipe({f"bucket/in/{name}": content for name, content in subset.items()})
        bucket.pipe("bucket/in/list.txt", "\n".join(subset).encode())
        bucket.put(str(write_tar(tmp_path / "all.tar", subset)), "bucket/all.tar")
        for index, source in enumerate(["in", "in/*/*.jpg", "in/list.txt", "all.tar"]):
            locations = f"s3://bucket/{source}", f"s3://bucket/output{index}"
            assert fastpyr.detect(*locations, model=MODEL).processed == 30
            assert fastpyr.detect(*locations, model=MODEL).processed == 0
            detections = Results(locations[1]).read_detections().sort_by("image").to_pandas()
            pd.testing.assert_frame_equal(
                detections, expected[expected.image < "3"], check_exact=True
            )
        bucket.pipe(f"bucket/in/{min(subset)}", subset[max(subset)])
        locations = "s3://bucket/in", "s3://bucket/output0"
        assert fastpyr.detect(*locations, model=MODEL).processed == 1
        assert (
            fastpyr.detect(*locations, model=MODEL, threshold=1e6, overwrite=True).processed == 30
        )
        assert len(Results(locations[1]).read_detections()) == 0
        detect = (
            SCRIPTS_DIRECTORY / "fastpyr",
            "detect",
            locations[0],
            "-o",
            locations[1],
            "--model",
            MODEL,
        )
        refused = run_command(*detect, env=os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong"})
        assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)


def test_slurm_from_cluster_file(command, expected, tmp_path):
    if not shutil.which("slurmctld") or os.geteuid():
        absent("no SLURM, or not root; see .ci/install-slurm")
    private = "--net", "--pid", "--kill-child", "--mount-proc"
    require_namespaces(*private)
    settings = yaml.safe_load((DEPLOY / "slurm.yaml").read_text())
    settings |= {"workers": 1, "cores": 1, "processes": 1, "memory": "2GB", "interface": "lo"}
    (tmp_path / "slurm.yaml").write_text(yaml.dump(settings))
    slurm = "unshare", *private, Path(__file__).with_name("one-node-slurm"), tmp_path
    assert_succeeded(
        run_command(*slurm, *command, "--cluster", "slurm.yaml"), tmp_path / "out", expected
    )
    assert any("tls://" in log.read_text() for log in tmp_path.glob("slurm-*.out"))
    assert not list(tmp_path.glob(".fastpyr-keys-*"))


def test_sigint_leaves_resumable_output(command, expected, client, tmp_path):
    pipes = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with run_process(*command, "--shard-size", 1, "--workers", 2, **pipes) as job:
        wait_until(lambda: any((tmp_path / "out/_job/commits").glob("*.json")))
        workers = psutil.Process(job.pid).children(recursive=True)
        local_ips = [
            connection.laddr.ip
            for process in [*workers, psutil.Process(job.pid)]
            for connection in process.net_connections()
        ]
        os.killpg(job.pid, signal.SIGINT)  # as a terminal does
        errors = job.communicate(timeout=60)[1]
    assert set(local_ips) == {"127.0.0.1"}
    assert (job.returncode, errors.strip()) == (
        130,
        "Stopped. To resume a job, run it again without --overwrite.",
    )
    with pytest.raises(InputError, match="unfinished"):
        Results(tmp_path / "out")
    assert fastpyr.detect(command[2], command[-1], model=command[4], client=client).processed < 70
    pd.testing.assert_frame_equal(read_result_table(tmp_path / "out"), expected, check_exact=True)


def test_workers_share_empty_kernel_cache_without_main_guard(tmp_path):
    (tmp_path / "script.py").write_text("""
import os, pathlib, time
import numpy as np
from fastpyr.cluster.runner import connect
from fastpyr.core.boxes.nms import apply_nms

def work(shard, heartbeat):
    pathlib.Path(f"{os.getpid()}.ready").touch()
    while len(list(pathlib.Path().glob("*.ready"))) < 6:
        time.sleep(0.05)
    return apply_nms(np.array([[0, 0, 9, 9], [1, 1, 9, 9], [20, 0, 9, 9]]), 0.5).tolist()

with connect(workers=6) as runner:
    runner.scale_out()
    print([result for _, result in runner.run(work, range(6))])
""")
    env = os.environ | {"FASTPYR_CACHE_DIR": str(tmp_path / "cache")}
    process = run_command(sys.executable, "script.py", cwd=tmp_path, env=env)
    assert (process.stdout, process.stderr) == (f"{[[0, 2]] * 6}\n", "")
    assert len(list((tmp_path / "cache" / "kernels").iterdir())) == 1


def test_read_only_install_without_home(command, expected, tmp_path):
    require_namespaces("-rm")
    read_only = "unshare", "-rm", "sh", "-c", 'mount -o bind,ro "$0" "$0" && exec "$@"', ROOT
    env = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    env["TMPDIR"] = str(tmp_path)  # or the fallback kernel cache of an earlier run is loaded
    command[2] /= "0"
    process = run_command(*read_only, *AS_UNKNOWN_USER, *command, env=env, cwd=ROOT.anchor)
    assert process.stderr.count("Compiling") == 1
    subset = expected[expected.image < "1"]
    assert_succeeded(process, tmp_path / "out", subset.assign(image=subset.image.str[2:]))


def test_local_cluster_starts_for_user_without_home():
    require_namespaces(*AS_UNKNOWN_USER[1:])
    script = """
from fastpyr.cluster.runner import connect
with connect(workers=1) as runner:
    runner.scale_out()
    print(list(runner.run(lambda shard, heartbeat: -shard, [1])))
"""
    env = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    process = run_command(*AS_UNKNOWN_USER, sys.executable, "-c", script, env=env)
    assert (process.stdout, process.stderr) == ("[(1, -1)]\n", "")


def test_injected_faults_do_not_change_output(data):
    if not shutil.which("weed"):
        absent("no S3 server; see .ci/install-seaweedfs")
    require_namespaces("-rm")
    process = run_command(sys.executable, "-m", "benchmarks.faults", "--kills", "10", cwd=ROOT)
    assert process.returncode == 0, process.stderr
    assert "| mine |" in process.stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("type: cloud", "needs a `type`"),
        ("- slurm", "needs a `type`"),
        ("type: slurm", "needs `workers`"),
        ("type: slurm\nworkers: {minimum: 3, maximum: 2}", "needs `workers`"),
        ("type: slurm\nworkers: 1\nmemory: 1GB", "cannot start .* cores"),
        ("{type: pbs, workers: 1, cores: 1, memory: 1GB, interface: lo}", "cannot start .*qsub"),
        ("type: [", "not valid YAML"),
        pytest.param("[" * 5000, "not valid YAML", id="nested"),
    ],
)
def test_invalid_cluster_file_is_rejected(text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cluster.yaml").write_text(text)
    with pytest.raises(InputError, match=message), ExitStack() as resources:
        start_deployment(str(tmp_path / "cluster.yaml"), resources)


def test_example_cluster_files_are_valid():
    for kind in "slurm", "kubernetes":
        assert read_deployment(str(DEPLOY / f"{kind}.yaml"))[:2] == (kind, 256)


def test_unquoted_walltime_is_a_string(tmp_path):
    (tmp_path / "cluster.yaml").write_text("type: slurm\nworkers: 4\nwalltime: 12:00:00")
    assert read_deployment(str(tmp_path / "cluster.yaml"))[2] == {"walltime": "12:00:00"}
