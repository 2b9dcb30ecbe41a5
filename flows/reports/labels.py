"""The report of a set of labels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fastpyr.cluster.runner import connect
from fastpyr.errors import InputError
from fastpyr.flows.engine.mapping import list_images
from fastpyr.flows.reports.page import (
    MAX_OVERLAYS,
    Overlay,
    Page,
    Section,
    Table,
    get_label_style,
    plot_histograms,
)
from fastpyr.flows.reports.thumbnails import add_thumbnails, build_crop, build_scene
from fastpyr.storage.io.images import read_image_size_from_url
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.urls import Location
from fastpyr.storage.labels.labels import EVERY_CLASS, Labels
from fastpyr.storage.labels.summary import describe_labels
from fastpyr.storage.pyramid_store.source import get_original_refs

SCENE_COUNT = 24
CROPS_PER_SCENE = 2


def build_labels_page(labels: Labels, label: str | None, images: Location | None) -> Page:
    """Describe `labels`, and draw those of a sample of images; with `label`, of that class."""
    class_index = None if label is None else labels.classes.index(labels.select_class(label))
    if images is None:
        metadata = describe_labels(labels)
        matched_labels, refs = _find_sample_images(labels, class_index)
    else:
        with connect() as runner:
            ref_list = list_images(runner, images, with_sizes=True)
        labels = matched_labels = labels.match_refs([ref for ref in ref_list if not ref.error])
        metadata = describe_labels(labels)
        refs_by_name = {ref.name: ref for ref in ref_list}
        names = [labels.images[index] for index in _sample_images(labels, class_index)]
        refs = dict(
            zip(names, get_original_refs([refs_by_name[name] for name in names]), strict=True)
        )
    sections = [_build_class_section(metadata, labels)]
    sections += add_thumbnails(_build_galleries(matched_labels, list(refs), class_index), refs)
    keys = ("format", "images", "empty_images", "boxes", "ignored")
    return Page({key.replace("_", " "): metadata[key] for key in keys}, sections)


def _sample_images(labels: Labels, class_index: int | None) -> list[int]:
    """Return the indices of evenly spaced images that have a box."""
    images = (
        labels.image_indices
        if class_index is None
        else labels.image_indices[labels.class_indices == class_index]
    )
    images = np.unique(images)
    positions = np.linspace(0, len(images) - 1, min(len(images), SCENE_COUNT)).round().astype(int)
    return list(images[positions].tolist())


def _find_sample_images(
    labels: Labels, class_index: int | None
) -> tuple[Labels, dict[str, ImageRef]]:
    """Return the labels and references of the sampled images that are beside the label files."""
    refs = {}
    name_by_entry = {}
    for index in _sample_images(labels, class_index):
        name = labels.images[index]
        if path := labels.layout.find_image_file(name, labels.label_files[index]):
            refs[name] = ImageRef(name, path.url, size=read_image_size_from_url(path.url))
            name_by_entry[index] = name
    if not refs and len(labels.annotations):
        raise InputError(f"the images of {labels.path} are not beside it; name them with --images")
    if not refs:
        return labels, refs
    sample = labels.select_images(name_by_entry, [])
    sample = replace(sample, layout=replace(sample.layout, file_count=1))  # the names are exact
    return sample.match_images({name: ref.size for name, ref in refs.items()}), refs


def _build_class_section(metadata: Mapping[str, Any], labels: Labels) -> Section:
    rows = []
    for name, summary in metadata["classes"].items():
        sizes = [summary.get(f"{side}_min_median_max", ()) for side in ("width", "height")]
        size_cells = [" / ".join(f"{value:.4g}" for value in values) for values in sizes]
        rows.append([name, summary["boxes"], summary["ignored"], summary["images"], *size_cells])
    header = ("class", "boxes", "ignored", "images", "width*", "height*")
    heights = {
        name: labels.annotations.boxes[labels.class_indices == labels.classes.index(name), 3]
        for name in labels.count_boxes()
    }
    unit = metadata["size_unit"]
    plots = [plot_histograms(heights, f"height ({unit})", "boxes")] if heights else []
    note = f"* Minimum / median / maximum. Unit: {unit}."
    return Section("Classes", note, Table.from_rows(header, rows, len(rows)), plots)


def _build_galleries(labels: Labels, names: list[str], class_index: int | None) -> list[Section]:
    image_indices = {name: index for index, name in enumerate(labels.images)}
    scenes = []
    crops = []
    for name in names:
        is_selected = labels.image_indices == image_indices[name]
        if class_index is not None:
            is_selected &= np.isin(labels.class_indices, (class_index, EVERY_CLASS))
        rows = np.flatnonzero(is_selected)
        overlays = [_build_overlay(labels, row) for row in rows[:MAX_OVERLAYS]]
        height, width = labels.sizes[image_indices[name]].astype(int).tolist()
        scenes.append(build_scene(name, f"{len(rows):,} labelled", (height, width), overlays))
        for overlay in overlays[:CROPS_PER_SCENE]:
            crops.append(build_crop(name, overlay.title, np.array(overlay.box), overlay.style))
    note = "A sample from across the set. Ignored boxes are dashed and gray."
    return [Section("Images", note, scenes=scenes), Section("Objects", crops=crops)]


def _build_overlay(labels: Labels, row: int) -> Overlay:
    category = int(labels.class_indices[row])
    title = "ignored region" if category == EVERY_CLASS else labels.classes[category]
    style = "ignored" if labels.annotations.ignore[row] else get_label_style(category)
    return Overlay(labels.annotations.boxes[row].tolist(), style, title, text=title)
