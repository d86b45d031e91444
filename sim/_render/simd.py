"""Eight numbers at a time, for Numba, which cannot vectorise loops that gather from memory or last only a few turns.

LLVM maps the vectors to whatever the processor has. Operators work lane by lane, and a scalar on the right fills
every lane.

Each function here is a Numba intrinsic. It is called with the types of its arguments, after a typing context that
callers leave out, and returns a signature and a `build` function that emits the LLVM code.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core.cgutils import get_or_insert_function
from numba.extending import models, overload, register_model

WIDTH = 8
intrinsic: Callable[[Callable], Any] = extending.intrinsic
LANES = np.arange(WIDTH, dtype=np.int32)
# For each result of `as_bits`: the lanes whose flag is set, and then zeros; and how many those are.
SET_LANES = np.array(
    [np.resize([*np.flatnonzero(bits >> LANES & 1), *0 * LANES], WIDTH) for bits in range(256)], np.int32
)
SET_COUNTS = np.array([bits.bit_count() for bits in range(256)], np.uint8)


class Lanes(types.Type):
    """Numba's type for a vector of `WIDTH` numbers."""

    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), WIDTH))


_FLOATS = Lanes(types.float32)
_INTEGERS = Lanes(types.int32)
_FLAGS = Lanes(types.boolean)
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)


def _broadcast(context: Any, builder: Any, value: Any, kind: Any, lanes: Lanes) -> Any:
    """Emit `value`, whose type is `kind`, as a vector of the type `lanes`. A vector stays as it is."""
    if isinstance(kind, Lanes):
        return value
    scalar = context.cast(builder, value, kind, lanes.dtype)
    vector = builder.insert_element(ir.VectorType(scalar.type, WIDTH)(ir.Undefined), scalar, _I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, WIDTH)(None))


def _call(builder: Any, name: str, result_type: Any, *values: Any) -> Any:
    """Emit a call of one of LLVM's own functions."""
    signature = ir.FunctionType(result_type, [value.type for value in values])
    return builder.call(get_or_insert_function(builder.module, signature, name), values)


def _define_operator(
    symbol: Callable, for_floats: Callable | None, for_integers: Callable | None, result: Lanes | None = None
) -> None:
    """Let `symbol` take a vector on its left. The result has that vector's type, unless `result` gives another."""

    @intrinsic
    def apply(typer: Any, a: Any, b: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            emit: Any = for_floats if a == _FLOATS else for_integers
            return emit(builder, values[0], _broadcast(context, builder, values[1], b, a))

        return (result or a)(a, b), build

    def implementation(a: Any, b: Any) -> Any:
        return apply(a, b)

    @overload(symbol, inline="always")
    def choose(a: Any, b: Any) -> Any:
        return implementation if isinstance(a, Lanes) else None


def _fusable(instruction: str) -> Callable:
    """Return what emits an instruction that LLVM may fuse into a multiply-add."""
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])


def _define_comparison(symbol: Callable, text: str) -> None:
    _define_operator(
        symbol,
        for_floats=lambda builder, a, b: builder.fcmp_ordered(text, a, b),
        for_integers=lambda builder, a, b: builder.icmp_signed(text, a, b),
        result=_FLAGS,
    )


_define_operator(operator.add, _fusable("fadd"), ir.IRBuilder.add)
_define_operator(operator.iadd, _fusable("fadd"), ir.IRBuilder.add)
_define_operator(operator.sub, _fusable("fsub"), ir.IRBuilder.sub)
_define_operator(operator.mul, _fusable("fmul"), ir.IRBuilder.mul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv, None)
_define_operator(operator.and_, None, ir.IRBuilder.and_)
_define_operator(operator.or_, None, ir.IRBuilder.or_)
_define_operator(operator.lshift, None, ir.IRBuilder.shl)
_define_operator(operator.rshift, None, ir.IRBuilder.lshr)
_define_comparison(operator.lt, "<")
_define_comparison(operator.gt, ">")
_define_comparison(operator.ge, ">=")
_define_comparison(operator.eq, "==")


