"""A lerobot flow policy, with the log-probabilities that RL needs."""

import importlib.metadata
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._support.errors import UserError, check_count, check_flag
from vla_rl.policies._base import Draw, Inputs
from vla_rl.policies._flow import Flow, Velocity
from vla_rl.policies._lerobot import libero
from vla_rl.policies._pretrained import Pretrained
from vla_rl.policies._source import Source
from vla_rl.types import LIBERO_ACTIONS, ActionSpec, Observation, Score

_VERSION = "0.7.1"
_NAMES = {"smolvla": "SmolVLA", "pi0": "pi0", "pi05": "pi0.5"}
_USUAL_HORIZON = 10


class LeRobot(Pretrained):
    """A VLM reads frames and text once, and an action expert attends to its cache at every denoising step."""

    family = "lerobot"

    def __init__(
        self,
        source: Source,
        device: torch.device,
        dtype: torch.dtype | None,
        *,
        flow: str = "sde",
        flow_steps: int | None = None,
        noise_level: float = 0.5,
        horizon: int | None = None,
        freeze_backbone: bool = True,
        cameras: dict[str, str] | None = None,
        image_size: int | None = None,
        trust_statistics: bool = False,
        tokenizer: str | None = None,
        backbone: str | None = None,
    ) -> None:
        super().__init__(source)
        check_flag("policy.freeze_backbone", freeze_backbone)
        check_flag("policy.trust_statistics", trust_statistics)
        tokenizer, backbone = _location("tokenizer", tokenizer), _location("backbone", backbone)
        _require_lerobot(source)
        from vla_rl.policies._lerobot import models, processors, weights

        config, acting = models.read_config(source), device.type != "meta"
        self._open: list[str] = []  # what `inspect` reports, and acting refuses

        def settle(find: Callable[[], Any]) -> Any:
            try:
                return find()
            except UserError as error:
                if acting:
                    raise
                self._open.append(str(error))

        self._chunk, size = config.chunk_size, config.action_feature.shape[0]
        if horizon is None:  # lerobot's default plays the whole chunk open loop, which costs about 20 points on LIBERO
            horizon = config.n_action_steps if config.n_action_steps < self._chunk else min(self._chunk, _USUAL_HORIZON)
        check_count("policy.horizon", horizon, 1, self._chunk)
        architecture = models.ARCHITECTURES[config.type]
        flow_steps = getattr(config, architecture.steps_field) if flow_steps is None else flow_steps
        self.flow, self.horizon = Flow(flow, flow_steps, noise_level, horizon, size).to(device), horizon

        self._processors = saved = settle(lambda: processors.Processors(source))
        fits = saved and settle(lambda: libero.check_robot(source.name, size, saved.statistics, trust_statistics))
        self.action_spec = fits or ActionSpec("unknown", size, 0.0, "unknown", 0.0, ())
        renamed = saved.renamed if saved else {}
        self._views = settle(lambda: libero.map_cameras(list(config.image_features), renamed, cameras)) or {}
        self.cameras = tuple(dict.fromkeys(self._views.values()))
        if image_size is None:
            image_size = config.image_features[next(iter(self._views or config.image_features))].shape[1]
        check_count("policy.image_size", image_size, 16, 1024)
        self.image_size, self._suites = image_size, libero.trained_suites(source)
        self.trained_on = {"tasks": self._suites} if self._suites else {}

        self._network = models.build(source, config, dtype, backbone, horizon, len(self._views))
        self.model = self._network.model  # under this name, tensors are named as lerobot names them
        self._stored_as, self.checkpoint_parameters = weights.match(source, self.model)
        if acting:
            self._network.use_tokenizer(self._processors.start(tokenizer, backbone, self._network.vocabulary))
            weights.load(source, self.model, self._stored_as, device)
        self.resolved_settings = {
            "flow": flow,
            "flow_steps": flow_steps,
            "noise_level": noise_level,
            "horizon": horizon,
            "freeze_backbone": freeze_backbone,
            "cameras": cameras and dict(cameras),
            "image_size": image_size,
            "trust_statistics": trust_statistics,
            "tokenizer": tokenizer,
            "backbone": backbone,
        }
        self.eval()

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        return config.get("type") in list(_NAMES)

    def check_tasks(self, tasks: list[str]) -> None:
        if not self.resolved_settings["trust_statistics"]:
            libero.check_suites(self._suites, tasks)

    def prepare_inputs(self, obs: Observation) -> Inputs:
        self._check_state(obs, libero.STATE_SIZE)
        # lerobot's LIBERO data is the official frame turned by 180 degrees: the upright one, mirrored.
        frames = {
            feature: torch.from_numpy(obs.images[camera][:, :, ::-1].copy()).permute(0, 3, 1, 2).float() / 255
            for feature, camera in self._views.items()
        }
        images, inputs = self._processors.observe(frames, obs.state, obs.instruction)
        if inputs["tokens"].max() >= self._network.vocabulary:
            raise UserError("An instruction holds a special token that the model lacks. Write it in plain words.")
        with torch.no_grad():
            features = self._network.see(images.to(next(self.parameters()).device)).cpu()
        # NumPy has no bfloat16, so its bits are kept.
        return inputs | {"features": (features.view(torch.int16) if features.itemsize == 2 else features).numpy()}

    def _velocity(self, inputs: Inputs, count: int = 1) -> Velocity:
        length = inputs["mask"].sum(1).max()  # nothing attends to padding, and pi0.5's prompts are mostly that
        features = self.on_device(inputs["features"])
        return self._network.velocity(
            features.view(torch.bfloat16) if features.itemsize == 2 else features,
            self.on_device(inputs["tokens"][:, :length]),
            self.on_device(inputs["mask"][:, :length]),
            self.on_device(inputs["state"]),
            count,
        )

    def _blank(self, rows: int) -> Tensor:
        """What the flow runs on: [rows, L, D], with the actions' numbers padded to D."""
        return self.on_device(np.zeros((rows, self.model.config.chunk_size, self.model.config.max_action_dim), "f"))

    def draw_chunks(self, inputs: Inputs, keys: np.ndarray, count: int, greedy: bool) -> Draw:
        velocity, like = self._velocity(inputs, count), self._blank(len(keys))
        ends, choice, log_prob = self.flow.draw(velocity, like, keys, self.temperature, count, greedy)
        actions = self._processors.unscale(ends[:, :, : self.horizon, : LIBERO_ACTIONS.size].cpu())
        return Draw(actions.numpy(), choice, log_prob)

    def _score(self, inputs: Inputs, choice: Tensor) -> Score:
        return self.flow.score(self._velocity(inputs), choice, self.temperature)

    def _imitation_loss(self, inputs: Inputs, actions: np.ndarray, during_rl: bool = False) -> Tensor:
        velocity, wanted = self._velocity(inputs), self._blank(len(actions))
        noise = self.model.sample_noise(wanted.shape, wanted.device)
        time = self.model.sample_time(len(wanted), wanted.device)
        horizon, size = actions.shape[1:]
        if horizon < wanted.shape[1]:  # the expert attends to its whole chunk: the rest is its own plan, as it acts
            with torch.no_grad():
                rng = np.random.default_rng(int(torch.randint(2**62, ())))
                plan = self.flow.draw(velocity, wanted, rng, 1.0, 1, True)[0]
            wanted[:, horizon:, :size] = plan[:, 0, horizon:, :size]
        wanted[:, :horizon, :size] = self._processors.scale(torch.tensor(actions, dtype=torch.float32))
        error = velocity(wanted.lerp(noise, time[:, None, None]), time).float() - (noise - wanted)
        return error[:, :horizon, :size] ** 2

    def _backbone(self) -> list[nn.Module]:
        return [
            self._network.expert,
            *([] if self.resolved_settings["freeze_backbone"] else self._network.prefix_layers()),
        ]

    def _heads(self) -> list[nn.Module]:
        return [*self._network.projections(self.resolved_settings["freeze_backbone"]), self.flow]

    def repeated_layers(self) -> list[nn.Module]:
        """The MLPs, which hold most of a layer. lerobot takes SmolVLA's layers apart, and attention writes a cache."""
        layers = (layer for module in self._backbone() for layer in module.modules())
        return [layer.get_submodule("mlp") for layer in layers if hasattr(layer, "mlp")]

    def _conventions(self) -> dict[str, Any]:
        conventions = {
            "model": _NAMES[self.model.config.type],
            "frames": "upright and mirrored, which is the official frame turned by 180 degrees",
            "camera_features": self._views,
            "chunk": self._chunk,
        }
        return (
            conventions
            | (self._processors.describe() if self._processors else {})
            | {"open": " ".join(self._open) or None}
        )

    def _export(self, folder: Path, changed: dict[str, Tensor]) -> None:
        """The network that sets flow-noise's deviations only explores, and has no place in this layout."""
        own = {name.removeprefix("model."): tensor for name, tensor in changed.items() if name.startswith("model.")}
        self._source.copy_to(folder, {self._stored_as[name]: tensor for name, tensor in own.items()})
        acting = {"n_action_steps": self.horizon, self._network.steps_field: self.resolved_settings["flow_steps"]}
        (folder / "config.json").write_text(json.dumps(self._source.json("config.json") | acting, indent=4))


def _location(setting: str, name: object) -> str | None:
    """A folder is remembered by its full path, so that a trained checkpoint opens from anywhere."""
    if name is None:
        return None
    if not isinstance(name, str) or not name:
        raise UserError(f"policy.{setting} must be a folder or a hub id, not {name!r}.")
    folder = Path(name).expanduser()
    return str(folder.absolute()) if folder.is_dir() else name


def _require_lerobot(source: Source) -> None:
    """This exact release, since its models are driven below their public methods."""
    try:
        found = importlib.metadata.version("lerobot")
    except importlib.metadata.PackageNotFoundError:
        found = None
    if found == _VERSION:
        return
    shapes = [shape for shape in source.shapes().values() if shape is not None]
    size = f" with {sum(map(math.prod, shapes)):,} parameters in {len(shapes)} tensors" if shapes else ""
    raise UserError(
        f"{source.name} is a {_NAMES[source.json('config.json')['type']]} checkpoint{size}. It needs lerobot "
        f"{_VERSION}{f', not {found}' if found else ''}. In the vla-rl checkout, run scripts/setup-lerobot, then use "
        ".venv-lerobot/bin/vla-rl."
    )
