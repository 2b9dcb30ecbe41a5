"""The model of a job whose caller names none.

The default changes between releases, so an existing output or store selects the bundled model
that it was made for.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from fastpyr.core.pyramid.spec import PyramidSpec
from fastpyr.errors import InputError
from fastpyr.storage.io.refs import STORE_KIND, ImageRef
from fastpyr.storage.io.urls import Location
from fastpyr.storage.jobs.journal import JobJournal
from fastpyr.storage.models.files import (
    DEFAULT_MODEL,
    compute_model_fingerprint,
    list_bundled_models,
    load_model,
)
from fastpyr.storage.pyramid_store.source import read_layout
from fastpyr.storage.sources.resolution import resolve_sources

# A mined set must have the pyramid of the preset that trains on it, by default "accurate".
DEFAULT_MINING_MODEL = "pedestrian"


def choose_default_model(
    output_url: str,
    stores: Sequence[Location | ImageRef | None],
    detector_options: Mapping[str, Any],
    *,
    overwrite: bool,
    fallback: str = DEFAULT_MODEL,
) -> str:
    """Return the model of the job at `output_url`, else that of a store, else `fallback`.

    `stores` holds the locations that may be pyramid stores.
    """
    # The job itself reports a damaged output or store, and invalid options.
    with suppress(InputError):
        if not overwrite and (name := _find_recorded_model(output_url, detector_options)):
            return name
    for location in stores:
        with suppress(InputError):
            if url := _find_store_url(location):
                return choose_model_for_spec(read_layout(url).spec)
    return fallback


def choose_model_for_spec(spec: PyramidSpec) -> str:
    """Return the bundled model with this pyramid, else one with its scales, else the default."""
    specs = {name: load_model(name).spec for name in _list_by_preference()}
    for name, model_spec in specs.items():
        if spec in (model_spec, model_spec.to_exact()):
            return name
    for name, model_spec in specs.items():
        if spec.to_exact().schedule == model_spec.to_exact().schedule:
            return name
    return DEFAULT_MODEL


def _list_by_preference() -> list[str]:
    return list(dict.fromkeys([DEFAULT_MODEL, *list_bundled_models()]))


def _find_recorded_model(output_url: str, detector_options: Mapping[str, Any]) -> str | None:
    header = JobJournal(output_url).read_header()
    recorded = header and header["settings"].get("model")
    if not recorded:
        return None
    for name in _list_by_preference():
        detector = load_model(name).configured(**detector_options)
        fingerprint = compute_model_fingerprint(detector)
        if recorded in (fingerprint, {detector.label: fingerprint}):  # as mine and detect record it
            return name
    return None


def _find_store_url(location: Location | ImageRef | None) -> str | None:
    if location is None:
        return None
    if isinstance(location, ImageRef):
        return location.url if location.is_stored else None
    (source,) = resolve_sources([location], Counter())
    return source.root if source.kind == STORE_KIND else None
