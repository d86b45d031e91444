"""The pairwise critic's network. A reader turns each frame into a vector, and a head compares two of them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vla_rl._nn.hl_gauss import centres, histogram
from vla_rl._nn.text import embed
from vla_rl.progress._encoders import Encoder

WIDTH = 128
_LEVELS, _BINS, _DOUBT = (-0.1, 1.1), 24, 0.5
_CELL_WIDTH, _POOLED_WIDTH = 16, 64
_CELL_DROPOUT, _CHANNEL_DROPOUT = 0.1, 0.1


class PairHead(nn.Module):
    """With `few_shot`, a frame's level is a histogram, and doubt counts against it.

    Regression is the smoother of the two, but after a demonstration or two most frames are unfamiliar, and it would
    put them all near the middle of the task.
    """

    def __init__(self, few_shot: bool) -> None:
        super().__init__()
        self._few_shot = few_shot
        self.level = nn.Linear(WIDTH, _BINS if few_shot else 1, bias=few_shot)
        self.pair = nn.Sequential(nn.Linear(2 * WIDTH, 64), nn.GELU(), nn.Linear(64, 1, bias=False))
        self.done = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, 1))

    def gain(self, first: Tensor, second: Tensor) -> Tensor:
        """The share of the task by which `second` is ahead. It changes sign with their order, by construction."""
        first, second = torch.broadcast_tensors(first, second)
        both = self.pair(torch.cat([first, second], -1)) - self.pair(torch.cat([second, first], -1))
        if self._few_shot:
            return self._doubted(second) - self._doubted(first) + 0.1 * both[..., 0]
        return (self.level(second - first) + both)[..., 0]

    def level_loss(self, vectors: Tensor, levels: Tensor) -> Tensor | float:
        return F.cross_entropy(self.level(vectors), histogram(levels, *_LEVELS, _BINS)) if self._few_shot else 0.0

    def _doubted(self, vectors: Tensor) -> Tensor:
        shares, levels = self.level(vectors).softmax(-1), centres(*_LEVELS, _BINS).to(vectors)
        mean = shares @ levels
        return mean if self.training else mean - _DOUBT * (shares @ levels.square() - mean.square()).clamp(min=0).sqrt()


class GridReader(nn.Module):
    """A frozen encoder's feature maps, read by a small network for each camera that the instruction modulates."""

    lessons_a_step, frames_a_lesson, frames_a_pass = 8, 6, 64
    learning_rate = 1e-3
    feature_scaling: Tensor  # [V, 2, C]: centre and spread
    text_vectors: Tensor

    def __init__(
        self,
        encoder: Encoder,
        cameras: int,
        instructions: Sequence[str],
        text_encoder: str,
        text_vectors: Tensor | None = None,
    ) -> None:
        super().__init__()
        self._encoder, self._text_encoder = encoder, text_encoder
        self._known = {text: row for row, text in enumerate(instructions)}
        _, channels, side, _ = encoder.grids(np.zeros((1, 16, 16, 3), np.uint8)).shape
        # With one instruction there is nothing to tell apart: any wording is taken for that task.
        if text_vectors is None and len(instructions) > 1:
            text_vectors = torch.stack([embed(text_encoder, text) for text in instructions])
        self.register_buffer("text_vectors", torch.zeros(1, 1) if text_vectors is None else text_vectors)
        self.register_buffer("feature_scaling", torch.ones(cameras, 2, channels))
        self.text = nn.Linear(self.text_vectors.shape[1], 32)
        self.views = nn.ModuleList(_View(channels, side * side) for _ in range(cameras))
        self.film = nn.Linear(32, 2 * WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)

    def prepare(self, frames: np.ndarray) -> Tensor:
        """What does not depend on trained weights, for one camera: [T, cells, C]."""
        return self._encoder.grids(frames).flatten(2).mT.half().contiguous()

    def calibrate(self, clips: Sequence[dict[int, Tensor]]) -> None:
        for camera, scaling in enumerate(self.feature_scaling):
            if seen := [clip[camera][::3].flatten(0, 1).float() for clip in clips[:64] if camera in clip]:
                spread, centre = torch.std_mean(torch.cat(seen), 0)
                scaling[:] = torch.stack([centre, spread + 0.2 * spread.mean() + 1e-6])

    def forward(self, clips: Sequence[dict[int, Tensor]], instructions: Sequence[str]) -> Tensor:
        """[B, T, WIDTH]. Each clip has T prepared frames for some of the cameras, by their number."""
        text = F.gelu(self.text(torch.stack([self._text(instruction) for instruction in instructions])))
        total = text.new_zeros(len(clips), len(next(iter(clips[0].values()))), WIDTH)
        for camera, (view, (centre, spread)) in enumerate(zip(self.views, self.feature_scaling, strict=True)):
            if rows := [row for row, clip in enumerate(clips) if camera in clip]:
                cells = torch.stack([clips[row][camera] for row in rows]).float().sub_(centre).div_(spread)
                total[rows] += view(cells, text[rows]) / text.new_tensor([[[len(clips[row])]] for row in rows])
        gain, bias = self.film(text)[:, None].chunk(2, -1)
        return total + self.mix(F.gelu(total * (1 + gain) + bias))

    def _text(self, instruction: str) -> Tensor:
        stored = self.text_vectors
        if len(stored) == 1:
            return stored[0]
        vector = (
            stored[self._known[instruction]] if instruction in self._known else embed(self._text_encoder, instruction)
        )
        return (vector.to(stored) - stored.mean(0)) / stored.std(0).norm().clamp(min=1e-3) * 8


class _View(nn.Module):
    """One path keeps where things are. The other counts what is there, wherever it is."""

    def __init__(self, channels: int, cells: int) -> None:
        super().__init__()
        self.cells = nn.Linear(channels, _POOLED_WIDTH)
        self.film = nn.Linear(32, 2 * _POOLED_WIDTH)
        self.placed = nn.Linear(cells * _CELL_WIDTH, WIDTH)
        self.pooled = nn.Linear(_POOLED_WIDTH, WIDTH)

    def forward(self, cells: Tensor, text: Tensor) -> Tensor:
        """[B, T, cells, C] and [B, 32] to [B, T, WIDTH]."""
        if self.training:
            for shape, share in (
                ((*cells.shape[:3], 1), _CELL_DROPOUT),
                ((len(cells), 1, 1, cells.shape[3]), _CHANNEL_DROPOUT),
            ):
                cells = cells * F.dropout(cells.new_ones(shape), share)
        gain, bias = self.film(text)[:, None, None].chunk(2, -1)
        x = F.relu(self.cells(cells) * (1 + gain) + bias)
        return self.placed(x[..., :_CELL_WIDTH].flatten(2)) + self.pooled(x.mean(2))