def _unary(source: Lanes, result: Any, emit: Callable) -> Any:
    """Return an intrinsic from `source` to `result`. `emit` takes the builder, the value and the result's LLVM type."""

    @intrinsic
    def apply(typer: Any, value: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit(builder, values[0], context.get_value_type(result))

        return result(source), build

    return apply


to_float = _unary(_INTEGERS, _FLOATS, ir.IRBuilder.sitofp)
to_int = _unary(_FLOATS, _INTEGERS, ir.IRBuilder.fptosi)
float_bits = _unary(_FLOATS, _INTEGERS, ir.IRBuilder.bitcast)
floor = _unary(_FLOATS, _FLOATS, lambda builder, value, kind: _call(builder, f"llvm.floor.v{WIDTH}f32", kind, value))
sqrt = _unary(_FLOATS, _FLOATS, lambda builder, value, kind: _call(builder, f"llvm.sqrt.v{WIDTH}f32", kind, value))
as_bits = _unary(_FLAGS, types.uint8, ir.IRBuilder.bitcast)  # lane i becomes bit i


@intrinsic
def pointer(typer: Any, address: Any, dtype: Any) -> Any:
    """Return the memory at `address`, as a pointer that can be indexed."""
    result = types.CPointer(dtype.dtype)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.int64, dtype), build


@intrinsic
def prefetch(typer: Any, address: Any) -> Any:
    """Start to bring the memory at `address` into the cache."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = builder.inttoptr(values[0], ir.IntType(8).as_pointer())
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), target, _I32(0), _I32(3), _I32(1))  # to read, keep, as data

    return types.void(types.int64), build


@intrinsic
def fill(typer: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane, as float32 or int32."""
    lanes = _FLOATS if isinstance(value, types.Float) else _INTEGERS

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _broadcast(context, builder, values[0], value, lanes)

    return lanes(value), build


@intrinsic
def where(typer: Any, flags: Any, a: Any, b: Any) -> Any:
    """Return `a` in the lanes whose flag is set, and `b` in the others. One of the two may be a scalar."""
    lanes = a if isinstance(a, Lanes) else b

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if_set = _broadcast(context, builder, values[1], a, lanes)
        if_clear = _broadcast(context, builder, values[2], b, lanes)
        return builder.select(values[0], if_set, if_clear)

    return lanes(flags, a, b), build


@intrinsic
def load(typer: Any, source: Any, first: Any) -> Any:
    """Return `source[first : first + WIDTH]`."""
    lanes = Lanes(source.dtype)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.gep(values[0], [values[1]])
        return builder.load(builder.bitcast(address, context.get_value_type(lanes).as_pointer()), align=4)

    return lanes(source, types.int64), build


