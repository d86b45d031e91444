"""Prompts of text and images, what is asked of a VLM, and what comes back."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

import numpy as np

from vla_rl._nn.vlms import Prompt
from vla_rl._support.errors import UserError


@dataclass(frozen=True)
class Settings:
    """How to answer. Only prompts with equal settings share a batch."""

    max_tokens: int | None = 1  # None leaves the limit to the server
    temperature: float = 0.0
    system: str | None = None
    open_ended: bool = False  # the answer continues the user's own text, instead of opening a new turn
    alternatives: int = 0  # how many of the likeliest tokens to report at each position
    word: str | None = None  # in process, report this token too, however unlikely it is


@dataclass(frozen=True)
class Query:
    prompt: Prompt
    settings: Settings
    seed: int = 0  # for sampling


@dataclass(frozen=True)
class Answer:
    text: str = ""
    truncated: bool = False  # it stopped at the token limit
    tokens: list[str] = field(default_factory=list)  # if alternatives were asked for
    alternatives: list[list[tuple[str, float]]] = field(default_factory=list)  # (token, log-probability), by position
    prompt_tokens: int = 0
    completion_tokens: int = 0
    rejected: str | None = None  # why this one request got no answer

    def describe(self) -> str:
        return self.rejected or f"it answered {shorten(self.text)!r}{', and ran out of tokens' * self.truncated}"


def shorten(text: str, limit: int = 120) -> str:
    text = " ".join(text.split())
    return text if len(text) <= limit else text[:limit] + "..."


def as_text(text: str) -> str:
    """Break up whatever looks like a tag, such as <image> or [INST], so that no tokenizer or server obeys it."""
    return re.sub(r"<(?=[^\s<>]+>)|\[(?=/?[A-Z_]{3,}\])", r"\g<0> ", text)


def fill(template: str, images: Sequence[np.ndarray] = (), **slots: Prompt) -> Prompt:
    """Put an image at each <image>, and text or a prompt at each {slot}. What is put in is not searched again."""
    remaining = iter(images)
    marks = "|".join(["<image>", *(rf"\{{{name}\}}" for name in slots)])
    parts: list[str | np.ndarray] = []
    for index, piece in enumerate(re.split(f"({marks})", template)):
        value = piece if index % 2 == 0 else [next(remaining)] if piece == "<image>" else slots[piece[1:-1]]
        for part in [value] if isinstance(value, str) else value:
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part  # servers put a separator between two text parts
            elif len(part):
                parts.append(part)
    return parts


def builtin(name: str) -> str:
    return (files("vla_rl.assets") / "prompts" / f"{name}.txt").read_text(encoding="utf-8").removesuffix("\n")


def read_template(path: str | None, default: str, images: int, slots: Sequence[str]) -> str:
    """The user's template, exactly as it is written, or else the built-in one."""
    if path is None:
        return builtin(default)
    try:
        text = Path(str(path)).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"The template {path} cannot be read ({error}). Give a UTF-8 text file.") from None
    if text.count("<image>") != images:
        raise UserError(f"The template {path} needs {images} of <image>, but has {text.count('<image>')}.")
    if absent := [f"{{{slot}}}" for slot in slots if f"{{{slot}}}" not in text]:
        raise UserError(f"The template {path} lacks {' and '.join(absent)}.")
    return text
