"""Instructions as vectors, from a frozen pretrained encoder."""

import functools
from typing import Any

import torch
from torch import Tensor

from vla_rl._settings.policies import DEFAULT_TEXT_ENCODER
from vla_rl._support.errors import UserError

DEFAULT_ENCODER = DEFAULT_TEXT_ENCODER


@functools.lru_cache(maxsize=4096)
def embed(encoder: str, text: str) -> Tensor:
    """Return the mean of the encoder's token states, at unit length. One text at a time, so padding cannot matter."""
    tokenizer, model = _load(encoder)
    with torch.no_grad():
        states = model(**tokenizer(text, return_tensors="pt", truncation=True)).last_hidden_state
    return torch.nn.functional.normalize(states[0].float().mean(0), dim=0)


@functools.cache
def _load(encoder: str) -> tuple[Any, Any]:
    from transformers import AutoModel, AutoTokenizer, logging  # slow, and a checkpoint's own tasks do not need it

    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng([]):
            model = AutoModel.from_pretrained(encoder, use_safetensors=True, trust_remote_code=False)
        return AutoTokenizer.from_pretrained(encoder, trust_remote_code=False), model.eval()
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"The text encoder {encoder} cannot be loaded ({cause}). Check the network, or give a folder."
        ) from None
