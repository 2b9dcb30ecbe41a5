"""Matching of labels to images by their positions in a data set's directory layout."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

from fastpyr.errors import InputError
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.labels.names import IMAGE_SUFFIX, clean_name, fold_image_name, pair_names
from fastpyr.storage.labels.paths import LabelPath, normalize_location
lazy from fastpyr.storage.pyramid_store.source import get_original_refs

# Returns the path or URL of each image name. It is called only if names are not sufficient.
type Locator = Callable[[], Mapping[str, str]]

IMAGE_DIRECTORIES = ("images", "JPEGImages", "image_2", "img")
LABEL_DIRECTORIES = ("labels", "annotations", "label_2", "ann")
ROLE_DIRECTORIES = frozenset(name.lower() for name in IMAGE_DIRECTORIES + LABEL_DIRECTORIES)
SPLIT = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?\d*(?![a-z])", re.IGNORECASE)
COMMON_IMAGE_SUFFIXES = (".jpg", ".png", ".jpeg", ".JPG", ".PNG", ".JPEG", ".webp", ".bmp", ".tif")


@dataclass(frozen=True)
class Layout:
    """Where the label files of a data set are."""

    root: LabelPath
    has_file_per_image: bool  # image names then derive from the paths of the label files
    file_count: int

    def get_position(self, name: str, label_file: LabelPath) -> str:
        """Return the path that the image `name` would have beside its labels."""
        if self.has_file_per_image:
            return f"{self.root.text}/{name}"
        directory = label_file.text.rpartition("/")[0]
        if f"{self.root.text}/{name}".startswith(f"{directory}/"):
            directory = self.root.text
        return f"{directory}/{name}"

    def find_image_file(self, name: str, label_file: LabelPath) -> LabelPath | None:
        """Return the file of the image `name`, if it is at a conventional position."""
        relative_name = self.get_position(name, label_file).removeprefix(f"{self.root.text}/")
        names = [relative_name]
        if not IMAGE_SUFFIX.search(name):
            names = [relative_name + suffix for suffix in COMMON_IMAGE_SUFFIXES]
        splits = [match[0] for match in SPLIT.finditer(label_file.stem)]
        candidates = (path for name in names for path in _list_image_paths(self.root, name, splits))
        return next((path for path in candidates if path.is_file()), None)


def _list_image_paths(root: LabelPath, name: str, splits: list[str]) -> Iterator[LabelPath]:
    yield root / name
    # Two ancestors suffice for the deepest convention, labels/train.
    parts = f"{root.parent.name}/{root.name}/{name}".split("/")
    base = root / "../.."
    for index, part in enumerate(parts[:-1]):
        if part.lower() in LABEL_DIRECTORIES:
            for role, split in product((*IMAGE_DIRECTORIES, "."), (".", *splits)):
                yield base / "/".join([".", *parts[:index], role, split, *parts[index + 1 :]])
    for ancestor, role in product((".", ".."), (*IMAGE_DIRECTORIES, ".")):
        yield root / f"{ancestor}/{role}/{name}"


def get_image_locations(refs: Iterable[ImageRef]) -> dict[str, str]:
    """Map each image name to its path or URL. A container counts as a directory."""
    refs = list(refs)
    original_refs = refs
    if any(ref.is_stored for ref in refs):
        with suppress(InputError, OSError):  # a result outlives the store that it was made from
            original_refs = get_original_refs(refs)
    locations = {}
    for ref, original in zip(refs, original_refs, strict=True):
        location = normalize_location(original.url)
        if original.kind != "image":
            container_name = location.rpartition("/")[2]
            location = f"{location}/{ref.name.rpartition(f'{container_name}/')[2]}"
        locations[ref.name] = location
    return locations


class ImageMatcher:
    """Pairs a job's images with labelled entries: by position first, then by name."""

    def __init__(
        self,
        layout: Layout,
        entry_names: Sequence[str],
        entry_files: Sequence[LabelPath],
        image_names: Sequence[str],
    ) -> None:
        self._layout = layout
        self._entry_names = entry_names
        self._entry_files = entry_files
        self._image_names = image_names

    def pair_images(self, aliases: Sequence[str], locator: Locator | None) -> dict[int, int]:
        """Map image indices to entry indices. `aliases` are tried if no entry name matches."""
        names = self._image_names
        common_count = len(set(names).intersection(self._entry_names))
        is_exact = common_count == min(len(names), len(self._entry_names))
        if is_exact and self._layout.file_count == 1:
            return pair_names(self._entry_names, names)
        locations = locator() if locator else {}
        paths = [clean_name(locations.get(name, name)) for name in names]
        position_pairs = self._pair_by_position(paths) if locations else {}
        pairs = self._pair_by_name(self._entry_names, paths, position_pairs)
        return pairs or self._pair_by_name(aliases, paths, {})

    def _pair_by_position(self, paths: list[str]) -> dict[int, int]:
        positions = map(
            self._layout.get_position, self._entry_names, self._entry_files, strict=True
        )
        entries = _index_unique_positions(map(clean_name, positions))
        images = _index_unique_positions(paths)
        return {image: entries[key] for key, image in images.items() if key in entries}

    def _pair_by_name(
        self, entry_names: Sequence[str], paths: list[str], position_pairs: dict[int, int]
    ) -> dict[int, int]:
        pairs = dict(position_pairs)
        names = dict(enumerate(self._image_names))
        entries = dict(enumerate(entry_names))
        qualified_entries = {entry: name for entry, name in entries.items() if "/" in name}
        _extend_pairs(pairs, qualified_entries, dict(enumerate(paths)))

        # The labels know these directories, so an entry of another directory is another image.
        directories = [path.rpartition("/")[0] for path in paths]
        known_directories = {directories[image] for image in pairs} - {""}
        bare_entries = {entry: name for entry, name in entries.items() if "/" not in name}
        known = {image: names[image] for image in names if directories[image] in known_directories}
        unknown = {image: name for image, name in names.items() if image not in known}
        _extend_pairs(pairs, bare_entries, known)
        _extend_pairs(pairs, entries, unknown)
        if not self._layout.has_file_per_image:
            return pairs
        return {
            image: entry
            for image, entry in pairs.items()
            if image in position_pairs or not self._labels_other_subset(entry, paths[image])
        }

    def _labels_other_subset(self, entry: int, image_path: str) -> bool:
        """Return whether the entry is of another split, or of an image in a sibling directory."""
        name = self._entry_names[entry]
        if not _is_same_split(name, image_path):
            return True
        if ROLE_DIRECTORIES.isdisjoint(image_path.casefold().split("/")):
            return False  # it is outside the layout, so it may be a copy
        label_file = self._entry_files[entry]
        root = _get_subset_directories(f"{clean_name(self._layout.root.text)}/")
        expected = _get_subset_directories(clean_name(self._layout.get_position(name, label_file)))
        actual = _get_subset_directories(image_path)
        is_sibling = len(actual) == len(expected) and actual != expected
        is_inside_root = actual[: len(root)] == root
        return (
            is_sibling
            and is_inside_root
            and self._layout.find_image_file(name, label_file) is not None
        )


