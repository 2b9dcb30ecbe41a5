"""Normalization of image and class names, and matching of image names by path suffix."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from operator import attrgetter
from typing import NamedTuple

from fastpyr.errors import InputError
from fastpyr.storage.io.images import SUFFIXES
from fastpyr.storage.io.urls import escape_invalid_utf8

# Only these are extensions: "frame.001" and "frame.002" are two images.
IMAGE_SUFFIX = re.compile(f"(?:{'|'.join(map(re.escape, SUFFIXES))})$", re.IGNORECASE)
# How an image name spells a byte that is not UTF-8.
ESCAPED_BYTE = re.compile(r"\\x([89a-f][0-9a-f])")
_BACKSLASH = re.compile(r"\\(?!x[89a-f][0-9a-f])")
# The frames of sequence S may be in S/, in S/img1/ or in a video S.mp4.
_FRAME_CONTAINER = re.compile(
    r"(?:(?:^|(?<=/))img1/|\.(?:mp4|m4v|mov|mkv|webm|avi|mpe?g|m2?ts|ts|wmv|flv|mxf)(?=/))"
)


class _Candidate(NamedTuple):
    """Labelled names that match an image equally well."""

    # Shared directories, whether the whole image name matched, and whether it matched literally.
    rank: tuple[int, bool, bool]
    image: int
    entries: list[int]


def clean_name(name: str) -> str:
    """Return a relative path with forward slashes, and without `.` and `..` components."""
    name = escape_invalid_utf8(name.strip())
    if "\\" in name:
        name = _BACKSLASH.sub("/", name)
    return "/".join([part for part in name.split("/") if part not in ("", ".", "..")])


def fold_image_name(name: str) -> str:
    """Return a key that is independent of case, extension and Unicode normal form."""
    folded = unicodedata.normalize("NFC", IMAGE_SUFFIX.sub("", name)).casefold()
    return _FRAME_CONTAINER.sub("", folded) if "/" in folded else folded


def fold_class_name(name: str) -> str:
    """Return a key that is independent of case and whitespace.

    A single character keeps its case: `a` and `A` are two classes in character recognition.
    """
    compact = unicodedata.normalize("NFC", "".join(name.split()))
    return compact if len(compact) == 1 else compact.casefold()


def format_truncated_list(values: Iterable[object], count: int = 5) -> str:
    """Format the first `count` values for a message."""
    head = list(islice(values, count + 1))
    text = ", ".join(map(repr, head[:count]))
    return f"{text}, ..." if len(head) > count else text


def pair_names(labelled_names: Sequence[str], image_names: Sequence[str]) -> dict[int, int]:
    """Map the index of each image that has labels to its index in `labelled_names`.

    Two names match if one path is a suffix of the other, in any case and with any extension.
    Longer matches take precedence, and a tie raises InputError.
    """
    pairs: dict[int, int] = {}
    free_entries = {name: entry for entry, name in enumerate(labelled_names)}
    for image, name in enumerate(image_names):
        if name in free_entries:
            pairs[image] = free_entries.pop(name)
    if not free_entries or len(pairs) == len(image_names):
        return pairs

    free_images = {image: name for image, name in enumerate(image_names) if image not in pairs}
    candidates = sorted(_find_candidates(free_entries, free_images), reverse=True)
    paired_entries: set[int] = set()
    for _, group in groupby(candidates, attrgetter("rank")):
        image_by_entry: dict[int, int] = {}
        for _, image, entries in [candidate for candidate in group if candidate.image not in pairs]:
            for entry in (entry for entry in entries if entry not in paired_entries):
                if image in pairs:
                    raise InputError(
                        f"image {image_names[image]!r} matches the labels of both "
                        f"{labelled_names[pairs[image]]!r} and {labelled_names[entry]!r}; "
                        "give the labels of one split or sequence, or a parent directory as source"
                    )
                if image_by_entry.setdefault(entry, image) != image:
                    raise InputError(
                        f"the labels of {labelled_names[entry]!r} match both "
                        f"{image_names[image]!r} and {image_names[image_by_entry[entry]]!r}; "
                        "name the directory and extension in the labels, or exclude one image"
                    )
                pairs[image] = entry
        paired_entries.update(image_by_entry)
    return pairs


def _find_candidates(entries: dict[str, int], images: dict[int, str]) -> Iterator[_Candidate]:
    """Yield every match. Entry lists are shared: many sequences may each have a frame 000001."""
    by_name: dict[tuple[bool, str], list[int]] = defaultdict(list)
    by_suffix: dict[tuple[bool, str], list[int]] = defaultdict(list)
    for name, entry in entries.items():
        for is_literal, key in (True, name), (False, fold_image_name(name)):
            by_name[is_literal, key].append(entry)
            for suffix in _list_path_suffixes(key)[1:]:
                by_suffix[is_literal, suffix].append(entry)
    for image, raw_name in images.items():
        name = clean_name(raw_name)
        for is_literal, key in (True, name), (False, fold_image_name(name)):
            for suffix in _list_path_suffixes(key):
                if matches := by_name.get((is_literal, suffix)):
                    yield _Candidate((suffix.count("/"), suffix == key, is_literal), image, matches)
            if matches := by_suffix.get((is_literal, key)):
                yield _Candidate((key.count("/"), False, is_literal), image, matches)


def _list_path_suffixes(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
