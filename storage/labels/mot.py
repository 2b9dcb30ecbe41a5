"""MOTChallenge's ground truth: a text file for each sequence."""

import csv
import re
from configparser import ConfigParser
from configparser import Error as IniError
from dataclasses import dataclass
from itertools import dropwhile
from math import gcd, nan

from fastpyr.storage.labels.builder import MAX_FRAME_COUNT, LabelsBuilder
from fastpyr.storage.labels.paths import LabelPath
from fastpyr.storage.labels.values import GROUPED_THOUSANDS, parse_box, parse_numbers
from fastpyr.storage.labels.yolo_config import get_class_name, read_name_list

MOT_CLASSES = {
    1: "person",
    2: "person on vehicle",
    3: "car",
    4: "bicycle",
    5: "motorbike",
    6: "non-motorised vehicle",
    7: "static person",
    8: "distractor",
    9: "occluder",
    10: "occluder on the ground",
    11: "occluder full",
    12: "reflection",
    13: "crowd",
}
# The benchmark does not count a detection of these as a false positive.
PERSON_LIKE_CLASSES = ("person on vehicle", "static person", "distractor", "reflection", "crowd")
MIN_FRAMES_FOR_STEP = 3
COORDINATE_COUNT = 4


@dataclass(frozen=True)
class _Sequence:
    directory: str  # of its frames
    frame_count: int | None = None
    height: str | None = None
    width: str | None = None

    def add_frame(self, builder: LabelsBuilder, frame: int) -> int:
        name = f"{self.directory}/{frame:06d}"
        return builder.get_or_add_image(name, self.height, self.width, f"{frame:06d}")


def split_mot_line(line: str) -> list[str]:
    """Split at the first of semicolon, tab, comma and whitespace that the line has."""
    separator = next((separator for separator in ";\t," if separator in line), None)
    if separator is None:
        return line.split()
    fields = next(csv.reader([line.rstrip(",;")], delimiter=separator, skipinitialspace=True), [])
    if separator != ";":
        return fields
    # Spreadsheets write semicolons where the decimal mark is the comma.
    dotted = [field for field in fields if "." in field]
    is_grouped = all(re.match(GROUPED_THOUSANDS, field) for field in dotted)
    if dotted and is_grouped and len(dotted) < COORDINATE_COUNT:
        raise ValueError(f"the point in {dotted[0]!r} may mark thousands or decimals")
    return [field.replace(",", ".") for field in fields]


def read_mot(builder: LabelsBuilder) -> None:
    sequence = _read_sequence(builder)
    name_list = builder.path.parent / "labels.txt"  # CVAT writes its own classes there
    class_names = MOT_CLASSES
    if name_list.text != builder.path.text and name_list.is_file():
        class_names = read_name_list(name_list, first_index=1)
    rows = {}
    # The format has no header, but users add one.
    for line in dropwhile(_is_header, builder.iterate_lines()):
        values = parse_numbers(split_mot_line(line))
        if not 6 <= len(values) <= 10:
            raise ValueError(f"expected 6 to 10 numbers; got {len(values)}")
        if not 1 <= values[0] <= MAX_FRAME_COUNT or values[0] % 1:
            raise ValueError(f"frames count from 1 to {MAX_FRAME_COUNT:,}; got {values[0]:g}")
        rows[builder.line] = values
    for frame in _list_annotated_frames(sequence, {int(values[0]) for values in rows.values()}):
        sequence.add_frame(builder, frame)
    for builder.line, values in rows.items():
        _add_row(builder, sequence, values, class_names)


def _is_header(line: str) -> bool:
    return re.search(r"(?<![A-Za-z_])\d", line) is None


def _list_annotated_frames(sequence: _Sequence, frames_with_boxes: set[int]) -> range:
    """Return the declared frames; else those from the first to the last box, at their step."""
    if sequence.frame_count is not None:
        return range(1, sequence.frame_count + 1)
    if not frames_with_boxes:
        return range(0)
    first = min(frames_with_boxes)
    step = 1
    if len(frames_with_boxes) >= MIN_FRAMES_FOR_STEP:
        step = gcd(*(frame - first for frame in frames_with_boxes))
    return range(first, max(frames_with_boxes) + 1, step)


def _add_row(
    builder: LabelsBuilder, sequence: _Sequence, values: list[float], class_names: dict[int, str]
) -> None:
    frame, _, left, top, width, height, *extra_values = values
    label = "person"
    visibility = nan
    # From MOT16 on, a flag, a class and the visibility follow. Before, a flag and x, y, z.
    if len(extra_values) == 3 and extra_values[1] > 0:
        _, class_index, stated_visibility = extra_values
        label = get_class_name(class_index, class_names)
        visibility = stated_visibility if stated_visibility >= 0 else nan
    elif len(extra_values) == 2 and extra_values[1] > 0:
        label = get_class_name(extra_values[1], class_names)
    is_person_like = class_names is MOT_CLASSES and label in PERSON_LIKE_CLASSES
    builder.add_box(
        sequence.add_frame(builder, int(frame)),
        "person" if is_person_like else label,
        parse_box((left - 1, top - 1, width, height)),
        ignore=is_person_like or extra_values[:1] == [0],
        region=is_person_like and label == "crowd",
        visibility=visibility,
    )


def _read_sequence(builder: LabelsBuilder) -> _Sequence:
    """Identify the sequence by the file's directory if it is a gt.txt, else by the file's name."""
    directory = builder.path.parent
    is_named_by_directory = re.match(r"(gt|det)(\b|_)", builder.path.stem, re.IGNORECASE)
    if directory.name.lower() in ("gt", "det"):
        directory = directory.parent
    if (description := directory / "seqinfo.ini").is_file():
        return _read_seqinfo(builder, description)
    if not is_named_by_directory:
        return _Sequence(builder.path.stem)
    return _Sequence(f"{directory.name}/img1")


def _read_seqinfo(builder: LabelsBuilder, path: LabelPath) -> _Sequence:
    with builder.translate_errors(path):
        parser = ConfigParser(interpolation=None)
        try:
            parser.read_string(path.read_text(), path.name)
        except IniError as error:
            raise ValueError(" ".join(str(error).split())) from None
        section = parser["Sequence"]
        frame_count = int(section["seqLength"])
        if not 0 <= frame_count <= MAX_FRAME_COUNT:
            raise ValueError(f"seqLength must be at most {MAX_FRAME_COUNT:,}; got {frame_count}")
        directory = f"{path.parent.name}/{section.get('imDir', 'img1')}"
        return _Sequence(directory, frame_count, section.get("imHeight"), section.get("imWidth"))
