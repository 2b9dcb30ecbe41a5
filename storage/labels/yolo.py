"""YOLO: a text file for each image, with boxes or polygons as fractions of the image."""

from dataclasses import replace
from itertools import batched
from typing import NamedTuple

from fastpyr.errors import InputError
from fastpyr.storage.labels.builder import LabelsBuilder
from fastpyr.storage.labels.paths import LabelPath
from fastpyr.storage.labels.values import Box, enclose_coordinates, enclose_points, parse_numbers
from fastpyr.storage.labels.yolo_config import YoloConfig, find_yolo_config, get_class_name

MAX_FRACTION = 2  # boxes may leave the image, but larger numbers are pixels
VISIBILITY_FLAGS = {0.0, 1.0, 2.0}
MAX_KEYPOINT_OFFSET = 0.6  # from the center of the box, as a fraction of its side


class _AmbiguousRow(NamedTuple):
    """A polygon, or a box followed by a confidence and a track id, or by flagged keypoints."""

    path: LabelPath
    line: int | None
    image: int
    label: str
    values: list[float]


class YoloReader:
    """Reads the files of one data set. `config` applies to all; by default, the nearest does."""

    def __init__(self, config: YoloConfig | None = None) -> None:
        self._config = config
        self._directory_configs: dict[str, YoloConfig] = {}
        self._ambiguous_rows: list[_AmbiguousRow] = []
        self._has_track_ids = False
        self._polygon_lengths: set[int] = set()
        self._keypoint_votes = 0  # polygons that resemble keypoints, minus those that cannot be
        self._first_keypoint_origin = ""

    def __call__(self, builder: LabelsBuilder) -> None:
        config = self._get_config(builder)
        builder.is_normalized = True
        image = builder.add_file_image()
        for line in builder.iterate_lines():
            class_index, *values = parse_numbers(line.split())
            label = get_class_name(class_index, config.class_names)
            if len(values) in (4, 5):  # a fifth number is a score
                builder.add_box(image, label, _parse_center_box(values))
            elif config.keypoint_value_count:
                builder.add_box(image, label, _parse_pose(values, config.keypoint_value_count))
            elif _is_ambiguous(values):
                self._ambiguous_rows.append(
                    _AmbiguousRow(builder.path, builder.line, image, label, values)
                )
                self._has_track_ids |= len(values) == 6 and values[5] > 1
            elif _has_visibility_flags(values):
                builder.add_box(image, label, _parse_center_box(values))
            else:
                builder.add_box(image, label, _parse_polygon(values))
                self._record_polygon(builder, values)

    def finish(self, builder: LabelsBuilder) -> None:
        """Add the ambiguous rows, which the other rows of the data set decide."""
        if len(self._polygon_lengths) == 1 and self._keypoint_votes > 0:
            raise InputError(
                f"{self._first_keypoint_origin}: the rows are ambiguous between polygons and "
                "boxes with keypoints, and resemble keypoints; declare kpt_shape in the YAML"
            )
        has_polygons = bool(self._polygon_lengths)
        for row in self._ambiguous_rows:
            if len(row.values) == 6 and has_polygons == self._has_track_ids:
                raise InputError(
                    f"{row.path}, line {row.line}: six numbers are ambiguous between a triangle "
                    "and a box with a confidence and a track id; keep the class and four numbers"
                )
            parse = _parse_polygon if has_polygons else _parse_center_box
            with builder.translate_errors(row.path):
                builder.line = row.line
                builder.add_box(row.image, row.label, parse(row.values))

    def _get_config(self, builder: LabelsBuilder) -> YoloConfig:
        directory = builder.path.text.rpartition("/")[0]
        if directory not in self._directory_configs:
            config = self._config
            if config is None or not config.class_names:
                nearest_config = find_yolo_config(builder.path.parent, builder)
                if config is not None and config.keypoint_value_count:
                    config = replace(config, class_names=nearest_config.class_names)
                else:
                    config = nearest_config
            for name in config.class_names.values():
                builder.add_class(name)
            self._directory_configs[directory] = config
        return self._directory_configs[directory]

    def _record_polygon(self, builder: LabelsBuilder, values: list[float]) -> None:
        self._polygon_lengths.add(len(values))
        if len(self._polygon_lengths) > 1:  # all objects have the same number of keypoints
            return
        vote = _vote_for_keypoints(values)
        self._keypoint_votes += vote
        if vote > 0 and not self._first_keypoint_origin:
            self._first_keypoint_origin = f"{builder.path}, line {builder.line}"


def _has_visibility_flags(values: list[float]) -> bool:
    return len(values) > 4 and len(values) % 3 == 1 and set(values[6::3]) <= VISIBILITY_FLAGS


def _is_ambiguous(values: list[float]) -> bool:
    """Return whether a polygon's coordinates at the border, 0 and 1, explain the row's integers."""
    if len(values) == 6:
        return values[5].is_integer()
    return len(values) % 2 == 0 and _has_visibility_flags(values) and max(values[6::3]) <= 1


def _vote_for_keypoints(values: list[float]) -> int:
    """Return 1 if the row is typical of a box and its keypoints, -1 if atypical, else 0."""
    center_x, center_y, width, height = values[:4]

    def is_inside_box(point: tuple[float, ...]) -> bool:
        x, y = point
        is_inside_columns = abs(x - center_x) <= MAX_KEYPOINT_OFFSET * width
        return is_inside_columns and abs(y - center_y) <= MAX_KEYPOINT_OFFSET * height

    points = [point for point in batched(values[4:], 2, strict=True) if any(point)]
    if not all(map(is_inside_box, points)):
        return -1
    # A small polygon is inside that box too, but so is its second vertex, and it fills little.
    if not points or not is_inside_box((width, height)):
        return 1
    _, _, span_x, span_y = enclose_points(points)
    return int(span_x > MAX_KEYPOINT_OFFSET * width and span_y > MAX_KEYPOINT_OFFSET * height)


def _parse_pose(values: list[float], keypoint_value_count: int) -> Box:
    if not 0 <= len(values) - 4 - keypoint_value_count <= 2:  # a score and a track id
        raise ValueError(
            f"expected a class, 4 numbers and the {keypoint_value_count} of kpt_shape; "
            f"got {len(values)} numbers"
        )
    return _parse_center_box(values)


def _parse_center_box(values: list[float]) -> Box:
    x, y, width, height = values[:4]
    if max(abs(x), abs(y), width, height) > MAX_FRACTION:
        raise ValueError("YOLO boxes are fractions of the image, from 0 to 1, not pixels")
    if width < 0 or height < 0:
        raise ValueError(f"a box has the negative size {width:g} x {height:g}")
    return x - width / 2, y - height / 2, width, height


def _parse_polygon(values: list[float]) -> Box:
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            "expected a class and 4 numbers, a polygon, or keypoints that the YAML's "
            f"kpt_shape declares; got {len(values)} numbers"
        )
    if max(map(abs, values)) > MAX_FRACTION:
        raise ValueError("YOLO polygons are fractions of the image, from 0 to 1, not pixels")
    return enclose_coordinates(values)
