"""The critic that `vla-rl critic` trains: two Q networks on a frozen policy's backbone."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from vla_rl import checkpoint
from vla_rl._adapters.actor import framing_of
from vla_rl._nn import storage
from vla_rl._nn.devices import resolve_device
from vla_rl._nn.model_card import write_card
from vla_rl._support.framing import Framing
from vla_rl._support.pixels import all_framed
from vla_rl.critics._networks import TwinQ
from vla_rl.policies import Mini
from vla_rl.types import ActionSpec, Observation, on_host

FORMAT = 1
FILE = "critic.safetensors"
_MAKERS = "`vla-rl critic`"
_BACKBONE_CONFIG = ("cameras", "image_size", "instructions", "text_encoder")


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
    def load(cls, source: str | os.PathLike, device: str = "cpu") -> "QCritic":
        """Return the critic in the folder that `vla-rl critic` wrote, in its checkpoint, or at a hub id."""
        header, tensors = storage.read(storage.locate(str(source), FILE, _MAKERS), "critic", FORMAT, _MAKERS)
        policy = checkpoint.build(header["config"], tensors["policy.text_vectors"])
        policy.framing = header.get("framing")
        critic = cls(policy, header["bins"])
        critic.load_state_dict(tensors)
        return critic.to(resolve_device(device))

    def save(self, folder: Path, method: str) -> None:
        """Write `folder`/critic.safetensors, and a model card. `method` is how it was trained."""
        header = {"format": FORMAT, "critic": method, "config": self.policy.config, "bins": self.bins}
        storage.write(folder / FILE, header | {"framing": self.framing}, self.state_dict())
        facts = {
            "Method": method,
            "Instructions": self.policy.instructions,
            "Cameras": self.cameras,
            "Actions": self.action_spec.space,
            "Actions in a chunk": self.horizon,
        }
        summary = "A Q function that picks among the action chunks of a frozen policy."
        write_card(folder, "A vla-rl critic", summary, facts, "vla-rl eval policy=POLICY steering=OWNER/NAME")

    @torch.no_grad()
    def q(self, obs: Observation, actions: np.ndarray) -> np.ndarray:
        """Return values [B, N] for actions [B, N, H, A]: from -1, for a chunk that will never lead to success, to 0."""
        return self.q_of_features(self.encode(obs), actions)

    def encode(self, obs: Observation) -> Tensor:
        """Return the backbone's features [B, F]. Frames of another size are resized first."""
        images = {camera: self._resized(obs.images[camera]) for camera in self.cameras}
        return self.policy.features_of(self.policy.prepare_inputs(replace(obs, images=images)))

    def q_of_features(self, features: Tensor, actions: np.ndarray) -> np.ndarray:
        """Return what `q` does, from features that are known already."""
        return on_host(self.twins.lower(features, self.scale(self.policy.on_device(actions))))

    def scale(self, actions: Tensor) -> Tensor:
        """Return actions in the environment's units as the Q networks read them."""
        centre, spread = self.policy.action_scaling
        actions = actions.float()
        if _is_clipped(self.action_spec):  # so a chunk that asks for more is no different
            actions = actions.clamp(-1, 1)
        return (actions - centre) / spread

    def shares_backbone_with(self, actor: object) -> bool:
        """Return whether `actor` computes the very features that `encode` does."""
        if not isinstance(actor, Mini):
            return False
        if any(actor.config[key] != self.policy.config[key] for key in _BACKBONE_CONFIG):
            return False
        ours = _backbone_tensors(self.policy)
        theirs = _backbone_tensors(actor)
        return ours.keys() == theirs.keys() and all(theirs[name].equal(ours[name].to(theirs[name])) for name in ours)

    def _resized(self, frames: np.ndarray) -> np.ndarray:
        """The steered policy's frames are cropped and turned already, so only their size may differ."""
        size = self.image_size
        if frames.shape[1:3] == (size, size):
            return frames
        framing = framing_of(self)
        if framing:
            return all_framed(frames, Framing(size, filter=framing.filter), camera="")
        return np.array([Image.fromarray(frame).resize((size, size), Image.Resampling.BOX) for frame in frames])


def _is_clipped(action_spec: ActionSpec) -> bool:
    """Return whether environments cut these commands at 1. They do so to changes, and not to targets."""
    return "delta" in action_spec.space or action_spec.space == "native"


def _backbone_tensors(policy: Mini) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in policy.state_dict().items() if not name.startswith("head.")}
