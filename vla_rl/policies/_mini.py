"""`mini`: a vision-language-action policy that is small enough to train on a CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._nn.pair_head import WIDTH as PAIR_WIDTH
from vla_rl._nn.pair_head import PairHead
from vla_rl._nn.text import embed
from vla_rl._settings.fields import checked, rules
from vla_rl._settings.policies import MiniSettings
from vla_rl._support.errors import UserError
from vla_rl.policies._base import Inputs
from vla_rl.policies._headed import Headed
from vla_rl.policies._heads import GaussianHead, make_head
from vla_rl.policies._mini_layers import (
    PRIVILEGED_SIZE,
    VIEW_WIDTH,
    FourierFeatures,
    RelativeTrunk,
    ResidualTrunk,
    ViewEncoder,
    separating_projection,
)
from vla_rl.types import LIBERO_ACTIONS, ActionSpec, Observation, on_host

SETTINGS = tuple(rules(MiniSettings))  # the keys that a user chooses; the rest follows from the scene
_TEXT_WIDTH = 32
_DEEP_TEXT_WIDTH = 48
_TEXT_NOISE = 0.01  # on each number of an instruction's vector, while `network=deep` is cloned: for other wordings
_PRIVILEGED_TEXT_WIDTH = 16
_RELATION_NOISE = 0.05  # while `network=privileged` is cloned: a few demonstrations are soon known by heart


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
        network: str = MiniSettings.network,
        critic: bool = MiniSettings.critic,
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
        self._is_deep = network == "deep"
        self.needs_simulator = network == "privileged"
        if network != "plain":
            self.config["network"] = network
        self._text_rows = {text: row for row, text in enumerate(instructions)}

        if _text_vectors is None:
            _text_vectors = torch.stack([embed(text_encoder, text) for text in instructions])
        self.register_buffer("text_vectors", _text_vectors)
        self._add_scaling(state_size)
        if self._is_deep:
            self._add_deep_layers(state_size, width)
        elif self.needs_simulator:
            self._add_privileged_layers(width)
        else:
            self._add_plain_layers(state_size, width)
        self.head = make_head(head, width, horizon, action_spec.size)
        if deviation is not None:  # it is stored with the weights, so a checkpoint keeps its own
            if not isinstance(self.head, GaussianHead):
                raise UserError(f"policy.deviation does not apply to head={head}. Use algorithm.temperature.")
            self.head.set_deviation(deviation)
        self.pair_head: PairHead | None = None
        if critic:
            self._add_critic_layers()

    def prepare_inputs(self, obs: Observation) -> Inputs:
        """Return each camera's frames, the state, and the instruction's vector."""
        self._check_state(obs, self.config["state_size"])
        if self.needs_simulator:
            return {"relations": self._relations(obs), "text": self._embed(obs.instruction)}
        frames = {camera: obs.images[camera] for camera in self.cameras}
        return {**frames, "state": obs.state, "text": self._embed(obs.instruction)}

    def frame_vectors(self, images: dict[str, np.ndarray], instructions: Sequence[str]) -> Tensor:
        """Return what `pair_head` compares, [B, PAIR_WIDTH]. A video has no state, so the arm's is not read."""
        views, text = self._read_views({**images, "text": self._embed(instructions)})
        return self.pair_reader(torch.cat([*views, text], -1))

    def rl_parameters(self) -> Iterator[nn.Parameter]:
        """Yield the weights that RL may change. The critic's own are not among them."""
        judging = {*self.pair_reader.parameters(), *self.pair_head.parameters()} if self.pair_head else set()
        return (parameter for parameter in super().rl_parameters() if parameter not in judging)

    def _embed(self, instructions: Sequence[str]) -> np.ndarray:
        stored = self.text_vectors.cpu()
        vectors = [
            stored[self._text_rows[text]] if text in self._text_rows else embed(self.config["text_encoder"], text)
            for text in instructions
        ]
        return torch.stack(vectors).numpy()

    def _relations(self, obs: Observation) -> np.ndarray:
        if np.shape(obs.info.get("privileged", ()))[1:] != (PRIVILEGED_SIZE,):
            raise UserError(
                "policy.network=privileged reads LIBERO's true state, and these data or this environment have none. "
                "Clone it from a new run of `vla-rl demos`, and run it in LIBERO."
            )
        privileged = torch.as_tensor(obs.info["privileged"])
        return on_host(RelativeTrunk.relations(torch.as_tensor(on_host(obs.state)), privileged))

    def _read_views(self, inputs: Inputs) -> tuple[list[Tensor], Tensor]:
        text = self.text(self.on_device(inputs["text"]))
        views = [
            encoder(self.on_device(inputs[camera]), text)
            for camera, encoder in zip(self.cameras, self.views, strict=True)
        ]
        return views, text

    def _encode(self, inputs: Inputs) -> Tensor:
        views, text = self._read_views(inputs)
        if self.needs_simulator:
            return self.trunk(self.on_device(inputs["relations"]), text)
        arm = self.arm(self._scaled_state(inputs))
        if self._is_deep:
            return self.trunk(views, arm, text)
        return self.trunk(torch.cat([*views, arm, text], -1))

    def _imitation_loss(self, inputs: Inputs, actions: np.ndarray, during_rl: bool = False) -> Tensor:
        if self._is_deep and not during_rl:
            text = self.on_device(inputs["text"])
            inputs = inputs | {"text": text + _TEXT_NOISE * torch.randn_like(text)}
        if self.needs_simulator and not during_rl:
            relations = self.on_device(inputs["relations"])
            inputs = inputs | {"relations": relations + _RELATION_NOISE * torch.randn_like(relations)}
        return super()._imitation_loss(inputs, actions, during_rl)

    def _add_critic_layers(self) -> None:
        if not self.cameras:
            raise UserError("policy.critic needs a camera. Leave it out.")
        self.config["critic"] = True
        inputs = len(self.cameras) * VIEW_WIDTH + (_DEEP_TEXT_WIDTH if self._is_deep else _TEXT_WIDTH)
        self.pair_reader = nn.Sequential(nn.Linear(inputs, PAIR_WIDTH), nn.GELU())
        self.pair_head = PairHead(few_shot=False)

    def _add_plain_layers(self, state_size: int, width: int) -> None:
        self.text: nn.Module = nn.Sequential(
            nn.Linear(self.text_vectors.shape[1], _TEXT_WIDTH), nn.LayerNorm(_TEXT_WIDTH)
        )
        self.views = nn.ModuleList(ViewEncoder(self.image_size, _TEXT_WIDTH, 32, 48) for _ in self.cameras)
        self.arm: nn.Module = nn.Sequential(nn.Linear(state_size, VIEW_WIDTH), nn.GELU())
        self.trunk: nn.Module = nn.Sequential(
            nn.Linear((len(self.cameras) + 1) * VIEW_WIDTH + _TEXT_WIDTH, width),
            nn.GELU(),
            nn.Linear(width, width),
            nn.GELU(),
            nn.LayerNorm(width),
        )

    def _add_deep_layers(self, state_size: int, width: int) -> None:
        if not self.cameras:
            raise UserError("policy.network=deep needs a camera. Leave it out.")
        projection = separating_projection(self.text_vectors, _DEEP_TEXT_WIDTH)
        self.text = nn.Sequential(projection, nn.LayerNorm(_DEEP_TEXT_WIDTH))
        self.views = nn.ModuleList(ViewEncoder(self.image_size, _DEEP_TEXT_WIDTH, 24, 64) for _ in self.cameras)
        self.arm = FourierFeatures(state_size, width)
        self.trunk = ResidualTrunk(len(self.cameras), _DEEP_TEXT_WIDTH, width)

    def _add_privileged_layers(self, width: int) -> None:
        if self.cameras or self.action_spec != LIBERO_ACTIONS:
            raise UserError("policy.network=privileged is for LIBERO, and reads no camera. Leave out one of those.")
        projection = separating_projection(self.text_vectors, _PRIVILEGED_TEXT_WIDTH)
        projection.weight.data /= _PRIVILEGED_TEXT_WIDTH**0.5  # short codes, so that the tasks share what they can
        self.text = projection.requires_grad_(False)
        self.views = nn.ModuleList()
        self.trunk = RelativeTrunk(_PRIVILEGED_TEXT_WIDTH, width)
