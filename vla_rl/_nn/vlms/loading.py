"""Load a VLM through transformers, and turn prompts into its inputs."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from vla_rl._nn.devices import check_large_model, resolve_device, weights_must_fit
from vla_rl._nn.vlms import Prompt, internvl, internvl_inputs
from vla_rl._support.errors import UserError

_LOADING_FAULTS = {"missing_keys": "missing", "unexpected_keys": "extra", "mismatched_keys": "misshapen"}


def load_vlm(name: str, device: str | torch.device = "cpu", dtype: torch.dtype | None = None) -> tuple[Any, Any]:
    """Return the model and processor of a hub id or folder. Only safetensors are read, and none of its code runs.

    Without a `dtype`, it is float32 on the CPU and on a CUDA card that lacks bfloat16, and otherwise bfloat16.
    """
    import transformers  # slow

    transformers.logging.disable_progress_bar()
    target = resolve_device(device)
    dtype = dtype or default_dtype(target)
    if name.startswith("~"):
        name = str(Path(name).expanduser())
    try:
        config, _ = transformers.PreTrainedConfig.get_config_dict(name)
        load = internvl.load if config.get("model_type") == "internvl_chat" else _load_native
        with torch.random.fork_rng([]):
            model, processor = load(name, dtype)
    except UserError:
        raise
    except Exception as error:  # transformers, the hub, safetensors and tokenizers share no narrower class
        raise UserError(
            f"The VLM {name} cannot be loaded ({textwrap.shorten(str(error), 240)}). "
            "Check the name and the network, or give a folder."
        ) from error
    check_large_model(device, model.num_parameters(), name)
    with weights_must_fit(name):
        return model.to(target).eval(), processor


def encode(
    processor: Any, prompts: Sequence[Prompt], system: str | None = None, open_ended: bool = False
) -> dict[str, Tensor]:
    """Return the model's inputs, on the CPU and padded on the left, so that the last position predicts each answer.

    Each prompt is a user's turn. The assistant's turn is opened after it, unless `open_ended`, which stops at the
    prompt's last word. Text that spells a control token is broken up by a space.
    """
    if isinstance(processor, internvl_inputs.Processor):
        return processor.encode(prompts, system, open_ended)
    control_tokens = _control_tokens(processor.tokenizer)
    texts = [
        processor.apply_chat_template(
            _conversation(prompt, system, control_tokens),
            tokenize=False,
            add_generation_prompt=not open_ended,
            continue_final_message=open_ended,
        )
        for prompt in prompts
    ]
    images = [[Image.fromarray(part) for part in prompt if not isinstance(part, str)] for prompt in prompts]
    start_token = processor.tokenizer.bos_token
    template_has_start = start_token and texts[0].startswith(start_token)
    inputs = processor(
        text=texts,
        images=images if any(images) else None,
        add_special_tokens=not template_has_start,
        padding=True,
        return_tensors="pt",
    )
    return dict(inputs)


def to_model(inputs: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Return the inputs on the model's device, with the pixels in its precision."""
    return {
        name: tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
        for name, tensor in inputs.items()
    }


def default_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16, or float32 where that is slow or missing."""
    if device.type == "cpu" or (device.type == "cuda" and not torch.cuda.is_bf16_supported()):
        return torch.float32
    return torch.bfloat16


def _control_tokens(tokenizer: Any) -> re.Pattern[str]:
    tokens = [re.escape(token) for token in tokenizer.get_added_vocab() if token[0] in "<["]
    matches_nothing = "(?!)"
    return re.compile("|".join(tokens) or matches_nothing)


def _conversation(prompt: Prompt, system: str | None, control_tokens: re.Pattern[str]) -> list[dict[str, Any]]:
    def break_up(match: re.Match[str]) -> str:
        token = match[0]
        return f"{token[0]} {token[1:]}"

    content = []
    for part in prompt:
        if isinstance(part, str):
            content.append({"type": "text", "text": control_tokens.sub(break_up, part)})
        else:
            content.append({"type": "image"})
    turns = []
    if system:
        turns.append({"role": "system", "content": [{"type": "text", "text": system}]})
    turns.append({"role": "user", "content": content})
    return turns


def _load_native(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    from transformers import AutoModelForImageTextToText

    processor = load_processor(name)  # first, since it is the smaller download
    if not hasattr(processor, "image_processor") or not processor.chat_template:
        raise UserError(f"{name} is not a chat model that takes images. Choose an instruction-tuned VLM.")
    processor.tokenizer.padding_side = "left"
    processor.tokenizer.pad_token = processor.tokenizer.pad_token or processor.tokenizer.eos_token
    images = processor.image_processor
    if getattr(images, "do_image_splitting", False):  # 17 tiles of an enlarged frame show no more than one
        images.do_image_splitting = False
        images.size = getattr(images, "max_image_size", images.size)
    loaded: Any = AutoModelForImageTextToText.from_pretrained(
        name,
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that they are in the report
    )
    model, report = loaded
    for key, fault in _LOADING_FAULTS.items():
        tensors = sorted(entry if isinstance(entry, str) else entry[0] for entry in report[key])
        if tensors:
            raise UserError(
                f"{len(tensors)} tensors of {name} do not fit, such as the {fault} {tensors[0]}. Download it again."
            )
    return model, processor


def load_processor(name: str) -> Any:
    """Return a VLM's processor, for text and images."""
    from transformers import PROCESSOR_MAPPING, AutoConfig, AutoProcessor

    try:
        return AutoProcessor.from_pretrained(name, trust_remote_code=False)
    except (ImportError, ValueError) as error:
        if "torchvision" not in str(error).lower():
            raise
    # Usually it is only the video processor that needs torchvision, and frames go in as images.
    full_class: Any = PROCESSOR_MAPPING[type(AutoConfig.from_pretrained(name, trust_remote_code=False))]
    parts = [part for part in full_class.get_attributes() if part != "video_processor"]
    without_video: Any = type(full_class.__name__, (full_class,), {"get_attributes": classmethod(lambda _: parts)})
    try:
        return without_video.from_pretrained(name, trust_remote_code=False)
    except (ImportError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"The processor of {name} needs torchvision. Run: pip install torchvision") from error
