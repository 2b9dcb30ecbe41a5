"""Comparison of the JSON settings that stores, model files and job journals record."""

from collections.abc import Mapping
from typing import Any

from fastpyr.errors import InputError


def describe_differences(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    """Return a description of each setting that differs, such as `channels.cell is 4, not 2`."""
    descriptions = []
    for key in dict.fromkeys([*actual, *expected]):
        actual_value = actual.get(key)
        expected_value = expected.get(key)
        if isinstance(actual_value, Mapping) and isinstance(expected_value, Mapping):
            nested = describe_differences(actual_value, expected_value)
            descriptions += [f"{key}.{description}" for description in nested]
        elif actual_value != expected_value:
            descriptions.append(f"{key} is {actual_value!r}, not {expected_value!r}")
    return descriptions


def reject_unknown_keys(record: Mapping[str, Any], known: Mapping[str, Any], subject: str) -> None:
    """Raise if `record` has a key that `known` lacks: ignoring it could change a result."""
    if unknown_keys := record.keys() - known.keys():
        raise InputError(f"unknown settings for {subject}: {', '.join(sorted(unknown_keys))}")
