"""Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the image size."""

import json
import re
from collections import defaultdict
from math import cos, radians, sin
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from fastpyr.storage.labels.builder import LabelsBuilder
from fastpyr.storage.labels.names import IMAGE_SUFFIX
from fastpyr.storage.labels.values import (
    Box,
    enclose_ellipse,
    enclose_points,
    parse_box,
    parse_label,
    parse_number,
    parse_numbers,
)

type Region = dict[str, Any]  # geometry, labels and the image size, as JSON-MIN stores them

LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # added to the name of each uploaded file


def read_label_studio(builder: LabelsBuilder) -> None:
    document = json.loads(builder.path.read_text())
    builder.is_normalized = True
    for builder.line, task in enumerate(document if isinstance(document, list) else [document]):
        if isinstance(task.get("task"), dict):  # cloud storage has a file for each annotation
            task = task["task"] | {"annotations": [task]}
        regions = _get_regions(task)
        if regions is None:
            continue
        name, alias = _get_image_names(task.get("data", task))
        sizes = [
            (region.get("original_height"), region.get("original_width")) for region in regions
        ]
        image = builder.add_image(name, *next(iter(sizes), (None, None)), alias)
        for region in regions:
            labels = next((region[key] for key in LABEL_KEYS if region.get(key)), ["object"])
            for label in labels:
                builder.add_box(image, parse_label(label), _enclose_region(region))


def _get_regions(task: dict[str, Any]) -> list[Region] | None:
    """Return the regions that have an area, or None if nobody has annotated the task."""
    if "data" not in task:
        lists = (value for value in task.values() if isinstance(value, list))
        regions = [region for values in lists for region in values if isinstance(region, dict)]
        is_annotated = regions or task.get("annotation_id")
        return list(filter(_has_area, regions)) if is_annotated else None
    submitted = task.get("annotations") or task.get("completions") or []
    annotations = [entry for entry in submitted if not entry.get("was_cancelled")]
    annotations = [entry for entry in annotations if entry.get("ground_truth")] or annotations
    if not annotations:
        return None
    regions, *others = map(_merge_results, annotations)
    if any(other != regions for other in others):
        raise ValueError(
            f"the task has {len(annotations)} different annotations; mark one as ground truth"
        )
    return regions


def _merge_results(annotation: dict[str, Any]) -> list[Region]:
    """Combine the results that share an id: a shape and its labels may be separate results."""
    regions: dict[Any, Region] = defaultdict(dict)
    for index, result in enumerate(annotation["result"]):
        size = {key: result[key] for key in ("original_height", "original_width") if key in result}
        regions[result.get("id", index)] |= size | result.get("value", {})
    return list(filter(_has_area, regions.values()))


def _has_area(region: Region) -> bool:
    if "rle" in region or "sequence" in region:
        raise ValueError("brush masks and video tracks are not supported; export rectangles")
    return "height" in region or "radiusX" in region or "points" in region


def _get_image_names(data: dict[str, Any]) -> tuple[str, str]:
    """Return the path of a task's image, and its original file name as an alias."""
    urls = [value for value in data.values() if isinstance(value, str)]
    image_urls = [url for url in urls if IMAGE_SUFFIX.search(url.partition("?")[0]) or "?d=" in url]
    url = urlsplit(data["image"] if "image" in data or not image_urls else image_urls[0])
    path = parse_qs(url.query).get("d", [unquote(url.path)])[0]  # local storage: ?d=PATH
    file_name = path.rpartition("/")[2]
    if "/upload/" in path:
        return file_name, UPLOAD_PREFIX.sub("", file_name)
    return path, file_name


def _enclose_region(region: Region) -> Box:
    """Return the bounding box as fractions of the image."""
    degrees = parse_number(region.get("rotation") or 0)
    # A rotation applies in pixels, so x is scaled by the aspect ratio until it is done.
    aspect = 1.0
    if degrees:
        image_width, image_height = parse_numbers(
            [region["original_width"], region["original_height"]]
        )
        aspect = image_width / max(image_height, 1) or 1.0
    if "points" in region:
        x, y, width, height = enclose_points(region["points"])
        return x / 100, y / 100, width / 100, height / 100
    if "radiusX" in region:
        keys = ("x", "y", "radiusX", "radiusY")
        x, y, radius_x, radius_y = parse_box([region[key] for key in keys])
        box = enclose_ellipse((x * aspect, y), (radius_x * aspect, radius_y), degrees)
    else:
        x, y, width, height = parse_box([region[key] for key in ("x", "y", "width", "height")])
        cosine, sine = cos(radians(degrees)), sin(radians(degrees))
        offsets = [(dx, dy) for dx in (0, width * aspect) for dy in (0, height)]
        # The rotation is clockwise about the top left corner.
        box = enclose_points(
            [
                (x * aspect + dx * cosine - dy * sine, y + dx * sine + dy * cosine)
                for dx, dy in offsets
            ]
        )
    x, y, width, height = box
    return x / aspect / 100, y / 100, width / aspect / 100, height / 100
