"""The vision transformers, under timm's tensor names."""

import re
import statistics
from collections import OrderedDict
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vla_rl.policies._source import Shapes

_TIMM_ID = re.compile(r"vit_(?P<size>\w+)_patch(?P<patch>\d+)_(?P<kind>reg4_dinov2|dinov2|siglip_\d+|\d+)(\..*)?")
_EPSILON = 1e-6
_REGISTERS = 4


class _Sizes(NamedTuple):
    width: int
    mlp_width: int
    depth: int
    heads: int
    patch: int = 0  # pixels along a patch's side


_SIZES = {
    "tiny": _Sizes(192, 768, 12, 3),
    "small": _Sizes(384, 1536, 12, 6),
    "base": _Sizes(768, 3072, 12, 12),
    "large": _Sizes(1024, 4096, 24, 16),
    "so400m": _Sizes(1152, 4304, 27, 16),
}


class Tower(nn.Module):
    """A plain, DINOv2 or SigLIP ViT. `found` has the shapes of its stored tensors."""

    def __init__(self, timm_id: str, side: int, found: Shapes) -> None:
        super().__init__()
        parts = _TIMM_ID.fullmatch(timm_id)
        if not parts or parts["size"] not in _SIZES:
            raise ValueError(f"the tower {timm_id} is no plain, DINOv2 or SigLIP ViT")
        sizes = _stored_sizes(_SIZES[parts["size"]]._replace(patch=int(parts["patch"])), found)
        width = sizes.width
        if width % sizes.heads or sizes.depth < 2:
            raise ValueError(f"{sizes.depth} blocks of width {width} cannot be a {timm_id}")
        is_siglip = parts["kind"].startswith("siglip")
        has_registers = parts["kind"].startswith("reg4")
        has_layer_scale = "dinov2" in parts["kind"]

        self.side = side
        self.width = width
        self.patches = (side // sizes.patch) ** 2
        positions = self.patches if is_siglip or has_registers else self.patches + 1  # and the class token's
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, width, sizes.patch, sizes.patch)))
        self.cls_token = None if is_siglip else nn.Parameter(torch.empty(1, 1, width))
        self.reg_token = nn.Parameter(torch.empty(1, _REGISTERS, width)) if has_registers else None
        self.pos_embed = nn.Parameter(torch.empty(1, positions, width))
        self.blocks = nn.ModuleList(_Block(sizes, has_layer_scale) for _ in range(sizes.depth))
        self.norm = nn.LayerNorm(width)
        self.attn_pool = _attention_pool(sizes) if is_siglip else None

    def prune(self) -> None:
        """Drop what checkpoints store, but no action depends on: OpenVLA reads the second-to-last block."""
        del self.blocks[-1]
        del self.norm
        del self.attn_pool

    def forward(self, pixels: Tensor) -> Tensor:
        """Return P patches [B, P, width] for pixels [B, 3, side, side], once `prune` has run."""
        x = self.patch_embed(pixels.to(self.pos_embed.dtype)).flatten(2).mT
        leading = [token.expand(len(x), -1, -1) for token in (self.cls_token, self.reg_token) if token is not None]
        if self.reg_token is None:
            x = torch.cat([*leading, x], 1) + self.pos_embed
        else:
            x = torch.cat([*leading, x + self.pos_embed], 1)
        for block in self.blocks:
            x = block(x)
        return x[:, -self.patches :]


def mlp(*widths: int) -> nn.Sequential:
    """Return linear layers named fc1, fc2 and so on, with GELU between them."""
    layers = nn.Sequential()
    for number in range(1, len(widths)):
        if number > 1:
            layers.add_module(f"gelu{number - 1}", nn.GELU())
        layers.add_module(f"fc{number}", nn.Linear(widths[number - 1], widths[number]))
    return layers


class _Block(nn.Module):
    def __init__(self, sizes: _Sizes, has_layer_scale: bool) -> None:
        super().__init__()
        width = sizes.width
        self._heads = sizes.heads
        self.norm1 = nn.LayerNorm(width, _EPSILON)
        self.norm2 = nn.LayerNorm(width, _EPSILON)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp = mlp(width, sizes.mlp_width, width)
        self.ls1 = _LayerScale(width) if has_layer_scale else nn.Identity()
        self.ls2 = _LayerScale(width) if has_layer_scale else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        """Apply attention and then the MLP to [B, tokens, width]."""
        qkv = self.attn["qkv"](self.norm1(x)).unflatten(2, (3, self._heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each [B, heads, tokens, width / heads]
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        x = x + self.ls1(self.attn["proj"](attended))
        return x + self.ls2(self.mlp(self.norm2(x)))


class _LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale_factor = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        """Scale each channel."""
        return x * self.scale_factor


def _attention_pool(sizes: _Sizes) -> nn.Module:
    """Only its tensors, to check a checkpoint against."""
    width = sizes.width
    pool = nn.ModuleDict(
        {
            "q": nn.Linear(width, width),
            "kv": nn.Linear(width, 2 * width),
            "proj": nn.Linear(width, width),
            "norm": nn.LayerNorm(width),
            "mlp": mlp(width, sizes.mlp_width, width),
        }
    )
    pool.latent = nn.Parameter(torch.empty(1, 1, width))
    return pool


def _stored_sizes(usual: _Sizes, found: Shapes) -> _Sizes:
    """If the stored tensors are of another width than the timm id's, they give the sizes."""
    width = _commonest(found, r"blocks\.\d+\.norm\d\.\w+", 0, usual.width)
    if width == usual.width:
        return usual
    return _Sizes(
        width=width,
        mlp_width=_commonest(found, r"blocks\.\d+\.mlp\.fc1\.\w+", 0, usual.mlp_width),
        depth=len({name.split(".")[1] for name in found if name.startswith("blocks.")}),
        heads=usual.heads,
        patch=_commonest(found, r"patch_embed\.proj\.weight", -1, usual.patch),
    )


def _commonest(found: Shapes, pattern: str, axis: int, default: int) -> int:
    """A vote, so that one misshapen tensor is blamed, and not all the others."""
    sizes = [shape[axis] for name, shape in found.items() if shape and re.fullmatch(pattern, name)]
    return statistics.mode(sizes or [default])
