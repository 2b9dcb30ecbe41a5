"""COCO, and its LVIS variant."""

import json
from collections import defaultdict
from collections.abc import Iterator
from math import isfinite, nan
from struct import Struct
from typing import Any

import numpy as np

from fastpyr.core.common.arrays import Float64Array
from fastpyr.storage.labels.builder import Column, LabelsBuilder
from fastpyr.storage.labels.names import fold_class_name
from fastpyr.storage.labels.values import (
    Box,
    enclose_coordinates,
    enclose_rotated_box,
    parse_box,
    parse_flag,
    parse_label,
    parse_number,
)

type Identifier = int | str

MAX_RUN_BITS = 64
_ROW = Struct(f"{len(Column)}d")


def read_coco(builder: LabelsBuilder) -> None:
    packer = _AnnotationPacker(builder)
    document = json.loads(builder.path.read_text(), object_hook=packer.pack)
    class_indices = _add_categories(builder, document["categories"])
    builder.context = "images"
    images = {_normalize_id(entry["id"]): entry for entry in document["images"]}
    if len(images) < len(document["images"]):
        raise ValueError("two images have the same id")
    image_indices = _add_images(builder, images)

    builder.context = ""
    for index, annotation in enumerate(document["annotations"]):
        if type(annotation) is not int:
            builder.line = index
            raise ValueError("an annotation needs an image_id, a category_id and a bbox")
    rows = np.frombuffer(packer.rows).reshape(-1, len(Column))[document["annotations"]]
    rows[:, Column.LINE] = np.arange(len(rows))
    for column, field, codes, indices in (
        (Column.IMAGE, "image_id", packer.image_codes, image_indices),
        (Column.CATEGORY, "category_id", packer.class_codes, class_indices),
    ):
        row_codes = rows[:, column].astype(np.intp)
        index_by_code = np.array([indices.get(_normalize_id(key), -1) for key in codes])
        rows[:, column] = index_by_code[row_codes]
        if (is_undefined := rows[:, column] < 0).any():
            builder.line = int(is_undefined.argmax())
            undefined_id = list(codes)[row_codes[builder.line]]
            raise ValueError(f"{field} {undefined_id!r} is not defined in the file")
    builder.add_rows(rows)
    lvis_images = {
        image_indices[key]: entry for key, entry in images.items() if "neg_category_ids" in entry
    }
    if lvis_images:
        _add_exhaustive_classes(builder, lvis_images, class_indices, rows)


def _add_categories(builder: LabelsBuilder, categories: list[Any]) -> dict[Identifier, int]:
    class_indices: dict[Identifier, int] = {}
    for position, category in enumerate(categories):
        builder.context = f"categories[{position}]"
        index = builder.add_class(parse_label(category["name"]))
        if class_indices.setdefault(_normalize_id(category["id"]), index) != index:
            raise ValueError(f"two categories have the id {category['id']!r}")
        builder.class_ids[builder.classes[index]] = category["id"]
    return class_indices


def _add_images(builder: LabelsBuilder, images: dict[Identifier, Any]) -> dict[Identifier, int]:
    image_indices = {}
    # pycocotools visits the images by id, which breaks ties between scores.
    for key in sorted(images, key=lambda key: (isinstance(key, str), key)):
        entry = images[key]
        builder.context = f"image with id {key!r}"
        url_name = (entry.get("coco_url") or "").rpartition("/")[2]  # LVIS has no file_name
        name = entry.get("file_name") or entry.get("im_name") or url_name or entry["file_name"]
        image_indices[key] = builder.add_image(
            name, entry.get("height"), entry.get("width"), url_name
        )
        builder.image_ids[builder.images[-1]] = entry["id"]
    return image_indices


def _add_exhaustive_classes(
    builder: LabelsBuilder,
    images: dict[int, Any],
    class_indices: dict[Identifier, int],
    rows: Float64Array,
) -> None:
    """Record for which classes each LVIS image is known to have no unlabelled object."""
    present_classes = defaultdict(set)
    for image, category in rows[:, [Column.IMAGE, Column.CATEGORY]].astype(int).tolist():
        present_classes[image].add(category)
    class_keys = list(map(fold_class_name, builder.classes))
    for image, entry in images.items():
        absent, incomplete = (
            {class_indices.get(_normalize_id(key)) for key in entry.get(field, ())}
            for field in ("neg_category_ids", "not_exhaustive_category_ids")
        )
        exhaustive = (present_classes[image] | absent) - incomplete
        builder.exhaustive_classes[builder.images[image]] = frozenset(
            class_keys[index] for index in exhaustive if index is not None
        )


