"""Random numbers that depend on a row's own key, and not on its neighbours in the batch."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

Keys = np.ndarray | np.random.Generator | None  # a key for each row, one source for all, or no noise


def noise(keys: Keys, kind: str, like: Tensor, count: int) -> Tensor:
    """[B, count, ...] for `like` [B, ...], or one zero draw. `kind` names a method of NumPy's generator.

    The first of several draws equals a single one.
    """
    if keys is None:
        return torch.zeros_like(like[:, None])
    shape = (count, *like.shape[1:])
    if isinstance(keys, np.random.Generator):
        rows = getattr(keys, kind)(size=(len(like), *shape))
    else:
        rows = [getattr(np.random.default_rng(key), kind)(size=shape) for key in keys.tolist()]
    return torch.as_tensor(np.array(rows), dtype=like.dtype, device=like.device)


def stream(keys: Keys, number: int) -> Keys:
    """Keys for another, independent use."""
    return np.c_[keys, np.full(len(keys), number)] if isinstance(keys, np.ndarray) else keys


@contextmanager
def seeded(*key: int) -> Iterator[None]:
    """For torch's own generator, which is put back afterwards."""
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        torch.manual_seed(int(np.random.default_rng(key).integers(2**62)))
        yield
