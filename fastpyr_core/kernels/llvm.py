"""A vector type for Numba, and the registration of primitives that emit LLVM IR."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.core.typing import signature
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

I32 = ir.IntType(32)
binding.initialize_native_asmparser()


class VectorType(types.Type):  # type: ignore[misc]
    """The Numba type of `lanes` values of one `dtype`."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype} x {lanes})")

    def with_dtype(self, dtype: Any) -> VectorType:
        return VectorType(dtype, self.lanes)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        lane_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(lane_type, vector_type.lanes))


class Call:
    """One call site of a primitive: its arguments, their Numba types, and the IR builder."""

    def __init__(self, context: Any, builder: Any, call_signature: Any, values: Any) -> None:
        self.context = context
        self.builder = builder
        self.values = values
        self.types = call_signature.args
        self.result_type = call_signature.return_type
        # The type to which scalar arguments are broadcast.
        self.vector_type: Any = find_vector_type(*reversed(self.types)) or self.result_type

    def get_llvm_type(self, numba_type: Any) -> Any:
        return self.context.get_value_type(numba_type)

    def broadcast_argument(self, position: int) -> Any:
        """Return the argument at `position` as a vector, broadcasting a scalar."""
        value = self.values[position]
        if isinstance(self.types[position], VectorType):
            return value
        scalar = self.context.cast(
            self.builder, value, self.types[position], self.vector_type.dtype
        )
        vector = self.builder.insert_element(
            self.get_llvm_type(self.vector_type)(None), scalar, I32(0)
        )
        return self.emit_shuffle(vector, [0] * self.vector_type.lanes)

    def broadcast_arguments(self) -> list[Any]:
        return [self.broadcast_argument(position) for position in range(len(self.values))]

    def emit_tuple(self, values: list[Any]) -> Any:
        return self.context.make_tuple(self.builder, self.result_type, values)

    def emit_shuffle(self, first: Any, lanes: Sequence[int], second: Any = None) -> Any:
        """Select constant `lanes` from the concatenation of `first` and `second`."""
        mask = ir.VectorType(I32, len(lanes))(list(lanes))
        return self.builder.shuffle_vector(first, first if second is None else second, mask)

    def emit_intrinsic(
        self, name: str, *values: Any, overloaded: bool = True, result: Any = None
    ) -> Any:
        """Call `llvm.<name>`. The `result` type defaults to that of the first value."""
        result = result or values[0].type
        if overloaded:
            name += f".v{result.count}{result.element.intrinsic_name}"
        prototype = ir.FunctionType(result, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, prototype, f"llvm.{name}")
        return self.builder.call(function, values)

    def emit_assembly(self, code: str, constraints: str, *values: Any) -> Any:
        """Emit inline assembly, where LLVM's choice is slow. It returns the first value's type."""
        prototype = ir.FunctionType(values[0].type, [value.type for value in values])
        return self.builder.asm(prototype, code, constraints, values, side_effect=False)

    def get_vector_pointer(self, vector_type: VectorType) -> Any:
        """Return a pointer to a vector, when the first two arguments are an array and an index."""
        if isinstance(self.types[1], types.BaseTuple):
            index_values = cgutils.unpack_tuple(self.builder, self.values[1])
            index_types = self.types[1]
        else:
            index_values = [self.values[1]]
            index_types = [self.types[1]]
        index = [
            self.context.cast(self.builder, value, index_type, types.intp)
            for value, index_type in zip(index_values, index_types, strict=True)
        ]
        return self.get_pointer(0, index, vector_type, vector_type.lanes)

    def get_pointer(self, position: int, index: list[Any], target_type: Any, count: int) -> Any:
        """Return a `target_type` pointer to `count` consecutive items of an array argument."""
        builder = self.builder
        array_class = self.context.make_array(self.types[position])
        array = array_class(self.context, builder, self.values[position])
        if numba.config.BOUNDSCHECK:
            last_index = [*index[:-1], builder.add(index[-1], index[-1].type(count - 1))]
            shape = cgutils.unpack_tuple(builder, array.shape)
            for coordinate, extent in zip(index + last_index, shape * 2, strict=True):
                cgutils.do_boundscheck(self.context, builder, coordinate, extent)
        row = array.data
        strides = cgutils.unpack_tuple(builder, array.strides)
        for coordinate, stride in zip(index[:-1], strides[:-1], strict=True):
            row_bytes = builder.bitcast(row, cgutils.voidptr_t)
            offset = builder.mul(coordinate, stride)
            row = builder.bitcast(builder.gep(row_bytes, [offset]), row.type)
        return builder.bitcast(
            builder.gep(row, index[-1:]), self.get_llvm_type(target_type).as_pointer()
        )

    def select_by_dtype(self, floating: Any, signed: Any, unsigned: Any) -> Any:
        """Return the argument that corresponds to the dtype of the call's vectors."""
        if isinstance(self.vector_type.dtype, types.Float):
            return floating
        return signed if getattr(self.vector_type.dtype, "signed", False) else unsigned


def find_vector_type(*numba_types: Any) -> Any:
    """Return the first `VectorType` among `numba_types`, or None."""
    return next((type_ for type_ in numba_types if isinstance(type_, VectorType)), None)


def define_primitive(
    function: Any, infer_type: Callable[..., Any], emit: Callable[[Call], Any]
) -> None:
    """Register `function` with Numba. `infer_type` maps argument types to a return type or None."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = function
        prefer_literal = True

        def generic(self, argument_types: Any, _keywords: Any) -> Any:
            return_type = infer_type(*argument_types)
            return None if return_type is None else signature(return_type, *argument_types)

    def lower_call(*arguments: Any) -> Any:
        return emit(Call(*arguments))

    infer_global(function, types.Function(Template))
    if function.__module__.startswith("fastpyr."):
        lower_builtin(function, types.VarArg(types.Any))(lower_call)
    else:  # an operator: other operand types keep Numba's implementation
        for operands in [], [VectorType], [types.Number]:
            lower_builtin(function, VectorType, *operands)(lower_call)
        lower_builtin(function, types.Number, VectorType)(lower_call)


def primitive(infer_type: Callable[..., Any]) -> Callable[[Callable[[Call], Any]], Any]:
    """Return a decorator that makes a function that emits IR callable from kernels."""

    def register_primitive(emit: Callable[[Call], Any]) -> Any:
        define_primitive(emit, infer_type, emit)
        return emit

    return register_primitive
