"""Log-probabilities for a flow-matching model, as in piRL (arXiv 2510.25889). Time runs from 1, noise, to 0."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from vla_rl._nn.noise import Keys, noise, stream
from vla_rl._support.errors import check_choice, check_count, check_number
from vla_rl.types import Score

Velocity = Callable[[Tensor, Tensor], Tensor]  # of x [n, L, D] and t [n]: noise minus action, [n, L, D]
METHODS = ("sde", "noise")
_DEVIATIONS = (0.08, 0.16)  # the range that flow-noise may choose from


class Flow(nn.Module):
    """Euler steps, made random so that a path has a density.

    `sde` makes one step random, and corrects its mean so that the model's distribution is kept. `noise` makes every
    step random, by a learned amount. Only the first `horizon` actions and `size` numbers are disturbed and scored:
    the rest of x never runs.
    """

    def __init__(self, method: str, steps: int, noise_level: float, horizon: int, size: int) -> None:
        super().__init__()
        check_choice("flow method", method, METHODS)
        check_count("flow_steps", steps, 1, 100)
        check_number("noise_level", noise_level, 1e-6)
        self._method, self._steps, self._level = method, steps, noise_level
        self._real = (slice(None), slice(horizon), slice(size))
        if method == "noise":
            output = nn.Linear(64, size)
            nn.init.zeros_(output.weight)
            nn.init.zeros_(output.bias)
            self.log_variance = nn.Sequential(nn.Linear(2 * size + 1, 64), nn.Tanh(), output)

    def draw(
        self, velocity: Velocity, like: Tensor, keys: Keys, temperature: float, count: int, greedy: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The end [B, count, L, D], the choice for `score`, and log-probabilities [B * count, horizon, size].

        `like` is float32 [B, L, D]. `velocity` is given each row's `count` draws side by side. A greedy draw is the
        model's own sampler: it is random only in where it starts.
        """
        x = noise(keys, "normal", like, count).flatten(0, 1)
        path, log_prob = [x], torch.zeros_like(x[self._real])
        random_step = (noise(stream(keys, 2), "random", like[:, 0, 0], count).flatten() * self._steps).long()
        random_step = random_step.clamp(max=self._steps - 1)
        for step in range(self._steps):
            t = torch.full((len(x),), 1 - step / self._steps, device=x.device)
            following, normal = self._step(velocity, x, t, temperature)
            if not greedy:
                jolt = noise(stream(keys, 3 + step), "normal", like[self._real], count).flatten(0, 1)
                drawn = normal.loc + normal.scale * jolt
                random = ((random_step == step) | (self._method == "noise"))[:, None, None]
                following[self._real] = drawn.where(random, following[self._real])
                log_prob += normal.log_prob(drawn).where(random, 0.0)
            path.append(x := following)
        choice = torch.stack(path, 1)
        if self._method == "sde":  # the one random step: before, after, and its time
            rows, time = torch.arange(len(x), device=x.device), (1 - random_step / self._steps)[:, None, None]
            choice = torch.stack([choice[rows, random_step], choice[rows, random_step + 1], time.expand_as(x)], 1)
        return x.unflatten(0, (-1, count)), choice.unflatten(0, (-1, count)), log_prob

    def score(self, velocity: Velocity, choice: Tensor, temperature: float) -> Score:
        """The start's density does not depend on the weights, and is left out."""
        times = [choice[:, 2, 0, 0]]
        if self._method == "noise":
            times = [torch.full_like(choice[:, 0, 0, 0], 1 - step / self._steps) for step in range(self._steps)]
        normals = [self._step(velocity, choice[:, step], t, temperature)[1] for step, t in enumerate(times)]
        log_probs = [normal.log_prob(choice[:, step + 1][self._real]) for step, normal in enumerate(normals)]
        return Score(torch.stack(log_probs).sum(0), torch.stack([normal.entropy() for normal in normals]).mean(0))

    def _step(self, velocity: Velocity, x: Tensor, t: Tensor, temperature: float) -> tuple[Tensor, Normal]:
        """The plain Euler step, and the distribution of a random one."""
        u, delta = velocity(x, t).float(), 1 / self._steps
        plain = x - delta * u
        x, u, t = x[self._real], u[self._real], t[:, None, None]
        if self._method == "sde":
            sigma = temperature * self._level * (t / (1 - t).clamp(min=delta)).sqrt()
            mean = x - delta * u - sigma**2 * delta * (x + (1 - t) * u) / (2 * t)
            return plain, Normal(mean, (sigma * math.sqrt(delta)).expand_as(x), validate_args=False)
        with torch.autocast(x.device.type, enabled=False):
            share = (self.log_variance(torch.cat([x, u.detach(), t.expand(*x.shape[:2], 1)], -1)).tanh() + 1) / 2
        low, high = _DEVIATIONS
        return plain, Normal(x - delta * u, temperature * low * (high / low) ** share, validate_args=False)
