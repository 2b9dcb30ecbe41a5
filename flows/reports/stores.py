"""The report of a pyramid store."""

from collections.abc import Mapping
from typing import Any

from fastpyr.flows.browsing.pyramids import open_pyramids
from fastpyr.flows.reports.jobs import build_failure_sections, get_job_metrics
from fastpyr.flows.reports.page import Page, Plot, Section, Table, format_cell


def build_store_page(metadata: Mapping[str, Any], url: str) -> Page:
    pyramids = open_pyramids(url)
    sections = build_failure_sections(url, metadata["failed"])
    if len(pyramids):
        # The image of median area: a huge one is slow to draw, and a tiny one has no level.
        areas = pyramids.images["width"].astype(float) * pyramids.images["height"]
        name = areas.sort_values(kind="stable").index[len(areas) // 2]
        pyramid = pyramids[name].fastpyr
        if levels := pyramid.levels:
            plots = [
                Plot.from_figure("Levels", pyramid.plot()),
                Plot.from_figure("Channels", levels[0].fastpyr.plot()),
            ]
            sections.append(Section("One pyramid", f"Of {format_cell(name)}.", plots=plots))
    buckets = sorted(metadata["buckets"].items(), key=lambda bucket: -bucket[1])
    table = Table.from_rows(("size, up to", "images"), buckets, len(buckets))
    sections.append(Section("Image sizes", table=table))
    metrics = {"megabytes": metadata["bytes"] / 1e6, "channels": len(metadata["channels"])}
    return Page(get_job_metrics(metadata) | metrics, sections)
