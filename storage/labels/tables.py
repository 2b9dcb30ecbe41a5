"""CSV files of boxes, labelled or detected, as spreadsheets and other tools save them."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fastpyr.core.common.arrays import Array, Float64Array
from fastpyr.errors import InputError
from fastpyr.storage.labels.names import IMAGE_SUFFIX
from fastpyr.storage.labels.paths import LabelPath
from fastpyr.storage.labels.values import GROUPED_THOUSANDS, parse_number

# For each column, its headers in lower case and without punctuation, by precedence.
COLUMN_HEADERS = {
    "image": "image filename file imagepath filepath imagename path imageid img",
    "label": "label class classname labelname category categoryname labels classes name "
    "classid categoryid",
    "score": "score confidence conf",
    "x": "left xmin x1 bboxx x",
    "y": "top ymin y1 bboxy y",
    "center_x": "xcenter centerx xcentre cx xc",
    "center_y": "ycenter centery ycentre cy yc",
    "width": "w bboxwidth boxwidth bboxw width",
    "height": "h bboxheight boxheight bboxh height",
    "xmax": "xmax x2 right",
    "ymax": "ymax y2 bottom",
    "image_width": "imagewidth imgwidth imgw width",
    "image_height": "imageheight imgheight imgh height",
    **{name: name for name in ("x3", "y3", "x4", "y4", "rotation")},
    "angle": "angle theta",
    "ignore": "ignore difficult",
    "crowd": "iscrowd crowd isgroupof",
    "visibility": "visibility",
}
QUADRILATERAL_COLUMNS = ("x", "y", "xmax", "ymax", "x3", "y3", "x4", "y4")
RETINANET_COLUMNS = ("image", "x", "y", "xmax", "ymax", "label")
DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 20  # a title may precede the header
MAX_HEADER_LENGTH = 65536
BLOCK_BYTES = 1 << 22
# A spreadsheet evaluates a cell that starts like this, unless an apostrophe precedes it.
FORMULA_PREFIX = r"'*[=+\-@\t\r]"


@dataclass(frozen=True)
class TableSchema:
    format_name: str
    encoding: str
    delimiter: str
    skipped_line_count: int  # up to and including the header
    column_count: int
    columns: dict[str, int]  # indices by the keys of COLUMN_HEADERS


def find_table_schema(path: LabelPath) -> TableSchema | None:
    """Return the schema, if one of the first lines is a header of boxes or a RetinaNet row."""
    with path.open() as file:
        encoding = json.detect_encoding(file.read(4))
    with io.TextIOWrapper(path.open(), encoding, errors="replace") as text:
        lines = [text.readline(MAX_HEADER_LENGTH) for _ in range(MAX_HEADER_LINE)]
    is_other_table = False
    for line_number, line in enumerate(lines, 1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            headers = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
            if columns := _find_columns(headers, f"{path}, line {line_number}"):
                name = "Open Images CSV" if {"imageid", "labelname"} <= set(headers) else "CSV"
                return TableSchema(name, encoding, delimiter, line_number, len(cells), columns)
            if _is_retinanet_row(cells) and not is_other_table:
                columns = {name: index for index, name in enumerate(RETINANET_COLUMNS)}
                return TableSchema(
                    "RetinaNet CSV", encoding, delimiter, line_number - 1, len(cells), columns
                )
            # Neither an unknown header nor a malformed first row may pass for a title.
            is_other_table |= _has_image_name(cells)
            is_other_table |= sum(map(bool, headers)) >= len(RETINANET_COLUMNS)
    return None


def _find_columns(headers: list[str], origin: str) -> dict[str, int] | None:
    columns: dict[str, int] = {}
    for column, candidates in COLUMN_HEADERS.items():
        indices = (headers.index(name) for name in candidates.split() if name in headers)
        index = next((index for index in indices if index not in columns.values()), None)
        if index is not None:
            columns[column] = index
    has_position = {"x", "y"} <= columns.keys() or {"center_x", "center_y"} <= columns.keys()
    if "image" not in columns or not has_position:
        return None
    for index in columns.values():
        if headers.count(headers[index]) > 1:
            raise InputError(f"{origin}: two columns are called {headers[index]}")
    return columns


def _is_retinanet_row(cells: list[str]) -> bool:
    has_extra_cells = any(cell.strip() for cell in cells[len(RETINANET_COLUMNS) :])
    return len(cells) >= len(RETINANET_COLUMNS) and not has_extra_cells and _has_image_name(cells)


def _has_image_name(cells: list[str]) -> bool:
    return len(cells) > 1 and IMAGE_SUFFIX.search(cells[0].strip()) is not None


@dataclass(frozen=True)
class RowBatch:
    """Consecutive rows of a table, as text."""

    path: LabelPath
    schema: TableSchema
    cells: dict[str, Any]  # an Arrow array of strings for each column
    lines: Array
    decimal_marks: set[str] = field(repr=False)  # those seen so far in the file

    @property
    def has_corners(self) -> bool:
        return {"x", "y", "xmax", "ymax"} <= self.cells.keys()

    @property
    def has_centers(self) -> bool:
        return not {"x", "y"} <= self.cells.keys()

    def reject_rows(self, mask: Any, cause: str) -> None:
        """Raise InputError for the first row that `mask` selects, if there is one."""
        if mask.any():
            raise InputError(f"{self.path}, line {self.lines[mask.argmax()]}: {cause}")

    def get_names(self, column: str) -> Any:
        """Return an Arrow dictionary array, without the apostrophes that escape formulas."""
        encoded = self.cells[column].dictionary_encode()
        names = pc.replace_substring_regex(encoded.dictionary, f"^'({FORMULA_PREFIX})", r"\1")
        return pa.DictionaryArray.from_arrays(encoded.indices, names)

    def get_empty_mask(self, column: str) -> Array:
        return np.asarray(pc.equal(self.cells[column], ""))

    def parse_column(self, column: str) -> Float64Array:
        """Return a column's numbers: NaN for an empty cell, and for all if the column is absent."""
        if column not in self.cells:
            return np.full(len(self.lines), np.nan)
        cells = self.cells[column]
        is_empty = self.get_empty_mask(column)
        self._check_decimal_marks(column)
        if "," in self.decimal_marks:
            cells = pc.replace_substring(cells, ",", ".")
        try:
            values = np.asarray(pc.if_else(is_empty, "nan", cells).cast(pa.float64()))
        except pa.ArrowInvalid:
            values = np.array([_parse_number_or_nan(cell) for cell in cells.to_pylist()])
        if (is_invalid := ~np.isfinite(values) & ~is_empty).any():
            cell = self.cells[column][int(is_invalid.argmax())].as_py()
            self.reject_rows(is_invalid, f"{column} is {cell!r:.60}, which is not a number")
        return values

    def _check_decimal_marks(self, column: str) -> None:
        cells = self.cells[column]
        # Spreadsheets write semicolons where the decimal mark is the comma.
        thousands_mark = "." if self.schema.delimiter == ";" else ","
        for mark in ".,":
            if mark in self.decimal_marks and mark != thousands_mark:
                continue
            has_mark = np.asarray(pc.match_substring(cells, mark))
            if not has_mark.any():
                continue
            if self.decimal_marks - {mark}:
                self.reject_rows(has_mark, f"{column} has a {mark!r}, but other numbers do not")
            self.decimal_marks.add(mark)
            if mark == thousands_mark and column != "score":
                is_grouped = np.asarray(pc.match_substring_regex(cells, GROUPED_THOUSANDS))
                if (is_grouped == has_mark).all() and (mark == "," or not has_mark.all()):
                    cause = f"the {mark!r} in {column} may mark thousands or decimals"
                    self.reject_rows(is_grouped, f"{cause}; remove thousands separators")

    def parse_boxes(self) -> Float64Array:
        """Return x, y, width, height; all NaN for a row that only names an image."""
        columns = ["center_x", "center_y"] if self.has_centers else ["x", "y"]
        columns += ["xmax", "ymax"] if self.has_corners else ["width", "height"]
        is_quadrilateral = self.cells.keys() >= set(QUADRILATERAL_COLUMNS)
        if is_quadrilateral:
            columns = list(QUADRILATERAL_COLUMNS)
        if absent_columns := [column for column in columns if column not in self.cells]:
            raise InputError(f"{self.path} has no {' or '.join(absent_columns)} column")
        boxes = np.column_stack([self.parse_column(column) for column in columns])
        is_empty = np.isnan(boxes)
        self.reject_rows(is_empty.any(axis=1) != is_empty.all(axis=1), "the box lacks a number")
        if is_quadrilateral:
            points = boxes.reshape(-1, 4, 2)
            boxes = np.hstack([points.min(axis=1), points.max(axis=1)])
        if self.has_corners:
            boxes[:, 2:] -= boxes[:, :2]
        elif self.has_centers:
            boxes[:, :2] -= boxes[:, 2:] / 2
        self.reject_rows((boxes[:, 2:] < 0).any(axis=1), "the box has a negative size")
        return boxes


