"""The critic that `vla-rl critic` trains: two Q networks on a frozen policy's backbone."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from vla_rl import checkpoint
from vla_rl._nn import storage
from vla_rl._nn.hl_gauss import expectation
from vla_rl.policies import Mini
from vla_rl.types import Observation

FORMAT = 1
FILE = "critic.safetensors"
_MAKERS = "`vla-rl critic`"
_WIDTH = 128
SUPPORT = (-1.05, 0.05)  # returns are scaled so that never succeeding is -1; histograms need room at the edges


def value_network(features: int, bins: int) -> nn.Module:
    layers = (nn.Linear(features, _WIDTH), nn.LayerNorm(_WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU())
    return nn.Sequential(*layers, nn.Linear(_WIDTH, bins))


def decode(outputs: Tensor) -> Tensor:
    """[..., bins] to values. One bin is a plain number."""
    return outputs[..., 0] if outputs.shape[-1] == 1 else expectation(outputs, *SUPPORT)


class TwinQ(nn.Module):
    def __init__(self, features: int, chunk: int, bins: int) -> None:
        super().__init__()
        self.states = nn.ModuleList(nn.Linear(features, _WIDTH) for _ in range(2))
        self.chunks = nn.ModuleList(nn.Linear(chunk, _WIDTH) for _ in range(2))
        self.rests = nn.ModuleList(value_network(_WIDTH, bins)[1:] for _ in range(2))  # type: ignore[index]

    def forward(self, features: Tensor, chunks: Tensor) -> Tensor:
        """[B, F] and scaled [B, N, H, A] to [2, B, N, bins]. The state's share of the work is done once for all N."""
        twins = zip(self.states, self.chunks, self.rests, strict=True)
        return torch.stack([rest(state(features)[:, None] + chunk(chunks.flatten(2))) for state, chunk, rest in twins])


class QCritic(nn.Module):
    """Its own copy of the backbone reads the images and the instruction, so it can steer any actor."""

    def __init__(self, policy: Mini, bins: int) -> None:
        super().__init__()
        self.policy, self._bins = policy.requires_grad_(False), bins
        self.action_spec, self.cameras, self.horizon = policy.action_spec, policy.cameras, policy.horizon
        self.image_size = policy.image_size
        self.twins = TwinQ(policy.config["width"], policy.horizon * policy.action_spec.size, bins)
        self.twins.to(policy.action_scaling.device)

    @classmethod
    def load(cls, source: str | os.PathLike, device: str = "cpu") -> "QCritic":
        """From the folder that `vla-rl critic` wrote, its checkpoint, or a hub id."""
        header, tensors = storage.read(storage.locate(str(source), FILE, _MAKERS), "critic", FORMAT, _MAKERS)
        critic = cls(checkpoint.build(header["config"], tensors["policy.text_vectors"]), header["bins"])
        critic.load_state_dict(tensors)
        return critic.to(storage.resolve_device(device))

    @torch.no_grad()
    def q(self, obs: Observation, actions: np.ndarray) -> np.ndarray:
        """[B, N]: from -1, for a chunk that will never lead to success, to 0."""
        images = {camera: _shrunk(obs.images[camera], self.image_size) for camera in self.cameras}
        return self._q(self.policy.features_of(self.policy.prepare_inputs(replace(obs, images=images))), actions)

    def _q(self, features: Tensor, actions: np.ndarray) -> np.ndarray:
        return decode(self.twins(features, self._scaled(actions))).amin(0).cpu().numpy()

    def _scaled(self, actions: np.ndarray) -> Tensor:
        """The environment clips at 1, so a chunk that asks for more is no different."""
        centre, spread = self.policy.action_scaling
        return (self.policy.on_device(actions).float().clamp(-1, 1) - centre) / spread

    def _save(self, folder: Path, method: str) -> None:
        header = {"format": FORMAT, "critic": method, "config": self.policy.config, "bins": self._bins}
        storage.write(folder / FILE, header, self.state_dict())


def _shrunk(frames: np.ndarray, size: int) -> np.ndarray:
    """A large policy's frames, at the size of the critic's own backbone."""
    if frames.shape[1:3] == (size, size):
        return frames
    return np.array([Image.fromarray(frame).resize((size, size), Image.Resampling.BOX) for frame in frames])
