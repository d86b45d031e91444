"""A flow policy on one of lerobot's models, with the log-probabilities that RL needs."""

import importlib.metadata
import itertools
import math
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vla_rl._distributed import sharding
from vla_rl._settings.fields import checked
from vla_rl._settings.lerobot import LeRobotSettings
from vla_rl._support.errors import UserError, check_count
from vla_rl.policies._base import Draw, Inputs
from vla_rl.policies._embodiment import Embodiment
from vla_rl.policies._flow import Flow, FlowDraw, FlowNoise, Velocity
from vla_rl.policies._lerobot import libero, weights
from vla_rl.policies._lerobot.graphs import GraphCache
from vla_rl.policies._lerobot.layout import MODEL_NAMES, Kind, Layout, Processors, identify
from vla_rl.policies._lerobot.prefix_cache import PrefixCache, fingerprints
from vla_rl.policies._pretrained import Pretrained
from vla_rl.policies._source import Source
from vla_rl.types import ActionSpec, Observation, Score, on_host

_LEROBOT_VERSION = "0.7.1"
_USUAL_HORIZON = 10
_LIBEROS_FRAMES = "upright and mirrored, which is the official frame turned by 180 degrees"
Result = TypeVar("Result")


class LeRobot(Pretrained):
    """A VLM reads frames and text once, and an action expert attends to the result at every denoising step."""

    family = "lerobot"
    takes_tensors = True
    fits_other_robots = True

    _saved_processors: Processors | None
    _suites: list[str]

    @checked(LeRobotSettings)
    def __init__(
        self,
        source: Source,
        device: torch.device,
        dtype: torch.dtype | None,
        *,
        flow: str = LeRobotSettings.flow,
        flow_steps: int | None = LeRobotSettings.flow_steps,
        noise_level: float = LeRobotSettings.noise_level,
        horizon: int | None = LeRobotSettings.horizon,
        freeze_backbone: bool = LeRobotSettings.freeze_backbone,
        cameras: dict[str, str] | None = LeRobotSettings.cameras,
        image_size: int | None = LeRobotSettings.image_size,
        trust_statistics: bool = LeRobotSettings.trust_statistics,
        tokenizer: str | None = LeRobotSettings.tokenizer,
        backbone: str | None = LeRobotSettings.backbone,
        cuda_graphs: bool = LeRobotSettings.cuda_graphs,
        prefix_cache_gb: float | None = LeRobotSettings.prefix_cache_gb,
        chunk_size: int | None = LeRobotSettings.chunk_size,
        norm_stats: str | None = LeRobotSettings.norm_stats,
        state_in_prompt: bool = LeRobotSettings.state_in_prompt,
        _robot: Embodiment | None = None,
    ) -> None:
        super().__init__(source, _robot)
        tokenizer = _location("tokenizer", tokenizer)
        backbone = _location("backbone", backbone)
        self._layout = _open_layout(source, chunk_size, _location("norm_stats", norm_stats), state_in_prompt)
        from vla_rl.policies._lerobot import models  # it imports lerobot, which is now known to be installed

        config = self._layout.config
        self._only_inspected = device.type == "meta"
        self._problems: list[str] = []  # what `inspect` reports, and acting refuses
        self._freeze_backbone = freeze_backbone
        self._chunk = config.chunk_size
        self.horizon = _choose_horizon(config, horizon)
        if flow_steps is None:
            flow_steps = getattr(config, models.steps_field(config))
        if _robot:
            self._fit_robot(_robot, cameras)
        else:
            self._fit_libero(cameras, trust_statistics)
        self.flow = Flow(flow, flow_steps, noise_level, self.horizon, self.action_spec.size).to(device)
        if image_size is None:
            first_camera = next(iter(self._feature_cameras or config.image_features))
            image_size = config.image_features[first_camera].shape[1]
        self.image_size = image_size
        LeRobotSettings(flow_steps=flow_steps, image_size=image_size)  # the checkpoint's values have the same limits

        self._network = models.build(source, config, dtype, backbone, self.horizon, len(self._feature_cameras))
        self.model = self._network.model  # under this name, tensors are named as lerobot names them
        self._stored_names, self.checkpoint_parameters = weights.match(source, self.model, self._layout.ignored_tensors)
        if not self._only_inspected:
            self._network.use_tokenizer(self._processors.load_tokenizer(tokenizer, backbone, self._network.vocabulary))
            weights.load(source, self.model, self._stored_names, device)

        # These two settings suit a machine and not a policy, so a checkpoint does not remember them.
        self._graphs = GraphCache() if cuda_graphs else None
        self._prefix_cache_gb = prefix_cache_gb
        self._prefix_cache = PrefixCache()
        self.resolved_settings = {
            "flow": flow,
            "flow_steps": flow_steps,
            "noise_level": noise_level,
            "horizon": self.horizon,
            "freeze_backbone": freeze_backbone,
            "cameras": dict(cameras) if cameras else None,
            "image_size": image_size,
            "trust_statistics": trust_statistics,
            "tokenizer": tokenizer,
            "backbone": backbone,
            **self._layout.settings(),
        }
        self.eval()

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        """Return whether this is the config.json of one of lerobot's three models."""
        return config.get("type") in list(MODEL_NAMES)

    @classmethod
    def recognises_files(cls, source: Source) -> bool:
        """Return whether this is one of the three models, as lerobot or as openpi saves it."""
        return identify(source) is not None

    def check_tasks(self, tasks: list[str]) -> None:
        """Refuse tasks of a suite that its statistics are not for."""
        if not self.resolved_settings["trust_statistics"]:
            libero.check_suites(self._suites, tasks)

    def conventions(self) -> dict[str, Any]:
        """Return, for people, how it reads frames, state and text, and what would keep it from acting."""
        conventions = {
            "model": MODEL_NAMES[self.model.config.type],
            "frames": "upright" if self.robot else _LIBEROS_FRAMES,
            "camera_features": self._feature_cameras,
            "chunk": self._chunk,
        }
        if self._saved_processors:
            conventions.update(self._saved_processors.describe())
        conventions["open"] = " ".join(self._problems) or None
        return conventions

    def prepare_training(self) -> None:
        """Get ready to be trained, and from now on keep the prefixes of random draws for `score`."""
        super().prepare_training()
        self._prefix_cache = PrefixCache(self._prefix_cache_gb)

    def repeated_layers(self) -> list[nn.Module]:
        """Return the trained layers' MLPs, which hold most of their weights. Attention is computed outside a module."""
        layers = (layer for module in self._backbone() for layer in module.modules())
        return [layer.get_submodule("mlp") for layer in layers if hasattr(layer, "mlp")]

    def prepare_inputs(self, obs: Observation) -> Inputs:
        """Return the scaled `state`, the text's `tokens` and `mask`, and `image_tokens`, which stay on the device."""
        self._check_state(obs, self.robot.state_size if self.robot else libero.STATE_SIZE)
        prompt = self._processors.prompt(on_host(obs.state), obs.instruction)
        if prompt.tokens.max() >= self._network.vocabulary:
            raise UserError("An instruction holds a special token that the model lacks. Write it in plain words.")

        frames = {feature: self._frames(obs.images[camera]) for feature, camera in self._feature_cameras.items()}
        with torch.no_grad():
            image_tokens: Any = self._network.embed_images(self._processors.images(frames))
        if image_tokens.dtype == torch.bfloat16:
            image_tokens = image_tokens.view(torch.int16)  # NumPy has no bfloat16, so a trace keeps the bits
        return {"state": prompt.state, "tokens": prompt.tokens, "mask": prompt.mask, "image_tokens": image_tokens}

    def draw_chunks(self, inputs: Inputs, keys: np.ndarray, count: int, greedy: bool) -> Draw:
        """Draw `count` chunks for each row, from one reading of its prefix."""
        # Uploads wait for the device, so they come before the language model's work is queued.
        text_mask = self.on_device(inputs["mask"])
        state = self.on_device(inputs["state"])
        noise = self.flow.draw_noise(self._blank_chunks(len(keys)), keys, count, greedy)
        prefix = self._read_prefix(inputs)
        context = [prefix, text_mask, state]
        if count > 1:
            context = [tensor.repeat_interleave(count, 0) for tensor in context]
        drawn = self._denoise(context, noise, greedy)
        if count == 1 and not greedy:
            self._keep_prefix(inputs, prefix)

        played = drawn.end[:, : self.horizon, : self.action_spec.size].unflatten(0, (-1, count))
        actions = self._processors.unscale(on_host(played), inputs["state"])
        return Draw(actions, drawn.choice.unflatten(0, (-1, count)), drawn.log_prob)

    def _score(self, inputs: Inputs, choice: Tensor) -> Score:
        return self.flow.score(self._velocity(self._recall_prefix(inputs), inputs), choice, self.temperature)

    def _imitation_loss(self, inputs: Inputs, actions: np.ndarray, during_rl: bool = False) -> Tensor:
        velocity = self._velocity(self._read_prefix(inputs), inputs)
        target = self._blank_chunks(len(actions))
        noise = self.model.sample_noise(target.shape, target.device)
        time = self.model.sample_time(len(target), target.device)
        _, horizon, size = actions.shape
        if horizon < target.shape[1]:  # the expert attends to its whole chunk: the rest is its own plan, as it acts
            with torch.no_grad():
                rng = np.random.default_rng(int(torch.randint(2**62, ())))
                plan = self.flow.draw(velocity, target, rng, temperature=1.0, count=1, greedy=True).end
            target[:, horizon:, :size] = plan[:, 0, horizon:, :size]
        target[:, :horizon, :size] = self.on_device(self._processors.scale(actions, inputs["state"]))
        error = velocity(target.lerp(noise, time[:, None, None]), time).float() - (noise - target)
        return error[:, :horizon, :size] ** 2

    def _backbone(self) -> list[nn.Module]:
        if self._freeze_backbone:
            return [self._network.expert]
        return [self._network.expert, *self._network.prefix_layers()]

    def _heads(self) -> list[nn.Module]:
        return [*self._network.projections(self._freeze_backbone), self.flow]

    def _export(self, folder: Path, changed: dict[str, Tensor]) -> None:
        """The network that sets flow-noise's deviations only explores, and has no place in either layout."""
        replaced = {
            self._stored_names[name.removeprefix("model.")]: tensor
            for name, tensor in changed.items()
            if name.startswith("model.")
        }
        self._layout.export(folder, replaced, self.horizon, self.resolved_settings["flow_steps"])

    def _fit_libero(self, cameras: dict[str, str] | None, trust_statistics: bool) -> None:
        """Read the checkpoint's conventions, and settle its action spec, cameras and suites."""
        config = self._layout.config
        action_size = config.action_feature.shape[0]
        processors = self._attempt(self._layout.read_processors)
        self._saved_processors = processors
        action_spec = None
        renamed = {}
        if processors:
            statistics = processors.statistics
            action_spec = self._attempt(libero.check_robot, self.source.name, action_size, statistics, trust_statistics)
            renamed = dict(processors.renamed)
        self.action_spec = action_spec or ActionSpec("unknown", action_size, 0.0, "unknown", 0.0, ())

        self._feature_cameras = self._attempt(libero.map_cameras, list(config.image_features), renamed, cameras) or {}
        self.cameras = tuple(dict.fromkeys(self._feature_cameras.values()))
        self._suites = libero.trained_suites(self.source)
        self.trained_on = {"tasks": self._suites} if self._suites else {}

    def _fit_robot(self, robot: Embodiment, cameras: dict[str, str] | None) -> None:
        """States and actions are padded, so any robot that fits within the padding needs no new weights."""
        config = self._layout.config
        sizes = {
            "actions": (robot.action_spec.size, config.max_action_dim),
            "states": (robot.state_size, config.max_state_dim),
        }
        for kind, (size, most) in sizes.items():
            if size > most:
                raise UserError(
                    f"{self.source.name} has room for {kind} of {most} numbers, and the data's have {size}."
                )
        self._saved_processors = self._layout.processors_for(robot)
        self.action_spec = robot.action_spec
        self._feature_cameras = libero.seat_cameras(list(config.image_features), robot.cameras, cameras)
        self.cameras = tuple(dict.fromkeys(self._feature_cameras.values()))
        self._suites = []

    def _attempt(self, function: Callable[..., Result], *arguments: Any) -> Result | None:
        """Call `function`. A policy that is only inspected notes a refusal, and goes on with None."""
        try:
            return function(*arguments)
        except UserError as error:
            if not self._only_inspected:
                raise
            self._problems.append(str(error))
            return None

    @property
    def _processors(self) -> Processors:
        assert self._saved_processors, "only a policy on the meta device may lack them, and it cannot act"
        return self._saved_processors

    def _frames(self, frames: np.ndarray | Tensor) -> Tensor:
        """From upright uint8 [B, h, w, 3] to the training data's [B, 3, h, w], on the device.

        LIBERO's data is the official frame turned by 180 degrees: the upright one, mirrored.
        """
        contiguous: Any = frames if isinstance(frames, Tensor) else np.require(frames, requirements=["C", "W"])
        upright = self.on_device(contiguous)
        return (upright if self.robot else upright.flip(2)).permute(0, 3, 1, 2)

    def _blank_chunks(self, rows: int) -> Tensor:
        """What the flow runs on: zeros [rows, L, D], with each action padded to D numbers."""
        config = self.model.config
        return torch.zeros(rows, config.chunk_size, config.max_action_dim, device=next(self.parameters()).device)

    def _read_prefix(self, inputs: Inputs) -> Tensor:
        """Run the language model. The result has room for the longest text, so that its shape never varies."""
        image_tokens = self.on_device(inputs["image_tokens"])
        if image_tokens.dtype == torch.int16:
            image_tokens = image_tokens.view(torch.bfloat16)
        length = int(inputs["mask"].sum(1).max())  # nothing attends to padding, and pi0.5's prompts are mostly that
        text = self.on_device(inputs["tokens"][:, :length])
        text_mask = self.on_device(inputs["mask"][:, :length])
        prefix = self._network.read_prefix(image_tokens, text, text_mask, self.on_device(inputs["state"]))
        return functional.pad(prefix, (0, 0, 0, inputs["mask"].shape[1] - length))

    def _velocity(self, prefix: Tensor, inputs: Inputs) -> Velocity:
        return self._network.velocity(prefix, self.on_device(inputs["mask"]), self.on_device(inputs["state"]))

    def _denoise(self, context: list[Tensor], noise: FlowNoise, greedy: bool) -> FlowDraw:
        """Run the denoising loop. `context` is the prefix, the text's mask and the state, for each draw."""
        temperature = self.temperature

        def loop(prefix: Tensor, text_mask: Tensor, state: Tensor, *drawn: Tensor) -> FlowDraw:
            with _weights_cast_once():
                velocity = self._network.velocity(prefix, text_mask, state)
                return self.flow.integrate(velocity, FlowNoise(*drawn), temperature, greedy)

        if self._graphs is None or sharding.is_sharded(self):  # FSDP's hooks move weights and wait for other streams
            return loop(*context, *noise)
        read = itertools.chain(self._network.expert_tensors(), self.flow.parameters())
        return FlowDraw(*self._graphs.run(loop, [*context, *noise], (greedy, temperature), read))

    def _keep_prefix(self, inputs: Inputs, prefix: Tensor) -> None:
        version = self._cacheable_version()
        if version is not None:
            self._prefix_cache.put(_prefix_keys(inputs), prefix, version)

    def _recall_prefix(self, inputs: Inputs) -> Tensor:
        """The prefixes that acting left in the cache. The language model runs only for the other rows."""
        version = self._cacheable_version()
        if version is None:
            return self._read_prefix(inputs)
        keys = _prefix_keys(inputs)
        found = self._prefix_cache.get(keys, version)
        if found.prefixes is None:
            return self._read_prefix(inputs)
        missing = sorted(set(range(len(keys))) - set(found.rows))
        if not missing:
            return found.prefixes
        computed = self._read_prefix({name: values[missing] for name, values in inputs.items()})
        order = self.on_device(np.argsort(found.rows + missing))
        return torch.cat([found.prefixes, computed])[order]

    def _cacheable_version(self) -> Hashable | None:
        """What a kept prefix is valid for. None if none is kept, as when the weights behind it are trained."""
        if not self._prefix_cache.enabled:
            return None
        parameters = list(self._network.prefix_parameters())
        if any(parameter.requires_grad for parameter in parameters):
            return None
        writes = sum(parameter._version for parameter in parameters)  # torch counts each tensor's changes in place
        return writes, parameters[0].device, self._network.prefix_dtype


