"""The accumulator that every label reader fills, and the location of errors in label files."""

import csv
from array import array
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from math import nan
from typing import Any

import numpy as np

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.common.arrays import Array, Float64Array
from fastpyr.errors import InputError
from fastpyr.storage.labels.labels import EVERY_CLASS, Labels
from fastpyr.storage.labels.layout import Layout
from fastpyr.storage.labels.names import IMAGE_SUFFIX, clean_name, fold_class_name
from fastpyr.storage.labels.paths import LabelPath
from fastpyr.storage.labels.validation import BoxOrigins
from fastpyr.storage.labels.values import Box, enclose_boxes, parse_number

MALFORMED_FILE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, SyntaxError, csv.Error)
MAX_FRAME_COUNT = 2_000_000  # frames that one label file may declare
MAX_NAME_LENGTH = 4096  # matching a name takes memory quadratic in its length
FRACTION_TOLERANCE = 0.1  # a normalized box may leave the unit square by this much


class Column(IntEnum):
    """The columns of the builder's table of boxes."""

    IMAGE, CATEGORY, X, Y, WIDTH, HEIGHT, IGNORE, REGION, VISIBILITY, LINE = range(10)


BOX = slice(Column.X, Column.HEIGHT + 1)


class LabelsBuilder:
    """Accumulates the images and boxes of one or more label files."""

    def __init__(self, root: LabelPath, line_format: str = "line {}") -> None:
        self.root = root
        self.path = root  # the file that is being read
        self.line_format = line_format
        self.line: int | None = None  # readers keep it at the line or element being read
        self.context = ""  # describes the position when no `line` applies
        self.implies_empty = False
        self.is_normalized = False  # applies to the images that are added next
        # The first pixel's coordinate in a file that gives corners; None for other encodings.
        self.corner_origin: int | None = None
        self.classes: list[str] = []
        self.images: list[str] = []
        self.image_ids: dict[str, int | str] = {}
        self.class_ids: dict[str, int | str] = {}
        self.class_aliases: dict[str, str] = {}
        self.exhaustive_classes: dict[str, frozenset[str]] = {}
        self._class_indices: dict[str, int] = {}  # by spelling, and by folded name
        self._image_indices: dict[str, int] = {}  # of the current file
        self._groups: dict[tuple[int, int, Hashable], int] = {}  # the row of each group
        self._has_file_per_image = False
        self._aliases: list[str] = []
        self._files: list[LabelPath] = []
        self._corner_origins = array("d")  # for each file
        self._file_indices = array("i")  # for each image, like the next two
        self._normalized_flags = array("b")
        self._sizes = array("d")
        self._rows = array("d")

    @contextmanager
    def translate_errors(self, path: LabelPath) -> Iterator[None]:
        """Convert the errors of a malformed file to an InputError with its path and line."""
        self.line = None
        self.context = ""
        try:
            yield
        except InputError:
            raise
        except UnicodeError as error:
            raise InputError(f"{path} is not Unicode text; save it as UTF-8 ({error})") from None
        except RecursionError:
            raise InputError(f"{path} is nested too deeply to be a label file") from None
        except MALFORMED_FILE_ERRORS as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            if isinstance(error, TypeError | AttributeError):
                cause = f"a value has the wrong type ({error})"
            position = self.context if self.line is None else self.line_format.format(self.line)
            origin = f"{path}, {position}" if position else str(path)
            raise InputError(f"{origin}: {cause}") from None

    def begin_file(self, path: LabelPath) -> None:
        self.path = path
        self._files.append(path)
        self._corner_origins.append(nan)
        self._image_indices = {}

    def discard_file(self) -> None:
        """Remove the images of the current file, which has no boxes and is not a label file."""
        count = len(self.images) - len(self._image_indices)
        del self.images[count:], self._aliases[count:], self._file_indices[count:]
        del self._normalized_flags[count:], self._sizes[2 * count :]
        del self._files[-1], self._corner_origins[-1]

    def iterate_lines(self) -> Iterator[str]:
        """Yield the lines of the current file that are neither blank nor comments."""
        for line_number, raw_line in enumerate(self.path.read_text().splitlines(), 1):
            self.line = line_number
            line = raw_line.strip()
            # A comment has a space after its mark; "#REF!" is a spreadsheet's invalid number.
            is_comment = line.startswith(("#", "%")) and not line[1:2].strip()
            if line.strip(",;") and not is_comment:
                yield line

    def add_file_image(self, stated_name: str = "", height: Any = None, width: Any = None) -> int:
        """Add the image of a file that labels one image, and name it after that file.

        `stated_name` is only an alias, because it goes stale when files are renamed.
        """
        self._has_file_per_image = True
        relative_name = self.path.get_relative_name(self.root)
        name = f"/{relative_name.rpartition('.')[0] or relative_name}"
        name = name.replace("/labels/", "/images/")
        alias = clean_name(stated_name) if stated_name else name.rpartition("/")[2]
        if stated_name and not IMAGE_SUFFIX.search(name) and (suffix := IMAGE_SUFFIX.search(alias)):
            name += suffix[0]
        return self.add_image(name, height, width, alias)

    def add_image(self, name: str, height: Any = None, width: Any = None, alias: str = "") -> int:
        if not (name := clean_name(name)):
            raise ValueError("an image has no name")
        if (length := max(len(name), len(alias))) > MAX_NAME_LENGTH:
            raise ValueError(
                f"an image name may have at most {MAX_NAME_LENGTH:,} characters; got {length:,}"
            )
        if name in self._image_indices:
            raise ValueError(f"image {name!r} is labelled twice")
        size = (nan, nan)
        if height and width:
            size = parse_number(height), parse_number(width)
        self._sizes.extend(size if min(size) > 0 else (nan, nan))
        self._aliases.append(alias or name)
        self._normalized_flags.append(self.is_normalized)
        self._file_indices.append(len(self._files) - 1)
        if self.corner_origin is not None:
            self._corner_origins[-1] = self.corner_origin
        self._image_indices[name] = len(self.images)
        self.images.append(name)
        return len(self.images) - 1

    def get_or_add_image(
        self, name: str, height: Any = None, width: Any = None, alias: str = ""
    ) -> int:
        """Return the index of an image, in a format that names the image with each box."""
        index = self._image_indices.get(clean_name(name))
        return self.add_image(name, height, width, alias) if index is None else index

    def add_class(self, label: str) -> int:
        """Return the index of a class. Spellings that differ in case or spaces are one class."""
        if (index := self._class_indices.get(label)) is not None:
            return index
        if not (key := fold_class_name(label)):
            raise ValueError("a label is empty")
        index = self._class_indices.setdefault(key, len(self.classes))
        if index == len(self.classes):
            self.classes.append(" ".join(label.split()))
        self._class_indices[label] = index
        return index

    def add_box(
        self,
        image: int,
        label: str | None,
        box: Box,
        *,
        ignore: bool = False,
        region: bool = False,
        visibility: float = nan,
        group: Hashable = None,
    ) -> None:
        """Add a box. Without a `label`, it is a region that every class ignores.

        Boxes of one image and class that share a `group` are parts of one object.
        """
        category = EVERY_CLASS if label is None else self.add_class(label)
        if group is not None:
            offset = self._groups.setdefault((image, category, group), len(self._rows))
            if offset < len(self._rows):
                columns = slice(offset + BOX.start, offset + BOX.stop)
                x, y, width, height = self._rows[columns]
                self._rows[columns] = array("d", enclose_boxes([(x, y, width, height), box]))
                return
        region = region or label is None
        line = self.line or 0
        self._rows.extend((image, category, *box, ignore or region, region, visibility, line))

    def add_rows(self, rows: Float64Array) -> None:
        """Add many boxes, as an array with the columns of `Column`."""
        self._rows.frombytes(rows.ravel().view(np.uint8).data)

    def build(self, path: LabelPath, format_name: str) -> Labels:
        rows = np.frombuffer(self._rows).reshape(-1, len(Column))
        image_indices = rows[:, Column.IMAGE].astype(np.int32)
        file_indices = np.array(self._file_indices, np.int32)
        lines = rows[:, Column.LINE].astype(np.int32)
        origins = BoxOrigins(self._files, self.line_format, file_indices[image_indices], lines)
        boxes = rows[:, BOX].copy()
        sizes = np.array(self._sizes).reshape(-1, 2)
        is_normalized = np.array(self._normalized_flags, bool)
        is_in_pixels = ~is_normalized[image_indices]
        is_normalized |= self._resolve_fractions(boxes, is_in_pixels, origins)[file_indices]
        scales = np.where(is_normalized[:, None] & ~np.isnan(sizes), sizes, 1)
        boxes *= np.tile(scales[image_indices, ::-1], 2)
        return Labels(
            path=str(path),
            format=format_name,
            classes=tuple(self.classes),
            implies_empty=self.implies_empty,
            layout=Layout(self.root, self._has_file_per_image, len(self._files)),
            images=self.images,
            aliases=self._aliases,
            label_files=[self._files[index] for index in self._file_indices],
            sizes=sizes,
            is_normalized=is_normalized,
            image_indices=image_indices,
            class_indices=rows[:, Column.CATEGORY].astype(np.int32),
            annotations=Annotations(boxes, rows[:, Column.IGNORE] > 0, rows[:, Column.REGION] > 0),
            visibility=rows[:, Column.VISIBILITY].copy(),
            origins=origins,
            image_ids=self.image_ids,
            class_ids=self.class_ids,
            class_aliases=self.class_aliases,
            exhaustive_classes=self.exhaustive_classes,
        )

    def _resolve_fractions(
        self, boxes: Float64Array, is_in_pixels: Array, origins: BoxOrigins
    ) -> Array:
        """Return a mask of the files whose "pixels" are all within the unit square.

        Corners then are fractions of the image, and `boxes` is corrected in place. With a width
        and a height, x and y may be the corner or the center, so such a file is refused.
        """
        corner_origins = np.array(self._corner_origins)[origins.file_indices]
        stated_boxes = boxes + np.nan_to_num(corner_origins)[:, None] * [1, 1, -1, -1]
        fits_unit_square = (np.abs(stated_boxes - 0.5) <= 0.5 + FRACTION_TOLERANCE).all(axis=1)
        has_fraction = (stated_boxes[fits_unit_square] % 1 > 0).any(axis=1)
        is_fractional = np.zeros(len(self._files), bool)
        is_fractional[origins.file_indices[fits_unit_square][has_fraction]] = True
        is_fractional[origins.file_indices[~(fits_unit_square & is_in_pixels)]] = False
        is_selected = is_fractional[origins.file_indices]
        if (is_ambiguous := is_selected & np.isnan(corner_origins)).any():
            origins.reject_first(
                is_ambiguous,
                "all boxes of the file are smaller than one pixel; if they are fractions of the "
                "image, x and y may be the corner or the center, so convert them to pixels",
            )
        boxes[is_selected] = stated_boxes[is_selected]
        return is_fractional
