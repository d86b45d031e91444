"""Sixteen numbers at a time, for Numba, which cannot vectorise loops that gather from memory or last only a few turns.

LLVM maps the vectors to whatever the processor has. Operators work lane by lane, and a scalar on the right fills
every lane.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core.cgutils import get_or_insert_function
from numba.extending import models, overload, register_model

WIDTH = 16
intrinsic: Callable[[Callable], Any] = extending.intrinsic  # callers leave out the first argument, the typing context


class Lanes(types.Type):
    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), WIDTH))


_FLOATS, _INTEGERS, _FLAGS = Lanes(types.float32), Lanes(types.int32), Lanes(types.boolean)
_I32 = ir.IntType(32)


def _repeat(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, WIDTH)(ir.Undefined), value, _I32(0))
    return builder.shuffle_vector(one, one, ir.VectorType(_I32, WIDTH)(None))


def _fill(context: Any, builder: Any, value: Any, kind: Any, lanes: Lanes) -> Any:
    return value if isinstance(kind, Lanes) else _repeat(builder, context.cast(builder, value, kind, lanes.dtype))


def _operator(symbols: tuple, floats: Callable | None, integers: Callable | None, result: Lanes | None = None) -> None:
    @intrinsic
    def apply(typer: Any, a: Any, b: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            emit: Any = floats if a == _FLOATS else integers
            return emit(builder, values[0], _fill(context, builder, values[1], b, a))

        return (result or a)(a, b), build

    for symbol in symbols:
        overload(symbol, inline="always")(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, Lanes) else None)


def _contracted(name: str) -> Callable:
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=["contract"])


def _comparison(symbol: Callable, text: str) -> None:
    _operator(
        (symbol,),
        lambda builder, a, b: builder.fcmp_ordered(text, a, b),
        lambda builder, a, b: builder.icmp_signed(text, a, b),
        _FLAGS,
    )


_operator((operator.add, operator.iadd), _contracted("fadd"), ir.IRBuilder.add)
_operator((operator.sub,), _contracted("fsub"), ir.IRBuilder.sub)
_operator((operator.mul,), _contracted("fmul"), ir.IRBuilder.mul)
_operator((operator.truediv,), ir.IRBuilder.fdiv, None)
_operator((operator.and_,), None, ir.IRBuilder.and_)
_operator((operator.or_,), None, ir.IRBuilder.or_)
_operator((operator.lshift,), None, ir.IRBuilder.shl)
_operator((operator.rshift,), None, ir.IRBuilder.lshr)
for _symbol, _text in ((operator.lt, "<"), (operator.gt, ">"), (operator.ge, ">="), (operator.eq, "==")):
    _comparison(_symbol, _text)


def _unary(source: Lanes, result: Any, emit: Callable) -> Any:
    @intrinsic
    def apply(typer: Any, value: Any) -> Any:
        return result(source), lambda context, builder, _, values: emit(
            builder, values[0], context.get_value_type(result)
        )

    return apply


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    return builder.call(
        get_or_insert_function(builder.module, ir.FunctionType(result, [value.type for value in values]), name), values
    )


to_float = _unary(_INTEGERS, _FLOATS, ir.IRBuilder.sitofp)
to_int = _unary(_FLOATS, _INTEGERS, ir.IRBuilder.fptosi)
bits = _unary(_FLOATS, _INTEGERS, ir.IRBuilder.bitcast)
floor = _unary(_FLOATS, _FLOATS, lambda builder, value, kind: _call(builder, f"llvm.floor.v{WIDTH}f32", kind, value))
sqrt = _unary(_FLOATS, _FLOATS, lambda builder, value, kind: _call(builder, f"llvm.sqrt.v{WIDTH}f32", kind, value))
as_bits = _unary(_FLAGS, types.uint16, ir.IRBuilder.bitcast)  # lane i becomes bit i


@intrinsic
def at(typer: Any, address: Any, dtype: Any) -> Any:
    """The memory at `address`, as a pointer that can be indexed."""
    pointer = types.CPointer(dtype.dtype)
    return pointer(types.int64, dtype), lambda context, builder, _, values: builder.inttoptr(
        values[0], context.get_value_type(pointer)
    )


@intrinsic
def prefetch(typer: Any, address: Any) -> Any:
    """Start to bring the memory at `address` into the cache."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = builder.inttoptr(values[0], ir.IntType(8).as_pointer())
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))

    return types.void(types.int64), build


@intrinsic
def fill(typer: Any, value: Any) -> Any:
    lanes = _FLOATS if isinstance(value, types.Float) else _INTEGERS
    return lanes(value), lambda context, builder, _, values: _fill(context, builder, values[0], value, lanes)


@intrinsic
def where(typer: Any, flags: Any, a: Any, b: Any) -> Any:
    lanes = a if isinstance(a, Lanes) else b

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(
            values[0], _fill(context, builder, values[1], a, lanes), _fill(context, builder, values[2], b, lanes)
        )

    return lanes(flags, a, b), build


@intrinsic
def load(typer: Any, pointer: Any, first: Any) -> Any:
    lanes = Lanes(pointer.dtype)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = context.get_value_type(lanes)
        return builder.load(builder.bitcast(builder.gep(values[0], [values[1]]), kind.as_pointer()), align=4)

    return lanes(pointer, types.int64), build


@intrinsic
def store(typer: Any, pointer: Any, first: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(
            values[2], builder.bitcast(builder.gep(values[0], [values[1]]), values[2].type.as_pointer()), align=4
        )

    return types.void(pointer, types.int64, Lanes(pointer.dtype)), build


@intrinsic
def gather(typer: Any, pointer: Any, indices: Any) -> Any:
    """pointer[indices]. Plain loads: gather instructions are no faster on most processors, and absent on others."""
    lanes = Lanes(pointer.dtype)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = context.get_value_type(lanes)(ir.Undefined)
        for lane in map(_I32, range(WIDTH)):
            index = builder.zext(builder.extract_element(values[1], lane), ir.IntType(64))
            result = builder.insert_element(result, builder.load(builder.gep(values[0], [index])), lane)
        return result

    return lanes(pointer, _INTEGERS), build
