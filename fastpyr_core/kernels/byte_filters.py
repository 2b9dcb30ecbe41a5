"""Exact vector primitives for fixed-point filters on bytes and 16-bit integers."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from fastpyr.core.common.arrays import UInt8Array
from fastpyr.core.kernels.compilation import inline_function
from fastpyr.core.kernels.llvm import I32, Call, VectorType, primitive
from fastpyr.core.kernels.simd import (
    CPU_FEATURES,
    Vector,
    convert,
    load,
    maximum,
    minimum,
    reinterpret,
)

SHUFFLE_BYTES = 16  # x86 shuffles bytes only within blocks of this length
_HAS_AVX2 = "+avx2" in CPU_FEATURES


@primitive(lambda values, _factor: values)
def multiply_high(call: Call) -> Any:
    """`multiply_high(values, factor)`: return `values * factor >> 16`, for 16 uint16."""
    builder = call.builder
    values, factor = call.broadcast_arguments()
    if _HAS_AVX2:  # LLVM does not recognize the portable form once it hoists the factor
        return call.emit_intrinsic("x86.avx2.pmulhu.w", values, factor, overloaded=False)
    wide_type = ir.VectorType(I32, values.type.count)
    products = builder.mul(builder.zext(values, wide_type), builder.zext(factor, wide_type))
    return builder.trunc(builder.lshr(products, wide_type([16] * wide_type.count)), values.type)


@primitive(lambda first, _second: VectorType(first.dtype, 2 * first.lanes))
def concatenate(call: Call) -> Any:
    """`concatenate(first, second)`: return the lanes of both vectors."""
    return call.emit_shuffle(call.values[0], range(call.result_type.lanes), call.values[1])


@primitive(lambda _blocks, _indices, _weights: VectorType(types.uint16, SHUFFLE_BYTES))
def gather_dot_pairs(call: Call) -> Any:
    """`gather_dot_pairs(blocks, indices, weights)`, for three vectors of 32 uint8.

    Byte i of `indices` selects a value in the block of 16 bytes that holds lane i. Return the sum
    of each adjacent pair of values times `weights`, each under 128 and a pair at most 128.
    """
    builder = call.builder
    blocks, indices, weights = call.values
    result_type = call.get_llvm_type(call.result_type)
    if _HAS_AVX2:
        values = call.emit_intrinsic("x86.avx2.pshuf.b", blocks, indices, overloaded=False)
        name = "x86.avx2.pmadd.ub.sw"
        return call.emit_intrinsic(name, values, weights, overloaded=False, result=result_type)
    lane_count = blocks.type.count
    values = blocks
    for lane in range(lane_count):
        index = builder.extract_element(indices, I32(lane))
        index = builder.add(index, index.type(lane // SHUFFLE_BYTES * SHUFFLE_BYTES))
        values = builder.insert_element(values, builder.extract_element(blocks, index), I32(lane))
    wide_type = ir.VectorType(result_type.element, lane_count)
    products = builder.mul(builder.zext(values, wide_type), builder.zext(weights, wide_type))
    even_products = call.emit_shuffle(products, range(0, lane_count, 2))
    return builder.add(even_products, call.emit_shuffle(products, range(1, lane_count, 2)))


@primitive(lambda _row, _offset: types.none)
def prefetch(call: Call) -> Any:
    """`prefetch(row, offset)`: start loading a byte's cache line. It may lie outside the array."""
    builder = call.builder
    row = call.context.make_array(call.types[0])(call.context, builder, call.values[0])
    arguments = builder.gep(row.data, [call.values[1]]), I32(0), I32(3), I32(1)  # read, keep, data
    call.emit_intrinsic("prefetch.p0", *arguments, overloaded=False, result=ir.VoidType())
    return call.context.get_dummy_value()


@inline_function
def load_blocks(row: UInt8Array, first_offset: int, second_offset: int) -> Vector:
    """Load two blocks of SHUFFLE_BYTES as one vector."""
    first = load(row, first_offset, SHUFFLE_BYTES)
    return concatenate(first, load(row, second_offset, SHUFFLE_BYTES))


@inline_function
def split_byte_pairs(values: Vector) -> tuple[Vector, Vector]:
    """Return the even and the odd lanes of a uint8 vector, as uint16."""
    pairs = reinterpret(values, np.uint16)
    return pairs & 255, pairs >> 8


@inline_function
def saturate_to_uint8(values: Vector) -> Vector:
    """Clamp an int16 vector to bytes."""
    return convert(minimum(maximum(values, 0), 255), np.uint8)
