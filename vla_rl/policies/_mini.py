"""`mini`: a vision-language-action policy that is small enough to train on a CPU."""

from collections.abc import Sequence
from dataclasses import asdict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vla_rl._nn.text import DEFAULT_ENCODER, embed
from vla_rl.policies._base import Inputs
from vla_rl.policies._headed import Headed
from vla_rl.policies._heads import check_head, make_head
from vla_rl.types import LIBERO_ACTIONS, ActionSpec, Observation

SETTINGS = ("head", "horizon", "width", "text_encoder")  # that a user chooses; the rest follows from the scene
_TEXT_WIDTH, _VIEW_WIDTH = 32, 128


class Mini(Headed):
    """Camera images, an instruction and the arm's state in; a chunk of `horizon` actions out, all of which run.

    The vectors of `instructions` are stored with the weights, so those tasks run without the text encoder.
    """

    family = "mini"
    takes_tensors = True
    text_vectors: Tensor

    def __init__(
        self,
        instructions: Sequence[str],
        *,
        cameras: Sequence[str] = ("agentview", "wrist"),
        image_size: int = 64,
        head: str = "residual",
        horizon: int = 8,
        width: int = 256,
        text_encoder: str = DEFAULT_ENCODER,
        state_size: int = 8,
        action_spec: ActionSpec = LIBERO_ACTIONS,
        _text_vectors: Tensor | None = None,
    ) -> None:
        super().__init__()
        check_head(head, width, horizon)
        self.cameras, self.image_size, self.horizon, self.action_spec = tuple(cameras), image_size, horizon, action_spec
        self.config = {
            "instructions": list(instructions),
            "cameras": list(cameras),
            "image_size": image_size,
        }
        self.config |= {"head": head, "horizon": horizon, "width": width, "text_encoder": text_encoder}
        self.config |= {"state_size": state_size, "action_spec": asdict(action_spec)}
        self.instructions = tuple(instructions)
        self._text_encoder, self._known = text_encoder, {text: row for row, text in enumerate(instructions)}

        if _text_vectors is None:
            _text_vectors = torch.stack([embed(text_encoder, text) for text in instructions])
        self.register_buffer("text_vectors", _text_vectors)
        self._add_scaling(state_size)
        self.text = nn.Sequential(nn.Linear(_text_vectors.shape[1], _TEXT_WIDTH), nn.LayerNorm(_TEXT_WIDTH))
        self.views = nn.ModuleList(_ViewEncoder(image_size) for _ in cameras)
        self.arm = nn.Sequential(nn.Linear(state_size, _VIEW_WIDTH), nn.GELU())
        self.trunk = nn.Sequential(
            nn.Linear((len(cameras) + 1) * _VIEW_WIDTH + _TEXT_WIDTH, width),
            nn.GELU(),
            nn.Linear(width, width),
            nn.GELU(),
            nn.LayerNorm(width),
        )
        self.head = make_head(head, width, horizon, action_spec.size)

    def prepare_inputs(self, obs: Observation) -> Inputs:
        self._check_state(obs, self.config["state_size"])
        stored = self.text_vectors.cpu()
        text = [
            stored[self._known[text]] if text in self._known else embed(self._text_encoder, text)
            for text in obs.instruction
        ]
        return {camera: obs.images[camera] for camera in self.cameras} | {
            "state": obs.state,
            "text": torch.stack(text).numpy(),
        }

    def _encode(self, inputs: Inputs) -> Tensor:
        text = self.text(self.on_device(inputs["text"]))
        views = [
            view(self.on_device(inputs[camera]), text) for camera, view in zip(self.cameras, self.views, strict=True)
        ]
        arm = self.arm(self._scaled_state(inputs))
        return self.trunk(torch.cat([*views, arm, text], -1))


class _ViewEncoder(nn.Module):
    """Three convolutions. The instruction scales and shifts the middle one's channels (FiLM)."""

    def __init__(self, image_size: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, 32, 4, stride=4)
        self.middle = nn.Conv2d(32, 48, 3, stride=2, padding=1)
        self.film = nn.Linear(_TEXT_WIDTH, 2 * 48)
        self.last = nn.Conv2d(48, 48, 3, stride=2, padding=1)
        cells = ((image_size // 4 + 3) // 4) ** 2
        self.out = nn.Sequential(nn.Flatten(), nn.Linear(48 * cells, _VIEW_WIDTH), nn.LayerNorm(_VIEW_WIDTH))

    def forward(self, images: Tensor, text: Tensor) -> Tensor:
        """`images` is [B, h, w, 3], from 0 to 255."""
        x = self.middle(F.relu(self.patches(images.permute(0, 3, 1, 2) / 64 - 2)))
        gain, bias = 0.1 * self.film(text).unflatten(1, (2, -1, 1, 1)).transpose(0, 1)
        return self.out(F.relu(self.last(F.relu(x * (1 + gain) + bias))))
