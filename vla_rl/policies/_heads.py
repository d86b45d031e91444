"""Distributions over an action chunk, given features [B, F]. Actions are scaled to -1..1 here.

Shapes: B rows, H actions in a chunk, A numbers in an action.
"""

import abc
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal
from torch.nn import functional as F

from vla_rl._nn.noise import Keys, noise
from vla_rl.policies._flow import Flow
from vla_rl.types import Score

_BINS = 64
_HUBER_WIDTH = 0.1  # errors below this are squared
_FLOW_STEPS = 4  # piRL's
_FLOW_NOISE = 0.5  # piRL's
_SMOOTHNESS = 0.9  # the correlation of the flow's noise between neighbouring steps of a chunk


class Chunks(NamedTuple):
    """What a head draws."""

    actions: Tensor  # [B, count, H, A]
    choice: Tensor  # [B, count, ...]: what was random, for `score`


class Head(nn.Module, abc.ABC):
    """Turns features into a distribution over chunks."""

    freezes_backbone = False  # under RL

    @abc.abstractmethod
    def draw(self, features: Tensor, keys: Keys, temperature: float, count: int = 1) -> Chunks:
        """Draw `count` chunks for each row. Without keys, return the likeliest one."""

    @abc.abstractmethod
    def score(self, features: Tensor, choice: Tensor, temperature: float) -> Score:
        """Return the log-probability of one choice for each row, and the entropy."""

    @abc.abstractmethod
    def imitation_loss(self, features: Tensor, actions: Tensor, during_rl: bool) -> Tensor:
        """Return the loss [B, H, A] on demonstrated chunks."""

    def rl_parameters(self) -> Iterator[nn.Parameter]:
        """Yield the head's weights that RL may change."""
        return self.parameters()


class TokenHead(Head):
    """One token for each number of the chunk, all drawn at once."""

    def __init__(self, width: int, horizon: int, size: int) -> None:
        super().__init__()
        self.logits = nn.Sequential(nn.Linear(width, horizon * size * _BINS), nn.Unflatten(1, (horizon, size, _BINS)))

    def draw(self, features: Tensor, keys: Keys, temperature: float, count: int = 1) -> Chunks:
        """Draw tokens, as the largest logit after Gumbel noise."""
        logits = self.logits(features) / temperature
        tokens = (logits[:, None] + noise(keys, "gumbel", logits, count)).argmax(-1)
        return Chunks(tokens * (2 / (_BINS - 1)) - 1, tokens)

    def score(self, features: Tensor, choice: Tensor, temperature: float) -> Score:
        """Return each token's log-probability and entropy."""
        distribution = Categorical(logits=self.logits(features) / temperature, validate_args=False)
        return Score(distribution.log_prob(choice), distribution.entropy())

    def imitation_loss(self, features: Tensor, actions: Tensor, during_rl: bool) -> Tensor:
        """Return the cross-entropy. Its target spills into nearby bins, which tells a small model of their order."""
        bins = torch.arange(_BINS, device=actions.device)
        position = (actions[..., None] + 1) / 2 * (_BINS - 1)
        target = (-0.5 * (position - bins) ** 2).softmax(-1)
        return -(target * self.logits(features).log_softmax(-1)).sum(-1)


class GaussianHead(Head):
    """Independent Gaussian noise on each number of the chunk."""

    def __init__(self, width: int, horizon: int, size: int, deviation: float = 0.2) -> None:
        super().__init__()
        self.chunk = nn.Sequential(nn.Linear(width, horizon * size), nn.Unflatten(1, (horizon, size)))
        self.log_deviation = nn.Parameter(torch.full((size,), deviation).log())

    def set_deviation(self, deviation: float) -> None:
        """Give the noise on every number this deviation."""
        self.log_deviation.data.fill_(deviation).log_()

    def draw(self, features: Tensor, keys: Keys, temperature: float, count: int = 1) -> Chunks:
        """Draw from the Gaussian."""
        normal = self._normal(features, temperature)
        choice = normal.loc[:, None] + normal.scale[:, None] * noise(keys, "normal", normal.loc, count)
        return Chunks(self._actions(features, choice), choice)

    def score(self, features: Tensor, choice: Tensor, temperature: float) -> Score:
        """Return each number's log-density and entropy."""
        normal = self._normal(features, temperature)
        return Score(normal.log_prob(choice), normal.entropy())

    def imitation_loss(self, features: Tensor, actions: Tensor, during_rl: bool) -> Tensor:
        """Return the smooth L1 error of the mean."""
        return F.smooth_l1_loss(self.chunk(features), actions, reduction="none", beta=_HUBER_WIDTH)

    def _normal(self, features: Tensor, temperature: float) -> Normal:
        return Normal(self._mean(features), self.log_deviation.exp() * temperature, validate_args=False)

    def _mean(self, features: Tensor) -> Tensor:
        return self.chunk(features)

    def _actions(self, features: Tensor, choice: Tensor) -> Tensor:
        return choice


