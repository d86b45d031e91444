"""The networks of a critic of format 1. Each gives a plain number, or with several bins a histogram of returns."""

import torch
from torch import Tensor, nn

from vla_rl._nn.hl_gauss import expectation

_SUPPORT = (-1.05, 0.05)
_WIDTH = 128


class TwinQ(nn.Module):
    """Two Q networks. Each has a first layer in two halves, so that a state is read once for all of its chunks."""

    def __init__(self, features: int, chunk: int, bins: int) -> None:
        super().__init__()
        self.states = nn.ModuleList(nn.Linear(features, _WIDTH) for _ in range(2))
        self.chunks = nn.ModuleList(nn.Linear(chunk, _WIDTH) for _ in range(2))
        self.rests = nn.ModuleList(_rest(bins) for _ in range(2))

    def forward(self, features: Tensor, chunks: Tensor) -> Tensor:
        """Return values [2, B, N], for features [B, F] and scaled chunks [B, N, H, A]."""
        both = []
        for read_state, read_chunk, rest in zip(self.states, self.chunks, self.rests, strict=True):
            both.append(rest(read_state(features)[:, None] + read_chunk(chunks.flatten(2))))
        outputs = torch.stack(both)
        return outputs[..., 0] if outputs.shape[-1] == 1 else expectation(outputs, *_SUPPORT)


def _rest(bins: int) -> nn.Sequential:
    """The stored layers are numbered from 1."""
    layers = [nn.LayerNorm(_WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, bins)]
    return nn.Sequential(nn.Identity(), *layers)
