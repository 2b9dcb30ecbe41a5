"""The boxes and images that `extract` takes from a result, a table or a mined set."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import isnan

import numpy as np
import pandas as pd

from fastpyr.core.boxes.detections import BOX_COLUMNS
from fastpyr.errors import InputError
from fastpyr.flows.engine.recorded_images import resolve_images, resolve_recorded_images
from fastpyr.storage.io.refs import ImageRef
from fastpyr.storage.io.urls import redact_url, to_absolute_url
from fastpyr.storage.results import mined_sets
from fastpyr.storage.results.extracts import Box
from fastpyr.storage.results.table_results import DetectionSource, open_results
from fastpyr.storage.sources.video_frames import get_frame_info

COLUMNS = ["image", "label", "score", *BOX_COLUMNS, "probability"]
RANK_COLUMNS = ["probability", "score", "image"]  # scores of different classes are not comparable


@dataclass(frozen=True)
class BoxSource:
    """Scored boxes, and access to their images."""

    name: str
    labels: Sequence[str]
    iterate_boxes: Callable[[], Iterator[pd.DataFrame]]
    iterate_image_names: Callable[[], Iterator[str]]  # also of images without a box
    resolve_images: Callable[[Collection[str]], dict[str, ImageRef]]


def open_box_source(result: DetectionSource) -> BoxSource:
    is_path = isinstance(result, str | os.PathLike)
    if is_path and not os.fspath(result):
        raise InputError("result must be a path, a URL or a table; got an empty string")
    if is_path and mined_sets.is_mined_set(result):
        return _open_mined_set(to_absolute_url(result))
    results = open_results(result)

    def iterate_boxes() -> Iterator[pd.DataFrame]:
        for table in results.iterate_tables("detections"):
            columns = [name for name in COLUMNS if name in table.column_names]
            yield table.select(columns).to_pandas().reindex(columns=COLUMNS)

    def iterate_image_names() -> Iterator[str]:
        for table in results.iterate_tables("images", ["image", "error"]):
            yield from table["image"].filter(table["error"].is_null()).to_pylist()

    name = redact_url(to_absolute_url(result)) if is_path else "a table"
    resolve = partial(resolve_images, results)
    return BoxSource(name, list(results.aspects), iterate_boxes, iterate_image_names, resolve)


def _open_mined_set(url: str) -> BoxSource:
    mined_set = mined_sets.read_mined_set(url)
    negatives = mined_set.negatives
    table = pd.DataFrame(negatives.boxes, columns=list(BOX_COLUMNS)).assign(
        image=negatives.images, label=mined_set.label, score=negatives.scores, probability=np.nan
    )

    return BoxSource(
        name=redact_url(url),
        labels=[mined_set.label],
        iterate_boxes=lambda: iter([table[COLUMNS]]),
        iterate_image_names=lambda: iter(()),
        resolve_images=partial(resolve_recorded_images, url),
    )


def select_boxes(
    source: BoxSource, labels: Sequence[str], threshold: float | None, top: int | None
) -> dict[str, list[Box]]:
    """Return the boxes that pass the filters, best first, by image name."""
    for label in labels:
        if label not in source.labels:
            raise InputError(f"label must be one of {', '.join(source.labels)}; got {label!r}")

    def iterate_matches() -> Iterator[pd.DataFrame]:
        for table in source.iterate_boxes():
            if labels:
                table = table[table["label"].isin(labels)]
            if threshold is not None:
                table = table[table["score"].astype(float) > threshold]
            yield table

    top_names = None if top is None else _find_top_images(iterate_matches(), top)
    boxes: dict[str, list[Box]] = {}
    for table in iterate_matches():
        if top_names is not None:
            table = table[table["image"].isin(top_names)]
        table = _sort_by_rank(table)
        for name, *values, probability in zip(
            *(table[name].tolist() for name in COLUMNS), strict=True
        ):
            box = Box._make([*values, None if isnan(probability) else probability])
            boxes.setdefault(name, []).append(box)
    return boxes


def _sort_by_rank(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values(RANK_COLUMNS, ascending=[False, False, True])


def _find_top_images(tables: Iterator[pd.DataFrame], count: int) -> list[str]:
    """Return the `count` images with the best boxes, holding no more than that between tables."""
    best_rows = None
    for table in tables:
        candidates = pd.concat([best_rows, table[RANK_COLUMNS]])
        best_rows = _sort_by_rank(candidates).drop_duplicates("image").head(count)
    return [] if best_rows is None else list(best_rows["image"])


def resolve_sources(
    source: BoxSource, names: Collection[str], with_whole_videos: bool
) -> list[ImageRef]:
    """Return the named images in reading order; on request, with all frames of their videos."""
    refs = source.resolve_images(names)
    if unknown_name := next((name for name in names if name not in refs), None):
        raise InputError(f"{source.name} does not record where the image {unknown_name!r} is")
    if with_whole_videos:
        videos = {_get_parent(name) for name, ref in refs.items() if get_frame_info(ref)}
        frame_names = (name for name in source.iterate_image_names() if _get_parent(name) in videos)
        if videos:
            refs = source.resolve_images({*names, *frame_names})
    return list(refs.values())


def _get_parent(name: str) -> str:
    return name.rpartition("/")[0]