class ResidualHead(GaussianHead):
    """The cloned chunk, plus one Gaussian offset for all of its steps.

    Independent noise averages out over a chunk and hardly moves the arm; a shared offset explores in A dimensions,
    not H * A. RL trains the offset alone, so the cloned chunk is part of the environment and the ratio is exact.
    """

    freezes_backbone = True

    def __init__(self, width: int, horizon: int, size: int) -> None:
        super().__init__(width, horizon, size)
        output = nn.Linear(width, size)
        nn.init.zeros_(output.weight)
        nn.init.zeros_(output.bias)
        self.offset = nn.Sequential(nn.Linear(width, width), nn.Tanh(), output, nn.Unflatten(1, (1, size)))

    def imitation_loss(self, features: Tensor, actions: Tensor, during_rl: bool) -> Tensor:
        """Return the smooth L1 error. Cloning trains the chunk, and imitation during RL the offset."""
        chunk = self.chunk(features)
        offset = self.offset(features)  # zero, unless RL has trained it
        mean = chunk.detach() + offset if during_rl else chunk + offset.detach()
        return F.smooth_l1_loss(mean, actions, reduction="none", beta=_HUBER_WIDTH)

    def rl_parameters(self) -> Iterator[nn.Parameter]:
        """Yield the offset's weights and its deviation."""
        return iter([self.log_deviation, *self.offset.parameters()])

    def _mean(self, features: Tensor) -> Tensor:
        return self.offset(features)

    def _actions(self, features: Tensor, choice: Tensor) -> Tensor:
        return self.chunk(features)[:, None] + choice


class FlowHead(Head):
    """Flow matching, as in pi0 and SmolVLA. RL trains the velocity, and the backbone stays frozen.

    The flow runs on a chunk's first action and on what is new in each later one. Its noise is then smooth in time, and
    moves the arm, where independent noise would average out.
    """

    freezes_backbone = True
    smoothing: Tensor  # [H, H], lower triangular: from the flow's numbers to actions

    def __init__(self, width: int, horizon: int, size: int, method: str) -> None:
        super().__init__()
        self._shape = (horizon, size)
        self.flow = Flow(method, _FLOW_STEPS, _FLOW_NOISE, horizon, size)
        lags = (torch.arange(horizon)[:, None] - torch.arange(horizon)).abs()
        self.register_buffer("smoothing", torch.linalg.cholesky(_SMOOTHNESS**lags), persistent=False)
        self.scene = nn.Linear(width, width)
        self.point = nn.Linear(horizon * size + 1, width)
        self.end = nn.Sequential(nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, horizon * size))

    def draw(self, features: Tensor, keys: Keys, temperature: float, count: int = 1) -> Chunks:
        """Denoise a chunk. Without keys it starts from zero, and no step is random."""
        velocity = partial(self._velocity, self.scene(features).repeat_interleave(count, 0))
        like = features.new_empty(len(features), *self._shape)
        end, choice, _ = self.flow.draw(velocity, like, keys, temperature, count, keys is None)
        return Chunks(self.smoothing @ end, choice)

    def score(self, features: Tensor, choice: Tensor, temperature: float) -> Score:
        """Return the log-density and entropy of the path's random steps."""
        return self.flow.score(partial(self._velocity, self.scene(features)), choice, temperature)

    def imitation_loss(self, features: Tensor, actions: Tensor, during_rl: bool) -> Tensor:
        """Return the squared error of the chunk that is predicted from a noisy point, at one of the sampler's times."""
        end = torch.linalg.solve_triangular(self.smoothing, actions, upper=False)
        t = 1 - torch.randint(_FLOW_STEPS, (len(end),)).to(end) / _FLOW_STEPS
        x = torch.lerp(end, torch.randn_like(end), t[:, None, None])
        return (self.smoothing @ self._predict_end(self.scene(features), x, t) - actions).square()

    def _predict_end(self, scene: Tensor, x: Tensor, t: Tensor) -> Tensor:
        """A small network finds the path's end more easily than its velocity, which holds all of the noise."""
        signal = (1 - t[:, None]) * x.flatten(1)
        return self.end(scene + self.point(torch.cat([signal, t[:, None]], 1))).view_as(x)

    def _velocity(self, scene: Tensor, x: Tensor, t: Tensor) -> Tensor:
        return (x - self._predict_end(scene, x, t)) / t[:, None, None]


_HEADS: dict[str, Callable[[int, int, int], Head]] = {
    "token": TokenHead,
    "gaussian": GaussianHead,
    "residual": ResidualHead,
    "flow_sde": partial(FlowHead, method="sde"),
    "flow_noise": partial(FlowHead, method="noise"),
}


def make_head(name: str, width: int, horizon: int, size: int) -> Head:
    """Return a new head, for `width` features and chunks of `horizon` actions of `size` numbers."""
    return _HEADS[name](width, horizon, size)
