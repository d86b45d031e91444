"""The one exception for problems that a user can mend, and the checks that raise it."""

import difflib
import importlib.util
import inspect
import math
import os
import re
from collections.abc import Callable, Iterable
from numbers import Integral, Real


class UserError(ValueError):
    """Bad input or a broken set-up. The message names the cause and the remedy."""


class Diverged(UserError):
    """An algorithm can learn no more. The run ends with the best policy so far."""


class Unusable(UserError):
    """One episode cannot be read or scored. It is listed with this cause, and the others go on."""


def unknown(kind: str, name: object, known: Iterable[str]) -> UserError:
    """Return the error for a name that is not among `known`, with the nearest ones."""
    names = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), names, n=3, cutoff=0.6)
    if nearest:
        return UserError(f"Unknown {kind} {name!r}. Did you mean {' or '.join(nearest)}?")
    listed = [*names[:20], "..."] if len(names) > 20 else names
    return UserError(f"Unknown {kind} {name!r}. Choose from: {', '.join(listed)}.")


def check_choice(kind: str, name: object, known: Iterable[str]) -> None:
    """Refuse a name that is not among `known`."""
    names = list(known)
    if name not in names:
        raise unknown(kind, name, names)


def check_flag(name: str, value: object) -> None:
    """Refuse a value that is not true or false."""
    if not isinstance(value, bool):
        raise UserError(f"{name} must be true or false, not {value!r}.")


def check_count(name: str, value: object, low: int = 1, high: float = math.inf) -> None:
    """Refuse a value that is not a whole number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise UserError(f"{name} must be a whole number {_span(low, high)}, not {value!r}.")


def check_number(name: str, value: object, low: float = 0, high: float = math.inf) -> None:
    """Refuse a value that is not a finite number from `low` to `high`."""
    real = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not (real and low <= float(value) <= high):  # type: ignore[arg-type]
        raise UserError(f"{name} must be a number {_span(low, high)}, not {value!r}.")


def check_settings(constructor: Callable, settings: Iterable[str], shared: Iterable[str] = ()) -> None:
    """Refuse a policy's setting that is neither a keyword of its constructor nor among `shared`."""
    parameters = inspect.signature(constructor).parameters.values()
    known = [entry.name for entry in parameters if entry.kind is entry.KEYWORD_ONLY and entry.name[0] != "_"]
    for key in settings:
        check_choice("key", f"policy.{key}", [f"policy.{name}" for name in (*known, *shared)])


def read_key(variable: str | None, option: str) -> str:
    """Return the secret in an environment variable, or "" if none is named."""
    if variable is None:
        return ""
    key = os.environ.get(str(variable), "").strip()
    if not key and re.fullmatch(r"[A-Z]+[0-9]?(_[A-Z0-9]+)*", str(variable)):
        raise UserError(f"{variable} is not set. Export the key under that name.")
    if not key:  # not quoted, since it may be the key itself
        raise UserError(f"{option} must be the name of an environment variable that is set, not the key.")
    if not re.fullmatch(r"[!-~]+", key):
        raise UserError(f"{variable} holds spaces or characters that no key has. Export it again.")
    return key


def require(module: str, extra: str) -> None:
    """Refuse to go on without an optional module, and name the extra that installs it."""
    if importlib.util.find_spec(module) is None:
        raise UserError(f"{module} is not installed. In the vla-rl checkout, run: pip install '.[{extra}]'")


def _span(low: float, high: float) -> str:
    return f"of at least {low}" if high == math.inf else f"from {low} to {high}"
