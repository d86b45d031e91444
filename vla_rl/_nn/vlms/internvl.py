"""Checkpoints in InternVL2's own layout, such as VLAC's, on transformers' classes. None of their code is run."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from vla_rl._nn.vlms.internvl_inputs import (
    CONTROL_TOKENS,
    END_OF_TURN,
    IMAGE_TOKEN,
    REMEDY,
    InternLM2Tokenizer,
    Processor,
)
from vla_rl._support.errors import UserError
from vla_rl._support.files import read_json

# The keys that transformers' configs take over as they are.
_TRANSFORMER_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "hidden_act")
_TEXT_KEYS = (*_TRANSFORMER_KEYS, "vocab_size", "rms_norm_eps", "max_position_embeddings")
_VISION_KEYS = (*_TRANSFORMER_KEYS, "patch_size", "layer_norm_eps")

# From transformers' names for tensors to the checkpoint's; every rule applies, in order.
_NAMES = [
    (r"^model\.vision_tower", "vision_model"),
    (r"cls_token", "class_embedding"),
    (r"position_embeddings", "position_embedding"),
    (r"patch_embeddings\.projection", "patch_embedding"),
    (r"encoder\.layer\.", "encoder.layers."),
    (r"\.attention\.[qkv]_proj", ".attn.qkv"),
    (r"\.attention\.projection_layer", ".attn.proj"),
    (r"\.attention\.", ".attn."),
    (r"lambda_", "ls"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"^model\.multi_modal_projector\.layer_norm", "mlp1.0"),
    (r"^model\.multi_modal_projector\.linear_1", "mlp1.1"),
    (r"^model\.multi_modal_projector\.linear_2", "mlp1.3"),
    (r"^model\.language_model", "language_model.model"),
    (r"^lm_head", "language_model.lm_head"),
]
_INTERNLM2_NAMES = [  # InternLM2 is Llama under other names
    (r"embed_tokens", "tok_embeddings"),
    (r"self_attn\.[qkv]_proj", "attention.wqkv"),
    (r"self_attn\.o_proj", "attention.wo"),
    (r"mlp\.gate_proj", "feed_forward.w1"),
    (r"mlp\.down_proj", "feed_forward.w2"),
    (r"mlp\.up_proj", "feed_forward.w3"),
    (r"input_layernorm", "attention_norm"),
    (r"post_attention_layernorm", "ffn_norm"),
    (r"lm_head", "output"),
]


def load(name: str, dtype: torch.dtype) -> tuple[Any, Processor]:
    """Return the model and processor of a hub id or folder."""
    from huggingface_hub import snapshot_download
    from transformers import InternVLForConditionalGeneration, Qwen2Tokenizer

    folder = Path(name)
    if not folder.is_dir():
        folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.model", "merges.txt"]))
    stored_config = read_json(folder / "config.json", REMEDY)
    language_model = stored_config["llm_config"]["architectures"][0]
    if language_model not in ("InternLM2ForCausalLM", "Qwen2ForCausalLM"):
        raise UserError(f"{name} is built on {language_model}; only InternLM2 and Qwen2 load here. Serve it instead.")
    if stored_config.get("ps_version") != "v2":
        raise UserError(f"{name} shuffles pixels as InternVL did before version 1.5. Serve it instead.")
    is_internlm2 = language_model == "InternLM2ForCausalLM"

    tokenizer = InternLM2Tokenizer(folder) if is_internlm2 else Qwen2Tokenizer.from_pretrained(folder)
    vocabulary = tokenizer.get_added_vocab()
    absent = [token for token in CONTROL_TOKENS if token not in vocabulary]
    if absent:
        raise UserError(f"The tokenizer of {name} lacks {', '.join(absent)}. {REMEDY}")

    config = _config(stored_config, is_internlm2, vocabulary[IMAGE_TOKEN])
    with torch.device("meta"):
        wanted = InternVLForConditionalGeneration(config).state_dict()
    tensors = _read_tensors(folder, wanted, config.text_config, is_internlm2)
    model = InternVLForConditionalGeneration.from_pretrained(None, config=config, state_dict=tensors, dtype=dtype)
    model.generation_config.eos_token_id = [vocabulary[END_OF_TURN], tokenizer.eos_token_id]
    return model, Processor(tokenizer, config.vision_config.image_size[0], config.image_seq_length)


def _config(stored: dict[str, Any], is_internlm2: bool, image_token: int) -> Any:
    from transformers import InternVLConfig, InternVLVisionConfig

    vision = stored["vision_config"]
    image_size = stored.get("force_image_size") or vision["image_size"]
    vision_config = InternVLVisionConfig(
        **{key: vision[key] for key in _VISION_KEYS},
        image_size=image_size,
        attention_bias=vision["qkv_bias"],
        use_qk_norm=vision["qk_normalization"],
        norm_type=vision.get("norm_type", "rms_norm"),
    )
    text_config = _text_config(stored["llm_config"], is_internlm2)
    tokens_a_side = image_size // vision["patch_size"] * stored["downsample_ratio"]
    return InternVLConfig(
        vision_config=vision_config,
        text_config=text_config,
        image_token_id=image_token,
        image_seq_length=int(tokens_a_side**2),
        downsample_ratio=stored["downsample_ratio"],
        vision_feature_layer=stored.get("select_layer", -1),
        tie_word_embeddings=text_config.tie_word_embeddings,
    )


def _text_config(stored: dict[str, Any], is_internlm2: bool) -> Any:
    from transformers import LlamaConfig, Qwen2Config

    scaling = stored.get("rope_scaling") or {}
    # Dynamic scaling begins past max_position_embeddings, and prompts of that length are refused.
    if scaling.get("type", scaling.get("rope_type")) not in (None, "default", "dynamic"):
        raise UserError(f"rope_scaling {scaling} is not supported here. Serve the checkpoint instead.")
    settings = {
        **{key: stored[key] for key in _TEXT_KEYS},
        "num_key_value_heads": stored.get("num_key_value_heads") or stored["num_attention_heads"],
        "rope_parameters": {"rope_type": "default", "rope_theta": float(stored.get("rope_theta", 10000))},
        "tie_word_embeddings": stored.get("tie_word_embeddings", False),
    }
    if is_internlm2:
        return LlamaConfig(**settings, attention_bias=stored.get("bias", True))
    return Qwen2Config(**settings)


def _read_tensors(folder: Path, wanted: dict[str, Tensor], text_config: Any, is_internlm2: bool) -> dict[str, Tensor]:
    """The checkpoint's tensors under the names in `wanted`. They must match it exactly."""
    stored: dict[str, Tensor] = {}
    for file in sorted(folder.glob("model*.safetensors")):
        stored.update(load_file(file))
    if not stored:
        raise UserError(f"{folder} has no model.safetensors. Pickled weights are not read: convert them.")
    embedding = _stored_name("model.language_model.embed_tokens.weight", is_internlm2)
    if text_config.tie_word_embeddings and embedding in stored:
        stored.setdefault(_stored_name("lm_head.weight", is_internlm2), stored[embedding])

    # For each stored tensor, the wanted ones that it holds. A fused one holds query, key and value, in that order.
    parts = defaultdict(list)
    for name in sorted(wanted, key=lambda name: ("v_proj" in name, "k_proj" in name)):
        parts[_stored_name(name, is_internlm2)].append(name)
    shapes = {}
    for source, names in parts.items():
        rows = sum(len(wanted[name]) for name in names)
        shapes[source] = (rows, *wanted[names[0]].shape[1:])
    _check_shapes(folder, stored, shapes)

    tensors = {}
    for source, names in parts.items():
        if len(names) == 1:
            tensors[names[0]] = stored[source]
            continue
        # InternLM2 stores, for each key head in turn, its query heads, that key head and its value head.
        groups = text_config.num_key_value_heads if "wqkv" in source else 1
        rows_in_a_group = [len(wanted[name]) // groups for name in names]
        pieces = stored[source].unflatten(0, (groups, -1)).split(rows_in_a_group, dim=1)
        for name, piece in zip(names, pieces, strict=True):
            tensors[name] = piece.flatten(0, 1).clone()
    return tensors


def _check_shapes(folder: Path, stored: dict[str, Tensor], shapes: dict[str, tuple[int, ...]]) -> None:
    faults = {
        "missing": sorted(shapes.keys() - stored.keys()),
        "unexpected": sorted(stored.keys() - shapes.keys()),
        "misshapen": [
            f"{name} is {list(stored[name].shape)}, not {list(shape)}"
            for name, shape in shapes.items()
            if name in stored and stored[name].shape != shape
        ],
    }
    listed = [f"{len(names)} {fault} ({'; '.join(names[:3])})" for fault, names in faults.items() if names]
    if listed:
        raise UserError(f"The tensors in {folder} do not match its config.json: {', '.join(listed)}. {REMEDY}")


def _stored_name(name: str, is_internlm2: bool) -> str:
    rules = _NAMES + _INTERNLM2_NAMES if is_internlm2 else _NAMES
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name
