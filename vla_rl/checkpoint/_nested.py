"""Nested mappings and lists of tensors and plain values, as named tensors and JSON. Nothing is pickled."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_rl._support.errors import UserError
from vla_rl.checkpoint._file import TRAINER, read


def algorithm_state(path: Path) -> Mapping[str, Any]:
    """Return what the algorithm's `state_dict` held when a run wrote this latest checkpoint."""
    header, tensors = read(path)
    layout = (header["trainer"] or {}).get("algorithm_state")
    return tensors.under(TRAINER) if layout is None else unpack(layout, tensors.under(TRAINER))


def pack(value: Any, tensors: dict[str, Tensor], owner: str) -> Any:
    """Return `value` as JSON, in which all but a plain value is [kind, content], and move its arrays to `tensors`."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return ["dict", [[pack(key, tensors, owner), pack(each, tensors, owner)] for key, each in value.items()]]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", [pack(each, tensors, owner) for each in value]]
    name = str(len(tensors))
    if isinstance(value, Tensor):
        tensors[name] = value
        return ["tensor", name]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        tensors[name] = torch.tensor(value.copy())
        return ["array", name]
    raise UserError(
        f"{owner}'s state_dict holds a {type(value).__name__}, which cannot be saved. It may hold tensors, arrays of "
        "numbers and plain values, in mappings and lists."
    )


def unpack(layout: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Return the value that `pack` was given."""
    if not isinstance(layout, list):
        return layout
    kind, content = layout
    if kind == "dict":
        return {unpack(key, tensors): unpack(each, tensors) for key, each in content}
    if kind == "tensor":
        return tensors[content].clone()
    if kind == "array":
        return tensors[content].numpy().copy()
    items = [unpack(each, tensors) for each in content]
    return items if kind == "list" else tuple(items)
