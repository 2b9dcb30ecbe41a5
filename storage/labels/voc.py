"""PASCAL VOC's XML files."""

from math import degrees
from xml.etree.ElementTree import Element

from fastpyr.storage.labels.builder import LabelsBuilder
from fastpyr.storage.labels.values import (
    Box,
    enclose_rotated_box,
    parse_box,
    parse_corners,
    parse_flag,
    parse_number,
)
from fastpyr.storage.labels.xml_files import get_required_text, parse_xml


def read_voc(builder: LabelsBuilder) -> None:
    root = parse_xml(builder.path, "annotation")
    builder.corner_origin = 1
    image = builder.add_file_image(
        root.findtext("filename", ""),
        root.findtext("size/height", "").strip(),
        root.findtext("size/width", "").strip(),
    )
    for builder.line, element in enumerate(root.iter("object"), 1):
        builder.add_box(
            image,
            get_required_text(element, "name"),
            _parse_object_box(element),
            ignore=parse_flag(element.findtext("difficult")),
        )


def _parse_object_box(element: Element) -> Box:
    if (rotated := element.find("robndbox[cx]")) is not None:  # written by roLabelImg
        values = [get_required_text(rotated, tag) for tag in ("cx", "cy", "w", "h")]
        x, y, width, height = parse_box(values)
        angle = degrees(parse_number(get_required_text(rotated, "angle")))
        return enclose_rotated_box((x - width / 2, y - height / 2, width, height), angle)
    tags = ("xmin", "ymin", "xmax", "ymax")
    corners = [get_required_text(element, f"bndbox/{tag}") for tag in tags]
    box = parse_corners(corners, inclusive=True)
    rotation = element.findtext("attributes/attribute[name='rotation']/value")  # written by CVAT
    return enclose_rotated_box(box, parse_number(rotation)) if rotation else box
