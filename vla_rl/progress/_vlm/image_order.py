"""Find out whether a vLLM server leaves a prompt's images where they stand.

For a chat template that takes plain strings, such as InternVL's, vLLM puts all images before the text unless it runs
with --interleave-mm-strings. "Frame 3:" then no longer precedes its image, and yet the answers still parse.
"""

from itertools import pairwise

import numpy as np

from vla_rl._nn.vlms import Prompt
from vla_rl._support.console import say
from vla_rl.progress._vlm.client import Client, user_message

REMEDY = "Start vLLM with --interleave-mm-strings"


def needs_order(prompt: Prompt) -> bool:
    """Return whether any image follows text, so that moving the images to the front would change the prompt."""
    return any(isinstance(first, str) and not isinstance(second, str) for first, second in pairwise(prompt))


def moves_images(client: Client, model: str) -> bool:
    """Return whether the server is vLLM, and makes the same tokens of a text before an image as of one after it."""
    if not _is_vllm(client):
        return False
    # An image that no query has: some versions of vLLM take one that they tokenized to be in the engine's cache.
    image = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    text_first = _tokens(client, model, ["Frame", image])
    image_first = _tokens(client, model, [image, "Frame"])
    if not text_first or not image_first:
        say(f"Warning: {client.url} does not say whether it keeps images in their places. {REMEDY} to be sure.")
        return False
    return text_first == image_first


def _is_vllm(client: Client) -> bool:
    models = client.inquire(f"{client.url}/models").get("data")
    if not isinstance(models, list):
        return False
    return any(isinstance(model, dict) and model.get("owned_by") == "vllm" for model in models)


def _tokens(client: Client, model: str, prompt: Prompt) -> list[int] | None:
    url = client.url.removesuffix("/v1") + "/tokenize"
    return client.inquire(url, {"model": model, "messages": [user_message(prompt)]}).get("tokens")
