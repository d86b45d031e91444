"""Open a stored critic, and run those of format 1: two Q networks on a frozen `mini`'s backbone."""

import os

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl import checkpoint
from vla_rl._edit_space import is_clipped
from vla_rl._nn import storage
from vla_rl._nn.devices import resolve_device
from vla_rl.critics._edit_critic import FILE, FORMAT, MAKERS, EditCritic
from vla_rl.critics._frames import resized_for
from vla_rl.critics._networks import TwinQ
from vla_rl.policies import Mini
from vla_rl.protocols import Actor
from vla_rl.types import Observation, on_host


class QCritic(nn.Module):
    """A `Critic` whose own copy of a `mini` reads the images and the instruction, so that it can steer any actor."""

    def __init__(self, policy: Mini, bins: int) -> None:
        super().__init__()
        self.policy = policy.requires_grad_(False)
        self.action_spec = policy.action_spec
        self.cameras = policy.cameras
        self.horizon = policy.horizon
        self.image_size = policy.image_size
        self.framing = policy.framing
        self.bins = bins
        self.twins = TwinQ(policy.config["width"], policy.horizon * policy.action_spec.size, bins)
        self.twins.to(policy.action_scaling.device)

    @classmethod
    def load(
        cls, source: str | os.PathLike, device: str = "cpu", *, policy: Actor | None = None
    ) -> "QCritic | EditCritic":
        """Return the critic in the folder that `vla-rl critic` wrote, in its checkpoint, or at a hub id.

        If it was trained on `policy`, it reads the scene through that one, and no second copy is loaded.
        """
        path = storage.locate(str(source), FILE, MAKERS)
        header, tensors = storage.read(path, "critic", FORMAT, MAKERS)
        if header["format"] > 1:
            folder = path.parent if storage.find_local(str(source), FILE) else source
            return EditCritic.from_stored(header, tensors, folder, device, policy)
        backbone = checkpoint.build(header["config"], tensors["policy.text_vectors"])
        backbone.framing = header.get("framing")
        critic = cls(backbone, header["bins"])
        critic.load_state_dict(tensors)
        return critic.to(resolve_device(device))

    @torch.no_grad()
    def q(self, obs: Observation, actions: np.ndarray) -> np.ndarray:
        """Return values [B, N] for actions [B, N, H, A]: from -1, for a chunk that will never lead to success, to 0."""
        features = self.policy.features_of(self.policy.prepare_inputs(resized_for(self.policy, obs)))
        return on_host(self.twins(features, self._scale(self.policy.on_device(actions))).amin(0))

    def _scale(self, actions: Tensor) -> Tensor:
        centre, spread = self.policy.action_scaling
        actions = actions.float()
        if is_clipped(self.action_spec):  # so a chunk that asks for more is no different
            actions = actions.clamp(-1, 1)
        return (actions - centre) / spread
