"""Eight ways to learn from compared clips. Each gives a value to a frame, and a return to a clip.

Shapes: C clips of L frames, F features of a frame, A numbers in an action, P labelled pairs, E members of an ensemble.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vla_rl._nn.text import DEFAULT_ENCODER, embed
from vla_rl._support.errors import UserError
from vla_rl.preferences._transport import sinkhorn
from vla_rl.progress import FrameFeatures

_FEATURES = FrameFeatures.width
_WIDTH = 64
_MEMBERS = 3
_PAIRS_A_STEP = 64
_CLIPS_A_STEP = 32  # for the losses that need no label
_FEATURE_NOISE = 0.5


@dataclass(frozen=True)
class Comparisons:
    """What a method learns from."""

    features: Tensor  # [C, L, F]
    actions: Tensor  # [C, L - 1, A]
    pairs: Tensor  # int64 [P, 2]
    preferences: Tensor  # [P]: the chance that the first is better
    confidences: Tensor  # [P]
    comments: Sequence[str] = ()  # for each pair
    is_goal: Tensor | None = None  # bool [C]

    def clips(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Return these clips' features, with the noise that keeps a network from knowing each by heart, and actions."""
        features = self.features[numbers]
        return features + _FEATURE_NOISE * torch.randn_like(features), self.actions[numbers]

    def any_clips(self) -> tuple[Tensor, Tensor]:
        """Return a batch of clips, labelled or not."""
        return self.clips(torch.randint(len(self.features), (_CLIPS_A_STEP,)))


class Method(nn.Module):
    """Bradley-Terry on `returns`. A subclass says what a frame is worth, and may add a loss."""

    weighs_confidence = False

    def __init__(self, action_size: int) -> None:
        super().__init__()

    def prepare(self, data: Comparisons) -> None:
        """Take what it needs of the data before the first step, or refuse them."""

    def values(self, features: Tensor) -> Tensor:
        """Return [E, ...] for frames [..., F]: more is better."""
        raise NotImplementedError

    def returns(self, features: Tensor, actions: Tensor) -> Tensor:
        """Return [E, ...] for clips [..., L, F]."""
        return self.values(features).sum(-1)

    def loss(self, data: Comparisons, batch: Tensor) -> Tensor:
        """Return the loss on these labels."""
        losses = bradley_terry(self.returns(*data.clips(data.pairs[batch])), data.preferences[batch])
        return (losses * data.confidences[batch] if self.weighs_confidence else losses).mean()


def bradley_terry(returns: Tensor, preferences: Tensor) -> Tensor:
    """Return the cross-entropy [..., P] of preferences [P], given each pair's returns [..., P, 2]."""
    lead = returns[..., 0] - returns[..., 1]
    return F.binary_cross_entropy_with_logits(lead, preferences.expand_as(lead), reduction="none")


def disagreement(returns: Tensor) -> Tensor:
    """Return [P]: the deviation among the members' chances that the first is better, for returns [E, P, 2]."""
    return (returns[..., 0] - returns[..., 1]).sigmoid().std(0, correction=0)


def train(method: Method, data: Comparisons, steps: int) -> float:
    """Take some steps, and return the last loss. They draw from torch's own generator."""
    method.prepare(data)
    optimizer = torch.optim.AdamW(method.parameters(), 1e-3, fused=True)
    method.train()
    for _ in range(steps):
        loss = method.loss(data, torch.randperm(len(data.pairs))[:_PAIRS_A_STEP])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    method.eval()
    return loss.item()


def _mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, _WIDTH), nn.LeakyReLU(), nn.Linear(_WIDTH, outputs))


def _need_actions(data: Comparisons, name: str) -> None:
    if not data.actions.shape[-1]:
        raise UserError(f"method={name} needs actions, and these clips are video alone. Use method=pebble.")


class Pebble(Method):
    """PEBBLE (arXiv 2106.05091): an ensemble of bounded rewards."""

    def __init__(self, action_size: int = 0) -> None:
        super().__init__(action_size)
        self.encoders = nn.ModuleList(_mlp(_FEATURES, _WIDTH) for _ in range(_MEMBERS))
        self.heads = nn.ModuleList(nn.Sequential(nn.LeakyReLU(), nn.Linear(_WIDTH, 1)) for _ in range(_MEMBERS))

    def values(self, features: Tensor) -> Tensor:
        """Return each member's reward."""
        members = zip(self.encoders, self.heads, strict=True)
        return torch.stack([head(encoder(features))[..., 0] for encoder, head in members]).tanh()


