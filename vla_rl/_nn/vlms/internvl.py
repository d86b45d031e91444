"""Checkpoints in InternVL2's own layout, such as VLAC's, on transformers' classes. None of their code is run."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from vla_rl._nn.vlms import Prompt
from vla_rl._support.errors import UserError, require
from vla_rl._support.files import read_json

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
CONTROL = ("<|im_start|>", "<|im_end|>", "<img>", "</img>", "<IMG_CONTEXT>")
REMEDY = "Download the checkpoint again."

# From transformers' names for tensors to the checkpoint's; every rule applies, in order.
NAMES = [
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
INTERNLM2_NAMES = [  # InternLM2 is Llama under other names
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


def load(name: str, dtype: torch.dtype) -> tuple[Any, "Processor"]:
    from huggingface_hub import snapshot_download
    from transformers import InternVLForConditionalGeneration, Qwen2Tokenizer

    folder = Path(name)
    if not folder.is_dir():
        folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.model", "merges.txt"]))
    released = read_json(folder / "config.json", REMEDY)
    language = released["llm_config"]["architectures"][0]
    if language not in ("InternLM2ForCausalLM", "Qwen2ForCausalLM"):
        raise UserError(f"{name} is built on {language}; only InternLM2 and Qwen2 load here. Serve it instead.")
    if released.get("ps_version") != "v2":
        raise UserError(f"{name} shuffles pixels as InternVL did before version 1.5. Serve it instead.")
    internlm2 = language == "InternLM2ForCausalLM"
    tokenizer = SentencePieces(folder) if internlm2 else Qwen2Tokenizer.from_pretrained(folder)
    vocabulary = tokenizer.get_added_vocab()
    if absent := [token for token in CONTROL if token not in vocabulary]:
        raise UserError(f"The tokenizer of {name} lacks {', '.join(absent)}. {REMEDY}")
    config = _config(released, internlm2, vocabulary["<IMG_CONTEXT>"])
    with torch.device("meta"):
        wanted = InternVLForConditionalGeneration(config).state_dict()
    tensors = _convert(folder, wanted, config.text_config, internlm2)
    model = InternVLForConditionalGeneration.from_pretrained(None, config=config, state_dict=tensors, dtype=dtype)
    model.generation_config.eos_token_id = [vocabulary["<|im_end|>"], tokenizer.eos_token_id]
    return model, Processor(tokenizer, config.vision_config.image_size[0], config.image_seq_length)


class Processor:
    """The input that ms-swift 3.3 builds with its internvl2 template, which is how VLAC is run: one tile an image."""

    def __init__(self, tokenizer: Any, image_size: int, image_tokens: int) -> None:
        self.tokenizer, self._size = tokenizer, (image_size, image_size)
        self._image = f"<img>{'<IMG_CONTEXT>' * image_tokens}</img>\n"

    def encode(self, prompts: Sequence[Prompt], system: str | None, open_ended: bool) -> dict[str, Tensor]:
        head = f"<|im_start|>system\n{system}<|im_end|>\n" if system else ""
        tail = "" if open_ended else "<|im_end|>\n<|im_start|>assistant\n"
        rows = [self.tokenizer.encode(f"{head}<|im_start|>user\n{self._text(prompt)}{tail}") for prompt in prompts]
        width = max(map(len, rows))
        inputs = {
            "input_ids": torch.tensor([[self.tokenizer.eos_token_id] * (width - len(row)) + row for row in rows]),
            "attention_mask": torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows]),
        }
        images = [Image.fromarray(part) for prompt in prompts for part in prompt if not isinstance(part, str)]
        if images:
            resized = [np.asarray(image.resize(self._size, Image.Resampling.LANCZOS)) for image in images]
            pixels = torch.from_numpy(np.stack(resized))  # [images, h, w, 3]
            inputs["pixel_values"] = ((pixels / 255 - MEAN) / STD).permute(0, 3, 1, 2).contiguous()
        return inputs

    def _text(self, prompt: Prompt) -> str:
        control = "<(?=" + "|".join(re.escape(token[1:]) for token in CONTROL) + ")"
        return "".join(re.sub(control, "< ", part) if isinstance(part, str) else self._image for part in prompt)


class SentencePieces:
    """InternLM2's tokenizer: added tokens are cut out whole, and SentencePiece encodes what lies between."""

    def __init__(self, folder: Path) -> None:
        require("sentencepiece", "vlm")
        from sentencepiece import SentencePieceProcessor

        self._pieces = SentencePieceProcessor(model_proto=(folder / "tokenizer.model").read_bytes())
        config = read_json(folder / "tokenizer_config.json", REMEDY)
        self._added = {token["content"]: int(id_) for id_, token in config.get("added_tokens_decoder", {}).items()}
        if (folder / "added_tokens.json").exists():
            self._added |= read_json(folder / "added_tokens.json", REMEDY)
        self._spelling = {id_: token for token, id_ in self._added.items()}
        self._split = re.compile(f"({'|'.join(map(re.escape, sorted(self._added, key=len, reverse=True)))})")
        self._start = [self._pieces.bos_id()] if config.get("add_bos_token", True) else []
        self.eos_token_id = self._pieces.eos_id()

    def get_added_vocab(self) -> dict[str, int]:
        return self._added

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        ids = list(self._start) if add_special_tokens else []
        for piece in self._split.split(text):
            ids += [self._added[piece]] if piece in self._added else self._pieces.encode(piece)
        return ids

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        # The embedding may have more rows than there are tokens.
        known = [id_ for id_ in ids if id_ not in self._spelling and id_ < self._pieces.get_piece_size()]
        if len(ids) == 1 and not skip_special_tokens:  # a lone token keeps its leading space
            return self._pieces.id_to_piece(ids[0]).replace("\u2581", " ") if known else self._spelling.get(ids[0], "")
        return str(self._pieces.decode(known))


