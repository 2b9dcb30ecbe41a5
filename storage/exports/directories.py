"""Exports with a file for each image: YOLO and VOC. Both clip boxes to their images."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import numpy as np
import yaml

from fastpyr.errors import InputError
from fastpyr.storage.exports.text import (
    ExportBatch,
    format_lines,
    format_names,
    get_line_bytes,
    interleave_separator,
    iterate_runs,
)
from fastpyr.storage.io.local_paths import escape_reserved_characters
from fastpyr.storage.io.urls import escape_invalid_utf8
from fastpyr.storage.labels.names import ESCAPED_BYTE, IMAGE_SUFFIX, clean_name
from fastpyr.storage.results.detection_sets import encode_names

YOLO_DECIMALS = 6
YOLO_IMAGE_DIRECTORY = "images/train"
SURROGATE_ESCAPE_BASE = 0xDC00
INVALID_XML_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def write_yolo(
    batches: Iterable[ExportBatch], directory: Path, labels: Sequence[str], has_scores: bool
) -> None:
    """Write label files with a data.yaml; without scores, in Ultralytics' training layout."""
    names = [" ".join(label.split()) for label in labels]
    image_directory = "." if has_scores else YOLO_IMAGE_DIRECTORY
    # Ultralytics requires both splits.
    config = {"train": image_directory, "val": image_directory, "names": dict(enumerate(names))}
    config_text = yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
    _create_file(directory / "data.yaml", config_text.encode())
    _create_file(directory / "classes.txt", "".join(f"{name}\n" for name in names).encode())
    class_indices = {label: index for index, label in enumerate(labels)}
    for batch in batches:
        corners = (batch.get_corners() / batch.get_corner_limits()).clip(0, 1)
        top_left, bottom_right = corners[:, :2], corners[:, 2:]
        fractions = np.hstack([(top_left + bottom_right) / 2, bottom_right - top_left])
        columns = [encode_names(batch.detections.label, class_indices)]
        columns.extend(fractions.round(YOLO_DECIMALS).T)
        if has_scores:
            columns.append(batch.detections.scores)
        lines = format_lines(*interleave_separator(" ", columns), "\n")
        for name, content in _group_lines_by_image(batch, lines):
            if not has_scores:
                # Ultralytics replaces the last `images` directory, which may be in the name.
                image_path = f"/{YOLO_IMAGE_DIRECTORY}/{clean_name(name)}"
                name = "/labels/".join(image_path.rsplit("/images/", 1))
            _create_file(_get_file_path(directory, name, ".txt"), content)


def write_yolo_images(images: Iterable[tuple[str, str, bytes]], directory: Path) -> None:
    """Write each (name, extension, content) where the data.yaml of `write_yolo` expects it."""
    for name, suffix, content in images:
        _create_file(_get_file_path(directory / YOLO_IMAGE_DIRECTORY, name, suffix), content)


def write_voc(batches: Iterable[ExportBatch], directory: Path, has_scores: bool) -> None:
    directory.mkdir()
    for batch in batches:
        for name, objects in _group_lines_by_image(batch, _format_voc_objects(batch, has_scores)):
            height, width = batch.sizes[name]
            image_directory, _, file_name = name.rpartition("/")
            header = (
                f"<annotation>\n<folder>{_escape_xml(image_directory or 'images')}</folder>\n"
                f"<filename>{_escape_xml(file_name)}</filename>\n"
                "<source><database>fastpyr</database></source>\n"
                f"<size><width>{width}</width><height>{height}</height><depth>3</depth></size>\n"
                "<segmented>0</segmented>\n"
            )
            content = header.encode() + objects + b"</annotation>\n"
            _create_file(_get_file_path(directory, name, ".xml"), content)


def _format_voc_objects(batch: ExportBatch, has_scores: bool) -> Any:
    limits = batch.get_corner_limits()
    corners = batch.get_corners().round()
    clipped_corners = corners.clip(0, limits)
    is_truncated = (clipped_corners != corners).any(axis=1)
    # VOC's corners are inclusive pixel indices from 1.
    top_left = np.minimum(clipped_corners[:, :2] + 1, limits[:, :2])
    bottom_right = clipped_corners[:, 2:].clip(top_left)
    xmin, ymin, xmax, ymax = np.hstack([top_left, bottom_right]).astype(int).T
    score_fields = ["<score>", batch.detections.scores, "</score>"] if has_scores else []
    return format_lines(
        *("<object><name>", format_names(batch.detections.label, _escape_xml), "</name>"),
        *("<pose>Unspecified</pose><truncated>", is_truncated.astype(int), "</truncated>"),
        *("<difficult>0</difficult>", *score_fields, "<bndbox>"),
        *("<xmin>", xmin, "</xmin><ymin>", ymin, "</ymin>"),
        *("<xmax>", xmax, "</xmax><ymax>", ymax, "</ymax></bndbox></object>\n"),
    )


def _group_lines_by_image(batch: ExportBatch, lines: Any) -> Iterator[tuple[str, bytes]]:
    ranges = {name: (start, stop) for name, start, stop in iterate_runs(batch.detections.image)}
    for name in batch.sizes:
        yield name, bytes(get_line_bytes(lines, *ranges.get(name, (0, 0))))


def _escape_xml(text: str) -> str:
    return escape(INVALID_XML_CHARACTER.sub("\ufffd", text))


def _get_file_path(directory: Path, image_name: str, suffix: str) -> Path:
    # `clean_name` also keeps an archive's "../a.jpg" inside the directory.
    stem = IMAGE_SUFFIX.sub("", clean_name(image_name))
    # Consumers find a label file by the bytes of its image's name.
    stem = ESCAPED_BYTE.sub(lambda match: chr(SURROGATE_ESCAPE_BASE + int(match[1], 16)), stem)
    return directory / escape_reserved_characters(stem + suffix)


def _create_file(path: Path, content: bytes) -> None:
    try:
        if not path.parent.is_dir():
            path.parent.mkdir(parents=True)
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        raise InputError(
            f"two images would share the file {escape_invalid_utf8(path.name)}; "
            "export as COCO or CSV instead"
        ) from None
