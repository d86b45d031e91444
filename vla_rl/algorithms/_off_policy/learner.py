"""What the learners on the replay share."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._settings.algorithms import ReplaySettings
from vla_rl._support.errors import Diverged
from vla_rl.algorithms._off_policy.replay import Rows

_GOOD_SHARE = 0.25  # of a batch is drawn from successes and takeovers, which are rare at first
_DIVERGED = 10.0  # times the range of returns
_TARGET_RATE = 0.03


class Learner(nn.Module):
    """Holds whatever trains an editor and does not act: critics, their targets, and `optimizers`."""

    optimizers: dict[str, torch.optim.Optimizer]

    def __init__(self, settings: ReplaySettings) -> None:
        super().__init__()
        self._settings: Any = settings

    def update(self, editor: Any, rows: Rows, count: int, rng: np.random.Generator) -> dict[str, float]:
        """Take `count` steps of the critics, and return metrics. Nothing but `rng` is random, so ranks agree."""
        raise NotImplementedError

    def _draw(self, rows: int, good: Tensor, generator: torch.Generator) -> Tensor:
        size = self._settings.batch_size
        batch = torch.randint(rows, (size,), generator=generator)
        if len(good):
            share = int(_GOOD_SHARE * size)
            batch[:share] = good[torch.randint(len(good), (share,), generator=generator)]
        return batch

    def _step(self, name: str, loss: Tensor) -> None:
        optimizer = self.optimizers[name]
        optimizer.zero_grad()
        loss.backward(inputs=optimizer.param_groups[0]["params"])
        optimizer.step()


def generator_from(rng: np.random.Generator) -> torch.Generator:
    """Return a generator of torch's that `rng` decides."""
    return torch.Generator().manual_seed(int(rng.integers(2**62)))


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module) -> None:
    """Move a target network's weights a little towards those of its source."""
    torch._foreach_lerp_(list(target.parameters()), list(source.parameters()), _TARGET_RATE)


def check_bounded(values: Tensor, span: float) -> None:
    """Stop if values lie far outside the range of returns."""
    if not values.abs().max() <= _DIVERGED * span:
        raise Diverged("The critic has diverged. Lower algorithm.critic_learning_rate.")
