"""Gray rectangles on black, and a detector function that finds them exactly."""

import numpy as np
from scipy import ndimage

import fastpyr

MARKER_TOP, MARKER_WIDTH, MARKER_HEIGHT = 30, 24, 40


def draw_markers(*brightnesses, width=128):
    """Return an image 96 pixels tall whose markers start at x = 8, 48, 88 and so on."""
    rgb = np.zeros((96, width, 3), np.uint8)
    for index, brightness in enumerate(brightnesses):
        left = 8 + 40 * index
        rgb[MARKER_TOP : MARKER_TOP + MARKER_HEIGHT, left : left + MARKER_WIDTH] = brightness
    return rgb


@fastpyr.detector(label="marker", version="1")
def find_markers(rgb):
    """Score each marker by its brightness."""
    regions = ndimage.find_objects(ndimage.label(rgb[..., 0] > 50)[0])
    boxes = [(x.start, y.start, x.stop - x.start, y.stop - y.start) for y, x in regions]
    return boxes, [rgb[region].max() for region in regions]
