"""A policy on someone else's weights: precision, LoRA, gradient checkpointing, and storing only what changed."""

import abc
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vla_rl._support.errors import UserError, check_count, check_flag, require
from vla_rl.policies._base import BasePolicy
from vla_rl.policies._source import Source


class Pretrained(BasePolicy):
    """A family's constructor is `(source, device, dtype, *, its own settings)`, and leaves it in eval mode.

    `dtype` None asks for the precision that its authors run it in. On the meta device it reads no weights, but still
    checks every tensor's name and shape that can be known, and leaves open what only acting needs settled.
    """

    checkpoint_parameters: int  # all that the source's weight files hold, used or not
    resolved_settings: dict[str, Any]  # the constructor's own, as it resolved them

    def __init__(self, source: Source) -> None:
        super().__init__()
        self._source = source
        self._changed: set[str] = set()  # tensors that earlier training has changed
        self._mixed = False  # float32 weights are trained, and computed with in bfloat16

    @classmethod
    @abc.abstractmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        """From a checkpoint's config.json."""

    @abc.abstractmethod
    def _backbone(self) -> list[nn.Module]:
        """The large modules that are trained, in full or through LoRA. Only those that the actions depend on."""

    @abc.abstractmethod
    def _heads(self) -> list[nn.Module]:
        """The small modules that are trained, always in full."""

    @abc.abstractmethod
    def _conventions(self) -> dict[str, Any]:
        """For people, as JSON: how it reads frames, state and text, and what its numbers mean."""

    @abc.abstractmethod
    def _export(self, folder: Path, changed: dict[str, Tensor]) -> None:
        """Fill `folder` in the source's layout. `changed` has this module's own names, with LoRA merged."""

    @property
    def released_as(self) -> str | None:
        """The name of its repository or folder, while it has not been trained."""
        return None if self._changed else Path(self._source.name).name

    @property
    def rl_learning_rate(self) -> float:
        """RLinf's with LoRA, and SimpleVLA-RL's without."""
        return 2e-5 if self.config["settings"]["lora"] else 5e-6

    def _use_checkpointing(self) -> None:
        from torch.utils.checkpoint import checkpoint

        def recomputed(forward: Any) -> Any:
            def run(*args: Any, **kwargs: Any) -> Any:
                if not torch.is_grad_enabled():
                    return forward(*args, **kwargs)
                return checkpoint(forward, *args, use_reentrant=False, **kwargs)

            return run

        for block in self.repeated_layers():
            block.forward = recomputed(block.forward)  # type: ignore[method-assign]

    def _tune(self, lora: int | None, checkpointing: bool) -> None:
        """Mark what is trained. Weights stay in their precision until training begins."""
        check_flag("policy.checkpointing", checkpointing)
        self.requires_grad_(False)
        if lora is not None:
            self._add_lora(lora)
        for module in self._heads() if lora else [*self._heads(), *self._backbone()]:
            module.requires_grad_(True)
        if checkpointing:
            if not self._backbone():
                raise UserError("Checkpointing saves nothing with a frozen backbone. Leave out policy.checkpointing.")
            self._use_checkpointing()

    def _add_lora(self, rank: int) -> None:
        check_count("policy.lora", rank, 1, 1024)
        require("peft", "vlm")
        from peft import LoraConfig, inject_adapter_in_model

        inside = {id(part) for module in self._backbone() for part in module.modules() if isinstance(part, nn.Linear)}
        if not inside:
            raise UserError("With a frozen backbone, LoRA has nothing to adapt. Leave out policy.lora.")
        targets = [name for name, module in self.named_modules() if id(module) in inside]
        inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), self)
        self.eval()

    def prepare_training(self) -> None:
        """A step of 1e-5 would vanish in bfloat16, so what is trained is kept in float32."""
        self._mixed = not self.scores_exactly
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
                self._changed.add(_plain(name))

    def precision(self) -> AbstractContextManager:
        device = next(self.parameters()).device.type
        return torch.autocast(device, torch.bfloat16, enabled=self._mixed, cache_enabled=False)

    @property
    def scores_exactly(self) -> bool:
        return not self._mixed and all(parameter.dtype == torch.float32 for parameter in self.parameters())

    def stored_tensors(self) -> dict[str, Tensor]:
        heads = {id(tensor) for head in self._heads() for tensor in head.state_dict(keep_vars=True).values()}
        tensors = {_plain(name): tensor for name, tensor in self.state_dict(keep_vars=True).items()}
        return {name: own.detach() for name, own in tensors.items() if name in self._changed or id(own) in heads}

    def _expect(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Take note of the tensors that a trained checkpoint is about to restore."""
        own = {_plain(name): tuple(tensor.shape) for name, tensor in self.state_dict().items()}
        if wrong := sorted(name for name, shape in shapes.items() if own.get(name) != shape):
            raise UserError(
                f"The trained tensor {wrong[0]} has no place under these settings. Keep those that it was trained "
                "with, or `vla-rl export` it first."
            )
        self._changed |= shapes.keys()

    @torch.no_grad()
    def _merged(self) -> dict[str, Tensor]:
        """What training changed, with each adapter folded into its layer's weight."""
        changed = {name: tensor for name, tensor in self.stored_tensors().items() if ".lora_" not in name}
        for name, module in self.named_modules():
            if hasattr(module, "lora_A"):
                layer: Any = module
                changed[f"{name}.weight"] = layer.weight.float() + layer.get_delta_weight("default").float()
        return changed


def _plain(name: str) -> str:
    """A tensor keeps its name when LoRA wraps its layer."""
    return name.replace(".base_layer.", ".")
