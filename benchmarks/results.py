"""Time and memory of evaluate, export and report on synthetic results, beside pycocotools.

python -m benchmarks.results [--detections N]... [--per-image N] [--only TEXT]
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import click
import numpy as np

from benchmarks.common import list_photos, print_table
from benchmarks.processes import FASTPYR, measure_command
from fastpyr.core.boxes.detections import Detections
from fastpyr.flows.engine.summary import Summary
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.jobs.journal import Commit, JobJournal, Shard
from fastpyr.storage.results import detections as result_tables
from fastpyr.storage.results.tables import build_detections_table, build_images_table

IMAGES_PER_SHARD = 1000
OBJECTS_PER_IMAGE = 3
MAX_PEER_DETECTIONS = 1_000_000
PEER_SCRIPT = """
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
truth = COCO("labels.json")
scoring = COCOeval(truth, truth.loadRes("found.json"), "bbox")
scoring.evaluate()
scoring.accumulate()
"""
FLOOR_SCRIPT = "import pyarrow.parquet as pq; pq.read_table('out/detections', use_threads=False)"
COMMANDS = {
    "export as CSV": "export out found.csv",
    "export as COCO": "export out found.json --labels labels.json",
    "export as MOT": "export out written.txt",
    "export as YOLO": "export out written --format yolo",
    "export as VOC": "export out written --format voc",
    "evaluate, miss rate": "evaluate out --labels labels.json",
    "evaluate, all APs": "evaluate out --labels labels.json --metric ap",
    "evaluate a CSV, all APs": "evaluate found.csv --labels labels.json --metric ap",
    "report": "report out",
    "report with labels": "report out --labels labels.json",
}


def write_synthetic_result(directory, detections, per_image):
    """Write an output of `detect` whose images are all one photo, and COCO labels for it."""
    rng = np.random.default_rng(0)
    photo = str(list_photos()[0])
    journal = JobJournal(directory / "out")
    names = [f"frames/{index + 1:08}.jpg" for index in range(detections // per_image)]
    annotations = []
    for start in range(0, len(names), IMAGES_PER_SHARD):
        shard = Shard(
            f"{start:09}",
            [ImageRef(name, photo) for name in names[start : start + IMAGES_PER_SHARD]],
        )
        count = len(shard.refs)
        boxes = rng.uniform([0, 0, 41, 100], [540, 240, 98, 240], (count, per_image, 4))
        scores = -np.sort(-rng.exponential(20, (count, per_image))).astype(np.float32)
        objects = boxes[:, :OBJECTS_PER_IMAGE] + rng.normal(0, 6, (count, OBJECTS_PER_IMAGE, 4))
        annotations += [
            {"image_id": start + image, "category_id": 1, "bbox": box, "area": 1, "iscrowd": 0}
            for image, image_boxes in enumerate(objects.round(1).tolist())
            for box in image_boxes
        ]
        named_detections = [
            (ref.name, Detections("person", *columns, None))
            for ref, *columns in zip(shard.refs, boxes, scores, strict=True)
        ]
        tables = {
            "detections": build_detections_table(named_detections),
            "images": build_images_table([(ref, (480, 640), None) for ref in shard.refs]),
        }
        written = result_tables.write_parts(journal.output, shard.id, tables)
        journal.write_shards([shard])
        done = {ref.name: (1, 1) for ref in shard.refs}
        journal.write_commit(Commit(shard.id, None, written, count, {}, done, 1.0))
    about = {"models": [{"label": "person", "kind": "acf", "aspect": 0.41}]}
    settings = {"threshold": "none"}
    journal.write_header(
        {"kind": "detect", "settings": settings, "every": 1, "about": about, "sources": []}
    )
    summary = Summary(
        kind="detect",
        output=journal.output,
        images=len(names),
        failed=0,
        processed=len(names),
        seconds=1.0,
        worker_seconds=1.0,
        shards=len(journal.list_committed_ids()),
        details={"detections": detections},
    )
    journal.mark_finished(summary.to_record())
    labels = {
        "info": {},
        "images": [{"id": id, "file_name": name} for id, name in enumerate(names)],
        "categories": [{"id": 1, "name": "person"}],
        "annotations": [entry | {"id": id} for id, entry in enumerate(annotations, 1)],
    }
    (directory / "labels.json").write_text(json.dumps(labels))


def format_cost(command, directory):
    cost = measure_command(*command, cwd=directory)
    return f"{cost.seconds:.1f} s, {cost.peak_bytes / 1e9:.2f} GB"


@click.command()
@click.option("--detections", type=int, multiple=True, default=[100_000])
@click.option("--per-image", default=100)
@click.option("--only", default=[""], multiple=True, help="Just the rows whose names contain this.")
def main(detections, per_image, only):
    commands = {name: [FASTPYR, *line.split()] for name, line in COMMANDS.items()}
    commands["floor: read the Parquet files"] = [sys.executable, "-c", FLOOR_SCRIPT]
    commands["peer: pycocotools"] = [sys.executable, "-c", PEER_SCRIPT]
    rows = {name: [] for name in commands if any(text in name for text in only)}
    for count in detections:
        with tempfile.TemporaryDirectory() as directory:
            write_synthetic_result(Path(directory), count, per_image)
            for name, cells in rows.items():
                skipped = name.startswith("peer") and count > MAX_PEER_DETECTIONS
                cells.append("" if skipped else format_cost(commands[name], directory))
                shutil.rmtree(Path(directory, "written"), ignore_errors=True)
    header = ["", *(f"{count:,} detections" for count in detections)]
    print_table(header, [[name, *cells] for name, cells in rows.items()])


if __name__ == "__main__":
    main()