@contextmanager
def _weights_cast_once() -> Iterator[None]:
    """Let autocast keep its bfloat16 copies of trained weights for all steps of one loop, and no longer."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(True)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
        torch.clear_autocast_cache()


def _prefix_keys(inputs: Inputs) -> list[bytes]:
    return fingerprints(inputs["image_tokens"], inputs["tokens"], inputs["mask"], inputs["state"])


def _choose_horizon(config: Any, asked: int | None) -> int:
    if asked is not None:
        horizon = asked
    elif config.n_action_steps < config.chunk_size:
        horizon = config.n_action_steps
    else:  # lerobot's default plays the whole chunk open loop, which costs about 20 points on LIBERO
        horizon = min(config.chunk_size, _USUAL_HORIZON)
    check_count("policy.horizon", horizon, 1, config.chunk_size)
    return horizon


def _location(setting: str, name: str | None) -> str | None:
    """A file or folder is remembered by its full path, so that a trained checkpoint opens from anywhere."""
    if name is None:
        return None
    if name == "":
        raise UserError(f"policy.{setting} must be a path or a hub id, not ''.")
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else os.fspath(name)


def _open_layout(source: Source, chunk_size: int | None, norm_stats: str | None, state_in_prompt: bool) -> Layout:
    kind = identify(source)
    if kind is None:
        raise UserError(f"{source.name} is not a SmolVLA, pi0 or pi0.5 checkpoint. Give one as policy.base=.")
    _require_lerobot(source, kind)
    if kind.is_openpi:
        from vla_rl.policies._lerobot.openpi_layout import OpenpiLayout

        return OpenpiLayout(source, kind.model, chunk_size, norm_stats, state_in_prompt)

    for name, value in (("chunk_size", chunk_size), ("norm_stats", norm_stats), ("state_in_prompt", state_in_prompt)):
        if value:
            raise UserError(
                f"lerobot's own checkpoints record this, and only openpi's do not. Leave out policy.{name}."
            )
    from vla_rl.policies._lerobot.lerobot_layout import LeRobotLayout

    return LeRobotLayout(source)


def _require_lerobot(source: Source, kind: Kind) -> None:
    """This exact release, since its models are driven below their public methods."""
    try:
        installed = importlib.metadata.version("lerobot")
    except importlib.metadata.PackageNotFoundError:
        installed = None
    if installed == _LEROBOT_VERSION:
        return
    shapes = [shape for shape in source.shapes().values() if shape is not None]
    size = f" with {sum(map(math.prod, shapes)):,} parameters in {len(shapes)} tensors" if shapes else ""
    instead = f", not {installed}" if installed else ""
    raise UserError(
        f"{source.name} is a {MODEL_NAMES[kind.model]} checkpoint{size}. It needs lerobot {_LEROBOT_VERSION}{instead}. "
        "In the vla-rl checkout, run scripts/setup-lerobot, then use .venv-lerobot/bin/vla-rl."
    )
