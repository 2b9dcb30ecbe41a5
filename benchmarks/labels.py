"""CPU time to read a large COCO file and many YOLO files.

python -m benchmarks.labels [--boxes N] [--files N]
"""

import json
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from benchmarks.common import print_table
from fastpyr.storage.labels.read import read_labels

COCO_BOXES_PER_IMAGE = 10
YOLO_BOXES_PER_FILE = 5
CLASS_NAMES = [f"class {index}" for index in range(80)]


def write_coco(path, box_count):
    rng = np.random.default_rng(0)
    boxes = rng.uniform([0, 0, 10, 10], [500, 300, 140, 180], (box_count, 4)).round(2).tolist()
    image_count = -(-box_count // COCO_BOXES_PER_IMAGE)
    document = {
        "images": [
            {"id": index, "file_name": f"{index:012}.jpg", "width": 640, "height": 480}
            for index in range(image_count)
        ],
        "annotations": [
            {
                "id": index,
                "image_id": index // COCO_BOXES_PER_IMAGE,
                "category_id": index % len(CLASS_NAMES),
                "bbox": box,
                "area": 1,
                "iscrowd": 0,
            }
            for index, box in enumerate(boxes)
        ],
        "categories": [{"id": index, "name": name} for index, name in enumerate(CLASS_NAMES)],
    }
    path.write_text(json.dumps(document))


def write_yolo(directory, file_count):
    rng = np.random.default_rng(0)
    (directory / "labels/train").mkdir(parents=True)
    (directory / "data.yaml").write_text(f"train: images/train\nnames: {CLASS_NAMES}\n")
    for index in range(file_count):
        boxes = rng.uniform(0.2, 0.6, (YOLO_BOXES_PER_FILE, 4)).round(6).tolist()
        lines = [f"{index % len(CLASS_NAMES)} {' '.join(map(str, box))}\n" for box in boxes]
        (directory / f"labels/train/{index:012}.txt").write_text("".join(lines))


@click.command()
@click.option("--boxes", "box_count", default=500_000)
@click.option("--files", "file_count", default=30_000)
def main(box_count, file_count):
    with tempfile.TemporaryDirectory() as directory:
        write_coco(Path(directory, "coco.json"), box_count)
        write_yolo(Path(directory, "yolo"), file_count)
        rows = []
        for title, name in (
            (f"COCO, {box_count:,} boxes", "coco.json"),
            (f"YOLO, {file_count:,} files", "yolo/data.yaml"),
        ):
            start = time.process_time()
            read_labels(Path(directory, name))
            rows.append([title, f"{time.process_time() - start:.2f}"])
    print_table(["labels", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
