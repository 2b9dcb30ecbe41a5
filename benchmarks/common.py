"""Shared by the benchmarks: photos, OpenCV's HOG detector, interleaved timing and tables."""

import os
import time
from functools import cache
from itertools import chain
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

DATA = Path(os.environ.get("FASTPYR_DATA", Path(__file__).parents[2] / "shared" / "data"))
ACF_INRIA = DATA / "models" / "acf" / "AcfInriaDetector.mat"
LDCF_INRIA = ACF_INRIA.with_name("LdcfInriaDetector.mat")
VGA = (640, 480)

cv2.setNumThreads(1)
_HOG = cv2.HOGDescriptor()
_HOG.setSVMDetector(cv2.HOGDescriptor_getDefaultPeopleDetector())


def list_photos(directory="inria/test/images", size=VGA):
    """Return the photos in a data directory with this (width, height), or all for None."""
    paths = sorted((DATA / directory).rglob("*.jpg"))
    return [path for path in paths if size is None or Image.open(path).size == size]


def load_photos(directory="inria/test/images", size=VGA, count=None):
    """Decode those photos, or `count` of them evenly spaced over the directory."""
    paths = list_photos(directory, size)
    if count is not None and count < len(paths):
        paths = [paths[index * len(paths) // count] for index in range(count)]
    return [np.array(Image.open(path).convert("RGB")) for path in paths]


def detect_with_opencv_hog(image):
    return _HOG.detectMultiScale(image, winStride=(8, 8), padding=(0, 0), scale=1.05)


def time_functions(functions, inputs, repeats=5):
    """Return each function's minimum CPU seconds, averaged over the inputs. Runs interleave."""
    min_seconds = np.full((len(functions), len(inputs)), np.inf)
    for function in functions.values():
        function(inputs[0])
    for _ in range(repeats):
        for row, function in enumerate(functions.values()):
            for column, argument in enumerate(inputs):
                start = time.process_time()
                function(argument)
                min_seconds[row, column] = min(
                    min_seconds[row, column], time.process_time() - start
                )
    return dict(zip(functions, min_seconds.mean(axis=1), strict=True))


@cache
def measure_hog_unit():
    """Return the CPU seconds of OpenCV's HOG detector on one 640x480 photo."""
    return time_functions({"hog": detect_with_opencv_hog}, load_photos(count=6), repeats=2)["hog"]


def print_table(header, rows):
    """Print a Markdown table."""
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
