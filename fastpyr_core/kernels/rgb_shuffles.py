"""Vector permutations for interleaved RGB pixels."""

from typing import Any

from llvmlite import ir
from numba.core import types

from fastpyr.core.kernels.llvm import Call, VectorType, primitive
from fastpyr.core.kernels.simd import CPU_FEATURES, LANES, WIDE_LANES

RGB_VECTOR_BYTES = 3 * LANES
_LOW_BYTE_MASK = ir.IntType(64)(0x1111_1111_1111_1111)  # selects the low byte of each int32


@primitive(lambda _pixels, _plane: VectorType(types.int32, LANES))
def deinterleave_rgb(call: Call) -> Any:
    """`deinterleave_rgb(pixels, plane)`: return `pixels[plane::3]` of LANES pixels, as int32."""
    pixels = call.values[0]
    plane = call.types[1].literal_value
    result_type = call.get_llvm_type(call.result_type)
    padded_lanes = [min(lane, RGB_VECTOR_BYTES) for lane in range(WIDE_LANES)]
    padded = call.emit_shuffle(pixels, padded_lanes, pixels.type(None))
    if "+avx512vbmi" in CPU_FEATURES:  # LLVM would split the vector
        mask = padded.type([plane + byte // 4 * 3 for byte in range(WIDE_LANES)])
        code = "vpermb $1, $2, $0 {$3} {z}"
        permuted = call.emit_assembly(code, "=v,v,v,^Yk", padded, mask, _LOW_BYTE_MASK)
        return call.builder.bitcast(permuted, result_type)
    if LANES == 8 and "+avx2" in CPU_FEATURES:  # `vpshufb` moves bytes only within each 16
        halves = call.emit_shuffle(padded, [*range(16), *range(8, 24)])
        offsets = [plane + 3 * lane + 8 * (lane // 4) for lane in range(LANES)]
        mask = padded.type([byte for offset in offsets for byte in (offset % 16, -1, -1, -1)])
        permuted = call.emit_assembly("vpshufb $2, $1, $0", "=x,x,x", halves, mask)
        return call.builder.bitcast(permuted, result_type)
    return call.builder.zext(
        call.emit_shuffle(padded, range(plane, RGB_VECTOR_BYTES, 3)), result_type
    )


@primitive(lambda red, _green, _blue: VectorType(red.dtype, 3 * LANES))
def interleave_rgb(call: Call) -> Any:
    """`interleave_rgb(red, green, blue)`: return LANES interleaved pixels."""
    red, green, blue = call.values
    red_green = call.emit_shuffle(red, range(2 * LANES), green)
    padded_blue = call.emit_shuffle(blue, range(2 * LANES))
    lanes = [lane + LANES * plane for lane in range(LANES) for plane in range(3)]
    return call.emit_shuffle(red_green, lanes, padded_blue)


@primitive(lambda pixels, _start: VectorType(pixels.dtype, pixels.lanes // 2))
def take_alternate_pixels(call: Call) -> Any:
    """`take_alternate_pixels(pixels, start)`: return every second pixel, from pixel `start`."""
    offsets = range(3 * call.types[1].literal_value, call.vector_type.lanes, 6)
    lanes = [offset + plane for offset in offsets for plane in range(3)]
    return call.emit_shuffle(call.values[0], lanes)
