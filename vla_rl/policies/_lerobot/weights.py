"""Account for every tensor. lerobot's own loaders go on with random weights when a file does not fit."""

import math
from typing import NamedTuple

import torch
from torch import nn

from vla_rl._support.errors import UserError
from vla_rl.policies._source import Source, check_tensors

_EMBEDDINGS = "paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight"
_TIED_HEAD = "paligemma_with_expert.paligemma.lm_head.weight"
_VOCABULARY_HEAD = ".lm_head.weight"


class Match(NamedTuple):
    """How a checkpoint's tensors fit a model."""

    stored_names: dict[str, str]  # from the model's name for each tensor that is used, to the checkpoint's
    parameters: int  # all that the checkpoint holds of the model, used or not


def match(source: Source, model: nn.Module, ignored: tuple[str, ...] = ()) -> Match:
    """Check every tensor's name and shape, but for names that begin as in `ignored`.

    This also removes the model's vocabulary heads, on which no action depends.
    """
    wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    unused = {name for name in wanted if name.endswith(_VOCABULARY_HEAD)}
    for name in unused:
        del model.get_submodule(name.removesuffix(_VOCABULARY_HEAD)).lm_head

    shapes = {name: shape for name, shape in source.shapes().items() if not name.startswith(ignored)}
    stored_names = _stored_names(list(shapes))
    if shapes:
        found = {own: shapes[stored] for own, stored in stored_names.items()}
        expected = {name: shape for name, shape in wanted.items() if name in found or name not in unused}
        check_tensors(found, expected, source.name)

    counted = {stored: wanted[own] for own, stored in stored_names.items()} or wanted
    used = {own: stored for own, stored in stored_names.items() if own not in unused}
    return Match(used, sum(math.prod(shape) for shape in counted.values()))


def load(source: Source, model: nn.Module, stored_names: dict[str, str], device: torch.device) -> None:
    """Fill a model whose parameters are on the meta device, each in the precision that it has there."""
    empty = model.state_dict()
    own_names = {stored: own for own, stored in stored_names.items()}
    tensors = {}
    for stored, tensor in source.tensors():
        own = own_names.get(stored)
        if own is None:
            continue
        tensors[own] = tensor.to(device, empty[own].dtype, copy=True)
        if not tensors[own].isfinite().all():
            raise UserError(f"The tensor {stored} of {source.name} is not finite. Give another checkpoint.")
    model.load_state_dict(tensors, assign=True)
    model.to(device)  # the buffers, which are not stored


def _stored_names(names: list[str]) -> dict[str, str]:
    stored_names: dict[str, str] = {}
    for name in names:
        # openpi's names lack the prefix, and transformers nested the vision tower once more before 5.6.
        own = name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")
        if own in stored_names:  # a second spelling of one tensor keeps its name, and so is reported as extra
            own = name
        stored_names[own] = name
    if _TIED_HEAD in stored_names:  # published pi checkpoints hold the tied pair once, under the head's name
        stored_names.setdefault(_EMBEDDINGS, stored_names[_TIED_HEAD])
    return stored_names