class Reed(Pebble):
    """REED (arXiv 2402.17975): the rewards' encoders also learn to predict the next frame's embedding."""

    def __init__(self, action_size: int) -> None:
        super().__init__()
        self.dynamics = nn.ModuleList(_mlp(_WIDTH + action_size, _WIDTH) for _ in range(_MEMBERS))

    def prepare(self, data: Comparisons) -> None:
        """Refuse video alone."""
        _need_actions(data, "reed")

    def loss(self, data: Comparisons, batch: Tensor) -> Tensor:
        """Add the loss of that prediction, on any clips."""
        features, actions = data.any_clips()
        losses = []
        for encoder, dynamics in zip(self.encoders, self.dynamics, strict=True):
            embeddings = encoder(features)
            losses.append(consistency(dynamics(torch.cat([embeddings[:, :-1], actions], -1)), embeddings[:, 1:]))
        return super().loss(data, batch) + torch.stack(losses).mean()


def consistency(predicted: Tensor, actual: Tensor) -> Tensor:
    """Return the negative cosine with a stopped target."""
    return -F.cosine_similarity(predicted, actual.detach(), -1).mean()


class Prior(Pebble):
    """Hindsight PRIOR-style (arXiv 2404.08828): a clip's return is shared out as a predictor attends to its frames."""

    weight = 1.0

    def __init__(self, action_size: int) -> None:
        super().__init__()
        self.attention = _mlp(_FEATURES, 1)
        self.predict = nn.Linear(_FEATURES, _FEATURES)

    def loss(self, data: Comparisons, batch: Tensor) -> Tensor:
        """Add the loss of predicting a clip's last change from its earlier frames, and that of the shares."""
        features, _ = data.any_clips()
        earlier = features[:, :-1]
        attention = self.attention(earlier).softmax(1)
        change = features[:, -1] - features[:, -2]  # for the frame itself, it would attend only to the one before
        prediction = F.mse_loss(self.predict((attention * earlier).sum(1)), change)
        shares = share_loss(self.values(earlier), attention[..., 0].detach())
        return super().loss(data, batch) + prediction + self.weight * shares


def share_loss(rewards: Tensor, attention: Tensor) -> Tensor:
    """Return how far rewards [..., L] are from their sum's shares by `attention`."""
    return (rewards - attention * rewards.sum(-1, keepdim=True)).square().mean()


class Primt(Pebble):
    """PRIMT-style (arXiv 2509.15607): labels weigh by their votes, and a preferred clip beats itself when stalled."""

    weighs_confidence = True

    def loss(self, data: Comparisons, batch: Tensor) -> Tensor:
        """Add the loss of the counterfactuals."""
        preferred = data.pairs[batch, (data.preferences[batch] < 0.5).long()]
        better, _ = data.clips(preferred)
        moments = torch.arange(better.shape[1]).expand(len(batch), -1)
        stalled_at = torch.randint(better.shape[1] - 1, (len(batch), 1))
        rewards = self.values(better)
        stalled = rewards.gather(-1, moments.minimum(stalled_at).expand_as(rewards))
        counterfactual = counterfactual_loss(rewards, stalled, moments > stalled_at).mean() / better.shape[1]
        return super().loss(data, batch) + counterfactual


def counterfactual_loss(rewards: Tensor, spoiled: Tensor, edited: Tensor) -> Tensor:
    """Return, for rewards [..., L], the loss that wants the edited steps to be worse and the others unchanged."""
    return torch.where(edited, F.softplus(spoiled - rewards), (rewards - spoiled).square()).sum(-1)


class Pearl(Method):
    """PEARL (arXiv 2306.03615): a Gaussian reward, whose variance absorbs the errors of carried-over labels."""

    weighs_confidence = True

    def __init__(self, action_size: int) -> None:
        super().__init__(action_size)
        self.network = _mlp(_FEATURES, 2)

    def values(self, features: Tensor) -> Tensor:
        """Return the mean, or in training a draw."""
        mean, spread = self.network(features)[None].unbind(-1)
        return mean.tanh() + self.training * spread.sigmoid() * torch.randn_like(mean)


class Ipl(Method):
    """Inverse preference learning (arXiv 2305.15363): no reward network, only the Q and V that imply one."""

    gamma = 0.5  # for each frame. Nearer 1, the errors of V drown the reward, which is a difference of two values
    weight = 0.1
    expectile = 0.75

    def __init__(self, action_size: int) -> None:
        super().__init__(action_size)
        self.q = _mlp(_FEATURES + action_size, 1)
        self.v = _mlp(_FEATURES, 1)

    def prepare(self, data: Comparisons) -> None:
        """Refuse video alone."""
        _need_actions(data, "ipl")

    def values(self, features: Tensor) -> Tensor:
        """Return V."""
        return self.v(features)[None, ..., 0]

    def returns(self, features: Tensor, actions: Tensor) -> Tensor:
        """Return the sum of the implied rewards."""
        return self._rewards(features, actions).sum(-1)[None]

    def loss(self, data: Comparisons, batch: Tensor) -> Tensor:
        """Return Q's loss, with the penalty without which nothing bounds it, and V's expectile loss."""
        features, actions = data.any_clips()
        gaps = self._q(features, actions).detach() - self.values(features[:, :-1])[0]
        value_loss = (torch.where(gaps > 0, self.expectile, 1 - self.expectile) * gaps.square()).mean()
        compared = ipl_loss(self._rewards(*data.clips(data.pairs[batch])), data.preferences[batch], self.weight / 2)
        return compared + self.weight / 2 * self._rewards(features, actions).square().mean() + value_loss

    def _q(self, features: Tensor, actions: Tensor) -> Tensor:
        return self.q(torch.cat([features[..., :-1, :], actions], -1))[..., 0]

    def _rewards(self, features: Tensor, actions: Tensor) -> Tensor:
        return self._q(features, actions) - self.gamma * self.values(features[..., 1:, :])[0].detach()


