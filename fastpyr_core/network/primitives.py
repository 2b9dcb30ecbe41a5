"""Vector primitives for convolutions on bytes."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from fastpyr.core.kernels.compilation import inline_function
from fastpyr.core.kernels.integer_ops import accumulate_dot_int8, accumulate_dot_int16
from fastpyr.core.kernels.llvm import I32, Call, VectorType, primitive
from fastpyr.core.kernels.simd import CPU_FEATURES, INT16_LANES, LANES, Vector, reinterpret

_HAS_VNNI = ("+avx512vnni" if LANES == 16 else "+avxvnni") in CPU_FEATURES
_USES_PARTIAL_SUMS = "+avx2" in CPU_FEATURES and not _HAS_VNNI
_PAIR_OF_ONES = np.int32(0x0001_0001)

type Group = tuple[Vector, Vector, Vector, Vector]


@primitive(lambda _array, _index: VectorType(types.int32, LANES))
def broadcast_bytes(call: Call) -> Any:
    """`broadcast_bytes(array, index)`: four bytes of a flat array, in every int32 lane."""
    value = call.builder.load(call.get_vector_pointer(VectorType(types.uint8, 4)), align=1)
    value = call.builder.bitcast(value, I32)
    vector = call.builder.insert_element(call.get_llvm_type(call.result_type)(None), value, I32(0))
    return call.emit_shuffle(vector, [0] * LANES)


@primitive(lambda _values, _weights: VectorType(types.int16, INT16_LANES))
def _multiply_byte_pairs(call: Call) -> Any:
    """`_multiply_byte_pairs(values, weights)`: sums of two uint8 x int8 products, saturated."""
    byte_vector = ir.VectorType(ir.IntType(8), 4 * LANES)
    operands = [call.builder.bitcast(value, byte_vector) for value in call.values]
    name = "x86.avx512.pmaddubs.w.512" if LANES == 16 else "x86.avx2.pmadd.ub.sw"
    return call.emit_intrinsic(
        name, *operands, overloaded=False, result=call.get_llvm_type(call.result_type)
    )


@inline_function
def add_group_dots(total: Vector, values: Group, weights: Group) -> Vector:
    """Add to each lane the dot product of 16 unsigned `values` and 16 signed `weights`.

    Without VNNI, summing in int16 first saves three of eight multiplications. That is exact
    because `Layer` bounds the weights by MAX_PARTIAL_SUM.
    """
    if _USES_PARTIAL_SUMS:
        partial = _multiply_byte_pairs(values[0], weights[0])
        partial += _multiply_byte_pairs(values[1], weights[1])
        partial += _multiply_byte_pairs(values[2], weights[2])
        partial += _multiply_byte_pairs(values[3], weights[3])
        return accumulate_dot_int16(total, reinterpret(partial, np.int32), _PAIR_OF_ONES)
    total = accumulate_dot_int8(total, values[0], weights[0])
    total = accumulate_dot_int8(total, values[1], weights[1])
    total = accumulate_dot_int8(total, values[2], weights[2])
    return accumulate_dot_int8(total, values[3], weights[3])


@primitive(lambda _low, _high: VectorType(types.uint8, INT16_LANES))
def pack_to_bytes(call: Call) -> Any:
    """`pack_to_bytes(low, high)`: two int32 vectors as one of bytes, clipped to 0..255."""
    low, high = call.values
    both = call.emit_shuffle(low, range(INT16_LANES), high)
    both = call.emit_intrinsic("smax", both, both.type([0] * INT16_LANES))
    both = call.emit_intrinsic("smin", both, both.type([255] * INT16_LANES))
    return call.builder.trunc(both, call.get_llvm_type(call.result_type))
