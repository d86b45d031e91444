"""pi0 and pi0.5: a PaliGemma, and a smaller Gemma as the expert."""

from typing import Any

import torch
from lerobot.policies.common import vla_utils
from lerobot.policies.pi0.modeling_pi0 import PI0Pytorch
from lerobot.policies.pi05.modeling_pi05 import PI05Pytorch
from torch import Tensor
from torch.nn import functional

from vla_rl.policies._flow import Velocity
from vla_rl.policies._lerobot.network import Network, by_layer, prefix_mask
from vla_rl.policies._lerobot.transformer import Norm, project


class Pi(Network):
    """pi0 gives the expert the state as a token, and mixes time into the actions. pi0.5 feeds time to its norms."""

    def __init__(self, config: Any, dtype: torch.dtype | None) -> None:
        config.dtype = dtype or config.dtype
        self._is_pi05 = config.type == "pi05"
        self.model = PI05Pytorch(config) if self._is_pi05 else PI0Pytorch(config)
        self._trunk = self.model.paligemma_with_expert
        self._language = self._trunk.paligemma.model.language_model
        self.expert = self._trunk.gemma_expert.model

    def embed_images(self, images: Tensor) -> Tensor:
        """Return image tokens [B, cameras, tokens, width], for images [B, cameras, 3, h, w] in [0, 1]."""
        config = self.model.config
        pixels = images.flatten(0, 1)
        if pixels.shape[2:] != config.image_resolution:
            pixels = vla_utils.resize_with_pad_torch(pixels, *config.image_resolution)
        return self._trunk.embed_image(pixels * 2 - 1).to(config.dtype).unflatten(0, images.shape[:2])

    def read_prefix(self, image_tokens: Tensor, text: Tensor, text_mask: Tensor, state: Tensor) -> Tensor:
        """Return the keys and values that the expert reads, [B, expert layers, 2, K, S, d]."""
        images = image_tokens.flatten(1, 2)
        words = self._trunk.embed_language_tokens(text)
        mask = functional.pad(text_mask, (images.shape[1], 0), value=True)
        return self._run_language_model([images, words], mask.cumsum(1) - 1, mask[:, None])

    def velocity(self, prefix: Tensor, text_mask: Tensor, state: Tensor) -> Velocity:
        """Return the expert's velocity. pi0.5 ignores `state`: if it reads one at all, that is in the text."""
        dtype = self._expert_dtype
        chunk = self.model.config.chunk_size
        state_tokens = [] if self._is_pi05 else [project(self.model.state_proj, self._pad_state(state)).to(dtype)]
        is_action = torch.arange(len(state_tokens) + chunk, device=prefix.device) >= len(state_tokens)
        visible_within = is_action[:, None] | ~is_action  # the state does not attend to the actions
        placement = self._place_suffix(prefix_mask(prefix, text_mask), visible_within)

        layers = self._layers(self.expert.layers, dtype)
        final_norm = self._norm(self.expert.norm, dtype)
        seen = by_layer(prefix, dtype)

        def velocity(x: Tensor, time: Tensor) -> Tensor:
            if self._is_pi05:
                hidden = self.model.action_in_proj(x).to(dtype)
                condition = self._time_condition(time)
            else:
                hidden = torch.cat([*state_tokens, self._embed_actions_with_time(x, time)], 1)
                condition = None
            for layer, keys_values in zip(layers, seen, strict=True):
                hidden, _ = layer.self_attend(hidden, placement, keys_values, condition)
            return project(self.model.action_out_proj, final_norm(hidden, condition).hidden[:, -chunk:])

        return velocity

    def _norm(self, module: Any, dtype: torch.dtype) -> Norm:
        if module.dense is not None:
            return Norm(module.eps, modulation=module.dense)
        return Norm(module.eps, scale=(1 + module.weight.float()).to(dtype))

    def _angles(self, decoder: Any, positions: Tensor) -> Tensor:
        # In bfloat16, lerobot and openpi both round these frequencies along with the weights.
        return positions[..., None].float() * decoder.rotary_emb.inv_freq.float()

    def _time_condition(self, time: Tensor) -> Tensor:
        hidden = functional.silu(self.model.time_mlp_in(self._embed_time(time)))
        return functional.silu(self.model.time_mlp_out(hidden))
