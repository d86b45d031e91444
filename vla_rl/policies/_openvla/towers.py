"""The vision transformers, under timm's tensor names."""

import re
import statistics
from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vla_rl.policies._source import Shapes

_TIMM_ID = re.compile(r"vit_(\w+)_patch(\d+)_(reg4_dinov2|dinov2|siglip_\d+|\d+)(\..*)?")
_SIZES = {  # width, the MLP's width, depth, heads
    "tiny": (192, 768, 12, 3),
    "small": (384, 1536, 12, 6),
    "base": (768, 3072, 12, 12),
    "large": (1024, 4096, 24, 16),
    "so400m": (1152, 4304, 27, 16),
}
_EPSILON = 1e-6


class Tower(nn.Module):
    """Pixels [B, 3, side, side] to the second-to-last block's patches [B, P, width], once `prune` has run."""

    def __init__(self, timm_id: str, side: int, found: Shapes) -> None:
        """`found` are the tower's stored tensors. If they are of another width than the id's, they give its sizes."""
        super().__init__()
        parts = _TIMM_ID.fullmatch(timm_id)
        if not parts or parts[1] not in _SIZES:
            raise ValueError(f"the tower {timm_id} is no plain, DINOv2 or SigLIP ViT")
        (width, inner, depth, heads), patch, kind = _SIZES[parts[1]], int(parts[2]), parts[3]
        if _commonest(found, r"blocks\.\d+\.norm\d\.\w+", 0, width) != width:
            width = _commonest(found, r"blocks\.\d+\.norm\d\.\w+", 0, width)
            inner = _commonest(found, r"blocks\.\d+\.mlp\.fc1\.\w+", 0, inner)
            patch = _commonest(found, r"patch_embed\.proj\.weight", -1, patch)
            depth = len({name.split(".")[1] for name in found if name.startswith("blocks.")})
        if width % heads or depth < 2:
            raise ValueError(f"{depth} blocks of width {width} cannot be a {timm_id}")
        self.side, self.width, self.patches = side, width, (side // patch) ** 2
        siglip, registers = kind.startswith("siglip"), kind.startswith("reg4")
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, width, patch, patch)))
        self.cls_token = None if siglip else nn.Parameter(torch.empty(1, 1, width))
        self.reg_token = nn.Parameter(torch.empty(1, 4, width)) if registers else None
        self.pos_embed = nn.Parameter(torch.empty(1, self.patches + (not siglip and not registers), width))
        self.blocks = nn.ModuleList(_Block(width, inner, heads, "dinov2" in kind) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.attn_pool = _attention_pool(width, inner) if siglip else None

    def prune(self) -> None:
        """Drop what checkpoints store, but no action depends on."""
        del self.blocks[-1], self.norm, self.attn_pool

    def forward(self, pixels: Tensor) -> Tensor:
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
    """fc1, fc2 and so on, with GELU between."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number in range(1, len(widths)):
        layers |= {f"fc{number}": nn.Linear(widths[number - 1], widths[number]), f"gelu{number}": nn.GELU()}
    return nn.Sequential(layers)[:-1]  # type: ignore[return-value]


class _Block(nn.Module):
    def __init__(self, width: int, inner: int, heads: int, scaled: bool) -> None:
        super().__init__()
        self._heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width, _EPSILON), nn.LayerNorm(width, _EPSILON)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp = mlp(width, inner, width)
        self.ls1, self.ls2 = (_Scale(width) if scaled else nn.Identity() for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attn["qkv"](self.norm1(x)).unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        x = x + self.ls1(self.attn["proj"](attended))
        return x + self.ls2(self.mlp(self.norm2(x)))


class _Scale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale_factor = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale_factor


def _attention_pool(width: int, inner: int) -> nn.Module:
    """Only its tensors, to check a checkpoint against."""
    pool = nn.ModuleDict({name: nn.Linear(width, size * width) for name, size in (("q", 1), ("kv", 2), ("proj", 1))})
    pool.update({"norm": nn.LayerNorm(width), "mlp": mlp(width, inner, width)})
    pool.latent = nn.Parameter(torch.empty(1, 1, width))
    return pool


def _commonest(found: Shapes, pattern: str, axis: int, default: int) -> int:
    """A vote, so that one misshapen tensor is blamed, and not all the others."""
    sizes = [shape[axis] for name, shape in found.items() if shape and re.fullmatch(pattern, name)]
    return statistics.mode(sizes or [default])
