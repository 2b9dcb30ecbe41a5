"""Labels in CSV files: with a header (Open Images included), or in RetinaNet's column order."""

import csv
from collections import defaultdict
from math import isnan

import numpy as np

from fastpyr.core.common.arrays import Float64Array
from fastpyr.storage.labels.builder import LabelsBuilder
from fastpyr.storage.labels.names import fold_class_name
from fastpyr.storage.labels.paths import LabelPath
from fastpyr.storage.labels.tables import RowBatch, read_row_batches
from fastpyr.storage.labels.validation import SIZE_TOLERANCE
from fastpyr.storage.labels.values import enclose_rotated_box, parse_flag

OPEN_IMAGES_CLASS_PREFIXES = ("/m/", "/g/")
DESCRIPTION_NAMES = (
    "class-descriptions-boxable.csv",
    "oidv7-class-descriptions-boxable.csv",
    "class-descriptions.csv",
    "classes.csv",  # written by FiftyOne
)


def read_csv(builder: LabelsBuilder) -> None:
    for rows in read_row_batches(builder.path):
        # RetinaNet lists its empty images, and Open Images labels a subset of its images.
        builder.implies_empty = rows.schema.format_name == "CSV"
        # A center is as explicit as corners about what normalized coordinates would mean.
        builder.corner_origin = 0 if rows.has_corners or rows.has_centers else None
        _add_rows(builder, rows)
    if any(name.startswith(OPEN_IMAGES_CLASS_PREFIXES) for name in builder.classes):
        _add_class_aliases(builder)


def _add_class_aliases(builder: LabelsBuilder) -> None:
    """Read the display names from Open Images' class descriptions, if they are beside the file."""
    classes_by_key = defaultdict(set)
    classes = set(builder.classes)
    for directory in builder.path.parent, builder.path.parent / "../metadata":
        for path in filter(LabelPath.is_readable, (directory / name for name in DESCRIPTION_NAMES)):
            with builder.translate_errors(path):
                for row in csv.reader(path.read_text().splitlines()):
                    if len(row) == 2 and row[0] in classes:
                        classes_by_key[fold_class_name(row[1])].add(row[0])
    builder.class_aliases = {
        key: names.pop() for key, names in classes_by_key.items() if len(names) == 1
    }


def _add_rows(builder: LabelsBuilder, rows: RowBatch) -> None:
    row_count = len(rows.lines)
    box_array = rows.parse_boxes()
    # Open Images states fractions even if each is 0 or 1. Some imitations state pixels.
    is_open_images = rows.schema.format_name == "Open Images CSV"
    builder.is_normalized = is_open_images and not (box_array > 1).any()
    if rows.has_centers:
        rows.reject_rows(
            np.nan_to_num(rows.parse_column("angle")) != 0,
            "angle may be in degrees or radians; give degrees in a column named rotation",
        )
    boxes = box_array.tolist()
    sizes = np.nan_to_num(_parse_image_sizes(rows, box_array)).tolist()
    images = rows.get_names("image").to_pylist()
    labels = (
        rows.get_names("label").to_pylist() if "label" in rows.cells else ["object"] * row_count
    )
    rotations = np.nan_to_num(rows.parse_column("rotation")).tolist()
    visibilities = rows.parse_column("visibility").tolist()
    ignore_flags, crowd_flags = (
        rows.cells[column].to_pylist() if column in rows.cells else [""] * row_count
        for column in ("ignore", "crowd")
    )
    for row, builder.line in enumerate(rows.lines.tolist()):
        image = builder.get_or_add_image(images[row], *sizes[row])
        if not isnan(boxes[row][0]):
            builder.add_box(
                image,
                labels[row],
                enclose_rotated_box(boxes[row], rotations[row]) if rotations[row] else boxes[row],
                ignore=parse_flag(ignore_flags[row]),
                region=parse_flag(crowd_flags[row]),
                visibility=visibilities[row],
            )


def _parse_image_sizes(rows: RowBatch, boxes: Float64Array) -> Float64Array:
    """Return the stated height and width of each row's image, or NaN."""
    sizes = np.column_stack([rows.parse_column("image_height"), rows.parse_column("image_width")])
    if "image_width" in rows.cells or not rows.has_corners:
        return sizes
    # Beside corners, width and height are the image's, unless they repeat the size of the box.
    sides = np.column_stack([rows.parse_column("height"), rows.parse_column("width")])
    differences = np.abs(sides[:, ::-1] - boxes[:, 2:])
    return sides if (differences > SIZE_TOLERANCE).any() else sizes
