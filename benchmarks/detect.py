"""Detection on one core, from decoded RGB to final boxes, beside OpenCV's HOG detector.

python -m benchmarks.detect [MODEL...]
"""

import sys
import time
import tracemalloc
from functools import cache, partial

import numpy as np
from PIL import Image

import fastpyr
from benchmarks.common import (
    ACF_INRIA,
    detect_with_opencv_hog,
    load_photos,
    print_table,
    time_functions,
)
from fastpyr.core.boxes.nms import apply_nms
from fastpyr.core.kernels import scratch
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.storage.models.files import list_bundled_models

TOOLBOX_SPEEDUP = {"640x480": 7.3, "1920x1080": 8.5}  # the authors' C++ in multiples of HOG's speed
CACHED_FUNCTION_TYPE = type(cache(print))


def compute_source_levels(model, image):
    pyramid = Pyramid.from_image(image, model.spec, model.level_range)
    pyramid.get_cells(pyramid.levels[0].source_index)


def render_all_levels(model, image):
    pyramid = Pyramid.from_image(image, model.spec, model.level_range)
    list(pyramid.iterate_level_buffers(pyramid.levels, model.window.pad, model.window.shape[0]))


def find_candidates(model, image):
    model.find_candidates(Pyramid.from_image(image, model.spec, model.level_range))


def benchmark_speed(reference, models):
    stages = {
        "computed levels": partial(compute_source_levels, reference),
        "all levels": partial(render_all_levels, reference),
        "all levels and scan": partial(find_candidates, reference),
        "all levels, exact pyramid": partial(render_all_levels, reference.to_exact()),
    }
    functions = {"OpenCV HOG": detect_with_opencv_hog} | {
        name: model.detect for name, model in models.items()
    }
    functions |= {f"AcfInria, {name}": stage for name, stage in stages.items()}
    collections = {
        "640x480": load_photos(count=24),
        "1920x1080": load_photos("street-1080p", None, 4),
    }
    header, rows = [""], [[name] for name in functions]
    for size, images in collections.items():
        seconds = time_functions(functions, images)
        header += [f"{size} ms", "x HOG", "x toolbox"]
        for row, (name, duration) in zip(rows, seconds.items(), strict=True):
            ratio = seconds["OpenCV HOG"] / duration
            ratios = (
                [f"{ratio:.1f}", f"{ratio / TOOLBOX_SPEEDUP[size]:.1f}"]
                if name in models
                else ["", ""]
            )
            row += [f"{1000 * duration:.2f}", *ratios]
    print_table(header, rows)


def benchmark_image_sizes(model, model_name):
    """Print the cost per pixel, including images whose size has no cached plan."""
    vga_images = load_photos(count=24)
    rng = np.random.default_rng(0)
    other_images = [
        image for image in load_photos(size=None, count=120) if image.shape[:2] != (480, 640)
    ]
    mosaic = np.tile(np.array(Image.fromarray(vga_images[0]).resize((1283, 961))), (7, 7, 1))
    groups = {
        "640x480": vga_images,
        "other photos, each size new": other_images,
        "12 megapixels, 4000x3000": [mosaic[:3000, :4000].copy()],
        "50 megapixels, 8688x5792": [mosaic[:5792, :8688].copy()],
        "52 megapixels, 8981x5766": [mosaic[:5766].copy()],
    }
    min_costs = {name: np.full(len(images), np.inf) for name, images in groups.items()}
    for _ in range(5):
        for name, images in groups.items():
            for index, image in enumerate(images):
                if images is other_images:
                    top, left = rng.integers(1, 40, 2)
                    image = image[top:, left:].copy()
                    clear_plan_caches()
                start = time.process_time()
                model.detect(image)
                cost = (time.process_time() - start) * image.shape[2] / image.size
                min_costs[name][index] = min(min_costs[name][index], cost)
    base = min_costs["640x480"].mean()
    rows = [
        [name, f"{1e9 * costs.mean():.2f}", f"{costs.mean() / base:.2f}"]
        for name, costs in min_costs.items()
    ]
    print_table([f"{model_name} on", "ns a pixel", "x 640x480"], rows)


def benchmark_memory(model):
    mosaic = np.tile(load_photos(count=1)[0], (26, 25, 1))
    tracemalloc.start()
    model.detect(mosaic)
    row = [
        f"{value / 1e6:.0f}"
        for value in (mosaic.size / 3, mosaic.size, tracemalloc.get_traced_memory()[1])
    ]
    tracemalloc.stop()
    print_table(["megapixels", "their MB", "working MB"], [row])


def clear_plan_caches():
    """Clear the core's caches that are keyed by image size, which are its large ones."""
    modules = [module for name, module in sys.modules.items() if name.startswith("fastpyr.core.")]
    for module in modules:
        for member in list(vars(module).values()):
            if isinstance(member, CACHED_FUNCTION_TYPE) and (member.cache_info().maxsize or 0) > 64:
                member.cache_clear()
    scratch._pool.views.clear()


def benchmark_nms():
    rng = np.random.default_rng(0)
    rows = []
    for count in 10_000, 100_000, 1_000_000:
        heights = 100 * 2 ** rng.exponential(0.7, count).clip(0, 5)
        corners = rng.uniform(0, 20 * count**0.5, (count, 2))
        boxes = np.column_stack([corners, 0.41 * heights, heights])
        seconds = time_functions({"": partial(apply_nms, threshold=0.65)}, [boxes])[""]
        rows.append([f"{count:,}", f"{1e9 * seconds / count:.0f}"])
    print_table(["boxes to suppress", "ns a box"], rows)


if __name__ == "__main__":
    acf = fastpyr.load_model(ACF_INRIA, calibration=0.01)
    names = sys.argv[1:] or list_bundled_models()
    benchmark_speed(
        acf, {"AcfInria +0.01": acf} | {name: fastpyr.load_model(name) for name in names}
    )
    benchmark_image_sizes(acf, "AcfInria")
    benchmark_memory(acf)
    benchmark_nms()
