"""SmolVLA, pi0 and pi0.5 checkpoints with random weights, written by lerobot itself and with no network.

Importing this module imports lerobot.
"""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.policies.pi0 import modeling_pi0
from lerobot.policies.pi05 import modeling_pi05
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor, nn
from transformers import (
    PreTrainedTokenizerFast,
    SmolVLMConfig,
    SmolVLMImageProcessor,
    SmolVLMProcessor,
    SmolVLMVideoProcessor,
)

KINDS = ("smolvla", "pi0", "pi05")
SMALL_SIDE = 32  # of a small model's frames, in pixels
SMALL_CHUNK = 6

_MARKERS = {"fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>"}
_WORDS = "open the drawer pick up black bowl between plate and ramekin place it on Task State Action : ; , - \n"
VOCABULARY = ["<pad>", "<unk>", *_MARKERS.values(), "<image>", "<bos>", *_WORDS.split(" "), *map(str, range(256))]
_FULL_VOCABULARY = {"smolvla": 49_280, "pi0": 257_152, "pi05": 257_152}

_SMALL_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SMALL_SMOLVLM: dict[str, Any] = {
    "text_config": {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
    },
    "vision_config": _SMALL_TOWER | {"image_size": 48, "patch_size": 12},
    "scale_factor": 2,
}
_FULL_SMOLVLM: dict[str, Any] = {  # SmolVLM2-500M
    "text_config": {
        "hidden_size": 960,
        "intermediate_size": 2560,
        "num_attention_heads": 15,
        "num_key_value_heads": 5,
        "head_dim": 64,
    },
    "vision_config": {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 512,
        "patch_size": 16,
    },
    "scale_factor": 4,
}

SMOLVLA_LIBERO: dict[str, Any] = {  # how HuggingFaceVLA/smolvla_libero is laid out and run, at any width
    "num_vlm_layers": 32,
    "expert_width_multiplier": 0.5,
    "chunk_size": 50,
    "n_action_steps": 1,
    "num_steps": 10,
    "load_vlm_weights": True,
}
_FULL_PI = {"dtype": torch.bfloat16, "n_action_steps": 10}
_SMALL_SHAPES = {"chunk_size": SMALL_CHUNK, "n_action_steps": 4, "max_state_dim": 10, "max_action_dim": 10}
_SMALL_SMOLVLA = _SMALL_SHAPES | {"num_vlm_layers": 2, "resize_imgs_with_padding": (48, 48), "num_steps": 3}
_SMALL_PI = _SMALL_SHAPES | {"image_resolution": (28, 28), "num_inference_steps": 3}


def write_checkpoint(folder: Path, kind: str, full: bool = True, device: str = "cpu") -> Path:
    """Write a checkpoint and its tokenizer under `folder`, and return the path to give to `load_policy`.

    The weights are drawn on `device`. A small pi model must be written and loaded within `small_pi()`.
    """
    vocabulary = _FULL_VOCABULARY[kind] if full else len(VOCABULARY)
    backbone = write_backbone(folder / "backbone", full, vocabulary=vocabulary)
    return write_policy(folder / "policy", kind, backbone, full=full, device=device)


@contextmanager
def small_pi() -> Iterator[None]:
    """Shrink the pi models, whose sizes lerobot hard-codes, for its loader and for ours."""
    build_paligemma = modeling_pi0.PaliGemmaForConditionalGenerationWithPiGemma
    build_expert = modeling_pi0.PiGemmaForCausalLM

    def gemma_config(variant: str) -> Any:
        width = {"gemma_2b": 24, "gemma_300m": 16}[variant]
        return modeling_pi0.GemmaConfig(width, depth=2, mlp_dim=32, num_heads=8, num_kv_heads=1, head_dim=4)

    def paligemma(config: Any) -> nn.Module:
        config.vision_config.update(_SMALL_TOWER | {"projection_dim": config.text_config.hidden_size})
        config.text_config.vocab_size = len(VOCABULARY)
        return build_paligemma(config)

    def expert(config: Any) -> nn.Module:
        config.vocab_size = len(VOCABULARY)
        return build_expert(config)

    replacements = {
        "get_gemma_config": gemma_config,
        "PaliGemmaForConditionalGenerationWithPiGemma": paligemma,
        "PiGemmaForCausalLM": expert,
    }
    with ExitStack() as stack:
        for module in (modeling_pi0, modeling_pi05):
            for name, replacement in replacements.items():
                stack.enter_context(mock.patch.object(module, name, replacement))
        yield


