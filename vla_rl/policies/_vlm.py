"""Any Hugging Face VLM as a backbone, under any head."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._nn.vlms.loading import encode, load_vlm
from vla_rl._support.errors import UserError, check_flag
from vla_rl.policies._base import Inputs
from vla_rl.policies._headed import Headed
from vla_rl.policies._heads import check_head, make_head
from vla_rl.policies._pretrained import Pretrained
from vla_rl.policies._source import Source
from vla_rl.types import ActionSpec, Observation

_PROMPT = "What should the robot do to {}?"
_ARM_WIDTH = 128


class VlmPolicy(Headed, Pretrained):
    """The VLM reads the frames and the instruction. Its last hidden state and their mean join the arm's state."""

    family = "vlm"

    def __init__(
        self,
        source: Source,
        device: torch.device,
        dtype: torch.dtype | None,
        *,
        head: str = "residual",
        horizon: int = 8,
        width: int = 256,
        freeze_backbone: bool = False,
        _layout: dict[str, Any],
    ) -> None:
        super().__init__(source)
        check_head(head, width, horizon)
        check_flag("policy.freeze_backbone", freeze_backbone)
        self.resolved_settings = {"head": head, "horizon": horizon, "width": width, "freeze_backbone": freeze_backbone}
        self.resolved_settings["_layout"] = _layout
        self.cameras, self.image_size, self.horizon = tuple(_layout["cameras"]), _layout["image_size"], horizon
        self.action_spec, self._frozen = ActionSpec.from_json(_layout["action_spec"]), freeze_backbone

        whole, self._processor = load_vlm(str(source.folder()), device, dtype)
        self.checkpoint_parameters = sum(parameter.numel() for parameter in whole.parameters())
        self.vlm = whole.base_model  # without the vocabulary's logits
        _keep_small(self._processor, whole.config, self.image_size)
        hidden = whole.config.get_text_config().hidden_size
        self.top = nn.ModuleDict(
            {
                "scene": nn.Sequential(nn.LayerNorm(2 * hidden), nn.Linear(2 * hidden, width)),
                "arm": nn.Sequential(nn.Linear(_layout["state_size"], _ARM_WIDTH), nn.GELU()),
                "trunk": nn.Sequential(nn.Linear(width + _ARM_WIDTH, width), nn.GELU(), nn.LayerNorm(width)),
            }
        )
        self.head = make_head(head, width, horizon, self.action_spec.size)
        self._add_scaling(_layout["state_size"])
        self._changed |= {"state_scaling", "action_scaling"}
        self.to(device).eval()

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        """A VLM is no policy until `vla-rl sft` has given it a head."""
        return False

    @property
    def encodes_once(self) -> bool:
        return self._frozen

    @property
    def rl_learning_rate(self) -> float:
        return 3e-4 if self._frozen or self.head.freezes_backbone else super().rl_learning_rate

    def prepare_inputs(self, obs: Observation) -> Inputs:
        self._check_state(obs, self.resolved_settings["_layout"]["state_size"])
        inputs = {camera: obs.images[camera] for camera in self.cameras} | {"text": np.array(obs.instruction)}
        if self._frozen:
            with torch.no_grad():
                inputs = {"pooled": self._pooled(inputs).cpu().numpy()}
        return inputs | {"state": obs.state}

    def _encode(self, inputs: Inputs) -> Tensor:
        pooled = self.on_device(inputs["pooled"]) if self._frozen else self._pooled(inputs)
        return self.top["trunk"](
            torch.cat([self.top["scene"](pooled), self.top["arm"](self._scaled_state(inputs))], -1)
        )

    def _pooled(self, inputs: Inputs) -> Tensor:
        """[B, 2 * hidden]. Padding goes on the right, where a causal model cannot see it and no position shifts."""
        prompts = [
            [*(inputs[camera][row] for camera in self.cameras), _PROMPT.format(text)]
            for row, text in enumerate(inputs["text"])
        ]
        self._processor.tokenizer.padding_side = "right"
        tensors = {
            name: value.to(self.vlm.device, self.vlm.dtype if value.is_floating_point() else None)
            for name, value in encode(self._processor, prompts).items()
        }
        states, mask = self.vlm(**tensors, use_cache=False).last_hidden_state.float(), tensors["attention_mask"]
        mean = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return torch.cat([states[torch.arange(len(states)), mask.cumsum(1).argmax(1)], mean], -1)

    def _backbone(self) -> list[nn.Module]:
        return [] if self._frozen else [self.vlm]

    def _heads(self) -> list[nn.Module]:
        return [self.top, self.head]

    def repeated_layers(self) -> list[nn.Module]:
        from transformers.modeling_layers import GradientCheckpointingLayer

        return [module for module in self.vlm.modules() if isinstance(module, GradientCheckpointingLayer)]

    def conventions(self) -> dict[str, Any]:
        return {
            "backbone": self.source.name,
            "head": self.resolved_settings["head"],
            "prompt": _PROMPT,
            "frames": "upright",
        }

    def _export(self, folder: Path, changed: dict[str, Tensor]) -> None:
        raise UserError("A VLM's layout has no place for an action head. Share the checkpoint's folder as it is.")


def _keep_small(processor: Any, config: Any, image_size: int) -> None:
    """SmolVLM would enlarge every frame to 512 px, which costs up to 64 times the work and shows nothing more."""
    images = getattr(processor, "image_processor", None)
    if images is None or not hasattr(images, "max_image_size") or not hasattr(config, "scale_factor"):
        return
    cell = config.vision_config.patch_size * config.scale_factor  # the pixels along one token's side
    side = min(-(-image_size // cell) * cell, images.max_image_size["longest_edge"])
    images.size = images.max_image_size = {"longest_edge": side}
    processor.image_seq_len = (side // cell) ** 2
