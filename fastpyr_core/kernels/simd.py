"""Explicit SIMD vectors for Numba kernels. LLVM lowers them for the host CPU.

Vectors support `+ - * / & | ^ << >>`, `abs` and comparisons, lane by lane; a scalar operand is
broadcast. Every operation is exactly rounded and none combines lanes in an order that depends on
`LANES`, so all CPUs give the same bytes.

Loads and stores index an array whose last axis is contiguous. Their bounds are checked only under
`NUMBA_BOUNDSCHECK=1`.

Each primitive's docstring begins with the signature that kernels call.
"""

import operator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import codegen, types

from fastpyr.core.kernels.llvm import (
    I32,
    Call,
    VectorType,
    define_primitive,
    find_vector_type,
    primitive,
)

type Vector = Any

CPU_FEATURES = numba.config.CPU_FEATURES
if CPU_FEATURES is None:
    CPU_FEATURES = codegen.get_host_cpu_features()
_HAS_AVX2 = "+avx2" in CPU_FEATURES
LANES = 16 if "+avx512bw" in CPU_FEATURES else 8  # float32 values in a register
INT16_LANES = 2 * LANES  # int16 values in a register
WIDE_LANES = 4 * LANES  # bytes in a register; as float32, four registers, which unrolls a loop
PITCH_STEP = 16  # row lengths are multiples of this, so a loop may take this many values a step
MIN_PITCH = 64
LANE_INDICES = np.arange(WIDE_LANES, dtype=np.int32)
# The order of x86's unpack instructions, which work within each 16 bytes.
UNPACK_ORDER = LANE_INDICES.reshape(-1, 2, 8).transpose(1, 0, 2).ravel()


