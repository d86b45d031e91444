"""Log-probabilities for a flow-matching model, as in piRL (arXiv 2510.25889). Time runs from 1, noise, to 0.

Shapes: B rows, each with `count` draws side by side, so n = B * count; L actions in a chunk, of D numbers each.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal

from vla_rl._nn.noise import Keys, noise, stream
from vla_rl.types import Score

Velocity = Callable[[Tensor, Tensor], Tensor]  # of x [n, L, D] and time [n]: noise minus action, [n, L, D]

_MIN_DEVIATION = 0.08  # the range that flow-noise may choose from
_MAX_DEVIATION = 0.16
_RANDOM_STEP_STREAM = 2  # which of a key's streams each use draws from
_FIRST_STEP_STREAM = 3


class FlowNoise(NamedTuple):
    """All the random numbers that a draw uses."""

    start: Tensor  # [n, L, D]
    random_step: Tensor  # [n]: the one step that `sde` makes random
    step_noise: Tensor  # [n, steps, horizon, size]: unit normal, wherever a step is random


class FlowDraw(NamedTuple):
    """Where a flow ended, and what `Flow.score` needs to find its density again."""

    end: Tensor  # [..., L, D]
    choice: Tensor  # `noise`: the path, [..., steps + 1, L, D]. `sde`: x before and after its random step, and the time
    log_prob: Tensor  # [n, horizon, size]


class Flow(nn.Module):
    """Euler steps, made random so that a path has a density.

    The method `sde` makes one step random, and corrects its mean so that the model's distribution is kept. `noise`
    makes every step random, by a learned amount. Only the first `horizon` actions and `size` numbers are disturbed and
    scored: the rest of x never reaches the robot.
    """

    def __init__(self, method: str, steps: int, noise_level: float, horizon: int, size: int) -> None:
        super().__init__()
        self._method = method
        self._steps = steps
        self._noise_level = noise_level
        self._played = (slice(None), slice(horizon), slice(size))
        if method == "noise":
            output = nn.Linear(64, size)
            nn.init.zeros_(output.weight)
            nn.init.zeros_(output.bias)
            self.log_variance = nn.Sequential(nn.Linear(2 * size + 1, 64), nn.Tanh(), output)

    def draw(
        self, velocity: Velocity, like: Tensor, keys: Keys, temperature: float, count: int, greedy: bool
    ) -> FlowDraw:
        """Return `count` draws for each row of `like`, float32 [B, L, D]. The end and choice begin with [B, count].

        A greedy draw is the model's own sampler: it is random only in where it starts.
        """
        drawn = self.integrate(velocity, self.draw_noise(like, keys, count, greedy), temperature, greedy)
        return FlowDraw(drawn.end.unflatten(0, (-1, count)), drawn.choice.unflatten(0, (-1, count)), drawn.log_prob)

    def draw_noise(self, like: Tensor, keys: Keys, count: int, greedy: bool) -> FlowNoise:
        """Return the random numbers for `count` draws of each row of `like`, on its device."""
        blank = torch.zeros(like.shape, dtype=like.dtype)  # on the host, so that each result is sent only once
        start = noise(keys, "normal", blank, count)
        fraction = noise(stream(keys, _RANDOM_STEP_STREAM), "random", blank[:, 0, 0], count)
        random_step = (fraction * self._steps).long().clamp(max=self._steps - 1)

        played = blank[self._played]
        step_noise = played.new_zeros(*random_step.shape, self._steps, *played.shape[1:])
        if not greedy:
            for step in range(self._steps):
                step_keys = stream(keys, _FIRST_STEP_STREAM + step)
                if self._method == "sde" and isinstance(step_keys, np.ndarray):
                    # Seeding a generator is slow, so a row draws only for the step that uses the numbers.
                    rows = np.flatnonzero((random_step.numpy() == step).any(1))
                    if len(rows):
                        step_noise[rows, :, step] = noise(step_keys[rows], "normal", played[rows], count)
                else:
                    step_noise[:, :, step] = noise(step_keys, "normal", played, count)
        return FlowNoise(*(part.flatten(0, 1).to(like.device) for part in (start, random_step, step_noise)))

    def integrate(self, velocity: Velocity, drawn: FlowNoise, temperature: float, greedy: bool) -> FlowDraw:
        """Return n draws. Nothing here waits for the device or depends on a tensor's value, so it can be graphed."""
        x = drawn.start
        path = [x]
        log_prob = torch.zeros_like(x[self._played])
        for step in range(self._steps):
            time = self._time(step, x)
            u = velocity(x, time).float()
            following = x - (1 / self._steps) * u
            if not greedy:
                normal = self.step_distribution(x, u, time, temperature)
                disturbed = normal.loc + normal.scale * drawn.step_noise[:, step]
                step_log_prob = normal.log_prob(disturbed)
                if self._method == "sde":
                    is_random = (drawn.random_step == step)[:, None, None]
                    disturbed = disturbed.where(is_random, following[self._played])
                    step_log_prob = step_log_prob.where(is_random, 0.0)
                following[self._played] = disturbed
                log_prob += step_log_prob
            x = following
            path.append(x)
        return FlowDraw(x, self._choice(torch.stack(path, 1), drawn.random_step), log_prob)

    def score(self, velocity: Velocity, choice: Tensor, temperature: float) -> Score:
        """Return the density of one choice for each row. The start's is left out: no weight affects it."""
        if self._method == "sde":
            times = [choice[:, 2, 0, 0]]
        else:
            times = [self._time(step, choice) for step in range(self._steps)]
        normals = []
        for step, time in enumerate(times):
            x = choice[:, step]
            normals.append(self.step_distribution(x, velocity(x, time).float(), time, temperature))
        log_probs = [normal.log_prob(choice[:, step + 1][self._played]) for step, normal in enumerate(normals)]
        entropies = [normal.entropy() for normal in normals]
        return Score(torch.stack(log_probs).sum(0), torch.stack(entropies).mean(0))

    def step_distribution(self, x: Tensor, u: Tensor, time: Tensor, temperature: float) -> Normal:
        """Return where a random step from `x` with velocity `u` may land, over [n, horizon, size]."""
        x = x[self._played]
        u = u[self._played]
        t = time[:, None, None]
        delta = 1 / self._steps
        if self._method == "sde":
            sigma = temperature * self._noise_level * (t / (1 - t).clamp(min=delta)).sqrt()
            mean = x - delta * u - sigma**2 * delta * (x + (1 - t) * u) / (2 * t)
            return Normal(mean, (sigma * math.sqrt(delta)).expand_as(x), validate_args=False)

        with torch.autocast(x.device.type, enabled=False):
            inputs = torch.cat([x, u.detach(), t.expand(*x.shape[:2], 1)], -1)
            share = (self.log_variance(inputs).tanh() + 1) / 2
        deviation = temperature * _MIN_DEVIATION * (_MAX_DEVIATION / _MIN_DEVIATION) ** share
        return Normal(x - delta * u, deviation, validate_args=False)

    def _time(self, step: int, rows: Tensor) -> Tensor:
        return torch.full((len(rows),), 1 - step / self._steps, device=rows.device)

    def _choice(self, path: Tensor, random_step: Tensor) -> Tensor:
        if self._method == "noise":
            return path
        rows = torch.arange(len(path), device=path.device)
        before = path[rows, random_step]
        after = path[rows, random_step + 1]
        time = 1 - random_step / self._steps
        return torch.stack([before, after, time[:, None, None].expand_as(before)], 1)
