"""PPO's value network. It is never deployed, so it reads the simulator's truth in place of pixels."""

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._nn.hl_gauss import expectation, histogram
from vla_rl.algorithms._maths import value_loss
from vla_rl.types import Episode

_HEADROOM = 3  # a histogram spans this many times the first iteration's largest return, on both sides of 0


def critic_inputs(episode: Episode) -> Tensor:
    """[T + 1, S]. With the best progress so far, milestones that are already paid are part of the state."""
    return torch.from_numpy(np.c_[episode.state, episode.privileged, np.maximum.accumulate(episode.progress)]).float()


class ValueNetwork(nn.Module):
    """With `bins`, it is an HL-Gauss head."""

    scaling: Tensor
    reach: Tensor

    def __init__(self, size: int, bins: int | None, clip: float | None, width: int = 128) -> None:
        super().__init__()
        self._bins, self._clip = bins, clip
        self.register_buffer("reach", torch.ones(()))
        self.register_buffer("scaling", torch.stack([torch.zeros(size), torch.ones(size)]))
        self.layers = nn.Sequential(
            nn.Linear(size, width),
            nn.Tanh(),
            nn.Linear(width, width),
            nn.Tanh(),
            nn.Linear(width, bins or 1),
        )

    def fit_scaling(self, inputs: Tensor, largest_return: float) -> None:
        self.reach.fill_(_HEADROOM * max(largest_return, 1))
        self.scaling[:] = torch.stack([inputs.mean(0), inputs.std(0).clamp(min=0.02)])

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self._outputs(inputs)
        return expectation(outputs, -float(self.reach), float(self.reach)) if self._bins else outputs[:, 0]

    def loss(self, inputs: Tensor, targets: Tensor, old: Tensor) -> Tensor:
        if self._bins:
            wanted = histogram(targets, -float(self.reach), float(self.reach), self._bins)
            return nn.functional.cross_entropy(self._outputs(inputs), wanted)
        return value_loss(self(inputs), targets, old, self._clip)

    def _outputs(self, inputs: Tensor) -> Tensor:
        return self.layers((inputs - self.scaling[0]) / self.scaling[1])
