"""Merge the sections of progress models, whose names may be `gvl`, `gvl:VLM` or a folder."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vla_rl._support.errors import UserError, unknown
from vla_rl.cli._keys import exists
from vla_rl.cli._layers import NAME, Layer, head
from vla_rl.cli._parts import FITTED_MODEL, MODEL, TARGET, Choice, Config
from vla_rl.cli._sections import Selection, merge_section, select

_METHODS = [choice.name for choice in MODEL.choices if choice is not FITTED_MODEL]


def merge_model(layers: Sequence[Layer], option: str) -> Config:
    """Return the section of one model. `option` is `model` or `reward.model`, and `layers` hold the keys under it."""
    section = merge_section(MODEL, [_with_name_read(layer) for layer in layers], f"{option}.")
    if section is None:
        raise _no_model(option)
    return section


def merge_models(layers: Sequence[Layer]) -> dict[str, Config]:
    """Return a section for each of several models, under its label. A key goes to every model that has it."""
    shared = [layer.without([NAME]) for layer in layers]
    sections = {}
    for label, own in _each_model(layers).items():
        selection = Selection(None)
        for layer in [_with_name_read(own), *shared]:
            selection = select(MODEL, layer, selection, "model.")
        sections[label] = merge_model([own, *(_keys_for(selection, layer) for layer in shared)], "model")
    taken = {key: None for section in sections.values() for key in section}
    for layer in shared:
        layer.check_keys(taken, "model.")
    return sections


def names_a_model(layers: Sequence[Layer]) -> bool:
    """Return whether these keys describe a progress model, and not some other argument that is called `model`."""
    for layer in layers:
        name = layer.values.get(NAME)
        if TARGET in layer.values:
            return True
        if isinstance(name, str) and (name.partition(":")[0].lower() in _METHODS or _is_fitted(name)):
            return True
    return False


def _each_model(layers: Sequence[Layer]) -> dict[str, Layer]:
    names: Any = None
    target = None
    for layer in layers:
        names = layer.values.get(NAME, names)
        target = layer.values.get(TARGET, target)
    if names and isinstance(names, list):
        return {str(name): Layer({NAME: name}) for name in names}
    if names and isinstance(names, dict) and all(isinstance(section, dict) for section in names.values()):
        return {
            str(label): Layer({str(key): value for key, value in section.items()}) for label, section in names.items()
        }
    if target and not names:
        return {str(target): Layer({})}
    raise _no_model("model")


def _keys_for(selection: Selection, layer: Layer) -> Layer:
    if selection.user_class or selection.choice is None:
        return layer
    return layer.without(set(map(head, layer.values)) - {TARGET, *selection.choice.defaults})


def _with_name_read(layer: Layer) -> Layer:
    name = layer.values.get(NAME)
    if name is None:
        return layer
    if not isinstance(name, str):
        raise UserError(f"A progress model is given by one name or folder, not by {name!r}.")
    return replace(layer, values={**layer.values, NAME: _choice(name)})


def _choice(name: str) -> Choice:
    method, colon, base = name.partition(":")
    if method.lower() in _METHODS and not _is_fitted(name):
        choice = MODEL.by_name[method.lower()]
        if not colon:
            return choice
        for key in ("vlm", "encoder", "source"):
            if key in choice.defaults:
                return replace(choice, identity={key: base})
        raise UserError(f"{method} runs on no other model. Leave out :{base}.")
    if name.lower() == "pairwise" and not _is_fitted(name):
        raise UserError(
            "A pairwise critic must be fitted first. Run `vla-rl progress fit`, and give its folder as model=."
        )
    if "/" not in name and not exists(name):
        raise unknown("model", name, _METHODS)
    return replace(FITTED_MODEL, identity={"source": name})


def _is_fitted(name: str) -> bool:
    folder = os.path.expanduser(name)
    return any(os.path.isfile(f"{folder}/{inside}progress.safetensors") for inside in ("checkpoint/", ""))


def _no_model(option: str) -> UserError:
    return UserError(f"Give {option}=, the folder that `vla-rl progress fit` wrote, or one of: {', '.join(_METHODS)}.")
