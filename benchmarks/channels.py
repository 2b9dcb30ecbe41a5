"""Each channel type at one scale and as fast and exact pyramids, beside the same from OpenCV."""

from functools import partial

import cv2
import numpy as np

from benchmarks.common import load_photos, print_table, time_functions
from fastpyr.core.channels.registry import list_channel_types, resolve_channels
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.pyramid.spec import AcfSchedule, LevelRange, PyramidSpec

CELL = 4
PEDESTRIANS = LevelRange(min_size=(100, 41))
ONE_SCALE = LevelRange(0, 0)
MIRROR = {"borderType": cv2.BORDER_REFLECT}
TRIANGLE = np.float32(6 - abs(np.arange(-5, 6))) / 36

# OpenCV gets its quickest forms: bytes until a step needs more, and one call for several planes.
convert_to_gray = partial(cv2.cvtColor, code=cv2.COLOR_RGB2GRAY)
convert_to_luv = partial(cv2.cvtColor, code=cv2.COLOR_LRGB2Luv)


def pool_cells(plane):
    return cv2.resize(plane, None, fx=1 / CELL, fy=1 / CELL, interpolation=cv2.INTER_AREA)


def compute_gradients(image):
    return (
        cv2.Sobel(image, cv2.CV_32F, *order, ksize=1, scale=0.5 / 255) for order in [(1, 0), (0, 1)]
    )


def compute_histograms(dx, dy, normalized):
    magnitude, angle = cv2.cartToPolar(dx, dy)
    if normalized:
        mean = cv2.sepFilter2D(magnitude, -1, TRIANGLE, TRIANGLE, delta=0.005, **MIRROR)
        magnitude = cv2.divide(magnitude, mean)
    angle = cv2.subtract(angle, np.pi, dst=angle, mask=cv2.compare(angle, np.pi, cv2.CMP_GE))
    # The weight of bin b is a second difference of min(angle, b), as in our own kernel.
    capped_angles = (
        cv2.threshold(angle, b * np.pi / 6, 0, cv2.THRESH_TRUNC)[1] for b in range(1, 7)
    )
    sums = [
        pool_cells(cv2.multiply(magnitude, capped_angle, scale=6 / np.pi))
        for capped_angle in capped_angles
    ]
    total = pool_cells(magnitude)
    differences = [sums[0], *map(cv2.subtract, sums[1:], sums, strict=False)]
    return total, [
        total - differences[0] + differences[5],
        *map(cv2.subtract, differences, differences[1:], strict=False),
    ]


def compute_gradient_histogram(image, normalized=False):
    bins = compute_histograms(*compute_gradients(image), normalized)[1]
    return [cv2.merge(bins[:3]), cv2.merge(bins[3:])]


def compute_acf(image):
    image = cv2.GaussianBlur(image, (3, 3), 0)
    scaled = zip(cv2.split(image), (100 / 270, 354 / 270, 262 / 270), strict=True)
    steepest = None
    for plane, gain in scaled:
        dx, dy = (cv2.multiply(derivative, gain) for derivative in compute_gradients(plane))
        gradient = cv2.magnitude(dx, dy), dx, dy
        if steepest is not None:
            steeper = cv2.compare(gradient[0], steepest[0], cv2.CMP_GT)
            gradient = [
                cv2.copyTo(new, steeper, old) for new, old in zip(gradient, steepest, strict=True)
            ]
        steepest = gradient
    total, bins = compute_histograms(*steepest[1:], normalized=True)
    return [pool_cells(image), cv2.merge([total, *bins[:3]]), cv2.merge(bins[3:])]


def compute_difference_of_gaussians(image):
    kernels = (cv2.getGaussianKernel(7, sigma, cv2.CV_32F) for sigma in (0.71, 1.14))
    blurs = (
        cv2.sepFilter2D(image, cv2.CV_32F, kernel, kernel / 255, **MIRROR) for kernel in kernels
    )
    return [pool_cells(cv2.absdiff(*blurs))]


def compute_local_std(image):
    mean, squares = (
        box_filter(image, cv2.CV_32F, (5, 5), **MIRROR)
        for box_filter in (cv2.boxFilter, cv2.sqrBoxFilter)
    )
    return [pool_cells(cv2.sqrt(cv2.absdiff(squares, cv2.multiply(mean, mean)))) / 255]


