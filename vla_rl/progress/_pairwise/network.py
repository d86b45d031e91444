"""The pairwise model's usual reader, which turns each frame into a vector for the `PairHead`.

Shapes: B clips, T frames, V cameras, C channels of the encoder.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vla_rl._nn.pair_head import WIDTH
from vla_rl._nn.text import embed
from vla_rl.progress._encoders import Encoder

PreparedViews = dict[int, Tensor]  # a reader's prepared frames for some of the cameras, by the camera's number

_TEXT_WIDTH = 32
_CELL_WIDTH = 16
_POOLED_WIDTH = 64
_CELL_DROPOUT = 0.1
_CHANNEL_DROPOUT = 0.1
_CALIBRATION_CLIPS = 64


class GridReader(nn.Module):
    """A frozen encoder's feature maps, read by a small network for each camera that the instruction modulates."""

    clips_per_step = 8
    frames_per_clip = 6  # in a training step
    frames_per_pass = 64  # when scoring
    learning_rate = 1e-3

    feature_scaling: Tensor  # [V, 2, C]: mean and standard deviation
    text_vectors: Tensor  # a row for each instruction that it was fitted on

    def __init__(
        self,
        encoder: Encoder,
        cameras: int,
        instructions: Sequence[str],
        text_encoder: str,
        text_vectors: Tensor | None = None,
    ) -> None:
        super().__init__()
        self._encoder = encoder
        self._text_encoder = text_encoder
        self._instruction_rows = {text: row for row, text in enumerate(instructions)}
        _, channels, side, _ = encoder.feature_maps(np.zeros((1, 16, 16, 3), np.uint8)).shape
        if text_vectors is None:
            text_vectors = _embed_instructions(text_encoder, instructions)
        self.register_buffer("text_vectors", text_vectors)
        self.register_buffer("feature_scaling", torch.ones(cameras, 2, channels))
        self.text = nn.Linear(self.text_vectors.shape[1], _TEXT_WIDTH)
        self.views = nn.ModuleList(_CameraNetwork(channels, side * side) for _ in range(cameras))
        self.film = nn.Linear(_TEXT_WIDTH, 2 * WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)

    def prepare(self, frames: np.ndarray) -> Tensor:
        """Return what no trained weight affects, for one camera's frames: float16 features [T, cells, C]."""
        return self._encoder.feature_maps(frames).flatten(2).mT.half().contiguous()

    def calibrate(self, clips: Sequence[PreparedViews]) -> None:
        """Set each camera's feature scaling from every third frame of the first clips."""
        for camera, scaling in enumerate(self.feature_scaling):
            samples = [clip[camera][::3].flatten(0, 1).float() for clip in clips[:_CALIBRATION_CLIPS] if camera in clip]
            if samples:
                std, mean = torch.std_mean(torch.cat(samples), 0)
                # The floor keeps a channel that is quiet in these clips from being magnified in others.
                scaling[:] = torch.stack([mean, std + 0.2 * std.mean() + 1e-6])

    def forward(self, clips: Sequence[PreparedViews], instructions: Sequence[str]) -> Tensor:
        """Return vectors [B, T, WIDTH], from the mean over the cameras that each clip has."""
        text = torch.stack([self._text_vector(instruction) for instruction in instructions])
        text = F.gelu(self.text(text))
        frames = len(next(iter(clips[0].values())))
        vectors = text.new_zeros(len(clips), frames, WIDTH)
        for camera, network in enumerate(self.views):
            rows = [row for row, clip in enumerate(clips) if camera in clip]
            if not rows:
                continue
            mean, std = self.feature_scaling[camera]
            features = torch.stack([clips[row][camera] for row in rows]).float().sub_(mean).div_(std)
            camera_counts = text.new_tensor([len(clips[row]) for row in rows])
            vectors[rows] += network(features, text[rows]) / camera_counts[:, None, None]
        scale, shift = self.film(text)[:, None].chunk(2, -1)
        return vectors + self.mix(F.gelu(vectors * (1 + scale) + shift))

    def _text_vector(self, instruction: str) -> Tensor:
        """Standardised over the fitted instructions, which may differ in a single word."""
        fitted = self.text_vectors
        if len(fitted) == 1:
            return fitted[0]
        if instruction in self._instruction_rows:
            vector = fitted[self._instruction_rows[instruction]]
        else:
            vector = embed(self._text_encoder, instruction).to(fitted)
        return (vector - fitted.mean(0)) / fitted.std(0).norm().clamp(min=1e-3) * 8


class _CameraNetwork(nn.Module):
    """One path keeps where things are. The other counts what is there, wherever it is."""

    def __init__(self, channels: int, cells: int) -> None:
        super().__init__()
        self.cells = nn.Linear(channels, _POOLED_WIDTH)
        self.film = nn.Linear(_TEXT_WIDTH, 2 * _POOLED_WIDTH)
        self.placed = nn.Linear(cells * _CELL_WIDTH, WIDTH)
        self.pooled = nn.Linear(_POOLED_WIDTH, WIDTH)

    def forward(self, features: Tensor, text: Tensor) -> Tensor:
        """Return [B, T, WIDTH], for features [B, T, cells, C] and a text vector for each clip."""
        if self.training:
            clips, frames, cells, channels = features.shape
            features = features * F.dropout(features.new_ones(clips, frames, cells, 1), _CELL_DROPOUT)
            features = features * F.dropout(features.new_ones(clips, 1, 1, channels), _CHANNEL_DROPOUT)
        scale, shift = self.film(text)[:, None, None].chunk(2, -1)
        hidden = F.relu(self.cells(features) * (1 + scale) + shift)
        return self.placed(hidden[..., :_CELL_WIDTH].flatten(2)) + self.pooled(hidden.mean(2))


def _embed_instructions(text_encoder: str, instructions: Sequence[str]) -> Tensor:
    if len(instructions) <= 1:  # there is nothing to tell apart, so any wording is taken for that task
        return torch.zeros(1, 1)
    return torch.stack([embed(text_encoder, text) for text in instructions])
