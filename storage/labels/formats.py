"""Recognition of a label format from the content of a file."""

import json
import re

from fastpyr.storage.labels.mot import split_mot_line
from fastpyr.storage.labels.paths import LabelPath
from fastpyr.storage.labels.tables import find_table_schema
from fastpyr.storage.labels.values import parse_numbers
from fastpyr.storage.labels.yolo import MAX_FRACTION
from fastpyr.storage.labels.yolo_config import YAML_SUFFIXES

ANNOTATION_SUFFIXES = (".json", ".xml", ".txt", ".csv", ".tsv")
LABEL_SUFFIXES = ANNOTATION_SUFFIXES + YAML_SUFFIXES
NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)
TRUNCATED_YOLO_ROW = re.compile(r"\d+ +0\.\d*\s*")


def detect_format(path: LabelPath) -> str | None:
    """Return the name of the file's label format, or None if it has none."""
    head = path.read_head()
    if head.startswith(("{", "[")) or (head and path.suffix == ".json"):
        return _detect_json_format(path.read_text())
    if head.startswith("<"):
        root = re.search(r"<(?:\w+:)?annotation(s?)[\s>/]", head, re.IGNORECASE)
        if root is None:
            return None
        return "CVAT" if root[1] else "VOC"
    if re.search(r"PASCAL\sAnnotation", head, re.IGNORECASE):
        return "PASCAL text"
    if head.lower().startswith("% bbgt"):
        return "bbGt"
    if schema := find_table_schema(path):
        return schema.format_name
    lines = (line for line in head.splitlines() if line.strip(",; \t") and line[0] != "#")
    return next(filter(None, map(_detect_line_format, lines)), None)


def is_auxiliary_file(path: LabelPath) -> bool:
    """Return whether a file is of another kind (calibration, captions, a list), not malformed."""
    if detect_format(path):
        return False
    head = path.read_head()
    if path.suffix in (".json", ".xml"):
        return head.startswith(("{", "[", "<"))
    is_corrupt = "\0" in head or TRUNCATED_YOLO_ROW.fullmatch(head)
    return bool(head) and not is_corrupt and not any(map(_resembles_box, head.splitlines()))


def _resembles_box(line: str) -> bool:
    fields = re.findall(r'[^\s,;|"]+', line)
    if not fields or fields[0].endswith(":"):
        return False
    number_count = sum(NUMBER.fullmatch(field) is not None for field in fields)
    return number_count >= 3 and 2 * number_count > len(fields)


def _detect_json_format(text: str) -> str | None:
    """Recognize a format by its keys, which is faster than parsing a large file twice."""

    def has_key(*keys: str) -> bool:
        return any(f'"{key}"' in text for key in keys)

    if has_key("images") and has_key("annotations") and text.lstrip().startswith("{"):
        is_captions = not has_key("bbox", "segmentation") and has_key("caption")
        return None if is_captions or has_key("segments_info") else "COCO"
    if has_key("shapes") and has_key("imagePath"):
        return "LabelMe"
    is_task_export = has_key("data") and has_key("result")
    if is_task_export or has_key("rectanglelabels", "polygonlabels", "ellipselabels"):
        return "Label Studio"
    json.loads(text)  # raises with the position if the file is malformed
    return None


def _detect_line_format(line: str) -> str | None:
    first_field, *fields = line.split() or [""]
    values = _parse_all_numbers([first_field, *fields])
    if len(values) == 5 or (len(values) > 5 and max(values[1:5]) <= MAX_FRACTION):
        return "YOLO"
    if 6 <= len(_parse_all_numbers(split_mot_line(line))) <= 10:
        return "MOT"
    if first_field.endswith(":"):  # a calibration matrix
        return None
    number_count = len(_parse_all_numbers(fields))
    if number_count in (14, 15):
        return "KITTI"
    return "bbGt" if 9 <= number_count <= 11 else None


def _parse_all_numbers(fields: list[str]) -> list[float]:
    """Return the fields as numbers, or an empty list if one is not a number."""
    if any(field.endswith(",") for field in fields):
        return []
    try:
        return parse_numbers([field.replace(",", ".") for field in fields])
    except ValueError:
        return []