def _get_subset_directories(path: str) -> list[str]:
    return [part for part in path.casefold().split("/")[:-1] if part not in ROLE_DIRECTORIES]


def _extend_pairs(pairs: dict[int, int], entries: dict[int, str], images: dict[int, str]) -> None:
    """Add the pairs by name among those `entries` and `images` that are not paired yet."""
    paired_entries = set(pairs.values())
    free_entries = [entry for entry in entries if entry not in paired_entries]
    free_images = [image for image in images if image not in pairs]
    new_pairs = pair_names(
        [entries[entry] for entry in free_entries], [images[image] for image in free_images]
    )
    pairs.update((free_images[image], free_entries[entry]) for image, entry in new_pairs.items())


def _index_unique_positions(paths: Iterable[str]) -> dict[str, int]:
    """Index the paths by a key that is equal for `labels/val/a` and `images/val/a.png`."""
    keys = []
    for path in paths:
        *directories, name = fold_image_name(path).split("/")
        keys.append(
            "/".join([*(part for part in directories if part not in ROLE_DIRECTORIES), name])
        )
    counts = Counter(keys)
    return {key: index for index, key in enumerate(keys) if counts[key] == 1}


def _is_same_split(entry_name: str, image_path: str) -> bool:
    """Return False if the nearest directories name different splits, such as train and val."""
    splits = set()
    for path in entry_name, image_path:
        matches = filter(None, map(SPLIT.fullmatch, reversed(path.split("/")[-3:-1])))
        if match := next(matches, None):
            splits.add(match[1].lower())
    return len(splits) <= 1
