"""Parsing of the numbers, flags and shapes in label files."""

import json
import re
from collections.abc import Sequence
from math import cos, hypot, isfinite, nan, radians, sin
from typing import Any

type Box = tuple[float, float, float, float]  # x, y, width, height

TRUE_TEXTS = ("1", "1.0", "1,0", "true", "yes")
FALSE_TEXTS = ("0", "0.0", "0,0", "-1", "false", "no", "", "none", "unspecified")
GROUPED_THOUSANDS = r"^-?[1-9]\d{0,2}[.,]\d{3}$"


def parse_number(value: Any) -> float:
    """Return a finite number from a JSON value, or from text with a decimal point or comma."""
    text = value
    if isinstance(value, str) and "," in value:
        if re.match(GROUPED_THOUSANDS, value.strip()):
            raise ValueError(f"the comma in {value!r} may mark thousands or decimals; use a point")
        text = value.replace(",", ".")
    try:
        number = float(text)
    except TypeError, ValueError, OverflowError:
        number = nan
    if not isfinite(number):
        raise ValueError(f"{value!r:.60} is not a number")
    return number


def parse_numbers(values: Sequence[Any]) -> list[float]:
    """Apply `parse_number` to each value, with a fast path for plain numbers."""
    try:
        numbers = list(map(float, values))
        if isfinite(sum(numbers)):
            return numbers
    except TypeError, ValueError, OverflowError:
        pass
    return list(map(parse_number, values))


def parse_flag(value: Any) -> bool:
    if not value:
        return False
    text = str(value).strip().lower()
    if text not in TRUE_TEXTS and text not in FALSE_TEXTS:
        raise ValueError(f"{value!r:.60} is neither 0 nor 1")
    return text in TRUE_TEXTS


def parse_label(value: Any) -> str:
    if not isinstance(value, str | int):
        raise ValueError(f"a label must be text; got {json.dumps(value):.60}")
    return str(value)


def parse_box(values: Sequence[Any]) -> Box:
    if isinstance(values, str) or len(values) != 4:
        raise ValueError(f"a box needs 4 numbers; got {values!r:.60}")
    x, y, width, height = parse_numbers(values)
    if width < 0 or height < 0:
        raise ValueError(f"a box has the negative size {width:g} x {height:g}")
    return x, y, width, height


def parse_corners(corners: Sequence[Any], *, inclusive: bool = False) -> Box:
    """Convert left, top, right, bottom: continuous from 0, or `inclusive` pixels from 1."""
    left, top, right, bottom = parse_numbers(corners)
    if right < left or bottom < top:
        raise ValueError(f"the corners {left:g}, {top:g} and {right:g}, {bottom:g} are reversed")
    if inclusive:
        return left - 1, top - 1, right - left + 1, bottom - top + 1
    return left, top, right - left, bottom - top


def enclose_points(points: Sequence[Sequence[Any]]) -> Box:
    """Return the bounding box of (x, y) points."""
    if not points or any(len(point) != 2 for point in points):
        raise ValueError("a polygon needs points of two numbers each")
    return enclose_coordinates([coordinate for point in points for coordinate in point])


def enclose_coordinates(coordinates: Sequence[Any]) -> Box:
    """Return the bounding box of x1, y1, x2, y2, ..."""
    if not coordinates or len(coordinates) % 2:
        raise ValueError(f"a polygon needs pairs of numbers; got {len(coordinates)} numbers")
    numbers = parse_numbers(coordinates)
    xs, ys = numbers[::2], numbers[1::2]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def enclose_boxes(boxes: Sequence[Box]) -> Box:
    if len(boxes) == 1:
        return boxes[0]
    corners = [(x, y, x + width, y + height) for x, y, width, height in boxes]
    return enclose_coordinates([coordinate for box in corners for coordinate in box])


def enclose_rotated_box(box: Box, degrees: float) -> Box:
    """Return the bounding box of `box` after a rotation about its center."""
    x, y, width, height = box
    cosine, sine = abs(cos(radians(degrees))), abs(sin(radians(degrees)))
    new_width = width * cosine + height * sine
    new_height = width * sine + height * cosine
    return x - (new_width - width) / 2, y - (new_height - height) / 2, new_width, new_height


def enclose_ellipse(center: Sequence[float], radii: Sequence[float], degrees: float) -> Box:
    """Return the bounding box of an ellipse after a rotation about its center."""
    cosine, sine = cos(radians(degrees)), sin(radians(degrees))
    half_width = hypot(radii[0] * cosine, radii[1] * sine)
    half_height = hypot(radii[0] * sine, radii[1] * cosine)
    return center[0] - half_width, center[1] - half_height, 2 * half_width, 2 * half_height
