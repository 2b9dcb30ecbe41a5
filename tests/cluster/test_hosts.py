"""Jobs on several hosts that share no file system, with a lost worker and lost storage."""

import subprocess
import sys

from tests.conftest import absent
from tests.helpers.hosts import ISOLATE, find_missing_requirement
from tests.helpers.processes import ROOT


def test_outputs_on_hosts_with_faults_equal_local_outputs():
    if reason := find_missing_requirement():
        absent(reason)
    command = *ISOLATE, sys.executable, "-m", "benchmarks.hosts", "--private", "--short"
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("S3 outage") == 4
    assert process.stdout.count("worker cut off") == 2
