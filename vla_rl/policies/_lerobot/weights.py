"""Account for every tensor. lerobot's own loaders go on with random weights when a file does not fit."""

import math

import torch
from torch import nn

from vla_rl._support.errors import UserError
from vla_rl.policies._source import Source, check_tensors

_EMBEDDINGS = "paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight"
_TIED = "paligemma_with_expert.paligemma.lm_head.weight"


def match(source: Source, model: nn.Module) -> tuple[dict[str, str], int]:
    """The stored name of each tensor that is used, and the checkpoint's size. Drops the unused vocabulary heads."""
    wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    unused = {name for name in wanted if name.endswith(".lm_head.weight")}
    for name in unused:
        delattr(model.get_submodule(name.removesuffix(".lm_head.weight")), "lm_head")
    shapes, stored_as = source.shapes(), {}
    for name in shapes:
        # openpi's names lack the prefix, and transformers nested the vision tower once more before 5.6.
        own = name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")
        stored_as[name if own in stored_as else own] = name
    if _TIED in stored_as:  # published pi checkpoints hold the tied pair once, under the head's name
        stored_as.setdefault(_EMBEDDINGS, stored_as[_TIED])
    if shapes:
        expected = {name: shape for name, shape in wanted.items() if name in stored_as or name not in unused}
        check_tensors({own: shapes[name] for own, name in stored_as.items()}, expected, source.name)
    sizes = {name: wanted[own] for own, name in stored_as.items()} or wanted
    return {own: name for own, name in stored_as.items() if own not in unused}, sum(map(math.prod, sizes.values()))


def load(source: Source, model: nn.Module, stored_as: dict[str, str], device: torch.device) -> None:
    """Into a model whose parameters are on the meta device, each in the precision that it has there."""
    empty, own_names, tensors = model.state_dict(), {name: own for own, name in stored_as.items()}, {}
    for name, tensor in source.tensors():
        if own := own_names.get(name):
            tensors[own] = tensor.to(device, empty[own].dtype, copy=True)
            if not tensors[own].isfinite().all():
                raise UserError(f"The tensor {name} of {source.name} is not finite. Give another checkpoint.")
    model.load_state_dict(tensors, assign=True)
    model.to(device)
