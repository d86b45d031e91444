"""PPO's value network. It is never deployed, so in simulation it may read the truth."""

import torch
from torch import Tensor, nn

from vla_rl._nn.hl_gauss import expectation, histogram
from vla_rl.algorithms._maths import value_loss

_HEADROOM = 3  # a histogram spans this many times the first iteration's largest return, on both sides of 0
_MIN_SPREAD = 0.02  # an input that the first episodes hold still must not be blown up


class ValueNetwork(nn.Module):
    """Maps inputs [N, size] to values [N]. With `bins`, it has an HL-Gauss head."""

    scaling: Tensor  # [2, size]: the inputs' centre and spread
    reach: Tensor  # the histogram runs from -reach to reach

    def __init__(self, size: int, bins: int | None, clip: float | None, width: int = 128) -> None:
        super().__init__()
        self._bins = bins
        self._clip = clip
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
        """Set the inputs' scaling and the histogram's range, once, from the first iteration."""
        self.reach.fill_(_HEADROOM * max(largest_return, 1))
        self.scaling[:] = torch.stack([inputs.mean(0), inputs.std(0).clamp(min=_MIN_SPREAD)])

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the values."""
        outputs = self._outputs(inputs)
        if self._bins:
            return expectation(outputs, -float(self.reach), float(self.reach))
        return outputs[:, 0]

    def loss(self, inputs: Tensor, targets: Tensor, old_values: Tensor) -> Tensor:
        """Return the mean loss: cross-entropy with a histogram head, and otherwise the clipped squared error."""
        if self._bins:
            wanted = histogram(targets, -float(self.reach), float(self.reach), self._bins)
            return nn.functional.cross_entropy(self._outputs(inputs), wanted)
        return value_loss(self(inputs), targets, old_values, self._clip)

    def _outputs(self, inputs: Tensor) -> Tensor:
        centre, spread = self.scaling
        return self.layers((inputs - centre) / spread)