def _parse_number_or_nan(cell: str) -> float:
    try:
        return parse_number(cell)
    except ValueError:
        return np.nan


def read_row_batches(path: LabelPath) -> Iterator[RowBatch]:
    """Yield the rows below the header, without blank rows."""
    if (schema := find_table_schema(path)) is None:
        raise InputError(f"{path} has no header with the columns image, x, y, width, height")
    blank_lines: list[int] = []  # each without the blank lines before it
    errors: list[str] = []

    def handle_invalid_row(row: Any) -> str:
        if row.text.strip(schema.delimiter + " \t"):
            counts = f"{row.actual_columns} cells, but the table has {row.expected_columns} columns"
            errors.append(f"{path}, line {row.number}: {counts}")
            return "error"
        blank_lines.append(row.number - len(blank_lines))
        return "skip"

    next_line = schema.skipped_line_count + 1
    decimal_marks: set[str] = set()
    try:
        for batch in _iterate_arrow_batches(path, schema, handle_invalid_row):
            lines = next_line + np.arange(len(batch))
            lines += np.searchsorted(blank_lines, lines, side="right")
            next_line += len(batch)
            cells = {
                column: pc.utf8_trim_whitespace(batch[str(index)])
                for column, index in schema.columns.items()
            }
            masks = [np.asarray(pc.not_equal(values, "")) for values in cells.values()]
            is_filled = np.any(masks, axis=0)
            cells = {column: values.filter(is_filled) for column, values in cells.items()}
            rows = RowBatch(path, schema, cells, lines[is_filled], decimal_marks)
            rows.reject_rows(rows.get_empty_mask("image"), "the image has no name")
            yield rows
    except (pa.ArrowInvalid, UnicodeError) as error:
        message = errors[0] if errors else f"{path}: {error}"
        if "UTF" in str(error).upper():
            message += "; save it as UTF-8"
        raise InputError(message) from None


def _iterate_arrow_batches(path: LabelPath, schema: TableSchema, handler: Any) -> Iterator[Any]:
    names = [str(index) for index in range(schema.column_count)]
    yield from pyarrow.csv.open_csv(
        pa.BufferReader(path.read_bytes()) if path.is_remote else pa.OSFile(os.fsencode(path.url)),
        pyarrow.csv.ReadOptions(
            use_threads=False,  # with threads, an invalid row has no line number
            block_size=BLOCK_BYTES,
            skip_rows=schema.skipped_line_count,
            column_names=names,
            encoding=schema.encoding.removesuffix("-sig"),
        ),
        pyarrow.csv.ParseOptions(
            delimiter=schema.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=handler,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            include_columns=[names[index] for index in schema.columns.values()],
        ),
    )
