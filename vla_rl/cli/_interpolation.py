"""OmegaConf's `${key}` and `${oc.env:NAME}`, in what the user wrote. Stored values and paths are never evaluated."""

from typing import Any

from vla_rl._support.errors import UserError
from vla_rl.cli._parts import Config


class _Expression(str):
    """Text that may be evaluated."""


def mark_expressions(value: Any) -> Any:
    """Return the value with its `${...}` marked for `evaluate_expressions`."""
    if isinstance(value, dict):
        return {key: mark_expressions(item) for key, item in value.items()}
    if isinstance(value, list):
        return [mark_expressions(item) for item in value]
    if isinstance(value, str) and "${" in value:
        return _Expression(value)
    return value


def evaluate_expressions(config: Config) -> None:
    """Replace each marked expression in the config by its value."""
    if not _has_expression(config):
        return
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        evaluated = OmegaConf.to_container(OmegaConf.create(_evaluable(config)), resolve=True)
    except (OmegaConfBaseException, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"Cannot evaluate a ${{...}}: {cause}. Write \\${{ to mean these characters.") from None
    _fill_in(config, evaluated)


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []


def _has_expression(value: Any) -> bool:
    return isinstance(value, _Expression) or any(_has_expression(child) for _, child in _children(value))


def _evaluable(value: Any) -> Any:
    """A copy for OmegaConf, without the text that it would evaluate but must not."""
    if isinstance(value, dict):
        return {key: _evaluable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_evaluable(item) for item in value]
    if isinstance(value, _Expression):
        return str(value)
    return None if isinstance(value, str) and "${" in value else value


def _fill_in(value: Any, evaluated: Any) -> None:
    for key, child in _children(value):
        if isinstance(child, _Expression):
            value[key] = evaluated[key]
        else:
            _fill_in(child, evaluated[key])