def compute_hog(image):
    height, width, _ = image.shape
    blocks = cv2.HOGDescriptor((width, height), (2 * CELL,) * 2, (CELL,) * 2, (CELL,) * 2, 9)
    values = blocks.compute(image).reshape(width // CELL - 1, height // CELL - 1, 9, 4)
    return [np.ascontiguousarray(plane) for plane in values.transpose(2, 1, 0, 3)]


OPENCV_IMPLEMENTATIONS = {
    "acf": (convert_to_luv, compute_acf),
    "difference-of-gaussians": (convert_to_gray, compute_difference_of_gaussians),
    "gradient-histogram": (convert_to_gray, compute_gradient_histogram),
    "gray": (convert_to_gray, lambda image: [pool_cells(image)]),
    "hog": (lambda rgb: rgb, compute_hog),
    "local-standard-deviation": (convert_to_gray, compute_local_std),
    "luv": (convert_to_luv, lambda image: [pool_cells(image)]),
    "normalized-gradient-histogram": (
        convert_to_gray,
        partial(compute_gradient_histogram, normalized=True),
    ),
}


def resize_image(image, shape):
    if image.shape[:2] == shape:
        return image
    method = cv2.INTER_AREA if shape[0] < len(image) else cv2.INTER_LINEAR
    return cv2.resize(image, shape[::-1], interpolation=method)


def build_opencv_pyramid(spec, level_range, rgb):
    convert, compute = OPENCV_IMPLEMENTATIONS[spec.channels.name]
    size = rgb.shape[:2]
    image = convert(rgb)
    cells = {
        level.index: compute(resize_image(image, level.image_size))
        for level in spec.get_source_levels(size, level_range)
    }
    return [
        [
            cv2.convertScaleAbs(
                cv2.GaussianBlur(resize_image(planes, level.shape), (3, 3), 0, **MIRROR),
                alpha=1 if planes.dtype == np.uint8 else 1 / float(spec.channels.steps[-1]),
            )
            for planes in cells[level.source_index]
        ]
        for level in spec.get_levels(size, level_range)
    ]


def build_fastpyr_pyramid(spec, level_range, rgb):
    pyramid = Pyramid.from_image(rgb, spec, level_range)
    return [pyramid.values(level.index) for level in pyramid.levels]


def compute_correlation(spec, rgb):
    """Return the mean correlation between OpenCV's channels and fastpyr's."""
    opencv_planes = np.dstack(build_opencv_pyramid(spec, ONE_SCALE, rgb)[0]).transpose(2, 0, 1)
    pairs = zip(build_fastpyr_pyramid(spec, ONE_SCALE, rgb)[0], opencv_planes, strict=True)
    return np.mean(
        [np.corrcoef(plane.ravel(), opencv_plane.ravel())[0, 1] for plane, opencv_plane in pairs]
    )


def main():
    images = load_photos(count=4)
    rows = []
    np.empty(30 << 20, np.uint8)  # once freed, glibc reuses memory, and spares OpenCV page faults
    for channels in map(resolve_channels, list_channel_types()):
        fast = PyramidSpec(channels, AcfSchedule(channels.default_cell), channels.default_lambdas)
        builders = (
            [build_fastpyr_pyramid, build_opencv_pyramid]
            if channels.name in OPENCV_IMPLEMENTATIONS
            else [build_fastpyr_pyramid]
        )
        row = [channels.name]
        times = []
        for spec, level_range in (
            (fast, ONE_SCALE),
            (fast, PEDESTRIANS),
            (fast.to_exact(), PEDESTRIANS),
        ):
            seconds = time_functions(
                {build: partial(build, spec, level_range) for build in builders}, images
            )
            times.append(seconds[build_fastpyr_pyramid])
            ratio = (
                f"{seconds[build_opencv_pyramid] / seconds[build_fastpyr_pyramid]:.1f}x"
                if build_opencv_pyramid in seconds
                else "-"
            )
            row += [f"{1000 * seconds[build_fastpyr_pyramid]:.2f}", ratio]
        # OpenCV's HOG is ordered by block, weighs pixels by a Gaussian and normalizes twice.
        comparable = channels.name in OPENCV_IMPLEMENTATIONS.keys() - {"hog"}
        correlation = f"{compute_correlation(fast, images[0]):.3f}" if comparable else "-"
        rows.append([*row, f"{times[2] / times[1]:.1f}x", correlation])
    print("640x480, one core. Each ratio is OpenCV's time over ours, for the column before it.\n")
    header = ["type", "one scale, ms", "", "fast pyramid, ms", "", "exact pyramid, ms", ""]
    print_table([*header, "exact / fast", "correlation"], rows)


if __name__ == "__main__":
    main()
