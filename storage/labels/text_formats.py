"""KITTI, the ACF toolbox's bbGt, and PASCAL's plain-text format: a file for each image."""

import re

from fastpyr.storage.labels.builder import LabelsBuilder
from fastpyr.storage.labels.values import Box, parse_box, parse_corners, parse_flag, parse_numbers

# The benchmarks do not count a detection of these as a false positive of the similar class.
KITTI_SIMILAR_CLASSES = {"van": "Car", "person_sitting": "Pedestrian"}
CALTECH_PERSON_LIKE_CLASSES = ("people", "person?", "person-fa")


def read_kitti(builder: LabelsBuilder) -> None:
    builder.corner_origin = 0
    image = builder.add_file_image()
    for line in builder.iterate_lines():
        label, *fields = line.split()
        if len(fields) not in (14, 15):
            raise ValueError(f"expected a type and 14 numbers; got {len(fields)} numbers")
        box = parse_corners(fields[3:7])
        builder.add_box(image, None if label.lower() == "dontcare" else label, box)
        if similar_class := KITTI_SIMILAR_CLASSES.get(label.lower()):
            builder.add_box(image, similar_class, box, ignore=True)


def read_bbgt(builder: LabelsBuilder) -> None:
    image = builder.add_file_image()
    for line in builder.iterate_lines():
        label, *fields = line.split()
        if not 9 <= len(fields) <= 11:
            raise ValueError(f"expected a label and 9 to 11 numbers; got {len(fields)} numbers")
        values = parse_numbers(fields)
        box = parse_box(values[:4])
        is_occluded = bool(values[4])
        is_ignored = len(values) > 9 and parse_flag(values[9])
        is_person_like = label.lower() in CALTECH_PERSON_LIKE_CLASSES
        if is_person_like:
            label = "person"
        builder.add_box(
            image,
            None if label.lower() == "ignore" else label,
            box,
            region=is_person_like or is_ignored,
            visibility=_compute_visibility(box, values[5:9]) if is_occluded else 1.0,
        )


def _compute_visibility(box: Box, visible_box: list[float]) -> float:
    if not any(visible_box):
        return 1.0
    area = box[2] * box[3]
    if tuple(visible_box) == box or not area:  # the toolbox's encoding of "fully occluded"
        return 0.0
    return visible_box[2] * visible_box[3] / area


def read_pascal_text(builder: LabelsBuilder) -> None:
    # INRIA's files are Latin-1, but only in the name of the database, which is not read.
    raw_lines = builder.path.read_text(errors="replace").splitlines()
    lines = [" ".join(line.split()) for line in raw_lines]
    text = "\n".join(lines)

    def find_field(pattern: str, description: str) -> re.Match[str]:
        if not (match := re.search(pattern, text, re.IGNORECASE)):
            raise ValueError(f"{description} is missing")
        return match

    name = find_field(r'Image filename\s*:\s*"(.*)"', "the image's file name")[1]
    width, height = find_field(r"Image size .{0,20}:\s*(\d+)\s*x\s*(\d+)", "the size").groups()
    declared_count = int(find_field(r"with ground truth\s*:\s*(\d+)", "the number of objects")[1])
    # INRIA counts from 0, and its published results take the corners as continuous.
    is_zero_based = re.search(r"Top left pixel co-ordinates\s*:\s*\(0", text, re.IGNORECASE)
    image = builder.add_file_image(name, height, width)
    box_count = 0
    for builder.line, line in enumerate(lines, 1):
        if line.lower().startswith("bounding box"):
            label = re.search(r'"(?:PAS)?([^"]*)"', line)
            fields = re.findall(r"[^\s(),]+", line.rpartition(":")[2].replace(")-(", " "))
            corners = [field for field in fields if field != "-"]
            if not label or len(corners) != 4:
                raise ValueError("expected a quoted label and two corners")
            builder.add_box(image, label[1], parse_corners(corners, inclusive=not is_zero_based))
            box_count += 1
    if box_count != declared_count:
        builder.line = None
        raise ValueError(f"it announces {declared_count} objects but has {box_count} boxes")
