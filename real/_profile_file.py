"""Read a profile's YAML file, and those that it extends."""

import re
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from vla_rl._support.errors import UserError
from vla_rl.real._profile import Profile
from vla_rl.real._profile_checks import DEFAULTS, make_profile, merged

_MAX_BYTES = 100_000


def load_profile(source: str) -> Profile:
    """Return the profile in a file, or the built-in one of that name."""
    try:
        return make_profile(_read_values(source, Path(), ()))
    except UserError as error:
        raise UserError(f"In the profile {source}: {error}") from None


def _read_values(source: str, folder: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    """`children` are the files that extend this one. So `franka.yaml` may extend the built-in `franka`."""
    path = folder / Path(source).expanduser()
    if path.is_file() and path.resolve() not in children:
        if path.stat().st_size > _MAX_BYTES:
            raise UserError(f"{path} is over {_MAX_BYTES // 1000} kB, so it is no profile.")
        values = _parse(path.read_bytes())
    else:
        values = _parse(_built_in(source, path))
    parent = values.pop("extends", None)
    if not parent:
        return merged(DEFAULTS, values)
    return merged(_read_values(str(parent), path.parent, (*children, path.resolve())), values)


def _built_in(name: str, path: Path) -> bytes:
    entries = {entry.name.removesuffix(".yaml"): entry for entry in files("vla_rl.configs").joinpath("robot").iterdir()}
    if name.lower() not in entries:
        raise UserError(f"{path} is no file, or extends itself. Give a file, or one of: {', '.join(sorted(entries))}.")
    return entries[name.lower()].read_bytes()


def _parse(text: bytes) -> dict[str, Any]:
    text = text.replace("\N{NO-BREAK SPACE}".encode(), b" ")  # as pasted from a web page
    try:
        values = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"It is not valid YAML: {' '.join(str(error).split())[:300]}") from None
    if not isinstance(values, dict):
        raise UserError("It must hold keys, as docs/profiles.md shows.")
    return values


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which would silently replace a limit, and reads 1e-2 as the number that it is."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict:
        """Return a mapping whose keys are all different."""
        keys = [str(key.value) for key, _ in node.value]
        for key in keys:
            if keys.count(key) > 1:
                raise UserError(f"{key} is given twice. Keep one.")
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)
