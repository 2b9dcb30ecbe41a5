"""Figures 3 to 7 of Bileschi's paper, for the user's object class."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from fastpyr.core.common.arrays import Float64Array, UInt8Array
from fastpyr.core.descriptors.crops import FOVEA_SIZE, crops
from fastpyr.core.descriptors.flexible import Network, make_fovea_layout
from fastpyr.flows.plotting.figures import create_figure, escape_math_text
from fastpyr.flows.studies.context.results import DISPLAY_NAMES, ContextStudy, compute_split_std
from fastpyr.flows.studies.context.samples import SCALES, WINDOW_SIZE, Samples

_PLOTTED_SCALE_COUNT = 12
_GRAY = {"cmap": "gray", "vmin": 0, "vmax": 255}


def plot_fields_of_view(samples: Samples) -> Figure:
    """Plot one object's fields of view, their crops, and the scene rebuilt from the crops."""
    objects = samples.windows[::2]
    views = max(objects, key=_measure_context_detail)[:_PLOTTED_SCALE_COUNT]
    small_crops = [
        crops(view, [[0, 0, WINDOW_SIZE, WINDOW_SIZE]], size=FOVEA_SIZE)[0] for view in views
    ]
    figure, (scene, mosaic, rebuilt) = create_figure(columns=3, size=(4.2, 4.8))
    for scale, view, crop in reversed(list(zip(SCALES, views, small_crops, strict=False))):
        extent = (-scale / 2, scale / 2, scale / 2, -scale / 2)
        scene.imshow(view, extent=extent, **_GRAY)  # type: ignore[arg-type]
        scene.add_patch(Rectangle((-scale / 2,) * 2, scale, scale, fill=False, color="C1", lw=0.6))
        rebuilt.imshow(crop, extent=extent, interpolation="nearest", **_GRAY)  # type: ignore[arg-type]
    framed = np.pad(small_crops, ((0, 0), (1, 1), (1, 1)), constant_values=255)
    mosaic.imshow(np.block([list(row) for row in np.split(framed, 3)]), **_GRAY)  # type: ignore[arg-type]
    radius = SCALES[_PLOTTED_SCALE_COUNT - 1] / 2
    for panel in scene, rebuilt:
        panel.set(xlim=(-radius, radius), ylim=(radius, -radius))
    titles = (
        f"Scale factors {SCALES[0]:.2g} to {2 * radius:.2g}",
        "Their crops",
        "Rebuilt from them",
    )
    for panel, title in zip((scene, mosaic, rebuilt), titles, strict=True):
        panel.set(title=title, xticks=[], yticks=[])
    return figure


def _measure_context_detail(views: UInt8Array) -> float:
    """Return the fraction of the widest plotted view that is not repeated border."""
    view = views[_PLOTTED_SCALE_COUNT - 1]
    return float(np.mean((view[1:, 1:] != view[1:, :-1]) & (view[1:, 1:] != view[:-1, 1:])))


def plot_error_by_scale(study: ContextStudy) -> Figure:
    by_scale = study.errors.by_scale
    figure, panels = create_figure(columns=len(by_scale), sharey=True)
    for panel, (name, classifiers) in zip(panels, by_scale.items(), strict=True):
        for classifier, marker in zip(classifiers, "ox", strict=True):
            _draw_curve(
                panel, study.get_errors(name, classifier), DISPLAY_NAMES[classifier], marker
            )
        _format_axes(panel, f"{study.label}: {DISPLAY_NAMES[name]}")
    return figure


def plot_scale_fusion(study: ContextStudy) -> Figure:
    figure, (panel,) = create_figure(size=(6.5, 4.5))
    for index, name in enumerate(study.errors.by_scale):
        _draw_curve(panel, study.get_errors(name), f"{DISPLAY_NAMES[name]}, one scale", "o")
        fused = 100 * np.array(study.errors.three_scales[name])
        panel.axhline(fused.mean(), color=f"C{index}", label=f"{DISPLAY_NAMES[name]}, three scales")
        for side in -1, 1:
            panel.axhline(
                fused.mean() + side * compute_split_std(fused), color=f"C{index}", ls=":", lw=0.8
            )
    _format_axes(panel, f"{study.label}: gentleBoost")
    return figure


def plot_receptive_fields(network: Network) -> Figure:
    """Plot four S units from each of two pools, projected into the image."""
    figure, panels = create_figure(2, 4, size=(2.2, 2.2), subplot_kw={"xticks": [], "yticks": []})
    for index, panel in enumerate(panels):
        pool, unit = divmod(index, 4)
        x, y, widths = make_fovea_layout()[network.pools[pool]].T
        radius = max(np.ptp(x), np.ptp(y)) / 2 + widths.max()
        columns, rows = (
            abs(
                np.linspace(-radius, radius, 96)[:, None]
                + (positions.min() + positions.max()) / 2
                - positions
            )
            < widths / 2
            for positions in (x, y)
        )
        field = (rows * network.weights[pool, unit] / widths**2) @ columns.T
        panel.imshow(field, cmap="gray", vmin=-abs(field).max(), vmax=abs(field).max())
        panel.set_title(f"pool {pool + 1}, unit {unit + 1}", fontsize="small")
    return figure


def plot_conditions(study: ContextStudy) -> Figure:
    figure, (panel,) = create_figure(size=(8, 4.5))
    errors = study.conditions
    labels = [DISPLAY_NAMES[name].replace(": ", "\n") for name in errors]
    panel.boxplot(100 * np.array(list(errors.values())).T, tick_labels=labels)
    title = f"{study.label}: gentleBoost; A and B use {DISPLAY_NAMES[study.best[0]]}"
    panel.set(title=escape_math_text(title), ylabel="equal error rate (%)", ylim=(0, None))
    return figure


def _draw_curve(panel: Axes, errors: Float64Array, label: str, marker: str) -> None:
    panel.errorbar(
        SCALES, 100 * errors.mean(1), 100 * compute_split_std(errors), marker=marker, label=label
    )


def _format_axes(panel: Axes, title: str) -> None:
    panel.set_xscale("log", base=2)
    panel.set_xticks(SCALES[::3], [f"{scale:g}" for scale in SCALES[::3]])
    panel.set(title=escape_math_text(title), xlabel="scale factor", ylabel="equal error rate (%)")
    panel.update_datalim([(1, 0)])
    panel.autoscale_view()
    panel.legend()
