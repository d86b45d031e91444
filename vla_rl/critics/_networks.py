"""The small networks of a critic. Each gives a plain number, or with several bins a histogram of returns."""

import torch
from torch import Tensor, nn

from vla_rl._nn.hl_gauss import expectation

SUPPORT = (-1.05, 0.05)  # returns are scaled so that never succeeding is -1; histograms need room at the edges
_WIDTH = 128


def mlp(features: int, bins: int) -> nn.Sequential:
    """Return a network from [..., features] to [..., bins]."""
    return nn.Sequential(
        nn.Linear(features, _WIDTH),
        nn.LayerNorm(_WIDTH),
        nn.ReLU(),
        nn.Linear(_WIDTH, _WIDTH),
        nn.ReLU(),
        nn.Linear(_WIDTH, bins),
    )


def to_values(outputs: Tensor) -> Tensor:
    """Return the values [...] that a network's outputs [..., bins] stand for."""
    return outputs[..., 0] if outputs.shape[-1] == 1 else expectation(outputs, *SUPPORT)


class TwinQ(nn.Module):
    """Two Q networks. Each has a first layer in two halves, so that a state is read once for all of its chunks."""

    def __init__(self, features: int, chunk: int, bins: int) -> None:
        super().__init__()
        self.states = nn.ModuleList(nn.Linear(features, _WIDTH) for _ in range(2))
        self.chunks = nn.ModuleList(nn.Linear(chunk, _WIDTH) for _ in range(2))
        self.rests = nn.ModuleList(mlp(_WIDTH, bins)[1:] for _ in range(2))  # type: ignore[index]

    def forward(self, features: Tensor, chunks: Tensor) -> Tensor:
        """Return outputs [2, B, N, bins], for features [B, F] and scaled chunks [B, N, H, A]."""
        outputs = []
        for read_state, read_chunk, rest in zip(self.states, self.chunks, self.rests, strict=True):
            outputs.append(rest(read_state(features)[:, None] + read_chunk(chunks.flatten(2))))
        return torch.stack(outputs)

    def of_taken(self, features: Tensor, chunks: Tensor) -> Tensor:
        """Return outputs [2, B, bins], for one chunk [B, H, A] in each state."""
        return self(features, chunks[:, None])[:, :, 0]

    def lower(self, features: Tensor, chunks: Tensor) -> Tensor:
        """Return the lower of the two networks' values, [B, N]."""
        return to_values(self(features, chunks)).amin(0)
