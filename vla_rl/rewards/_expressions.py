"""The small language in which a staged reward is written. It is parsed and interpreted here, and never executed.

A value is a number, or a position in metres. Every value has a leading axis of moments.
"""

import ast
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

MAX_LENGTH = 400
MAX_DEPTH = 12

Values = Mapping[str, np.ndarray]  # numbers [T] and positions [T, 3], by name

# The kinds of its arguments, where n is a number and p a position; the kind of its result; and the function.
_FUNCTIONS: dict[str, tuple[str, str, Callable[..., Any]]] = {
    "distance": ("pp", "n", lambda first, second: np.linalg.norm(first - second, axis=-1)),
    "horizontal": ("pp", "n", lambda first, second: np.linalg.norm((first - second)[..., :2], axis=-1)),
    "height": ("p", "n", lambda position: position[..., 2]),
    "start": ("p", "p", lambda position: position[:1]),
    "closeness": ("nn", "n", lambda distance, scale: 1 - np.tanh(np.divide(distance, scale))),
    "abs": ("n", "n", np.abs),
    "min": ("nn", "n", np.minimum),
    "max": ("nn", "n", np.maximum),
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Not: np.logical_not,
    ast.USub: np.negative,
}


def evaluate(text: str, values: Values) -> np.ndarray:
    """Return the number [T] that an expression gives at each moment. Raise `ValueError` for a faulty one."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"An expression has {MAX_LENGTH} characters at most.")
    try:
        tree = ast.parse(text.strip(), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(f"{text.strip()!r} is not an expression.") from None
    with np.errstate(all="ignore"):
        result = _value(tree.body, "n", values, MAX_DEPTH)
    moments = len(next(iter(values.values())))
    return np.nan_to_num(np.broadcast_to(result, moments).astype(float))


def _value(node: ast.expr, wanted: str, values: Values, depth: int) -> Any:
    if not depth:
        raise ValueError(f"An expression is nested {MAX_DEPTH} deep at most.")

    def operate(operator: ast.AST, *operands: ast.expr) -> Any:
        numbers = [_value(operand, "n", values, depth - 1) for operand in operands]
        apply = _OPERATORS[type(operator)]
        return np.asarray(apply(*numbers) if len(numbers) == 1 else functools.reduce(apply, numbers), float)

    kind = "n"
    match node:
        case ast.Constant(value=int() | float() as number) if abs(number) < 1e9:
            result: Any = float(number)
        case ast.Name(id=name):
            if name not in values:
                raise ValueError(f"There is no {name}. The names are: {', '.join(values)}.")
            result = values[name]
            kind = "p" if result.ndim == 2 else "n"
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            takes, kind, function = _FUNCTIONS[name]
            if len(arguments) != len(takes):
                raise ValueError(f"{name} takes {len(takes)} arguments.")
            result = function(*(_value(*pair, values, depth - 1) for pair in zip(arguments, takes, strict=True)))
        case ast.BinOp(op=operator) if type(operator) in _OPERATORS:
            result = operate(operator, node.left, node.right)
        case ast.Compare(ops=[comparison]) if type(comparison) in _OPERATORS:
            result = operate(comparison, node.left, *node.comparators)
        case ast.BoolOp():
            result = operate(node.op, *node.values)
        case ast.UnaryOp(op=ast.Not() | ast.USub()):
            result = operate(node.op, node.operand)
        case _:
            raise ValueError(f"{ast.unparse(node)!r} is not allowed. The functions are: {', '.join(_FUNCTIONS)}.")
    if kind != wanted:
        raise ValueError(f"{ast.unparse(node)!r} must be a {'number' if wanted == 'n' else 'position'} here.")
    return result
