"""The report of a model."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any

import numpy as np
from matplotlib.colors import PowerNorm

from fastpyr.core.common.arrays import Float32Array
from fastpyr.core.detectors.base import Detector
from fastpyr.flows.plotting.figures import create_figure, escape_math_text
from fastpyr.flows.reports.page import Page, Plot, Section, Table, format_cell

MAX_TEMPLATES = 6
MAX_PANELS = 44
PANELS_PER_ROW = 11


def build_model_page(model: Detector) -> Page:
    detectors = model.class_detectors
    metrics: dict[str, object] = {
        "label": model.label,
        "kind": ", ".join(dict.fromkeys(detector.kind.upper() for detector in detectors)),
        "channels": model.spec.channels.name,
    }
    sections = []
    if len(detectors) == 1:
        metrics |= _describe_class(model)
    else:
        header = ["label", *_describe_class(detectors[0])]
        rows = ([detector.label, *_describe_class(detector).values()] for detector in detectors)
        sections.append(Section("Classes", table=Table.from_rows(header, rows, len(detectors))))
    templates = list(model.compute_feature_importances().items())[:MAX_TEMPLATES]
    channel_names = model.spec.channels.names
    plots = [_plot_importances(title, weights, channel_names) for title, weights in templates]
    note = (
        "The importance of each cell of the window; brighter is higher. "
        "Each channel's title gives its fraction of the total."
    )
    sections.append(Section("Features", note, plots=plots))
    sections += _build_training_sections(model, "")
    if len(detectors) > 1:
        for detector in detectors[:MAX_TEMPLATES]:
            sections += _build_training_sections(detector, f" of {format_cell(detector.label)}")
    return Page(metrics, sections)


def _describe_class(detector: Detector) -> dict[str, object]:
    has_threshold = np.isfinite(detector.threshold)
    probability = "none"
    if has_threshold and (calibration := detector.probability_calibration):
        probability = f"{calibration.compute_probabilities(np.array(detector.threshold)):.2f}"
    return {
        "width over height": detector.aspect or "varies",
        "threshold": detector.threshold if has_threshold else "none",
        "probability at threshold": probability,
    }


def _build_training_sections(model: Detector, title_suffix: str) -> list[Section]:
    sections = []
    if model.log:
        sections.append(Section(f"Training{title_suffix}", table=_build_log_table(model.log)))
    if model.recipe:
        table = Table.from_rows(("setting", "value"), model.recipe.items(), len(model.recipe))
        sections.append(Section(f"Recipe{title_suffix}", table=table))
    return sections


def _build_log_table(log: Sequence[Mapping[str, Any]]) -> Table:
    keys = dict.fromkeys(key for entry in log for key in entry)
    scalar_keys = [key for key in keys if all(np.isscalar(entry.get(key, 0)) for entry in log)]
    rows = ([entry.get(key) for key in scalar_keys] for entry in log)
    return Table.from_rows([key.replace("_", " ") for key in scalar_keys], rows, len(log))


def _plot_importances(title: str, importances: Float32Array, names: Sequence[str]) -> Plot:
    channel_count, row_count, column_count = importances.shape
    if len(names) != channel_count:
        names = [f"channel {index}" for index in range(channel_count)]
    fractions = importances.sum(axis=(1, 2)) / (importances.sum() or 1)
    top_channels = np.sort(np.argsort(-fractions)[: MAX_PANELS - 1])
    planes = [("all", importances.sum(axis=0))]
    planes += [
        (f"{names[index]}\n{fractions[index]:.0%}", importances[index]) for index in top_channels
    ]
    panel_height = float(np.clip(row_count / column_count, 0.3, 3)) + 0.6
    panels_per_row = min(len(planes), PANELS_PER_ROW)
    figure, panels = create_figure(
        ceil(len(planes) / panels_per_row), panels_per_row, (1, panel_height)
    )
    for panel in panels:
        panel.set_axis_off()
    for index, (panel, (name, plane)) in enumerate(zip(panels, planes, strict=False)):
        max_value = float(importances.max()) if index else None  # the sum has its own scale
        panel.imshow(plane, "inferno", PowerNorm(0.5, 0, max_value), interpolation="nearest")
        panel.set_title(escape_math_text(name), fontsize=8)
    figure.suptitle(escape_math_text(format_cell(title)))
    return Plot.from_figure(f"Weights of {title}", figure)
