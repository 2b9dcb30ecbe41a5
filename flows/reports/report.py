"""`fastpyr report`: one self-contained HTML page about an output, a model or labels."""

import os
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from fastpyr.core.detectors.base import Detector
from fastpyr.errors import InputError
from fastpyr.flows.reports.info import Info, info
from fastpyr.flows.reports.labels import build_labels_page
from fastpyr.flows.reports.mined_sets import build_mined_set_page
from fastpyr.flows.reports.models import build_model_page
from fastpyr.flows.reports.results import build_result_page
from fastpyr.flows.reports.stores import build_store_page
from fastpyr.storage.io import files, outputs
from fastpyr.storage.io.urls import Location, escape_invalid_utf8, redact_url, to_absolute_url
from fastpyr.storage.labels.labels import Labels
from fastpyr.storage.labels.read import read_labels
from fastpyr.storage.models.files import ModelLike, load_model
from fastpyr.storage.pyramid_store.layout import FORMAT as STORE_FORMAT
from fastpyr.storage.results.detections import Results
from fastpyr.storage.results.mined_sets import FORMAT as MINED_SET_FORMAT
from fastpyr.storage.results.table_results import DetectionSource, TableResults, is_detection_table

MARKER = b'<meta name="generator" content="fastpyr">'
MARKER_SEARCH_BYTES = 1000


@dataclass(frozen=True, repr=False)
class Report:
    """What `report` wrote. It can be used as the path of the page.

    Attributes
    ----------
    output
        The path or URL of the page.
    source_type
        What the page describes, as `info` names it.
    byte_count
        The size of the page.
    """

    output: str
    source_type: str
    byte_count: int

    def __fspath__(self) -> str:
        return self.output

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `fastpyr report --json` prints."""
        return {"output": self.output, "of": self.source_type, "bytes": self.byte_count}

    def __repr__(self) -> str:
        megabytes = self.byte_count / 1e6
        return (
            f"{escape_invalid_utf8(self.output)}: "
            f"the report of the {self.source_type} ({megabytes:.1f} MB)"
        )


def report(
    source: ModelLike | DetectionSource,
    output: Location | None = None,
    *,
    labels: Location | Labels | None = None,
    label: str | None = None,
    images: Location | None = None,
    overwrite: bool = False,
) -> Report:
    """Write one HTML page about a result, a mined set, a model, a store or labels.

    Parameters
    ----------
    source
        A path or URL, the name of a bundled model, a `Detector`, or a DataFrame of detections.
    output
        The page. By default, NAME.html in the working directory, for a source called NAME.
    labels
        For a result, labels with which to add curves, false positives and misses.
    label
        The class to evaluate or, in a report of labels, to draw.
    images
        For a report of labels, the source of their images. By default they are searched at the
        conventional positions beside the labels.
    overwrite
        Replace `output` even if it is not an earlier report.

    Returns
    -------
    Report
        The location and size of the page.

    Examples
    --------
    >>> fastpyr.report("out", labels="labels.json")
    >>> fastpyr.report("dataset/data.yaml", "labels.html")
    """
    table = None
    if not isinstance(source, Detector) and is_detection_table(source):
        table = TableResults(source)
        source = table.url
    if not isinstance(source, str | os.PathLike | Detector):
        raise InputError(f"source must be a path, a Detector or a DataFrame; got {source!r}")
    description = info(source) if table is None else Info(table.describe())
    metadata = description.to_dict()
    source_type = metadata["type"]
    if not metadata.get("finished", True):
        raise InputError(f"{metadata['path']} is unfinished; run its command again")
    if labels is not None and source_type != "result":
        raise InputError(f"--labels applies only to an output of `detect`; got {source_type}")
    if label is not None and labels is None and source_type != "labels":
        raise InputError("--label applies only with --labels, or to a report of labels")
    if images is not None and source_type != "labels":
        raise InputError(f"--images applies only to a report of labels; got {source_type}")
    url = source.label if isinstance(source, Detector) else to_absolute_url(source)
    name = PurePath(escape_invalid_utf8(redact_url(url))).name
    with outputs.claim_output_file(
        f"{PurePath(name).stem}.html" if output is None else output,
        overwrite=overwrite,
        is_replaceable=_is_report,
        inputs=[source, labels],
    ) as file:
        if source_type == "result":
            page = build_result_page(metadata, table or Results(url), labels, label)
        elif source_type == "labels":
            page = build_labels_page(read_labels(url), label, images)
        elif source_type == MINED_SET_FORMAT:
            page = build_mined_set_page(metadata, url)
        elif source_type == STORE_FORMAT:
            page = build_store_page(metadata, url)
        elif source_type == "model":
            page = build_model_page(load_model(source))
        else:
            raise InputError(f"there is no report of a {source_type}")
        html = page.render_html(source_type, name, str(description))
        content = html.encode(errors="backslashreplace")
        file.write(content)
    return Report(redact_url(file.url), source_type, len(content))


def _is_report(url: str) -> bool:
    with files.open_file(url) as file:
        return MARKER in file.read(MARKER_SEARCH_BYTES)
