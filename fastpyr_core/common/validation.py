"""Validation of the values of options and settings."""

from math import inf
from numbers import Integral

from fastpyr.errors import InputError


def check_integer(name: str, value: object, minimum: int = 1, maximum: float = inf) -> int:
    """Return `value` as an int. Raise InputError unless it is an integer in [minimum, maximum]."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        integer = int(value)
        if minimum <= integer <= maximum:
            return integer
    expected = f"of at least {minimum}" if maximum == inf else f"from {minimum} to {maximum}"
    raise InputError(f"{name} must be an integer {expected}; got {value!r}")