def write_backbone(folder: Path, full: bool = False, vocabulary: int = len(VOCABULARY)) -> Path:
    """Write a SmolVLM's config and processor, without weights. Its tokenizer serves the pi models too."""
    unused = [f"<unused{index}>" for index in range(len(VOCABULARY), vocabulary)]
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY + unused)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(" ", "removed"), pre_tokenizers.Split("\n", "isolated"), pre_tokenizers.Punctuation()]
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", unk_token="<unk>", bos_token="<bos>", extra_special_tokens=_MARKERS
    )
    SmolVLMProcessor(SmolVLMImageProcessor(), tokenizer, SmolVLMVideoProcessor()).save_pretrained(folder)

    sizes = _FULL_SMOLVLM if full else _SMALL_SMOLVLM
    text = {"model_type": "llama", "num_hidden_layers": 32, "vocab_size": vocabulary, "pad_token_id": 0}
    token_ids = {"pad_token_id": 0, "image_token_id": 4}
    fields: dict[str, Any] = sizes | token_ids | {"text_config": sizes["text_config"] | text}
    SmolVLMConfig(**fields).save_pretrained(folder)
    return folder


def write_policy(
    folder: Path,
    kind: str,
    backbone: Path,
    *,
    full: bool = False,
    device: str = "cpu",
    cameras: Sequence[str] = ("image", "image2"),
    renamed: Mapping[str, str] | None = None,
    dataset: str = "lerobot/libero",
    **fields: Any,
) -> Path:
    """Write a policy as `lerobot-train` would after fine-tuning on `dataset`. `fields` go into lerobot's config."""
    side = 256 if full else SMALL_SIDE
    inputs = {f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, side, side)) for name in cameras}
    inputs["observation.state"] = PolicyFeature(FeatureType.STATE, (8,))
    outputs = {"action": PolicyFeature(FeatureType.ACTION, (7,))}
    if kind == "smolvla":
        fields = {"vlm_model_name": str(backbone)} | (SMOLVLA_LIBERO if full else _SMALL_SMOLVLA) | fields
    else:
        fields = {"text_tokenizer_name": str(backbone)} | (_FULL_PI if full else _SMALL_PI) | fields
    config = make_policy_config(kind, input_features=inputs, output_features=outputs, device="cpu", **fields)

    policy = _empty_policy(config).to_empty(device=device)
    _randomise(policy, device)
    policy.save_pretrained(folder)

    preprocessor, postprocessor = make_pre_post_processors(config, dataset_stats=libero_statistics())
    preprocessor.steps[0].rename_map = dict(renamed or {})
    preprocessor.save_pretrained(folder)
    postprocessor.save_pretrained(folder)
    (folder / "train_config.json").write_text(json.dumps({"dataset": {"repo_id": dataset}}))
    return folder


def libero_statistics() -> dict[str, dict[str, Tensor]]:
    """Return statistics of states and actions that resemble LIBERO's."""

    def around(means: list[float], deviations: list[float]) -> dict[str, Tensor]:
        mean = torch.tensor(means)
        std = torch.tensor(deviations)
        return {"mean": mean, "std": std, "q01": mean - 2 * std, "q99": mean + 2 * std, "count": torch.tensor([9])}

    return {
        "observation.state": around([0, 0.1, 1, 3, -0.1, 0.1, 0.02, -0.02], [0.1, 0.1, 0.2, 0.2, 0.4, 0.2, 0.02, 0.02]),
        "action": around([0.1, 0, -0.1, 0, 0.01, 0, -0.1], [0.3, 0.4, 0.5, 0.04, 0.06, 0.08, 0.9]),
    }


def _empty_policy(config: Any) -> Any:
    """Build it on the meta device, since initialising billions of weights on a CPU takes minutes."""
    with ExitStack() as stack:
        stack.enter_context(torch.device("meta"))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(mock.patch.object(config, "device", "meta"))
        if config.type == "smolvla":
            stack.enter_context(mock.patch.object(config, "load_vlm_weights", False))
        return get_policy_class(config.type)(config)


@torch.no_grad()
def _randomise(policy: nn.Module, device: str) -> None:
    """Draw weights under which every input matters. The usual initial ones are so small, or zero, that few would."""
    generator = torch.Generator(device).manual_seed(0)
    for module in policy.modules():
        is_norm = isinstance(module, nn.LayerNorm) or type(module).__name__ == "LlamaRMSNorm"  # Gemma's add the 1
        for name, parameter in module.named_parameters(recurse=False):
            mean = 1.0 if is_norm and name == "weight" else 0.0
            deviation = 0.2 if parameter.ndim == 1 else parameter[0].numel() ** -0.5
            parameter.normal_(mean, deviation, generator=generator)
