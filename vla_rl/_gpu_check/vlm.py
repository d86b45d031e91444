"""A random checkpoint in the layout of SmolVLM-Instruct, which has 2.2 billion parameters."""

from pathlib import Path

import torch
import transformers

from vla_rl._gpu_check.weights import make_tokenizer, write_weights
from vla_rl._support.files import write_json, write_text

_SPECIAL = ("<pad>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
_CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}:{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<end_of_utterance>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_SIDE = 384
_PATCH = 14
_PATCHES_ALONG_A_TOKEN = 3


def write(folder: Path, full_size: bool) -> None:
    """Fill `folder` with the checkpoint."""
    text = _stack(2048, 8192, 24, 32) if full_size else _stack(32, 32, 2, 2)
    vision = _stack(1152, 4304, 27, 16) if full_size else _stack(16, 16, 1, 2)
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", "vocab_size": 49155 if full_size else 256, "pad_token_id": 0, **text},
        vision_config={"image_size": _SIDE, "patch_size": _PATCH, **vision},
        scale_factor=_PATCHES_ALONG_A_TOKEN,
        image_token_id=1,
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.Idefics3ForConditionalGeneration(config)
    write_weights(folder, {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()})

    _write_tokenizer(folder)
    write_text(folder / "chat_template.jinja", _CHAT_TEMPLATE)
    processor = {
        "processor_class": "Idefics3Processor",
        "image_seq_len": (_SIDE // _PATCH // _PATCHES_ALONG_A_TOKEN) ** 2,
        "image_processor": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": _SIDE},
            "max_image_size": {"longest_edge": _SIDE},
        },
    }
    write_json(folder / "processor_config.json", processor)


def _stack(width: int, mlp_width: int, depth: int, heads: int) -> dict[str, int]:
    """Return the sizes of a stack of blocks, under transformers' names."""
    return {
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
    }


def _write_tokenizer(folder: Path) -> None:
    """Write a tokenizer with SmolVLM's special tokens. Padding has id 0, and an image id 1."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=make_tokenizer(_SPECIAL),
        pad_token="<pad>",
        eos_token="<end_of_utterance>",
        extra_special_tokens={"fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>"},
    )
    tokenizer.save_pretrained(folder)
