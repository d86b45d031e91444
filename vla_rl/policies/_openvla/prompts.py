"""An instruction as the token ids that OpenVLA was trained on."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError

TEMPLATE = "In: What action should the robot take to {}?\nOut:"
BOS = 1
EOS = 2
WORD_START = 29871  # in training, a lone word-start mark came before the first action token
PADDING = -1
_MAX_TOKENS = 512


def encode(tokenizer: Any, instructions: Iterable[str]) -> np.ndarray:
    """Return ids [B, T]. `PADDING` comes right after BOS, so that all rows end together."""
    prompts = [_prompt_ids(tokenizer, instruction) for instruction in instructions]
    ids = np.full((len(prompts), 1 + max(map(len, prompts))), PADDING)
    ids[:, 0] = BOS
    for row, prompt in enumerate(prompts):
        ids[row, -len(prompt) :] = prompt
    return ids


def _prompt_ids(tokenizer: Any, instruction: str) -> list[int]:
    ids = tokenizer.encode(TEMPLATE.format(instruction.lower()), add_special_tokens=False).ids
    if len(ids) > _MAX_TOKENS:
        raise UserError(f"The prompt has {len(ids)} tokens, more than {_MAX_TOKENS}. Shorten the instruction.")
    return [*ids, WORD_START]
