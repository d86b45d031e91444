"""`mini`: a vision-language-action policy that is small enough to train on a CPU."""

from collections.abc import Sequence
from dataclasses import asdict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vla_rl._nn.text import embed
from vla_rl._settings.fields import checked, rules
from vla_rl._settings.policies import MiniSettings
from vla_rl._support.errors import UserError
from vla_rl.policies._base import Inputs
from vla_rl.policies._headed import Headed
from vla_rl.policies._heads import GaussianHead, make_head
from vla_rl.types import LIBERO_ACTIONS, ActionSpec, Observation

SETTINGS = tuple(rules(MiniSettings))  # the keys that a user chooses; the rest follows from the scene
_TEXT_WIDTH = 32
_VIEW_WIDTH = 128  # of each camera's features, and of the arm's
_CHANNELS = 48


class Mini(Headed):
    """Camera images, an instruction and the arm's state in; a chunk of `horizon` actions out, all of which run.

    The vectors of `instructions` are stored with the weights, so those tasks run without the text encoder.
    """

    family = "mini"
    takes_tensors = True
    text_vectors: Tensor

    @checked(MiniSettings)
    def __init__(
        self,
        instructions: Sequence[str],
        *,
        cameras: Sequence[str] = ("agentview", "wrist"),
        image_size: int = 64,
        head: str = MiniSettings.head,
        horizon: int = MiniSettings.horizon,
        width: int = MiniSettings.width,
        text_encoder: str = MiniSettings.text_encoder,
        deviation: float | None = None,
        state_size: int = 8,
        action_spec: ActionSpec = LIBERO_ACTIONS,
        _text_vectors: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.instructions = tuple(instructions)
        self.cameras = tuple(cameras)
        self.image_size = image_size
        self.horizon = horizon
        self.action_spec = action_spec
        self.config = {
            "instructions": list(instructions),
            "cameras": list(cameras),
            "image_size": image_size,
            "head": head,
            "horizon": horizon,
            "width": width,
            "text_encoder": str(text_encoder),
            "state_size": state_size,
            "action_spec": asdict(action_spec),
        }
        self._text_rows = {text: row for row, text in enumerate(instructions)}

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
        if deviation is not None:  # it is stored with the weights, so a checkpoint keeps its own
            if not isinstance(self.head, GaussianHead):
                raise UserError(f"policy.deviation does not apply to head={head}. Use algorithm.temperature.")
            self.head.set_deviation(deviation)

    def prepare_inputs(self, obs: Observation) -> Inputs:
        """Return each camera's frames, the state, and the instruction's vector."""
        self._check_state(obs, self.config["state_size"])
        stored = self.text_vectors.cpu()
        vectors = [
            stored[self._text_rows[text]] if text in self._text_rows else embed(self.config["text_encoder"], text)
            for text in obs.instruction
        ]
        frames = {camera: obs.images[camera] for camera in self.cameras}
        return {**frames, "state": obs.state, "text": torch.stack(vectors).numpy()}

    def _encode(self, inputs: Inputs) -> Tensor:
        text = self.text(self.on_device(inputs["text"]))
        views = [
            encoder(self.on_device(inputs[camera]), text)
            for camera, encoder in zip(self.cameras, self.views, strict=True)
        ]
        arm = self.arm(self._scaled_state(inputs))
        return self.trunk(torch.cat([*views, arm, text], -1))


class _ViewEncoder(nn.Module):
    """Three convolutions. The instruction scales and shifts the middle one's channels (FiLM)."""

    def __init__(self, image_size: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, 32, 4, stride=4)
        self.middle = nn.Conv2d(32, _CHANNELS, 3, stride=2, padding=1)
        self.film = nn.Linear(_TEXT_WIDTH, 2 * _CHANNELS)
        self.last = nn.Conv2d(_CHANNELS, _CHANNELS, 3, stride=2, padding=1)
        side = (image_size // 4 + 3) // 4  # of the last feature map
        self.out = nn.Sequential(nn.Flatten(), nn.Linear(_CHANNELS * side**2, _VIEW_WIDTH), nn.LayerNorm(_VIEW_WIDTH))

    def forward(self, images: Tensor, text: Tensor) -> Tensor:
        """Return a vector for each of `images` [B, h, w, 3], whose values go from 0 to 255."""
        pixels = images.permute(0, 3, 1, 2) / 64 - 2  # from -2 to 2
        x = self.middle(F.relu(self.patches(pixels)))
        scale, shift = 0.1 * self.film(text).unflatten(1, (2, -1, 1, 1)).transpose(0, 1)
        x = F.relu(x * (1 + scale) + shift)
        return self.out(F.relu(self.last(x)))
