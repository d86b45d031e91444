"""Load a VLM through transformers, and turn prompts into its inputs."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from vla_rl._nn.storage import resolve_device
from vla_rl._nn.vlms import Prompt, internvl
from vla_rl._support.errors import UserError


def load_vlm(name: str, device: str | torch.device = "cpu", dtype: torch.dtype | None = None) -> tuple[Any, Any]:
    """The model and processor of a hub id or folder. Only safetensors are read, and no code of the checkpoint runs."""
    import transformers  # slow

    transformers.logging.disable_progress_bar()
    device = resolve_device(device)
    dtype = dtype or (torch.bfloat16 if device.type == "cuda" and torch.cuda.is_bf16_supported() else torch.float32)
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        config, _ = transformers.PreTrainedConfig.get_config_dict(name)
        with torch.random.fork_rng([]):
            load = internvl.load if config.get("model_type") == "internvl_chat" else _load_native
            model, processor = load(name, dtype)
        return model.to(device).eval(), processor
    except UserError:
        raise
    except Exception as error:  # transformers, the hub, safetensors and tokenizers share no narrower class
        raise UserError(
            f"The VLM {name} cannot be loaded ({textwrap.shorten(str(error), 240)}). "
            "Check the name and the network, or give a folder."
        ) from error


def encode(
    processor: Any, prompts: Sequence[Prompt], system: str | None = None, open_ended: bool = False
) -> dict[str, Tensor]:
    """The model's inputs, on the CPU and padded on the left, so that the last position predicts each answer.

    Each prompt is a user's turn. The assistant's turn is opened after it, unless `open_ended`, which stops at the
    prompt's last word. Text that spells a control token is broken up by a space.
    """
    if isinstance(processor, internvl.Processor):
        return processor.encode(prompts, system, open_ended)
    tags = [re.escape(token) for token in processor.tokenizer.get_added_vocab() if token[0] in "<["]
    control = re.compile("|".join(tags) or "(?!)")
    texts = []
    for prompt in prompts:
        content = [
            {"type": "text", "text": control.sub(lambda tag: f"{tag[0][0]} {tag[0][1:]}", part)}
            if isinstance(part, str)
            else {"type": "image"}
            for part in prompt
        ]
        turns = [{"role": "system", "content": [{"type": "text", "text": system}]}] if system else []
        turns.append({"role": "user", "content": content})
        texts.append(
            processor.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=not open_ended, continue_final_message=open_ended
            )
        )
    images = [[Image.fromarray(part) for part in prompt if not isinstance(part, str)] for prompt in prompts]
    start = processor.tokenizer.bos_token
    inputs = processor(
        text=texts,
        images=images if any(images) else None,
        add_special_tokens=not (start and texts[0].startswith(start)),
        padding=True,
        return_tensors="pt",
    )
    return dict(inputs)


def _load_native(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    from transformers import AutoModelForImageTextToText

    processor = _load_processor(name)  # first, since it is the smaller download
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
        ignore_mismatched_sizes=True,
    )
    model, report = loaded
    for fault, key in (("missing", "missing_keys"), ("extra", "unexpected_keys"), ("misshapen", "mismatched_keys")):
        if names := sorted(entry if isinstance(entry, str) else entry[0] for entry in report[key]):
            raise UserError(
                f"{len(names)} tensors of {name} do not fit, such as the {fault} {names[0]}. Download it again."
            )
    return model, processor


def _load_processor(name: str) -> Any:
    from transformers import PROCESSOR_MAPPING, AutoConfig, AutoProcessor

    try:
        return AutoProcessor.from_pretrained(name, trust_remote_code=False)
    except (ImportError, ValueError) as error:
        if "torchvision" not in str(error).lower():
            raise
    # Usually it is only the video processor that needs torchvision, and frames go in as images.
    whole: Any = PROCESSOR_MAPPING[type(AutoConfig.from_pretrained(name, trust_remote_code=False))]
    parts = [part for part in whole.get_attributes() if part != "video_processor"]
    stills: Any = type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: parts)})
    try:
        return stills.from_pretrained(name, trust_remote_code=False)
    except (ImportError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"The processor of {name} needs torchvision. Run: pip install torchvision") from error