def _config(released: dict[str, Any], internlm2: bool, image_token: int) -> Any:
    from transformers import InternVLConfig, InternVLVisionConfig, LlamaConfig, Qwen2Config

    llm, vit = released["llm_config"], released["vision_config"]
    shared = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "hidden_act"]
    text = {key: llm[key] for key in [*shared, "vocab_size", "rms_norm_eps", "max_position_embeddings"]}
    scaling = llm.get("rope_scaling") or {}
    # Dynamic scaling begins past max_position_embeddings, and prompts of that length are refused.
    if scaling.get("type", scaling.get("rope_type")) not in (None, "default", "dynamic"):
        raise UserError(f"rope_scaling {scaling} is not supported here. Serve the checkpoint instead.")
    text |= {
        "num_key_value_heads": llm.get("num_key_value_heads") or llm["num_attention_heads"],
        "rope_parameters": {"rope_type": "default", "rope_theta": float(llm.get("rope_theta", 10000))},
        "tie_word_embeddings": llm.get("tie_word_embeddings", False),
    }
    size = released.get("force_image_size") or vit["image_size"]
    vision: dict[str, Any] = {key: vit[key] for key in [*shared, "patch_size", "layer_norm_eps"]}
    vision |= {"image_size": size, "attention_bias": vit["qkv_bias"], "use_qk_norm": vit["qk_normalization"]}
    return InternVLConfig(
        vision_config=InternVLVisionConfig(**vision, norm_type=vit.get("norm_type", "rms_norm")),
        text_config=LlamaConfig(**text, attention_bias=llm.get("bias", True)) if internlm2 else Qwen2Config(**text),
        image_token_id=image_token,
        image_seq_length=int((size // vit["patch_size"] * released["downsample_ratio"]) ** 2),
        downsample_ratio=released["downsample_ratio"],
        vision_feature_layer=released.get("select_layer", -1),
        tie_word_embeddings=text["tie_word_embeddings"],
    )


def _convert(folder: Path, wanted: dict[str, Tensor], text: Any, internlm2: bool) -> dict[str, Tensor]:
    """The checkpoint's tensors under the names in `wanted`. They must match it exactly."""
    found = {key: x for file in sorted(folder.glob("model*.safetensors")) for key, x in load_file(file).items()}
    if not found:
        raise UserError(f"{folder} has no model.safetensors. Pickled weights are not read: convert them.")
    if text.tie_word_embeddings:
        head = _released_name("lm_head.weight", internlm2)
        embedding = _released_name("model.language_model.embed_tokens.weight", internlm2)
        found |= {head: found[embedding]} if embedding in found and head not in found else {}
    targets = defaultdict(list)  # a fused tensor has three: query, key and value
    for key in sorted(wanted, key=lambda key: ("v_proj" in key, "k_proj" in key)):
        targets[_released_name(key, internlm2)].append(key)
    shapes = {
        source: (sum(len(wanted[key]) for key in keys), *wanted[keys[0]].shape[1:]) for source, keys in targets.items()
    }
    faults = {
        "missing": sorted(shapes.keys() - found.keys()),
        "unexpected": sorted(found.keys() - shapes.keys()),
        "misshapen": [
            f"{key} is {list(found[key].shape)}, not {list(shape)}"
            for key, shape in shapes.items()
            if key in found and found[key].shape != shape
        ],
    }
    if listed := [f"{len(keys)} {fault} ({'; '.join(keys[:3])})" for fault, keys in faults.items() if keys]:
        raise UserError(f"The tensors in {folder} do not match its config.json: {', '.join(listed)}. {REMEDY}")
    tensors = {}
    for source, keys in targets.items():
        # InternLM2 stores, for each key head in turn, its query heads, that key head and its value head.
        groups = text.num_key_value_heads if "wqkv" in source else 1
        parts = found[source].unflatten(0, (groups, -1)).split([len(wanted[key]) // groups for key in keys], dim=1)
        for key, part in zip(keys, parts, strict=True):
            tensors[key] = part.flatten(0, 1).clone() if len(keys) > 1 else found[source]
    return tensors


def _released_name(key: str, internlm2: bool) -> str:
    for pattern, replacement in NAMES + INTERNLM2_NAMES * internlm2:
        key = re.sub(pattern, replacement, key)
    return key
