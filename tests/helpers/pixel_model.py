"""A detector that needs no kernels, and whose detections identify the pixels that it read."""

import time

import fastpyr


def make_pixel_model(delay_seconds=0.0):
    """Return a model with `value % 3` boxes in an image of gray level `value`, scored `value`."""

    # A local function is pickled by value, so workers need not import this module.
    @fastpyr.detector(label="pixel", version="1")
    def find_pixels(rgb):
        time.sleep(delay_seconds)
        value = int(rgb[0, 0, 0])
        return [[index, 0, 1, 2] for index in range(value % 3)], [value] * (value % 3)

    return find_pixels
