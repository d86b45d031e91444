"""Write a policy as a checkpoint, or in the layout that it was published in."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from vla_rl._adapters.actor import actor_traits
from vla_rl._adapters.weights import trained_weights
from vla_rl._distributed import sharding
from vla_rl._nn import storage
from vla_rl._support import ranks
from vla_rl._support.errors import UserError
from vla_rl._support.files import atomic
from vla_rl.checkpoint._card import write_policy_card
from vla_rl.checkpoint._custom import class_of, dotted_name, remembered_arguments
from vla_rl.checkpoint._file import CUSTOM_FORMAT, DESIGNED_FORMAT, EDITED_FORMAT, EDITOR, FORMAT, TRAINER, write_files
from vla_rl.policies import Edited, Mini, Pretrained
from vla_rl.protocols import Actor


def save_policy(policy: Actor, folder: str | os.PathLike) -> None:
    """Write `folder`/policy.safetensors, replacing one that is there, and a model card beside it.

    The policy is a built-in one, or any `torch.nn.Module` that is an `Actor`.
    """
    write(policy, Path(folder), {}, None)


def export_policy(policy: Actor, folder: str | os.PathLike) -> None:
    """Write a published policy into a new folder, in the layout that it came in, with what it has learned."""
    if isinstance(policy, Edited):
        raise UserError("No other layout has room for this policy's editor. First train with algorithm=distill.")
    if not isinstance(policy, Pretrained):
        raise UserError("Only a published policy has another layout. Share this checkpoint's folder as it is.")
    if policy.robot:
        raise UserError(
            "Its first layout has no room for another robot's sizes. Share this checkpoint's folder as it is."
        )
    if Path(folder).exists():
        raise UserError(f"{folder} exists, and nothing is ever overwritten. Give a new folder.")
    with atomic(Path(folder)) as scratch:
        scratch.mkdir()
        policy.export(scratch)
        write_policy_card(scratch, policy, _header(policy), exported=True)


def write(
    policy: Actor,
    folder: Path,
    trainer_tensors: Mapping[str, Tensor],
    trainer_state: dict[str, Any] | None,
    partial: str | None = None,
) -> None:
    """Write a checkpoint that also holds a trainer's tensors and its plain state. Every rank calls this.

    `partial` says how far a stopped run had come, as in "20 of 3000 steps".
    """
    tensors = stored_tensors(policy)
    # A run writes its state again and again. A checkpoint to share stays one file.
    frozen = [] if trainer_state is None else _frozen_names(policy, tensors)
    for name, tensor in trainer_tensors.items():
        tensors[TRAINER + name] = tensor
    header = _header(policy) | {"trainer": trainer_state}
    if partial:
        header["partial"] = partial
    if ranks.leads():
        write_policy_card(folder, policy, header, exported=False)
    write_files(folder, header, tensors, frozen)


def check_savable(policy: Actor) -> None:
    """Refuse a policy that no checkpoint can hold. Call this before long work."""
    stored_tensors(policy)


def fingerprint(policy: object) -> str:
    """Return a short name for a policy's present weights."""
    base = policy.source.fingerprint if isinstance(policy, Pretrained) else ""
    return storage.checksum(str(base), stored_tensors(policy))[:12]


def stored_tensors(policy: object) -> dict[str, Tensor]:
    """Return the live tensors that a checkpoint of `policy` holds."""
    if isinstance(policy, Edited):
        return stored_tensors(policy.base) | policy.editor.state_dict(prefix=EDITOR)
    if isinstance(policy, Pretrained):
        return policy.stored_tensors()
    name = type(policy).__name__
    if not isinstance(policy, nn.Module):
        raise UserError(f"{name} cannot be saved. Make it a torch.nn.Module: a checkpoint holds its state_dict().")
    tensors = dict(policy.state_dict())
    for key, value in tensors.items():
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
            raise UserError(f"`{key}` in the state_dict() of {name} must be a tensor of known shape, to be saved.")
        storage.check_storable(key, value)
        if key.startswith(TRAINER):
            raise UserError(f"Checkpoints reserve the name `trainer`. Rename that attribute of {name}.")
    return tensors


def _frozen_names(policy: Any, tensors: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the tensors that are weights, and that RL leaves alone. Those are never sharded."""
    frozen = set(policy.parameters()) - trained_weights(policy)
    addresses = {weight.data_ptr() for weight in frozen if not sharding.is_shard(weight)}
    whole = {name: tensor for name, tensor in tensors.items() if not sharding.is_shard(tensor)}
    return [name for name, tensor in whole.items() if tensor.data_ptr() in addresses]


def _header(policy: Any) -> dict[str, Any]:
    if isinstance(policy, Edited):
        version = DESIGNED_FORMAT if policy.design else EDITED_FORMAT
        own = {"format": version, "editor": policy.arguments, "trained_on": policy.trained_on}
        return _header(policy.base) | own
    header: dict[str, Any] = {"format": FORMAT, "policy": "custom", "config": {}}
    if isinstance(policy, Mini | Pretrained):
        header.update(policy=policy.family, config=policy.config)
    traits = actor_traits(policy)
    header["trained_on"] = traits.trained_on
    if traits.framing:
        header["framing"] = traits.framing.to_json()
        if not traits.framing.only_stretches:
            header["format"] = CUSTOM_FORMAT
    if isinstance(policy, Pretrained):
        header["base_fingerprint"] = policy.source.fingerprint
        header["trained"] = policy.is_trained
        if policy.robot:
            header["format"] = CUSTOM_FORMAT
    elif class_of(policy) is not Mini:
        header["format"] = CUSTOM_FORMAT
        header["class"] = dotted_name(class_of(policy))
        header["arguments"] = remembered_arguments(policy)
    return header
