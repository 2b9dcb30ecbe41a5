import numpy as np
import pytest

from fastpyr.core.common.validation import check_integer
from fastpyr.errors import InputError


@pytest.mark.parametrize("value", [2, 5, np.uint8(3)])
def test_integer_in_range_is_returned_as_int(value):
    result = check_integer("depth", value, 2, 5)
    assert type(result) is int
    assert result == value


@pytest.mark.parametrize("value", [-1, 6, 3.0, "3", None, True, np.True_])
def test_other_values_are_rejected(value):
    with pytest.raises(InputError, match="depth must be an integer from 0 to 5; got"):
        check_integer("depth", value, 0, 5)


def test_default_minimum_is_one():
    with pytest.raises(InputError, match="top must be an integer of at least 1; got 0"):
        check_integer("top", 0)
