"""The latency and memory of `iter_detections` on a long table of paths.

python -m benchmarks.dataflow [--rows 1000000] [--seconds 4]
"""

import argparse
import time
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import psutil
from distributed import Client

import fastpyr
from benchmarks.common import list_photos, print_table

MODEL = "pedestrian-fast"
WORKERS = 2


def measure_stream(source, seconds, **options):
    """Return the seconds to the first batch, and the memory at half time and at the end."""
    start_time = time.perf_counter()
    batches = fastpyr.iter_detections(source, model=MODEL, **options)
    next(batches)
    cells = [f"{time.perf_counter() - start_time:.2f}"]
    for _ in range(2):
        deadline = time.perf_counter() + seconds / 2
        while time.perf_counter() < deadline:
            next(batches)
        cells.append(f"{psutil.Process().memory_info().rss / 1e6:.0f}")
    batches.close()
    return cells


def benchmark_stream(directory, client, row_count, seconds):
    source = pd.DataFrame({"path": list(islice(cycle(map(str, list_photos())), row_count))})
    source.to_parquet(directory / "rows.parquet")
    cases = {
        "DataFrame": (source, {"client": client}),
        "Parquet file": (directory / "rows.parquet", {"client": client}),
        "DataFrame, starting its own cluster": (source, {"workers": WORKERS}),
    }
    print_table(
        [f"{row_count:,} rows", "first batch, s", f"MB at {seconds / 2:g} s", f"at {seconds:g} s"],
        [
            [name, *measure_stream(rows, seconds, **options)]
            for name, (rows, options) in cases.items()
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=4)
    arguments = parser.parse_args()
    cluster_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        TemporaryDirectory() as name,
        Client(n_workers=WORKERS, threads_per_worker=1, **cluster_options) as client,
    ):
        benchmark_stream(Path(name), client, arguments.rows, arguments.seconds)


if __name__ == "__main__":
    main()