def ipl_loss(rewards: Tensor, preferences: Tensor, weight: float) -> Tensor:
    """Return Bradley-Terry on implied rewards [P, 2, L], and their weighted mean square."""
    return bradley_terry(rewards.sum(-1), preferences).mean() + weight * rewards.square().mean()


class Rapl(Method):
    """RAPL-style (arXiv 2310.07932): labels tune an embedding, and a return is a transport cost to a goal."""

    sharpness = 10.0  # cosine distances differ little, beside the logits of a confident label
    blur = 0.1

    def __init__(self, action_size: int) -> None:
        super().__init__(action_size)
        self.embed = nn.Linear(_FEATURES, _WIDTH)
        self.anchor = nn.Parameter(torch.zeros(8, _FEATURES), requires_grad=False)

    def prepare(self, data: Comparisons) -> None:
        """Take the end of the first successful episode as the anchor."""
        if data.is_goal is None or not data.is_goal.any():
            raise UserError("method=rapl needs an episode that is known to succeed. Add one, or use method=pebble.")
        self.anchor.copy_(data.features[data.is_goal][0])

    def values(self, features: Tensor) -> Tensor:
        """Return the negative of a frame's mean cost to the anchor's frames."""
        return -self._costs(features).mean(-1)[None]

    def returns(self, features: Tensor, actions: Tensor) -> Tensor:
        """Return the negative transport cost."""
        costs = self._costs(features)
        return -self.sharpness * (sinkhorn(costs.detach(), self.blur) * costs).sum((-1, -2))[None]

    def _costs(self, features: Tensor) -> Tensor:
        return 1 - F.normalize(self.embed(features), dim=-1) @ F.normalize(self.embed(self.anchor), dim=-1).T


class Language(Method):
    """Comparative language feedback (arXiv 2410.06401): a comment is a direction in an embedding of clips."""

    def __init__(self, action_size: int) -> None:
        super().__init__(action_size)
        self.clips = _mlp(_FEATURES, _WIDTH)
        self.words = nn.Linear(384, _WIDTH, bias=False)  # from the text encoder's width
        self.weights = nn.Parameter(torch.zeros(_WIDTH))

    def prepare(self, data: Comparisons) -> None:
        """Embed the comments."""
        if len(set(data.comments) - {""}) < 2:
            raise UserError("method=language needs labels with at least two different comments. Use method=pebble.")
        self._commented = torch.tensor([bool(comment) for comment in data.comments]) & (data.preferences != 0.5)
        vectors = torch.stack([embed(DEFAULT_ENCODER, comment) for comment in data.comments])
        self._comments = F.normalize(vectors - vectors[self._commented].mean(0), dim=1)

    def values(self, features: Tensor) -> Tensor:
        """Return a reward that is linear in the embedding."""
        return (self.clips(features) @ self.weights)[None] / _WIDTH**0.5

    def loss(self, data: Comparisons, batch: Tensor) -> Tensor:
        """Add the losses that tie a comment to its clips' difference, and the reward to the comments that were made."""
        first, second = self.clips(data.clips(data.pairs[batch])[0]).mean(2).unbind(1)
        gain = (first - second) * (2 * data.preferences[batch, None] - 1)
        made = self.words(self._comments[batch])
        others = self.words(self._comments[torch.randint(len(data.pairs), batch.shape)])
        losses = F.softplus(-(made * gain).sum(-1)) + comment_loss(
            *(torch.stack([made, others]).detach() @ self.weights)
        )
        return super().loss(data, batch) + (losses * self._commented[batch]).mean()


def comment_loss(made: Tensor, not_made: Tensor) -> Tensor:
    """Return the loss that wants the reward to rise along a comment, and more so than along one that was not made."""
    return F.softplus(-made) + F.softplus(not_made - made)


METHODS: dict[str, type[Method]] = {
    "pebble": Pebble,
    "ipl": Ipl,
    "reed": Reed,
    "prior": Prior,
    "rapl": Rapl,
    "primt": Primt,
    "pearl": Pearl,
    "language": Language,
}
