"""The pairwise critic's reader on a VLM, which LoRA adapts."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._nn.vlms.loading import encode, load_vlm
from vla_rl._support.errors import UserError, require
from vla_rl.progress._pairwise_net import WIDTH

_RANK = 16
_ADAPTED = r"(?!.*vis(ion|ual)).*\.(q|k|v|o)_proj"  # the language model's attention


class VlmReader(nn.Module):
    """A frame's vector is the VLM's last state, after that moment's views and a question about the task."""

    lessons_a_step, frames_a_lesson, frames_a_pass = 2, 4, 8
    learning_rate = 2e-4

    def __init__(self, name: str, device: torch.device) -> None:
        require("peft", "vlm")
        from peft import LoraConfig, inject_adapter_in_model

        super().__init__()
        model, self._processor = load_vlm(name, device)
        try:
            inject_adapter_in_model(LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules=_ADAPTED), model)
        except ValueError:
            raise UserError(f"{name} has no attention layers that LoRA can adapt. Choose another vlm.") from None
        self.vlm = model.base_model
        for parameter in self.vlm.parameters():
            parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
        width = model.config.get_text_config().hidden_size
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, WIDTH))

    def prepare(self, frames: np.ndarray) -> Tensor:
        return torch.tensor(frames)

    def forward(self, clips: Sequence[dict[int, Tensor]], instructions: Sequence[str]) -> Tensor:
        """[B, T, WIDTH]. Each clip has T frames for some of the cameras, by their number."""
        return torch.stack([self._read(clip, text) for clip, text in zip(clips, instructions, strict=True)])

    def _read(self, clip: dict[int, Tensor], instruction: str) -> Tensor:
        question = f"The robot's task: {instruction}\nHow far has it come?"
        moments = zip(*(clip[camera].numpy() for camera in sorted(clip)), strict=True)
        inputs = encode(self._processor, [[*views, question] for views in moments])
        device, dtype = self.vlm.device, self.vlm.dtype
        inputs = {key: value.to(device, dtype if value.is_floating_point() else None) for key, value in inputs.items()}
        return self.out(self.vlm(**inputs, use_cache=False).last_hidden_state[:, -1].float())
