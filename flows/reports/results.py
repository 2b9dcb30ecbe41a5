"""The report of an output of `detect`."""

import heapq
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastpyr.core.common.arrays import Array, Size
from fastpyr.flows.engine.recorded_images import resolve_images
from fastpyr.flows.reports.accuracy import compute_accuracy
from fastpyr.flows.reports.jobs import build_failure_sections, get_job_metrics
from fastpyr.flows.reports.page import (
    MAX_OVERLAYS,
    Overlay,
    Page,
    Section,
    Table,
    get_label_style,
    plot_histograms,
)
from fastpyr.flows.reports.thumbnails import add_thumbnails, build_scene, get_image_names
from fastpyr.flows.reports.timeline import build_timeline_sections
from fastpyr.storage.io.urls import Location
from fastpyr.storage.labels.labels import Labels
from fastpyr.storage.results.detection_sets import (
    encode_names,
    get_detection_set,
    iterate_image_sizes,
    read_result_batches,
)
from fastpyr.storage.results.detections import Results
from fastpyr.storage.results.label_sources import load_labels
from fastpyr.storage.results.table_results import TableResults

TOP_SCENE_COUNT = 9
SAMPLED_SCENE_COUNT = 15


def build_result_page(
    metadata: Mapping[str, Any],
    results: Results,
    labels: Location | Labels | None,
    label: str | None,
) -> Page:
    score_section, top_images = _summarize_scores(results)
    sizes = _select_scenes(results, top_images)
    styles = {name: get_label_style(index) for index, name in enumerate(results.aspects)}
    overlays, counts = _build_detection_overlays(results, list(sizes), styles)
    metrics = get_job_metrics(metadata) | {"detections": metadata["detections"]}
    note = (
        f"Up to {TOP_SCENE_COUNT} with the highest scores, then others from across the "
        f"collection, each with its best {MAX_OVERLAYS} boxes."
    )
    failures = metadata["failures"] if isinstance(results, TableResults) else None
    sections = build_failure_sections(results.url, metadata["failed"], failures)
    error_sections = []
    threshold = -np.inf
    if labels is not None:
        accuracy = compute_accuracy(
            get_detection_set(results), load_labels(labels), label, [*sizes]
        )
        metrics |= accuracy.metrics
        sections.append(accuracy.summary_section)
        error_sections = accuracy.error_sections
        threshold = accuracy.threshold
        overlays = {name: accuracy.overlays[name] + overlays[name] for name in sizes}
        note += " Labels are dashed: green, or gray if ignored. The slider starts at threshold*."
    sections += build_timeline_sections(results)
    scenes = [
        build_scene(name, f"{counts[name]:,} found", size, overlays[name])
        for name, size in sizes.items()
    ]
    sections.append(
        Section("Images", note, scenes=scenes, initial_threshold=threshold, legend=styles)
    )
    sections += [*error_sections, score_section]
    refs = resolve_images(results, get_image_names(sections))
    refs |= {name: refs[name]._replace(size=size) for name, size in sizes.items()}
    return Page(metrics, add_thumbnails(sections, refs))


def _summarize_scores(results: Results) -> tuple[Section, list[str]]:
    """Return the section on each label's scores, and the images with the highest scores."""
    score_batches: dict[str, list[Array]] = defaultdict(list)
    top_images: list[tuple[float, str]] = []
    for images, labels, scores, _ in read_result_batches(results):
        for code, name in enumerate(labels.dictionary.to_pylist()):
            score_batches[name].append(scores[labels.indices.to_numpy() == code])
        max_scores = np.full(len(images.dictionary), -np.inf, scores.dtype)
        np.maximum.at(max_scores, images.indices.to_numpy(), scores)
        codes = np.argsort(-max_scores, kind="stable")[:TOP_SCENE_COUNT]
        top_images += zip(max_scores[codes], images.dictionary.take(codes).to_pylist(), strict=True)
        top_images = heapq.nlargest(TOP_SCENE_COUNT, top_images)
    scores_by_label = {name: np.concatenate(batches) for name, batches in score_batches.items()}
    rows = []
    for name in results.aspects:
        scores = scores_by_label.get(name, np.empty(0))
        quantiles = np.quantile(scores, [0, 0.5, 1]).tolist() if len(scores) else [None] * 3
        rows.append([name, len(scores), *quantiles])
    header = ["label", "detections", "lowest score", "median", "highest"]
    plots = [plot_histograms(scores_by_label, "score", "detections")] if scores_by_label else []
    section = Section("Scores", table=Table.from_rows(header, rows, len(rows)), plots=plots)
    return section, [name for _, name in top_images]


def _select_scenes(results: Results, top_images: list[str]) -> dict[str, Size]:
    """Return the sizes of `top_images`, and of an evenly spaced sample of the other images."""
    other_count = results.summary["images"] - results.summary["failed"] - len(top_images)
    other_count = max(other_count, 0)
    sample_size = min(other_count, SAMPLED_SCENE_COUNT)
    sampled_indices = set(np.linspace(0, other_count - 1, sample_size).round().tolist())
    sizes = dict.fromkeys(top_images, (0, 0))
    other_index = 0
    for table in results.iterate_tables("images"):
        for name, size in iterate_image_sizes(table):
            if size is None:
                sizes.pop(name, None)  # a table may have boxes on an image that cannot be read
                continue
            is_top = name in sizes
            if is_top or other_index in sampled_indices:
                sizes[name] = size
            if not is_top:
                other_index += 1
    return sizes


def _build_detection_overlays(
    results: Results, names: list[str], styles: Mapping[str, str]
) -> tuple[dict[str, list[Overlay]], dict[str, int]]:
    """Return each image's best boxes in ascending order of score, and its number of boxes."""
    indices = {name: index for index, name in enumerate(names)}
    overlays: dict[str, list[Overlay]] = {name: [] for name in names}
    counts = dict.fromkeys(names, 0)
    for images, labels, scores, boxes in read_result_batches(results):
        image_indices = encode_names(images, indices)
        for index in np.unique(image_indices[image_indices >= 0]):
            rows = np.flatnonzero(image_indices == index)
            counts[names[index]] = len(rows)
            for row in rows[np.argsort(scores[rows])][-MAX_OVERLAYS:]:
                label = labels[row].as_py()
                score = float(scores[row])
                overlay = Overlay(boxes[row].tolist(), styles[label], label, score, f"{score:.3g}")
                overlays[names[index]].append(overlay)
    return overlays, counts
