"""HoG, HMAX C1 and FHoG against the same made from OpenCV, on one core.

python -m benchmarks.descriptors
"""

from functools import partial

import cv2
import numpy as np

from benchmarks.common import load_photos, print_table, time_functions
from fastpyr.core.descriptors.crops import FOVEA_SCALES, crops, foveate, make_squares
from fastpyr.core.descriptors.hmax import ANGLES, POOL_SIZES, SIZES, c1, make_gabor_filter
from fastpyr.core.descriptors.hog import fhog, hog
from fastpyr.core.descriptors.transformers import FlexibleFeature

FILTERS = {size: [np.float32(make_gabor_filter(size, angle)) for angle in ANGLES] for size in SIZES}
REPLICATE_BORDER = {"borderType": cv2.BORDER_REPLICATE}


def compute_opencv_hog(windows):
    height, width = windows.shape[1:]
    descriptor = cv2.HOGDescriptor((width, height), (16, 16), (8, 8), (8, 8), 9)
    return [descriptor.compute(window) for window in windows]


def compute_opencv_s1(window, size):
    energy = cv2.sqrBoxFilter(window, -1, (size, size), normalize=False, **REPLICATE_BORDER)
    gain = 1 / cv2.sqrt(np.maximum(energy, 1))
    return [
        abs(cv2.filter2D(window, -1, gabor_filter, **REPLICATE_BORDER)) * gain
        for gabor_filter in FILTERS[size]
    ]


def compute_opencv_c1(windows):
    rows = []
    for window in np.float32(windows):
        values = []
        for pool, *sizes in zip(POOL_SIZES, SIZES[::2], SIZES[1::2], strict=True):
            step = pool // 2
            grid = tuple(slice(side % step // 2, side - pool + 1, step) for side in window.shape)
            for pair in zip(*(compute_opencv_s1(window, size) for size in sizes), strict=True):
                pooled = cv2.dilate(cv2.max(*pair), np.ones((pool, pool), np.uint8), anchor=(0, 0))
                values.append(pooled[grid].ravel())
        rows.append(np.concatenate(values))
    return np.array(rows)


def compute_opencv_fhog(image, boxes, halving):
    """Compute FHoG with area resizing, from the full image or from OpenCV's octaves."""
    levels = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)]
    for _ in range(6 if halving else 0):
        levels.append(cv2.pyrDown(levels[-1]))
    squares = np.stack([make_squares(boxes, scale) for scale in FOVEA_SCALES], 1).reshape(-1, 4)
    octaves = np.clip(np.log2(squares[:, 2] / 32), 0, len(levels) - 1).astype(int)
    squares = np.rint(squares / 2 ** octaves[:, None]).astype(int)
    views = np.empty((len(squares), 32, 32), np.uint8)
    for view, octave, (x, y, side, _) in zip(views, octaves, squares.tolist(), strict=True):
        height, width = levels[octave].shape
        inside = levels[octave][max(y, 0) : y + side, max(x, 0) : x + side]
        padding = (max(margin, 0) for margin in (-y, y + side - height, -x, x + side - width))
        square = cv2.copyMakeBorder(inside, *padding, cv2.BORDER_REPLICATE)
        cv2.resize(square, (32, 32), view, interpolation=cv2.INTER_AREA)
    return compute_opencv_hog(views)


def sample_person_boxes(count):
    rng = np.random.default_rng(0)
    heights = rng.uniform(60, 300, count)
    x, y = rng.random((2, count))
    return np.column_stack([x * (640 - 0.4 * heights), y * (480 - heights), 0.4 * heights, heights])


def main():
    images = load_photos(count=2)
    boxes = sample_person_boxes(256)
    windows = [crops(image, boxes) for image in images]
    few_windows = [batch[:4] for batch in windows]
    np.testing.assert_allclose(compute_opencv_c1(few_windows[0]), c1(few_windows[0]), atol=1e-4)
    cases = [
        ("HoG, 256 windows of 128x128", hog, compute_opencv_hog, windows, 256),
        (
            "HoG, 256 windows of 64x128",
            hog,
            compute_opencv_hog,
            [batch[..., 32:96].copy() for batch in windows],
            256,
        ),
        ("HoG, 1 window of 128x128", hog, compute_opencv_hog, [batch[:1] for batch in windows], 1),
        ("HMAX C1, 128x128", c1, compute_opencv_c1, few_windows, 4),
    ]
    for count, halving in (16, False), (256, True), (16, True), (1, True):
        title = f"FHoG, {count} a photo; OpenCV resizes {'its octaves' if halving else 'the image'}"
        opencv_function = partial(compute_opencv_fhog, boxes=boxes[:count], halving=halving)
        cases.append((title, partial(fhog, boxes=boxes[:count]), opencv_function, images, count))
    rows = []
    for title, function, opencv_function, inputs, count in cases:
        seconds = time_functions({"fastpyr": function, "opencv": opencv_function}, inputs)
        microseconds = [f"{1e6 * duration / count:,.0f}" for duration in seconds.values()]
        rows.append([title, *microseconds, f"{seconds['opencv'] / seconds['fastpyr']:.1f}x"])
    print_table(["", "fastpyr, µs each", "OpenCV, µs each", "speed"], rows)

    scales = (0.5, 1, 4, 16, 256)
    crop_functions = {scale: partial(crops, boxes=boxes, scales=scale) for scale in scales}
    times = [
        f"{1e6 * seconds / len(boxes):.1f}"
        for seconds in time_functions(crop_functions, images).values()
    ]
    print_table(["scale factor", *scales], [["µs for a 128x128 crop", *times]])

    stacks = np.vstack([foveate(image, boxes) for image in images])
    feature = FlexibleFeature()
    fit, transform = time_functions(
        {"fit": feature.fit, "run": feature.transform}, [stacks], 1
    ).values()
    row = [len(stacks), f"{fit:.1f}", f"{1e6 * transform / len(stacks):.0f}"]
    print_table(["flexible feature: stacks", "s to learn", "µs a stack"], [row])


if __name__ == "__main__":
    main()
