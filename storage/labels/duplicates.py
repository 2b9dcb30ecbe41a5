"""Resolution of images that several label files name."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from fastpyr.core.common.arrays import Array
from fastpyr.errors import InputError
from fastpyr.storage.labels.labels import Labels
from fastpyr.storage.labels.layout import SPLIT

type BoxKey = tuple[float, ...]  # the class index and the rounded box

BOX_DECIMALS = 4


def resolve_duplicate_images(labels: Labels) -> Labels:
    """Return labels whose image names are unique, and whose aliases are unique or absent.

    Files of different splits or directories label different images, whose names get a prefix.
    Other files label one image, and a box that they repeat counts once.
    """
    if labels.format == "CVAT":
        labels = _qualify_frame_names(labels)
    if len(set(labels.images)) < len(labels.images):
        labels = _merge_entries(labels)
    if len(set(labels.aliases)) < len(labels.images):
        return replace(labels, aliases=[])
    return labels


def _group_entries_by_name(labels: Labels) -> dict[str, list[int]]:
    entries_by_name = defaultdict(list)
    for entry, name in enumerate(labels.images):
        entries_by_name[name].append(entry)
    return entries_by_name


def _qualify_frame_names(labels: Labels) -> Labels:
    """Give distinct names to the frames of different videos, whose names are in the aliases."""
    names = list(labels.images)
    for name, entries in _group_entries_by_name(labels).items():
        video_names = [labels.aliases[entry].rpartition("/")[0] for entry in entries]
        if len(set(video_names)) == 1:
            continue
        prefixes = [_get_prefix(labels, entry) for entry in entries]
        if len(set(prefixes)) < len(entries):
            prefixes = video_names
        for entry, prefix in zip(entries, prefixes, strict=True):
            names[entry] = f"{prefix}/{name}".removeprefix("/")
    return replace(labels, images=names)


def _merge_entries(labels: Labels) -> Labels:
    entries_by_name = _group_entries_by_name(labels)
    order = np.argsort(labels.image_indices, kind="stable")
    entry_rows = np.split(
        order, np.searchsorted(labels.image_indices[order], range(1, len(labels.images)))
    )
    keys = np.column_stack([labels.class_indices, labels.annotations.boxes.round(BOX_DECIMALS)])
    names = list(labels.images)
    target_entries = np.arange(len(names))
    is_kept = np.ones(len(labels.annotations), bool)
    for name, entries in entries_by_name.items():
        if len(entries) == 1:
            continue
        box_rows: list[dict[BoxKey, int]] = [
            {tuple(keys[row]): row for row in entry_rows[entry]} for entry in entries
        ]
        prefixes = [_get_prefix(labels, entry) for entry in entries]
        is_copy = all(boxes and boxes.keys() == box_rows[0].keys() for boxes in box_rows)
        if all(prefixes) and len(set(prefixes)) == len(entries) and not is_copy:
            for entry, prefix in zip(entries, prefixes, strict=True):
                names[entry] = f"{prefix}/{name}"
            continue
        target_entries[entries] = entries[0]
        _drop_repeated_boxes(labels, name, box_rows, is_kept)

    kept_entries, new_indices = np.unique(target_entries, return_inverse=True)
    return replace(
        labels,
        images=[names[entry] for entry in kept_entries],
        aliases=[labels.aliases[entry] for entry in kept_entries],
        label_files=[labels.label_files[entry] for entry in kept_entries],
        sizes=labels.sizes[kept_entries],
        is_normalized=labels.is_normalized[kept_entries],
        image_indices=new_indices[labels.image_indices[is_kept]],
        class_indices=labels.class_indices[is_kept],
        annotations=labels.annotations[is_kept],
        visibility=labels.visibility[is_kept],
        origins=labels.origins[is_kept],
    )


def _get_prefix(labels: Labels, entry: int) -> str:
    """Return the split that the label file's name states, else the file's directory."""
    label_file = labels.label_files[entry]
    if split := SPLIT.search(label_file.stem):
        return split[0]
    return label_file.parent.get_relative_name(labels.layout.root)


def _drop_repeated_boxes(
    labels: Labels, name: str, box_rows: list[dict[BoxKey, int]], is_kept: Array
) -> None:
    """For each class, keep the boxes of the file that has all of them; refuse if none has."""
    for category in {key[0] for boxes in box_rows for key in boxes}:
        by_file = [{key: boxes[key] for key in boxes if key[0] == category} for boxes in box_rows]
        complete, *others = sorted(by_file, key=len, reverse=True)
        for key, row in (item for boxes in others for item in boxes.items()):
            if key not in complete:
                other_origin = labels.origins.format_origin(next(iter(complete.values())))
                raise InputError(
                    f"{labels.origins.format_origin(row)}: image {name!r} is labelled twice, with "
                    f"other boxes in {other_origin}; name one file, or merge the files"
                )
            is_kept[row] = False
