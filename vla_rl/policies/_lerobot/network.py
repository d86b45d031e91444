"""lerobot's networks, as the three steps that RL needs apart: the vision tower, the prefix, and the expert's velocity.

The prefix is the sequence that the language model reads: image tokens, for SmolVLA the state, and last the text.
Cameras that are not fed are left out of it. lerobot encodes a blank frame for each and masks it, to no effect.
"""

import abc
from collections.abc import Iterator
from typing import Any

import torch
from lerobot.policies.common import vla_utils
from torch import Tensor, nn
from torch.nn import functional

from vla_rl.policies._flow import Velocity
from vla_rl.policies._lerobot.transformer import KeysValues, Layer, Norm, Placement, compute_dtype, place


class Network(abc.ABC):
    """One of lerobot's models, which holds the weights, and the passes through it."""

    model: Any  # lerobot's, with its parameters on the meta device at first
    expert: Any  # the action expert's decoder
    _language: Any  # the VLM's decoder

    @property
    def vocabulary(self) -> int:
        """The number of tokens that it has embeddings for."""
        return self._language.embed_tokens.num_embeddings

    @property
    def prefix_dtype(self) -> torch.dtype:
        """The precision that the language model computes in."""
        return compute_dtype(self._language.layers[0].self_attn.q_proj)

    @abc.abstractmethod
    def embed_images(self, images: Tensor) -> Tensor:
        """Return image tokens [B, cameras, tokens, width], for images [B, cameras, 3, h, w] in [0, 1]."""

    @abc.abstractmethod
    def read_prefix(self, image_tokens: Tensor, text: Tensor, text_mask: Tensor, state: Tensor) -> Tensor:
        """Return the keys and values that the expert reads, [B, expert layers, 2, K, S, d]."""

    @abc.abstractmethod
    def velocity(self, prefix: Tensor, text_mask: Tensor, state: Tensor) -> Velocity:
        """Return the expert's velocity. What depends on neither x nor time is computed here, once for all steps."""

    def use_tokenizer(self, tokenizer: Any) -> None:  # noqa: B027
        """Take what the prefix needs of the tokenizer."""

    def projections(self, frozen_prefix: bool) -> list[nn.Module]:
        """Return the linear layers into and out of the expert."""
        return [module for module in self.model.children() if isinstance(module, nn.Linear)]

    def prefix_layers(self) -> list[nn.Module]:
        """Return the decoder's parts that the expert depends on. Of the last such layer, only keys and values."""
        *whole, last = self._prefix_decoder_layers()
        return [*whole, last.input_layernorm, last.self_attn.k_proj, last.self_attn.v_proj]

    def prefix_parameters(self) -> Iterator[nn.Parameter]:
        """Yield the weights that `read_prefix` may read."""
        return self._language.parameters()

    def expert_tensors(self) -> Iterator[Tensor]:
        """Yield the weights and buffers that `velocity` may read."""
        yield from self.expert.buffers()
        for module in (self.expert, *self.projections(frozen_prefix=False)):
            yield from module.parameters()

    @abc.abstractmethod
    def _norm(self, module: Any, dtype: torch.dtype) -> Norm: ...

    @abc.abstractmethod
    def _angles(self, decoder: Any, positions: Tensor) -> Tensor:
        """The rotary angles [B, L, d / 2] of positions [B, L]."""

    @property
    def _layer_stride(self) -> int:
        """Layer i of the expert reads layer i * stride of the language model."""
        return len(self._language.layers) // len(self.expert.layers)

    @property
    def _expert_dtype(self) -> torch.dtype:
        return compute_dtype(self.expert.layers[0].self_attn.q_proj)

    def _prefix_decoder_layers(self) -> list[Any]:
        layers = list(self._language.layers)
        return layers[: len(layers) - self._layer_stride + 1]

    def _layers(self, modules: Any, dtype: torch.dtype) -> list[Layer]:
        return [
            Layer(module, self._norm(module.input_layernorm, dtype), self._norm(module.post_attention_layernorm, dtype))
            for module in modules
        ]

    def _place(self, decoder: Any, positions: Tensor, visible: Tensor, dtype: torch.dtype) -> Placement:
        group_size = decoder.layers[0].self_attn.num_key_value_groups
        return place(self._angles(decoder, positions), visible, group_size, dtype)

    def _run_language_model(self, embeddings: list[Tensor], positions: Tensor, visible: Tensor) -> Tensor:
        dtype = self.prefix_dtype
        hidden = torch.cat([part.to(dtype) for part in embeddings], 1)
        placement = self._place(self._language, positions, visible, dtype)
        *whole, last = self._layers(self._prefix_decoder_layers(), dtype)
        offered = []
        for layer in whole:
            hidden, keys_values = layer.self_attend(hidden, placement)
            offered.append(keys_values)
        offered.append(last.keys_values(hidden, placement))
        tensors = [tensor for keys_values in offered[:: self._layer_stride] for tensor in keys_values]
        return torch.stack(tensors, 1).unflatten(1, (-1, 2))

    def _place_suffix(self, prefix_mask: Tensor, visible_within: Tensor) -> Placement:
        """Place the expert's L tokens after the prefix. `visible_within`, [L, L], says which of them see which."""
        rows = len(prefix_mask)
        length = len(visible_within)
        positions = prefix_mask.sum(1, keepdim=True) + torch.arange(length, device=prefix_mask.device)
        visible = torch.cat([prefix_mask[:, None].expand(-1, length, -1), visible_within.expand(rows, -1, -1)], 2)
        return self._place(self.expert, positions, visible, self._expert_dtype)

    def _embed_time(self, time: Tensor) -> Tensor:
        """From [B] to float32 [B, 1, width]."""
        config = self.model.config
        width = self.model.action_in_proj.out_features
        waves = vla_utils.create_sinusoidal_pos_embedding(
            time, width, config.min_period, config.max_period, time.device
        )
        return waves.float()[:, None]

    def _embed_actions_with_time(self, x: Tensor, time: Tensor) -> Tensor:
        actions = self.model.action_in_proj(x)
        waves = self._embed_time(time).to(actions.dtype).expand_as(actions)
        mixed = self.model.action_time_mlp_in(torch.cat([actions, waves], 2))
        return self.model.action_time_mlp_out(functional.silu(mixed)).to(self._expert_dtype)

    def _pad_state(self, state: Tensor) -> Tensor:
        """From [B, size] to one token's input, [B, 1, padded size]."""
        return vla_utils.pad_vector(state, self.model.config.max_state_dim)[:, None]


def prefix_mask(prefix: Tensor, text_mask: Tensor) -> Tensor:
    """Return which of the prefix's S tokens are not padding, [B, S]. Only the text at its end has any."""
    return functional.pad(text_mask, (prefix.shape[-2] - text_mask.shape[1], 0), value=True)


def by_layer(prefix: Tensor, dtype: torch.dtype) -> list[KeysValues]:
    """Return the result of `read_prefix` as each layer's keys and values."""
    return [KeysValues(*layer.unbind(1)) for layer in prefix.to(dtype).unbind(1)]
