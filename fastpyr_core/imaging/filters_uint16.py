"""Fixed-point filtering from uint16 to uint8, with twice as many values a vector as float32.

Rounding the weights changes a result by about 0.01 of a uint8 step.
"""

import numpy as np

from fastpyr.core.common.arrays import Array, Float32Array, Int32Array, UInt8Array, UInt16Array
from fastpyr.core.imaging.filter_plans import (
    PASS_ACCUMULATES,
    PASS_INPUT,
    PASS_OUTPUT,
    SPAN_START,
    SPAN_STOP,
    Passes,
    Taps,
    vectorize_taps,
)
from fastpyr.core.kernels.compilation import kernel, subroutine
from fastpyr.core.kernels.integer_ops import accumulate_dot_int16, multiply_q15, subtract_saturating
from fastpyr.core.kernels.simd import (
    INT16_LANES,
    LANES,
    MIN_PITCH,
    PITCH_STEP,
    compute_pitch,
    convert,
    fma,
    load,
    maximum,
    minimum,
    permute,
    reinterpret,
    splat,
    store,
)

HORIZONTAL_GAIN = 1 << 14
INT16_BIAS = 1 << 15  # subtracted from uint16 values to make them int16
_VERTICAL_GAIN = -(1 << 15)  # negated, because Q15 can represent -1 but not 1
_PAIRS_PER_PASS = 3  # enough to resample by half an octave and smooth in one pass


def quantize_vertical_taps(taps: Taps) -> Taps:
    """Return the int16 taps for `filter_uint16_vertically`."""
    return _quantize_taps(taps, _VERTICAL_GAIN, group_size=1)


def quantize_horizontal_taps(taps: Taps, input_count: int) -> Passes:
    """Return passes for `filter_int16_horizontally`, whose inputs and weights are int16 pairs."""
    spans, weights = _quantize_taps(taps, HORIZONTAL_GAIN, group_size=2)
    paired_taps = Taps(spans, weights.view(np.int32))
    return vectorize_taps(paired_taps, compute_pitch(input_count) // 2, LANES, _PAIRS_PER_PASS)


def _quantize_taps(taps: Taps, gain: int, group_size: int) -> Taps:
    """Round the weights times `gain` to int16. The new spans count groups of 1 or 2 inputs."""
    output_count, max_tap_count = taps.weights.shape
    weights = np.zeros((output_count, max_tap_count // 2 * 2 + 2), np.int16)
    quantized = Taps(np.empty_like(taps.spans), weights)
    _round_weights(*taps, gain, group_size, *quantized)
    return quantized


@kernel
def _round_weights(
    spans: Int32Array,
    weights: Float32Array,
    gain: int,
    group_size: int,
    out_spans: Int32Array,
    out_weights: Array,
) -> None:
    """Round the cumulative sum, which preserves each total and so leaves flat areas unchanged."""
    shift = group_size - 1
    for output in range(len(spans)):
        start, stop = spans[output, SPAN_START], spans[output, SPAN_STOP]
        out = out_weights[output, start & (group_size - 1) :]
        total = 0.0
        rounded_total = 0
        for tap in range(stop - start):
            total += weights[output, tap]
            out[tap] = np.int32(np.rint(total * gain)) - rounded_total
            rounded_total += out[tap]
        out_spans[output, SPAN_START] = start >> shift
        out_spans[output, SPAN_STOP] = (stop + group_size - 1) >> shift


@subroutine
def filter_uint16_vertically(ring: UInt16Array, taps: Taps, output: int, out: Array) -> None:
    """Write row `output` of the filtered `ring`, minus INT16_BIAS. No input may be zero."""
    start, stop = taps.spans[output, SPAN_START], taps.spans[output, SPAN_STOP]
    weights = taps.weights[output]
    capacity, width = ring.shape
    first_slot = start % capacity
    for column in range(0, width, MIN_PITCH):
        x = min(column, width - MIN_PITCH)
        slot = first_slot
        total = splat(np.int16(0), MIN_PITCH)
        for tap in range(stop - start):
            values = reinterpret(load(ring, (slot, x), MIN_PITCH) ^ INT16_BIAS, np.int16)
            total = subtract_saturating(total, multiply_q15(values, weights[tap]))
            slot = slot + 1 if slot + 1 < capacity else 0
        store(out, x, total)


@subroutine
def filter_int16_horizontally(rows: Array, passes: Passes, out: Int32Array) -> None:
    """Filter each of `rows` into `out`, whose column 0 is the first output of `passes`.

    Calling `quantize_to_uint8` afterward is faster than converting each vector here.
    """
    table, pass_weights, _ = passes
    first_output = table[0, PASS_OUTPUT]
    for index in range(len(table)):
        offsets = load(table, (index, 0))
        window_start = 2 * table[index, PASS_INPUT]
        x = table[index, PASS_OUTPUT] - first_output
        accumulates = table[index, PASS_ACCUMULATES]
        weights = (  # a tuple stays in registers
            load(pass_weights, (index, 0, 0)),
            load(pass_weights, (index, 1, 0)),
            load(pass_weights, (index, 2, 0)),
        )
        for row in range(len(rows)):
            window = reinterpret(load(rows, (row, window_start), INT16_LANES), np.int32)
            total = load(out, (row, x)) if accumulates else splat(np.int32(0))
            for pair in range(_PAIRS_PER_PASS):
                total = accumulate_dot_int16(total, permute(window, offsets + pair), weights[pair])
            store(out, (row, x), total)


@subroutine
def quantize_to_uint8(
    sums: Int32Array,
    column_count: int,
    gains: Float32Array,
    biases: Float32Array,
    out: UInt8Array,
    out_offset: int,
) -> None:
    """Write `gains[row] * sums[row] + biases[row]`, truncated to uint8, to `out[row, out_offset:]`.

    `column_count` is rounded up to a multiple of PITCH_STEP.
    """
    for row in range(len(sums)):
        gain, bias = gains[row], biases[row]
        for x in range(0, column_count, PITCH_STEP):
            values = fma(convert(load(sums, (row, x), PITCH_STEP), np.float32), gain, bias)
            clamped = minimum(maximum(convert(values, np.int32), 0), 255)
            store(out, (row, out_offset + x), convert(clamped, np.uint8))