@intrinsic
def store(typer: Any, target: Any, first: Any, value: Any) -> Any:
    """Write `value` to `target[first : first + WIDTH]`."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.gep(values[0], [values[1]])
        builder.store(values[2], builder.bitcast(address, values[2].type.as_pointer()), align=4)

    return types.void(target, types.int64, Lanes(target.dtype)), build


@intrinsic
def gather(typer: Any, source: Any, indices: Any) -> Any:
    """Return `source[indices]`, by plain loads: gather instructions are seldom faster, and not always there."""
    lanes = Lanes(source.dtype)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = context.get_value_type(lanes)(ir.Undefined)
        for lane in map(_I32, range(WIDTH)):
            index = builder.zext(builder.extract_element(values[1], lane), _I64)
            result = builder.insert_element(result, builder.load(builder.gep(values[0], [index])), lane)
        return result

    return lanes(source, _INTEGERS), build


@intrinsic
def gather_pairs(typer: Any, source: Any, indices: Any, first: Any) -> Any:
    """Return the integers of `source` at the eight `indices` from `first` on, and those that follow each of them."""
    result = types.UniTuple(_INTEGERS, 2)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = ir.VectorType(_I64, WIDTH)(ir.Undefined)
        for lane in map(_I32, range(WIDTH)):
            index = builder.load(builder.gep(values[1], [builder.add(values[2], _I64(lane.constant))]))
            address = builder.gep(values[0], [builder.zext(index, _I64)])
            pair = builder.load(builder.bitcast(address, _I64.as_pointer()), align=4)
            pairs = builder.insert_element(pairs, pair, lane)
        both = builder.bitcast(pairs, ir.VectorType(_I32, 2 * WIDTH))
        halves = [_shuffle(builder, both, both, range(first, 2 * WIDTH, 2)) for first in (0, 1)]
        return context.make_tuple(builder, result, halves)

    return result(source, indices, types.int64), build


@intrinsic
def permute(typer: Any, value: Any, indices: Any) -> Any:
    """Return `value[indices]`."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = values[0]
        for lane in map(_I32, range(WIDTH)):
            chosen = builder.extract_element(values[0], builder.extract_element(values[1], lane))
            result = builder.insert_element(result, chosen, lane)
        return result

    return value(value, _INTEGERS), build


@intrinsic
def load_rows(typer: Any, table: Any, stride: Any, column: Any, rows: Any, first: Any, step: Any) -> Any:
    """Return four vectors: `column` and the next three, of the eight rows that `rows[first::step]` name in `table`."""
    result = types.UniTuple(Lanes(table.dtype), 4)

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table, stride, column, rows, first, step = values
        quads = []
        for lane in map(_I64, range(WIDTH)):
            row = builder.load(builder.gep(rows, [builder.add(first, builder.mul(step, lane))]))
            start = builder.add(builder.mul(builder.zext(row, _I64), stride), column)
            quads.append(builder.load(_as_quad(builder, builder.gep(table, [start])), align=4))
        paired = [_shuffle(builder, quads[lane], quads[lane + 4], range(WIDTH)) for lane in range(4)]
        return context.make_tuple(builder, result, _transposed(builder, paired))

    return result(table, types.int64, types.int64, rows, types.int64, types.int64), build


@intrinsic
def store_rows(typer: Any, table: Any, stride: Any, column: Any, first: Any, columns: Any) -> Any:
    """Write four vectors to `column` and the next three, in the eight rows of `table` from `first` on."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        table, stride, column, first, columns = values
        paired = _transposed(builder, [builder.extract_value(columns, index) for index in range(4)])
        for lane in range(WIDTH):
            half = 4 * (lane // 4)
            quad = _shuffle(builder, paired[lane % 4], paired[lane % 4], range(half, half + 4))
            start = builder.add(builder.mul(builder.add(first, _I64(lane)), stride), column)
            builder.store(quad, _as_quad(builder, builder.gep(table, [start])), align=4)

    return types.void(table, types.int64, types.int64, types.int64, types.UniTuple(Lanes(table.dtype), 4)), build


def _as_quad(builder: Any, address: Any) -> Any:
    return builder.bitcast(address, ir.VectorType(address.type.pointee, 4).as_pointer())


def _shuffle(builder: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    """Emit these lanes of two vectors that stand end to end."""
    return builder.shuffle_vector(a, b, ir.VectorType(_I32, len(lanes))(list(lanes)))


def _transposed(builder: Any, vectors: list) -> list:
    """Emit the transpose of the 4 x 4 matrix in the lower lanes of four vectors, and of that in the upper ones."""
    a, b, c, d = vectors
    result = []
    for interleaved in ((0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)):
        upper = _shuffle(builder, a, b, interleaved)
        lower = _shuffle(builder, c, d, interleaved)
        result.append(_shuffle(builder, upper, lower, (0, 1, 8, 9, 4, 5, 12, 13)))
        result.append(_shuffle(builder, upper, lower, (2, 3, 10, 11, 6, 7, 14, 15)))
    return result
