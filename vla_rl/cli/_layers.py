"""Recipes, a config file and the typed words, each as a layer of dotted keys. Later layers override earlier ones."""

import copy
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from vla_rl._support.errors import UserError, unknown
from vla_rl.cli._interpolation import mark_expressions
from vla_rl.cli._keys import DATA_SECTIONS, is_text
from vla_rl.cli._parts import TARGET, Config
from vla_rl.cli._records import is_record, out_is_spent, recorded_values
from vla_rl.cli._words import read_words, split_names
from vla_rl.cli._yaml import read_config

NAME = ""  # within a section, the key of the word that chooses it: `algorithm=ppo` is {NAME: "ppo"}
_SECTIONS = ("env", "algorithm", "reward", "curriculum", "policy", "model", "reward.model", *DATA_SECTIONS)


@dataclass(frozen=True)
class Layer:
    """Values from one place."""

    values: Config
    origin: str = ""  # the file that they came from, for messages
    amendable: bool = False  # a later `KEY.NAME=` adds to this layer's mapping, where it would replace a recipe's

    def under(self, section: str) -> "Layer":
        """Return the layer of one section's keys, without their prefix."""
        inside = {key: value for key, value in self.values.items() if key.partition(".")[0] == section}
        return replace(self, values={key.partition(".")[2]: value for key, value in inside.items()})

    def without(self, names: Collection[str]) -> "Layer":
        """Return the layer without these keys and all beneath them."""
        return replace(self, values={key: value for key, value in self.values.items() if head(key) not in names})

    def check_keys(self, known: Collection[str], prefix: str = "", suggestions: Iterable[str] = ()) -> None:
        """Refuse a key that is not known."""
        for key in self.values:
            if head(key) not in known:
                error = unknown("key", prefix + key, [*(prefix + name for name in known), *suggestions])
                raise UserError(f"In {self.origin}: {error}") if self.origin else error


def head(key: str) -> str:
    """Return the first part of a dotted key."""
    return key.partition(".")[0]


def last_value(layers: Sequence[Layer], key: str, default: Any) -> Any:
    """Return the key's value in the last layer that has it."""
    for layer in reversed(layers):
        if key in layer.values:
            return layer.values[key]
    return default


def recipe_names() -> list[str]:
    """Return the names of the built-in recipes."""
    return sorted(path.stem for path in _recipe_folder().glob("*.yaml"))


def user_layers(command: str, words: Sequence[str], name_lists: Collection[str]) -> list[Layer]:
    """Return what the user asked for: the config file, then the recipes in order, then the words."""
    values = read_words(command, words, [*name_lists, "recipe"])
    layers = []
    config_file = values.pop("config", None)
    if config_file:
        path = Path(os.path.expanduser(config_file))
        layers += _file_layers(path, name_lists, within=(), amendable=True)
    layers += _recipe_layers(values.pop("recipe", None), name_lists, within=())
    return [*layers, Layer(_with_expressions(values))]


def flatten(config: Config, prefix: str = "") -> Config:
    """Return a config with dotted keys. Only sections are opened: a mapping such as `env.shift` stays one value."""
    flat = {}
    for name, value in config.items():
        key = f"{prefix}{name}"
        if head(key) == "policy_settings":
            key = key.replace("policy_settings", "policy", 1)
            value = {} if value is None and key == "policy" else value
        if key in _SECTIONS and isinstance(value, dict) and not _holds_several_models(key, value):
            flat.update(flatten(value, f"{key}."))
        else:
            flat[key] = value
    return flat


def overlay(layers: Sequence[Layer], prefix: str = "") -> Config:
    """Return the last value of each key. `KEY.NAME` is an entry of the mapping at KEY."""
    merged: Config = {}
    amendable = set()
    for layer in layers:
        entries: dict[str, Config] = {}
        for dotted, value in copy.deepcopy(layer.values).items():
            key, dot, name = dotted.partition(".")
            if dot:
                entries.setdefault(key, {})[name] = value
            else:
                merged[key] = value
                amendable.discard(key)
        for key, given in entries.items():
            beside = layer.values.get(key)
            if not isinstance(beside, dict | None):
                raise UserError(f"Give either {prefix}{key}= or {prefix}{key}.{next(iter(given))}=, not both.")
            keeps_earlier = isinstance(merged.get(key), dict) and (key in layer.values or key in amendable)
            merged[key] = {**merged[key], **given} if keeps_earlier else given
        if layer.amendable:
            amendable.update(map(head, layer.values))
    return merged


def _holds_several_models(key: str, section: Config) -> bool:
    """`progress bench` stores a section for each of its models."""
    return key == "model" and TARGET not in section and any(isinstance(value, dict) for value in section.values())


def _recipe_folder() -> Path:
    return Path(str(files("vla_rl.configs"))) / "recipe"


def _recipe_layers(names: Any, name_lists: Collection[str], within: tuple[Path, ...]) -> list[Layer]:
    if isinstance(names, str):
        names = split_names(names)
    if not isinstance(names, list | None):
        raise UserError(f"recipe must be a name or a file, or a list of them, not {names!r}.")
    layers = []
    for name in map(str, names or ()):
        path = Path(os.path.expanduser(name))
        if name in recipe_names():
            path = _recipe_folder() / f"{name}.yaml"
        elif not path.is_file() and "/" not in name and path.suffix not in (".yaml", ".yml"):
            raise unknown("recipe", name, recipe_names())
        layers += _file_layers(path, name_lists, within, amendable=False)
    return layers


def _file_layers(path: Path, name_lists: Collection[str], within: tuple[Path, ...], amendable: bool) -> list[Layer]:
    """The file's recipes, then the file. `within` are the files that led to this one."""
    if not path.exists() or path.is_dir():
        hint = f", such as {path / 'config.yaml'}" if (path / "config.yaml").is_file() else ""
        raise UserError(f"There is no file {path}. Give the path of a YAML file{hint}.")
    if path.resolve() in within:
        raise UserError(f"{path} names itself as a recipe, directly or through another. Remove that line.")
    config = read_config(path, "It must be YAML, with the keys that --help lists.")
    values = {**_hydra_defaults(config.pop("defaults", []), path), **flatten(config)}
    for key in name_lists:
        if isinstance(values.get(key), str):
            values[key] = split_names(values[key])
    if is_record(path, values):
        spent = out_is_spent(path, values)
        values = recorded_values(values, path)
        if spent:
            values.pop("out", None)
    else:
        values = _with_expressions(values)
    recipes = _recipe_layers(values.pop("recipe", None), name_lists, (*within, path.resolve()))
    origin = f"recipe={path.stem}" if path.parent == _recipe_folder() else str(path)
    return [*recipes, Layer(values, origin, amendable)]


def _hydra_defaults(entries: Any, path: Path) -> Config:
    """Hydra's `defaults:` list chooses parts, as in `- algorithm: ppo` or `- override /algorithm: ppo`."""
    chosen = {}
    for entry in entries if isinstance(entries, list) else [None]:
        if isinstance(entry, dict):
            for group, name in entry.items():
                chosen[str(group).removeprefix("override ").lstrip("/")] = name
        elif entry != "_self_":
            raise UserError(f"In {path}: defaults must be a list of choices, such as `- algorithm: ppo`.")
    return chosen


def _with_expressions(values: Config) -> Config:
    return {key: value if is_text(key) else mark_expressions(value) for key, value in values.items()}
