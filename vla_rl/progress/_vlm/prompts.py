"""Prompts of text and images, made from templates."""

import re
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np

from vla_rl._nn.vlms import Prompt
from vla_rl._settings.fields import PathLike
from vla_rl._support.errors import UserError

_TAG_OPENING = re.compile(r"<(?=[^\s<>]+>)|\[(?=/?[A-Z_]{3,}\])")


def escape_tags(text: str) -> str:
    """Return the text with a space in each tag, such as <image> or [INST], so that no tokenizer or server obeys it."""
    return _TAG_OPENING.sub(r"\g<0> ", text)


def fill(template: str, images: Sequence[np.ndarray] = (), **slots: Prompt) -> Prompt:
    """Return the template with an image at each <image>, and text or a prompt at each {slot}.

    What is put in is not searched again.
    """
    contents = {f"{{{name}}}": content for name, content in slots.items()}
    marks = "|".join(re.escape(mark) for mark in ["<image>", *contents])
    remaining_images = iter(images)
    parts: list[str | np.ndarray] = []
    for piece in re.split(f"({marks})", template):
        if piece == "<image>":
            parts.append(next(remaining_images))
            continue
        content = contents.get(piece, piece)
        if isinstance(content, str):
            parts.append(content)
        else:
            parts.extend(content)
    return _join_texts(parts)


def builtin_template(name: str) -> str:
    """Return the text of assets/prompts/NAME.txt."""
    path = files("vla_rl.assets") / "prompts" / f"{name}.txt"
    return path.read_text(encoding="utf-8").removesuffix("\n")


def read_template(path: PathLike | None, default: str, images: int, slots: Sequence[str]) -> str:
    """Return the user's template exactly as it is written, or the built-in one named `default` if there is no path.

    The user's must have `images` of <image>, and each of the `slots`.
    """
    if path is None:
        return builtin_template(default)
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"The template {path} cannot be read ({error}). Give a UTF-8 text file.") from None
    if text.count("<image>") != images:
        raise UserError(f"The template {path} needs {images} of <image>, but has {text.count('<image>')}.")
    marks = [f"{{{slot}}}" for slot in slots]
    absent = [mark for mark in marks if mark not in text]
    if absent:
        raise UserError(f"The template {path} lacks {' and '.join(absent)}.")
    return text


def _join_texts(parts: Prompt) -> Prompt:
    """Servers put a separator between two text parts, so neighbouring texts become one."""
    joined: list[str | np.ndarray] = []
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        elif len(part):
            joined.append(part)
    return joined
