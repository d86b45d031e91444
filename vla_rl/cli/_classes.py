"""Import the classes that a config names, and give each its arguments."""

import functools
import importlib
import importlib.util
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Collection
from typing import Any

from vla_rl._support.errors import UserError, unknown
from vla_rl.cli._parts import OPEN_ENV_KEYS, TARGET, Config


class UserSection(dict[str, Any]):
    """The section of a user's class, before the class has been imported and asked which keys it takes."""

    def __init__(self, values: Config, optional: Collection[str], replaced: Config) -> None:
        super().__init__(values)
        self.optional = optional  # keys that a recipe set for a built-in part, and not for this class
        self.replaced = replaced  # the defaults of the built-in part whose place it takes


def settle_classes(config: Config, prefix: str = "") -> Config:
    """Import each user's class, and return the config with only the arguments that each is to get."""
    settled = _fit_arguments(config, prefix) if isinstance(config, UserSection) else dict(config)
    for key, value in settled.items():
        if isinstance(value, dict):
            name = "policy" if key == "policy_settings" else key
            settled[key] = settle_classes(value, f"{prefix}{name}.")
    return settled


def builder(section: Config, name: str) -> Callable[..., Any]:
    """Return the section's class, with the other keys bound as its arguments. A `model` among them is built first."""
    arguments = dict(section)
    target = import_class(arguments.pop(TARGET), f"{name}.")
    model = arguments.get("model")
    if isinstance(model, dict) and TARGET in model:
        arguments["model"] = builder(model, f"{name}.model")()
    return functools.partial(target, **arguments)


def import_class(target: str, prefix: str) -> Any:
    """Return the class or function of this dotted name."""
    try:
        allow_local_import(target)
        found = _locate(target)
    except Exception as error:  # importing runs the user's module, which may raise anything
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise UserError(
            f"Cannot import {prefix}{TARGET}={target} ({cause}). "
            "Its module must be installed, on PYTHONPATH, or in the working directory."
        ) from None
    if not callable(found):
        raise UserError(f"{prefix}{TARGET}={target} is no class. Name one, as in my_module.MyClass.")
    return found


def check_arguments(target: Any, name: str, arguments: Config, prefix: str) -> None:
    """Refuse arguments with which the class cannot be called."""
    try:
        inspect.signature(target).bind(**arguments)
    except TypeError as error:
        raise UserError(f"Cannot build {name}: {error}. Give its arguments as {prefix}KEY=VALUE.") from None


def allow_local_import(name: str) -> None:
    """Let a module that the user named be found in the working directory, unless one of its name is installed."""
    package = name.partition(".")[0]
    if package in sys.modules or importlib.util.find_spec(package):
        return
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()


def _locate(target: str) -> Any:
    try:
        return pkgutil.resolve_name(target)
    except AttributeError:
        # `resolve_name` takes a submodule that fails to import for a missing attribute. This shows why it failed.
        importlib.import_module(target.rpartition(".")[0])
        raise


def _fit_arguments(section: UserSection, prefix: str) -> Config:
    target = import_class(section[TARGET], prefix)
    try:
        parameters = list(inspect.signature(target).parameters.values())
    except ValueError:  # a class that is written in C may have no signature
        return {key: value for key, value in section.items() if key not in section.optional}
    takes_any = any(entry.kind is entry.VAR_KEYWORD for entry in parameters)
    named = [entry for entry in parameters if entry.kind in (entry.POSITIONAL_OR_KEYWORD, entry.KEYWORD_ONLY)]
    names = [entry.name for entry in named]

    fitted = {}
    for key, value in section.items():
        if key == TARGET or key in names or takes_any:
            fitted[key] = value
        elif key not in section.optional:
            hint = unknown("key", prefix + key, [prefix + name for name in names]) if names else "It takes none."
            raise UserError(f"{section[TARGET]} has no argument {key!r}. {hint}")

    if prefix == "env." and (takes_any or _extends_built_in_env(target)):
        for key in OPEN_ENV_KEYS:
            if key in section.replaced and (takes_any or key in names):
                fitted.setdefault(key, section.replaced[key])
    if prefix == "policy.":  # a checkpoint may hold the arguments that are missing here
        return fitted
    for entry in named:
        if entry.default is entry.empty and entry.name not in fitted:
            if entry.name not in section.replaced:
                raise UserError(f"{section[TARGET]} needs the argument {entry.name!r}. Give {prefix}{entry.name}=.")
            fitted[entry.name] = section.replaced[entry.name]
    return fitted


def _extends_built_in_env(target: Any) -> bool:
    return isinstance(target, type) and any(base.__module__.startswith("vla_rl.sim.") for base in target.__mro__)
