"""Jobs on several hosts, with faults, must give exactly a local run's outputs.

    python -m benchmarks.hosts [--short]

The driver, the scheduler, three workers and an S3 server each have a network namespace and files of
their own, and use TLS. The S3 server is killed during each job. A busy worker is also cut off, and
reconnected only after the job has ended. `--short` cuts one off in two of the jobs, and measures no
rates.
"""

import argparse
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest
import s3fs
from distributed import Client

import fastpyr
from benchmarks.common import VGA, print_table
from fastpyr.cluster.runner import connect
from fastpyr.errors import InputError
from fastpyr.flows.scenes import draw_scene
from fastpyr.storage.results.mined_sets import read_mined_set
from tests.helpers.hosts import (
    ADDRESSES,
    HOME,
    ISOLATE,
    SCHEDULER,
    WORKERS,
    Hosts,
    find_missing_requirement,
)
from tests.helpers.job_outputs import read_job_output
from tests.helpers.rings import QUICK_TRAINING_OPTIONS, write_rings
from tests.helpers.servers import wait_until
from tests.helpers.sources import (
    draw_people,
    encode_image,
    read_result_table,
    write_directory,
    write_tar,
)

BUCKET = "s3://bucket"
LOCAL = HOME / "local"  # the inputs and outputs of the local runs
MODEL = HOME / "model.npz"  # like the labels, only the driver has it
OUTPUTS = {"detect": "found", "cache": "store.zarr", "mine": "mined.zarr", "train": "rings.npz"}
TASK_NAMES = {kind: f"fastpyr_{kind}" for kind in OUTPUTS} | {"train": "fastpyr_map"}
SHORT_FORM_CUTS = ("detect", "cache")
OUTAGE_SECONDS = 2.0
MAX_ATTEMPTS = 5  # to stop S3 before a job has finished
JOB_TIMEOUT = 400.0  # seconds
TAR_COUNT, IMAGES_PER_TAR, FILE_COUNT = 6, 400, 600  # for the rates


def write_inputs():
    scenes = draw_people(8)
    photos = {f"{copy}/{name}": content for name, content in scenes.items() for copy in range(2)}
    write_directory(LOCAL / "photos", photos)
    write_tar(LOCAL / "photos/more.tar", scenes)
    write_rings(LOCAL / "rings", 18, seed=0)
    fastpyr.load_model("pedestrian-fast", 0.02).save(MODEL)


def run_job(kind, root, output=None, **cluster):
    """Run one job on the images below `root`. By default, its output is there too."""
    output = output or f"{root}/{OUTPUTS[kind]}"
    if kind == "train":
        options = QUICK_TRAINING_OPTIONS | {"labels": LOCAL / "rings/labels.json"}
        fastpyr.train(f"{root}/rings/images", output, **options, **cluster)
        return
    options = {"model": MODEL, "shard_size": 2, "max_height": 120, **cluster}
    source = f"{root}/photos"
    if kind == "mine":
        source = f"{root}/{OUTPUTS['cache']}"
        options["top"] = 10
    summary = getattr(fastpyr, kind)(source, output, **options)
    assert (summary.images, summary.failed) == (24, 0), summary


def check_driver_files_are_refused(kind):
    with pytest.raises(InputError, match=r"worker\d does not see"):
        run_job(kind, LOCAL, f"{BUCKET}/refused-{kind}", scheduler=SCHEDULER)


def get_running_tasks(client, kind):
    """Return the host of each of the job's tasks that a worker has been given, by key."""
    hosts = {address: host for host, address in ADDRESSES.items()}
    return {
        key: hosts[urlsplit(worker).hostname]
        for worker, keys in client.processing().items()
        for key in keys
        if key.startswith(TASK_NAMES[kind])
    }


def stop_s3_during_job(hosts, client, kind, job):
    """Stop S3 once a task has finished. Return the host of a worker that this stalls, or None."""
    seen_keys = set()
    while not job.done():
        running_keys = get_running_tasks(client, kind).keys()
        seen_keys |= running_keys
        if running_keys and seen_keys - running_keys:
            hosts.stop_s3()
            time.sleep(OUTAGE_SECONDS)
            if stalled_tasks := get_running_tasks(client, kind):
                return min(stalled_tasks.values())
            hosts.start_s3()
        time.sleep(0.03)
    job.result()
    return None


def run_job_with_faults(hosts, client, filesystem, kind, cuts_worker):
    pool = ThreadPoolExecutor(1)  # not joined, so that a hung job cannot block the error
    for _ in range(MAX_ATTEMPTS):
        job = pool.submit(run_job, kind, BUCKET, scheduler=SCHEDULER)
        if host := stop_s3_during_job(hosts, client, kind, job):
            break
        filesystem.rm(f"{BUCKET}/{OUTPUTS[kind]}", recursive=True)
    else:
        raise AssertionError(f"{kind} finished before the fault, {MAX_ATTEMPTS} times")
    if cuts_worker:
        hosts.disconnect_host(host)
    hosts.start_s3()
    job.result(JOB_TIMEOUT)
    if cuts_worker:
        assert not any(ADDRESSES[host] in address for address in client.nthreads())
        hosts.reconnect_host(host)


