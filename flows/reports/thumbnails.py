"""JPEG thumbnails of images, and of the surroundings of boxes."""

import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from fastpyr.core.boxes.annotations import Annotations
from fastpyr.core.common.arrays import Array, Size
from fastpyr.flows.reports.page import MAX_OVERLAYS, Overlay, Section, Tile, encode_data_url
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.sources.reading import read_images

SCENE_SIDE = 640  # pixels along the longer side
CROP_SIDE = 200
CROP_SCALE = 1.4  # a crop's side over the longer side of its box
MIN_BOX_SIDE = 8
BACKGROUND_COLOR = "#22272e"


def build_scene(name: str, caption: str, size: Size, overlays: Sequence[Overlay]) -> Tile:
    height, width = size
    return Tile(name, caption, (0, 0, width, height), overlays)


def build_crop(
    name: str, caption: str, box: Array, style: str, other_overlays: Sequence[Overlay] = ()
) -> Tile:
    x, y, width, height = box.tolist()
    side = max(width, height, MIN_BOX_SIDE) * CROP_SCALE
    view = (x + (width - side) / 2, y + (height - side) / 2, side, side)
    return Tile(name, caption, view, [*other_overlays, Overlay(box.tolist(), style)])


def build_annotation_overlays(annotations: Annotations, title: str) -> list[Overlay]:
    shown = annotations[:MAX_OVERLAYS]
    return [
        Overlay(box, "ignored" if is_ignored else "object", title)
        for box, is_ignored in zip(shown.boxes.tolist(), shown.ignore, strict=True)
    ]


def get_image_names(sections: Sequence[Section]) -> set[str]:
    return {tile.name for section in sections for tile in (*section.scenes, *section.crops)}


def add_thumbnails(
    sections: Sequence[Section], refs: Mapping[str, ImageRef], crop_side: int = CROP_SIDE
) -> list[Section]:
    """Return the sections with a thumbnail or an error in each tile. Each image is read once."""
    requests = defaultdict(list)
    for section in sections:
        for tiles, side in (section.scenes, SCENE_SIDE), (section.crops, crop_side):
            for tile in tiles:
                requests[tile.name].append((tile, side))
    new_tiles = {}
    names = [name for name in refs if name in requests]
    for name, pixels in zip(names, read_images([refs[name] for name in names]), strict=True):
        image = None
        error = str(pixels)
        if isinstance(pixels, np.ndarray):
            error = "the size of the image has changed"
            if refs[name].size in (None, pixels.shape[:2]):
                image = Image.fromarray(pixels)
        for tile, side in requests[name]:
            if image is None:
                new_tiles[id(tile)] = replace(tile, error=error)
            else:
                new_tiles[id(tile)] = replace(tile, url=_render_view(image, tile.view, side))
    return [
        replace(
            section,
            scenes=[new_tiles[id(tile)] for tile in section.scenes],
            crops=[new_tiles[id(tile)] for tile in section.crops],
        )
        for section in sections
    ]


def _render_view(image: Image.Image, view: Sequence[float], longer_side: int) -> str:
    """Return the data URL of the view, padded where it leaves the image."""
    x, y, width, height = view
    scale = longer_side / max(width, height)
    canvas_size = max(1, round(width * scale)), max(1, round(height * scale))
    canvas = Image.new("RGB", canvas_size, BACKGROUND_COLOR)
    corners = np.clip([x, y, x + width, y + height], 0, image.size * 2)
    left, top, right, bottom = ((corners - [x, y, x, y]) * scale).round().astype(int).tolist()
    if right > left and bottom > top:
        resized = image.resize((right - left, bottom - top), box=tuple(corners), reducing_gap=2)
        canvas.paste(resized, (left, top))
    buffer = io.BytesIO()
    canvas.save(buffer, "JPEG", quality=80)
    return encode_data_url(buffer.getvalue(), "jpeg")
