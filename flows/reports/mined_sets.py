"""The report of a mined set, in which users review its hardest negatives."""

from collections.abc import Mapping, Sequence
from math import ceil
from pathlib import PurePath
from typing import Any

from fastpyr.flows.engine.recorded_images import resolve_recorded_images
from fastpyr.flows.reports.jobs import build_failure_sections, get_job_metrics
from fastpyr.flows.reports.page import Page, Section, Tile, format_cell, plot_histograms
from fastpyr.flows.reports.thumbnails import add_thumbnails, build_crop, get_image_names
from fastpyr.storage.io.files import compute_digest
from fastpyr.storage.labels import reviews
from fastpyr.storage.labels.layout import get_image_locations
from fastpyr.storage.results.mined_sets import MinedSet, read_mined_classes, read_origins

MAX_CROPS = 3000  # of all classes together
REVIEW_CROP_SIDE = 144
_NOTE = (
    "An object among the negatives teaches a model to reject its own class. Mark a crop as "
    "object if its box fits one, and as ignore if it fits badly or you cannot tell. Then save, "
    "and give the file to train or mine as a further --labels. This browser keeps the marks."
)


def build_mined_set_page(metadata: Mapping[str, Any], url: str) -> Page:
    classes = [mined_set for mined_set in read_mined_classes(url) if len(mined_set.negatives)]
    sections = build_failure_sections(url, metadata["failed"])
    if classes:
        scores = {mined_set.label: mined_set.negatives.scores for mined_set in classes}
        review = _build_review(classes, url, PurePath(metadata["path"]).stem)
        sections.append(Section("Hardest negatives", _NOTE, review=review))
        sections.append(Section("Scores", plots=[plot_histograms(scores, "score", "negatives")]))
    counts = {
        "negatives": sum(len(mined_set.negatives) for mined_set in classes),
        "from images": len({name for mined_set in classes for name in mined_set.negatives.images}),
    }
    return Page(get_job_metrics(metadata) | counts, sections)


def _build_review(classes: Sequence[MinedSet], url: str, name: str) -> dict[str, Any]:
    galleries = []
    for mined_set in classes:
        hardest = mined_set.negatives[: ceil(MAX_CROPS / len(classes))]
        rows = zip(hardest.images, hardest.scores, hardest.boxes, strict=True)
        crops = [build_crop(image, f"{score:.3g}", box, "false") for image, score, box in rows]
        galleries.append(Section(mined_set.label, crops=crops))
    refs = resolve_recorded_images(url, get_image_names(galleries))
    locations = get_image_locations(read_origins(url).values())
    records = []
    for gallery in add_thumbnails(galleries, refs, REVIEW_CROP_SIDE):
        label = gallery.title
        entries = [_describe_crop(tile, label, locations[tile.name]) for tile in gallery.crops]
        records.append({"label": format_cell(label), "crops": entries})
    return {
        "format": reviews.FORMAT,
        "version": reviews.VERSION,
        "fileName": f"{name}-review.json",
        "classes": records,
    }


def _describe_crop(tile: Tile, label: str, location: str) -> dict[str, Any]:
    box = [round(value, 2) for value in tile.overlays[0].box]
    return {
        "id": compute_digest(location, tile.name, label, box),  # equal in any report of this box
        "image": tile.name,
        "location": location,
        "label": label,
        "box": box,
        "side": round(tile.view[2], 2),
        "caption": tile.caption,
        "url": tile.url,
        "error": tile.error and format_cell(tile.error),
    }
