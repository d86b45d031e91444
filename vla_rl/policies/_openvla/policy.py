"""OpenVLA's four variants as one policy. A choice is [H, A]: action tokens, or the L1 head's numbers plus noise.

Shapes: B rows, H actions in a chunk, A numbers in an action, T tokens in a sequence, D the language model's width.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal

from vla_rl._nn.noise import Keys, noise
from vla_rl._settings.policies import OpenVLASettings
from vla_rl._support.errors import UserError
from vla_rl._support.precision import full_precision
from vla_rl.policies._base import Draw, Inputs
from vla_rl.policies._embodiment import Embodiment
from vla_rl.policies._openvla import files, frames, prompts, units
from vla_rl.policies._openvla.network import build_backbone, l1_head, shapes_of
from vla_rl.policies._openvla.recipe import Recipe
from vla_rl.policies._openvla.towers import mlp
from vla_rl.policies._openvla.units import ACTION_SIZE, BINS, STATE_SIZE, Bounds
from vla_rl.policies._openvla.weights import Weights
from vla_rl.policies._pretrained import Pretrained
from vla_rl.policies._source import Source
from vla_rl.types import LIBERO_ACTIONS, ActionSpec, Observation, Score, on_host

_CHUNK = 8  # actions, for every variant but the causal one
_FIRST_DEVIATION = 0.1  # of the Gaussian around the L1 head, where the data span -1 to 1


class _Prefix(NamedTuple):
    """What comes before the actions: BOS, patches, state, padding and text. All rows end together."""

    embeddings: Tensor  # [B, T, D]
    mask: Tensor  # [B, T]: false for padding


class _Drawn(NamedTuple):
    choice: Tensor  # [B, count, H, A]
    outputs: Tensor  # the head's, for the first of each row's draws
    hidden: Tensor  # [B, H, A, D], from which those came


class OpenVLA(Pretrained):
    """Two vision towers and Llama 2, which gives action tokens or feeds an L1 head. See docs/openvla.md."""

    family = "openvla"
    image_size = 256
    fits_other_robots = True

    def __init__(
        self,
        source: Source,
        device: torch.device,
        dtype: torch.dtype | None,
        *,
        variant: str | None = OpenVLASettings.variant,
        statistics: str | None = OpenVLASettings.statistics,
        libero: bool | None = OpenVLASettings.libero,
        cameras: list[str] | None = None,
        crop: bool | None = OpenVLASettings.crop,
        adapter: bool | None = OpenVLASettings.adapter,
        freeze_backbone: bool = OpenVLASettings.freeze_backbone,
        _robot: Embodiment | None = None,
    ) -> None:
        super().__init__(source, _robot)
        given = OpenVLASettings(
            variant=variant,
            statistics=statistics,
            libero=libero,
            cameras=cameras,
            crop=crop,
            adapter=adapter,
            freeze_backbone=freeze_backbone,
        )
        config = source.json("config.json")
        recipe = Recipe(source, config, given, _robot)
        self._recipe = recipe
        self._frozen = freeze_backbone
        self._causal = recipe.variant in (None, "openvla")  # it draws token by token
        self._has_l1_head = recipe.variant == "oft"

        self.resolved_settings = recipe.settings
        self.cameras = tuple(recipe.cameras)
        self.horizon = 1 if self._causal else _CHUNK
        self.action_spec = LIBERO_ACTIONS if recipe.libero else _foreign_actions(recipe.key)
        if _robot:
            self.action_spec = _robot.action_spec
        self._state_size = _robot.state_size if _robot else STATE_SIZE
        if recipe.suites:
            self.trained_on = {"tasks": recipe.suites}

        with torch.device("meta"):
            self._build(config)
        dtype = dtype or _usual_dtype(config, device)
        if device.type == "meta":
            self.to(device, dtype)
            # From the hub, side files would have to be fetched. Another robot's have sizes of their own.
            if not source.on_hub and (recipe.libero or not recipe.key):
                self._weights.side_tensors()
        elif recipe.unsettled:
            raise UserError(recipe.unsettled[0])
        else:
            self._load(device, dtype)
        self.eval()

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        """Return whether this config.json is an OpenVLA's."""
        return config.get("model_type") == "openvla"

    @property
    def encodes_once(self) -> bool:
        """Whether cloning keeps hidden states. The causal variant's depend on the tokens that are drawn."""
        return self._frozen and not self._causal

    def prepare_inputs(self, obs: Observation) -> Inputs:
        """Return frames uint8 [B, views, 224, 224, 3], text and state; or with a frozen backbone, its hidden states."""
        for camera in self.cameras:
            if camera not in obs.images:
                raise UserError(f"The policy needs the camera {camera}. Supply it, or rename it with policy.cameras=.")
        views = [self._prepare_frames(obs.images[camera]) for camera in self.cameras]
        inputs: Inputs = {"frames": torch.stack(views, 1), "text": np.array(obs.instruction)}
        if self.proprio_projector:
            self._check_state(obs, self._state_size)
            inputs["state"] = self._state_bounds.scale(obs.state).astype(np.float32)
        if self.encodes_once:
            with torch.no_grad():
                return {"hidden": on_host(self._hidden(inputs).float())}
        return inputs

    def draw_chunks(self, inputs: Inputs, keys: np.ndarray, count: int, greedy: bool) -> Draw:
        """Draw `count` chunks for each row, with noise from that row's key."""
        draw = self._draw_token_by_token if self._causal else self._draw_at_once
        choice, outputs, hidden = draw(inputs, None if greedy else keys, count)
        scaled = on_host(choice) if self._has_l1_head else units.from_tokens(on_host(choice))
        actions = self._action_bounds.unscale(scaled)
        if self._recipe.libero:
            actions = units.to_libero(actions)
        log_prob = self._distribution(outputs).log_prob(choice[:, 0])
        kept = {"hidden": hidden.float()} if self._frozen else None  # scoring then needs the head alone
        return Draw(actions.astype(np.float32), choice, log_prob, self._pooled(hidden), kept)

    @torch.no_grad()
    def features(self, obs: Observation) -> np.ndarray:
        """Return [B, D]: the hidden states from which actions are read, as far as they depend on no draw."""
        with self._acting():
            inputs = self.prepare_inputs(obs)
            tokens = self.on_device(np.zeros((len(obs.instruction), 1, self.action_spec.size), np.int64))  # any will do
            return on_host(self._pooled(self._hidden(inputs, tokens)))

    def repeated_layers(self) -> list[nn.Module]:
        """Return the towers' blocks and Llama's layers."""
        blocks = [block for tower in self.backbone.towers for block in tower.blocks]
        return [*blocks, *self.backbone.llama.layers]

    def check_tasks(self, tasks: list[str]) -> None:
        """Refuse tasks that its statistics are not for."""
        self._recipe.check_tasks(tasks)

    def conventions(self) -> dict[str, Any]:
        """Return, for people, how it reads frames, state and text, and what its numbers mean."""
        recipe = self._recipe
        steps = ["mirrored"] if recipe.libero else []
        steps.append("bicubic to 224 px" if recipe.variant == "rlinf" else "JPEG, Lanczos-3 to 224 px")
        if recipe.crop:
            steps.append("centre crop of 90% of the area")
        head = "an L1 head" if self._has_l1_head else f"{BINS} tokens"
        conventions: dict[str, Any] = {
            "variant": recipe.variant or "open",
            "statistics": recipe.key or "open",
            "frames": ", ".join(steps),
            "prompt": repr(prompts.TEMPLATE.format("{instruction, in lower case}")),
            "state": "q01 to q99 is -1 to 1" if self.proprio_projector else "not read",
            "outputs": f"{head}; -1 to 1 is q01 to q99",
        }
        if not self.robot:
            conventions["gripper"] = "0 closed, 1 open" + ", sent as -sign(2g - 1)" * recipe.libero
        if recipe.unsettled:
            conventions["open"] = recipe.unsettled
        return conventions

    @contextmanager
    def _acting(self) -> Iterator[None]:
        if not self.config["settings"]["lora"] or self._autocasts:
            with self.precision():
                yield
            return
        from vla_rl.policies._lora import packed

        with self.precision(), packed(self.backbone, self.backbone.layers_with_one_input()):
            yield

    def _use_training_precision(self) -> None:
        """Heads and adapters cast for themselves, so only a backbone that was trained in full needs autocast."""
        super()._use_training_precision()
        self._autocasts = self._mixed and self.backbone.llama.norm.weight.dtype == torch.float32

    def _backbone(self) -> list[nn.Module]:
        return [] if self._frozen else [self.backbone]

    def _heads(self) -> list[nn.Module]:
        heads = [self.action_head, self.spread]
        if self.proprio_projector and not self._frozen:  # its gradient comes through the backbone
            return [self.proprio_projector, *heads]
        return heads

    def _score(self, inputs: Inputs, choice: Tensor) -> Score:
        distribution = self._distribution(self._outputs(self._hidden(inputs, choice)))
        return Score(distribution.log_prob(choice), distribution.entropy())

    def _imitation_loss(self, inputs: Inputs, actions: np.ndarray, during_rl: bool = False) -> Tensor:
        scaled = self._action_bounds.scale(units.from_libero(actions) if self._recipe.libero else actions)
        if self._has_l1_head:
            predicted = self._outputs(self._hidden(inputs))
            return (predicted - self.on_device(scaled.astype(np.float32))).abs()
        tokens = self.on_device(units.to_tokens(scaled))
        logits = self._outputs(self._hidden(inputs, tokens))
        return -Categorical(logits=logits, validate_args=False).log_prob(tokens)

    def _export(self, folder: Path, changed: dict[str, Tensor]) -> None:
        self._weights.export(folder, changed)

    def _build(self, config: dict[str, Any]) -> None:
        self.backbone = build_backbone(self.source, config)
        width = self.backbone.width
        if self._has_l1_head:
            self.action_head = l1_head(width, self.action_spec.size)
            self.spread = nn.ParameterDict({"log_deviation": torch.empty(self.action_spec.size)})
        else:
            self.action_head = nn.Linear(width, BINS, bias=False)  # the action tokens' rows of Llama's own
            self.spread = nn.ParameterDict()
        # A new projector can learn only through the backbone.
        gets_projector = bool(self.robot) and self._has_l1_head and not self._frozen
        reads_state = gets_projector or "proprio_projector" in self._recipe.side_files
        self.proprio_projector = mlp(self._state_size, width, width) if reads_state else None

        side_shapes = {part: shapes_of(self.get_submodule(part)) for part in self._recipe.side_files}
        self._weights = Weights(self.source, self._recipe, self.backbone, side_shapes)
        stored = [self.backbone.stored_shapes, *side_shapes.values()]
        self.checkpoint_parameters = sum(math.prod(shape) for shapes in stored for shape in shapes.values())

    def _load(self, device: torch.device, dtype: torch.dtype) -> None:
        recipe = self._recipe
        self._action_bounds = Bounds.read(recipe.statistics, str(recipe.key), "action", self.action_spec.size)
        if self.proprio_projector:
            self._state_bounds = Bounds.read(recipe.statistics, str(recipe.key), "proprio", self._state_size)
        self._tokenizer = files.read_tokenizer(self.source, self.backbone.vocabulary)
        self._pixel_statistics = files.read_pixel_statistics(self.source)
        tensors = self._weights.read(device, dtype)
        if self._has_l1_head:
            tensors["spread.log_deviation"] = torch.full(
                (self.action_spec.size,), math.log(_FIRST_DEVIATION), device=device
            )
            if self.robot:
                tensors |= self._new_heads(device, dtype)
        self.load_state_dict(tensors, assign=True)
        self.to(device)

    def _new_heads(self, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        """OFT's head and projector have their robot's sizes, so another robot's start anew."""
        width = self.backbone.width
        tensors = l1_head(width, self.action_spec.size).state_dict(prefix="action_head.")
        if self.proprio_projector:
            tensors |= mlp(self._state_size, width, width).state_dict(prefix="proprio_projector.")
        return {name: tensor.to(device, dtype) for name, tensor in tensors.items()}

    def _prepare_frames(self, images: np.ndarray) -> Tensor:
        """LIBERO's own frames are upside down, and the authors reverse both axes. Of upright ones, that is a mirror."""
        if images.dtype != np.uint8:  # cloning augments them
            images = images.round().clip(0, 255).astype(np.uint8)
        return frames.prepare(
            images,
            next(self.parameters()).device,
            mirror=self._recipe.libero,
            through_jpeg=self._recipe.variant != "rlinf",
            crop=self._recipe.crop,
        )

    def _prefix(self, inputs: Inputs) -> _Prefix:
        ids = self.on_device(prompts.encode(self._tokenizer, inputs["text"]))
        text = self.backbone.embed_tokens(ids.clamp(min=0))
        views = self.on_device(inputs["frames"]).flatten(0, 1)
        patches = self.backbone.embed_images(views, self.on_device(self._pixel_statistics))
        scene = [patches.reshape(len(ids), -1, self.backbone.width).to(text.dtype)]
        if self.proprio_projector:
            state = _run_head(self.proprio_projector, self.on_device(inputs["state"]))
            scene.append(state[:, None].to(text.dtype))
        embeddings = torch.cat([text[:, :1], *scene, text[:, 1:]], 1)

        text_mask = ids[:, 1:] != prompts.PADDING
        before_text = embeddings.shape[1] - text_mask.shape[1]
        return _Prefix(embeddings, nn.functional.pad(text_mask, (before_text, 0), value=True))

    def _hidden(self, inputs: Inputs, tokens: Tensor | None = None) -> Tensor:
        """Return the states [B, H, A, D] from which actions are read. Only the causal variant needs its `tokens`."""
        if "hidden" in inputs:
            return self.on_device(inputs["hidden"])
        prefix = self._prefix(inputs)
        rows, prefix_length, width = prefix.embeddings.shape
        numbers = self.horizon * self.action_spec.size
        if self._causal and tokens is not None:
            suffix = self.backbone.embed_actions(tokens[:, 0, :-1])
        else:
            suffix = prefix.embeddings.new_zeros(rows, numbers, width)  # an empty slot for each number
            if self._recipe.variant != "rlinf":
                end = torch.full_like(prefix.mask[:, :1], prompts.EOS, dtype=torch.long)
                suffix = torch.cat([suffix, self.backbone.embed_tokens(end)], 1)
        sequence = torch.cat([prefix.embeddings, suffix], 1)
        states = self.backbone.read(sequence, _extended(prefix.mask, suffix.shape[1]), self._causal)
        # Each number is read one position before its own.
        return states.narrow(1, prefix_length - 1, numbers).unflatten(1, (self.horizon, self.action_spec.size))

    def _pooled(self, hidden: Tensor) -> Tensor:
        """Return [B, D]. Of the causal variant's states, only the first comes before any drawn token."""
        return hidden[:, 0, 0].float() if self._causal else hidden.mean((1, 2), dtype=torch.float32)

    def _outputs(self, hidden: Tensor) -> Tensor:
        """Return the L1 head's actions [B, H, A], or logits [..., BINS]."""
        return _run_head(self.action_head, hidden.flatten(-2) if self._has_l1_head else hidden).float()

    def _distribution(self, outputs: Tensor) -> Normal | Categorical:
        if self._has_l1_head:
            return Normal(outputs, self.spread["log_deviation"].exp() * self.temperature, validate_args=False)
        return Categorical(logits=outputs / self.temperature, validate_args=False)

    def _draw_at_once(self, inputs: Inputs, keys: Keys, count: int) -> _Drawn:
        hidden = self._hidden(inputs)
        outputs = self._outputs(hidden)
        if self._has_l1_head:
            deviation = self._distribution(outputs).stddev
            choice = outputs[:, None] + deviation[:, None] * noise(keys, "normal", outputs, count)
        else:
            choice = (outputs[:, None] / self.temperature + noise(keys, "gumbel", outputs, count)).argmax(-1)
        return _Drawn(choice, outputs, hidden)

    def _draw_token_by_token(self, inputs: Inputs, keys: Keys, count: int) -> _Drawn:
        """The prefix is read once, into a cache that each row's draws share."""
        from transformers import DynamicCache

        embeddings, mask = self._prefix(inputs)
        like = torch.empty(len(embeddings), self.action_spec.size, BINS, device=embeddings.device)
        gumbel = noise(keys, "gumbel", like, count)
        cache = DynamicCache()
        state = self.backbone.read(embeddings, mask, True, cache)[:, -1]
        if count > 1:
            cache.batch_repeat_interleave(count)
            state = state.repeat_interleave(count, 0)
            mask = mask.repeat_interleave(count, 0)

        states: list[Tensor] = []
        logits: list[Tensor] = []
        tokens: list[Tensor] = []
        for step in range(self.action_spec.size):
            if tokens:
                latest = self.backbone.embed_actions(tokens[-1][:, None])
                state = self.backbone.read(latest, _extended(mask, step), True, cache)[:, 0]
            states.append(state)
            logits.append(self._outputs(state))
            tokens.append((logits[-1] / self.temperature + gumbel[:, :, step].flatten(0, 1)).argmax(-1))
        choice = torch.stack(tokens, 1).view(-1, count, 1, self.action_spec.size)
        return _Drawn(choice, torch.stack(logits, 1)[::count, None], torch.stack(states, 1)[::count, None])


def _foreign_actions(statistics: str | None) -> ActionSpec:
    """Of another robot, no file tells more than the data set's name."""
    return ActionSpec(f"that of {statistics or 'its data'}", ACTION_SIZE, 0.0, "unknown", 0.0, ())


def _usual_dtype(config: dict[str, Any], device: torch.device) -> torch.dtype:
    """The authors run it in bfloat16, which gains nothing on a CPU unless it is stored so."""
    stored = config.get("torch_dtype", config.get("dtype"))
    return torch.float32 if device.type == "cpu" and stored == "float32" else torch.bfloat16


def _run_head(head: nn.Module, values: Tensor) -> Tensor:
    """Run a small module in its own precision, which is float32 once it is trained."""
    with full_precision(values):
        return head(values.to(next(head.parameters()).dtype))


def _extended(mask: Tensor, tokens: int) -> Tensor:
    return nn.functional.pad(mask, (0, tokens), value=True)
