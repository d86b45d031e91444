"""Robometer (arXiv 2603.02115): a VLM reads a clip once, and two heads answer at a token after each frame."""

import functools
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from vla_rl._nn.devices import check_large_model, resolve_device, weights_must_fit
from vla_rl._nn.vlms.loading import default_dtype, load_processor, to_model
from vla_rl._settings.models import RobometerSettings
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl.progress._base import BaseProgressModel
from vla_rl.progress._vlm.prompts import escape_tags, read_template
from vla_rl.types import Clip

_BINS = 10
# Added to the tokenizer in this order, which gives each the row of the embedding that it was trained with.
_TOKENS = ("<|split_token|>", "<|reward_token|>", "<|pref_token|>", "<|sim_token|>", "<|prog_token|>")


class Robometer(RobometerSettings, BaseProgressModel):
    """Progress is the mean of a histogram, and success has a head of its own. A frame's answer sees no later frame."""

    __eq__ = object.__eq__  # unlike its settings, a model has state
    __hash__ = object.__hash__

    def __post_init__(self) -> None:
        super().__post_init__()
        self._template = read_template(self.template, "robometer", images=0, slots=["task"])
        if self.template is None:
            say(
                "Warning: Robometer was tuned on its authors' prompt, and gets a shorter one. Put theirs in a text "
                "file, with {task} for the instruction, and give it as model.template."
            )
        self._processor, self._network = _load(self.vlm, self.processor, self.device)
        self._latest: tuple[Clip, str, float] | None = None

    def progress(self, clip: Clip, instruction: str) -> np.ndarray:
        """Return [T], from 0 to 1, as the model gives it: the first frame's need not be 0."""
        histograms, done = self._ask(clip, instruction)
        self._latest = (clip, instruction, float(done[-1].sigmoid()))
        return (histograms.softmax(1) @ torch.linspace(0, 1, _BINS)).double().numpy()

    def success(self, clip: Clip, instruction: str, progress: np.ndarray) -> float:
        """Return the success head's probability at the last frame."""
        if self._latest is None or self._latest[0] is not clip or self._latest[1] != instruction:
            self.progress(clip, instruction)
        assert self._latest
        return self._latest[2]

    @torch.no_grad()
    def _ask(self, clip: Clip, instruction: str) -> tuple[Tensor, Tensor]:
        """The logits of progress [T, bins], and of success [T, 1]."""
        question = {"type": "text", "text": self._template.replace("{task}", escape_tags(instruction))}
        each_frame = [{"type": "image"}, {"type": "text", "text": _TOKENS[-1]}]
        turn = {"role": "user", "content": [question, *each_frame * len(clip)]}
        text = self._processor.apply_chat_template([turn], tokenize=False, add_vision_id=True)
        images = [Image.fromarray(frame) for frame in clip.frames]
        inputs = to_model(dict(self._processor(text=[text], images=images, return_tensors="pt")), self._network)
        states = self._network.model(**inputs).last_hidden_state[0]
        answers = states[inputs["input_ids"][0] == self._processor.tokenizer.convert_tokens_to_ids(_TOKENS[-1])]
        return self._network.progress_head(answers).float().cpu(), self._network.success_head(answers).float().cpu()


@functools.cache
def network_class() -> Any:
    """Return the network's class. It is made late, since transformers is slow to import."""
    from transformers import Qwen3VLModel, Qwen3VLPreTrainedModel

    def head(width: int, outputs: int) -> nn.Module:
        hidden = width // 2
        # The identity stands where training has dropout, so that the layers keep their stored numbers.
        layers = [nn.Linear(width, hidden), nn.LayerNorm(hidden), nn.GELU(), nn.Identity(), nn.Linear(hidden, outputs)]
        return nn.Sequential(*layers)

    class Network(Qwen3VLPreTrainedModel):
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.model = Qwen3VLModel(config)
            self.progress_head = head(config.text_config.hidden_size, _BINS)
            self.success_head = head(config.text_config.hidden_size, 1)
            self.post_init()

    return Network


def _load(name: str, processor_name: str, device: str) -> tuple[Any, Any]:
    target = resolve_device(device)
    try:
        processor = load_processor(processor_name)
        with torch.random.fork_rng([]):
            network, report = network_class().from_pretrained(
                name, dtype=default_dtype(target), use_safetensors=True, output_loading_info=True
            )
    except UserError:
        raise
    except Exception as error:  # transformers, the hub, safetensors and tokenizers share no narrower class
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"{name} cannot be loaded ({cause}). Check the name and the network, or give a folder."
        ) from None
    if report["missing_keys"]:
        raise UserError(f"{name} lacks the tensor {min(report['missing_keys'])}. Give a whole Robometer checkpoint.")
    processor.tokenizer.add_tokens(list(_TOKENS), special_tokens=True)
    if len(processor.tokenizer) > network.config.text_config.vocab_size:
        raise UserError(
            f"{name} has fewer tokens than {processor_name}. Give model.processor the VLM that it began as."
        )
    check_large_model(device, network.num_parameters(), name)
    with weights_must_fit(name):
        return processor, network.to(target).eval()
