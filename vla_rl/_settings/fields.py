"""How a setting is declared and checked.

    @dataclass(kw_only=True)
    class SftSettings(Settings):
        steps: int = setting(3000, "optimiser steps", low=1, high=10_000_000)

A class derives from its settings. A function names them as its own arguments, and is checked by a decorator:

    @checked(SftSettings)
    def sft(data, out, *, steps: int = SftSettings.steps): ...
"""

import dataclasses
import functools
import inspect
import math
import os
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from vla_rl._support.errors import UserError, check_choice, check_count, check_flag, check_number

PathLike = str | os.PathLike
MAX_SEED = 2**32 - 1
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Rule:
    """What a setting means, and which values it takes."""

    help: str
    low: float
    high: float
    choices: Sequence[str] | None  # for a list of names, each must be one of these
    kind: str | None  # what a choice is called in a message, if not by the setting's name
    check: Callable[[str, Any], None] | None = None  # takes the key and the value, in place of the usual checks


def setting(
    default: Any,
    help: str,
    *,
    low: float = 0,
    high: float = math.inf,
    choices: Sequence[str] | None = None,
    kind: str | None = None,
    check: Callable[[str, Any], None] | None = None,
) -> Any:
    """Declare a field of a `Settings` class. `low` and `high` bound a number, and are themselves allowed."""
    return dataclasses.field(default=default, metadata={"rule": Rule(help, low, high, choices, kind, check)})


@dataclasses.dataclass(kw_only=True)
class Settings:
    """Checks each declared field when it is made. A subclass adds rules that span fields in `__post_init__`."""

    section: ClassVar[str] = ""  # what precedes its keys on the command line, such as "algorithm."

    def __post_init__(self) -> None:
        for name, (annotation, rule) in rules(type(self)).items():
            check_value(f"{self.section}{name}", getattr(self, name), annotation, rule)


def with_default(settings: type[Settings], name: str, default: Any) -> Any:
    """Declare an inherited field again, with another default and the same rule."""
    return dataclasses.field(default=default, metadata={"rule": rules(settings)[name][1]})


def rules(settings: type[Settings]) -> dict[str, tuple[Any, Rule]]:
    """Return the annotation and rule of each field that `setting` declared."""
    declared = [field for field in dataclasses.fields(settings) if "rule" in field.metadata]
    return {field.name: (field.type, field.metadata["rule"]) for field in declared}


def checked(settings: type[Settings]) -> Callable[[Function], Function]:
    """Decorate a function or constructor, so that its arguments are checked by the settings of the same names."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            settings(**{name: value for name, value in given.items() if name in rules(settings)})
            return function(*args, **kwargs)

        return typing.cast(Function, call)

    return decorate


def check_value(key: str, value: Any, annotation: Any, rule: Rule) -> None:
    """Refuse a value that does not fit its annotation and rule. What is annotated `Any` is left to its reader."""
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    options = typing.get_args(annotation) if is_union else (annotation,)
    allowed = {typing.get_origin(option) or option for option in options}
    if Any in allowed or (value is None and type(None) in allowed):
        return
    if rule.check:
        rule.check(key, value)
    elif bool in allowed:
        check_flag(key, value)
    elif float in allowed:
        check_number(key, value, rule.low, rule.high)
    elif int in allowed:
        check_count(key, value, int(rule.low), rule.high)
    elif Mapping in allowed and isinstance(value, Mapping):
        return
    elif Sequence in allowed:
        for name in _names(key, value):
            _check_name(key, name, rule)
    elif str in allowed:
        _check_name(key, value, rule)
    else:
        raise UserError(f"{key} is a mapping, as in {key}.NAME=VALUE, not {value!r}.")


def _names(key: str, value: Any) -> list[Any]:
    """A single name stands for a list of one, and None for an empty one."""
    if value is None:
        return []
    if isinstance(value, PathLike):
        return [value]
    if not isinstance(value, typing.Collection):
        raise UserError(f"{key} must be a name or a list of names, not {value!r}.")
    return list(value)


def _check_name(key: str, value: Any, rule: Rule) -> None:
    if rule.choices is not None:
        check_choice(rule.kind or key, value, rule.choices)
    elif not isinstance(value, PathLike):
        raise UserError(f"{key} must be a name or a path, not {value!r}.")
