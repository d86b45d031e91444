"""Load a tokenizer without running its code, and check that it is the model's."""

from typing import Any

from lerobot.utils.hub import split_hub_reference
from transformers import AutoTokenizer

from vla_rl._support.errors import UserError

REMEDY = "Give its folder or hub id as policy.tokenizer=."


def load_tokenizer(name: str, vocabulary: int, remedy: str = REMEDY) -> Any:
    """Return the transformers tokenizer in a folder or on the hub, for a model with `vocabulary` embeddings."""
    try:
        place, revision = split_hub_reference(name)
        tokenizer = AutoTokenizer.from_pretrained(place, revision=revision, trust_remote_code=False)
    except Exception as error:  # the hub client's errors share no base class
        if "paligemma" in name:
            remedy = f"It is gated: accept its licence on the hub, and run `hf auth login`. Or: {remedy}"
        raise UserError(f"The tokenizer {name} did not load ({type(error).__name__}). {remedy}") from None
    check_vocabulary(name, len(tokenizer), vocabulary, remedy)
    return tokenizer


def check_vocabulary(name: str, tokens: int, vocabulary: int, remedy: str) -> None:
    """Refuse another model's tokenizer. The sizes need not be equal, since embeddings are padded."""
    if abs(tokens - vocabulary) > vocabulary / 100:
        raise UserError(f"The tokenizer {name} has {tokens} tokens, and the model {vocabulary}. {remedy}")
