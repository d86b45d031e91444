"""The critic that `vla-rl critic` trains: an ensemble that judges a chunk as an edit of a frozen policy's greedy one.

Shapes: B rows, N chunks of each, H actions in a chunk, A numbers in an action, E members.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl import checkpoint
from vla_rl._adapters.actor import actor_traits
from vla_rl._edit_space import EditSpace
from vla_rl._edits import Ensemble, Proposal, Scaler, Sizes, propose
from vla_rl._nn import storage
from vla_rl._nn.hl_gauss import expectation
from vla_rl._nn.model_card import write_card
from vla_rl._support.errors import UserError
from vla_rl.critics._familiarity import Familiarity, thumbnails
from vla_rl.critics._frames import resized_for
from vla_rl.policies import check_tensors
from vla_rl.protocols import Actor
from vla_rl.types import Observation, on_host

FORMAT = 4  # 3 has no imitator, and 2 no first frames either
FILE = "critic.safetensors"
MAKERS = "`vla-rl critic`"
MEMBERS = 5
_EDIT_PENALTY = 0.4  # the share of a moment's value that it costs to be an edit of length 1 from the imitator
_MIN_VALUE = 0.02
SUPPORT = (-0.05, 1.05)  # of a histogram, which needs room at its edges


def to_values(outputs: Tensor) -> Tensor:
    """Return what networks' outputs [..., bins] stand for: Q + 1, so that never succeeding is 0."""
    return outputs[..., 0] if outputs.shape[-1] == 1 else expectation(outputs, *SUPPORT)


class Networks(nn.Module):
    """All of a critic that is trained: its `members`, and an `imitator` of the edits that successful episodes took."""

    def __init__(self, sizes: Sizes, edit_size: int, bins: int, imitates: bool = True) -> None:
        super().__init__()
        self.sizes = sizes
        self.bins = bins
        self.scaler = Scaler(sizes)
        self.members = Ensemble(MEMBERS, sizes, edit_size, bins)
        self.imitator = Ensemble(MEMBERS, sizes, 0, edit_size) if imitates else None

    def forward(self, situations: Tensor, edits: Tensor) -> Tensor:
        """Return each member's Q [E, B, N], for situations [B, X] and edits [B, N, D]."""
        return to_values(self.members(self.scaler(situations), edits)) - 1


