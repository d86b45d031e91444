"""The pairwise model's reader on a VLM, which LoRA adapts."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._nn.pair_head import WIDTH
from vla_rl._nn.vlms.loading import encode, load_vlm, to_model
from vla_rl._support.errors import UserError, require
from vla_rl.progress._pairwise.network import PreparedViews

_LORA_RANK = 16
_LORA_TARGETS = r"(?!.*vis(ion|ual)).*\.(q|k|v|o)_proj"  # the language model's attention


class VLMReader(nn.Module):
    """A frame's vector is the VLM's last hidden state, after that moment's views and a question about the task."""

    clips_per_step = 2
    frames_per_clip = 4  # in a training step
    frames_per_pass = 8  # when scoring
    learning_rate = 2e-4

    def __init__(self, name: str, device: str) -> None:
        require("peft", "vlm")
        from peft import LoraConfig, inject_adapter_in_model

        super().__init__()
        model, self._processor = load_vlm(name, device)
        try:
            inject_adapter_in_model(
                LoraConfig(r=_LORA_RANK, lora_alpha=_LORA_RANK, target_modules=_LORA_TARGETS), model
            )
        except ValueError:
            raise UserError(f"{name} has no attention layers that LoRA can adapt. Choose another vlm.") from None
        self.vlm = model.base_model
        for parameter in self.vlm.parameters():
            if parameter.requires_grad:  # bfloat16 would round small updates away
                parameter.data = parameter.data.float()
        hidden_size = model.config.get_text_config().hidden_size
        self.out = nn.Sequential(nn.LayerNorm(hidden_size), nn.Linear(hidden_size, WIDTH))

    def prepare(self, frames: np.ndarray) -> Tensor:
        """Return one camera's frames as they are, on the host, where the VLM's processor reads them."""
        return torch.tensor(frames)

    def forward(self, clips: Sequence[PreparedViews], instructions: Sequence[str]) -> Tensor:
        """Return vectors [B, T, WIDTH]."""
        return torch.stack([self._read(clip, text) for clip, text in zip(clips, instructions, strict=True)])

    def _read(self, clip: PreparedViews, instruction: str) -> Tensor:
        question = f"The robot's task: {instruction}\nHow far has it come?"
        cameras = [clip[camera].numpy() for camera in sorted(clip)]
        prompts = [[*views, question] for views in zip(*cameras, strict=True)]
        inputs = to_model(encode(self._processor, prompts), self.vlm)
        last_states = self.vlm(**inputs, use_cache=False).last_hidden_state[:, -1]
        return self.out(last_states.float())
