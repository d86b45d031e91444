"""Random weights and a tokenizer, written as published checkpoints store them."""

import math
import string
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from torch import Tensor

from vla_rl._support.files import write_json

Shapes = dict[str, tuple[int, ...]]
_SHARD_NUMBERS = 10**9
# Layers whose output is added to the residual stream. Small ones keep rounding from growing with depth.
_BRANCH_ENDS = ("o_proj.weight", "out_proj.weight", "attn.proj.weight", "down_proj.weight", "mlp.fc2.weight")


def random_tensor(name: str, shape: tuple[int, ...]) -> Tensor:
    """Return bfloat16 values on the host that keep each layer's output near 1, so that every input matters."""
    device = "cuda" if torch.cuda.is_available() else "cpu"  # a CPU would need minutes for 7 billion
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    values = torch.randn(shape, generator=generator, device=device)
    if name.endswith("bias"):
        values *= 0.02
    elif len(shape) == 1:  # a normalisation's gain
        values = 1 + 0.1 * values
    elif name.endswith("weight") and "embed_tokens" not in name:
        values /= math.sqrt(math.prod(shape[1:]))
    if name.endswith(_BRANCH_ENDS):
        values *= 0.5
    return values.bfloat16().cpu()


def write_weights(folder: Path, shapes: Shapes) -> None:
    """Write random tensors of these shapes. The host holds only one shard at a time."""
    shards: dict[str, Shapes] = {}
    numbers = 0
    for name, shape in shapes.items():
        shards.setdefault(f"model-{numbers // _SHARD_NUMBERS:05}.safetensors", {})[name] = shape
        numbers += math.prod(shape)
    for file, shard in shards.items():
        save_file({name: random_tensor(name, shape) for name, shape in shard.items()}, folder / file, {"format": "pt"})
    files = {name: file for file, shard in shards.items() for name in shard}
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})


def with_biases(prefix: str, weights: Mapping[str, tuple[int, ...]]) -> Shapes:
    """Return the shapes of the weight and bias of each named layer."""
    shapes = {}
    for layer, shape in weights.items():
        shapes[f"{prefix}{layer}.weight"] = shape
        shapes[f"{prefix}{layer}.bias"] = shape[:1]
    return shapes


def make_tokenizer(special: Sequence[str]) -> Tokenizer:
    """Return a tokenizer whose first ids are `special`. Like a real one, it takes about four characters a token."""
    vocabulary = {token: index for index, token in enumerate([*special, *string.printable])}
    merges = []
    text = "what action should the robot take do to pick up black bowl and place it on plate open top drawer in True"
    for word in text.split():
        token = " "
        for letter in word:
            if token + letter not in vocabulary:
                vocabulary[token + letter] = len(vocabulary)
                merges.append((token, letter))
            token += letter
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.add_special_tokens(list(special))
    return tokenizer
