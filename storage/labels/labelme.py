"""LabelMe's JSON files."""

import json
from math import dist
from typing import Any

from fastpyr.storage.labels.builder import LabelsBuilder
from fastpyr.storage.labels.values import (
    Box,
    enclose_ellipse,
    enclose_points,
    parse_flag,
    parse_label,
    parse_numbers,
)

SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def read_labelme(builder: LabelsBuilder) -> None:
    document = json.loads(builder.path.read_text())
    shapes = document["shapes"]
    builder.corner_origin = 0
    image = builder.add_file_image(
        document.get("imagePath") or "", document.get("imageHeight"), document.get("imageWidth")
    )
    for builder.line, shape in enumerate(shapes):
        if shape.get("shape_type") in SHAPES_WITHOUT_AREA:
            continue
        flags = shape.get("flags") or {}
        ignore_flags = shape.get("difficult"), flags.get("difficult"), flags.get("ignore")
        builder.add_box(
            image,
            None if shape["label"] == "__ignore__" else parse_label(shape["label"]),
            _enclose_shape(shape),
            ignore=any(map(parse_flag, ignore_flags)),
            region=parse_flag(flags.get("iscrowd")),
            group=None if shape.get("group_id") == "" else shape.get("group_id"),
        )


def _enclose_shape(shape: dict[str, Any]) -> Box:
    if shape.get("shape_type") != "circle":
        return enclose_points(shape["points"])
    center, edge_point = map(parse_numbers, shape["points"])
    radius = dist(center, edge_point)
    return enclose_ellipse(center, (radius, radius), 0)
