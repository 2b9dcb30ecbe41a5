"""Power-law exponents as users give them: as numbers, or as a report of `scaling`."""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

lazy from xarray import Dataset

from fastpyr.core.channels.base import ChannelType
from fastpyr.core.channels.concatenated import get_channel_parts
from fastpyr.errors import InputError
from fastpyr.storage.io import files
from fastpyr.storage.io.formats import check_format_version
from fastpyr.storage.io.urls import Location, redact_url, to_absolute_url

logger = logging.getLogger(__name__)

type Lambdas = float | Sequence[float] | Location | Dataset

FORMAT = "fastpyr-scaling"
VERSION = 1
REPORT_FILE_NAME = "scaling.json"
_MAX_REPORT_BYTES = 16 << 20
_MAX_LAMBDA = 4.0  # a gain of 16 per octave, far above that of any channel on real images


def read_lambdas(source: Lambdas | None, channels: ChannelType) -> tuple[float, ...]:
    """Return one lambda for each group of `channels`. None gives their defaults."""
    if source is None:
        return channels.resolve_lambdas(None)
    values: Any = source
    if hasattr(source, "attrs") and "report" in source.attrs:
        values = _parse_report(source.attrs["report"], channels, "the scaling result")
    elif isinstance(source, str | os.PathLike):
        values = _parse_numbers_or_path(os.fspath(source), channels)
    elif isinstance(source, int | float):
        values = [source]
    try:
        lambdas = tuple(map(float, values))
    except TypeError, ValueError, OverflowError:
        raise InputError(f"lambdas must be numbers; got {values!r:.80}") from None
    if len(lambdas) != channels.group_count:
        raise InputError(
            f"{channels} channels need a lambda for each of their {channels.group_count} groups, "
            f"written with a decimal point; got {lambdas!r:.80}"
        )
    if not all(abs(value) <= _MAX_LAMBDA for value in lambdas):
        raise InputError(
            f"lambdas must be in [-{_MAX_LAMBDA:g}, {_MAX_LAMBDA:g}]; got {lambdas!r:.80}"
        )
    return lambdas


def _parse_numbers_or_path(text: str, channels: ChannelType) -> Sequence[Any]:
    try:
        return [float(token) for token in re.split(r"[,;\s]+", text.strip(" ()[]"))]
    except ValueError:
        url = to_absolute_url(text)
    metadata = files.read_file_metadata(url)
    if metadata and metadata["type"] == "directory":
        url = f"{url}/{REPORT_FILE_NAME}"
        metadata = files.read_file_metadata(url)
    name = redact_url(url)
    if not metadata:
        raise InputError(f"lambdas must be numbers or the output of `scaling`; there is no {name}")
    if (metadata["size"] or 0) > _MAX_REPORT_BYTES:
        raise InputError(
            f"{name} is over {_MAX_REPORT_BYTES >> 20} MiB, so `scaling` did not write it"
        )
    return _parse_report(files.read_bytes(url), channels, name)


def _parse_report(text: str | bytes, channels: ChannelType, name: str) -> Sequence[Any]:
    try:
        report = json.loads(text)
        if report["format"] != FORMAT:
            raise ValueError(f"its format is {report['format']!r:.40}")
        check_format_version(report, name, VERSION)
        return [
            value
            for part in get_channel_parts(channels)
            for value in _find_measured_lambdas(report["types"], part, name)
        ]
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{name} is not the JSON that `scaling` writes: {error!r}") from None


def _find_measured_lambdas(
    measurements: Mapping[str, Any], channels: ChannelType, name: str
) -> Any:
    for measurement in measurements.values():
        if measurement["settings"] == channels.to_dict():
            if not measurement["holds"]:
                logger.warning("%s found that the power law fails for %s", name, channels)
            return measurement["lambdas"]
    if str(channels) in measurements:
        raise InputError(f"{name} measured other {channels} channels than these; measure again")
    raise InputError(f"{name} has no lambdas for {channels}, only for: {', '.join(measurements)}")
