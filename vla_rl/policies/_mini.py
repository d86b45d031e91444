"""`mini`: a vision-language-action policy that is small enough to train on a CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vla_rl._errors import check_choice, check_count
from vla_rl.policies._heads import HEADS
from vla_rl.policies._text import DEFAULT_ENCODER, embed
from vla_rl.types import LIBERO_ACTIONS, ActionSpec, Observation, Sample, Score

_TEXT_WIDTH, _VIEW_WIDTH = 32, 128
_MIN_STATE_SPREAD, _MIN_ACTION_SPREAD = 0.01, 0.05  # a number that the data hold still must not be blown up


class Mini(nn.Module):
    """Camera images, an instruction and the arm's state in; a chunk of `horizon` actions out, all of which run.

    The vectors of `instructions` are stored with the weights, so those tasks run without the text encoder.
    """

    text_vectors: Tensor
    state_scaling: Tensor  # [2, S]: centre and spread
    action_scaling: Tensor  # [2, A]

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
        check_choice("head", head, HEADS)
        check_count("horizon", horizon, 1, 64)
        check_count("width", width, 8, 4096)
        self.cameras, self.image_size, self.horizon, self.action_spec = tuple(cameras), image_size, horizon, action_spec
        self.temperature = 1.0
        self.trained_on: dict[str, Any] = {}  # the environment's tasks, shift and perturb
        self._config: dict[str, Any] = {
            "instructions": list(instructions),
            "cameras": list(cameras),
            "image_size": image_size,
        }
        self._config |= {"head": head, "horizon": horizon, "width": width, "text_encoder": text_encoder}
        self._config |= {"state_size": state_size, "action_spec": asdict(action_spec)}
        self._text_encoder, self._known = text_encoder, {text: row for row, text in enumerate(instructions)}

        if _text_vectors is None:
            _text_vectors = torch.stack([embed(text_encoder, text) for text in instructions])
        self.register_buffer("text_vectors", _text_vectors)
        for name, size in (("state_scaling", state_size), ("action_scaling", action_spec.size)):
            self.register_buffer(name, torch.stack([torch.zeros(size), torch.ones(size)]))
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
        self.head = HEADS[head](width, horizon, action_spec.size)

    @torch.no_grad()
    def sample(self, obs: Observation, greedy: bool) -> Sample:
        inputs = self._inputs(obs)
        features = self._features(inputs)
        scaled, choice = (x[:, 0] for x in self.head.draw(features, None if greedy else obs.keys, self.temperature))
        actions = self._unscaled(scaled)
        if greedy:
            return Sample(actions)
        # A frozen backbone's features are computed once, here, and the images need not be kept.
        trace = {"features": features.cpu().numpy()} if self.head.freezes_backbone else inputs
        log_prob = self.head.score(features, choice, self.temperature).log_prob
        return Sample(actions, trace | {"choice": choice.cpu().numpy()}, log_prob.cpu().numpy())

    @torch.no_grad()
    def candidates(self, obs: Observation, count: int) -> np.ndarray:
        """[B, count, H, A], from one pass of the backbone. The first is the chunk that `sample` draws."""
        return self._draw(self._features(self._inputs(obs)), obs.keys, count)

    def score(self, trace: dict[str, np.ndarray]) -> Score:
        features = self._tensor(trace["features"]) if "features" in trace else self._features(trace)
        return self.head.score(features, self._tensor(trace["choice"]), self.temperature)

    def rl_parameters(self) -> Iterator[nn.Parameter]:
        trained = ("head.offset", "head.log_deviation") if self.head.freezes_backbone else ""
        return (parameter for name, parameter in self.named_parameters() if name.startswith(trained))

    def _imitation_loss(self, obs: Observation, actions: np.ndarray, during_rl: bool = False) -> Tensor:
        """[B, H, A], for demonstrated `actions` of that shape."""
        scaled = (self._tensor(actions) - self.action_scaling[0]) / self.action_scaling[1]
        offset_only = during_rl and self.head.freezes_backbone
        with torch.set_grad_enabled(not offset_only):
            features = self._features(self._inputs(obs))
        loss = self.head.offset_loss if offset_only else self.head.imitation_loss
        return loss(features, scaled.clamp(-1, 1))  # type: ignore[operator]

    def _draw(self, features: Tensor, keys: np.ndarray, count: int) -> np.ndarray:
        return self._unscaled(self.head.draw(features, keys, self.temperature, count)[0])

    def _unscaled(self, scaled: Tensor) -> np.ndarray:
        return (self.action_scaling[0] + self.action_scaling[1] * scaled).cpu().numpy()

    def _fit_scaling(self, states: np.ndarray, actions: np.ndarray) -> None:
        low, high = actions.min(0), actions.max(0)
        self.state_scaling[:] = self._tensor(np.stack([states.mean(0), states.std(0).clip(_MIN_STATE_SPREAD)]))
        self.action_scaling[:] = self._tensor(np.stack([(low + high) / 2, ((high - low) / 2).clip(_MIN_ACTION_SPREAD)]))

    def _inputs(self, obs: Observation) -> dict[str, np.ndarray]:
        stored = self.text_vectors.cpu()
        text = [
            stored[self._known[text]] if text in self._known else embed(self._text_encoder, text)
            for text in obs.instruction
        ]
        return {camera: obs.images[camera] for camera in self.cameras} | {
            "state": obs.state,
            "text": torch.stack(text).numpy(),
        }

    def _features(self, inputs: dict[str, np.ndarray]) -> Tensor:
        text = self.text(self._tensor(inputs["text"]))
        views = [
            view(self._tensor(inputs[camera]), text) for camera, view in zip(self.cameras, self.views, strict=True)
        ]
        arm = self.arm((self._tensor(inputs["state"]) - self.state_scaling[0]) / self.state_scaling[1])
        return self.trunk(torch.cat([*views, arm, text], -1))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.text_vectors.device)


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
