"""Three ways to choose an edit: an actor, a critic that zooms in, and an actor whose choices a model looks ahead of.

Shapes: B rows, X numbers in a situation, D numbers in an edit, N candidates, L levels, K bins, E critics.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vla_rl._edits import Ensemble, Scaler, Sizes

LEVELS = 3
BINS = 5
_BUMP_SCALE = 0.3
_MIN_VALUE_SCALE = 0.02
_CANDIDATES = 16
_CANDIDATE_SPREAD = 0.15


class Editor(nn.Module):
    """From situations to edits. A new one changes nothing."""

    def __init__(self, sizes: Sizes, edit_size: int) -> None:
        super().__init__()
        self.scaler = Scaler(sizes)
        self.network = Ensemble(1, sizes, 0, edit_size)

    def forward(self, standardised: Tensor) -> Tensor:
        """Return edits [B, D], for situations [B, X] that `scaler` has standardised."""
        return self.network(standardised)[0, :, 0].tanh()

    def choose(self, standardised: Tensor) -> Tensor:
        """Return the edits [B, D] to act with."""
        return self(standardised)


class ZoomingEditor(Editor):
    """CQN: no actor. At each level a critic picks the best of K bins for each number, and the next looks inside it."""

    def __init__(self, sizes: Sizes, edit_size: int, edit_penalty: float = 0.0) -> None:
        super().__init__(sizes, edit_size)
        self._edit_penalty = edit_penalty
        self.network = Ensemble(1, sizes, edit_size + LEVELS, edit_size * (BINS + 2))
        self._edit_size = edit_size

    def values(self, standardised: Tensor, centres: Tensor, levels: Tensor) -> Tensor:
        """Return Q [B, n, D, K] at n `levels`, given the `centres` [B, n, D] that the level before each chose."""
        which = F.one_hot(levels, LEVELS).to(centres).expand(len(centres), -1, -1)
        outputs = self.network(standardised, torch.cat([centres, which], -1))[0].unflatten(-1, (-1, BINS + 2))
        value, slope, bumps = outputs.split([1, 1, BINS], -1)
        # A bin has too few samples to be judged alone, so most of its advantage lies on a slope that all share.
        widths = 2 / BINS ** (levels[:, None, None] + 1)  # [n, 1, 1]
        offsets = torch.arange(BINS, device=levels.device) - BINS // 2
        advantages = widths * (slope * offsets + _BUMP_SCALE * bumps)
        return value + advantages - advantages.mean(-1, keepdim=True)

    def forward(self, standardised: Tensor) -> Tensor:
        """Return the centres [B, D] of the last level's best bins."""
        centres = standardised.new_zeros(len(standardised), self._edit_size)
        offsets = torch.arange(BINS, device=centres.device) - BINS // 2
        for level in range(LEVELS):
            values = self.values(standardised, centres[:, None], offsets.new_tensor([level]))[:, 0]
            inner = centres[..., None] + offsets * 2 / BINS ** (level + 1)  # [B, D, K]
            # Far bins are seldom tried, so their Q is a guess. The penalty grows with Q, to keep its share.
            scale = values.mean(-1, keepdim=True).abs() + _MIN_VALUE_SCALE
            best = (values - self._edit_penalty * scale * inner.square() - 1e-6 * offsets.abs()).argmax(-1)
            centres = inner.take_along_dim(best[..., None], -1)[..., 0]
        return centres


def bins_of(edits: Tensor) -> Tensor:
    """Return the bin [B, L, D] that holds each of an edit's numbers, at each level."""
    finest = ((edits + 1) / 2 * BINS**LEVELS).long().clamp(0, BINS**LEVELS - 1)
    return finest[:, None] // BINS ** torch.arange(LEVELS - 1, -1, -1)[:, None] % BINS


def centres_of(bins: Tensor) -> Tensor:
    """Return the centre [B, L, D] of each level's bin."""
    widths = 2 / BINS ** torch.arange(1.0, LEVELS + 1)[:, None]
    return ((bins - BINS // 2) * widths).cumsum(1)


class PlanningEditor(Editor):
    """MoDem-V2: of candidates close to the actor's edit, the best that the critics agree on.

    As `handover` goes from 0 to 1, a candidate's value comes from where a learned model says that it leads.
    """

    def __init__(self, sizes: Sizes, edit_size: int, critics: int, caution: float, gamma: float) -> None:
        super().__init__(sizes, edit_size)
        self.critics = Ensemble(critics, sizes, edit_size, 1)
        self.model = Ensemble(1, sizes, edit_size, sum(sizes) + 1)
        offsets = F.pad(_CANDIDATE_SPREAD * torch.randn(_CANDIDATES - 1, edit_size), (0, 0, 1, 0))  # the first is none
        self.offsets = nn.Parameter(offsets, requires_grad=False)
        self.handover = nn.Parameter(torch.zeros(()), requires_grad=False)
        self._caution = caution
        self._gamma = gamma

    def predict(self, standardised: Tensor, edits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next situations [B, N, X] and the rewards [B, N], for edits [B, N, D]."""
        outputs = self.model(standardised, edits)[0]
        return standardised[:, None] + outputs[..., 1:], outputs[..., 0]

    def choose(self, standardised: Tensor) -> Tensor:
        """Return the best candidate [B, D]."""
        candidates = (self(standardised)[:, None] + self.offsets).clamp(-1, 1)
        at_once = self.critics(standardised, candidates)[..., 0]  # [E, B, N]
        following, rewards = self.predict(standardised, candidates)
        following = following.flatten(0, 1)
        later = self.critics(following, self(following)[:, None]).view_as(at_once)
        values = at_once.lerp(rewards + self._gamma * later, self.handover)
        best = cautious_score(values, self._caution).argmax(1)
        return candidates.take_along_dim(best[:, None, None], 1)[:, 0]


def cautious_score(values: Tensor, caution: float) -> Tensor:
    """Return the mean of values [E, ...] over the critics, less `caution` standard deviations."""
    return values.mean(0) - caution * values.std(0)


EDITORS: dict[str, type[Editor]] = {"actor": Editor, "zooming": ZoomingEditor, "planning": PlanningEditor}
