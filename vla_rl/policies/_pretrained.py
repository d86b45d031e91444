"""A policy on someone else's weights: precision, LoRA, gradient checkpointing, and storing only what changed."""

import abc
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vla_rl._settings.policies import TuningSettings
from vla_rl._support.errors import UserError, require
from vla_rl._support.precision import Autocasting, tf32
from vla_rl.policies._base import BasePolicy
from vla_rl.policies._embodiment import Embodiment
from vla_rl.policies._source import Source


class Pretrained(BasePolicy, Autocasting):
    """A family's constructor is `(source, device, dtype, *, its own settings)`, and leaves it in eval mode.

    `dtype` None asks for the precision that its authors run it in. On the meta device it reads no weights, but still
    checks every tensor's name and shape that can be known, and leaves open what only acting needs settled.
    """

    checkpoint_parameters: int  # all that the source's weight files hold, used or not
    resolved_settings: dict[str, Any]  # the constructor's own, as it resolved them

    fits_other_robots = False  # whether the constructor takes `_robot`

    def __init__(self, source: Source, robot: Embodiment | None = None) -> None:
        super().__init__()
        self.source = source
        self.robot = robot  # if it is not the one that the source was trained for
        self._changed: set[str] = set()  # tensors that earlier training has changed
        self._mixed = False  # float32 weights are trained, and computed with in bfloat16
        self._autocasts = False  # mixed precision needs autocast, unless the family casts for itself
        self._tf32 = False  # a GPU multiplies its float32 matrices in TF32
        self.is_trained = False  # training has begun, here or in the run that saved it

    @classmethod
    @abc.abstractmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        """Return whether this config.json is of the family's checkpoints."""

    @classmethod
    def recognises_files(cls, source: Source) -> bool:
        """Return whether these files are one of the family's checkpoints."""
        return cls.recognises(source.config())

    @abc.abstractmethod
    def _backbone(self) -> list[nn.Module]:
        """Return the large modules that are trained, in full or through LoRA: only those that actions depend on."""

    @abc.abstractmethod
    def _heads(self) -> list[nn.Module]:
        """Return the small modules that are trained, always in full."""

    @abc.abstractmethod
    def conventions(self) -> dict[str, Any]:
        """Return, for people, how it reads frames, state and text, and what its numbers mean."""

    @abc.abstractmethod
    def _export(self, folder: Path, changed: dict[str, Tensor]) -> None:
        """Fill `folder` in the source's layout. `changed` has this module's own names, with LoRA merged."""

    @property
    def released_as(self) -> str | None:
        """The name of its repository or folder, while it has not been trained."""
        return None if self._changed else Path(self.source.name).name

    @property
    def rl_learning_rate(self) -> float:
        """RLinf's for OpenVLA with LoRA, and SimpleVLA-RL's without."""
        return 1e-4 if self.config["settings"]["lora"] else 5e-6

    @property
    def scores_exactly(self) -> bool:
        """Whether `sample` and `score` agree to float32's rounding."""
        return not self._mixed and not self._tf32 and self._is_float32()

    @property
    def linear_dtype(self) -> torch.dtype | None:
        """bfloat16, if trained weights are kept in float32 and cast for each product."""
        return torch.bfloat16 if self._mixed else None

    def set_trainable(self, tuning: TuningSettings) -> None:
        """Mark what is trained. Weights stay in their precision until training begins."""
        # As lerobot runs its float32 checkpoints. An update then scores its old draws again, so ratios start at 1.
        self._tf32 = tuning.dtype == "auto" and next(self.parameters()).is_cuda and self._is_float32()
        self.requires_grad_(False)
        trained = self._heads()
        if tuning.lora is None:
            trained = [*trained, *self._backbone()]
        else:
            self._add_lora(tuning.lora)
        for module in trained:
            module.requires_grad_(True)
        if tuning.checkpointing:
            if not self._backbone():
                raise UserError("Checkpointing saves nothing with a frozen backbone. Leave out policy.checkpointing.")
            self._use_checkpointing()

    def prepare_training(self) -> None:
        """Keep what is trained in float32, since a step of 1e-5 would vanish in bfloat16."""
        trained = [_stored_name(name) for name, parameter in self.named_parameters() if parameter.requires_grad]
        self._changed.update(trained)
        self._use_training_precision()

    @contextmanager
    def precision(self) -> Iterator[None]:
        """Compute in bfloat16 if trained weights in float32 sit among others in bfloat16, and in TF32 if asked."""
        device = next(self.parameters()).device.type
        with torch.autocast(device, torch.bfloat16, enabled=self._autocasts, cache_enabled=False), tf32(self._tf32):
            yield

    def stored_tensors(self) -> dict[str, Tensor]:
        """Return the live tensors of the heads, and those that training has changed."""
        in_heads = {id(tensor) for head in self._heads() for tensor in head.state_dict(keep_vars=True).values()}
        return {
            name: tensor.detach()
            for name, tensor in self._tensors().items()
            if name in self._changed or id(tensor) in in_heads
        }

    def expect_tensors(self, shapes: Mapping[str, tuple[int, ...]], trained: bool) -> None:
        """Get ready for the tensors that a checkpoint is about to restore.

        A `trained` one computes in the precision that it was trained in. Rounded to bfloat16, its weights would lose
        most of what they learned.
        """
        own = self._tensors()
        misfits = [name for name, shape in shapes.items() if name not in own or own[name].shape != shape]
        if misfits:
            raise UserError(
                f"The trained tensor {min(misfits)} has no place under these settings. Keep those that it was trained "
                "with, or `vla-rl export` it first."
            )
        self._changed.update(shapes)
        if trained:
            self._use_training_precision()

    @torch.no_grad()
    def export(self, folder: Path) -> None:
        """Fill an empty folder in the source's layout, with each adapter folded into its layer's weight."""
        changed = {name: tensor for name, tensor in self.stored_tensors().items() if ".lora_" not in name}
        for name, module in self.named_modules():
            if hasattr(module, "lora_A"):  # one of peft's layers
                layer: Any = module
                changed[f"{name}.weight"] = layer.weight.float() + layer.get_delta_weight("default").float()
        self._export(folder, changed)

    def parameters_under_lora(self, rank: int) -> int | None:
        """Return how many weights adapters of this rank would train, with the heads. None if the backbone is frozen."""
        layers = self._linear_layers()
        if not layers:
            return None
        adapters = rank * sum(layer.in_features + layer.out_features for layer in layers)
        return adapters + sum(parameter.numel() for head in self._heads() for parameter in head.parameters())

    def _use_training_precision(self) -> None:
        self.is_trained = True
        self._mixed = self._mixed or not self._is_float32()
        self._autocasts = self._mixed
        for name, parameter in self.named_parameters():
            if _stored_name(name) in self._changed:
                parameter.data = parameter.data.float()

    def _is_float32(self) -> bool:
        return all(parameter.dtype == torch.float32 for parameter in self.parameters())

    def _tensors(self) -> dict[str, Tensor]:
        return {_stored_name(name): tensor for name, tensor in self.state_dict(keep_vars=True).items()}

    def _linear_layers(self) -> set[nn.Linear]:
        return {layer for module in self._backbone() for layer in module.modules() if isinstance(layer, nn.Linear)}

    def _add_lora(self, rank: int) -> None:
        require("peft", "vlm")
        from vla_rl.policies._lora import add_adapters

        layers = self._linear_layers()
        if not layers:
            raise UserError("With a frozen backbone, LoRA has nothing to adapt. Leave out policy.lora.")
        add_adapters(self, layers, rank)
        self.eval()

    def _use_checkpointing(self) -> None:
        # A closure would not do: a deep copy of the policy would go on running the original's layers.
        for layer in self.repeated_layers():
            layer.forward = functools.partial(_recomputed, layer.forward)  # type: ignore[method-assign]


def _recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a layer without keeping its activations. The backward pass runs it again."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    from torch.utils.checkpoint import checkpoint

    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _stored_name(name: str) -> str:
    """A tensor keeps its name when LoRA wraps its layer."""
    return name.replace(".base_layer.", ".")
