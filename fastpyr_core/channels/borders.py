"""The borders of rows that kernels filter horizontally. Such a row starts at column MARGIN."""

from fastpyr.core.common.arrays import Float32Array
from fastpyr.core.kernels.compilation import inline_function

MARGIN = 16


@inline_function
def reflect_index(index: int, length: int) -> int:
    """Map `index` into [0, length) by symmetric reflection: c b a | a b c."""
    while not 0 <= index < length:
        index = -1 - index if index < 0 else 2 * length - 1 - index
    return index


@inline_function
def reflect_borders(row: Float32Array, width: int, radius: int) -> None:
    """Pad both ends of `row` with `radius` reflected values."""
    for offset in range(1, radius + 1):
        row[MARGIN - offset] = row[MARGIN + reflect_index(-offset, width)]
        row[MARGIN + width - 1 + offset] = row[MARGIN + reflect_index(width - 1 + offset, width)]


@inline_function
def extrapolate_borders(row: Float32Array, width: int) -> None:
    """Extend `row` linearly by one value, so that central differences at its ends are one-sided."""
    first, last = MARGIN, MARGIN + width - 1
    step = min(1, width - 1)
    row[first - 1] = row[first] + row[first] - row[first + step]
    row[last + 1] = row[last] + row[last] - row[last - step]
