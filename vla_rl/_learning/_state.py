"""An algorithm's and a reward's `state_dict`, as named tensors and JSON. Nothing is pickled."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vla_rl._adapters.members import class_name
from vla_rl._adapters.reward import RewardAdapter
from vla_rl._support.errors import UserError
from vla_rl.protocols import Algorithm


class PackedStates(NamedTuple):
    """The tensors, and for each state that is more than tensors by name, a layout that says where they belong."""

    tensors: dict[str, Tensor]
    layouts: dict[str, Any]


def pack_states(algorithm: Algorithm, reward: RewardAdapter) -> PackedStates:
    """Return both parts' states, ready for a checkpoint."""
    packed = PackedStates({}, {})
    state = algorithm.state_dict()
    if not isinstance(state, Mapping):
        raise UserError(f"{class_name(algorithm)}.state_dict must return a mapping, not a {type(state).__name__}.")
    reward_state = reward.state_dict()
    only_tensors = all(isinstance(name, str) and isinstance(value, Tensor) for name, value in state.items())
    if only_tensors and not reward_state:
        packed.tensors.update(state)
        return packed
    packed.layouts["algorithm_state"] = _pack(state, packed.tensors, class_name(algorithm))
    packed.layouts["reward_state"] = _pack(reward_state, packed.tensors, "The reward")
    return packed


def unpack_states(
    algorithm: Algorithm, reward: RewardAdapter, tensors: Mapping[str, Tensor], header: dict[str, Any]
) -> None:
    """Restore both parts, and take their layouts out of `header`."""
    if "algorithm_state" not in header:
        algorithm.load_state_dict(tensors)
        return
    algorithm.load_state_dict(_unpack(header.pop("algorithm_state"), tensors))
    reward.load_state_dict(_unpack(header.pop("reward_state"), tensors))


def _pack(value: Any, tensors: dict[str, Tensor], owner: str) -> Any:
    """Return `value` as JSON, in which all but a plain value is [kind, content], and move its arrays to `tensors`."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return ["dict", [[_pack(key, tensors, owner), _pack(each, tensors, owner)] for key, each in value.items()]]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", [_pack(each, tensors, owner) for each in value]]
    name = str(len(tensors))
    if isinstance(value, Tensor):
        tensors[name] = value
        return ["tensor", name]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        tensors[name] = torch.tensor(value.copy())
        return ["array", name]
    raise UserError(
        f"{owner}'s state_dict holds a {type(value).__name__}, which cannot be saved. It may hold tensors, arrays of "
        "numbers and plain values, in mappings and lists."
    )


def _unpack(layout: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(layout, list):
        return layout
    kind, content = layout
    if kind == "dict":
        return {_unpack(key, tensors): _unpack(each, tensors) for key, each in content}
    if kind == "tensor":
        return tensors[content].clone()
    if kind == "array":
        return tensors[content].numpy().copy()
    items = [_unpack(each, tensors) for each in content]
    return items if kind == "list" else tuple(items)
