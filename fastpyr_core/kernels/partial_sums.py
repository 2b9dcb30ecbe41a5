"""Dot products of bytes in short partial sums, which AVX2 computes twice as fast as long ones.

Each int32 lane of a partial sum stands for two int16 halves, one for the low two bytes of the
operands and one for the high two. If the weights respect the limits below, every CPU gives the
exact sum, whether or not it keeps the halves apart.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from fastpyr.core.kernels.compilation import inline_function
from fastpyr.core.kernels.integer_ops import accumulate_dot_int8, accumulate_dot_int16
from fastpyr.core.kernels.llvm import Call, primitive
from fastpyr.core.kernels.simd import CPU_FEATURES, INT16_LANES, LANES, WIDE_LANES, Vector, splat

MAX_PAIR_SUM = 128  # the magnitude of the sum of a half's two weights; 255 times it fits in int16
MAX_HALF_NORM = 257  # the sum of the magnitudes of a half's weights; 255 times it fits in uint16

_HAS_VNNI = ("+avx512vnni" if LANES == 16 else "+avxvnni") in CPU_FEATURES
_KEEPS_HALVES = "+avx2" in CPU_FEATURES and not _HAS_VNNI
_INT16_ONES = np.int32(0x0001_0001)


@inline_function
def start_partial_sum(biases: int) -> Vector:
    """Start from two int16 `biases`, which must keep each half's final value within int16."""
    if _KEEPS_HALVES:
        return splat(biases)
    return accumulate_dot_int16(splat(np.int32(0)), splat(biases), _INT16_ONES)


@primitive(lambda partial_sum, _values, _weights: partial_sum)
def accumulate_partial_sum(call: Call) -> Any:
    """`accumulate_partial_sum(partial_sum, values, weights)`: as `accumulate_dot_int8`."""
    if not _KEEPS_HALVES:
        return accumulate_dot_int8(call)
    builder = call.builder
    partial_sum, *operands = call.broadcast_arguments()
    halves_type = ir.VectorType(ir.IntType(16), INT16_LANES)
    bytes_type = ir.VectorType(ir.IntType(8), WIDE_LANES)
    values, weights = (builder.bitcast(operand, bytes_type) for operand in operands)
    name = "x86.avx512.pmaddubs.w.512" if LANES == 16 else "x86.avx2.pmadd.ub.sw"
    products = call.emit_intrinsic(name, values, weights, overloaded=False, result=halves_type)
    halves = builder.add(builder.bitcast(partial_sum, halves_type), products)
    # Without this barrier, LLVM reassociates a chain of sums and runs out of registers.
    return call.emit_assembly("", "=v,0", builder.bitcast(halves, partial_sum.type))


@inline_function
def finish_partial_sum(total: Vector, partial_sum: Vector) -> Vector:
    """Return `total` plus both halves of `partial_sum`, including their biases."""
    if _KEEPS_HALVES:
        return accumulate_dot_int16(total, partial_sum, _INT16_ONES)
    return total + partial_sum
