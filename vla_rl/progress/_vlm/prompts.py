"""Prompts of text and images, made from templates."""

import ast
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

    The user's must have `images` of <image>, and each of the `slots`. From a Python file, which is never run, it is
    the one string constant that has every slot.
    """
    if path is None:
        return builtin_template(default)
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"The template {path} cannot be read ({error}). Give a UTF-8 text file.") from None
    marks = [f"{{{slot}}}" for slot in slots]
    if Path(path).suffix == ".py":
        text = _template_in_python(path, text, marks)
    if text.count("<image>") != images:
        raise UserError(f"The template {path} needs {images} of <image>, but has {text.count('<image>')}.")
    absent = [mark for mark in marks if mark not in text]
    if absent:
        raise UserError(f"The template {path} lacks {' and '.join(absent)}.")
    return text


def _template_in_python(path: PathLike, source: str, marks: list[str]) -> str:
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UserError(f"The template {path} is not Python ({error}). Give the raw file, or a text file.") from None
    assigned = [statement.value for statement in module.body if isinstance(statement, ast.Assign)]
    strings = [node.value for node in assigned if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    templates = [text for text in strings if all(mark in text for mark in marks)]
    if len(templates) != 1:
        raise UserError(
            f"The template {path} has {len(templates)} string constants with {' and '.join(marks)}, and needs one. "
            "Put the prompt in a text file."
        )
    return templates[0]


def _join_texts(parts: Prompt) -> Prompt:
    """Servers put a separator between two text parts, so neighbouring texts become one."""
    joined: list[str | np.ndarray] = []
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        elif len(part):
            joined.append(part)
    return joined
