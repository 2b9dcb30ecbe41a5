"""Exact arithmetic on vectors of 8-bit and 16-bit integers."""

from itertools import batched
from typing import Any

from llvmlite import ir

from fastpyr.core.kernels.llvm import Call, primitive
from fastpyr.core.kernels.simd import CPU_FEATURES, INT16_LANES, LANES

_HAS_VNNI = ("+avx512vnni" if LANES == 16 else "+avxvnni") in CPU_FEATURES
_INT16_VECTOR = ir.VectorType(ir.IntType(16), INT16_LANES)
_WIDENED_VECTOR = ir.VectorType(ir.IntType(32), INT16_LANES)


@primitive(lambda total, _values, _weights: total)
def accumulate_dot_int8(call: Call) -> Any:
    """`accumulate_dot_int8(total, values, weights)`, for three vectors of LANES int32.

    Add to each lane the dot product of its four uint8 `values` and its four int8 `weights`.
    """
    builder = call.builder
    total, values, weights = call.broadcast_arguments()
    if _HAS_VNNI:
        name = f"x86.avx512.vpdpbusd.{32 * LANES}"
        return call.emit_intrinsic(name, total, values, weights, overloaded=False)
    # Multiply even and odd bytes separately as int16, because `pmaddubsw` would saturate.
    values = builder.bitcast(values, _INT16_VECTOR)
    weights = builder.bitcast(weights, _INT16_VECTOR)
    shift = _INT16_VECTOR([8] * INT16_LANES)
    even_values = builder.lshr(builder.shl(values, shift), shift)
    even_weights = builder.ashr(builder.shl(weights, shift), shift)
    total = _emit_multiply_add(call, total, even_values, even_weights)
    odd_values = builder.lshr(values, shift)
    odd_weights = builder.ashr(weights, shift)
    return _emit_multiply_add(call, total, odd_values, odd_weights)


@primitive(lambda total, _values, _weights: total)
def accumulate_dot_int16(call: Call) -> Any:
    """`accumulate_dot_int16(total, values, weights)`, for three vectors of LANES int32.

    Add to each lane the dot product of its two int16 `values` and its two int16 `weights`.
    """
    total, values, weights = call.broadcast_arguments()
    if _HAS_VNNI:
        name = f"x86.avx512.vpdpwssd.{32 * LANES}"
        return call.emit_intrinsic(name, total, values, weights, overloaded=False)
    values = call.builder.bitcast(values, _INT16_VECTOR)
    weights = call.builder.bitcast(weights, _INT16_VECTOR)
    return _emit_multiply_add(call, total, values, weights)


@primitive(lambda first, _second: first)
def subtract_saturating(call: Call) -> Any:
    """`subtract_saturating(a, b)`: return `a - b` for signed integers, clamped to their range."""
    return call.emit_intrinsic("ssub.sat", *call.values)


@primitive(lambda first, _second: first)
def average_rounding_up(call: Call) -> Any:
    """`average_rounding_up(a, b)`: return `(a + b + 1) >> 1` for unsigned integers."""
    builder = call.builder
    first, second = call.values
    wide_type = ir.VectorType(ir.IntType(2 * first.type.element.width), first.type.count)
    ones = wide_type([1] * wide_type.count)
    total = builder.add(builder.zext(first, wide_type), builder.zext(second, wide_type))
    return builder.trunc(builder.lshr(builder.add(total, ones), ones), first.type)


@primitive(lambda values, _factor: values)
def multiply_q15(call: Call) -> Any:
    """`multiply_q15(values, factor)`: return `values * factor / 32768`, rounded, for int16.

    `values` fills 1, 2 or 4 registers, and `factor` is a scalar.
    """
    values, factor = call.broadcast_arguments()
    factor = call.emit_shuffle(factor, range(INT16_LANES))
    products = [
        _emit_multiply_q15(call, call.emit_shuffle(values, lanes), factor)
        for lanes in batched(range(values.type.count), INT16_LANES, strict=True)
    ]
    while len(products) > 1:  # concatenate the registers
        lanes = range(2 * products[0].type.count)
        pairs = batched(products, 2, strict=True)
        products = [call.emit_shuffle(first, lanes, second) for first, second in pairs]
    return products[0]


def _emit_multiply_q15(call: Call, values: Any, factor: Any) -> Any:
    builder = call.builder
    if "+avx2" in CPU_FEATURES:
        name = "x86.avx512.pmul.hr.sw.512" if LANES == 16 else "x86.avx2.pmul.hr.sw"
        return call.emit_intrinsic(name, values, factor, overloaded=False)
    products = _emit_widening_multiply(call, values, factor)
    rounded = builder.add(products, _WIDENED_VECTOR([1 << 14] * INT16_LANES))
    return builder.trunc(builder.ashr(rounded, _WIDENED_VECTOR([15] * INT16_LANES)), _INT16_VECTOR)


def _emit_multiply_add(call: Call, total: Any, values: Any, weights: Any) -> Any:
    """Add each adjacent pair of int16 products to one int32 lane of `total`."""
    if "+avx2" in CPU_FEATURES:
        name = "x86.avx512.pmaddw.d.512" if LANES == 16 else "x86.avx2.pmadd.wd"
        pair_sums = call.emit_intrinsic(name, values, weights, overloaded=False, result=total.type)
        return call.builder.add(total, pair_sums)
    products = _emit_widening_multiply(call, values, weights)
    even_products = call.emit_shuffle(products, range(0, INT16_LANES, 2))
    odd_products = call.emit_shuffle(products, range(1, INT16_LANES, 2))
    return call.builder.add(total, call.builder.add(even_products, odd_products))


def _emit_widening_multiply(call: Call, first: Any, second: Any) -> Any:
    builder = call.builder
    return builder.mul(builder.sext(first, _WIDENED_VECTOR), builder.sext(second, _WIDENED_VECTOR))
