"""A random checkpoint in the layout of openvla-7b, with OFT's side files. Every variant can be opened from it."""

from pathlib import Path
from typing import NamedTuple

import torch

from vla_rl._gpu_check.weights import Shapes, make_tokenizer, random_tensor, with_biases, write_weights
from vla_rl._support.files import write_json

_VOCABULARY = 32064
_SIDE = 224


class Transformer(NamedTuple):
    """The sizes of a stack of blocks."""

    width: int
    mlp_width: int
    depth: int


class Sizes(NamedTuple):
    """The sizes of the two vision towers and the language model."""

    dino: Transformer
    siglip: Transformer
    llama: Transformer
    llama_heads: int
    patch: int


FULL = Sizes(Transformer(1024, 4096, 24), Transformer(1152, 4304, 27), Transformer(4096, 11008, 32), 32, 14)
SMALL = Sizes(Transformer(32, 32, 2), Transformer(32, 32, 2), Transformer(32, 48, 2), 2, 56)


def write(folder: Path, full_size: bool) -> None:
    """Fill `folder` with the checkpoint."""
    sizes = FULL if full_size else SMALL
    write_weights(folder, _backbone_shapes(sizes))
    _write_side_files(folder, sizes.llama.width)
    make_tokenizer(["<unk>", "<s>", "</s>"]).save(str(folder / "tokenizer.json"))
    config = {
        "model_type": "openvla",
        "timm_model_ids": ["vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224"],
        "image_sizes": [_SIDE, _SIDE],
        "torch_dtype": "bfloat16",
        "text_config": {
            "model_type": "llama",
            "vocab_size": _VOCABULARY,
            "hidden_size": sizes.llama.width,
            "intermediate_size": sizes.llama.mlp_width,
            "num_hidden_layers": sizes.llama.depth,
            "num_attention_heads": sizes.llama_heads,
        },
    }
    write_json(folder / "config.json", config)
    write_json(folder / "preprocessor_config.json", {"means": [[0.5] * 3] * 2, "stds": [[0.25] * 3] * 2})
    statistics = {
        "action": {"q01": [-1.0] * 6 + [0.0], "q99": [1.0] * 7, "mask": [True] * 6 + [False]},
        "proprio": {"q01": [-1.0] * 8, "q99": [1.0] * 8},
    }
    write_json(folder / "dataset_statistics.json", {"libero_object_no_noops": statistics})


def _backbone_shapes(sizes: Sizes) -> Shapes:
    dino = "vision_backbone.featurizer."
    shapes = _tower_shapes(dino, sizes.dino, sizes.patch)
    shapes[f"{dino}cls_token"] = (1, 1, sizes.dino.width)
    shapes[f"{dino}reg_token"] = (1, 4, sizes.dino.width)
    for block in range(sizes.dino.depth):
        shapes[f"{dino}blocks.{block}.ls1.scale_factor"] = (sizes.dino.width,)
        shapes[f"{dino}blocks.{block}.ls2.scale_factor"] = (sizes.dino.width,)

    siglip = "vision_backbone.fused_featurizer."
    width = sizes.siglip.width
    shapes |= _tower_shapes(siglip, sizes.siglip, sizes.patch)
    pool = {"q": (width, width), "kv": (2 * width, width), "proj": (width, width), "norm": (width,)}
    shapes |= with_biases(f"{siglip}attn_pool.", pool | _mlp_shapes(sizes.siglip))
    shapes[f"{siglip}attn_pool.latent"] = (1, 1, width)

    fused = sizes.dino.width + sizes.siglip.width
    width = sizes.llama.width
    shapes |= with_biases("projector.", {"fc1": (4 * fused, fused), "fc2": (width, 4 * fused), "fc3": (width, width)})
    return shapes | _llama_shapes(sizes.llama)


def _tower_shapes(prefix: str, tower: Transformer, patch: int) -> Shapes:
    width = tower.width
    shapes = with_biases(prefix, {"patch_embed.proj": (width, 3, patch, patch), "norm": (width,)})
    shapes[f"{prefix}pos_embed"] = (1, (_SIDE // patch) ** 2, width)
    layers = {"norm1": (width,), "norm2": (width,), "attn.qkv": (3 * width, width), "attn.proj": (width, width)}
    for block in range(tower.depth):
        shapes |= with_biases(f"{prefix}blocks.{block}.", layers | _mlp_shapes(tower))
    return shapes


def _mlp_shapes(tower: Transformer) -> Shapes:
    return {"mlp.fc1": (tower.mlp_width, tower.width), "mlp.fc2": (tower.width, tower.mlp_width)}


def _llama_shapes(llama: Transformer) -> Shapes:
    width = llama.width
    layer: Shapes = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (llama.mlp_width, width),
        "mlp.up_proj": (llama.mlp_width, width),
        "mlp.down_proj": (width, llama.mlp_width),
        **{f"self_attn.{part}_proj": (width, width) for part in "qkvo"},
    }
    shapes: Shapes = {
        "model.embed_tokens": (_VOCABULARY, width),
        "model.norm": (width,),
        "lm_head": (_VOCABULARY, width),
        **{f"model.layers.{index}.{name}": shape for index in range(llama.depth) for name, shape in layer.items()},
    }
    return {f"language_model.{name}.weight": shape for name, shape in shapes.items()}


def _write_side_files(folder: Path, width: int) -> None:
    head: Shapes = {"layer_norm1": (7 * width,), "fc1": (width, 7 * width), "layer_norm2": (width,), "fc2": (7, width)}
    for block in range(2):
        head[f"mlp_resnet_blocks.{block}.ffn.0"] = (width,)
        head[f"mlp_resnet_blocks.{block}.ffn.1"] = (width, width)
    parts = {
        "action_head": with_biases("model.", head),
        "proprio_projector": with_biases("", {"fc1": (width, 8), "fc2": (width, width)}),
    }
    for part, shapes in parts.items():
        tensors = {name: random_tensor(name, shape) for name, shape in shapes.items()}
        if part == "action_head":
            tensors["model.fc2.weight"] *= 0.3  # a trained head's actions stay within -1 and 1
        torch.save(tensors, folder / f"{part}--1_checkpoint.pt")