class EditCritic:
    """A `Critic` that reads the scene through a frozen `policy` of any family. It can steer other actors too."""

    def __init__(
        self, policy: Actor, horizon: int, networks: Networks, familiarity: Familiarity, starts: Familiarity
    ) -> None:
        traits = actor_traits(policy)
        self.action_spec = policy.action_spec
        self.cameras = tuple(policy.cameras)
        self.horizon = horizon
        self.image_size = traits.image_size
        self.framing = traits.framing.to_json() if traits.framing else None
        self._policy = policy
        self._networks = networks
        self._familiarity = familiarity
        self._starts = starts
        self._space = EditSpace(policy.action_spec)

    @classmethod
    def from_stored(
        cls,
        header: dict[str, Any],
        tensors: dict[str, Tensor],
        folder: str | os.PathLike,
        device: str,
        policy: Actor | None,
    ) -> "EditCritic":
        """Return the critic that `save` wrote to `folder`. Its own policy is loaded unless `policy` equals that."""
        if policy is None or _identity(policy) != header.get("policy"):
            policy = checkpoint.load_policy(folder, device)
        assert policy is not None
        edit_size = EditSpace(policy.action_spec).size
        try:
            familiarity = Familiarity(tensors.pop("frames"), tensors.pop("frame_limits"))
            starts = familiarity
            if header["format"] > 2:
                starts = Familiarity(tensors.pop("starts"), tensors.pop("start_limits"))
            with torch.device("meta"):  # the header's sizes are not trusted with memory
                networks = Networks(Sizes(*header["sizes"]), edit_size, header["bins"], header["format"] > 3)
            horizon = int(header["horizon"])
        except (KeyError, TypeError, ValueError, IndexError, RuntimeError):
            raise UserError(f"{folder} does not describe a critic. Give one from {MAKERS}.") from None
        check_tensors(_shapes(tensors), _shapes(networks.state_dict()), str(folder))
        networks.load_state_dict(tensors, assign=True)
        return cls(policy, horizon, networks, familiarity, starts)

    def save(self, folder: Path, method: str) -> None:
        """Write the critic, its policy and a model card into `folder`. `method` is how it was trained."""
        checkpoint.save_policy(self._policy, folder)
        header = {
            "format": FORMAT if self._networks.imitator else 3,
            "critic": method,
            "policy": _identity(self._policy),
            "horizon": self.horizon,
            "sizes": list(self._networks.sizes),
            "bins": self._networks.bins,
        }
        frames = {"frames": self._familiarity.stored, "frame_limits": self._familiarity.limits}
        frames |= {"starts": self._starts.stored.clone(), "start_limits": self._starts.limits.clone()}
        storage.write(folder / FILE, header, self._networks.state_dict() | frames)
        facts = {
            "Method": method,
            "Instructions": actor_traits(self._policy).instructions or "any",
            "Cameras": self.cameras,
            "Actions": self.action_spec.space,
            "Actions in a chunk": self.horizon,
        }
        summary = "A Q function that picks among the action chunks of a frozen policy."
        write_card(folder, "A vla-rl critic", summary, facts, "vla-rl eval policy=POLICY steering=OWNER/NAME")

    def q(self, obs: Observation, actions: np.ndarray) -> np.ndarray:
        """Return values [B, N] for actions [B, N, H, A]: from -1, for a chunk that will never lead to success, to 0."""
        return self.members(self.look(obs), actions).mean(0)

    def look(self, obs: Observation) -> Proposal:
        """Run its policy once."""
        return propose(self._policy, resized_for(self._policy, obs))

    @torch.no_grad()
    def members(self, proposal: Proposal, actions: np.ndarray) -> np.ndarray:
        """Return each member's values [E, B, N], at the moments that `look` was shown."""
        edits = self._space.between(proposal.chunks[:, None], actions)
        return on_host(self._networks(torch.tensor(proposal.situations), torch.tensor(edits)))

    @torch.no_grad()
    def imitated(self, proposal: Proposal) -> np.ndarray:
        """Return the chunks [B, H, A] that successful episodes took, on average, at such moments."""
        if self._networks.imitator is None:
            return proposal.chunks
        edits = self._networks.imitator(self._networks.scaler(torch.tensor(proposal.situations))).mean(0)[:, 0]
        return self._space.apply(proposal.chunks, on_host(edits))

    def edit_costs(self, imitated: np.ndarray, chunks: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return [B, N]: what chunks [B, N, H, A] with values [E, B, N] lose for being far from the `imitated` ones.

        Among many candidates, some far one is overrated by chance, and it would lead the arm away from the data.
        """
        sizes = np.square(self._space.between(imitated[:, None], chunks)).sum(-1)
        level = (values + 1).mean((0, 2)).clip(min=0) + _MIN_VALUE
        return _EDIT_PENALTY * level[:, None] * sizes

    def knows(self, obs: Observation) -> np.ndarray:
        """Return, for each row, whether its frames look like those that the critic learned from."""
        return self._familiarity.knows(thumbnails(obs.images, self.cameras, len(obs.state)))

    def knows_start(self, obs: Observation) -> np.ndarray:
        """Return, for each row, whether its frames look like the first of the episodes that the critic learned from."""
        return self._starts.knows(thumbnails(obs.images, self.cameras, len(obs.state)))

    def reads_through(self, actor: Actor) -> bool:
        """Return whether `look` gives the greedy chunks of `actor`."""
        if actor is self._policy:
            return True
        return type(actor) is type(self._policy) and _identity(actor) == _identity(self._policy)


def _identity(policy: Actor) -> dict[str, Any] | None:
    if not isinstance(policy, nn.Module):
        return None
    traits = actor_traits(policy)
    return {
        "weights": checkpoint.fingerprint(policy),
        "framing": traits.framing.to_json() if traits.framing else None,
        "horizon": traits.horizon,
    }


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
