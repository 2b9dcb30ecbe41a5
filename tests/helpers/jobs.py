"""A job that needs no kernels, and whose results identify the pixels that it read."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fastpyr.core.boxes.detections import Detections
from fastpyr.errors import InputError
from fastpyr.flows.engine.launch import run_job
from fastpyr.flows.jobs.detect_job import DetectJob
from tests.helpers.sources import encode_image


def encode_value(value):
    """Return a BMP image of gray level `value`. All such files have the same size."""
    return encode_image(np.full((4, 4, 3), value, np.uint8), "BMP")


def raise_stop_error():
    raise InputError("stop here")


def make_job(output, on_image=None, on_removal=None):
    """Return a job whose one detection per image has the first pixel's value as its score.

    It calls `on_image(name)` before each image, and `on_removal()` before each retraction.
    """

    # A local class is pickled by value, so workers need not import this module.
    @dataclass(frozen=True, eq=False)
    class PixelJob(DetectJob):
        def process_image(self, ref, image):
            if on_image is not None:
                on_image(ref.name)
            scores = np.array([image[0, 0, 0]], np.float32)
            return [Detections("pixel", np.ones((1, 4)), scores, np.zeros((1, 3), np.int32))]

        def remove_images(self, shard, commit):
            if on_removal is not None:
                on_removal()
            return super().remove_images(shard, commit)

    return PixelJob(str(output), [], {})


def run_pixel_job(source, output, **options):
    return run_job(make_job(output), source, **options)


def read_values(output):
    """Return the value of each image in a pixel job's output; None for one that failed."""
    names = pd.read_parquet(f"{output}/images")["image"]
    detections = pd.read_parquet(f"{output}/detections")
    assert names.is_unique
    assert detections["image"].is_unique
    scores = zip(detections["image"], detections["score"].astype(int), strict=True)
    return dict.fromkeys(names) | dict(scores)
