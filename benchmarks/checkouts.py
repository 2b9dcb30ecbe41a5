"""The command line of this source tree or of another checkout, and its time."""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

MAIN = "from fastpyr.cli.main import main; main()"


class CommandTime(NamedTuple):
    seconds: float
    cpu_seconds: float  # of the driver and its workers, from start to exit


def parse_checkout(text):
    """Refuse any other directory, for which this tree's own code would be measured."""
    checkout = Path(text).resolve()
    if not (checkout / "src" / "fastpyr").is_dir():
        raise argparse.ArgumentTypeError(f"must contain src/fastpyr; got {checkout}")
    return checkout


def build_command(arguments, checkout=None):
    variables = [f"PYTHONPATH={checkout / 'src'}"] if checkout else []
    return ["env", *variables, sys.executable, "-P", "-c", MAIN, *map(str, arguments)]


def time_command(arguments, checkout=None):
    start = _read_clocks()
    process = subprocess.run(build_command(arguments, checkout), capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    stop = _read_clocks()
    return CommandTime(stop.seconds - start.seconds, stop.cpu_seconds - start.cpu_seconds)


def _read_clocks():
    return CommandTime(time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]))
