"""An algorithm's and a reward's `state_dict`, as named tensors and JSON. Nothing is pickled."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from vla_rl._adapters.members import class_name
from vla_rl._adapters.reward import RewardAdapter
from vla_rl._support.errors import UserError
from vla_rl.checkpoint import pack, unpack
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
    packed.layouts["algorithm_state"] = pack(state, packed.tensors, class_name(algorithm))
    packed.layouts["reward_state"] = pack(reward_state, packed.tensors, "The reward")
    return packed


def unpack_states(
    algorithm: Algorithm, reward: RewardAdapter, tensors: Mapping[str, Tensor], header: dict[str, Any]
) -> None:
    """Restore both parts, and take their layouts out of `header`."""
    if "algorithm_state" not in header:
        algorithm.load_state_dict(tensors)
        return
    algorithm.load_state_dict(unpack(header.pop("algorithm_state"), tensors))
    reward.load_state_dict(unpack(header.pop("reward_state"), tensors))
