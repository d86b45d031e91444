"""A decoder layer's arithmetic, on the weights of transformers' Llama and Gemma layers.

lerobot's own forward passes rebuild masks, rotary tables and the prefix's projections in every layer of every denoising
step, and copy lists from the host as they do. These compute the same in far fewer kernels, and can be graphed.

Shapes: B rows, L tokens that attend, S tokens that are attended to, K key-value heads, d numbers in a head.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_BIAS_ALIGNMENT = 16  # the fused attention kernels copy a bias whose rows start elsewhere, in every call


class KeysValues(NamedTuple):
    """What one layer offers to attention."""

    keys: Tensor  # [B, K, S, d]
    values: Tensor


class Placement(NamedTuple):
    """Where a sequence's tokens stand and what each may see. All layers and denoising steps share it."""

    cos: Tensor  # float32 [B, L, 1, d]
    signed_sin: Tensor  # the same, with the first half of each head negated
    bias: Tensor  # [B, 1, L * query heads for each key head, S]: 0 where visible, and -inf elsewhere


def place(angles: Tensor, visible: Tensor, group_size: int, dtype: torch.dtype) -> Placement:
    """Return a placement, from rotary angles [B, L, d / 2] and `visible`, bool [B, L or 1, S]."""
    cos = angles.cos()[:, :, None]
    sin = angles.sin()[:, :, None]
    if visible.shape[1] > 1:
        visible = visible[:, :, None].expand(-1, -1, group_size, -1).flatten(1, 2)
    length = visible.shape[2]
    visible = functional.pad(visible, (0, -length % _BIAS_ALIGNMENT))
    bias = torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, -torch.inf)
    return Placement(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1), bias[:, None, :, :length])


def compute_dtype(linear: Any) -> torch.dtype:
    """Return the precision that a linear layer computes in: autocast's, or else that of its weight."""
    device = linear.weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else linear.weight.dtype


def project(linear: nn.Module, x: Tensor) -> Tensor:
    """Return `linear(x)`, whichever precision each has. lerobot mixes them from layer to layer."""
    return linear(x.to(compute_dtype(linear)))


class Normed(NamedTuple):
    """A norm's output."""

    hidden: Tensor
    gate: Tensor | None  # pi0.5 scales each block's output by this, before the residual is added


@dataclass
class Norm:
    """RMS normalisation, with either a fixed `scale` or a `modulation` that computes scale, shift and gate."""

    eps: float
    scale: Tensor | None = None
    modulation: nn.Module | None = None

    def __call__(self, hidden: Tensor, condition: Tensor | None = None) -> Normed:
        """Normalise `hidden` [B, L, width]. A modulation reads `condition`, [B, 1, width]."""
        with torch.autocast(hidden.device.type, enabled=False):  # the kernel itself sums in float32
            normed = functional.rms_norm(hidden, hidden.shape[-1:], self.scale, self.eps)
        if self.modulation is None or condition is None:
            return Normed(normed, None)
        scale, shift, gate = project(self.modulation, condition).to(hidden.dtype).chunk(3, -1)
        return Normed(torch.addcmul(shift, normed, 1 + scale), gate)


@dataclass
class Layer:
    """One decoder layer. Its projections and MLP are called as modules, so that LoRA, FSDP and checkpointing apply."""

    module: Any
    attention_norm: Norm
    mlp_norm: Norm

    def keys_values(self, hidden: Tensor, placement: Placement) -> KeysValues:
        """Return what `self_attend` would offer, without running the rest of the layer."""
        return self._keys_values(self.attention_norm(hidden).hidden, placement)

    def self_attend(
        self, hidden: Tensor, placement: Placement, prefix: KeysValues | None = None, condition: Tensor | None = None
    ) -> tuple[Tensor, KeysValues]:
        """Return the layer's output, and the keys and values that it attended to: the prefix's, then its own."""
        normed = self.attention_norm(hidden, condition)
        seen = self._keys_values(normed.hidden, placement)
        if prefix is not None:
            seen = KeysValues(torch.cat([prefix.keys, seen.keys], 2), torch.cat([prefix.values, seen.values], 2))
        return self._attend_and_feed_forward(hidden, normed, placement, seen, condition), seen

    def project_prefix(self, prefix: KeysValues) -> KeysValues:
        """Return the keys and values for `cross_attend`: SmolVLA passes the prefix's through this layer's weights."""
        attention = self.module.self_attn
        keys = project(attention.k_proj, prefix.keys.transpose(1, 2).flatten(2)).to(prefix.keys.dtype)
        values = project(attention.v_proj, prefix.values.transpose(1, 2).flatten(2)).to(prefix.values.dtype)
        return KeysValues(self._heads(keys).transpose(1, 2), self._heads(values).transpose(1, 2))

    def cross_attend(self, hidden: Tensor, placement: Placement, seen: KeysValues) -> Tensor:
        """Return the layer's output when its tokens attend to `seen`, and not to each other."""
        return self._attend_and_feed_forward(hidden, self.attention_norm(hidden), placement, seen, None)

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.module.self_attn.head_dim))

    def _keys_values(self, normed: Tensor, placement: Placement) -> KeysValues:
        attention = self.module.self_attn
        keys = _rotate(self._heads(attention.k_proj(normed)), placement).to(normed.dtype)
        values = self._heads(attention.v_proj(normed))
        return KeysValues(keys.transpose(1, 2), values.transpose(1, 2))

    def _attend_and_feed_forward(
        self, hidden: Tensor, normed: Normed, placement: Placement, seen: KeysValues, condition: Tensor | None
    ) -> Tensor:
        attention = self.module.self_attn
        queries = _rotate(self._heads(attention.q_proj(normed.hidden)), placement)
        hidden = _add_residual(hidden, attention.o_proj(_attend(queries, seen, placement.bias)), normed.gate)
        normed = self.mlp_norm(hidden, condition)
        return _add_residual(hidden, self.module.mlp(normed.hidden), normed.gate)


def _rotate(x: Tensor, placement: Placement) -> Tensor:
    """Apply rotary positions to [B, L, heads, d], in float32. Number i pairs with number i + d / 2."""
    partners = x.roll(x.shape[-1] // 2, -1)
    return torch.addcmul(x * placement.cos, partners, placement.signed_sin)


def _attend(queries: Tensor, seen: KeysValues, bias: Tensor) -> Tensor:
    """From queries [B, L, heads, d] to [B, L, heads * d].

    The query heads that share a key head are laid out as further tokens, so that keys and values are never repeated.
    """
    length = queries.shape[1]
    grouped = queries.unflatten(2, (seen.keys.shape[1], -1)).transpose(1, 2)  # [B, K, L, group, d]
    grouped = grouped.to(seen.keys.dtype, memory_format=torch.contiguous_format).flatten(2, 3)
    output = functional.scaled_dot_product_attention(grouped, seen.keys, seen.values, bias)
    return output.unflatten(2, (length, -1)).transpose(1, 2).flatten(2)


def _add_residual(hidden: Tensor, output: Tensor, gate: Tensor | None) -> Tensor:
    return hidden + output if gate is None else torch.addcmul(hidden, output, gate)
