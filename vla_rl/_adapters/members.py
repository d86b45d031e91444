"""Tell a user which member their class lacks."""

from collections.abc import Mapping

from vla_rl._support.errors import UserError


def class_name(part: object) -> str:
    """Return the name of a part's class, or its own if it is a function."""
    return getattr(part, "__name__", type(part).__name__)


def require_members(part: object, protocol: str, expected: Mapping[str, str]) -> None:
    """Refuse a part that lacks a member. `expected` maps each, as `name` or `name(arguments)`, to what it should be."""
    if isinstance(part, type):
        raise UserError(f"{part.__name__} is a class. Give an instance of it, as in {part.__name__}().")
    for member, meaning in expected.items():
        name, bracket, _ = member.partition("(")
        present = callable(getattr(part, name, None)) if bracket else hasattr(part, name)
        if not present:
            raise UserError(f"{class_name(part)} lacks `{member}`, {meaning}. See vla_rl.protocols.{protocol}.")


def checked_metrics(method: str, metrics: object) -> dict[str, float]:
    """Return what `method` returned as plain numbers by name, or refuse it."""
    if not isinstance(metrics, Mapping):
        raise UserError(f"{method} must return a mapping of names to numbers, not a {type(metrics).__name__}.")
    numbers: dict[str, float] = {}
    for name, value in metrics.items():
        try:
            numbers[str(name)] = value if isinstance(value, int) else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"{method} must return one number as the metric `{name}`, not {value!r}.") from None
    return numbers
