"""The entries of a text or CSV manifest."""

import csv
import io
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from fastpyr.errors import InputError
from fastpyr.storage.io.urls import is_remote, redact_url
from fastpyr.storage.sources.file_views import open_with_retry
from fastpyr.storage.sources.formats import get_file_kind
from fastpyr.storage.sources.table_rows import find_path_column

DIRECTORY_LIKE_COLUMNS = ("image", "file")
# A comma is last, because it also occurs in names and as a decimal separator.
DELIMITERS = "\t;|,"
NO_DELIMITER = "\0"  # `_read_lines` rejects it, so it never splits a line
MAX_LINE_LENGTH = 100_000
SAMPLE_LINE_COUNT = 20


class _TableLayout(NamedTuple):
    first_row: int  # index among the sampled lines
    delimiter: str
    column: int


def make_missing_column_error(url: str) -> InputError:
    return InputError(f"{redact_url(url)} has no column of images: name one path, url or image")


def read_text_entries(url: str, is_table: bool) -> Iterator[str]:
    """Yield each entry. Unless `is_table`, a line is an entry, if there is no header or tab."""
    lines = _read_lines(url)
    if not is_table:
        lines = (line for line in lines if not line.startswith("#"))
    sample = list(islice(filter(str.strip, lines), SAMPLE_LINE_COUNT))
    try:
        layout = _find_header(sample, is_table) or _find_first_row(sample, is_table)
        if layout is not None:
            yield from _read_column(url, chain(sample[layout.first_row :], lines), layout)
        elif is_table:
            raise make_missing_column_error(url)
        else:
            yield from (line.strip().strip('"') for line in chain(sample, lines))
    except csv.Error as error:
        raise InputError(f"cannot read {redact_url(url)}: {error}") from error


def _read_lines(url: str) -> Iterator[str]:
    with open_with_retry(url) as file:
        encoding = "utf-16" if file.read(2) in (BOM_UTF16_LE, BOM_UTF16_BE) else "utf-8-sig"
        file.seek(0)
        text = io.TextIOWrapper(file, encoding, errors="replace")
        for line_number, line in enumerate(iter(lambda: text.readline(MAX_LINE_LENGTH), ""), 1):
            if len(line) == MAX_LINE_LENGTH:
                cause = f"over {MAX_LINE_LENGTH:,} characters"
            elif "\ufffd" in line or "\0" in line:
                cause = "not UTF-8; save it as UTF-8"
            else:
                yield line
                continue
            raise InputError(f"{redact_url(url)}, line {line_number}: {cause}")


def _split_line(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def _is_file_name(cell: str) -> bool:
    return is_remote(cell) or get_file_kind(cell) not in (None, "manifest")


def _find_header(sample: Sequence[str], is_table: bool) -> _TableLayout | None:
    """Return the layout that a header above the first file name gives."""
    layout = None
    for index, line in enumerate(sample):
        rows = {delimiter: _split_line(line, delimiter) for delimiter in DELIMITERS}
        if any(map(_is_file_name, chain.from_iterable(rows.values()))):
            break
        for delimiter, cells in rows.items():
            column = find_path_column(cells)
            if column is not None and len(cells) > 1:
                layout = _TableLayout(index + 1, delimiter, column)
                if sum(map(bool, cells)) > 1:
                    return layout
                break  # a single name may be a title that a spreadsheet padded
        else:
            is_directory = not is_table and (index > 0 or line.strip() in DIRECTORY_LIKE_COLUMNS)
            if layout is None and not is_directory and find_path_column([line]) is not None:
                layout = _TableLayout(index + 1, NO_DELIMITER, 0)
    return layout


def _find_first_row(sample: Sequence[str], is_table: bool) -> _TableLayout | None:
    """Return the layout of a table with no known header: its first column of file names."""
    for index, line in enumerate(sample):
        candidates = []
        for delimiter in DELIMITERS if is_table else "\t":
            cells = _split_line(line, delimiter)
            columns = [column for column, cell in enumerate(cells) if _is_file_name(cell)]
            if len(cells) > 1 and columns:
                candidates.append(_TableLayout(index, delimiter, columns[0]))
        for layout in candidates:
            if all(layout.delimiter in later_line for later_line in sample[index:]):
                return layout
        if _is_file_name(_split_line(line, NO_DELIMITER)[0]):
            return _TableLayout(index, NO_DELIMITER, 0) if is_table else None
        if candidates:
            return candidates[0]
    return None


def _read_column(url: str, lines: Iterator[str], layout: _TableLayout) -> Iterator[str]:
    for row in csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=True):
        for cell in row:
            if "\n" in cell and _has_embedded_row(cell, layout):
                raise InputError(f"{redact_url(url)}: the quote before {cell[:40]!r} is not closed")
        if layout.column < len(row):
            yield row[layout.column].strip()
        elif any(map(str.strip, row)) and any(map(_is_file_name, _split_any(row[0]))):
            raise InputError(
                f"{redact_url(url)}: the row {redact_url(row[0])[:80]!r} has no column "
                f"{layout.column + 1}; separate all rows with {layout.delimiter!r}"
            )


def _split_any(line: str) -> Iterator[str]:
    return (cell.strip() for delimiter in DELIMITERS for cell in line.split(delimiter))


def _has_embedded_row(cell: str, layout: _TableLayout) -> bool:
    """Return whether a quoted cell of several lines has consumed following rows of the table."""
    rows = (line.split(layout.delimiter) for line in cell.splitlines()[1:])
    min_length = 1 if layout.delimiter == NO_DELIMITER else max(2, layout.column + 1)
    return any(len(row) >= min_length and _is_file_name(row[layout.column].strip()) for row in rows)
