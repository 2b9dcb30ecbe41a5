"""A small labeled collection that any channel type learns quickly."""

import json

import numpy as np

from tests.helpers.sources import encode_image, write_directory

QUICK_TRAINING_OPTIONS = {
    "preset": "paper",
    "window": (32, 32),
    "trees": 32,
    "rounds": 2,
    "new_negatives": 300,
    "pool": 500,
    "object_size": (24, 24),
}


def write_rings(directory, count, seed):
    """Write images of one ring among rectangles. Return their directory and their labels file."""
    rng = np.random.default_rng(seed)
    y, x = np.indices((96, 128))
    contents = {}
    images = []
    annotations = []
    for index in range(count):
        pixels = rng.normal(80, 6, (96, 128, 3))
        for top, left, height, width in rng.integers(3, (90, 120, 20, 20), (5, 4)):
            pixels[top : top + height, left : left + width] += 50
        radius = rng.uniform(13, 24)
        center_y, center_x = rng.uniform(30, (66, 98))
        pixels[abs(np.hypot(y - center_y, x - center_x) / radius - 0.8) < 0.2] = 220
        contents[f"{index}.png"] = encode_image(pixels.clip(0, 255).astype(np.uint8))
        images.append({"id": index, "file_name": f"{index}.png", "height": 96, "width": 128})
        box = [center_x - radius, center_y - radius, 2 * radius, 2 * radius]
        annotations.append({"id": index, "image_id": index, "category_id": 1, "bbox": box})
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "ring"}]}
    write_directory(directory / "images", contents)
    (directory / "labels.json").write_text(json.dumps(coco))
    return directory / "images", directory / "labels.json"
