"""Reading of a label file, a directory of label files, or a YOLO data set's YAML."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from itertools import filterfalse
from typing import NamedTuple

from fastpyr.errors import InputError
from fastpyr.storage.io import urls
from fastpyr.storage.labels.builder import LabelsBuilder
from fastpyr.storage.labels.coco import read_coco
from fastpyr.storage.labels.csv_formats import read_csv
from fastpyr.storage.labels.cvat import read_cvat
from fastpyr.storage.labels.duplicates import resolve_duplicate_images
from fastpyr.storage.labels.formats import ANNOTATION_SUFFIXES, detect_format, is_auxiliary_file
from fastpyr.storage.labels.label_studio import read_label_studio
from fastpyr.storage.labels.labelme import read_labelme
from fastpyr.storage.labels.labels import Labels
from fastpyr.storage.labels.mot import read_mot
from fastpyr.storage.labels.paths import LabelPath, prefetch_files
from fastpyr.storage.labels.reviews import is_review_file
from fastpyr.storage.labels.text_formats import read_bbgt, read_kitti, read_pascal_text
from fastpyr.storage.labels.voc import read_voc
from fastpyr.storage.labels.yolo import YoloReader
from fastpyr.storage.labels.yolo_config import (
    YAML_SUFFIXES,
    YoloConfig,
    list_split_files,
    read_yolo_config,
)

type Reader = Callable[[LabelsBuilder], None]  # reads the builder's current file


class LabelFormat(NamedTuple):
    read: Reader | None  # None for YOLO, whose reader has state
    line_format: str = "line {}"


FORMATS = {
    "COCO": LabelFormat(read_coco, "annotations[{}]"),
    "VOC": LabelFormat(read_voc, "object {}"),
    "YOLO": LabelFormat(None),
    "CVAT": LabelFormat(read_cvat, "image or track {}"),
    "LabelMe": LabelFormat(read_labelme, "shapes[{}]"),
    "Label Studio": LabelFormat(read_label_studio, "tasks[{}]"),
    "MOT": LabelFormat(read_mot),
    "KITTI": LabelFormat(read_kitti),
    "bbGt": LabelFormat(read_bbgt),
    "PASCAL text": LabelFormat(read_pascal_text),
    "Open Images CSV": LabelFormat(read_csv),
    "RetinaNet CSV": LabelFormat(read_csv),
    "CSV": LabelFormat(read_csv),
}
# Lists and notes have such names; they are label files only if their content says so.
AUXILIARY_NAME = re.compile(
    r"(classes|labels|notes|(train|val|valid|trainval|test)\d*|readme.*|licen[cs]e.*)\.\w+",
    re.IGNORECASE,
)
# These hold tables of numbers that would pass for boxes.
AUXILIARY_DIRECTORY = re.compile(r"(^|/)(calib|imagesets)/", re.IGNORECASE)
# Outside KITTI, a directory with such a name may hold the labels of a class.
KITTI_AUXILIARY_DIRECTORY = re.compile(r"(^|/)(planes|oxts|poses)/", re.IGNORECASE)
KITTI_LABEL_DIRECTORY = re.compile(r"(^|/)label_2/", re.IGNORECASE)


def read_labels(labels: urls.Location | Labels) -> Labels:
    """Read and validate the labels at a path or URL, in any of `FORMATS`."""
    if isinstance(labels, Labels):
        return labels
    if not os.fspath(labels):
        raise InputError("labels must be a path or a URL; got an empty string")
    path = LabelPath(urls.to_absolute_url(labels))
    if path.is_directory():
        builder = LabelsBuilder(path / ".")
        format_name = _read_files(builder, path, _list_label_files(builder.root))
    elif not path.is_file():
        raise InputError(f"there are no labels at {path}: no such file or directory")
    elif is_review_file(path):
        raise InputError(
            f"{path} is a review, which labels its images only in part; "
            "give it to train or mine, as a further --labels"
        )
    elif path.suffix in YAML_SUFFIXES:
        builder = _read_yolo_dataset(path)
        format_name = "YOLO"
    else:
        builder = LabelsBuilder(path.parent)
        format_name = _read_files(builder, path, [path])
    return resolve_duplicate_images(builder.build(path, format_name)).validate()


def _list_label_files(root: LabelPath) -> list[LabelPath]:
    paths = {path.get_relative_name(root): path for path in root.list_files(ANNOTATION_SUFFIXES)}
    names = list(filterfalse(AUXILIARY_DIRECTORY.search, paths))
    if any(map(KITTI_LABEL_DIRECTORY.search, names)):
        names = list(filterfalse(KITTI_AUXILIARY_DIRECTORY.search, names))
    return [paths[name] for name in names]


def _read_files(builder: LabelsBuilder, source: LabelPath, paths: list[LabelPath]) -> str:
    """Read those of `paths` that are label files, and return the name of their format."""
    prefetch_files(paths)
    format_name, paths = _select_label_files(builder, source, paths)
    read, builder.line_format = FORMATS[format_name]
    if read is None:
        _read_yolo_files(builder, paths, None)
    else:
        _apply_reader(builder, read, paths)
    return format_name


def _read_yolo_dataset(path: LabelPath) -> LabelsBuilder:
    builder = LabelsBuilder(path.parent)
    config = read_yolo_config(path, builder)
    with builder.translate_errors(path):
        dataset = list_split_files(path, config)
    builder.root = dataset.root
    paths = list(dataset.label_files.values())
    paths = paths or [file for file in _list_label_files(dataset.root) if file.suffix == ".txt"]
    prefetch_files(paths)
    _read_yolo_files(builder, _exclude_auxiliary_names(builder, paths), config)
    if not builder.images:
        raise InputError(f"{path} leads to no YOLO label file in {dataset.root}; check its `path`")
    # The data set's own images are known, so any other image is unlabelled, not empty.
    builder.implies_empty = not dataset.image_files
    label_keys = set(map(str.casefold, dataset.label_files))
    for label_path, image in dataset.image_files.items():
        if label_path.casefold() not in label_keys:
            builder.begin_file(image)
            builder.add_file_image()
    return builder


def _read_yolo_files(
    builder: LabelsBuilder, paths: list[LabelPath], config: YoloConfig | None
) -> None:
    builder.implies_empty = True
    reader = YoloReader(config)
    _apply_reader(builder, reader, paths)
    reader.finish(builder)


def _apply_reader(builder: LabelsBuilder, read: Reader, paths: list[LabelPath]) -> None:
    for path in paths:
        builder.begin_file(path)
        try:
            with builder.translate_errors(path):
                read(builder)
        except InputError:
            with builder.translate_errors(path):
                is_auxiliary = is_auxiliary_file(path)
            if not is_auxiliary:
                raise
            builder.discard_file()


def _detect_file_format(builder: LabelsBuilder, path: LabelPath) -> str | None:
    with builder.translate_errors(path):
        return detect_format(path)


def _exclude_auxiliary_names(builder: LabelsBuilder, paths: list[LabelPath]) -> list[LabelPath]:
    return [
        path
        for path in paths
        if not AUXILIARY_NAME.fullmatch(path.name) or _detect_file_format(builder, path)
    ]


def _select_label_files(
    builder: LabelsBuilder, source: LabelPath, paths: list[LabelPath]
) -> tuple[str, list[LabelPath]]:
    """Return the only format among `paths`, and all files that should be in that format."""
    paths_by_suffix = defaultdict(list)
    for path in _exclude_auxiliary_names(builder, paths):
        paths_by_suffix[path.suffix].append(path)
    examples: dict[str, LabelPath] = {}
    selected_paths = []
    for group in paths_by_suffix.values():
        group = [path for path in group if path.name.lower() == "gt.txt"] or group  # not det.txt
        for path in group:
            if format_name := _detect_file_format(builder, path):
                examples.setdefault(format_name, path)
                selected_paths += group
                break
    if not examples:
        raise InputError(
            f"{source} holds no labels in a known format: {', '.join(FORMATS)} "
            f"(with a header such as image,label,x,y,width,height){_describe_content(source)}"
        )
    if len(examples) > 1:
        listing = " and ".join(f"{name} ({path})" for name, path in examples.items())
        raise InputError(f"{source} holds {listing} labels; name the file or directory of one")
    return next(iter(examples)), selected_paths


def _describe_content(path: LabelPath) -> str:
    if path.is_directory():
        return ""
    head = path.read_head()
    return f". It begins {head[:60]!r}" if head else ". It is empty"
