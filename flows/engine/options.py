"""The options that all jobs share, and their validation."""

from dataclasses import dataclass
from math import inf
from numbers import Integral, Real
from typing import Any, Self, cast

import numpy as np

from fastpyr.cluster.runner import (
    DEFAULT_ITEM_TIMEOUT,
    ClusterOptions,
    Runner,
    split_cluster_options,
)
from fastpyr.core.common.validation import check_integer
from fastpyr.errors import InputError


class JobOptions(ClusterOptions, total=False):
    every: int
    overwrite: bool
    prune: bool
    dry_run: bool
    shard_size: int | None
    timeout: float | None


@dataclass(frozen=True)
class RunOptions:
    """`JobOptions` without the cluster's, validated and with defaults."""

    every: int = 1
    overwrite: bool = False
    prune: bool = False
    dry_run: bool = False
    shard_size: int | None = None
    timeout: float = DEFAULT_ITEM_TIMEOUT

    @classmethod
    def from_keywords(cls, options: JobOptions) -> Self:
        if unknown_names := options.keys() - JobOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown_names)!r}")
        shard_size = options.get("shard_size")
        return cls(
            every=check_integer("every", options.get("every", 1)),
            overwrite=check_flag("overwrite", options.get("overwrite", False)),
            prune=check_flag("prune", options.get("prune", False)),
            dry_run=check_flag("dry_run", options.get("dry_run", False)),
            shard_size=None if shard_size is None else check_integer("shard_size", shard_size),
            timeout=_check_timeout(options.get("timeout", DEFAULT_ITEM_TIMEOUT)),
        )


def check_flag(name: str, value: object) -> bool:
    """Reject other than a boolean: `overwrite="no"` must not delete an output."""
    if not isinstance(value, int | np.bool_ | None):
        raise InputError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def check_number(name: str, value: Any) -> Any:
    """Return a number as a JSON-serializable int or float; None stays None."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputError(f"{name} must be a number; got {value!r}")
    return int(value) if isinstance(value, Integral) else float(value)


def _check_timeout(timeout: object) -> float:
    if timeout is None:
        return inf
    if not check_number("timeout", timeout) > 0:
        raise InputError(f"timeout must be above 0, or None for no limit; got {timeout!r}")
    return float(cast(float, timeout))


def get_cluster_options(options: JobOptions) -> ClusterOptions:
    return split_cluster_options(options)[0]


def with_runner(options: JobOptions, runner: Runner) -> JobOptions:
    """Return the options of a job that runs on an open `runner`."""
    return cast(JobOptions, split_cluster_options(options)[1] | {"client": runner})