def compute_pitch(width: int) -> int:
    """Return the row length that holds `width` values in whole vectors, on every CPU."""
    return max(MIN_PITCH, -(-width // PITCH_STEP) * PITCH_STEP)


def _get_lane_count(literal: Any) -> int:
    return LANES if literal is None else int(literal.literal_value)


# Memory access


@primitive(lambda array, _index, lanes=None: VectorType(array.dtype, _get_lane_count(lanes)))
def load(call: Call) -> Any:
    """`load(array, index, lanes=LANES)`"""
    return call.builder.load(call.get_vector_pointer(call.result_type), align=1)


@primitive(lambda array, rows, _x: types.UniTuple(VectorType(array.dtype, LANES), rows.lanes))
def load_rows(call: Call) -> Any:
    """`load_rows(array, rows, x)`: return `load(array, (row, x))` for each lane of int32 `rows`."""
    builder = call.builder
    _, rows, x = call.values
    vectors = []
    for lane in range(rows.type.count):
        row = builder.sext(builder.extract_element(rows, I32(lane)), x.type)
        pointer = call.get_pointer(0, [row, x], call.result_type.dtype, LANES)
        vectors.append(builder.load(pointer, align=1))
    return call.emit_tuple(vectors)


@primitive(lambda array, _index, vector: types.none if array.dtype == vector.dtype else None)
def store(call: Call) -> Any:
    """`store(array, index, vector)`"""
    call.builder.store(call.values[2], call.get_vector_pointer(call.types[2]), align=1)
    return call.context.get_dummy_value()


@primitive(lambda value, lanes=None: VectorType(types.unliteral(value), _get_lane_count(lanes)))
def splat(call: Call) -> Any:
    """`splat(value, lanes=LANES)`: broadcast a scalar to every lane."""
    return call.broadcast_argument(0)


@primitive(lambda vector: vector)
def pin_to_register(call: Call) -> Any:
    """`pin_to_register(vector)`: keep a constant in a register. LLVM would load it at each use."""
    return call.emit_assembly("", "=v,0", call.values[0]) if _HAS_AVX2 else call.values[0]


# Conversions


@primitive(lambda vector, dtype: vector.with_dtype(dtype.instance_type))
def convert(call: Call) -> Any:
    """`convert(vector, np.int32)`: cast each lane. Floats are truncated, and must be in range."""
    value = call.values[0]
    source_dtype = call.vector_type.dtype
    target_dtype = call.result_type.dtype
    target_type = call.get_llvm_type(call.result_type)
    if target_dtype == source_dtype:
        return value
    if isinstance(target_dtype, types.Float):
        if source_dtype.bitwidth < 32:  # CPUs convert only signed 32-bit integers quickly
            extend = getattr(call.builder, call.select_by_dtype(None, "sext", "zext"))
            value = extend(value, ir.VectorType(I32, target_type.count))
        return call.builder.sitofp(value, target_type)
    if isinstance(source_dtype, types.Float):
        value = call.builder.fptosi(value, ir.VectorType(I32, target_type.count))
    if value.type.element.width >= target_dtype.bitwidth:
        return call.builder.trunc(value, target_type)
    extend = getattr(call.builder, call.select_by_dtype("sext", "sext", "zext"))
    return extend(value, target_type)


def _infer_reinterpreted_type(vector: VectorType, dtype: Any) -> VectorType:
    bit_count = vector.lanes * vector.dtype.bitwidth
    return VectorType(dtype.instance_type, bit_count // dtype.instance_type.bitwidth)


@primitive(_infer_reinterpreted_type)
def reinterpret(call: Call) -> Any:
    """`reinterpret(vector, np.int32)`: return the same bits as another dtype."""
    return call.builder.bitcast(call.values[0], call.get_llvm_type(call.result_type))


@primitive(lambda _mask: types.uint64)
def mask_to_bits(call: Call) -> Any:
    """`mask_to_bits(mask)`: return an integer whose bit i is lane i."""
    packed = call.builder.bitcast(call.values[0], ir.IntType(call.vector_type.lanes))
    return call.builder.zext(packed, ir.IntType(64))


# Permutations


@primitive(
    lambda vector, _start, step: VectorType(vector.dtype, vector.lanes // step.literal_value)
)
def take_strided(call: Call) -> Any:
    """`take_strided(vector, start, step)`: return `vector[start::step]`, for constants."""
    start, step = (literal.literal_value for literal in call.types[1:])
    return call.emit_shuffle(call.values[0], range(start, call.vector_type.lanes, step))


@primitive(lambda first, _second, _shift: first)
def shift_lanes(call: Call) -> Any:
    """`shift_lanes(first, second, shift)`: return one vector of the two, from a constant lane."""
    shift = call.types[2].literal_value
    return call.emit_shuffle(
        call.values[0], range(shift, shift + call.vector_type.lanes), call.values[1]
    )


@primitive(
    lambda _left, center, _right, radius: types.UniTuple(center, 2 * radius.literal_value + 1)
)
def gather_neighbors(call: Call) -> Any:
    """`gather_neighbors(left, center, right, radius)`: return `center` at offsets -radius..radius.

    Shifting three adjacent vectors is faster than unaligned loads.
    """
    left, center, right, _ = call.values
    radius = len(call.result_type) // 2
    before = [_emit_shift(call, left, center, LANES - offset) for offset in range(radius, 0, -1)]
    after = [_emit_shift(call, center, right, offset) for offset in range(1, radius + 1)]
    return call.emit_tuple([*before, center, *after])


def _emit_shift(call: Call, first: Any, second: Any, shift: int) -> Any:
    if LANES == 16:  # for floats, LLVM selects a permute that needs a table and clobbers an input
        return call.emit_assembly(f"valignd $${shift}, $1, $2, $0", "=v,v,v", first, second)
    if _HAS_AVX2 and shift % 4:  # LLVM would use two shuffles in place of one
        low = _emit_shift(call, first, second, shift // 4 * 4)
        high = _emit_shift(call, first, second, shift // 4 * 4 + 4)
        return call.emit_assembly(f"vpalignr $${shift % 4 * 4}, $1, $2, $0", "=x,x,x", low, high)
    return call.emit_shuffle(first, range(shift, shift + LANES), second)


@primitive(lambda table, indices: indices.with_dtype(table.dtype))
def permute(call: Call) -> Any:
    """`permute(table, indices)`: return `table[indices % len(table)]`, from 1 or 2 registers."""
    builder = call.builder
    table, indices = call.values
    table_length = call.types[0].lanes
    floats = builder.bitcast(table, ir.VectorType(ir.FloatType(), table_length))
    registers = [
        call.emit_shuffle(floats, range(start, start + LANES))
        for start in range(0, table_length, LANES)
    ]
    if LANES == 16 and len(registers) == 2:
        name = "x86.avx512.vpermi2var.ps.512"
        result = call.emit_intrinsic(name, registers[0], indices, registers[1], overloaded=False)
    elif _HAS_AVX2:
        name = "x86.avx512.permvar.sf.512" if LANES == 16 else "x86.avx2.permps"
        result = call.emit_intrinsic(name, registers[0], indices, overloaded=False)
        if len(registers) == 2:
            from_second = call.emit_intrinsic(name, registers[1], indices, overloaded=False)
            register_bit = builder.and_(indices, indices.type([LANES] * LANES))
            is_first = builder.icmp_signed("==", register_bit, register_bit.type(None))
            result = builder.select(is_first, result, from_second)
    else:
        indices = builder.and_(indices, indices.type([table_length - 1] * LANES))
        result = _emit_scalar_permute(call, floats, indices, registers[0])
    return builder.bitcast(result, call.get_llvm_type(call.result_type))


@primitive(lambda _table, indices: indices)
def permute_bytes(call: Call) -> Any:
    """`permute_bytes(table, indices)`: look up WIDE_LANES bytes in any vector of 16 bytes."""
    table, indices = call.values
    table = call.builder.bitcast(table, ir.VectorType(indices.type.element, 16))
    if _HAS_AVX2:
        name = "x86.avx512.pshuf.b.512" if LANES == 16 else "x86.avx2.pshuf.b"
        tiled_table = call.emit_shuffle(table, [*range(16)] * (WIDE_LANES // 16))
        return call.emit_intrinsic(name, tiled_table, indices, overloaded=False)
    return _emit_scalar_permute(call, table, indices, indices)


def _emit_scalar_permute(call: Call, table: Any, indices: Any, result: Any) -> Any:
    """Overwrite each lane of `result` with `table[indices[lane]]`."""
    for lane in map(I32, range(indices.type.count)):
        value = call.builder.extract_element(table, call.builder.extract_element(indices, lane))
        result = call.builder.insert_element(result, value, lane)
    return result


@primitive(lambda low, _high: low.with_dtype(types.int16))
def interleave_bytes(call: Call) -> Any:
    """`interleave_bytes(low, high)`: join byte vectors into int16, in the lanes' UNPACK_ORDER."""
    lanes = [int(lane) + offset for lane in UNPACK_ORDER for offset in (0, WIDE_LANES)]
    byte_pairs = call.emit_shuffle(call.values[0], lanes, call.values[1])
    return call.builder.bitcast(byte_pairs, call.get_llvm_type(call.result_type))


@primitive(lambda *_: types.none)
def transpose_bytes(call: Call) -> Any:
    """`transpose_bytes(values, offset, starts, out, out_offset)`, for flat arrays.

    For x < 16 and each of WIDE_LANES int32 `starts`, copy `values[offset + starts[i] + x]` to
    `out[out_offset + WIDE_LANES * x + i]`.
    """
    builder = call.builder
    _, offset, _, _, out_offset = call.values

    def load_row(lane: int) -> Any:
        start = builder.load(call.get_pointer(2, [offset.type(lane)], types.int32, 1))
        index = [builder.add(offset, builder.sext(start, offset.type))]
        return builder.load(call.get_pointer(0, index, VectorType(types.uint8, 16), 16), align=1)

    rows = [load_row(lane) for lane in range(WIDE_LANES)]
    while len(rows) > 16:  # concatenate rows i and i + 16 until each fills a register
        lanes = range(2 * rows[0].type.count)
        indices = [index for index in range(len(rows)) if index % 32 < 16]
        rows = [call.emit_shuffle(rows[index], lanes, rows[index + 16]) for index in indices]
    # Four perfect shuffles transpose each 16 x 16 block, with instructions that every CPU has.
    masks = [
        [
            block + half + i // 2 + i % 2 * WIDE_LANES
            for block in range(0, WIDE_LANES, 16)
            for i in range(16)
        ]
        for half in (0, 8)
    ]
    for _ in range(4):
        rows = [call.emit_shuffle(rows[i], mask, rows[i + 8]) for i in range(8) for mask in masks]
    for x, row in enumerate(rows):
        index = [builder.add(out_offset, out_offset.type(WIDE_LANES * x))]
        builder.store(
            row,
            call.get_pointer(3, index, VectorType(types.uint8, WIDE_LANES), WIDE_LANES),
            align=1,
        )
    return call.context.get_dummy_value()


# Lane-wise arithmetic


@primitive(lambda _mask, *choices: find_vector_type(*choices))
def where(call: Call) -> Any:
    """`where(mask, if_true, if_false)`"""
    return call.builder.select(*call.broadcast_arguments())


@primitive(find_vector_type)
def minimum(call: Call) -> Any:
    """`minimum(a, b)`"""
    return call.builder.select(_emit_comparison(call, "<"), *call.broadcast_arguments())


@primitive(find_vector_type)
def maximum(call: Call) -> Any:
    """`maximum(a, b)`"""
    return call.builder.select(_emit_comparison(call, ">"), *call.broadcast_arguments())


def _define_intrinsic(name: str) -> Any:
    return primitive(find_vector_type)(
        lambda call: call.emit_intrinsic(name, *call.broadcast_arguments())
    )


fma = _define_intrinsic("fma")  # a * b + c, rounded once
sqrt = _define_intrinsic("sqrt")
floor = _define_intrinsic("floor")


def _emit_comparison(call: Call, symbol: str) -> Any:
    name = call.select_by_dtype("fcmp_ordered", "icmp_signed", "icmp_unsigned")
    return getattr(call.builder, name)(symbol, *call.broadcast_arguments())


def _define_arithmetic(name: str, *instructions: str | None) -> None:
    """Define an operator and its in-place form from its float, signed and unsigned instructions."""

    def emit_operation(call: Call) -> Any:
        return getattr(call.builder, call.select_by_dtype(*instructions))(
            *call.broadcast_arguments()
        )

    for function in getattr(operator, name), getattr(operator, "i" + name.rstrip("_")):
        define_primitive(function, find_vector_type, emit_operation)


def _define_comparison(name: str, symbol: str) -> None:
    def infer_mask_type(*operand_types: Any) -> Any:
        vector_type = find_vector_type(*operand_types)
        return None if vector_type is None else vector_type.with_dtype(types.boolean)

    define_primitive(
        getattr(operator, name), infer_mask_type, lambda call: _emit_comparison(call, symbol)
    )


for _name in "add", "sub", "mul":
    _define_arithmetic(_name, "f" + _name, _name, _name)
for _name in "and_", "or_", "xor":
    _define_arithmetic(_name, None, _name, _name)
_define_arithmetic("truediv", "fdiv", None, None)
_define_arithmetic("lshift", None, "shl", "shl")
_define_arithmetic("rshift", None, "ashr", "lshr")
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define_comparison(_name, _symbol)
define_primitive(abs, find_vector_type, lambda call: call.emit_intrinsic("fabs", call.values[0]))