def check_equal_outputs(filesystem, kind, name):
    copy = HOME / "downloads" / name
    filesystem.get(f"{BUCKET}/{name}", str(copy), recursive=kind != "train")
    expected = read_job_output(kind, LOCAL / name)
    assert read_job_output(kind, copy) == expected, f"{name} differs from the local run's"


def measure_rates(filesystem):
    """Return a row for each source, with the images per second of `detect` locally and on hosts."""
    images = (draw_scene(np.random.default_rng(seed), 3)[0] for seed in range(24))
    scenes = [encode_image(image.resize(VGA), "JPEG", quality=90) for image in images]

    def repeat_scenes(count):
        return {f"{index:04}.jpg": scenes[index % len(scenes)] for index in range(count)}

    write_directory(LOCAL / "rates/files", repeat_scenes(FILE_COUNT))
    (LOCAL / "rates/tars").mkdir()
    for index in range(TAR_COUNT):
        write_tar(LOCAL / f"rates/tars/{index}.tar", repeat_scenes(IMAGES_PER_TAR))
    filesystem.put(str(LOCAL / "rates"), f"{BUCKET}/rates", recursive=True)
    rates = {"tars": [], "files": []}
    for root, cluster in (LOCAL, {"workers": len(WORKERS)}), (BUCKET, {"scheduler": SCHEDULER}):
        with connect(**cluster) as runner:
            runner.scale_out()
            options = {"model": "pedestrian-fast", "client": runner}
            fastpyr.detect(f"{root}/photos", f"{root}/warm-up", shard_size=2, **options)
            for source, source_rates in rates.items():
                summary = fastpyr.detect(f"{root}/rates/{source}", f"{root}/{source}", **options)
                source_rates.append(summary.processed / summary.seconds)
    for source in rates:
        check_equal_outputs(filesystem, "detect", source)
    labels = {"tars": f"{TAR_COUNT * IMAGES_PER_TAR:,} in tars", "files": f"{FILE_COUNT} files"}
    return [
        [labels[source], f"{local:.0f}", f"{remote:.0f}", f"{remote / local:.2f}"]
        for source, (local, remote) in rates.items()
    ]


def run_benchmark(hosts, is_short):
    hosts.start_servers()
    write_inputs()
    hosts.start_s3()
    filesystem = s3fs.S3FileSystem(use_listings_cache=False)
    filesystem.call_s3("create_bucket", Bucket="bucket")
    wait_until(lambda: filesystem.pipe_file("bucket/.ready", b"ready"))
    for directory in "photos", "rings/images":
        filesystem.put(str(LOCAL / directory), f"{BUCKET}/{directory}", recursive=True)
    for kind in OUTPUTS:
        run_job(kind, LOCAL)
    assert len(read_result_table(LOCAL / OUTPUTS["detect"]))
    assert len(read_mined_set(LOCAL / OUTPUTS["mine"]).negatives)
    hosts.copy_kernel_cache()  # the local runs have filled it
    with Client(SCHEDULER, set_as_default=False) as client:
        client.wait_for_workers(len(WORKERS), JOB_TIMEOUT)
        for kind in "detect", "train":
            check_driver_files_are_refused(kind)
        fault_rows = []
        for kind in OUTPUTS:
            cuts_worker = kind in SHORT_FORM_CUTS or not is_short
            start_time = time.monotonic()
            run_job_with_faults(hosts, client, filesystem, kind, cuts_worker)
            faults = "S3 outage, worker cut off" if cuts_worker else "S3 outage"
            fault_rows.append([kind, faults, f"{time.monotonic() - start_time:.0f}"])
        # A worker joins again only when its old process, with any late write, has ended.
        client.wait_for_workers(len(WORKERS), JOB_TIMEOUT)
    for kind, name in OUTPUTS.items():
        check_equal_outputs(filesystem, kind, name)
    print_table(["job, equal to a local run", "faults", "seconds"], fault_rows)
    if not is_short:
        rows = measure_rates(filesystem)
        print_table(["640x480 JPEGs", "local, images/s", "on hosts, images/s", "ratio"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true")
    parser.add_argument("--private", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.private:
        if reason := find_missing_requirement():
            sys.exit(reason)
        command = sys.executable, "-m", "benchmarks.hosts", "--private", *sys.argv[1:]
        os.execvp(ISOLATE[0], [*ISOLATE, *command])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # process 1 would ignore it
    hosts = Hosts()
    try:
        run_benchmark(hosts, options.short)
    except BaseException as error:
        print(hosts.format_logs(), file=sys.stderr)
        sys.excepthook(type(error), error, error.__traceback__)
        os._exit(1)  # without waiting for a job's thread


if __name__ == "__main__":
    main()
