"""Any Hugging Face VLM as a backbone, under any head."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._nn.vlms.loading import encode, load_vlm
from vla_rl._settings.fields import checked
from vla_rl._settings.policies import VlmPolicySettings
from vla_rl._support.errors import UserError
from vla_rl.policies._base import Inputs
from vla_rl.policies._headed import Headed
from vla_rl.policies._heads import make_head
from vla_rl.policies._pretrained import Pretrained
from vla_rl.policies._source import Source
from vla_rl.types import ActionSpec, Observation, on_host

_PROMPT = "What should the robot do to {}?"
_ARM_WIDTH = 128
_HEAD_LEARNING_RATE = 3e-4  # under RL, when only new weights are trained


class VlmPolicy(Headed, Pretrained):
    """The VLM reads the frames and the instruction. Its last hidden state and their mean join the arm's state.

    `_layout` comes from the data: its `cameras`, `image_size`, `state_size` and `action_spec`.
    """

    family = "vlm"

    @checked(VlmPolicySettings)
    def __init__(
        self,
        source: Source,
        device: torch.device,
        dtype: torch.dtype | None,
        *,
        head: str = VlmPolicySettings.head,
        horizon: int = VlmPolicySettings.horizon,
        width: int = VlmPolicySettings.width,
        freeze_backbone: bool = VlmPolicySettings.freeze_backbone,
        _layout: dict[str, Any],
    ) -> None:
        super().__init__(source)
        self.resolved_settings = {
            "head": head,
            "horizon": horizon,
            "width": width,
            "freeze_backbone": freeze_backbone,
            "_layout": _layout,
        }
        self.cameras = tuple(_layout["cameras"])
        self.image_size = _layout["image_size"]
        self.horizon = horizon
        self.action_spec = ActionSpec.from_json(_layout["action_spec"])
        self._state_size = _layout["state_size"]
        self._frozen = freeze_backbone

        model, self._processor = load_vlm(str(source.folder()), device, dtype)
        self.checkpoint_parameters = sum(parameter.numel() for parameter in model.parameters())
        self.vlm = model.base_model  # without the vocabulary's logits
        _keep_frames_small(self._processor, model.config, self.image_size)
        hidden = model.config.get_text_config().hidden_size
        self.top = nn.ModuleDict(
            {
                "scene": nn.Sequential(nn.LayerNorm(2 * hidden), nn.Linear(2 * hidden, width)),
                "arm": nn.Sequential(nn.Linear(self._state_size, _ARM_WIDTH), nn.GELU()),
                "trunk": nn.Sequential(nn.Linear(width + _ARM_WIDTH, width), nn.GELU(), nn.LayerNorm(width)),
            }
        )
        self.head = make_head(head, width, horizon, self.action_spec.size)
        self._add_scaling(self._state_size)
        self._changed.update(["state_scaling", "action_scaling"])
        self.to(device)
        self.eval()

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        """Return False: a VLM is no policy until `vla-rl sft` has given it a head."""
        return False

    @property
    def encodes_once(self) -> bool:
        """Whether cloning keeps the VLM's output for each frame."""
        return self._frozen

    @property
    def rl_learning_rate(self) -> float:
        """A new head's rate, unless RL trains the VLM too."""
        if self._frozen or self.head.freezes_backbone:
            return _HEAD_LEARNING_RATE
        return super().rl_learning_rate

    def prepare_inputs(self, obs: Observation) -> Inputs:
        """Return the state, with frames and text, or with a frozen VLM's output for those."""
        self._check_state(obs, self._state_size)
        inputs: Inputs = {camera: obs.images[camera] for camera in self.cameras}
        inputs["text"] = np.array(obs.instruction)
        if self._frozen:
            with torch.no_grad():
                inputs = {"pooled": on_host(self._pooled(inputs))}
        inputs["state"] = obs.state
        return inputs

    def repeated_layers(self) -> list[nn.Module]:
        """Return the VLM's transformer layers."""
        from transformers.modeling_layers import GradientCheckpointingLayer

        return [module for module in self.vlm.modules() if isinstance(module, GradientCheckpointingLayer)]

    def conventions(self) -> dict[str, Any]:
        """Return, for people, its parts and how it reads frames and text."""
        return {
            "backbone": self.source.name,
            "head": self.resolved_settings["head"],
            "prompt": _PROMPT,
            "frames": "upright",
        }

    def _encode(self, inputs: Inputs) -> Tensor:
        pooled = self.on_device(inputs["pooled"]) if self._frozen else self._pooled(inputs)
        scene = self.top["scene"](pooled)
        arm = self.top["arm"](self._scaled_state(inputs))
        return self.top["trunk"](torch.cat([scene, arm], -1))

    def _pooled(self, inputs: Inputs) -> Tensor:
        """Return [B, 2 * hidden]: the last token's state, and the mean of all."""
        prompts = [
            [*(inputs[camera][row] for camera in self.cameras), _PROMPT.format(text)]
            for row, text in enumerate(inputs["text"])
        ]
        # On the right, a causal model cannot see the padding, and no position shifts.
        self._processor.tokenizer.padding_side = "right"
        tensors = {
            name: value.to(self.vlm.device, self.vlm.dtype if value.is_floating_point() else None)
            for name, value in encode(self._processor, prompts).items()
        }
        states = self.vlm(**tensors, use_cache=False).last_hidden_state.float()
        mask = tensors["attention_mask"]
        mean = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        last = states[torch.arange(len(states)), mask.cumsum(1).argmax(1)]
        return torch.cat([last, mean], -1)

    def _backbone(self) -> list[nn.Module]:
        return [] if self._frozen else [self.vlm]

    def _heads(self) -> list[nn.Module]:
        return [self.top, self.head]

    def _export(self, folder: Path, changed: dict[str, Tensor]) -> None:
        raise UserError("A VLM's layout has no place for an action head. Share the checkpoint's folder as it is.")


def _keep_frames_small(processor: Any, config: Any, image_size: int) -> None:
    """SmolVLM would enlarge every frame to 512 px, which costs up to 64 times the work and shows nothing more."""
    images = getattr(processor, "image_processor", None)
    if images is None or not hasattr(images, "max_image_size") or not hasattr(config, "scale_factor"):
        return
    token_side = config.vision_config.patch_size * config.scale_factor  # in pixels
    side = min(math.ceil(image_size / token_side) * token_side, images.max_image_size["longest_edge"])
    images.size = {"longest_edge": side}
    images.max_image_size = {"longest_edge": side}
    processor.image_seq_len = (side // token_side) ** 2
