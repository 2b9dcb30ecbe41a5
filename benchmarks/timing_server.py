"""Times one model for `benchmarks.fast`, with the version of fastpyr that PYTHONPATH selects.

Each input line is a JSON request, and each output line is the CPU seconds for each of its images.
"""

import json
import sys
import time
from functools import cache
from pathlib import Path

import fastpyr


@cache
def load_input(path, decoded):
    return fastpyr.read_image(path) if decoded else Path(path).read_bytes()


def measure_seconds(function, argument):
    start = time.process_time()
    function(argument)
    return time.process_time() - start


def serve_requests(model):
    def decode_and_detect(content):  # for versions without `detect_file`
        return model.detect(fastpyr.read_image(content))

    for request in map(json.loads, sys.stdin):
        decoded = request["decoded"]
        function = model.detect if decoded else getattr(model, "detect_file", decode_and_detect)
        inputs = [load_input(path, decoded) for path in request["paths"]]
        print(json.dumps([measure_seconds(function, image) for image in inputs]), flush=True)


if __name__ == "__main__":
    serve_requests(fastpyr.load_model(sys.argv[1]))
