"""Read `key=value` words, and write values as words."""

import json
import re
import shlex
from collections.abc import Collection, Sequence
from typing import Any

from vla_rl._support.errors import UserError
from vla_rl.cli._keys import exists, is_text
from vla_rl.cli._parts import Config

# These, and flat lists of them, are read here as Hydra would: importing it doubles the time that a refusal takes.
_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]{0,18})(\.[0-9]+)?(e-?[0-9]+)?")
_PLAIN_WORD = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z_/][a-z0-9_./:-]*", re.IGNORECASE | re.ASCII)
# So are mappings of names to flat lists, as a shift is.
_PLAIN_ENTRY = re.compile(r"(?!(?i:true|false|null|inf|nan):)([a-zA-Z_]\w*):(\[[\w.,-]+\])", re.ASCII)
_PLAIN_MAPPING = re.compile(rf"\{{{_PLAIN_ENTRY.pattern}(,{_PLAIN_ENTRY.pattern})*\}}", re.ASCII)


def split_words(command: str, words: Sequence[str]) -> dict[str, str]:
    """Return each key's text. Hydra's `+` before a key changes nothing, and the last of two equal keys counts."""
    texts = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise UserError(f"Arguments have the form key=value, and {word!r} does not. See `vla-rl {command} --help`.")
        texts[key.lstrip("+")] = text
    return texts


def read_words(command: str, words: Sequence[str], name_lists: Collection[str]) -> Config:
    """Return each key's value. The keys in `name_lists` hold several names, with commas between them."""
    values: Config = {}
    for key, text in split_words(command, words).items():
        if key in name_lists:
            values[key] = split_names(text)
        elif is_text(key):
            values[key] = _unquote(text)
        else:
            values[key] = _read_value(key, text)
    return values


def parse_override(key: str, text: str) -> Any:
    """Return Hydra's `Override` for a value or a sweep."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        return OverridesParser.create().parse_override(f"value={text}")
    except (HydraException, RecursionError, ValueError):
        raise UserError(
            f'Cannot read {key}={text[:200]}. Write a list as [a,b] and other text as "a b", in quotes for the shell.'
        ) from None


def split_names(text: str) -> list[str] | None:
    """Return the names in `a,b` or `[a,b]`. A comma inside the path of something that exists separates nothing."""
    whole = _unquote(text)
    if whole is None:
        return None
    if exists(whole):
        return [whole]
    if whole.startswith("[") and whole.endswith("]"):
        whole = whole[1:-1]
    pieces = whole.split(",")
    names = []
    while pieces:
        count = _pieces_in_first_name(pieces)
        names.append(_joined(pieces[:count]))
        pieces = pieces[count:]
    return [name for name in names if name]


def as_word(key: str, value: Any) -> str:
    """Return the word that gives the key this value, quoted for the shell."""
    if is_text(key) and isinstance(value, list):
        value = ",".join(map(str, value))
    text = value if is_text(key) and isinstance(value, str) else _in_hydra_grammar(value)
    return shlex.quote(f"{key}={text}")


def _read_value(key: str, text: str) -> Any:
    if _PLAIN_MAPPING.fullmatch(text):
        return {name: _read_value(key, value) for name, value in _PLAIN_ENTRY.findall(text)}
    is_list = text.startswith("[") and text.endswith("]")
    pieces = (text[1:-1] if is_list else text).split(",")
    if all(_JSON_SCALAR.fullmatch(piece) or _PLAIN_WORD.fullmatch(piece) for piece in pieces):
        values = [piece if _PLAIN_WORD.fullmatch(piece) else json.loads(piece) for piece in pieces]
        if is_list:
            return values
        if len(values) == 1:
            return values[0]
    else:
        override = parse_override(key, text)
        if not override.is_sweep_override():
            return override.value()
    raise UserError(f"{key}={text} is a sweep. For a list, write '{key}=[{text}]'. To run each value, add -m.")


def _unquote(text: str) -> str | None:
    """Hydra's users put quotes around a path. Those of `"a" and "b"` do not enclose the text, so they stay."""
    quote = text[:1]
    enclosed = quote in ("'", '"') and text.count(quote) == 2 and text.endswith(quote)
    if enclosed and not exists(text):
        return text[1:-1]
    if quote in ("'", '"') and text.endswith(quote) and len(text) > 2 and exists(text[1:-1]):
        return text[1:-1]
    return None if text in ("", "null") else text


def _pieces_in_first_name(pieces: list[str]) -> int:
    for count in range(1, len(pieces) + 1):
        if exists(_joined(pieces[:count])):
            return count
    return 1


def _joined(pieces: list[str]) -> str:
    return _unquote(",".join(pieces).strip()) or ""


def _in_hydra_grammar(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_in_hydra_grammar(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_in_hydra_grammar, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    if _PLAIN_WORD.fullmatch(value):
        return value
    escaped = value.replace('"', '\\"').replace("${", "\\${")
    return f'"{escaped}"'
