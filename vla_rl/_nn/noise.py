"""Random numbers that depend on a row's own key, and not on its neighbours in the batch."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

Keys = np.ndarray | np.random.Generator | None  # a key for each row, one source for all, or no noise


def noise(keys: Keys, kind: str, like: Tensor, count: int) -> Tensor:
    """Return noise [B, count, ...] for `like` [B, ...], or without keys one draw of zeros.

    `kind` names a method of NumPy's generator. The first of several draws equals a single one.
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
    """Return keys for another, independent use. Each `number` gives its own."""
    if not isinstance(keys, np.ndarray):
        return keys
    return np.column_stack([keys, np.full(len(keys), number)])


@contextmanager
def seeded(*key: int) -> Iterator[None]:
    """Seed torch's own generators from `key` within the block, and put them back afterwards."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus):
        torch.manual_seed(int(np.random.default_rng(key).integers(2**62)))
        yield
