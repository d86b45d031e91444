"""OpenVLA's four variants as one policy. A choice is [H, A]: action tokens, or the L1 head's numbers plus noise."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal

from vla_rl._nn.noise import Keys, noise
from vla_rl._support.errors import UserError, check_flag
from vla_rl._support.files import write_json
from vla_rl.policies._base import Draw, Inputs
from vla_rl.policies._openvla import files, frames, units
from vla_rl.policies._openvla.network import LM_HEAD, Backbone, l1_head, shapes_of
from vla_rl.policies._openvla.recipe import NOTE, Recipe
from vla_rl.policies._openvla.towers import mlp
from vla_rl.policies._openvla.units import ACTION_SIZE, BINS, STATE_SIZE, Bounds
from vla_rl.policies._pretrained import Pretrained
from vla_rl.policies._source import Source, check_tensors
from vla_rl.types import LIBERO_ACTIONS, ActionSpec, Observation, Score

_PROMPT = "In: What action should the robot take to {}?\nOut:"
_BOS, _EOS, _WORD_START = 1, 2, 29871  # in training, a lone word-start mark came before the first action token
_MAX_PROMPT = 512  # tokens
_CHUNK = 8
_DEVIATION = 0.1  # of the Gaussian around the L1 head at first, where the data span -1 to 1


class OpenVLA(Pretrained):
    """docs/openvla.md describes each setting."""

    family = "openvla"
    image_size = 256

    def __init__(
        self,
        source: Source,
        device: torch.device,
        dtype: torch.dtype | None,
        *,
        variant: str | None = None,
        statistics: str | None = None,
        libero: bool | None = None,
        cameras: list[str] | None = None,
        crop: bool | None = None,
        adapter: bool | None = None,
        freeze_backbone: bool = False,
    ) -> None:
        super().__init__(source)
        check_flag("policy.freeze_backbone", freeze_backbone)
        config = source.json("config.json")
        given = {"variant": variant, "statistics": statistics, "libero": libero}
        self._recipe = recipe = Recipe(source, config, given | {"cameras": cameras, "crop": crop, "adapter": adapter})
        self.resolved_settings, self._frozen = recipe.settings | {"freeze_backbone": freeze_backbone}, freeze_backbone
        self._causal, self._gaussian = recipe.variant in (None, "openvla"), recipe.variant == "oft"
        self.cameras, self.horizon = tuple(recipe.cameras), 1 if self._causal else _CHUNK
        # Of another robot, no file tells more than the data set's name.
        foreign = ActionSpec(f"that of {recipe.key or 'its data'}", ACTION_SIZE, 0.0, "unknown", 0.0, ())
        self.action_spec = LIBERO_ACTIONS if recipe.libero else foreign
        if recipe.suites:
            self.trained_on = {"tasks": recipe.suites}

        with torch.device("meta"):
            self._build(config)
        # The authors run it in bfloat16, which gains nothing on a CPU unless it is stored so.
        plain = device.type == "cpu" and config.get("torch_dtype", config.get("dtype")) == "float32"
        dtype = dtype or (torch.float32 if plain else torch.bfloat16)
        if device.type == "meta":
            self.to(device, dtype)
            # From the hub, side files would have to be fetched. Another robot's have sizes of their own.
            if source.revision is None and (recipe.libero or not recipe.key):
                self._side_tensors()
        elif recipe.open:
            raise UserError(recipe.open[0])
        else:
            self._load(device, dtype)
        self.eval()

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        return config.get("model_type") == "openvla"

    def _build(self, config: dict[str, Any]) -> None:
        source, found = self.source, self.source.shapes()
        try:
            self.backbone = Backbone(config, found)
            end = self.backbone.vocabulary - config.get("pad_to_multiple_of", 64)
            if config.get("n_action_bins", BINS) != BINS or not _WORD_START + BINS < end <= self.backbone.vocabulary:
                raise ValueError(f"its actions are not the last {BINS} tokens of Llama 2")
        except Exception as error:  # transformers' checks of a config share no base class
            cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
            raise UserError(
                f"The config.json of {source.name} is not usable: {cause}. Use a checkpoint in openvla-7b's layout."
            ) from None
        self._action_ids, width = slice(end - BINS, end), self.backbone.width
        if found:
            check_tensors(found, self.backbone.stored_shapes, source.name)
        self.action_head = l1_head(width, ACTION_SIZE) if self._gaussian else nn.Linear(width, BINS, bias=False)
        self.spread = nn.ParameterDict({"log_deviation": torch.empty(ACTION_SIZE)} if self._gaussian else {})
        reads_state = "proprio_projector" in self._recipe.side_files
        self.proprio_projector = mlp(STATE_SIZE, width, width) if reads_state else None
        beside = [own.shape for part in self._recipe.side_files for own in self.get_submodule(part).parameters()]
        self.checkpoint_parameters = sum(map(math.prod, [*self.backbone.stored_shapes.values(), *beside]))

    def _load(self, device: torch.device, dtype: torch.dtype) -> None:
        source, recipe = self.source, self._recipe
        self._action_bounds = Bounds.read(recipe.statistics, str(recipe.key), "action", ACTION_SIZE)
        if self.proprio_projector:
            self._state_bounds = Bounds.read(recipe.statistics, str(recipe.key), "proprio", STATE_SIZE)
        self._tokenizer = files.read_tokenizer(source, self.backbone.vocabulary)
        self._pixel_statistics = files.read_pixel_statistics(source)
        tensors = {name: tensor.to(device, dtype) for name, tensor in self._side_tensors().items()}
        if self._gaussian:
            tensors["spread.log_deviation"] = torch.full((ACTION_SIZE,), math.log(_DEVIATION), device=device)
        used = self.backbone.state_dict().keys()
        for name, tensor in self._weights(self._adapter()):
            if name in used:  # a copy, so that the policy does not depend on the file any more
                tensors[f"backbone.{name}"] = tensor.to(device, dtype, copy=True)
            elif name == LM_HEAD and not self._gaussian:
                tensors["action_head.weight"] = tensor[self._action_ids].to(device, dtype, copy=True)
        self.load_state_dict(tensors, assign=True)
        self.to(device)

    def _side_tensors(self) -> dict[str, Tensor]:
        return {
            f"{part}.{key}": tensor
            for part, name in self._recipe.side_files.items()
            for key, tensor in files.read_side_file(self.source, name, shapes_of(self.get_submodule(part))).items()
        }

    def _adapter(self) -> files.Adapter | None:
        return files.Adapter(self.source, self.backbone.stored_shapes) if self._recipe.adapter else None

    def _weights(self, adapter: files.Adapter | None) -> Iterator[tuple[str, Tensor]]:
        return ((name, adapter.fold(name, tensor) if adapter else tensor) for name, tensor in self.source.tensors())

    def _export(self, folder: Path, changed: dict[str, Tensor]) -> None:
        def under(part: str) -> dict[str, Tensor]:
            return {name.partition(".")[2]: own for name, own in changed.items() if name.startswith(f"{part}.")}

        source, recipe, adapter, replaced = self.source, self._recipe, self._adapter(), under("backbone")
        for name, tensor in self._weights(adapter):
            if name == LM_HEAD and not self._gaussian:
                replaced[name] = tensor.clone()
                replaced[name][self._action_ids] = changed["action_head.weight"].to(tensor)
            elif adapter and name in adapter.touched:
                replaced.setdefault(name, tensor)
        source.copy_to(folder, replaced, (files.ADAPTER, *recipe.side_files.values()))
        for part, name in recipe.side_files.items():
            files.write_side_file(source, name, folder, under(part))
        config = source.json("config.json")
        if config.get(NOTE, {}) != recipe.unusual:
            write_json(folder / "config.json", config | {NOTE: recipe.unusual})

    def prepare_inputs(self, obs: Observation) -> Inputs:
        if missing := [camera for camera in self.cameras if camera not in obs.images]:
            raise UserError(f"The policy needs the camera {missing[0]}. Supply it, or rename it with policy.cameras=.")
        views = np.stack([self._frames(obs.images[camera]) for camera in self.cameras], 1)
        inputs = {"frames": views, "text": np.array(obs.instruction)}
        if self.proprio_projector:
            self._check_state(obs, STATE_SIZE)
            inputs["state"] = self._state_bounds.scale(obs.state).astype(np.float32)
        if self.encodes_once:
            with torch.no_grad():
                return {"hidden": self._hidden(inputs).float().cpu().numpy()}
        return inputs

    def _frames(self, images: np.ndarray) -> np.ndarray:
        """uint8 [B, 224, 224, 3]. LIBERO's frames are upside down, and its harnesses reverse both axes: a mirror."""
        if images.dtype != np.uint8:  # cloning augments them
            images = images.round().clip(0, 255).astype(np.uint8)
        images = np.array(images[:, :, ::-1] if self._recipe.libero else images)
        if self._recipe.variant == "rlinf":
            small = list(frames.bicubic(torch.from_numpy(images), frames.SIDE).numpy())
        else:
            small = [frames.shrink(image) for image in images]
        return np.stack([frames.crop(image) for image in small] if self._recipe.crop else small)

    def _prompt(self, instruction: str) -> list[int]:
        ids = self._tokenizer.encode(_PROMPT.format(instruction.lower()), add_special_tokens=False).ids
        if len(ids) > _MAX_PROMPT:
            raise UserError(f"The prompt has {len(ids)} tokens, more than {_MAX_PROMPT}. Shorten the instruction.")
        return [_BOS, *ids, _WORD_START]

    def _prefix(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Embeddings [B, T, D] of BOS, patches, state, padding and text, and which are real. All rows end together."""
        prompts = [self._prompt(text) for text in inputs["text"]]
        length = max(map(len, prompts))
        ids = self.on_device(np.array([row[:1] + [-1] * (length - len(row)) + row[1:] for row in prompts]))
        text, views = self._embed(ids.clamp(min=0)), self.on_device(inputs["frames"]).flatten(0, 1)
        pixels = [
            ((frames.bicubic(views, tower.side) / 255 - mean) / deviation).movedim(3, 1)
            for tower, (mean, deviation) in zip(
                self.backbone.towers, self.on_device(self._pixel_statistics), strict=True
            )
        ]
        seen = [self.backbone.see(pixels).reshape(len(ids), -1, self.backbone.width)]
        if self.proprio_projector:
            seen.append(_apply(self.proprio_projector, self.on_device(inputs["state"]))[:, None])
        sequence = torch.cat([text[:, :1], *(part.to(text.dtype) for part in seen), text[:, 1:]], 1)
        return sequence, nn.functional.pad(ids[:, 1:] >= 0, (sequence.shape[1] - length + 1, 0), value=True)

    def _embed(self, ids: Tensor) -> Tensor:
        return self.backbone.llama.embed_tokens(ids)

    def _hidden(self, inputs: Inputs, tokens: Tensor | None = None) -> Tensor:
        """[B, H, A, D]. Each number is read one position before its own. Only the causal variant needs its `tokens`."""
        if "hidden" in inputs:
            return self.on_device(inputs["hidden"])
        prefix, real = self._prefix(inputs)
        count = self.horizon * ACTION_SIZE
        if self._causal and tokens is not None:
            rest = self._embed(tokens[:, 0, :-1] + self._action_ids.start)
        else:
            rest = prefix.new_zeros(len(prefix), count, self.backbone.width)
            if self._recipe.variant != "rlinf":
                rest = torch.cat([rest, self._embed(torch.full_like(real[:, :1], _EOS, dtype=torch.long))], 1)
        states = self.backbone.read(torch.cat([prefix, rest], 1), _longer(real, rest.shape[1]), self._causal)
        return states.narrow(1, prefix.shape[1] - 1, count).unflatten(1, (self.horizon, ACTION_SIZE))

    def _outputs(self, hidden: Tensor) -> Tensor:
        """The L1 head's actions [B, H, A], or logits [..., BINS]."""
        return _apply(self.action_head, hidden.flatten(-2) if self._gaussian else hidden).float()

    def _distribution(self, outputs: Tensor) -> Normal | Categorical:
        if self._gaussian:
            return Normal(outputs, self.spread["log_deviation"].exp() * self.temperature, validate_args=False)
        return Categorical(logits=outputs / self.temperature, validate_args=False)

    def _decode(self, inputs: Inputs, keys: Keys, count: int) -> tuple[Tensor, Tensor]:
        """Token by token, from a cache. Tokens [B, count, 1, A], and the first draw's logits [B, 1, A, BINS]."""
        from transformers import DynamicCache

        (prefix, real), cache = self._prefix(inputs), DynamicCache()
        gumbel = noise(keys, "gumbel", torch.empty(len(prefix), ACTION_SIZE, BINS, device=prefix.device), count)
        state = self.backbone.read(prefix, real, True, cache)[:, -1]
        if count > 1:
            cache.batch_repeat_interleave(count)
            state, real = state.repeat_interleave(count, 0), real.repeat_interleave(count, 0)
        tokens, logits = [], []
        for step in range(ACTION_SIZE):
            logits.append(self._outputs(state))
            tokens.append((logits[-1] / self.temperature + gumbel[:, :, step].flatten(0, 1)).argmax(-1))
            if step + 1 < ACTION_SIZE:
                latest = self._embed(tokens[-1][:, None] + self._action_ids.start)
                state = self.backbone.read(latest, _longer(real, step + 1), True, cache)[:, 0]
        return torch.stack(tokens, 1).view(-1, count, 1, ACTION_SIZE), torch.stack(logits, 1)[::count, None]

    def draw_chunks(self, inputs: Inputs, keys: np.ndarray, count: int, greedy: bool) -> Draw:
        seeds = None if greedy else keys
        if self._causal:
            choice, outputs = self._decode(inputs, seeds, count)
        elif self._gaussian:
            outputs = self._outputs(self._hidden(inputs))
            deviation = self._distribution(outputs).stddev
            choice = outputs[:, None] + deviation[:, None] * noise(seeds, "normal", outputs, count)
        else:
            outputs = self._outputs(self._hidden(inputs))
            choice = (outputs[:, None] / self.temperature + noise(seeds, "gumbel", outputs, count)).argmax(-1)
        drawn = choice.cpu().numpy()
        actions = self._action_bounds.unscale(drawn if self._gaussian else units.from_tokens(drawn))
        actions = units.to_libero(actions) if self._recipe.libero else actions
        return Draw(actions.astype(np.float32), choice, self._distribution(outputs).log_prob(choice[:, 0]))

    def _score(self, inputs: Inputs, choice: Tensor) -> Score:
        distribution = self._distribution(self._outputs(self._hidden(inputs, choice)))
        return Score(distribution.log_prob(choice), distribution.entropy())

    def _imitation_loss(self, inputs: Inputs, actions: np.ndarray, during_rl: bool = False) -> Tensor:
        scaled = self._action_bounds.scale(units.from_libero(actions) if self._recipe.libero else actions)
        if self._gaussian:
            return (self._outputs(self._hidden(inputs)) - self.on_device(scaled.astype(np.float32))).abs()
        tokens = self.on_device(units.to_tokens(scaled))
        return -Categorical(logits=self._outputs(self._hidden(inputs, tokens)), validate_args=False).log_prob(tokens)

    @property
    def encodes_once(self) -> bool:
        """The causal variant's hidden states depend on the tokens that are drawn."""
        return self._frozen and not self._causal

    def _backbone(self) -> list[nn.Module]:
        return [] if self._frozen else [self.backbone]

    def _heads(self) -> list[nn.Module]:
        before = [self.proprio_projector] if self.proprio_projector and not self._frozen else []
        return [*before, self.action_head, self.spread]

    def repeated_layers(self) -> list[nn.Module]:
        return [*(block for tower in self.backbone.towers for block in tower.blocks), *self.backbone.llama.layers]

    def check_tasks(self, tasks: list[str]) -> None:
        self._recipe.check_tasks(tasks)

    def conventions(self) -> dict[str, Any]:
        recipe = self._recipe
        resize = "bicubic to 224 px" if recipe.variant == "rlinf" else "JPEG, Lanczos-3 to 224 px"
        steps = ["mirrored"] * recipe.libero + [resize] + ["centre crop of 90% of the area"] * recipe.crop
        return {
            "variant": recipe.variant or "open",
            "statistics": recipe.key or "open",
            "frames": ", ".join(steps),
            "prompt": repr(_PROMPT.format("{instruction, in lower case}")),
            "state": "q01 to q99 is -1 to 1" if self.proprio_projector else "not read",
            "outputs": f"{'an L1 head' if self._gaussian else f'{BINS} tokens'}; -1 to 1 is q01 to q99",
            "gripper": "0 closed, 1 open" + ", sent as -sign(2g - 1)" * recipe.libero,
        } | ({"open": recipe.open} if recipe.open else {})


def _apply(head: nn.Module, values: Tensor) -> Tensor:
    """In the head's own precision, which is float32 once it is trained."""
    with torch.autocast(values.device.type, enabled=False):
        return head(values.to(next(head.parameters()).dtype))


def _longer(real: Tensor, count: int) -> Tensor:
    return nn.functional.pad(real, (0, count), value=True)