class _AnnotationPacker:
    """Converts each annotation to a row while parsing; as dicts they take ten times the memory.

    Images and categories may come later in the file, so their ids get provisional codes.
    """

    def __init__(self, builder: LabelsBuilder) -> None:
        self._builder = builder
        self._count = 0
        self.rows = bytearray()
        self.image_codes: dict[Any, int] = {}
        self.class_codes: dict[Any, int] = {}

    def pack(self, entry: dict[str, Any]) -> dict[str, Any] | int:
        """Return the row index of an annotation, and any other object unchanged."""
        if "image_id" not in entry or "category_id" not in entry:
            return entry
        try:
            # Most annotations have no flag, so the calls are skipped.
            crowd_flag = entry.get("iscrowd")
            ignore_flag = entry.get("ignore") or entry.get("difficult")
            is_region = parse_flag(crowd_flag) if crowd_flag else False
            is_ignored = is_region or (parse_flag(ignore_flag) if ignore_flag else False)
            visibility = entry.get("vis_ratio")
            x, y, width, height = _parse_annotation_box(entry)
            self.rows += _ROW.pack(
                self.image_codes.setdefault(entry["image_id"], len(self.image_codes)),
                self.class_codes.setdefault(entry["category_id"], len(self.class_codes)),
                x,
                y,
                width,
                height,
                is_ignored,
                is_region,
                nan if visibility is None else parse_number(visibility),
                0,
            )
        except ValueError, LookupError, TypeError, AttributeError:
            self._builder.line = self._count
            raise
        self._count += 1
        return self._count - 1


def _parse_annotation_box(annotation: dict[str, Any]) -> Box:
    values: Any = annotation.get("bbox")
    try:  # four valid JSON numbers need no conversion
        x, y, width, height = values
        is_valid = width > 0 and height > 0 and isfinite(x + y + width + height)
        if is_valid and "attributes" not in annotation:
            return x, y, width, height
    except TypeError, ValueError, OverflowError:
        pass
    if not values or not any(values):
        if segmentation := annotation.get("segmentation"):
            return _enclose_segmentation(segmentation)
        if not values:
            raise ValueError("an annotation needs a bbox or a segmentation")
    box = parse_box(values)
    attributes = annotation.get("attributes")
    if isinstance(attributes, dict) and attributes.get("rotation"):  # written by CVAT
        return enclose_rotated_box(box, parse_number(attributes["rotation"]))
    return box


def _enclose_segmentation(segmentation: Any) -> Box:
    """Return the bounding box of polygons or of a run-length encoded mask."""
    if isinstance(segmentation, list):
        polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
        return enclose_coordinates([value for polygon in polygons for value in polygon])
    height = int(segmentation["size"][0])
    counts = segmentation["counts"]
    if height <= 0:
        raise ValueError(f"a mask's height must be positive; got {height}")
    corners = []
    offset = 0
    # Runs alternate between background and object, in column-major order.
    for index, length in enumerate(_decode_runs(counts) if isinstance(counts, str) else counts):
        if index % 2 and length:
            left, top = divmod(offset, height)
            right, bottom = divmod(offset + length - 1, height)
            if right > left:
                top, bottom = 0, height - 1
            corners += [left, top, right + 1, bottom + 1]
        offset += length
    return enclose_coordinates(corners)


def _decode_runs(text: str) -> Iterator[int]:
    """Decode COCO's compressed run lengths: signed base-32 varints, as second-order deltas."""
    runs: list[int] = []
    value = shift = 0
    for character in text:
        code = ord(character) - ord("0")
        value |= (code & 0x1F) << shift
        shift += 5
        if shift > MAX_RUN_BITS:
            raise ValueError(f"a mask's run length may have at most {MAX_RUN_BITS} bits")
        if code & 0x20:
            continue
        if code & 0x10:
            value -= 1 << shift
        runs.append(value + runs[-2] if len(runs) > 2 else value)
        yield runs[-1]
        value = shift = 0


def _normalize_id(identifier: Any) -> Identifier:
    """Return the same key for 7, 7.0 and "7"."""
    if type(identifier) is int:
        return identifier
    text = str(identifier).removesuffix(".0")
    return int(text) if text.isdecimal() else text
