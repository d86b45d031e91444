"""Policies of a user's own class: building them, and remembering how."""

import inspect
import json
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from vla_rl._distributed import sharding
from vla_rl._nn.devices import check_large_model, resolve_device, weights_must_fit
from vla_rl._settings.fields import MAX_SEED
from vla_rl._support.errors import UserError, check_choice, check_count

Module = TypeVar("Module", bound=nn.Module)
_ARGUMENTS = "_vla_rl_arguments"  # kept on the policy itself, so that a copy of it saves alike


def new_policy(cls: type[Module], device: str = "cpu", seed: int = 0, **arguments: Any) -> Module:
    """Return `cls(**arguments)` on `device`, in eval mode, with its first weights drawn from `seed`.

    The arguments must be plain JSON values. Checkpoints store them, so loading needs only the class.
    """
    return construct(cls, device, seed, arguments)


def construct(
    cls: type[Module], device: str, seed: int, arguments: Mapping[str, Any], supplied: Mapping[str, Any] | None = None
) -> Module:
    """Do what `new_policy` does, for `arguments` that may have a `seed` or `device` of their own.

    `supplied` holds more arguments, which are not remembered, since they come from the checkpoint itself.
    """
    check_count("seed", seed, 0, MAX_SEED)
    target = resolve_device(device)
    check_class(cls)
    plain = _as_json(arguments)
    given = {**(supplied or {}), **_as_json(arguments)}  # a copy, which the constructor may change
    _check_arguments(cls, given)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        policy = cls(**given)
    vars(policy)[_ARGUMENTS] = plain
    check_large_model(device, sum(parameter.numel() for parameter in policy.parameters()), cls.__name__)
    with weights_must_fit(cls.__name__):
        policy.to(target)
    policy.eval()
    return policy


def check_class(cls: object) -> None:
    """Refuse what is not a class of torch modules."""
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise UserError(f"A policy's class must be a subclass of torch.nn.Module, and {cls!r} is not.")


def remembered_arguments(policy: nn.Module) -> dict[str, Any]:
    """Return the arguments that `construct` was given for `policy`. There are none if the user built it."""
    return vars(policy).get(_ARGUMENTS, {})


def class_of(policy: nn.Module) -> type:
    """Return the class that a policy was built as. FSDP replaces it with a subclass."""
    return type(policy).__bases__[-1] if sharding.is_sharded(policy) else type(policy)


def dotted_name(cls: type) -> str:
    """Return the name by which `policy._target_=` finds a class."""
    return f"{cls.__module__}.{cls.__qualname__}"


def accepts(cls: type, keyword: str) -> bool:
    """Return whether the constructor of `cls` takes this keyword."""
    try:
        inspect.signature(cls).bind_partial(**{keyword: None})
    except TypeError:
        return False
    return True


def _as_json(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The class gets each value as a checkpoint will return it: a tuple as a list, for one."""
    plain = {}
    for key, value in arguments.items():
        try:
            plain[key] = json.loads(json.dumps(value))
        except (TypeError, ValueError):
            raise UserError(
                f"A checkpoint cannot store policy.{key}={value!r}. Give numbers, strings, flags, lists and mappings, "
                "and make anything else inside the constructor."
            ) from None
    return plain


def _check_arguments(cls: type, given: Mapping[str, Any]) -> None:
    parameters = inspect.signature(cls).parameters.values()
    named = [entry for entry in parameters if entry.kind not in (entry.VAR_POSITIONAL, entry.VAR_KEYWORD)]
    for key in given:
        if accepts(cls, key):
            continue
        if not named:
            raise UserError(f"{cls.__name__} takes no arguments. Leave out policy.{key}.")
        check_choice("key", f"policy.{key}", [f"policy.{entry.name}" for entry in named])
    for entry in named:
        if entry.default is entry.empty and entry.name not in given:
            raise UserError(
                f"{cls.__name__} needs the argument `{entry.name}`. Add policy.{entry.name}=VALUE, or in Python "
                f"{entry.name}=VALUE."
            )
