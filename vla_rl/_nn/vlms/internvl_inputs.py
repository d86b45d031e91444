"""The processor and tokenizer for checkpoints in InternVL2's own layout."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vla_rl._nn.vlms import Prompt
from vla_rl._support.errors import require
from vla_rl._support.files import read_json

REMEDY = "Download the checkpoint again."
IMAGE_TOKEN = "<IMG_CONTEXT>"
END_OF_TURN = "<|im_end|>"
CONTROL_TOKENS = ("<|im_start|>", END_OF_TURN, "<img>", "</img>", IMAGE_TOKEN)

_CONTROL_OPENING = re.compile("<(?=" + "|".join(re.escape(token[1:]) for token in CONTROL_TOKENS) + ")")
_MEAN = torch.tensor([0.485, 0.456, 0.406])
_STD = torch.tensor([0.229, 0.224, 0.225])


class Processor:
    """Builds the input that ms-swift 3.3 does with its internvl2 template, as VLAC is run: one tile an image."""

    def __init__(self, tokenizer: Any, image_size: int, image_tokens: int) -> None:
        self.tokenizer = tokenizer
        self._size = (image_size, image_size)
        self._image_text = f"<img>{IMAGE_TOKEN * image_tokens}</img>\n"

    def encode(self, prompts: Sequence[Prompt], system: str | None, open_ended: bool) -> dict[str, Tensor]:
        """Return the model's inputs, as `loading.encode` describes them."""
        rows = [self.tokenizer.encode(self._conversation(prompt, system, open_ended)) for prompt in prompts]
        width = max(len(row) for row in rows)
        input_ids = torch.full((len(rows), width), self.tokenizer.eos_token_id)
        attention_mask = torch.zeros_like(input_ids)
        for index, row in enumerate(rows):
            input_ids[index, -len(row) :] = torch.tensor(row)
            attention_mask[index, -len(row) :] = 1
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        images = [part for prompt in prompts for part in prompt if not isinstance(part, str)]
        if images:
            inputs["pixel_values"] = self._pixels(images)
        return inputs

    def _conversation(self, prompt: Prompt, system: str | None, open_ended: bool) -> str:
        text = f"<|im_start|>system\n{system}<|im_end|>\n" if system else ""
        text += "<|im_start|>user\n"
        for part in prompt:
            text += _CONTROL_OPENING.sub("< ", part) if isinstance(part, str) else self._image_text
        if not open_ended:
            text += "<|im_end|>\n<|im_start|>assistant\n"
        return text

    def _pixels(self, images: list[np.ndarray]) -> Tensor:
        """[images, 3, h, w]."""
        resized = [np.asarray(Image.fromarray(image).resize(self._size, Image.Resampling.LANCZOS)) for image in images]
        pixels = torch.from_numpy(np.stack(resized)) / 255
        return ((pixels - _MEAN) / _STD).permute(0, 3, 1, 2).contiguous()


class InternLM2Tokenizer:
    """Added tokens are cut out whole, and SentencePiece encodes what lies between. Its methods are transformers'."""

    def __init__(self, folder: Path) -> None:
        require("sentencepiece", "vlm")
        from sentencepiece import SentencePieceProcessor

        self._pieces = SentencePieceProcessor(model_proto=(folder / "tokenizer.model").read_bytes())
        config = read_json(folder / "tokenizer_config.json", REMEDY)
        self._added_ids = {token["content"]: int(id_) for id_, token in config.get("added_tokens_decoder", {}).items()}
        if (folder / "added_tokens.json").exists():
            self._added_ids.update(read_json(folder / "added_tokens.json", REMEDY))
        self._added_texts = {id_: text for text, id_ in self._added_ids.items()}
        longest_first = sorted(self._added_ids, key=len, reverse=True)
        self._added_pattern = re.compile("(" + "|".join(re.escape(text) for text in longest_first) + ")")
        self._start_ids = [self._pieces.bos_id()] if config.get("add_bos_token", True) else []
        self.eos_token_id = self._pieces.eos_id()

    def get_added_vocab(self) -> dict[str, int]:
        """Return the id of each added token."""
        return self._added_ids

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Return the text's token ids."""
        ids = list(self._start_ids) if add_special_tokens else []
        for part in self._added_pattern.split(text):
            if part in self._added_ids:
                ids.append(self._added_ids[part])
            else:
                ids += self._pieces.encode(part)
        return ids

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        """Return the text of token ids. An added token is spelled only if it stands alone."""
        # The embedding may have more rows than there are tokens.
        ordinary = [id_ for id_ in ids if id_ not in self._added_texts and id_ < self._pieces.get_piece_size()]
        if len(ids) != 1 or skip_special_tokens:
            return str(self._pieces.decode(ordinary))
        if not ordinary:
            return self._added_texts.get(ids[0], "")
        return self._pieces.id_to_piece(ids[0]).replace("\u2581", " ")  # a lone token keeps its leading space
