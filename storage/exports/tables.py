"""Exports in which all images share a file: COCO, CSV and MOT."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from fastpyr.core.boxes.detections import BOX_COLUMNS
from fastpyr.core.common.arrays import Size
from fastpyr.errors import InputError
from fastpyr.storage.exports.text import (
    ExportBatch,
    format_lines,
    format_names,
    get_line_bytes,
    interleave_separator,
    iterate_runs,
)
from fastpyr.storage.labels.names import IMAGE_SUFFIX, clean_name, format_truncated_list
from fastpyr.storage.labels.tables import FORMULA_PREFIX

MOT_DECIMALS = 3
POLYGON_DECIMALS = 2


class CocoIds(NamedTuple):
    images: Mapping[str, int | str]
    classes: Mapping[str, int | str]


def write_csv(batches: Iterable[ExportBatch], path: Path, has_scores: bool) -> None:
    header = ["image", "label", "score"] if has_scores else ["image", "label"]
    with path.open("wb") as file:
        file.write(f"{','.join([*header, *BOX_COLUMNS])}\n".encode())
        for batch in batches:
            images, labels, scores, boxes = batch.detections
            columns = [format_names(images, _quote_cell), format_names(labels, _quote_cell)]
            if has_scores:
                columns.append(scores)
            fields = interleave_separator(",", [*columns, *boxes.T])
            file.write(get_line_bytes(format_lines(*fields, "\n")))


def _quote_cell(text: str) -> str:
    if re.match(FORMULA_PREFIX, text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"'


def write_coco_results(batches: Iterable[ExportBatch], path: Path, ids: CocoIds) -> None:
    """Write the list that pycocotools' `loadRes` takes."""
    with path.open("wb") as file:
        _write_json_list(file, (_get_coco_fields(batch, ids, True) for batch in batches))
        file.write(b"\n")


def write_coco_dataset(
    batches: Iterable[ExportBatch],
    path: Path,
    sizes: Mapping[str, Size],
    labels: Iterable[str],
    has_scores: bool,
) -> None:
    """Write images, categories and annotations, with ids from 1."""
    ids = CocoIds(
        {name: index for index, name in enumerate(sizes, 1)},
        {name: index for index, name in enumerate(labels, 1)},
    )
    categories = [
        {"id": ids.classes[name], "name": name, "supercategory": ""} for name in ids.classes
    ]
    annotation_count = 0

    def get_annotation_fields(batch: ExportBatch) -> list[Any]:
        nonlocal annotation_count
        boxes = batch.detections.boxes
        annotation_ids = annotation_count + 1 + np.arange(len(boxes))
        annotation_count += len(boxes)
        left, top, right, bottom = batch.get_corners().round(POLYGON_DECIMALS).T
        polygon = interleave_separator(",", [left, top, right, top, right, bottom, left, bottom])
        areas = (boxes[:, 2] * boxes[:, 3]).round(POLYGON_DECIMALS)
        return [
            *_get_coco_fields(batch, ids, has_scores),
            *(',"id":', annotation_ids, ',"iscrowd":0,"area":', areas),
            *(',"segmentation":[[', *polygon, "]]"),
        ]

    with path.open("wb") as file:
        header = f'{{"info":{{}},"licenses":[],"categories":{json.dumps(categories)},"images":['
        file.write(header.encode())
        separator = ""
        for name, (height, width) in sizes.items():
            entry = {"id": ids.images[name], "file_name": name, "height": height, "width": width}
            file.write(f"{separator}\n{json.dumps(entry)}".encode())
            separator = ","
        file.write(b'],"annotations":')
        _write_json_list(file, map(get_annotation_fields, batches))
        file.write(b"}\n")


def _get_coco_fields(batch: ExportBatch, ids: CocoIds, has_scores: bool) -> list[Any]:
    images, labels, scores, boxes = batch.detections
    fields = [
        *('"image_id":', format_names(images, lambda name: json.dumps(ids.images.get(name)))),
        *(',"category_id":', format_names(labels, lambda name: json.dumps(ids.classes.get(name)))),
        *(',"bbox":[', *interleave_separator(",", boxes.T), "]"),
    ]
    return [*fields, ',"score":', scores] if has_scores else fields


def _write_json_list(file: IO[bytes], field_batches: Iterable[list[Any]]) -> None:
    file.write(b"[")
    is_first = True
    for fields in field_batches:
        content = get_line_bytes(format_lines(",\n{", *fields, "}"))
        file.write(content[1:] if is_first else content)
        is_first = is_first and not len(content)
    file.write(b"]")


def write_mot(
    batches: Iterable[ExportBatch],
    path: Path,
    image_names: Iterable[str],
    *,
    is_directory: bool,
    has_scores: bool,
) -> None:
    """Write a file for each sequence: the images whose names differ only in their last number."""
    first_frames: dict[str, int] = {}  # 0 or 1
    for name in image_names:
        sequence, frame = _split_frame_name(name)
        first_frames[sequence] = min(frame, first_frames.get(sequence, 1))
    sequence_paths = _create_sequence_files(path, list(first_frames), is_directory)

    def format_frame_number(name: str) -> str:
        sequence, frame = _split_frame_name(name)
        return str(frame + 1 - first_frames[sequence])

    for batch in batches:
        images, _, scores, boxes = batch.detections
        one_based_boxes = (boxes + np.array([1, 1, 0, 0])).round(MOT_DECIMALS)
        # In ground truth, the score's column is a flag: 1 means that the box counts.
        fields = interleave_separator(",", [*one_based_boxes.T, scores if has_scores else "1"])
        frames = format_names(images, format_frame_number)
        lines = format_lines(frames, ",-1,", *fields, ",-1,-1,-1\n")
        for sequence, runs in groupby(
            iterate_runs(images), lambda run: _split_frame_name(run[0])[0]
        ):
            with sequence_paths[sequence].open("ab") as file:
                file.writelines(get_line_bytes(lines, start, stop) for _, start, stop in runs)


def _create_sequence_files(path: Path, sequences: list[str], is_directory: bool) -> dict[str, Path]:
    if not is_directory:
        if len(sequences) > 1:
            raise InputError(
                f"a MOT file holds one sequence, but there are {len(sequences)}: "
                f"{format_truncated_list(sequences)}; export to a directory, with --format mot"
            )
        path.touch()
        return dict.fromkeys(sequences, path)
    paths = {sequence: path / _get_sequence_file_name(sequence) for sequence in sequences}
    if len(set(paths.values())) < len(paths):
        raise InputError(
            f"some of these sequences would share a file: {format_truncated_list(sequences)}"
        )
    path.mkdir()
    for sequence_path in paths.values():
        sequence_path.parent.mkdir(parents=True, exist_ok=True)
        sequence_path.touch()
    return paths


def _split_frame_name(name: str) -> tuple[str, int]:
    stem = IMAGE_SUFFIX.sub("", name)
    sequence = stem.rstrip("0123456789")
    if sequence == stem:
        raise InputError(f"MOT needs frame numbers, and {name!r} does not end in one")
    return sequence, int(stem[len(sequence) :])


def _get_sequence_file_name(sequence: str) -> str:
    stem = clean_name(sequence).removesuffix("/img1").rstrip("_- ")
    return f"{stem or 'sequence'}.txt"
